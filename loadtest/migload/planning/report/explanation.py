"""Why a plan has its size, and what another size would buy: in words and as tables."""

from collections import defaultdict

import numpy as np

from migload.common.wording import money, number, percent, plural
from migload.planning.format.explanation import Cause
from migload.planning.packing.layouts import gpu_share
from migload.planning.plan import Plan
from migload.planning.report.sentences import marked, unit_heading
from migload.report.blocks import Cell, Grid, Toned

# These are shown though they add nothing, since the reader would look for them.
_ALWAYS: set[Cause] = {"mean", "whole", "nodes", "loss", "uniform"}


def _causes(plan: Plan) -> dict[Cause, str]:
    assert plan.explanation
    rules, unit, at = plan.rules, plan.unit, plan.explanation.busiest_at
    work = "servers" if plan.tokens else "batches"
    slower = percent(plan.speed_margin.slower, 0) if plan.speed_margin else "a little"
    return {
        "mean": "the mean traffic, on slices that are never idle",
        "peak": f"the busiest minute, at {at}" if at else "the peak of the traffic",
        "margin": f"a margin for {work} up to {slower} slower",
        "slo": "the SLOs: smaller batches, and room for queues and bursts",
        "headroom": f"{rules.headroom:.0%} of headroom",
        "apart": "peaks that do not coincide, as each slice keeps its model",
        "whole": f"whole slices on whole {unit}s",
        "nodes": f"whole nodes of {rules.gpus_per_node}",
        "loss": f"surviving the loss of any one {rules.lost_unit}",
        "uniform": f"cutting every {unit} alike",
        "cost": "the lowest cost",
        "energy": "the least energy",
        "changes": "fewer changes to the fleet that is there",
        "budget": f"the budget of {plural(plan.gpu_count, unit)}",
    }


def _steps(plan: Plan) -> list[tuple[Cause, float, float]]:
    """What each adds and the sum so far, rounded so that the printed figures add up."""
    steps, before = [], 0.0
    for step in plan.explanation.steps if plan.explanation else ():
        if (gpus := round(step.gpus, _places(plan))) != before or step.cause in _ALWAYS:
            steps.append((step.cause, gpus - before, gpus))
        before = gpus
    return steps


def _places(plan: Plan) -> int:
    return 2 if plan.gpu_count < 4 else 1


def _gpus(plan: Plan, amount: float, sign: str = "") -> str:
    return f"{amount:{sign},.{_places(plan)}f}"


def why(plan: Plan) -> str | None:
    if not (steps := _steps(plan)):
        return None
    (_, mean, _), *rest = steps
    cause, most, _ = max((step for step in rest if step[0] != "budget"), key=lambda step: step[1])
    amount = (
        f"{_gpus(plan, mean)} {plan.unit}s" if mean else f"under {10 ** -_places(plan):g} of a {plan.unit}"
    )
    largest = f" The largest addition, {_gpus(plan, most)}, comes from {_causes(plan)[cause]}."
    return f"The mean traffic alone would keep {amount} busy.{largest * (most > 0)}"


def causes(plan: Plan) -> Grid:
    return Grid.of(
        {
            marked(plan, f"Why {plural(plan.gpu_count, plan.unit)}"): text[0].upper() + text[1:],
            "Adds": _gpus(plan, added, "+" * bool(at)),
            "In all": _gpus(plan, gpus),
        }
        for at, (cause, added, gpus) in enumerate(_steps(plan))
        for text in [_causes(plan)[cause]]
    )


def models(plan: Plan, *, wide: bool) -> Grid:
    """A `wide` one also has the figures from which a need follows."""
    unit, needs = unit_heading(plan), plan.explanation.pools if plan.explanation else {}
    has, workloads = defaultdict[str, float](float), defaultdict[str, list[str]](list)
    for gpu in plan.gpus if needs else ():
        for entry in gpu.slices:
            has[entry.group] += gpu_share(gpu.type, entry.slice, plan.rules.cores)
    for name, result in plan.predicted.items():
        workloads[result.group].append(name)
    renamed = any(names != [group] for group, names in workloads.items())

    def row(name: str) -> dict[str, Cell]:
        size, need = plan.sizes[name], needs.get(name)
        cells: dict[str, Cell] = {
            marked(plan, "Model"): name,
            "Workloads": ", ".join(workloads[name]) * renamed,
            "Traffic": number(size.rate, "sessions/s" if size.sessions else "/s"),
            "Slices": f"{size.slices:,}",
            "Load": percent(size.rate / size.capacity_rps, 0),
        }
        if not need:
            return cells
        cells |= {
            f"{unit}\nneeded": _gpus(plan, need.gpus),
            f"{unit}\ngiven": _gpus(plan, has[name]),
            "A slice is\nlimited by": need.bound or "its throughput",
        }
        basis = {
            "Best\nslice": need.slice,
            "Never idle\n/s": number(need.ceiling_rps),
            "Within SLO\n/s": number(need.capacity_rps),
        }
        return {**cells, **basis} if wide else cells

    grid = Grid.of(map(row, plan.sizes)).without_empty_columns()
    return grid.decided_by(f"{unit}\nneeded", f"{unit}\ngiven", "Load")


def on_models(plan: Plan) -> str | None:
    if not plan.explanation:
        return None
    return (
        f"A model's need is its traffic{' and headroom' * bool(plan.rules.headroom)} over what its best "
        f"slice takes within the SLO, times that slice's part of a {plan.unit}. Load is its traffic over the "
        "capacity of the slices that it is given. "
        + (
            "Traffic is that of its busiest minute."
            if plan.explanation.busiest_at
            else "Traffic is a mean, and a capacity allows for the peaks around it."
        )
    )


def next_one(plan: Plan) -> str | None:
    others = plan.explanation.others if plan.explanation else []
    by_side = {np.sign(fleet.gpu_count - plan.gpu_count): fleet for fleet in others}
    fewer, same, more = map(by_side.get, (-1, 0, 1))
    if not more:
        return None
    step, share = more.gpu_count - plan.gpu_count, percent(more.holds, 0)
    amount = "one" if step == 1 else f"{step:,}"
    gain = "no more" if share == percent(plan.holds, 0) else f"about {share}"
    text = f"With {amount} more {plan.unit}{'s' * (step > 1)} it would take {gain}"
    if same:
        text = f"Cut for the most traffic, it would take {percent(same.holds, 0)}. {text}"
    if fewer and fewer.holds:
        return f"{text}, and with {amount} fewer {percent(fewer.holds, 0)}."
    return f"{text}." + f" With {amount} fewer, no way was found to serve every model." * bool(fewer)


def fleets(plan: Plan) -> Grid:
    """Beside the plan, those that are cut to take the most traffic."""
    rules, others = plan.rules, plan.explanation.others if plan.explanation else []
    price, load = rules.prices.get(plan.gpus[0].type), 1 + rules.headroom
    taken = "Traffic it can take" + ",\nusing up the headroom" * bool(rules.headroom)
    kept = f"With {rules.headroom:.0%} of\nheadroom kept"

    def row(label: str, count: int, holds: float | None) -> dict[str, Cell]:
        short = not holds or holds < load - 1e-6
        return {
            "Fleet": label,
            marked(plan, unit_heading(plan)): f"{count:,}",
            taken: Toned(percent(holds, 0), "bad" if short else "plain"),
            kept: percent(holds / load, 0) if holds and rules.headroom else "",
            "Fleet's cost\nper hour": money(count * price) if price else "",
        }

    sizes: list[tuple[str, int, float | None]] = [("As planned", plan.gpu_count, plan.holds)] * bool(others)
    for fleet in others:
        step = fleet.gpu_count - plan.gpu_count
        label = f"{abs(step):,} {'more' if step > 0 else 'fewer'}" if step else "Cut for the most"
        sizes.append((label, fleet.gpu_count, fleet.holds))
    grid = Grid.of(row(*size) for size in sorted(sizes, key=lambda size: size[1])).without_empty_columns()
    return grid.decided_by(marked(plan, unit_heading(plan)), taken, kept)
