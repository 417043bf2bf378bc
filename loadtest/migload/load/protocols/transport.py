"""The interface between the engine and a protocol's transports."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from migload.load.outcomes import Status


class SequenceStep(NamedTuple):
    sequence_id: int | str
    start: bool
    end: bool


class Request:
    """A request in flight. Its times are those of `time.monotonic_ns`."""

    __slots__ = (
        *("checked", "endpoint", "handle", "number", "observed", "open"),
        *("resends", "scheduled_ns", "sent_ns", "unread_ns"),
    )
    number: int
    """Which of a trace's requests it is, as `Pacer.numbers` counts them. The flow sets it."""

    def __init__(self, endpoint: int, scheduled_ns: int, sent_ns: int) -> None:
        self.endpoint = endpoint
        self.scheduled_ns = scheduled_ns
        self.sent_ns = sent_ns
        self.observed: dict[str, int] | None = None
        """What the transport saw of it, by the name of an optional column of the record."""
        self.unread_ns = 0
        """How long a part of its answer may have lain unread, where that was before the last read."""
        self.open = True
        self.checked: int | None = None
        """The index of its payload, if its response is to be checked."""
        self.handle: Any = None
        self.resends = 0
        """These two are for the transport's own use."""

    def observe(self, **values: int) -> None:
        self.observed = self.observed | values if self.observed else values


@dataclass(slots=True)
class LiveSession:
    id: int
    endpoint: int
    first: int
    """The payload of its first turn. Those of the others follow it."""
    turns: int
    turn: int = 0
    history: Any = None
    """For the transports' own use."""


class TurnRequest(Request):
    __slots__ = ("session",)
    session: LiveSession


class Sink(Protocol):
    def succeeded(self, request: Request, done_ns: int, response: bytes | None) -> None: ...

    def failed(self, request: Request, done_ns: int, status: Status, message: str) -> None: ...

    def warn(self, warning: str) -> None:
        """Add a warning to the run's results. It appears once, however often it is given."""


class Streaming(Protocol):
    """A transport whose answers come in parts."""

    def so_far(self, request: Request, now_ns: int) -> tuple[int, dict[str, int]] | None:
        """Once an open request has a part: when the latest came, and its columns as they stand."""


class TokenStreaming(Protocol):
    def open_texts(self) -> int:
        """How many events with text its open requests have had."""


class Transport(Protocol):
    """One workload's connections to one endpoint. Each request reaches the sink once, unless cancelled."""

    def connect(self, timeout_s: float) -> bool:
        """Wait for the first connections, before the clock starts. Later ones are made as they are needed."""

    def send(self, request: Request, body: bytes, step: SequenceStep | None = None) -> None:
        """Must not block. `body` comes from `prepare`, and `step` is given for a stateful model."""

    def cancel(self, request: Request) -> None: ...

    def close(self) -> None: ...

    def prepare(self, message: bytes) -> bytes:
        """A serialised request in the form that `send` takes, made before the clock starts."""
