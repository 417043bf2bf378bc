"""What a result holds for: the load, the SLOs and the servers, as its scenario gives them."""

from collections.abc import Mapping, Sequence
from textwrap import shorten

from migload.common.wording import duration, listing, number, percent, plural
from migload.report.blocks import Grid
from migload.report.layouts import layout_notation
from migload.scenario.arrivals import Arrivals
from migload.scenario.schema import Scenario
from migload.scenario.workload import Length, Workload

_MOST_CHARACTERS = 600


def workloads_grid(scenario: Scenario) -> Grid:
    rows = (
        {
            "Workload": w.name,
            "Model": w.model * any(each.model != each.name for each in scenario.workloads),
            "Load": ", ".join(filter(None, (_load(w), *_shape(w.arrivals)))),
            "Each request": _request(w),
            "SLO": ", ".join([*map(str, w.bounds), w.slo.errors_label]) if w.slo else "none",
        }
        for w in scenario.workloads
    )
    return Grid.of(rows).without_empty_columns().decided_by("Load", "SLO")


def servers_sentence(scenario: Scenario, layouts: Sequence[str] | None) -> str | None:
    if scenario.endpoints:
        return f"Servers that were already running: {listing([e.url for e in scenario.endpoints], 8)}."
    shown = {name: each for name, each in scenario.layouts.items() if layouts is None or name in layouts}
    notations = {name: layout_notation(each, settings=len(shown) == 1) for name, each in shown.items()}
    named = [name if name == text else f"{name}, which is {text}" for name, text in notations.items()]
    text = shorten("; ".join(named), _MOST_CHARACTERS, placeholder=" and so on")
    return f"Layout{'s' * (len(named) > 1)}: {text}." if named else None


def setup_grid(facts: Mapping[str, object]) -> Grid:
    return Grid(["Set-up", ""], [[key, _flat(value)] for key, value in facts.items() if value])


def _flat(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_flat(item)}" for key, item in value.items() if item not in (None, [], {}))
    return "; ".join(map(_flat, value)) if isinstance(value, list) else str(value)


def _load(workload: Workload) -> str:
    unit = "sessions/s" if workload.turns else "requests/s"
    if workload.after:
        share = f", for {percent(workload.share, 1)} of the requests" * (workload.share < 1)
        return f"after {listing(workload.after)}{share}"
    if workload.concurrency:
        return f"{workload.concurrency:,} in flight, closed loop"
    if stages := workload.arrivals.stages:
        return f"{plural(len(stages), 'stage')} of up to {number(max(s.rate for s in stages), unit)}"
    if workload.rate_per_user:
        return f"{number(workload.rate_per_user, unit)} for each user"
    return number(workload.rate, unit) if workload.rate else ""


def _shape(arrivals: Arrivals) -> list[str]:
    if trace := arrivals.trace:
        scales = {"its traffic": trace.factor, "its speed": trace.speed}
        return [
            f"the trace {trace.file.name}",
            *(f"{x:.4g} times {of}" for of, x in scales.items() if x != 1),
        ]
    words = ["evenly spaced"] * (arrivals.process == "constant")
    words += [f"gamma gaps with a CV of {arrivals.gamma.cv:g}"] if arrivals.gamma else []
    if bursts := arrivals.bursts:
        words.append(f"in bursts of {duration(bursts.on)} every {duration(arrivals.burst_cycle_s)}")
    return words + ([f"in a wave of {duration(arrivals.daily.period)}"] if arrivals.daily else [])


def _request(workload: Workload) -> str:
    sizes = {
        "prompt of {} tokens": workload.prompt_tokens,
        "answer of {} tokens": workload.output_tokens,
        "one of {} turns": workload.turns,
        "length {}": workload.length,
    }
    words = [f"batch of {workload.batch}"] * (workload.batch > 1)
    return ", ".join(words + [text.format(size) for text, length in sizes.items() if (size := _size(length))])


def _size(length: Length | None) -> str:
    """Empty where a trace or the data give it."""
    if length and length.lognormal:
        return f"about {length.lognormal.median:,g}"
    ends = (length.uniform or length.choice) if length else ()
    return " to ".join(f"{end:,}" for end in sorted({min(ends), max(ends)})) if ends else ""
