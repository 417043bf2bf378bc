"""The live runs that try a plan: its whole fleet, or as much of it as this machine can hold at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from migload.common.errors import BadInput, CannotMeasure
from migload.common.processes import usable_cpus
from migload.load.schedules.schedule import on_its_own
from migload.planning.demand.pool import step_bounds
from migload.planning.plan import LAYOUT, Plan, PlannedChain, Scope
from migload.results.folder import Run
from migload.run.options import RunOptions
from migload.run.testbed import preview_testbed
from migload.scenario.layout import GpuGroup, Layout, SliceSpec
from migload.scenario.schema import Scenario
from migload.scenario.slo import Slo
from migload.scenario.takers import takes
from migload.scenario.workload import Workload
from migload.serving.layout import cpu_slices


class Parts(NamedTuple):
    scope: Scope
    scenarios: list[Scenario]


def largest_parts(planned: Scenario, chains: Sequence[PlannedChain], options: RunOptions) -> Parts:
    """The largest parts that fit. If none does, it raises the reason for the smallest."""
    *larger, smallest = _ways(planned, chains)
    for way in larger:
        try:
            if all(_leaves_a_core(part) and preview_testbed(part, LAYOUT, options) for part in way.scenarios):
                return way
        except (BadInput, CannotMeasure):
            continue
    for part in smallest.scenarios:
        preview_testbed(part, LAYOUT, options)
    return smallest


def other_types(plan: Plan, runs: Sequence[Run]) -> list[str]:
    """The GPUs that ran in place of the plan's. A layout cannot insist on a type that is in no catalogue.

    The driver's name may have more words than the profile's, as in `tesla-t4`.
    """
    planned = [set(gpu.type.split("-")) for gpu in plan.gpus]
    seen = {endpoint.gpu_type for run in runs for endpoint in run.summary.endpoints.values()}
    return sorted(
        name for name in seen if name and not any(words <= set(name.split("-")) for words in planned)
    )


def _ways(planned: Scenario, chains: Sequence[PlannedChain]) -> Iterator[Parts]:
    layout = planned.layouts[LAYOUT]
    # GPUs that are cut alike follow each other, so that the one which stands for them is cut once.
    kinds = sorted((gpu.model_copy(update={"count": 1}) for gpu in layout.gpus), key=_cut, reverse=True)

    def parts(gpus: Iterable[GpuGroup]) -> list[Scenario]:
        return [_part(planned, chains, layout.model_copy(update={"gpus": (gpu,)})) for gpu in gpus]

    yield Parts("fleet", [planned])
    if sum(gpu.count for gpu in layout.gpus) > 1:
        yield Parts("gpu", parts(kinds))
    if layout.on_cpu and len(cpu_slices(layout)) > 1:
        specs = {spec.model_dump_json(): spec for gpu in kinds for spec in gpu.slices}.values()
        yield Parts("slice", parts(kinds[0].model_copy(update={"slices": (spec,)}) for spec in specs))


def _cut(gpu: GpuGroup) -> tuple[str, list[tuple[int, str]]]:
    return gpu.type or "", sorted(
        (spec.start or 0, spec.slice) for spec in gpu.slices if spec.start is not None
    )


def _part(planned: Scenario, chains: Sequence[PlannedChain], layout: Layout) -> Scenario:
    """Requests are routed at random, so a part of the fleet sees the same traffic at a smaller volume.

    A chain stays whole only in a part that has the same share of each of its steps.
    """
    whole = planned.layouts[LAYOUT]
    shares = {w.name: _weight(layout, w) / _weight(whole, w) for w in planned.workloads}
    played = planned.workloads
    if not all(
        math.isclose(shares[w.name], shares[after], rel_tol=1e-3) for w in played for after in w.after
    ):
        played = tuple(_apart(planned, workload, chains) for workload in played)
    workloads = tuple(w.scaled(shares[w.name]) for w in played if shares[w.name])
    return planned.model_copy(update={"workloads": workloads, "layouts": {LAYOUT: layout}})


def _apart(scenario: Scenario, workload: Workload, chains: Sequence[PlannedChain]) -> Workload:
    """A step with its chain's traffic, and its budgets as bounds."""
    alone = on_its_own(scenario.workloads, workload)
    slo = (alone.slo or Slo()).model_copy(update={"bounds": step_bounds(workload, chains)})
    return alone.model_copy(update={"slo": slo}) if slo.bounds else alone


def _weight(layout: Layout, workload: Workload) -> float:
    def own(specs: Sequence[SliceSpec]) -> float:
        return sum(spec.weight or 0 for spec in specs if takes(workload, spec.models, spec.workloads))

    return sum(gpu.count * own(gpu.slices) for gpu in layout.gpus)


def _leaves_a_core(scenario: Scenario) -> bool:
    """For the load generator."""
    layout = scenario.layouts[LAYOUT]
    return not layout.on_cpu or sum(where.size for where in cpu_slices(layout)) < len(usable_cpus())
