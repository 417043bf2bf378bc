"""A run's charts. Their time axis counts from the start of the measured time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from migload.report.charts import LIMIT_COLOUR, QUIET_COLOUR, Chart, colour
from migload.results.folder import Run
from migload.results.summary import TimeSplit, WorkloadResult
from migload.results.timeline import Series
from migload.scenario.slo import END_TO_END, END_TO_END_TTFT, LATENCY, METRICS, REQUEST_METRICS, TOKEN_METRICS

# Beyond this many workloads, those with the lowest attainment get charts and the rest stay in the tables.
MAX_CHARTED = 12

_Steps = Sequence[float | None]

_SHARE_TICKS = (0.0, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.99999)


def charted(run: Run) -> dict[str, WorkloadResult]:
    workloads = {name: w for name, w in run.summary.workloads.items() if name in run.timeline.workloads}
    worst = sorted(workloads, key=lambda name: workloads[name].attainment or 0)[:MAX_CHARTED]
    return {name: workload for name, workload in workloads.items() if name in worst}


def latency(run: Run, name: str) -> Chart:
    return _percentiles(run, name, f"{name}: latency over time", run.timeline.workloads[name], LATENCY)


def end_to_end(run: Run, name: str) -> list[Chart]:
    by_metric = {END_TO_END: run.timeline.chains, END_TO_END_TTFT: run.timeline.chains_ttft}
    return [
        _percentiles(run, name, f"{name}: {METRICS[metric].label} over time", series[name], metric)
        for metric, series in by_metric.items()
        if name in series
    ]


def _percentiles(run: Run, name: str, title: str, series: Series, metric: str) -> Chart:
    lines = {level: getattr(series, f"p{level:g}_ms") for level in (50.0, 90.0, 95.0, 99.0)}
    return _with_bounds(_over_time(run, title, "Latency (ms)"), run, name, metric, lines)


def _with_bounds(chart: Chart, run: Run, name: str, metric: str, lines: Mapping[float, _Steps]) -> Chart:
    """The median and the bounded percentiles, or else P99. The others of `lines` wait in the legend."""
    bounds = [bound for bound in run.summary.workloads[name].bounds if bound.metric == metric]
    bounded = run.timeline.bounded_ms.get(name, {})
    lines = {**lines, **{bound.percentile: bounded[bound.name] for bound in bounds if bound.name in bounded}}
    shown = sorted({50, *([b.percentile for b in bounds if b.percentile in lines] or [99])})
    inks = {level: colour(index) for index, level in enumerate(dict.fromkeys([*shown, *lines]))}
    for level in sorted(lines):
        _plot(chart, run, f"P{level:.10g}", lines[level], inks[level], visible=level in shown or "legendonly")
    for bound in bounds:
        chart.limit(f"SLO {bound.label}", y=bound.limit_ms)
    return chart


def distribution(run: Run, name: str) -> Chart:
    """Latency by percentile. Each further nine gets the same width, so that the tail shows."""
    chart = Chart(f"{name}: latency distribution", "Percentile of the successful requests", "Latency (ms)")
    workload, spread = run.summary.workloads[name], run.timeline.distributions.get(name)
    if not spread or not spread.shares:
        return chart
    # The slowest request stands at the last percentile that so many requests can show.
    shares = [min(share, 1 - 1 / max(2, workload.ok)) for share in spread.shares]
    hover: dict[str, Any] = {
        "customdata": spread.shares,
        "hovertemplate": "%{customdata:.3~%} within %{y:.3~r} ms<extra></extra>",
    }
    chart.line("latency", map(_nines, shares), spread.latency_ms, colour=colour(0), showlegend=False, **hover)
    for bound in workload.bounds:
        if METRICS[bound.metric].bare:
            chart.limit(f"SLO {bound.label}", y=bound.limit_ms)
            corner = {"marker": {"symbol": "diamond"}, "showlegend": False, "hoverinfo": "skip"}
            at = _nines(bound.percentile / 100)
            chart.points("SLO", [at], [bound.limit_ms], colour=LIMIT_COLOUR, **corner)
    ticks = {"tickvals": [*map(_nines, _SHARE_TICKS)], "ticktext": [f"{100 * s:g}%" for s in _SHARE_TICKS]}
    chart.layout["xaxis"] |= ticks
    return chart


def token_times(run: Run, name: str) -> list[Chart]:
    charts = []
    for metric in TOKEN_METRICS if name in run.timeline.tokens else ():
        chart = _over_time(run, f"{name}: {METRICS[metric].label}", "Time (ms)")
        lines = {
            level: getattr(run.timeline.tokens[name], f"{metric}_p{level:g}_ms") for level in (50.0, 99.0)
        }
        charts.append(_with_bounds(chart, run, name, metric, lines))
    return charts


def stream_times(run: Run, name: str) -> list[Chart]:
    """For the bounds on a stream that is not one of tokens."""
    bounded = {bound.metric for bound in run.summary.workloads[name].bounds}
    return [
        _with_bounds(_over_time(run, f"{name}: {METRICS[metric].label}", "Time (ms)"), run, name, metric, {})
        for metric in REQUEST_METRICS
        if metric in bounded and metric not in TOKEN_METRICS
    ]


def rates(run: Run) -> Chart:
    chart = _over_time(run, "Offered load and goodput", "Requests/s")
    for index, name in enumerate(charted(run)):
        series = run.timeline.workloads[name]
        _plot(chart, run, f"{name} offered", series.offered_rps, colour(index), dash="dot")
        _plot(chart, run, f"{name} good", series.goodput_rps, colour(index))
        if any(series.failed_rps):
            _plot(chart, run, f"{name} failed", series.failed_rps, LIMIT_COLOUR)
    return chart


def attainment(run: Run) -> Chart:
    chart = _over_time(run, "Requests within the SLO", "Share (%)")
    targets = set()
    for index, (name, workload) in enumerate(charted(run).items()):
        if workload.bounds:
            shares = run.timeline.workloads[name].attainment
            _plot(chart, run, name, [share and 100 * share for share in shares], colour(index))
            targets.add(min(bound.percentile for bound in workload.bounds))
    for target in sorted(targets):
        chart.limit(f"target {target:.10g}%", y=target)
    lowest = min([*targets, *(y for trace in chart.traces for y in trace["y"] if y is not None)], default=0)
    margin = max(0.01, (100 - lowest) / 8)
    chart.layout["yaxis"]["range"] = [max(-2, lowest - margin), 100 + margin]
    return chart


def power(run: Run) -> Chart:
    chart = _over_time(run, "Power of each physical GPU", "Power (W)", wide=True)
    for index, (gpu, watts) in enumerate(run.timeline.power_w.items()):
        _plot(chart, run, gpu, watts, colour(index))
    return chart


def servers(run: Run) -> list[Chart]:
    level = run.summary.tail(LATENCY)
    tail = _over_time(run, f"{level.upper()} latency by server", "Latency (ms)")
    batch = _over_time(run, "Mean batch size", "Requests in a batch")
    several = len(run.timeline.endpoints) > 1
    for index, (name, series) in enumerate(run.timeline.endpoints.items() if several else ()):
        _plot(tail, run, name, getattr(series, f"{level}_ms"), colour(index))
    pairs = [(f"{m} on {e}", s) for e, models in run.timeline.triton.items() for m, s in models.items()]
    for index, (name, stats) in enumerate(pairs):
        _plot(batch, run, name, stats.mean_batch, colour(index))
    queue = _over_time(run, "Requests in each server", "Requests")
    cache = _over_time(run, "KV cache in use", "Share (%)")
    for index, (name, gauges) in enumerate(run.timeline.metrics.items()):
        whose = f" on {name}" * several
        _plot(queue, run, f"running{whose}", gauges.get("running", ()), colour(index), dash="dot")
        _plot(queue, run, f"waiting{whose}", gauges.get("waiting", ()), colour(index))
        _plot(cache, run, name, [used and 100 * used for used in gauges.get("cache_used", ())], colour(index))
    return [tail, batch, queue, cache]


def time_split(run: Run) -> Chart:
    splits = {name: w.time_split for name, w in charted(run).items() if w.time_split}
    chart = Chart("Breakdown of the mean latency", "Time (ms)", wide=True, height=130 + 36 * len(splits))
    return stack_latency(chart, splits)


def stack_latency(chart: Chart, splits: Mapping[str, TimeSplit]) -> Chart:
    """A bar in parts for each name. Without Triton's own times there are no parts to show."""
    if any(split.queue_ms is not None for split in splits.values()):
        inks = {"client": QUIET_COLOUR, "network": colour(4), "queue": colour(1), "compute": colour(0)}
        for part, ink in inks.items():
            values = [getattr(split, f"{part}_ms") for split in splits.values()]
            chart.bars(part, list(splits), values, colour=ink, stacked=True)
    return chart


def _nines(share: float) -> float:
    return -math.log10(1 - share)


def _over_time(run: Run, title: str, y: str, *, wide: bool = False) -> Chart:
    chart = Chart(title, "Time (s)", y, wide=wide)
    chart.layout |= {"showlegend": True, "hovermode": "x unified"}
    chart.layout["yaxis"]["hoverformat"] = ",.4~r"
    warmup_s, end_s = run.summary.warmup_s, run.summary.duration_s
    chart.layout["xaxis"] |= {"range": [-warmup_s, end_s or 1], "zeroline": False}
    if warmup_s:
        chart.band("warm-up" if warmup_s > 0.12 * end_s else "", -warmup_s, 0)
    for outage in run.summary.outages:
        back_s = end_s if outage.back_s is None else outage.back_s - warmup_s
        label = "outage" if len(run.summary.outages) < 4 else ""
        chart.band(label, outage.at_s - warmup_s, back_s, colour=LIMIT_COLOUR)
    return chart


def _plot(chart: Chart, run: Run, name: str, values: _Steps, ink: str, **more: Any) -> None:
    if all(value is None for value in values):
        return
    timeline = run.timeline
    middles_s = [start + timeline.step_s / 2 - run.summary.warmup_s for start in timeline.time_s]
    # A value with a gap on both sides has no line to show it.
    mode = "lines+markers" if len(values) < 30 or None in values else "lines"
    chart.line(name, middles_s, values, colour=ink, mode=mode, marker={"size": 4}, **more)
