"""`simulate --peak` and `compare --peak`: each layout at the minutes that a plan would be sized for."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from migload.common.errors import BadInput
from migload.common.files import check_unused
from migload.common.progress import note, step
from migload.load.inputs.lengths import length_warnings
from migload.load.schedules.description import announce_traces, trace_warnings
from migload.planning.checking.given import PRECISION, judge_layout
from migload.planning.demand.minutes import check_windows
from migload.planning.planner import checked_rules
from migload.planning.problem import Problem
from migload.profiles.curves import Profile
from migload.scenario.files import scenario_content
from migload.scenario.limits import timeout_warnings
from migload.scenario.schema import Scenario
from migload.simulation.refusals import check_backend, check_simulable
from migload.simulation.servers import fleet_of
from migload.simulation.simulate import too_long
from migload.simulation.slices import chosen_layout, slices_of
from migload.simulation.warnings import NO_DRIFT, setting_warnings
from migload.studies.capacity.options import SearchOptions
from migload.studies.peak.document import LayoutAtPeak, PeakStudy
from migload.studies.peak.report import KIND
from migload.studies.study import Study


class Peaks(NamedTuple):
    """The flags that ask for a check at the peaks, and choose among them."""

    peak: bool
    leave_out: str | Sequence[str] = ()
    percentile: float | str | None = None

    def asked(self) -> bool:
        if not self.peak and (self.leave_out or self.percentile):
            raise BadInput("--leave-out and --percentile choose among the peaks. Add --peak, or remove them.")
        return self.peak


class PeakCheck(Study[PeakStudy]):
    kind = KIND

    def __init__(
        self,
        scenario: Scenario,
        profile: Path | None,
        names: Sequence[str | None],
        out: Path | None,
        peaks: Peaks,
        gpu_type: str | None = None,
    ) -> None:
        """`names` are those of the layouts, where None is the first."""
        check_unused(out)
        check_simulable(scenario)
        rules = checked_rules(leave_out=peaks.leave_out, percentile=peaks.percentile)
        self._problem, self._gpu_type = Problem(scenario, Profile.of(scenario, profile), [], rules), gpu_type
        self.layouts = {scenario.layout_name(name) or "": chosen_layout(scenario, name) for name in names}
        check_windows(scenario, rules)
        document = PeakStudy(
            scenario=scenario_content(scenario),
            traffic=announce_traces(scenario),
            profile=self._problem.profile.name,
            leave_out=rules.leave_out,
            percentile=rules.percentile,
        )
        super().__init__(document, out)

    def prepare(self) -> None:
        """It is quick, and input that cannot be simulated should leave no folder."""
        study, scenario = self.document, self._problem.scenario
        study.warnings = trace_warnings(scenario, None) + timeout_warnings(scenario)
        study.warnings += [text for workload in scenario.workloads for text in length_warnings(workload)]
        with step("Simulating the peaks"):
            results = list(map(self._judged, self.layouts))
        if all(result.reason for result in results):
            raise BadInput(str(results[0].reason))
        study.warnings = list(dict.fromkeys(study.warnings))
        study.layouts = sorted(results, key=lambda r: (r.verdict != "met", bool(r.reason), -(r.holds or 0)))
        leader = None
        for rank, result in enumerate((result for result in study.layouts if not result.reason), 1):
            tied = leader and leader.verdict == result.verdict
            if not (leader and tied and (leader.holds or 0) <= PRECISION**2 * (result.holds or 0)):
                leader, result.rank = result, rank
            result.rank = leader.rank

    def _judged(self, name: str) -> LayoutAtPeak:
        (scenario, profile, *_), layout, study = self._problem, self.layouts[name], self.document
        result = LayoutAtPeak(name=name, layout=layout.model_dump(mode="json", exclude_defaults=True))
        try:
            slices = slices_of(layout, scenario, profile, self._gpu_type)
            fleet, _ = fleet_of(scenario, profile, slices, emulated=False)
            settings = dict.fromkeys(server.setting for server in fleet.servers)
            check_backend(scenario, rows := [row for setting in settings for row in setting.rows])
            result.models, result.predicted = judge_layout(self._problem, layout, fleet)
        except BadInput as error:
            result.reason = str(error)
            return result
        result.gpus = len({where.gpu for _, where in slices if where.gpu}) or None
        result.holds = 1 + min(model.least_spare for model in result.models.values())
        result.verdict = "met" if result.holds >= 1 else "missed"
        study.profile_origins = sorted({*study.profile_origins, *(row.origin for row in rows)})
        study.warnings += setting_warnings(settings) + [NO_DRIFT] * any(s.doubt.assumed for s in settings)
        return result


def peak_comparison(
    scenario: Scenario, out: Path | None, search: SearchOptions, peaks: Peaks
) -> PeakCheck | None:
    """None unless it was asked for, or a profile is given for traces that are too long to play."""
    if not (search.profile and too_long(scenario)) and not peaks.asked():
        return None
    flags = {
        "--tune": search.tune,
        "--repeats": search.repeats > 1,
        "--max-time": search.max_time_s,
        "--max-rate": search.max_rps,
        "--target-rate": search.target_rps,
        "--price": search.price_per_hour,
        "--interference": search.interference,
        "--resume": search.resume,
        "--emulate": search.run.emulate,
    }
    why = "With --peak," if peaks.peak else "These traces are too long to play, so"
    for flag in (flag for flag, value in flags.items() if value):
        raise BadInput(f"{why} the layouts are simulated at their peaks, just as they are. Remove {flag}.")
    if not peaks.peak:
        note(f"Notice: {why.lower()} the layouts are compared at their peaks.")
    return PeakCheck(scenario, search.profile, list(scenario.layouts), out, peaks)
