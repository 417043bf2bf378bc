"""Which GPUs the user chose. On a host with several, migload never chooses for them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from migload.common.errors import BadInput, CannotMeasure
from migload.common.text import comma_list
from migload.gpu.catalogue import type_name
from migload.gpu.devices import mig_devices
from migload.gpu.nvml import Gpu, gpus, visible_devices
from migload.gpu.spec import GpuSpec


class WrongType(BadInput):
    """No GPU that is left has the type that a layout asks for."""


@dataclass(frozen=True)
class ChosenGpu:
    gpu: Gpu
    only: frozenset[str] | None = None
    """The MIG devices that the user named, where they did not give the whole GPU."""


def choose(devices: Sequence[int | str]) -> list[ChosenGpu]:
    """The GPUs in `devices`, or else those that the environment names, or else the host's only one."""
    present = gpus()
    if not present:
        raise CannotMeasure("The NVIDIA driver reports no GPU. Run `migload doctor`.")
    names = [str(device).strip() for device in devices] or _named_by_environment(present)
    if not names and len(present) > 1:
        raise BadInput(
            f"This host has {len(present)} GPUs, and some may be other people's. Choose yours with "
            f"--devices, `devices:` or CUDA_VISIBLE_DEVICES: {_listing(present)}."
        )
    chosen: dict[Gpu, frozenset[str] | None] = {}
    for name in names or [present[0].uuid]:
        gpu, part = _find(name, present)
        earlier = chosen.get(gpu, frozenset())
        chosen[gpu] = None if part is None or earlier is None else earlier | {part}
    return [ChosenGpu(gpu, only) for gpu, only in chosen.items()]


def assign(specs: Sequence[GpuSpec], choices: Sequence[ChosenGpu]) -> list[ChosenGpu]:
    """A GPU for each spec: the first of its type that is left."""
    if len(specs) > len(choices):
        raise BadInput(
            f"The layout needs {len(specs)} GPUs, and only {len(choices)} can be used: "
            f"{_listing([choice.gpu for choice in choices])}. Name more with --devices."
        )
    left = list(choices)
    assigned: dict[int, ChosenGpu] = {}
    for index, spec in sorted(enumerate(specs), key=lambda entry: entry[1].type is None):
        wanted = spec.type and type_name(spec.type)
        suitable = [c for c in left if not wanted or wanted == type_name(c.gpu.name, c.gpu.pci_id)]
        if not suitable:
            raise WrongType(
                f"The layout is for the type {spec.type}, but the GPUs still free are "
                f"{_listing([choice.gpu for choice in left])}. Change or remove its 'type'."
            )
        assigned[index] = suitable[0]
        left.remove(suitable[0])
    return [assigned[index] for index in range(len(specs))]


def _named_by_environment(present: Sequence[Gpu]) -> list[str]:
    names = visible_devices()
    # A container renumbers its GPUs, so of NVIDIA_VISIBLE_DEVICES only UUIDs mean anything inside it.
    mounted = comma_list(os.getenv("NVIDIA_VISIBLE_DEVICES", ""))
    if mounted and all(name.startswith(("GPU-", "MIG-")) for name in mounted):
        if names is None:
            return mounted
        if names and all(name.isdecimal() and int(name) < len(mounted) for name in names):
            return [mounted[int(name)] for name in names] if mounted[0].startswith("MIG-") else names
    if names is None:
        return []
    if not names:
        raise CannotMeasure("CUDA_VISIBLE_DEVICES hides every GPU. Unset it, or name a GPU with --devices.")
    # CUDA numbers GPUs fastest first, and NVML by their place on the bus.
    numbered_alike = len({gpu.name for gpu in present}) == 1 or os.getenv("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not numbered_alike and any(name.isdecimal() for name in names):
        raise BadInput(
            "This host has GPUs of several types, so a number in CUDA_VISIBLE_DEVICES may not mean the GPU "
            f"that nvidia-smi shows under it. Use a UUID, or --devices: {_listing(present)}."
        )
    return names


def _find(name: str, present: Sequence[Gpu]) -> tuple[Gpu, str | None]:
    """The GPU, and the MIG device if `name` is one. As in CUDA, the start of a UUID is enough."""
    lowered = name.lower()
    matches: list[tuple[Gpu, str | None]]
    if lowered.startswith("mig-"):
        parts = [(gpu, device.uuid) for gpu in present for device in mig_devices(gpu)]
        matches = [(gpu, uuid) for gpu, uuid in parts if uuid.lower().startswith(lowered)]
    elif lowered.isdecimal():
        matches = [(gpu, None) for gpu in present if gpu.index == int(lowered)]
    else:
        prefix = "gpu-" + lowered.removeprefix("gpu-")
        matches = [(gpu, None) for gpu in present if gpu.uuid.lower().startswith(prefix)]
    if len(matches) != 1:
        problem = "matches several devices" if matches else "is not a GPU or MIG device of this host"
        raise BadInput(f"'{name}' {problem}. Give an index or UUID from nvidia-smi -L: {_listing(present)}.")
    return matches[0]


def _listing(some: Sequence[Gpu]) -> str:
    return ", ".join(map(str, some))
