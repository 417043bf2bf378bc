"""What live runs show of a chain whose steps could not run together."""

from collections.abc import Sequence

import numpy as np

from migload.common.units import NS_PER_MS
from migload.common.wording import listing, number
from migload.planning.format.fleet import PlannedChain
from migload.results.folder import Run
from migload.scenario.chains import longest_way, steps_to
from migload.scenario.workload import Workload


def check_chains_live(
    workloads: Sequence[Workload], chains: Sequence[PlannedChain], runs: Sequence[Run]
) -> tuple[bool, list[str]]:
    """Whether the runs bear every end-to-end bound out, and a warning for each chain that ran in parts."""
    followers = {workload.name for workload in workloads if workload.after}
    results = [item for run in runs for item in run.summary.workloads.items()]
    if not (
        apart := list(dict.fromkeys(name for name, own in results if name in followers and not own.chain))
    ):
        return True, []
    checks = [_add_up(chain, workloads, runs) for chain in chains if chain.last in apart]
    names = listing([f"'{name}'" for name in apart])
    warning = (
        f"The steps to {names} ran apart, each with its share of the first step's "
        "arrivals, since this machine cannot hold them together. The bursts that one step sends the next "
        "were only simulated."
    )
    return all(proven for proven, _ in checks), [warning, *(sentence for _, sentence in checks)]


def _add_up(chain: PlannedChain, workloads: Sequence[Workload], runs: Sequence[Run]) -> tuple[bool, str]:
    """Whether the steps' own times prove the bound, and a sentence that says so.

    If each of n steps exceeds some time in at most 1/n of the misses that the bound allows, the chain exceeds
    the longest way through those times in at most all of them, however the steps depend on each other.
    """
    share = 1 - (1 - chain.bound.target) / len(chain.budgets_ms)
    times_ms = {
        name: max(_slowest_ms(run, name, chain.budget(name).metric, share) for run in runs)
        for name in chain.budgets_ms
    }
    last = next(workload for workload in workloads if workload.name == chain.last)
    total_ms = longest_way(steps_to(workloads, last), times_ms)
    total = f"The P{100 * share:.5g} times of the steps to '{chain.last}' add up to {number(total_ms, 'ms')}"
    if total_ms <= chain.limit_ms:
        return True, f"{total}, which meets {chain.bound}."
    return False, f"{total}, which does not prove {chain.bound}. Run the plan's scenario on the whole fleet."


def _slowest_ms(run: Run, name: str, metric: str, share: float) -> float:
    """The time within which `share` of a workload's requests succeeded. It is 0 if the run had none."""
    if name not in run.summary.workloads:
        return 0.0
    own = run.measured(name)
    times_ms = np.where(own.ok, own.values_ns(metric) / NS_PER_MS, np.inf)
    return float(np.quantile(times_ms, share, method="inverted_cdf")) if len(own) else 0.0
