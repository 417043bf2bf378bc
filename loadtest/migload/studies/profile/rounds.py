"""One row from the measurements of a point in several rounds."""

from collections.abc import Sequence
from statistics import fmean, geometric_mean, median

import numpy as np

from migload.profiles.rows import ProfileRow

# Drift multiplies these, so their usual value is the geometric mean.
_TIMES = ("latency_ms", "latency_p50_ms", "latency_p99_ms", "throughput", "energy_j_per_sample")
_MEANS = ("latency_std_ms", "batch_overhead_ms", "activity", "power_w", "idle_w")
_MEDIANS = ("transit_ms", "after_idle_ms", "reshape_ms", "at_once")


def pooled(visits: Sequence[ProfileRow]) -> ProfileRow:
    """A round that failed is left out and noted. What once ran out of memory cannot be planned with."""
    good = [visit for visit in visits if visit.status == "ok"]
    if not good or visits[-1].status == "oom":
        return visits[-1]

    def known(column: str) -> list[float]:
        return [value for visit in good if (value := getattr(visit, column)) is not None]

    if good[-1].engine:
        # Its last fit took in every round. vLLM finds a little more or less room at each start.
        means = {column: fmean(known(column)) for column in _MEANS if known(column)}
        return good[-1].model_copy(update=means | {"kv_tokens": min(known("kv_tokens"), default=None)})
    figures: dict[str, object] = {"rounds": len(good), "batches": sum(known("batches")) or None}
    figures |= {column: max(known(column), default=None) for column in ("memory_mib", "latency_max_ms")}
    for columns, centre in ((_TIMES, geometric_mean), (_MEANS, fmean), (_MEDIANS, median)):
        figures |= {column: centre(known(column)) for column in columns if known(column)}
    if len(good) > 1:
        cycles_ms = np.array([(visit.latency_ms or 0) + (visit.batch_overhead_ms or 0) for visit in good])
        # Part of the difference between rounds is the chance of their few batches.
        chances = np.array([(visit.latency_std_ms or 0) ** 2 / (visit.batches or 1) for visit in good])
        variance = np.log(cycles_ms).var(ddof=1) - np.mean(chances / cycles_ms**2)
        figures["drift"] = min(1.0, float(np.sqrt(max(0.0, variance))))
    lost = [f"A round was left out: {visit.note}" for visit in visits if visit.status != "ok"]
    figures["note"] = next(filter(None, [*lost, *(visit.note for visit in good)]), "")
    return good[0].model_copy(update=figures)
