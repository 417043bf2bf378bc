"""A plan's report, with what its live runs showed."""

from pathlib import Path

from migload.common.wording import listing, number, plural
from migload.planning.plan import Plan, read_plan
from migload.planning.report import latencies
from migload.planning.report.page import LiveOutcome, print_plan, write_plan_report
from migload.planning.report.sentences import unit_heading
from migload.report.blocks import Linked
from migload.studies.confirm.document import Confirmation
from migload.studies.kinds import StudyKind


def _outcome(study: Confirmation, plan: Plan) -> LiveOutcome:
    results: latencies.Results = [
        (
            {
                "Live run": Linked(run.folder.removeprefix("confirm/"), f"{run.folder}/report.html"),
                f"{unit_heading(plan)}\nplanned": str(run.gpu_count),
                "Workload": name,
                "Offered\n/s": number(result.offered_rps),
            },
            result,
        )
        for run in plan.live_runs
        for name, result in run.workloads.items()
    ]
    brief = [({key: lead[key] for key in ("Live run", "Workload")}, result) for lead, result in results]
    return LiveOutcome(
        verdict=_verdict(study, plan),
        note=_note(plan),
        tone="warn" if plan.fits and plan.confirmed is None else None,
        badges=["partial"] * (not study.complete),
        runs=[latencies.bounds(brief, "Measured\nms"), latencies.times(results)],
        warnings=[*filter(None, [study.stopped_by]), *study.warnings],
        command=study.command,
    )


def _verdict(study: Confirmation, plan: Plan) -> str | None:
    if not study.complete and not plan.confirmed:
        how = "was interrupted" if study.interrupted else "stopped"
        return f"Not confirmed: it {how} after {plural(len(plan.live_runs), 'live run')}."
    if study.untried:
        return f"Not confirmed yet: no job has tried {listing(study.untried)}."
    if not plan.live_runs:
        return "Not confirmed: no live run has ended." if plan.fits else None
    last = plan.live_runs[-1]
    runs = [run for run in plan.live_runs if run.attempt == last.attempt]
    results = [(name, result) for run in runs for name, result in run.workloads.items()]
    unit = plan.unit if last.scope == "gpu" else last.scope
    where = "the whole fleet" if last.scope == "fleet" else f"one {unit} of each kind with its share"
    if plan.confirmed:
        doubtful = any(result.verdict == "met" and not result.conclusive for _, result in results)
        met = "met (not conclusive)" if doubtful else "met"
        return f"Confirmed at the peak, on {where}: SLOs {met}, {last.origin}."
    if plan.confirmed is None:
        return "Not confirmed: no live run judged this plan."
    missed = list(
        {name: latencies.miss(name, own) for name, own in results if own.verdict == "missed"}.values()
    )
    return f"Not confirmed: {listing(missed) or 'requests'} missed on {where}, {last.origin}."


def _note(plan: Plan) -> str:
    slowdowns = [f"{factor:.3g} for '{model}'" for model, factor in plan.slowdowns.items()]
    if not slowdowns:
        return ""
    return (
        f"After a miss, the profile's times were multiplied by {listing(slowdowns)}, and the fleet was "
        "planned again. These figures are of the last plan."
    )


def _write(study: Confirmation, folder: Path) -> None:
    write_plan_report(plan := read_plan(folder), folder, _outcome(study, plan))


def _print(study: Confirmation, folder: Path) -> None:
    print_plan(plan := read_plan(folder), folder, _outcome(study, plan))


KIND = StudyKind("confirm", Confirmation, _write, _print, lambda _, folder: read_plan(folder))
