"""What changed between two plans. A plan is computed, so each change is real."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from migload.common.files import SCENARIO_FILE
from migload.common.wording import number, plural
from migload.common.yaml_files import read_yaml
from migload.planning.plan import INPUTS, Plan
from migload.report.layouts import layout_notation
from migload.scenario.files import stored_scenario
from migload.scenario.layout import GpuGroup, Layout, SliceSpec
from migload.scenario.schema import Scenario
from migload.scenario.slo import figure_name
from migload.studies.diff.document import Change, Diff, slo_change, stale_profile
from migload.studies.diff.sides import Fact, Side, diff_of, keys_of

# These say what the fleet must hold. The other flags only choose among the fleets that do.
_SIZING_RULES = (
    *("headroom", "latency_share", "survive_gpu_loss", "survive_node_loss"),
    *("gpu_budget", "cores", "leave_out", "percentile"),
)
_FLAGS = {"gpu_budget": "gpus", "prices": "price", "time_limit_s": "time-limit", "start_s": "start-time"}


def diff_plans(before: Plan, after: Plan, folders: tuple[Path, Path], tolerance: float) -> Diff:
    scenarios = [_given_scenario(folder) for folder in folders]
    changes = [_exact("hosts" if before.rules.cores else "gpus", before.gpu_count, after.gpu_count, 0)]
    notes = []
    if before.cost_per_hour and after.cost_per_hour:
        old, new = before.rules.prices, after.rules.prices
        if all(old[kind] == new[kind] for kind in old.keys() & new.keys()):
            changes.append(_exact("cost_per_hour", before.cost_per_hour, after.cost_per_hour, tolerance))
        else:
            notes.append("The prices differ, so the cost is left out.")
    if before.rules.gpu_budget and after.rules.gpu_budget:
        changes.append(_exact("holds", before.holds, after.holds, tolerance, more_is_better=True))
    changes.append(
        slo_change(*(plan.fits and plan.confirmed is not False for plan in (before, after)), sure=True)
    )
    changes += _workload_changes(before, after, scenarios[1])
    for name, was in before.tokens.items():
        if (now := after.tokens.get(name)) and was.j_per_million and now.j_per_million:
            change = _exact("j_per_million", was.j_per_million, now.j_per_million, tolerance)
            changes.append(change.model_copy(update={"workload": name}))
    obstacles = [
        obstacle
        for model, basis in before.models_measured.items()
        if (other := after.models_measured.get(model)) and other.rows == basis.rows
        for obstacle in stale_profile(model, basis.files, other.files)
    ]
    sides = (
        _side(*each, whole=all(scenarios)) for each in zip((before, after), folders, scenarios, strict=True)
    )
    return diff_of("plan", next(sides), next(sides), tolerance, changes, obstacles, notes)


def _workload_changes(before: Plan, after: Plan, scenario: Scenario | None) -> Iterator[Change]:
    bounds = {workload.name: workload.bounds for workload in scenario.workloads} if scenario else {}

    def reading(plan: Plan, name: str) -> str:
        figures = (
            (bound, getattr(getattr(plan.predicted[name], f"{bound.metric}_ms", None), level, None))
            for bound in bounds.get(name, ())
            for level in [f"p{bound.percentile:g}"]
        )
        return ", ".join(
            f"{figure_name(b.metric, b.percentile)} {number(ms, 'ms')}" for b, ms in figures if ms
        )

    for name, old in before.predicted.items():
        if new := after.predicted.get(name):
            change = slo_change(old.verdict == "met", new.verdict == "met", sure=True, workload=name)
            change.readings = reading(before, name), reading(after, name)
            yield change


def _exact(metric: str, old: float, new: float, tolerance: float, *, more_is_better: bool = False) -> Change:
    change = Change(metric=metric, before=old, after=new, outcome="noise")
    if abs(new - old) > tolerance * old:
        change.outcome = "better" if (new > old) == more_is_better else "worse"
    return change


def _given_scenario(folder: Path) -> Scenario | None:
    file = folder / INPUTS / SCENARIO_FILE
    return stored_scenario(read_yaml(file).content) if file.is_file() else None


def _side(plan: Plan, folder: Path, scenario: Scenario | None, *, whole: bool) -> Side:
    """Unless both plans have their `whole` folders, what `plan.json` says of the traffic must do."""
    side = Side(folder, plan.origin, plan.command, scenario)
    if scenario and whole:
        side.add_scenario(scenario)
    else:
        for name, prediction in plan.predicted.items():
            side.given |= {Fact("traffic", "", name): "sent", Fact("slo", "SLO", name): prediction.slo}
        side.recorded |= {
            Fact("traffic", f"{m} rate"): number(own.rate, "/s") for m, own in plan.models.items()
        }
    side.add_traces(plan.traffic)
    for key, text in keys_of(plan.rules, {"existing"}).items():
        flag = f"--{_FLAGS.get(key, key.replace('_', '-'))}"
        side.given[Fact("sizing" if key in _SIZING_RULES else "settings", flag)] = text
    if plan.rules.existing:
        side.given[Fact("settings", "--from")] = plural(len(plan.rules.existing.gpus), plan.unit)
    for model, basis in plan.models_measured.items():
        side.add_hashes(Fact("models", f"{model} files"), basis.files)
        side.add_hashes(Fact("models", f"{model} profile rows"), [basis.rows])
    side.given |= _fleet(plan)
    return side


def _fleet(plan: Plan) -> dict[Fact, str]:
    """How many GPUs have each cut, and the slices of each model."""
    cuts: Counter[str] = Counter()
    slices: dict[str, list[SliceSpec]] = defaultdict(list)
    for gpu in plan.gpus:
        bare = [SliceSpec(slice=entry.slice) for entry in gpu.slices]
        cuts[f"{gpu.type}: {_notation(bare, gpu.power_limit_w, gpu.clock_mhz)}"] += 1
        for entry in gpu.slices:
            slices[entry.group].append(SliceSpec(slice=entry.slice, **entry.slice_keys))
    facts = {Fact("cuts", cut): plural(count, plan.unit) for cut, count in cuts.items()}
    return facts | {Fact("slices", name): _notation(own) for name, own in slices.items()}


def _notation(slices: list[SliceSpec], power_limit: float | None = None, clock: int | None = None) -> str:
    ordered = tuple(sorted(slices, key=repr, reverse=True))
    gpu = GpuGroup.model_construct(slices=ordered, power_limit=power_limit, clock=clock)
    return layout_notation(Layout.model_construct(gpus=(gpu,)), settings=True) or "idle"
