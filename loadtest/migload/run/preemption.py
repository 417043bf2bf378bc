"""When a scenario takes each server away, and when it brings it back."""

import math
from collections.abc import Sequence
from typing import Literal

from migload.common.errors import BadInput, did_you_mean
from migload.scenario.servers import Preemption
from migload.serving.server import Server

Action = Literal["notice", "lost", "return"]
Step = tuple[float, Action, int]


def plan_steps(spec: Preemption, servers: Sequence[Server]) -> list[Step]:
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


def _from_trace(spec: Preemption, servers: Sequence[Server]) -> list[tuple[int, float, float]]:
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
