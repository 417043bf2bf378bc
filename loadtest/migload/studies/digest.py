"""A run as the trial that a study keeps. Pure."""

from migload.load.schedules.schedule import mean_rate, on_its_own, run_length_s
from migload.results.records import Records
from migload.results.sessions import seen_session_s
from migload.results.summary import Summary, WorkloadResult
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.studies.observe import generator_gave_out, observe, served_alone
from migload.studies.trial import Purpose, Trial, WorkloadPoint


def is_steady(scenario: Scenario) -> bool:
    """Any stretch of the traffic is like any other, so that a trial can be of any length."""
    shapes = (workload.arrivals for workload in scenario.workloads)
    return not any(shape.stages or shape.daily or shape.trace for shape in shapes)


def base_rates(scenario: Scenario) -> dict[str, float]:
    length_s = run_length_s(scenario)
    loaded = (on_its_own(scenario.workloads, workload) for workload in scenario.workloads)
    return {w.name: w.rate or mean_rate(w, length_s) for w in loaded}


def total_rps(scenario: Scenario) -> float:
    """A chain counts as one request."""
    rates = base_rates(scenario)
    return sum(rates[workload.name] for workload in scenario.workloads if not workload.after)


def digest(
    purpose: Purpose, scale: float, scenario: Scenario, summary: Summary, records: Records, cost_s: float
) -> Trial:
    measured = records.between(*summary.window_s)
    seen = observe(
        scenario.workloads,
        measured,
        list(summary.endpoints),
        scale=scale,
        duration_s=summary.duration_s,
        cost_s=cost_s,
        steady=is_steady(scenario),
    )
    for index in (index for index, workload in enumerate(scenario.workloads) if workload.turns):
        seen.answer_s = max(seen.answer_s, seen_session_s(records.take(records.workload == index)) / 2)
    if any(result.unsustained for result in summary.workloads.values()):
        seen.served_share = seen.served_share or min(1.0, (seen.answered_rps or 0) / total_rps(scenario))
        if not generator_gave_out(scenario.workloads, measured):
            summary = _as_missed(summary)
    if not summary.complete or summary.verdict == "invalid":
        seen.invalid, seen.reasons = True, list(summary.reasons)
        if summary.complete and not generator_gave_out(scenario.workloads, measured):
            spoilt = [result for result in summary.workloads.values() if result.verdict == "invalid"]
            empty = spoilt and not any(
                result.scheduled or (result.chain and result.chain.started) for result in spoilt
            )
            seen.spoilt_by = "no-requests" if empty else "other"
    else:
        # One workload's miss settles a run, though another's figures may be invalid.
        for check in seen.checks:
            if summary.workloads[check.workload].verdict == "invalid":
                check.requests = check.misses = 0
    points = {w.name: _point(w, summary.workloads[w.name], summary.duration_s) for w in scenario.workloads}
    for index, (name, point) in enumerate(points.items() if seen.served_share else ()):
        own = measured.take(measured.workload == index)
        share = served_alone(scenario.workloads, own, summary.duration_s, steady=is_steady(scenario))
        point.served_share = share or (seen.served_share if summary.workloads[name].unsustained else None)
        point.overloaded = point.served_share is not None
    return Trial(
        **dict(seen),
        purpose=purpose,
        rps=total_rps(scenario),
        seed=scenario.seed,
        verdict=summary.verdict,
        conclusive=summary.conclusive,
        workloads=points,
        mean_w=summary.power.mean_w if summary.power else None,
        j_per_good_request=summary.power.j_per_good_request if summary.power else None,
        j_per_output_token=summary.power.j_per_output_token if summary.power else None,
        power_absent=summary.power_absent,
        foreign_requests=sum(endpoint.foreign_requests or 0 for endpoint in summary.endpoints.values()),
        warnings=list(summary.warnings),
    )


def _as_missed(summary: Summary) -> Summary:
    """A lone run whose queue kept growing was too short to judge. For a study, that rate is too high."""
    missed = {"verdict": "missed", "conclusive": False}
    workloads = {n: w.model_copy(update=missed) if w.unsustained else w for n, w in summary.workloads.items()}
    return summary.model_copy(update=missed | {"workloads": workloads})


def _point(workload: Workload, result: WorkloadResult, duration_s: float) -> WorkloadPoint:
    shared = [name for name in WorkloadPoint.model_fields if name in WorkloadResult.model_fields]
    return WorkloadPoint(
        **{name: getattr(result, name) for name in shared},
        first_step=result.chain.steps[0] if result.chain else None,
        chain_goodput_rps=result.good_chains and result.good_chains / duration_s,
        counted=result.chain.started if result.chain and workload.slo and workload.slo.end_to_end else None,
        sessions_per_s=result.sessions.started_per_s if result.sessions else None,
        p50_ms=result.latency_ms.p50,
        p99_ms=result.latency_ms.p99,
        p50_interval_ms=result.latency_interval_ms.get("p50", (None, None)),
        p99_interval_ms=result.latency_interval_ms.get("p99", (None, None)),
    )
