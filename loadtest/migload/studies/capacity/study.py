"""`migload capacity`: the highest rate of one traffic mix that one set of servers handles within its SLOs."""

from dataclasses import replace
from pathlib import Path

from migload.common.progress import note
from migload.common.wording import duration, listing, plural
from migload.gpu.consent import ask
from migload.load.schedules.schedule import run_length_s
from migload.scenario.schema import Scenario
from migload.studies.capacity.answer import capacity_answer, search_warnings
from migload.studies.capacity.document import Capacity, CapacityStudy, gpu_count, size
from migload.studies.capacity.interference import check_has_neighbours, interference, run_alone, run_untrained
from migload.studies.capacity.options import (
    SearchOptions,
    check_own_rate_allowed,
    on_long_answers,
    search_limits,
)
from migload.studies.capacity.report import KIND
from migload.studies.capacity.search import conclude, search
from migload.studies.digest import base_rates, is_steady
from migload.studies.runner import TrialRunner, TrialStudy
from migload.studies.trial import Step

_USUAL_TIME_S = 180.0
_USUAL_STEP_S = 10.0
# Kept back from --max-time, for connecting and for the report.
_RESERVE_S = 5.0


class CapacitySearch(TrialStudy[CapacityStudy]):
    kind = KIND

    def __init__(
        self, scenario: Scenario, layout: str | None, out: Path | None, options: SearchOptions
    ) -> None:
        self._layout, self._options = scenario.layout_name(layout), options
        limits = search_limits(scenario, options, _USUAL_TIME_S)
        if options.interference:
            check_has_neighbours(scenario)
            check_own_rate_allowed(limits)
        document = CapacityStudy(base_rps=limits.base_rps, layout=self._layout, rates=list(options.rates))
        super().__init__(document, scenario, options.run, out, resume=options.resume)
        self.check_layout(self._layout)
        self._budget_s, self._searched = limits.budget_s, False
        self._limits = replace(limits, budget_s=limits.budget_s - min(_RESERVE_S, 0.15 * limits.budget_s))

    def preview(self) -> list[str]:
        return self._overload_notice() or self.preview_layouts([self._layout])

    def _overload_notice(self) -> list[str]:
        """For servers that others may depend on, unless the user has named the most that they may be sent."""
        if not self.scenario.endpoints or self._options.max_rps or self._options.rates:
            return []
        servers = listing([endpoint.url for endpoint in self.scenario.endpoints])
        return [f"This overloads {servers} on purpose. Other clients' requests will be slow, or fail."]

    def prepare(self) -> None:
        scenario = self.scenario
        if notice := self._overload_notice():
            refusal = (
                "Overloading a server that migload did not start needs your consent. Add --yes, "
                "or give the most that it may be sent with --max-rate."
            )
            ask(notice, yes=self.run_options.yes, refusal=refusal)
        if rates := self._options.rates:
            note(f"Measuring {plural(len(rates), 'rate')} for {duration(self._step_s())} each.")
            return
        runs = (len(scenario.workloads) + 1) * self._options.interference
        extra_s = runs * (scenario.warmup + run_length_s(scenario))
        longest = duration(self._budget_s + extra_s) + on_long_answers(scenario, self._options)
        note(f"Searching for at most {longest}.")

    def measure(self) -> None:
        with self.runner(self.scenario, self._layout) as runner:
            known = []
            if self._options.interference:
                run_alone(runner)
                known.append(runner.as_written())
            for rps in self._options.rates:
                runner.at(Step(rps / self._limits.base_rps, self._step_s()), "sweep")
            if not self._options.rates:
                search(runner.at, self._limits, known)
            self._searched = True
        if self._options.interference:
            run_untrained(self, self._layout)

    def _step_s(self) -> float:
        if not is_steady(self.scenario):
            return run_length_s(self.scenario)
        return self.scenario.duration or max(_USUAL_STEP_S, self._limits.shortest_s)

    def after_trial(self, runner: TrialRunner) -> None:
        self.document.trials.append(runner.trials[-1])
        self.document.origin, self.document.endpoints = runner.origin, runner.endpoints
        self.save()

    def update(self) -> None:
        study, options = self.document, self._options
        evidence = [trial for trial in study.trials if trial.is_evidence]
        found = conclude(evidence, self._limits) if evidence and evidence[0].checks else Capacity()
        if found.limit == "time" and not self._searched:
            found.limit = "stopped"
        elif found.limit == "time" and options.rates:
            found.limit = "max-rate"
        for name, value in found:
            setattr(study, name, value)
        rates = base_rates(self.scenario)
        study.workload_rps = {name: rps * found.scale for name, rps in rates.items() if found.scale}
        study.sizing = size(found, gpu_count(study.endpoints), options.target_rps, options.price_per_hour)
        study.interference = interference(study.trials)
        study.warnings = search_warnings(found, evidence, on_range=study.complete)
        study.answer = capacity_answer(study)
