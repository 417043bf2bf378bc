"""A workload inside an engine whose arrivals each begin a session of several turns."""

import heapq
import itertools
from collections.abc import Collection
from time import monotonic_ns

import numpy as np
from numpy.typing import NDArray

from migload.load.engine.flow import EngineState, Flow
from migload.load.outcomes import Status
from migload.load.protocols.transport import LiveSession, Request, TurnRequest


class SessionFlow(Flow):
    """A session stays in the engine that began it, and on its server for as long as that is up.

    It goes on however a turn ends. Were it to stop, a server that failed would be spared the longest prompts.
    """

    def __init__(self, index: int, state: EngineState) -> None:
        super().__init__(index, state)
        assert self.plan.sessions
        self._starts, self._think_ns = self.plan.sessions.starts, self.plan.sessions.think_ns
        self._ids = itertools.count(state.worker, state.workers)
        self._thinking: list[tuple[int, int, LiveSession]] = []
        """A heap of the later turns. Each is in the engine's heap too."""
        self._session: LiveSession
        """That of the turn which is being sent."""
        self._next_payload = lambda: self._session.first + self._session.turn
        self._new_request, self._ended = self._new_turn, self._turn_ended

    def route_around(self, down: Collection[int]) -> None:
        super().route_around(down)
        self._down, self._route, self._pick = down, self._pick, lambda: self._session.endpoint

    def _advance(self) -> None:
        state, starts = self._state, self._starts
        if self._thinking and self._thinking[0][0] == state.due[0][0]:
            heapq.heappop(state.due)
            self._session = session = heapq.heappop(self._thinking)[2]
            if session.endpoint in self._down:
                session.endpoint = self._route()
        else:
            super()._advance()
            number, count = next(self._ids), len(starts) - 1
            at = (self._number if self.plan.by_row else number) % count
            self._session = session = LiveSession(
                number, self._route(), starts[at], starts[at + 1] - starts[at]
            )
        self._chain = {"session": session.id, "turn": session.turn + 1, "turns": session.turns}

    def _reschedule(self, times: NDArray[np.int64]) -> None:
        super()._reschedule(times)
        for due_ns, *_ in self._thinking:
            heapq.heappush(self._state.due, (due_ns, self._index))

    def _new_turn(self, endpoint: int, scheduled_ns: int, sent_ns: int) -> Request:
        request = TurnRequest(endpoint, scheduled_ns, sent_ns)
        request.session, request.observed = self._session, self._chain
        return request

    def _turn_ended(self, request: Request, done_ns: int, status: Status, late_ns: int) -> None:
        assert isinstance(request, TurnRequest)
        self._go_on(request.session, done_ns)

    def _drop(self, scheduled_ns: int, now_ns: int) -> None:
        super()._drop(scheduled_ns, now_ns)
        self._go_on(self._session, now_ns)

    def _go_on(self, session: LiveSession, done_ns: int) -> None:
        session.turn += 1
        if session.turn < session.turns:
            # A stream may stay open after its last token, and no client could have replied before it closed.
            due_ns = max(done_ns + self._think_ns[session.first + session.turn], monotonic_ns())
            heapq.heappush(self._thinking, (due_ns, session.id, session))
            heapq.heappush(self._state.due, (due_ns, self._index))
