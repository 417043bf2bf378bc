"""`migload confirm`: run a plan live, and after a miss correct the profile and plan again."""

import itertools
from dataclasses import replace
from pathlib import Path

from migload.common.errors import BadInput, CannotMeasure, MigloadError
from migload.common.extras import PLANNING, require
from migload.common.files import PROFILE_FILE, check_unused, short_hash
from migload.common.progress import note, step
from migload.common.wording import listing, plural
from migload.gpu.choice import WrongType
from migload.planning.format.latencies import LiveResult, LiveRun, Scope
from migload.planning.plan import LAYOUT, NoPlan
from migload.planning.stored import Order
from migload.profiles.curves import check_measured
from migload.profiles.rows import write_profile
from migload.results.folder import MANIFEST_NAME, Run, open_run
from migload.run.options import RunOptions
from migload.run.single import run_scenario
from migload.run.testbed import preview_testbed
from migload.scenario.files import build_scenario, scenario_content
from migload.scenario.overrides import override
from migload.scenario.schema import Scenario
from migload.studies.confirm.chains import check_chains_live
from migload.studies.confirm.document import Confirmation
from migload.studies.confirm.opening import open_plan
from migload.studies.confirm.parts import Parts, largest_parts, other_types, slice_title
from migload.studies.confirm.refit import blamed_models, replan
from migload.studies.confirm.report import KIND
from migload.studies.inputs import Inputs
from migload.studies.study import Study

MAX_ATTEMPTS = 3


class PlanConfirmation(Study[Confirmation]):
    """The folder holds the latest plan at every moment, so a failure or Ctrl-C loses nothing."""

    kind = KIND

    def __init__(
        self,
        source: Path | Order,
        options: RunOptions,
        out: Path | None,
        *,
        resume: bool = False,
        devices: str | None = None,
        inputs: Path | None = None,
    ) -> None:
        """`source` is a stored plan, or the order for one that is to be made first."""
        require("Confirming a plan", *PLANNING)
        super().__init__(Confirmation(), out, resume=resume)
        self._options, self._stored = options, isinstance(source, Path)
        if isinstance(source, Path):
            if out and out.resolve() == (source.parent if source.is_file() else source).resolve():
                raise BadInput(f"{out} is the plan's own folder, which stays as it is. Choose another --out.")
            self.latest = open_plan(source, inputs, emulated=bool(options.emulate))
        else:
            self.label = "plan"
            if out and not (out / Confirmation.FILE).exists():
                check_unused(out)
            with step("Planning"):
                self.latest = source.fill()
        plan, peak = self.latest.plan, override(build_scenario(self.latest.peak), devices=devices)
        plan.confirmed, plan.live_runs = None, []
        # The plan's own scenario names GPUs only if they hold all of it.
        self._devices = peak.devices or (() if isinstance(source, Path) else source.scenario.devices)
        self._inputs = Inputs(peak, options.emulate)
        self.document.plan_hash = short_hash(plan.model_dump(include={"rules", "gpus"}))
        self.document.settings = {"emulate": bool(options.emulate), "processes": options.processes}

    def preview(self) -> list[str]:
        if not self.latest.plan.fits:
            return ["The plan does not hold its traffic, so nothing would be run."]
        parts = self._parts()
        quiet = replace(self._options, quiet=True)
        others = [slice_title(parts.scenarios[at]) for at in sorted(parts.elsewhere)]
        if not (parts.here or self.document.runs):
            raise CannotMeasure(
                f"This job cannot change its GPU, and has none of the plan's slices: {listing(others)}. "
                "Ask for one of those, or run as root on a whole GPU."
            )
        return [
            line
            for at, scenario in parts.here.items()
            for line in (
                f"It would run {self._describe(parts, at)}:",
                *preview_testbed(scenario, LAYOUT, quiet),
            )
        ] + [f"This job has no slice for {title}." for title in others]

    def is_retry(self, before: Confirmation, folder: Path) -> bool:
        """A later part, or a later plan, may be the first that needs consent or root."""
        return bool(before.stopped_by)

    def carry_over(self, before: Confirmation, folder: Path) -> None:
        if before.plan_hash != self.document.plan_hash:
            raise BadInput(f"{folder} holds the confirmation of another plan. Choose another --out.")
        if before.runs:
            self.require_same(before.settings, self.document.settings)
            self._inputs.require_unchanged(before.input_hashes, folder)
            self.document.runs = before.runs

    def prepare(self) -> None:
        """A plan that was just made is written first, so that it is kept though it cannot run here."""
        if self._stored:
            self.preview()

    def measure(self) -> None:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            plan = self.latest.plan
            if not plan.fits:
                plan.confirmed = False if plan.live_runs else None
                return
            self.save()
            try:
                runs, missed = self._try(attempt)
            except MigloadError as error:
                raise type(error)(f"The plan is in {self.folder}, and is not confirmed. {error}") from error
            if plan.confirmed is not False or attempt == MAX_ATTEMPTS:
                return
            if not (order := self.latest.order):
                self._remark(
                    "Its folder does not hold all that it was made from, so it was not planned again. "
                    "For that, give your own scenario and profile to `migload plan --confirm`."
                )
                return
            try:
                with step("It missed. Planning again with corrected batch times"):
                    self.latest = replan(order, self.latest, runs, missed)
            except NoPlan as error:
                self._remark(f"At the speeds of the live run there is no other plan. {error}")
                return

    def update(self) -> None:
        self.latest.save(self.folder)
        self.document.status = self.latest.plan.exit_status(confirming=True)

    def _parts(self) -> Parts:
        peak = build_scenario(self.latest.peak | {"devices": self._devices})
        if not self._options.emulate:
            check_measured(self.latest.rows, peak, "the plan's profile")
        try:
            return largest_parts(peak, self.latest.plan.chains, replace(self._options, quiet=True))
        except WrongType:
            types = listing(sorted({gpu.type for gpu in self.latest.plan.gpus}))
            raise BadInput(
                f"The plan needs {types}, and a run on other GPUs says nothing of it. Choose such GPUs with "
                "--devices, on a host that has them, or rehearse with --emulate PROFILE."
            ) from None

    def _describe(self, parts: Parts, at: int) -> str:
        part = "" if parts.scope == "fleet" else f", part {at + 1} of {len(parts.scenarios)}"
        part += f" ({slice_title(parts.scenarios[at])})" if parts.scope == "slice" else ""
        return f"the plan of {plural(self.latest.plan.gpu_count, self.latest.plan.unit)} at its peak{part}"

    def _try(self, attempt: int) -> tuple[list[Run], set[str]]:
        """Run the plan, and set its `confirmed` if the runs judge it. Also gives the models that missed."""
        plan, parts, runs = self.latest.plan, self._parts(), []
        self.document.input_hashes = self._inputs.hashes()
        folder = self.folder.resolve() / "confirm" / f"plan-{attempt}"
        folder.mkdir(parents=True, exist_ok=True)
        write_profile(folder / PROFILE_FILE, self.latest.rows)
        stored = [self._stored_run(scenario) for scenario in parts.scenarios]
        # Each job must come to the same next plan, so after a miss it adds no run to those of this one.
        settled = parts.piecemeal and any(run and blamed_models(run, plan) for run in stored)
        untried = []
        for at, (scenario, run) in enumerate(zip(parts.scenarios, stored, strict=True)):
            if not run and (settled or at in parts.elsewhere):
                untried.append(slice_title(scenario))
                continue
            note(f"{'Taking the stored run of' if run else 'Running'} {self._describe(parts, at)}.")
            runs.append(run or self._run(scenario, folder))
            plan.live_runs.append(self._record(runs[-1], attempt, parts.scope))
            self.save()
        missed = {model for run in runs for model in blamed_models(run, plan)}
        if others := other_types(plan, runs):
            other = f"The live run was on {listing(others)}, so it says nothing of this plan's GPUs."
            self._remark(f"{other} Run it on those, or name their type as the driver does.")
        elif missed:
            plan.confirmed = False
        elif unjudged := [run.summary for run in runs if not _judged(run)]:
            self._remark(f"The live run could not judge the plan. {' '.join(unjudged[0].reasons)}")
        elif not untried:
            proven, warnings = check_chains_live(
                build_scenario(self.latest.peak).workloads, plan.chains, runs
            )
            plan.confirmed = proven or None
            self._remark(*warnings)
        if untried and plan.confirmed is None:
            self.document.untried = untried
            self._remark(
                f"Not tried, as this job has no such slice: {listing(untried, len(untried))}. Run the same "
                f"command with --resume --out {self.folder} in a job that has one."
            )
        if plan.confirmed and parts.piecemeal:
            self._remark(
                "Each slice ran without the plan's other slices, with which it will share its GPU's power "
                "limit and clock, and its host's cores."
            )
        if plan.confirmed and self._options.emulate:
            self._remark("The live runs were emulated from a profile. Real servers have not run this plan.")
        return runs, missed

    def _key(self, scenario: Scenario) -> str:
        """Of all that goes into a run, but for its devices: each job is given other ones."""
        anywhere = scenario.model_copy(update={"devices": ()})
        return short_hash(scenario_content(anywhere), self.document.input_hashes)

    def _stored_run(self, scenario: Scenario) -> Run | None:
        stored = self.document.runs.get(self._key(scenario))
        there = stored and (self.folder / stored / MANIFEST_NAME).exists()
        return open_run(self.folder.resolve() / stored) if stored and there else None

    def _run(self, scenario: Scenario, folder: Path) -> Run:
        """A GPU stays cut from one run to the next."""
        out = next(path for n in itertools.count(1) if not (path := folder / f"run-{n}").exists())
        predicted = scenario.model_copy(update={"profile": folder / PROFILE_FILE})
        run = run_scenario(predicted, layout=LAYOUT, out=out, options=self._options)
        plan = self.latest.plan
        if (_judged(run) or blamed_models(run, plan)) and not other_types(plan, [run]):
            self.document.runs[self._key(scenario)] = self._place(run)
        return run

    def _record(self, run: Run, attempt: int, scope: Scope) -> LiveRun:
        results = run.summary.workloads.items()
        return LiveRun(
            attempt=attempt,
            gpu_count=self.latest.plan.gpu_count,
            scope=scope,
            folder=self._place(run),
            origin=run.summary.origin,
            workloads={name: LiveResult.model_validate(result.model_dump()) for name, result in results},
        )

    def _place(self, run: Run) -> str:
        return run.folder.relative_to(self.folder.resolve()).as_posix()

    def _remark(self, *warnings: str) -> None:
        """The document lists them too, so that a later confirmation can tell them from the planner's."""
        self.latest.plan.warnings[:0] = warnings
        self.document.warnings += warnings


def _judged(run: Run) -> bool:
    verdicts = [run.summary.verdict, *(result.verdict for result in run.summary.workloads.values())]
    return run.summary.complete and "invalid" not in verdicts
