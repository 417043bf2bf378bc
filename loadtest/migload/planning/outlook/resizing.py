"""The fleet for a like problem, by the planner's own steps."""

from migload.planning.checking.fleet import holding_packing
from migload.planning.packing.placement import PlacedGpu
from migload.planning.plan import NoPlan
from migload.planning.problem import Problem
from migload.planning.sizing.budgets import cheapest_budgets
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.pooling import cheapest_pools


def resized(planned: Candidates, problem: Problem) -> list[PlacedGpu]:
    """From nothing, with no budget. Capacities that the plan has checked are not again, but for a chain's."""
    problem = problem._replace(rules=problem.rules.model_copy(update={"gpu_budget": None, "existing": None}))
    chains = cheapest_budgets(problem)
    candidates = Candidates(problem, cheapest_pools(problem, chains), like=planned)
    chained = any(workload.after for workload in problem.scenario.workloads)
    if candidates.borrowed and not chained and min(planned.deratings.values()) == 1:
        return candidates.packer().cheapest(problem.rules.time_limit_s)
    if not (packing := holding_packing(candidates, chains)):
        raise NoPlan("No fleet was found that meets every SLO in simulation.")
    return packing.gpus
