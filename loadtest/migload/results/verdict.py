"""Whether one workload met its SLO, how sure that is, and whether the fault was the tester's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from migload.common.units import NS_PER_MS, NS_PER_S, format_seconds
from migload.common.wording import percent
from migload.load.outcomes import NEVER, DropCause, Status
from migload.results.confidence import UNASSESSED, Assessment, assess, mlperf_rule
from migload.results.figures import nearest_rank_ms
from migload.results.records import Mask, Records
from migload.results.summary import BoundResult, ErrorsResult, Verdict
from migload.scenario.slo import METRICS, Bound, Slo

# The load was not offered if more than this share of it left more than this late.
_STARVED_SHARE = 0.01
_STARVED_NS = 250 * NS_PER_MS

ADVICE = "Give the generator cores of its own, spread it with --processes, or lower the rate."
AT_ONCE_ADVICE = (
    "Turn off buffering in any proxy (`proxy_buffering off` in nginx), have the server send fewer tokens "
    "in each event, or ask for longer answers."
)
_HELD_ADVICE = "Requests waited for a free stream. Let the server take more connections or streams."


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    conclusive: bool = False
    reasons: list[str] = field(default_factory=list)
    more_s: float | None = None
    """Infinite if no run would be long enough."""
    bounds: list[BoundResult] = field(default_factory=list)
    starved: bool = False
    """The generator failed to offer the load, which makes the whole run invalid."""
    max_errors: ErrorsResult | None = None


def judge(records: Records, slo: Slo | None, duration_s: float, looks: int = 1) -> Judgement:
    """`records` are one workload's, in the measured window."""
    if not len(records):
        return Judgement("invalid", reasons=["No request fell in the measured time. Run longer."])
    assessed = [(bound, _assess(records, bound, looks)) for bound in slo.bounds] if slo else []
    bounds = [_bound_result(records, bound, assessment) for bound, assessment in assessed]
    late = too_late(records)
    if late.mean() > _STARVED_SHARE:
        share = percent(float(late.mean()))
        reason = (
            f"The generator fell behind: {share} of its requests were over 250 ms late. {advice(records)}"
        )
        return Judgement("invalid", reasons=[reason], bounds=bounds, starved=True)
    if slo is None:
        if records.ok.any():
            return Judgement("none")
        return Judgement("invalid", reasons=["No request succeeded, so there is no latency. See the errors."])

    counted = "chains" if slo.end_to_end else "requests"
    unseen = [
        _never_observed(records, bound) for bound, assessment in assessed if assessment.attainment is None
    ]
    slo = slo.only(bound for bound, assessment in assessed if assessment.attainment is not None)
    checks = [assessment for _, assessment in assessed if assessment.attainment is not None]
    reasons = [
        f"{result.label}: {result.shown(result.attainment)} of the {counted} met it, "
        f"and {result.percentile:.10g}% must."
        for result in bounds
        if not result.met and result.attainment is not None
    ]
    failures = _assess_failures(records, slo, looks)
    checks += [failures] if failures else []
    if failures and not failures.met:
        share = percent(float(np.mean(~records.ok)))
        reasons.append(f"{share} of the {counted} failed, and {slo.max_errors * 100:g}% may.")
    if reasons and (excuse := _our_fault(records, slo)):
        return Judgement("invalid", reasons=[*reasons, excuse, *unseen], bounds=bounds)
    if reasons and (uncounted := _uncounted(records, slo)):
        reasons.append(f"The server gave no count of tokens for {percent(uncounted)} of the answers.")
    if unseen and not reasons:
        return Judgement("invalid", reasons=unseen, bounds=bounds)

    verdict: Verdict = "missed" if reasons else "met"
    deciding = [check for check in checks if not check.met] or checks
    conclusive, factor = how_sure(verdict, [(check.conclusive, check.more_factor) for check in deciding])
    errors = _errors_result(slo, failures) if failures else None
    more_s = factor and factor * duration_s
    return Judgement(verdict, conclusive, reasons + unseen, more_s, bounds, max_errors=errors)


def too_late(records: Records) -> Mask:
    """The requests that do not count as offered."""
    return (records.sent_ns - records.scheduled_ns > _STARVED_NS) | records.dropped_for(DropCause.TOO_LATE)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """A part that missed by itself settles the whole, even if our lateness made another invalid."""
    return min(verdicts, key=("missed", "invalid", "met", "none").index)


def how_sure(verdict: Verdict, parts: Sequence[tuple[bool, float | None]]) -> tuple[bool, float | None]:
    """Whether it is conclusive, and else the wait until it is, from the same of the parts that have it.

    `missed` is conclusive if any part is, and any other verdict only if every part is.
    """
    conclusive = (any if verdict == "missed" else all)(sure for sure, _ in parts)
    waits = [wait for sure, wait in parts if not (conclusive or sure or wait is None)]
    return conclusive, (min if verdict == "missed" else max)(waits, default=None)


def attainment(records: Records, bound: Bound) -> float:
    """The share of the requests that keep to a bound. It is all that a search asks, and far cheaper."""
    return int(np.count_nonzero(records.within(bound))) / len(records) if len(records) else 1.0


def attains(records: Records, bound: Bound) -> bool:
    return attainment(records, bound) >= bound.target


def observed_ms(records: Records, bound: Bound) -> float | None:
    """The percentile that a bound limits, of the requests that succeeded."""
    seen = records.ok & ~records.unobserved(bound.metric) & records.shows(bound.metric)
    values_ns = np.sort(records.values_ns(bound.metric)[seen])
    return nearest_rank_ms(values_ns, [bound.target])[0] if len(values_ns) else None


def advice(records: Records) -> str:
    """The fix for whichever caused most of the generator's lateness."""
    held_ns = 0 if records.held_ns is None else np.maximum(records.held_ns, 0).sum()
    return _HELD_ADVICE if 2 * held_ns > records.late_ns.sum() else ADVICE


def came_at_once(records: Records, metric: str) -> Mask:
    """The answers whose times are unknown for how they were delivered, and not for want of a count."""
    unseen = records.unobserved(metric)
    if METRICS[metric].per_token:
        return unseen & (records.output_tokens is not None and records.output_tokens != NEVER)
    return unseen


def _too_much_at_once(records: Records, bound: Bound) -> str:
    bunched = records.take(came_at_once(records, bound.metric))
    ours = 2 * bunched.late_ns.sum() > bunched.values_ns().sum()
    return (
        f"{bound} cannot be checked: in {percent(len(bunched) / len(records))} of the answers, most tokens "
        f"were read at once, so their times were not observed. {ADVICE if ours else AT_ONCE_ADVICE}"
    )


def _never_observed(records: Records, bound: Bound) -> str:
    if came_at_once(records, bound.metric).any():
        return _too_much_at_once(records, bound)
    metric = bound.facts
    return (
        f"{bound} cannot be checked: no request had {metric.needs}, so there was no {metric.label} to "
        "measure. Remove this bound, or test a model that streams its answer."
    )


def _uncounted(records: Records, slo: Slo) -> float:
    """The share of the answers that miss a bound on a time per token for want of a count."""
    metrics = {bound.metric for bound in slo.bounds if bound.facts.per_token}
    return max(
        (float(np.mean(records.unobserved(m) & ~came_at_once(records, m))) for m in metrics), default=0
    )


def _assess(records: Records, bound: Bound, looks: int) -> Assessment:
    if records.ok.any() and not records.shows(bound.metric):
        return UNASSESSED
    values_ns = records.values_ns(bound.metric)
    return assess(
        records.within(bound),
        bound.target,
        looks=looks,
        backlog=values_ns,
        limit_ns=bound.limit_s * NS_PER_S,
        sessions=records.session,
    )


def _assess_failures(records: Records, slo: Slo, looks: int) -> Assessment | None:
    """None where it adds nothing: failures are misses, so a strict enough bound already limits them."""
    target = slo.ok_target
    met = bool(records.ok.mean() >= target)
    if target == 0 or (met and slo.headline and slo.headline.target >= target):
        return None
    if target == 1:
        return Assessment(float(records.ok.mean()), None, met, True, None)
    return assess(records.ok, target, looks=looks, sessions=records.session)


def _errors_result(slo: Slo, assessment: Assessment) -> ErrorsResult:
    return ErrorsResult(
        label=slo.errors_label,
        target=slo.ok_target,
        attainment=assessment.attainment,
        interval=assessment.interval,
        met=assessment.met,
        conclusive=assessment.conclusive,
    )


def _bound_result(records: Records, bound: Bound, assessment: Assessment) -> BoundResult:
    misses = len(records) - int(records.within(bound).sum())
    return BoundResult(
        label=str(bound),
        metric=bound.metric,
        percentile=bound.percentile,
        limit_ms=round(bound.limit_s * 1000, 9),
        observed_ms=observed_ms(records, bound),
        attainment=assessment.attainment,
        interval=assessment.interval,
        met=assessment.met,
        conclusive=assessment.conclusive,
        mlperf=None if assessment is UNASSESSED else mlperf_rule(misses, len(records), bound.target),
    )


def _our_fault(records: Records, slo: Slo) -> str | None:
    """Why a miss is the tester's fault, if the SLO is met once the tester's part is taken out."""

    def met_without(excused: Mask, *, and_timeout: bool = False, and_unseen: bool = False) -> bool:
        def pardoned(limit_s: float) -> Mask:
            return excused | records.timed_out_within(limit_s) if and_timeout else excused

        for bound in slo.bounds:
            own_ns = records.late_ns
            if not bound.facts.from_schedule:
                own_ns = own_ns - (records.sent_ns - records.scheduled_ns)
            if bound.facts.per_token and records.output_tokens is not None:
                own_ns = own_ns // np.maximum(records.output_tokens - 1, 1)
            quick = records.values_ns(bound.metric) - own_ns <= round(bound.limit_s * NS_PER_S)
            hits = records.ok & quick & ~records.unobserved(bound.metric) | pardoned(bound.limit_s)
            if and_unseen:
                hits |= came_at_once(records, bound.metric)
            if hits.mean() < bound.target:
                return False
        return bool((records.ok | pardoned(slo.loosest_s)).mean() >= slo.ok_target)

    excused = records.dropped_for(DropCause.TOO_LATE)
    if records.held_ns is not None:
        # A request that ran out of time while we held it never reached the server.
        excused |= (records.held_ns > 0) & (records.done_ns <= records.sent_ns)
    if met_without(excused):
        return f"Without the generator's own lateness, the SLO would have been met. {advice(records)}"
    if met_without(excused := excused | records.dropped_for(DropCause.LIMIT_TOO_LOW)):
        return "Requests were dropped at the in-flight limit while the server kept up. Raise max_in_flight."
    if met_without(excused := excused | (records.status == Status.CANCELLED)):
        return "The misses are requests that the interruption cut off. Let a run finish."
    in_time = [records.values_ns(bound.metric) <= bound.limit_s * NS_PER_S for bound in slo.each_metric]
    if met_without(excused | np.all([records.cut_off_streams(), *in_time], axis=0)):
        return "The misses are answers that timed out while their tokens came in good time. Raise 'timeout'."
    if met_without(excused, and_timeout=True):
        return (
            "The misses are requests that timed out while they could still have met the SLO. "
            f"Set 'timeout' above {format_seconds(slo.loosest_s)}, or remove it."
        )
    if met_without(excused, and_unseen=True):
        bound = max(slo.bounds, key=lambda bound: came_at_once(records, bound.metric).sum())
        return _too_much_at_once(records, bound)
    return None
