"""The servers that a layout would bring up, as a fleet for the loop."""

from collections import defaultdict

from migload.profiles.curves import Hardware, Profile, Site
from migload.results.manifest import EndpointInfo
from migload.scenario.layout import SliceSpec
from migload.scenario.limits import check_pair_count
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.serving.layout import Slice
from migload.simulation.cohort import SimulatedFlow
from migload.simulation.kinds import server_model
from migload.simulation.play import SimulatedFleet
from migload.simulation.refusals import check_slice
from migload.simulation.seam import Setting, SimulatedServer

_MOST_PAIRS = 100_000


def fleet_of(
    scenario: Scenario, profile: Profile, slices: list[tuple[Hardware, Slice]], *, emulated: bool
) -> tuple[SimulatedFleet, list[EndpointInfo]]:
    check_pair_count(sum(len(scenario.taken_by(w.spec)) * w.spec.servers for _, w in slices), _MOST_PAIRS)
    settings: dict[tuple[Site, SliceSpec], Setting] = {}
    servers: list[SimulatedServer] = []
    endpoints: list[EndpointInfo] = []
    takers: dict[str, list[int]] = defaultdict(list)
    for number, (hardware, where) in enumerate(slices):
        models, taken = scenario.models_on(where.spec), defaultdict[str, list[Workload]](list)
        for workload in scenario.taken_by(where.spec):
            taken[workload.model].append(workload)
        if taken and not emulated:
            check_slice(where.spec)
        spec = where.spec.model_copy(update={"start": None, "weight": None})
        for _ in range(spec.servers if models else 0):
            for model, own in taken.items():
                site = profile.site(model, hardware, where.name)
                if (site, spec) not in settings:
                    settings[site, spec] = server_model(scenario, profile, site, own).setting(
                        where, emulated=emulated
                    )
                for workload in own:
                    takers[workload.name].append(len(servers))
                servers.append(
                    SimulatedServer(settings[site, spec], number, where.server_weight, len(endpoints))
                )
            name = f"{where.name}-{len(endpoints)}"
            endpoints.append(EndpointInfo(name=name, models=models, **where.as_recorded))
    flows = [
        SimulatedFlow(w, takers[w.name], w.routing or scenario.routing, w.after) for w in scenario.workloads
    ]
    return SimulatedFleet(flows, servers, scenario.timeout), endpoints
