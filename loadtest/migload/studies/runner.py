"""Running trials on a layout: live, emulated or simulated. A saved trial is never run again."""

import hashlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from migload.common.errors import BadInput, MigloadError
from migload.common.files import content_hash, numbered_folder, read_document, safe_name, write_document
from migload.common.progress import note, warn
from migload.common.units import NS_PER_S
from migload.common.wording import number
from migload.load.schedules.description import announce_traces, trace_warnings
from migload.load.schedules.schedule import arrival_times, on_its_own, run_length_s
from migload.results.manifest import EndpointInfo, Origin
from migload.run.live import Progress
from migload.run.options import RunOptions
from migload.run.testbed import Testbed, open_testbed, preview_testbed
from migload.scenario.chains import steps_to
from migload.scenario.files import scenario_content
from migload.scenario.schema import Scenario
from migload.serving.fleet import FleetOptions, check_servers
from migload.serving.slices import GpuRequest
from migload.studies.digest import digest, is_steady, total_rps
from migload.studies.inputs import Inputs
from migload.studies.kinds import D
from migload.studies.observe import longest_bound_s, lost_cause
from migload.studies.patience import Patience
from migload.studies.seeds import typical_seed
from migload.studies.study import Study
from migload.studies.trial import (
    ANSWERS_IN_A_TRIAL,
    TRIAL_FILE,
    OutOfTime,
    Purpose,
    SavedTrial,
    Step,
    Trial,
    usual_answer_s,
)

if TYPE_CHECKING:
    from migload.profiles.curves import Profile

# Room between the seeds of two trials, for `typical_seed` to choose in.
_SEED_STRIDE = 1000
# Drawing a schedule takes a fixed time too, which too many workloads would multiply.
_MOST_SEEDED_WORKLOADS = 8
_FIRST_LOOK_S = 0.5


class TrialStudy(Study[D]):
    """A study made of trials on a scenario's layouts. With `profile`, they are simulated from that file."""

    def __init__(
        self,
        document: D,
        scenario: Scenario,
        options: RunOptions,
        out: Path | None,
        *,
        resume: bool = False,
        profile: Path | None = None,
    ) -> None:
        super().__init__(document, out, resume=resume)
        paths = {"profile": profile, "emulate": options.emulate}
        if all(paths.values()):
            raise BadInput("--profile simulates the servers, and --emulate starts them. Use only one.")
        document.settings = {key: path and str(path.resolve()) for key, path in paths.items()}
        document.settings["processes"] = options.processes
        document.scenario, document.traffic = scenario_content(scenario), announce_traces(scenario)
        for warning in trace_warnings(scenario, run_length_s(scenario)):
            warn(warning)
        self.scenario, self.run_options, self._profile_path = scenario, replace(options, quiet=True), profile
        self.inputs = None if profile else Inputs(scenario, options.emulate)

    def is_retry(self, before: D, folder: Path) -> bool:
        return not (before.settings.get("profile") or any(folder.glob(f"trials/*/{TRIAL_FILE}")))

    def carry_over(self, before: D, folder: Path) -> None:
        super().carry_over(before, folder)
        if any(folder.glob(f"trials/*/{TRIAL_FILE}")):
            self.require_same_inputs(before, folder)

    @cached_property
    def saved(self) -> dict[str, SavedTrial]:
        """Invalid trials at the end may be what stopped the study. They run again, once that is mended."""
        stored = [
            read_document(file, SavedTrial) for file in sorted(self.folder.glob(f"trials/*/{TRIAL_FILE}"))
        ]
        for saved in stored:
            saved.trial.invalid |= saved.trial.verdict == "invalid"
        while stored and stored[-1].trial.invalid:
            stored.pop()
        return {saved.key: saved for saved in stored}

    @cached_property
    def profile(self) -> "Profile | None":
        if not self._profile_path:
            return None
        from migload.profiles.curves import Profile

        return Profile.of(self.scenario, self._profile_path)

    def check_layout(self, layout: str | None) -> bool:
        """Refuse a layout that is sure to fail. Returns whether it needs a real GPU."""
        if self._profile_path:
            from migload.simulation.refusals import check_simulable

            check_simulable(self.scenario)
            return False
        factory = self.run_options.server_factory(self.scenario, layout)
        if self.scenario.endpoints:
            return False
        plan = factory.plan_slices(self.scenario, layout)
        on_gpu = isinstance(plan, GpuRequest)
        check_servers(self.scenario, plan.specs, FleetOptions(factory=factory), on_gpu=on_gpu)
        return on_gpu

    def preview_layouts(self, layouts: Sequence[str | None]) -> list[str]:
        if self._profile_path:
            raise BadInput("--profile changes no GPU, so it needs no --dry-run. Remove that flag.")
        lines = []
        for layout in layouts if not self.scenario.endpoints else ():
            try:
                changes = preview_testbed(self.scenario, layout, self.run_options)
            except MigloadError as error:
                changes = [f"It cannot run: {error}"]
            lines += [f"Layout {layout}:" if layout else "The default layout:", *changes]
        return lines

    def after_trial(self, runner: "TrialRunner") -> None:
        """Called with each trial, new or saved, as the last of `runner.trials`."""

    @contextmanager
    def runner(self, scenario: Scenario, layout: str | None, repeat: int = 0) -> Iterator["TrialRunner"]:
        with TrialRunner(self, scenario, layout, repeat).visit() as runner:
            yield runner


class TrialRunner:
    """One layout. Its servers start at the first trial that is not already saved, and stay for the visit."""

    def __init__(self, study: TrialStudy[Any], scenario: Scenario, layout: str | None, repeat: int) -> None:
        layouts = {layout: scenario.layouts[layout]} if layout else {}
        self.scenario = scenario.model_copy(update={"layouts": layouts})
        self.layout, self.repeat = layout, repeat
        self.trials: list[Trial] = []
        self.origin = Origin()
        self.endpoints: list[EndpointInfo] = []
        self.start_s = 0.0
        """The longest that it has taken to bring the layout up and warm."""
        self._study, self._stack = study, ExitStack()
        self._testbed: Testbed | None = None
        self._cold = True

    @contextmanager
    def visit(self) -> Iterator["TrialRunner"]:
        self._testbed, self._cold = None, True
        with self._stack:
            yield self

    def as_written(self, alone: str | None = None) -> Trial:
        """The scenario's own run, or that of one of its workloads `alone`."""
        workloads = self.scenario.workloads
        if alone:
            workloads = tuple(on_its_own(workloads, w) for w in workloads if w.name == alone)
        change = {
            "workloads": workloads,
            "duration": run_length_s(self.scenario),
            "seed": self._seed(self.repeat),
        }
        return self._trial("alone" if alone else "reference", 1.0, self.scenario.model_copy(update=change))

    def at(self, step: Step, purpose: Purpose = "search") -> Trial:
        """A step of a search. The same step of the same repeat has the same seed on every layout."""
        pilots_s = 0.0
        while (trial := self._step(step._replace(left_s=step.left_s - pilots_s), purpose)).purpose == "pilot":
            pilots_s += trial.cost_s
        return trial.model_copy(update={"cost_s": trial.cost_s + pilots_s}) if pilots_s else trial

    def _step(self, step: Step, purpose: Purpose) -> Trial:
        answer_s = usual_answer_s(self.trials)
        step = step._replace(duration_s=max(step.duration_s, round(ANSWERS_IN_A_TRIAL * answer_s, 2)))
        place = sum(trial.purpose == purpose for trial in self.trials) + 1
        place += 100 * (self.repeat + 100 * (purpose == "tuning"))
        change = {
            "workloads": self.scenario.scaled(step.scale).workloads,
            "duration": self._length_s(step),
            "warmup": max(0.5, 2 * longest_bound_s(self.scenario.workloads), round(2 * answer_s, 2)),
            "seed": self._seed(place * _SEED_STRIDE),
        }
        return self._trial(purpose, step.scale, self.scenario.model_copy(update=change), step.left_s)

    def _seed(self, offset: int) -> int:
        return (self.scenario.seed + offset) % 2**62 if offset else self.scenario.seed

    def _length_s(self, step: Step) -> float:
        workloads = self.scenario.workloads
        if is_steady(self.scenario):
            cycle_s = max(workload.arrivals.burst_cycle_s for workload in workloads)
            return max(1, math.floor(step.duration_s / cycle_s)) * cycle_s if cycle_s else step.duration_s
        # With `scale: time`, more traffic is the same rows of a trace in less time.
        squeezed = (w for w in workloads if w.arrivals.trace and w.arrivals.trace.scale == "time")
        replayed = any(not (w.rate and self.scenario.duration) for w in squeezed)
        return run_length_s(self.scenario) / (step.scale if replayed else 1)

    def _trial(self, purpose: Purpose, scale: float, scenario: Scenario, left_s: float = math.inf) -> Trial:
        if profile := self._study.profile:
            saved = self._simulated(purpose, scale, scenario, profile)
        else:
            parted = [
                content_hash([each.mig_parted]) for each in scenario.layouts.values() if each.mig_parted
            ]
            identity = json.dumps([purpose, scenario_content(scenario), *parted], sort_keys=True)
            key = hashlib.sha256(identity.encode()).hexdigest()[:20]
            saved = self._study.saved.get(key) or self._live(key, purpose, scale, scenario, left_s)
        self.origin, self.endpoints = saved.origin, saved.endpoints
        self.trials.append(saved.trial)
        self._study.after_trial(self)
        return saved.trial

    def _simulated(
        self, purpose: Purpose, scale: float, scenario: Scenario, profile: "Profile"
    ) -> SavedTrial:
        from migload.simulation.simulate import simulate

        run = simulate(scenario, profile, self.layout, ranged=False)
        summary = run.summary()
        trial = digest(purpose, scale, scenario, summary, run.records, summary.warmup_s + summary.duration_s)
        return SavedTrial(key="", trial=trial, origin=summary.origin, endpoints=run.manifest.endpoints)

    def _live(
        self, key: str, purpose: Purpose, scale: float, scenario: Scenario, left_s: float
    ) -> SavedTrial:
        called_s = time.monotonic()
        testbed = self._testbed = self._testbed or self._open()
        started_s, asked_s = time.monotonic(), scenario.warmup
        if self._cold:
            scenario = scenario.model_copy(update={"warmup": max(scenario.warmup, self.scenario.warmup)})
        if purpose in ("search", "tuning"):
            scenario = _with_typical_seed(scenario)
        planned_s = run_length_s(scenario)
        folder = numbered_folder(
            self._study.folder / "trials", f"{self.layout or 'servers'}-{purpose}-x{scale:.4g}"
        )
        patience = Patience(testbed, scenario, self.trials, max(left_s, scenario.warmup + planned_s))
        try:
            run = testbed.measure(
                scenario, folder, partial(_given_up, purpose, scenario, planned_s), patience.guard
            )
        except OutOfTime:
            note(f"  {number(total_rps(scenario), '/s')}: given up and not counted, as --max-time is spent")
            raise
        records = run.records()
        crashes = _crashes(testbed)
        if self._cold:
            self.start_s = max(self.start_s, time.monotonic() - called_s - run.summary.duration_s)
        self._cold = bool(crashes)
        patience.settle(records)
        trial = digest(purpose, scale, scenario, run.summary, records, time.monotonic() - started_s)
        trial.abandoned = trial.duration_s < 0.99 * planned_s
        trial.folder = str(folder.relative_to(self._study.folder))
        trial.crashes = crashes
        trial.invalid |= bool(run.manifest.faults)
        # It was planned for the answers known so far, and a first one is given the scenario's own warm-up.
        too_short = trial.answer_s > max(asked_s, min(scenario.warmup, planned_s / 2))
        if purpose in ("search", "tuning", "sweep") and trial.passed and too_short:
            trial.purpose = "pilot"
        saved = SavedTrial(key=key, trial=trial, origin=run.manifest.origin, endpoints=run.manifest.endpoints)
        write_document(folder / TRIAL_FILE, saved)
        self._study.saved[key] = saved
        note(f"  {trial}")
        return saved

    def _open(self) -> Testbed:
        logs = (
            self._study.folder / "logs" / f"{time.strftime('%H%M%S')}-{safe_name(self.layout or 'servers')}"
        )
        logs.mkdir(parents=True, exist_ok=True)
        return self._stack.enter_context(
            open_testbed(self.scenario, self.layout, logs, self._study.run_options)
        )


def _given_up(purpose: Purpose, scenario: Scenario, planned_s: float, progress: Progress) -> bool:
    if purpose == "sweep":
        # Its latencies are wanted beyond the SLO too, but not once they would be cut off.
        return progress.oldest_open_s > scenario.timeout / 2
    if progress.elapsed_s < _FIRST_LOOK_S:
        return False
    return lost_cause(
        scenario.workloads, progress.settled(), progress.settled_s / planned_s, progress.oldest_open_s
    )


def _crashes(testbed: Testbed) -> list[str]:
    """Overload can kill a server. The testbed starts it again for the next trial."""
    servers = testbed.servers
    crashes = [f"The server {s.name} died in a trial: {cause}" for s in servers if (cause := s.failure())]
    for crash in crashes:
        warn(crash)
    return crashes


def _with_typical_seed(scenario: Scenario) -> Scenario:
    judged = [
        (steps_to(scenario.workloads, w)[0], w.headline.target) for w in scenario.workloads if w.headline
    ]
    if not is_steady(scenario) or not 0 < len(judged) <= _MOST_SEEDED_WORKLOADS:
        return scenario
    arrivals = partial(arrival_times, warmup_s=scenario.warmup, duration_s=run_length_s(scenario))
    seed = typical_seed(
        lambda seed: [arrivals(workload, seed=seed) for workload, _ in judged],
        [target for _, target in judged],
        scenario.seed,
        round(scenario.warmup * NS_PER_S),
    )
    return scenario.model_copy(update={"seed": seed})
