"""`migload compare`: the same traffic on each layout, then a ranking."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from migload.common.errors import BadInput, MigloadError
from migload.common.files import write_atomically
from migload.common.progress import note, warn
from migload.common.wording import duration, plural
from migload.gpu.consent import ask
from migload.gpu.mode import MigStaysOn
from migload.load.schedules.schedule import run_length_s
from migload.report.layouts import layout_notation
from migload.results.verdict import how_sure, worst
from migload.scenario.files import dump_scenario
from migload.scenario.layout import Layout
from migload.scenario.schema import Scenario
from migload.serving.slices import SlicePlan
from migload.studies.capacity.document import gpu_count, size
from migload.studies.capacity.interference import check_has_neighbours, interference, run_alone, run_untrained
from migload.studies.capacity.options import (
    SearchOptions,
    check_own_rate_allowed,
    on_long_answers,
    search_limits,
)
from migload.studies.capacity.search import Limits, OngoingSearch
from migload.studies.compare.answer import comparison_answer, comparison_warnings
from migload.studies.compare.document import Comparison, LayoutResult
from migload.studies.compare.ranking import pooled_capacity, pooled_points, rank
from migload.studies.compare.report import KIND
from migload.studies.compare.tuning_trials import LIVE_CANDIDATES, challenge_s, tune_layout, tuning_limits
from migload.studies.compare.turns import TURN_IN_CHANGES, share_after, there_and_back
from migload.studies.mig_mode import check_switch, on_full_slice, switched_gpus
from migload.studies.runner import TrialRunner, TrialStudy
from migload.studies.trial import Trial

_USUAL_TIME_S = 120.0
_SIMULATED_REQUESTS = 100_000
_SIMULATED_PRECISION = 0.03
# For the estimate: to partition, start and stop the servers once.
_START_S = 10.0


@dataclass
class _Entry:
    name: str
    on_gpu: bool = False
    error: MigloadError | None = None
    substitution: str | None = None
    runners: list[TrialRunner] = field(default_factory=list)
    """One for each repeat so far."""
    search: OngoingSearch | None = None
    """That of the present repeat, between two turns."""
    finished: int = 0
    """How many repeats have had their whole search."""
    untrained: list[Trial] = field(default_factory=list)
    result: LayoutResult | None = None


class LayoutComparison(TrialStudy[Comparison]):
    kind = KIND

    def __init__(self, scenario: Scenario, out: Path | None, options: SearchOptions) -> None:
        self._options, self._limits = options, _limits(scenario, options)
        check_own_rate_allowed(self._limits)
        if options.interference:
            check_has_neighbours(scenario)
        document = Comparison(base_rps=self._limits.base_rps, tuned=options.tune)
        super().__init__(document, scenario, options.run, out, resume=options.resume, profile=options.profile)
        self._entries = [_Entry(name) for name in scenario.layouts]
        for entry in self._entries:
            with _dropped_on_error(entry):
                entry.on_gpu = self.check_layout(entry.name)
                if entry.on_gpu:
                    self._or_on_full_slice(entry, partial(check_switch, self._plan(entry)), again=False)
        if not self._remaining() and (error := self._entries[0].error):
            raise error
        document.layouts = [self._result(entry) for entry in self._entries]
        if not options.profile:
            note(_estimate(scenario, len(self._remaining()), self._limits, options))

    def preview(self) -> list[str]:
        return self.preview_layouts([entry.name for entry in self._remaining()])

    def prepare(self) -> None:
        """Ask once for all layouts, so that nobody has to wait for the next question."""
        layouts, devices = self.scenario.layouts, ", ".join(map(str, self.scenario.devices))
        if lines := [f"  {e.name}: {layout_notation(layouts[e.name])}" for e in self._entries if e.on_gpu]:
            gpus = f"GPU {devices}" if devices else "the GPU"
            intro = f"The study applies each of these layouts to {gpus} in turn, and restores it at the end:"
            ask([intro, *lines], yes=self.run_options.yes)
            self.run_options = replace(self.run_options, yes=True)

    def measure(self) -> None:
        if self.profile:
            note(f"Simulating {plural(len(self._entries), 'layout')} ...")
        for entry in self._in_order(self._remaining()) if self._options.tune else ():
            with self._turn(entry, "tuning"):
                self._or_on_full_slice(entry, partial(self._tune, entry))
        for repeat in range(self._options.repeats):
            self._repeat(repeat)
        if all(isinstance(entry.error, BadInput) for entry in self._entries):
            raise BadInput(str(self._entries[0].error))

    def update(self) -> None:
        for entry in self._entries:
            entry.result = entry.result or self._result(entry)
        study = self.document
        study.layouts = rank([entry.result for entry in self._entries if entry.result])
        study.origin = next((layout.origin for layout in study.layouts if layout.origin), study.origin)
        study.warnings = comparison_warnings(study)
        study.answer = comparison_answer(study)
        if study.tuned and study.complete:
            best_first = {r.name: self.scenario.layouts[r.name] for r in study.layouts if r.rank}
            tuned = self.scenario.model_copy(update={"layouts": best_first})
            write_atomically(self.folder / "tuned.yaml", dump_scenario(tuned))

    def _remaining(self) -> list[_Entry]:
        return [entry for entry in self._entries if not entry.error]

    def _plan(self, entry: _Entry) -> SlicePlan:
        factory = self.run_options.server_factory(self.scenario, entry.name)
        return factory.plan_slices(self.scenario, entry.name)

    def _in_order(self, entries: list[_Entry]) -> list[_Entry]:
        """Those that suit the present MIG mode come first, so that a pass changes it at most once."""
        return sorted(entries, key=lambda entry: entry.on_gpu and len(switched_gpus(self._plan(entry))))

    def _or_on_full_slice(self, entry: _Entry, work: Callable[[], None], *, again: bool = True) -> None:
        """Do `work`. If MIG cannot be turned off for it, the layout moves to the full-size slice."""
        try:
            work()
        except MigStaysOn as refusal:
            layout, entry.substitution = on_full_slice(self.scenario.layouts[entry.name], refusal)
            warn(f"MIG cannot be turned off, so the layout '{entry.name}' runs on the full-size slice.")
            self._replace_layout(entry, layout)
            # Earlier repeats had the whole GPU, and must not be pooled with these.
            entry.runners, entry.search, entry.result = [], None, None
            if again:
                work()

    def _replace_layout(self, entry: _Entry, layout: Layout) -> None:
        layouts = self.scenario.layouts | {entry.name: layout}
        self.scenario = self.scenario.model_copy(update={"layouts": layouts})

    def _tune(self, entry: _Entry) -> None:
        self._replace_layout(entry, tune_layout(self, entry.name, self._limits))

    @contextmanager
    def _turn(self, entry: _Entry, task: str) -> Iterator[None]:
        if not self.profile:
            note(f"Layout {entry.name}: {task}")
        try:
            with _dropped_on_error(entry):
                yield
        finally:
            entry.result = None
        self.save()

    def _repeat(self, repeat: int) -> None:
        repeats = self._options.repeats
        entries = self._in_order(self._remaining()[:: -1 if repeat % 2 else 1])
        for entry, passes in there_and_back(entries, lambda e: not e.error and e.finished <= repeat):
            with self._turn(entry, f"repeat {repeat + 1} of {repeats}" if repeats > 1 else "measuring"):
                self._or_on_full_slice(entry, partial(self._measure, entry, repeat, passes))

    def _measure(self, entry: _Entry, repeat: int, passes: int) -> None:
        visit = entry.runners[-1].visit() if entry.search else self.runner(self.scenario, entry.name, repeat)
        with visit as runner:
            search = entry.search = entry.search or self._begin(entry, runner)
            mirrored = self._options.repeats % 2 == 0
            share = share_after(passes, search.limits.budget_s, self._change_s(), mirrored=mirrored)
            search.go_on(runner.at, share)
            if search.over:
                entry.search, entry.finished = None, repeat + 1
        if search.over and self._options.interference and not repeat:
            entry.untrained = run_untrained(self, entry.name)

    def _change_s(self) -> float:
        """The dearest change of layout so far. A simulation has no drift, so no change is worth its while."""
        starts_s = (runner.start_s for entry in self._entries for runner in entry.runners)
        return math.inf if self.profile else max(starts_s)

    def _begin(self, entry: _Entry, runner: TrialRunner) -> OngoingSearch:
        earlier = entry.result.capacity if entry.result and runner.repeat else None
        entry.runners.append(runner)
        known = [runner.as_written()]
        if self._options.interference and not runner.repeat:
            run_alone(runner)
        if earlier and earlier.scale:
            return OngoingSearch(replace(self._limits, start=earlier.scale, stride=1.15))
        return OngoingSearch(self._limits, known)

    def _result(self, entry: _Entry) -> LayoutResult:
        runners = [runner for runner in entry.runners if runner.trials]
        result = LayoutResult(
            name=entry.name,
            layout=self.scenario.layouts[entry.name].model_dump(mode="json", exclude_defaults=True),
            verdict="failed" if entry.error else "pending",
            reason=str(entry.error) if entry.error else None,
            substitution=entry.substitution,
        )
        result.trials = [trial for runner in runners for trial in runner.trials] + entry.untrained
        if runners and not entry.error:
            result.origin, result.endpoints = runners[0].origin, runners[0].endpoints
            result.gpus = gpu_count(result.endpoints)
            repeats = [[trial for trial in runner.trials if trial.is_evidence] for runner in runners]
            result.capacity = pooled_capacity(repeats, self._limits)
            if result.capacity.limit == "time" and entry.finished < self._options.repeats:
                result.capacity.limit = "stopped"
            result.capacity_rps = result.capacity.rps
            result.sizing = size(
                result.capacity, result.gpus, self._options.target_rps, self._options.price_per_hour
            )
            result.interference = interference(result.trials)
            _add_own_rate(result, [trial for trial in result.trials if trial.purpose == "reference"])
        return result


@contextmanager
def _dropped_on_error(entry: _Entry) -> Iterator[None]:
    try:
        yield
    except MigloadError as error:
        entry.error = error
        warn(f"the layout '{entry.name}' is left out: {error}")


def _add_own_rate(result: LayoutResult, references: Sequence[Trial]) -> None:
    result.workloads = pooled_points(references)
    verdicts = [point.verdict for point in result.workloads.values()]
    result.slos_met = verdicts.count("met")
    result.verdict = verdict = worst([*verdicts, "met"])
    deciding = [(point.conclusive, None) for point in result.workloads.values() if point.verdict == verdict]
    result.conclusive = how_sure(verdict, deciding)[0]
    valid = [trial for trial in references if not trial.invalid]
    if joules := [trial.j_per_good_request for trial in valid if trial.j_per_good_request]:
        result.j_per_good_request, result.j_range = sum(joules) / len(joules), (min(joules), max(joules))
        if per_token := [trial.j_per_output_token for trial in valid if trial.j_per_output_token]:
            result.j_per_output_token = sum(per_token) / len(per_token)
    else:
        result.power_absent = references[0].power_absent or (
            "No request was good." if valid else "No run was valid."
        )


def _limits(scenario: Scenario, options: SearchOptions) -> Limits:
    limits = search_limits(scenario, options, _USUAL_TIME_S)
    if not options.profile:
        return limits
    # Simulated time costs only its requests, so light traffic gets more of it.
    budget_s = (
        limits.budget_s if options.max_time_s else max(limits.budget_s, _SIMULATED_REQUESTS / limits.base_rps)
    )
    return replace(limits, budget_s=budget_s, precision=_SIMULATED_PRECISION)


def _estimate(scenario: Scenario, layouts: int, limits: Limits, options: SearchOptions) -> str:
    run_s = scenario.warmup + run_length_s(scenario)
    # About half of the turns follow a change of layout that one visit would not need.
    changes_s = _START_S + (layouts > 1) * limits.budget_s / TURN_IN_CHANGES / 2
    each_s = options.repeats * (changes_s + run_s + limits.budget_s)
    each_s += options.interference * len(scenario.workloads) * run_s
    # About one candidate in four passes its first trial and gets a search.
    searches_s = (1 + LIVE_CANDIDATES / 4) * tuning_limits(limits).budget_s
    each_s += options.tune * (
        searches_s + LIVE_CANDIDATES * (_START_S + scenario.warmup + challenge_s(limits))
    )
    resumed = ", less the trials already done" if options.resume else ""
    total = duration(60 * math.ceil(layouts * each_s / 60)) + on_long_answers(scenario, options)
    return f"Comparing {plural(layouts, 'layout')} takes up to about {total}{resumed}."
