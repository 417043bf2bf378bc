"""The slices of a user who may not change the GPU, as in a Slurm job or a pod."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from migload.gpu.choice import ChosenGpu, choose
from migload.gpu.devices import mig_devices, mig_enabled, occupant, wait_for_exits
from migload.gpu.mig import read_state, type_name
from migload.gpu.notation import WHOLE_GPU
from migload.gpu.nvml import Gpu, NvmlCode, NvmlFailure, session, why_no_gpu

JOB_VARIABLES = ("SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST")
_CAP_SYS_ADMIN = 21


class GivenSlice(NamedTuple):
    gpu_type: str
    name: str
    uuid: str


def given_slices(devices: Sequence[int | str]) -> list[GivenSlice]:
    """What `devices` hold, if none of them can be cut anew. Otherwise, nothing."""
    if why_no_gpu():
        return []
    with session():
        found = [given_on(choice) for choice in choose(devices)]
    return [entry for entries in found for entry in entries] if all(found) else []


def given_on(choice: ChosenGpu) -> list[GivenSlice]:
    gpu, kind = choice.gpu, type_name(choice.gpu)
    if not mig_enabled(gpu):
        in_job = any(map(os.getenv, JOB_VARIABLES)) and not is_administrator()
        return [GivenSlice(kind, WHOLE_GPU, gpu.uuid)] if in_job else []
    if choice.only is None and may_cut(gpu):
        return []
    wait_for_exits(gpu)
    own = [device for device in mig_devices(gpu) if choice.only is None or device.uuid in choice.only]
    # If all are busy, the run that tries one names who uses it.
    idle = [device for device in own if not occupant(gpu, device)] or own
    return [GivenSlice(kind, device.name, device.uuid) for device in idle]


def may_cut(gpu: Gpu) -> bool:
    """For a GPU with MIG on. Listing its instances takes the same right as making them."""
    try:
        read_state(gpu)
    except NvmlFailure as failure:
        if failure.code != NvmlCode.NO_PERMISSION:
            raise
        return False
    return True


def is_administrator() -> bool:
    """The driver asks for CAP_SYS_ADMIN, which root in a container usually lacks."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return bool(int(status["CapEff"], 16) >> _CAP_SYS_ADMIN & 1)
