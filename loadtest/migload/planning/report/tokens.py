"""What a million tokens cost in money and energy, over all of the traffic and with the fleet always on."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.gpu.notation import slice_size
from migload.load.schedules.schedule import on_its_own, rate_curve
from migload.planning.checking.fleet import CheckedFleet
from migload.planning.demand.peaks import MINUTE_S
from migload.planning.demand.pool import Pool
from migload.planning.demand.stretch import Stretch
from migload.planning.demand.tokens import token_curves
from migload.planning.format.fleet import PlannedTokens
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.offers import Offer
from migload.planning.sizing.trial import StretchTrial
from migload.scenario.arrivals import Arrivals
from migload.scenario.schema import Scenario

MILLION = 1e6

# A server that batches is busy long before it is full, so quiet and busy minutes are played apart.
_LEVELS = 5
_REQUESTS = 12_000
_MOST_MINUTES = 1_000_000


def token_costs(candidates: Candidates, fleet: CheckedFleet) -> dict[str, PlannedTokens]:
    """By pool. The slices of a GPU share its price and its idle power by their sizes."""
    scenario, _, _, rules = candidates.problem
    prices, idle_w = Counter[str](), Counter[str]()
    for gpu in fleet.packing.gpus:
        sizes = [slice_size(choice.slice) or 7 for choice in gpu.slices]
        for choice, size in zip(gpu.slices, sizes, strict=True):
            prices.update({choice.model: gpu.machine.price * size / sum(sizes)})
            idle_w.update({choice.model: gpu.machine.idle_w * size / sum(sizes)})
    costs = {}
    for pool in (pool for pool in candidates.pools if pool.workloads[0].api):
        each = _minutes(scenario, pool)
        _, prompts, outputs = each.sum(axis=0)
        costs[pool.name] = own = PlannedTokens(
            prompt_tokens_per_s=prompts.mean(), output_tokens_per_s=outputs.mean() or None
        )
        millions = (own.output_tokens_per_s or own.prompt_tokens_per_s) / MILLION
        if rules.prices:
            own.cost_per_million = prices[pool.name] / 3600 / millions
        else:
            own.cost_absent = "Give --price for the cost."
        if candidates.metered:
            added_w = _added_w(fleet.slices[pool.name], each[:, 0], scenario.seed)
            own.j_per_million = (idle_w[pool.name] + added_w) / millions
        else:
            own.energy_absent = "The profile lacks power for some or all slices, so there is no energy."
    return costs


def _minutes(scenario: Scenario, pool: Pool) -> Floats:
    """By workload: its arrivals, its prompts' tokens and its answers' tokens a second, in each minute."""
    span_s = max(MINUTE_S / _LEVELS, *(rate_curve(workload).length_s for workload in scenario.workloads))
    edges_s = np.linspace(0, span_s, 1 + int(np.clip(span_s / MINUTE_S, _LEVELS, _MOST_MINUTES)))
    alone = (on_its_own(scenario.workloads, workload) for workload in pool.workloads)
    loads = ((workload, rate_curve(workload)) for workload in alone)
    counts = [
        [curve.at(edges_s) for curve in (own, *token_curves(w, own, scenario.seed))] for w, own in loads
    ]
    return np.asarray(np.diff(counts) / edges_s[1])


def _added_w(offers: Sequence[Offer], rates: Floats, seed: int) -> float:
    """What a pool's slices add to the idle power, with the usual speed and the whole traffic's lengths."""
    capacity_rps, watts, totals = sum(offer.capacity_rps for offer in offers), 0.0, np.sort(rates.sum(axis=0))
    means = zip(offers[0].pool.workloads, rates.mean(axis=1), strict=True)
    steady = Stretch(
        None, MINUTE_S, [w.model_copy(update={"rate": r, "arrivals": Arrivals()}) for w, r in means], seed
    )
    for offer, count in Counter(offers).items():
        trial = StretchTrial(offer.setting, steady, offer.limits)
        for level in (level for level in np.array_split(totals, _LEVELS) if level.any()):
            played = trial.play(float(level.mean()) * offer.capacity_rps / capacity_rps, _REQUESTS)
            busy = played.busy_s[0] / np.ptp(played.records().scheduled_ns / NS_PER_S)
            watts += count * offer.setting.added_w * min(1, busy) * len(level) / len(totals)
    return float(watts)
