"""Charts of trials against their load, for a capacity search or a comparison."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from migload.report.charts import Chart, colour
from migload.results.summary import Percentiles, deciding_bound
from migload.scenario.slo import LATENCY, METRICS
from migload.scenario.workload import Workload
from migload.studies.capacity.answer import counted
from migload.studies.capacity.report_parts import href, is_short
from migload.studies.trial import Trial

MOST_CHARTED_WORKLOADS = 8


def latency_charts(workload: Workload, trials: Mapping[str, Sequence[Trial]]) -> list[Chart]:
    """One for each metric that the SLO bounds, and for a chain's first token. `trials` are by layout."""
    metrics = [bound.metric for bound in workload.bounds] or [LATENCY]
    metrics += [metric for metric in workload.chain_metrics if METRICS[metric].tokens]
    return [_latency_chart(workload, metric, trials) for metric in dict.fromkeys(metrics)]


def _latency_chart(workload: Workload, metric: str, trials: Mapping[str, Sequence[Trial]]) -> Chart:
    """At the SLO's own percentile, or at P99 where there is none. Of several, the one that decides most."""
    bounds = [bound for bound in workload.bounds if bound.metric == metric]
    points = [t.workloads[workload.name] for own in trials.values() for t in own if t.is_evidence]
    tightest = Counter(
        own.label for p in points if (own := deciding_bound(b for b in p.bounds if b.metric == metric))
    )
    bound = max(bounds, key=lambda b: (tightest[str(b)], b.percentile == 99, b.percentile), default=None)
    named = "" if METRICS[metric].bare else f" {METRICS[metric].label}"
    percentile = bound.percentile if bound else 99
    level = f"P{percentile:g}{named}"

    def latency_ms(trial: Trial) -> float | None:
        point = trial.workloads[workload.name]
        if bound and (seen := point.bound(str(bound))):
            return seen.observed_ms
        if percentile == 99 and METRICS[metric].bare:
            return point.p99_ms
        if percentile == 99 and isinstance(times := getattr(point, f"{metric}_ms", None), Percentiles):
            return times.p99
        if not bound:
            return None
        check = next(c for c in trial.checks if (c.workload, c.label) == (workload.name, str(bound)))
        return check.strain and check.strain * bound.limit_s * 1000

    chart = Chart(
        f"{workload.name}: {level} against load", f"Total load ({_unit(trials)})", f"{level} (ms)", log_y=True
    )
    _plot(chart, trials, latency_ms)
    marks = [math.log10(ms) for trace in chart.traces for ms in trace["y"] if ms]
    if bound and marks:
        chart.limit(f"SLO: {bound}", y=bound.limit_s * 1000)
        # The trials crowd the line at its right end.
        chart.layout["shapes"][-1]["label"] |= {"textposition": "start", "xanchor": "left"}
        marks.append(math.log10(bound.limit_s * 1000))
        margin = 0.05 + 0.12 * (max(marks) - min(marks))
        chart.layout["yaxis"]["range"] = [min(marks) - margin, max(marks) + margin]
    return chart


def goodput_chart(trials: Mapping[str, Sequence[Trial]]) -> Chart:
    chart = Chart("Goodput against load", f"Total load ({_unit(trials)})", "Within the SLO (requests/s)")
    _plot(chart, trials, lambda trial: trial.goodput_rps)
    return chart


def _unit(trials: Mapping[str, Sequence[Trial]]) -> str:
    return f"{counted([trial for own in trials.values() for trial in own])}/s"


def _plot(chart: Chart, trials: Mapping[str, Sequence[Trial]], y: Callable[[Trial], float | None]) -> None:
    for index, (name, own) in enumerate(trials.items()):
        ordered = sorted((t for t in own if t.is_evidence and not t.invalid), key=lambda trial: trial.rps)
        values = [y(trial) for trial in ordered]
        if all(value is None for value in values):
            continue
        symbols = [
            "x-open" if trial.abandoned else "circle" if trial.passed else "circle-open" for trial in ordered
        ]
        chart.line(
            name,
            [trial.rps for trial in ordered],
            values,
            colour=colour(index),
            mode="lines+markers",
            line={"width": 1},
            marker={
                "size": [6 if is_short(trial) and not trial.abandoned else 10 for trial in ordered],
                "symbol": symbols,
            },
            text=[str(trial) for trial in ordered],
            meta={"links": list(map(href, ordered))},
        )
