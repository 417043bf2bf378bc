"""A stored plan as this machine can run it: with its files where they lie now."""

import math
import os
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from migload.common.errors import BadInput
from migload.common.files import PROFILE_FILE, SCENARIO_FILE, read_document
from migload.common.progress import note
from migload.common.wording import number
from migload.load.schedules.schedule import mean_rate, run_length_s
from migload.planning.demand.peaks import peak_scenario
from migload.planning.plan import INPUTS, LAYOUT, Plan, read_plan
from migload.planning.stored import ORDER_FILE, Order, StoredOrder, WholePlan
from migload.profiles.curves import Profile
from migload.profiles.rows import read_profile
from migload.scenario.arrivals import Arrivals
from migload.scenario.files import build_scenario, load_scenario, scenario_content
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.serving.layout import triton_models
from migload.studies.confirm.document import Confirmation
from migload.studies.digest import is_steady
from migload.studies.inputs import Inputs

# A log's minute holds somewhat more or less than the rate behind it.
_LEAST_SHARE = 0.8


def open_plan(path: Path, inputs: Path | None, *, emulated: bool) -> WholePlan:
    """`path` is the folder or its plan.json. Files that are not where the plan says may be in `inputs`."""
    plan, folder = read_plan(path), path if path.is_dir() else path.parent
    for name in (SCENARIO_FILE, PROFILE_FILE):
        if not (folder / name).is_file():
            raise BadInput(f"There is no {name} beside {path}. Copy the plan's whole folder, or plan again.")
    if inputs and not inputs.is_dir():
        raise BadInput(f"--inputs names {inputs}, which is no folder. Check the path.")
    order_file = folder / INPUTS / ORDER_FILE
    stored = read_document(order_file, StoredOrder) if order_file.exists() else None

    @cache
    def found(text: str) -> str | None:
        if not Path(text).is_absolute() or _is_there(text):
            return None
        parts = Path(text).parts
        places = [inputs.joinpath(*parts[at:]) for at in range(1, len(parts))] if inputs else []
        places += [folder / os.path.relpath(text, stored.folder)] if stored else []
        if place := next((str(place.resolve()) for place in places if _is_there(place)), None):
            note(f"Taking {place} for {text}, which is not there.")
        return place

    def scenario_in(place: Path) -> Scenario:
        content = _with_texts(scenario_content(load_scenario(place / SCENARIO_FILE)), found)
        if inputs:
            # These stood beside the scenario, and need not exist before a model is exported.
            folders = [(spec, "folder", inputs) for spec in content.get("models", {}).values()]
            for section, key, default in [
                *folders,
                (content, "model_repository", inputs / "model_repository"),
            ]:
                if key in section and not _is_there(section[key]):
                    section[key] = str(default.resolve())
        return build_scenario(content | {"profile": None})

    peak = scenario_in(folder)
    peak = peak.model_copy(update={"workloads": tuple(_with_traffic(w, plan) for w in peak.workloads)})
    _check_files(peak, folder, emulated=emulated)
    _check_unedited(peak, plan, folder / SCENARIO_FILE)
    if (folder / Confirmation.FILE).exists():
        earlier = Confirmation.read(folder).warnings
        plan.warnings = [warning for warning in plan.warnings if warning not in earlier]
    if not (traced := any(size.stretch for size in plan.sizes.values())):
        # The file may hold a daily wave as it was written, of which a run would see only the trough.
        peak = peak_scenario(peak, plan)
    rows, order = read_profile(folder / PROFILE_FILE), None
    given = stored and scenario_in(folder / INPUTS)
    if stored and given and all(map(_is_there, Inputs(given).traffic_files())):
        profile = Profile(read_profile(folder / INPUTS / PROFILE_FILE), plan.profile)
        order = Order(given, profile, stored.gpu_types, plan.rules)
    elif not (plan.slowdowns or plan.rules.assume or plan.rules.existing or traced):
        # With no traces, the peak is all of the traffic. The rows offer only the slices that the plan has.
        order = Order(peak, Profile(rows, plan.profile), sorted({gpu.type for gpu in plan.gpus}), plan.rules)
    return WholePlan(plan, rows, scenario_content(peak), order)


def _with_texts(content: Any, changed: Callable[[str], str | None]) -> Any:
    """`content` with each text, at any depth, replaced by what `changed` gives for it, if anything."""
    if isinstance(content, dict):
        return {key: _with_texts(value, changed) for key, value in content.items()}
    if isinstance(content, list):
        return [_with_texts(value, changed) for value in content]
    return (changed(content) or content) if isinstance(content, str) else content


def _is_there(path: str | Path) -> bool:
    """`Path.exists` would raise for a path in the home of whoever made the plan."""
    return os.access(path, os.F_OK)


def _with_traffic(workload: Workload, plan: Plan) -> Workload:
    """A series that was level in its minute is steady traffic, so the plan's figures can stand for it."""
    trace, name = workload.arrivals.trace, workload.name
    if not trace or _is_there(trace.file) or trace.spread is False or name not in plan.predicted:
        return workload
    group, read = plan.predicted[name].group, plan.traffic[name].trace
    alone = sum(other.group == group for other in plan.predicted.values()) == 1
    minute = plan.sizes[group].stretch
    if not (alone and minute and read and read.step_s and math.isclose(minute.mean_rps, minute.peak_rps)):
        return workload
    note(
        f"{trace.file} is gone. '{name}' gets its peak as the plan gives it: {number(minute.mean_rps, '/s')}."
    )
    steady = {"rate": minute.mean_rps, "arrivals": Arrivals(gamma=workload.arrivals.gamma)}
    return workload.model_copy(update=steady)


def _check_files(peak: Scenario, folder: Path, *, emulated: bool) -> None:
    way_on = "Copy it to this machine, and name the folder that holds it with --inputs DIR"
    for file in Inputs(peak).traffic_files():
        if not _is_there(file):
            raise BadInput(f"The plan's traffic needs {file}, which is not there. {way_on}.")
    repository = peak.model_repository
    for name, server in peak.own_servers.items():
        if name in peak.model_names and not server.image and not _is_there(server.folder):
            raise BadInput(f"The server of '{name}' ran in {server.folder}, which is not there. {way_on}.")
    on_triton = triton_models(
        [s for layout in peak.layouts.values() for gpu in layout.gpus for s in gpu.slices], peak
    )
    exportable = _is_there(repository.parent) and all(name in peak.models for name in on_triton)
    if on_triton and not (emulated or exportable or _is_there(repository)):
        raise BadInput(
            f"The plan's models were in {repository}, which is not there. {way_on}. "
            f"Or rehearse with no models: --emulate {folder / PROFILE_FILE}"
        )


def _check_unedited(peak: Scenario, plan: Plan, file: Path) -> None:
    """Other slices, or less traffic, would confirm a plan that never ran."""
    way_on = "Restore it, or try it as it is with `migload run`."
    gpus = peak.layouts[LAYOUT].gpus if LAYOUT in peak.layouts else ()
    written = Counter((s.slice, s.models) for gpu in gpus for s in gpu.slices * gpu.count)
    if written != Counter((entry.slice, (entry.model,)) for gpu in plan.gpus for entry in gpu.slices):
        raise BadInput(f"{file} has other slices than the plan. {way_on}")
    # The steps of a chain share one minute, which need not be the busiest of each.
    for group, size in {} if any(w.after for w in peak.workloads) else plan.sizes.items():
        own = [
            w for w in peak.workloads if w.name in plan.predicted and plan.predicted[w.name].group == group
        ]
        planned_rps = size.stretch.mean_rps if size.stretch else size.rate * is_steady(peak)
        if sum(mean_rate(workload, run_length_s(peak)) for workload in own) < _LEAST_SHARE * planned_rps:
            raise BadInput(
                f"{file} sends '{group}' less than the plan's {number(planned_rps, '/s')}. {way_on}"
            )
