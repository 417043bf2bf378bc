"""A pool: workloads of one model that share its slices. It is sized, packed, checked and reported as one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from migload.planning.demand.minutes import skipped_minutes
from migload.planning.demand.peaks import busiest_stretches
from migload.planning.demand.stretch import Stretch
from migload.planning.format.fleet import PlannedChain
from migload.planning.problem import Problem
from migload.results.records import Mask
from migload.scenario.slo import Bound
from migload.scenario.workload import Workload


@dataclass(frozen=True, eq=False)
class Pool:
    model: str
    workloads: tuple[Workload, ...]
    """As the user wrote them."""
    bounds: tuple[tuple[Bound, ...], ...]
    """For each workload: those on its own requests, with its budgets in any chains."""
    stretches: tuple[Stretch, ...]
    """The parts of its traffic that may decide its size, the busiest first."""
    skipped: Mask
    """The minutes of the traces that it is not sized for. Empty if the plan leaves none out."""
    apart: bool = False
    """Whether its model has other pools."""

    @classmethod
    def of(cls, problem: Problem, workloads: Sequence[Workload], chains: Sequence[PlannedChain] = ()) -> Self:
        model, bounds = workloads[0].model, tuple(step_bounds(workload, chains) for workload in workloads)
        scenario, skipped = problem.scenario, skipped_minutes(problem.scenario, problem.rules, model)
        stretches = tuple(busiest_stretches(scenario, workloads, skipped))
        apart = len(workloads) < sum(workload.model == model for workload in scenario.workloads)
        return cls(model, tuple(workloads), bounds, stretches, skipped, apart)

    @property
    def name(self) -> str:
        first, *others = self.workloads
        more = f" and {len(others)} more" * bool(others)
        return f"{self.model} ({first.name}{more})" if self.apart else self.model

    @property
    def rate(self) -> float:
        return self.stretches[0].rate

    @property
    def shape(self) -> Hashable | None:
        """Pools that agree in it get the same capacities at any rate. None unless its traffic is steady."""
        if not all(stretch.poisson and not stretch.logs for stretch in self.stretches):
            return None
        mix = (tuple(round(rate / self.rate, 7) for rate in stretch.rates) for stretch in self.stretches)
        return tuple(workload.name for workload in self.workloads), self.bounds, tuple(mix)

    def scaled(self, factor: float) -> Self:
        return replace(self, stretches=tuple(stretch.scaled(factor) for stretch in self.stretches))

    def loosened(self, factor: float) -> Self:
        bounds = (tuple(b._replace(limit_s=b.limit_s * factor) for b in own) for own in self.bounds)
        return replace(self, bounds=tuple(bounds))


def step_bounds(workload: Workload, chains: Sequence[PlannedChain]) -> tuple[Bound, ...]:
    """Those on a workload's own requests, and its budgets. Of two at one percentile, the tighter stays."""
    bounds = [*(workload.slo.of_step if workload.slo else ())]
    bounds += [chain.budget(workload.name) for chain in chains if workload.name in chain.budgets_ms]
    loosest_first = sorted(bounds, key=lambda bound: -bound.limit_s)
    return tuple({(bound.metric, bound.percentile): bound for bound in loosest_first}.values())
