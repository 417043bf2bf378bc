"""What the engine and its transports know of each other."""

import select
import time
from collections.abc import Callable
from typing import Any, Protocol

from migload.load.outcomes import NEVER, Status

INFER = "/inference.GRPCInferenceService/ModelInfer"
STREAM_INFER = "/inference.GRPCInferenceService/ModelStreamInfer"

# Triton answers UNAVAILABLE both when it sheds load and when it is down. The message tells which.
_SHED = ("Exceeds maximum queue size", "Request timeout expired")


class Request:
    """A request in flight. Its times are those of `time.monotonic_ns`."""

    __slots__ = ("checked", "endpoint", "first_ns", "gap_ns", "handle", "open", "scheduled_ns", "sent_ns")

    def __init__(self, endpoint: int, scheduled_ns: int, sent_ns: int) -> None:
        self.endpoint = endpoint
        self.scheduled_ns = scheduled_ns
        self.sent_ns = sent_ns
        self.first_ns = self.gap_ns = NEVER
        self.open = True
        self.checked: int | None = None
        """The index of its payload, if its response is to be checked."""
        self.handle: Any = None
        """The transport's own."""


class Sink(Protocol):
    def succeeded(self, request: Request, done_ns: int, response: bytes | None) -> None: ...

    def failed(self, request: Request, done_ns: int, status: Status, message: str) -> None: ...


class Transport(Protocol):
    """A way to one server. Each request comes back to the sink once, unless it is cancelled first."""

    def connect(self, timeout_s: float) -> bool:
        """Wait for the connection, before the clock starts. Later ones are made as they are needed."""

    def send(self, request: Request, body: bytes, extra: bytes = b"") -> None:
        """`body` comes from `prepare`. `extra` holds more fields of the message, for streams alone."""

    def cancel(self, request: Request) -> None: ...

    def close(self) -> None: ...

    @staticmethod
    def prepare(message: bytes) -> bytes:
        """A serialised request in the form that `send` takes, made before the clock starts."""


def classify(code: str, message: str) -> tuple[Status, str]:
    """The outcome of a call that ended with the gRPC status `code`, and its text for the record."""
    text = f"{code}: {message}" if message else code
    if code == "RESOURCE_EXHAUSTED" or any(sign in message for sign in _SHED):
        return Status.REJECTED, text
    return Status.TIMEOUT if code == "DEADLINE_EXCEEDED" else Status.ERROR, text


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


_SHORTEST_SLEEP_NS = 50_000
