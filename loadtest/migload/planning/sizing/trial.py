"""One setting on one slice, under a share of one stretch of its pool's traffic."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from migload.planning.demand.stretch import Stretch
from migload.planning.demand.tokens import filling_s, mean_turns
from migload.results.verdict import attainment
from migload.scenario.slo import Bound
from migload.simulation.cohort import SimulatedFlow
from migload.simulation.luck import Luck
from migload.simulation.play import Played, SimulatedFleet
from migload.simulation.seam import Setting, SimulatedServer

# As shares of a rate: how well it is searched for, and how far a secant is trusted.
_PRECISION = 0.001
_NEAR = 0.02
_MOST_SECANTS = 8
_RISES = (1.01, 1.05, 1.2, 1.5)
# The records' clock ends a few times later.
_LONGEST_SAMPLE_S = 2e9
# A sample lasts this many times as long as its slice takes to fill.
_FILLINGS = 4


class Attained(NamedTuple):
    workload: str
    bound: Bound
    share: float


class StretchTrial:
    def __init__(self, setting: Setting, stretch: Stretch, limits: Sequence[Sequence[Bound]]) -> None:
        """`limits` are the bounds of each of its model's workloads."""
        self.stretch, self._limits, self.ceiling_rps = stretch, limits, ceiling_of(setting, stretch)
        self._setting = stretch.served_by(setting)
        self._workloads = self._setting.model.workloads

    def highest_rate(self, count: int, guess: float, low: float, high: float) -> float:
        """0 if it holds none between those. A queue's tail is exponential, so a few secants find it."""
        top = min(high, self._setting.most_load * self.ceiling_rps)
        rate, high, held = min(guess, top), top * (1 + _PRECISION / 2), 0.0
        tried: list[tuple[float, float]] = []
        while low <= top and high > self._least_rps(count) and (high - low > _PRECISION * high or not tried):
            if (excess := self._excess(rate, count)) > 0:
                high = rate
            else:
                low = held = rate
            aim = math.nan if tried else rate * (1 + _NEAR / 2 * (-1 if excess > 0 else 1))
            for before, was in tried[-1:] if len(tried) < _MOST_SECANTS else ():
                if (slope := (excess - was) / (rate - before)) > 0:
                    aim = rate - excess / slope
                if held <= aim <= held * (1 + _PRECISION) and abs(rate - before) < _NEAR * rate:
                    return held
            tried.append((rate, excess))
            aim = min(aim * (1 - _PRECISION / 2), top)
            rate = aim if low < aim < high else (low + high) / 2
        return held

    def holds(self, rate: float, count: int) -> bool:
        return rate <= self._setting.most_load * self.ceiling_rps and self._excess(rate, count) <= 0

    def tightest(self, rate: float, count: int) -> Bound:
        """The first bound to be missed from this rate on."""
        for more in _RISES:
            worst = max(self._attained(more * rate, count), key=lambda own: _misses(own, count))
            if _misses(worst, count) > 0:
                break
        return worst.bound

    def lone_miss(self, count: int) -> Attained | None:
        """A bound that it misses even with hardly any traffic."""
        seen = self._attained(self._least_rps(count), count)
        return next((own for own in seen if own.share < with_margin(own.bound).target), None)

    def play(self, rate: float, count: int) -> Played:
        """`count` is of requests, or more where the slice takes long to fill."""
        filled = 1 << math.ceil(_FILLINGS * self._filling_s * self.ceiling_rps).bit_length()
        arrivals = max(filled, round(count / mean_turns(self._workloads, self.stretch.seed)))
        schedules = zip(self._workloads, self.stretch.sample(rate, arrivals), strict=True)
        return self._fleet.play({workload.name: own for workload, own in schedules}, 0, Luck())

    def _least_rps(self, count: int) -> float:
        return max(_PRECISION * self.ceiling_rps, count / _LONGEST_SAMPLE_S)

    def _excess(self, rate: float, count: int) -> float:
        return max(_misses(own, count) for own in self._attained(rate, count))

    def _attained(self, rate: float, count: int) -> Iterator[Attained]:
        for workload, own, bounds in zip(
            self._workloads, self.play(rate, count).own, self._limits, strict=True
        ):
            filled = own.between(self._filling_s, 4 * _LONGEST_SAMPLE_S) if self._filling_s else own
            yield from (Attained(workload.name, bound, attainment(filled, bound)) for bound in bounds)

    @cached_property
    def _filling_s(self) -> float:
        return filling_s(self._setting)

    @cached_property
    def _fleet(self) -> SimulatedFleet:
        """Each step of a chain gets the first step's arrivals. No capacity comes from cancelled requests."""
        flows, timeout_s = (
            [SimulatedFlow(w, [0]) for w in self._workloads],
            self._setting.model.scenario.timeout,
        )
        return SimulatedFleet(flows, [SimulatedServer(self._setting)], timeout_s, cancels=False)


def _misses(own: Attained, count: int) -> float:
    """The logarithm of its misses over those allowed, so it keeps its margin at 0 and under."""
    return math.log((count * (1 - own.share) + 1) / (count * (1 - with_margin(own.bound).target) + 1))


@lru_cache(maxsize=64)
def ceiling_of(setting: Setting, stretch: Stretch) -> float:
    """A token server's takes longer to find than a short sample takes to play."""
    return stretch.served_by(setting).ceiling_rps(stretch.rates)


def with_margin(bound: Bound) -> Bound:
    """It allows a quarter of a tail's misses, and up to nine tenths of a median's."""
    misses = 1 - bound.target
    return bound._replace(percentile=100 * (1 - misses * min(0.9, 0.25 + 1.3 * misses)))
