"""The fleet for each month's traffic, and when the one that is there runs out."""

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.progress import step
from migload.common.wording import listing, plural
from migload.planning.checking.fleet import CheckedFleet, pool_holds
from migload.planning.format.outlook import GrowthMonth, RunsOut
from migload.planning.format.rules import Rules
from migload.planning.outlook.resizing import resized
from migload.planning.plan import NoPlan, Plan
from migload.planning.problem import Problem
from migload.planning.sizing.candidates import Candidates
from migload.scenario.chains import steps_to
from migload.scenario.growth import grown_by
from migload.scenario.schema import Scenario

DEFAULT_MONTHS = 12


def growth_rates(scenario: Scenario, rules: Rules) -> dict[str, str]:
    """By workload. A later step has that of its chain. Empty if no months are planned."""
    firsts = {workload.name: steps_to(scenario.workloads, workload)[0] for workload in scenario.workloads}
    rates = {name: first.growth or rules.growth for name, first in firsts.items()}
    if rules.months == 0 or not any(rates.values()):
        return {}
    return {name: rate or "0%/month" for name, rate in rates.items()}


def check_growth(problem: Problem) -> None:
    scenario, _, types, rules = problem
    rates = growth_rates(scenario, rules)
    if rules.months and not rates:
        raise BadInput("--months needs growth. Add --growth 6%/month, or give the workloads a 'growth'.")
    if rates and types[1:]:
        raise BadInput(
            f"Growth is counted in GPUs of one type, and this plan may use {listing(types)}. Plan each "
            "--gpu-type by itself, or add --months 0 to leave growth out."
        )


def add_growth(plan: Plan, candidates: Candidates, fleet: CheckedFleet) -> None:
    scenario, _, (gpu_type, *_), rules = candidates.problem
    if not (rates := growth_rates(scenario, rules)):
        return
    months = range((rules.months or DEFAULT_MONTHS) + 1)
    factors = np.array([[grown_by(rate, month) for rate in rates.values()] for month in months])
    means_rps = np.array([plan.traffic[w.name].mean_rps * (not w.after) for w in scenario.workloads])
    with step(f"Planning {plural(months[-1], 'month')} of growth"):
        counts, problem = _counts(plan, candidates, factors)
    owned = bought = len(rules.existing.gpus) if rules.existing else plan.gpu_count
    for month, count in enumerate([*counts, *[None] * bool(problem)]):
        entry = GrowthMonth(
            month=month, traffic=factors[month] @ means_rps / means_rps.sum(), gpu_count=count
        )
        if count is None:
            entry.problem = problem
        else:
            entry.gpus_to_buy, bought = max(0, count - bought), max(bought, count)
            entry.cost_per_hour = count * rules.prices[gpu_type] if rules.prices else None
        plan.growth.append(entry)
    place = {name: at for at, name in enumerate(rates)}
    outgrown = [
        factors[:, [place[w.name] for w in pool.workloads]].max(axis=1) * (1 + rules.headroom)
        > pool_holds(candidates, fleet, pool, fleet.surviving) * (1 + 1e-6)
        for pool in candidates.pools
    ]
    plan.runs_out = RunsOut(
        rates=rates,
        gpu_count=owned,
        month=next((entry.month for entry in plan.growth if entry.gpus_to_buy), None),
        as_cut_month=next(iter(np.flatnonzero(np.any(outgrown, axis=0)).tolist()), None),
    )


def _counts(plan: Plan, candidates: Candidates, factors: Floats) -> tuple[list[int], str | None]:
    """By month, up to the first that has no fleet, and why it has none."""
    problem, scenario, why = candidates.problem, candidates.problem.scenario, None
    found = [] if plan.rules.gpu_budget else [plan.gpu_count]
    for own in factors[len(found) :]:
        workloads = tuple(w.scaled(float(f)) for w, f in zip(scenario.workloads, own, strict=True))
        grown = problem._replace(scenario=scenario.model_copy(update={"workloads": workloads}))
        try:
            found.append(len(resized(candidates, grown)))
        except (NoPlan, BadInput) as error:
            why = str(error)
            break
    # The solver stops near the best fleet, and one for more traffic also holds less. Month 0 stays as it is.
    known, counts = factors[: len(found)], np.array(found)
    least = (counts[(known >= own).all(axis=1)].min() for own in known)
    return [int(max(n, found[0] * (own >= known[0]).all())) for n, own in zip(least, known, strict=True)], why
