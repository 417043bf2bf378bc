"""What a deployment takes from the plan that lies beside its scenario."""

from dataclasses import replace
from pathlib import Path

from migload.planning.folder import BEFORE
from migload.planning.plan import LAYOUT, PLAN_FILE, Plan, read_plan
from migload.scenario.files import load_scenario
from migload.serving.deploy.scaling import START_S
from migload.serving.deploy.settings import PlanFacts, PlannedStep, PoolFacts
from migload.serving.deploy.topology import Topology, build_topology


def plan_facts(scenario_file: Path, layout: str) -> PlanFacts | None:
    if layout != LAYOUT or not (file := scenario_file.with_name(PLAN_FILE)).is_file():
        return None
    return facts_of(read_plan(file))


def facts_of(plan: Plan) -> PlanFacts:
    pools = {
        name: PoolFacts(size.slices, size.capacity_rps, size.rate * plan.holds)
        for name, prediction in plan.predicted.items()
        if (size := plan.sizes.get(prediction.group))
    }
    facts = PlanFacts(
        pools, plan.rules.headroom, START_S if plan.rules.start_s is None else plan.rules.start_s
    )
    if not plan.changes:
        return facts
    steps = [PlannedStep(step.was, step.gpu, step.start, step.spare) for step in plan.changes.steps]
    return replace(facts, steps=steps, safe_at=plan.changes.safe_at)


def fleet_before(scenario_file: Path, topology: Topology) -> Topology:
    """The one that the plan's steps start from, on the same devices as `topology`."""
    scenario = load_scenario(scenario_file.with_name(f"{BEFORE}.yaml"))
    return build_topology(scenario.model_copy(update={"devices": topology.scenario.devices}), BEFORE, None)
