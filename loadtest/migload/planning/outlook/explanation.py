"""A plan's size, built up one cause at a time from the capacities that sized it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from migload.common.arrays import Floats
from migload.load.schedules.schedule import rate_curve
from migload.planning.checking.fleet import CheckedFleet, real_packer
from migload.planning.demand.minutes import by_minute, minute_edges_s, time_text
from migload.planning.demand.peaks import loads_of
from migload.planning.demand.pool import Pool
from migload.planning.format.explanation import Cause, Explanation, OtherFleet, PoolNeed, SizeStep
from migload.planning.format.rules import Rules
from migload.planning.packing.layouts import gpu_share
from migload.planning.packing.packer import TARGET_MARGIN
from migload.planning.plan import NoPlan, Plan
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.offers import Offer
from migload.planning.sizing.trial import ceiling_of
from migload.scenario.schema import Scenario

# Of the plan's time limit, for each further fleet.
_SOLVER_SHARE = 0.1
# One more GPU in a large fleet is within the solver's tolerance, so it is compared with this much more.
_STEP_SHARE = 0.05
_NOTICEABLE = 1.02
# Traffic with no trace is looked at in this many parts.
_PARTS = 48


def explained(plan: Plan, candidates: Candidates, fleet: CheckedFleet) -> Explanation:
    scenario, _, _, rules = candidates.problem
    used, load = {gpu.machine.hardware for gpu in fleet.packing.gpus}, 1 + rules.headroom
    offers = [offer for offer in candidates.offers.values() if offer.site.hardware in used]
    needs, levels, shapes = {}, [], []
    for pool in candidates.pools:
        best = max(
            (offer for offer in offers if offer.pool.name == pool.name),
            key=lambda offer: (round(offer.capacity_rps / _share(offer, rules), 6), -_share(offer, rules)),
        )
        shapes.append(shape := _shape(scenario, pool))
        needs[pool.name], own = _need(best, rules)
        # With no trace, a pool's rate is that of the whole run and not of its peak.
        flat_out = np.array(own) / (shape.mean() if pool.stretches[0].start_s is None else 1)
        levels.append([*flat_out, needs[pool.name].gpus / load, needs[pool.name].gpus])
    together = np.transpose(levels) @ np.array(shapes)
    causes: tuple[Cause, ...] = ("peak", "margin", "slo", "headroom")
    steps: dict[Cause, float] = {"mean": together[0].mean()}
    steps |= zip(causes, together.max(axis=1), strict=True)
    steps["apart"] = sum(need.gpus for need in needs.values())
    if not rules.headroom:
        del steps["headroom"]
    steps |= _packed_steps(plan, candidates, offers)
    busiest = np.argmax(together[0] >= (1 - 1e-6) * together[0].max())
    traced = any(workload.arrivals.trace for workload in scenario.workloads)
    return Explanation(
        steps=[SizeStep(cause=cause, gpus=round(gpus, 6)) for cause, gpus in steps.items()],
        busiest_at=time_text(scenario, minute_edges_s(scenario)[busiest]) if traced else None,
        pools=needs,
        others=_others(plan, candidates, fleet),
    )


def _share(offer: Offer, rules: Rules) -> float:
    return gpu_share(offer.site.hardware.gpu_type, offer.site.slice, rules.cores)


def _need(offer: Offer, rules: Rules) -> tuple[PoolNeed, list[float]]:
    """Also the GPUs that its heaviest stretch keeps busy, at the profile's speed and at the slow end."""
    share, load = _share(offer, rules), 1 + rules.headroom
    fastest = offer.fastest or offer
    stretches = [offer.pool.stretches[at] for at in {0, offer.deciding}]
    usual, slow = (
        max(stretch.rate / ceiling_of(setting, stretch) for stretch in stretches)
        for setting in (fastest.setting, fastest.slow)
    )
    bound = None if rules.latency_share else offer.deciding_bound()
    need = PoolNeed(
        slice=offer.site.slice,
        ceiling_rps=offer.pool.rate / usual,
        capacity_rps=offer.capacity_rps,
        gpus=share * offer.pool.rate / offer.capacity_rps,
        bound=bound and str(bound),
    )
    return need, [share * usual / load, share * slow / load]


def _shape(scenario: Scenario, pool: Pool) -> Floats:
    """Its work in each minute that it is sized for, as a share of the most. Bursts are left to the SLO."""
    if (stretch := pool.stretches[0]).start_s is None:
        edges_s = np.linspace(0, stretch.length_s, _PARTS + 1)
        calm = (
            workload.model_copy(update={"arrivals": workload.arrivals.model_copy(update={"bursts": None})})
            for workload in filter(None, stretch.workloads)
        )
        rates = np.sum([workload.batch * np.diff(rate_curve(workload).at(edges_s)) for workload in calm], 0)
    else:
        edges_s = minute_edges_s(scenario)
        rates = by_minute(loads_of(scenario, pool.workloads, edges_s[-1]).work, edges_s)
        if pool.skipped.any():
            rates = np.minimum(rates, rates[~pool.skipped].max())
    return np.asarray(rates / rates.max()) if rates.any() else np.ones(len(rates))


def _packed_steps(plan: Plan, candidates: Candidates, offers: Sequence[Offer]) -> dict[Cause, float]:
    """From the plan backwards: each rule is lifted in turn, and the fewest GPUs are packed again."""
    rules, count, steps = plan.rules, plan.gpu_count, dict[Cause, float]()
    if plan.gpus_needed and (rules.minimise == "gpus" or plan.gpus_needed > count):
        steps["budget" if rules.gpu_budget == count or not plan.changes else "changes"] = count
        count = plan.gpus_needed
    elif plan.changes:
        steps["changes"], count = count, plan.changes.fresh_gpu_count
    lifted: dict[Cause, dict[str, Any]] = {
        "cost" if rules.minimise == "cost" else "energy": {"minimise": "gpus"},
        "uniform": {"uniform": False},
        "loss": {"survive_gpu_loss": False, "survive_node_loss": False},
        "nodes": {"gpus_per_node": None},
    }
    for cause, keys in lifted.items():
        if (without := rules.model_copy(update=keys)) == rules:
            continue
        steps[cause], rules = count, without
        if cause == "uniform" and plan.free_cutting and not rules.gpu_budget:
            count = min(count, plan.free_cutting.gpu_count)
            continue
        with suppress(NoPlan):
            packer = candidates.packer(rules=rules, offers=offers)
            count = min(count, len(packer.cheapest(_SOLVER_SHARE * rules.time_limit_s)))
    steps["whole"] = count
    return dict(reversed(steps.items()))


def _others(plan: Plan, candidates: Candidates, fleet: CheckedFleet) -> list[OtherFleet]:
    """None for a fleet of several types, where the next GPU could be of either."""
    rules, count, (gpu_type, *more) = plan.rules, plan.gpu_count, {gpu.type for gpu in plan.gpus}
    if more or not (plan.fits or fleet.packing.short):
        return []
    step = rules.node_gpus * max(1, int(_STEP_SHARE * count / rules.node_gpus))
    own = [offer for offer in candidates.offers.values() if offer.site.hardware.gpu_type == gpu_type]

    def other(size: int) -> OtherFleet:
        packer = real_packer(candidates, fleet, offers=own)
        holds = (1 + rules.headroom) * packer.most_held(size, _SOLVER_SHARE * rules.time_limit_s)
        return OtherFleet(gpu_count=size, holds=max(holds, plan.holds * (size >= count)) or None)

    fleets = [other(size) for size in (count - step, count + step) if size]
    # A plan stops filling its GPUs at a margin, or keeps old cuts, so the same GPUs may be able to take more.
    if fleet.packing.holds >= TARGET_MARGIN / _NOTICEABLE or plan.changes or rules.minimise == "energy":
        fleets += [same] if ((same := other(count)).holds or 0) > _NOTICEABLE * plan.holds else []
    return sorted(fleets, key=lambda fleet: fleet.gpu_count)
