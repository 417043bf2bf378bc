"""The trials that judge the tuner's candidates."""

from dataclasses import replace
from typing import Any

from migload.common.errors import MigloadError
from migload.common.progress import note
from migload.report.layouts import layout_notation
from migload.scenario.layout import Layout
from migload.scenario.schema import Scenario
from migload.studies.capacity.document import Capacity
from migload.studies.capacity.search import Limits, search
from migload.studies.compare.tuning import Score, Tuner, compact
from migload.studies.digest import base_rates
from migload.studies.runner import TrialRunner, TrialStudy
from migload.studies.trial import Step, Trial

LIVE_CANDIDATES = 20
_SIMULATED_CANDIDATES = 40
# A smaller gain is as likely to be the luck of a short search.
_GAIN = 1.05
# An invalid trial is no loss, so the candidate gets another.
_TRIES = 2


def tuning_limits(limits: Limits) -> Limits:
    return replace(limits, budget_s=max(limits.budget_s / 2, 4 * limits.shortest_s))


def challenge_s(limits: Limits) -> float:
    return limits.shortest_s * 3


def tune_layout(study: TrialStudy[Any], name: str, limits: Limits) -> Layout:
    """Most candidates cost one trial, just above the best capacity so far. Those that pass get a search."""
    scenario = study.scenario
    layout, limits = scenario.layouts[name], tuning_limits(limits)
    if layout.mig_parted:
        return layout
    with study.runner(scenario, name) as runner:
        found = _search(runner, limits)
    if found.limit not in ("slo", "no-rate"):
        return layout

    def judge(candidate: Layout, best: Score) -> Score | None:
        candidate = compact(candidate)
        scale = min(float(f"{best.scale * _GAIN or limits.start / 4:.4g}"), limits.max_scale)
        if not study.profile:
            note(f"Trying {layout_notation(candidate, settings=True)}")
        try:
            with study.runner(scenario.model_copy(update={"layouts": {name: candidate}}), name) as runner:
                challenges = (runner.at(Step(scale, challenge_s(limits)), "tuning") for _ in range(_TRIES))
                if not next((trial.passed for trial in challenges if not trial.invalid), False):
                    return None
                score = _score(_search(runner, replace(limits, stride=1.25)), scenario)
        except MigloadError as error:
            if not study.profile:
                note(f"  passed over: {error}")
            return None
        return score if score.scale >= scale else None

    bounds_s = [bound.limit_s for w in scenario.workloads for bound in w.bounds]
    most = _SIMULATED_CANDIDATES if study.profile else LIVE_CANDIDATES
    tuner = Tuner(layout, _score(found, scenario), judge, most, scenario.uses_setting)
    return tuner.tune(
        _demand(scenario, min(runner.trials, key=lambda t: (t.invalid, t.scale))), min(bounds_s, default=0)
    )


def _search(runner: TrialRunner, limits: Limits) -> Capacity:
    return search(lambda step: runner.at(step, "tuning"), limits, runner.trials)


def _score(found: Capacity, scenario: Scenario) -> Score:
    return Score(
        found.scale or 0, next((w.model for w in scenario.workloads if w.name == found.workload), None)
    )


def _demand(scenario: Scenario, light: Trial) -> dict[str, float]:
    """Each model's rate times its time on the slice, or failing that its latency, under a light load."""
    demand = dict.fromkeys(scenario.model_names, 0.0)
    for workload, rps in zip(scenario.workloads, base_rates(scenario).values(), strict=True):
        point = light.workloads[workload.name]
        demand[workload.model] += rps * (
            (point.time_split and point.time_split.compute_ms) or point.p50_ms or 1
        )
    return demand
