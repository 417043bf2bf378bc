"""The engine's one wait, for sockets or the next request's time."""

import ctypes
import os
import platform
import select
import selectors
import socket
import struct
import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Final

# Deferred sockets are read this often, or a little sooner if we are awake with time to spare.
LOOK_NS: Final = 4_000_000
_SOONER_NS: Final = 1_000_000
_SPARE_NS: Final = 150_000
_ONE_READ_NS: Final = 40_000
_SHORTEST_SLEEP_NS: Final = 50_000
_FEW_SOCKETS: Final = 8
_SELECT_LIMIT: Final = 1024

Handler = Callable[[], None]

_PR_SET_TIMERSLACK: Final = 29
_SCHED_SETATTR: Final = {"x86_64": 314, "aarch64": 274}
_SHORTEST_SLICE_NS: Final = 100_000


class Poller:
    """epoll takes only whole milliseconds, so the wait is a `select`.

    It names a few sockets directly, which saves a system call. Many are behind epoll's own descriptor.

    Waking costs more than reading, so a socket can be deferred: it wakes nobody, and is read with the others
    at the next look. That is allowed only if the poller is `patient`, meaning that no answer decides a send.
    """

    def __init__(self, patient: bool = False) -> None:
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, tuple[Handler | None, Handler | None]] = {}
        self._unwatched = select.epoll() if patient and sys.platform == "linux" else None
        self._deferred: dict[int, Handler] = {}
        self._choose_wait()
        self.flushes: list[Handler] = []
        """To be called before the next wait, so that requests due together share one write."""
        self.chores: list[Callable[[int], None]] = []
        """The engine calls each with the time, many times a second."""
        self.watched_ns = self._woke_ns = monotonic_ns()
        """What is being read now may have lain unread since this time, through our own doing."""
        self.empty_ns = self._polled_ns = self._looked_ns = self._woke_ns
        """The socket that is being read had none of it at this time."""

    def watch(self, peer: socket.socket, on_read: Handler | None, on_write: Handler | None = None) -> None:
        """These handlers replace any that the socket had."""
        events = selectors.EVENT_READ * bool(on_read) | selectors.EVENT_WRITE * bool(on_write)
        fd = peer.fileno()
        (self._selector.modify if fd in self._watched else self._selector.register)(fd, events)
        self._watched[fd] = on_read, on_write
        self._choose_wait()

    def defer(self, peer: socket.socket, on_read: Handler) -> bool:
        """False if it is not allowed. Forget the socket before it is watched again."""
        if self._unwatched is None:
            return False
        self.forget(peer)
        self._unwatched.register(peer, select.EPOLLIN)
        if not self._deferred:
            self._looked_ns = self._polled_ns
        self._deferred[peer.fileno()] = on_read
        return True

    def forget(self, peer: socket.socket) -> None:
        if self._unwatched is not None and self._deferred.pop(peer.fileno(), None) is not None:
            self._unwatched.unregister(peer)
        else:
            self._selector.unregister(peer.fileno())
            del self._watched[peer.fileno()]
            self._choose_wait()

    def close(self) -> None:
        self._selector.close()
        if self._unwatched is not None:
            self._unwatched.close()

    def _choose_wait(self) -> None:
        watched = self._watched
        if len(watched) <= _FEW_SOCKETS and all(fd < _SELECT_LIMIT for fd in watched):
            self._readers = {fd: on_read for fd, (on_read, _) in watched.items() if on_read}
            self._writers = {fd: on_write for fd, (_, on_write) in watched.items() if on_write}
        else:
            self._readers, self._writers = {self._selector.fileno(): self._dispatch}, {}
        self._read_fds, self._write_fds = list(self._readers), list(self._writers)

    def poll(self, deadline_ns: int) -> None:
        before_ns = self._flush()
        if self._deferred:
            left_ns = self._looked_ns + LOOK_NS - before_ns
            if left_ns <= 0 or (left_ns < _SOONER_NS and deadline_ns - before_ns > _SPARE_NS):
                self.look(deadline_ns - _ONE_READ_NS if left_ns > 0 else 0)
                before_ns = self._flush()
            deadline_ns = min(deadline_ns, self._looked_ns + LOOK_NS)
        wait_ns = deadline_ns - before_ns if deadline_ns > before_ns else 0
        readable, writable, _ = select.select(self._read_fds, self._write_fds, (), wait_ns * 1e-9)
        busy_since_ns = self._woke_ns
        self._woke_ns = woke_ns = monotonic_ns()
        self.empty_ns, self._polled_ns = self._polled_ns, before_ns
        if readable or writable:
            # After a real sleep, only oversleeping hid anything. Otherwise the data came while we worked.
            slept = wait_ns > 0 and woke_ns - before_ns > _SHORTEST_SLEEP_NS
            self.watched_ns = min(woke_ns, deadline_ns) if slept else busy_since_ns
            readers, writers = self._readers, self._writers
            for fd in readable:
                readers[fd]()
            for fd in writable:
                writers[fd]()

    def look(self, until_ns: int = 0) -> None:
        """Read the deferred sockets. If it has to stop at `until_ns`, the look is still due."""
        if self._unwatched is not None and self._deferred:
            began_ns = self.turn_to_deferred()
            for fd, _ in self._unwatched.poll(0, len(self._deferred)):
                if until_ns and monotonic_ns() > until_ns:
                    return
                # Reading one socket may have closed another.
                if (on_read := self._deferred.get(fd)) is not None:
                    on_read()
            self._looked_ns = began_ns

    def turn_to_deferred(self) -> int:
        """Call it before a deferred socket is read. Gives the time."""
        self.empty_ns, now_ns = self._looked_ns, monotonic_ns()
        self.watched_ns = min(now_ns, self.empty_ns + LOOK_NS)
        return now_ns

    def _flush(self) -> int:
        """Gives the time after it."""
        flushes = self.flushes
        while flushes:
            flushes.pop()()
        return monotonic_ns()

    def _dispatch(self) -> None:
        # One handler may close another's socket, whose descriptor may even be used again at once.
        ready = [(self._watched[key.fd], events) for key, events in self._selector.select(0)]
        for (on_read, on_write), events in ready:
            if events & selectors.EVENT_READ and on_read:
                on_read()
            if events & selectors.EVENT_WRITE and on_write:
                on_write()


def ask_for_prompt_wakeups() -> None:
    """What an unprivileged process may ask of Linux to wake on time. Where it is refused, nothing changes."""
    # grpcio's threads would otherwise keep the interpreter from the timed loop for 5 ms at a time.
    sys.setswitchinterval(0.0002)
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    # Timers may fire 50 microseconds late by default.
    libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1000), 0, 0, 0)
    # From Linux 6.12, a task with a short slice gets the core sooner when it wakes, though no more of it.
    if (number := _SCHED_SETATTR.get(platform.machine())) and os.sched_getscheduler(0) == os.SCHED_OTHER:
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, _SHORTEST_SLICE_NS, 0, 0)
        libc.syscall(number, 0, attributes, 0)
