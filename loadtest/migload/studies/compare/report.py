"""A comparison's results: in the terminal, and as report.html, compare.md, compare.csv and junit.xml."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from migload.common.csv_output import write_named_rows
from migload.common.errors import Exit
from migload.common.wording import ABSENT, count, money, number, percent
from migload.report.blocks import Cell, Grid, Linked, Links, Notices, Tone, Toned, verdict_cell
from migload.report.gpus import gpu_bars
from migload.report.junit import OUTCOME_OF_VERDICT, Case, write_junit
from migload.report.layouts import layout_notation
from migload.report.page import Page
from migload.report.terminal import print_grids, say
from migload.report.traffic import trace_blocks
from migload.results.summary import deciding_bound
from migload.scenario.files import stored_scenario
from migload.scenario.layout import Layout
from migload.scenario.slo import CHAIN_METRICS, TOKEN_METRICS
from migload.scenario.workload import Workload
from migload.studies.capacity import report_parts as parts
from migload.studies.capacity.answer import counted, first_to_miss, missed_bound, sizing_sentence
from migload.studies.capacity.charts import MOST_CHARTED_WORKLOADS, goodput_chart, latency_charts
from migload.studies.compare import charts
from migload.studies.compare.answer import telling_bounds
from migload.studies.compare.document import Comparison, Criterion, LayoutResult
from migload.studies.compare.ranking import capacity_range
from migload.studies.kinds import StudyKind

_MOST_CHARTED_LAYOUTS = 6
_MOST_BOUNDS = 2

_ON_RANKS = (
    "Layouts are ranked by the SLOs that they meet at the scenario's rate, then by capacity, energy per good "
    "request and GPUs. Two figures tie if their ranges overlap, and = marks a tie with the best of those "
    "left. The next rank skips a number only for a layout that is clearly ahead of it."
)
_ON_ENERGY = " The range of energy holds every repeat, and 2.5% more at each end for the meter."
_ON_DRIFT = (
    " The range for ranks is how far a second search may come out by chance, either way. Unlike the 95% "
    "range, it makes no allowance for slow spells, which lower every layout alike."
)
_ON_MEANS = "The verdict and the attainment count all requests of the repeats together."
_FLOORS = {
    "max-rate": "none up to --max-rate",
    "generator": "none up to the generator's limit",
    "invalid": "none in valid trials",
}
_CRITERIA: dict[Criterion, str] = {
    "slos": "SLOs met",
    "capacity": "capacity",
    "energy": "energy",
    "cost": "GPUs",
}
_UNTUNED = "Each layout ran with the batching it was given. Add --tune to fit the batching to each slice."


def write_comparison_report(study: Comparison, folder: Path) -> None:
    _page(study).write(folder / "report.html", folder / "compare.md")
    write_named_rows(folder / "compare.csv", [_csv_row(study, layout) for layout in study.layouts])
    seconds = sum(trial.cost_s for layout in study.layouts for trial in layout.trials)
    write_junit(folder / "junit.xml", "migload compare", list(_cases(study)), seconds)


def print_comparison(study: Comparison, folder: Path) -> None:
    print_grids(_ranking(study, wide=False), _limits(study), _costs(study), _interference(study))
    for failure in _failures(study):
        say(failure, "bad", label="Failed: ")
    for sentence in _untuned(study):
        say(sentence)
    if study.tuned and study.complete:
        say(f"The tuned layouts are in {folder / 'tuned.yaml'}")
    parts.print_ending(study, _tone(study), folder, *_sizing(study))


def _untuned(study: Comparison) -> list[str]:
    """The demo takes no flags."""
    return [_UNTUNED] * (any(layout.rank for layout in study.layouts) and not (study.tuned or study.is_demo))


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
    metered = any(layout.j_range for layout in ranked)
    page.section(
        "",
        *_sizing(study),
        _ranking(study, wide=True),
        Notices(_failures(study), "bad"),
        Notices([*study.warnings, *_untuned(study)]),
        _ON_RANKS + _ON_ENERGY * metered + _ON_DRIFT * _has_drift(study) if ranked[1:] else None,
        charts.capacities(ranked, study.base_rps, _MOST_CHARTED_LAYOUTS) if ranked[1:] else None,
    )
    page.section(
        "What limits each layout",
        parts.on_estimates(r.capacity for r in ranked) if ranked else None,
        _limits(study),
    )
    page.section("Layouts", *(bar for layout in ranked for bar in gpu_bars(layout.endpoints, layout.name)))
    page.section("Cost", _costs(study), _on_costs(study))
    page.section("Traces", *trace_blocks(study.traffic))
    if study.tuned:
        settings = [[r.name, layout_notation(Layout.model_validate(r.layout), settings=True)] for r in ranked]
        page.section("Tuned settings", Grid(["Layout", "Slices"], settings))
    if ranked:
        _add_measurements(page, study, ranked)
    # A simulated trial leads nowhere, so only those of the charted layouts are worth their rows.
    listed = ranked[:_MOST_CHARTED_LAYOUTS] if study.settings.get("profile") else study.layouts
    if (trials := parts.trials_grid({layout.name: layout.trials for layout in listed})).rows:
        page.section("Trials", parts.ON_TRIALS, trials)
    if (interference := _interference(study)).rows:
        page.section("Interference", parts.ON_INTERFERENCE, interference)
    made = "Each layout ran this load, and a search then scaled it."
    return page.conditions(study.command, study.scenario, made, layouts=[r.name for r in study.layouts])


def _add_measurements(page: Page, study: Comparison, ranked: Sequence[LayoutResult]) -> None:
    shown = ranked[:_MOST_CHARTED_LAYOUTS]
    workloads: Sequence[Workload] = stored_scenario(study.scenario).workloads
    if len(workloads) > MOST_CHARTED_WORKLOADS:
        limiting = {layout.capacity.workload for layout in shown}
        workloads = sorted(workloads, key=lambda w: w.name not in limiting)[:MOST_CHARTED_WORKLOADS]
    trials = {layout.name: layout.trials for layout in shown}
    only = f" The charts show the first {len(shown)} layouts." if len(ranked) > len(shown) else ""
    page.section(
        "Latency and goodput by load",
        parts.ON_MARKERS + only,
        *(chart for workload in workloads for chart in latency_charts(workload, trials)),
        goodput_chart(trials),
    )
    emulated = study.origin and study.origin.kind == "emulated"
    unmetered = "Emulated servers draw no power." if emulated else ranked[0].power_absent
    energy = charts.energy(ranked, _MOST_CHARTED_LAYOUTS, next(iter(telling_bounds(ranked)), None))
    page.section(
        f"At the scenario's {number(study.base_rps, '/s')}",
        charts.attainment(shown, workloads),
        energy,
        None if energy.traces else f"There is no chart of energy against latency. {unmetered}",
        _own_rate(ranked),
        _ON_MEANS if any(layout.references[1:] for layout in ranked) else None,
    )
    page.section("Where the time went", *(charts.time_split(shown, workload.name) for workload in workloads))


def _ranking(study: Comparison, *, wide: bool) -> Grid:
    ranks = [layout.rank for layout in study.layouts]
    own_rate = number(study.base_rps, "/s")
    verdict, capacity = f"SLOs at\n{own_rate}", f"Capacity\n{_unit(study)}/s"
    mean = "mean " * any(layout.references[1:] for layout in study.layouts)
    energy = f"{mean.title()}J per\ngood\nrequest"
    notable = [each for each in telling_bounds(study.layouts) if each.notable][:_MOST_BOUNDS]
    bounds = {f"{b.workload}\n{parts.time_heading(mean + b.bound.name)}": b.by_layout for b in notable}

    def row(layout: LayoutResult) -> dict[str, Cell]:
        cells: dict[str, Cell] = {
            "Rank": f"{layout.rank}{'=' * (ranks.count(layout.rank) > 1)}" if layout.rank else ABSENT,
            "Layout": _name(layout),
            verdict: Toned("failed", "bad")
            if layout.verdict == "failed"
            else verdict_cell(layout.verdict, layout.conclusive),
        }
        for heading, by_layout in bounds.items():
            own = by_layout.get(layout.name)
            cells[heading] = parts.time_cell(own.observed_ms, own.met) if own else ABSENT
        cells[f"Figures at\n{own_rate}"] = _repeats(layout) if wide else ""
        # The terminal has no room for these beside the bounds, and `_limits` has them too.
        if wide or not bounds:
            cells[capacity] = parts.capacity_cell(layout.capacity)
            cells |= [_ranges(study, layout).popitem()]
        criterion = _CRITERIA[layout.behind_on] if layout.behind_on else ""
        return cells | {
            energy: number(layout.j_per_good_request),
            f"{mean.title()}J per\noutput\ntoken": number(layout.j_per_output_token),
            "Behind" if wide else "Behind\non": criterion and f"{layout.behind}, on " * wide + criterion,
        }

    grid = Grid.of(map(row, study.layouts)).without_empty_columns()
    by_energy = any(layout.rank == 1 and layout.ahead_by == "energy" for layout in study.layouts)
    return grid.decided_by("Layout", [*bounds, verdict][0], energy if by_energy else capacity)


def _limits(study: Comparison) -> Grid:
    rows = (
        {
            "Layout": layout.name,
            f"Capacity\n{_unit(study)}/s": parts.capacity_cell(layout.capacity),
            **_ranges(study, layout),
            "First to miss its SLO": _limit(layout),
        }
        for layout in study.layouts
        if layout.rank
    )
    return Grid.of(rows).without_empty_columns().decided_by("95% range", "First to miss its SLO")


def _ranges(study: Comparison, layout: LayoutResult) -> dict[str, str]:
    """The last is the one that ranks it."""
    ranges = {"95% range": parts.range_cell(layout.capacity)}
    if _has_drift(study):
        ranges["Range\nfor ranks"] = parts.span(*capacity_range(layout)) if layout.capacity_rps else ABSENT
    return ranges


def _unit(study: Comparison) -> str:
    return counted([trial for layout in study.layouts for trial in layout.trials])


def _has_drift(study: Comparison) -> bool:
    """Ranks then go by ranges other than the 95% ones."""
    ranked = [layout for layout in study.layouts if layout.rank]
    return len(ranked) > 1 and any(layout.capacity.drift for layout in ranked)


def _name(layout: LayoutResult) -> Cell:
    """It leads to its run at the scenario's rate, if there is only one."""
    return layout.name if layout.references[1:] else parts.evidence(layout.name, layout.reference)


def _repeats(layout: LayoutResult) -> Cell:
    if not layout.references[1:]:
        return ""
    runs = [
        parts.evidence(f"{at}{' (invalid)' * run.invalid}", run)
        for at, run in enumerate(layout.references, 1)
    ]
    links = [run for run in runs if isinstance(run, Linked)]
    return Links("mean of runs", links) if links else f"mean of {len(runs)} runs"


def _limit(layout: LayoutResult) -> str:
    found = layout.capacity
    if found.rps and found.high_rps is None:
        return _FLOORS.get(found.limit, "no limit found")
    why = missed_bound(found, layout.trials) or "overloaded"
    return f"{first_to_miss(found)} ({why})" if found.workload else ABSENT


def _costs(study: Comparison) -> Grid:
    unit = "GPUs" if any(layout.gpus for layout in study.layouts) else "Copies"
    rows = (
        {
            "Layout": layout.name,
            "Requests/s": number(sizing.target_rps),
            "Low end of\nits range": ABSENT if sizing.headroom is None else number(sizing.each_rps),
            f"{unit}\nneeded": count(sizing.gpus or sizing.copies),
            "Headroom": ABSENT if sizing.headroom is None else f"{sizing.headroom:.0%}",
            "Their cost\nper hour": money(sizing.price_per_hour),
            "Cost per\nmillion requests": money(sizing.cost_per_million),
        }
        for layout in study.layouts
        if (sizing := layout.sizing)
    )
    return Grid.of(rows).without_empty_columns().decided_by(f"{unit}\nneeded", "Cost per\nmillion requests")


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
    shown = [(name, layout) for name in layouts[0].workloads for layout in layouts]
    points = [layout.workloads[name] for name, layout in shown]
    times = parts.time_cells(points, (50, 99), (*CHAIN_METRICS, *TOKEN_METRICS))
    rows = (
        {
            "Workload": name,
            "Layout": _name(layout),
            "Runs": _repeats(layout),
            "Verdict": verdict_cell(point.verdict, point.conclusive),
            "Attainment": percent(point.attainment),
            "Goodput/s": number(point.goodput_rps),
            **own,
            "Output\ntokens/s": number(point.output_tokens_per_s or None),
        }
        for (name, layout), point, own in zip(shown, points, times, strict=True)
    )
    return (
        Grid.of(rows).without_empty_columns().decided_by("Layout", "Verdict", parts.deciding_heading(points))
    )


def _interference(study: Comparison) -> Grid:
    return parts.interference_grid({r.name: (r.interference, r.trials) for r in study.layouts})


def _failures(study: Comparison) -> list[str]:
    return [f"{layout.name}: {layout.reason}" for layout in study.layouts if layout.reason]


def _sizing(study: Comparison) -> list[str]:
    """Of layouts that tie, the cheapest comes first."""
    best, *others = study.layouts
    if not best.sizing:
        return []
    cheapest = any(other.rank == best.rank and other.price > best.price for other in others)
    name = best.name + ", the cheapest of those that tie" * cheapest
    return [f"{name}: {sizing_sentence(best.sizing, counted(best.trials))}"]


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
        | {"complete": str(study.complete).lower(), "limiting_bound": found.bound}
        | layout.model_dump(include={"behind", "behind_on"})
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
            bound = deciding_bound(point.bounds)
            time = bound.reading if bound else f"P99 {number(point.p99_ms, 'ms')}"
            message = f"attainment {percent(point.attainment)}, {'mean ' * bool(layout.references[1:])}{time}"
            yield Case(
                f"migload.{layout.name}", f"{name} meets its SLO", OUTCOME_OF_VERDICT[point.verdict], message
            )


KIND = StudyKind("compare", Comparison, write_comparison_report, print_comparison)
