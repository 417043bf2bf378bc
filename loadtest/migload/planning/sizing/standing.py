"""What the slices of a fleet that exists can take, with the settings that they have."""

import json
from dataclasses import replace

from migload.common.errors import BadInput, prefixed
from migload.common.wording import listing
from migload.gpu.notation import slice_size
from migload.planning.demand.pool import Pool
from migload.planning.format.existing import ExistingSlice
from migload.planning.packing.milp import SliceOption
from migload.planning.packing.placement import PlacedGpu
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.offers import by_latency_share, by_simulation, limits_of, offer_of
from migload.profiles.curves import Hardware
from migload.scenario.layout import SliceSpec
from migload.scenario.takers import takes
from migload.serving.layout import Slice
from migload.simulation.kinds import server_model


def standing_gpus(candidates: Candidates) -> list[PlacedGpu]:
    """A slice has a share of 0 if it serves nothing of this scenario within its SLO, or several pools."""
    existing, known = candidates.problem.rules.existing, dict[tuple[Hardware, str], SliceOption]()
    machines = {machine.hardware: machine for machine in candidates.packer().machines}
    gpus = []
    with prefixed("--from"):
        for was, gpu in enumerate(existing.gpus if existing else ()):
            if gpu.hardware not in machines:
                raise BadInput(
                    f"The fleet has {gpu.hardware}, where the profile shows no slice that serves a model "
                    "within its SLO. Profile the models there, or plan without --from."
                )
            slices = []
            for entry in gpu.slices:
                if (key := (gpu.hardware, entry.model_dump_json(exclude={"start"}))) not in known:
                    known[key] = _option(candidates, gpu.hardware, entry)
                slices.append(known[key])
            gpus.append(PlacedGpu(machines[gpu.hardware], slices, gpu.node, was))
    return gpus


def _option(candidates: Candidates, hardware: Hardware, entry: ExistingSlice) -> SliceOption:
    scenario, profile, _, rules = candidates.problem
    if len(pools := _pools_on(candidates, entry)) != 1:
        return SliceOption(listing(entry.models), hardware, entry.slice, 0, tuning="unused")
    (pool,) = pools
    site = profile.site(pool.model, hardware, entry.slice)
    best = candidates.offers.get((pool.name, hardware, site.slice))
    key = (pool.name, hardware, entry.slice, json.dumps(entry.keys))
    if not best:
        return SliceOption(*key[:3], 0, tuning="unfit")
    if key not in candidates.tuned:
        setting = best.setting
        if entry.keys != setting.keys:
            where = Slice(
                SliceSpec(slice=entry.slice, **entry.keys), entry.slice, slice_size(site.slice) or 7
            )
            own = server_model(scenario, profile, site, pool.workloads).setting(where, emulated=False)
            # A simulation's setting lacks the margin that a plan assumes.
            setting = replace(own, doubt=max(own.doubt, setting.doubt, key=lambda doubt: doubt.scale))
        if setting.keys == best.setting.keys and entry.slice == site.slice:
            return candidates.option(best)
        offers = [offer_of(best.pool, setting)]
        tightest_s = min(bound.limit_s for own in limits_of(pool, scenario.timeout) for bound in own)
        share = rules.latency_share
        if not (offer := by_latency_share(offers, share * tightest_s) if share else by_simulation(offers)):
            return SliceOption(*key[:3], 0, tuning="unfit")
        derating = candidates.deratings[pool.workloads[0].name]
        candidates.tuned[key] = replace(offer, capacity_rps=derating * offer.capacity_rps)
    return candidates.option(candidates.tuned[key])._replace(slice=entry.slice, tuning=key[3])


def sharing_pools(candidates: Candidates) -> set[str]:
    """Those that share a slice of the fleet with another. No plan can say what they get of it."""
    existing = candidates.problem.rules.existing
    each = (
        _pools_on(candidates, entry) for gpu in (existing.gpus if existing else ()) for entry in gpu.slices
    )
    return {pool.name for pools in each if pools[1:] for pool in pools}


def _pools_on(candidates: Candidates, entry: ExistingSlice) -> list[Pool]:
    """A pool's workloads have the same slices, so its first stands for all."""
    return [pool for pool in candidates.pools if takes(pool.workloads[0], entry.models, entry.workloads)]
