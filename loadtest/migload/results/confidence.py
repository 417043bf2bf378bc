"""How sure a verdict is, given that a queue misses its bound in bursts.

Batch means give the design effect: how many requests tell as much as one independent request would.
The counts are divided by it. The interval is that of their beta posterior, widened to hold the exact
binomial one.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from migload.common.distributions import beta_cdf, beta_quantile
from migload.results.records import Mask
from migload.results.summary import Interval, MlperfRule

RISK = 0.025
"""The chance, at each end, that the truth lies outside an interval."""

_MLPERF_RISK = 0.01
_BATCHES = 20
_PRIOR = 1 / 3
# How much longer a run could be, in multiples of itself. Each is 10% more than the one before.
_EXTRAS = np.geomspace(0.1, 1e7, 193).tolist()
# A request that took less than this share of the bound says nothing about how misses would cluster.
_NEAR_MISS = 0.25


@dataclass(frozen=True)
class Assessment:
    attainment: float | None
    interval: Interval | None
    met: bool
    conclusive: bool
    more_factor: float | None
    """About how much more to run, as a multiple of this run. Infinite if no length would decide."""


UNASSESSED = Assessment(None, None, met=False, conclusive=False, more_factor=None)


def assess(
    hits: Mask,
    target: float,
    *,
    looks: int = 1,
    backlog: NDArray[Any] | None = None,
    limit_ns: float | None = None,
    sessions: NDArray[Any] | None = None,
) -> Assessment:
    """Whether `target` of the requests hit, from their outcomes in schedule order.

    A run may have too few misses to show how they cluster. Its slowest requests stand in
    for them, given their latencies as `backlog` and the bound as `limit_ns`.
    """
    total = len(hits)
    if total == 0:
        return UNASSESSED
    misses = total - int(np.count_nonzero(hits))
    attainment = (total - misses) / total
    met = attainment >= target
    effect = design_effect(~hits, sessions)
    if met and backlog is not None:
        effect = max(effect, design_effect(near_misses(hits, target, backlog, limit_ns or 0), sessions))

    interval = _share_interval(total - misses, total, effect, RISK / looks)
    count, share = (total - misses, target) if met else (misses, 1 - target)

    def decides(length: float) -> bool:
        return _exceeds(count * length, total * length, effect, RISK / looks, share)

    if decides(1):
        return Assessment(attainment, interval, met, conclusive=True, more_factor=None)
    enough = bisect_left(_EXTRAS, True, key=lambda extra: decides(1 + extra))
    return Assessment(attainment, interval, met, conclusive=False, more_factor=[*_EXTRAS, math.inf][enough])


def percentile_intervals(
    values: NDArray[Any], percentiles: Sequence[float], sessions: NDArray[Any] | None = None
) -> list[tuple[float | None, float | None]]:
    """An interval for each percentile of `values`, which are in schedule order.

    It holds every value at which `assess` could not tell whether the percentile lies above or
    below (Woodruff's method). An end is None where the run is too short to bound it.
    """
    if len(values) == 0:
        return [(None, None) for _ in percentiles]
    ordered = np.sort(values)
    return [_percentile_interval(values, ordered, percentile / 100, sessions) for percentile in percentiles]


def mlperf_rule(misses: int, total: int, target: float) -> MlperfRule:
    """Pass once so few misses would have a chance of at most 1% were `target` only just met."""

    def enough(count: int) -> bool:
        return count > misses and beta_cdf(count - misses, misses + 1, target) <= _MLPERF_RISK

    ample = math.ceil(10 * (misses + 1) / max(1 - target, 1e-12))
    needed = bisect_left(range(ample), True, key=enough)
    return MlperfRule(passed=total >= needed, requests_needed=needed)


def near_misses(hits: Mask, target: float, values_ns: NDArray[Any], limit_ns: float) -> Mask:
    """The misses and the slowest hits: five times as many as `target` allows, to show a pattern."""
    share = max(1 - 5 * (1 - target), min(target, 0.5))
    return ~hits | (values_ns > max(float(np.quantile(values_ns, share)), _NEAR_MISS * limit_ns))


def design_effect(flags: Mask, sessions: NDArray[Any] | None = None) -> float:
    """The variance of the share of `flags`, over what it would be were they independent. At least 1.

    The turns of one session go together too, however far apart they are.
    """
    total, flagged = len(flags), int(np.count_nonzero(flags))
    if flagged in (0, total):
        return 1.0
    share = flagged / total
    batches = np.array_split(flags, min(_BATCHES, total))
    excess = np.array([np.count_nonzero(batch) - share * len(batch) for batch in batches])
    variance = float(excess @ excess) * len(batches) / (len(batches) - 1)
    if sessions is not None:
        excess = np.bincount(np.unique(sessions, return_inverse=True)[1], flags - share)
        variance = max(variance, float(excess @ excess))
    return max(1.0, variance / (total * share * (1 - share)))


def _share_interval(count: float, total: float, effect: float, risk: float) -> Interval:
    def lowest(count: float) -> float:
        return min((beta_quantile(*shape, risk) for shape in _shapes(count, total, effect)), default=0.0)

    return lowest(count), 1 - lowest(total - count)


def _exceeds(count: float, total: float, effect: float, risk: float, share: float) -> bool:
    """Whether `_share_interval` lies above `share`, which is quicker to tell than the interval."""
    return count > 0 and all(beta_cdf(*shape, share) < risk for shape in _shapes(count, total, effect))


def _shapes(count: float, total: float, effect: float) -> list[tuple[float, float]]:
    """Of the two beta distributions that bound a share from below."""
    rest = total - count
    return [(count / effect + _PRIOR, rest / effect + _PRIOR), (count, rest + 1)] if count else []


def _percentile_interval(
    values: NDArray[Any], ordered: NDArray[Any], share: float, sessions: NDArray[Any] | None
) -> tuple[float | None, float | None]:
    total = len(values)
    effect = design_effect(values > ordered[int(share * (total - 1))], sessions)
    counts = range(total + 1)
    first = bisect_left(counts, True, key=lambda n: not _exceeds(total - n, total, effect, RISK, 1 - share))
    past = bisect_left(counts, True, key=lambda n: _exceeds(n, total, effect, RISK, share))
    return (float(ordered[first - 1]) if first else None, float(ordered[past - 1]) if past <= total else None)
