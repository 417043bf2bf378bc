"""A plan, in the terminal and as report.html."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from migload.common.files import PROFILE_FILE, SCENARIO_FILE
from migload.common.wording import plural
from migload.planning.folder import alike_gpus, given_scenario
from migload.planning.plan import LAYOUT, Plan
from migload.planning.report import changes, charts, explanation, latencies, outlook, sentences, tables
from migload.report.blocks import Code, Grid, Notices, Tone
from migload.report.page import Page
from migload.report.terminal import print_grids, say, say_path, say_warnings
from migload.report.traffic import trace_blocks

_MOST_BARS = 40
_MOST_PRINTED_GPUS = 16
_MOST_STEPS = 200


class LiveOutcome(NamedTuple):
    """How a plan did when it was confirmed."""

    verdict: str | None = None
    note: str = ""
    tone: Tone | None = None
    badges: Sequence[str] = ()
    runs: Sequence[Grid] = ()
    """The first has the verdicts."""
    warnings: Sequence[str] = ()
    command: Sequence[str] = ()


_NOT_RUN = LiveOutcome()


def write_plan_report(plan: Plan, folder: Path, live: LiveOutcome = _NOT_RUN) -> None:
    opening, badges = sentences.opening(plan), [*sentences.badges(plan), *live.badges]
    lead = f"{live.verdict} The plan has {plural(plan.gpu_count, plan.unit)}." if live.verdict else opening
    page = Page("Fleet plan", lead, live.tone or sentences.tone(plan), badges)
    page.section(
        "",
        *live.runs[:1],
        live.note,
        Notices([*_cautions(plan), *_warnings(plan, live)]),
        tables.facts(plan),
        opening if live.verdict else None,
        changes.summary(plan),
        _why(plan),
        explanation.causes(plan),
        _spare(plan),
        explanation.fleets(plan),
        tables.what_ifs(plan),
        _joined(*_basis(plan), None if live.verdict else sentences.untried(plan)),
    )
    page.section("Live runs", *live.runs[1:])
    page.section("Models", explanation.models(plan, wide=True), explanation.on_models(plan))
    if running_out := outlook.running_out(plan):
        page.section(
            "Growth", running_out, outlook.growth_chart(plan), outlook.months(plan), outlook.ON_MONTHS
        )
    page.section(
        "Steps", changes.safety(plan), changes.steps(plan, _MOST_STEPS), changes.more_steps(plan, _MOST_STEPS)
    )
    page.section("Tokens", tables.token_costs(plan), sentences.token_basis(plan))
    stretches = {name: plan.sizes[result.group].stretch for name, result in plan.predicted.items()}
    sized_at_s = {name: stretch.start_s for name, stretch in stretches.items() if stretch}
    page.section("Traffic", *trace_blocks(plan.traffic, sized_at_s=sized_at_s))
    page.section(f"{sentences.unit_heading(plan)} by hour", sentences.saving(plan), charts.hourly_chart(plan))
    if scaling := outlook.scaling(plan):
        blocks = (outlook.scaled_workloads(plan), outlook.scaling_chart(plan), outlook.on_scaling(plan))
        page.section("Autoscaling", scaling, *blocks)
    groups = alike_gpus(plan)
    page.section(
        sentences.unit_heading(plan),
        *(charts.gpu_bar(gpu, count, plan.rules.cores) for gpu, count in groups[:_MOST_BARS]),
        _more(len(groups), "layouts"),
    )
    nodes = tables.nodes(plan)
    page.section(
        "Nodes", replace(nodes, rows=nodes.rows[:_MOST_BARS]), _more(len(nodes.rows), "kinds of node")
    )
    page.section("Predicted", *_predicted(plan), sentences.on_times(plan), tables.chains(plan))
    page.section("Slices", tables.slices(plan), *sentences.left_out(plan))
    page.section("How it was sized", *sentences.method(plan))
    page.section("Next", *(Code(command) for command in _commands(plan, folder).values()))
    page.conditions(live.command or plan.command, given_scenario(folder), layouts=())
    page.write(folder / "report.html")
    outlook.write_budget(plan, folder)


def print_plan(plan: Plan, folder: Path, live: LiveOutcome = _NOT_RUN) -> None:
    say(sentences.opening(plan), sentences.tone(plan), bold=True)
    for sentence in _cautions(plan):
        say(sentence, "warn")
    for sentence in filter(None, (changes.summary(plan), _why(plan))):
        say(sentence)
    print_grids(explanation.causes(plan), explanation.models(plan, wide=False), tables.peaks(plan))
    say()
    for sentence in filter(None, (sentences.saving(plan), _spare(plan), _joined(*_basis(plan)))):
        say(sentence)
    groups = alike_gpus(plan)
    rows = [[tables.gpu_label(gpu, count), tables.contents(gpu)] for gpu, count in groups]
    gpus = Grid([sentences.unit_heading(plan), "Slices"], rows) if len(groups) <= _MOST_PRINTED_GPUS else None
    nodes = tables.nodes(plan)
    print_grids(
        tables.what_ifs(plan),
        gpus,
        nodes if len(nodes.rows) <= _MOST_PRINTED_GPUS else None,
    )
    print_grids(changes.steps(plan, _MOST_PRINTED_GPUS))
    for sentence in filter(None, (changes.more_steps(plan, _MOST_PRINTED_GPUS), changes.safety(plan))):
        say(sentence, "warn" if plan.changes and plan.changes.short else "plain")
    for sentence in sentences.left_out(plan)[:_MOST_PRINTED_GPUS]:
        say(sentence)
    print_grids(tables.chains(plan), *_predicted(plan))
    if note := sentences.on_times(plan):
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
    print_grids(*live.runs)
    say()
    if verdict := live.verdict or sentences.untried(plan):
        say(_joined(verdict, live.note), live.tone or sentences.tone(plan), bold=True)
    if costs := tables.running_costs(plan):
        say(" ".join(f"{label}: {value}." for label, value in costs))
    say_warnings(_warnings(plan, live))
    say(f"Figures: {', '.join([*sentences.badges(plan), *live.badges])}.")
    say_path("Report", folder / "report.html")
    if plan.growth:
        say_path("Budget", folder / outlook.BUDGET_FILE)
    for label, command in _commands(plan, folder).items():
        say_path(label, command)


def _joined(*texts: str | None) -> str:
    return " ".join(filter(None, texts))


def _more(count: int, things: str) -> str | None:
    return f"The other {count - _MOST_BARS:,} {things} are in plan.json." if count > _MOST_BARS else None


def _cautions(plan: Plan) -> list[str]:
    return [text for text in (outlook.spikes(plan), outlook.uncovered(plan)) if text]


def _warnings(plan: Plan, live: LiveOutcome) -> list[str]:
    return list(dict.fromkeys([*live.warnings, *plan.warnings]))


def _why(plan: Plan) -> str:
    return _joined(explanation.why(plan), sentences.least(plan))


def _spare(plan: Plan) -> str:
    return _joined(sentences.margin(plan), explanation.next_one(plan))


def _basis(plan: Plan) -> list[str | None]:
    notes = (sentences.assumed, sentences.speed_margin, sentences.uniformity, sentences.apart)
    return [note(plan) for note in notes]


def _predicted(plan: Plan) -> list[Grid]:
    results = latencies.by_workload(plan.predicted, sentences.marked(plan, "Workload"))
    heading = "Assumed range" if plan.margin_assumed else sentences.marked(plan, "95% range")
    return [latencies.bounds(results), latencies.times(results), latencies.ranges(plan.predicted, heading)]


def _commands(plan: Plan, folder: Path) -> dict[str, str]:
    scenario, profile = (shlex.quote(str(folder / name)) for name in (SCENARIO_FILE, PROFILE_FILE))
    on_triton = all(entry.instances for gpu in plan.gpus for entry in gpu.slices)
    commands = {
        "Emulate": f"migload run {scenario} --emulate {profile}" * on_triton,
        "Run": f"migload run {scenario}",
        "Confirm": f"migload confirm {shlex.quote(str(folder))}" * (plan.fits and not plan.confirmed),
        "Deploy": f"migload deploy {scenario} --layout {LAYOUT} --target kubernetes --out deploy-{LAYOUT}"
        * (plan.fits and plan.confirmed is not False),
    }
    return {label: command for label, command in commands.items() if command}
