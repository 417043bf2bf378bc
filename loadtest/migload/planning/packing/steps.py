"""The order in which to change a fleet, so that each model keeps enough slices all the while."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from migload.common.arrays import Floats
from migload.planning.format.existing import Action
from migload.planning.packing.changes import moves_between
from migload.planning.packing.milp import SliceOption
from migload.planning.packing.placement import SLACK, PlacedGpu, shares


class Edit(NamedTuple):
    """The slices that it stops are out of service before those that it starts are ready."""

    action: Action
    gpu: PlacedGpu
    """The one that it changes, or of which a spare is a copy."""
    stops: Sequence[SliceOption] = ()
    starts: Sequence[SliceOption] = ()
    place: int | None = None
    """Of a slice that moves, on the old GPU."""
    spare: int | None = None


def ordered_edits(
    before: Sequence[PlacedGpu], after: Sequence[PlacedGpu], floors: Mapping[str, float]
) -> list[Edit]:
    """No model falls below its floor, which both fleets must reach.

    New GPUs come first, and those that leave go last. Where no change can be made, a spare takes over the
    slices of the GPU that is in the way, until the fleet can do without it.
    """
    added = [Edit("add", gpu, starts=gpu.slices) for gpu in after if gpu.was is None]
    staying = {gpu.was for gpu in after}
    removed = [Edit("remove", gpu, gpu.slices) for gpu in before if gpu.was not in staying]
    edits = [edit for gpu in after if gpu.was is not None for edit in _edits(before[gpu.was], gpu)]
    models = list(floors)

    def vector(slices: Sequence[SliceOption]) -> Floats:
        totals = shares([PlacedGpu(before[0].machine, list(slices))])[0]
        return np.array([totals[model] for model in models])

    def total(gpus: Sequence[PlacedGpu]) -> Floats:
        return vector([choice for gpu in gpus for choice in gpu.slices])

    stops = np.array([vector(edit.stops) for edit in edits])
    starts = np.array([vector(edit.starts) for edit in edits])
    floor, final = np.array(list(floors.values())) - SLACK, total(after)
    level = total([*before, *(edit.gpu for edit in added)])
    order, left, spares = list(added), np.arange(len(edits)), dict[int, tuple[Edit, Floats]]()

    def lent() -> Floats:
        return sum((own for _, own in spares.values()), np.zeros(len(models)))

    def give_back() -> None:
        for number, (loan, own) in list(spares.items()):
            if (level + lent() - own >= floor).all():
                order.append(Edit("return", loan.gpu, loan.starts, spare=number))
                del spares[number]

    while len(left):
        possible = (level + lent() - stops[left] >= floor).all(axis=1)
        if not possible.any():
            give_back()
        # The best change does most for the models that are furthest below where they will end.
        lack = np.square(np.maximum(0, final - level + stops[left] - starts[left]) / final).sum(axis=1)
        at = left[np.lexsort((lack, ~possible))[0]]
        if not possible.any():
            number = min(set(range(len(spares) + 1)) - spares.keys())
            old = before[edits[at].gpu.was or 0]
            order.append(Edit("borrow", old, starts=[c for c in old.slices if c.share], spare=number))
            spares[number] = order[-1], vector(old.slices)
        order.append(edits[at])
        level, left = level - stops[at] + starts[at], left[left != at]
    give_back()
    return order + removed


def _edits(old: PlacedGpu, new: PlacedGpu) -> list[Edit]:
    if (moves := moves_between(old, new)) is None:
        return [Edit("recut", new, old.slices, new.slices)]
    return [Edit("move", new, [old.slices[at]], [choice], at) for at, choice in moves.items()]


def in_service(before: Sequence[PlacedGpu], edits: Sequence[Edit]) -> Iterator[Counter[SliceOption]]:
    """The slices that serve while each edit is made. It is one counter, which changes."""
    serving = Counter(choice for gpu in before for choice in gpu.slices)
    for edit in edits:
        serving.subtract(edit.stops)
        yield serving
        serving.update(edit.starts)
