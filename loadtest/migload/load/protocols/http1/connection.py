"""One HTTP/1.1 connection in the engine. It carries one request at a time."""

import errno
import os
from time import monotonic_ns
from typing import Final, Protocol

from httptools import HttpParserCallbackError, HttpParserError, HttpParserUpgrade, HttpResponseParser
from mypy_extensions import mypyc_attr

from migload.load.poller import Poller
from migload.load.protocols.http1.wire import BadResponse, refusal
from migload.load.protocols.link import Dialler, Link
from migload.load.protocols.transport import Request

_MAX_HEAD_BYTES: Final = 64 << 10
_MAX_ERROR_BYTES: Final = 16 << 10

Headers = dict[bytes, bytes]


@mypyc_attr(allow_interpreted_subclasses=True)
class ResponseReader:
    """Reads one response with a 2xx status. Its methods raise `BadResponse` to fail the request.

    This one keeps the body only if the request is to be checked.
    """

    __slots__ = ("_pieces", "request")

    def __init__(self, request: Request) -> None:
        self.request = request
        self._pieces: list[bytes] = []

    def begin(self, headers: Headers) -> None:
        """Their names are in lower case."""

    def feed(self, data: bytes, read_ns: int) -> bool:
        """Take the next piece of the body. True if the answer is whole, whatever follows."""
        if self.request.checked is not None:
            self._pieces.append(data)
        return False

    def unhurried(self) -> bool:
        """Whether the next piece can lie unread until the poller's next look, and still be timed."""
        return False

    def finish(self, read_ns: int) -> tuple[int, bytes | None]:
        """When the request was done, and the response for `check`."""
        return read_ns, b"".join(self._pieces) if self._pieces else None

    def abandon(self, now_ns: int) -> None:
        """The engine has given up on the request."""


class ConnectionOwner(Protocol):
    def answered(self, reader: ResponseReader, read_ns: int) -> None: ...

    def refused(self, reader: ResponseReader, at_ns: int, fault: BadResponse) -> None: ...

    def opened(self, connection: "HttpConnection") -> None: ...

    def freed(self, connection: "HttpConnection") -> None:
        """It can take another request."""

    def dropped(self, connection: "HttpConnection", reason: str) -> None:
        """It is closed. It still has its `reader` if the request has not been reported."""


class HttpConnection(Link):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, dialler: Dialler, poller: Poller, owner: ConnectionOwner, max_bytes: int) -> None:
        super().__init__(dialler, poller, [])
        if self._connect_error == errno.EADDRNOTAVAIL:
            self.close()
            raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
        self.reader: ResponseReader | None = None
        self.headers: Headers = {}
        self.body = b""
        """That of the request, until its response begins. It may have to be sent again."""
        self.served = 0
        self.since_ns = monotonic_ns()
        """When its request was sent or, if it has none, when the last one ended."""
        self._owner, self._max_bytes = owner, max_bytes
        self._parser = HttpResponseParser(self)
        self._status = self._size = 0
        self._error = b""
        self._awaited = self._reusable = False

    def start(self, reader: ResponseReader, head: bytes, body: bytes) -> None:
        self.reader, self.body, self.since_ns = reader, body, monotonic_ns()
        self.headers, self._error, self._awaited = {}, b"", True
        self._status = self._size = 0
        self.outgoing += (head, body)
        self.flush_soon()

    def opened(self) -> None:
        self._owner.opened(self)

    def received(self, data: bytes) -> None:
        if self.closed:
            return
        if not self._awaited:
            self.fail("the server spoke unasked")
            return
        self.body = b""
        self._size += len(data)
        try:
            self._parser.feed_data(data)
        except HttpParserCallbackError as error:
            if not isinstance(error.__context__, BadResponse):
                raise
            self._break_off(error.__context__)
        except (HttpParserError, HttpParserUpgrade) as error:
            self._break_off(BadResponse(f"BAD_RESPONSE: it is not HTTP/1.1 ({error})"))
        else:
            self.defer_reads(self.reader is not None and self.reader.unhurried())
            if not self._awaited:
                self._rest()
            elif self._size > (_MAX_HEAD_BYTES if self._status < 200 else self._max_bytes):
                self._break_off(self._too_large())

    def lost(self, reason: str) -> None:
        unframed = b"content-length" not in self.headers and b"transfer-encoding" not in self.headers
        if self._status >= 300 or (self._status >= 200 and unframed):
            self._report()
        self._owner.dropped(self, reason)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        if self.reader and 200 <= self._status < 300:
            self.reader.begin(self.headers)

    def on_body(self, data: bytes) -> None:
        if self._status >= 300:
            self._error = (self._error + data)[:_MAX_ERROR_BYTES]
        elif self.reader and self.reader.feed(data, self.read_ns):
            self._report()

    def on_message_complete(self) -> None:
        if self._status >= 200:
            self._awaited, self._reusable = False, self._parser.should_keep_alive()
            self._report()

    def _report(self) -> None:
        reader, self.reader = self.reader, None
        if not reader:
            return
        self.since_ns = self.read_ns
        if self._status >= 300:
            self._owner.refused(reader, self.read_ns, refusal(self._status, self._error))
        elif self._size > self._max_bytes:
            self._owner.refused(reader, self.read_ns, self._too_large())
        else:
            self._owner.answered(reader, self.read_ns)

    def _rest(self) -> None:
        self.served += 1
        # A server may answer before it has read the whole request.
        if self._reusable and not self.outgoing:
            self._owner.freed(self)
        else:
            self.fail("")

    def _break_off(self, fault: BadResponse) -> None:
        reader, self.reader = self.reader, None
        self.fail("")
        if reader:
            self._owner.refused(reader, self.read_ns, fault)

    def _too_large(self) -> BadResponse:
        if self._status < 200:
            return BadResponse(f"TOO_LARGE: the response's headers are over {_MAX_HEAD_BYTES >> 10} KiB")
        return BadResponse(f"TOO_LARGE: the response is over max_response_mib, {self._max_bytes >> 20} MiB")
