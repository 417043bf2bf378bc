"""A plan's report, with what its live runs showed."""

from pathlib import Path

from migload.common.wording import listing, number, percent, plural
from migload.planning.plan import Plan, read_plan
from migload.planning.report.page import print_plan, write_plan_report
from migload.report.blocks import Cell, Grid, verdict_cell
from migload.results.summary import Percentiles
from migload.scenario.slo import METRICS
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
    """A row for each workload of each run, and under it one for each further time that it has."""

    def times(figures: Percentiles) -> dict[str, Cell]:
        return {"P50\nms": number(figures.p50), "P99\nms": number(figures.p99)}

    rows: list[dict[str, Cell]] = []
    for run, name, result in ((r, *each) for r in plan.live_runs for each in r.workloads.items()):
        row: dict[str, Cell] = {
            "Live run": run.folder.removeprefix("confirm/"),
            "Fleet": str(run.gpu_count),
            "Workload": name,
            "Rate\n/s": number(result.offered_rps),
            **times(result.latency_ms),
            "Within\nbound": percent(result.attainment),
            "Verdict": verdict_cell(result.verdict, result.conclusive),
        }
        rows.append(row)
        for metric, facts in METRICS.items():
            if not facts.bare and (figures := getattr(result, f"{metric}_ms", None)):
                rows.append(dict.fromkeys(row, "") | {"Workload": f"{name}, {facts.label}"} | times(figures))
    return Grid.of(rows).without_empty_columns()


def _write(study: Confirmation, folder: Path) -> None:
    plan = read_plan(folder)
    write_plan_report(plan, folder, _verdict(plan, study.untried), _grid(plan))


def _print(study: Confirmation, folder: Path) -> None:
    plan = read_plan(folder)
    print_plan(plan, folder, _verdict(plan, study.untried), _grid(plan))


KIND = StudyKind("confirm", Confirmation, _write, _print, lambda _, folder: read_plan(folder))
