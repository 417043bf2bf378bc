"""A plan's report, with what its live runs showed."""

from pathlib import Path

from migload.common.wording import listing, number, percent, plural
from migload.planning.plan import Plan, read_plan
from migload.planning.report.page import print_plan, write_plan_report
from migload.planning.report.tables import token_times
from migload.report.blocks import Grid, verdict_cell
from migload.studies.confirm.document import Confirmation
from migload.studies.kinds import StudyKind


def _verdict(plan: Plan, untried: list[str]) -> str | None:
    if untried:
        return f"Not confirmed yet: no job has tried {listing(untried)}."
    if not plan.live_runs:
        return "Not confirmed: no live run has ended." if plan.fits else None
    last = plan.live_runs[-1]
    runs = [run for run in plan.live_runs if run.attempt == last.attempt]
    results = [(name, result) for run in runs for name, result in run.workloads.items()]
    unit = plan.unit if last.scope == "gpu" else last.scope
    where = "the whole fleet" if last.scope == "fleet" else f"one {unit} of each kind with its share"
    slowdowns = [f"{factor:.3g} for '{model}'" for model, factor in plan.slowdowns.items()]
    refitted = f" After a miss, the profile's times were multiplied by {listing(slowdowns)}." * bool(
        slowdowns
    )
    if plan.confirmed:
        doubtful = any(result.verdict == "met" and not result.conclusive for _, result in results)
        met = "met (not conclusive)" if doubtful else "met"
        return f"Confirmed at the peak, on {where}: SLOs {met}, {last.origin}.{refitted}"
    if plan.confirmed is None:
        return f"Not confirmed: no live run judged this plan.{refitted}"
    missed = list(dict.fromkeys(f"'{name}'" for name, result in results if result.verdict == "missed"))
    return (
        f"Not confirmed: {listing(missed) or 'requests'} missed on {where}, {last.origin}. "
        f"{plural(last.attempt, 'plan')} {'was' if last.attempt == 1 else 'were'} tried.{refitted}"
    )


def _grid(plan: Plan) -> Grid:
    return Grid.of(
        {
            "Live run": run.folder.removeprefix("confirm/"),
            "Fleet": str(run.gpu_count),
            "Workload": name,
            "Rate\n/s": number(result.offered_rps),
            "P50\nms": number(result.latency_ms.p50),
            "P99\nms": number(result.latency_ms.p99),
            **token_times(result, ["p99"]),
            "End to end\nP99, ms": number(result.end_to_end_ms.p99) if result.end_to_end_ms else "",
            "End to end,\nfirst token\nP99, ms": number(first.p99) if first else "",
            "Within\nbound": percent(result.attainment),
            "Verdict": verdict_cell(result.verdict, result.conclusive),
        }
        for run in plan.live_runs
        for name, result in run.workloads.items()
        for first in [result.end_to_end_ttft_ms]
    ).without_empty_columns()


def _write(study: Confirmation, folder: Path) -> None:
    plan = read_plan(folder)
    write_plan_report(plan, folder, _verdict(plan, study.untried), _grid(plan))


def _print(study: Confirmation, folder: Path) -> None:
    plan = read_plan(folder)
    print_plan(plan, folder, _verdict(plan, study.untried), _grid(plan))


KIND = StudyKind("confirm", Confirmation, _write, _print, lambda _, folder: read_plan(folder))
