"""How each server of a run is reached: over which connections, and with which TLS settings and headers."""

from migload.common.errors import BadInput
from migload.load.access import metadata
from migload.load.address import Address
from migload.load.job import Access
from migload.results.manifest import EndpointInfo
from migload.scenario.credentials import Metadata, Tls, tokens_in, unowned_token, without_tokens
from migload.scenario.schema import Scenario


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
