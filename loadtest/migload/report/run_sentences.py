"""A run's result in words."""

import math
from collections.abc import Iterator

from migload.common.warning_codes import WarningCode
from migload.common.wording import duration, listing, number, percent, plural
from migload.report.run_tables import interval
from migload.results.summary import (
    BoundResult,
    ErrorsResult,
    Summary,
    WorkloadResult,
    deciding_bound,
    deciding_pair,
)
from migload.scenario.slo import METRICS

# Past this much more time, a longer run is no useful advice.
_LONGEST_ADVISED_S = 86400
_MOST_DOUBTS = 3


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
        return (
            f"No SLO was set: {percent(ok / scheduled)} of the requests succeeded at {load}{_pace(summary)}."
        )
    load += "" if summary.complete else ", until the run ended early"
    judged = {name: w for name, w in workloads.items() if w.verdict == summary.verdict}
    if summary.verdict == "met":
        if len(judged) > 1:
            closest = deciding_pair({name: workload.bounds for name, workload in judged.items()})
            margin = f". The closest was {closest[0]}, with {_reading(closest[1])}" if closest else ""
            return f"SLO met at {load}: {listing(list(judged))} stayed within their bounds{margin}."
        return f"SLO met at {load}: {_evidence(*next(iter(judged.items())))}."
    if not judged:
        return f"SLO missed at {load}."
    pair = deciding_pair({name: workload.bounds for name, workload in judged.items()})
    worst = pair[0] if pair and not pair[1].met else min(judged, key=lambda n: judged[n].attainment or 0)
    others = [name for name in judged if name != worst]
    also = f"; {listing(others)} missed too" if others else ""
    return f"SLO missed at {load}: {_evidence(worst, judged[worst])}{also}."


def not_conclusive(summary: Summary) -> str | None:
    """Why another run might overturn the verdict, and what to do about that."""
    if summary.conclusive or summary.verdict not in ("met", "missed"):
        return None
    unsure = {n: w for n, w in summary.workloads.items() if w.verdict == summary.verdict and not w.conclusive}
    doubts = [doubt for name, workload in unsure.items() for doubt in _doubts(name, workload)]
    if len(doubts) > _MOST_DOUBTS:
        doubts[_MOST_DOUBTS:] = [f"and {len(doubts) - _MOST_DOUBTS} more"]
    why = "; ".join(doubts) or "another run could give the opposite verdict"
    return f"Not conclusive: {why}. {_remedy(summary)}"


def _doubts(name: str, workload: WorkloadResult) -> Iterator[str]:
    def in_doubt(check: BoundResult | ErrorsResult) -> bool:
        return bool(check.interval) and not check.conclusive and check.met == (workload.verdict == "met")

    for bound in filter(in_doubt, workload.bounds):
        yield (
            f"the share of {name} that keeps to {bound.label} may be {interval(bound)}, "
            f"and must be {bound.percentile:.10g}%"
        )
    if (errors := workload.max_errors) and in_doubt(errors):
        yield (
            f"the share of {name} that succeeds may be {interval(errors)}, "
            f"and max_errors asks for {100 * errors.target:.10g}%"
        )
    if workload.queue_growing and workload.verdict == "met":
        yield f"the latency of {name} was still rising"
    if workload.doubt == "filling":
        yield f"with no warm-up, the servers of {name} were still filling"
    if workload.doubt == "speed":
        yield f"the verdict of {name} turns on how fast its servers happen to be"


def _remedy(summary: Summary) -> str:
    workloads = summary.workloads.values()
    limit = f"{math.ceil(min(2 * (summary.duration_s + (summary.more_s or 0)), _LONGEST_ADVISED_S) / 60)}m"
    live = f", or give `migload run` or Locust --until-conclusive {limit}" * (
        summary.origin.kind != "simulated"
    )
    if summary.more_s is None and any(workload.queue_growing for workload in workloads):
        return f"Run for longer{live}."
    if summary.more_s is None or any(workload.doubt == "speed" for workload in workloads):
        return "It is too close to the SLO to decide. Treat this load as the limit."
    if summary.more_s > _LONGEST_ADVISED_S:
        return "At this rate, and this close to the SLO, deciding would take over a day."
    return f"Run about {duration(float(f'{summary.more_s:.2g}'))} longer{live}."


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
    if not (bound := deciding_bound(workload.bounds)):
        return f"{percent(workload.ok / max(1, workload.scheduled))} of the requests to {name} succeeded"
    within = f"{METRICS[bound.metric].phrase} {duration(bound.limit_ms / 1000)}"
    # The percentile is of the requests that succeeded, so it does not explain a miss that failures caused.
    explains = bound.observed_ms is not None and bound.met == (bound.observed_ms <= bound.limit_ms)
    figure = f" ({bound.reading})" * explains
    return (
        f"{name} answered {bound.shown(bound.attainment)} of its requests {within}, "
        f"and needs {bound.percentile:.10g}%{figure}"
    )


def _reading(bound: BoundResult) -> str:
    return f"{bound.reading} against {duration(bound.limit_ms / 1000)}"


def _pace(summary: Summary) -> str:
    """For a run with no SLO: the medians of the stream of tokens whose first token was the slowest."""
    streams = [
        (w.ttft_ms.p50, name, w) for name, w in summary.workloads.items() if w.ttft_ms and w.ttft_ms.p50
    ]
    if not streams:
        return ""
    first_ms, name, workload = max(streams)
    each_ms = workload.tpot_ms.p50 if workload.tpot_ms else None
    each = f", and then one every {number(each_ms, 'ms')}" if each_ms else ""
    return f". At the median, {name} had its first token after {number(first_ms, 'ms')}{each}"
