"""The engine's one wait, for sockets or the next request's time."""

import ctypes
import os
import platform
import selectors
import socket
import struct
import sys
from collections.abc import Callable
from select import select
from time import monotonic_ns

_SHORTEST_SLEEP_NS = 50_000
_FEW_SOCKETS = 8
_SELECT_LIMIT = 1024

Handler = Callable[[], None]

_PR_SET_TIMERSLACK = 29
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SHORTEST_SLICE_NS = 100_000


class Poller:
    """epoll takes only whole milliseconds, so the wait is a `select`.

    It names a few sockets directly, which saves a system call. Many are behind epoll's own descriptor.
    """

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._choose_wait()
        self.flushes: list[Handler] = []
        """To be called before the next wait, so that requests due together share one write."""
        self.chores: list[Callable[[int], None]] = []
        """The engine calls each with the time, many times a second."""
        self.watched_ns = self._woke_ns = monotonic_ns()
        """What is being read now may have lain unread since this time, through our own doing."""

    def watch(self, peer: socket.socket, on_read: Handler | None, on_write: Handler | None = None) -> None:
        """These handlers replace any that the socket had."""
        events = selectors.EVENT_READ * bool(on_read) | selectors.EVENT_WRITE * bool(on_write)
        change = self._selector.modify if peer in self._selector.get_map() else self._selector.register
        change(peer, events, (on_read, on_write))
        self._choose_wait()

    def forget(self, peer: socket.socket) -> None:
        self._selector.unregister(peer)
        self._choose_wait()

    def close(self) -> None:
        self._selector.close()

    def _choose_wait(self) -> None:
        keys = self._selector.get_map()
        if len(keys) <= _FEW_SOCKETS and all(key.fd < _SELECT_LIMIT for key in keys.values()):
            self._readers = {key.fd: key.data[0] for key in keys.values() if key.data[0]}
            self._writers = {key.fd: key.data[1] for key in keys.values() if key.data[1]}
        else:
            self._readers, self._writers = {self._selector.fileno(): self._dispatch}, {}
        self._read_fds, self._write_fds = list(self._readers), list(self._writers)

    def poll(self, deadline_ns: int) -> None:
        flushes = self.flushes
        while flushes:
            flushes.pop()()
        before_ns = monotonic_ns()
        wait_ns = deadline_ns - before_ns if deadline_ns > before_ns else 0
        readable, writable, _ = select(self._read_fds, self._write_fds, (), wait_ns * 1e-9)
        busy_since_ns = self._woke_ns
        self._woke_ns = woke_ns = monotonic_ns()
        if readable or writable:
            # After a real sleep, only oversleeping hid anything. Otherwise the data came while we worked.
            slept = wait_ns > 0 and woke_ns - before_ns > _SHORTEST_SLEEP_NS
            self.watched_ns = min(woke_ns, deadline_ns) if slept else busy_since_ns
            readers, writers = self._readers, self._writers
            for fd in readable:
                readers[fd]()
            for fd in writable:
                writers[fd]()

    def _dispatch(self) -> None:
        for key, events in self._selector.select(0):
            on_read, on_write = key.data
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
