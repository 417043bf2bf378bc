"""What stops a server from computing on a GPU, as far as that is known before one starts."""

from collections.abc import Sequence
from enum import IntEnum

from migload.common.errors import CannotMeasure
from migload.gpu.builds import CudaHost, way_forward
from migload.gpu.choice import choose
from migload.gpu.installed import runtime_obstacle
from migload.gpu.nvml import Gpu, call, optional, session


class ComputeMode(IntEnum):
    DEFAULT = 0
    EXCLUSIVE_THREAD = 1
    PROHIBITED = 2
    EXCLUSIVE_PROCESS = 3


def compute_mode(gpu: Gpu) -> ComputeMode:
    return ComputeMode(optional("DeviceGetComputeMode", gpu.handle) or 0)


def capability(gpu: Gpu) -> int:
    major, minor = call("DeviceGetCudaComputeCapability", gpu.handle)
    return int(10 * major + minor)


def cuda_host(gpus: Sequence[Gpu]) -> CudaHost:
    version = call("SystemGetCudaDriverVersion")
    return CudaHost((version // 1000, version % 1000 // 10), set(map(capability, gpus)))


def mode_fix(gpu: Gpu) -> str:
    return f"Run: sudo nvidia-smi -i {gpu.index} --compute-mode=DEFAULT"


def check_ready(devices: Sequence[int | str], *, crowded: bool, own_runtime: bool) -> None:
    """Refuse GPUs of which none can serve.

    `crowded` says that several processes will open one device without MPS, and `own_runtime` that they
    will compute with the ONNX Runtime that is installed beside migload.
    """
    with session():
        reasons = [_obstacle(choice.gpu, crowded, own_runtime) for choice in choose(devices)]
    if all(reasons):
        raise CannotMeasure(reasons[0])


def _obstacle(gpu: Gpu, crowded: bool, own_runtime: bool) -> str | None:
    mode = compute_mode(gpu)
    if mode == ComputeMode.PROHIBITED:
        return f"{gpu} is in the compute mode {mode.name}, so nothing can run on it. {mode_fix(gpu)}"
    if mode != ComputeMode.DEFAULT and crowded:
        return (
            f"{gpu} is in the compute mode {mode.name}, which admits one process, and this layout has "
            f"several. The embedded Triton alone is two. Use `sharing: mps`, or change the mode. "
            f"{mode_fix(gpu)}"
        )
    if own_runtime and (reason := runtime_obstacle(host := cuda_host([gpu]))):
        return f"The embedded Triton cannot serve on {gpu}. {reason} {way_forward(host)}"
    return None
