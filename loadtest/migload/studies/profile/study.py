"""`migload profile run`: measure each point of a sweep, and keep the profile up to date as it goes."""

import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from migload.common.errors import BadInput, MigloadError
from migload.common.extras import PLANNING, require
from migload.common.files import PROFILE_FILE
from migload.common.progress import note
from migload.common.wording import duration, listing, plural
from migload.gpu.consent import ask
from migload.models.fingerprint import model_hashes
from migload.profiles.curves import check_measured
from migload.profiles.report import describe_point, outcome
from migload.profiles.rows import CPU, ProfileRow, write_profile
from migload.run.options import RunOptions
from migload.run.provenance import host, versions
from migload.run.training import training_spec
from migload.scenario.chains import with_load
from migload.scenario.files import scenario_content
from migload.scenario.layout import SliceSpec
from migload.scenario.schema import Scenario
from migload.serving.commands import own_launcher
from migload.serving.emulation import Emulation
from migload.serving.factory import ServerFactory
from migload.serving.fleet import FleetOptions, check_servers
from migload.serving.launchers import Launcher
from migload.serving.slices import SlicePlan
from migload.studies.inputs import Inputs
from migload.studies.mig_mode import check_switch, switched_gpus
from migload.studies.profile.black_box import BlackBoxProfiler
from migload.studies.profile.document import ProfileStudy
from migload.studies.profile.figures import Figures, failure
from migload.studies.profile.inference import InferenceProfiler, open_inference, unbatched_models
from migload.studies.profile.own_server import open_own_server
from migload.studies.profile.report import KIND
from migload.studies.profile.reserved_slice import LAYOUT, ReservedSlice, reserve_slice
from migload.studies.profile.setup import point_scenario, survey
from migload.studies.profile.sweep import ProfilePoint, ProfileSweep, ProfileTable, points_of, with_own_limit
from migload.studies.profile.token_loads import TokenTraffic
from migload.studies.profile.tokens import TokenProfiler
from migload.studies.profile.training import TrainingProfiler, open_training
from migload.studies.study import Study

Profiler = InferenceProfiler | TrainingProfiler | TokenProfiler | BlackBoxProfiler

# A token server's start and its loads' last answers: on a CPU, and on a GPU, where it compiles its graphs.
_TOKEN_START_S = (15.0, 120.0)
_TOKEN_DURATIONS = 3


class Profiling(Study[ProfileStudy]):
    """Profiles the models of the scenario's workloads."""

    kind = KIND

    def __init__(
        self,
        scenario: Scenario,
        sweep: ProfileSweep,
        out: Path | None,
        options: RunOptions,
        *,
        resume: bool = False,
        gpu_type: str | None = None,
    ) -> None:
        slices, self._changes = survey(scenario, sweep, options.emulate, gpu_type)
        content = scenario_content(scenario)
        settings = {f"model {name}": content.get("models", {}).get(name) for name in scenario.model_names}
        settings["server"] = content.get("server")
        settings["--emulate"] = options.emulate and str(options.emulate.resolve())
        document = ProfileStudy(settings=settings, scenario=content, versions=versions(), hardware=host())
        super().__init__(document, out, resume=resume)
        self.inputs = Inputs(scenario, options.emulate, models=False)
        self._scenario, self._duration_s, self._rounds = scenario, sweep.duration_s, sweep.rounds
        self._options, self._lengths_given = replace(options, quiet=True), bool(sweep.lengths)
        self._points, self._owns = points_of(scenario, sweep, slices), scenario.own_servers
        self._table = ProfileTable(own_limit=with_own_limit(scenario))
        self._traffic = {
            name: TokenTraffic.of(
                [with_load(scenario.workloads, w) for w in scenario.workloads if w.model == name],
                scenario.seed,
            )
            for name in scenario.model_names
            if name in self._owns and self._owns[name].takes_text
        }
        if self._traffic:
            require("Profiling a token server", *PLANNING)
        self._launchers: dict[bool, Launcher | None] = {}
        """By whether the slice is a GPU's."""
        self._started_s = self._expected_s = 0.0
        self._refusals: dict[tuple[str, str], str] = {}
        """By model and task: what is wrong with the input, and so with every further point."""

    def is_retry(self, before: ProfileStudy, folder: Path) -> bool:
        return not before.rows

    def carry_over(self, before: ProfileStudy, folder: Path) -> None:
        """The lists to sweep may change, and so may a model that has no rows yet."""
        study = self.document
        if measured := {f"model {row.model}" for row in before.rows if row.status != "failed"}:
            keys = {*measured, "server", "--emulate"} & study.settings.keys()
            self.require_same(*({key: each.settings.get(key) for key in keys} for each in (before, study)))
            self.require_same_inputs(before, folder)
            check_measured(
                (row for row in before.rows if row.status != "failed"), self._scenario, str(folder)
            )
        study.settings, study.hardware = before.settings | study.settings, before.hardware | study.hardware
        study.warnings, study.power_absent = before.warnings, before.power_absent
        study.token_runs = before.token_runs
        self._table = ProfileTable(before.rows, before.visits, with_own_limit(self._scenario))

    def preview(self) -> list[str]:
        self.check_folder()
        self._check()
        return [self._forecast(), *self._changes]

    def prepare(self) -> None:
        self._check()
        note(self._forecast())
        if self._changes and self._pending():
            ask(self._changes, yes=self._options.yes)
            self._options = replace(self._options, yes=True)
        for on_gpu, (factory, spec) in self._served().items():
            factory.export(self._scenario, [spec])
            if launcher := self._launchers[on_gpu]:
                launcher.fetch()
            if factory.origin == "measured":
                self._leave_out_batches(unbatched_models(self._scenario, spec.models or ()))
        for name in self._owns.keys() & {point.model for point in self._pending()}:
            own_launcher(self._scenario, name).fetch()

    def measure(self) -> None:
        self._started_s = time.monotonic()
        places = _groups(self._pending(), attrgetter("place"))
        switches = {own[0].place: len(switched_gpus(self._plan(own[0]))) for own in places}
        # The slices that suit the present MIG mode come first, so that it changes at most once.
        for count in sorted(set(switches.values())):
            for number in range(1, self._rounds + 1):
                points = [point for point in self._pending(number) if switches[point.place] == count]
                # Going to and fro, a steady change of speed falls on all points alike.
                for own in _groups(points if number % 2 else points[::-1], attrgetter("place")):
                    self._run_on_one_slice(own, number)

    def update(self) -> None:
        study = self.document
        study.rows, study.visits, study.refused = self._table.rows, self._table.visits, bool(self._refusals)
        write_profile(self.folder / PROFILE_FILE, study.rows)

    def _pending(self, rounds: int | None = None) -> list[ProfilePoint]:
        return [point for point in self._points if self._table.rounds_of(point) < (rounds or self._rounds)]

    def _visits_left(self) -> list[ProfilePoint]:
        return [point for number in range(1, self._rounds + 1) for point in self._pending(number)]

    def _forecast(self) -> str:
        pending = self._pending()
        done = f" ({len(self._points) - len(pending):,} are there already)" * (pending != self._points)
        if not pending:
            return "Every point is there already."
        amount = plural(len(pending), "point")
        rounds = f", in {self._rounds} rounds" * (self._rounds > 1)
        return (
            f"Up to {amount} to measure{done}: about {_roughly(self._cost_s(self._visits_left()))}{rounds}."
        )

    def _check(self) -> None:
        """Refuse what is sure to fail."""
        for point in {(p.place, p.model, p.task): p for p in self._pending()}.values():
            if point.task == "training":
                training_spec(self._scenario, point.model)
            check_switch(self._plan(point))
            if isinstance(factory := self._factory(point), Emulation):
                factory.batch_seconds(point.model, point.place.slice, 1, None)
            if point.model in self._owns:
                spec = SliceSpec(slice=point.place.slice, models=(point.model,))
                check_servers(self._scenario, [spec], FleetOptions(), on_gpu=point.place.gpu_type != CPU)
        for on_gpu, (factory, spec) in self._served().items():
            self._launchers[on_gpu] = check_servers(
                self._scenario, [spec], FleetOptions(factory=factory), on_gpu=on_gpu
            )

    def _served(self) -> dict[bool, tuple[ServerFactory, SliceSpec]]:
        """What Triton serves, by whether the slice is a GPU's."""
        served = [p for p in self._pending() if p.task == "inference" and p.model not in self._owns]
        models = tuple(dict.fromkeys(point.model for point in served))
        last = {point.place.gpu_type != CPU: point for point in served}
        return {
            on_gpu: (self._factory(p), SliceSpec(slice=p.place.slice, models=models))
            for on_gpu, p in last.items()
        }

    def _leave_out_batches(self, models: list[str]) -> None:
        wanted = self._points
        self._points = [p for p in wanted if p.batch == 1 or p.task == "training" or p.model not in models]
        if self._points != wanted:
            self.warn(f"Triton cannot batch {listing(models)}, so only batch 1 is measured.")

    def _run_on_one_slice(self, points: list[ProfilePoint], number: int) -> None:
        scenario, plan = self._scenario_of(points[0]), self._plan(points[0])
        with reserve_slice(scenario, plan, self.folder, yes=self._options.yes) as reserved:
            self.document.hardware |= reserved.held.hardware
            try:
                for alike in _groups(points, self._profiler_key):
                    self._run_on_one_profiler(reserved, alike, number)
            finally:
                self.document.power_absent = self._why_no_power(reserved) or self.document.power_absent

    def _run_on_one_profiler(self, reserved: ReservedSlice, points: list[ProfilePoint], number: int) -> None:
        """A profiler that failed may be dead or poisoned, so the next point gets a new one."""
        profiler = None
        with ExitStack() as stack:
            for point in (point for point in points if self._table.rounds_of(point) < number):
                if refusal := self._refusals.get((point.model, point.task)):
                    self._add(point, failure(refusal))
                    continue
                if smaller := self._table.smaller_out_of_memory(point):
                    untried = {"status": "oom", "note": f"Not tried: {smaller} did not fit."}
                    self._add(point._replace(length=point.length or smaller.length), untried)
                    continue
                try:
                    profiler = profiler or self._open_profiler(reserved, point, stack)
                    point = point._replace(length=profiler.length_of(point))
                    if self._lengths_given and point.length is None and point.model not in self._owns:
                        self.warn(f"--length has no effect on '{point.model}': no input has a length to set.")
                    figures = profiler.measure(point)
                    self.warn(*profiler.warnings)
                except MigloadError as error:
                    figures, profiler = failure(str(error)), None
                    stack.close()
                    if isinstance(error, BadInput) and figures["status"] == "failed":
                        self._refusals[point.model, point.task] = str(error)
                self._expected_s += self._cost_s([point])
                self._add(point, figures)

    def _open_profiler(self, reserved: ReservedSlice, point: ProfilePoint, stack: ExitStack) -> Profiler:
        scenario, options = self._scenario_of(point), self._options
        if point.task == "training":
            return stack.enter_context(open_training(scenario, reserved, point))
        if point.model not in self._owns:
            launcher = self._launchers[point.place.gpu_type != CPU]
            return stack.enter_context(
                open_inference(scenario, reserved, launcher, self._factory(point), options)
            )
        bench = stack.enter_context(open_own_server(scenario, reserved, options))
        if traffic := self._traffic.get(point.model):
            return TokenProfiler(bench, traffic, self.document.token_runs)
        return BlackBoxProfiler(bench)

    def _profiler_key(self, point: ProfilePoint) -> object:
        """A training process takes any size. A server has one batch limit, and if emulated one length."""
        if point.model in self._owns and point.model not in self._traffic:
            return point.model
        size = (point.batch, self._options.emulate and point.length) if point.task == "inference" else ()
        return point.model, point.task, point.instances, size

    def _add(self, point: ProfilePoint, figures: Figures) -> None:
        source = f"migload profile run, {time.strftime('%Y-%m-%d %H:%M')}"
        hashes = [] if self._options.emulate else model_hashes(self._scenario, point.model)
        provenance = {"origin": self._options.origin, "source": source, "model_hash": " ".join(hashes)}
        row = ProfileRow(**point.columns | figures | provenance)
        self._table.add(row)
        self.save()
        pending, total = self._visits_left(), len(self._points) * self._rounds
        pace = (time.monotonic() - self._started_s) / self._expected_s if self._expected_s else 1
        left = f" (about {_roughly(pace * self._cost_s(pending))} left)" if pending else ""
        note(f"[{total - len(pending)}/{total}] {describe_point(row)}: {outcome(row)}{left}")
        if row.status == "oom" and point.model in self._owns:
            self.warn(f"{describe_point(row)} is left out. {row.note}")

    def _why_no_power(self, reserved: ReservedSlice) -> str | None:
        if not reserved.held.gpus:
            return "CPU and emulated slices have no power meter, so their power and energy are left empty."
        if reserved.meter.shared:
            return "Power and energy are left empty where other people's work may have been in the readings."
        return reserved.meter.absent and f"Power and energy are left empty. {reserved.meter.absent}"

    def _scenario_of(self, point: ProfilePoint) -> Scenario:
        return point_scenario(self._scenario, point, self._duration_s)

    def _plan(self, point: ProfilePoint) -> SlicePlan:
        return self._factory(point).plan_slices(self._scenario_of(point), LAYOUT)

    def _factory(self, point: ProfilePoint) -> ServerFactory:
        kind = None if point.place.gpu_type == CPU else point.place.gpu_type
        return self._options.server_factory(self._scenario_of(point), LAYOUT, kind)

    def _cost_s(self, points: list[ProfilePoint]) -> float:
        return sum(
            _TOKEN_START_S[point.place.gpu_type != CPU] + _TOKEN_DURATIONS * self._duration_s
            if point.model in self._traffic
            else point.usual_s + self._duration_s
            for point in points
        )


def _groups(points: list[ProfilePoint], key: Callable[[ProfilePoint], object]) -> list[list[ProfilePoint]]:
    return [list(group) for _, group in itertools.groupby(points, key)]


def _roughly(seconds: float) -> str:
    return duration(round(seconds) if seconds < 120 else 60 * round(seconds / 60))
