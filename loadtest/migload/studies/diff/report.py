"""A diff in the terminal, as a page, and as JUnit."""

import os
import shlex
from pathlib import Path

from migload.common.processes import own_command
from migload.common.wording import ABSENT, listing, money, number, percent
from migload.report.blocks import Cell, Grid, Linked, Notices, Tone, Toned
from migload.report.conditions import servers_sentence, workloads_grid
from migload.report.junit import Case, Outcome, write_junit
from migload.report.page import Page
from migload.report.terminal import print_grids, say, say_path, say_warnings
from migload.results.manifest import Origin
from migload.scenario.slo import LATENCY, figure_name
from migload.studies.diff.document import TOPICS, Change, Diff

_SHARES = {"attainment": "attainment", "failed_share": "failed"}
_COUNTS = {"gpus": "GPUs", "hosts": "hosts", "copies": "copies"}
_NAMES = {
    **_SHARES,
    **_COUNTS,
    "j_per_good_request": "J per good request",
    "j_per_output_token": "J per output token",
    "j_per_million": "J per million tokens",
    "output_tokens_per_s": "output tokens/s",
    "ok_rps": "requests/s",
    "capacity_rps": "capacity",
    "slo_met": "SLO",
    "cost_per_hour": "cost per hour",
    "holds": "multiple of the traffic",
}
_SIGNS = {None: "", "at-least": ">", "at-most": "<"}
_PLURALS = {"run": "runs", "capacity": "capacities", "comparison": "comparisons", "plan": "plans"}
_MOST_DIFFERENCES = 40


def print_diff(diff: Diff) -> None:
    for side, folder, origin, _ in _sides(diff):
        say_path(side, f"{folder} ({origin})")
    print_grids(_differences(diff), _table(diff), _readings(diff))
    say()
    say_warnings(_notes(diff))
    say(*_answer(diff), bold=True)


def diff_page(diff: Diff, file: Path) -> Page:
    """Its links lead from `file`."""
    origins = dict.fromkeys(map(str, (diff.before_origin, diff.after_origin)))
    page = Page(f"Diff of two {_PLURALS[diff.kind]}", *_answer(diff), badges=list(origins))
    sides = (
        {"Side": side, "Report": _link(folder, file), "Origin": str(origin), "Command": shlex.join(command)}
        for side, folder, origin, command in _sides(diff)
    )
    page.section("", Notices(_notes(diff)), Grid.of(sides).without_empty_columns().decided_by("Report"))
    page.section("What changed", _differences(diff))
    tolerance = (
        f"A change of under {diff.tolerance * 100:g}% does not count, unless it is in a count or an SLO."
    )
    page.section("Figures", _table(diff), _readings(diff), tolerance if diff.trusted else None)
    if scenario := diff.scenario:
        page.section("Load and SLOs of B", workloads_grid(scenario), servers_sentence(scenario, diff.layouts))
    return page.how_to_repeat(own_command())


def write_cases(diff: Diff, path: Path, *, require_conclusive: bool) -> None:
    """A figure that cannot be told is skipped, unless the gate needs an answer."""
    valid: Outcome = "passed" if diff.trusted else "error"
    said = " ".join([*diff.warnings, *(f"{each.sentence}." for each in diff.differences[:_MOST_DIFFERENCES])])
    cases = [Case("migload.diff", "both results are complete and valid", valid, said)]
    unsure: Outcome = "error" if require_conclusive and diff.trusted else "skipped"
    for change in diff.changes:
        outcome = "failure" if change.outcome == "worse" else "passed" if change.conclusive else unsure
        old, new, _ = _figures(change)
        message = f"{old} before and {new} after: {_finding(change)}"
        cases.append(Case("migload.diff", f"{_label(change)} is no worse", outcome, message))
    write_junit(path, "migload diff", cases)


def _sides(diff: Diff) -> list[tuple[str, str, Origin, list[str]]]:
    return [
        ("A", diff.before, diff.before_origin, diff.before_command),
        ("B", diff.after, diff.after_origin, diff.after_command),
    ]


def _link(folder: str, file: Path) -> Cell:
    report = Path(folder, "report.html").resolve()
    return Linked(folder, os.path.relpath(report, file.parent.resolve())) if report.is_file() else folder


def _notes(diff: Diff) -> list[str]:
    """The warnings that the answer does not give."""
    return diff.warnings[len(diff.obstacles) :]


def _answer(diff: Diff) -> tuple[str, Tone]:
    if not diff.trusted:
        return " ".join(["No verdict.", *diff.obstacles]), "warn"
    verdict, tone = _verdict(diff)
    topics = list(dict.fromkeys(TOPICS[each.topic] for each in diff.differences))
    changed = f"What changed: the {listing(topics, len(TOPICS))}."
    return f"{verdict} {changed if topics else 'Nothing that they record of their set-up differs.'}", tone


def _verdict(diff: Diff) -> tuple[str, Tone]:
    # A lost SLO comes first, and then the bounds, since a sentence names only a few.
    changes = sorted(diff.changes, key=lambda change: (change.metric != "slo_met", not change.bound))

    def named(outcome: str) -> str:
        return listing([_label(change) for change in changes if change.outcome == outcome])

    if diff.regression:
        return f"Regression: B is worse in {named('worse')}.", "bad"
    if not diff.conclusive:
        doubts = [f"{_label(change)} ({_reach(change)})" for change in changes if not change.conclusive]
        return f"Cannot tell: a regression could hide in {listing(doubts)}. {diff.advice}", "warn"
    if better := named("better"):
        return f"No regression, and B is better in {better}.", "good"
    return "No regression: nothing is worse by more than the tolerance.", "good"


def _differences(diff: Diff) -> Grid:
    rows = [
        [
            ": ".join(filter(None, (TOPICS[each.topic], each.label))),
            each.before or ABSENT,
            each.after or ABSENT,
        ]
        for each in diff.differences
    ]
    if len(rows) > _MOST_DIFFERENCES:
        rows[_MOST_DIFFERENCES - 1 :] = [[f"{len(rows) - _MOST_DIFFERENCES + 1:,} more, in --json", "", ""]]
    return Grid(["Difference", "A", "B"], rows)


def _table(diff: Diff) -> Grid:
    header = ["Figure", "A", "B", "Change", "Smallest\nthat shows", "Finding"]
    rows: list[list[Cell]] = [
        [_label(c) + _unit(c), *_figures(c), _smallest(c) or "", _finding(c)] for c in diff.changes
    ]
    return Grid(header, rows).without_empty_columns().decided_by("A", "B", "Finding")


def _readings(diff: Diff) -> Grid:
    rows = [
        [_label(c), *(text or ABSENT for text in c.readings)]
        for c in diff.changes
        if c.readings and any(c.readings)
    ]
    return Grid(["Behind the figure", "A", "B"], rows)


def _figures(change: Change) -> tuple[str, str, str]:
    old, new = change.before, change.after
    if change.metric == "slo_met":
        return "met" if old else "not met", "met" if new else "not met", ""
    if change.metric in _SHARES:
        return percent(old), percent(new), f"{(new - old) * 100:+.2f} points"
    was, now = (_SIGNS[limit] for limit in (change.before_is, change.after_is))
    if change.metric in _COUNTS:
        texts = [f"{n:,.0f}" + " or fewer" * bool(sign) for n, sign in ((old, was), (new, now))]
        return texts[0], texts[1], ABSENT if was or now else f"{new - old:+,.0f}"
    shown = money if change.metric == "cost_per_hour" else number
    return was + shown(old), now + shown(new), f"{new / old - 1:+.1%}" if old and not (was or now) else ABSENT


def _finding(change: Change) -> Cell:
    if change.outcome == "not-compared":
        return "not compared"
    if change.outcome != "noise":
        return Toned(change.outcome, "bad" if change.outcome == "worse" else "good")
    if not change.conclusive:
        return Toned("cannot tell", "warn")
    if change.before_is or change.after_is:
        return "no loss shown"
    return "same" if change.before == change.after else "no worse"


def _smallest(change: Change) -> str | None:
    if change.detectable is None:
        return None
    if change.metric in _SHARES:
        return f"{change.detectable * 100:.2f} points"
    return f"{change.detectable / change.before:.0%}" if change.before else None


def _reach(change: Change) -> str:
    if change.metric == "slo_met":
        return "a verdict is not conclusive"
    if change.metric == "capacity_rps" and (change.before_is or change.after_is):
        return f"the search of {'B' if change.after_is else 'A'} only bounds it"
    if change.metric in _COUNTS:
        return "the capacity behind the count may be the same"
    smallest = _smallest(change)
    return f"a change under {smallest} would not show" if smallest else "too little data to show any change"


def _name(change: Change) -> str:
    if change.metric == "slo_met" and not change.workload:
        return "all SLOs"
    if change.metric in _NAMES:
        return " ".join(filter(None, (change.bound, _NAMES[change.metric])))
    metric, _, level = change.metric.removesuffix("_ms").rpartition("_")
    return figure_name(metric or LATENCY, float(level[1:]))


def _unit(change: Change) -> str:
    return ", ms" if change.metric.endswith("_ms") else ", /s" if change.metric == "capacity_rps" else ""


def _label(change: Change) -> str:
    return " ".join(filter(None, (change.workload, _name(change), change.layout and f"on {change.layout}")))
