"""One workload's connections to one endpoint: how many there are, and which takes the next request."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from time import monotonic_ns
from typing import Final

from mypy_extensions import trait

from migload.common.units import NS_PER_MS, NS_PER_S
from migload.load.address import Address
from migload.load.outcomes import Status
from migload.load.poller import Poller
from migload.load.protocols.places import BUSY
from migload.load.protocols.transport import Request, SequenceStep, Sink

MAX_POOL_SIZE: Final = 1000
_RETRY_NS: Final = 100 * NS_PER_MS
# Another connection is opened when the others are this full, so that no request waits for its handshake.
_FULL_SHARE: Final = 0.8
# A server that retires this many connections without taking a request is turning us away.
_MAX_UNUSED: Final = 20
# Connections that opened together retire together, and so many handshakes at once would stall the engine.
_OPENING_AT_ONCE: Final = 4
# A lane's turn is one request, or as many as come in this time. Those can share a write, at half the CPU.
_TURN_NS: Final = 400_000
_COUNTED_NS: Final = 50 * NS_PER_MS
_MAX_REFUSALS: Final = 5
_NEXT_LANE_NS: Final = 3 * NS_PER_S


@trait
class Lane(ABC):
    """A connection in a pool, which it tells of each change through the pool's methods."""

    limit: int = 0
    used: int = 0
    """How many requests it may carry at once, and how many it does. The pool keeps both."""

    @abstractmethod
    def start(self, request: Request, body: bytes) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class LanePool:
    """Requests take turns over the lanes that have room. The pool grows when they fill, and never shrinks.

    Waiting for a handshake is part of a request's latency, as it is for any client. Waiting for room
    because no further connection can be opened is the generator's lateness.
    """

    def __init__(
        self, address: Address, open_lane: Callable[[], Lane], poller: Poller, sink: Sink, first: int = 0
    ) -> None:
        """With `first` it starts on so many of the address's connections."""
        self._address, self._open_lane, self._poller, self._sink = address, open_lane, poller, sink
        self._least, self._enough = first or address.connections, address.connections
        self._opening: set[Lane] = set()
        self._live: set[Lane] = set()
        self._retired: set[Lane] = set()
        self._roomy: deque[Lane] = deque()
        self._waiting: dict[Request, bytes] = {}
        self._demand = 0
        """The requests that wait or are under way."""
        self._turn = 1
        self._started = self._counted_from_ns = 0
        self._grow_above = -1.0
        self._limit: int | None = None
        """That of the latest lane, which the next is expected to share."""
        self._unused = self._retry_ns = 0
        self._failure = ""
        """Why the last attempt to open a lane failed, or empty if it did not."""

    def connect(self, timeout_s: float) -> bool:
        """A replica that is down fails some connections, so only refusals in a row show a limit."""
        deadline_ns = monotonic_ns() + round(timeout_s * NS_PER_S)
        self._grow()
        refusals = 0
        while len(self._live) < self._least and refusals < _MAX_REFUSALS and monotonic_ns() < deadline_ns:
            live, opening = len(self._live), bool(self._opening)
            self._poller.poll(deadline_ns if opening else min(deadline_ns, self._retry_ns))
            if len(self._live) > live:
                refusals, deadline_ns = 0, monotonic_ns() + _NEXT_LANE_NS
            elif opening and not self._opening:
                refusals += 1
            self._grow()
        if 0 < len(self._live) < self._least:
            self._settle_for_fewer()
        return bool(self._live)

    def send(self, request: Request, body: bytes, step: SequenceStep | None = None) -> None:
        self._demand += 1
        if self._roomy:
            self._start(request, body)
        else:
            self._waiting[request] = body
        if self._waiting or self._demand > self._grow_above:
            self._grow()

    def withdraw(self, request: Request) -> bool:
        """Take back a request if no lane has it yet."""
        if self._waiting.pop(request, None) is None:
            return False
        self._demand -= 1
        self._end_wait(request)
        return True

    def close(self) -> None:
        for lane in self._opening | self._live | self._retired:
            lane.close()

    def ready(self, lane: Lane, limit: int) -> None:
        """The lane has opened, or the server has changed its limit."""
        self._remove(lane)
        if not self._live:
            # Those who wait have waited for the server to come back, and not for room.
            self._failure = ""
        self._live.add(lane)
        lane.limit = self._limit = limit
        if lane.used < limit:
            self._roomy.append(lane)
        self._serve_waiting()
        self._failure = ""
        self._grow()

    def ended(self, lane: Lane) -> None:
        """One of its requests is over, however that came about."""
        self._demand -= 1
        lane.used -= 1
        if lane.used == lane.limit - 1:
            self._roomy.append(lane)
            self._serve_waiting()
        elif not lane.limit and not lane.used and lane in self._retired:
            self._retired.remove(lane)
            lane.close()

    def retire(self, lane: Lane, served: bool) -> None:
        """It takes no more requests, and is closed after its last. `served` is whether it ever took one."""
        self._unused = 0 if served else self._unused + bool(self._demand)
        self._remove(lane)
        if lane.used:
            self._retired.add(lane)
        else:
            lane.close()
        if self._unused > _MAX_UNUSED + self._least:
            self._failed("the server retires each connection before it takes a request")
        elif served or self._waiting:
            self._retry_ns = 0
            self._grow()

    def lost(self, lane: Lane, reason: str) -> None:
        """The lane is closed. It goes on to report the end of each of its requests."""
        opening = lane in self._opening
        self._remove(lane)
        if opening:
            self._failed(reason)
        elif self._waiting:
            self._grow()

    def _settle_for_fewer(self) -> None:
        """Of a default number it keeps half, so that the other workloads can connect too."""
        self._least = max(1, len(self._live) // 2) if self._address.spread else len(self._live)
        self._enough = self._least
        for lane in [*self._opening, *list(self._roomy)[self._least :]]:
            self._remove(lane)
            lane.close()
        self._sink.warn(
            f"{self._address.url} limits its connections, so a workload has only {self._least}. Any replicas "
            "behind it may share the load unevenly, as they would for any one client. Raise its limit."
        )

    def _start(self, request: Request, body: bytes) -> None:
        lane = self._roomy[0]
        lane.used += 1
        self._started += 1
        if lane.used >= lane.limit:
            self._roomy.popleft()
        elif not self._started % self._turn:
            self._roomy.rotate(-1)
            if (span_ns := request.scheduled_ns - self._counted_from_ns) > _COUNTED_NS:
                self._turn = max(1, self._started * _TURN_NS // span_ns)
                self._started, self._counted_from_ns = 0, request.scheduled_ns
        lane.start(request, body)

    def _serve_waiting(self) -> None:
        while self._waiting and self._roomy:
            request = next(iter(self._waiting))
            self._end_wait(request)
            self._start(request, self._waiting.pop(request))

    def _end_wait(self, request: Request) -> None:
        if self._live and (self._failure or len(self._live) >= MAX_POOL_SIZE):
            now_ns = monotonic_ns()
            request.observed = {"held_ns": now_ns - request.sent_ns}
            request.sent_ns = now_ns
            self._sink.warn(
                f"Requests waited for room on the connections to {self._address.url}, as no other could be "
                f"opened: {self._failure or f'migload opens at most {MAX_POOL_SIZE:,}'}. That wait counts as "
                "the generator's. Let the server take more connections, or more streams on each."
            )

    def _remove(self, lane: Lane) -> None:
        lane.limit, self._grow_above = 0, -1.0
        for lanes in (self._opening, self._live, self._retired):
            lanes.discard(lane)
        if lane in self._roomy:
            self._roomy.remove(lane)

    def _grow(self) -> None:
        share = math.inf if self._limit is None else max(1, self._limit) * _FULL_SHARE
        live = len(self._live)
        # Lanes may differ in their limits, so a request that waits always asks for one more.
        spreading = min(self._enough, math.ceil(self._demand / BUSY))
        least = min(max(self._least, spreading), live + _OPENING_AT_ONCE)
        wanted = max(least, math.ceil(self._demand / share), live + bool(self._waiting))
        if self._failure:
            wanted = live + 1 if wanted > live and monotonic_ns() >= self._retry_ns else 0
        try:
            for _ in range(live + len(self._opening), min(wanted, MAX_POOL_SIZE)):
                self._opening.add(self._open_lane())
        except OSError as error:
            self._failed(f"this machine has no socket to spare ({error.strerror})")
        lanes = live + len(self._opening)
        share = min(share, float(BUSY)) if lanes < self._enough else share
        self._grow_above = lanes * share if lanes >= self._least else -1.0
        self._fail_if_down()

    def _failed(self, reason: str) -> None:
        self._failure, self._retry_ns = reason, monotonic_ns() + _RETRY_NS
        self._fail_if_down()

    def _fail_if_down(self) -> None:
        while self._waiting and not self._live and not self._opening:
            self.withdraw(request := next(iter(self._waiting)))
            self._sink.failed(request, monotonic_ns(), Status.ERROR, f"UNAVAILABLE: {self._failure}")
