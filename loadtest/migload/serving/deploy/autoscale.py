"""KEDA's objects for the rule in scaling.py."""

from collections.abc import Iterator, Sequence

from migload.common.errors import BadInput
from migload.common.wording import duration, listing
from migload.serving.deploy.bundle import Bundle
from migload.serving.deploy.losses import fleet_of, planned_loss, possible_loss
from migload.serving.deploy.manifests import OURS, Manifest, manifest
from migload.serving.deploy.replicas import Replicas
from migload.serving.deploy.router import ModelRoute
from migload.serving.deploy.router_pods import request_counter
from migload.serving.deploy.scaling import COOL_DOWN_S, POLL_S, Ladder, Rung
from migload.serving.deploy.settings import PoolFacts, Settings
from migload.serving.deploy.topology import Topology

AUTOSCALE_FILE = "autoscale.yaml"


def ladders(
    routes: Sequence[ModelRoute], fleet: Sequence[Replicas], topology: Topology, settings: Settings
) -> Iterator[tuple[ModelRoute, list[Replicas], Ladder]]:
    """Each route with its Deployments, which are the rungs of its ladder."""
    pools = {route.name: _pool(route, settings) for route in routes}
    # A chain may hold less than its steps' capacities say. The plan's tightest pool shows how much.
    chained = {name for w in topology.scenario.workloads if w.after for name in (w.name, *w.after)}
    left = {
        route.name: pools[route.name].capacity_rps * (1 - planned_loss(route, topology)) for route in routes
    }
    real = min(1, max((pools[name].held_rps / rps for name, rps in left.items() if rps > 0), default=1))
    for route in routes:
        rungs, capacity = fleet_of(route, fleet), pools[route.name].capacity_rps
        if any(workload.name in chained for workload in route.workloads):
            capacity *= real
        per_weight = capacity / sum(service.slice.server_weight for service in route.services)
        ladder = Ladder(
            [Rung(replicas.weight * per_weight, len(replicas.services)) for replicas in rungs],
            capacity * possible_loss(route, fleet, topology, settings),
            settings.plan.headroom if settings.plan else 0,
            settings.start_s,
        )
        yield route, rungs, ladder


def add_autoscaling(
    bundle: Bundle,
    routes: Sequence[ModelRoute],
    fleet: Sequence[Replicas],
    topology: Topology,
    settings: Settings,
) -> None:
    objects = []
    for route, rungs, ladder in ladders(routes, fleet, topology, settings):
        if not route.routed:
            continue
        queries = ladder.queries(request_counter(route, settings))
        objects += [
            _scaled(replicas.name, rung, fewest, query, settings)
            for replicas, rung, fewest, query in zip(rungs, ladder.rungs, ladder.fewest, queries, strict=True)
        ]
    if fixed := [f"'{route.model}'" for route in routes if not route.routed]:
        bundle.warnings.append(f"With no router to count requests, {listing(fixed)} will not be scaled.")
    if not objects:
        return
    bundle.add_yaml(AUTOSCALE_FILE, *objects)
    bundle.add_step(
        f"Let the replicas follow the load, for servers that start in {duration(settings.start_s)}. This "
        f"needs KEDA, and a Prometheus at {settings.prometheus} that scrapes the routers' port `metrics`, as "
        "their `prometheus.io` annotations ask. While it has no counts, every replica runs.",
        f"{settings.kubectl} apply -f {AUTOSCALE_FILE} --prune --selector {OURS} "
        "--prune-allowlist keda.sh/v1alpha1/ScaledObject",
    )


def _pool(route: ModelRoute, settings: Settings) -> PoolFacts:
    pool = settings.plan.pools.get(route.workloads[0].name) if settings.plan and route.workloads else None
    if pool is None or pool.slices != len(route.services):
        raise BadInput(
            f"--autoscale needs the capacity of the slices of '{route.model}', which a plan measures. Run "
            "`migload plan`, and deploy the scenario.yaml in its folder with the layout as it is."
        )
    return pool


def _scaled(name: str, rung: Rung, fewest: int, query: str, settings: Settings) -> Manifest:
    at_once = {"type": "Pods", "value": rung.slices, "periodSeconds": POLL_S}
    behavior = {
        "scaleUp": {"stabilizationWindowSeconds": 0, "policies": [at_once]},
        "scaleDown": {"stabilizationWindowSeconds": COOL_DOWN_S},
    }
    trigger = {
        "serverAddress": settings.prometheus,
        "query": query,
        "threshold": f"{rung.capacity_rps:.6g}",
        # Missing counts would pass for no load. As an error, they bring the fallback.
        "ignoreNullValues": "false",
    }
    spec = {
        "scaleTargetRef": {"name": name},
        "minReplicaCount": fewest,
        "maxReplicaCount": rung.slices,
        "pollingInterval": POLL_S,
        "cooldownPeriod": COOL_DOWN_S,
        "fallback": {"failureThreshold": 3, "replicas": rung.slices},
        "advanced": {
            "restoreToOriginalReplicaCount": True,
            # KEDA's own name for it has a prefix, and could pass 63 characters.
            "horizontalPodAutoscalerConfig": {"name": name, "behavior": behavior},
        },
        "triggers": [{"type": "prometheus", "metricType": "AverageValue", "metadata": trigger}],
    }
    return manifest("keda.sh/v1alpha1", "ScaledObject", name, settings.namespace, "autoscale", spec=spec)
