"""A plan, in the terminal and as report.html."""

import shlex
from pathlib import Path

from migload.common.files import PROFILE_FILE, SCENARIO_FILE
from migload.planning.folder import alike_gpus
from migload.planning.plan import LAYOUT, Plan
from migload.planning.report import changes, charts, outlook, sentences, tables
from migload.report.blocks import Code, Grid, Notices
from migload.report.page import Page
from migload.report.terminal import print_grids, say, say_path, say_warnings
from migload.report.traffic import trace_blocks

_MOST_BARS = 40
_MOST_PRINTED_GPUS = 16
_MOST_STEPS = 200


def write_plan_report(plan: Plan, folder: Path, verdict: str | None = None, runs: Grid | None = None) -> None:
    """`verdict` and `runs` say how the plan did live."""
    page = Page("Fleet plan", sentences.opening(plan), sentences.tone(plan), sentences.badges(plan))
    page.section(
        "",
        Notices([text for text in (outlook.spikes(plan), outlook.uncovered(plan)) if text]),
        changes.summary(plan),
        sentences.margin(plan),
        sentences.uniformity(plan),
        sentences.speed_margin(plan),
        sentences.apart(plan),
        verdict or sentences.untried(plan),
        tables.what_ifs(plan),
        Notices(plan.warnings),
        tables.facts(plan),
    )
    if running_out := outlook.running_out(plan):
        page.section(
            "Growth", running_out, outlook.growth_chart(plan), outlook.months(plan), outlook.ON_MONTHS
        )
    page.section(
        "Steps", changes.safety(plan), changes.steps(plan, _MOST_STEPS), changes.more_steps(plan, _MOST_STEPS)
    )
    page.section("Tokens", tables.token_costs(plan), sentences.token_basis(plan))
    page.section("Live runs", runs)
    stretches = {name: plan.sizes[result.group].stretch for name, result in plan.predicted.items()}
    sized_at_s = {name: stretch.start_s for name, stretch in stretches.items() if stretch}
    page.section("Traffic", *trace_blocks(plan.traffic, sized_at_s=sized_at_s))
    page.section(f"{sentences.unit_heading(plan)} by hour", sentences.saving(plan), charts.hourly_chart(plan))
    if scaling := outlook.scaling(plan):
        blocks = (outlook.scaled_workloads(plan), outlook.scaling_chart(plan), outlook.on_scaling(plan))
        page.section("Autoscaling", scaling, *blocks)
    groups = alike_gpus(plan)
    hidden = len(groups) - _MOST_BARS
    more = f"The other {hidden:,} layouts are in plan.json." if hidden > 0 else None
    page.section(
        sentences.unit_heading(plan),
        *(charts.gpu_bar(gpu, count, plan.rules.cores) for gpu, count in groups[:_MOST_BARS]),
        more,
    )
    page.section("Nodes", tables.nodes(plan))
    page.section(
        "Predicted",
        tables.workloads(plan),
        tables.streams(plan),
        tables.chains(plan),
        tables.ranges(plan),
        tables.ranges_note(plan),
        charts.load_chart(plan),
    )
    page.section("Slices", tables.slices(plan), *sentences.left_out(plan))
    page.section("How it was sized", *sentences.method(plan))
    page.section("Next", *(Code(command) for command in _commands(plan, folder).values()))
    page.write(folder / "report.html")
    outlook.write_budget(plan, folder)


def print_plan(plan: Plan, folder: Path, verdict: str | None = None, runs: Grid | None = None) -> None:
    say(sentences.opening(plan), sentences.tone(plan), bold=True)
    for sentence in filter(None, (outlook.spikes(plan), outlook.uncovered(plan))):
        say(sentence, "warn")
    notes = (
        changes.summary,
        sentences.margin,
        sentences.uniformity,
        sentences.speed_margin,
        sentences.apart,
        sentences.saving,
    )
    for sentence in filter(None, (note(plan) for note in notes)):
        say(sentence)
    groups = alike_gpus(plan)
    rows = [[tables.gpu_label(gpu, count), tables.contents(gpu)] for gpu, count in groups]
    gpus = Grid([sentences.unit_heading(plan), "Slices"], rows) if len(groups) <= _MOST_PRINTED_GPUS else None
    nodes = tables.nodes(plan)
    print_grids(
        tables.what_ifs(plan),
        tables.peaks(plan),
        gpus,
        nodes if len(nodes.rows) <= _MOST_PRINTED_GPUS else None,
    )
    print_grids(changes.steps(plan, _MOST_PRINTED_GPUS))
    for sentence in filter(None, (changes.more_steps(plan, _MOST_PRINTED_GPUS), changes.safety(plan))):
        say(sentence, "warn" if plan.changes and plan.changes.short else "plain")
    for sentence in sentences.left_out(plan)[:_MOST_PRINTED_GPUS]:
        say(sentence)
    print_grids(tables.workloads(plan), tables.streams(plan), tables.chains(plan), tables.ranges(plan))
    if note := tables.ranges_note(plan):
        say(note)
    if basis := sentences.token_basis(plan):
        print_grids(tables.token_costs(plan))
        say(basis)
    if scaling := outlook.scaling(plan):
        print_grids(outlook.scaled_workloads(plan))
        say(scaling, bold=True)
        say(outlook.on_scaling(plan))
    if running_out := outlook.running_out(plan):
        print_grids(outlook.months(plan))
        say(running_out, bold=True)
        say(outlook.ON_MONTHS)
    print_grids(runs)
    say()
    if verdict := verdict or sentences.untried(plan):
        say(verdict, sentences.tone(plan), bold=True)
    if plan.cost_per_hour or plan.estimated_w:
        say(" ".join(f"{label}: {value}." for label, value in tables.facts(plan).items[3:]))
    say_warnings(plan.warnings)
    say(f"Figures: {', '.join(sentences.badges(plan))}.")
    say_path("Report", folder / "report.html")
    if plan.growth:
        say_path("Budget", folder / outlook.BUDGET_FILE)
    for label, command in _commands(plan, folder).items():
        say_path(label, command)


def _commands(plan: Plan, folder: Path) -> dict[str, str]:
    scenario, profile = (shlex.quote(str(folder / name)) for name in (SCENARIO_FILE, PROFILE_FILE))
    on_triton = all(entry.instances for gpu in plan.gpus for entry in gpu.slices)
    return ({"Emulate": f"migload run {scenario} --emulate {profile}"} if on_triton else {}) | {
        "Run": f"migload run {scenario}",
        "Confirm": f"migload confirm {shlex.quote(str(folder))}",
        "Deploy": f"migload deploy {scenario} --layout {LAYOUT} --target kubernetes --out deploy-{LAYOUT}",
    }
