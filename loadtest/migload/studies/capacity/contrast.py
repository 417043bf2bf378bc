"""The figures of a workload alone and in company, and which of them its neighbours have made worse."""

from typing import NamedTuple

from migload.studies.trial import Range, WorkloadPoint, lies_below


class Contrast(NamedTuple):
    """Each pair is the workload alone, and then together with the others."""

    name: str
    ms: tuple[float | None, float | None]
    ranges: tuple[Range | None, Range | None]
    attained: bool = False
    """The ranges are of the share within a bound, and not of the time."""

    @property
    def worse(self) -> bool:
        return lies_below(*self.ranges[:: -1 if self.attained else 1])


def contrast(alone: WorkloadPoint, together: WorkloadPoint) -> Contrast:
    """The first figure that is clearly worse together, those of the SLO first. Failing that, the P99."""
    figures = [
        Contrast(own.name, (own.observed_ms, bound.observed_ms), (own.interval, bound.interval), True)
        for bound in sorted(together.bounds, key=lambda bound: bound.tightness, reverse=True)
        if (own := alone.bound(bound.label))
    ]
    p99 = Contrast("P99", (alone.p99_ms, together.p99_ms), (alone.p99_interval_ms, together.p99_interval_ms))
    p50 = Contrast("P50", (alone.p50_ms, together.p50_ms), (alone.p50_interval_ms, together.p50_interval_ms))
    figures += [p99, p50]
    # Alone, a later step has no end-to-end bound to attain.
    if not together.first_step:
        shares = alone.attainment_interval, together.attainment_interval
        figures.append(Contrast("attainment", (None, None), shares, True))
    return next((figure for figure in figures if figure.worse), p99)
