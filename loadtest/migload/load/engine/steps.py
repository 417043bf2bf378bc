"""The steps of a chain inside an engine.

A chain stays in the engine that began it, and runs to its end after the schedule is over. Each step tells
those after it of every chain once, even if it failed or left it out. So no step waits for ever.
"""

from collections import deque
from typing import NamedTuple

from migload.load.engine.flow import EngineState, Flow
from migload.load.engine.sessions import SessionFlow
from migload.load.job import FlowPlan
from migload.load.outcomes import Status
from migload.load.protocols.transport import Request
from migload.load.schedules.shares import picks


class Passage(NamedTuple):
    """How far a chain has come."""

    chain_id: int
    chain_ns: int
    done_ns: int = 0
    due_ns: int = 0
    """When it would have been done, had the generator never been late."""
    taken: bool = False
    failed: bool = False
    number: int = -(2**63)
    """That of the first step's request, which gives a row of its trace. The default loses every join."""

    def joined(self, other: "Passage") -> "Passage":
        return Passage(*map(max, self, other))  # type: ignore[arg-type]


class ChainStep(Flow):
    def __init__(self, index: int, state: EngineState) -> None:
        super().__init__(index, state)
        self.followers: list[LaterStep] = []
        self._chain_of: dict[Request, dict[str, int]] = {}
        self._new_request = self._chained_request
        self._ended = self._pass_on

    def _chained_request(self, endpoint: int, scheduled_ns: int, sent_ns: int) -> Request:
        request = Request(endpoint, scheduled_ns, sent_ns)
        self._chain_of[request] = self._chain
        return request

    def _observed(self, request: Request) -> dict[str, int]:
        return super()._observed(request) | self._chain_of[request]

    def _end(self, request: Request, done_ns: int, status: Status, message: str) -> None:
        if request.open:
            request.observe(**self._chain_of.pop(request))
            super()._end(request, done_ns, status, message)

    def _drop(self, scheduled_ns: int, now_ns: int) -> None:
        super()._drop(scheduled_ns, now_ns)
        self._tell(Passage(self._chain["chain_id"], 0, failed=True))

    def _pass_on(self, request: Request, done_ns: int, status: Status, late_ns: int) -> None:
        chain = request.observed or {}
        began_ns, due_ns = chain.get("chain_ns", request.scheduled_ns), done_ns - late_ns
        due_ns -= chain.get("chain_late_ns", 0)
        self._tell(
            Passage(
                chain["chain_id"],
                began_ns,
                done_ns,
                due_ns,
                taken=True,
                failed=bool(status),
                number=request.number,
            )
        )

    def _tell(self, passage: Passage) -> None:
        for follower in self.followers:
            follower.follow(passage)


class FirstStep(ChainStep):
    def arrive(self, scheduled_ns: int) -> None:
        number = self._state.worker + self._state.workers * self.scheduled
        self._chain = {"chain_id": self.plan.first_chain_id + number}
        super().arrive(scheduled_ns)


class LaterStep(ChainStep):
    def __init__(self, index: int, state: EngineState) -> None:
        super().__init__(index, state)
        self._joining: dict[int, tuple[int, Passage]] = {}
        """By chain, while some of the steps before have yet to tell of it: how many have, and what."""
        self._waiting: deque[Passage] = deque()

    def follow(self, passage: Passage) -> None:
        """A transport is still reading, so the send waits for the next flush."""
        plan = self.plan
        if len(plan.after) > 1:
            told, earlier = self._joining.pop(passage.chain_id, (0, passage))
            passage = passage.joined(earlier)
            if told + 1 < len(plan.after):
                self._joining[passage.chain_id] = told + 1, passage
                return
        if passage.failed or not passage.taken or not picks(plan.name, plan.share, passage.chain_id):
            self._tell(passage._replace(taken=False))
            return
        if not self._waiting:
            self._state.poller.flushes.append(self._send_waiting)
        self._waiting.append(passage)

    def open_since_ns(self) -> int | None:
        """A chain that waits to be joined has a request open at some other step."""
        sent = (chain["chain_ns"] for chain in self._chain_of.values())
        return min([*sent, *(passage.chain_ns for passage in self._waiting)], default=None)

    @property
    def busy(self) -> bool:
        return bool(self.in_flight or self._waiting)

    def close(self) -> None:
        self._send_waiting()
        super().close()

    def _send_waiting(self) -> None:
        while self._waiting:
            chain_id, chain_ns, done_ns, due_ns, *_, self._number = self._waiting.popleft()
            self._chain = {"chain_id": chain_id, "chain_ns": chain_ns, "chain_late_ns": done_ns - due_ns}
            self.arrive(done_ns)


def open_flows(state: EngineState) -> list[Flow]:
    plans = state.job.flows
    followed = {name for plan in plans for name in plan.after}

    def kind(plan: FlowPlan) -> type[Flow]:
        if plan.sessions:
            return SessionFlow
        return LaterStep if plan.after else FirstStep if plan.name in followed else Flow

    flows = [kind(plan)(index, state) for index, plan in enumerate(plans)]
    steps = {flow.plan.name: flow for flow in flows if isinstance(flow, ChainStep)}
    for step in steps.values():
        if isinstance(step, LaterStep):
            for name in step.plan.after:
                steps[name].followers.append(step)
    return flows
