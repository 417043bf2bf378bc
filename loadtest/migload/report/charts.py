"""Plotly figures as plain JSON, which spares a run the second that plotly's Python objects take."""

import html
import math
from collections.abc import Iterable
from typing import Any, Self

# Okabe and Ito's colours, which stay apart under colour blindness, and two more.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8064c9", "#8a8f2a")
LIMIT_COLOUR = "#d1383d"
QUIET_COLOUR = "#8a94a3"

Values = Iterable[float | str | None]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


class Chart:
    """One figure. Every string in it stays text, except a `hovertemplate`, which must hold no names.

    Keyword arguments that a method does not name go to plotly's trace, and `layout` is plotly's. With
    `meta={"links": [...]}`, a click on a point opens its link.
    """

    def __init__(
        self,
        title: str,
        x: str = "",
        y: str = "",
        *,
        log_x: bool = False,
        log_y: bool = False,
        wide: bool = False,
        height: int = 300,
    ) -> None:
        self.title, self.wide = title, wide
        self.traces: list[dict[str, Any]] = []
        self.layout: dict[str, Any] = {
            "xaxis": _axis(x, log_x),
            "yaxis": _axis(y, log_y) | {"rangemode": "tozero"},
            "height": height,
            "shapes": [],
        }

    def line(
        self, name: str, x: Values, y: Values, *, colour: str | None = None, dash: str = "solid", **more: Any
    ) -> Self:
        """A line with gaps where `y` is None. `mode="lines+markers"` also shows its points."""
        line = {"color": colour, "dash": dash, "width": 2} | more.pop("line", {})
        return self._add(name, x, y, {"type": "scatter", "mode": "lines", "line": line} | more)

    def points(self, name: str, x: Values, y: Values, *, colour: str | None = None, **more: Any) -> Self:
        """Markers. `text=[...]` labels them on hover, and `mode="markers+text"` on the chart too."""
        marker = {"color": colour, "size": 10} | more.pop("marker", {})
        trace = {"type": "scatter", "mode": "markers", "marker": marker, "textposition": "top center"}
        return self._add(name, x, y, trace | {"cliponaxis": False} | more)

    def bars(self, name: str, labels: Values, values: Values, *, stacked: bool = False, **more: Any) -> Self:
        """Horizontal, so that there is room for long labels."""
        self.layout["barmode"] = "stack" if stacked else "group"
        self.layout["yaxis"] |= {"type": "category", "autorange": "reversed"}
        trace = {"type": "bar", "marker": {"color": more.pop("colour", None)}, "orientation": "h"}
        return self._add(name, values, labels, trace | more)

    def limit(self, label: str, *, x: float | None = None, y: float | None = None) -> Self:
        """A dashed line across the chart, such as an SLO. The axis stretches to show it."""
        text: dict[str, Any] = {"text": label, "font": {"color": LIMIT_COLOUR, "size": 11}}
        if x is None:
            axis, at, ends = "yaxis", y, {"y0": y, "y1": y, "xref": "paper", "x0": 0, "x1": 1}
            text |= {"yanchor": "bottom", "xanchor": "right", "textposition": "end"}
        else:
            axis, at, ends = "xaxis", x, {"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1}
            text |= {"textposition": "middle"}
        if at is not None:
            self.layout[axis].setdefault("autorangeoptions", {}).setdefault("include", []).append(at * 1.1)
        line = {"color": LIMIT_COLOUR, "dash": "dash", "width": 1.5}
        self.layout["shapes"].append({"type": "line", "line": line, "label": text} | ends)
        return self

    def band(
        self, label: str, start: float, end: float, *, colour: str = QUIET_COLOUR, corner: str = "top left"
    ) -> Self:
        """Shade a stretch of the x axis, with its label in a corner."""
        text = {"text": label, "textposition": corner, "font": {"color": colour, "size": 11}}
        area = {"x0": start, "x1": end, "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "label": text}
        fill = {"type": "rect", "fillcolor": f"{colour}22", "line": {"width": 0}}
        self.layout["shapes"].append(fill | area)
        return self

    def figure(self) -> dict[str, Any]:
        logs = {
            f"{axis}axis": self._log_ticks(axis)
            for axis in "xy"
            if self.layout[f"{axis}axis"].get("type") == "log"
        }
        layout = self.layout | {name: ticks | self.layout[name] for name, ticks in logs.items()}
        figure: dict[str, Any] = _as_text({"data": self.traces, "layout": layout})
        return figure

    def _log_ticks(self, axis: str) -> dict[str, Any]:
        """Left to itself, plotly labels every digit of a decade, and those run into each other."""
        values = [value for trace in self.traces for value in trace[axis] if value and 0 < value < math.inf]
        values += self.layout[f"{axis}axis"].get("autorangeoptions", {}).get("include", [])
        if not values or max(values) == min(values):
            return {}
        if (decades := math.log10(max(values) / min(values))) > 0.8:
            return {"dtick": "D2" if decades < 2.5 else math.ceil(decades / 6)}
        rough = (max(values) - min(values)) / 4
        unit = 10 ** math.floor(math.log10(rough))
        return {"dtick": f"L{next(n * unit for n in (1, 2, 5, 10) if n * unit >= rough):g}"}

    def _add(self, name: str, x: Values, y: Values, trace: dict[str, Any]) -> Self:
        self.traces.append({"name": name, "x": list(x), "y": list(y)} | trace)
        return self


def _axis(title: str, log: bool) -> dict[str, Any]:
    return {"title": {"text": title}} | ({"type": "log"} if log else {})


def _as_text(value: Any) -> Any:
    """Plotly reads tags and entities in its labels, and JSON has no NaN."""
    if isinstance(value, str):
        return html.escape(value, quote=False)
    if isinstance(value, dict):
        given = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if key == "hovertemplate" else _as_text(item) for key, item in given}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return _as_text(value.tolist()) if hasattr(value, "tolist") else value
