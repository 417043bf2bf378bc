"""The servers of a run as its results describe them, whoever started them."""

import re

from migload.gpu.notation import slice_size
from migload.results.manifest import EndpointInfo, Origin, UpstreamInfo
from migload.scenario.schema import Scenario
from migload.scenario.servers import Endpoint, Upstream
from migload.serving.fleet import Fleet
from migload.telemetry.tenants import on_this_host


def started_endpoints(fleet: Fleet) -> list[EndpointInfo]:
    keys = ("name", "url", "protocol", "models", "launcher", "backend")
    return [
        EndpointInfo(**{key: getattr(s, key) for key in keys}, **s.where.as_recorded) for s in fleet.servers
    ]


def given_endpoints(scenario: Scenario) -> list[EndpointInfo]:
    return [
        EndpointInfo(
            name=endpoint.name or endpoint.url,
            url=endpoint.url,
            protocol=endpoint.protocol,
            models=list(endpoint.models or ()),
            only_workloads=None if endpoint.workloads is None else list(endpoint.workloads),
            weight=endpoint.weight
            or slice_size((endpoint.slice or "").lower().removeprefix("mig").strip())
            or 1,
            slice=endpoint.slice,
            gpu=None if endpoint.gpu is None else str(endpoint.gpu),
            behind=[
                UpstreamInfo(url=s.url, slice=s.slice, gpu=None if s.gpu is None else str(s.gpu))
                for s in endpoint.behind
            ],
        )
        for endpoint in scenario.endpoints
        if scenario.taken_by(endpoint)
    ]


def running_servers(scenario: Scenario) -> list[Endpoint | Upstream]:
    """The endpoints, with each router's servers in its place."""
    return [server for endpoint in scenario.endpoints for server in endpoint.behind or (endpoint,)]


def named_gpus(scenario: Scenario) -> list[int | str]:
    """A remote endpoint's GPU index means nothing here, unless `power` says how to read that host."""
    named = [
        s.gpu
        for s in running_servers(scenario)
        if s.gpu is not None and (scenario.power or on_this_host(s.url))
    ]
    return list(dict.fromkeys([*named, *scenario.devices]))


def origin_of(scenario: Scenario, fleet: Fleet | None) -> Origin:
    if fleet:
        kind = fleet.factory.origin
        return Origin(kind=kind, device=fleet.device if kind == "measured" else None)
    on_cpu = {
        bool(re.fullmatch(r"\d+cpu", e.slice or "")) if e.slice or e.gpu is not None else None
        for e in running_servers(scenario)
    }
    return Origin(device="cpu" if on_cpu == {True} else "gpu" if on_cpu == {False} else None)
