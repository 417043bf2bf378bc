"""Holding a layout's slices: MIG instances, whole GPUs or CPU cores."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from migload.common.errors import BadInput, CannotMeasure
from migload.common.processes import usable_cpus
from migload.gpu.mps import Mps, check_installed, mps_daemon
from migload.gpu.notation import WHOLE_GPU
from migload.gpu.nvml import why_no_gpu
from migload.gpu.partition import GpuSlice, partition
from migload.gpu.spec import GpuSpec
from migload.scenario.layout import Layout, SliceSpec
from migload.scenario.schema import Scenario
from migload.serving.layout import GpuLayout, Slice, cpu_slices, gpu_layouts

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Reservation:
    slices: list[Slice]
    device: Literal["gpu", "cpu"]
    gpus: list[str] = field(default_factory=list)
    """The UUIDs of the real GPUs among them."""
    hardware: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    mps: dict[str, Mps] = field(default_factory=dict)
    """By the UUID of the slice that the daemon serves."""

    @property
    def specs(self) -> list[SliceSpec]:
        return [where.spec for where in self.slices]


@dataclass(frozen=True)
class GpuRequest:
    """Slices that only the hardware can hand out."""

    layouts: list[GpuLayout] | None
    """None takes the chosen GPUs as they are."""
    devices: Sequence[int | str]

    @property
    def specs(self) -> list[SliceSpec]:
        if self.layouts is None:
            return [SliceSpec(slice=WHOLE_GPU)]
        return [spec for each in self.layouts for spec in each.slices]

    @property
    def gpu_specs(self) -> list[GpuSpec] | None:
        return None if self.layouts is None else [layout.spec for layout in self.layouts]


SlicePlan = Reservation | GpuRequest


def plan_slices(scenario: Scenario, layout_name: str | None) -> SlicePlan:
    """Check a layout against this machine, and change nothing. With no name, choose one that suits it."""
    layout = scenario.layouts[scenario.layout_name(layout_name) or ""] if layout_name else None
    if layout and layout.on_cpu:
        return _pinned(layout)
    layouts, devices = gpu_layouts(layout, scenario.devices) if layout else (None, scenario.devices)
    if reason := why_no_gpu():
        if layout or devices:
            raise CannotMeasure(
                f"{f'The layout {layout_name!r}' if layout else 'devices'} needs a GPU. {reason} "
                "Without one, use CPU slices such as 2x1cpu, or rehearse the layout: `migload run`, "
                "`migload capacity` and `migload compare` take --emulate PROFILE."
            )
        return _pinned(Layout.model_validate(f"{max(1, len(usable_cpus()) - 1)}cpu"))
    request = GpuRequest(layouts, devices)
    if any(spec.sharing == "mps" for spec in request.specs):
        check_installed()
    return request


@contextmanager
def reserve_slices(plan: SlicePlan, log_folder: Path, *, yes: bool) -> Iterator[Reservation]:
    """The planned slices, with no servers on them. The GPUs are put back on exit."""
    if isinstance(plan, Reservation):
        yield plan
        return
    with partition(plan.gpu_specs, plan.devices, yes=yes) as held, ExitStack() as stack:
        found = [device for devices in held.slices for device in devices]
        specs = plan.specs if plan.layouts else plan.specs * len(found)
        pairs = list(zip(specs, found, strict=True))
        mps = {
            d.uuid: stack.enter_context(mps_daemon(d.uuid, log_folder))
            for s, d in pairs
            if s.sharing == "mps"
        }
        # One core is the load generator's.
        threads = max(1, (len(usable_cpus()) - 1) // sum(spec.servers for spec in specs))
        slices = [_on_gpu(spec, device, mps.get(device.uuid), threads) for spec, device in pairs]
        yield Reservation(slices, "gpu", held.gpus, held.hardware, list(held.warnings), mps)


def _on_gpu(spec: SliceSpec, device: GpuSlice, mps: Mps | None, threads: int) -> Slice:
    confinement = mps.client_env(spec.mps_threads) if mps else {"CUDA_VISIBLE_DEVICES": device.uuid}
    return Slice(spec, **vars(device), env=cpu_env(threads) | confinement).with_spec(slice=device.name)


def cpu_env(threads: int) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ""} | dict.fromkeys(_THREAD_VARIABLES, str(threads))


def _pinned(layout: Layout) -> Reservation:
    """Cores are taken from the top, since interrupts favour the first ones."""
    cpus, unpinned = usable_cpus(), cpu_slices(layout)
    needed = sum(entry.size for entry in unpinned)
    if needed > len(cpus):
        raise BadInput(
            f"The layout's CPU slices need {needed} cores, and migload may use {len(cpus)} here. "
            "Make them fewer or smaller, or let them share cores with `servers: N`."
        )
    free = iter(cpus[len(cpus) - needed :])
    slices = [
        replace(entry, cpus=tuple(next(free) for _ in range(entry.size)), env=cpu_env(entry.size))
        for entry in unpinned
    ]
    crowded = "The slices take every core, so the load generator competes with them. Leave it one."
    return Reservation(slices, "cpu", warnings=[crowded] if needed == len(cpus) else [])
