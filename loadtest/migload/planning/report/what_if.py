"""The fleet under other conditions: more traffic, looser SLOs, slower slices, and each hour's traffic."""

import math
from collections import Counter

import numpy as np

from migload.common.errors import BadInput
from migload.load.schedules.schedule import rate_curve
from migload.planning.assumptions import sped_up
from migload.planning.checking.fleet import CheckedFleet, real_packer
from migload.planning.demand.minutes import time_text
from migload.planning.demand.peaks import HOUR_S, hourly_shares
from migload.planning.format.outlook import FreeCutting, Hourly, WhatIf
from migload.planning.packing.milp import fewest_kept
from migload.planning.packing.packer import Packing
from migload.planning.plan import NoPlan, Plan
from migload.planning.sizing.candidates import Candidates
from migload.profiles.curves import Profile

MORE_TRAFFIC = 1.2
LOOSER_SLO = 1.5
SLOWER_SLICES = 1.1

# An hour's traffic is rounded up to this share of the peak, so that like hours are solved once.
_HOUR_STEP = 0.01
_LEAST_SOLVE_S = 0.2
_MOST_HOURS = 24 * 366


def what_ifs(candidates: Candidates, fleet: CheckedFleet, plan: Plan) -> list[WhatIf]:
    problem, pools = candidates.problem, candidates.pools
    rows = (row for row in problem.profile.rows if row.model in problem.scenario.model_names)
    slower = Profile((sped_up(row, 1 / SLOWER_SLICES) for row in rows), problem.profile.name)
    packers = {
        "traffic": lambda: real_packer(candidates, fleet, MORE_TRAFFIC),
        "slo": lambda: candidates.varied(problem, [pool.loosened(LOOSER_SLO) for pool in pools]).packer(),
        "speed": lambda: candidates.varied(problem._replace(profile=slower), pools).packer(),
    }
    cases = []
    for change, factor in (("traffic", MORE_TRAFFIC), ("slo", LOOSER_SLO), ("speed", SLOWER_SLICES)):
        case = WhatIf.model_validate({"change": change, "factor": factor})
        try:
            gpus = packers[change]().cheapest(plan.rules.time_limit_s / 2)
        except (NoPlan, BadInput) as error:
            case.problem = str(error)
        else:
            case.gpu_count = len(gpus)
            case.cost_per_hour = sum(gpu.machine.price for gpu in gpus) if plan.rules.prices else None
        cases.append(case)
    return cases


def free_cutting(candidates: Candidates) -> FreeCutting | None:
    """The fleet from nothing, with each GPU cut as suits it."""
    if not (rules := candidates.problem.rules).uniform:
        return None
    packer = candidates.packer(rules=rules.model_copy(update={"uniform": False}))
    packing = packer.pack() if rules.gpu_budget else None
    gpus = packing.gpus if packing else packer.cheapest(rules.time_limit_s)
    return FreeCutting(
        gpu_count=len(gpus),
        cost_per_hour=sum(gpu.machine.price for gpu in gpus) if rules.prices else None,
        holds=packing.holds * (1 + rules.headroom) if packing else None,
    )


def hourly_needs(candidates: Candidates, packing: Packing, plan: Plan) -> Hourly | None:
    """How many of the fleet's GPUs must stay on, cut as they are. None unless a trace lasts for hours."""
    scenario, pools = candidates.problem.scenario, candidates.pools
    traced = [workload for workload in scenario.workloads if workload.arrivals.trace]
    span_s = max((rate_curve(workload).length_s for workload in traced), default=0)
    if not 2 <= (hours := math.ceil(span_s / HOUR_S - 0.01)) <= _MOST_HOURS:
        return None
    shares = np.array([hourly_shares(scenario, pool.workloads, hours, pool.skipped) for pool in pools]).T
    levels, level_of_hour = np.unique(
        np.maximum(1, np.ceil(shares / _HOUR_STEP - 1e-6)) * _HOUR_STEP, axis=0, return_inverse=True
    )
    seconds = max(_LEAST_SOLVE_S, plan.rules.time_limit_s / len(levels))
    # Nodes are turned off whole, unless it is a single GPU whose loss must be survived.
    size = 1 if plan.rules.loss == "gpu" else plan.rules.node_gpus
    units = (packing.gpus[at : at + size] for at in range(0, len(packing.gpus), size))
    kinds = Counter(tuple(sum(gpu.share(pool.name) for gpu in unit) for pool in pools) for unit in units)
    # A chain holds less than its steps' capacities say.
    real = min(1, plan.holds / (1 + plan.rules.headroom) / packing.holds)
    counts = [
        size * (fewest_kept(kinds, level / real, seconds, survive=bool(plan.rules.loss)) or 0)
        or plan.gpu_count
        for level in levels
    ]
    gpus = [counts[level] for level in level_of_hour.ravel()]
    busiest = max(range(hours), key=lambda hour: (gpus[hour], round(shares[hour].sum(), 6)))
    saving = 1 - sum(gpus) / (hours * plan.gpu_count)
    return Hourly(gpus=gpus, saving=saving, busiest_at=time_text(scenario, busiest * HOUR_S))
