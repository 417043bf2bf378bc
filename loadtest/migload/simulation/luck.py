"""How a live run may differ from its profile: by the speed that it happens to have, and by stalls."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import NormalDist, fmean
from typing import NamedTuple, Self

import numpy as np

from migload.common.arrays import Floats
from migload.common.distributions import t_quantile
from migload.profiles.rows import CPU, ProfileRow

SLOW_END = 1.96
"""The slow end of a 95% range, in standard deviations."""

ASSUMED_MARGIN = 0.1
"""How much longer batches are taken to be at the slow end, where a profile shows no drift."""

# The rows of one round are timed within seconds. They are taken to share this much of their drift, so that
# more rows tell only a little more of it.
_LIKENESS = 0.75
# Two rounds leave any drift possible. A host is taken to have no more than this, unless it showed more.
_MOST_UNSEEN_DRIFT = 0.3
# Cores share their caches and memory with the host's other users, who come and go more slowly than a profile
# can see. On a virtual machine, runs were up to a quarter slower than a profile of the minutes before.
_UNSEEN_CPU_DRIFT = 0.13
_P99_DEVIATIONS = 2.33
# Shorter stalls came often enough to be in a row's spread.
_SHORTEST_STALL = 0.5
_MOST_STALLS = 100_000


@dataclass(frozen=True)
class Doubt:
    """What a profile leaves open about the next run."""

    scale: float = 0.0
    """Of the logarithm of a run's speed, which follows Student's t with `freedom` degrees."""
    freedom: float = math.inf
    assumed: bool = False
    stall_s: float = 0.0
    """The longest stall in `watched_s` of profiling."""
    watched_s: float = math.inf

    @classmethod
    def of(cls, rows: Iterable[ProfileRow], *, assume: bool = True) -> Self:
        """A drift from a few rounds is itself uncertain, and so is the usual speed."""
        rows = list(dict.fromkeys(rows))
        stall_s = max(map(stall_ms, rows)) / 1000
        watched_s = sum((row.batches or 0) * (row.latency_ms or 0) / row.instances for row in rows) / 1000
        stalls = (stall_s, watched_s) if watched_s else (0.0, math.inf)
        if not (known := [row for row in rows if row.drift is not None]):
            return cls(assume * math.log1p(ASSUMED_MARGIN) / SLOW_END, math.inf, assume, *stalls)
        variance, freedom = drift_of(known) ** 2, math.inf
        if counts := [row.rounds for row in known if row.rounds and row.rounds > 1]:
            # Satterthwaite's rule. Rows that were fitted together have one estimate between them.
            rounds, estimates = fmean(counts), len({row.drift for row in known})
            freedom = (rounds - 1) * estimates / (1 + (estimates - 1) * _LIKENESS**2)
            variance *= 1 + 1 / rounds
        if any(row.gpu_type == CPU and row.origin == "measured" for row in known):
            # That part is no estimate from a few rounds, so the sum is the surer for it.
            total = variance + _UNSEEN_CPU_DRIFT**2
            variance, freedom = total, freedom * (total / variance) ** 2 if variance else math.inf
        return cls(math.sqrt(variance + fmean(map(_mean_error, known))), freedom, False, *stalls)

    def widened(self, deviation: float) -> Self:
        """By an error that is no estimate from a few rounds, so that the sum is the surer for it."""
        scale = math.hypot(self.scale, deviation)
        return replace(
            self, scale=scale, freedom=self.freedom * (scale / self.scale) ** 4 if self.scale else math.inf
        )

    @property
    def steady(self) -> bool:
        return not self.scale and not self.stall_s

    def factor(self, slowness: float) -> float:
        """What multiplies the times in a run that is as rare as this many standard deviations."""
        if not slowness or math.isinf(self.freedom):
            return math.exp(self.scale * slowness)
        widening = t_quantile(self.freedom, NormalDist().cdf(slowness)) / slowness
        return math.exp(slowness * min(self.scale * widening, max(self.scale, _MOST_UNSEEN_DRIFT)))

    def stalls(self, length_s: float, rng: np.random.Generator) -> "Stalls":
        """Those of one run. A stall twice as long is taken to be a quarter as common.

        The profile saw one as long as `stall_s`, so the number to expect in such a time is exponential.
        """
        expected = rng.exponential() * length_s / self.watched_s / _SHORTEST_STALL**2
        count = min(rng.poisson(expected), _MOST_STALLS) if self.stall_s else 0
        lengths_s = _SHORTEST_STALL * self.stall_s * (1 + rng.pareto(2, count))
        return Stalls(np.sort(rng.uniform(0, length_s, count)), lengths_s)


@dataclass(frozen=True, eq=False)
class Stalls:
    """Times in which every server stands still. The simulator runs on a clock that skips them."""

    at_s: Floats = field(default_factory=lambda: np.empty(0))
    """On that clock."""
    lengths_s: Floats = field(default_factory=lambda: np.empty(0))

    def skipped(self, times_s: Floats) -> Floats:
        """Real times, on the servers' clock."""
        if not len(self.at_s):
            return times_s
        lost_s = np.repeat(np.append(0, np.cumsum(self.lengths_s)), 2)[1:-1]
        return np.asarray(times_s - np.interp(times_s, np.repeat(self.at_s, 2) + lost_s, lost_s))

    def restored(self, times_s: Floats) -> Floats:
        """The servers' times, on the real clock."""
        if not len(self.at_s):
            return times_s
        lost_s = np.append(0, np.cumsum(self.lengths_s))
        return np.asarray(times_s + lost_s[np.searchsorted(self.at_s, times_s)])


NO_STALLS = Stalls()


class Luck(NamedTuple):
    """One of the ways in which a run may go."""

    slowness: float = 0.0
    """In standard deviations."""
    repeat: int = 0
    """It seeds the batches' times."""
    shuffle: int = 0
    """It seeds which request has which length and server. With 0, they are a live run's."""
    stalls: Stalls | None = None
    """Those of this run. With None, the profile's stalls stay spread over the times of all batches."""

    @property
    def clock(self) -> Stalls:
        return self.stalls or NO_STALLS


def drift_of(rows: Iterable[ProfileRow]) -> float:
    return math.sqrt(fmean([row.drift**2 for row in rows if row.drift is not None] or [0]))


def _mean_error(row: ProfileRow) -> float:
    """The variance that a row's few batches leave in the logarithm of its time."""
    return ((row.latency_std_ms or 0) / (row.latency_ms or 1)) ** 2 / (row.batches or math.inf)


def stall_ms(row: ProfileRow) -> float:
    """How much longer than usual its longest time was."""
    usual_ms = (row.latency_p50_ms or row.latency_ms or 0) + _P99_DEVIATIONS * (row.latency_std_ms or 0)
    return max(0.0, (row.latency_max_ms or 0) - min(row.latency_p99_ms or usual_ms, usual_ms))
