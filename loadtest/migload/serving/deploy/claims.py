"""Claims for NVIDIA's DRA driver, on GPUs that were cut beforehand."""

from collections.abc import Sequence
from functools import cache

from migload.common.errors import BadInput
from migload.gpu.catalogue import GPU_TYPES
from migload.gpu.geometry import place
from migload.gpu.notation import WHOLE_GPU
from migload.serving.deploy.manifests import Manifest, manifest
from migload.serving.deploy.replicas import Replicas
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import HostGpu

_DRIVER = "gpu.nvidia.com"


def claims(fleet: Sequence[Replicas], settings: Settings) -> list[Manifest]:
    """A template for each type of slice, or a claim for each GPU, which its servers' pods share."""
    objects = []
    for name, replicas in {replicas.claim: replicas for replicas in fleet}.items():
        if not name or not (gpu := replicas.first.gpu):
            continue
        spec: Manifest
        if replicas.request:
            names = [*(s.name for s in gpu.slices), *gpu.idle]
            requests = [_request(f"slice-{at}", profile) for at, profile in enumerate(names)]
            together = [{"matchAttribute": f"{_DRIVER}/parentUUID"}]
            kind, spec = "ResourceClaim", {"devices": {"requests": requests, "constraints": together}}
        else:
            requests = [_request("slice", replicas.first.slice.name)]
            kind, spec = "ResourceClaimTemplate", {"spec": {"devices": {"requests": requests}}}
        objects.append(manifest("resource.k8s.io/v1", kind, name, settings.namespace, "server", spec=spec))
    return objects


def _request(name: str, profile: str) -> Manifest:
    if profile == WHOLE_GPU:
        return {"name": name, "exactly": {"deviceClassName": _DRIVER}}
    selector = {"cel": {"expression": f"device.attributes['{_DRIVER}'].profile == '{profile}'"}}
    return {"name": name, "exactly": {"deviceClassName": "mig.nvidia.com", "selectors": [selector]}}


def filling(gpu: HostGpu) -> tuple[str, ...]:
    """The slices that fill a GPU up. Its claim could otherwise take part of a fuller GPU, and strand that."""
    return _filling(gpu.type, gpu.cut) if gpu.cut else ()


@cache
def _filling(gpu_type: str, cut: tuple[str, ...]) -> tuple[str, ...]:
    kind = GPU_TYPES[gpu_type]
    smallest = kind.plain_profiles[0].name
    try:
        place(kind, (*cut, smallest))
    except BadInput:
        return ()
    return (smallest, *_filling(gpu_type, (*cut, smallest)))
