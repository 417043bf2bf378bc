"""Sentences, tables and charts that the capacity report and the comparison share."""

import math
import shlex
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from migload.report.blocks import Cell, Grid, Tone, Toned
from migload.report.charts import Chart, colour
from migload.report.terminal import say, say_path
from migload.report.wording import ABSENT, duration, number, percent, plural
from migload.results.studies import Capacity, Interference, Sizing, Study, Trial
from migload.scenario.layout import Layout, SliceSpec
from migload.scenario.workload import Workload

MOST_CHARTED_WORKLOADS = 8
_LOAD_AXIS = "Total load (requests/s)"

ON_BRACKETS = (
    "Capacity is the highest multiple of the traffic mix at which every workload meets its SLO. Its bracket "
    "is the range that the trials leave likely, and it narrows with --max-time."
)


def capacity_phrase(found: Capacity) -> str:
    """For the middle of a sentence. `found.rps` is above 0."""
    if found.high_rps is None:
        return f"at least {number(found.rps)} requests/s"
    return f"{number(found.rps)} requests/s ({bracket(found)})"


def capacity_cell(found: Capacity) -> str:
    return f"{'>' if found.rps and found.high_rps is None else ''}{number(found.rps)}"


def bracket(found: Capacity) -> str:
    if not found.rps:
        return ABSENT
    if found.high_rps is None:
        return {"max-rate": "--max-rate", "generator": "generator's limit"}.get(found.limit, "no limit found")
    return f"{number(found.low_rps)} to {number(found.high_rps)}"


def culprit(found: Capacity) -> str:
    return f"{found.workload} on {found.server}" if found.server else found.workload or ABSENT


def sizing_sentence(sizing: Sizing) -> str:
    if sizing.headroom is None:
        cost = number(sizing.cost_per_million)
        return f"{number(sizing.target_rps)} requests/s, its capacity, cost {cost} per million."
    machines = (
        plural(sizing.gpus, "GPU") if sizing.gpus else f"{plural(sizing.copies, 'set')} of these servers"
    )
    sentence = f"{number(sizing.target_rps)} requests/s take {machines}, with {sizing.headroom:.0%} headroom"
    cost = f", at a cost of {number(sizing.cost_per_million)} per million requests" * bool(
        sizing.cost_per_million
    )
    return f"{sentence}{cost}."


def trial_outcome(trial: Trial) -> Toned:
    if trial.invalid:
        return Toned("invalid", "warn")
    if trial.passed:
        return Toned("met", "good")
    return Toned("overloaded" if trial.served_share else "missed", "bad")


def tightest(trial: Trial) -> str:
    """The bound that was closest to giving out, or furthest past it."""
    checks = [check for check in trial.checks if check.requests]
    if not checks:
        return ABSENT
    worst = max(
        checks,
        key=lambda check: (check.misses / check.requests / max(check.allowed, 1e-6), check.strain or 0),
    )
    return f"{worst.workload} {worst.label}: {percent(1 - worst.misses / worst.requests)} within"


def trial_line(trial: Trial) -> str:
    length = duration(trial.duration_s) + ", cut short" * trial.abandoned
    return f"{number(trial.rps, '/s')} for {length}: {trial_outcome(trial)} ({tightest(trial)})"


def layout_notation(layout: Layout, *, settings: bool = False) -> str:
    """Such as `3g.40gb + 2x2g.20gb`. With `settings`, each slice's models and batching too."""
    if layout.mig_parted:
        return f"{layout.config} of {layout.mig_parted.name}"
    gpus = []
    for gpu in layout.gpus:
        names = (_slice_notation(spec, settings) for spec in gpu.slices for _ in range(spec.count))
        counted = ((len(list(same)), name) for name, same in groupby(names))
        text = " + ".join(f"{count}x{name}" if count > 1 else name for count, name in counted)
        text += f" at {gpu.power_limit:g} W" if gpu.power_limit else ""
        text += f" at {gpu.clock} MHz" if gpu.clock else ""
        gpus.append(f"{gpu.count} GPUs of {text}" if gpu.count > 1 else text)
    return "; ".join(gpus)


def badges(study: Study, *more: str) -> list[str]:
    return [str(study.origin or "nothing measured"), *more, *([] if study.complete else ["partial"])]


def labelled_answer(study: Study) -> str:
    return f"{study.answer} [{', '.join(badges(study))}]"


def unfinished(study: Study) -> str:
    """The start of the answer of a study that did not reach its end."""
    if study.complete:
        return ""
    return f"Stopped early: {study.stopped_by} " if study.stopped_by else "Unfinished. "


def interference_grid(by_layout: Mapping[str, Sequence[Interference]]) -> Grid:
    rows: list[list[Cell]] = [
        [
            layout,
            cost.workload,
            *(number(point.p50_ms) for point in (cost.alone, cost.together)),
            *(number(point.p99_ms) for point in (cost.alone, cost.together)),
            percent(cost.together.attainment),
            Toned(f"P99 x{number(cost.p99_ratio)}", "bad") if cost.beyond_noise else "within noise",
        ]
        for layout, costs in by_layout.items()
        for cost in costs
    ]
    latencies = [f"{level} ms\n{company}" for level in ("P50", "P99") for company in ("alone", "together")]
    header = ["Layout", "Workload", *latencies, "Attainment\ntogether", "Cost of\nneighbours"]
    return Grid(header, rows).without_empty_columns()


def latency_chart(workload: Workload, trials: Mapping[str, Sequence[Trial]]) -> Chart:
    """P99, or the percentile that the SLO bounds where it leaves P99 free. `trials` are by layout."""
    bounds = [bound for bound in workload.slo.bounds if bound.metric == "latency"] if workload.slo else []
    bound = max(bounds, key=lambda bound: (bound.percentile == 99, bound.percentile), default=None)
    level = f"P{bound.percentile if bound else 99:g}"

    def latency_ms(trial: Trial) -> float | None:
        if not bound or bound.percentile == 99:
            return trial.workloads[workload.name].p99_ms
        check = next(c for c in trial.checks if (c.workload, c.label) == (workload.name, str(bound)))
        return check.strain and check.strain * bound.limit_s * 1000

    chart = Chart(f"{workload.name}: {level} against load", _LOAD_AXIS, f"{level} (ms)", log_y=True)
    for index, (name, own) in enumerate(trials.items()):
        _plot(chart, name, own, [latency_ms(trial) for trial in _by_load(own)], index)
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
    chart = Chart("Goodput against load", _LOAD_AXIS, "Within the SLO (requests/s)")
    for index, (name, own) in enumerate(trials.items()):
        good = [sum(point.goodput_rps for point in trial.workloads.values()) for trial in _by_load(own)]
        _plot(chart, name, own, good, index)
    return chart


def print_ending(study: Study, tone: Tone, folder: Path, *lines: str) -> None:
    say()
    for warning in study.warnings:
        say(warning, "warn", label="Warning: ")
    if not study.complete:
        say_path("To continue, run it again with", f"--resume --out {shlex.quote(str(folder))}")
    say_path("Report", folder / "report.html")
    say()
    say(labelled_answer(study), tone, bold=True)
    for line in lines:
        say(line)


def _slice_notation(spec: SliceSpec, settings: bool) -> str:
    details = [f"{spec.servers} servers by {spec.sharing or 'time-slicing'}"] if spec.servers > 1 else []
    if settings:
        details += spec.models or ()
        details += [f"batch {spec.max_batch}"] if spec.max_batch else []
        details += [plural(spec.instances, "instance")] if spec.instances else []
        details += [] if spec.queue_delay is None else [f"delay {duration(spec.queue_delay)}"]
    return spec.slice + (f" ({', '.join(details)})" if details else "")


def _by_load(trials: Sequence[Trial]) -> list[Trial]:
    return sorted((trial for trial in trials if trial.purpose != "alone"), key=lambda trial: trial.rps)


def _plot(
    chart: Chart, name: str, trials: Sequence[Trial], values: Sequence[float | None], index: int
) -> None:
    """A hollow marker is a trial that failed."""
    if any(value is not None for value in values):
        ordered = _by_load(trials)
        chart.line(
            name,
            [trial.rps for trial in ordered],
            values,
            colour=colour(index),
            mode="lines+markers",
            line={"width": 1},
            marker={"size": 7, "symbol": ["circle" if trial.passed else "circle-open" for trial in ordered]},
            text=[trial_line(trial) for trial in ordered],
        )
