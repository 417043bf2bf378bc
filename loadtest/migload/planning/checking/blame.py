"""Which steps of a chain need more slices, by simulated records or by live ones."""

from collections.abc import Sequence

from migload.planning.format.fleet import PlannedChain
from migload.results.chains import WorkloadRecords
from migload.results.records import Records
from migload.results.verdict import attains
from migload.scenario.slo import Bound
from migload.scenario.workload import Workload


def blamed_steps(records: Records, workloads: Sequence[Workload], chains: Sequence[PlannedChain]) -> set[str]:
    """The workloads that need more. For a chain that missed, they are the steps that overran their budget."""
    played = {w.name: WorkloadRecords.of(records, workloads, index) for index, w in enumerate(workloads)}

    def holds(name: str, bound: Bound) -> bool:
        return attains(played[name].under(bound), bound)

    blamed: set[str] = set()
    for workload in workloads:
        name, slo = workload.name, workload.slo
        if not slo or played[name].judge(slo, 1.0).verdict != "missed":
            continue
        broken = [c for c in chains if slo.end_to_end and c.last == name and not holds(name, c.bound)]
        if not broken or not all(holds(name, bound) for bound in slo.of_step):
            blamed.add(name)
        for chain in broken:
            blamed.update([s for s in chain.budgets_ms if not holds(s, chain.budget(s))] or chain.budgets_ms)
    return blamed
