"""What the web tab and the terminal's status line show of each workload."""

from collections.abc import Mapping

from migload.common.wording import number, percent
from migload.load.messages import BoundStatus, WorkloadStatus
from migload.results.summary import Percentiles, Summary
from migload.scenario.schema import Scenario
from migload.scenario.slo import METRICS, Bound, Slo, figure_name

_WORDS = {"met": "met", "missed": "MISSED", "invalid": "no verdict"}


def final_statuses(scenario: Scenario, summary: Summary) -> list[WorkloadStatus]:
    statuses = []
    for workload, result in zip(scenario.workloads, summary.workloads.values(), strict=True):
        bounds = [
            bound_status(bound, seen.attainment, seen.observed_ms, getattr(result, f"{bound.metric}_ms"))
            for bound in workload.bounds
            for seen in result.bounds
            if seen.label == str(bound)
        ]
        chain = result.chain if workload.slo and workload.slo.end_to_end else None
        ok, counted = (
            (chain.started - chain.failed, chain.started) if chain else (result.ok, result.scheduled)
        )
        bounds += error_statuses(workload.slo, ok, counted)
        figures = result.scheduled, result.offered_rps, result.output_tokens_per_s, result.latency_ms
        # A run that was cut short has no verdict for that reason alone, and still has a standing.
        invalid = result.verdict == "invalid" and summary.complete
        whole = {metric: times.figures for metric, times in result.end_to_end().items()}
        statuses.append(workload_status(workload.name, *figures, bounds, invalid, whole))
    return statuses


def bound_status(
    bound: Bound, attainment: float | None, observed_ms: float | None, times: Percentiles | None
) -> BoundStatus:
    return {
        **_share_status(str(bound), bound.target, attainment),
        "metric": bound.metric,
        "limit_ms": bound.limit_s * 1000,
        "observed_ms": observed_ms,
        "p50_ms": times.p50 if times else None,
        "p99_ms": times.p99 if times else None,
    }


def _share_status(label: str, target: float, attainment: float | None) -> BoundStatus:
    return {
        "label": label,
        "target": target,
        "attainment": attainment,
        "standing": None if attainment is None else "met" if attainment >= target else "missed",
        "metric": "",
        "limit_ms": None,
        "observed_ms": None,
        "p50_ms": None,
        "p99_ms": None,
    }


def observed_name(bound: BoundStatus) -> str:
    return figure_name(bound["metric"], bound["target"] * 100)


def error_statuses(slo: Slo | None, ok: int, counted: int) -> list[BoundStatus]:
    """It is shown once some request has failed, or if the SLO has nothing else."""
    if not slo or (slo.bounds and ok == counted):
        return []
    return [_share_status(slo.errors_label, slo.ok_target, ok / counted if counted else None)]


def workload_status(
    name: str,
    scheduled: int,
    offered_rps: float,
    tokens_per_s: float | None,
    latency: Percentiles,
    bounds: list[BoundStatus],
    invalid: bool,
    end_to_end: Mapping[str, Percentiles],
) -> WorkloadStatus:
    for bound in bounds if invalid else ():
        bound["standing"] = "invalid"
    tightest = min(bounds, key=spare, default=None)
    return {
        "name": name,
        "slo": tightest["label"] if tightest else "",
        "target": tightest["target"] if tightest else None,
        "scheduled": scheduled,
        "attainment": tightest["attainment"] if tightest else None,
        "p50_ms": latency.p50,
        "p99_ms": latency.p99,
        "offered_rps": offered_rps,
        "tokens_per_s": tokens_per_s,
        "bounds": bounds,
        "end_to_end": [
            {"label": METRICS[metric].label, "p50_ms": times.p50, "p99_ms": times.p99}
            for metric, times in end_to_end.items()
            if all(bound["metric"] != metric for bound in bounds)
        ],
    }


def status_line(
    elapsed_s: float, duration_s: float | None, rows: list[WorkloadStatus], power_w: float | None
) -> str:
    clock = f"{elapsed_s:.0f}" + (f"/{duration_s:.0f} s" if duration_s else " s")
    if duration_s and elapsed_s > duration_s + 0.5:
        clock = "draining"
    parts = [f"{'warm-up' if elapsed_s < 0 else clock:>10}"]
    # The line has room for a few, and must not look well while another misses.
    shown = sorted(rows, key=lambda row: all(bound["standing"] != "missed" for bound in row["bounds"]))[:4]
    parts += [_in_brief(row) for row in rows if row in shown]
    return " | ".join(parts + ([] if power_w is None else [number(power_w, "W")]))


def _in_brief(row: WorkloadStatus) -> str:
    """The time and the percentile are those of its tightest bound."""
    bound = min(row["bounds"], key=spare, default=None)
    figure, time_ms = "P99", row["p99_ms"]
    if bound and bound["metric"]:
        figure, time_ms = observed_name(bound), bound["observed_ms"]
    words = [row["name"], number(row["offered_rps"], "/s")]
    words += [] if time_ms is None else [figure, number(time_ms, "ms")]
    words += [] if row["attainment"] is None else [percent(row["attainment"])]
    words += [_WORDS[bound["standing"]]] if bound and bound["standing"] else []
    return " ".join(filter(None, words))


def spare(bound: BoundStatus) -> float:
    return (1 if bound["attainment"] is None else bound["attainment"]) - bound["target"]
