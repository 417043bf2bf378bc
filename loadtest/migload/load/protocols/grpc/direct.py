"""Unary calls, written straight to a socket from the engine's one thread."""

from functools import partial
from time import monotonic_ns
from typing import Final

from migload.load.address import Address
from migload.load.job import Access
from migload.load.outcomes import Status
from migload.load.poller import Poller
from migload.load.protocols.grpc.calls import INFER, PREFIX_BYTES, classify, failure, framed, request_headers
from migload.load.protocols.grpc.http2 import PING, REFUSED_STREAM, Connection, ProtocolError, Stream, frame
from migload.load.protocols.grpc.pool import Lane, LanePool
from migload.load.protocols.link import Dialler, Link
from migload.load.protocols.transport import Request, Sink

_MAX_RESENDS: Final = 3
# After so many calls in a row that had their connection to themselves, its reads are deferred.
_LONE_CALLS: Final = 4
_PING_BYTES: Final = 17
_PING_HEAD: Final = frame(PING, 0, 0, bytes(8))[:9]


class DirectTransport(LanePool):
    def __init__(self, address: Address, access: Access, poller: Poller, sink: Sink) -> None:
        dialler, headers = Dialler(address, access, "h2"), request_headers(INFER, address, access)
        open_lane = partial(_Http2Lane, dialler, poller, headers, self, sink)
        super().__init__(dialler.places.address, open_lane, poller, sink)

    def prepare(self, message: bytes) -> bytes:
        return framed(message)

    def cancel(self, request: Request) -> None:
        if not self.withdraw(request):
            (lane, stream), request.handle = request.handle, None
            lane.cancel(stream)


class _Http2Lane(Link, Lane):
    def __init__(
        self, dialler: Dialler, poller: Poller, headers: list[tuple[str, str]], pool: LanePool, sink: Sink
    ) -> None:
        self._connection = Connection(headers, self._ended, self._retired)
        self._pool, self._sink = pool, sink
        self._told_limit: int | None = None
        self._lone_calls = 0
        self._pinged = False
        """The bytes that are being received end in a PING, so theirs is its time."""
        super().__init__(dialler, poller, self._connection.outgoing)

    def start(self, request: Request, body: bytes) -> None:
        stream = Stream(request, body, request.checked is not None)
        request.handle = (self, stream)
        self._connection.submit(stream)
        self.flush_soon()
        # A body that is held back needs the server's next word at once, as does a lane with no more room.
        alone = self.used == 1 < self.limit and stream.offset == len(body)
        self._lone_calls = self._lone_calls + 1 if alone else 0
        # TLS hands on an answer before a PING behind it can be seen.
        if self._lone_calls >= _LONE_CALLS and self._tls is None:
            self.defer_reads(True)
        else:
            self.hurry()

    def cancel(self, stream: Stream[Request]) -> None:
        self._connection.cancel(stream)
        self.flush_soon()
        self._pool.ended(self)

    def received(self, data: bytes) -> None:
        connection = self._connection
        self._pinged = self._deferred and data.startswith(_PING_HEAD, -_PING_BYTES)
        try:
            connection.receive(data)
        except ProtocolError as error:
            self.fail(f"protocol error: {error}")
        if connection.max_streams != self._told_limit and not (connection.retired or self.closed):
            self._told_limit = connection.max_streams
            self._pool.ready(self, connection.max_streams or 0)
        if self.outgoing:
            self.flush_soon()

    def lost(self, reason: str) -> None:
        self._pool.lost(self, reason)
        for stream in self._connection.abandon():
            request, stream.token.handle = stream.token, None
            self._pool.ended(self)
            if stream.id:
                self._sink.failed(request, monotonic_ns(), Status.ERROR, f"UNAVAILABLE: {reason}")
            else:
                self._pool.send(request, stream.body)

    def _retired(self, served: bool) -> None:
        self._pool.retire(self, served)

    def _ended(self, stream: Stream[Request]) -> None:
        request, headers = stream.token, stream.headers
        request.handle = None
        self._pool.ended(self)
        if headers and headers.get(b"grpc-status") == b"0" and stream.received >= PREFIX_BYTES:
            response = b"".join(stream.kept)[PREFIX_BYTES:] if stream.kept else None
            if self._pinged:
                request.unread_ns += max(0, self.read_ns - max(self._poller.empty_ns, request.sent_ns))
            self._sink.succeeded(request, self.read_ns, response)
        elif stream.reset == REFUSED_STREAM and (self._connection.retired or request.resends < _MAX_RESENDS):
            # Following a GOAWAY is routine, and is not counted.
            request.resends += not self._connection.retired
            request.unread_ns += monotonic_ns() - max(self.read_ns, request.sent_ns)
            self._pool.send(request, stream.body)
        else:
            self._sink.failed(request, self.read_ns, *classify(*failure(stream)))
