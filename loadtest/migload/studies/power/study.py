"""`migload power tune`: from a scenario or a recorded sweep to a folder with the answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from migload.common.errors import BadInput, CannotMeasure, did_you_mean
from migload.common.files import read_document
from migload.common.progress import note, warn
from migload.common.wording import duration, number
from migload.gpu.consent import ask
from migload.gpu.nvml import session
from migload.gpu.partition import preview_partition
from migload.gpu.power_control import power_control
from migload.gpu.spec import PowerSetting
from migload.load.schedules.description import announce_traces
from migload.load.schedules.schedule import run_length_s
from migload.results.folder import MANIFEST_NAME
from migload.results.manifest import Manifest, Origin
from migload.run.endpoints import running_servers
from migload.run.options import RunOptions
from migload.scenario.files import scenario_content
from migload.scenario.layout import Neighbour
from migload.scenario.schema import Scenario
from migload.studies.inputs import Inputs
from migload.studies.power.choice import choose_settings
from migload.studies.power.document import GpuSetting, PowerStudy, PowerTrial
from migload.studies.power.report import KIND
from migload.studies.power.setup import check_tunable, gpus_of
from migload.studies.power.sweep import SweepStep, planned_runs, sweep, usual_settings
from migload.studies.power.table import SWEEP_NAME, read_sweep, write_sweep
from migload.studies.power.trials import Measure, serving_trials, training_trials
from migload.studies.study import Study
from migload.telemetry.power.meter import PowerMeter
from migload.telemetry.tenants import serving_pids


@dataclass(frozen=True)
class Goal:
    """What counts as best, and what it is worth."""

    max_slowdown: float
    price_per_kwh: float

    def __post_init__(self) -> None:
        if not (math.isfinite(self.price_per_kwh) and self.price_per_kwh >= 0):
            raise BadInput(f"--price-per-kwh must be 0 or more, not {self.price_per_kwh:g}.")


@dataclass(frozen=True)
class PowerOptions:
    """How a live sweep runs."""

    settings: Sequence[PowerSetting] = ()
    """By default, a few of the limits and clocks that the GPU allows."""
    rounds: int = 2
    training: Neighbour | None = None
    """Tune this job in place of the scenario's traffic."""
    run: RunOptions = field(default_factory=RunOptions)
    resume: bool = False


class PowerTuning(Study[PowerStudy]):
    """Chooses a setting from runs that have been made."""

    kind = KIND
    trials: list[PowerTrial]

    def update(self) -> None:
        study = self.document
        study.trials = self.trials
        study.jobs = choose_settings(self.trials, study.max_slowdown, study.price_per_kwh)
        if not study.complete:
            # A partial sweep shows its points, but must not look like an answer.
            kept = {"job", "unit", "default", "points", "tracks_power"}
            study.jobs = [type(job)(**job.model_dump(include=kept), best=None) for job in study.jobs]
        if self.trials:
            write_sweep(self.folder / SWEEP_NAME, self.trials)


def recorded_tuning(path: Path, job: str | None, goal: Goal, out: Path | None) -> PowerTuning:
    trials = read_sweep(path)
    if job:
        names = dict.fromkeys(trial.job for trial in trials)
        wanted = set(job.lower().split())
        trials = [trial for trial in trials if wanted <= set(trial.job.lower().split())]
        if not trials:
            words = {word for name in names for word in name.split()}
            unknown = min(wanted - {word.lower() for word in words}, default=job)
            raise BadInput(f"No job in {path} has all the words '{job}'.{did_you_mean(unknown, words)}")
    origins = {trial.origin for trial in trials}
    origin = Origin(kind="measured" if origins == {"measured"} else "imported", device="gpu")
    study = PowerTuning(PowerStudy(origin=origin, made_up="made-up" in origins, **vars(goal)), out)
    # The runs' own reports stay with the sweep that made them.
    study.trials = [replace(trial, folder="") for trial in trials]
    if (path / PowerStudy.FILE).is_file():
        made, document = PowerStudy.read(path), study.document
        document.scenario, document.traffic, document.layout = made.scenario, made.traffic, made.layout
        study.warn(*made.warnings)
    return study


class LivePowerTuning(PowerTuning):
    def __init__(
        self, scenario: Scenario, layout: str | None, how: PowerOptions, goal: Goal, out: Path | None
    ) -> None:
        check_tunable(scenario, how.training)
        super().__init__(PowerStudy(origin=Origin(device="gpu"), **vars(goal)), out, resume=how.resume)
        self._scenario, self._layout, self._how = scenario, scenario.layout_name(layout), how
        self.document.layout = self._layout
        self.inputs = Inputs(scenario, trains=how.training.train if how.training else None)
        self.trials, self._stored = [], list[PowerTrial]()
        with session():
            gpus = [choice.gpu.uuid for choice in gpus_of(scenario, self._layout)[0]]
        self.document.traffic = {} if how.training else announce_traces(scenario)
        content = self.document.scenario = scenario_content(scenario)
        self.document.settings = {
            "layout": content.get("layouts", {}).get(self._layout),
            "GPU": gpus,
            "--train": how.training and how.training.model_dump(mode="json"),
        }

    def is_retry(self, before: PowerStudy, folder: Path) -> bool:
        return not (folder / SWEEP_NAME).is_file()

    def carry_over(self, before: PowerStudy, folder: Path) -> None:
        if not (folder / SWEEP_NAME).is_file():
            return
        if not before.scenario and (first := min(folder.glob(f"trials/*/{MANIFEST_NAME}"), default=None)):
            # Version 0.1 stored the scenario only with each serving run, and the GPU nowhere.
            run = read_document(first, Manifest)
            before.scenario = run.scenario
            layout = run.scenario.get("layouts", {}).get(run.layout)
            before.settings = {"layout": layout, "GPU": self.document.settings["GPU"]}
        if not before.scenario:
            raise BadInput(
                f"{folder} does not record its scenario, so it cannot be resumed. Choose another --out."
            )
        super().carry_over(before, folder)
        self.require_same_inputs(before, folder)
        self._stored, self.document.warnings = read_sweep(folder), before.warnings

    def preview(self) -> list[str]:
        with self.resources:
            plan = self._propose()
            return plan + (preview_partition(self._specs, self._control.uuids) if self._specs else [])

    def prepare(self) -> None:
        plan, control, others = self._propose(), self._control, self._others
        if others:
            ask(plan, yes=self._how.run.yes)
            control.check_idle()
        for setting, wanted in list(others.items()):
            if not control.supports(wanted):
                warn(f"{control} does not support {wanted}, so the sweep leaves it out.")
                del others[setting]
        if not others:
            raise CannotMeasure(
                f"{control} has no setting to try but {self._default}. Check --power-limits and --clocks."
            )
        self._sweep = sweep(
            self._visit, self._default, list(others), self._how.rounds, self.document.max_slowdown
        )
        # The stored runs are replayed now, so that a sweep that took other steps is refused untouched.
        for trial in islice(self._sweep, len(self._stored)):
            self.trials.append(trial)
        if self.trials != self._stored:
            raise BadInput(
                "The stored sweep tried other settings. Restore its --power-limits, --clocks, --repeats "
                "and --max-slowdown, and the GPU's own limit, or choose another --out."
            )

    def measure(self) -> None:
        for trial in self._sweep:
            self.trials.append(trial)
            self.save()
            note(_progress(trial, len(self.trials), planned_runs(len(self._others) + 1, self._how.rounds)))

    def _propose(self) -> list[str]:
        """Lease the GPUs and choose the settings to try. Returns the plan to show the user."""
        scenario = self._scenario
        self.resources.enter_context(session())
        choices, self._specs = gpus_of(scenario, self._layout)
        own_pids = serving_pids(server.url for server in running_servers(scenario))
        control = self._control = self.resources.enter_context(power_control(choices, own_pids))
        with PowerMeter.open(None, control.uuids, tuple) as meter:
            if meter.absent:
                raise CannotMeasure(f"There is no power reading, so there is nothing to tune. {meter.absent}")
        allowed = control.allowed()
        self._default = GpuSetting(power_limit_w=allowed.current_w)
        self._others: dict[GpuSetting, PowerSetting] = {}
        for wanted in self._how.settings or usual_settings(allowed):
            control.check(wanted)
            if wanted.limit_w and allowed.current_w and wanted.limit_w > allowed.current_w:
                raise BadInput(
                    f"{control} is limited to {allowed.current_w:g} W, which may protect its supply, so the "
                    f"sweep will not try {wanted.limit_w:g} W. Leave that out. If the supply allows it, "
                    f"first run: sudo nvidia-smi -i {','.join(control.uuids)} -pl {wanted.limit_w:g}"
                )
            setting = GpuSetting(
                power_limit_w=wanted.limit_w or allowed.current_w, clock_mhz=wanted.clock_mhz
            )
            self._others[setting] = wanted
        self._others.pop(self._default, None)
        runs = planned_runs(len(self._others) + 1, self._how.rounds)
        load_s = runs * (scenario.warmup + run_length_s(scenario))
        return [
            f"On {control}, migload will compare the current {self._default} with:",
            f"  {', '.join(map(str, self._others.values()))}",
            f"That is about {runs} runs, with {duration(load_s)} of load.",
            "Afterwards it restores the limit and leaves the clock unlocked.",
        ]

    def _visit(self, step: SweepStep) -> PowerTrial:
        done = len(self.trials)
        if done < len(self._stored):
            return replace(self._stored[done], **vars(step))
        if self._stored and done == len(self._stored) and step.round == self.trials[-1].round:
            self.warn(
                f"Round {step.round} was resumed, so the GPU's temperature may differ between its runs."
            )
        measure = self._measure_once
        self._control.apply(PowerSetting(step.setting.power_limit_w, step.setting.clock_mhz))
        trial = measure(step)
        # A spreadsheet-safe sweep.csv may spell the job's name differently.
        return replace(trial, job=self.trials[0].job) if self.trials else trial

    @cached_property
    def _measure_once(self) -> Measure:
        """The servers or trainers start at the first run that is not stored."""
        options, where = replace(self._how.run, quiet=True), (self._scenario, self._layout)
        if training := self._how.training:
            return self.resources.enter_context(training_trials(self, *where, training, yes=options.yes))
        return self.resources.enter_context(serving_trials(self, *where, options))


def _progress(trial: PowerTrial, done: int, planned: int) -> str:
    work = f"{number(trial.energy_j / trial.units, 'J')} per" if trial.units else "and had no"
    watts = number(trial.energy_j / trial.duration_s, "W")
    place = f"{done}/{max(done, planned)}" if trial.phase == "sweep" else "confirming"
    verdict = "" if trial.verdict == "none" else f", {trial.verdict}"
    missed = f" ({trial.missed})" if trial.missed else ""
    return f"[{place}] {trial.setting}: drew {watts}, {work} {trial.unit}{verdict}{missed}"
