"""A slice of a token server may get only a few requests in its peak, which then has to be played again."""

import math

from migload.load.schedules.replay import Replay
from migload.load.schedules.schedule import mean_rate, on_its_own, run_length_s
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload

# With fewer requests than allow so many misses, a percentile is only the slowest of them.
_LEAST_MISSES = 2
_MOST_LAPS = 10


def long_enough(part: Scenario) -> Scenario:
    length_s = run_length_s(part)
    wanted = [
        _LEAST_MISSES
        / (1 - bound.target)
        / max(1.0, length_s * mean_rate(on_its_own(part.workloads, w), length_s))
        for w in part.workloads
        if w.api
        for bound in w.bounds
    ]
    # Stages end, and cannot begin again.
    if (laps := math.ceil(max(wanted, default=1))) == 1 or any(w.arrivals.stages for w in part.workloads):
        return part
    workloads = tuple(map(_repeating, part.workloads))
    return part.model_copy(update={"workloads": workloads, "duration": min(laps, _MOST_LAPS) * length_s})


def _repeating(workload: Workload) -> Workload:
    """A trace repeats once it has a rate, which is here its own."""
    if workload.rate or not workload.arrivals.trace:
        return workload
    replay = Replay(workload)
    same = workload.with_trace(speed=replay.speed, factor=1.0, scale="volume")
    return same.model_copy(update={"rate": replay.mean_rps})
