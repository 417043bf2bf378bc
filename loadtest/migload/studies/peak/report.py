"""Layouts at their peaks, in the terminal and as report.html."""

import math
from pathlib import Path

from migload.common.wording import ABSENT, count, listing, number, percent
from migload.readers.traffic.recording import clock
from migload.report.blocks import Cell, Grid, Notices, Tone, Toned, verdict_cell
from migload.report.charts import Chart, colour
from migload.report.page import Page
from migload.report.terminal import print_grids, say, say_path, say_warnings
from migload.report.traffic import trace_blocks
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
    page.section("Predicted", _workloads(study))
    page.section("Traffic", *trace_blocks(study.traffic))
    page.section("How to read it", _method(study))
    page.how_to_repeat(study.command, study.scenario)
    page.write(folder / "report.html")


def print_peaks(study: PeakStudy, folder: Path) -> None:
    print_grids(_ranking(study), _spare(study), _workloads(study))
    for failure in _failures(study):
        say(failure, "bad", label="Failed: ")
    say(_method(study))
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
    if best.verdict == "met":
        spare = percent(model.least_spare, 0)
        own = f"{best.name} meets every SLO at the peaks{loss}. '{name}' has the least to spare: {spare}."
    else:
        taken = f"only {percent(1 + model.least_spare, 0)} of its" if best.holds else "none of its"
        own = f"{best.name} misses at the peaks{loss}: '{name}' can take {taken} traffic within its SLO."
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
    return Grid.of(
        {
            "Rank": f"{layout.rank}{'=' * (ranks.count(layout.rank) > 1)}" if layout.rank else ABSENT,
            "Layout": layout.name,
            "GPUs": count(layout.gpus),
            "SLOs at\nthe peaks": Toned("failed", "bad") if layout.reason else verdict_cell(layout.verdict),
            "Traffic it\ncan take": percent(layout.holds, 0),
        }
        for layout in study.layouts
        if ranks[1:]
    ).without_empty_columns()


def _spare(study: PeakStudy) -> Grid:
    return Grid.of(
        {
            "Layout": layout.name * (len(study.layouts) > 1),
            "Model": name,
            "Slices": count(model.slices),
            "Peak": number(model.rate, "sessions/s" if model.sessions else "/s"),
            "From": (model.stretch.date or clock(model.stretch.start_s)) if model.stretch else "",
            "Spare": _signed(model.spare),
            "After\na loss": _signed(model.spare_after_loss),
        }
        for layout in _shown(study)
        for name, model in layout.models.items()
    ).without_empty_columns()


def _signed(spare: float | None) -> Cell:
    """Rounded down."""
    if spare is None:
        return ""
    return Toned(f"{math.floor(100 * spare + 1e-7):+,}%", "plain" if spare >= 0 else "bad")


def _workloads(study: PeakStudy) -> Grid:
    return Grid.of(
        {
            "Layout": layout.name * (len(study.layouts) > 1),
            "Workload": name,
            "SLO": result.slo,
            "P99\nms": number(result.latency_ms.p99),
            "End to end\nP99, ms": number(result.end_to_end_ms.p99) if result.end_to_end_ms else "",
            "First token\nP99, ms": number(result.ttft_ms.p99) if result.ttft_ms else "",
            "Attainment": percent(result.attainment),
            "Verdict": verdict_cell(result.verdict),
        }
        for layout in _shown(study)
        for name, result in layout.predicted.items()
    ).without_empty_columns()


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
