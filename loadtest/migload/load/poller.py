"""The engine's one wait, for sockets or the next request's time."""

import select
import time
from collections.abc import Callable

_SHORTEST_SLEEP_NS = 50_000


class Poller:
    """Waits on sockets with `select`, whose timeout has microseconds where epoll's has milliseconds."""

    def __init__(self) -> None:
        self.readers: dict[int, Callable[[], None]] = {}
        self.writers: dict[int, Callable[[], None]] = {}
        self.flushes: list[Callable[[], None]] = []
        """To be called before the next wait, so that requests due together share one write."""
        self.watched_ns = self._woke_ns = time.monotonic_ns()
        """What is being read now may have lain unread since this time, through our own doing."""

    def poll(self, deadline_ns: int) -> None:
        flushes = self.flushes
        while flushes:
            flushes.pop()()
        before_ns = time.monotonic_ns()
        wait_ns = deadline_ns - before_ns if deadline_ns > before_ns else 0
        readable, writable, _ = select.select(self.readers, self.writers, (), wait_ns * 1e-9)
        busy_since_ns, self._woke_ns = self._woke_ns, time.monotonic_ns()
        if readable:
            # After a real sleep, only oversleeping hid anything. Otherwise the data came while we worked.
            slept = wait_ns > 0 and self._woke_ns - before_ns > _SHORTEST_SLEEP_NS
            self.watched_ns = min(self._woke_ns, deadline_ns) if slept else busy_since_ns
            for descriptor in readable:
                if handler := self.readers.get(descriptor):
                    handler()
        for descriptor in writable:
            if handler := self.writers.get(descriptor):
                handler()
