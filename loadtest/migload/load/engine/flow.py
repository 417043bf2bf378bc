"""One workload inside an engine. Every request that it schedules ends here in exactly one row."""

import heapq
import itertools
import socket
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from operator import attrgetter
from time import monotonic_ns
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from migload.common.errors import CannotMeasure
from migload.common.units import NS_PER_S
from migload.load.engine.checking import Checker
from migload.load.engine.recorder import Recorder
from migload.load.engine.sequences import Sequencer
from migload.load.job import Job
from migload.load.outcomes import DROP_MESSAGES, NEVER, DropCause, Status, pack_optional, pack_required
from migload.load.poller import Poller
from migload.load.protocols.base import load_protocol
from migload.load.protocols.transport import Request, Streaming, TokenStreaming
from migload.load.schedules.pacing import Pacer
from migload.load.schedules.routing import picker

# A request that we are this late for is dropped. Sending the backlog would only flood the server.
_TOO_LATE_NS: Final = 2 * NS_PER_S
# A closed loop waits this long after a failure, or a dead server would make it spin.
_PAUSE_NS: Final = 10_000_000
_CONNECT_TIMEOUT_S: Final = 15
_TIMED_OUT: Final = "no answer within the timeout"
# A report tells of this many open requests at most, so that it holds up no send.
_MOST_SHOWN: Final = 100
_OK: Final = Status.OK
_NOTHING_OBSERVED: Final = pack_optional({})


@dataclass
class EngineState:
    """What the flows of one engine share."""

    job: Job
    worker: int
    workers: int
    poller: Poller
    recorder: Recorder
    outstanding: list[int]
    """Requests in flight, by endpoint."""
    due: list[tuple[int, int]] = field(default_factory=list)
    """A heap of the coming arrivals: the time, and the flow's index."""
    origin_ns: int = 0
    warnings: dict[str, None] = field(default_factory=dict)


class Flow:
    def __init__(self, index: int, state: EngineState) -> None:
        job = state.job
        self.plan = plan = job.flows[index]
        self.scheduled = self.in_flight = 0
        self._ended: Callable[[Request, int, Status, int], None] | None = None
        """It is given each request, its end, its status, and the generator's part in its latency."""
        self._index = index
        self._closed_loop = bool(plan.concurrency)
        self._new_request: Callable[[int, int, int], Request] = Request
        self._chain: dict[str, int] = {}
        self._state = state
        self._rows = state.recorder.rows
        self._timeout_ns = round(job.timeout_s * NS_PER_S)
        self._most_in_flight = job.max_in_flight
        self._patience_ns = round((plan.patience_s or 0) * NS_PER_S)
        self._sent: deque[Request] = deque()
        protocol = load_protocol(plan.protocol)
        self._transports = {
            endpoint: protocol.open_transport(job, plan, endpoint, state.poller, self)
            for endpoint in plan.endpoints
        }
        # Once compiled, `isinstance` would take no class for a protocol that it does not inherit from.
        kinds: dict[int, Any] = self._transports
        self._streaming: dict[int, Streaming] = {at: t for at, t in kinds.items() if hasattr(t, "so_far")}
        self._counting: list[TokenStreaming] = [t for t in kinds.values() if hasattr(t, "open_texts")]
        self._bodies = [self._transports[plan.endpoints[0]].prepare(payload) for payload in plan.payloads]
        first = state.worker * len(self._bodies) // state.workers
        turns = itertools.islice(itertools.cycle(range(len(self._bodies))), first, None)
        self._next_payload: Callable[[], int] = turns.__next__
        self._pacer = plan.arrivals and Pacer(plan.arrivals, job.warmup_s, state.worker, state.workers)
        self._times: list[int] = []
        self._numbers: list[int] = []
        self._number = 0
        """Of the latest arrival, where the payloads go by row."""
        if plan.by_row:
            self._next_payload = lambda: self._number % len(self._bodies)
        self._sequencer = plan.sequences and Sequencer(
            plan.sequences, len(self._bodies), state.worker, state.workers, self._sequence_expired
        )
        self._checker = plan.check and Checker(plan.check, protocol.read_outputs)
        self.route_around(())
        # The supervisor has just reached each server, so a failure here is this worker's and not a server's.
        for endpoint, transport in self._transports.items():
            if not transport.connect(_CONNECT_TIMEOUT_S):
                raise CannotMeasure(
                    f"{socket.gethostname()} cannot reach {job.addresses[endpoint].url}. "
                    "Give 'endpoints' an address that every worker can reach."
                )

    def route_around(self, down: Collection[int]) -> None:
        """With every server down, requests still go to them, and fail as a client's would."""
        plan, state = self.plan, self._state
        weights = dict(zip(plan.endpoints, plan.weights, strict=True))
        up = [endpoint for endpoint in plan.endpoints if endpoint not in down] or plan.endpoints
        seed = [*plan.routing_seed, state.worker]
        self._pick = picker(plan.routing, up, [weights[endpoint] for endpoint in up], state.outstanding, seed)
        if self._sequencer:
            self._sequencer.keep_to(up)

    def start(self) -> None:
        state = self._state
        if self._pacer:
            self._line_up(self._pacer.take())
            heapq.heappush(state.due, (self._times[-1], self._index))
        for _ in range(state.worker, self.plan.concurrency, state.workers):
            heapq.heappush(state.due, (state.origin_ns, self._index))

    def retune(self, scale: float, users: int) -> None:
        if not self._pacer or not self.plan.arrivals:
            return
        scale *= users if self.plan.arrivals.per_user else 1
        self._reschedule(self._pacer.retune(self._unsent_from_ns(), scale, len(self._times)))

    def prolong(self, warmup_s: float) -> None:
        if self._pacer:
            self._reschedule(self._pacer.prolong(warmup_s, self._unsent_from_ns()))

    def _unsent_from_ns(self) -> int:
        return max(0, min(monotonic_ns(), self._times[-1]) - self._state.origin_ns)

    def _line_up(self, times: NDArray[np.int64]) -> None:
        self._times[:] = (times + self._state.origin_ns)[::-1].tolist()
        if self._pacer and self.plan.by_row:
            self._numbers = self._pacer.numbers()[::-1].tolist()

    def _reschedule(self, times: NDArray[np.int64]) -> None:
        state = self._state
        self._line_up(times)
        state.due[:] = [entry for entry in state.due if entry[1] != self._index]
        state.due.append((self._times[-1], self._index))
        heapq.heapify(state.due)

    def arrive(self, scheduled_ns: int) -> None:
        """Send the request at the top of the heap, and put this flow's next one in its place."""
        state = self._state
        if self._pacer:
            self._advance()
        elif self._closed_loop:
            heapq.heappop(state.due)
        self.scheduled += 1
        now_ns = monotonic_ns()
        if now_ns - scheduled_ns > _TOO_LATE_NS or self.in_flight >= self._most_in_flight:
            self._drop(scheduled_ns, now_ns)
            return
        if self._sequencer:
            endpoint, payload, step = self._sequencer.step(self._pick, now_ns)
        else:
            endpoint, payload, step = self._pick(), self._next_payload(), None
        request = self._new_request(endpoint, scheduled_ns, now_ns)
        request.number = self._number
        if self._checker and self._checker.wants():
            request.checked = payload
        self.in_flight += 1
        state.outstanding[endpoint] += 1
        self._sent.append(request)
        self._transports[endpoint].send(request, self._bodies[payload], step)

    def _advance(self) -> None:
        times = self._times
        if self._numbers:
            self._number = self._numbers.pop()
        times.pop()
        if not times and self._pacer:
            self._line_up(self._pacer.take())
        heapq.heapreplace(self._state.due, (times[-1], self._index))

    def succeeded(self, request: Request, done_ns: int, response: bytes | None) -> None:
        if done_ns - request.sent_ns > self._timeout_ns:
            self._end(request, done_ns, Status.TIMEOUT, _TIMED_OUT)
        elif self._checker and request.checked is not None:
            fault = self._checker.fault(request.checked, response or b"")
            self._end(request, done_ns, Status.ERROR if fault else Status.OK, fault)
        else:
            self._end(request, done_ns, _OK, "")

    def failed(self, request: Request, done_ns: int, status: Status, message: str) -> None:
        self._end(request, done_ns, status, message)

    def warn(self, warning: str) -> None:
        self._state.warnings[warning] = None

    def _sequence_expired(self, idle_s: float) -> None:
        self.warn(
            f"The server forgets a sequence after {idle_s:g} s without a step, and those of "
            f"'{self.plan.name}' came slower than that, so some sequences were cut short. Raise the rate, "
            "lower 'sequences.live', or raise the model's max_sequence_idle_microseconds."
        )

    def oldest(self) -> Request | None:
        """The open request that was sent first."""
        sent = self._sent
        while sent and not sent[0].open:
            sent.popleft()
        return sent[0] if sent else None

    def open_since_ns(self) -> int | None:
        """When the earliest request that is still open was scheduled, or its chain."""
        request = self.oldest()
        return request.scheduled_ns if request else None

    @property
    def busy(self) -> bool:
        return bool(self.in_flight)

    def open_rows(self, now_ns: int) -> bytes:
        """An even sample of the open requests, each as if it had succeeded with its latest part, or now."""
        self._sent = sent = deque(filter(attrgetter("open"), self._sent))
        origin_ns, rows = self._state.origin_ns, bytearray()
        for request in itertools.islice(sent, 0, None, len(sent) // _MOST_SHOWN + 1):
            transport = self._streaming.get(request.endpoint)
            done_ns, so_far = (transport and transport.so_far(request, now_ns)) or (now_ns, {})
            times = request.scheduled_ns - origin_ns, request.sent_ns - origin_ns, done_ns - origin_ns
            rows += pack_required(self._index, request.endpoint, Status.OK, 0, *times, times[1] - times[0])
            observed = self._observed(request) | so_far
            rows += pack_optional(observed, origin_ns) if observed else _NOTHING_OBSERVED
        return bytes(rows)

    def open_texts(self) -> int:
        return sum(transport.open_texts() for transport in self._counting)

    def _observed(self, request: Request) -> dict[str, int]:
        return request.observed or {}

    def expire(self, now_ns: int) -> None:
        while (request := self.oldest()) and now_ns - request.sent_ns > self._timeout_ns:
            self._transports[request.endpoint].cancel(request)
            self._end(request, now_ns, Status.TIMEOUT, _TIMED_OUT)

    def close(self) -> None:
        while request := self.oldest():
            self._transports[request.endpoint].cancel(request)
            self._end(request, monotonic_ns(), Status.CANCELLED, "the run was interrupted")
        for endpoint, payload, step in self._sequencer.endings() if self._sequencer else ():
            last = Request(endpoint, 0, 0)
            last.open = False
            self._transports[endpoint].send(last, self._bodies[payload], step)
        for transport in self._transports.values():
            transport.close()

    def _end(self, request: Request, done_ns: int, status: Status, message: str) -> None:
        if not request.open:
            return
        state = self._state
        origin_ns, sent_ns = state.origin_ns, request.sent_ns
        # Bytes that came unasked, such as a 408, can be older than the request. So can the time of a sweep.
        done_ns = max(done_ns, sent_ns)
        request.open = False
        self.in_flight -= 1
        state.outstanding[request.endpoint] -= 1
        late_ns = sent_ns - request.scheduled_ns
        if not status:
            late_ns += max(request.unread_ns, done_ns - max(state.poller.watched_ns, sent_ns))
        error = state.recorder.error_index(message) if message else 0
        # Once compiled, a call with a starred argument builds a list.
        due, sent, done = request.scheduled_ns - origin_ns, sent_ns - origin_ns, done_ns - origin_ns
        self._rows += pack_required(self._index, request.endpoint, status, error, due, sent, done, late_ns)
        self._rows += pack_optional(request.observed, origin_ns) if request.observed else _NOTHING_OBSERVED
        if self._closed_loop:
            heapq.heappush(state.due, (done_ns + (_PAUSE_NS if status else 0), self._index))
        if self._ended:
            self._ended(request, done_ns, status, late_ns)

    def _drop(self, scheduled_ns: int, now_ns: int) -> None:
        """Reaching max_in_flight is the server's fault only if it has held a request past the SLO."""
        state = self._state
        oldest = self.oldest()
        stalled = oldest is not None and now_ns - oldest.sent_ns > self._patience_ns
        if (late_ns := now_ns - scheduled_ns) > _TOO_LATE_NS:
            cause = DropCause.TOO_LATE
        else:
            cause = DropCause.SERVER_STALLED if stalled else DropCause.LIMIT_TOO_LOW
        error = state.recorder.error_index(DROP_MESSAGES[cause])
        times = scheduled_ns - state.origin_ns, NEVER, now_ns - state.origin_ns
        self._rows += pack_required(self._index, self._pick(), Status.DROPPED, error, *times, late_ns)
        self._rows += pack_optional(self._chain | {"drop_cause": cause}, state.origin_ns)
        if self._closed_loop:
            heapq.heappush(state.due, (now_ns + _PAUSE_NS, self._index))
