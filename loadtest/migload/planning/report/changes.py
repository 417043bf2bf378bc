"""The way from a fleet that exists to the planned one: as plan.json has it, in words and as a table."""

from collections import Counter
from collections.abc import Mapping, Sequence

from migload.common.wording import listing, percent, plural
from migload.planning.checking.migration import Migration
from migload.planning.format.existing import Changes, ChangeStep, StepSlice
from migload.planning.packing.milp import SliceOption
from migload.planning.packing.placement import PlacedGpu
from migload.planning.packing.steps import Edit, in_service
from migload.planning.plan import Plan
from migload.planning.sizing.candidates import Candidates
from migload.report.blocks import Grid

_ACTIONS = {
    "add": "Add",
    "move": "Move a slice",
    "recut": "Drain and cut",
    "remove": "Drain and remove",
    "borrow": "Borrow",
    "return": "Drain and return",
}


def planned_changes(candidates: Candidates, migration: Migration, after: Sequence[PlacedGpu]) -> Changes:
    before, edits, safe_at, fresh_gpus, unknown = migration
    rules, places = candidates.problem.rules, {gpu: at for at, gpu in enumerate(after)}
    assert rules.existing
    old = rules.existing.gpus

    def entry(choice: SliceOption) -> StepSlice:
        if not choice.share:
            return StepSlice(slice=choice.slice, model=choice.model, capacity_rps=0)
        offer = candidates.offer(choice)
        pool = offer.pool.name if offer.pool.apart else None
        capacity = {"capacity_rps": offer.capacity_rps, **offer.setting.keys}
        return StepSlice(slice=choice.slice, model=offer.pool.model, pool=pool, **capacity)

    def step(edit: Edit, serving: Mapping[SliceOption, int]) -> ChangeStep:
        held = dict.fromkeys(safe_at, 0.0)
        for choice, count in serving.items():
            if choice.model in held:
                held[choice.model] += count * choice.share * (1 + rules.headroom)
        own, was = edit.spare is None, edit.gpu.was
        return ChangeStep(
            action=edit.action,
            type=edit.gpu.machine.hardware.gpu_type,
            gpu=places.get(edit.gpu),
            was=was if own else None,
            node=edit.gpu.node if own else None,
            spare=edit.spare,
            start=None if edit.place is None or was is None else old[was].slices[edit.place].start,
            stops=list(map(entry, edit.stops)),
            starts=list(map(entry, edit.starts)),
            holds=None if unknown else min(held.values(), default=None),
        )

    counts = Counter(edit.action for edit in edits)
    return Changes(
        kept=len(before) - counts["recut"] - counts["remove"],
        recut=counts["recut"],
        added=counts["add"],
        removed=counts["remove"],
        moved_slices=counts["move"],
        spare_gpus=len({edit.spare for edit in edits} - {None}),
        fresh_gpu_count=fresh_gpus,
        safe_at=min(safe_at.values(), default=1),
        short={name: share for name, share in safe_at.items() if share < 1},
        unserved=[pool.name for pool in candidates.pools if pool.name not in safe_at],
        unknown=unknown,
        old_capacities_rps=[[entry(choice).capacity_rps for choice in gpu.slices] for gpu in before],
        steps=list(map(step, edits, in_service(before, edits))),
    )


def summary(plan: Plan) -> str | None:
    if not (changes := plan.changes) or not plan.rules.existing:
        return None
    origin = f"From {plan.rules.existing.name}"
    fresh = f" A plan from nothing takes {plural(changes.fresh_gpu_count, plan.unit)}."
    fresh *= changes.fresh_gpu_count != plan.gpu_count
    if not changes.steps:
        return f"{origin}, nothing changes.{fresh}"
    moved = f" On those that are kept, {plural(changes.moved_slices, 'slice')} must get another server."
    return (
        f"{origin}: {plural(changes.kept, plan.unit)} kept, {changes.recut:,} cut again, {changes.added:,} "
        f"added and {changes.removed:,} removed.{moved * bool(changes.moved_slices)}{fresh}"
    )


def safety(plan: Plan) -> str | None:
    if not (changes := plan.changes) or not changes.steps:
        return None
    spares = f"spare {plan.unit}"
    spares = plural(changes.spare_gpus, spares) if changes.spare_gpus else f"no {spares}"
    text = f"It takes {plural(len(changes.steps), 'step')}{f' and {spares}' * (not changes.unknown)}."
    if changes.unknown:
        text += (
            f" The old fleet serves {listing([repr(name) for name in changes.unknown])} on shared slices, "
            "which a plan cannot count, so the steps are not known to keep their SLOs. Make them at a quiet "
            "time. If each slice really serves one model, say which with 'models'."
        )
    if short := {name: share for name, share in changes.short.items() if name not in changes.unknown}:
        parts = listing([f"{percent(share, 1)} for '{name}'" for name, share in short.items()])
        text += (
            f" The fleet is too small for the new traffic on the way, so the steps keep the SLOs only up to "
            f"this much of it: {parts}. Make them before the traffic comes, or at a quiet time."
        )
    if not changes.short:
        text += " In this order, the SLOs hold all the while at the full traffic."
    if changes.unserved:
        text += (
            f" Send no traffic to {listing([repr(name) for name in changes.unserved])} until they are done."
        )
    reserves = ["the headroom"] * bool(plan.rules.headroom) + ["the reserve for a loss"] * bool(
        plan.rules.loss
    )
    return text + f" They may use up {listing(reserves)}." * bool(reserves)


def renumbering(plan: Plan) -> list[str]:
    """A warning, where no nodes say which GPUs of a deployment are the ones that stay."""
    shifted = not plan.rules.gpus_per_node and any(g.was not in (None, at) for at, g in enumerate(plan.gpus))
    text = (
        "A deployment fills its hosts with the GPUs in order, so those after a removed one would move. "
        "Give --gpus-per-node to keep each in its place."
    )
    return [text] * (shifted and not plan.rules.cores)


def steps(plan: Plan, most: int) -> Grid:
    def contents(slices: Sequence[StepSlice], *, tuned: bool) -> str:
        names = Counter(f"{s.slice} {s.group}" + f" (max_batch {s.max_batch})" * tuned for s in slices)
        return ", ".join(f"{count} x " * (count > 1) + name for name, count in names.items())

    def row(number: int, step: ChangeStep) -> dict[str, str]:
        tuned = step.action == "move" and step.stops[0].group == step.starts[0].group
        name = f"new {step.gpu}" if step.was is None else str(step.was)
        name = name if step.spare is None else f"spare {step.spare}"
        return {
            "Step": str(number),
            "Action": _ACTIONS[step.action],
            "Host" if plan.rules.cores else "GPU": name
            + f", slice at {step.start}" * (step.start is not None),
            "Node": "" if step.node is None else str(step.node),
            "Stop": contents(step.stops, tuned=tuned and bool(step.stops[0].max_batch)),
            "Start": contents(step.starts, tuned=tuned and bool(step.starts[0].max_batch)),
            "Meanwhile\nit can take": percent(step.holds, 0),
        }

    shown = plan.changes.steps[:most] if plan.changes else []
    grid = Grid.of(row(number, step) for number, step in enumerate(shown, 1))
    return grid.without_empty_columns().decided_by("Action", "GPU", "Host", "Start")


def more_steps(plan: Plan, most: int) -> str | None:
    hidden = len(plan.changes.steps) - most if plan.changes else 0
    return f"plan.json has {plural(hidden, 'more step')}." if hidden > 0 else None
