"""The servers during a run: taken away and brought back as a scenario plans, or dying by themselves."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Literal

from migload.common.errors import BadInput, did_you_mean
from migload.common.wording import duration
from migload.results.manifest import ServerEvent
from migload.scenario.servers import Preemption

if TYPE_CHECKING:
    from migload.serving.server import Server

Action = Literal["notice", "lost", "return"]
Step = tuple[float, Action, int]


def plan_steps(spec: Preemption, servers: Sequence["Server"]) -> list[Step]:
    """What to do to which server, by measured time."""
    absences = _from_trace(spec, servers) if spec.trace else _from_events(spec, [s.name for s in servers])
    steps: list[Step] = []
    free_s: dict[int, float] = {}
    for place, lost_s, back_s in sorted(absences, key=lambda absence: absence[1]):
        if lost_s < free_s.get(place, 0):
            raise BadInput(
                f"'preemption' takes {servers[place].name} away while it is gone. Move that event."
            )
        free_s[place] = back_s
        steps += [(lost_s - spec.notice, "notice", place), (lost_s, "lost", place)]
        steps.append((back_s + spec.cold_start, "return", place))
    return sorted(steps, key=lambda step: step[0])


def _from_events(spec: Preemption, names: list[str]) -> list[tuple[int, float, float]]:
    def place(server: int | str) -> int:
        if server in names or server in range(len(names)):
            return server if isinstance(server, int) else names.index(server)
        raise BadInput(f"'preemption' names the unknown server '{server}'.{did_you_mean(str(server), names)}")

    return [
        (place(server), event.at, math.inf if event.back_after is None else event.at + event.back_after)
        for event in spec.events
        for server in event.servers
    ]


def _from_trace(spec: Preemption, servers: Sequence["Server"]) -> list[tuple[int, float, float]]:
    """The trace's peak stands for the whole layout. All servers of a GPU go together, the last GPU first."""
    from migload.readers.availability import read_availability

    assert spec.trace
    trace = read_availability(spec.trace)
    machines = [server.where.gpu or server.name for server in servers]
    distinct = list(dict.fromkeys(machines))
    absences = []
    for place, machine in enumerate(machines):
        lost_s = None
        for time_s, count in zip((trace.times_s / spec.speed).tolist(), trace.counts.tolist(), strict=True):
            gone = distinct.index(machine) >= math.floor(count / trace.peak * len(distinct) + 0.5)
            if gone and lost_s is None:
                lost_s = time_s
            elif not gone and lost_s is not None:
                absences.append((place, lost_s, time_s))
                lost_s = None
        absences += [] if lost_s is None else [(place, lost_s, math.inf)]
    return absences


class ServerWatch:
    """Carries out the steps, and notices servers that die by themselves. Times are on the records' clock."""

    def __init__(
        self,
        servers: Sequence["Server"],
        steps: Sequence[Step],
        reroute: Callable[[list[int]], None],
    ) -> None:
        self.events: list[ServerEvent] = []
        self.warnings: list[str] = []
        self._servers = servers
        self._steps = deque(steps)
        self.start_s = math.inf
        """When the measured time begins, once that is known. The steps count from there."""
        self._reroute = reroute
        self._absences = [0] * len(servers)
        self._crashed: set[int] = set()
        self._workers = [ThreadPoolExecutor(1) for _ in servers]
        self._tasks: list[tuple[int, Action, Future[str | None]]] = []

    @property
    def next_s(self) -> float:
        return self.start_s + self._steps[0][0] if self._steps else math.inf

    def advance(self, now_s: float) -> None:
        while self.next_s <= now_s:
            _, action, place = self._steps.popleft()
            self._act(action, place, now_s)
        for task in [task for task in self._tasks if task[2].done()]:
            self._tasks.remove(task)
            place, action, future = task
            if error := future.exception():
                self.warnings.append(f"{self._servers[place].name} did not come back: {error}")
            elif action == "return":
                self._note("back", place, now_s)
                self._count_absence(place, -1)
            elif warning := future.result():
                self.warnings.append(warning)
        for place, server in enumerate(self._servers):
            if not self._absences[place] and place not in self._crashed and (cause := server.failure()):
                self._crashed.add(place)
                self._note("crashed", place, now_s)
                self.warnings.append(f"{server.name} died {duration(now_s)} into the run: {cause}")

    def close(self) -> None:
        for worker in self._workers:
            worker.shutdown(cancel_futures=True)

    def _act(self, action: Action, place: int, now_s: float) -> None:
        server = self._servers[place]
        if action == "notice":
            self._count_absence(place, +1)
        elif action == "return" and self._absences[place] > 1:
            # It has been taken again before its cold start was over.
            self._count_absence(place, -1)
        else:
            task = self._workers[place].submit(server.kill if action == "lost" else server.restart)
            self._tasks.append((place, action, task))
        if action != "return":
            self._note(action, place, now_s)

    def _count_absence(self, place: int, change: int) -> None:
        self._absences[place] += change
        self._reroute([place for place, count in enumerate(self._absences) if count])

    def _note(self, kind: Literal["notice", "lost", "back", "crashed"], place: int, now_s: float) -> None:
        self.events.append(ServerEvent(at_s=now_s, endpoint=self._servers[place].name, kind=kind))
