"""A comparison's answer in words: which layout is best, why, and with what warnings."""

from collections.abc import Sequence
from typing import NamedTuple

from migload.common.units import format_seconds
from migload.common.wording import listing, number, plural
from migload.results.summary import BoundResult
from migload.scenario.slo import METRICS
from migload.studies.capacity.answer import (
    LOWER_BOUNDS,
    capacity_phrase,
    counted,
    missed_bound,
    on_counting,
    search_warnings,
    unfinished,
)
from migload.studies.compare.document import Comparison, LayoutResult

_EMBEDDED = (
    "These layouts ran on the embedded Triton, whose GPU waits while Python copies each batch. That costs a "
    "large slice more than a small one, so it probably favours layouts with more servers."
)
_USE_DOCKER = " Before you decide, compare again with `server: {launcher: docker}`."


class BoundAcross(NamedTuple):
    """One bound of one workload at the scenario's own rate, by layout."""

    workload: str
    by_layout: dict[str, BoundResult]

    @property
    def bound(self) -> BoundResult:
        """Where it was tightest."""
        return max(self.by_layout.values(), key=lambda bound: bound.tightness)

    @property
    def notable(self) -> bool:
        """Some layout missed it, or it is on a time other than the plain latency."""
        return not (self.bound.met and METRICS[self.bound.metric].bare)

    @property
    def spread(self) -> float:
        times_ms = [bound.observed_ms for bound in self.by_layout.values() if bound.observed_ms]
        return max(times_ms, default=1) / min(times_ms, default=1)


def telling_bounds(layouts: Sequence[LayoutResult]) -> list[BoundAcross]:
    """Missed bounds first, then other notable ones. In each group, those that differ most by layout."""
    found: dict[tuple[str, str], BoundAcross] = {}
    for layout in layouts:
        for name, point in layout.workloads.items():
            for bound in point.bounds:
                found.setdefault((name, bound.label), BoundAcross(name, {})).by_layout[layout.name] = bound
    return sorted(found.values(), key=lambda each: (each.bound.met, not each.notable, -each.spread))


def comparison_answer(study: Comparison) -> str:
    ranked = [layout for layout in study.layouts if layout.rank]
    if not ranked:
        return unfinished(study) + "No layout has been measured."
    best = [layout for layout in ranked if layout.rank == 1]
    rival = next((layout for layout in ranked if layout.rank != 1), None)
    own_rate = f"the scenario's {number(study.base_rps)} {counted(ranked[0].trials)}/s"
    if not any(layout.verdict == "met" for layout in ranked):
        answer = _none_meets(study, best, own_rate)
    elif len(best) > 1:
        answer = _tie(study, best)
    else:
        capacity = (
            f"{capacity_phrase(best[0].capacity, counted(best[0].trials))} within the SLOs"
            if best[0].capacity_rps
            else own_rate
        )
        why = f", {_why(best[0], rival, own_rate)}" if rival else ""
        standing = "best" if rival else "the only layout measured"
        answer = f"{best[0].name} is {standing}: it handles {capacity}{why}."
    answer += _figures(best if len(best) > 1 else ranked[:2])
    if substituted := [layout.name for layout in ranked if layout.substitution]:
        answer += f" MIG could not be turned off, so {listing(substituted)} ran on the full-size slice."
    return unfinished(study) + answer + on_counting(ranked[0].trials)


def comparison_warnings(study: Comparison) -> list[str]:
    measured = [layout for layout in study.layouts if layout.rank]
    concerned: dict[str, list[str]] = {}
    for layout in measured:
        own = search_warnings(layout.capacity, layout.trials, on_range=study.complete and not study.is_demo)
        own += filter(None, [layout.substitution])
        if layout.verdict == "invalid" and layout.reference:
            own.append(
                " ".join(["The run at the scenario's own rate is invalid.", *layout.reference.reasons])
            )
        if layout.capacity.reasons:
            own.append(" ".join(["Invalid trials ended the search.", *layout.capacity.reasons]))
        for warning in dict.fromkeys(own):
            concerned.setdefault(warning, []).append(layout.name)
    warnings = [
        warning if len(names) == len(measured) else f"{listing(names)}: {warning}"
        for warning, names in concerned.items()
    ]
    backends = {server.backend for layout in measured for server in layout.endpoints} - {None}
    if len(backends) > 1:
        warnings.append(
            f"The layouts ran on different ONNX Runtime backends ({listing(sorted(map(str, backends)))}), "
            "which differ in speed. Set `server: {launcher: ...}` to one that serves them all."
        )
    on_gpus = [layout for layout in measured if layout.origin and layout.origin.device == "gpu"]
    if backends == {"embedded"} and len({len(layout.endpoints) for layout in on_gpus}) > 1:
        warnings.append(_EMBEDDED + _USE_DOCKER * (not study.is_demo))
    if len(origins := {str(layout.origin) for layout in measured}) > 1:
        warnings.append(f"This table mixes figures {listing(sorted(origins))}.")
    return warnings


def _figures(layouts: Sequence[LayoutResult]) -> str:
    """A sentence on the bound that tells most about these layouts, if it is notable."""
    telling = next(iter(telling_bounds(layouts)), None)
    if not (telling and telling.notable):
        return ""
    bound, mean = telling.bound, "mean " * any(layout.references[1:] for layout in layouts)
    times = [(name, own.observed_ms) for name, own in telling.by_layout.items() if own.observed_ms]
    times.sort(key=lambda pair: pair[1])
    shown = [f"{number(ms, 'ms')} on {name}" for name, ms in times]
    if not shown:
        return ""
    figures = f"from {shown[0]} to {shown[-1]}" if shown[2:] else listing(shown)
    return (
        f" At the scenario's rate, the {mean}{bound.name} of {telling.workload} is {figures}, against a "
        f"bound of {format_seconds(bound.limit_ms / 1000)}."
    )


def _none_meets(study: Comparison, best: Sequence[LayoutResult], own_rate: str) -> str:
    known = "was shown to meet" if any(layout.verdict == "invalid" for layout in best) else "meets"
    opening = f"No layout {known} every SLO at {own_rate}"
    if not best[0].capacity_rps:
        return f"{opening}{', or at any rate' * all(layout.capacity_rps == 0 for layout in best)}."
    if len(best) > 1:
        return f"{opening}. {_tie(study, best)}"
    capacity = capacity_phrase(best[0].capacity, counted(best[0].trials))
    return f"{opening}. {best[0].name} comes closest: it handles {capacity}."


def _tie(study: Comparison, tied: Sequence[LayoutResult]) -> str:
    names, unit = listing([layout.name for layout in tied]), counted(tied[0].trials)
    rates = [layout.capacity_rps for layout in tied if layout.capacity_rps]
    if not rates:
        return f"{names} tie, as their capacities were not found."
    if unknown := [layout.name for layout in tied if not layout.capacity_rps]:
        return f"{names} tie, as no capacity was found for {listing(unknown)}."
    floors = [layout for layout in tied if layout.capacity.high_rps is None]
    if floors:
        some = "each of " * (len(floors) > 1) + listing([layout.name for layout in floors])
        who = "each" if len(floors) == len(tied) else some
        least = number(min(layout.capacity_rps or 0 for layout in floors))
        reasons = {} if study.is_demo else LOWER_BOUNDS
        why = reasons.get(floors[0].capacity.limit, "No limit was reached.")
        return f"{names} tie: {who} handles at least {least} {unit}/s. {why}"
    span = " to ".join(dict.fromkeys(number(rps) for rps in (min(rates), max(rates))))
    return f"{names} tie: they handle {span} {unit}/s within the SLOs, which is too close to tell apart."


def _why(best: LayoutResult, rival: LayoutResult, own_rate: str) -> str:
    level = f"a tie with {rival.name}"
    match best.ahead_by:
        case "slos":
            missed = listing([name for name, point in rival.workloads.items() if point.verdict == "missed"])
            return f"while {rival.name} already misses the SLO of {missed} at {own_rate}"
        case "energy" if best.j_per_good_request and rival.j_per_good_request:
            saving = 1 - best.j_per_good_request / rival.j_per_good_request
            return f"{level}, but on {saving:.0%} less energy per good request"
        case "cost":
            return f"{level}, but on {plural(best.gpus or 1, 'GPU')} in place of {rival.gpus}"
    if not (best.capacity_rps and rival.capacity_rps):
        if rival.capacity_rps is None:
            return f"while no valid trial of {rival.name} held them"
        return f"while {rival.name} holds them at no rate"
    more = f"{best.capacity_rps / rival.capacity_rps - 1:.0%} more"
    bound = missed_bound(rival.capacity, rival.trials)
    fate = f"misses {bound}" if bound else "is overloaded"
    first = f", where {rival.capacity.workload} {fate} first" if rival.capacity.workload else ""
    return f"{more} than {rival.name}{first}"
