"""A plan's folder. It holds what the plan was made from, so that it can be made again elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from migload.common.files import (
    PROFILE_FILE,
    SCENARIO_FILE,
    Document,
    check_unused,
    claim_folder,
    write_atomically,
    write_document,
)
from migload.common.processes import own_command
from migload.common.progress import given_warnings, step
from migload.common.yaml_files import dump_yaml
from migload.load.inputs.asks import asks_in
from migload.planning.folder import BEFORE, earlier_layout, planned_content
from migload.planning.plan import INPUTS, PLAN_FILE, Plan
from migload.planning.planner import make_plan
from migload.planning.problem import Problem
from migload.planning.report.page import write_plan_report
from migload.profiles.curves import Profile
from migload.profiles.rows import ProfileRow, write_profile
from migload.readers.tables.columns import Column
from migload.readers.traffic.copies import copy_traces
from migload.scenario.chains import steps_to
from migload.scenario.files import build_scenario, scenario_content

ORDER_FILE = "order.json"

Content = dict[str, Any]
"""The plain values of a scenario's file."""


class StoredOrder(Document):
    gpu_types: list[str]
    folder: str
    """Where the plan was written. If it has moved, the models and the data may have moved with it."""


class Order(Problem):
    """What a plan is made from, as the user gave it."""

    def fill(self, corrected: Profile | None = None) -> "WholePlan":
        plan, rows = make_plan(self.scenario, corrected or self.profile, self.gpu_types, self.rules)
        plan.command = own_command()
        plan.warnings = list(dict.fromkeys([*given_warnings(), *plan.warnings]))
        return WholePlan(plan, rows, planned_content(self.scenario, plan), self)

    def fill_folder(self, out: Path | None) -> tuple[Plan, Path]:
        check_unused(out)
        with step("Planning"):
            whole = self.fill()
        whole.save(folder := claim_folder(out, "plan"))
        write_plan_report(whole.plan, folder)
        return whole.plan, folder


@dataclass(frozen=True)
class WholePlan:
    plan: Plan
    rows: Sequence[ProfileRow]
    """The part of the profile that it rests on."""
    peak: Content
    """The traffic that decided its size, on its fleet."""
    order: Order | None
    """None if its folder does not tell."""

    def save(self, folder: Path) -> None:
        scenarios = {Path(SCENARIO_FILE): self.peak}
        if order := self.order:
            (folder / INPUTS).mkdir(exist_ok=True)
            given = order.scenario.model_copy(update={"endpoints": (), "layouts": {}, "preemption": None})
            scenarios = {Path(INPUTS, SCENARIO_FILE): scenario_content(given)} | scenarios
            write_profile(folder / INPUTS / PROFILE_FILE, order.profile.rows)
            stored = StoredOrder(gpu_types=order.gpu_types, folder=str(folder.resolve()))
            write_document(folder / INPUTS / ORDER_FILE, stored)
        whole = order.scenario if order else build_scenario(self.peak)
        if (existing := self.plan.rules.existing) and self.plan.changes:
            layouts = {BEFORE: earlier_layout(existing, self.plan.changes, whole)}
            scenarios[Path(f"{BEFORE}.yaml")] = self.peak | {"layouts": layouts}
        traces = {w.name: w.arrivals.trace for w in whole.workloads if w.arrivals.trace}
        lengths: dict[str, list[Column]] = {workload.name: [] for workload in whole.workloads}
        for workload in (w for w in whole.workloads if w.api):
            lengths[steps_to(whole.workloads, workload)[0].name] += asks_in(whole, workload).trace_columns
        copies = copy_traces(traces, lengths, folder / INPUTS)
        for file, content in scenarios.items():
            own = [_with_copy(workload, copies, folder / file.parent) for workload in content["workloads"]]
            write_atomically(folder / file, dump_yaml(content | {"workloads": own, "profile": PROFILE_FILE}))
        write_profile(folder / PROFILE_FILE, self.rows)
        write_document(folder / PLAN_FILE, self.plan)


def _with_copy(workload: Content, copies: Mapping[str, Content], folder: Path) -> Content:
    """`folder` is that of the scenario's file."""
    if not (trace := workload.get("arrivals", {}).get("trace")):
        return workload
    keys = copies[workload.get("name") or workload["model"]]
    trace = trace | keys | {"file": str(keys["file"].relative_to(folder))}
    given = {key: value for key, value in trace.items() if value is not None}
    return workload | {"arrivals": workload["arrivals"] | {"trace": given}}
