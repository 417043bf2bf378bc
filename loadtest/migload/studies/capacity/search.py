"""The capacity search. It reads no clock: each step follows from the trials so far."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from migload.studies.capacity.boundary import (
    Boundary,
    answered,
    hopeless,
    locate,
    overloaded_at,
    sustained,
    without_flukes,
)
from migload.studies.capacity.document import Capacity
from migload.studies.capacity.drift import DEVIATIONS, estimate_drift, queue_range, widened
from migload.studies.capacity.queueing import Estimate, by_service_times
from migload.studies.trial import ANSWERS_IN_A_TRIAL, Observation, OutOfTime, Step, usual_answer_s

_RANGE_LEVELS = (0.025, 0.975)
_GROWTH = 1.5
_LOWEST_RPS = 0.5
_FEWEST_REQUESTS = 10
_LONGEST_SEARCH = 60
# A trial this far above the servers' throughput keeps them busy, and so measures it.
_BUSY = 1.08
# Just under that throughput, a queue takes longer than any trial to reach its full length.
_SLOW_TO_FILL = 0.95
_FRUITLESS = 3
# A valid failure this close shows that the servers' own limit is there.
_NEAR = 1.25


@dataclass(frozen=True)
class Limits:
    base_rps: float
    """The rate at a scale of 1."""
    budget_s: float
    shortest_s: float
    """No trial says anything in less time."""
    start: float = 1.0
    stride: float = 2.0
    """The first step up or down from `start`: small where `start` is an earlier estimate."""
    max_scale: float = math.inf
    rarest_rps: float = math.inf
    """The rate of the lightest workload at a scale of 1. A trial should hold some of its requests."""
    precision: float = 0.05
    """The search ends early once its 95% range is this narrow."""
    least_answers: float = 0
    """The budget grows to this many times the length of a stream of tokens."""
    strict: bool = False
    """The user set the budget, so a trial that runs past it is given up."""
    simulated: bool = False
    """A simulated server's speed does not drift."""


class OngoingSearch:
    """It may pause between any two trials, and takes the same steps if it does."""

    def __init__(self, limits: Limits, known: Sequence[Observation] = ()) -> None:
        """`known` trials count at no cost."""
        self.limits, self.over = limits, False
        self.trials = [seen.model_copy(update={"cost_s": 0.0}) for seen in known]

    def go_on(self, trial: Callable[[Step], Observation], share: float = 1) -> None:
        """Run trials until the 95% range is narrow, or about `share` of the time is spent."""
        with suppress(OutOfTime):
            while step := next_step(self.trials, self.limits):
                midway_s = sum(each.cost_s for each in self.trials) + step.duration_s / 2
                if share < 1 and midway_s > share * _budget_s(self.trials, self.limits):
                    return
                self.trials.append(trial(step))
        self.over = True


def search(
    trial: Callable[[Step], Observation], limits: Limits, known: Sequence[Observation] = ()
) -> Capacity:
    ongoing = OngoingSearch(limits, known)
    ongoing.go_on(trial)
    return conclude(ongoing.trials, limits)


def next_step(trials: Sequence[Observation], limits: Limits) -> Step | None:
    if len(trials) >= _LONGEST_SEARCH or _no_rate(trials, limits) or _fruitless(trials, limits):
        return None
    paid = [trial for trial in trials if trial.cost_s]
    overhead_s = statistics.median(t.cost_s - t.duration_s for t in paid) if paid else 0.0
    shortest_s = max(limits.shortest_s, ANSWERS_IN_A_TRIAL * usual_answer_s(trials))
    left_s = _budget_s(trials, limits) - sum(trial.cost_s for trial in paid) - overhead_s
    if paid and left_s < shortest_s:
        return None
    duration_s = max(shortest_s, limits.budget_s / 80)
    believed = without_flukes(trials)
    passes = [trial.scale for trial in trials if trial.passed]
    scale = _scout(believed if passes else [t for t in trials if not t.lacked_requests], limits)
    if scale is None:
        boundary = locate(trials)
        settled = _settled(boundary, limits)
        scale = _in_doubt(believed, settled) or (None if settled else _aim(boundary, believed, limits))
        if scale is None:
            return None
        duration_s *= _GROWTH ** _close_calls([trial for trial in paid if not trial.invalid], scale)
    if passes and scale >= (invalid_from := _wall(trials)):
        if invalid_from <= (1 + limits.precision) * max(passes):
            return None
        scale = math.sqrt(max(passes) * invalid_from)
    if trials and trials[-1].lacked_requests:
        duration_s = max(duration_s, 2 * trials[-1].duration_s)
    if trials and _overwhelmed(trials[-1]) and trials[-1].scale > _lowest(limits, trials):
        scale = min(scale, 0.9 * trials[-1].scale)
    duration_s = max(duration_s, min(_FEWEST_REQUESTS / (limits.rarest_rps * scale), limits.budget_s / 8))
    # The last trial takes what is left, which would be too little for another.
    if paid and left_s < 1.5 * duration_s + overhead_s:
        duration_s = left_s
    return Step(
        min(float(f"{scale:.4g}"), limits.max_scale),
        round(duration_s, 2),
        left_s + overhead_s if limits.strict else math.inf,
    )


def conclude(trials: Sequence[Observation], limits: Limits) -> Capacity:
    believed, blocking = without_flukes(trials), _in_the_way(trials)
    passes = [trial.scale for trial in believed if trial.passed]
    if not passes:
        return _without_a_pass(trials, limits)
    boundary = locate(trials)
    lowest, middle, highest = map(boundary.quantile, (_RANGE_LEVELS[0], 0.5, _RANGE_LEVELS[1]))
    ceiling, most = overloaded_at(trials), sustained(trials, limits.base_rps)
    lowest = min(lowest, _SLOW_TO_FILL * most)
    unmet = all(t.passed for t in believed) or min(middle, ceiling) > max(t.scale for t in believed)
    if unmet or len(blocking) > 1:
        scale = min(max(passes), middle, most)
        floor = Capacity(
            rps=scale * limits.base_rps, low_rps=min(lowest, scale) * limits.base_rps, scale=scale
        )
        floor.limit = "max-rate" if max(passes) >= limits.max_scale else "time"
        return _spoilt(floor, blocking[0]) if blocking else floor
    middle = min(middle, most)
    drift = 0.0 if limits.simulated else estimate_drift(believed, boundary.weakest[0], middle)
    low, high = widened(lowest, middle, highest, drift or 0)
    found, high = Capacity(limit="slo", drift=drift), min(high, ceiling)
    if queue := _as_a_queue(believed, middle):
        luck = math.exp(DEVIATIONS * queue.error)
        # It must agree with the misses, and its range be at most twice as wide as theirs.
        if low / luck < queue.scale < high * luck and luck < high / low:
            found.method, found.drift = "service-times", 0.0 if limits.simulated else queue.drift
            middle = min(queue.scale, ceiling)
            low, high = queue_range(middle, queue.error, found.drift)
        else:
            # The misses are facts, so they decide. But they may have been lucky.
            low = min(low, queue.scale)
    found.rps, found.scale = middle * limits.base_rps, middle
    found.low_rps, found.high_rps = low * limits.base_rps, min(high, ceiling) * limits.base_rps
    failures = [trial for trial in believed if not trial.passed and trial.scale >= lowest]
    return _blamed(found, boundary, sorted(failures, key=lambda trial: trial.scale)[:5] or believed)


def _budget_s(trials: Sequence[Observation], limits: Limits) -> float:
    return max(limits.budget_s, limits.least_answers * usual_answer_s(trials))


def _as_a_queue(trials: Sequence[Observation], near: float) -> Estimate | None:
    """What the service times give, if they can speak for all that gave out."""
    missed = {(c.workload, c.label): c for trial in trials for c in trial.checks if not c.passed}
    if {name for trial in trials for name in trial.growing} - {workload for workload, _ in missed}:
        return None
    estimates = [by_service_times(trials, bound, near) for bound in missed.values()]
    return min(filter(None, estimates)) if estimates and all(estimates) else None


def _without_a_pass(trials: Sequence[Observation], limits: Limits) -> Capacity:
    failures = without_flukes(trials)
    if _no_rate(trials, limits):
        nothing = Capacity(rps=0, low_rps=0, high_rps=0, scale=0, limit="no-rate")
        return _blamed(nothing, locate(trials), failures[-1:])
    unknown = Capacity(high_rps=min((trial.scale * limits.base_rps for trial in failures), default=None))
    return _spoilt(unknown, trials[-1]) if trials and trials[-1].invalid else unknown


def _spoilt(capacity: Capacity, trial: Observation) -> Capacity:
    capacity.limit = "generator" if trial.spoilt_by == "generator" else "invalid"
    capacity.reasons = trial.reasons
    return capacity


def _scout(trials: Sequence[Observation], limits: Limits) -> float | None:
    """Stride up or down until one trial has passed and one has failed. None once they have."""
    if not trials:
        return limits.start
    stride = min(2.0, limits.stride ** len(trials))
    if all(trial.passed for trial in trials):
        top = max(trials, key=lambda trial: trial.scale)
        at_ease = stride == 2 and not top.full and all((check.strain or 0) < 0.3 for check in top.checks)
        return top.scale * (3 if at_ease else stride) if top.scale < limits.max_scale else None
    if any(trial.passed for trial in trials):
        return None
    bottom = min(trials, key=lambda trial: trial.scale)
    factor = 1 / stride**2 if any(map(hopeless, bottom.checks)) else 1 / stride
    if bottom.served_share and bottom.served_share < 1:
        factor = min(1 / stride, 0.7 * bottom.served_share)
    return max(bottom.scale * factor, _lowest(limits, trials))


def _in_doubt(trials: Sequence[Observation], settled: bool) -> float | None:
    """The scale of a lone failure that pens the search in. It may have been a fluke, so it is tried again."""
    failed = sorted(trial.scale for trial in trials if not trial.passed)
    best = max(trial.scale for trial in trials if trial.passed)
    if not failed or best >= failed[0] or (len(failed) > 1 and failed[1] < 1.05 * failed[0]):
        return None
    penned = all(trial.passed for trial in trials[-2:]) and failed[0] < 1.25 * best
    return failed[0] if penned or settled else None


def _aim(boundary: Boundary, trials: Sequence[Observation], limits: Limits) -> float:
    """The likeliest scale. Where the doubt lies mostly above that, a trial up there removes it sooner."""
    low, middle, high = (boundary.quantile(share) for share in (_RANGE_LEVELS[0], 0.5, _RANGE_LEVELS[1]))
    lopsided = high / middle > (middle / low) ** 3 and trials[-1].passed
    scale = middle * (high / middle) ** (1 / 3) if lopsided else middle
    best = max(trial.scale for trial in trials if trial.passed)
    if (busiest := max(trials, key=lambda trial: answered(trial, limits.base_rps))).served_share:
        luck = 1 / math.sqrt(max(1, *(check.requests for check in busiest.checks)))
        scale = min(scale, (_BUSY + luck) * max(best, busiest.scale * busiest.served_share))
    return min(scale, 2 * best)


def _overwhelmed(trial: Observation) -> bool:
    """Many of its requests failed outright, which a server should not have to bear twice in a row."""
    return any(check.strain is None and hopeless(check) for check in trial.checks)


def _close_calls(trials: Sequence[Observation], scale: float) -> int:
    """Trials near `scale` that left doubt. Only they call for a longer one."""
    near = [trial for trial in trials if abs(math.log(trial.scale / scale)) < 0.5]
    return sum(not any(map(hopeless, trial.checks)) for trial in near)


def _settled(boundary: Boundary, limits: Limits) -> bool:
    low, high = map(boundary.quantile, _RANGE_LEVELS)
    return low >= limits.max_scale or high / low <= 1 + limits.precision


def _lowest(limits: Limits, trials: Sequence[Observation]) -> float:
    return min(_LOWEST_RPS / limits.base_rps, trials[0].scale)


def _no_rate(trials: Sequence[Observation], limits: Limits) -> bool:
    """Nothing has passed, and two trials failed where a lower rate could not help."""
    if any(trial.passed for trial in trials):
        return False
    valid = (trial for trial in trials[1:] if not trial.invalid)
    return sum(trial.idle or trial.scale <= 1.001 * _lowest(limits, trials) for trial in valid) > 1


def _blamed(capacity: Capacity, boundary: Boundary, trials: Sequence[Observation]) -> Capacity:
    first, (workload, bound) = trials[0], boundary.weakest
    intact = capacity.limit == "slo" and all(check.passed for check in first.checks)
    if intact and first.growing and workload not in first.growing:
        capacity.workload = first.growing[0]
        return capacity
    capacity.workload, capacity.bound = workload, bound
    places: Counter[tuple[str | None, str | None]] = Counter()
    for trial in trials:
        for check in trial.checks:
            if (check.workload, check.label) == boundary.weakest:
                places[check.step, check.server] += check.misses + 1
    capacity.step, capacity.server = max(places, key=places.__getitem__, default=(None, None))
    return capacity


def _in_the_way(trials: Sequence[Observation]) -> list[Observation]:
    """The invalid trials that keep the search from going higher, the lightest first.

    They say nothing of the servers, only where a search cannot measure them.
    """
    best = max((trial.scale for trial in trials if trial.passed), default=0)
    failed = min(
        (t.scale for t in trials if not (t.passed or t.invalid) and t.scale > best), default=math.inf
    )
    above = [t for t in trials if t.invalid and not t.lacked_requests and t.scale > best]
    above.sort(key=lambda trial: trial.scale)
    return above if above and failed > _NEAR * above[0].scale else []


def _wall(trials: Sequence[Observation]) -> float:
    """The scale from which trials are invalid. A single one may be a fluke, and is tried again."""
    blocking = _in_the_way(trials)
    return blocking[0].scale if len(blocking) > 1 else math.inf


def _fruitless(trials: Sequence[Observation], limits: Limits) -> bool:
    """Nothing has passed, and the latest trials were invalid in a way that a lower rate does not mend."""
    latest = trials[-_FRUITLESS:]
    if len(latest) < _FRUITLESS or any(t.passed for t in trials) or not all(t.invalid for t in latest):
        return False
    lowest = _lowest(limits, trials)
    return all(t.spoilt_by != "generator" or t.idle or t.scale <= 1.001 * lowest for t in latest[1:])
