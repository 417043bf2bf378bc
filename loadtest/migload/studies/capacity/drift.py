"""How much the servers' speed wandered between the trials of a search, and what that does to its range."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from migload.common.arrays import Floats
from migload.studies.capacity.document import Capacity
from migload.studies.trial import Observation

# Standard deviations of the logarithm of the speed. Before any trial, small ones are the likelier.
_DRIFTS = np.array([0, 0.01, 0.02, 0.03, 0.045, 0.06, 0.09, 0.13, 0.2])
_USUAL_DRIFT = 0.1
# How long a change of speed may last.
_MEMORIES_S = (3, 10, 30, 90)
# Trials within this factor of the capacity are compared if there are some, as a pace also follows the load.
_NEAR = 1.65
# How steeply it may do so there, as the standard deviation of a power of the rate.
_IDLE_POWER, _BUSY_POWER = 0.1, 2.0
# No two paces agree more closely than this share.
_RESOLUTION = 0.003
# A percentile over hours is set by the slow spells, which a search of minutes may never meet. So the
# truth lies further below the estimate than above it. These are multiples of the drift.
_REACH_DOWN, _REACH_UP = 4.0, 1.0
# And this is how far drift moves 95% of the estimates.
_SCATTER = 2.0
# The same reach down, for an estimate that allows for the drift.
_UNSEEN = 2.0
# How far a 95% range reaches, in standard deviations.
DEVIATIONS = NormalDist().inv_cdf(0.975)


class Wandering(NamedTuple):
    """Of the logarithm of a time."""

    mean: float
    error: float
    """How far the mean over hours may be from that, as a standard deviation."""
    cases: Floats
    """Rows of a drift and its memory in seconds."""
    chances: Floats
    """The posterior of each case."""

    @property
    def drift(self) -> float:
        return math.sqrt(self.cases[:, 0] ** 2 @ self.chances)


def wandering(at_s: Floats, logs: Floats, noise: Floats) -> Wandering:
    """Fits an Ornstein-Uhlenbeck process to readings with the variances `noise`."""
    scaled = 1 / np.sqrt(noise + _RESOLUTION**2)
    fits = []
    for memory_s in _MEMORIES_S:
        alike = np.exp(-abs(at_s - at_s[:, None]) / memory_s)
        sizes, axes = np.linalg.eigh(alike * np.outer(scaled, scaled))
        seen, level = (logs * scaled) @ axes, scaled @ axes
        weights = 1 / (1 + np.outer(_DRIFTS**2, sizes))
        certainty = weights @ level**2
        means = weights @ (seen * level) / certainty
        misfit = np.sum(weights * (seen - np.outer(means, level)) ** 2, axis=1)
        log_odds = (np.log(weights).sum(axis=1) - np.log(certainty) - misfit) / 2 - _DRIFTS / _USUAL_DRIFT
        fits.append((log_odds, means, certainty))
    log_odds, means, certainty = np.concatenate(fits, axis=1)
    chances = np.exp(log_odds - log_odds.max())
    chances /= chances.sum()
    mean = float(chances @ means)
    cases = np.array([(drift, memory_s) for memory_s in _MEMORIES_S for drift in _DRIFTS])
    return Wandering(mean, math.sqrt(chances @ (1 / certainty + (means - mean) ** 2)), cases, chances)


def estimate_drift(trials: Sequence[Observation], workload: str, scale: float) -> float | None:
    """The root of the posterior's mean square, under a random-effects model of the workload's paces.

    None for trials that were stored without paces, which so keep the range that they were stored with.
    """
    if not any(trial.paces or trial.answered_rps for trial in trials):
        return None
    # In a backlog even the quickest requests wait, which is no slowness of the host's.
    trials = [t for t in trials if (p := t.paces.get(workload)) and (p.idle or not (t.full or t.abandoned))]
    # Paces that hold no waiting at all come first, however light the load that they were taken at.
    idle = sum(trial.paces[workload].idle for trial in trials) > 1
    alike = [trial for trial in trials if trial.paces[workload].idle == idle]
    near = [trial for trial in alike if 1 / _NEAR < trial.scale / scale < _NEAR]
    near = near if len(near) > 1 else alike
    means_ms = np.array([trial.paces[workload].mean_ms for trial in near])
    errors = np.array([trial.paces[workload].error for trial in near])
    paces = np.log(means_ms)
    if near and not idle:
        # A queue magnifies a change of speed by 1 / (1 - utilisation), as it does the latency itself.
        spare = min(trial.paces[workload].mean_ms for trial in trials) / means_ms
        paces, errors = -spare, errors * spare
    paces -= paces.mean() if near else 0
    loads = (_IDLE_POWER if idle else _BUSY_POWER) * np.log([trial.scale / scale for trial in near])
    noise = errors**2 + _RESOLUTION**2
    log_odds = -_DRIFTS / _USUAL_DRIFT
    for at, drift in enumerate(_DRIFTS if near else ()):
        covariance = np.diag(noise + drift**2) + np.outer(loads, loads) + 1
        log_odds[at] -= (np.linalg.slogdet(covariance)[1] + paces @ np.linalg.solve(covariance, paces)) / 2
    return float(np.sqrt(np.average(_DRIFTS**2, weights=np.exp(log_odds - log_odds.max()))))


def widened(low: float, middle: float, high: float, drift: float) -> tuple[float, float]:
    down = math.hypot(math.log(middle / low), _REACH_DOWN * drift)
    up = math.hypot(math.log(high / middle), _REACH_UP * drift)
    return middle * math.exp(-down), middle * math.exp(up)


def queue_range(scale: float, error: float, drift: float) -> tuple[float, float]:
    """Of an estimate whose `error` holds the drift that was seen, but not the slow spells that were not."""
    reach = DEVIATIONS * error
    return scale * math.exp(-math.hypot(reach, _UNSEEN * drift)), scale * math.exp(reach)


def between_searches(found: Capacity) -> tuple[float, float]:
    """How far down and up a second search may come out by chance, in logarithms.

    Both searches miss the slow spells alike, so that part of the range does not tell them apart. What is left
    still holds every repeat.
    """
    rps, drift = found.rps or 0, found.drift or 0
    down = math.log(rps / found.low_rps) if found.low_rps else math.inf
    up = math.log(found.high_rps / rps) if found.high_rps else math.inf
    reaches = (_REACH_DOWN, _REACH_UP, _SCATTER) if found.method == "misses" else (_UNSEEN, 0, 0)
    unseen_down, unseen_up, scatter = ((reach * drift) ** 2 for reach in reaches)
    own_down, own_up = max(0.0, down**2 - unseen_down), max(0.0, up**2 - unseen_up)
    repeats = [math.log(each / rps) if each else -math.inf for each in (rps, *found.repeats_rps)]
    return max(math.sqrt(own_down + scatter), -min(repeats)), max(math.sqrt(own_up + scatter), *repeats)
