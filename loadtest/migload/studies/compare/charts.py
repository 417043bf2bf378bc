"""The charts of a comparison. A layout has the same colour in each: that of its place in `layouts`."""

from collections.abc import Sequence

from migload.common.wording import percent
from migload.report.charts import QUIET_COLOUR, Chart, colour
from migload.report.run_charts import stack_latency
from migload.scenario.workload import Workload
from migload.studies.capacity.report_parts import capacity_cell, href
from migload.studies.compare.document import LayoutResult

_INK = "#5b6472"


def capacities(layouts: Sequence[LayoutResult], base_rps: float, coloured: int) -> Chart:
    chart = Chart(
        "Capacity with its 95% range, against the scenario's rate (dashed)",
        "Requests/s",
        wide=True,
        height=110 + 30 * len(layouts),
    )
    found = [layout.capacity for layout in layouts]
    if not any(capacity.rps for capacity in found):
        return chart
    above = [(capacity.high_rps or capacity.rps or 0) - (capacity.rps or 0) for capacity in found]
    below = [capacity.rps - (capacity.low_rps or 0) if capacity.rps else 0 for capacity in found]
    chart.bars(
        "capacity",
        [layout.name for layout in layouts],
        [capacity.rps for capacity in found],
        marker={"color": [colour(at) if at < coloured else QUIET_COLOUR for at in range(len(layouts))]},
        error_x={"array": [max(0, gap) for gap in above], "arrayminus": below, "color": _INK},
        text=[capacity_cell(capacity) for capacity in found],
        insidetextanchor="start",
    )
    return chart.limit("", x=base_rps)


def attainment(layouts: Sequence[LayoutResult], workloads: Sequence[Workload]) -> Chart:
    """Markers, since the axis does not start at 0."""
    chart = Chart("Attainment by workload and layout", "", "Within the SLO (%)")
    bounds = {w.name: 100 * w.slo.least_target for w in workloads if w.slo and w.headline}
    for index, layout in enumerate(layouts if bounds else ()):
        shares = [layout.workloads[name].attainment for name in bounds]
        values = [None if share is None else 100 * share for share in shares]
        chart.points(
            layout.name,
            list(bounds),
            values,
            colour=colour(index),
            text=list(map(percent, shares)),
            meta=_links(layout, len(shares)),
        )
    for percentile in set(bounds.values()):
        chart.limit(f"needs {percentile:g}%", y=percentile)
    chart.layout |= {"scattermode": "group", "scattergap": 0.6, "showlegend": True}
    chart.layout["xaxis"]["type"] = "category"
    marks = [share for trace in chart.traces for share in trace["y"] if share is not None]
    lowest = min([*marks, *bounds.values()], default=0)
    chart.layout["yaxis"]["range"] = [lowest - 0.3 * (100 - lowest), 100 + 0.15 * (100 - lowest)]
    return chart


def energy(layouts: Sequence[LayoutResult], coloured: int) -> Chart:
    chart = Chart("Energy against latency", "P99 of the slowest workload (ms)", "J per good request")
    spots = {
        index: (max(point.p99_ms or 0 for point in layout.workloads.values()), layout.j_per_good_request)
        for index, layout in enumerate(layouts)
        if layout.j_per_good_request
    }
    if front := pareto_front(list(spots.values())):
        chart.line(
            "Pareto front", *zip(*front, strict=True), colour=QUIET_COLOUR, dash="dot", mode="lines+markers"
        )
    for index, (p99_ms, joules) in spots.items():
        layout = layouts[index]
        chart.points(
            layout.name,
            [p99_ms],
            [joules],
            colour=colour(index) if index < coloured else QUIET_COLOUR,
            marker={"symbol": "circle" if layout.verdict == "met" else "circle-open"},
            text=[layout.name],
            showlegend=index < coloured,
            meta=_links(layout, 1),
        )
    return chart


def _links(layout: LayoutResult, points: int) -> dict[str, list[str]]:
    return {"links": [href(layout.reference)] * points}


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
