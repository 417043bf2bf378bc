"""The live runs that try a plan: its whole fleet, or as much of it as this machine can hold at a time."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from migload.common.errors import BadInput, CannotMeasure
from migload.common.processes import usable_cpus
from migload.common.wording import listing
from migload.gpu.given import GivenSlice, given_slices
from migload.load.schedules.schedule import on_its_own
from migload.planning.demand.pool import step_bounds
from migload.planning.format.fleet import PlannedChain
from migload.planning.format.latencies import Scope
from migload.planning.plan import LAYOUT, Plan
from migload.results.folder import Run
from migload.run.options import RunOptions
from migload.run.testbed import preview_testbed
from migload.scenario.layout import GpuGroup, Layout, SliceSpec
from migload.scenario.schema import Scenario
from migload.scenario.slo import Slo
from migload.scenario.takers import takes
from migload.scenario.workload import Workload
from migload.serving.layout import cpu_slices
from migload.studies.confirm.length import long_enough


class Parts(NamedTuple):
    scope: Scope
    scenarios: list[Scenario]
    elsewhere: Collection[int] = ()
    """The places in `scenarios` of those that need a slice which this job was not given."""
    piecemeal: bool = False
    """Several jobs may each run some of them."""

    @property
    def here(self) -> dict[int, Scenario]:
        return {at: part for at, part in enumerate(self.scenarios) if at not in self.elsewhere}


def largest_parts(planned: Scenario, chains: Sequence[PlannedChain], options: RunOptions) -> Parts:
    """The largest parts that fit. If none does, it raises the reason for the smallest."""
    given = [] if options.emulate or planned.layouts[LAYOUT].on_cpu else given_slices(planned.devices)
    *larger, smallest = _ways(planned, chains, given)
    for way in larger:
        try:
            if all(_fits(part, given) and preview_testbed(part, LAYOUT, options) for part in way.scenarios):
                return way
        except (BadInput, CannotMeasure):
            continue
    for part in smallest.here.values():
        preview_testbed(part, LAYOUT, options)
    return smallest


def slice_title(part: Scenario) -> str:
    """For a part that is one slice."""
    (gpu,) = part.layouts[LAYOUT].gpus
    (spec,) = gpu.slices
    models = listing([f"'{name}'" for name in part.models_on(spec)])
    return f"{models} on {spec.slice}" + (f" of {gpu.type}" if gpu.type else "")


def other_types(plan: Plan, runs: Sequence[Run]) -> list[str]:
    """The GPUs that ran in place of the plan's. A layout cannot insist on a type that is in no catalogue.

    The driver's name may have more words than the profile's, as in `tesla-t4`.
    """
    planned = [set(gpu.type.split("-")) for gpu in plan.gpus]
    seen = {endpoint.gpu_type for run in runs for endpoint in run.summary.endpoints.values()}
    return sorted(
        name for name in seen if name and not any(words <= set(name.split("-")) for words in planned)
    )


def _ways(planned: Scenario, chains: Sequence[PlannedChain], given: Sequence[GivenSlice]) -> Iterator[Parts]:
    layout = planned.layouts[LAYOUT]
    # GPUs that are cut alike follow each other, so that the one which stands for them is cut once.
    each = (gpu.model_copy(update={"count": 1, "node": None}) for gpu in layout.gpus)
    kinds = sorted({gpu.model_dump_json(): gpu for gpu in each}.values(), key=_cut, reverse=True)

    def parts(gpus: Iterable[GpuGroup]) -> list[Scenario]:
        return [_part(planned, chains, Layout(gpus=(gpu,))) for gpu in gpus]

    yield Parts("fleet", [long_enough(planned)])
    if sum(gpu.count for gpu in layout.gpus) > 1:
        yield Parts("gpu", parts(kinds))
    singles = (
        gpu.model_copy(update={"slices": (spec.model_copy(update={"start": None}),)})
        for gpu in kinds
        for spec in gpu.slices
    )
    slices = {gpu.model_dump_json(): gpu for gpu in singles}.values()
    if layout.on_cpu and len(cpu_slices(layout)) > 1:
        yield Parts("slice", parts(slices))
    if given:
        devices = [
            tuple(g.uuid for g in given if g.name == gpu.slices[0].slice and gpu.type in (None, g.gpu_type))
            for gpu in slices
        ]
        placed = zip(parts(slices), devices, strict=True)
        elsewhere = {at for at, own in enumerate(devices) if not own}
        yield Parts("slice", [p.model_copy(update={"devices": own}) for p, own in placed], elsewhere, True)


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
    return long_enough(planned.model_copy(update={"workloads": workloads, "layouts": {LAYOUT: layout}}))


def _apart(scenario: Scenario, workload: Workload, chains: Sequence[PlannedChain]) -> Workload:
    """A step with its chain's traffic, and its budgets as bounds."""
    alone = on_its_own(scenario.workloads, workload)
    slo = (alone.slo or Slo()).model_copy(update={"bounds": step_bounds(workload, chains)})
    return alone.model_copy(update={"slo": slo}) if slo.bounds else alone


def _weight(layout: Layout, workload: Workload) -> float:
    def own(specs: Sequence[SliceSpec]) -> float:
        return sum(spec.weight or 0 for spec in specs if takes(workload, spec.models, spec.workloads))

    return sum(gpu.count * own(gpu.slices) for gpu in layout.gpus)


def _fits(scenario: Scenario, given: Sequence[GivenSlice]) -> bool:
    """It must do with the slices that a job was given, or leave the load generator a core."""
    layout = scenario.layouts[LAYOUT]
    if given:
        needed = Counter(
            s.slice for gpu in layout.gpus for s in gpu.slices for _ in range(gpu.count * s.count)
        )
        return needed <= Counter(entry.name for entry in given)
    return not layout.on_cpu or sum(where.size for where in cpu_slices(layout)) < len(usable_cpus())
