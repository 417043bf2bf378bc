"""A stretch of some workloads' traffic: all of it, or the random share of it that one slice sees."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.inputs.asks import asks_of
from migload.load.schedules.replay import Replay
from migload.load.schedules.rows import logged_arrivals
from migload.load.schedules.schedule import arrival_times, mean_rate
from migload.scenario.arrivals import Arrivals
from migload.scenario.workload import Workload
from migload.simulation.chains import Schedule
from migload.simulation.refusals import check_request_count
from migload.simulation.seam import Column, Setting

# A sample of shaped traffic joins runs with different seeds, until it has this many requests or runs.
_BASE_REQUESTS = 300_000
_BASE_RUNS = 100
# A short log may repeat within a run.
_LAPS_A_RUN = 1000


@dataclass(frozen=True, eq=False)
class Stretch:
    start_s: float | None
    """None for traffic with no trace, which is played as it is written."""
    length_s: float
    workloads: Sequence[Workload | None]
    """Each plays only this stretch, with the load of its chain. None for one that sends nothing in it."""
    seed: int
    logs: Mapping[str, Workload] = field(default_factory=dict)
    """By name, those whose requests have the lengths of this stretch's rows, however they are scaled."""

    def served_by(self, setting: Setting) -> Setting:
        """With its workloads as the numbers of this stretch's schedules count their requests."""
        if not self.logs:
            return setting
        workloads = [self.logs.get(workload.name, workload) for workload in setting.model.workloads]
        return replace(setting, model=replace(setting.model, workloads=workloads))

    @cached_property
    def rates(self) -> tuple[float, ...]:
        return tuple((w.rate or mean_rate(w, self.length_s)) if w else 0.0 for w in self._played)

    @property
    def rate(self) -> float:
        return sum(self.rates)

    @property
    def shaped(self) -> bool:
        """Whether the rate varies."""
        return any(a.bursts or a.daily or a.stages or a.trace for a in self._arrivals)

    def scaled(self, factor: float) -> Self:
        return (
            self if factor == 1 else replace(self, workloads=[w and w.scaled(factor) for w in self.workloads])
        )

    def whole(self, count: float, seed: int) -> tuple[list[Schedule], float]:
        """About `count` requests, as live runs would schedule them from `seed` on, and their time."""
        length_s, runs = count / self.rate, 1
        if self.shaped:
            length_s, runs = self.length_s, min(_BASE_RUNS, math.ceil(count / (self.rate * self.length_s)))
        check_request_count(self.rate * length_s)

        def schedule(workload: Workload | None, rows: int) -> Schedule:
            if not workload:
                return Schedule(np.empty(0))
            times_s, numbers = [], []
            for run in range(runs):
                keys: dict[str, Any] = {"seed": seed + run, "warmup_s": 0, "duration_s": length_s}
                at_ns, own = (
                    logged_arrivals(workload, **keys) if rows else (arrival_times(workload, **keys), 0)
                )
                times_s.append(at_ns / NS_PER_S + run * length_s)
                numbers.append(_later(own, run * rows * _LAPS_A_RUN))
            return Schedule(np.concatenate(times_s), np.concatenate(numbers) if rows else None)

        return list(map(schedule, self._played, self._rows)), runs * length_s

    def sample(self, rate: float, count: int) -> list[Schedule]:
        """About `count` requests at `rate`. Every rate has the same random numbers, so a search is smooth."""
        if self.poisson:
            shares = tuple(own / self.rate for own in self.rates)
            return [own._replace(at_s=own.at_s / rate) for own in _unit_poisson(shares, count, self.seed)]
        (base, period_s), share = self._base, rate / self.rate
        total = max(1, sum(len(own.at_s) for own in base))
        if share >= 1:
            # Whole runs or passes, so that no part of a day or a trace counts more than another.
            until_s = self.length_s * math.ceil(period_s * count / total / self.length_s)
            return [_faster(own, until_s, share) for own in base]
        passes = max(1, round(count / (share * total)))
        return [
            _thinned(own, period_s, passes, share, self.seed + at, rows * _LAPS_A_RUN * _BASE_RUNS)
            for at, (own, rows) in enumerate(zip(base, self._rows, strict=True))
        ]

    @cached_property
    def _rows(self) -> list[int]:
        """For each workload, how many rows give it its lengths here, if any do."""
        logs = (workload and self.logs.get(workload.name) for workload in self.workloads)
        return [asks_of(log, self.seed).count if log else 0 for log in logs]

    @cached_property
    def _played(self) -> list[Workload | None]:
        return [workload and _as_poisson(workload, self.length_s) for workload in self.workloads]

    @property
    def _arrivals(self) -> list[Arrivals]:
        return [workload.arrivals for workload in self._played if workload]

    @cached_property
    def poisson(self) -> bool:
        return all(arrivals == Arrivals() for arrivals in self._arrivals)

    @cached_property
    def _base(self) -> tuple[list[Schedule], float]:
        return self.whole(_BASE_REQUESTS, self.seed)


def at_rate(workload: Workload, rate: float) -> Workload:
    arrivals = Arrivals(process=workload.arrivals.process, gamma=workload.arrivals.gamma)
    return workload.model_copy(update={"rate": float(f"{rate:.9g}"), "arrivals": arrivals})


def _as_poisson(workload: Workload, length_s: float) -> Workload:
    """A series that stays level for the whole stretch is steady traffic, which is far cheaper to sample."""
    trace = workload.arrivals.trace
    if not trace or trace.spread is False or (replay := Replay(workload)).is_log:
        return workload
    rates = replay.curve.rates
    lasts = replay.repeats or replay.length_s >= length_s * (1 - 1e-6)
    return at_rate(workload, rates.max()) if lasts and np.ptp(rates) <= 1e-3 * rates.max() else workload


def _faster(base: Schedule, until_s: float, speed: float) -> Schedule:
    rows = slice(np.searchsorted(base.at_s, until_s))
    return Schedule(base.at_s[rows] / speed, None if base.numbers is None else base.numbers[rows])


def _thinned(base: Schedule, period_s: float, passes: int, share: float, seed: int, lap: int) -> Schedule:
    """The numbers of a log's rows are `lap` higher in each pass."""
    span = passes * len(base.at_s)
    gaps = _exponentials(1 << int(1.1 * share * span + 1000).bit_length(), seed)
    picks = np.cumsum(1 + (gaps / -np.log1p(-share)).astype(np.int64)) - 1
    laps, rows = np.divmod(picks[: np.searchsorted(picks, span)], max(1, len(base.at_s)))
    numbers = rows if base.numbers is None else _later(base.numbers[rows], laps * lap)
    return Schedule(base.at_s[rows] + laps * period_s, numbers)


def _later(numbers: Column, by: Column) -> NDArray[Any]:
    """The same rows in later laps, whose prompts are new to a cache. Those below 0 are new each time."""
    return np.asarray(numbers + by * (numbers >= 0))


@lru_cache(maxsize=8)
def _exponentials(count: int, seed: int) -> Floats:
    return np.random.default_rng([seed, count]).exponential(size=count)


@lru_cache(maxsize=8)
def _unit_poisson(shares: tuple[float, ...], count: int, seed: int) -> list[Schedule]:
    """One request a second, shared out in these proportions."""
    at_s, random = np.cumsum(_exponentials(count, seed)), np.random.default_rng([seed, 1])
    at_s *= count / at_s[-1]
    owners = random.choice(len(shares), count, p=shares)
    numbers = random.integers(1 << 30, size=count, dtype=np.int32)
    return [Schedule(at_s[owners == at], numbers[owners == at]) for at in range(len(shares))]
