"""A TCP connection, with or without TLS, that never blocks the engine. It knows no protocol above those."""

import errno
import os
import socket
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic_ns, time_ns
from typing import Any, Final

from mypy_extensions import mypyc_attr

from migload.load.access import tls_context
from migload.load.address import Address
from migload.load.job import Access
from migload.load.poller import Handler, Poller
from migload.load.protocols.places import Places

_MAX_BUFFERS: Final = 512
# Under glibc's threshold for mmap, which would cost two more system calls for each read.
_READ_BYTES: Final = 120_000
# A longer answer might fill the socket's window, and the server would then wait for our read.
_DEFERRED_BYTES: Final = 8 << 10
# Linux then says with each read when the last of its bytes arrived, by the wall clock.
_SO_TIMESTAMPNS: Final = 35
_TIMESPEC: Final = struct.Struct("ll")
_CONTROL_BYTES: Final = socket.CMSG_SPACE(_TIMESPEC.size)
# A packet is stamped as it enters the kernel, and may take this long to reach its socket.
_IN_KERNEL_NS: Final = 1_000_000
# Encrypting copies, so it keeps only this far ahead of the socket.
_ENCRYPTED_BYTES: Final = 64 << 10
_RECORD_BYTES: Final = 16 << 10

Buffers = list[bytes | memoryview]


class Dialler:
    """What the links to one endpoint share. Making it blocks, so that is done before the clock starts."""

    def __init__(self, address: Address, access: Access, alpn: str) -> None:
        self.tls = tls_context(access, alpn) if access.tls else None
        self.server_name = access.server_name or address.host_name
        self.places = Places(address)
        self.long_answers = False
        """One has lain unread on a deferred link, so no link is deferred again."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Link(ABC):
    """A subclass appends to `outgoing` and calls `flush_soon`, even before the connection is made.

    Making one raises `OSError` only if this machine has no socket to spare.
    """

    def __init__(self, dialler: Dialler, poller: Poller, outgoing: Buffers) -> None:
        self.outgoing = outgoing
        self.closed = False
        self.reached = False
        """Whether the TCP connection was ever made."""
        self.read_ns = 0
        """When the last of the bytes that are being received reached this machine."""
        self._deferred = self._stamped = self._bulky = False
        self._dialler, self._poller = dialler, poller
        family, address = self._place = dialler.places.take()
        self._socket = socket.socket(family)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            # An emulated kernel may lack it.
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._connect_error = self._socket.connect_ex(address)
        self._tls = dialler.tls and _Tls(dialler.tls, dialler.server_name)
        self._write_due = self._waits_to_write = True
        poller.watch(self._socket, None, self._connected)

    @abstractmethod
    def received(self, data: bytes) -> None: ...

    @abstractmethod
    def lost(self, reason: str) -> None:
        """The link has failed, or the server has closed it. It is not called after `close`."""

    def opened(self) -> None:  # noqa: B027
        """Its handshakes are over."""

    def move_to(self, poller: Poller) -> None:
        self._poller.forget(self._socket)
        self._poller, self._write_due, self._waits_to_write, self._deferred = poller, True, True, False
        poller.watch(self._socket, *((self._read, self._write) if self.reached else (None, self._connected)))

    def defer_reads(self, defer: bool) -> None:
        """A read has only one time, so defer it only while it will hold no more than one thing to time."""
        defer = defer and not self._dialler.long_answers
        if defer == self._deferred or self.closed:
            return
        if not defer:
            self._watch(None)
        elif self._stamped and not (self._bulky or self._waits_to_write):
            self._deferred = self._poller.defer(self._socket, self._read)

    def hurry(self) -> None:
        """Call it after `flush_soon`. What has come is then read before that write can draw an answer."""
        if self._deferred:
            self._poller.flushes.append(self._catch_up)

    def flush_soon(self) -> None:
        if not self._write_due:
            self._write_due = True
            self._poller.flushes.append(self._write)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._poller.forget(self._socket)
            self._socket.close()
            if not self.reached:
                self._dialler.places.pass_over(self._place)

    def fail(self, reason: str) -> None:
        if not self.closed:
            self.close()
            self.lost(reason)

    def _catch_up(self) -> None:
        # The requests that wait for their write are already on the clock, so the other sockets are left.
        if self._deferred:
            self._poller.turn_to_deferred()
            self._read()
            self.defer_reads(False)

    def _watch(self, on_write: Handler | None) -> None:
        if self._deferred:
            self._deferred = False
            self._poller.forget(self._socket)
        self._poller.watch(self._socket, self._read, on_write)

    def _connected(self) -> None:
        if self.closed:
            return
        code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or self._connect_error
        if code in (0, errno.EINPROGRESS):
            self.reached = True
            self._watch(self._write)
            self._write()
            if not self._tls and not self.closed:
                self.opened()
        else:
            self.fail(os.strerror(code))

    def _write(self) -> None:
        if self.closed:
            return
        tls, outgoing = self._tls, self.outgoing
        try:
            while buffers := tls.encrypt(outgoing) if tls else outgoing:
                if len(buffers) > 1:
                    _consume(buffers, self._socket.sendmsg(buffers[:_MAX_BUFFERS]))
                elif (sent := self._socket.send(buffers[0])) == len(buffers[0]):
                    buffers.clear()
                else:
                    _consume(buffers, sent)
        except BlockingIOError:
            if not self._waits_to_write:
                self._waits_to_write = True
                self._watch(self._write)
        except OSError as error:
            # The server's last words may say which requests it never took.
            self._read()
            self.fail(describe(error))
        else:
            self._write_due = False
            if self._waits_to_write:
                self._waits_to_write = False
                self._watch(None)

    def _read(self) -> None:
        tls = self._tls
        try:
            while data := self._receive():
                if tls:
                    if shaking_hands := not tls.secured:
                        self.flush_soon()
                    for plain in tls.decrypt(data):
                        self.received(plain)
                    if shaking_hands and tls.secured and not self.closed:
                        self.opened()
                else:
                    self.received(data)
                if len(data) < _READ_BYTES or self.closed:
                    return
            self.fail("the server closed the connection")
        except BlockingIOError:
            pass
        except OSError as error:
            self.fail(describe(error))

    def _receive(self) -> bytes:
        data: bytes
        data, control, _, _ = self._socket.recvmsg(_READ_BYTES, _CONTROL_BYTES)
        wall_ns, arrived_ns = time_ns(), monotonic_ns()
        self._stamped = bool(control)
        if control:
            stamp: tuple[int, int] = _TIMESPEC.unpack(control[0][2])
            age_ns = wall_ns - stamp[0] * 1_000_000_000 - stamp[1]
            # Otherwise the wall clock was set, or these bytes have waited for a lost packet before them.
            if 0 <= age_ns <= arrived_ns - self._poller.empty_ns + _IN_KERNEL_NS:
                arrived_ns -= age_ns
        self.read_ns = max(self.read_ns, arrived_ns)
        if len(data) > _DEFERRED_BYTES:
            self._bulky = True
            self._dialler.long_answers |= self._deferred
        if self._bulky or not control:
            self.defer_reads(False)
        return data


class _Tls:
    """TLS in memory. A TLS socket would take three system calls to read a response, where this takes one."""

    def __init__(self, context: Any, server_name: str) -> None:
        import ssl

        self._needs_more: type[Exception] = ssl.SSLWantReadError
        self.secured = False
        self._arrived, self._to_send = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._arrived, self._to_send, server_hostname=server_name)
        self._encrypted: Buffers = []
        self._shake_hands()

    def encrypt(self, plain: Buffers) -> Buffers:
        """The next bytes for the socket, taken from the start of `plain`. The caller removes what it sent."""
        if not self._encrypted:
            if plain and self.secured:
                self._session.write(_take(plain, _ENCRYPTED_BYTES))
            if self._to_send.pending:
                self._encrypted.append(self._to_send.read())
        return self._encrypted

    def decrypt(self, data: bytes) -> Iterator[bytes]:
        self._arrived.write(data)
        if not self.secured:
            self._shake_hands()
        try:
            # Each read gives one whole record. The server's notice that it is closing reads as empty.
            while self.secured and self._arrived.pending and (plain := self._session.read(_RECORD_BYTES)):
                yield plain
        except self._needs_more:
            pass

    def _shake_hands(self) -> None:
        with suppress(self._needs_more):
            self._session.do_handshake()
            self.secured = True


def describe(error: OSError) -> str:
    """The cause, without OpenSSL's codes and line numbers. A plain run never loads `ssl`, even for this."""
    if refusal := getattr(error, "verify_message", None):
        return f"its certificate was not accepted: {refusal.rstrip('.')}"
    if type(error).__module__ == "ssl":
        reason = getattr(error, "reason", None) or "connection lost"
        return f"TLS failed: {reason.replace('_', ' ').lower()}"
    return error.strerror or str(error)


def _take(buffers: Buffers, size: int) -> bytes | memoryview:
    """Remove and join the first `size` bytes, or all if there are fewer."""
    if len(buffers) == 1 and len(buffers[0]) <= size:
        return buffers.pop()
    pieces: Buffers = []
    for buffer in buffers:
        if len(buffer) >= size:
            pieces.append(memoryview(buffer)[:size])
            break
        pieces.append(buffer)
        size -= len(buffer)
    taken = b"".join(pieces)
    _consume(buffers, len(taken))
    return taken


def _consume(buffers: Buffers, size: int) -> None:
    for index, buffer in enumerate(buffers):
        if size < len(buffer):
            buffers[: index + 1] = [memoryview(buffer)[size:]]
            return
        size -= len(buffer)
    buffers.clear()
