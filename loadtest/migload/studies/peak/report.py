"""Layouts at their peaks, in the terminal and as report.html."""

import math
from pathlib import Path

from migload.common.wording import ABSENT, count, listing, number, percent
from migload.planning.report import latencies
from migload.planning.report.sentences import named
from migload.readers.traffic.recording import clock
from migload.report.blocks import Cell, Grid, Notices, Tone, Toned, verdict_cell
from migload.report.charts import Chart, colour
from migload.report.page import Page
from migload.report.terminal import print_grids, say, say_path, say_warnings
from migload.report.traffic import trace_blocks
from migload.results.summary import deciding_bound
from migload.studies.kinds import StudyKind
from migload.studies.peak.document import LayoutAtPeak, PeakStudy

_MOST_SHOWN = 6


def write_peak_report(study: PeakStudy, folder: Path) -> None:
    page = Page("At the peaks", _answer(study), _tone(study), _badges(study))
    page.section(
        "",
        _ranking(study),
        Notices(_failures(study), "bad"),
        _spare(study),
        Notices(study.warnings),
        _chart(study),
    )
    page.section("Predicted", *_predicted(study))
    page.section("Traffic", *trace_blocks(study.traffic))
    page.section("How to read it", _method(study))
    page.conditions(study.command, study.scenario, layouts=[layout.name for layout in study.layouts])
    page.write(folder / "report.html")


def print_peaks(study: PeakStudy, folder: Path) -> None:
    print_grids(_ranking(study), _spare(study), *_predicted(study))
    say()
    for failure in _failures(study):
        say(failure, "bad", label="Failed: ")
    say(_method(study))
    say()
    say(_answer(study), _tone(study), bold=True)
    say_warnings(study.warnings)
    say(f"Figures: {', '.join(_badges(study))}.")
    say_path("Report", folder / "report.html")


def _answer(study: PeakStudy) -> str:
    best, *others = (layout for layout in study.layouts if layout.rank)
    name, model = min(best.models.items(), key=lambda pair: pair[1].least_spare)
    loss = (
        f" after the loss of any one {'node' if best.layout['survive'] == 'node' else 'GPU'}"
        if "survive" in best.layout
        else ""
    )
    pool = named(name, model.workloads)
    if best.verdict == "met":
        spare = percent(model.least_spare, 0)
        own = f"{best.name} meets every SLO at the peaks{loss}. {pool} has the least to spare: {spare}."
    else:
        taken = f"only {percent(1 + model.least_spare, 0)} of its" if best.holds else "none of its"
        bound = deciding_bound(bound for w in model.workloads for bound in best.predicted[w].bounds)
        within = bound.label if bound and not bound.met else "its SLO"
        own = f"{best.name} misses at the peaks{loss}: {pool} can take {taken} traffic within {within}."
    if not others:
        return own
    tied = [layout.name for layout in (best, *others) if layout.rank == 1]
    lead = f"{listing(tied)} tie" if tied[1:] else f"{best.name} takes the most traffic"
    return f"{lead}{'' if best.verdict == 'met' else ', and no layout is enough'}. {own}"


def _tone(study: PeakStudy) -> Tone:
    return "good" if study.layouts[0].verdict == "met" else "bad"


def _badges(study: PeakStudy) -> list[str]:
    return ["simulated", f"{' and '.join(study.profile_origins)} profile"]


def _failures(study: PeakStudy) -> list[str]:
    return [f"{layout.name}: {layout.reason}" for layout in study.layouts if layout.reason]


def _shown(study: PeakStudy) -> list[LayoutAtPeak]:
    return [layout for layout in study.layouts if layout.rank][:_MOST_SHOWN]


def _ranking(study: PeakStudy) -> Grid:
    ranks = [layout.rank for layout in study.layouts]
    return (
        Grid.of(
            {
                "Rank": f"{layout.rank}{'=' * (ranks.count(layout.rank) > 1)}" if layout.rank else ABSENT,
                "Layout": layout.name,
                "GPUs": count(layout.gpus),
                "SLOs at\nthe peaks": Toned("failed", "bad")
                if layout.reason
                else verdict_cell(layout.verdict),
                "Traffic it\ncan take": percent(layout.holds, 0),
            }
            for layout in study.layouts
            if ranks[1:]
        )
        .without_empty_columns()
        .decided_by("Layout", "SLOs at\nthe peaks", "Traffic it\ncan take")
    )


def _spare(study: PeakStudy) -> Grid:
    return (
        Grid.of(
            {
                "Layout": layout.name * (len(study.layouts) > 1),
                "Model": name,
                "Workloads": ", ".join(model.workloads) * (model.workloads != [name]),
                "Slices": count(model.slices),
                "Peak": number(model.rate, "sessions/s" if model.sessions else "/s"),
                "From": (model.stretch.date or clock(model.stretch.start_s)) if model.stretch else "",
                "Spare": _signed(model.spare),
                "After\na loss": _signed(model.spare_after_loss),
            }
            for layout in _shown(study)
            for name, model in layout.models.items()
        )
        .without_empty_columns()
        .decided_by("Model", "Spare", "After\na loss")
    )


def _signed(spare: float | None) -> Cell:
    """Rounded down."""
    if spare is None:
        return ""
    return Toned(f"{math.floor(100 * spare + 1e-7):+,}%", "plain" if spare >= 0 else "bad")


def _predicted(study: PeakStudy) -> list[Grid]:
    results = [
        ({"Layout": layout.name * (len(study.layouts) > 1), **lead}, result)
        for layout in _shown(study)
        for lead, result in latencies.by_workload(layout.predicted)
    ]
    return [latencies.bounds(results), latencies.times(results)]


def _chart(study: PeakStudy) -> Chart:
    shown = _shown(study)
    height = 120 + 30 * sum(len(layout.models) for layout in shown)
    chart = Chart("The traffic that each model can take", "% of its peak", wide=True, height=height)
    for at, layout in enumerate(shown):
        held = (100 * (1 + model.least_spare) for model in layout.models.values())
        chart.bars(layout.name, layout.models, held, colour=colour(at))
    return chart.limit("the peak", x=100)


def _method(study: PeakStudy) -> str:
    texts = [
        "Each model plays its busiest minutes as if they went on, at the slow end of its servers' speeds. "
        "Spare is how much more traffic it takes before an SLO is missed, with no margin on top."
    ]
    if any(model.linked for layout in study.layouts for model in layout.models.values()):
        texts.append("Models that share slices or a chain play the same minutes, and grow together.")
    above = [f"each model's minutes above its P{study.percentile:g}"] if study.percentile else []
    if left_out := study.leave_out + above:
        texts.append(f"This leaves out {listing(left_out)}.")
    return " ".join(texts)


KIND = StudyKind("peak", PeakStudy, write_peak_report, print_peaks)
