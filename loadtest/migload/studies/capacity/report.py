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
from migload.results.summary import Percentiles, TimeSplit, deciding_bound
from migload.scenario.files import stored_scenario
from migload.scenario.slo import CHAIN_METRICS, METRICS, TOKEN_METRICS
from migload.studies.capacity import report_parts as parts
from migload.studies.capacity.answer import counted, sizing_sentence
from migload.studies.capacity.charts import MOST_CHARTED_WORKLOADS, goodput_chart, latency_charts
from migload.studies.capacity.document import CapacityStudy
from migload.studies.kinds import StudyKind
from migload.studies.trial import Trial, WorkloadPoint

_ON_ONE_GPU = (
    " The servers that were measured are taken to share one GPU. If they have more, give each of the "
    "scenario's endpoints its `gpu`."
)
_ON_ANSWERED = "Where a queue kept growing, Answered is the share of the rate that the servers kept up with."


def write_capacity_report(study: CapacityStudy, folder: Path) -> None:
    _page(study).write(folder / "report.html", folder / "capacity.md")
    figures = ("offered_rps", "goodput_rps", "attainment", "p50_ms", "p99_ms", "verdict")
    points = [point for trial in study.trials for point in trial.workloads.values()]
    whole = [metric for metric in CHAIN_METRICS if any(_p99_ms(point, metric) for point in points)]
    write_csv(
        folder / "capacity.csv",
        ["format", "trial", "purpose", "total_rps", "duration_s", "workload", *figures, "origin"]
        + [f"{metric}_p99_ms" for metric in whole]
        + ["outcome", "bound", "bound_ms"],
        (
            [study.format, at, trial.purpose, trial.rps, trial.duration_s, name]
            + [getattr(point, figure) for figure in figures]
            + [str(study.origin), *(_p99_ms(point, metric) for metric in whole)]
            + [parts.own_outcome(trial, point).text]
            + ([bound.label, bound.observed_ms] if (bound := deciding_bound(point.bounds)) else [None, None])
            for at, trial in enumerate(study.trials, 1)
            for name, point in trial.workloads.items()
        ),
    )
    outcomes: dict[Exit, Outcome] = {Exit.OK: "passed", Exit.MISSED: "failure"}
    outcome = outcomes.get(study.exit_status(), "error")
    case = Case("migload.capacity", "some rate meets the SLOs", outcome, parts.labelled_answer(study))
    write_junit(folder / "junit.xml", "migload capacity", [case], sum(trial.cost_s for trial in study.trials))


def print_capacity(study: CapacityStudy, folder: Path) -> None:
    print_grids(_loads(study, wide=False), _chains(study), _mix(study), _interference(study))
    parts.print_ending(study, _tone(study), folder, *_sizing(study))


def _sizing(study: CapacityStudy) -> list[str]:
    if not study.sizing:
        return []
    unnamed = all(server.gpu is None for endpoint in study.endpoints for server in endpoint.servers)
    running = study.sizing.gpus and unnamed and not study.layout
    return [sizing_sentence(study.sizing, counted(study.trials)) + _ON_ONE_GPU * bool(running)]


def _tone(study: CapacityStudy) -> Tone:
    if study.exit_status() is Exit.MISSED:
        return "bad"
    if study.rates and study.complete and study.rps is None:
        return "plain"
    return "good" if study.complete and study.limit in ("slo", "max-rate") else "warn"


def _page(study: CapacityStudy) -> Page:
    page = Page("Capacity", study.answer, _tone(study), parts.badges(study))
    page.section("", Notices(study.warnings), _facts(study), *_sizing(study))
    if (loads := _loads(study, wide=True)).rows:
        page.section(
            "Latency against load" if study.rates else "Trials next to the limit", loads, _ON_ANSWERED
        )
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
            parts.ON_MARKERS
            + " The capacity's 95% range is shaded." * bool(study.low_rps and study.high_rps),
            *(_with_range(c, study) for c in (*charts, goodput_chart(trials))),
        )
        on_trials = f"{parts.on_estimates([study])} {parts.ON_TRIALS}" if study.rps else parts.ON_TRIALS
        page.section("Trials", on_trials, parts.trials_grid({"": study.trials}))
    if study.interference:
        page.section("Interference", parts.ON_INTERFERENCE, _interference(study))
    made = (
        "The sweep scales this load to each of its rates." if study.rates else "Each trial scales this load."
    )
    return page.conditions(
        study.command, study.scenario, made, layouts=[study.layout] if study.layout else ()
    )


def _interference(study: CapacityStudy) -> Grid:
    return parts.interference_grid({"": (study.interference, study.trials)})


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
        [name, number(rps / study.scale), number(rps), "first" * (name == study.workload)]
        for name, rps in study.workload_rps.items()
        if study.scale and len(study.workload_rps) > 1
    ]
    return Grid(
        ["Workload", "Scenario\n/s", "At capacity\n/s", "Misses\nits SLO"], rows
    ).without_empty_columns()


def _p99_ms(point: WorkloadPoint, metric: str) -> float | None:
    times: Percentiles | None = getattr(point, f"{metric}_ms")
    return times.p99 if times else None


def _shown(study: CapacityStudy) -> list[Trial]:
    """Each load of a sweep. Of a search, the busiest trial that passed, and the next above it."""
    if study.rates:
        return [trial for trial in study.trials if trial.purpose == "sweep"]
    valid = sorted((t for t in study.trials if t.is_evidence and not t.invalid), key=lambda trial: trial.rps)
    busiest = [trial for trial in valid if trial.passed][-1:]
    return busiest + [trial for trial in valid if all(trial.rps > passed.rps for passed in busiest)][:1]


def _chains(study: CapacityStudy) -> Grid:
    rows: list[list[Cell]] = [
        [
            parts.evidence(number(trial.rps), trial),
            name,
            METRICS[metric].label,
            *map(number, (times.p50, times.p99)),
        ]
        for trial in _shown(study)
        for name, point in trial.workloads.items()
        for metric in CHAIN_METRICS
        if (times := getattr(point, f"{metric}_ms"))
    ]
    header = ["Load\n/s", "Chain to", "Measure", "Chain's\nP50 ms", "Chain's\nP99 ms"]
    return Grid(header, rows).decided_by("Chain to", "Measure", "Chain's\nP99 ms")


def _loads(study: CapacityStudy, *, wide: bool) -> Grid:
    """Latency against load, as perf_analyzer's users know it."""

    def row(trial: Trial, name: str, times: dict[str, Cell]) -> dict[str, Cell]:
        point = trial.workloads[name]
        split = point.time_split or TimeSplit(client_ms=0)
        answered = (
            None if point.ok is None else point.ok / max(point.scheduled, 1) * (point.served_share or 1)
        )
        return {
            "Load\n/s": parts.evidence(number(trial.rps), trial),
            "Workload": name * (len(trial.workloads) > 1),
            "Offered\n/s": number(point.offered_rps) * wide,
            "Goodput\n/s": number(point.goodput_rps) * wide,
            "Answered": percent(answered, 1),
            **times,
            "Queue\nms": number(split.queue_ms),
            "Compute\nms": number(split.compute_ms),
            "W": number(trial.mean_w),
            "Outcome": parts.own_outcome(trial, point),
        }

    shown = [(trial, name) for trial in _shown(study) for name in trial.workloads]
    points = [trial.workloads[name] for trial, name in shown]
    times = parts.time_cells(points, (50, 90, 95, 99) if study.rates else (50, 99), TOKEN_METRICS)
    grid = Grid.of(row(*each, own) for each, own in zip(shown, times, strict=True))
    return grid.without_empty_columns().decided_by("Workload", "Outcome", parts.deciding_heading(points))


KIND = StudyKind("capacity", CapacityStudy, write_capacity_report, print_capacity)
