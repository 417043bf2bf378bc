"""Limits that a scheduler puts on a job's share of a GPU. NVML shows none of them."""

import os
import re
from contextlib import suppress

from migload.common.errors import CannotMeasure
from migload.gpu.mps import THREADS, inherited_threads

_HAMI = re.compile(r"CUDA_DEVICE_(SM|MEMORY)_LIMIT(_\d+)?")
_MPS_MEMORY = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"


def check_uncapped() -> None:
    """Figures from a part of a slice would pass for the whole slice's."""
    if cap := _mps_cap() or _hami_cap():
        raise CannotMeasure(
            f"This job has only part of its GPU or slice, since {cap}. To test such a share, start the "
            "server yourself, and load it with `migload run -H HOST:PORT`."
        )


def _mps_cap() -> str | None:
    fix = "Ask for a whole GPU or MIG slice, with no MPS share"
    if _below_all(share := os.getenv(THREADS, "")):
        return f"{THREADS} is {share}. {fix}"
    if memory := os.getenv(_MPS_MEMORY):
        return f"{_MPS_MEMORY} is {memory}. {fix}"
    if _below_all(share := inherited_threads()):
        return f"its MPS daemon gives each client {share}% of the threads. {fix}"
    return None


def _hami_cap() -> str | None:
    """HAMi gives a pod the GPU to itself only at 100. At 0 it sets no limit, and lets others in."""
    limits = {name: value for name, value in sorted(os.environ.items()) if _HAMI.fullmatch(name)}
    if not limits or {value for name, value in limits.items() if "_SM_" in name} == {"100"}:
        return None
    said = ", ".join(f"{name}={value}" for name, value in limits.items())
    return f"HAMi limits it ({said}). Ask for nvidia.com/gpucores: 100, with no limit on memory"


def _below_all(percent: str) -> bool:
    with suppress(ValueError):
        return 0 < float(percent) < 100
    return False
