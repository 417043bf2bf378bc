"""A layout, expanded to one record for each GPU and one for each slice. Nothing here needs the hardware."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

from migload.common.errors import BadInput
from migload.common.wording import listing
from migload.gpu import catalogue
from migload.gpu.geometry import place
from migload.gpu.notation import WHOLE_GPU, cpu_cores
from migload.gpu.parted import read_parted
from migload.gpu.spec import GpuSpec, check_offline
from migload.scenario.layout import Layout, SliceSpec
from migload.scenario.model_server import ModelServer
from migload.scenario.schema import Scenario
from migload.scenario.servers import Endpoint

MAX_SERVERS = 25_000


@dataclass(frozen=True)
class GpuLayout:
    """One physical GPU, and what each of its slices serves."""

    spec: GpuSpec
    slices: tuple[SliceSpec, ...]


@dataclass(frozen=True)
class Slice:
    spec: SliceSpec
    name: str
    """In full, such as 1g.10gb where the layout says 1g."""
    size: int
    """Compute slices, or cores."""
    start: int | None = None
    gpu: str | None = None
    gpu_type: str | None = None
    uuid: str | None = None
    first_core: int | None = None
    """A CPU slice's place among the cores of its layout, which tells it from others of its size."""
    cpus: tuple[int, ...] | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    """With `cpus`, what confines a process to the slice."""

    @property
    def server_weight(self) -> float:
        """The share of traffic that each of its servers takes, against other servers."""
        return (self.spec.weight or self.size) / self.spec.servers

    def placeholders(self, own: ModelServer) -> dict[str, int]:
        """The values in a server's command that depend on its slice."""
        cores = self.size // self.spec.servers if cpu_cores(self.name) else self.env.get("OMP_NUM_THREADS", 1)
        return {"cores": max(1, int(cores)), "max_batch": self.spec.max_batch or own.max_batch or 1}

    @property
    def sharing(self) -> str | None:
        """Processes on one GPU take turns unless MPS runs them together."""
        return self.spec.sharing or ("time-slicing" if self.gpu and self.spec.servers > 1 else None)

    @property
    def as_recorded(self) -> dict[str, Any]:
        """What a result says of the place of each of its servers."""
        start = self.first_core if self.start is None else self.start
        place = {"slice": self.name, "start": start, "gpu": self.gpu, "gpu_type": self.gpu_type}
        traffic = {"only_workloads": self.spec.workloads, "weight": self.server_weight}
        return {**place, **traffic, "sharing": self.sharing}

    def endpoint(self, **keys: Any) -> Endpoint:
        """One of its servers, as a scenario names it."""
        return Endpoint(slice=self.name, workloads=self.spec.workloads, weight=self.server_weight, **keys)

    def with_spec(self, **keys: Any) -> Self:
        return replace(self, spec=self.spec.model_copy(update=keys))


def who_shares(servers: Iterable[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """A sentence for each slice with several servers, from their names and their places as recorded."""
    names = defaultdict(list)
    for name, at in servers:
        if at["start"] is not None or at["sharing"]:
            names[at["slice"], at["gpu"], at["start"]].append(name)
    return [
        f"The servers {listing(own, 8)} share one {'GPU' if kind == WHOLE_GPU else f'{kind} slice'}."
        for (kind, *_), own in names.items()
        if own[1:]
    ]


def triton_models(specs: Sequence[SliceSpec], scenario: Scenario) -> list[str]:
    own = scenario.own_servers
    names = dict.fromkeys(name for spec in specs for name in scenario.models_on(spec) if name not in own)
    for workload in (w for w in scenario.workloads if w.api and w.model in names):
        raise BadInput(
            f"'{workload.name}' makes {workload.api} requests, and nothing says how to start a server for "
            f"them. Give '{workload.model}' a 'command' or an 'image' under 'models'."
        )
    return list(names)


def servers_on(spec: SliceSpec, scenario: Scenario) -> list[tuple[list[str], ModelServer | None]]:
    """The models of each server: those that share a Triton, and then each that has a server of its own."""
    shared, own = triton_models([spec], scenario), scenario.own_servers
    kinds: list[tuple[list[str], ModelServer | None]] = [(shared, None)] if shared else []
    kinds += [([name], own[name]) for name in scenario.models_on(spec) if name in own]
    return [kind for kind in kinds for _ in range(spec.servers)]


def cpu_slices(layout: Layout) -> list[Slice]:
    _check_size(layout)
    specs = [spec for group in layout.gpus for spec in _each(group.slices) * group.count]
    sizes = [cpu_cores(spec.slice) or 1 for spec in specs]
    places = zip(specs, sizes, accumulate(sizes, initial=0), strict=False)
    return [Slice(spec, spec.slice, size, first_core=first) for spec, size, first in places]


def gpu_layouts(
    layout: Layout, devices: Sequence[int | str], gpu_type: str | None = None
) -> tuple[list[GpuLayout], Sequence[int | str]]:
    """Each GPU of a legal layout, and the devices that it is for. `gpu_type` is the default type."""
    if layout.mig_parted and layout.config:
        gpu_specs, chosen = read_parted(layout.mig_parted, layout.config, gpu_type, devices)
        return [
            GpuLayout(gpu_spec, tuple(SliceSpec(slice=name) for name in gpu_spec.slices))
            for gpu_spec in gpu_specs
        ], chosen
    _check_size(layout)
    layouts = []
    for group in layout.gpus:
        specs = _each(group.slices)
        names, starts = tuple(spec.slice for spec in specs), tuple(spec.start for spec in specs)
        gpu_spec = GpuSpec(names, starts, group.type or gpu_type, group.power_limit, group.clock)
        check_offline(gpu_spec)
        layouts += [GpuLayout(gpu_spec, specs)] * group.count
    return layouts, devices


def planned_slices(layout: GpuLayout, gpu: str) -> list[Slice]:
    """The slices that `layout` would have by the catalogue, on a GPU that is called `gpu`."""
    name = layout.spec.type and catalogue.type_name(layout.spec.type)
    if layout.spec.whole:
        size = known.compute_slices if (known := catalogue.GPU_TYPES.get(name or "")) else 1
        return [Slice(layout.slices[0], WHOLE_GPU, size, gpu=gpu, gpu_type=name)]
    if not name:
        raise BadInput(
            "The layout does not say which GPU it is for. Write it like {type: a100-80gb, slices: 7x1g}, "
            "or add --gpu-type to `migload simulate`, `migload compare` or `migload deploy`."
        )
    kind = catalogue.gpu_type(name)
    return [
        Slice(spec, profile.name, profile.compute_slices, start, gpu, kind.name)
        for spec, (profile, start) in zip(
            layout.slices, place(kind, layout.spec.slices, layout.spec.starts), strict=True
        )
    ]


def _each(specs: Sequence[SliceSpec]) -> tuple[SliceSpec, ...]:
    return tuple(one for spec in specs for one in [spec.model_copy(update={"count": 1})] * spec.count)


def _check_size(layout: Layout) -> None:
    servers = sum(group.count * spec.count * spec.servers for group in layout.gpus for spec in group.slices)
    if servers > MAX_SERVERS:
        raise BadInput(
            f"The layout has {servers:,} servers, and the limit is {MAX_SERVERS:,}. Check its counts."
        )
