"""A lease on one GPU. Every change goes through it: journalled first, and undone when the lease ends."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from migload.common.errors import CannotMeasure, MigloadError
from migload.common.files import Document, write_document
from migload.common.progress import note, warn
from migload.common.signals import shielded
from migload.gpu import mig
from migload.gpu.devices import mig_mode, occupant
from migload.gpu.journal import as_root, journal_path
from migload.gpu.limits import power_limit_mw
from migload.gpu.locks import Lock
from migload.gpu.mode import reset_advice
from migload.gpu.nvml import UNAVAILABLE, Gpu, NvmlCode, NvmlFailure, call, session
from migload.gpu.spec import GpuSpec, PowerSetting

CONTAINER_FLAGS = (
    "--cap-add SYS_ADMIN --env NVIDIA_MIG_CONFIG_DEVICES=all (or --privileged, with NVIDIA's container "
    "toolkit 1.18 to 1.20.0)"
)


class Journal(Document):
    """A GPU as migload found it. What is null was not touched."""

    boot_id: str | None = None
    mig_state: mig.MigState | None = None
    power_limit_mw: int | None = None
    clock_locked: bool = False
    """NVML cannot read a clock lock back, so restoring means unlocking."""


class GpuLease:
    def __init__(self, gpu: Gpu, lock: Lock) -> None:
        self.gpu = gpu
        self._lock = lock
        self._journal: Journal | None = None

    @property
    def has_owners_layout(self) -> bool:
        return self._journal is None or self._journal.mig_state is None

    def take_whole(self, own_pids: Collection[int] = ()) -> None:
        """Lock out every other migload, and refuse a GPU on which anyone else works."""
        if not self._lock.acquire():
            raise taken_by_another(self.gpu)
        if other := occupant(self.gpu, own_pids=own_pids):
            raise CannotMeasure(f"{self.gpu} is in use by {other}. Wait for it, or choose other --devices.")

    def set_layout(self, spec: GpuSpec) -> None:
        with needing_root(self.gpu):
            mode = mig_mode(self.gpu)
            if mode and mode[0] != mode[1]:
                advice = reset_advice(self.gpu, mode[1])
                raise CannotMeasure(f"{self.gpu} has a change of MIG mode waiting for a reset. {advice}")
            if self.has_owners_layout:
                self._remember(mig_state=mig.read_state(self.gpu))
            mig.apply_spec(self.gpu, spec)
            # A change of mode may reset the GPU, and with it a limit that its owner had set.
            _set_limit(self.gpu, self._remember().power_limit_mw)

    def set_power(self, setting: PowerSetting) -> None:
        with needing_root(self.gpu):
            before = self._remember()
            _set_limit(self.gpu, round(setting.limit_w * 1000) if setting.limit_w else before.power_limit_mw)
            if setting.clock_mhz:
                self._lock_clock(setting.clock_mhz, was_locked=before.clock_locked)
            elif before.clock_locked:
                call("DeviceResetGpuLockedClocks", self.gpu.handle)

    def reset_power(self) -> None:
        if self._journal:
            self.set_power(PowerSetting())

    def _lock_clock(self, mhz: int, *, was_locked: bool) -> None:
        self._remember(clock_locked=True)
        try:
            call("DeviceSetGpuLockedClocks", self.gpu.handle, mhz, mhz)
        except NvmlFailure as failure:
            if failure.code in UNAVAILABLE:
                self._remember(clock_locked=was_locked)
            raise

    def _remember(self, **earlier: object) -> Journal:
        self._lock.require_real()
        journal = self._journal or Journal(boot_id=boot_id(), power_limit_mw=power_limit_mw(self.gpu))
        journal = journal.model_copy(update=earlier)
        if journal != self._journal:
            with shielded():
                write_document(journal_path(self.gpu.uuid), journal)
                self._journal = journal
        return journal

    def undo(self) -> None:
        if self._journal is None:
            return
        with shielded():
            try:
                put_back(self.gpu, self._journal)
            except MigloadError as error:
                raise CannotMeasure(
                    f"Restoring {self.gpu} failed. {error} Then run: migload restore"
                ) from error
            note(f"{self.gpu} is restored.")


# The tuner holds a GPU around the layout that it tunes, and a lock cannot be taken twice.
_held: dict[str, GpuLease] = {}
_keepers: list[ExitStack] = []


@contextmanager
def restoring_at_end() -> Iterator[None]:
    """Leases taken in the block last until its end, so that MIG mode does not go back between layouts."""
    with ExitStack() as keeper:
        _keepers.append(keeper)
        keeper.callback(_keepers.remove, keeper)
        yield


@contextmanager
def lease(gpu: Gpu) -> Iterator[GpuLease]:
    """Hold `gpu` beside other migloads that change nothing.

    Nested leases end with the outermost, but each takes its power settings with it.
    """
    if gpu.uuid not in _held and _keepers:
        _keepers[0].enter_context(session())
        _keepers[0].enter_context(_outermost(gpu))
    if gpu.uuid not in _held:
        with _outermost(gpu) as held:
            yield held
        return
    try:
        yield _held[gpu.uuid]
    finally:
        _held[gpu.uuid].reset_power()


@contextmanager
def _outermost(gpu: Gpu) -> Iterator[GpuLease]:
    with Lock(gpu.uuid) as lock:
        if not lock.acquire(shared=True):
            raise taken_by_another(gpu)
        if os.path.lexists(journal_path(gpu.uuid)):
            raise CannotMeasure(f"An earlier migload left {gpu} changed. First run: migload restore")
        held = _held[gpu.uuid] = GpuLease(gpu, lock)
        try:
            yield held
        except BaseException:
            # A failed clean-up must not hide the error that led here.
            try:
                held.undo()
            except MigloadError as failure:
                warn(str(failure))
            raise
        else:
            held.undo()
        finally:
            del _held[gpu.uuid]


def put_back(gpu: Gpu, journal: Journal) -> None:
    """Restore all that can be restored, and drop the journal only if that is everything."""
    actions: list[Callable[[], object]] = []
    if journal.mig_state:
        actions.append(partial(mig.apply_state, gpu, journal.mig_state))
    if journal.clock_locked:
        actions.append(lambda: call("DeviceResetGpuLockedClocks", gpu.handle))
    actions.append(partial(_set_limit, gpu, journal.power_limit_mw))
    failures = []
    for action in actions:
        try:
            _twice(action)
        except MigloadError as failure:
            failures.append(failure)
    if failures:
        with needing_root(gpu):
            raise failures[0]
    journal_path(gpu.uuid).unlink(missing_ok=True)


@contextmanager
def needing_root(gpu: Gpu) -> Iterator[None]:
    try:
        yield
    except NvmlFailure as failure:
        if failure.code == NvmlCode.NO_PERMISSION:
            raise CannotMeasure(
                f"Changing {gpu} needs root. A container also needs {CONTAINER_FLAGS}. Run: {as_root()}"
            ) from failure
        if failure.code == NvmlCode.IN_USE:
            raise CannotMeasure(
                f"A program holds {gpu} open. Find it with: sudo fuser -v /dev/nvidia*"
            ) from failure
        raise


def taken_by_another(gpu: Gpu) -> CannotMeasure:
    return CannotMeasure(f"Another migload is using {gpu}. Wait for it, or choose other --devices.")


def boot_id() -> str | None:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def _set_limit(gpu: Gpu, limit_mw: int | None) -> None:
    if limit_mw is not None and power_limit_mw(gpu) != limit_mw:
        call("DeviceSetPowerManagementLimit", gpu.handle, limit_mw)


def _twice(action: Callable[[], object]) -> None:
    try:
        action()
    except NvmlFailure as failure:
        if failure.code == NvmlCode.IN_USE:
            raise
        action()
