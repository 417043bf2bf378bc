"""Cells and tables that the capacity report and the comparison share."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from migload.common.wording import ABSENT, duration, number, percent
from migload.report.blocks import Cell, Grid, Linked, Tone, Toned
from migload.report.terminal import say, say_path, say_warnings
from migload.results.summary import deciding_bound
from migload.scenario.slo import LATENCY, figure_name
from migload.studies.capacity.answer import counted
from migload.studies.capacity.boundary import is_refuted
from migload.studies.capacity.contrast import Contrast, contrast
from migload.studies.capacity.document import Capacity, Interference, SearchStudy
from migload.studies.trial import Trial, WorkloadPoint

_BASES = {
    "misses": "the misses of all the trials together",
    "service-times": "a queue with the service times that the trials showed",
}
ON_TRIALS = "A trial is planned at its load. Its arrivals are random, so it offers somewhat more or less."
ON_INTERFERENCE = (
    "Each workload ran alone and together with the others, on the same arrivals. The 95% ranges are in "
    "brackets, and neighbours cost something only where the two do not overlap."
)
ON_MARKERS = (
    "Each marker is a trial, and a live one leads to its report. A hollow marker failed, a cross was stopped "
    "early, and a small one was too short to show its percentile."
)
_TONES: dict[str, Tone] = {"met": "good", "kept up": "good", "invalid": "warn"}
_NOTES = {"alone": "alone", "pilot": "too short for its answers, so not counted"}


def on_estimates(found: Iterable[Capacity]) -> str:
    bases = ", or ".join(dict.fromkeys(f"from {_BASES[each.method]}" for each in found))
    return (
        "Capacity is the highest multiple of the traffic mix at which every workload meets its SLO. It is "
        f"estimated {bases}, and its 95% range shows the uncertainty that they leave."
    )


def evidence(text: str, trial: Trial | None) -> Cell:
    """A simulated trial has no report to lead to."""
    return Linked(text, f"{trial.folder}/report.html") if trial and trial.folder else text


def href(trial: Trial | None) -> str:
    return cell.href if isinstance(cell := evidence("", trial), Linked) else ""


def is_short(trial: Trial) -> bool:
    """Some bound allowed it fewer than three misses, so luck may have decided it."""
    return any(check.strain and check.allowed * check.requests < 3 for check in trial.checks)


def trials_grid(by_layout: Mapping[str, Sequence[Trial]]) -> Grid:
    def note(trial: Trial, trials: Sequence[Trial]) -> str:
        if trial.purpose in _NOTES:
            return _NOTES[trial.purpose]
        if trial.invalid:
            return " ".join(["Not counted.", *trial.reasons])
        marks = {"stopped early": trial.abandoned, "short": is_short(trial) and not trial.abandoned}
        marks["a later trial did not repeat it"] = is_refuted(trial, trials)
        return ", ".join(mark for mark, applies in marks.items() if applies)

    load = f"Load\n{counted([trial for trials in by_layout.values() for trial in trials])}/s"
    rows = (
        {
            "Layout": layout,
            "Trial": evidence(str(at), trial),
            load: number(trial.rps),
            "Offered/s": number(trial.offered_rps),
            "Goodput/s": number(trial.goodput_rps),
            "Length": duration(trial.duration_s),
            "Outcome": _outcome("kept up" if trial.passed and not trial.checks else trial.outcome),
            "Tightest bound": trial.tightest_bound(),
            "Note": note(trial, trials[at:]),
        }
        for layout, trials in by_layout.items()
        for at, trial in enumerate(trials, 1)
    )
    return Grid.of(rows).without_empty_columns().decided_by("Trial", load, "Outcome")


def own_outcome(trial: Trial, point: WorkloadPoint) -> Toned:
    """That of one workload, whatever became of the others."""
    if trial.invalid:
        return _outcome("invalid")
    return _outcome(
        "overloaded" if point.overloaded else "kept up" if point.verdict == "none" else point.verdict
    )


def _outcome(text: str) -> Toned:
    return Toned(text, _TONES.get(text, "bad"))


def time_heading(name: str) -> str:
    """`First token` over `P95 ms`."""
    what, _, level = name.rpartition(" ")
    return f"{what[0].upper()}{what[1:]}\n{level} ms" if what else f"{level}\nms"


def time_cell(ms: float | None, met: bool) -> Cell:
    return number(ms) if met else Toned(number(ms), "bad")


def time_cells(
    points: Sequence[WorkloadPoint], levels: Iterable[int], metrics: Sequence[str]
) -> list[dict[str, Cell]]:
    """For each point: its latency at `levels`, all that its SLO bounds, and the P99 of other `metrics`."""

    def cells(point: WorkloadPoint) -> dict[str, Cell]:
        known = dict(point.latency_ms or ()) | {"p50": point.p50_ms, "p99": point.p99_ms}
        own: dict[str, Cell] = {figure_name(LATENCY, n): number(known.get(f"p{n}")) for n in levels}
        own |= {bound.name: time_cell(bound.observed_ms, bound.met) for bound in point.bounds}
        for metric in metrics:
            if (times := getattr(point, f"{metric}_ms")) and all(b.metric != metric for b in point.bounds):
                own[figure_name(metric, 99)] = number(times.p99)
        return own

    rows = list(map(cells, points))
    names = sorted({name for row in rows for name in row}, key=lambda name: name.rpartition(" "))
    return [{time_heading(name): row.get(name, "") for name in names} for row in rows]


def deciding_heading(points: Iterable[WorkloadPoint]) -> str:
    """Of the columns of `time_cells`, the one that a narrow screen must show."""
    bound = deciding_bound(bound for point in points for bound in point.bounds)
    return time_heading(bound.name if bound else "P99")


def capacity_cell(found: Capacity) -> str:
    return f"{'>' if found.rps and found.high_rps is None else ''}{number(found.rps)}"


def range_cell(found: Capacity) -> str:
    return span(found.low_rps, found.high_rps) if found.rps != 0 else ABSENT


def span(low: float | None, high: float | None, shown: Callable[[float], str] = number) -> str:
    """A range, of which either end may be open."""
    if high is None or math.isinf(high):
        return f"{shown(low)} or more" if low else ABSENT
    return f"under {shown(high)}" if low is None else f"{shown(low)} to {shown(high)}"


def badges(study: SearchStudy, *more: str) -> list[str]:
    return [str(study.origin or "nothing measured"), *more, *([] if study.complete else ["partial"])]


def labelled_answer(study: SearchStudy) -> str:
    return f"{study.answer} [{', '.join(badges(study))}]"


def interference_grid(by_layout: Mapping[str, tuple[Sequence[Interference], Sequence[Trial]]]) -> Grid:
    def row(layout: str, cost: Interference, trials: Sequence[Trial]) -> dict[str, Cell]:
        figure, name = contrast(cost.alone, cost.together), cost.workload
        alone_ms, together_ms = figure.ms
        change = f"x{number(together_ms / alone_ms)}" if alone_ms and together_ms else "falls"
        runs = [
            next((trial for trial in trials if trial.workloads.get(name) == point), None)
            for point in (cost.alone, cost.together)
        ]
        return {
            "Layout": layout,
            "Workload": name,
            "Cost of\nneighbours": Toned(change, "bad") if figure.worse else "within noise",
            "In": figure.name,
            "Alone, ms": evidence(_with_range(figure, 0), runs[0]),
            "Together, ms": evidence(_with_range(figure, 1), runs[1]),
        }

    rows = (row(layout, cost, trials) for layout, (costs, trials) in by_layout.items() for cost in costs)
    return Grid.of(rows).without_empty_columns().decided_by("Workload", "Cost of\nneighbours", "In")


def _with_range(figure: Contrast, at: int) -> str:
    ms, ends = figure.ms[at], figure.ranges[at] or (None, None)
    reach = f"{span(*ends, partial(percent, places=1))} within" if figure.attained else span(*ends)
    return reach if ms is None else number(ms) + f" ({reach})" * (reach != ABSENT)


def print_ending(study: SearchStudy, tone: Tone, folder: Path, *lines: str) -> None:
    say()
    say_warnings(study.warnings)
    say_path("Report", folder / "report.html")
    say()
    say(labelled_answer(study), tone, bold=True)
    for line in lines:
        say(line)
