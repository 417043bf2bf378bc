"""A comparison's answer in words: which layout is best, why, and with what warnings."""

from collections.abc import Sequence

from migload.common.wording import listing, number, plural
from migload.studies.capacity.answer import capacity_phrase, counted, on_counting, search_warnings, unfinished
from migload.studies.compare.document import Comparison, LayoutResult

_EMBEDDED = (
    "These layouts ran on the embedded Triton, whose GPU waits while Python copies each batch. That costs a "
    "large slice more than a small one, so it probably favours layouts with more servers. Before you decide, "
    "compare again with `server: {launcher: docker}`."
)


def comparison_answer(study: Comparison) -> str:
    ranked = [layout for layout in study.layouts if layout.rank]
    if not ranked:
        return unfinished(study) + "No layout has been measured."
    best = [layout for layout in ranked if layout.rank == 1]
    rival = next((layout for layout in ranked if layout.rank != 1), None)
    own_rate = f"the scenario's {number(study.base_rps)} {counted(ranked[0].trials)}/s"
    if not any(layout.verdict == "met" for layout in ranked):
        answer = _none_meets(best, own_rate)
    elif len(best) > 1:
        answer = _tie(best)
    else:
        capacity = (
            f"{capacity_phrase(best[0].capacity, counted(best[0].trials))} within the SLOs"
            if best[0].capacity_rps
            else own_rate
        )
        why = f", {_why(best[0], rival, own_rate)}" if rival else ""
        standing = "best" if rival else "the only layout measured"
        answer = f"{best[0].name} is {standing}: it handles {capacity}{why}."
    if substituted := [layout.name for layout in ranked if layout.substitution]:
        answer += f" MIG could not be turned off, so {listing(substituted)} ran on the full-size slice."
    return unfinished(study) + answer + on_counting(ranked[0].trials)


def comparison_warnings(study: Comparison) -> list[str]:
    measured = [layout for layout in study.layouts if layout.rank]
    concerned: dict[str, list[str]] = {}
    for layout in measured:
        own = search_warnings(layout.capacity, layout.trials) if study.complete else []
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
        warnings.append(_EMBEDDED)
    if len(origins := {str(layout.origin) for layout in measured}) > 1:
        warnings.append(f"This table mixes figures {listing(sorted(origins))}.")
    return warnings


def _none_meets(best: Sequence[LayoutResult], own_rate: str) -> str:
    known = "was shown to meet" if any(layout.verdict == "invalid" for layout in best) else "meets"
    opening = f"No layout {known} every SLO at {own_rate}"
    if not best[0].capacity_rps:
        return f"{opening}{', or at any rate' * all(layout.capacity_rps == 0 for layout in best)}."
    if len(best) > 1:
        return f"{opening}. {_tie(best)}"
    capacity = capacity_phrase(best[0].capacity, counted(best[0].trials))
    return f"{opening}. {best[0].name} comes closest: it handles {capacity}."


def _tie(tied: Sequence[LayoutResult]) -> str:
    names, unit = listing([layout.name for layout in tied]), counted(tied[0].trials)
    rates = [layout.capacity_rps for layout in tied if layout.capacity_rps]
    if not rates:
        return f"{names} tie, as their capacities were not found."
    if all(layout.capacity.high_rps is None for layout in tied):
        return f"{names} tie: each handles at least {number(min(rates))} {unit}/s, and no limit was reached."
    span = " to ".join(dict.fromkeys(number(rps) for rps in (min(rates), max(rates))))
    return f"{names} tie: they handle {span} {unit}/s within the SLOs, which is too close to tell apart."


def _why(best: LayoutResult, rival: LayoutResult, own_rate: str) -> str:
    level = f"{'as does' if best.capacity.high_rps is None else 'about as much as'} {rival.name}"
    match best.ahead_by:
        case "slos":
            missed = listing([name for name, point in rival.workloads.items() if point.verdict == "missed"])
            return f"while {rival.name} already misses the SLO of {missed} at {own_rate}"
        case "energy" if best.j_per_good_request and rival.j_per_good_request:
            saving = 1 - best.j_per_good_request / rival.j_per_good_request
            return f"{level}, on {saving:.0%} less energy per good request"
        case "cost":
            return f"{level}, on {plural(best.gpus or 1, 'GPU')} in place of {rival.gpus}"
    if not (best.capacity_rps and rival.capacity_rps):
        if rival.capacity_rps is None:
            return f"while no valid trial of {rival.name} held them"
        return f"while {rival.name} holds them at no rate"
    first = f", where {rival.capacity.workload} misses its SLO first" if rival.capacity.workload else ""
    return f"{best.capacity_rps / rival.capacity_rps - 1:.0%} more than {rival.name}{first}"
