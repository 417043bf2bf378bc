"""The messages of a run. Locust relays them between the supervisor and each worker's engine.

supervisor <-> Locust master <-> Locust worker <-> engine
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from migload.common.channel import Message


class Hello(Message):
    """A process that has just started is ready for messages and signals."""


class RunRequest(Message):
    """From a bare `locust -f` to the supervisor that it started."""

    flags: dict[str, Any]
    """Fields of `RunFlags`, which the supervisor validates."""
    open_ended: bool
    command: list[str]


class Prepare(Message):
    """Give an engine its job, and connect it. The master numbers its workers."""

    job: dict[str, Any]
    """A `Job` as plain data. Only the engine reads it."""
    labels: list[tuple[str, str]]
    """Each workload's request type and name, for Locust's statistics."""
    warmup_s: float
    worker: int = 0
    workers: int = 1


class Start(Message):
    origin_ns: int
    """When the warm-up begins, on the receiver's monotonic clock."""
    users: int = 1


class Prolong(Message):
    """The servers have not filled yet, so the warm-up lasts this long."""

    warmup_s: float


class Route(Message):
    down: list[int]
    """The endpoints that get no requests."""


class Stop(Message):
    at_ns: int
    """When the schedule ends, on the records' clock."""
    drain_s: float | None
    """How long to wait for open requests. None waits for their timeouts."""


class Rescale(Message):
    """The user changed Rate Scale in the web UI, to `scale` times the `first`, with which the run began."""

    scale: float
    first: float


class Tune(Message):
    """From a worker to its engine."""

    scale: float
    users: int


class Halt(Message):
    """Locust is stopping the test. A load shape's end is planned, and the Stop button is not."""

    planned: bool


class Dismiss(Message):
    """The run is over, so the worker ends its engine."""


class WorkerMessage(Message):
    worker: int


class ClockReading(WorkerMessage):
    """The master asks for a worker's clock, and the worker sends this back with `worker_ns` set."""

    asked_ns: int
    worker_ns: int = 0


class EngineReady(WorkerMessage):
    pass


class UserCount(WorkerMessage):
    """How many users a worker has just told its engine of."""

    users: int


class AllReady(Message):
    workers: int


class RecordBatch(WorkerMessage):
    """An engine sends one four times a second."""

    rows: bytes
    errors: list[str]
    settled_ns: int
    """Every request that was scheduled before this time has been reported."""
    at_ns: int = 0
    scheduled: Sequence[int] = ()
    open_counts: Sequence[int] = ()
    """Each workload's requests at `at_ns`: all so far, and the open ones."""
    open_rows: bytes = b""
    """An even sample of those, by workload, as `Flow.open_rows` gives them."""
    open_texts: Sequence[int] = ()
    """The events with text that each workload's open requests have had."""


class Finished(WorkerMessage):
    scheduled: int
    end_ns: int
    warnings: Sequence[str] = ()


class Failed(WorkerMessage):
    cause: str


Standing = Literal["missed", "invalid", "met"]
"""The verdict so far. Of several, the one that is listed first holds."""


class BoundStatus(TypedDict):
    label: str
    target: float
    attainment: float | None
    standing: Standing | None
    metric: str
    limit_ms: float | None
    observed_ms: float | None
    p50_ms: float | None
    p99_ms: float | None
    """These three are of the time that it bounds: at its own percentile, and at two others."""


class TimeStatus(TypedDict):
    label: str
    p50_ms: float | None
    p99_ms: float | None


class WorkloadStatus(TypedDict):
    """A workload's attainment so far, and its latest rate and latency. After the run, the whole run's.

    `slo`, `target` and `attainment` are those of the bound with the least to spare.
    """

    name: str
    slo: str
    target: float | None
    scheduled: int
    attainment: float | None
    p50_ms: float | None
    p99_ms: float | None
    offered_rps: float
    tokens_per_s: float | None
    bounds: list[BoundStatus]
    end_to_end: list[TimeStatus]
    """The times of its chains that no bound is on."""


class RunStatus(Message):
    """What the web UI shows of a run. `/slo/state` gives these fields."""

    state: str
    origin: str = ""
    workloads: Sequence[WorkloadStatus] = ()
    power_w: float | None = None
    power_absent: str | None = None
    elapsed_s: float | None = None
    """Of the measured time. It is negative during the warm-up."""
    duration_s: float | None = None
    per_user: bool = False
    """The number of users sets some workload's load."""
    reasons: Sequence[str] = ()
    """Why the run so far has no verdict."""
    servers: Sequence[str] = ()
    closed_loops: Sequence[tuple[str, int]] = ()
    """The workloads that a change of Rate Scale leaves as they are, each with its concurrency."""
    open_loop: bool = False
    """It changes some other."""
    warnings: Sequence[str] = ()


class Done(Message):
    """The supervisor's last message."""

    exit_status: int
    verdict: str | None = None
    report: str | None = None
    error: str | None = None
    answer: str = ""
    """The result in a few sentences."""
    partial: bool = False
