"""How an end-to-end bound is shared among a chain's steps, so that each can be sized by itself."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from migload.common.units import NS_PER_MS
from migload.common.wording import listing, number
from migload.planning.demand.pool import Pool, step_bounds
from migload.planning.format.fleet import PlannedChain
from migload.planning.plan import NoPlan
from migload.planning.problem import Problem
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.offers import Offer
from migload.scenario.chains import levels_of, steps_to
from migload.scenario.slo import Bound
from migload.scenario.workload import Workload
from migload.simulation.chains import Schedule
from migload.simulation.cohort import SimulatedFlow
from migload.simulation.luck import Luck
from migload.simulation.play import SimulatedFleet
from migload.simulation.seam import SimulatedServer

# The shares of a bound that the search moves from one step to another. The fine ones only seek a way in.
_MOVES = (1 / 4, 1 / 8, 1 / 16)
_FINE_MOVES = (1 / 32, 1 / 64, 1 / 128)
# A smaller saving is within the error of a short sample.
_WORTHWHILE = 0.99
# It stands for the cost of a step that no slice can serve, so that fewer such steps is better.
_IMPOSSIBLE = 1e15
_LONE_REQUESTS = 15


class _Division:
    """A chain's bound, divided among its levels.

    Steps side by side each get their level's whole time. A chain misses if either does, so they share the
    misses. A branch with fewer steps than its neighbour has the time of several levels.
    """

    def __init__(self, steps: Sequence[Workload], bound: Bound) -> None:
        levels = levels_of(steps)
        level = {name: at for at, names in enumerate(levels) for name in names}
        self.spans = {
            step.name: range(
                level[step.name],
                min((level[s.name] for s in steps if step.name in s.after), default=len(levels)),
            )
            for step in steps
        }
        widths = Counter(at for span in self.spans.values() for at in span)
        beside = {name: max(widths[at] for at in span) for name, span in self.spans.items()}
        limit_ms, misses = round(bound.limit_s * 1000, 6), 100 - bound.percentile
        self.levels_ms = [limit_ms] * len(levels)
        self.chain = PlannedChain(
            metric=bound.metric,
            percentile=bound.percentile,
            limit_ms=limit_ms,
            budgets_ms=dict.fromkeys(self.spans, limit_ms),
            percentiles={name: round(100 - misses / n, 8) for name, n in beside.items() if n > 1},
        )

    def divide(self, weights: Sequence[float]) -> None:
        self.levels_ms = [weight * self.chain.limit_ms / sum(weights) for weight in weights]
        spans = self.spans.items()
        self.chain.budgets_ms = {name: sum(self.levels_ms[at] for at in span) for name, span in spans}


def cheapest_budgets(problem: Problem) -> list[PlannedChain]:
    """Budgets start in proportion to each step's shortest time, and move while that saves compute slices."""
    workloads, sizes = problem.scenario.workloads, _StepSizes(problem)
    divisions = [
        _Division(steps_to(workloads, last), bound)
        for last in workloads
        for bound in (last.slo.end_to_end if last.slo else ())
    ]
    chains = [division.chain for division in divisions]
    shortest = [{name: sizes.shortest_ms(name, own, chains) for name in own.budgets_ms} for own in chains]
    for division, shortest_ms in zip(divisions, shortest, strict=True):
        spans, levels = division.spans.items(), range(len(division.levels_ms))
        division.divide([max(shortest_ms[n] / len(span) for n, span in spans if at in span) for at in levels])
    for share in (*_MOVES, *_FINE_MOVES):
        if share in _FINE_MOVES and all(sizes.cost(chain, chains) < _IMPOSSIBLE for chain in chains):
            break
        for division in divisions:
            while _move(division, share * division.chain.limit_ms, chains, sizes):
                pass
    for chain, shortest_ms in zip(chains, shortest, strict=True):
        if sizes.cost(chain, chains) >= _IMPOSSIBLE:
            times = [f"{number(shortest_ms[name], 'ms')} in '{name}'" for name in chain.budgets_ms]
            raise NoPlan(
                f"The steps to '{chain.last}' cannot share {chain.bound}. A single request takes at least "
                f"{listing(times)}, and each step needs a margin. Loosen the SLO, or profile a faster "
                "model or GPU."
            )
    return chains


class _StepSizes:
    """Rough sizes of each step alone, under its budgets."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._pools: dict[str, Pool] = {}
        self._costs: dict[tuple[str, tuple[Bound, ...]], float] = {}

    def shortest_ms(self, name: str, chain: PlannedChain, chains: Sequence[PlannedChain]) -> float:
        offers = Candidates(self._problem, [self._step(name, chains)], rough=True).offers.values()
        if (budget := chain.budget(name)).facts.bare:
            return 1000 * min(offer.slow.unloaded_s for offer in offers)
        return min(_lone_ms(offer, budget.metric, self._problem.scenario.timeout) for offer in offers)

    def cost(self, chain: PlannedChain, chains: Sequence[PlannedChain]) -> float:
        return sum(self._cost(self._step(name, chains)) for name in chain.budgets_ms)

    def _step(self, name: str, chains: Sequence[PlannedChain]) -> Pool:
        scenario = self._problem.scenario
        workload = next(workload for workload in scenario.workloads if workload.name == name)
        if name not in self._pools:
            self._pools[name] = Pool.of(self._problem, [workload])
        return replace(self._pools[name], bounds=(step_bounds(workload, chains),))

    def _cost(self, step: Pool) -> float:
        if (key := (step.name, step.bounds[0])) not in self._costs:
            try:
                choices = Candidates(self._problem, [step], rough=True).packer().choices
            except NoPlan:
                choices = []
            prices = self._problem.rules.prices
            costs = (choice.least_compute * prices.get(choice.hardware.gpu_type, 1) for choice in choices)
            self._costs[key] = min(costs, default=_IMPOSSIBLE)
        return self._costs[key]


def _lone_ms(offer: Offer, metric: str, timeout_s: float) -> float:
    """The usual time of a request that has its slice to itself."""
    (workload,) = offer.pool.workloads
    fleet = SimulatedFleet([SimulatedFlow(workload, [0])], [SimulatedServer(offer.slow)], timeout_s)
    (own,) = fleet.play(
        {workload.name: Schedule(np.linspace(0, _LONE_REQUESTS * timeout_s, _LONE_REQUESTS))}, 0, Luck()
    ).own
    return float(np.median(own.values_ns(metric))) / NS_PER_MS


def _move(division: _Division, amount_ms: float, chains: Sequence[PlannedChain], sizes: _StepSizes) -> bool:
    """Give this much of one level's time to another, where that saves most. False if it saves nothing."""
    best = start = division.levels_ms
    least = _WORTHWHILE * sizes.cost(division.chain, chains)
    for giver, taker in itertools.permutations(range(len(start)), 2):
        if start[giver] > amount_ms and not math.isclose(start[giver], amount_ms):
            division.divide([ms + amount_ms * ((at == taker) - (at == giver)) for at, ms in enumerate(start)])
            if (cost := sizes.cost(division.chain, chains)) < least:
                best, least = division.levels_ms, cost
    division.divide(best)
    return best is not start
