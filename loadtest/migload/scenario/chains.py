"""Chains: workloads that send a request when others have answered."""

from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from migload.common.errors import BadInput, did_you_mean
from migload.common.wording import listing
from migload.scenario.slo import Bound
from migload.scenario.workload import Workload

MAX_STEPS = 16

_LOAD_KEYS = ("rate", "rate_per_user", "concurrency", "arrivals")


def check_chains(workloads: Sequence[Workload]) -> None:
    before = {workload.name: workload.after for workload in workloads}
    for name, after in ((w.name, after) for w in workloads for after in w.after if after not in before):
        callers = [f"'{workload.name}'" for workload in workloads if workload.model == after]
        hint = f" Name one that calls this model: {', '.join(callers)}." if callers else ""
        raise BadInput(
            f"'{name}' comes after '{after}', and no workload has that name."
            + (hint or did_you_mean(after, before.keys() - {name}))
        )
    chained = {name for w in workloads if w.after for name in (w.name, *w.after)}
    for workload in (w for w in workloads if w.turns and w.name in chained):
        raise BadInput(
            f"'{workload.name}' has 'turns', and a chain has one request at each step. Remove 'turns', and "
            "count the history in its 'prompt_tokens'."
        )
    try:
        order = list(TopologicalSorter(before).static_order())
    except CycleError as error:
        circle = " after ".join(f"'{step}'" for step in reversed(error.args[1]))
        raise BadInput(f"This chain never starts: {circle}. Give its first step a 'rate' instead.") from None
    steps: dict[str, set[str]] = {}
    for name in order:
        steps[name] = {name}.union(*(steps[after] for after in before[name]))
        if len(firsts := sorted(f"'{step}'" for step in steps[name] if not before[step])) > 1:
            raise BadInput(
                f"'{name}' waits for answers that belong together, and {listing(firsts)} each have traffic "
                "of their own. Let them come after one first step."
            )
        if len(steps[name]) > MAX_STEPS:
            raise BadInput(
                f"The chain to '{name}' has {len(steps[name])} steps, and the limit is {MAX_STEPS}."
            )
    later = (with_load(workloads, w) for w in workloads if w.after and w.names_a_column)
    for name in (step.name for step in later if not step.arrivals.trace):
        raise BadInput(
            f"'{name}' takes a length from a 'column' of its chain's trace, and there is none. Give the "
            "first step `arrivals: {trace: FILE}`."
        )


def steps_to(workloads: Sequence[Workload], last: Workload) -> list[Workload]:
    """The chain that ends in `last`, each step after those that it waits for. It may be only `last`."""
    named = {workload.name: workload for workload in workloads} if last.after else {}
    steps: dict[str, Workload] = {}

    def add(step: Workload) -> None:
        for after in step.after:
            if after not in steps:
                add(named[after])
        steps[step.name] = step

    add(last)
    return list(steps.values())


def ends_of(steps: Sequence[Workload], times: Mapping[str, float]) -> dict[str, float]:
    """When each of a chain's steps ends, if each takes so long. Branches run side by side."""
    ends: dict[str, float] = {}
    for step in steps:
        ends[step.name] = max((ends[after] for after in step.after), default=0) + times[step.name]
    return ends


def longest_way(steps: Sequence[Workload], times: Mapping[str, float]) -> float:
    return ends_of(steps, times)[steps[-1].name]


def levels_of(steps: Sequence[Workload]) -> list[list[str]]:
    """A chain's steps, by the most steps that lie before each."""
    depths = ends_of(steps, {step.name: 1 for step in steps})
    return [[name for name in depths if depths[name] == depth] for depth in sorted(set(depths.values()))]


def with_load(workloads: Sequence[Workload], workload: Workload) -> Workload:
    """A workload with the keys that set the load of its chain, of which it may get only a share."""
    if not workload.after:
        return workload
    first = steps_to(workloads, workload)[0]
    return workload.model_copy(update={key: getattr(first, key) for key in _LOAD_KEYS})


def once_for_each_chain(figures: Iterable[tuple[str, float]]) -> float:
    """The sum of workloads' figures, each given with its first step's name. A chain adds its least."""
    least: dict[str, float] = {}
    for first_step, figure in figures:
        least[first_step] = min(figure, least.get(first_step, figure))
    return sum(least.values())


def bounds_over(workloads: Sequence[Workload], workload: Workload) -> list[Bound]:
    """The end-to-end bounds that a workload's time counts towards."""
    return [
        bound
        for last in workloads
        for bound in last.bounds
        if bound.facts.of_chain and workload.name in (step.name for step in steps_to(workloads, last))
    ]
