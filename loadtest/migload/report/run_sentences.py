"""A run's result in words."""

from migload.common.warning_codes import WarningCode
from migload.common.wording import duration, listing, number, percent, plural
from migload.results.summary import BoundResult, Summary, WorkloadResult
from migload.scenario.slo import METRICS

# Past this much more time, a longer run is no useful advice.
_LONGEST_ADVISED_S = 86400


def lead(summary: Summary) -> str:
    """The verdict and its main cause, in one sentence."""
    workloads = summary.workloads
    load = number(summary.offered_rps, "requests/s")
    notes = [str(summary.origin)] * (summary.origin.kind != "measured")
    notes += ["a chain counts as one"] * any(workload.chain for workload in workloads.values())
    if started := [workload.sessions.started_per_s for workload in workloads.values() if workload.sessions]:
        notes.append(f"with {number(sum(started), 'sessions/s')}")
    load += f" ({'; '.join(notes)})" if notes else ""
    if not any(workload.scheduled for workload in workloads.values()):
        return "No verdict: no request fell in the measured time."
    if summary.verdict == "invalid" and not summary.complete:
        return "No verdict: the run is incomplete, and its figures cover only the part that ran."
    bounds = (bound for workload in workloads.values() for bound in workload.bounds)
    if summary.verdict == "invalid" and (unseen := [b.label for b in bounds if b.attainment is None]):
        return f"No verdict: the run had nothing to check {listing(unseen)} against."
    if summary.verdict == "invalid" and (behind := [name for name, w in workloads.items() if w.unsustained]):
        return f"No verdict: the queue of {listing(behind)} kept growing at {load}."
    if summary.verdict == "invalid":
        return "No verdict: the run is invalid, so its figures do not describe the servers."
    if summary.verdict == "none":
        ok, scheduled = (sum(getattr(w, key) for w in workloads.values()) for key in ("ok", "scheduled"))
        return f"No SLO was set: {percent(ok / scheduled)} of the requests succeeded at {load}."
    load += "" if summary.complete else ", until the run ended early"
    judged = {name: w for name, w in workloads.items() if w.verdict == summary.verdict}
    if summary.verdict == "met":
        if len(judged) > 1:
            return f"SLO met at {load}: {listing(list(judged))} stayed within their bounds."
        return f"SLO met at {load}: {_evidence(*next(iter(judged.items())))}."
    if not judged:
        return f"SLO missed at {load}."
    worst = min(judged, key=lambda name: judged[name].attainment or 0)
    others = [name for name in judged if name != worst]
    also = f"; {listing(others)} missed too" if others else ""
    return f"SLO missed at {load}: {_evidence(worst, judged[worst])}{also}."


def not_conclusive(summary: Summary) -> str | None:
    """What to do about a verdict that another run might overturn."""
    if summary.conclusive or summary.verdict not in ("met", "missed"):
        return None
    if summary.more_s is None and any(workload.queue_growing for workload in summary.workloads.values()):
        advice = "Run for longer"
    elif summary.more_s is None:
        return "Not conclusive: the result is too close to the SLO to decide. Treat this load as the limit."
    elif summary.more_s > _LONGEST_ADVISED_S:
        return "Not conclusive: at this rate, and this close to the SLO, deciding would take over a day."
    else:
        advice = f"Run about {duration(float(f'{summary.more_s:.2g}'))} longer"
    live = "" if summary.origin.kind == "simulated" else ", or add --until-conclusive"
    return f"Not conclusive: another run could give the opposite verdict. {advice}{live}."


def badges(summary: Summary) -> list[str]:
    warmup = f" after {duration(summary.warmup_s)} of warm-up" if summary.warmup_s else ""
    servers = {s.url for endpoint in summary.endpoints.values() for s in endpoint.servers}
    labels = {
        str(summary.origin): True,
        f"layout {summary.layout}": bool(summary.layout),
        plural(len(servers), "server"): True,
        f"{duration(summary.duration_s)}{warmup}": True,
        "closed loop": any(workload.closed_loop for workload in summary.workloads.values()),
        "interrupted" if summary.interrupted else "incomplete": not summary.complete,
        "not conclusive": not_conclusive(summary) is not None,
    }
    return [label for label, applies in labels.items() if applies]


def power(summary: Summary) -> str:
    if summary.power is None:
        return f"not measured. {summary.power_absent or 'No source of power readings was available.'}"
    figures = summary.power
    each = figures.j_per_good_request
    per_request = (
        "no request succeeded within its SLO" if each is None else f"{number(each, 'J')} per good request"
    )
    if WarningCode.SHARED_GPU in summary.warning_codes:
        per_request = "no energy for each request, since the GPU may have done other work"
    if figures.j_per_output_token is not None:
        per_request += f", {number(figures.j_per_output_token, 'J')} per output token"
    idle = "" if figures.idle_w is None else f", {number(figures.idle_w, 'W')} idle"
    return (
        f"{number(figures.mean_w, 'W')} mean{idle}, {number(figures.energy_j, 'J')} in total, "
        f"{per_request} ({figures.source})."
    )


def _evidence(name: str, workload: WorkloadResult) -> str:
    failed = workload.scheduled - workload.ok
    broken = [bound for bound in workload.bounds if not bound.met and bound.attainment is not None]
    if (chain := workload.chain) and workload.verdict == "missed" and not broken and chain.failed > failed:
        return f"{percent(chain.failed / chain.started)} of the chains to {name} failed"
    if workload.scheduled and not workload.ok:
        return f"every request to {name} failed"
    if workload.verdict == "missed" and not broken:
        if workload.queue_growing:
            return f"the queue of {name} kept growing"
        return f"{percent(failed / max(1, workload.scheduled))} of the requests to {name} failed"
    if not workload.bounds:
        return f"{percent(workload.ok / max(1, workload.scheduled))} of the requests to {name} succeeded"
    bounds = broken or workload.bounds
    return _against(name, max(bounds, key=lambda bound: (bound.percentile, METRICS[bound.metric].of_chain)))


def _against(name: str, bound: BoundResult) -> str:
    within = f"{METRICS[bound.metric].phrase} {duration(bound.limit_ms / 1000)}"
    return (
        f"{name} answered {bound.shown(bound.attainment)} of its requests {within}, "
        f"and needs {bound.percentile:.10g}%"
    )
