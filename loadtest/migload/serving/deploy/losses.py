"""What the loss of a GPU or a node takes from each model: in the plan, and where Kubernetes puts its pods."""

from collections import Counter
from collections.abc import Hashable, Sequence

from migload.common.wording import percent
from migload.gpu.losses import worst_loss
from migload.serving.deploy import manifests
from migload.serving.deploy.replicas import POOL_LABEL, Replicas, ties_to_gpus
from migload.serving.deploy.router import ModelRoute
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import Service, Topology


def _lost_with(service: Service, topology: Topology) -> Hashable:
    if not service.gpu:
        return service.number
    return service.place if topology.survive == "gpu" else service.place[0]


def _share(weight: float, route: ModelRoute) -> float:
    return weight / sum(service.slice.server_weight for service in route.services)


def planned_loss(route: ModelRoute, topology: Topology) -> float:
    """The largest share of the route's capacity that the plan does without."""
    _, weight = worst_loss((_lost_with(own, topology), own.slice.server_weight) for own in route.services)
    return _share(weight, route) if topology.survive else 0.0


def possible_loss(
    route: ModelRoute, fleet: Sequence[Replicas], topology: Topology, settings: Settings
) -> float:
    """The largest share that the same loss can take in the cluster."""
    planned = planned_loss(route, topology)
    if not topology.survive or not topology.hosts or ties_to_gpus(topology, settings):
        return planned
    places: dict[Hashable, list[Replicas]] = {}
    for replicas in fleet_of(route, fleet):
        places.setdefault(replicas.nodes.get(POOL_LABEL, replicas.first.place[0]), []).append(replicas)
    worst = _on_one_gpu if topology.survive == "gpu" else _on_one_node
    return max(planned, _share(max(map(worst, places.values())), route))


def fleet_of(route: ModelRoute, fleet: Sequence[Replicas]) -> list[Replicas]:
    return [replicas for replicas in fleet if any(taken is route for taken in replicas.routes)]


def _on_one_node(together: Sequence[Replicas]) -> float:
    return sum({r.first.name: (r.most_on_a_node or 0) * r.weight for r in together}.values())


def _on_one_gpu(together: Sequence[Replicas]) -> float:
    """A pod gets any free slice of its size, on any GPU of its node."""
    weights: dict[str, list[float]] = {}
    for replicas in sorted(together, key=lambda replicas: -replicas.weight):
        weights.setdefault(replicas.first.slice.name, []).extend([replicas.weight] * len(replicas.services))
    host = together[0].first.host
    assert host
    cuts = {gpu.cut or (gpu.slices[0].name,) for gpu in host.gpus}
    return max(sum(sum(weights.get(name, [])[:n]) for name, n in Counter(cut).items()) for cut in cuts)


def loss_warnings(
    routes: Sequence[ModelRoute], fleet: Sequence[Replicas], topology: Topology, settings: Settings
) -> list[str]:
    if topology.survive and not topology.hosts:
        return ["CPU slices are spread over nodes but not tied to them, so one may hold more than planned."]
    unit = "GPU"
    fix = "Deploy with --dra, which keeps each GPU's servers together, or plan with --survive-node-loss."
    if topology.survive == "node":
        unit, fix = "node", "Plan with --uniform alone, so that a node holds slices of one size."
    warnings = [
        f"The plan survives the loss of {percent(planned, 0)} of the capacity of '{route.model}', and "
        f"Kubernetes may put {percent(possible, 0)} on one {unit}. {fix}"
        for route in routes
        if (possible := possible_loss(route, fleet, topology, settings))
        > (planned := planned_loss(route, topology)) + 1e-9
    ]
    for host in topology.hosts:
        powered = {(s.name, gpu.layout.spec.power) for gpu in host.gpus for s in gpu.slices}
        if len(powered) > len({name for name, _ in powered}):
            warnings.append(
                f"Node {host.node} has like slices on GPUs with different power settings, and a pod may get "
                "any of them. Give a node's GPUs one setting."
            )
    return warnings


def budgets(fleet: Sequence[Replicas], topology: Topology, settings: Settings) -> list[manifests.Manifest]:
    """A node's worth of a model's pods may be evicted at once, or a GPU's if that is all it survives.

    A pod under two budgets cannot be evicted, so there is one for each set of models that share servers.
    """
    counts: dict[str, Counter[Hashable]] = {}
    for replicas in fleet:
        units = (_lost_with(service, topology) for service in replicas.services)
        counts.setdefault(replicas.serves, Counter()).update(units)
    return [
        manifests.budget(name, "server", {manifests.SERVES_LABEL: name}, max(units.values()), settings)
        for name, units in counts.items()
    ]
