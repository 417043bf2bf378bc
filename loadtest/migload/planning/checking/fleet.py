"""A packed fleet is simulated whole, and packed again with lower capacities while it misses."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from migload.gpu.losses import worst_loss
from migload.planning.checking.forecast import Forecast, Forecaster, Slices
from migload.planning.checking.migration import Migration, checked_migration
from migload.planning.demand.peaks import linked_workloads
from migload.planning.demand.pool import Pool
from migload.planning.format.existing import Loss
from migload.planning.format.fleet import PlannedChain
from migload.planning.packing.changes import FleetChanger
from migload.planning.packing.packer import Packer, Packing
from migload.planning.problem import Problem
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.offers import Offer
from migload.planning.sizing.standing import standing_gpus
from migload.simulation.compiled import in_threads

# A pool that misses in the whole fleet loses this much of its capacities, and the fleet is packed again.
_DERATINGS = (0.99, 0.97, 0.93, 0.85, 0.7)
_CHAIN_DERATINGS = (0.99, 0.99, 0.97, 0.97, 0.93, 0.93, 0.85, 0.85, 0.7, 0.7)
_HOLDS_TOLERANCE = 1.02


class CheckedFleet(NamedTuple):
    packing: Packing
    slices: Slices
    surviving: Slices
    """What each pool keeps after the worst loss that the plan allows for."""
    forecasts: list[Forecast]
    """At the scenario's own rates."""
    fits: bool
    """Whether it holds all that was asked."""
    holds: float
    """The multiple of the traffic that it can take."""
    migration: Migration | None


def checked_fleet(candidates: Candidates, chains: Sequence[PlannedChain]) -> CheckedFleet:
    rules, forecasters = candidates.problem.rules, _forecasters(candidates, chains)
    # A fleet that cannot be read is refused before the long work.
    standing_gpus(candidates)
    (packing, worst), migration = _packed_until_held(candidates, forecasters), None
    if rules.existing:
        fresh = packing
        packing, worst = _packed_until_held(
            candidates,
            forecasters,
            lambda packer: FleetChanger(packer, standing_gpus(candidates), fresh).pack(),
        )
        before, fresh_gpus = standing_gpus(candidates), fresh.needed if rules.gpu_budget else len(fresh.gpus)
        migration = checked_migration(candidates, forecasters, before, packing.gpus, fresh_gpus)
    slices, surviving = (_slices(candidates, packing, loss) for loss in (None, rules.loss))
    requests = sum(pool.rate * pool.stretches[0].length_s for pool in candidates.pools)
    usual = in_threads(partial(Forecaster.forecast, slices=slices, run_requests=requests), forecasters)
    fits = not packing.short and not (worst and any(forecast.missed for forecast in [*worst, *usual]))
    holds = packing.holds * (load := 1 + rules.headroom)
    if (chained := [forecaster for forecaster in forecasters if forecaster.chained]) and fits and worst:
        holds = _chains_hold(chained, surviving, load, holds)
    return CheckedFleet(packing, slices, surviving, usual, fits, holds, migration)


def holding_packing(candidates: Candidates, chains: Sequence[PlannedChain]) -> Packing | None:
    """That of `checked_fleet`, with no predictions. None if it misses."""
    packing, worst = _packed_until_held(candidates, _forecasters(candidates, chains))
    return None if any(forecast.missed for forecast in worst) else packing


def real_share(candidates: Candidates, fleet: CheckedFleet, pool: Pool) -> float:
    """How much of its slices' capacities a pool can use. A chain may hold less than its steps."""
    workloads = candidates.problem.scenario.workloads
    steps = {name for workload in workloads if workload.after for name in (workload.name, *workload.after)}
    if not any(workload.name in steps for workload in pool.workloads):
        return 1.0
    return min(1, fleet.holds / (1 + candidates.problem.rules.headroom) / fleet.packing.holds)


def real_packer(
    candidates: Candidates, fleet: CheckedFleet, load: float = 1, offers: Sequence[Offer] = ()
) -> Packer:
    """For `load` times the traffic, with no more of a chain's capacities than it was seen to use."""
    loads = {pool.name: load / real_share(candidates, fleet, pool) for pool in candidates.pools}
    return candidates.packer(loads, offers=offers)


def pool_holds(candidates: Candidates, fleet: CheckedFleet, pool: Pool, slices: Slices) -> float:
    """The multiple of its traffic that it takes on these slices."""
    capacity_rps = sum(offer.capacity_rps for offer in slices[pool.name])
    return real_share(candidates, fleet, pool) * capacity_rps / pool.rate


def _forecasters(candidates: Candidates, chains: Sequence[PlannedChain]) -> list[Forecaster]:
    problem = candidates.problem
    return [Forecaster(problem.scenario, pools, chains) for pools in _linked(problem, candidates.pools)]


def _packed_until_held(
    candidates: Candidates, forecasters: Sequence[Forecaster], pack: Callable[[Packer], Packing] = Packer.pack
) -> tuple[Packing, list[Forecast]]:
    """The forecasts are of the last fleet, with the headroom and after any loss."""
    rules, packing = candidates.problem.rules, pack(candidates.packer())
    load, chained = 1 + rules.headroom, [forecaster for forecaster in forecasters if forecaster.chained]
    steps = {pool.name for forecaster in chained for pool in forecaster.pools}
    worst: list[Forecast] = []
    for factor in () if rules.latency_share else (*(_CHAIN_DERATINGS if chained else _DERATINGS), None):
        surviving = _slices(candidates, packing, rules.loss)
        worst = in_threads(partial(Forecaster.forecast, slices=surviving, load=load), forecasters)
        blamed = {name for forecast in worst for name in forecast.blamed}
        if not blamed or packing.short or factor is None:
            break
        for name in blamed:
            # A step was sized without the bursts of the one before, so its spare capacity may be unreal.
            used = surviving[name][0].pool.rate / sum(offer.capacity_rps for offer in surviving[name])
            candidates.derate(name, factor * min(1, used) if name in steps else factor)
        packing = pack(candidates.packer())
    return packing, worst


def _linked(problem: Problem, pools: Sequence[Pool]) -> list[list[Pool]]:
    pool_of = {workload.name: pool for pool in pools for workload in pool.workloads}
    groups = linked_workloads(problem.scenario.workloads, {name: pool.name for name, pool in pool_of.items()})
    return [list(dict.fromkeys(pool_of[workload.name] for workload in group)) for group in groups]


def _slices(candidates: Candidates, packing: Packing, loss: Loss | None) -> Slices:
    """After a loss, each pool does without the GPU or node that serves most of it."""
    placed: dict[str, list[tuple[Hashable, Offer]]] = {pool.name: [] for pool in candidates.pools}
    for gpu in packing.gpus:
        for choice in gpu.slices:
            placed[choice.model].append((gpu.lost_with(loss), candidates.offer(choice)))
    slices = {}
    for name, own in placed.items():
        lost, _ = worst_loss((unit, offer.capacity_rps) for unit, offer in own)
        slices[name] = [offer for unit, offer in own if not loss or unit != lost]
    return slices


def _chains_hold(forecasters: Sequence[Forecaster], slices: Slices, low: float, high: float) -> float:
    """The steps' capacities only bound what a chain holds, so that is searched for."""
    load = high
    while high > _HOLDS_TOLERANCE * low:
        missed = any(forecaster.forecast(slices, load).missed for forecaster in forecasters)
        low, high = (low, load) if missed else (load, high)
        load = math.sqrt(low * high)
    return low
