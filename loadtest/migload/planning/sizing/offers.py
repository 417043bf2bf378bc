"""A pool's best setting on a slice, and the rate that it sustains within the pool's bounds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from migload.planning.demand.pool import Pool
from migload.planning.demand.stretch import Stretch
from migload.planning.problem import Problem
from migload.profiles.curves import Site
from migload.results.verdict import attainment
from migload.scenario.slo import LATENCY, Bound, Slo
from migload.simulation.cohort import SimulatedFlow
from migload.simulation.kinds import server_model
from migload.simulation.luck import SLOW_END, Luck
from migload.simulation.play import SimulatedFleet
from migload.simulation.seam import Setting, SimulatedServer

# Settings are compared on a short sample, and the winner's capacity comes from a long one.
_SCREEN_REQUESTS = 60_000
_FINAL_REQUESTS = 500_000
# No sample is long enough to judge a queue that is nearer to saturation.
_MOST_LOAD = 0.99
# A later setting takes more of its slice, so it must add this much capacity.
_WORTHWHILE = 1.003
# As shares of a rate: how well it is searched for, and how far a secant is trusted.
_PRECISION = 0.001
_NEAR = 0.02
_MOST_SECANTS = 8
# The records' clock ends a few times later.
_LONGEST_SAMPLE_S = 2e9


@dataclass(frozen=True, eq=False)
class Offer:
    pool: Pool
    setting: Setting
    slow: Setting
    """The same at the slow end of its range of speeds, for which it is sized."""
    capacity_rps: float
    """The setting's ceiling, until `by_simulation` replaces it with the rate within the bounds."""
    rough_rps: float | None = None
    """The rate within the bounds, by the short sample."""

    @property
    def site(self) -> Site:
        return self.setting.model.site

    @property
    def idle_w(self) -> float:
        return self.setting.idle_w

    @property
    def added_w(self) -> float:
        return self.setting.added_w

    @cached_property
    def limits(self) -> list[list[Bound]]:
        return limits_of(self.pool, self.setting.model.scenario.timeout)

    def excess(self, rate: float, stretches: Sequence[Stretch], count: int) -> float:
        """The logarithm of its misses over those allowed, so it keeps its margins at 0 and under.

        It gets `rate` of the first stretch, and the same share of the others.
        """
        names, worst = [workload.name for workload in self.pool.workloads], -math.inf
        for stretch in stretches:
            schedules = stretch.sample(rate * (stretch.rate / stretches[0].rate), count)
            played = self._fleet.play(dict(zip(names, schedules, strict=True)), 0, Luck())
            for records, bounds in zip(played.own, self.limits, strict=True):
                for bound in map(with_margin, bounds):
                    misses, allowed = count * (1 - attainment(records, bound)), count * (1 - bound.target)
                    worst = max(worst, math.log((misses + 1) / (allowed + 1)))
            if worst > 0:
                break
        return worst

    def highest_rate(self, stretches: Sequence[Stretch], count: int, guess: float, low: float = 0) -> float:
        """0 if it holds none from `low` on. A queue's tail is exponential, so a few secants find it."""
        top = _MOST_LOAD * self.slow.ceiling_rps(stretches[0].rates)
        rate, high, held, tried = (
            min(guess, top),
            top * (1 + _PRECISION / 2),
            0.0,
            list[tuple[float, float]](),
        )
        while high - low > _PRECISION * high and high > max(_PRECISION * top, count / _LONGEST_SAMPLE_S):
            if (excess := self.excess(rate, stretches, count)) > 0:
                high = rate
            else:
                low = held = rate
            aim = math.nan if tried else rate * (1 - math.copysign(_NEAR / 2, excess or -1))
            if (
                0 < len(tried) < _MOST_SECANTS
                and (slope := (excess - tried[-1][1]) / (rate - tried[-1][0])) > 0
            ):
                aim = rate - excess / slope
                if held <= aim <= held * (1 + _PRECISION) and abs(rate - tried[-1][0]) < _NEAR * rate:
                    break
            tried.append((rate, excess))
            aim = min(aim * (1 - _PRECISION / 2), top)
            rate = aim if low < aim < high else (low + high) / 2
        return held

    def deciding_stretch(self, stretches: Sequence[Stretch]) -> Stretch:
        """The one of which this slice can take the smallest share."""

        def share(part: Stretch) -> float:
            return self.highest_rate([part], _SCREEN_REQUESTS, self.capacity_rps) / part.rate

        return min(stretches, key=share) if stretches[1:] else stretches[0]

    @cached_property
    def _fleet(self) -> SimulatedFleet:
        """Each step of a chain gets the first step's arrivals. No capacity comes from cancelled requests."""
        flows = [SimulatedFlow(workload, [0]) for workload in self.pool.workloads]
        return SimulatedFleet(
            flows, [SimulatedServer(self.slow)], self.setting.model.scenario.timeout, cancels=False
        )


def limits_of(pool: Pool, timeout_s: float) -> list[list[Bound]]:
    """For each workload: its bounds, and its limit on failures as one more, unless they imply it."""
    limits = []
    for workload, bounds in zip(pool.workloads, pool.bounds, strict=True):
        answered = Bound(LATENCY, 100 * (workload.slo or Slo()).ok_target, timeout_s)
        own = [bound._replace(limit_s=min(bound.limit_s, timeout_s)) for bound in bounds]
        limits.append(own if any(bound.target >= answered.target for bound in own) else [*own, answered])
    return limits


def offers_on(problem: Problem, pool: Pool, site: Site) -> Iterator[Offer]:
    scenario, profile, _, rules = problem
    loosest_s = max(bound.limit_s for own in limits_of(pool, scenario.timeout) for bound in own)
    model = server_model(scenario, profile, site, pool.workloads)
    for setting in model.settings(loosest_s, rules.max_instances, margin=not rules.latency_share):
        slow = setting.under(Luck(SLOW_END))
        yield Offer(pool, setting, slow, slow.ceiling_rps(pool.stretches[0].rates))


def by_latency_share(offers: Sequence[Offer], within_s: float) -> Offer | None:
    """ParvaGPU's rule: a full server takes less than a share of the SLO, and all its throughput counts."""
    admitted = [offer for offer in offers if offer.slow.loaded_s < within_s]
    return max(admitted, key=lambda offer: offer.capacity_rps, default=None)


def by_simulation(offers: Sequence[Offer], *, rough: bool = False) -> Offer | None:
    """The setting that holds the highest rate with a margin on its bounds. `rough` stops at the screen."""
    best, best_rps, most_rps = None, 0.0, 0.0
    for offer in sorted(offers, key=lambda offer: -offer.capacity_rps):
        later = best and offers.index(offer) > offers.index(best)
        to_beat = best_rps * _WORTHWHILE if later else most_rps / _WORTHWHILE
        if _MOST_LOAD * offer.capacity_rps < to_beat:
            continue
        if rps := offer.highest_rate(offer.pool.stretches, _SCREEN_REQUESTS, to_beat or math.inf, to_beat):
            best, best_rps, most_rps = offer, rps, max(rps, most_rps)
    if best is None or rough:
        return best and replace(best, capacity_rps=best_rps)
    rarest = min(1 - bound.target for own in best.limits for bound in own)
    count = int(np.clip(500 / max(rarest, 1e-9), _FINAL_REQUESTS, 8 * _FINAL_REQUESTS))
    rps = best.highest_rate(best.pool.stretches, count, best_rps)
    return replace(best, capacity_rps=rps, rough_rps=best_rps) if rps else None


def with_margin(bound: Bound) -> Bound:
    """It allows a quarter of a tail's misses, and up to nine tenths of a median's."""
    misses = 1 - bound.target
    return bound._replace(percentile=100 * (1 - misses * min(0.9, 0.25 + 1.3 * misses)))
