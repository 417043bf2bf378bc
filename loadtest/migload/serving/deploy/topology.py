"""A layout spread over hosts, with a name for each of its servers."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from migload.common.errors import BadInput
from migload.gpu import catalogue
from migload.models.entries import check_model_name
from migload.scenario.layout import Layout
from migload.scenario.model_server import ModelServer
from migload.scenario.protocols import DEFAULT_PROTOCOL, PROTOCOLS
from migload.scenario.schema import Scenario
from migload.scenario.servers import Endpoint
from migload.scenario.takers import takes
from migload.scenario.workload import Workload
from migload.serving.docker import DEFAULT_IMAGE, check_image
from migload.serving.launchers import check_args
from migload.serving.layout import (
    GpuLayout,
    Slice,
    cpu_slices,
    gpu_layouts,
    planned_slices,
    servers_on,
)
from migload.serving.serve import aimed_at

GPUS_PER_HOST = 8
HTTP_PORT, GRPC_PORT, METRICS_PORT = 8000, 8001, 8002
TRITON_PORTS = {"http": HTTP_PORT, "grpc": GRPC_PORT, "metrics": METRICS_PORT}
# For the further ports of a model's own server. The router has those between.
_SPARE_PORTS = {"port2": 8002, "port3": 8003, "port4": 8006, "port5": 8007}
MODELS_PATH, STAGED_PATH = "/models", "/staged"
# Both NVIDIA's Triton image and migload's have a user with this id.
USER_ID = 1000


@dataclass(frozen=True)
class HostGpu:
    number: int
    """Its place in the layout's list."""
    index: int
    layout: GpuLayout
    slices: list[Slice]
    idle: tuple[str, ...] = ()
    """Further slices that it is cut into, which nothing runs on."""

    @property
    def type(self) -> str:
        return _type_name(self.layout)

    @property
    def cut(self) -> tuple[str, ...]:
        """Empty without MIG."""
        names = () if self.layout.spec.whole else (*(s.name for s in self.slices), *self.idle)
        return tuple(sorted(names, reverse=True))


@dataclass(frozen=True)
class Host:
    node: int
    gpus: list[HostGpu]


@dataclass(frozen=True)
class Service:
    """One server. `host` and `gpu` are None on a CPU slice."""

    number: int
    name: str
    slice: Slice
    models: list[str]
    host: Host | None
    gpu: HostGpu | None
    position: int
    """Of its slice, among those of its GPU, or among the CPU slices."""
    own: ModelServer | None = None
    """None for a Triton."""

    @property
    def protocol(self) -> str:
        return self.own.protocol if self.own else DEFAULT_PROTOCOL

    @property
    def ports(self) -> dict[str, int]:
        """Those that take requests, by what they speak. A test uses the first."""
        both = {"grpc": GRPC_PORT, "http": HTTP_PORT}
        kind = "grpc" if PROTOCOLS[self.protocol].over_grpc else "http"
        return {kind: both[kind]} if self.own else both

    @property
    def port(self) -> int:
        return next(iter(self.ports.values()))

    @property
    def place(self) -> tuple[int, int]:
        """Its node's number, and its GPU's index there."""
        return (self.host.node, self.gpu.index) if self.host and self.gpu else (0, 0)

    def takes(self, workload: Workload) -> bool:
        return takes(workload, self.models, self.slice.spec.workloads)

    def url(self, address: str) -> str:
        return self.own.url(address) if self.own else address

    def own_start(self, host: str, port_offset: int = 0) -> tuple[list[str], dict[str, str]]:
        """The command of a model's own server, and those of its variables that are no secrets."""
        assert self.own
        ports = {name: port + port_offset for name, port in ({"port": self.port} | _SPARE_PORTS).items()}
        values = {**self.slice.placeholders(self.own), **ports, "host": host, "model": self.models[0]}
        env = {name: literal(text) for name, text in self.own.plain_env(values).items()}
        return list(map(literal, self.own.filled_command(values))), env

    @property
    def repository(self) -> str:
        """It holds this server's models alone, so Triton can load them all and refuse to load others."""
        return f"{STAGED_PATH}/{self.name}"

    def stage_command(self) -> list[str]:
        spec = self.slice.spec.model_copy(update={"slice": self.slice.name, "models": tuple(self.models)})
        # These differ from plan to plan, and a pod whose command changes is started again.
        text = spec.model_dump_json(
            exclude_defaults=True, exclude={"neighbour", "start", "weight", "workloads"}
        )
        arguments = [MODELS_PATH, self.repository, text]
        return ["python", "-m", "migload.serving.deploy.stage", *map(literal, arguments)]

    def triton_command(self, args: Sequence[str]) -> list[str]:
        return [
            "tritonserver",
            f"--model-repository={self.repository}",
            "--allow-gpu-metrics=false",
            *map(literal, args),
        ]

    def endpoint(self, address: str, gpu: int | None) -> Endpoint:
        url = self.url(address)
        return self.slice.endpoint(
            protocol=self.protocol, url=url, name=self.name, models=self.models, gpu=gpu
        )


@dataclass(frozen=True)
class Topology:
    scenario: Scenario
    layout: str
    hosts: list[Host]
    """Empty for CPU slices."""
    services: list[Service]
    triton_image: str

    @property
    def survive(self) -> str | None:
        return self.scenario.layouts[self.layout].survive

    def with_idle(self, idle: Callable[[HostGpu], tuple[str, ...]]) -> "Topology":
        """The same servers, on GPUs that are also cut into these slices."""
        gpus = {(h.node, gpu.index): replace(gpu, idle=idle(gpu)) for h in self.hosts for gpu in h.gpus}
        hosts = {h.node: Host(h.node, [gpus[h.node, gpu.index] for gpu in h.gpus]) for h in self.hosts}
        services = [
            replace(s, host=hosts[s.place[0]], gpu=gpus[s.place]) if s.host else s for s in self.services
        ]
        return replace(self, hosts=list(hosts.values()), services=services)

    @property
    def has_triton(self) -> bool:
        return not all(service.own for service in self.services)

    def image(self, service: Service) -> str:
        if service.own and not service.own.image:
            raise BadInput(
                f"'{service.models[0]}' has a command for this host, and a deployment runs containers. "
                "Give it an 'image' that has the program."
            )
        return check_image(service.own.image) if service.own and service.own.image else self.triton_image

    def runs_rootless(self, service: Service) -> bool:
        """Whether its image is known to work without root."""
        return not service.own and self.triton_image.startswith(DEFAULT_IMAGE.partition(":")[0] + ":")

    def aimed_at(self, endpoints: Sequence[Endpoint]) -> Scenario:
        """The scenario that tests the deployment."""
        return aimed_at(self.scenario, endpoints).model_copy(update={"shared_memory": False})


def dns_label(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-") or "layout"


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]


def unique_label(text: str) -> str:
    """A DNS label that no other text has, and that depends on nothing else."""
    return text if dns_label(text) == text else f"{dns_label(text)[:30]}--{digest(text)}"


def build_topology(scenario: Scenario, layout_name: str | None, gpu_type: str | None) -> Topology:
    name = scenario.layout_name(layout_name)
    if name is None:
        raise BadInput(
            "The scenario has no layout to deploy. In place of any 'endpoints', add one like "
            "`layouts: {seven: {type: a100-80gb, slices: 7x1g}}`."
        )
    check_args(scenario.server.args)
    layout = scenario.layouts[name]
    kind = catalogue.type_name(gpu_type) if gpu_type else None
    hosts: list[Host] = []
    places: list[tuple[Slice, Host | None, HostGpu | None, int]]
    if layout.on_cpu:
        places = [(where, None, None, at) for at, where in enumerate(cpu_slices(layout))]
    else:
        hosts = _hosts(layout, *gpu_layouts(layout, scenario.devices, kind))
        places = [
            (s, host, gpu, at) for host in hosts for gpu in host.gpus for at, s in enumerate(gpu.slices)
        ]
    services: list[Service] = []
    for where, host, gpu, position in places:
        for models, own in servers_on(where.spec, scenario):
            names = models if own else list(map(check_model_name, models))
            label = f"{'server' if own else 'triton'}-{len(services)}-{dns_label(where.name)}"
            services.append(Service(len(services), label, where, names, host, gpu, position, own))
    return Topology(scenario, name, hosts, services, check_image(scenario.server.image or DEFAULT_IMAGE))


def _hosts(layout: Layout, layouts: Sequence[GpuLayout], devices: Sequence[int | str]) -> list[Host]:
    """The layout's nodes. Without them, each host takes GPUs of one type: as many as `devices`, or eight."""
    if not all(str(device).isdecimal() for device in devices):
        raise BadInput("A deployment names GPUs by index, as mig-parted does. Give --devices like 0,1.")
    indexes = list(dict.fromkeys(map(int, devices)))
    nodes: dict[int, list[int]] = {}
    if numbers := [group.node for group in layout.gpus if group.node is not None for _ in range(group.count)]:
        for at, number in enumerate(numbers):
            nodes.setdefault(number, []).append(at)
    else:
        size = len(indexes) or GPUS_PER_HOST
        for name in sorted(set(map(_type_name, layouts))):
            alike = [at for at, gpu_layout in enumerate(layouts) if _type_name(gpu_layout) == name]
            for first in range(0, len(alike), size):
                nodes[len(nodes)] = alike[first : first + size]
    most = max(map(len, nodes.values()))
    if 0 < len(indexes) < most:
        raise BadInput(f"A node of the layout has {most} GPUs. Give --devices as many, or leave it out.")
    return [
        Host(
            number,
            [
                HostGpu(at, index, layouts[at], planned_slices(layouts[at], str(index)))
                for index, at in zip(indexes or range(most), nodes[number], strict=False)
            ],
        )
        for number in sorted(nodes)
    ]


def _type_name(gpu_layout: GpuLayout) -> str:
    return catalogue.type_name(gpu_layout.spec.type) if gpu_layout.spec.type else ""


def literal(text: str) -> str:
    """Compose and Kubernetes both expand variables in a command, and both read `$$` as a dollar sign."""
    return text.replace("$", "$$")
