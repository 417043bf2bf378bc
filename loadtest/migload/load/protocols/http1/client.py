"""Blocking HTTP calls, for the supervisor."""

import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import orjson
import urllib3

from migload.common.errors import BadInput, CannotMeasure, MigloadError
from migload.load.access import certificate_fix, redact, tls_context, token_advice
from migload.load.protocols.http1.connection import Headers
from migload.load.protocols.http1.wire import HttpSite, refusal, unframed
from migload.load.protocols.link import describe
from migload.load.protocols.retries import Unanswered

_TIMEOUT_S = 5.0
_MAX_BYTES = 256 << 20


class HttpReply(NamedTuple):
    status: int
    headers: Headers
    body: bytes

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def json(self) -> Any:
        """None unless it is a success that holds JSON."""
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(self.body) if self.ok else None
        return None


class HttpCaller:
    """Each call has a connection of its own, so none is left to hold a thread of the server.

    It uses no proxy and follows no redirect, as the engine does neither.
    """

    def __init__(self, site: HttpSite) -> None:
        self.site = site
        address, access = site.address, site.access
        self._open_pool: Callable[[], urllib3.HTTPConnectionPool]
        self._open_pool = partial(urllib3.HTTPConnectionPool, *address.host_and_port)
        if access.tls:
            self._open_pool = partial(
                urllib3.HTTPSConnectionPool,
                *address.host_and_port,
                ssl_context=tls_context(access, "http/1.1"),
                server_hostname=access.server_name or address.host_name,
            )

    def get(self, path: str, timeout_s: float = _TIMEOUT_S) -> HttpReply:
        return self._call("GET", path, {}, b"", timeout_s)

    def post(self, path: str, body: bytes, timeout_s: float) -> HttpReply:
        """`body` comes from `framed`."""
        return self._call("POST", path, *unframed(body), timeout_s)

    def said(self, reply: HttpReply) -> str:
        """A failed reply's status and message, without our secrets."""
        return redact(str(refusal(reply.status, reply.body)), self.site.access)[:600].rstrip(".")

    def check_reached(self, reply: HttpReply) -> None:
        """Refuse a reply that says that the request never got to a model."""
        url = self.site.url
        if reply.status in (401, 403):
            raise BadInput(f"{url} denied access ({self.said(reply)}). {token_advice(url)}")
        if 300 <= reply.status < 400:
            target = reply.headers.get(b"location", b"another address").decode(errors="replace")[:200]
            raise BadInput(
                f"{url} redirects to {redact(target, self.site.access)}. Give the endpoint the final address."
            )
        if reply.status in (502, 503, 504):
            raise CannotMeasure(
                f"{url} is not ready ({self.said(reply)}). Wait until its model has loaded. "
                "If it is a proxy, check that the upstream server behind it is up."
            )

    def _call(self, method: str, path: str, own: dict[str, str], body: bytes, timeout_s: float) -> HttpReply:
        deadline = time.monotonic() + timeout_s
        try:
            with (
                self._open_pool() as pool,
                pool.urlopen(
                    method,
                    path,
                    body or None,
                    self.site.headers | own,
                    retries=False,
                    redirect=False,
                    timeout=urllib3.Timeout(connect=min(timeout_s, _TIMEOUT_S), read=timeout_s),
                    preload_content=False,
                    decode_content=False,
                ) as response,
            ):
                return _read(response, deadline, self.site.url)
        except urllib3.exceptions.HTTPError as error:
            raise self._explain(error) from None

    def _explain(self, error: urllib3.exceptions.HTTPError) -> MigloadError:
        url, cause = self.site.url, error.__cause__ or error.__context__
        if isinstance(error, urllib3.exceptions.ConnectTimeoutError):
            return CannotMeasure(
                f"Cannot reach {url}: {getattr(cause, 'strerror', None) or 'no answer'}. "
                "Start the server there, or correct the address."
            )
        if isinstance(error, urllib3.exceptions.ReadTimeoutError):
            return Unanswered(url)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return CannotMeasure(f"Cannot use TLS with {url}: {describe(cause)}. {certificate_fix(cause)}")
        if isinstance(cause, ssl.SSLError):
            return CannotMeasure(
                f"Cannot use TLS with {url}: {describe(cause)}. If it speaks plain text, write http://. "
                "If it wants a client certificate, give 'cert' and 'key' under 'tls'."
            )
        secure = "" if self.site.access.tls else " If it uses TLS, write https://."
        return CannotMeasure(
            f"{url} accepts connections, but does not answer in HTTP/1.1.{secure} "
            "If it is a gRPC port, use `protocol: grpc`."
        )


def _read(response: urllib3.BaseHTTPResponse, deadline: float, url: str) -> HttpReply:
    """urllib3's timeout is for each read, and an answer may be endless."""
    body = bytearray()
    try:
        while piece := response.read1(1 << 20):
            body += piece
            if time.monotonic() > deadline:
                raise Unanswered(url)
            if len(body) > _MAX_BYTES:
                raise CannotMeasure(
                    f"{url} answered with over {_MAX_BYTES >> 20} MiB. Ask for a smaller answer."
                )
    except urllib3.exceptions.ProtocolError:
        raise CannotMeasure(
            f"{url} closed the connection partway through an answer. Check its log."
        ) from None
    headers = {name.lower().encode(): value.encode("latin-1") for name, value in response.headers.items()}
    return HttpReply(response.status, headers, bytes(body))
