"""The client side of HTTP/2 (RFC 9113), cut down to unary gRPC calls. It does no I/O.

General HTTP/2 libraries cost more CPU per request than the whole rest of the generator. This one is
cheap because every request on a connection has the same headers, encoded once.
"""

import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final, Generic, TypeVar

import hpack

# Frame types, flags, settings and error codes, as RFC 9113 numbers them.
DATA: Final = 0
HEADERS: Final = 1
WINDOW_UPDATE: Final = 8
RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, CONTINUATION = 3, 4, 5, 6, 7, 9
END_STREAM: Final = 0x1
END_HEADERS: Final = 0x4
ACK, PADDED, PRIORITY = 0x1, 0x8, 0x20
_LAST: Final = END_HEADERS | END_STREAM
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 2, 3, 4, 5
REFUSED_STREAM, CANCEL, ENHANCE_YOUR_CALM, INADEQUATE_SECURITY = 7, 8, 11, 12

PREFACE: Final = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MAX_STREAM_ID: Final = 2**31 - 1
MAX_WINDOW: Final = 2**31 - 1
DEFAULT_WINDOW: Final = 65_535
DEFAULT_FRAME_SIZE: Final = 16_384
OUR_FRAME_SIZE: Final = 1 << 20

# The 24-bit length and the type share the first word.
_FRAME: Final = struct.Struct(">IBI")
_WORD: Final = struct.Struct(">I")
_SETTING: Final = struct.Struct(">HI")

Headers = dict[bytes, bytes]
T = TypeVar("T")


class ProtocolError(Exception):
    """The peer does not speak HTTP/2, or broke its rules. The connection is of no more use."""


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream_id) + payload


class Stream(Generic[T]):
    """One call. At its end `headers` holds the last header block, or `reset` an error code."""

    __slots__ = ("body", "headers", "id", "kept", "offset", "received", "reset", "token", "window")

    def __init__(self, token: T, body: bytes, keep_response: bool = False) -> None:
        self.token = token
        self.body = body
        self.kept: list[bytes] | None = [] if keep_response else None
        self.id = self.offset = self.window = self.received = 0
        self.headers: Headers | None = None
        self.reset: int | None = None


class Connection(Generic[T]):
    """Give it streams and received bytes, and write what gathers in `outgoing`.

    `on_end` hears of each stream once, unless it was cancelled. A stream that the server never
    processed ends with `reset == REFUSED_STREAM`, and is safe to send again. Before those that a GOAWAY
    gives back, `on_retire` hears whether the server took any stream at all.
    """

    def __init__(
        self,
        headers: Sequence[tuple[str, str]],
        on_end: Callable[[Stream[T]], None],
        on_retire: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self._on_end, self._on_retire = on_end, on_retire
        self.set_headers(headers)
        self._short_bytes = 0
        """The longest body that takes the short way through `submit`."""
        self._decoder = hpack.Decoder()
        self._decoded: dict[bytes, Headers] = {}
        self._partial_frame = bytearray()
        self._partial_block: tuple[int, int, bytes] | None = None
        self._open: dict[int, Stream[T]] = {}
        self._unopened: dict[Stream[T], None] = {}
        self._unfinished: deque[Stream[T]] = deque()
        self._next_id = 1
        self._initial_window = self._window = DEFAULT_WINDOW
        self._frame_size = DEFAULT_FRAME_SIZE
        self._unacknowledged = 0
        self.max_streams: int | None = None
        """None until the server has sent its settings."""
        self.retired = False
        ours = {ENABLE_PUSH: 0, INITIAL_WINDOW_SIZE: MAX_WINDOW, MAX_FRAME_SIZE: OUR_FRAME_SIZE}
        self.outgoing: list[bytes | memoryview] = [
            PREFACE,
            frame(SETTINGS, 0, 0, b"".join(_SETTING.pack(*setting) for setting in ours.items())),
            frame(WINDOW_UPDATE, 0, 0, _WORD.pack(MAX_WINDOW - DEFAULT_WINDOW)),
        ]

    def set_headers(self, headers: Sequence[tuple[str, str]]) -> None:
        """Those of each stream that opens from now on."""
        # Literals leave the server's table empty, so one block suits every request and table size.
        self._block: bytes = hpack.Encoder().encode([(*header, True) for header in headers], huffman=False)
        self._headers_word = len(self._block) << 8 | HEADERS
        self._pack_heads = struct.Struct(f">IBI{len(self._block)}sIBI").pack

    @property
    def busy(self) -> bool:
        return bool(self._open or self._unopened)

    def submit(self, stream: Stream[T]) -> None:
        size, stream_id = len(stream.body), self._next_id
        if (
            size > self._short_bytes
            or size > self._window
            or not 1 < stream_id <= MAX_STREAM_ID
            or len(self._open) >= (self.max_streams or 0)
            or self._unopened
        ):
            self._unopened[stream] = None
            self._advance()
            return
        # The usual case, in which the whole request is two frames that can go at once.
        stream.id, stream.offset, self._next_id = stream_id, size, stream_id + 2
        self._open[stream_id] = stream
        self._window -= size
        heads = self._pack_heads(
            self._headers_word, END_HEADERS, stream_id, self._block, size << 8, END_STREAM, stream_id
        )
        self.outgoing.append(heads + stream.body)

    def cancel(self, stream: Stream[T]) -> None:
        self._unopened.pop(stream, None)
        if self._open.get(stream.id) is stream:
            self._close(stream, tell_server=True)
            self._advance()

    def abandon(self) -> list[Stream[T]]:
        """The streams that had not ended when the connection was lost."""
        streams = [*self._open.values(), *self._unopened]
        self._open.clear()
        self._unopened.clear()
        self._unfinished.clear()
        return streams

    def receive(self, data: bytes) -> None:
        partial = self._partial_frame
        if partial:
            partial += data
            if len(partial) < 9 or len(partial) < 9 + min(int.from_bytes(partial[:3]), OUR_FRAME_SIZE):
                return
            data = bytes(partial)
            partial.clear()
        position, size = 0, len(data)
        try:
            while size - position >= 9:
                word, flags, stream_id = _word(data, position), data[position + 4], _word(data, position + 5)
                kind, length = word & 0xFF, word >> 8
                if length > OUR_FRAME_SIZE or (self.max_streams is None and kind != SETTINGS):
                    raise ProtocolError("the reply is not HTTP/2")
                if (end := position + 9 + length) > size:
                    break
                start, position = position + 9, end
                # The frames of a usual response are taken here, which saves several calls for each.
                if kind == WINDOW_UPDATE and not stream_id and length == 4 and self._partial_block is None:
                    self._window += _word(data, start) & MAX_WINDOW
                elif self._partial_block is not None or (stream := self._open.get(stream_id)) is None:
                    self._handle(kind, flags, stream_id & MAX_STREAM_ID, data[start:end])
                elif (
                    kind == HEADERS
                    and flags | END_STREAM == _LAST
                    and (known := self._decoded.get(data[start:end]))
                ):
                    stream.headers = known
                    if flags == _LAST:
                        self._end(stream)
                elif kind == DATA and not flags and stream.kept is None:
                    stream.received += length
                    self._unacknowledged += length
                else:
                    self._handle(kind, flags, stream_id, data[start:end])
        except (struct.error, hpack.HPACKError) as error:
            raise ProtocolError(f"a malformed frame ({error})") from error
        if position < size:
            partial += data[position:]
        if self._unacknowledged > MAX_WINDOW // 2:
            self.outgoing.append(frame(WINDOW_UPDATE, 0, 0, _WORD.pack(self._unacknowledged)))
            self._unacknowledged = 0
        if self._unopened or self._unfinished:
            self._advance()

    def _advance(self) -> None:
        """Send what the windows and the stream limit allow, oldest first."""
        for _ in range(len(self._unfinished)):
            self._send_body(self._unfinished.popleft())
        while self._unopened and self._window > 0 and len(self._open) < (self.max_streams or 0):
            if self._next_id > MAX_STREAM_ID:
                self._retire(MAX_STREAM_ID)
                return
            stream = next(iter(self._unopened))
            del self._unopened[stream]
            stream.id, stream.window = self._next_id, self._initial_window
            self._open[stream.id] = stream
            # The first block sets the header table's size to 0, which is within any limit of the server's.
            self._send_headers(stream.id, self._block if stream.id > 1 else b"\x20" + self._block)
            self._next_id += 2
            self._send_body(stream)

    def _send_headers(self, stream_id: int, block: bytes) -> None:
        kind, size = HEADERS, self._frame_size
        while len(block) > size:
            self.outgoing.append(frame(kind, 0, stream_id, block[:size]))
            kind, block = CONTINUATION, block[size:]
        self.outgoing.append(_FRAME.pack(len(block) << 8 | kind, END_HEADERS, stream_id) + block)

    def _send_body(self, stream: Stream[T]) -> None:
        body = stream.body
        while (size := min(len(body) - stream.offset, stream.window, self._window, self._frame_size)) > 0:
            start, stream.offset = stream.offset, stream.offset + size
            stream.window -= size
            self._window -= size
            last = stream.offset == len(body)
            piece = body if size == len(body) else memoryview(body)[start : stream.offset]
            self.outgoing += (_FRAME.pack(size << 8, END_STREAM if last else 0, stream.id), piece)
            if last:
                return
        self._unfinished.append(stream)

    def _handle(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if self._partial_block or kind == CONTINUATION:
            if not self._partial_block or (kind, stream_id) != (CONTINUATION, self._partial_block[0]):
                raise ProtocolError("a header block was cut by another frame")
            _, first_flags, start = self._partial_block
            self._on_headers(first_flags | flags & END_HEADERS, stream_id, start + payload)
        elif kind == HEADERS:
            self._on_headers(flags, stream_id, _unpadded(flags, payload)[5 if flags & PRIORITY else 0 :])
        elif kind == DATA:
            self._on_data(flags, stream_id, payload)
        elif kind == WINDOW_UPDATE:
            increment = _WORD.unpack(payload)[0] & MAX_WINDOW
            if not stream_id:
                self._window += increment
            elif stream := self._open.get(stream_id):
                stream.window += increment
        elif kind == RST_STREAM and (stream := self._open.get(stream_id)):
            stream.reset = _WORD.unpack(payload)[0]
            self._end(stream)
        elif kind == PING and not flags & ACK:
            self.outgoing.append(frame(PING, ACK, 0, payload))
        elif kind == SETTINGS and not flags & ACK:
            self._on_settings(payload)
        elif kind == GOAWAY:
            self._retire(_WORD.unpack_from(payload)[0] & MAX_STREAM_ID)
        elif kind == PUSH_PROMISE:
            raise ProtocolError("a push, which we had turned off")

    def _on_headers(self, flags: int, stream_id: int, block: bytes) -> None:
        if not flags & END_HEADERS:
            if len(block) > OUR_FRAME_SIZE:
                raise ProtocolError("an endless header block")
            self._partial_block = (stream_id, flags, block)
            return
        self._partial_block = None
        headers = self._decoded.get(block) or self._decode(block)
        if stream := self._open.get(stream_id):
            stream.headers = headers
            if flags & END_STREAM:
                self._end(stream)

    def _decode(self, block: bytes) -> Headers:
        """A block means the same each time until the table changes, so most are decoded only once."""
        table = self._decoder.header_table.dynamic_entries
        before = list(table)
        headers: Headers = dict(self._decoder.decode(block, raw=True))
        if list(table) != before or len(self._decoded) > 64:
            self._decoded.clear()
        elif all(old is new for old, new in zip(before, table, strict=True)):
            self._decoded[block] = headers
        return headers

    def _on_data(self, flags: int, stream_id: int, payload: bytes) -> None:
        self._unacknowledged += len(payload)
        if stream := self._open.get(stream_id):
            payload = _unpadded(flags, payload)
            stream.received += len(payload)
            if stream.kept is not None:
                stream.kept.append(payload)
            if flags & END_STREAM:
                self._end(stream)

    def _on_settings(self, payload: bytes) -> None:
        if self.max_streams is None:
            self.max_streams = MAX_STREAM_ID
        for key, value in _SETTING.iter_unpack(payload):
            if key == MAX_CONCURRENT_STREAMS:
                self.max_streams = value
            elif key == MAX_FRAME_SIZE:
                if not DEFAULT_FRAME_SIZE <= value < 1 << 24:
                    raise ProtocolError(f"an illegal frame size of {value}")
                self._frame_size = value
            elif key == INITIAL_WINDOW_SIZE:
                for stream in self._open.values():
                    stream.window += value - self._initial_window
                self._initial_window = value
        if len(self._block) <= DEFAULT_FRAME_SIZE:
            self._short_bytes = min(self._initial_window, DEFAULT_FRAME_SIZE)
        self.outgoing.append(frame(SETTINGS, ACK, 0))

    def _retire(self, last_processed: int) -> None:
        if not self.retired:
            self.retired = True
            self._on_retire(last_processed > 0 and self._next_id > 1)
        refused = [*(stream for stream in self._open.values() if stream.id > last_processed), *self._unopened]
        self._unopened.clear()
        for stream in refused:
            stream.reset = REFUSED_STREAM
            self._end(stream)

    def _end(self, stream: Stream[T]) -> None:
        if stream.id and stream.offset < len(stream.body):
            # A server may answer before it has the whole request. Our half of the stream is then open.
            self._close(stream, tell_server=stream.reset is None)
        elif stream.id:
            del self._open[stream.id]
        self._on_end(stream)

    def _close(self, stream: Stream[T], tell_server: bool) -> None:
        del self._open[stream.id]
        if stream.offset < len(stream.body):
            self._unfinished.remove(stream)
        if tell_server:
            self.outgoing.append(frame(RST_STREAM, 0, stream.id, _WORD.pack(CANCEL)))


def _word(data: bytes, at: int) -> int:
    """Once compiled, this is faster than `struct`."""
    return data[at] << 24 | data[at + 1] << 16 | data[at + 2] << 8 | data[at + 3]


def _unpadded(flags: int, payload: bytes) -> bytes:
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("more padding than payload")
    return payload[1 : len(payload) - payload[0]]
