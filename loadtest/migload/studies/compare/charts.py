"""The charts of a comparison. A layout has the same colour in each: that of its place in `layouts`."""

import math
from collections.abc import Sequence

from migload.common.wording import percent
from migload.report.charts import QUIET_COLOUR, Chart, colour
from migload.report.run_charts import stack_latency
from migload.scenario.workload import Workload
from migload.studies.capacity.answer import counted
from migload.studies.capacity.report_parts import capacity_cell, href
from migload.studies.compare.answer import BoundAcross
from migload.studies.compare.document import LayoutResult
from migload.studies.compare.ranking import capacity_range

_INK = "#5b6472"


def capacities(layouts: Sequence[LayoutResult], base_rps: float, coloured: int) -> Chart:
    chart = Chart(
        "Capacity with the range that ranks it, against the scenario's rate (dashed)",
        f"{counted(layouts[0].trials).capitalize()}/s",
        wide=True,
        height=110 + 30 * len(layouts),
    )
    found = [layout.capacity for layout in layouts]
    if not any(capacity.rps for capacity in found):
        return chart
    ranges = [(layout.capacity.rps, *capacity_range(layout)) for layout in layouts]
    above = [high - rps if rps and math.isfinite(high) else 0 for rps, _, high in ranges]
    below = [rps - low if rps else 0 for rps, low, _ in ranges]
    chart.bars(
        "capacity",
        [layout.name for layout in layouts],
        [capacity.rps for capacity in found],
        marker={"color": [colour(at) if at < coloured else QUIET_COLOUR for at in range(len(layouts))]},
        error_x={"array": above, "arrayminus": below, "color": _INK},
        text=[capacity_cell(capacity) for capacity in found],
        insidetextanchor="start",
    )
    return chart.limit("", x=base_rps)


def attainment(layouts: Sequence[LayoutResult], workloads: Sequence[Workload]) -> Chart:
    """Markers, since the axis does not start at 0. Each repeat has its own."""
    chart = Chart("Attainment by workload and layout", "", "Within the SLO (%)")
    bounds = {w.name: 100 * w.slo.least_target for w in workloads if w.slo and w.headline}
    for index, layout in enumerate(layouts if bounds else ()):
        runs = [(name, run) for name in bounds for run in layout.references if not run.invalid]
        shares = [run.workloads[name].attainment for name, run in runs]
        if runs:
            chart.points(
                layout.name,
                [name for name, _ in runs],
                [None if share is None else 100 * share for share in shares],
                colour=colour(index),
                text=list(map(percent, shares)),
                meta={"links": [href(run) for _, run in runs]},
            )
    for percentile in set(bounds.values()):
        chart.limit(f"needs {percentile:g}%", y=percentile)
    chart.layout |= {"scattermode": "group", "scattergap": 0.6, "showlegend": True}
    chart.layout["xaxis"]["type"] = "category"
    marks = [share for trace in chart.traces for share in trace["y"] if share is not None]
    lowest = min([*marks, *bounds.values()], default=0)
    chart.layout["yaxis"]["range"] = [lowest - 0.3 * (100 - lowest), 100 + 0.15 * (100 - lowest)]
    return chart


def energy(layouts: Sequence[LayoutResult], coloured: int, telling: BoundAcross | None) -> Chart:
    """Against the time that an SLO bounds, if one does."""

    def latency_ms(layout: LayoutResult) -> float:
        if telling:
            return telling.by_layout[layout.name].observed_ms or 0
        return max(point.p99_ms or 0 for point in layout.workloads.values())

    x = f"{telling.workload}: {telling.bound.name}" if telling else "P99 of the slowest workload"
    chart = Chart(f"Energy against latency{_if_means(layouts)}", f"{x} (ms)", "J per good request")
    spots = {
        index: (latency_ms(layout), layout.j_per_good_request)
        for index, layout in enumerate(layouts)
        if layout.j_per_good_request and (not telling or layout.name in telling.by_layout)
    }
    if front := pareto_front(list(spots.values())):
        chart.line(
            "Pareto front", *zip(*front, strict=True), colour=QUIET_COLOUR, dash="dot", mode="lines+markers"
        )
    for index, (ms, joules) in spots.items():
        layout = layouts[index]
        chart.points(
            layout.name,
            [ms],
            [joules],
            colour=colour(index) if index < coloured else QUIET_COLOUR,
            marker={"symbol": "circle" if layout.verdict == "met" else "circle-open"},
            text=[layout.name],
            showlegend=index < coloured,
            meta={"links": ["" if layout.references[1:] else href(layout.reference)]},
        )
    return chart


def _if_means(layouts: Sequence[LayoutResult]) -> str:
    return ", as means of the repeats" * any(layout.references[1:] for layout in layouts)


def pareto_front(spots: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Those that no other beats on both counts, where less is better."""
    front: list[tuple[float, float]] = []
    for spot in sorted(spots):
        if not front or spot[1] < front[-1][1]:
            front.append(spot)
    return front


def time_split(layouts: Sequence[LayoutResult], workload: str) -> Chart:
    splits = {layout.name: split for layout in layouts if (split := layout.workloads[workload].time_split)}
    chart = Chart(f"{workload}: mean latency in parts", "Time (ms)", height=140 + 30 * len(splits))
    return stack_latency(chart, splits)
