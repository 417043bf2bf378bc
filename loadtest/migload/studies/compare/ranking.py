"""Repeats into one result, and results into ranks. Pure."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from migload.common.files import Record
from migload.results.summary import BoundResult, Verdict
from migload.studies.capacity.boundary import overloaded_at, sustained
from migload.studies.capacity.document import Capacity
from migload.studies.capacity.drift import between_searches
from migload.studies.capacity.search import Limits, conclude
from migload.studies.compare.document import Criterion, LayoutResult
from migload.studies.trial import Observation, Trial, WorkloadPoint, lies_below

# Two readings of energy that differ by less are within a power meter's own error.
_ENERGY_TOLERANCE = 0.05


def pooled_capacity(repeats: Sequence[Sequence[Observation]], limits: Limits) -> Capacity:
    """The trials of all repeats together. Where the repeats disagree, the 95% range holds them all."""
    trials = [trial for repeat in repeats for trial in repeat]
    pooled = conclude(trials, limits)
    each = [conclude(repeat, limits) for repeat in repeats] if len(repeats) > 1 else []
    low, high = pooled.low_rps or 0, pooled.high_rps or math.inf
    found = [one for one in each if one.rps is not None and one.high_rps is not None]
    # A repeat that only bounds the capacity counts where the others contradict that bound.
    rates = [one.rps or 0 for one in found]
    rates += [one.rps for one in each if one.high_rps is None and one.rps and one.rps > high]
    rates += [one.high_rps for one in each if one.rps is None and one.high_rps and one.high_rps < low]
    if not pooled.rps or all(low <= rps <= high for rps in rates):
        return pooled.model_copy(update={"repeats_rps": rates})
    most = limits.base_rps * sustained(trials, limits.base_rps)
    rps = min(statistics.geometric_mean([rps for rps in rates if rps] or [pooled.rps]), most)
    ceiling = limits.base_rps * overloaded_at(trials)
    figures = {
        "rps": rps,
        "low_rps": min(rps, *rates, *(one.low_rps or 0 for one in found)),
        "high_rps": max(rps, *rates, *(min(one.high_rps or 0, ceiling) for one in found)),
        "scale": rps / limits.base_rps,
        "repeats_rps": rates,
    }
    return next((one for one in (pooled, *each) if one.limit == "slo"), pooled).model_copy(update=figures)


def pooled_points(runs: Sequence[Trial]) -> dict[str, WorkloadPoint]:
    """Each workload over repeats of one run. An invalid repeat is shown only if all were."""
    pooled = {}
    for name in runs[0].workloads:
        valid = [run for run in runs if run.workloads[name].verdict != "invalid"] or runs
        spare: dict[str, float] = defaultdict(float)
        for check in (check for run in valid for check in run.checks if check.workload == name):
            spare[check.label] += check.allowed * check.requests - check.misses
        pooled[name] = _pooled([run.workloads[name] for run in valid], min(spare.values(), default=0) >= 0)
        for bounds in zip(*(run.workloads[name].bounds for run in valid), strict=False):
            pooled[name].bounds.append(_pooled_bound(bounds, spare[bounds[0].label] >= 0))
        if pooled[name].verdict == "met" and all(run.workloads[name].overloaded for run in valid):
            # A queue kept growing, so a longer run would have missed.
            pooled[name].verdict, pooled[name].conclusive = "missed", False
    return pooled


def _pooled(points: Sequence[WorkloadPoint], passed: bool) -> WorkloadPoint:
    verdicts = {point.verdict for point in points}
    verdict: Verdict = points[0].verdict if len(verdicts) == 1 else "met" if passed else "missed"
    scheduled, good = sum(point.scheduled for point in points), sum(point.good for point in points)
    counted = sum(point.counted or point.scheduled for point in points)
    means = ("offered_rps", "goodput_rps", "p50_ms", "p99_ms", "output_tokens_per_s", "chain_goodput_rps")
    groups = ("time_split", "latency_ms", "end_to_end_ms", "end_to_end_ttft_ms", "ttft_ms", "tpot_ms")
    hulls = ("attainment_interval", "p50_interval_ms", "p99_interval_ms")
    return WorkloadPoint(
        verdict=verdict,
        conclusive=len(verdicts) == 1 and any(point.conclusive for point in points),
        scheduled=scheduled,
        good=good,
        attainment=good / counted if counted and points[0].attainment is not None else None,
        first_step=points[0].first_step,
        **{name: _means([getattr(point, name) for point in points]) for name in groups},
        **{name: _mean([getattr(point, name) for point in points]) for name in means},
        **{name: _hull([getattr(point, name) for point in points]) for name in hulls},
    )


def _pooled_bound(repeats: Sequence[BoundResult], passed: bool) -> BoundResult:
    verdicts = {bound.met for bound in repeats}
    figures = {
        "observed_ms": _mean([bound.observed_ms for bound in repeats]),
        "attainment": _mean([bound.attainment for bound in repeats]),
        "interval": _hull([bound.interval for bound in repeats]),
        "met": repeats[0].met if len(verdicts) == 1 else passed,
        "conclusive": len(verdicts) == 1 and any(bound.conclusive for bound in repeats),
    }
    return repeats[0].model_copy(update=figures | {"mlperf": None})


def rank(layouts: Sequence[LayoutResult]) -> list[LayoutResult]:
    """The best first, and in a tie the cheapest. A rank skips only the layouts that are clearly ahead."""
    ordered: list[LayoutResult] = []
    place = 0
    for group, ahead_by in _groups([layout for layout in layouts if layout.workloads], list(_SCORES), None):
        leads = [_leads(ordered, layout) for layout in group]
        place = 1 + max(place, min(map(len, leads), default=0))
        for layout, own in zip(group, leads, strict=True):
            layout.rank, layout.ahead_by = place, ahead_by
            layout.behind, layout.behind_on = next(iter(own.items()), (None, None))
        ordered += sorted(group, key=lambda layout: (layout.price, -(layout.capacity_rps or 0)))
    return ordered + [layout for layout in layouts if not layout.workloads]


def _leads(above: Sequence[LayoutResult], layout: LayoutResult) -> dict[str, Criterion]:
    """Those whose range lies wholly above this layout's: by the earliest criterion, and the nearest first."""
    leads: dict[str, Criterion] = {}
    for criterion, score in _SCORES.items():
        for other in reversed(above):
            if lies_below(score(layout), score(other)):
                leads.setdefault(other.name, criterion)
    return leads


def _groups(
    layouts: list[LayoutResult], criteria: list[Criterion], last_ahead_by: Criterion | None
) -> list[tuple[list[LayoutResult], Criterion | None]]:
    """Groups of tied layouts, each with what puts it ahead of the next.

    Ties do not chain: a group holds the layouts that none of those left is clearly ahead of.
    """
    if not criteria or not layouts:
        return [(layouts, last_ahead_by)]
    left = [(layout, score) for layout in layouts if (score := _SCORES[criteria[0]](layout))]
    if len(left) < len(layouts):
        return _groups(layouts, criteria[1:], last_ahead_by)
    groups = []
    while left:
        bar = max(score for _, score in left)
        level = [layout for layout, score in left if not lies_below(score, bar)]
        left = [(layout, score) for layout, score in left if lies_below(score, bar)]
        groups += _groups(level, criteria[1:], criteria[0] if left else last_ahead_by)
    return groups


def _slos(layout: LayoutResult) -> tuple[float, float]:
    """A narrow miss decides nothing when the search, with far more requests, puts the capacity above it."""
    found = layout.capacity
    refuted = bool(found.rps and found.low_rps and found.scale and found.scale * found.low_rps > found.rps)
    unknown = sum(
        point.verdict == "invalid" or (point.verdict == "missed" and not point.conclusive and refuted)
        for point in layout.workloads.values()
    )
    return layout.slos_met, layout.slos_met + unknown


def capacity_range(layout: LayoutResult) -> tuple[float, float]:
    """The one that ranks it, and that the ranking shows."""
    found = layout.capacity
    if found.rps and found.drift:
        down, up = between_searches(found)
        return found.rps * math.exp(-down), found.rps * math.exp(up)
    return found.low_rps or 0, float("inf") if found.high_rps is None else found.high_rps


def _energy(layout: LayoutResult) -> tuple[float, float] | None:
    if not layout.j_range:
        return None
    return -layout.j_range[1] * (1 + _ENERGY_TOLERANCE / 2), -layout.j_range[0] * (1 - _ENERGY_TOLERANCE / 2)


def _cost(layout: LayoutResult) -> tuple[float, float] | None:
    """Capacities are level by now, so at one price per GPU the cost goes by the GPUs."""
    return (-layout.gpus, -layout.gpus) if layout.gpus else None


# The least and the most that a layout may score, where more is better. None if it was not measured.
_SCORES: dict[Criterion, Callable[[LayoutResult], tuple[float, float] | None]] = {
    "slos": _slos,
    "capacity": capacity_range,
    "energy": _energy,
    "cost": _cost,
}


def _mean(values: Sequence[float | None]) -> Any:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _means(records: Sequence[Record | None]) -> Any:
    known = [dict(record) for record in records if record]
    return {key: _mean([figures[key] for figures in known]) for key in known[0]} if known else None


def _hull(intervals: Sequence[tuple[float | None, float | None] | None]) -> Any:
    known = [interval for interval in intervals if interval]
    if not known:
        return None
    lows, highs = zip(*known, strict=True)
    return None if None in lows else min(lows), None if None in highs else max(highs)
