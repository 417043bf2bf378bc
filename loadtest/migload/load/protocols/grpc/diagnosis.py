"""What is at an address that gRPC cannot use, found by trying one layer after another.

A wrong CA, a missing one and a dead upstream all end a call as UNAVAILABLE.
"""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from migload.common.errors import BadInput, CannotMeasure, MigloadError
from migload.load.access import certificate_fix, tls_context
from migload.load.address import Address
from migload.load.job import Access
from migload.load.protocols.grpc.http2 import Connection, ProtocolError
from migload.load.protocols.link import describe

_TIMEOUT_S = 3.0
_AUTHORITY = "If it routes by host name, give the endpoint that name as its 'authority'."
_PROXY_STATUSES = {
    400: "It may want a client certificate: give 'cert' and 'key' under 'tls'.",
    404: f"It has no route for the call. {_AUTHORITY}",
    413: "The request is larger than it allows. Raise its limit, which is client_max_body_size in nginx.",
    421: _AUTHORITY,
    429: "It limits the rate of requests. Lift that limit for this test.",
    **dict.fromkeys(
        (502, 503, 504),
        "The upstream server behind it is down or does not answer. Start it, or correct its address there.",
    ),
}


def stream_limit(address: Address, access: Access) -> int:
    """How many calls a connection may carry at once. Raises `OSError` or `ProtocolError`."""
    connection: Connection[None] = Connection((), lambda _: None)
    with _connected(address, access, tls_context(access, "h2") if access.tls else None) as peer:
        peer.sendall(b"".join(connection.outgoing))
        while connection.max_streams is None:
            if not (data := peer.recv(4096)):
                raise ConnectionResetError("it closed the connection")
            connection.receive(data)
    return connection.max_streams


def proxy_error(url: str, status: int) -> MigloadError:
    advice = _PROXY_STATUSES.get(status, f"Check that it passes gRPC on to the server. {_AUTHORITY}")
    return CannotMeasure(f"{url} is a proxy, and it answered with HTTP status {status}. {advice}")


def diagnose(address: Address, access: Access, code: str, details: str) -> MigloadError:
    """Why a call ended with this gRPC status."""
    url = address.url
    try:
        with _connected(address, access, None):
            pass
    except OSError as error:
        return CannotMeasure(
            f"Cannot reach {url}: {error.strerror or 'no answer'}. "
            "Start the server there, or correct the address. Triton's gRPC port is usually 8001."
        )
    try:
        stream_limit(address, access)
    except ssl.SSLCertVerificationError as error:
        return CannotMeasure(f"Cannot use TLS with {url}: {describe(error)}. {certificate_fix(error)}")
    except (OSError, ProtocolError) as error:
        return _no_http2(address, access, describe(error) if isinstance(error, OSError) else str(error))
    if code == "UNIMPLEMENTED":
        return CannotMeasure(
            f"{url} speaks gRPC, but has no KServe v2 service: {details or code}. {_AUTHORITY}"
        )
    return CannotMeasure(
        f"{url} speaks gRPC, and answered {code}: {details[:300].rstrip('.')}. "
        "If it is a proxy, check that the upstream server behind it is up."
    )


def _no_http2(address: Address, access: Access, cause: str) -> MigloadError:
    url, tls = address.url, _speaks_tls(address, access)
    if tls and not access.tls:
        return CannotMeasure(f"{url} uses TLS. Add `tls: true` to the endpoint, or write grpcs://{url}.")
    if access.tls and not tls:
        with suppress(OSError, ProtocolError):
            stream_limit(address, Access())
            return CannotMeasure(f"{url} speaks gRPC in plain text. Remove 'tls'.")
    if _speaks_http(address, access, _unverified("http/1.1") if tls else None):
        if tls:
            return BadInput(f"{url} speaks only HTTP/1.1, and gRPC needs HTTP/2. Turn that on in the proxy.")
        host = url.rpartition(":")[0]
        return BadInput(
            f"{url} is an HTTP port. For gRPC, Triton's is usually {host}:8001. For KServe's REST API write "
            f"http://{url}/v2, and for OpenAI's http://{url}/v1."
        )
    fix = "If it wants a client certificate, check 'cert' and 'key' under 'tls'" if tls else "Check the port"
    return CannotMeasure(
        f"{url} accepts connections, but does not talk gRPC: {cause}. {fix}. "
        "If it is a TCP balancer, the upstream servers behind it are probably down."
    )


def _speaks_tls(address: Address, access: Access) -> bool:
    try:
        with _connected(address, access, _unverified("h2", "http/1.1")):
            return True
    except OSError as error:
        # Only a TLS server sends an alert, such as for a missing client certificate.
        return "ALERT" in (getattr(error, "reason", None) or "")


def _speaks_http(address: Address, access: Access, tls: ssl.SSLContext | None) -> bool:
    with suppress(OSError), _connected(address, access, tls) as peer:
        peer.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: triton\r\n\r\n")
        return peer.recv(16).startswith(b"HTTP/1.")
    return False


def _unverified(*alpn: str) -> ssl.SSLContext:
    """Only to learn what a port speaks. No header or request of the user's goes over it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(alpn)
    return context


@contextmanager
def _connected(address: Address, access: Access, tls: ssl.SSLContext | None) -> Iterator[socket.socket]:
    name = access.server_name or address.host_name
    with (
        socket.create_connection(address.host_and_port, _TIMEOUT_S) as plain,
        tls.wrap_socket(plain, server_hostname=name) if tls else plain as peer,
    ):
        yield peer
