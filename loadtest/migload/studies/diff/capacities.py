"""What changed between two capacities, or between two comparisons of layouts."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import NormalDist

from migload.common.errors import BadInput
from migload.common.files import read_document
from migload.results.folder import MANIFEST_NAME
from migload.results.manifest import Manifest, Origin
from migload.scenario.files import stored_scenario
from migload.scenario.layout import Layout
from migload.studies.capacity.document import Capacity, CapacityStudy, SearchStudy, Sizing
from migload.studies.capacity.drift import between_searches
from migload.studies.compare.document import Comparison, LayoutResult
from migload.studies.diff.document import Change, Diff, Finding, Kind, slo_change
from migload.studies.diff.sides import Fact, Side, diff_of
from migload.studies.inputs import Inputs
from migload.studies.trial import WorkloadPoint

# The chance of calling an unchanged capacity worse, were its ranges no wider than they need to be.
# Luck seldom makes a large loss, so that needs less proof. benchmarks/capacity.py has the real chances.
_RISK, _RISK_IF_LARGE = 0.025, 0.07
_LARGE = -math.log(0.9)
_RANGE_DEVIATIONS = NormalDist().inv_cdf(0.975)
# "No regression" takes nine to one odds that the loss is within the tolerance.
_HIDDEN = NormalDist().inv_cdf(0.9) / _RANGE_DEVIATIONS

Folders = tuple[Path, Path]


def diff_capacities(before: CapacityStudy, after: CapacityStudy, folders: Folders, tolerance: float) -> Diff:
    known = before.rps is not None and after.rps is not None
    changes = _capacity_changes(before, after, before.sizing, after.sizing, tolerance) if known else []
    unknown = [
        f"{at} found no capacity." for at, it in zip(folders, (before, after), strict=True) if it.rps is None
    ]
    return _diff("capacity", before, after, folders, changes, unknown, [], tolerance)


def diff_comparisons(before: Comparison, after: Comparison, folders: Folders, tolerance: float) -> Diff:
    old, new = ({layout.name: layout for layout in study.layouts} for study in (before, after))
    if not (shared := [name for name in old if name in new]):
        raise BadInput(
            f"{folders[0]} and {folders[1]} share no layout. Give two comparisons of one scenario."
        )
    changes, warnings = [], []
    unknown = [
        f"The layout '{name}' has no valid trial in {folders[1]}, so run it again."
        for name in shared
        if new[name].workloads and new[name].capacity.rps is None and new[name].capacity.high_rps is None
    ]
    for name in shared:
        if old[name].workloads:
            changes += _layout_changes(old[name], new[name], tolerance, len(shared))
        else:
            warnings.append(f"The layout '{name}' was not measured in {folders[0]}, so it is left out.")
    for folder, names in zip(folders, (old, new), strict=True):
        warnings += [
            f"The layout '{n}' is only in {folder}, so it is left out." for n in names if n not in shared
        ]
    return _diff("comparison", before, after, folders, changes, unknown, warnings, tolerance)


def capacity_change(old: Capacity, new: Capacity, tolerance: float, among: int = 1) -> Change:
    """The ranges add as squares, in logarithms. `among` capacities share the risk of a false alarm."""
    before, after = old.rps or 0, new.rps or 0
    change = Change(metric="capacity_rps", before=before, after=after, outcome="noise")
    if not (before and after):
        change.outcome = "worse" if before else "better" if after else "noise"
        return change
    (old_down, old_up), (new_down, new_up) = between_searches(old), between_searches(new)
    reach_less, reach_more = math.hypot(old_down, new_up), math.hypot(old_up, new_down)
    less, more = _luck(reach_less, among), _luck(reach_more, among)
    loss, allowed = math.log(before / after), -math.log1p(-min(tolerance, 0.999))
    if math.isfinite(less):
        change.detectable = -before * math.expm1(-max(less, allowed))
    if loss > max(less, allowed):
        change.outcome = "worse"
    elif -loss > max(more, allowed):
        change.outcome = "better"
    else:
        # Two searches that both reached --max-rate answer the question that was asked.
        capped = old.limit == new.limit == "max-rate"
        change.conclusive = loss + (0 if capped else _HIDDEN * reach_more) <= allowed
    return change


def _luck(reach: float, among: int) -> float:
    """The largest change that is put down to luck, given how far the two 95% ranges reach together."""
    strict, lenient = (
        reach * NormalDist().inv_cdf(1 - risk / among) / _RANGE_DEVIATIONS for risk in (_RISK, _RISK_IF_LARGE)
    )
    return min(strict, max(lenient, _LARGE))


def _gpus(old: Sizing | None, new: Sizing | None, before: Capacity, after: Capacity) -> Iterator[Change]:
    """A count follows the low end of a range, and so its luck. It is worse only if a GPU really does less."""
    if not (old and new and old.headroom is not None and old.target_rps == new.target_rps):
        return
    counts = old.gpus or old.copies, new.gpus or new.copies
    each = _per_gpu(before, counts[0] / old.copies), _per_gpu(after, counts[1] / new.copies)
    moved: Finding = "worse" if counts[1] > counts[0] else "better"
    real = counts[0] != counts[1] and capacity_change(*each, tolerance=0).outcome == moved
    yield Change(
        metric="gpus" if old.gpus else "copies",
        before=counts[0],
        after=counts[1],
        outcome=moved if real else "noise",
        conclusive=real or counts[1] <= counts[0],
    )


def _per_gpu(found: Capacity, gpus: float) -> Capacity:
    rates = {key: getattr(found, key) for key in ("rps", "low_rps", "high_rps")}
    return found.model_copy(update={key: rps and rps / gpus for key, rps in rates.items()})


def _capacity_changes(
    old: Capacity, new: Capacity, was: Sizing | None, now: Sizing | None, tolerance: float, among: int = 1
) -> list[Change]:
    """A search that found no limit gives a capacity of at least so much, and so at most so many GPUs."""
    capacity, counts = capacity_change(old, new, tolerance, among), list(_gpus(was, now, old, new))
    floors = [bool(found.rps) and found.high_rps is None for found in (old, new)]
    capacity.before_is, capacity.after_is = ("at-least" if floor else None for floor in floors)
    capacity.readings = _limit(old), _limit(new)
    if capacity.before_is:
        # A loss from the true capacity down to that floor would not show, however large.
        capacity.detectable = None
    for count in counts:
        count.before_is, count.after_is = (
            "at-most" if floor and sizing and sizing.copies > 1 else None
            for floor, sizing in zip(floors, (was, now), strict=True)
        )
    return [capacity, *counts]


def _limit(found: Capacity) -> str:
    return f"first to miss: {found.workload} {found.bound or '(overloaded)'}" if found.workload else ""


def _reading(point: WorkloadPoint) -> str:
    return ", ".join(bound.reading for bound in point.bounds)


def _layout_changes(old: LayoutResult, new: LayoutResult, tolerance: float, among: int) -> list[Change]:
    if not new.workloads:
        failed = new.verdict == "failed"
        return [slo_change(old.verdict == "met", False, sure=failed, layout=old.name)]
    changes = [
        slo_change(
            was.verdict == "met", now.verdict == "met", sure=was.conclusive and now.conclusive, workload=name
        ).model_copy(update={"readings": (_reading(was), _reading(now))})
        for name, was in old.workloads.items()
        if (now := new.workloads.get(name)) and "none" not in (was.verdict, now.verdict)
    ]
    if old.capacity.rps is not None and new.capacity.rps is not None:
        changes += _capacity_changes(old.capacity, new.capacity, old.sizing, new.sizing, tolerance, among)
    elif old.capacity.rps and new.capacity.high_rps:
        # No trial passed, and so its capacity lies under the lowest rate that was tried.
        ceiling = new.capacity.model_copy(update={"rps": new.capacity.high_rps})
        (change,) = _capacity_changes(old.capacity, ceiling, None, None, tolerance, among)
        change.after_is = "at-most"
        if change.outcome != "worse":
            change.outcome, change.conclusive = "noise", False
        changes.append(change)
    return [change.model_copy(update={"layout": old.name}) for change in changes]


def _diff(
    kind: Kind,
    before: SearchStudy,
    after: SearchStudy,
    folders: Folders,
    changes: list[Change],
    obstacles: list[str],
    warnings: list[str],
    tolerance: float,
) -> Diff:
    pairs = zip(folders, (before, after), strict=True)
    obstacles += [
        f"{at} is partial, so finish it with --resume." for at, study in pairs if not study.complete
    ]
    sides = _side(before, folders[0]), _side(after, folders[1])
    diff = diff_of(kind, *sides, tolerance, changes, obstacles, warnings)
    diff.advice = _advice(before, after)
    return diff


def _advice(*studies: SearchStudy) -> str:
    searches = [study for study in studies if isinstance(study, CapacityStudy)]
    if any(study.rates for study in searches):
        return "Search for both capacities, without --rates."
    layouts = [each.capacity for study in studies if isinstance(study, Comparison) for each in study.layouts]
    limits = {found.limit for found in (*searches, *layouts)}
    if "max-rate" in limits:
        return "Search for both again, with a higher --max-rate."
    if "generator" in limits:
        return "Search for both again, with more --processes or from a larger machine."
    return "Raise --max-time, or raise --tolerance."


def _side(study: SearchStudy, folder: Path) -> Side:
    """A capacity is that of a mix. A comparison also judges its layouts at the scenario's own rate."""
    scenario = stored_scenario(study.scenario)
    side = Side(folder, study.origin or Origin(), study.command, scenario)
    mix_rps = study.base_rps if isinstance(study, CapacityStudy) else None
    side.add_scenario(scenario, mix_rps)
    side.add_traces(study.traffic, mix_rps)
    if isinstance(study, CapacityStudy):
        side.layouts = [study.layout or ""]
        side.add_servers(study.endpoints)
        if layout := scenario.layouts.get(study.layout or ""):
            side.add_layout(layout)
    elif isinstance(study, Comparison):
        side.add_servers(endpoint for each in study.layouts for endpoint in each.endpoints)
        for each in study.layouts:
            side.add_layout(Layout.model_validate(each.layout, context={"stored": True}), each.name)
    if trial := min(folder.glob(f"trials/*/{MANIFEST_NAME}"), default=None):
        side.add_machine(read_document(trial, Manifest))
    traces = {workload.arrivals.trace.file for workload in scenario.workloads if workload.arrivals.trace}
    sent = set(map(str, Inputs(scenario).traffic_files()))
    for name, content in (study.input_hashes or {}).items():
        if Path(name) not in traces:
            side.add_hashes(Fact("traffic" if name in sent else "models", Path(name).name), [content])
    return side
