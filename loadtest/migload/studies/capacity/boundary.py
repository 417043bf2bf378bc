"""Where the SLOs give out, given every trial so far.

Each bound's odds of a miss are taken to follow a power of the rate, of unknown steepness, near the
rate at which they equal the allowed odds. A grid over that rate and that power holds the posterior.
So trials near the boundary pool their requests, where bisection would keep one bit of each.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from migload.common.arrays import Floats
from migload.studies.trial import BoundCheck, Observation, inner_share

# From a lightly used queue to a cliff.
_POWERS = np.append(np.geomspace(3, 300, 9), 10_000)[:, None]
_GRID_STEP = 0.003
# The curve is trusted between these multiples of the allowed odds. Below lie a host's hiccups.
_FLOOR, _CEILING = 1 / 3, 10
# The least likelihood that a trial can give, so that no single one has the last word. A noisy
# neighbour can make a trial fail, but hardly make it pass.
_FLUKE_FAILURE, _FLUKE_PASS = 0.004, 0.001
# A collapse is believed until it is tried again and refuted.
_FLUKE_COLLAPSE = 0.0003
# Overload can lower the throughput itself, so the throughput seen in it is only a hint of a ceiling.
_ABOVE_THROUGHPUT = 0.05
# A queue is not seen to grow unless it gets at least this much too much.
_UNDER_OVERLOAD = 0.97
_CLEAR_STRAIN = 2.0
# However long two trials at one rate are, their miss rates differ by about this share.
_DRIFT = 0.2
# A trial that fits no curve still tells on which side of it the boundary lies.
_RIGHT_SIDE = 0.02
# Trials under this share of the boundary show how steep the curve is. The logarithm of that has this
# standard deviation, and the log odds against a far shallower curve go no higher than this.
_LIGHTER, _STEEPNESS_ERROR, _STEEPNESS_DOUBT = 0.88, 0.5, 5.0
# A percentile with fewer requests beyond it is mostly luck.
_FEWEST_SLOW = 10


@dataclass(frozen=True)
class Boundary:
    log_scales: Floats
    below: Floats
    """The chance that some bound is missed at or below each scale."""
    weakest: tuple[str, str]
    """The workload and the bound that most likely give out first."""

    def quantile(self, share: float) -> float:
        return float(np.exp(np.interp(share, self.below, self.log_scales)))


def locate(trials: Sequence[Observation]) -> Boundary:
    scales = np.log([trial.scale for trial in trials if not trial.invalid])
    grid = np.arange(scales.min() - 1, scales.max() + 1, _GRID_STEP)
    by_bound: dict[tuple[str, str], list[tuple[Observation, BoundCheck]]] = defaultdict(list)
    for trial in without_flukes(trials):
        for check in trial.checks:
            by_bound[check.workload, check.label].append((trial, check))
    # A bound that has never failed shows only that it is not the one to give out.
    suspects = {key: seen for key, seen in by_bound.items() if any(_failed(*pair) for pair in seen)}
    below = {key: _chance_below(seen, grid) for key, seen in (suspects or by_bound).items()}
    overall = 1 - np.prod([1 - chance for chance in below.values()], axis=0)
    middle = int(np.searchsorted(overall, 0.5))
    return Boundary(grid, overall, max(below, key=lambda key: below[key][middle]))


def without_flukes(trials: Sequence[Observation]) -> list[Observation]:
    """The trials that count: neither invalid nor refuted."""
    return [t for number, t in enumerate(trials, 1) if not (t.invalid or is_refuted(t, trials[number:]))]


def overloaded_at(trials: Sequence[Observation]) -> float:
    """The lowest scale at which a queue kept growing."""
    return min((trial.scale for trial in without_flukes(trials) if trial.served_share), default=math.inf)


def sustained(trials: Sequence[Observation], base_rps: float) -> float:
    """The highest scale that the servers were seen to keep up with. Infinite while no queue has been full."""
    trials = without_flukes(trials)
    if not any(trial.full or trial.served_share for trial in trials):
        return math.inf
    return min(max(answered(trial, base_rps) for trial in trials), _UNDER_OVERLOAD * overloaded_at(trials))


def answered(trial: Observation, base_rps: float) -> float:
    """The scale that one trial's answers came at."""
    if trial.answered_rps is None:
        return trial.scale * (trial.served_share or 1)
    return trial.answered_rps / base_rps


def is_refuted(trial: Observation, later: Sequence[Observation]) -> bool:
    """It collapsed, and a later trial, no shorter and no lighter, passed."""
    collapsed = trial.served_share is not None or any(map(hopeless, trial.checks))
    return collapsed and any(
        other.passed and other.scale >= trial.scale and other.duration_s >= trial.duration_s
        for other in later
    )


def hopeless(check: BoundCheck) -> bool:
    """It failed by more than bad luck near the boundary would explain."""
    far = check.strain is None or check.strain > _CLEAR_STRAIN
    return far and check.misses > _times_odds(_allowed(check), _CEILING / 2) * check.requests


def _failed(trial: Observation, check: BoundCheck) -> bool:
    return not check.passed or _unexplained(trial, check)


def _unexplained(trial: Observation, check: BoundCheck) -> bool:
    """The trial failed with every bound intact, through a growing queue."""
    if trial.passed or not all(other.passed for other in trial.checks):
        return False
    return check is max(trial.checks, key=lambda other: other.strain or 0)


def _chance_below(seen: list[tuple[Observation, BoundCheck]], grid: Floats) -> Floats:
    # A trial's own design effect rises with its misses, and would give the lucky trials more weight.
    near = [check for _, check in seen if check.requests and not hopeless(check)]
    weights = [check.requests for check in near]
    effect = float(np.average([check.design_effect for check in near], weights=weights)) if near else 1.0
    shallower = np.log(np.maximum(_steepness(seen) / _POWERS, 1))
    log_odds = np.zeros(len(grid)) - np.minimum((shallower / _STEEPNESS_ERROR) ** 2 / 2, _STEEPNESS_DOUBT)
    for trial, check in seen:
        if check.requests:
            log_odds += np.log(_likelihood(trial, check, effect, grid))
    density = np.exp(log_odds - log_odds.max()).sum(axis=0)
    return np.asarray(np.cumsum(density) / density.sum())


def _steepness(seen: list[tuple[Observation, BoundCheck]]) -> float:
    """The power that the latencies point to, or 0. Trials at the boundary alone would never show it.

    It is how steeply the tail falls at the bound, times how fast the latency rises with the rate. As in
    any queue, the latency's inverse is taken to fall in a straight line.
    """
    rows = [
        (trial.scale, check.strain, check.inner_strain, check.requests)
        for trial, check in seen
        if check.strain and check.inner_strain and not trial.served_share
        if check.requests * inner_share(check.allowed) >= _FEWEST_SLOW
    ]
    if not (near := [row for row in rows if 1 / _CLEAR_STRAIN < row[1] < _CLEAR_STRAIN]):
        return 0.0
    scale, strain, inner, _ = np.average(near, axis=0, weights=[row[3] for row in near])
    rises = [(inner / own - 1) / (1 - lower / scale) for lower, _, own, _ in rows if lower < _LIGHTER * scale]
    if not rises or strain <= inner:
        return 0.0
    allowed = _allowed(seen[0][1])
    fall = math.log(inner_share(allowed) / allowed) * strain / (strain - inner)
    # A tail that is longer than a queue's comes of stalls, whose misses hardly follow the rate.
    return float(fall * statistics.median_low(rises)) if fall > -math.log(allowed) else 0.0


def _likelihood(trial: Observation, check: BoundCheck, effect: float, grid: Floats) -> Floats:
    excess = np.log(trial.scale) - grid
    if _unexplained(trial, check):
        fit: Floats = np.ones((len(_POWERS), 1)) * (excess > 0)
    else:
        fit = _fit(check, effect, excess)
    if hopeless(check):
        fit *= excess > 0
    elif check.at_ease and trial.passed:
        fit *= excess < 0
    if not _failed(trial, check):
        return np.asarray(np.maximum(fit, np.where(excess < 0, _RIGHT_SIDE, _FLUKE_PASS)))
    fit = np.maximum(fit, _RIGHT_SIDE * (excess > 0))
    if trial.served_share:
        fit *= np.where(excess + np.log(trial.served_share) > 0, 1, _ABOVE_THROUGHPUT)
    return np.asarray(np.maximum(fit, _FLUKE_COLLAPSE if hopeless(check) else _FLUKE_FAILURE))


def _fit(check: BoundCheck, effect: float, excess: Floats) -> Floats:
    """The quasi-binomial likelihood of the misses, over the best that any miss rate could give."""
    allowed = _allowed(check)
    floor, ceiling = _times_odds(allowed, _FLOOR), _times_odds(allowed, _CEILING)
    seen = min(check.misses / check.requests, ceiling)
    odds = allowed / (1 - allowed) * np.exp(np.clip(_POWERS * excess, -50, 50))
    expected = np.clip(odds / (1 + odds), min(seen, floor), ceiling)
    divergence = (1 - seen) * np.log((1 - seen) / (1 - expected))
    if seen:
        divergence += seen * np.log(seen / expected)
    return np.asarray(np.exp(-divergence / (effect / check.requests + allowed * _DRIFT**2)))


def _allowed(check: BoundCheck) -> float:
    """`max_errors` may be 0 or 100%, which have no odds."""
    return min(max(check.allowed, 1e-6), 1 - 1e-6)


def _times_odds(share: float, factor: float) -> float:
    return share * factor / (1 - share + share * factor)
