"""The SLO tab of Locust's web UI: a table through Locust's own hooks, and live charts below it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

from flask import Blueprint, Response, abort, request, send_file

from migload.common.wording import ABSENT, count, duration, number, percent
from migload.load.messages import RunStatus, Standing, TimeStatus, WorkloadStatus
from migload.report.page import asset, plotly_script
from migload.run.statuses import observed_name, spare
from migload.scenario.slo import METRICS
from migload.swarm.patches import extend_web_ui

_KEY = "slo"
# Those that decide come first, where a phone shows them.
_COLUMNS = {
    "name": "Workload",
    "slo": "SLO",
    "observed": "At its percentile",
    "standing": "Standing",
    "attainment": "Attainment",
    "median": "P50 (ms)",
    "tail": "P99 (ms)",
    "offered": "Offered /s",
    "requests": "Requests",
}
_ATTAINMENT, _OFFERED, _POWER = "Attainment so far (%)", "Offered requests a second", "Power (W)"
_STANDINGS = {"met": "met", "missed": "missed", "invalid": "no verdict", None: ABSENT}


def add_slo_tab(
    environment: Any, snapshot: Callable[[], dict[str, Any]], history: Callable[[], list[RunStatus]]
) -> None:
    web_ui = environment.web_ui
    structure = [{"key": key, "title": title} for key, title in _COLUMNS.items()]
    web_ui.template_args.setdefault("extended_tabs", []).append({"key": _KEY, "title": "SLO"})
    web_ui.template_args.setdefault("extended_tables", []).append({"key": _KEY, "structure": structure})
    routes = Blueprint(
        "migload", __name__, url_prefix=f"{environment.parsed_options.web_base_path or ''}/slo"
    )

    def serve(path: str, view: Callable[[], Any]) -> None:
        routes.add_url_rule(path, path.replace(".", "_"), web_ui.auth_required_if_enabled(lambda: view()))

    def report() -> Response:
        """That of the latest test, or of the one that `?test=N` counts from 1."""
        run, test = snapshot(), request.args.get("test", type=int)
        path = run["report"] if test is None else dict(enumerate(run["reports"], 1)).get(test)
        return send_file(Path(path).resolve()) if path and Path(path).is_file() else abort(404)

    serve("/state", lambda: _state(snapshot()))
    serve("/charts", lambda: {"time_s": [each.elapsed_s for each in history()], "charts": _charts(history())})
    serve("/report.html", report)
    serve("/tab.js", lambda: _script(asset("charts.js") + asset("web_tab.js")))
    serve("/plotly.js", lambda: _script(plotly_script()))

    web_ui.app.register_blueprint(routes)
    extend_web_ui(web_ui, "./slo/tab.js", lambda stats: _with_slos(stats, snapshot()))


def _with_slos(stats: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    # Locust may hand out a response again from its cache, with our table already in it.
    tables = [table for table in stats.get("extended_stats", []) if table["key"] != _KEY]
    tables.append({"key": _KEY, "data": [row for workload in run["workloads"] for row in _rows(workload)]})
    return stats | {"extended_stats": tables, "state": run["settings"]["state"]}


def _script(source: str) -> Response:
    return Response(source, mimetype="text/javascript")


def _rows(workload: WorkloadStatus) -> list[dict[str, str]]:
    """One for each bound, with the percentiles of the time that it is on."""
    figures = {
        "name": workload["name"],
        "requests": count(workload["scheduled"]),
        "offered": number(workload["offered_rps"]),
    }
    rows = [
        figures
        | {
            "slo": bound["label"],
            "observed": number(bound["observed_ms"], "ms"),
            "median": number(bound["p50_ms"]),
            "tail": number(bound["p99_ms"]),
            "attainment": percent(bound["attainment"]),
            "standing": _STANDINGS[bound["standing"]],
        }
        for bound in workload["bounds"]
    ]

    def unbounded(label: str, times: TimeStatus | WorkloadStatus) -> dict[str, str]:
        cells = {"slo": label, "median": number(times["p50_ms"]), "tail": number(times["p99_ms"])}
        return figures | cells | dict.fromkeys(("observed", "attainment", "standing"), ABSENT)

    whole = [unbounded(f"{times['label']} (no bound)", times) for times in workload["end_to_end"]]
    return (rows or [unbounded(ABSENT, workload)]) + whole


def _state(run: dict[str, Any]) -> dict[str, Any]:
    standings = {bound["standing"] for workload in run["workloads"] for bound in workload["bounds"]}
    standing = next((each for each in get_args(Standing) if each in standings), None)
    return run | {"standing": standing, "evidence": _evidence(run["workloads"])}


def _evidence(workloads: Sequence[WorkloadStatus]) -> str:
    """Of the bound with the least to spare."""
    judged = [
        (w["name"], bound) for w in workloads for bound in w["bounds"] if bound["attainment"] is not None
    ]
    if not judged:
        return ""
    name, bound = min(judged, key=lambda pair: spare(pair[1]))
    share, needs = percent(bound["attainment"]), f"and needs {bound['target'] * 100:.10g}%."
    if bound["limit_ms"] is None:
        return f"{name} has answered {share} of its requests without an error, {needs}"
    metric = METRICS[bound["metric"]]
    within = f"{metric.phrase} {duration(bound['limit_ms'] / 1000)}"
    latest = f" The latest {observed_name(bound)} is {number(bound['observed_ms'], 'ms')}."
    return (
        f"{name} has answered {share} of its requests {within}, {needs}{latest * bool(bound['observed_ms'])}"
    )


def _charts(history: list[RunStatus]) -> list[dict[str, Any]]:
    """Those that have a point. Each has named lines, and the levels that they must keep to."""
    lines: dict[str, dict[str, list[float | None]]] = defaultdict(dict)
    levels: dict[str, set[float]] = defaultdict(set)

    def add(title: str, line: str, at: int, value: float | None, level: float | None = None) -> None:
        if value is not None:
            if line not in lines[title]:
                lines[title][line] = [None] * len(history)
            lines[title][line][at] = value
            levels[title] |= {level} if level else set()

    for at, status in enumerate(history):
        for workload in status.workloads:
            name = workload["name"]
            for bound in (bound for bound in workload["bounds"] if bound["attainment"] is not None):
                percents = 100 * (bound["attainment"] or 0), 100 * bound["target"]
                add(_ATTAINMENT, f"{name}: {bound['label']}", at, *percents)
                if metric := METRICS.get(bound["metric"]):
                    times = bound["observed_ms"], bound["limit_ms"]
                    add(f"{metric.label.capitalize()} (ms)", f"{name}: {observed_name(bound)}", at, *times)
            add(_OFFERED, name, at, workload["offered_rps"] if at else None)
        add(_POWER, "all GPUs", at, status.power_w)
    titles = sorted(lines, key=lambda title: (title == _POWER, title == _OFFERED))
    return [
        {"title": title, "lines": list(lines[title].items()), "levels": [*levels[title]]} for title in titles
    ]
