"""Requests over ModelStreamInfer, through grpcio."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc

from migload.load.access import metadata
from migload.load.address import Address
from migload.load.job import Access
from migload.load.poller import Poller
from migload.load.protocols.grpc.calls import STREAM_INFER, classify, path_of
from migload.load.protocols.grpc.codec import encode_fields
from migload.load.protocols.grpc.grpcio import Mailbox, calls_per_channel, open_channel
from migload.load.protocols.places import BUSY, Places
from migload.load.protocols.transport import Request, SequenceStep, Sink
from migload.models.protobufs import service_pb2

# Each takes two or three threads, so there are few until the load needs more.
MAX_STREAMS = 500
_NEXT_CHANNEL_S = 3.0


class StreamTransport:
    """Triton answers a model that is not decoupled in the order of its stream, so one slow request would
    hold back all behind it. Each request, or each sequence, therefore borrows a stream that is idle.

    A decoupled model answers in any order, and needs at most one stream on each connection.
    """

    prepare = staticmethod(bytes)

    def __init__(
        self, address: Address, access: Access, poller: Poller, sink: Sink, decoupled: bool, sequences: int
    ) -> None:
        """`sequences` is how many may be live at once."""
        self._address, self._access, self._sink = address, access, sink
        self._decoupled, self._sequences = decoupled, sequences
        self._limit = calls_per_channel(address, access)
        self._mailbox = Mailbox(poller)
        self._ids = map(str, itertools.count(1))
        self._places = Places(address)
        self._channels: Counter[Any] = Counter()
        """How many streams each has."""
        self._streams: deque[_InferStream] = deque()
        self._idle: dict[_InferStream, None] = {}
        self._bound: dict[int | str, _InferStream] = {}
        """The stream of each live sequence, the least recently used first."""

    def connect(self, timeout_s: float) -> bool:
        """The first streams' connections are made first, so that a balancer deals those evenly too."""
        first, wanted = self._places.first_connections, self._places.address.connections
        self._add_channels(first, timeout_s)
        self._idle = dict.fromkeys([self._new_stream() for _ in self._channels])
        for stream in self._idle:
            stream.open()
        if len(self._channels) == first:
            self._add_channels(wanted - first, _NEXT_CHANNEL_S)
        return bool(self._channels)

    def send(self, request: Request, body: bytes, step: SequenceStep | None = None) -> None:
        stream = self._stream_of(step) if step else self._borrow()
        key = next(self._ids)
        request.handle = (stream, key)
        stream.send(key, request, body, encode_fields(step, key))

    def cancel(self, request: Request) -> None:
        stream, key = request.handle
        stream.cancel(key)

    def so_far(self, request: Request, now_ns: int) -> tuple[int, dict[str, int]] | None:
        stream, key = request.handle
        if not (observed := request.observed) or (last_ns := stream.last_response_ns.get(key)) is None:
            return None
        return last_ns, {"gap_ns": max(observed.get("gap_ns", 0), now_ns - last_ns)}

    def close(self) -> None:
        # Cancelling a stream with calls under way has crashed Triton, so let each end by itself first.
        deadline_s = time.monotonic() + 1
        for reader in [stream.finish() for stream in self._streams]:
            if reader:
                reader.join(max(0, deadline_s - time.monotonic()))
        for channel in self._channels:
            channel.close()
        self._mailbox.close()

    def _add_channels(self, count: int, timeout_s: float) -> None:
        """It does without those that the server will not take."""
        channels = [open_channel(self._address, self._access, self._places) for _ in range(count)]
        waits = {channel: grpc.channel_ready_future(channel) for channel in channels}
        deadline_s = time.monotonic() + timeout_s
        while waits and time.monotonic() < deadline_s:
            time.sleep(0.005)
            for channel in [channel for channel, wait in waits.items() if wait.done()]:
                del waits[channel]
                self._channels[channel], deadline_s = 0, time.monotonic() + _NEXT_CHANNEL_S
        for channel, wait in waits.items():
            wait.cancel()
            channel.close()

    def _stream_of(self, step: SequenceStep) -> "_InferStream":
        stream = self._bound.pop(step.sequence_id, None)
        if stream is None:
            if len(self._bound) >= self._sequences:
                # The engine has given that sequence up.
                self._release(self._bound.pop(next(iter(self._bound))))
            stream = self._borrow()
        if not step.end:
            self._bound[step.sequence_id] = stream
        return stream

    def _borrow(self) -> "_InferStream":
        if not self._decoupled:
            if self._idle:
                del self._idle[stream := next(iter(self._idle))]
                return stream
            if len(self._streams) < MAX_STREAMS:
                return self._new_stream()
            self._sink.warn(
                f"More than {MAX_STREAMS} requests or sequences were under way on {self._address.url}, so "
                "some shared a stream. Triton answers a stream in order, and that wait counts as the "
                "generator's. Spread them with --processes."
            )
        elif len(self._streams[-1].unanswered) >= BUSY and len(self._streams) < len(self._channels):
            self._new_stream()
        self._streams.rotate()
        self._streams[0].shared = not self._decoupled
        return self._streams[0]

    def _release(self, stream: "_InferStream") -> None:
        if not self._decoupled and not stream.unanswered and stream not in self._bound.values():
            self._idle[stream], stream.shared = None, False

    def _new_stream(self) -> "_InferStream":
        channel = min(self._channels, key=self._channels.__getitem__)
        if self._channels[channel] >= max(1, self._limit):
            channel = open_channel(self._address, self._access, self._places)
        self._channels[channel] += 1
        call = channel.stream_stream(path_of(STREAM_INFER, self._address))
        headers = metadata(self._access) or None
        stream = _InferStream(
            lambda messages: call(messages, metadata=headers),
            self._mailbox,
            self._sink,
            self._decoupled,
            self._release,
        )
        self._streams.append(stream)
        return stream


class _InferStream:
    """It opens again with the first request after it breaks. Responses find their request by its id."""

    def __init__(
        self,
        call: Callable[[Iterator[bytes]], Any],
        mailbox: Mailbox,
        sink: Sink,
        decoupled: bool,
        on_answer: Callable[["_InferStream"], None],
    ) -> None:
        self.unanswered: dict[str, Request | None] = {}
        """None is a cancelled request that the server already had."""
        self.shared = False
        """Its answers may be held back by those of other requests or sequences."""
        self._answered_ns = 0
        self._call, self._mailbox, self._sink = call, mailbox, sink
        self._decoupled, self._on_answer = decoupled, on_answer
        self.last_response_ns: dict[str, int] = {}
        self._unsent: dict[str, tuple[bytes, bytes]] = {}
        """What grpcio has yet to take. A cancelled request is taken out again."""
        self._outbox: SimpleQueue[str] | None = None
        """The ids for the open call, in order. An empty one ends it."""
        self._reader: threading.Thread | None = None

    def open(self) -> SimpleQueue[str]:
        """Starting its threads takes a while, so that is best done before the clock starts."""
        if self._outbox is None:
            self._outbox = SimpleQueue()
            call = self._call(self._messages(self._outbox))
            self._reader = threading.Thread(target=self._read, args=(call,), daemon=True)
            self._reader.start()
        return self._outbox

    def send(self, key: str, request: Request, body: bytes, fields: bytes) -> None:
        self.unanswered[key] = request
        self._unsent[key] = (body, fields)
        self.open().put(key)

    def cancel(self, key: str) -> None:
        self.unanswered[key] = None
        if self._unsent.pop(key, None):
            self._forget(key)

    def finish(self) -> threading.Thread | None:
        """Send no more. The thread that it gives ends with the call."""
        if self._outbox:
            self._outbox.put("")
        self._outbox = None
        return self._reader

    def _messages(self, outbox: SimpleQueue[str]) -> Iterator[bytes]:
        for key in iter(outbox.get, ""):
            if parts := self._unsent.pop(key, None):
                yield b"".join(parts)

    def _read(self, call: Any) -> None:
        with suppress(grpc.RpcError):
            for message in call:
                self._mailbox.post(self._answered, message)
        self._mailbox.post(self._broke, call.code().name, call.details() or "the server ended the stream")

    def _answered(self, done_ns: int, message: bytes) -> None:
        reply = service_pb2.ModelStreamInferResponse.FromString(message)
        response = reply.infer_response
        # Some of Triton's errors carry no id. The oldest open request is then the likeliest.
        key = response.id or next(iter(self.unanswered), "")
        request = self.unanswered.get(key)
        final = not self._decoupled or response.parameters["triton_final_response"].bool_param
        if request and self.shared:
            request.unread_ns = max(0, self._answered_ns - request.sent_ns)
        self._answered_ns = done_ns
        if request and reply.error_message:
            self._sink.failed(request, done_ns, *classify("STREAM_ERROR", reply.error_message))
        elif request:
            if response.outputs or not self._decoupled:
                self._observe(key, request, done_ns)
            if final:
                kept = None if request.checked is None else response.SerializeToString()
                self._sink.succeeded(request, done_ns, kept)
        if key in self.unanswered and (final or reply.error_message):
            self._forget(key)

    def _observe(self, key: str, request: Request, done_ns: int) -> None:
        if (observed := request.observed) is None:
            request.observed = {"first_ns": done_ns}
        else:
            observed["gap_ns"] = max(observed.get("gap_ns", 0), done_ns - self.last_response_ns[key])
        self.last_response_ns[key] = done_ns

    def _broke(self, done_ns: int, code: str, details: str) -> None:
        self.finish()
        for key, request in list(self.unanswered.items()):
            self._forget(key)
            if request:
                self._sink.failed(request, done_ns, *classify(code, details))

    def _forget(self, key: str) -> None:
        del self.unanswered[key]
        self._unsent.pop(key, None)
        self.last_response_ns.pop(key, None)
        self._on_answer(self)
