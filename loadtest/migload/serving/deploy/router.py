"""An nginx configuration that gives each model one address, and splits its requests by the plan's weights."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from migload.common.errors import BadInput
from migload.models.config import CONFIG_FILE, read_config
from migload.scenario.protocols import PROTOCOLS
from migload.scenario.schema import Scenario
from migload.scenario.servers import Endpoint, Upstream
from migload.scenario.workload import TokenLength, Workload
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import GRPC_PORT, Service, Topology, unique_label

ROUTER = "router"
ROUTER_FILE = "router.conf"
ROUTER_PATH = "/etc/migload"
# Paths in the configuration are relative to the prefix, and any user may write to this one.
ROUTER_COMMAND = ("nginx", "-p", "/tmp", "-e", "stderr", "-c")
ROUTER_USER_ID = 101
ROUTER_WORKERS = 2
HEALTH_PORT = 8009

_Way = tuple[str, tuple[int, ...]]
"""A routing, and the places of the servers that it chooses among."""

# nginx takes whole weights. Every number up to 10 divides this one, so the usual ratios stay exact.
_LARGEST_WEIGHT = 2520
_BALANCING = {"round-robin": [], "random": ["random;"], "least-outstanding": ["least_conn;"]}

# A worker's CPU time, assumed: for a request, more for each server that it weighs, and for a token.
_REQUEST_S, _SERVER_S, _TOKEN_S = 200e-6, 20e-9, 20e-6
_MOST_BUSY = 0.5
# Of an answer whose length is in a trace, which a deployment does not read.
_TRACED_TOKENS = 512

_MAIN = """\
# Written by `migload deploy`.
daemon off;
pid nginx.pid;
error_log stderr warn;
worker_processes {workers};
worker_rlimit_nofile 65536;
events {{ worker_connections 16384; }}

http {{
  access_log off;
  server_tokens off;
  client_body_temp_path body;
  proxy_temp_path proxy;
  fastcgi_temp_path fastcgi;
  uwsgi_temp_path uwsgi;
  scgi_temp_path scgi;

  # By default nginx refuses a body over 1 MiB, takes 128 requests at once on a connection, and closes it
  # after 1,000. A client would see each of these as a slow or failing server.
  client_max_body_size 0;
  client_body_buffer_size 1m;
  http2_body_preread_size 1m;
  http2_max_concurrent_streams 8192;
  keepalive_requests 1000000000;
  keepalive_time 30d;
  keepalive_timeout 1h;

  # A request that could not be sent goes to the next server. One that was sent is not repeated, since it
  # may be what killed the first. A slow server is not a dead one, so the client's deadline decides.
  grpc_next_upstream error timeout;
  grpc_connect_timeout 1s;
  grpc_read_timeout 1h;
  grpc_send_timeout 1h;
  grpc_buffer_size 64k;
  proxy_next_upstream error timeout;
  proxy_connect_timeout 1s;
  proxy_read_timeout 1h;
  proxy_send_timeout 1h;
  proxy_http_version 1.1;
  proxy_set_header Connection "";
  proxy_buffering off;
  proxy_request_buffering off;
"""


class Backend(NamedTuple):
    address: str
    weight: float
    replicas: int = 0
    """If the address is a name for several servers: how many at most. The router follows them by DNS."""


@dataclass(frozen=True)
class ModelRoute:
    """The servers that take a model's workloads, or those of them that go the same way."""

    model: str
    services: list[Service]
    routing: str
    workloads: tuple[Workload, ...]
    addresses: dict[str, str]
    """By name, what each is for. They follow from the names of the model and its workloads alone."""
    apart: bool
    """Whether the model has other routes."""
    routable: bool

    @property
    def name(self) -> str:
        return next(iter(self.addresses))

    @property
    def routed(self) -> bool:
        """Whether the router splits its requests."""
        return self.routable and (len(self.services) > 1 or self.apart)

    @property
    def ports(self) -> dict[str, int]:
        """Its servers', by what they speak."""
        return self.services[0].ports


def plan_routes(topology: Topology, settings: Settings, warnings: list[str]) -> list[ModelRoute]:
    scenario = topology.scenario
    holders: dict[str, list[Service]] = {}
    for service in topology.services:
        for model in service.models:
            holders.setdefault(model, []).append(service)
    routes: list[ModelRoute] = []
    for model, services in sorted(holders.items()):
        reason = _why_unroutable(topology, model)
        if reason and settings.router and len(services) > 1:
            warnings.append(
                f"'{model}' gets no router, because {reason}. Its clients must split their traffic among its "
                "servers themselves, as the scenario does."
            )
        pools = _pools(scenario, model, services)
        several = sum(map(len, pools.values())) > 1
        for number, ((routing, places), workloads) in enumerate(pools.items()):
            names = {} if number else {f"model-{unique_label(model)}": model}
            names |= {f"workload-{unique_label(w.name)}": f"{model} ({w.name})" for w in workloads if several}
            takers, routable = [services[at] for at in places], settings.router and not reason
            routes.append(ModelRoute(model, takers, routing, workloads, names, len(pools) > 1, routable))
        if len(pools) > 1:
            warnings.append(
                f"The workloads of '{model}' go different ways, so each must use its own address. "
                f"The model's leads to the servers of '{routes[-len(pools)].workloads[0].name}'."
            )
    return routes


def router_cores(route: ModelRoute, settings: Settings) -> float:
    """What the router needs while the route's servers are as busy as they may be."""
    facts = settings.plan.pools if settings.plan else {}
    stated = sum(workload.rate or 0 for workload in route.workloads)
    rate = max([stated, *(facts[w.name].capacity_rps for w in route.workloads if w.name in facts)])
    tokens = max((_usual(w.output_tokens) for w in route.workloads if w.output_tokens), default=0)
    return rate * (_REQUEST_S + _SERVER_S * len(route.services) + _TOKEN_S * tokens) / _MOST_BUSY


def _usual(length: TokenLength) -> float:
    if length.column:
        return min(length.max or _TRACED_TOKENS, _TRACED_TOKENS)
    return length.lognormal.median if length.lognormal else length.longest


def host_ports(routes: Sequence[ModelRoute]) -> dict[str, int]:
    """For each address on a host's own network, the port for HTTP. The next one is for gRPC."""
    owners: dict[int, str] = {}
    for name in (name for route in routes for name in route.addresses):
        # Above the servers' ports, and below those that Linux gives to outgoing connections.
        port = 12_000 + 2 * (zlib.crc32(name.encode()) % 10_000)
        if owners.setdefault(port, name) != name:
            raise BadInput(f"The names of {owners[port]} and {name} both give the port {port}. Change one.")
    return {name: port for port, name in owners.items()}


def _pools(scenario: Scenario, model: str, services: list[Service]) -> dict[_Way, tuple[Workload, ...]]:
    """The model's workloads, by the way that they go."""
    pools: dict[_Way, tuple[Workload, ...]] = {}
    for workload in (workload for workload in scenario.workloads if workload.model == model):
        takers = tuple(at for at, service in enumerate(services) if service.takes(workload))
        way = workload.routing or scenario.routing, takers
        pools[way] = (*pools.get(way, ()), workload)
    return pools or {(scenario.routing, tuple(range(len(services)))): ()}


def _why_unroutable(topology: Topology, model: str) -> str | None:
    workloads = [workload for workload in topology.scenario.workloads if workload.model == model]
    config = topology.scenario.model_repository / model / CONFIG_FILE
    if any(workload.sequences for workload in workloads) or (
        config.is_file() and read_config(config).HasField("sequence_batching")
    ):
        return "all requests of a sequence must reach the same server"
    if any(workload.turns for workload in workloads):
        return "all turns of a session must reach the server that has its history cached"
    if any(workload.stream for workload in workloads):
        return "a router would send a whole gRPC stream to one server"
    return None


def router_config(
    routes: Sequence[ModelRoute],
    backends: Callable[[ModelRoute, int], Sequence[Backend]],
    listens: Callable[[ModelRoute, int], Sequence[str]],
    first_lines: Sequence[str],
    workers: int = ROUTER_WORKERS,
) -> str:
    """The functions are given `GRPC_PORT` or `HTTP_PORT`. No text of the user's goes into the result."""
    lines = ["", *first_lines]
    for route in routes:
        lines.append("")
        for kind, port in route.ports.items():
            upstream, grpc = f"{route.name}-{kind}", port == GRPC_PORT
            calls = PROTOCOLS[own.protocol if (own := route.services[0].own) else kind].routed_calls
            passing = "grpc_pass" if grpc else "proxy_pass"
            lines += [
                *_upstream(upstream, route, backends(route, port)),
                "server {",
                *(f"  listen {address}{' http2' * grpc} backlog=4096;" for address in listens(route, port)),
                f'  location ~ "{calls}" {{ {passing} {kind}://{upstream}; }}',
                "  location / { return 404; }",
                "}",
            ]
    return _MAIN.format(workers=workers) + "".join(f"  {line}\n" if line else "\n" for line in lines) + "}\n"


def _upstream(name: str, route: ModelRoute, backends: Sequence[Backend]) -> list[str]:
    """The zone makes the workers take turns from one list, and share what they know of failures."""
    largest = max(backend.weight for backend in backends)
    whole = [max(1, round(_LARGEST_WEIGHT * backend.weight / largest)) for backend in backends]
    divisor = math.gcd(*whole)
    body = [
        f"zone {name} {512 + 2 * sum(backend.replicas or 1 for backend in backends)}k;",
        *_BALANCING[route.routing],
        *(
            f"server {b.address} weight={weight // divisor} fail_timeout=2s{' resolve' * bool(b.replicas)};"
            for b, weight in zip(backends, whole, strict=True)
        ),
        "keepalive 512;",
        "keepalive_requests 1000000000;",
        # vLLM and others close an idle connection after 5 s, and a request that met the close would fail.
        *["keepalive_timeout 4s;"] * bool(route.services[0].own),
    ]
    return [f"upstream {name} {{", *(f"  {line}" for line in body), "}"]


def routed_endpoints(
    routes: Sequence[ModelRoute], servers: Sequence[Endpoint], address_of: Callable[[ModelRoute, int], str]
) -> list[Endpoint]:
    """The router in place of `servers`, which are the topology's and remain for the models that it skips."""
    endpoints, routes = [], [route for route in routes if route.routed]
    for route in routes:
        holders = [servers[service.number] for service in route.services]
        behind = tuple(Upstream(url=s.url, gpu=s.gpu, slice=s.slice) for s in holders)
        first = route.services[0]
        endpoints.append(
            Endpoint(
                protocol=first.protocol,
                url=first.url(address_of(route, first.port)),
                name=route.name,
                models=(route.model,),
                workloads=tuple(workload.name for workload in route.workloads) if route.apart else None,
                behind=behind,
            )
        )
    routed = {route.model for route in routes}
    for server in servers:
        if models := tuple(model for model in server.models or () if model not in routed):
            endpoints.append(server.model_copy(update={"models": models}))
    return endpoints
