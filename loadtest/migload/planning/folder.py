"""The scenario that runs and deploys a plan."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

from migload.common.files import SCENARIO_FILE
from migload.common.yaml_files import read_yaml
from migload.planning.demand.peaks import peak_scenario
from migload.planning.format.existing import Changes, ExistingFleet, ExistingGpu, ExistingSlice
from migload.planning.format.fleet import PlannedGpu
from migload.planning.plan import INPUTS, LAYOUT, Plan
from migload.profiles.rows import CPU
from migload.scenario.files import scenario_content
from migload.scenario.schema import Scenario

BEFORE = "before"
_LEAST_WEIGHT = 1e-6


def planned_content(scenario: Scenario, plan: Plan) -> dict[str, Any]:
    """The traffic that decided the plan's size, on its fleet, split at random by the planned rates."""
    content = scenario_content(peak_scenario(scenario, plan))
    for key in ("endpoints", "layouts", "preemption"):
        content.pop(key, None)
    if len(scenario.devices) < plan.gpu_count:
        content.pop("devices", None)
    for workload in content["workloads"]:
        workload.pop("routing", None)
    groups = _runs(_gpu_content(plan, gpu) for gpu in plan.gpus)
    layout = _given(gpus=groups, survive=plan.rules.loss)
    return content | {"routing": "random", "layouts": {LAYOUT: layout}}


def given_scenario(folder: Path) -> dict[str, Any]:
    """As the user gave it. Empty for a folder that does not keep it."""
    file = folder / INPUTS / SCENARIO_FILE
    return read_yaml(file).content if file.is_file() else {}


def earlier_layout(fleet: ExistingFleet, changes: Changes, scenario: Scenario) -> dict[str, Any]:
    """The old fleet as the steps split the traffic over it, without the names of workloads that are gone."""
    names = {workload.name for workload in scenario.workloads}

    def content(entry: ExistingSlice, capacity_rps: float) -> dict[str, Any]:
        own = [name for name in entry.workloads or () if name in names] or None
        keys = entry.keys | {"weight": float(f"{max(capacity_rps, _LEAST_WEIGHT):.6g}")}
        return _given(slice=entry.slice, start=entry.start, models=entry.models, workloads=own, **keys)

    gpus = zip(fleet.gpus, changes.old_capacities_rps, strict=True)
    return {
        "gpus": _runs(_hardware(gpu) | {"slices": list(map(content, gpu.slices, own))} for gpu, own in gpus)
    }


def _runs(gpus: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """They keep their order, which says where a deployment puts them."""
    return [gpu | {"count": len(list(same))} for gpu, same in groupby(gpus)]


def alike_gpus(plan: Plan) -> list[tuple[PlannedGpu, int]]:
    """One GPU of each kind in the plan, and how many there are like it."""
    keys = [gpu.model_dump_json(exclude={"estimated_w", "node", "was"}) for gpu in plan.gpus]
    example = dict(zip(keys, plan.gpus, strict=True))
    return [(example[key], count) for key, count in Counter(keys).items()]


def _gpu_content(plan: Plan, gpu: PlannedGpu) -> dict[str, Any]:
    slices = [
        _given(
            slice=entry.slice,
            start=entry.start,
            models=[entry.model],
            workloads=plan.workloads_of(entry),
            **entry.slice_keys,
            weight=float(f"{entry.rate:.6g}"),
        )
        for entry in gpu.slices
    ]
    return _hardware(gpu) | {"slices": slices}


def _hardware(gpu: PlannedGpu | ExistingGpu) -> dict[str, Any]:
    kind = None if gpu.type == CPU else gpu.type
    return _given(type=kind, power_limit=gpu.power_limit_w, clock=gpu.clock_mhz, node=gpu.node)


def _given(**values: object) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
