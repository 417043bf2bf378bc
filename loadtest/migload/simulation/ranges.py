"""How far a live run may lie from a prediction: the spread of many simulated runs, each with its luck."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from migload.common.arrays import Floats
from migload.common.units import NS_PER_MS
from migload.results.chains import WorkloadRecords
from migload.results.confidence import percentile_intervals
from migload.results.figures import percentiles
from migload.results.manifest import PredictedRange
from migload.results.records import Records
from migload.results.verdict import attains
from migload.scenario.slo import CHAIN_METRICS, LATENCY, TOKEN_METRICS
from migload.scenario.workload import Workload
from migload.simulation.luck import NO_STALLS, SLOW_END, Doubt, Luck

LEVELS = {"p50": 50, "p90": 90, "p95": 95, "p99": 99}

# One more run lies between the second lowest and the second highest of these in 76 cases of 80.
_REPEATS = 79
# Past this, only the two ends are played, and a run's chance is estimated from its own requests.
_MOST_REPEATED_REQUESTS = 50_000
_TYPICAL_REPEATS = 5
_OTHERS = (*CHAIN_METRICS, *TOKEN_METRICS)


@dataclass
class Runs:
    """The ways in which a run of some workloads may go. `play` gives the records of one."""

    play: Callable[[Luck], Records]
    workloads: Sequence[Workload]
    window_s: tuple[float, float]
    doubts: Sequence[Doubt]
    """Those of the servers."""
    requests: float
    """In one run, which sets how many can be afforded."""

    def ranges(self) -> dict[str, PredictedRange]:
        """What 95% of them lie within."""
        if self.requests > _MOST_REPEATED_REQUESTS:
            stalls = sorted((luck.clock for luck in self._lucks), key=lambda s: s.lengths_s @ s.lengths_s)
            low = self._figures(self.play(Luck(-SLOW_END, stalls=NO_STALLS)), outwards=-1)
            high = self._figures(self.play(Luck(SLOW_END, stalls=stalls[-2])), outwards=1)
        else:
            # A run in which every request failed has no percentiles, and counts as the slowest.
            ordered = np.fmax.accumulate(np.sort(self._many, axis=0))
            low, high = ordered[1], ordered[-2]
        assumed = any(doubt.assumed for doubt in self.doubts)
        return {w.name: _range(low[at], high[at], assumed=assumed) for at, w in enumerate(self.workloads)}

    def typical(self, usual: Records) -> Records:
        """Of a few runs at the usual speed, the nearest to the middle of all. `usual` is one of no luck."""
        if self.requests > _MOST_REPEATED_REQUESTS:
            return usual
        middle = np.median(np.log(self._many[:, :, :-1]), axis=0)
        runs = (self.play(Luck(repeat=repeat, stalls=NO_STALLS)) for repeat in range(_TYPICAL_REPEATS))
        return min(runs, key=lambda run: np.nansum((np.log(self._figures(run)[:, :-1]) - middle) ** 2))

    @cached_property
    def _lucks(self) -> list[Luck]:
        """Their speeds are spread evenly over the distribution."""
        worst = max(self.doubts, key=lambda doubt: doubt.stall_s**2 / doubt.watched_s)
        rng, normal = np.random.default_rng(0), NormalDist()
        return [
            Luck(normal.inv_cdf(n / (_REPEATS + 1)), n, n, worst.stalls(self.window_s[1], rng))
            for n in range(1, _REPEATS + 1)
        ]

    @cached_property
    def _many(self) -> Floats:
        return np.array([self._figures(self.play(luck)) for luck in self._lucks])

    def _figures(self, records: Records, outwards: int = 0) -> Floats:
        """By workload: the percentiles in ms, those of `_OTHERS`, and then 1 if the SLO is met."""
        records, rows = records.between(*self.window_s), []
        for index, workload in enumerate(self.workloads):
            played = WorkloadRecords.of(records, self.workloads, index)
            whole = np.full((len(_OTHERS), len(LEVELS)), np.nan)
            for metric in workload.chain_metrics:
                whole[_OTHERS.index(metric)] = _levels_ms(played.chains, outwards, metric)
            for metric in TOKEN_METRICS if workload.streams_tokens else ():
                whole[_OTHERS.index(metric)] = _levels_ms(played.own, outwards, metric)
            met = all(attains(played.under(bound), bound) for bound in workload.bounds)
            rows.append([*_levels_ms(played.own, outwards), *whole.flat, float(met)])
        return np.array(rows)


def any_doubt(doubts: Iterable[Doubt]) -> bool:
    return not all(doubt.steady for doubt in doubts)


def range_warnings(ranges: Mapping[str, PredictedRange]) -> list[str]:
    return [
        f"'{name}' meets its SLO when its servers are at their fastest, and misses it at their slowest. "
        "Give it more capacity, or let `migload plan` size it for the slow end."
        for name, own in ranges.items()
        if not own.one_verdict
    ]


def _levels_ms(records: Records, outwards: int, metric: str = LATENCY) -> list[float]:
    """With `outwards` at -1 or 1, as low or as high as another run at this speed may have them by chance."""
    values_ns = records.values_ns(metric)[records.ok]
    values_ns = values_ns[values_ns > 0] if metric in TOKEN_METRICS else values_ns
    seen = percentiles(values_ns)
    levels_ms = [getattr(seen, level) or np.nan for level in LEVELS]
    if not outwards or not len(values_ns):
        return levels_ms
    extreme_ns = values_ns.max() if outwards > 0 else values_ns.min()
    ends_ns = (ends[outwards > 0] for ends in percentile_intervals(values_ns, list(LEVELS.values())))
    # Each run has its own error, so two differ by the root of two times as much.
    return [
        ms * ((end_ns or extreme_ns) / NS_PER_MS / ms) ** np.sqrt(2)
        for ms, end_ns in zip(levels_ms, ends_ns, strict=True)
    ]


def _range(low: Floats, high: Floats, *, assumed: bool) -> PredictedRange:
    def by_level(first: int) -> dict[str, tuple[float, float]]:
        ends = zip(LEVELS, low[first:], high[first:], strict=False)
        return {level: (float(min(a, b)), float(max(a, b))) for level, a, b in ends if not np.isnan(a + b)}

    whole = {f"{metric}_ms": by_level(at * len(LEVELS)) or None for at, metric in enumerate(_OTHERS, 1)}
    return PredictedRange(
        latency_ms=by_level(0),
        one_verdict=bool(low[-1] == high[-1]),
        origin="assumed" if assumed else "measured",
    ).model_copy(update=whole)
