"""Server-sent events, as the HTML standard frames them."""

import re
from typing import Final

from migload.load.protocols.http1.wire import BadResponse

MAX_EVENT_BYTES: Final = 1 << 20

_BYTE_ORDER_MARK: Final = b"\xef\xbb\xbf"
# Text that JSON writes as it is.
_PLAIN: Final = re.compile(r'[^"\\\0-\x1f\ufffd]+').fullmatch


class EventSplitter:
    """Gives the same events however the stream is cut into pieces."""

    __slots__ = ("_after_cr", "_data", "_kind", "_line", "_size", "between")

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._kind = b""
        self._size = 0
        self._after_cr = False
        self.between = True

    @property
    def within_event(self) -> bool:
        return self._size > 0

    def feed(self, piece: bytes) -> list[tuple[bytes, bytes]]:
        """The kind and the data of each event that this piece completes."""
        # Nearly every piece is one whole event on one line.
        if self.between and piece[:6] == b"data: " and 13 not in piece:
            data, _, rest = piece[6:].partition(b"\n")
            if rest == b"\n":
                return [(b"", data)]
        if not piece:
            return []
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        events = []
        for line in piece.splitlines(keepends=True):
            self._size += len(line)
            if self._size > MAX_EVENT_BYTES:
                raise BadResponse(f"TOO_LARGE: an event is over {MAX_EVENT_BYTES >> 20} MiB")
            self._line += line
            if line.endswith((b"\n", b"\r")) and (event := self._end_line()):
                events.append(event)
        self.between = not (self._size or self._after_cr)
        return events

    def _end_line(self) -> tuple[bytes, bytes] | None:
        line = bytes(self._line).rstrip(b"\r\n").removeprefix(_BYTE_ORDER_MARK)
        self._line.clear()
        if not line:
            event = (self._kind, b"\n".join(self._data)) if self._data or self._kind == b"error" else None
            self._data, self._kind, self._size = [], b"", 0
            return event
        name, _, value = line.partition(b":")
        if name == b"event":
            self._kind = value.removeprefix(b" ")
        elif name in (b"data", b"error"):
            self._data.append(value.removeprefix(b" "))
            # Older versions of llama.cpp send a failure as a field of its own.
            self._kind = name if name == b"error" else self._kind
        return None


class EventPattern:
    """Most events of a stream differ only in their text, which can then be cut out with no JSON parsed."""

    def __init__(self) -> None:
        self._before = self._after = b""
        self.useful = True
        """It stops learning from a server whose every event differs."""

    def learn(self, piece: bytes, text: str) -> None:
        """From a piece that is one whole event, with no news but its text."""
        if not (self.useful and text):
            return
        before, _, after = piece.partition(quoted := f'"{text}"'.encode())
        if after and b"\\" not in piece and piece.find(quoted, len(before) + 1) < 0:
            self._before, self._after, self.useful = before + b'"', b'"' + after, False

    def text_of(self, piece: bytes) -> str:
        """Empty unless the piece is that event with another text."""
        if self._before and piece.startswith(self._before) and piece.endswith(self._after):
            text = piece[len(self._before) : len(piece) - len(self._after)].decode("utf-8", "replace")
            if _PLAIN(text):
                self.useful = True
                return text
        return ""
