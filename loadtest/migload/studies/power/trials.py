"""One run at one power setting, of a scenario's traffic or of a training job."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from statistics import fmean

import numpy as np

from migload.common.errors import CannotMeasure
from migload.common.files import numbered_folder
from migload.common.progress import step
from migload.common.units import format_seconds
from migload.common.warning_codes import Warned, WarningCode
from migload.common.wording import number
from migload.load.schedules.schedule import run_length_s
from migload.results.folder import Run
from migload.results.summary import Summary, Verdict, deciding_bound
from migload.run.options import RunOptions
from migload.run.testbed import open_testbed
from migload.run.training import WARM_UP_STEPS, Trainer, training_spec
from migload.scenario.layout import Neighbour
from migload.scenario.schema import Scenario
from migload.scenario.slo import precedence
from migload.serving.slices import plan_slices, reserve_slices
from migload.studies.backlog import overload
from migload.studies.digest import is_steady
from migload.studies.patience import Patience
from migload.studies.power.document import PowerStudy, PowerTrial
from migload.studies.power.sweep import SweepStep
from migload.studies.study import Study
from migload.telemetry.power.meter import PowerMeter

Measure = Callable[[SweepStep], PowerTrial]
"""Makes one run at the setting that the GPUs have now."""

_HOT = "The GPU was throttled by heat in some runs, which blurs the comparison. Check its cooling."


@contextmanager
def serving_trials(
    study: Study[PowerStudy], scenario: Scenario, layout: str | None, options: RunOptions
) -> Iterator[Measure]:
    """The scenario's warm-up is the time that the GPU gets to settle, under load, after each change."""
    with open_testbed(scenario, layout, study.folder / "logs", options) as testbed:

        def measure(visit: SweepStep) -> PowerTrial:
            # The runs of a round get the same arrivals, so that they differ by their setting alone.
            same_traffic = scenario.model_copy(update={"seed": scenario.seed + visit.round - 1})
            folder = numbered_folder(study.folder / "trials", str(visit.setting).replace(" ", ""))
            patience = Patience(testbed, scenario)
            run = testbed.measure(same_traffic, folder, guard=patience.guard)
            patience.settle(run.records())
            _require_alone(WarningCode.SHARED_GPU in run.summary.warning_codes, visit)
            hot = WarningCode.THERMAL_THROTTLE in run.summary.warning_codes
            study.warn(*run.manifest.warnings, *([_HOT] if hot else []))
            return _trial_of(run, visit, str(folder.relative_to(study.folder)))

        yield measure


@contextmanager
def training_trials(
    study: Study[PowerStudy], scenario: Scenario, layout: str | None, job: Neighbour, *, yes: bool
) -> Iterator[Measure]:
    """Every slice of the layout trains a copy of the job, without a pause from the first run to the last."""
    spec, logs = training_spec(scenario, job.train), study.folder / "logs"
    with reserve_slices(plan_slices(scenario, layout), logs, yes=yes) as held, ExitStack() as stack:
        with step(f"Starting the training of {job.train}"):
            trainers = [stack.enter_context(Trainer(job.train, spec, s, logs)) for s in held.slices]
            for trainer in trainers:
                trainer.train(job.batch, job.length)
            for trainer in trainers:
                trainer.wait_steps(WARM_UP_STEPS)
        meter = stack.enter_context(PowerMeter.open(None, held.gpus, lambda: [t.pid for t in trainers]))

        def measure(visit: SweepStep) -> PowerTrial:
            changed_s = time.monotonic()
            time.sleep(scenario.warmup)
            for trainer in trainers:
                trainer.wait_steps(1, changed_s)
            with meter.window() as window:
                start_s = time.monotonic()
                time.sleep(run_length_s(scenario))
                end_s = time.monotonic()
            noticed = Warned()
            noticed.warn(meter.take_warnings())
            study.warn(*held.warnings, *noticed.warnings)
            _require_alone(WarningCode.SHARED_GPU in noticed.warning_codes, visit)
            if window.mean_w is None:
                raise CannotMeasure(f"The run at {visit.setting} has no power reading.")
            return PowerTrial(
                job=f"{job.train} batch {job.batch}",
                unit="sample",
                **vars(visit),
                duration_s=end_s - start_s,
                energy_j=window.mean_w * (end_s - start_s),
                units=job.batch * sum(_steps_between(trainer, start_s, end_s) for trainer in trainers),
                metrics=_pooled([window.metrics]),
            )

        yield measure


def _require_alone(shared: bool, visit: SweepStep) -> None:
    if shared:
        raise CannotMeasure(
            f"Another process used the GPU in the run at {visit.setting}, so the energy is not this job's. "
            "Stop it, and continue with --resume."
        )


def _steps_between(trainer: Trainer, start_s: float, end_s: float) -> float:
    """The steps at either edge count by the part of them that lies inside."""
    trainer.wait_steps(1, end_s)
    ends_s = trainer.steps()
    first, last = np.interp([start_s, end_s], ends_s, np.arange(len(ends_s)))
    return float(last - first)


def _trial_of(run: Run, visit: SweepStep, folder: str) -> PowerTrial:
    summary = run.summary
    if summary.power is None:
        raise CannotMeasure(f"The run at {visit.setting} has no power reading. {summary.power_absent}")
    latency_ms = {}
    for name, result in summary.workloads.items():
        tail = max(result.bounds, key=lambda b: precedence(b.metric, b.percentile), default=None)
        if (observed_ms := tail.observed_ms if tail else result.latency_ms.p99) is not None:
            latency_ms[name] = observed_ms
    bounds = {f"{name} {b.name}": b.observed_ms for name, w in summary.workloads.items() for b in w.bounds}
    verdict = _verdict(run)
    return PowerTrial(
        job="+".join(workload.name for workload in run.scenario.workloads),
        unit="good request",
        **vars(visit),
        duration_s=summary.duration_s,
        energy_j=summary.power.energy_j,
        units=summary.good,
        verdict=verdict,
        conclusive=summary.conclusive,
        latency_ms=latency_ms,
        bound_ms={name: ms for name, ms in bounds.items() if ms is not None},
        metrics=_pooled(gpu.metrics for gpu in summary.power.gpus.values()),
        missed=_missed(summary) if verdict == "missed" else "",
        folder=folder,
    )


def _verdict(run: Run) -> Verdict:
    """A setting at which a queue keeps growing would miss the SLO in a longer run."""
    summary, scenario = run.summary, run.scenario
    if not summary.complete:
        return "invalid"
    overloaded = overload(scenario.workloads, run.measured(), summary.duration_s, steady=is_steady(scenario))
    unsustained = not run.manifest.faults and any(result.unsustained for result in summary.workloads.values())
    return "missed" if unsustained or (overloaded and summary.verdict == "met") else summary.verdict


def _missed(summary: Summary) -> str:
    for name, result in summary.workloads.items():
        if result.verdict != "missed":
            continue
        if (bound := deciding_bound(result.bounds)) and not bound.met:
            within = f"{bound.shown(bound.attainment)} within {format_seconds(bound.limit_ms / 1000)}"
            return f"the {bound.name} of {name} is {number(bound.observed_ms, 'ms')}, with {within}"
        if not result.queue_growing:
            return f"too many requests to {name} failed"
    return "a queue kept growing"


def _pooled(metrics: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each metric's mean over the GPUs and their instances."""
    values: dict[str, list[float]] = {}
    for name, value in (item for each in metrics for item in each.items()):
        values.setdefault(re.sub(r"^instance\d+_", "", name), []).append(value)
    return {name: fmean(each) for name, each in values.items()}
