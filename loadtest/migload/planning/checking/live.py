"""How much slower than their profile the servers of a plan were, when it ran live."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from migload.planning.plan import Plan
from migload.profiles.curves import Hardware, Profile
from migload.results.folder import Run
from migload.simulation.kinds import server_model


def measured_slowdowns(profile: Profile, plan: Plan, runs: Sequence[Run]) -> dict[str, float]:
    """By model: the time that its servers worked, over the time that the profile gives for that work."""
    planned = {
        (
            entry.group,
            profile.site(entry.model, Hardware(gpu.type, gpu.power_limit_w, gpu.clock_mhz), entry.slice),
        ): entry
        for gpu in plan.gpus
        for entry in gpu.slices
    }
    times_s = defaultdict[str, list[tuple[float, float]]](list)
    for (_, site), entry in planned.items():
        names, others = plan.workloads_of(entry), {gpu.type for gpu in plan.gpus} - {site.hardware.gpu_type}
        for run in runs:
            endpoints = [
                name
                for name, e in run.summary.endpoints.items()
                if (e.slice, e.only_workloads) == (site.slice, names) and e.gpu_type not in others
            ]
            if endpoints and (own := [w for w in run.scenario.workloads if w.name in names]):
                model = server_model(run.scenario, profile, site, own)
                times_s[site.model].append(model.slowdown(run, endpoints, entry.slice_keys))
    totals_s = {name: np.sum(own, axis=0) for name, own in times_s.items()}
    return {name: float(spent_s / due_s) for name, (spent_s, due_s) in totals_s.items() if due_s}
