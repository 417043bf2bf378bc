"""One workload's HTTP/1.1 connections to one endpoint: one for each request in flight."""

import re
import socket
from collections.abc import Callable
from contextlib import suppress
from random import random
from time import monotonic_ns
from typing import Final

from mypy_extensions import mypyc_attr

from migload.common.units import NS_PER_MS, NS_PER_S
from migload.load.outcomes import Status
from migload.load.poller import Poller
from migload.load.protocols.http1.connection import HttpConnection, ResponseReader
from migload.load.protocols.http1.wire import BadResponse, HttpSite
from migload.load.protocols.link import Dialler
from migload.load.protocols.transport import Request, SequenceStep, Sink

# uvicorn, and so vLLM and SGLang, closes an idle connection after 5 s and does not announce it.
_USUAL_IDLE_NS: Final = 5 * NS_PER_S
# A server that closes one sooner than this is stopping, and has no such timeout.
_SHORTEST_IDLE_NS: Final = 500 * NS_PER_MS
_IDLE_SHARE: Final = 0.8
# A close that crossed our request on the wire reaches us within one round trip.
_CROSSING_NS: Final = 300 * NS_PER_MS
# A `spread` address gets its number of connections one after another, in this time.
_ROUND_NS: Final = 2400 * NS_PER_MS


@mypyc_attr(allow_interpreted_subclasses=True)
class HttpTransport:
    """A request takes an idle connection or opens one, and the handshake is part of its latency.

    No more are kept than the load needs, since an idle one holds one of the threads of some servers. So to
    reach every replica behind a balancer they are replaced, one by one and each only once the next is open.
    A request waits only if this machine has no socket to spare, and that is the generator's lateness.
    """

    def __init__(
        self,
        site: HttpSite,
        path: str,
        max_response_bytes: int,
        poller: Poller,
        sink: Sink,
        open_reader: Callable[[Request], ResponseReader] = ResponseReader,
    ) -> None:
        self._site, self._head, self._max_bytes = site, site.head(path), max_response_bytes
        self._dialler = Dialler(site.address, site.access, "http/1.1")
        self._poller, self._sink, self._open_reader = poller, sink, open_reader
        self._open: set[HttpConnection] = set()
        self._idle: list[HttpConnection] = []
        """The most recently used is last."""
        self._waiting: dict[ResponseReader, bytes] = {}
        self._idle_limit_ns = _USUAL_IDLE_NS * _IDLE_SHARE
        self._next_search_ns = self._next_renewal_ns = 0
        self._least = 1 if site.address.spread else site.address.connections
        self._successor: HttpConnection | None = None
        self._one_too_many = False
        poller.chores.append(self._tidy)

    @staticmethod
    def prepare(message: bytes) -> bytes:
        """A protocol's payloads come from `framed`."""
        return message

    def connect(self, timeout_s: float) -> bool:
        dialler = self._dialler
        try:
            with socket.create_connection(self._site.address.host_and_port, timeout_s) as plain:
                if dialler.tls:
                    dialler.tls.wrap_socket(plain, server_hostname=dialler.server_name).close()
        except OSError:
            return False
        return True

    def send(self, request: Request, body: bytes, step: SequenceStep | None = None) -> None:
        self.post(self._open_reader(request), body)

    def post(self, reader: ResponseReader, body: bytes) -> None:
        """`send`, for a caller that makes each request's reader itself. `body` comes from `framed`."""
        if self._waiting or not self._start(reader, body):
            reader.request.handle = reader
            self._waiting[reader] = body

    def cancel(self, request: Request) -> None:
        """Closing the connection is how HTTP/1.1 tells a server to stop."""
        place, request.handle = request.handle, None
        if isinstance(place, ResponseReader):
            del self._waiting[place]
            self._end_wait(request)
        elif place:
            place.reader.abandon(monotonic_ns())
            self._discard(place)

    def close(self) -> None:
        for connection in list(self._open):
            self._discard(connection)

    def answered(self, reader: ResponseReader, read_ns: int) -> None:
        try:
            done_ns, response = reader.finish(read_ns)
        except BadResponse as fault:
            self.refused(reader, read_ns, fault)
        else:
            reader.request.handle = None
            self._sink.succeeded(reader.request, done_ns, response)

    def refused(self, reader: ResponseReader, at_ns: int, fault: BadResponse) -> None:
        reader.request.handle = None
        self._sink.failed(reader.request, at_ns, fault.status, str(fault))

    def opened(self, connection: HttpConnection) -> None:
        if connection is self._successor:
            self._successor, self._one_too_many = None, not self._idle
            if self._idle:
                self._discard(self._idle[-1])
            connection.since_ns = monotonic_ns()
            self._idle.append(connection)

    def freed(self, connection: HttpConnection) -> None:
        if connection.served == 1 and (
            stated := re.search(rb"timeout=(\d{1,6})", connection.headers.get(b"keep-alive", b""))
        ):
            self._idle_limit_ns = min(self._idle_limit_ns, int(stated[1]) * NS_PER_S * _IDLE_SHARE)
        self._idle.append(connection)
        if self._waiting:
            self._serve_waiting()
        elif self._one_too_many:
            self._one_too_many = False
            self._discard(connection)
        elif connection.since_ns >= self._next_renewal_ns:
            self._renew(connection.since_ns)

    def dropped(self, connection: HttpConnection, reason: str) -> None:
        reader, now_ns = connection.reader, monotonic_ns()
        age_ns = now_ns - connection.since_ns
        if not reader and age_ns > _SHORTEST_IDLE_NS:
            self._idle_limit_ns = min(self._idle_limit_ns, age_ns * _IDLE_SHARE)
        self._discard(connection)
        if not reader:
            return
        request, body = reader.request, connection.body
        if body and connection.served and age_ns < _CROSSING_NS:
            request.observe(resends=1)
            if self._start(reader, body, fresh=True):
                return
        if not connection.reached and self._dialler.places.any_up and self._start(reader, body):
            return
        cause = "UNAVAILABLE" if body else "CUT_SHORT"
        self._sink.failed(request, now_ns, Status.ERROR, f"{cause}: {reason}")

    def _start(self, reader: ResponseReader, body: bytes, *, fresh: bool = False) -> bool:
        idle, least = self._idle, self._least
        self._retire_idle(monotonic_ns())
        if idle and not fresh and (len(self._open) >= least or self._waiting):
            # Taking turns over the latest few lets the rest run out.
            connection = idle.pop(-min(least, len(idle)))
        else:
            try:
                connection = self._connect()
            except OSError as error:
                self._sink.warn(
                    f"Requests to {self._site.url} waited, as this machine had no socket to spare "
                    f"({error.strerror}). That wait counts as the generator's. Each request in flight needs "
                    "one: raise `ulimit -Hn`, or spread the load with --processes or more workers."
                )
                return False
        self._use(connection, reader, body)
        return True

    def _use(self, connection: HttpConnection, reader: ResponseReader, body: bytes) -> None:
        reader.request.handle = connection
        connection.start(reader, self._head, body)

    def _connect(self) -> HttpConnection:
        self._open.add(connection := HttpConnection(self._dialler, self._poller, self, self._max_bytes))
        return connection

    def _renew(self, now_ns: int) -> None:
        address = self._site.address
        # At a steady pace, two workloads could each keep to one of a balancer's two replicas.
        self._next_renewal_ns = now_ns + round(_ROUND_NS / address.connections * (0.5 + random()))
        if address.spread and not self._successor:
            with suppress(OSError):
                self._successor = self._connect()

    def _serve_waiting(self) -> None:
        while self._waiting and self._start(*next(iter(self._waiting.items()))):
            del self._waiting[reader := next(iter(self._waiting))]
            self._end_wait(reader.request)

    def _end_wait(self, request: Request) -> None:
        now_ns = monotonic_ns()
        request.observe(held_ns=now_ns - request.sent_ns)
        request.sent_ns = now_ns

    def _tidy(self, now_ns: int) -> None:
        self._retire_idle(now_ns)
        self._serve_waiting()
        # A server may finish its answer and leave the response open.
        if now_ns >= self._next_search_ns:
            self._next_search_ns = now_ns + NS_PER_S
            for connection in [c for c in self._open if not c.reader and self._is_stale(c, now_ns)]:
                self._discard(connection)

    def _retire_idle(self, now_ns: int) -> None:
        while self._idle and self._is_stale(self._idle[0], now_ns):
            self._discard(self._idle[0])

    def _is_stale(self, connection: HttpConnection, now_ns: int) -> bool:
        return now_ns - connection.since_ns > self._idle_limit_ns

    def _discard(self, connection: HttpConnection) -> None:
        if not connection.reader and connection in self._idle:
            self._idle.remove(connection)
        if connection is self._successor:
            self._successor = None
        connection.reader = None
        connection.close()
        self._open.discard(connection)
