"""The capacity of a queue with the service times that the trials showed.

A P99 is set by a few bursts, so a count of misses is mostly luck. The service times of all requests, at any
load, give the tail of the wait far more exactly: it falls exponentially, at Cramér and Lundberg's rate.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from migload.common.arrays import Floats
from migload.studies.capacity.drift import Wandering, wandering
from migload.studies.trial import STEPS_IN_A_DOUBLING, BoundCheck, Observation, ServiceTimes

# Service times may follow the load, so only trials within this factor of the capacity count.
_NEAR = 1.65
# This share of their time must show one kind of queue, in at least this many requests.
_AGREEING, _FEWEST = 0.85, 500
# In a queue that is less used, or a bound that service times alone miss, the tail is not the wait's.
_LEAST_UTILISATION, _OWN_MISSES = 0.3, 1 / 3
# In mean service times. The chance of a shorter wait than one does not yet fall exponentially.
_LEAST_LIMIT = 2
# The formula's own error, and what several servers or instances each add to it.
_ERROR, _ERROR_OF_SEVERAL = 0.01, 0.015
# Rates at which the tail may fall, over the length of the bound, and how long a backlog may take to build.
_DECAYS = np.geomspace(0.05, 60, 120)
_BUILD_UPS = np.geomspace(1 / 16, 4, 19)[:, None]
_LARGEST_EXPONENT = 50
# A greater step in the speed between lighter and heavier trials is put down to the load, and not to drift.
_STEP = 0.1
_UNLIKELY_CASE, _NUDGE = 0.002, 0.02
_DRAWS, _UNSEEN_STALLS = 40, 2


class Estimate(NamedTuple):
    scale: float
    error: float
    """The standard deviation of its logarithm."""
    drift: float


class _Shown(NamedTuple):
    """A trial's service times, and where it stands in the search."""

    trial: Observation
    service: ServiceTimes
    end_s: float

    @property
    def requests(self) -> int:
        return sum(self.service.spread.values())

    @property
    def mean_ms(self) -> float:
        return float(np.mean(self.service.means_ms))


@dataclass(frozen=True)
class _Queue:
    servers: int
    instances: int
    times_ms: Floats
    counts: Floats
    """The requests with each of those service times."""

    @property
    def mean_ms(self) -> float:
        return float(np.average(self.times_ms, weights=self.counts))

    @property
    def variance(self) -> float:
        """Of a service time over the mean."""
        return float(np.average((self.times_ms / self.mean_ms - 1) ** 2, weights=self.counts))

    def log_rps(self, limit_ms: float, allowed: float, drift: float = 0, memory_s: float = 1) -> float:
        """Of the rate at which `allowed` of the requests take longer than `limit_ms`.

        Drift lowers the tail's exponent as it does that of a Gaussian queue, where a backlog comes about
        in the likeliest of all lengths of time.
        """
        utilisation, rarity = self._tail(limit_ms)
        if drift:
            spare, memory = 1 - utilisation, 1000 * memory_s / limit_ms
            build_up = _BUILD_UPS / spare
            slow = (drift * utilisation * memory) ** 2 * (build_up / memory + np.expm1(-build_up / memory))
            exponents = (1 + _BUILD_UPS) ** 2 / 4 / (_BUILD_UPS / _DECAYS + slow)
            rarity += exponents.min(axis=0) - _DECAYS
        at = np.interp(-math.log(allowed), np.maximum.accumulate(rarity), np.log(utilisation))
        return float(at) + math.log(self.servers * self.instances * 1000 / self.mean_ms)

    def _tail(self, limit_ms: float) -> tuple[Floats, Floats]:
        """For each of `_DECAYS`: the utilisation, and minus the logarithm of the share over the limit."""
        shares, decay = self.counts / self.counts.sum(), _DECAYS / limit_ms
        growth = np.exp(np.minimum(np.outer(decay, self.times_ms / self.instances), _LARGEST_EXPONENT))
        moment, pace = growth @ shares, decay * self.mean_ms / self.instances
        poisson = pace / (moment - 1)
        waiting = (1 - poisson) / (poisson * (growth @ (shares * self.times_ms)) / self.mean_ms - 1)
        waiting = np.clip(waiting, 1e-30, 1) * _erlang_c(self.instances, poisson) / poisson
        left_ms = limit_ms - self.times_ms
        over = np.where(left_ms > 0, waiting[:, None] * np.exp(-np.outer(decay, np.maximum(left_ms, 0))), 1)
        # Taken in turn, Poisson arrivals reach each server with Erlang's gaps.
        return pace / self.servers / (moment ** (1 / self.servers) - 1), -np.log(over @ shares + 1e-300)


def by_service_times(trials: Sequence[Observation], bound: BoundCheck, near: float) -> Estimate | None:
    """The scale at which `bound` gives out, if the trials around the scale `near` show such a queue."""
    if not (bound.limit_ms and bound.allowed and (shown := _shown(trials, bound.workload, near))):
        return None
    speed = _speed(shown)
    queue = _pooled(shown, math.exp(speed.mean))
    outside_ms, outside_error_ms = _outside_ms(shown, queue)
    limit_ms, allowed, count = bound.limit_ms - outside_ms, bound.allowed, queue.counts.sum()
    too_slow = queue.counts[queue.times_ms >= limit_ms].sum()
    if limit_ms < _LEAST_LIMIT * queue.mean_ms or too_slow > _OWN_MISSES * allowed * count:
        return None
    likely = speed.chances > _UNLIKELY_CASE
    cases, chances = speed.cases[likely], speed.chances[likely] / speed.chances[likely].sum()
    logs = np.array([queue.log_rps(limit_ms, allowed, *case) for case in cases])
    rps = math.exp(middle := float(chances @ logs))
    if rps * queue.mean_ms / 1000 < _LEAST_UTILISATION * queue.servers * queue.instances:
        return None
    # A slower server also has less of its bound left, which magnifies the change.
    tighter = queue.log_rps(limit_ms * math.exp(-_NUDGE), allowed, *cases[np.argmax(chances)])
    leverage = (logs[np.argmax(chances)] - tighter) / _NUDGE
    variances = (
        chances @ (logs - middle) ** 2,
        (1 + leverage) ** 2 * max(0.0, speed.error**2 - queue.variance / count),
        _luck(queue, limit_ms, allowed),
        (leverage * outside_error_ms / limit_ms) ** 2,
        _ERROR**2 + _ERROR_OF_SEVERAL**2 * ((queue.servers > 1) + (queue.instances > 1)),
    )
    return Estimate(rps / shown[0].service.rps * shown[0].trial.scale, math.sqrt(sum(variances)), speed.drift)


def _shown(trials: Sequence[Observation], workload: str, near: float) -> list[_Shown]:
    """The trials around `near`, or none if they do not agree on one queue."""
    ends_s = accumulate(max(trial.cost_s, trial.duration_s) for trial in trials)
    close = [(t, end) for t, end in zip(trials, ends_s, strict=True) if 1 / _NEAR < t.scale / near < _NEAR]
    shown = [_Shown(t, t.services[workload], end_s) for t, end_s in close if workload in t.services]
    if not shown:
        return []
    instances = max(shown, key=lambda each: each.requests).service.instances
    shown = [each for each in shown if each.service.instances == instances]
    agreeing = sum(each.trial.duration_s for each in shown) / sum(t.duration_s for t, _ in close)
    enough = agreeing > _AGREEING and sum(each.requests for each in shown) >= _FEWEST
    return shown if enough and not _slows_with_load(shown) else []


def _slows_with_load(shown: Sequence[_Shown]) -> bool:
    """Above some rate, every trial was clearly slower than all below it."""
    ordered = sorted(shown, key=lambda each: each.trial.scale)
    logs = np.log([each.mean_ms for each in ordered])
    luck = np.sqrt(_pooled(shown).variance / np.array([each.requests for each in ordered]))
    return any(min((logs - luck)[at:]) - max((logs + luck)[:at]) > _STEP for at in range(1, len(logs)))


def _speed(shown: Sequence[_Shown]) -> Wandering:
    parts = [
        (each.end_s - each.trial.duration_s * (1 - (at + 0.5) / count), mean_ms, each.requests / count)
        for each in shown
        if (count := len(each.service.means_ms))
        for at, mean_ms in enumerate(each.service.means_ms)
    ]
    at_s, means_ms, sizes = np.array(parts).T
    noise = _pooled(shown).variance / sizes
    return wandering(at_s, np.log(means_ms) + noise / 2, noise)


def _pooled(shown: Sequence[_Shown], mean_ms: float = 1) -> _Queue:
    spread = sum((Counter(each.service.spread) for each in shown), Counter[int]())
    steps, counts = np.array(sorted(spread.items()), float).T
    times = 2 ** (steps / STEPS_IN_A_DOUBLING)
    times_ms = times * mean_ms / np.average(times, weights=counts)
    return _Queue(shown[0].service.servers, shown[0].service.instances, times_ms, counts)


def _outside_ms(shown: Sequence[_Shown], queue: _Queue) -> tuple[float, float]:
    """The part of a latency that holds no other request up, as on the network, and its standard error."""
    weights = [each.service.idle * each.requests / (each.service.idle + each.requests) for each in shown]
    if not any(weights):
        return 0.0, 0.0
    outside_ms = float(np.average([each.service.idle_ms - each.mean_ms for each in shown], weights=weights))
    return outside_ms, queue.mean_ms * math.sqrt(queue.variance / sum(weights))


def _luck(queue: _Queue, limit_ms: float, allowed: float) -> float:
    """The variance that comes of the sample of service times, by the Bayesian bootstrap."""
    # A rare stall weighs much, and is more often undercounted than not.
    counts = queue.counts + _UNSEEN_STALLS * (queue.times_ms == queue.times_ms.max())
    draws = np.random.default_rng(0).gamma(counts, size=(_DRAWS, len(counts)))
    logs = np.array([replace(queue, counts=draw).log_rps(limit_ms, allowed) for draw in draws])
    return float(np.mean((logs - queue.log_rps(limit_ms, allowed)) ** 2))


def _erlang_c(instances: int, utilisation: Floats) -> Floats:
    """The chance of finding every instance busy."""
    blocked = np.ones_like(utilisation)
    for count in range(1, instances + 1):
        blocked = instances * utilisation * blocked / (count + instances * utilisation * blocked)
    return np.asarray(blocked / (1 - utilisation * (1 - blocked)))
