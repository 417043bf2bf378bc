"""What its neighbours cost a workload: the same schedule, alone and then in company."""

from collections.abc import Sequence
from typing import Any

from migload.common.errors import BadInput
from migload.scenario.layout import Layout
from migload.scenario.schema import Scenario
from migload.studies.capacity.contrast import contrast
from migload.studies.capacity.document import Interference
from migload.studies.runner import TrialRunner, TrialStudy
from migload.studies.trial import Trial, WorkloadPoint


def check_has_neighbours(scenario: Scenario) -> None:
    if len(scenario.workloads) == 1 and all(_quiet(layout) == layout for layout in scenario.layouts.values()):
        raise BadInput("--interference needs neighbours: a second workload, or a slice's 'neighbour'.")


def run_alone(runner: TrialRunner) -> list[Trial]:
    """Each workload by itself. It gives nothing where training jobs run, which `run_untrained` is for."""
    if runner.layout and _quiet(layout := runner.scenario.layouts[runner.layout]) != layout:
        return []
    return [runner.as_written(alone=workload.name) for workload in runner.scenario.workloads]


def run_untrained(study: TrialStudy[Any], name: str | None) -> list[Trial]:
    """Each workload by itself, on a layout brought up again without its training jobs, if it has any."""
    scenario = study.scenario
    if not name or (quiet := _quiet(scenario.layouts[name])) == scenario.layouts[name]:
        return []
    with study.runner(scenario.model_copy(update={"layouts": {name: quiet}}), name) as runner:
        return run_alone(runner)


def interference(trials: Sequence[Trial]) -> list[Interference]:
    trials = [trial for trial in trials if not trial.invalid]
    together = next((trial.workloads for trial in trials if trial.purpose == "reference"), {})
    alone = {name: point for t in trials if t.purpose == "alone" for name, point in t.workloads.items()}
    return [_cost(name, point, together[name]) for name, point in alone.items() if name in together]


def _cost(workload: str, alone: WorkloadPoint, together: WorkloadPoint) -> Interference:
    return Interference(
        workload=workload,
        alone=alone,
        together=together,
        p99_ratio=together.p99_ms / alone.p99_ms if together.p99_ms and alone.p99_ms else None,
        beyond_noise=contrast(alone, together).worse,
    )


def _quiet(layout: Layout) -> Layout:
    return layout.with_slices(lambda specs: (spec.model_copy(update={"neighbour": None}) for spec in specs))
