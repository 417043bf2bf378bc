"""Workloads' bounds and times as tables, whether they were predicted or measured."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from migload.common.wording import number, percent
from migload.planning.format.latencies import LiveResult, Prediction
from migload.report.blocks import Cell, Grid, verdict_cell
from migload.results.summary import deciding_bound
from migload.scenario.slo import METRICS

Result = Prediction | LiveResult
Results = Sequence[tuple[Mapping[str, Cell], Result]]
"""Each with the cells that begin its rows."""


def by_workload(predicted: Mapping[str, Prediction], heading: str = "Workload") -> Results:
    renamed = any(name != result.model for name, result in predicted.items())
    return [({heading: name, "Model": result.group * renamed}, result) for name, result in predicted.items()]


def bounds(results: Results, observed: str = "At the slow\nend, ms") -> Grid:
    """A workload's deciding bound comes first, with its verdict."""

    def rows(result: Result) -> Iterator[tuple[str, str, str, Cell]]:
        live = isinstance(result, LiveResult)
        verdict = verdict_cell(result.verdict, not isinstance(result, LiveResult) or result.conclusive)
        if not result.bounds:
            yield (
                result.slo if isinstance(result, Prediction) else "",
                "",
                percent(result.attainment),
                verdict,
            )
        for at, own in enumerate(sorted(result.bounds, key=lambda bound: bound.tightness, reverse=True)):
            also = verdict_cell("met" if own.met else "missed", not live or own.conclusive)
            yield own.label, number(own.observed_ms), own.shown(own.attainment), also if at else verdict

    header = ("Bound", observed, "Within\nbound", "Verdict")
    grid = Grid.of(
        {**lead, **dict(zip(header, cells, strict=True))} for lead, own in results for cells in rows(own)
    )
    return _in_view(grid, "Verdict", "Bound", observed)


def times(results: Results) -> Grid:
    shown = _levels(result for _, result in results)
    grid = Grid.of(
        {**lead, "Time": facts.label, **{_heading(level): number(getattr(own, level)) for level in shown}}
        for lead, result in results
        for metric, facts in METRICS.items()
        if (own := getattr(result, f"{metric}_ms", None))
    )
    return _in_view(grid, "Time", *map(_heading, shown[:0:-1]))


def ranges(predicted: Mapping[str, Prediction], heading: str) -> Grid:
    shown = _levels(predicted.values())
    grid = Grid.of(
        {
            heading: name + f", {facts.label}" * (not facts.bare),
            **{_heading(level): " to ".join(map(number, own.get(level, ()))) for level in shown},
        }
        for name, result in predicted.items()
        for metric, facts in METRICS.items()
        if (own := getattr(result, f"{metric}_range_ms", None))
    )
    return grid.without_empty_columns().decided_by(*map(_heading, shown[-2:]))


def miss(name: str, result: Result) -> str:
    """Such as `'chat' (first token P95 247 ms, for a bound of 200 ms)`."""
    bound = deciding_bound(result.bounds)
    if not bound or bound.met:
        return f"'{name}'"
    if (bound.observed_ms or 0) <= bound.limit_ms:
        return f"'{name}' ({bound.shown(bound.attainment)} within {bound.label})"
    return f"'{name}' ({bound.reading}, for a bound of {number(bound.limit_ms, 'ms')})"


def _in_view(grid: Grid, *headings: str) -> Grid:
    """Where the rows begin with a layout or a run, their workload must be seen too."""
    grid = grid.without_empty_columns()
    return grid.decided_by(*[name for name in ("Workload", *headings) if name in grid.header[1:]][:3])


def _levels(results: Iterable[Result]) -> list[str]:
    bounded = {bound.percentile for result in results for bound in result.bounds}
    return [f"p{level}" for level in (50, 90, 95, 99) if level in {50, 99, *bounded}]


def _heading(level: str) -> str:
    return f"{level.upper()}\nms"
