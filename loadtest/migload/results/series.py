"""Records, Triton's counters and power, step by step on one clock."""

import itertools
import math
from typing import Any

import numpy as np

from migload.common.arrays import Floats
from migload.common.units import NS_PER_MS, NS_PER_S
from migload.results.figures import nearest_rank_ms, percentiles
from migload.results.records import Mask, Records
from migload.results.timeline import Distribution, Series, TokenSeries, TritonSeries
from migload.results.verdict import observed_ms
from migload.scenario.slo import LATENCY, TOKEN_METRICS, Bound
from migload.telemetry.server_metrics import GAUGES, Readings
from migload.telemetry.triton_stats import History

_MAX_STEPS = 3600


def step_edges(end_s: float) -> tuple[float, Floats]:
    """The length of a step and the steps' edges. A short last piece joins the step before it."""
    step_s = float(max(1, math.ceil(end_s / _MAX_STEPS)))
    return step_s, np.append(np.arange(max(1, round(end_s / step_s))) * step_s, max(end_s, 1e-9))


def series(
    records: Records, good: Mask, edges_s: Floats, *, has_bound: bool, metric: str = LATENCY
) -> Series:
    columns: dict[str, list[Any]] = {name: [] for name in Series.model_fields}
    cuts = np.searchsorted(records.started_ns, np.rint(edges_s * NS_PER_S).astype(np.int64))
    for (first, last), width_s in zip(itertools.pairwise(cuts), np.diff(edges_s), strict=True):
        step = records.take(slice(first, last))
        latencies_ns = np.sort(step.values_ns(metric)[step.ok])
        hits = int(good[first:last].sum())
        values: list[float | None] = [n / width_s for n in (len(step), hits, len(step) - len(latencies_ns))]
        values.append(hits / len(step) if len(step) and has_bound else None)
        values += nearest_rank_ms(latencies_ns, [0.5, 0.9, 0.95, 0.99]) if len(latencies_ns) else [None] * 4
        for column, value in zip(columns.values(), values, strict=True):
            column.append(value)
    return Series(**columns)


def token_series(records: Records, edges_s: Floats) -> TokenSeries:
    steps = [records.between(*edges) for edges in itertools.pairwise(edges_s)]
    columns: dict[str, list[float | None]] = {}
    for metric in TOKEN_METRICS:
        values = (step.observed_ns(metric) for step in steps)
        figures = [percentiles(np.empty(0, np.int64) if own is None else own) for own in values]
        columns[f"{metric}_p50_ms"] = [figure.p50 for figure in figures]
        columns[f"{metric}_p99_ms"] = [figure.p99 for figure in figures]
    return TokenSeries(**columns)


def bound_series(records: Records, bound: Bound, edges_s: Floats) -> list[float | None]:
    return [observed_ms(records.between(*edges), bound) for edges in itertools.pairwise(edges_s)]


def gauge_series(readings: Readings, edges_s: Floats) -> dict[str, list[float | None]]:
    middles_s = (edges_s[:-1] + edges_s[1:]) / 2
    return {name: np.interp(middles_s, *readings[name]).tolist() for name in GAUGES if name in readings}


def triton_series(history: History, edges_s: Floats) -> TritonSeries:
    rise = history.rise(edges_s)

    def ratio(top: str, bottom: str, unit: int = 1) -> list[float | None]:
        return [
            a / b / unit if b >= 0.5 else None
            for a, b in zip(rise[top].tolist(), rise[bottom].tolist(), strict=True)
        ]

    return TritonSeries(
        mean_batch=ratio("inferences", "executions"),
        queue_ms=ratio("queue_ns", "succeeded", NS_PER_MS),
        compute_ms=ratio("compute_ns", "succeeded", NS_PER_MS),
    )


def distribution(records: Records) -> Distribution:
    """Its points are densest in the tail, which is what SLOs bound."""
    latencies_ns = np.sort(records.values_ns()[records.ok])
    if not len(latencies_ns):
        return Distribution(shares=[], latency_ms=[])
    shares = np.union1d(
        np.linspace(0.01, 1, 100), 1 - np.geomspace(0.1, min(0.1, 1 / len(latencies_ns)), 100)
    )
    return Distribution(shares=shares.tolist(), latency_ms=nearest_rank_ms(latencies_ns, shares))
