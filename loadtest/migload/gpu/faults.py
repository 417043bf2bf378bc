"""Failures of the CUDA stack. They reach us only as text, in a server's log or in its answer."""

import re
from enum import Enum


class GpuFault(Enum):
    """Each value says what happened and what to do. None of them is the fault of a request."""

    OLD_DRIVER = (
        "The NVIDIA driver is missing, or too old for the server's CUDA. "
        "Run `migload doctor` for the build or driver that fits."
    )
    NO_KERNEL = (
        "The server has no kernels for this GPU's architecture. Run `migload doctor` for a build that has, "
        "or choose a newer 'image'."
    )
    NO_MEMORY = (
        "The server ran out of memory. Lower 'max_batch' or 'instances', put fewer models on the slice, "
        "or choose a larger slice."
    )
    BUSY = "The GPU admits no further process. Look at its compute mode and its users in `nvidia-smi`."
    NO_LIBRARY = (
        "A CUDA or cuDNN library is missing. Run `make setup`, or install the extra that "
        "`migload doctor` names, which brings them."
    )
    CUDNN = (
        "cuDNN failed. The usual cause is a second cuDNN, of another version, in LD_LIBRARY_PATH: "
        "take it out. If there is none, install migload again in a new venv."
    )


# The first match counts, since cuDNN also reports the faults above it in its own words.
_SIGNS = {
    GpuFault.OLD_DRIVER: r"driver version is insufficient|cudaErrorInsufficientDriver|unsupported toolchain"
    r"|NVIDIA driver on your system is too old",
    GpuFault.NO_KERNEL: r"no kernel image is available|cudaErrorNoKernelImageForDevice|ARCH_MISMATCH",
    GpuFault.NO_MEMORY: r"(?i:out of memory|(can't|cannot|failed to|unable to) allocate)|MemoryError"
    r"|Available memory of \d+ is smaller|ALLOC(ATION)?_FAILED|cudaErrorMemoryAllocation|bad_alloc"
    r"|No available memory for the cache blocks|less than desired GPU memory utilization|Not enough memory"
    r"|larger than the (available KV cache memory|maximum number of tokens that can be stored)",
    GpuFault.BUSY: r"busy or unavailable|cudaErrorDevicesUnavailable",
    GpuFault.NO_LIBRARY: r"lib(cu|nv)\w+\.so[.\d]*: cannot open|cuDNN is unavailable",
    GpuFault.CUDNN: r"CUDNN(_FE)? failure|CUDNN_(STATUS|BACKEND)_",
}


def find_fault(text: str) -> GpuFault | None:
    return next((fault for fault, signs in _SIGNS.items() if re.search(signs, text)), None)
