"""A search's results: in the terminal, and as report.html, capacity.md, capacity.csv and junit.xml."""

from pathlib import Path

from migload.common.csv_output import write_csv
from migload.common.errors import Exit
from migload.common.wording import ABSENT, count, money, number, percent
from migload.report.blocks import Cell, Facts, Grid, Notices, Tone
from migload.report.charts import Chart
from migload.report.gpus import gpu_bars
from migload.report.junit import Case, Outcome, write_junit
from migload.report.page import Page
from migload.report.terminal import print_grids
from migload.report.traffic import trace_blocks
from migload.results.summary import Percentiles
from migload.scenario.files import stored_scenario
from migload.scenario.slo import CHAIN_METRICS, METRICS
from migload.studies.capacity import report_parts as parts
from migload.studies.capacity.answer import counted, sizing_sentence
from migload.studies.capacity.charts import MOST_CHARTED_WORKLOADS, goodput_chart, latency_charts
from migload.studies.capacity.document import CapacityStudy
from migload.studies.kinds import StudyKind
from migload.studies.trial import Trial, WorkloadPoint


def write_capacity_report(study: CapacityStudy, folder: Path) -> None:
    _page(study).write(folder / "report.html", folder / "capacity.md")
    figures = ("offered_rps", "goodput_rps", "attainment", "p50_ms", "p99_ms", "verdict")
    points = [point for trial in study.trials for point in trial.workloads.values()]
    whole = [metric for metric in CHAIN_METRICS if any(_p99_ms(point, metric) for point in points)]
    write_csv(
        folder / "capacity.csv",
        ["format", "trial", "purpose", "total_rps", "duration_s", "workload", *figures, "origin"]
        + [f"{metric}_p99_ms" for metric in whole],
        (
            [study.format, at, trial.purpose, trial.rps, trial.duration_s, name]
            + [getattr(point, figure) for figure in figures]
            + [str(study.origin), *(_p99_ms(point, metric) for metric in whole)]
            for at, trial in enumerate(study.trials, 1)
            for name, point in trial.workloads.items()
        ),
    )
    outcomes: dict[Exit, Outcome] = {Exit.OK: "passed", Exit.MISSED: "failure"}
    outcome = outcomes.get(study.exit_status(), "error")
    case = Case("migload.capacity", "some rate meets the SLOs", outcome, parts.labelled_answer(study))
    write_junit(folder / "junit.xml", "migload capacity", [case], sum(trial.cost_s for trial in study.trials))


def print_capacity(study: CapacityStudy, folder: Path) -> None:
    print_grids(_sweep(study), _chains(study), _mix(study), parts.interference_grid({"": study.interference}))
    sizing = [sizing_sentence(study.sizing, counted(study.trials))] if study.sizing else []
    parts.print_ending(study, _tone(study), folder, *sizing)


def _tone(study: CapacityStudy) -> Tone:
    if study.exit_status() is Exit.MISSED:
        return "bad"
    if study.rates and study.complete and study.rps is None:
        return "plain"
    return "good" if study.complete and study.limit in ("slo", "max-rate") else "warn"


def _page(study: CapacityStudy) -> Page:
    page = Page("Capacity", study.answer, _tone(study), parts.badges(study))
    page.section(
        "",
        Notices(study.warnings),
        _facts(study),
        sizing_sentence(study.sizing, counted(study.trials)) if study.sizing else None,
    )
    page.section("Latency against load", _sweep(study))
    page.section("Traces", *trace_blocks(study.traffic))
    page.section("The traffic mix at capacity", _mix(study))
    page.section("End to end", _chains(study))
    page.section("Servers", *gpu_bars(study.endpoints))
    if study.trials:
        trials = {study.layout or "trials": study.trials}
        workloads = sorted(stored_scenario(study.scenario).workloads, key=lambda w: w.name != study.workload)
        charts = [chart for w in workloads[:MOST_CHARTED_WORKLOADS] for chart in latency_charts(w, trials)]
        page.section(
            "Latency and goodput by load",
            parts.ON_MARKERS,
            *(_with_range(c, study) for c in (*charts, goodput_chart(trials))),
        )
        page.section("Trials", parts.ON_RANGES if study.rps else None, parts.trials_grid({"": study.trials}))
    page.section("Interference", parts.interference_grid({"": study.interference}))
    return page.how_to_repeat(study.command, study.scenario)


def _with_range(chart: Chart, study: CapacityStudy) -> Chart:
    return chart.band("", study.low_rps, study.high_rps) if study.low_rps and study.high_rps else chart


def _facts(study: CapacityStudy) -> Facts:
    if not study.rps:
        return Facts([])
    items: list[tuple[str, Cell]] = [
        ("Capacity", f"{parts.capacity_cell(study)}/s"),
        ("95% range", parts.range_cell(study)),
        ("Scenario's own rate", number(study.base_rps, "/s")),
    ]
    if sizing := study.sizing:
        items += [
            (f"GPUs for {number(sizing.target_rps, '/s')}", count(sizing.gpus)),
            (f"Cost per million {counted(study.trials)}", money(sizing.cost_per_million)),
        ]
    return Facts([item for item in items if item[1] != ABSENT])


def _mix(study: CapacityStudy) -> Grid:
    rows = [
        [name, number(rps / study.scale), number(rps), "first to miss its SLO" * (name == study.workload)]
        for name, rps in study.workload_rps.items()
        if study.scale and len(study.workload_rps) > 1
    ]
    return Grid(["Workload", "Scenario\n/s", "At capacity\n/s", ""], rows)


def _p99_ms(point: WorkloadPoint, metric: str) -> float | None:
    times: Percentiles | None = getattr(point, f"{metric}_ms")
    return times.p99 if times else None


def _chains(study: CapacityStudy) -> Grid:
    """At each load of a sweep, or else in the busiest trial that passed."""
    swept = [trial for trial in study.trials if trial.purpose == "sweep"]
    passed = sorted((t for t in study.trials if t.passed and t.is_evidence), key=lambda trial: trial.rps)
    rows: list[list[Cell]] = [
        [number(trial.rps), name, METRICS[metric].label, number(times.p50), number(times.p99)]
        for trial in swept or passed[-1:]
        for name, point in trial.workloads.items()
        for metric in CHAIN_METRICS
        if (times := getattr(point, f"{metric}_ms"))
    ]
    return Grid(["Load\n/s", "Chain to", "Measure", "P50\nms", "P99\nms"], rows)


def _sweep(study: CapacityStudy) -> Grid:
    """Latency against load, as perf_analyzer's users know it."""

    def row(trial: Trial, name: str, point: WorkloadPoint) -> dict[str, Cell]:
        times, split = point.latency_ms or Percentiles(), point.time_split
        answered = (point.ok or 0) / max(point.scheduled, 1) * (trial.served_share or 1)
        others = {"First token": point.ttft_ms, "Per token": point.tpot_ms}
        return (
            {
                "Load\n/s": parts.evidence(number(trial.rps), trial),
                "Workload": name * (len(trial.workloads) > 1),
            }
            | {"Answered": percent(answered, 1)}
            | {
                f"{level.upper()}\nms": number(getattr(times, level))
                for level in ("p50", "p90", "p95", "p99")
            }
            | {f"{label}\nP99 ms": number(own.p99 if own else None) for label, own in others.items()}
            | {"Queue\nms": number(split.queue_ms if split else None)}
            | {"Compute\nms": number(split.compute_ms if split else None)}
            | {"W": number(trial.mean_w), "Outcome": parts.outcome_cell(trial)}
        )

    swept = (trial for trial in study.trials if trial.purpose == "sweep")
    return Grid.of(row(t, *each) for t in swept for each in t.workloads.items()).without_empty_columns()


KIND = StudyKind("capacity", CapacityStudy, write_capacity_report, print_capacity)
