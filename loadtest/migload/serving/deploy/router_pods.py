"""Each model's address on Kubernetes, and the routers behind it, which follow its servers by DNS."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from migload.serving.deploy import manifests, router
from migload.serving.deploy.manifests import NAME_LABEL, Manifest
from migload.serving.deploy.replicas import Replicas
from migload.serving.deploy.router import HEALTH_PORT, ROUTER_FILE, ROUTER_WORKERS, ModelRoute
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import Topology, digest, literal

_EXPORTER_IMAGE = "nginx/nginx-prometheus-exporter:1.4.2"
_EXPORTER_PORT = 9113
_COUNTER_LABEL = "migload_route"
# nginx does not read resolv.conf, whose first search domain is that of the namespace's Services.
_START = f"""\
dns=$(awk '$1 == "nameserver" {{ print ($2 ~ /:/ ? "[" $2 "]" : $2); exit }}' /etc/resolv.conf)
domain=$(awk '$1 == "search" {{ print $2; exit }}' /etc/resolv.conf)
sed "s/@DNS@/$dns/; s/@DOMAIN@/$domain/" {router.ROUTER_PATH}/{ROUTER_FILE} > /tmp/{ROUTER_FILE}
exec {" ".join(router.ROUTER_COMMAND)} /tmp/{ROUTER_FILE}
"""


def request_counter(route: ModelRoute, settings: Settings) -> str:
    return f'nginx_http_requests_total{{{_COUNTER_LABEL}="{route.name}.{settings.namespace}"}}'


def addresses(route: ModelRoute, settings: Settings) -> list[Manifest]:
    """They lead to its routers, or else straight to its servers."""
    selector = {NAME_LABEL: _name(route)} if route.routed else manifests.route_label(route.name)
    return [
        manifests.service_for(name, "address", selector, route.ports, settings) for name in route.addresses
    ]


def routers(
    route: ModelRoute, groups: Mapping[str, router.Backend], topology: Topology, settings: Settings
) -> list[Manifest]:
    """Enough copies for the route's capacity after a node is lost. Each keeps the weights by itself."""
    name, config = _name(route), _config(route, groups)
    cores = router.router_cores(route, settings)
    needed = max(1, math.ceil(cores / ROUTER_WORKERS))
    by_node = topology.survive == "node" and len(topology.hosts) > 1
    spare = math.ceil(needed / (len(topology.hosts) - 1)) if by_node else 1
    # A connection is no request, so these add nothing to the count that replicas follow.
    health = {"tcpSocket": {"port": HEALTH_PORT}, "timeoutSeconds": 5}
    container = {
        "name": "nginx",
        "image": settings.router_image,
        "command": ["sh", "-c", literal(_START)],
        "ports": [{"name": kind, "containerPort": port} for kind, port in route.ports.items()],
        "resources": {
            "requests": {"cpu": f"{250 * max(1, math.ceil(4 * cores / needed))}m", "memory": "512Mi"}
        },
        "securityContext": manifests.confined(rootless=True),
        "volumeMounts": [{"name": "config", "mountPath": router.ROUTER_PATH}],
        "readinessProbe": health | {"initialDelaySeconds": 2, "periodSeconds": 5},
        "livenessProbe": health | {"failureThreshold": 6},
    }
    # nginx reads its configuration once, so new weights must make new pods.
    notes, containers = {"migload/config": digest(config)}, [container]
    if settings.autoscale:
        notes |= {"prometheus.io/scrape": "true", "prometheus.io/port": str(_EXPORTER_PORT)}
        containers.append(_exporter(route, settings))
    pod = manifests.pod_spec(containers, router.ROUTER_USER_ID, settings)
    pod |= {
        "volumes": [{"name": "config", "configMap": {"name": name}}],
        "tolerations": [manifests.GPU_TOLERATION],
    }
    pod |= manifests.spread({NAME_LABEL: name}, spare if by_node else None)
    for constraint in pod["topologySpreadConstraints"]:
        # The copies that an update replaces must not keep the new ones off their nodes.
        constraint["matchLabelKeys"] = ["pod-template-hash"]
    template = manifests.pod_template(name, "router", manifests.lingering(pod, 10))
    template["metadata"]["annotations"] = notes
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": 0}}
    return [
        manifests.manifest("v1", "ConfigMap", name, settings.namespace, "router", data={ROUTER_FILE: config}),
        manifests.deployment(name, "router", template, settings, replicas=needed + spare, strategy=strategy),
        manifests.budget(name, "router", {NAME_LABEL: name}, spare, settings),
    ]


def _name(route: ModelRoute) -> str:
    return f"router-{route.name}"


def backends(fleet: Sequence[Replicas], scale: float = 1) -> dict[str, router.Backend]:
    sizes = Counter(replicas.group for replicas in fleet for _ in replicas.services)
    return {r.group: router.Backend(f"{r.group}.@DOMAIN@", scale * r.weight, sizes[r.group]) for r in fleet}


def headless(fleet: Sequence[Replicas], settings: Settings) -> list[Manifest]:
    """The names by which routers find the servers that are ready."""
    return [
        manifests.service_for(
            name, "router", {manifests.GROUP_LABEL: name}, ports, settings, clusterIP="None"
        )
        for name, ports in {replicas.group: replicas.first.ports for replicas in fleet}.items()
    ]


def _config(route: ModelRoute, groups: Mapping[str, router.Backend]) -> str:
    return router.router_config(
        [route],
        lambda _, port: [group._replace(address=f"{group.address}:{port}") for group in groups.values()],
        lambda _, port: [f"0.0.0.0:{port}"],
        ["resolver @DNS@ valid=5s ipv6=off;", f"server {{ listen 0.0.0.0:{HEALTH_PORT}; stub_status; }}"],
    )


def _exporter(route: ModelRoute, settings: Settings) -> Manifest:
    return {
        "name": "exporter",
        "image": _EXPORTER_IMAGE,
        "args": [
            f"--nginx.scrape-uri=http://127.0.0.1:{HEALTH_PORT}/",
            f"--prometheus.const-label={_COUNTER_LABEL}={route.name}.{settings.namespace}",
        ],
        "ports": [{"name": "metrics", "containerPort": _EXPORTER_PORT}],
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
        "securityContext": manifests.confined(rootless=True),
    }
