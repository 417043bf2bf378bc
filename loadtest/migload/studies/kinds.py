"""What every kind of study stores, and how `migload report` finds the kind of a folder."""

import pkgutil
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import Field

from migload.common.errors import Exit
from migload.common.files import Document, read_document
from migload.common.stdout import print_json
from migload.load.schedules.description import TrafficSummary
from migload.report.terminal import say_path
from migload.studies.trial import TRIAL_FILE, SavedTrial


class StudyDocument(Document):
    FILE: ClassVar[str]

    complete: bool = False
    interrupted: bool = False
    stopped_by: str | None = None
    """The error that ended it early."""
    started_at: str | None = None
    warnings: list[str] = Field(default_factory=list)
    given_warnings: list[str] = Field(default_factory=list)
    """Those of `warnings` that were shown while it ran, which a resumed study may not come upon again."""
    command: list[str] = Field(default_factory=list)
    settings: dict[str, Any] = Field(default_factory=dict)
    """What must stay the same when the study is resumed, apart from the scenario."""
    scenario: dict[str, Any] = Field(default_factory=dict)
    input_hashes: dict[str, str] | None = None
    """Of the traces, data, profile and models that its stored results came from."""
    traffic: dict[str, TrafficSummary] = Field(default_factory=dict)
    """For each workload that has a trace."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return read_document(folder / cls.FILE, cls)

    @property
    def is_demo(self) -> bool:
        """That command has none of a study's flags, so its messages must advise none."""
        return self.command[1:2] == ["demo"]

    @property
    def resumable(self) -> bool:
        return not self.is_demo

    def exit_status(self) -> Exit:
        if self.interrupted:
            return Exit.INTERRUPTED
        return self.final_status() if self.complete else Exit.NOT_MEASURED

    def final_status(self) -> Exit:
        """The exit status of a study that ran to its end."""
        return Exit.OK


D = TypeVar("D", bound=StudyDocument)


@dataclass(frozen=True)
class StudyKind(Generic[D]):
    """Each study's `report` module defines one, named `KIND`."""

    name: str
    document: type[D]
    write_report: Callable[[D, Path], None]
    print_report: Callable[[D, Path], None]
    to_json: Callable[[D, Path], object] = lambda document, folder: document

    def write(self, document: D, folder: Path) -> None:
        from migload.report.run import write_trial_reports

        self.write_report(document, folder)
        write_trial_reports(folder, _remark_on_trial)

    def show(self, document: D, folder: Path, *, as_json: bool) -> None:
        if as_json:
            print_json(self.to_json(document, folder))
            return
        self.print_report(document, folder)
        if not document.complete and document.resumable:
            say_path("To continue, repeat the command with", f"--resume --out {shlex.quote(str(folder))}")


def study_kinds() -> Iterator[StudyKind[Any]]:
    for feature in pkgutil.iter_modules([str(Path(__file__).parent)]):
        report = feature.ispkg and import_module(f"{__package__}.{feature.name}.report")
        if kind := getattr(report, "KIND", None):
            yield kind


def _remark_on_trial(folder: Path) -> str | None:
    if not (folder / TRIAL_FILE).is_file():
        return None
    trial = read_document(folder / TRIAL_FILE, SavedTrial).trial
    if trial.purpose == "pilot":
        return "The study does not count this trial, which was too short for its answers."
    if trial.outcome == "overloaded":
        return "The study counts this trial as overloaded, since a queue kept growing."
    return None


def report_study(folder: Path, *, as_json: bool = False) -> Exit | None:
    """Rebuild and print a study's report. Returns its exit status, or None if `folder` holds no study."""
    for kind in study_kinds():
        if (folder / kind.document.FILE).is_file():
            document: StudyDocument = kind.document.read(folder)
            kind.write(document, folder)
            kind.show(document, folder, as_json=as_json)
            return document.exit_status()
    return None
