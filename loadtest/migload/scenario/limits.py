"""Where a scenario asks for more than can be run, or sets a limit that hides the answer."""

from migload.common.errors import BadInput
from migload.common.units import format_seconds
from migload.common.wording import listing
from migload.scenario.schema import Scenario

# Each pair of a workload and a server has a pool of connections, in each engine.
MAX_PAIRS = 900


def check_pair_count(pairs: int, limit: int = MAX_PAIRS) -> None:
    """Every workload is counted once for each server that takes it."""
    if pairs > limit:
        raise BadInput(
            f"The workloads and the servers that they call make {pairs:,} pairs, and the limit is {limit:,}. "
            "Use fewer servers, merge workloads, or give each server its own 'workloads'."
        )


def check_files(scenario: Scenario) -> None:
    """Those that a run opens only once its servers are up."""
    files = [scenario.preemption.trace] if scenario.preemption else []
    for workload in scenario.workloads:
        files += [*workload.data, *(spec.file for spec in workload.inputs.values())]
    for file in files:
        if file and not file.exists():
            raise BadInput(f"Cannot read {file}: there is no such file. Paths are relative to the scenario.")


def timeout_warnings(scenario: Scenario) -> list[str]:
    cut = {
        w.name: w.slo.loosest_s for w in scenario.workloads if w.slo and w.slo.loosest_s > scenario.timeout
    }
    if not cut:
        return []
    timeout, loosest = format_seconds(scenario.timeout), format_seconds(max(cut.values()))
    return [
        f"The 'timeout' of {timeout} is shorter than the SLO of {listing(list(cut))} allows, so it can cut "
        f"off requests that would have met it. Set it above {loosest}, or remove it."
    ]
