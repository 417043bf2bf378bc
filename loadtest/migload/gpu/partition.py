"""From the slices that a layout wants to devices that servers can use, and back."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from migload.common.errors import BadInput, CannotMeasure
from migload.common.progress import step
from migload.gpu.caps import check_uncapped
from migload.gpu.choice import ChosenGpu, assign, choose
from migload.gpu.consent import ask
from migload.gpu.devices import MigDevice, mig_devices, mig_enabled, mig_mode, occupant, wait_for_exits
from migload.gpu.geometry import place, placement_name
from migload.gpu.lease import CONTAINER_FLAGS, GpuLease, lease, taken_by_another
from migload.gpu.limits import check_setting, power_range
from migload.gpu.locks import Lock, held_alone
from migload.gpu.mig import detect_type, instance_start, type_name
from migload.gpu.mode import check_can_turn_off
from migload.gpu.notation import WHOLE_GPU
from migload.gpu.nvml import Gpu, driver_versions, session
from migload.gpu.spec import GpuSpec, PowerSetting


@dataclass(frozen=True)
class GpuSlice:
    """A MIG device, or a GPU without MIG. `uuid` is what CUDA_VISIBLE_DEVICES takes."""

    uuid: str
    name: str
    start: int | None
    gpu: str
    gpu_type: str
    size: int
    """Its compute slices."""


@dataclass(frozen=True)
class Partition:
    slices: list[list[GpuSlice]]
    """For each GPU, in the order of its spec."""
    gpus: list[str]
    hardware: dict[str, Any]
    warnings: list[str]


@dataclass
class _GpuWork:
    """What must be done to one GPU."""

    choice: ChosenGpu
    held: GpuLease
    spec: GpuSpec
    recut: bool = False
    repower: bool = False
    changes: list[str] = field(default_factory=list)


def preview_partition(specs: Sequence[GpuSpec] | None, devices: Sequence[int | str] = ()) -> list[str]:
    """What `partition` would change, for a dry run."""
    with _planned(specs, devices) as jobs:
        return [line for job in jobs for line in _describe(job)]


@contextmanager
def partition(
    specs: Sequence[GpuSpec] | None, devices: Sequence[int | str] = (), *, yes: bool = False
) -> Iterator[Partition]:
    """Give each spec one of `devices`, and restore them afterwards. None takes them as they are."""
    with _planned(specs, devices) as jobs, ExitStack() as stack:
        if changing := [job for job in jobs if job.changes]:
            lines = [line for job in changing for line in _describe(job)]
            ask([*lines, "migload puts all of this back when it ends."], yes=yes)
        for job in changing:
            _carry_out(job)
        slices = [_occupy(job, stack) for job in jobs]
        yield Partition(
            slices=slices,
            gpus=[job.choice.gpu.uuid for job in jobs],
            hardware=driver_versions() | {"gpus": [_facts(job) for job in jobs]},
            warnings=[
                f"Without root, migload cannot check where the slices of {job.choice.gpu} start."
                for job, found in zip(jobs, slices, strict=True)
                if any(start is not None for start in job.spec.starts) and found[0].start is None
            ],
        )


@contextmanager
def _planned(specs: Sequence[GpuSpec] | None, devices: Sequence[int | str]) -> Iterator[list[_GpuWork]]:
    check_uncapped()
    with session(), ExitStack() as stack:
        choices = choose(devices) if specs is None else assign(specs, choose(devices))
        leases = [stack.enter_context(lease(choice.gpu)) for choice in choices]
        for choice in choices:
            wait_for_exits(choice.gpu)
        specs = specs or [_as_it_is(choice) for choice in choices]
        yield [_plan(*entry) for entry in zip(choices, leases, specs, strict=True)]


def _as_it_is(choice: ChosenGpu) -> GpuSpec:
    gpu = choice.gpu
    if not mig_enabled(gpu):
        return GpuSpec((WHOLE_GPU,))
    if idle := _idle_devices(choice):
        return GpuSpec(tuple(device.name for device in idle))
    if mig_devices(gpu):
        other = occupant(gpu) or "another migload"
        raise CannotMeasure(f"{gpu} has no idle MIG instance: it is in use by {other}. Wait for one.")
    raise CannotMeasure(
        f"{gpu} has MIG on and no instances, so nothing can run on it. Name a layout, "
        f"or turn MIG off: sudo nvidia-smi -i {gpu.index} -mig 0"
    )


def _idle_devices(choice: ChosenGpu) -> list[MigDevice]:
    return [
        device
        for device in mig_devices(choice.gpu)
        if (choice.only is None or device.uuid in choice.only)
        and not held_alone(device.uuid)
        and not occupant(choice.gpu, device)
    ]


def _match(choice: ChosenGpu, spec: GpuSpec) -> list[MigDevice] | None:
    """An idle MIG device for each wanted slice, if there is one for all."""
    known = detect_type(choice.gpu)
    free = {device: instance_start(choice.gpu, device.instance_id) for device in _idle_devices(choice)}
    starts = spec.starts or (None,) * len(spec.slices)
    matched: dict[int, MigDevice] = {}
    for index in sorted(range(len(starts)), key=lambda index: starts[index] is None):
        name = spec.slices[index]
        if "gb" not in name and known:
            name = known.profile(name).name
        suitable = [
            device
            for device, start in free.items()
            if (device.name == name or ("gb" not in name and device.name.startswith(f"{name}.")))
            and (starts[index] is None or start in (None, starts[index]))
        ]
        if not suitable:
            return None
        matched[index] = suitable[0]
        del free[suitable[0]]
    return [matched[index] for index in range(len(starts))]


def _plan(choice: ChosenGpu, held: GpuLease, spec: GpuSpec) -> _GpuWork:
    gpu, job = choice.gpu, _GpuWork(choice, held, spec)
    job.recut = mig_enabled(gpu) if spec.whole else _match(choice, spec) is None
    if job.recut:
        job.changes += _layout_changes(gpu, spec)
    if any(spec.power) and (power_changes := _power_changes(gpu, spec.power)):
        job.changes += power_changes
        job.repower = True
    if job.changes and choice.only is not None:
        raise CannotMeasure(
            f"You chose only some MIG devices of {gpu}. They are busy or do not match the layout, which "
            f"would change the whole GPU. Choose a layout that matches them, or use --devices {gpu.index}."
        )
    if job.changes or spec.whole:
        held.take_whole()
    if job.recut and spec.whole and held.has_owners_layout:
        check_can_turn_off(gpu)
    return job


def _layout_changes(gpu: Gpu, spec: GpuSpec) -> list[str]:
    if mig_mode(gpu) is None:
        raise BadInput(f"{gpu} has no MIG. Use the slice '{WHOLE_GPU}', and share it with `servers: N`.")
    existing = ", ".join(device.name for device in mig_devices(gpu))
    changes = [f"destroy its MIG instances: {existing}"] if existing else []
    if spec.whole:
        return [*changes, "turn MIG off"]
    if not mig_enabled(gpu):
        changes.append("turn MIG on")
    known = detect_type(gpu)
    wanted = placement_name(place(known, spec.slices, spec.starts)) if known else ", ".join(spec.slices)
    return [*changes, f"create {wanted}"]


def _power_changes(gpu: Gpu, setting: PowerSetting) -> list[str]:
    allowed, changes = power_range(gpu), []
    check_setting(gpu, allowed, setting)
    if setting.limit_w not in (None, allowed.current_w):
        changes.append(f"set the power limit from {allowed.current_w:g} W to {setting.limit_w:g} W")
    if setting.clock_mhz:
        changes.append(f"lock the clock at {setting.clock_mhz} MHz (afterwards it is unlocked)")
    return changes


def _describe(job: _GpuWork) -> list[str]:
    if not job.changes:
        return [f"{job.choice.gpu} needs no change for {', '.join(job.spec.slices)}."]
    return [f"On {job.choice.gpu}, migload will:", *(f"  - {change}" for change in job.changes)]


def _carry_out(job: _GpuWork) -> None:
    # Someone may have started a process while we waited for consent.
    job.held.take_whole()
    with step(f"Setting up {job.choice.gpu}"):
        if job.recut:
            job.held.set_layout(job.spec)
        if job.repower:
            job.held.set_power(job.spec.power)


def _occupy(job: _GpuWork, stack: ExitStack) -> list[GpuSlice]:
    """Read the devices back and lock them. UUIDs hold only until the next change."""
    gpu, kind = job.choice.gpu, type_name(job.choice.gpu)
    if job.spec.whole:
        known = detect_type(gpu)
        return [GpuSlice(gpu.uuid, WHOLE_GPU, None, gpu.uuid, kind, known.compute_slices if known else 1)]
    devices = _match(job.choice, job.spec)
    if devices is None:
        raise CannotMeasure(
            f"{gpu} does not show {', '.join(job.spec.slices)} as idle devices. Someone else has taken them, "
            f"or this container cannot see new MIG devices: start it with {CONTAINER_FLAGS}."
        )
    if not all(stack.enter_context(Lock(device.uuid)).acquire() for device in devices):
        raise taken_by_another(gpu)
    return [
        GpuSlice(d.uuid, d.name, instance_start(gpu, d.instance_id), gpu.uuid, kind, d.compute_slices)
        for d in devices
    ]


def _facts(job: _GpuWork) -> dict[str, Any]:
    gpu = job.choice.gpu
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "type": type_name(gpu),
        "power_limit_w": power_range(gpu).current_w,
        "clock_mhz": job.spec.clock_mhz,
        "mig_devices": [
            {"uuid": device.uuid, "slice": device.name, "instance_id": device.instance_id}
            for device in mig_devices(gpu)
        ],
    }
