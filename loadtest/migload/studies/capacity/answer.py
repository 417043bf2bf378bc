"""A search's answer in words, and what a reader should know before trusting it."""

from collections.abc import Sequence

from migload.common.units import format_seconds
from migload.common.wording import ABSENT, count, money, number, plural
from migload.studies.capacity.document import Capacity, CapacityStudy, SearchStudy, Sizing
from migload.studies.trial import Trial
from migload.telemetry.steal import STOLEN

LOWER_BOUNDS = {
    "max-rate": "The search stopped at --max-rate, where the SLOs were still met.",
    "generator": "The load generator reached its limit before the servers did.",
    "time": "The search ran out of time before an SLO was missed. Raise --max-time.",
    "invalid": "Above that, the trials were invalid.",
    "stopped": "It had found no limit by then.",
}
# A lower bound whose range starts under this share of it rests on few requests.
_SURE = 0.95
_SWEPT = "The sweep's rates did not reach the limit. Add higher --rates."
_WIDE_RANGE = 1.5
# More than this is most of such a range, and more than is assumed where the trials cannot show it.
_LARGE_DRIFT = 0.065


def capacity_answer(study: CapacityStudy) -> str:
    subject = f"The layout {study.layout} handles" if study.layout else "The servers handle"
    unit = counted(study.trials)
    if study.rates and study.trials and not any(trial.checks for trial in study.trials):
        answer = _without_slo(study.trials)
    elif study.limit == "no-rate":
        lowest = min((trial for trial in study.trials if not trial.invalid), key=lambda trial: trial.rps)
        missed = f"{first_to_miss(study)} misses {missed_bound(study, study.trials)}"
        point = lowest.workloads.get(study.workload or "")
        took_ms = bound.observed_ms if point and (bound := point.bound(study.bound)) else None
        took = f", with {number(took_ms, 'ms')}" if took_ms else ""
        answer = f"No rate meets the SLOs: {missed} even at {number(lowest.rps)} {unit}/s{took}."
    elif not study.rps:
        answer = _not_known(study)
    else:
        reasons = LOWER_BOUNDS | ({"max-rate": _SWEPT} if study.rates else {})
        why = reasons.get(study.limit, _what_gives_out(study))
        answer = (
            f"{subject} {capacity_phrase(study, unit)} within the SLOs, "
            f"{number(study.scale)} times the scenario's traffic. {why}"
        )
    return unfinished(study) + " ".join([answer, *study.reasons]) + on_counting(study.trials)


def _not_known(study: CapacityStudy) -> str:
    valid = [trial for trial in study.trials if not trial.invalid]
    answer = f"No {'valid ' * (valid != study.trials)}trial has met the SLOs, so the capacity is not known."
    if lightest := min((t for t in valid if t.is_evidence), key=lambda t: t.rps, default=None):
        answer += f" The lightest ran at {number(lightest.rps, '/s')} ({lightest.tightest_bound()})."
    advice = {"max-rate": " Try lower --rates.", "time": " Raise --max-time, or lower the scenario's rates."}
    return answer + advice.get(study.limit, "")


def _what_gives_out(study: CapacityStudy) -> str:
    checks = (check for trial in study.trials if not trial.invalid for check in trial.checks)
    if not study.bound or all(check.passed for check in checks):
        return (
            f"Above that the servers do not keep up, and the queue of {first_to_miss(study)} keeps growing."
        )
    return f"First to miss its SLO: {first_to_miss(study)} ({missed_bound(study, study.trials)})."


def _without_slo(trials: Sequence[Trial]) -> str:
    failed = min((trial.rps for trial in trials if trial.outcome == "overloaded"), default=None)
    seen = (
        f"The queue kept growing from {number(failed)} {counted(trials)}/s"
        if failed
        else "No queue kept growing"
    )
    return f"{seen}. With no SLO there is no capacity: add one, like --slo p99=50ms."


def counted(trials: Sequence[Trial]) -> str:
    """What a study's rates count."""
    points = [point for trial in trials for point in trial.workloads.values()]
    return "sessions" if points and all(point.sessions_per_s is not None for point in points) else "requests"


def on_counting(trials: Sequence[Trial]) -> str:
    points = [point for trial in trials for point in trial.workloads.values()]
    mixed = counted(trials) == "requests" and any(point.sessions_per_s is not None for point in points)
    chained = any(point.first_step for point in points)
    return " A chain counts as one request." * chained + " A session counts as one request." * mixed


def capacity_phrase(found: Capacity, unit: str) -> str:
    """For the middle of a sentence. `found.rps` is above 0."""
    if found.high_rps is None:
        unsure = found.low_rps and found.rps and found.low_rps < _SURE * found.rps
        return (
            f"at least {number(found.rps)} {unit}/s"
            + f" (95% range: from {number(found.low_rps)})" * bool(unsure)
        )
    return f"{number(found.rps)} {unit}/s (95% range: {number(found.low_rps)} to {number(found.high_rps)})"


def first_to_miss(found: Capacity) -> str:
    if not found.workload:
        return ABSENT
    step = f" through its step {found.step}" if found.step not in (None, found.workload) else ""
    return found.workload + step + (f" on {found.server}" if found.server else "")


def missed_bound(found: Capacity, trials: Sequence[Trial]) -> str:
    """The bound that gives out first, such as `first token P95 <= 2s`. Empty where only a queue grew."""
    for trial in trials:
        if (point := trial.workloads.get(found.workload or "")) and (bound := point.bound(found.bound)):
            return f"{bound.name} <= {format_seconds(bound.limit_ms / 1000)}"
    return found.bound or ""


def sizing_sentence(sizing: Sizing, unit: str) -> str:
    rate, hourly = number(sizing.target_rps), f"{money(sizing.price_per_hour)} an hour"
    cost = f"{hourly}, or {money(sizing.cost_per_million)} per million {unit}"
    if sizing.headroom is None:
        held = plural(sizing.gpus, "GPU") if sizing.gpus else "one copy of this deployment"
        return f"Serving {rate} {unit}/s, the full capacity, on {held} costs {cost}."
    copies = f"{sizing.copies:,} {'copy' if sizing.copies == 1 else 'copies'} of this deployment"
    needed = plural(sizing.gpus, "GPU") if sizing.gpus else copies
    basis = f"{number(sizing.each_rps)} {unit}/s for each {'GPU' if sizing.gpus == sizing.copies else 'copy'}"
    priced = f" That costs {cost}." if sizing.cost_per_million else ""
    return (
        f"Serving {rate} {unit}/s needs {needed}, with {sizing.headroom:.0%} headroom, going by the low "
        f"end of the 95% range: {basis}.{priced}"
    )


def unfinished(study: SearchStudy) -> str:
    """The start of the answer of a study that did not reach its end."""
    if study.complete:
        return ""
    return f"Stopped early: {study.stopped_by} " if study.stopped_by else "Unfinished. "


def search_warnings(capacity: Capacity, trials: Sequence[Trial], *, on_range: bool = True) -> list[str]:
    """`on_range` is for a search that ran to its end, and that its user can lengthen."""
    warnings, trials = [], [trial for trial in trials if not trial.invalid]
    low, high = capacity.low_rps, capacity.high_rps
    if on_range and low and high and high > _WIDE_RANGE * low:
        swept = any(trial.purpose == "sweep" for trial in trials)
        more = f"Add --rates between {number(low)} and {number(high)}" if swept else "Raise --max-time"
        warnings.append(
            "The 95% range is wide, as the servers' speed varied between trials. Use a quieter host."
            if (capacity.drift or 0) > _LARGE_DRIFT
            else f"The 95% range is wide, as few requests were sent near the boundary. {more}."
        )
    if foreign := sum(trial.foreign_requests for trial in trials):
        warnings.append(
            f"The servers counted {count(foreign)} more requests than migload sent. Another client "
            "shared them, so their own capacity is higher. Stop it, or test a copy."
        )
    return warnings + _standing_warnings(trials)


def _standing_warnings(trials: Sequence[Trial]) -> list[str]:
    """A search overloads on purpose and in short trials, so most of its trials' own warnings are noise."""
    shared = [w for first in trials[:1] for w in first.warnings if all(w in t.warnings for t in trials)]
    if STOLEN not in shared and 2 * sum(STOLEN in trial.warnings for trial in trials) > len(trials):
        shared.append(STOLEN)
    return shared + [crash for trial in trials for crash in trial.crashes]
