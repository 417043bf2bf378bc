"""The SLO tab of Locust's web UI: a table through Locust's own hooks, and live charts below it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from flask import Blueprint, Response, abort, request, send_file

from migload.common.wording import ABSENT, count, number, percent
from migload.load.messages import Standing, TimeStatus, WorkloadStatus
from migload.report.page import asset, plotly_script
from migload.swarm.patches import extend_web_ui

_KEY = "slo"
_COLUMNS = {
    "name": "Workload",
    "slo": "SLO",
    "requests": "Requests",
    "offered": "Offered /s",
    "median": "P50 (ms)",
    "tail": "P99 (ms)",
    "attainment": "Attainment",
    "standing": "Standing",
}
_STANDINGS = {"met": "met", "missed": "missed", "invalid": "no verdict", None: ABSENT}


def add_slo_tab(environment: Any, snapshot: Callable[[], dict[str, Any]]) -> None:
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
    serve("/report.html", report)
    serve("/tab.js", lambda: _script(asset("charts.js") + asset("web_tab.js")))
    serve("/plotly.js", lambda: _script(plotly_script()))

    web_ui.app.register_blueprint(routes)
    extend_web_ui(web_ui, "./slo/tab.js", lambda stats: _with_slos(stats, snapshot()))


def _with_slos(stats: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    # Locust may hand out a response again from its cache, with our table already in it.
    tables = [table for table in stats.get("extended_stats", []) if table["key"] != _KEY]
    tables.append({"key": _KEY, "data": [row for workload in run["workloads"] for row in _rows(workload)]})
    # Locust is not yet running while servers start. Told so, its page would stop asking and show the form.
    begun = stats["state"] == "ready" and run["state"] not in ("idle", "finished")
    starting = begun or run["state"] == "starting servers"
    return stats | {"extended_stats": tables, "state": "spawning" if starting else stats["state"]}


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
            "median": number(bound["p50_ms"]),
            "tail": number(bound["p99_ms"]),
            "attainment": percent(bound["attainment"]),
            "standing": _STANDINGS[bound["standing"]],
        }
        for bound in workload["bounds"]
    ]

    def unbounded(label: str, times: TimeStatus | WorkloadStatus) -> dict[str, str]:
        cells = {"slo": label, "median": number(times["p50_ms"]), "tail": number(times["p99_ms"])}
        return figures | cells | dict.fromkeys(("attainment", "standing"), ABSENT)

    whole = [unbounded(f"{times['label']} (no bound)", times) for times in workload["end_to_end"]]
    return (rows or [unbounded(ABSENT, workload)]) + whole


def _state(run: dict[str, Any]) -> dict[str, Any]:
    standings = {bound["standing"] for workload in run["workloads"] for bound in workload["bounds"]}
    return run | {"standing": next((each for each in get_args(Standing) if each in standings), None)}
