"""A layout's servers, gathered into Deployments whose names and pods are the same in every plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from migload.serving.deploy.router import ModelRoute
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import HostGpu, Service, Topology, digest, dns_label

FLEET_LABEL, NODE_LABEL, POOL_LABEL = "migload/fleet", "migload/node", "migload/pool"

# One DNS name stands for the like servers of this many nodes. Some clusters' DNS gives 1,000 at most.
_NODES_IN_A_GROUP = 16
_CPU_SLICES_IN_A_GROUP = 900


@dataclass(frozen=True)
class Replicas:
    """One Deployment."""

    name: str
    first: Service
    """Its first server, under the name of its kind."""
    services: list[Service]
    routes: tuple[ModelRoute, ...]
    group: str
    """The headless Service by which a router finds them."""
    nodes: dict[str, str]
    """The labels of the nodes that they may run on."""
    pinned: bool
    """Whether that is one node."""
    addressed: bool
    """Whether it is one server with a Service of its own, for clients that split the traffic themselves."""
    most_on_a_node: int | None
    claim: str | None
    request: str | None
    """Its part of a claim for a whole GPU. None if `claim` is a template."""

    @property
    def serves(self) -> str:
        """The same for all servers that stand in for each other."""
        names = [route.name for route in self.routes]
        return names[0] if len(names) == 1 else f"models-{digest(*names)}"

    @property
    def weight(self) -> float:
        return self.first.slice.server_weight


def pool_name(gpu: HostGpu) -> str:
    """On a managed cluster. AKS allows twelve letters and digits."""
    return f"mig{digest(gpu.type, gpu.cut)}"


def template_name(service: Service) -> str:
    return f"migload-{dns_label(service.slice.name)}"


def ties_to_gpus(topology: Topology, settings: Settings) -> bool:
    return settings.dra and topology.survive == "gpu"


def gather(topology: Topology, routes: Sequence[ModelRoute], settings: Settings) -> list[Replicas]:
    """In the order of their nodes."""
    taken: dict[int, tuple[ModelRoute, ...]] = {service.number: () for service in topology.services}
    for route in routes:
        for service in route.services:
            taken[service.number] += (route,)
    weights: dict[str, list[float]] = {}
    gathered: dict[str, Replicas] = {}
    on_nodes: dict[str, Counter[int]] = {}
    for service in topology.services:
        kind = _kind(service, taken[service.number], weights, settings)
        new = _alone(replace(service, name=kind), taken[service.number], topology, settings)
        gathered.setdefault(new.name, new).services.append(service)
        on_nodes.setdefault(kind, Counter())[service.place[0]] += 1
    if not (settings.managed and topology.survive == "node"):
        return list(gathered.values())
    return [replace(r, most_on_a_node=max(on_nodes[r.first.name].values())) for r in gathered.values()]


def _kind(
    service: Service, routes: Sequence[ModelRoute], weights: dict[str, list[float]], settings: Settings
) -> str:
    """A name for the servers that are alike. Weights change with each plan, so only their order is in it."""
    spec, gpu = service.slice.spec, service.gpu
    alike = digest(
        [service.models, [route.name for route in routes]],
        [service.slice.name, gpu and gpu.type, gpu and gpu.layout.spec.power],
        [spec.max_batch, spec.instances, spec.queue_delay],
        gpu and settings.managed and pool_name(gpu),
    )
    if service.slice.server_weight not in (seen := weights.setdefault(alike, [])):
        seen.append(service.slice.server_weight)
    model, mark = dns_label(service.models[0])[:18].rstrip("-"), seen.index(service.slice.server_weight)
    program = "server" if service.own else "triton"
    return f"{program}-{model}-{dns_label(service.slice.name)}-{digest(alike, mark)}"


def _alone(
    service: Service, routes: tuple[ModelRoute, ...], topology: Topology, settings: Settings
) -> Replicas:
    node, index = service.place
    block = node // _NODES_IN_A_GROUP if service.gpu else service.number // _CPU_SLICES_IN_A_GROUP
    name = group = f"{service.name}-{block}"
    nodes, pinned = settings.node_labels, bool(service.gpu and not settings.managed)
    if pinned:
        name, nodes = f"{service.name}-n{node}", nodes | node_labels(node, settings)
    elif service.gpu:
        nodes[POOL_LABEL] = pool_name(service.gpu)
    claim = request = None
    if service.gpu and settings.dra:
        claim = template_name(service)
        if service.gpu.cut and ties_to_gpus(topology, settings):
            claim = f"migload-n{node}-{index}-{digest([s.name for s in service.gpu.slices])}"
            request = f"slice-{service.position}"
    addressed = any(not route.routable and len(route.services) > 1 for route in routes)
    if addressed or request:
        name = f"{service.name}-n{node}-{index}-{service.position}"
    return Replicas(name, service, [], routes, group, nodes, pinned, addressed, None, claim, request)


def node_labels(node: int | str, settings: Settings) -> dict[str, str]:
    return {FLEET_LABEL: settings.namespace, NODE_LABEL: str(node)}
