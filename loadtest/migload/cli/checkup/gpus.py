"""What NVML says of the driver and of each GPU."""

from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from migload.cli.checkup.diagnosis import Diagnosis
from migload.gpu.builds import BRANCHES, way_forward
from migload.gpu.devices import may_hide_tenants, mig_devices, mig_enabled, mig_mode, occupant
from migload.gpu.given import is_administrator, may_cut
from migload.gpu.installed import runtime_obstacle
from migload.gpu.lease import CONTAINER_FLAGS
from migload.gpu.limits import power_range
from migload.gpu.mig import type_name
from migload.gpu.mode import reset_advice
from migload.gpu.nvml import Gpu, NvmlCode, NvmlFailure, driver_versions, session, why_no_gpu
from migload.gpu.readiness import ComputeMode, capability, compute_mode, cuda_host, mode_fix
from migload.gpu.sensors import Sensor


def driver_check() -> Diagnosis:
    try:
        with session():
            versions = driver_versions()
    except NvmlFailure as failure:
        if failure.code != NvmlCode.LIBRARY_NOT_FOUND:
            return Diagnosis("Driver", "failed", str(failure), "Get `nvidia-smi -L` to work.")
        fix = "CPU slices and remote servers work without it. In a container, start it with --gpus."
        return Diagnosis("Driver", "note", str(failure), fix)
    found = f"{versions['driver']}, CUDA {versions.get('cuda', 'unknown')}"
    if reason := why_no_gpu():
        return Diagnosis("Driver", "note", f"{found}. {reason}", "Check `nvidia-smi -L`.")
    if int(versions["driver"].partition(".")[0]) < min(BRANCHES.values()):
        fix = f"Upgrade the driver to R{max(BRANCHES.values())} or later."
        return Diagnosis("Driver", "failed", f"{found}, which is too old for Triton and ONNX Runtime", fix)
    return Diagnosis("Driver", "ok", found)


def gpu_checks(gpu: Gpu) -> Iterator[Diagnosis]:
    for topic, check in {
        "MIG": _mig,
        "tenants": _tenants,
        "power": _power,
        "permissions": _permissions,
    }.items():
        name = f"{gpu}, {topic}"
        try:
            found, fix = check(gpu)
        except NvmlFailure as failure:
            yield _unreadable(name, gpu, failure)
        else:
            yield Diagnosis(name, "note" if fix else "ok", found, fix)


def serving_checks(gpu: Gpu, *, embedded: bool) -> list[Diagnosis]:
    """`embedded` says that the embedded Triton would serve here, so that what stops it is a failure."""
    try:
        return [_compute_mode(gpu, embedded), _runtime(gpu, embedded)]
    except NvmlFailure as failure:
        return [_unreadable(f"{gpu}, CUDA", gpu, failure)]


def gpu_facts(gpu: Gpu) -> dict[str, Any]:
    mode = mig_mode(gpu)
    return {
        "index": gpu.index,
        "name": gpu.name,
        "type": type_name(gpu),
        "compute_capability": f"{capability(gpu) / 10:.1f}",
        "compute_mode": compute_mode(gpu).name,
        "mig": mode and mode[0],
        "slices": [device.name for device in mig_devices(gpu)],
        "power_limit_w": power_range(gpu).current_w,
    }


def _unreadable(name: str, gpu: Gpu, failure: NvmlFailure) -> Diagnosis:
    fix = f"Look for Xid errors with: sudo dmesg. Then: sudo nvidia-smi -i {gpu.index} --gpu-reset"
    return Diagnosis(name, "failed", str(failure), fix)


def _compute_mode(gpu: Gpu, embedded: bool) -> Diagnosis:
    name, mode = f"{gpu}, compute mode", compute_mode(gpu)
    if mode == ComputeMode.DEFAULT:
        return Diagnosis(name, "ok", mode.name)
    if mode == ComputeMode.PROHIBITED:
        return Diagnosis(name, "failed", f"{mode.name}, so nothing can run on it", mode_fix(gpu))
    found = f"{mode.name}, which admits one process: not the embedded Triton, nor servers that take turns"
    return Diagnosis(name, "failed" if embedded else "note", found, mode_fix(gpu))


def _runtime(gpu: Gpu, embedded: bool) -> Diagnosis:
    name, host = f"{gpu}, ONNX Runtime's build", cuda_host([gpu])
    if not (reason := runtime_obstacle(host)):
        return Diagnosis(name, "ok", f"suits this driver, and compute capability {capability(gpu) / 10:.1f}")
    if embedded and find_spec("onnxruntime"):
        return Diagnosis(name, "failed", reason, way_forward(host))
    return Diagnosis(name, "note", f"{reason} Only the embedded Triton needs it.", way_forward(host))


def _mig(gpu: Gpu) -> tuple[str, str | None]:
    mode = mig_mode(gpu)
    if mode is None:
        return "not supported", "Use the slice 'gpu', and share it by time-slicing or MPS."
    if mode[0] != mode[1]:
        return "a change of mode is waiting for a reset", reset_advice(gpu, mode[1])
    if not mode[0]:
        return "off; a layout turns it on", None
    if names := [device.name for device in mig_devices(gpu)]:
        return f"on, with {', '.join(names)}", None
    return "on, with no instances", f"Name a layout, or run: sudo nvidia-smi -i {gpu.index} -mig 0"


def _tenants(gpu: Gpu) -> tuple[str, str | None]:
    if other := occupant(gpu):
        return f"in use by {other}", "migload takes only idle slices. Wait, or choose other --devices."
    if may_hide_tenants(gpu):
        return (
            "idle as far as it can be seen",
            "For energy, measure as root, or on all of its slices.",
        )
    return "idle", None


def _power(gpu: Gpu) -> tuple[str, str | None]:
    with closing(Sensor(gpu)) as sensor:
        reading = sensor.power()
    if "power_w" not in reading:
        return "not reported", "Read it on the host, with `power: {source: dcgm}` or an nvidia-smi log."
    counter = "with" if "energy_j" in reading else "without"
    return f"{reading['power_w']:.0f} W, {counter} an energy counter", None


def _permissions(gpu: Gpu) -> tuple[str, str | None]:
    fix = f"To change layouts or power, run migload under sudo; in a container, add {CONTAINER_FLAGS}."
    if mig_enabled(gpu) and not may_cut(gpu):
        return "may use existing instances, but not change them", fix
    if is_administrator():
        return "may change MIG and power settings", None
    if mig_enabled(gpu):
        return "may change instances, but not the mode or power", fix
    return "may use it, but not change it", fix
