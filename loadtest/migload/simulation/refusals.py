"""What the simulator has no model of, for any kind of server."""

from collections.abc import Sequence

from migload.common.errors import BadInput
from migload.common.extras import PLANNING, require
from migload.profiles.rows import ProfileRow
from migload.scenario.layout import SliceSpec
from migload.scenario.schema import Scenario
from migload.simulation.kinds import kind_of

MAX_SIMULATED_REQUESTS = 50_000_000
TOKEN_EFFORT = 5
"""How many times the time and memory of those a request to a token server takes."""

_MEASURE = "measure it with `migload capacity`"


def check_simulable(scenario: Scenario) -> None:
    require("Simulating", *PLANNING)
    if scenario.preemption:
        raise BadInput(
            "'preemption' needs a live run, which may be emulated. Remove it here. For the loss of GPUs, "
            "`migload plan` has --survive-gpu-loss, and there is `migload spot serve`."
        )
    for workload in scenario.workloads:
        kind_of(scenario, workload)
        if not workload.rate and (workload.concurrency or workload.rate_per_user):
            key = "concurrency" if workload.concurrency else "rate_per_user"
            raise BadInput(f"'{workload.name}' has '{key}', which needs a live run. Replace it with 'rate'.")


def check_request_count(count: float, effort: int = 1, fix: str | None = None) -> None:
    if count > (most := MAX_SIMULATED_REQUESTS // effort):
        raise BadInput(
            f"This would simulate {count:,.0f} requests, and the limit is {most:,}. "
            + (fix or "Shorten the duration.")
        )


def check_slice(spec: SliceSpec) -> None:
    """For one that takes requests. A training job on a slice of its own slows nothing else."""
    if spec.neighbour:
        raise BadInput(
            "A profile does not show how much a training job slows the servers on its slice. Give the "
            f"'neighbour' a slice of its own with `models: []`, or {_MEASURE}."
        )
    if (spec.mps_threads or 100) < 100:
        raise BadInput(
            f"A profile has a whole slice's times, and none under 'mps_threads'. Remove it, or {_MEASURE}."
        )


def check_backend(scenario: Scenario, rows: Sequence[ProfileRow], running: Sequence[str] = ()) -> None:
    """`running` are the backends of real servers. Without them, only a launcher that is named tells."""
    named = {"auto": ["native"] * bool(scenario.server.image), "embedded": ["embedded"]}
    backends = set(running or named.get(scenario.server.launcher, ["native"]))
    profiled = {row.backend for row in rows if row.backend and row.origin == "measured"}
    if backends and (others := sorted(profiled - backends)):
        raise BadInput(
            f"The profile was measured on the {' and '.join(others)} backend, and these servers have the "
            f"{' and '.join(sorted(backends))} one, which differs in speed. Profile again with this "
            "scenario's 'server', or name the profile's launcher there."
        )
