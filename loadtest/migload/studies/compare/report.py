"""A comparison's results: in the terminal, and as report.html, compare.md, compare.csv and junit.xml."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from migload.common.csv_output import write_named_rows
from migload.common.errors import Exit
from migload.common.wording import ABSENT, count, money, number, percent
from migload.report.blocks import Cell, Grid, Notices, Tone, Toned, verdict_cell
from migload.report.gpus import gpu_bars
from migload.report.junit import OUTCOME_OF_VERDICT, Case, write_junit
from migload.report.layouts import layout_notation
from migload.report.page import Page
from migload.report.terminal import print_grids, say
from migload.report.traffic import trace_blocks
from migload.scenario.files import stored_scenario
from migload.scenario.layout import Layout
from migload.scenario.workload import Workload
from migload.studies.capacity import report_parts as parts
from migload.studies.capacity.answer import counted, first_to_miss, sizing_sentence
from migload.studies.capacity.charts import MOST_CHARTED_WORKLOADS, goodput_chart, latency_charts
from migload.studies.compare import charts
from migload.studies.compare.document import Comparison, LayoutResult
from migload.studies.kinds import StudyKind

_MOST_CHARTED_LAYOUTS = 6

_ON_RANKS = (
    "Layouts are ranked by the SLOs they meet at the scenario's rate, then by capacity, energy per good "
    "request and cost. Capacities whose 95% ranges overlap count as equal, and = marks a tie. For that test, "
    "a range leaves out its allowance for the host's slow spells, which would lower every layout alike."
)
_UNTUNED = "Each layout ran with the batching it was given. Add --tune to fit the batching to each slice."


def write_comparison_report(study: Comparison, folder: Path) -> None:
    _page(study).write(folder / "report.html", folder / "compare.md")
    write_named_rows(folder / "compare.csv", [_csv_row(study, layout) for layout in study.layouts])
    seconds = sum(trial.cost_s for layout in study.layouts for trial in layout.trials)
    write_junit(folder / "junit.xml", "migload compare", list(_cases(study)), seconds)


def print_comparison(study: Comparison, folder: Path) -> None:
    print_grids(_ranking(study, wide=False), _costs(study), _interference(study))
    for failure in _failures(study):
        say(failure, "bad", label="Failed: ")
    if not study.tuned:
        say(_UNTUNED)
    elif study.complete:
        say(f"The tuned layouts are in {folder / 'tuned.yaml'}")
    parts.print_ending(study, _tone(study), folder, *_sizing(study))


def _tone(study: Comparison) -> Tone:
    if not study.complete:
        return "warn"
    return "good" if any(layout.verdict == "met" for layout in study.layouts) else "bad"


def _page(study: Comparison) -> Page:
    page = Page(
        "Layout comparison",
        study.answer,
        _tone(study),
        parts.badges(study, "tuned" if study.tuned else "untuned"),
    )
    ranked = [layout for layout in study.layouts if layout.rank]
    page.section(
        "",
        *_sizing(study),
        _ranking(study, wide=True),
        Notices(_failures(study), "bad"),
        Notices([*study.warnings, *([] if study.tuned else [_UNTUNED])]),
        charts.capacities(ranked, study.base_rps, _MOST_CHARTED_LAYOUTS),
    )
    page.section("Layouts", *(bar for layout in ranked for bar in gpu_bars(layout.endpoints, layout.name)))
    page.section("Cost", _costs(study), _on_costs(study))
    page.section("Traces", *trace_blocks(study.traffic))
    if study.tuned:
        settings = [[r.name, layout_notation(Layout.model_validate(r.layout), settings=True)] for r in ranked]
        page.section("Tuned settings", Grid(["Layout", "Slices"], settings))
    if ranked:
        _add_measurements(page, study, ranked)
    page.section("Trials", parts.trials_grid({r.name: r.trials for r in ranked[:_MOST_CHARTED_LAYOUTS]}))
    page.section("Interference", _interference(study))
    page.section("How to read it", f"{_ON_RANKS} {parts.ON_RANGES}")
    return page.how_to_repeat(study.command, study.scenario)


def _add_measurements(page: Page, study: Comparison, ranked: Sequence[LayoutResult]) -> None:
    shown = ranked[:_MOST_CHARTED_LAYOUTS]
    workloads: Sequence[Workload] = stored_scenario(study.scenario).workloads
    if len(workloads) > MOST_CHARTED_WORKLOADS:
        limiting = {layout.capacity.workload for layout in shown}
        workloads = sorted(workloads, key=lambda w: w.name not in limiting)[:MOST_CHARTED_WORKLOADS]
    trials = {layout.name: layout.trials for layout in shown}
    only = f" The charts show the best {len(shown)} layouts." if len(ranked) > len(shown) else ""
    page.section(
        "Latency and goodput by load",
        parts.ON_MARKERS + only,
        *(chart for workload in workloads for chart in latency_charts(workload, trials)),
        goodput_chart(trials),
    )
    energy = charts.energy(ranked, _MOST_CHARTED_LAYOUTS)
    page.section(
        f"At the scenario's {number(study.base_rps, '/s')}",
        charts.attainment(shown, workloads),
        energy,
        None if energy.traces else f"There is no chart of energy against latency. {ranked[0].power_absent}",
        _own_rate(shown),
    )
    page.section("Where the time went", *(charts.time_split(shown, workload.name) for workload in workloads))


def _ranking(study: Comparison, *, wide: bool) -> Grid:
    ranks = [layout.rank for layout in study.layouts]

    def row(layout: LayoutResult) -> dict[str, Cell]:
        slices = layout_notation(Layout.model_validate(layout.layout))
        named_so = layout.name.replace("+", " + ") == slices
        return {
            "Rank": f"{layout.rank}{'=' * (ranks.count(layout.rank) > 1)}" if layout.rank else ABSENT,
            "Layout": parts.evidence(layout.name, layout.reference),
            "Slices": slices if wide and not named_so else "",
            f"SLOs at\n{number(study.base_rps, '/s')}": Toned("failed", "bad")
            if layout.verdict == "failed"
            else verdict_cell(layout.verdict, layout.conclusive),
            f"Capacity\n{counted([t for each in study.layouts for t in each.trials])}/s": parts.capacity_cell(
                layout.capacity
            ),
            "95% range": parts.range_cell(layout.capacity),
            "First to miss\nits SLO": first_to_miss(layout.capacity)
            if wide
            else layout.capacity.workload or ABSENT,
            "J per good\nrequest": number(layout.j_per_good_request),
            "J per output\ntoken": number(layout.j_per_output_token),
        }

    return Grid.of(map(row, study.layouts)).without_empty_columns()


def _costs(study: Comparison) -> Grid:
    unit = "GPUs" if any(layout.gpus for layout in study.layouts) else "Copies"
    return Grid.of(
        {
            "Layout": parts.evidence(layout.name, layout.reference),
            "Requests/s": number(sizing.target_rps),
            "Low end of\nits range": ABSENT if sizing.headroom is None else number(sizing.each_rps),
            f"{unit}\nneeded": count(sizing.gpus or sizing.copies),
            "Headroom": ABSENT if sizing.headroom is None else f"{sizing.headroom:.0%}",
            "Their cost\nper hour": money(sizing.price_per_hour),
            "Cost per\nmillion requests": money(sizing.cost_per_million),
        }
        for layout in study.layouts
        if (sizing := layout.sizing)
    ).without_empty_columns()


def _on_costs(study: Comparison) -> str | None:
    sizing = next((layout.sizing for layout in study.layouts if layout.sizing), None)
    if not sizing:
        return None
    low_end = (
        "Each count uses the low end of the layout's 95% range, and not the capacity in the middle of it."
    )
    sentences = [low_end] * (sizing.headroom is not None)
    if sizing.price_per_hour:
        each = money(sizing.price_per_hour / (sizing.gpus or sizing.copies))
        sentences.append(
            f"Costs are at {each} for each {'GPU' if sizing.gpus else 'copy'} and hour, from --price."
        )
    return " ".join(sentences)


def _own_rate(layouts: Sequence[LayoutResult]) -> Grid:
    rows: list[list[Cell]] = [
        [
            name,
            parts.evidence(layout.name, layout.reference),
            verdict_cell(point.verdict, point.conclusive),
            percent(point.attainment),
            *map(number, (point.goodput_rps, point.p50_ms, point.p99_ms)),
            *(
                number(times.p99) if times else ""
                for times in (point.end_to_end_ms, point.end_to_end_ttft_ms, point.ttft_ms, point.tpot_ms)
            ),
            number(point.output_tokens_per_s) if point.output_tokens_per_s else "",
        ]
        for name in layouts[0].workloads
        for layout in layouts
        for point in [layout.workloads[name]]
    ]
    header = ["Workload", "Layout", "Verdict", "Attainment", "Goodput/s", "P50 ms", "P99 ms"]
    header += ["End to end\nP99 ms", "End to end,\nfirst token\nP99 ms"]
    header += ["First token\nP99 ms", "Per token\nP99 ms", "Output\ntokens/s"]
    return Grid(header, rows).without_empty_columns()


def _interference(study: Comparison) -> Grid:
    return parts.interference_grid({layout.name: layout.interference for layout in study.layouts})


def _failures(study: Comparison) -> list[str]:
    return [f"{layout.name}: {layout.reason}" for layout in study.layouts if layout.reason]


def _sizing(study: Comparison) -> list[str]:
    best = study.layouts[0]
    return [f"{best.name}: {sizing_sentence(best.sizing, counted(best.trials))}"] if best.sizing else []


def _csv_row(study: Comparison, layout: LayoutResult) -> dict[str, object]:
    found, sizing = layout.capacity, layout.sizing
    return (
        {"format": study.format, "layout": layout.name}
        | layout.model_dump(include={"rank", "verdict", "capacity_rps"})
        | found.model_dump(include={"low_rps", "high_rps", "limit"})
        | {"limiting_workload": found.workload, "limiting_server": found.server}
        | {"j_per_good_request": layout.j_per_good_request, "gpus_needed": sizing and sizing.gpus}
        | {"cost_per_million": sizing and sizing.cost_per_million, "reason": layout.reason}
        | {"origin": str(layout.origin or ""), "tuned": str(study.tuned).lower()}
        | {"complete": str(study.complete).lower()}
        | ({"j_per_output_token": layout.j_per_output_token} if layout.j_per_output_token else {})
    )


def _cases(study: Comparison) -> Iterator[Case]:
    outcome = {Exit.OK: "met", Exit.MISSED: "missed"}.get(study.exit_status(), "invalid")
    answer = parts.labelled_answer(study)
    yield Case("migload.compare", "some layout meets the SLOs", OUTCOME_OF_VERDICT[outcome], answer)
    for layout in study.layouts:
        if not layout.workloads:
            yield Case(
                f"migload.{layout.name}", "runs", "error" if layout.reason else "skipped", layout.reason or ""
            )
        for name, point in layout.workloads.items():
            message = f"attainment {percent(point.attainment)}, P99 {number(point.p99_ms, 'ms')}"
            yield Case(
                f"migload.{layout.name}", f"{name} meets its SLO", OUTCOME_OF_VERDICT[point.verdict], message
            )


KIND = StudyKind("compare", Comparison, write_comparison_report, print_comparison)
