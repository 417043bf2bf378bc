"""A run with no server: the live run's schedules and routing, simulated servers, and the same records."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from migload.common.units import NS_PER_S
from migload.load.inputs.asks import asks_in
from migload.load.inputs.lengths import length_warnings
from migload.load.schedules.description import describe_traces, trace_warnings
from migload.load.schedules.rows import logged_arrivals
from migload.load.schedules.schedule import (
    arrival_times,
    check_size,
    for_long_traces,
    request_count,
    run_length_s,
)
from migload.models.fingerprint import model_hashes
from migload.profiles.curves import Profile
from migload.results.collect import summarise
from migload.results.filling import longer_warmup_s
from migload.results.manifest import Manifest, Origin
from migload.results.records import Records, Times
from migload.results.summary import Summary
from migload.scenario.chains import steps_to
from migload.scenario.files import scenario_content
from migload.scenario.limits import timeout_warnings
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.simulation.chains import Schedule
from migload.simulation.luck import Luck
from migload.simulation.play import Played, SimulatedFleet
from migload.simulation.power import estimated_power
from migload.simulation.ranges import Runs, any_doubt, range_warnings
from migload.simulation.refusals import (
    MAX_SIMULATED_REQUESTS,
    TOKEN_EFFORT,
    check_backend,
    check_request_count,
    check_simulable,
)
from migload.simulation.servers import fleet_of
from migload.simulation.slices import chosen_layout, slices_of
from migload.simulation.warnings import NO_DRIFT, setting_warnings


@dataclass(frozen=True)
class Simulation:
    manifest: Manifest
    records: Records

    def summary(self) -> Summary:
        return summarise(self.manifest, self.records)


def simulate(
    scenario: Scenario,
    profile: Profile,
    layout_name: str | None = None,
    gpu_type: str | None = None,
    *,
    emulated: bool = False,
    live: Manifest | None = None,
    ranged: bool = True,
) -> Simulation:
    """`gpu_type` is for GPUs that name none. `emulated` takes emulated models, which ignore the repository.

    With `live`, it plays that run: its servers' backends, its workers, and a warm-up that is not prolonged.
    Unless `ranged`, it plays the usual speed once.
    """
    check_simulable(scenario)
    layout_name = scenario.layout_name(layout_name)
    duration_s = run_length_s(scenario)
    check_size(scenario, duration_s)
    count, effort = _size(scenario)
    check_request_count(count, effort, for_long_traces(scenario))
    logged = (w for w in scenario.workloads if w.api and asks_in(scenario, w).by_row)
    by_row = {steps_to(scenario.workloads, workload)[0].name for workload in logged}
    layout = chosen_layout(scenario, layout_name)
    slices = slices_of(layout, scenario, profile, gpu_type)
    fleet, endpoints = fleet_of(scenario, profile, slices, emulated=emulated)
    settings = dict.fromkeys(server.setting for server in fleet.servers)
    if not emulated:
        backends = [e.backend for e in live.endpoints if e.backend] if live else []
        check_backend(scenario, [row for setting in settings for row in setting.rows], backends)
    warnings = [text for workload in scenario.workloads for text in length_warnings(workload)]
    warnings += setting_warnings(settings) + trace_warnings(scenario, duration_s) + timeout_warnings(scenario)
    while not live and (warmup_s := _longer_warmup_s(scenario, fleet, by_row)):
        scenario = scenario.model_copy(update={"warmup": warmup_s})
    play = _player(scenario, fleet, by_row, duration_s, live.workers if live else 1)
    doubts, end_s = [setting.doubt for setting in settings], scenario.warmup + duration_s
    runs = Runs(
        lambda luck: play(luck).records(),
        scenario.workloads,
        (scenario.warmup, end_s),
        doubts,
        count * effort,
    )
    ranges = runs.ranges() if ranged and any_doubt(doubts) else {}
    warnings += [NO_DRIFT] * (bool(ranges) and any(doubt.assumed for doubt in doubts))
    usual = play(Luck())
    records = runs.typical(usual.records()) if ranges else usual.records()
    mean_w, idle_w = estimated_power(fleet.servers, endpoints, usual.busy_s / end_s)
    manifest = Manifest(
        scenario=scenario_content(scenario),
        layout=layout_name,
        origin=Origin(kind="simulated", device="cpu" if layout.on_cpu else "gpu"),
        endpoints=endpoints,
        model_hashes={model: model_hashes(scenario, model) for model in scenario.model_names if ranged},
        warmup_s=scenario.warmup,
        duration_s=duration_s,
        complete=True,
        warnings=list(dict.fromkeys(warnings)) + range_warnings(ranges),
        traffic=describe_traces(scenario),
        power_absent=None if mean_w else "A simulation takes it from its profile, which lacks some or all.",
        idle_w=idle_w,
        estimated_w=mean_w,
        predicted_ranges=ranges,
    )
    return Simulation(manifest, records)


def too_long(scenario: Scenario) -> bool:
    """Whether it has traces, and more requests than can be simulated."""
    check_simulable(scenario)
    return bool(for_long_traces(scenario)) and math.prod(_size(scenario)) > MAX_SIMULATED_REQUESTS


def _size(scenario: Scenario) -> tuple[float, int]:
    """The requests of its run, and what each costs to simulate."""
    turns = [asks_in(scenario, workload).mean_turns for workload in scenario.workloads if workload.api]
    return request_count(scenario, run_length_s(scenario)) * max(
        turns, default=1
    ), TOKEN_EFFORT if turns else 1


def _longer_warmup_s(scenario: Scenario, fleet: SimulatedFleet, by_row: set[str]) -> float | None:
    if not scenario.warmup:
        return None
    records = _player(scenario, fleet, by_row, 0)(Luck()).records()
    return longer_warmup_s(scenario, records.take(records.scheduled_ns < scenario.warmup * NS_PER_S))


def _player(
    scenario: Scenario, fleet: SimulatedFleet, by_row: set[str], duration_s: float, workers: int = 1
) -> Callable[[Luck], Played]:
    """The workloads `by_row` play traces whose rows give lengths, to them or to their later steps."""
    end_s = scenario.warmup + duration_s

    def share(workload: Workload, worker: int) -> tuple[Times, Times, Times]:
        """Each worker numbers every nth request."""
        run: dict[str, Any] = {"seed": scenario.seed, "warmup_s": scenario.warmup, "duration_s": duration_s}
        if workload.name in by_row:
            at_ns, rows = logged_arrivals(workload, worker=worker, workers=workers, **run)
        else:
            at_ns, rows = arrival_times(workload, worker=worker, workers=workers, **run), None
        dealt = np.arange(worker, len(at_ns) * workers, workers)
        return at_ns, dealt if rows is None else rows, dealt

    def schedule(workload: Workload) -> Schedule:
        shares = (share(workload, worker) for worker in range(workers))
        at_ns, numbers, dealt = map(np.concatenate, zip(*shares, strict=True))
        order = np.argsort(at_ns, stable=True)
        counted = workers == 1 and workload.name not in by_row
        own = Schedule(at_ns[order] / NS_PER_S, None if counted else numbers[order], end_s=end_s)
        return own if workers == 1 else own._replace(dealt=dealt[order])

    schedules = {workload.name: schedule(workload) for workload in scenario.workloads if not workload.after}
    return lambda luck: fleet.play(schedules, scenario.seed, luck)
