"""What a GPU offers and holds, and who uses it. Nothing here changes it."""

import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
import pynvml

from migload.gpu.catalogue import find_gpu_type
from migload.gpu.nvml import Gpu, NvmlCode, NvmlFailure, call, optional

_MAX_PROFILE_ENUM = 256
_SHARED_ENGINES = 0
# A container may hide other people's processes, but not their memory. An idle GPU uses far less.
_HIDDEN_TENANT_BYTES = 1 << 30
_LINGER_S = 1.5


@dataclass(frozen=True)
class MigDevice:
    """One compute instance. Its name is like `3g.40gb`, or `1c.3g.40gb` for a part of its GPU instance."""

    uuid: str
    name: str
    index: int
    instance_id: int
    compute_slices: int
    handle: Any = field(compare=False, repr=False)


def mig_mode(gpu: Gpu) -> tuple[bool, bool] | None:
    """The mode now and after the next reset, or None for a GPU without MIG."""
    mode = optional("DeviceGetMigMode", gpu.handle)
    return None if mode is None else (bool(mode[0]), bool(mode[1]))


def mig_enabled(gpu: Gpu) -> bool:
    mode = mig_mode(gpu)
    return mode is not None and mode[0]


def mig_devices(gpu: Gpu) -> list[MigDevice]:
    if not mig_enabled(gpu):
        return []
    parent, devices = gpu.handle, []
    for index in range(call("DeviceGetMaxMigDeviceCount", parent)):
        try:
            handle = call("DeviceGetMigDeviceHandleByIndex", parent, index)
        except NvmlFailure as failure:
            if failure.code in (NvmlCode.NOT_FOUND, NvmlCode.NO_PERMISSION):
                continue
            raise
        attributes, instance_id = call("DeviceGetAttributes", handle), call("DeviceGetGpuInstanceId", handle)
        devices.append(
            MigDevice(
                uuid=call("DeviceGetUUID", handle),
                name=_with_variant(gpu, _device_name(gpu, handle, attributes), instance_id, attributes),
                index=index,
                instance_id=instance_id,
                compute_slices=attributes.computeInstanceSliceCount,
                handle=handle,
            )
        )
    return devices


def _device_name(gpu: Gpu, handle: Any, attributes: Any) -> str:
    if match := re.search(r"MIG (\S+)$", optional("DeviceGetName", handle) or ""):
        return match[1].lower()
    size, gib = attributes.gpuInstanceSliceCount, attributes.memorySizeMB / 1024
    known = find_gpu_type(gpu.name, gpu.pci_id)
    alike = [p for p in known.plain_profiles if p.compute_slices == size] if known else []
    closest = min(alike, key=lambda p: abs((p.memory_gib or p.named_gb) - gib), default=None)
    part = attributes.computeInstanceSliceCount
    return ("" if part == size else f"{part}c.") + (closest.name if closest else f"{size}g.{round(gib)}gb")


def _with_variant(gpu: Gpu, name: str, instance_id: int, attributes: Any) -> str:
    """A device may be named after its compute instance, which lacks its GPU instance's suffix, like `+me`."""
    known = find_gpu_type(gpu.name, gpu.pci_id)
    variants = (
        [p.variant for p in known.profiles if p.variant and p.name == name + p.variant] if known else []
    )
    if not name.endswith("gb") or (known and not variants):
        return name
    if info := instance_info(gpu, instance_id):
        profile = next((profile_name(p) for p in instance_profiles(gpu) if p.id == info.profileId), "")
        return name + profile.partition("gb")[2]
    # Without privileges there is no profile id, but only +me gives a small slice the optical flow engine.
    return name + "+me" * (variants == ["+me"] and attributes.sharedOfaCount > 0)


def process_ids(handle: Any) -> set[int]:
    """The compute processes of a GPU or MIG device."""
    lists = ("DeviceGetComputeRunningProcesses", "DeviceGetMPSComputeRunningProcesses")
    return {process.pid for function in lists for process in optional(function, handle) or ()}


def all_handles(gpu: Gpu) -> list[Any]:
    """The GPU and its MIG devices: with MIG on, the GPU answers for processes and memory to root alone."""
    return [gpu.handle, *(device.handle for device in mig_devices(gpu))]


def memory_used_bytes(handle: Any) -> int | None:
    memory = optional("DeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
    return None if memory is None else int(memory.used)


def occupant(gpu: Gpu, device: MigDevice | None = None, own_pids: Collection[int] = ()) -> str | None:
    """Who else uses the MIG device, or any part of the GPU. None if it is idle."""
    handles = [device.handle] if device else all_handles(gpu)
    pids = {pid for handle in handles for pid in process_ids(handle)}
    if pids:
        return name_processes(pids - {os.getpid(), *own_pids}) or None
    # Grace Hopper counts the host's page cache as used memory.
    if "GH200" in gpu.name or optional("DeviceGetGraphicsRunningProcesses", handles[0]):
        return None
    used = max(memory_used_bytes(handle) or 0 for handle in handles)
    return f"a hidden process that holds {used >> 20} MiB" if used > _HIDDEN_TENANT_BYTES else None


def may_hide_tenants(gpu: Gpu) -> bool:
    """Whether there is room for MIG instances that we cannot see, as a job or a pod sees only its own."""
    if not mig_enabled(gpu) or memory_used_bytes(gpu.handle) is not None:
        return False
    devices, known = mig_devices(gpu), find_gpu_type(gpu.name, gpu.pci_id)
    profiles = {profile.name: profile for profile in known.profiles} if known else {}
    if not known or any(device.name not in profiles for device in devices):
        return True
    seen = [profiles[device.name] for device in devices]
    return (
        sum(profile.compute_slices for profile in seen) < known.compute_slices
        and sum(profile.memory_slices for profile in seen) < known.memory_slices
    )


def wait_for_exits(gpu: Gpu) -> None:
    """The driver lists a process for a moment after its end, which makes a GPU that we left look busy."""
    deadline = time.monotonic() + _LINGER_S
    while time.monotonic() < deadline:
        if all(psutil.pid_exists(pid) for handle in all_handles(gpu) for pid in process_ids(handle)):
            return
        time.sleep(0.1)


def name_processes(pids: Collection[int]) -> str:
    def named(pid: int) -> str:
        with suppress(psutil.Error):
            return f"{psutil.Process(pid).name()} (pid {pid})"
        return f"pid {pid}"

    return ", ".join(map(named, sorted(pids)))


def instance_profiles(gpu: Gpu) -> Iterator[Any]:
    return _probe("DeviceGetGpuInstanceProfileInfo", gpu.handle)


def compute_profiles(instance_handle: Any) -> Iterator[Any]:
    return _probe("GpuInstanceGetComputeInstanceProfileInfo", instance_handle, _SHARED_ENGINES)


def profile_name(info: Any) -> str:
    return str(info.name).lower().removeprefix("mig").strip()


def instance_info(gpu: Gpu, instance_id: int) -> Any:
    """A GPU instance's profile id and placement. Only a privileged user is told, and others get None."""
    handle = optional("DeviceGetGpuInstanceById", gpu.handle, instance_id)
    return optional("GpuInstanceGetInfo", handle) if handle else None


def _probe(function: str, handle: Any, *more: int) -> Iterator[Any]:
    """Each profile's description. These calls take an enum; all later ones take the `id` in the answer."""
    for enum in range(_MAX_PROFILE_ENUM):
        try:
            yield call(function, handle, enum, *more)
        except NvmlFailure as failure:
            if failure.code == NvmlCode.INVALID_ARGUMENT:
                return
            if failure.code != NvmlCode.NOT_SUPPORTED:
                raise
