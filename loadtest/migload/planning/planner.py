"""From a scenario and a profile to the smallest fleet that meets its SLOs."""

import itertools
from collections.abc import Sequence
from typing import Any

from migload.common.errors import BadInput, prefixed
from migload.common.files import short_hash
from migload.common.units import parse_seconds, parse_share
from migload.common.validation import validating
from migload.gpu.catalogue import type_name
from migload.models.fingerprint import model_hashes
from migload.planning.assumptions import parse_assumption, with_assumed_types
from migload.planning.checking.fleet import checked_fleet
from migload.planning.demand.minutes import check_windows
from migload.planning.format.rules import MOST_HEADROOM, Rules
from migload.planning.outlook.autoscaling import autoscaled, check_autoscaling
from migload.planning.outlook.coverage import spikes_of, uncovered_time
from migload.planning.outlook.explanation import explained
from migload.planning.outlook.growth import add_growth, check_growth
from migload.planning.plan import ModelBasis, Planned
from migload.planning.problem import Problem
from migload.planning.report.document import written_up
from migload.planning.sizing.budgets import cheapest_budgets
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.pooling import cheapest_pools
from migload.profiles.curves import Profile
from migload.profiles.rows import CPU
from migload.scenario.schema import Scenario
from migload.serving.deploy.scaling import START_S
from migload.simulation.refusals import check_simulable
from migload.simulation.tokens.engine import StepTimes


def checked_rules(*, autoscale: bool = False, start_time: str | None = None, **values: Any) -> Rules:
    if start_time is not None and not autoscale:
        raise BadInput("--start-time is for the simulation of --autoscale. Add that, or remove it.")
    if autoscale:
        with prefixed("--start-time"):
            values["start_s"] = START_S if start_time is None else parse_seconds(start_time)
    if isinstance(window := values.get("leave_out"), str):
        values["leave_out"] = [window]
    values["assume"] = dict(itertools.starmap(parse_assumption, values.get("assume", {}).items()))
    for name, most in (("headroom", MOST_HEADROOM), ("latency_share", 1)):
        if values.get(name) is not None:
            with prefixed(name):
                values[name] = parse_share(values[name], most=most)
    if isinstance(percentile := values.get("percentile"), str):
        values["percentile"] = percentile.strip().lower().removeprefix("p").removesuffix("%")
    with validating():
        rules = Rules(**values)
    rules.prices = {type_name(name): price for name, price in rules.prices.items()}
    return rules


def make_plan(scenario: Scenario, profile: Profile, gpu_types: Sequence[str], rules: Rules) -> Planned:
    """The steps, in order: budgets for chains, pools, their sizes, a packed and checked fleet, the plan."""
    check_simulable(scenario)
    for name in (workload.name for workload in scenario.workloads if workload.api and rules.latency_share):
        raise BadInput(
            f"--latency-share is a rule for batches, and '{name}' calls a token server. Remove it."
        )
    _check_nodes(rules)
    assumed = with_assumed_types(profile, rules.assume)
    problem = Problem(scenario, assumed, _types(assumed, gpu_types, rules), rules)
    check_growth(problem)
    check_autoscaling(problem)
    check_windows(scenario, rules)
    chains = cheapest_budgets(problem)
    candidates = Candidates(problem, cheapest_pools(problem, chains))
    fleet = checked_fleet(candidates, chains)
    plan, _ = planned = written_up(candidates, chains, fleet)
    plan.models_measured = {model: _basis(scenario, profile, model) for model in scenario.model_names}
    plan.explanation = explained(plan, candidates, fleet)
    plan.spikes = spikes_of(candidates, plan)
    plan.uncovered = uncovered_time(candidates, fleet)
    plan.autoscaling = autoscaled(plan, candidates)
    add_growth(plan, candidates, fleet)
    return planned


def _check_nodes(rules: Rules) -> None:
    size = rules.gpus_per_node
    if size and rules.cores:
        raise BadInput("A host of CPU slices is a node by itself. Remove --gpus-per-node.")
    if rules.survive_node_loss and not (size or rules.cores):
        raise BadInput("--survive-node-loss needs the size of a node. Add it, like --gpus-per-node 8.")
    if size and (budget := rules.gpu_budget) and budget % size:
        whole = " or ".join(str(n * size) for n in (budget // size, budget // size + 1) if n)
        raise BadInput(f"--gpus {budget} is no whole number of nodes of {size}. Give {whole}.")
    if rules.mixed_sizes and not rules.uniform:
        raise BadInput("--mixed-sizes is about the one cut of --uniform. Add that, or remove it.")


def _basis(scenario: Scenario, profile: Profile, model: str) -> ModelBasis:
    rows = (row for row in profile.rows if row.model == model)
    times = sorted(str((row.key, tuple(StepTimes.of(row)) if row.engine else row.latency_ms)) for row in rows)
    return ModelBasis(files=model_hashes(scenario, model), rows=short_hash(times))


def _types(profile: Profile, names: Sequence[str], rules: Rules) -> list[str]:
    offered = [name for name in profile.gpu_types if name != CPU]
    owned = list(dict.fromkeys(gpu.type for gpu in rules.existing.gpus)) if rules.existing else []
    if owned and not names:
        more = {"gpus": [], "cost": list(rules.prices), "energy": offered * (owned != [CPU])}[rules.minimise]
        names = [*owned, *rules.assume, *more]
    for name in (name for name in owned if name not in map(type_name, names)):
        raise BadInput(
            f"--from: The fleet has {name}, and this plan is for {' and '.join(names)}. Add --gpu-type "
            f"{name} to keep those and add others, or plan without --from to replace them."
        )
    with prefixed("--from"):
        for name in owned:
            profile.choose_type(name)
    on_cpu = CPU in map(type_name, names) or (not names and bool(rules.cores or not offered))
    if on_cpu and (len(set(map(type_name, names))) > 1 or rules.assume):
        raise BadInput("A plan has either hosts of CPU slices or GPUs. Plan each by itself.")
    if on_cpu and not rules.cores:
        raise BadInput(
            "CPU slices are planned onto hosts. Give --gpu-type cpu --cores N, for a host's cores."
        )
    if rules.cores and not on_cpu:
        raise BadInput("--cores is the size of a host of CPU slices. Remove it, or give --gpu-type cpu.")
    names = [CPU] if on_cpu else names
    names = (
        names or {"gpus": list(rules.assume), "cost": list(rules.prices), "energy": offered}[rules.minimise]
    )
    types = list(dict.fromkeys(map(profile.choose_type, names))) or [profile.choose_type(None)]
    for name in rules.assume.keys() - set(types):
        raise BadInput(f"--assume names {name}, which this plan may not use. Add --gpu-type {name}.")
    for name in types if rules.prices or rules.minimise == "cost" else ():
        if name not in rules.prices:
            raise BadInput(f"There is no price for {name}. Add one for a GPU-hour, like --price {name}=2.50.")
    return types
