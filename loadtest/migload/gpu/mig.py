"""MIG mode and instances through NVML's privileged calls."""

import ctypes
import time
from collections.abc import Sequence
from typing import Any

import pynvml

from migload.common.errors import CannotMeasure
from migload.common.files import Record
from migload.gpu import catalogue
from migload.gpu.catalogue import GpuType, MigProfile, find_gpu_type
from migload.gpu.devices import compute_profiles, instance_info, instance_profiles, mig_enabled, profile_name
from migload.gpu.geometry import place
from migload.gpu.mode import set_mode
from migload.gpu.nvml import Gpu, NvmlCode, NvmlFailure, call, optional
from migload.gpu.spec import GpuSpec

# The driver takes a moment to let go of a process that has just ended.
RELEASE_S = 3.0


class ComputeInstance(Record, frozen=True):
    profile_id: int
    start: int
    size: int


class Instance(Record, frozen=True):
    """A GPU instance, with all that it takes to make it again."""

    name: str
    profile_id: int
    start: int
    size: int
    compute: tuple[ComputeInstance, ...] | None = None
    """None asks for one compute instance that fills it."""


class MigState(Record, frozen=True):
    enabled: bool
    instances: tuple[Instance, ...] = ()


def detect_type(gpu: Gpu) -> GpuType | None:
    """The geometry that NVML reports, which needs MIG mode and privileges, or else the catalogue's."""
    known = find_gpu_type(gpu.name, gpu.pci_id)
    try:
        profiles = [_profile(gpu, info) for info in instance_profiles(gpu)] if mig_enabled(gpu) else []
    except NvmlFailure as failure:
        if failure.code != NvmlCode.NO_PERMISSION:
            raise
        return known
    profiles = sorted(
        (profile for profile in profiles if profile.starts),
        key=lambda p: (bool(p.variant), p.compute_slices, p.memory_slices),
    )
    if not profiles:
        return known
    compute, memory = max(p.compute_slices for p in profiles), max(p.memory_slices for p in profiles)
    return GpuType(type_name(gpu), known.title if known else gpu.name, compute, memory, tuple(profiles))


def type_name(gpu: Gpu) -> str:
    return catalogue.type_name(gpu.name, gpu.pci_id)


def instance_start(gpu: Gpu, instance_id: int) -> int | None:
    """Where a GPU instance lies. Only a privileged user is told."""
    info = instance_info(gpu, instance_id)
    return None if info is None else int(info.placement.start)


def read_state(gpu: Gpu) -> MigState:
    if not mig_enabled(gpu):
        return MigState(enabled=False)
    return MigState(enabled=True, instances=tuple(instance for instance, _ in _instances(gpu)))


def apply_spec(gpu: Gpu, spec: GpuSpec) -> None:
    if spec.whole:
        apply_state(gpu, MigState(enabled=False))
        return
    set_mode(gpu, True)
    reported = detect_type(gpu)
    ids = {profile_name(info): info.id for info in instance_profiles(gpu)}
    if reported is None or not ids:
        raise CannotMeasure(f"{gpu} offers no MIG profiles. Check it with: sudo nvidia-smi mig -lgip")
    instances = [
        Instance(name=profile.name, profile_id=ids[profile.name], start=start, size=profile.memory_slices)
        for profile, start in place(reported, spec.slices, spec.starts)
    ]
    apply_state(gpu, MigState(enabled=True, instances=tuple(instances)))


def apply_state(gpu: Gpu, target: MigState) -> None:
    """Bring the GPU to `target` from any state, a half-made one included. What is right already stays."""
    kept = []
    for instance, handle in _instances(gpu) if mig_enabled(gpu) else ():
        if instance in target.instances:
            kept.append(instance)
        else:
            _destroy(handle)
    set_mode(gpu, target.enabled)
    for instance in target.instances:
        if instance not in kept:
            _create(gpu, instance)


def _profile(gpu: Gpu, info: Any) -> MigProfile:
    function, handle, count = "DeviceGetGpuInstancePossiblePlacements", gpu.handle, ctypes.c_uint()
    call(function, handle, info.id, None, ctypes.byref(count))
    spots = _listed(function, handle, info.id, pynvml.c_nvmlGpuInstancePlacement_t, count.value)
    return MigProfile(
        name=profile_name(info),
        compute_slices=info.sliceCount,
        memory_slices=max((spot.size for spot in spots), default=0),
        starts=tuple(sorted(spot.start for spot in spots)),
        max_count=info.instanceCount,
        sm_count=info.multiprocessorCount,
        memory_gib=round(info.memorySizeMB / 1024, 2),
    )


def _listed(function: str, handle: Any, profile_id: int, kind: Any, room: int) -> Sequence[Any]:
    array, count = (kind * room)(), ctypes.c_uint(room)
    call(function, handle, profile_id, array, ctypes.byref(count))
    return [array[index] for index in range(count.value)]


def _instances(gpu: Gpu) -> list[tuple[Instance, Any]]:
    found = []
    for profile in instance_profiles(gpu):
        kind = pynvml.c_nvmlGpuInstance_t
        for handle in _listed("DeviceGetGpuInstances", gpu.handle, profile.id, kind, profile.instanceCount):
            spot = call("GpuInstanceGetInfo", handle).placement
            compute = sorted(map(_compute_instance, _compute_handles(handle)), key=lambda part: part.start)
            instance = Instance(
                name=profile_name(profile),
                profile_id=profile.id,
                start=spot.start,
                size=spot.size,
                compute=tuple(compute),
            )
            found.append((instance, handle))
    return sorted(found, key=lambda entry: entry[0].start)


def _compute_instance(handle: Any) -> ComputeInstance:
    info = call("ComputeInstanceGetInfo", handle)
    return ComputeInstance(profile_id=info.profileId, start=info.placement.start, size=info.placement.size)


def _compute_handles(instance_handle: Any) -> list[Any]:
    function, kind = "GpuInstanceGetComputeInstances", pynvml.c_nvmlComputeInstance_t
    return [
        handle
        for profile in compute_profiles(instance_handle)
        for handle in _listed(function, instance_handle, profile.id, kind, profile.instanceCount)
    ]


def _create(gpu: Gpu, instance: Instance) -> None:
    spot = pynvml.c_nvmlGpuInstancePlacement_t(instance.start, instance.size)
    handle = call("DeviceCreateGpuInstanceWithPlacement", gpu.handle, instance.profile_id, ctypes.byref(spot))
    if instance.compute is None:
        # A double-memory 1g has two one-slice profiles, and the plain one leaves SMs unused.
        fullest = max(compute_profiles(handle), key=lambda info: (info.sliceCount, info.multiprocessorCount))
        call("GpuInstanceCreateComputeInstance", handle, fullest.id)
    for part in instance.compute or ():
        spot = pynvml.c_nvmlComputeInstancePlacement_t(part.start, part.size)
        if not optional(
            "GpuInstanceCreateComputeInstanceWithPlacement", handle, part.profile_id, ctypes.byref(spot)
        ):
            call("GpuInstanceCreateComputeInstance", handle, part.profile_id)


def _destroy(instance_handle: Any) -> None:
    deadline = time.monotonic() + RELEASE_S
    while True:
        try:
            for handle in _compute_handles(instance_handle):
                call("ComputeInstanceDestroy", handle)
            call("GpuInstanceDestroy", instance_handle)
            return
        except NvmlFailure as failure:
            if failure.code != NvmlCode.IN_USE or time.monotonic() >= deadline:
                raise
            time.sleep(0.1)
