"""Channels of the grpcio library, and unary calls through them."""

import os
import re
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from migload.load.access import metadata, read_pem, trusted_roots
from migload.load.address import Address
from migload.load.job import Access
from migload.load.poller import Poller
from migload.load.protocols.grpc.calls import INFER, classify, path_of
from migload.load.protocols.grpc.diagnosis import stream_limit
from migload.load.protocols.grpc.http2 import ProtocolError
from migload.load.protocols.grpc.pool import Lane, LanePool
from migload.load.protocols.places import Places
from migload.load.protocols.transport import Request, Sink

# grpcio copies each message, so beyond this much the requests wait here, as references.
_MAX_HANDED_BYTES = 64 << 20
# The least that RFC 9113 recommends.
_USUAL_STREAM_LIMIT = 100
# grpcio resends a call that a GOAWAY turned back only once. The second time, it gives this message.
_TURNED_BACK = re.compile(r"(Stream removed \()?GOAWAY received")
_MAX_RESENDS = 100


def open_channel(address: Address, access: Access, places: Places | None) -> Any:
    """A grpcio channel with a connection of its own, no limit on size and no proxy.

    It goes to the next of `places`, and to the others if that fails. By itself grpcio always takes the first.
    """
    # grpcio would log each failed handshake on the terminal, where our own error goes.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    options: dict[str, int | str] = {
        "grpc.max_send_message_length": -1,
        "grpc.max_receive_message_length": -1,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.enable_http_proxy": 0,
        "grpc.default_authority": address.authority or access.server_name or address.url,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 100,
        # grpcio follows a GOAWAY only with the requests that fit in here.
        "grpc.per_rpc_retry_buffer_size": 2**31 - 1,
    }
    target = address.url
    if places:
        first = places.take()
        others = (place for place in places.live if place != first and place.family == first.family)
        target = f"ipv{6 if first.family == socket.AF_INET6 else 4}:{','.join(map(str, (first, *others)))}"
    if not access.tls:
        return grpc.insecure_channel(target, list(options.items()))
    options["grpc.ssl_target_name_override"] = access.server_name or address.host_name
    files = trusted_roots(access), access.key, access.cert
    credentials = grpc.ssl_channel_credentials(*map(read_pem, files))
    return grpc.secure_channel(target, credentials, list(options.items()))


def calls_per_channel(address: Address, access: Access) -> int:
    """grpcio queues the calls beyond the server's limit and does not tell the limit, so we ask for it."""
    try:
        return stream_limit(address, access)
    except (OSError, ProtocolError):
        return _USUAL_STREAM_LIMIT


class Mailbox:
    """grpcio's threads take the time of each event, and pass the rest of the work to the engine's."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._posted: deque[Callable[[], None]] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        poller.watch(self._wake_reader, self._collect)

    def post(self, work: Callable[..., None], *arguments: object) -> None:
        """`work` gets the present time, and then `arguments`."""
        self._posted.append(partial(work, time.monotonic_ns(), *arguments))
        with suppress(OSError):
            self._wake_writer.send(b"!")

    def close(self) -> None:
        self._poller.forget(self._wake_reader)
        self._wake_reader.close()
        self._wake_writer.close()

    def _collect(self) -> None:
        self._wake_reader.recv(4096)
        while self._posted:
            self._posted.popleft()()


class UnaryTransport(LanePool):
    prepare = staticmethod(bytes)

    def __init__(self, address: Address, access: Access, poller: Poller, sink: Sink) -> None:
        self._access = access
        self._metadata = metadata(access) or None
        self._calls = calls_per_channel(address, access)
        self._mailbox = Mailbox(poller)
        self._places = Places(address)
        # A call on an idle channel starts a thread.
        super().__init__(self._places.address, self._new_lane, poller, sink, self._places.first_connections)
        self._unhanded: dict[Request, Callable[[], None]] = {}
        self._handed_bytes = 0

    def cancel(self, request: Request) -> None:
        if self.withdraw(request):
            return
        handle, request.handle = request.handle, None
        if self._unhanded.pop(request, None):
            self.ended(handle)
        else:
            handle.cancel()

    def close(self) -> None:
        super().close()
        self._mailbox.close()

    def _new_lane(self) -> "_ChannelLane":
        channel = open_channel(self._address, self._access, self._places)
        settled = partial(self._mailbox.post, self._settled)
        return _ChannelLane(channel, path_of(INFER, self._address), self._queue, settled)

    def _settled(self, _: int, lane: "_ChannelLane", connected: bool) -> None:
        if lane.closed:
            return
        if connected:
            self.ready(lane, self._calls)
        else:
            lane.close()
            self.lost(lane, "the server refused the connection")

    def _queue(self, lane: "_ChannelLane", request: Request, body: bytes) -> None:
        request.handle = lane
        self._unhanded[request] = partial(self._call, lane, request, body)
        self._hand_over()

    def _hand_over(self) -> None:
        while self._unhanded and self._handed_bytes < _MAX_HANDED_BYTES:
            self._unhanded.pop(next(iter(self._unhanded)))()

    def _call(self, lane: "_ChannelLane", request: Request, body: bytes) -> None:
        self._handed_bytes += len(body)
        request.handle = lane.infer.future(body, metadata=self._metadata)
        request.handle.add_done_callback(partial(self._mailbox.post, self._ended, lane, request, body))

    def _ended(self, done_ns: int, lane: Lane, request: Request, body: bytes, call: Any) -> None:
        self._handed_bytes -= len(body)
        wanted, request.handle = request.handle is not None, None
        self.ended(lane)
        if wanted and call.code() == grpc.StatusCode.OK:
            self._sink.succeeded(request, done_ns, call.result())
        elif wanted and _TURNED_BACK.match(call.details() or "") and request.resends < _MAX_RESENDS:
            request.resends += 1
            self.send(request, body)
        elif wanted:
            self._sink.failed(request, done_ns, *classify(call.code().name, call.details() or ""))
        self._hand_over()


class _ChannelLane(Lane):
    """Once it has connected it stays in the pool, since grpcio reconnects it after a GOAWAY or a failure."""

    def __init__(
        self, channel: Any, path: str, start: Callable[..., None], settled: Callable[..., None]
    ) -> None:
        self.closed = False
        self.infer = channel.unary_unary(path)
        self._channel, self._start, self._settled = channel, start, settled
        channel.subscribe(self._changed, try_to_connect=True)

    def start(self, request: Request, body: bytes) -> None:
        self._start(self, request, body)

    def close(self) -> None:
        self.closed = True
        self._channel.close()

    def _changed(self, state: Any) -> None:
        if state in (grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.TRANSIENT_FAILURE):
            self._channel.unsubscribe(self._changed)
            self._settled(self, state == grpc.ChannelConnectivity.READY)
