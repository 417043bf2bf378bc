"""Servers and slices drawn as bars, one for each GPU."""

from collections.abc import Iterable

from migload.common.wording import plural
from migload.gpu.catalogue import GPU_TYPES, GpuType
from migload.gpu.notation import slice_size
from migload.report.blocks import BarSlice, GpuBar
from migload.results.manifest import EndpointInfo
from migload.serving.layout import who_shares


def gpu_bars(endpoints: Iterable[EndpointInfo], label: str = "") -> list[GpuBar]:
    """The layout that these servers ran on. Those whose slice is unknown are left out."""
    by_gpu: dict[str | None, list[EndpointInfo]] = {}
    for endpoint in endpoints:
        if endpoint.slice:
            by_gpu.setdefault(endpoint.gpu, []).append(endpoint)
    bars = []
    for number, (gpu, servers) in enumerate(by_gpu.items()):
        kind = GPU_TYPES.get(servers[0].gpu_type or "")
        on_cpu = all(server.on_cpu for server in servers)
        name = "CPU cores" if on_cpu else kind.title if kind else "GPU" if gpu else "Slices"
        parts = (label, name, f"GPU {number + 1} of {len(by_gpu)}" if len(by_gpu) > 1 else "")
        bars.append(_bar(", ".join(filter(None, parts)), kind, servers))
    return bars


def shared_slices(endpoints: Iterable[EndpointInfo]) -> str | None:
    """Servers are named after their slices, and would otherwise read as a slice each."""
    sentences = who_shares((endpoint.name, vars(endpoint)) for endpoint in endpoints)
    more = [f"In all, {plural(len(sentences), 'slice')} are shared."] * (len(sentences) > 4)
    return " ".join(sentences[:4] + more) or None


def _bar(label: str, kind: GpuType | None, servers: list[EndpointInfo]) -> GpuBar:
    sizes = {profile.name: profile.memory_slices for profile in kind.profiles} if kind else {}
    whole = kind.memory_slices if kind else 1
    on_slice: dict[object, list[EndpointInfo]] = {}
    for server in servers:
        shared = server.slice if server.sharing or server.slice == "gpu" else server.name
        on_slice.setdefault(shared if server.start is None else server.start, []).append(server)
    slices, end = [], 0
    for first, *others in on_slice.values():
        name = first.slice or ""
        size = sizes.get(name) or slice_size(name) or whole
        start = end if first.start is None else first.start
        models = dict.fromkeys(model for server in (first, *others) for model in server.models)
        sharing = f", {len(others) + 1} servers ({first.sharing or 'shared'})" if others else ""
        slices.append(BarSlice(("whole GPU" if name == "gpu" else name) + sharing, start, size, list(models)))
        end = max(end, start + size)
    return GpuBar(label, max(whole, end), slices)
