"""The lifecycle of every study: its folder, lock, document, interruption, resuming and report.

A study's next step depends only on its results so far. So a resumed study starts again from the top,
reuses each stored result, and measures only what is missing.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, Generic

from migload.common.errors import BadInput, MigloadError
from migload.common.files import check_unused, claim_folder, locked, write_document
from migload.common.processes import own_command
from migload.common.progress import given_warnings, note, warn
from migload.common.signals import shielded
from migload.gpu.lease import restoring_at_end
from migload.studies.inputs import Inputs
from migload.studies.kinds import D, StudyKind


class Study(Generic[D]):
    """A subclass checks its input in `__init__`, which changes nothing, and overrides the steps it needs."""

    kind: StudyKind[D]
    folder: Path
    """Set from `measure` on."""
    inputs: Inputs | None = None
    """What the results that a resumed study reuses came from."""
    label: str | None = None
    """For its folder's name, in place of its kind's."""

    def __init__(self, document: D, out: Path | None, *, resume: bool = False) -> None:
        document.started_at = datetime.now().astimezone().isoformat(timespec="seconds")
        document.command = own_command()
        self.document, self._out, self._resume = document, out, resume
        self._warned_before: list[str] = []
        self.resources = ExitStack()
        """Released when `run` ends."""

    def preview(self) -> list[str]:
        """What `run` would change, for a dry run."""
        return []

    def is_retry(self, before: D, folder: Path) -> bool:
        """Whether the same command goes on in `folder` without --resume, as a refusal may advise."""
        return False

    def carry_over(self, before: D, folder: Path) -> None:
        """Take over the results that `folder` holds, or refuse them."""
        self.require_same(before.scenario | before.settings, self.document.scenario | self.document.settings)

    def require_same_inputs(self, before: D, folder: Path) -> None:
        """For a `carry_over` that has found results to reuse."""
        if self.inputs:
            self.inputs.require_unchanged(before.input_hashes, folder)
            self.document.input_hashes = before.input_hashes

    def prepare(self) -> None:
        """Ask for consent and make the last checks. Nothing has been written yet."""

    def measure(self) -> None:
        """Take the measurements, and call `save` after each."""

    def update(self) -> None:
        """Bring the document, and any table beside it, up to date with the measurements so far."""

    def run(self) -> D:
        """However the study ends, its results so far and its report are written. Ctrl-C is raised again."""
        document, earlier = self.document, self.check_folder()
        with self.resources:
            self.resources.enter_context(restoring_at_end())
            self.prepare()
            if self.inputs:
                document.input_hashes = (document.input_hashes or {}) | self.inputs.hashes()
            self.folder = earlier or claim_folder(self._out, self.label or self.kind.name)
            self.resources.enter_context(locked(self.folder, "study"))
            if earlier:
                note(f"Resuming the study in {earlier}.")
            write_document(self.folder / document.FILE, document)
            try:
                self.measure()
                document.complete = True
            except KeyboardInterrupt:
                document.interrupted = True
                raise
            except (MigloadError, OSError) as error:
                document.stopped_by = str(error)
                raise
            finally:
                with shielded():
                    self.save()
                    self.kind.write(document, self.folder)
        return document

    def save(self) -> None:
        self.update()
        self._add_given_warnings()
        write_document(self.folder / self.document.FILE, self.document)

    def _add_given_warnings(self) -> None:
        """`update` may set the warnings afresh. Those of an earlier start may no longer hold, and say so."""
        document, given = self.document, given_warnings()
        dated = {text: f"Before the study was resumed: {text}" for text in self._warned_before}
        now = dict.fromkeys(text for text in (*given, *document.warnings) if text not in dated.values())
        document.warnings = [*now, *(dated[text] for text in dated if text not in now)]
        document.given_warnings = list(dict.fromkeys([*dated, *given]))

    def warn(self, *warnings: str) -> None:
        """Show and store each warning once."""
        for warning in warnings:
            if warning not in self.document.warnings:
                self.document.warnings.append(warning)
                warn(warning)

    def check_folder(self) -> Path | None:
        """The folder to resume, if any. Refuses an --out that is neither empty nor this study's."""
        out = self._out
        if self._resume and out is None:
            raise BadInput("--resume continues the study in a folder. Name it with --out.")
        if out is None or not (self.document.resumable and (out / self.document.FILE).is_file()):
            check_unused(out)
            return None
        before = self.document.read(out)
        if not (self._resume or self.is_retry(before, out)):
            raise BadInput(
                f"{out} already holds a study. Add --resume to continue it, or choose another --out."
            )
        self.carry_over(before, out)
        self._warned_before = before.given_warnings if self._resume else []
        self.document.started_at = before.started_at or self.document.started_at
        return out

    def require_same(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        # Layouts may be added, removed or fixed, because each result records the layout that it ran on.
        if changed := sorted(key for key in {*old, *new} - {"layouts"} if old.get(key) != new.get(key)):
            raise BadInput(
                f"The study in {self._out} was run with a different '{changed[0]}', so its results cannot "
                "be reused. Restore that setting, or choose another --out."
            )
