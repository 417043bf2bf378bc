"""Each kind of result, with what a notebook needs of it, and the way to open any of them."""

import os
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import pyarrow as pa

from migload.common.errors import BadInput, CannotMeasure
from migload.common.files import Document, read_document
from migload.notebook import rows
from migload.notebook.display import as_html, as_text
from migload.notebook.requests import request_table
from migload.planning.plan import PLAN_FILE, Plan
from migload.profiles.rows import read_profile
from migload.report.terminal import SaidPath, Transcript, transcribed
from migload.results.folder import MANIFEST_NAME, Run
from migload.results.folder import open_run as read_run
from migload.spot.serve.mix import SpotServing
from migload.spot.train.strategies import SpotTraining
from migload.studies.capacity.document import CapacityStudy
from migload.studies.compare.document import Comparison
from migload.studies.kinds import StudyDocument, study_kinds
from migload.studies.peak.document import PeakStudy
from migload.studies.power.document import PowerStudy
from migload.studies.profile.document import ProfileStudy


class Shown:
    """It shows what its command printed."""

    def _print(self) -> None:
        raise NotImplementedError

    def _transcript(self) -> Transcript:
        with transcribed() as parts:
            self._print()
        return [part for part in parts if not isinstance(part, SaidPath) or self._leads_somewhere(part.path)]

    def _leads_somewhere(self, path: object) -> bool:
        return not isinstance(path, Path) or path.exists()

    def _repr_html_(self) -> str:
        return as_html(self._transcript())

    def __repr__(self) -> str:
        return as_text(self._transcript())

    __str__ = __repr__


class OpenRun(Shown, Run):
    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(run.folder, run.manifest, run.summary, run.timeline)

    def to_pandas(self, *, warmup: bool = False) -> Any:
        """The requests of the measured time. With `warmup`, those before it too."""
        return _frame("pandas", request_table(self, warmup=warmup))

    def to_polars(self, *, warmup: bool = False) -> Any:
        """The same for Polars."""
        return _frame("polars", request_table(self, warmup=warmup))

    def _print(self) -> None:
        from migload.report.run import print_run

        print_run(self)


class OpenDocument(Shown, Document):
    """The content of a result's JSON file."""

    ROWS: ClassVar[Callable[[Any], Iterable[rows.Row]]]
    _folder: Path | None = None

    @classmethod
    def of(cls, document: Document, folder: Path | None) -> Self:
        opened = cast(Self, cls.model_construct(**dict(document)))
        opened._folder = folder
        return opened

    @property
    def folder(self) -> Path | None:
        """None for a result that has no folder."""
        return self._folder

    def to_pandas(self) -> Any:
        """Its main table."""
        return _frame("pandas", rows.as_table(type(self).ROWS(self)))

    def to_polars(self) -> Any:
        """The same for Polars."""
        return _frame("polars", rows.as_table(type(self).ROWS(self)))

    def __eq__(self, other: object) -> bool:
        """By content, wherever it was stored."""
        return isinstance(other, Document) and dict(self) == dict(other)

    def _leads_somewhere(self, path: object) -> bool:
        return self._folder is not None and super()._leads_somewhere(path)


class OpenStudy(OpenDocument, StudyDocument):
    def _print(self) -> None:
        kind = next(kind for kind in study_kinds() if isinstance(self, kind.document))
        kind.show(self, self._folder or Path(), as_json=False)


class OpenCapacity(OpenStudy, CapacityStudy):
    ROWS = rows.trials


class OpenComparison(OpenStudy, Comparison):
    ROWS = rows.layouts


class OpenPeaks(OpenStudy, PeakStudy):
    ROWS = rows.layouts_at_peak


class OpenPowerStudy(OpenStudy, PowerStudy):
    ROWS = rows.settings


class OpenProfile(OpenStudy, ProfileStudy):
    ROWS = rows.points


class OpenPlan(OpenDocument, Plan):
    ROWS = rows.slices

    def _print(self) -> None:
        from migload.planning.report.page import print_plan
        from migload.studies.confirm.report import KIND

        if self._folder and (self._folder / KIND.document.FILE).is_file():
            KIND.show(KIND.document.read(self._folder), self._folder, as_json=False)
        else:
            print_plan(self, self._folder or Path())


class OpenSpotServing(OpenDocument, SpotServing):
    ROWS = rows.mixes

    def _print(self) -> None:
        from migload.spot.serve.report import print_spot_serving

        print_spot_serving(self, self._folder or Path())


class OpenSpotTraining(OpenDocument, SpotTraining):
    ROWS = rows.strategies

    def _print(self) -> None:
        from migload.spot.train.report import print_spot_training

        print_spot_training(self, self._folder or Path())


_STUDIES = (OpenCapacity, OpenComparison, OpenPeaks, OpenPowerStudy, OpenProfile)
_BY_FILE: dict[str, type[OpenDocument]] = {study.FILE: study for study in _STUDIES} | {
    PLAN_FILE: OpenPlan,
    "spot-serve.json": OpenSpotServing,
    "spot-train.json": OpenSpotTraining,
}
_FILES = (MANIFEST_NAME, *_BY_FILE)


def open_run(folder: str | os.PathLike[str]) -> OpenRun:
    """Open a run's folder. One that a crash left unfinished is rebuilt from its records."""
    return OpenRun.of(read_run(folder))


def open(folder: str | os.PathLike[str]) -> Any:
    """Open any result: its folder, its JSON file or a profile's CSV."""
    path = Path(folder).expanduser()
    if path.suffix == ".csv" and path.is_file():
        return OpenProfile.of(ProfileStudy(rows=read_profile(path), complete=True), None)
    for file in [path] if path.name in _FILES else [path / name for name in _FILES]:
        if not file.is_file():
            continue
        if not (kind := _BY_FILE.get(file.name)):
            return open_run(file.parent)
        document = kind.read(file.parent) if issubclass(kind, OpenStudy) else read_document(file, kind)
        return kind.of(document, file.parent)
    if not path.exists():
        raise BadInput(f"Cannot read {path}: there is no such folder. Check the path.")
    near = [file.parent for name in _FILES for file in (path.parent / name, *path.glob(f"*/{name}"))]
    found = [str(place) for place in sorted(near) if any((place / name).is_file() for name in _FILES)]
    example = f", such as {found[-1]}" if found else ""
    raise BadInput(
        f"{path} is not a result of migload. Give the folder of a run, a study or a plan{example}."
    )


def _frame(library: str, table: pa.Table) -> Any:
    if not find_spec(library):
        raise CannotMeasure(f"to_{library}() needs {library}. Install it with: pip install {library}")
    return table.to_pandas() if library == "pandas" else import_module(library).from_arrow(table)
