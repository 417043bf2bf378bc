"""gRPC calls that wait for their answers, on the HTTP/2 of the load. grpcio would take 14 MB for them."""

import socket
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from migload.load.access import tls_context
from migload.load.address import Address
from migload.load.job import Access
from migload.load.protocols.grpc.calls import PREFIX_BYTES, failure, framed, request_headers
from migload.load.protocols.grpc.http2 import REFUSED_STREAM, Connection, ProtocolError, Stream
from migload.load.protocols.link import describe
from migload.load.protocols.places import Places

_READ_BYTES = 1 << 16
_MAX_RESENDS = 3
# zlib then takes both of gRPC's compressions, gzip and deflate.
_ANY_HEADER = zlib.MAX_WBITS | 32

Headers = list[tuple[str, str]]


class CallFailed(Exception):
    def __init__(self, code: str, details: str) -> None:
        self.code, self.details = code, details
        """The name of the gRPC status, and its message."""


class GrpcCaller:
    """It keeps one connection, so that behind a balancer of connections its calls reach one server."""

    def __init__(self, address: Address, access: Access) -> None:
        self.address, self._access = address, access
        self._tls = tls_context(access, "h2") if access.tls else None
        self._open: tuple[socket.socket, Connection[None]] | None = None
        self._turn = threading.Lock()

    def call(
        self, method: str, message: bytes, timeout_s: float, copies: int = 1, package: str | None = None
    ) -> list[bytes]:
        """The responses to `message`, which a stream may have many of. Those to its `copies` are not kept.

        Raises `CallFailed` once all have ended, if any failed.
        """
        deadline_s, body = time.monotonic() + timeout_s, framed(message)
        address = replace(self.address, package=package or self.address.package)
        with self._turn:
            ended = self._send(request_headers(method, address, self._access), body, copies, deadline_s)
        for stream in ended:
            if (stream.headers or {}).get(b"grpc-status") != b"0":
                raise CallFailed(*failure(stream))
        return list(_messages(b"".join(ended[0].kept or ())))

    def close(self) -> None:
        if self._open:
            self._open[0].close()
            self._open = None

    def _send(self, headers: Headers, body: bytes, copies: int, deadline_s: float) -> list[Stream[None]]:
        """A call goes again if the server never took it, or had closed the connection while that was idle."""
        ended: list[Stream[None]] = []
        refusals = 0
        while len(ended) < copies:
            streams = [Stream(None, body, copies == 1) for _ in range(copies - len(ended))]
            was_idle = self._open is not None
            try:
                self._exchange(headers, streams, deadline_s)
            except TimeoutError:
                raise CallFailed("DEADLINE_EXCEEDED", "Deadline Exceeded") from None
            except (OSError, ProtocolError) as error:
                self.close()
                if was_idle:
                    continue
                cause = describe(error) if isinstance(error, OSError) else str(error)
                raise CallFailed("UNAVAILABLE", cause) from None
            taken = [stream for stream in streams if stream.reset != REFUSED_STREAM]
            refusals += not taken
            ended += taken if refusals <= _MAX_RESENDS else streams
        return ended

    def _exchange(self, headers: Headers, streams: list[Stream[None]], deadline_s: float) -> None:
        peer, connection = self._open = self._open or (self._connect(deadline_s), Connection((), _nothing))
        connection.set_headers(headers)
        for stream in streams:
            connection.submit(stream)
        try:
            while connection.busy:
                peer.settimeout(_left_s(deadline_s))
                # The server's last words may say why it does not read on.
                with suppress(BrokenPipeError, ConnectionResetError):
                    peer.sendall(b"".join(connection.outgoing))
                connection.outgoing.clear()
                if not (data := peer.recv(_READ_BYTES)):
                    raise ConnectionResetError("the server closed the connection")
                connection.receive(data)
        finally:
            # Closing it cancels the calls that are left.
            if connection.busy or connection.retired:
                self.close()

    def _connect(self, deadline_s: float) -> socket.socket:
        place = Places(self.address).take()
        with socket.socket(place.family) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.settimeout(_left_s(deadline_s))
            plain.connect(place.socket_address)
            name = self._access.server_name or self.address.host_name
            return self._tls.wrap_socket(plain, server_hostname=name) if self._tls else plain.dup()


def _nothing(stream: Stream[None]) -> None:
    pass


def _left_s(deadline_s: float) -> float:
    if (left_s := deadline_s - time.monotonic()) <= 0:
        raise TimeoutError
    return left_s


def _messages(data: bytes) -> Iterator[bytes]:
    end = 0
    while (start := end + PREFIX_BYTES) <= len(data):
        compressed, size = data[end], int.from_bytes(data[end + 1 : start])
        message = data[start : (end := start + size)]
        yield zlib.decompress(message, _ANY_HEADER) if compressed else message
