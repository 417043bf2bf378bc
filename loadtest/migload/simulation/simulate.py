"""A run with no server: the live run's schedules and routing, simulated servers, and the same records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from migload.common.units import NS_PER_S
from migload.load.inputs.lengths import length_warnings
from migload.load.schedules.description import describe_traces, trace_warnings
from migload.load.schedules.schedule import arrival_times, check_size, run_length_s
from migload.models.fingerprint import model_hashes
from migload.profiles.curves import Profile
from migload.results.collect import summarise
from migload.results.filling import longer_warmup_s
from migload.results.manifest import Manifest, Origin
from migload.results.records import Records
from migload.results.summary import Summary
from migload.scenario.files import scenario_content
from migload.scenario.limits import timeout_warnings
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.simulation.chains import Schedule
from migload.simulation.luck import Luck
from migload.simulation.play import SimulatedFleet
from migload.simulation.ranges import Runs, any_doubt, range_warnings
from migload.simulation.refusals import check_backend, check_request_count, check_simulable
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
    check_request_count(count := check_size(scenario, duration_s))
    layout = chosen_layout(scenario, layout_name)
    slices = slices_of(layout, scenario, profile, gpu_type)
    fleet, endpoints = fleet_of(scenario, profile, slices, emulated=emulated)
    settings = dict.fromkeys(server.setting for server in fleet.servers)
    if not emulated:
        backends = [e.backend for e in live.endpoints if e.backend] if live else []
        check_backend(scenario, [row for setting in settings for row in setting.rows], backends)
    warnings = [text for workload in scenario.workloads for text in length_warnings(workload)]
    warnings += setting_warnings(settings) + trace_warnings(scenario, duration_s) + timeout_warnings(scenario)
    while not live and (warmup_s := _longer_warmup_s(scenario, fleet)):
        scenario = scenario.model_copy(update={"warmup": warmup_s})
    play = _player(scenario, fleet, duration_s, live.workers if live else 1)
    doubts = [setting.doubt for setting in settings]
    if ranged and any_doubt(doubts):
        runs = Runs(play, scenario.workloads, (scenario.warmup, scenario.warmup + duration_s), doubts, count)
        ranges, records = runs.ranges(), runs.typical()
        warnings += [NO_DRIFT] * any(doubt.assumed for doubt in doubts)
    else:
        ranges, records = {}, play(Luck())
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
        power_absent="A simulation reads no power.",
        predicted_ranges=ranges,
    )
    return Simulation(manifest, records)


def _longer_warmup_s(scenario: Scenario, fleet: SimulatedFleet) -> float | None:
    if not scenario.warmup:
        return None
    records = _player(scenario, fleet, 0)(Luck())
    return longer_warmup_s(scenario, records.take(records.scheduled_ns < scenario.warmup * NS_PER_S))


def _player(
    scenario: Scenario, fleet: SimulatedFleet, duration_s: float, workers: int = 1
) -> Callable[[Luck], Records]:
    share = partial(
        arrival_times, seed=scenario.seed, warmup_s=scenario.warmup, duration_s=duration_s, workers=workers
    )

    def schedule(workload: Workload) -> Schedule:
        """Each worker numbers every nth request."""
        shares = [share(workload, worker=worker) for worker in range(workers)]
        numbers = np.concatenate(
            [worker + workers * np.arange(len(own)) for worker, own in enumerate(shares)]
        )
        order = np.argsort(at_ns := np.concatenate(shares), stable=True)
        return Schedule(at_ns[order] / NS_PER_S, numbers[order] if workers > 1 else None)

    schedules = {workload.name: schedule(workload) for workload in scenario.workloads if not workload.after}
    return lambda luck: fleet.play(schedules, scenario.seed, luck).records()
