"""A run under way. It alone changes the manifest and writes the folder, until the run is summarised."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime, timedelta
from pathlib import Path
from shlex import quote
from time import monotonic_ns

from migload.common.errors import CannotMeasure
from migload.common.files import write_document
from migload.common.progress import given_warnings, note
from migload.common.signals import shielded
from migload.common.units import NS_PER_S
from migload.load.messages import Finished, RecordBatch, Rescale
from migload.results.folder import MANIFEST_NAME, Run, begin_run, finish_run
from migload.results.manifest import LoadStep, Manifest, ServerEvent
from migload.results.storage import append_batch, logged_requests

# Up to here, a summary and its reports take a few seconds, which a stop signal can wait for.
_QUICK_REQUESTS = 1_000_000
_TOGETHER_S = 0.5


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, once the partial run has been saved."""

    def __init__(self, run: Run) -> None:
        self.run = run


class ActiveRun:
    result: Run
    """Set once the block of `recording` has ended."""

    def __init__(self, folder: Path, placeholder: Manifest, *, of_study: bool = False) -> None:
        """`placeholder` is stored if Ctrl-C comes before `begin`. A study keeps the command's warnings."""
        self.folder, self._of_study = folder, of_study
        self.manifest = placeholder
        """Others only read it."""
        self._begun = self._loaded = self._disk_failed = False
        self._step_began_s = 0.0

    @property
    def spoilt(self) -> bool:
        """A fault of ours has made the run invalid, so more load is of no use."""
        return bool(self.manifest.faults)

    @property
    def whole(self) -> bool:
        """Every engine played its schedule to the end."""
        return self.manifest.complete and not self.spoilt

    @contextmanager
    def recording(self, report: Callable[[Run], None] = lambda run: None) -> Iterator[None]:
        """Summarise the run after the block. Ctrl-C in the block comes out as `Interrupted`."""
        try:
            yield
        except KeyboardInterrupt:
            # A run that was measured to its end keeps its verdict.
            self.manifest.interrupted = not self.manifest.complete
            raise Interrupted(self._summarise(report)) from None
        except Exception:
            if self._loaded:
                self._summarise(report)
            raise
        self.result = self._summarise(report)

    def begin(self, manifest: Manifest) -> None:
        self.manifest = manifest
        begin_run(self.folder, manifest)
        self._begun = True

    def start_clock(self, origin_ns: int, workers: int) -> None:
        """The records' clock reads 0 at `origin_ns` of the monotonic one."""
        ahead = timedelta(seconds=(origin_ns - monotonic_ns()) / NS_PER_S)
        self.manifest.started_at = (datetime.now().astimezone() + ahead).isoformat()
        self.manifest.clock_origin_ns, self.manifest.workers = origin_ns, workers
        self._store(self._save)

    def prolong(self, warmup_s: float) -> None:
        self.manifest.warmup_s = warmup_s
        self._store(self._save)

    def rescale(self, at_s: float, order: Rescale) -> None:
        self.manifest.rate_scale = order.first
        self._load_step(at_s, may_be_first=False).scale = order.scale
        self._store(self._save)

    def count_users(self, at_s: float, users: int) -> None:
        loads = self.manifest.loads
        if users != (loads[-1].users if loads else 0):
            self._load_step(at_s, may_be_first=True).users = users

    def _load_step(self, at_s: float, *, may_be_first: bool) -> LoadStep:
        """Changes that come together are one step. The first users stand for the start of the run."""
        if not (loads := self.manifest.loads):
            loads.append(LoadStep())
            self._step_began_s = at_s
        if at_s - self._step_began_s > _TOGETHER_S or not (may_be_first or loads[1:]):
            loads.append(loads[-1].model_copy(update={"at_s": at_s}))
            self._step_began_s = at_s
        return loads[-1]

    def add_records(self, batch: RecordBatch) -> None:
        if batch.rows:
            self._store(lambda: append_batch(self.folder, batch.rows, batch.errors))

    def warn(self, *warnings: str) -> None:
        self.manifest.warn(warnings)

    def add_fault(self, fault: str) -> None:
        self.manifest.faults.append(fault)

    def end_schedule(
        self, endings: Sequence[Finished], events: list[ServerEvent], *, cut_short: bool
    ) -> None:
        """`endings` are from the engines that reported their last record."""
        manifest = self.manifest
        all_ended = len(endings) == manifest.workers
        manifest.complete, manifest.events = all_ended and not cut_short, events
        if all_ended and not self._disk_failed:
            manifest.scheduled = sum(ending.scheduled for ending in endings)
            end_s = max(ending.end_ns for ending in endings) / NS_PER_S
            manifest.duration_s = max(0.0, round(end_s - manifest.warmup_s, 9))
        if manifest.scheduled == 0:
            # Without a log, a run that sent nothing would pass for one whose records were lost.
            self._store(lambda: append_batch(self.folder, b"", [""]))
        self._loaded = True

    def checkpoint(self) -> None:
        """Save what is known, in case of a kill. A full disk is reported when the run is summarised."""
        with suppress(OSError), shielded():
            self._save()

    def _save(self) -> None:
        self.manifest.warn(() if self._of_study else given_warnings())
        write_document(self.folder / MANIFEST_NAME, self.manifest)

    def _store(self, write: Callable[[], None]) -> None:
        if self._disk_failed:
            return
        try:
            write()
        except OSError as error:
            self._disk_failed = True
            self.add_fault(f"Cannot write to {self.folder}: {error.strerror}. Free some space.")

    def _summarise(self, report: Callable[[Run], None]) -> Run:
        """If this fails or is cut short, the records are still there."""
        folder, run = self.folder, None
        command = f"migload report {quote(str(folder))}"
        if long := (requests := logged_requests(folder)) > _QUICK_REQUESTS:
            note(f"Summarising about {requests:,} requests. If you stop that, run: {command}")
        try:
            with nullcontext() if long else shielded():
                if not self._begun:
                    self.begin(self.manifest)
                self._save()
                report(run := finish_run(folder, self.manifest))
        except KeyboardInterrupt:
            if run:
                raise Interrupted(run) from None
            raise
        except OSError as error:
            raise CannotMeasure(
                f"Cannot write to {folder}: {error.strerror}. The records so far are kept. "
                f"Free some space, then run: {command}"
            ) from error
        return run
