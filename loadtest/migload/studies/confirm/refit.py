"""After a miss: which models to blame, and another plan from their corrected times."""

import math
from collections.abc import Mapping, Sequence

from migload.common.wording import listing
from migload.planning.assumptions import sped_up
from migload.planning.checking.blame import blamed_steps
from migload.planning.checking.live import measured_slowdowns
from migload.planning.plan import NoPlan, Plan
from migload.planning.stored import Order, WholePlan
from migload.profiles.curves import Profile
from migload.profiles.rows import ProfileRow
from migload.results.folder import Run

# A model that missed is taken to be at least this much slower, and again until its slices change.
_LEAST_SLOWDOWN = 1.15
_MOST_STEPS = 6


def blamed_models(run: Run, plan: Plan) -> set[str]:
    """The models that missed or fell behind. With no SLO, a miss is over 1% of requests failing."""
    results = run.summary.workloads
    judged = run.summary.verdict != "invalid"
    names = {
        name
        for name, result in results.items()
        if result.unsustained
        or (judged and result.verdict == "missed")
        or (judged and result.verdict == "none" and result.ok < 0.99 * result.scheduled)
    }
    if chained := {name for name in names if results[name].chain and results[name].verdict == "missed"}:
        steps = blamed_steps(run.measured(), run.scenario.workloads, plan.chains)
        names = names - chained | (steps or chained)
    return {results[name].model for name in names}


def replan(order: Order, tried: WholePlan, runs: Sequence[Run], missed: set[str]) -> WholePlan:
    """Models that held are corrected too, where they were slower than their profile."""
    slowdowns = dict(tried.plan.slowdowns)
    measured = measured_slowdowns(Profile(tried.rows), tried.plan, runs)
    for model in sorted({*missed, *measured}):
        factor = max(measured.get(model, 0), _LEAST_SLOWDOWN * (model in missed))
        if factor >= _LEAST_SLOWDOWN:
            slowdowns[model] = factor * slowdowns.get(model, 1)
    for _ in range(_MOST_STEPS):
        plan = (whole := order.fill(slowed(order.profile, slowdowns))).plan
        unchanged = [model for model in sorted(missed) if _slices(plan, model) == _slices(tried.plan, model)]
        if not unchanged or not plan.fits:
            plan.live_runs, plan.slowdowns = tried.plan.live_runs, slowdowns
            return whole
        for model in unchanged:
            # Half of the way, in logarithms, to where its spare capacity would be gone.
            spare = plan.models[model].capacity_rps / plan.models[model].rate
            slowdowns[model] *= max(_LEAST_SLOWDOWN, math.sqrt(spare / (1 + plan.rules.headroom)))
    raise NoPlan(
        f"Batch times do not explain why {listing(unchanged)} missed. See where the time went in the "
        "run's report."
    )


def _slices(plan: Plan, model: str) -> list[tuple[str, str]]:
    return sorted(
        (gpu.type, entry.slice) for gpu in plan.gpus for entry in gpu.slices if entry.model == model
    )


def slowed(profile: Profile, slowdowns: Mapping[str, float]) -> Profile:
    """What was wrong with a model's times on one slice is taken to be wrong on the others too."""

    def corrected(row: ProfileRow) -> ProfileRow:
        if not (factor := slowdowns.get(row.model)):
            return row
        note = f"{row.note} Multiplied by {factor:.3g} after a live run missed its SLO.".strip()
        return sped_up(row, 1 / factor).model_copy(update={"note": note})

    return Profile(map(corrected, profile.rows), profile.name)
