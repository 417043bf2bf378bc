"""The servers of a run, whoever started them: how its results describe them, and how each is reached."""

import re
from typing import TYPE_CHECKING

from migload.common.errors import BadInput
from migload.gpu.notation import slice_size
from migload.load.access import metadata
from migload.load.address import Address
from migload.load.job import Access
from migload.results.manifest import EndpointInfo, Origin, UpstreamInfo
from migload.scenario.credentials import Metadata, Tls, tokens_in, unowned_token, without_tokens
from migload.scenario.schema import Scenario
from migload.scenario.servers import Endpoint, Upstream
from migload.telemetry.tenants import on_this_host

if TYPE_CHECKING:
    from migload.serving.fleet import Fleet


def started_endpoints(fleet: "Fleet") -> list[EndpointInfo]:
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


def origin_of(scenario: Scenario, fleet: "Fleet | None") -> Origin:
    if fleet:
        kind = fleet.factory.origin
        return Origin(kind=kind, device=fleet.device if kind == "measured" else None)
    on_cpu = {
        bool(re.fullmatch(r"\d+cpu", e.slice or "")) if e.slice or e.gpu is not None else None
        for e in running_servers(scenario)
    }
    return Origin(device="cpu" if on_cpu == {True} else "gpu" if on_cpu == {False} else None)


def reach(endpoint: EndpointInfo, scenario: Scenario) -> tuple[Address, Access]:
    shared = without_tokens(scenario.metadata)
    for given in scenario.endpoints:
        if (given.name or given.url) == endpoint.name:
            count, spread = given.connections or 1, given.connections is None
            address = Address(url=given.url, authority=given.authority, connections=count, spread=spread)
            return address, access_with(given.tls or scenario.tls, shared | given.metadata)
    return Address(url=endpoint.url), access_with(None, shared | scenario.tokens_known_to(endpoint.models))


def access_with(tls: Tls | None, headers: Metadata) -> Access:
    texts = {key: (header.value or header.prefix, header.env) for key, header in headers.items()}
    return Access(tls=bool(tls), headers=texts, **(tls.model_dump(mode="json") if tls else {}))


def check_access(scenario: Scenario) -> None:
    """Refuse what is sure to fail, or would go unused, before any server starts."""
    if scenario.tls and not scenario.endpoints:
        raise BadInput(
            "The servers that migload starts speak plain text on loopback. Remove 'tls', or give 'endpoints'."
        )
    known = {} if scenario.endpoints else scenario.tokens_known_to(scenario.model_names)
    if stray := {key: header for key, header in tokens_in(scenario.metadata).items() if key not in known}:
        raise unowned_token(stray, "no server of this run is known to be its owner")
    for headers in (scenario.metadata, *(e.metadata for e in scenario.endpoints if scenario.taken_by(e))):
        metadata(access_with(None, headers))
