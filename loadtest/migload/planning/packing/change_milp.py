"""The MILP for a fleet that exists: how many of its GPUs stay as they are, and what the others get."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from migload.planning.format.rules import Rules
from migload.planning.packing.milp import IntegerProgram, Machine, Row, SliceOption, Terms, equal
from migload.planning.packing.placement import PlacedGpu, holdings, spread

# In cuts. To give all of a GPU's slices to other models is still less than to cut it.
MOVE_EFFORT = 1 / 8

Unit = Sequence[PlacedGpu]
"""What is added or removed as one: a node, or a GPU where the plan has no nodes."""
Count = Literal["size", "gpus", "effort", "added", "removed", "watts"]
_Contents = tuple[SliceOption, ...]


class UnitGroup(NamedTuple):
    """Units of one kind of GPU, which are counted together."""

    machine: Machine
    units: Sequence[Unit] = ()
    most_added: float = 0
    named: bool = False
    """One loss takes all of it."""
    frozen: bool = False
    """Its units stay as they are, or go."""


@dataclass
class ChangeMilp(IntegerProgram):
    """Every model gets `scale` times its rate, without its `reserve`, and without any one named group.

    GPUs with the same slices are counted together, and so are nodes with the same GPUs.
    """

    groups: Sequence[UnitGroup]
    choices: Sequence[SliceOption]
    rules: Rules
    scale: float
    reserve: Mapping[str, float]
    _counts: dict[Count, Terms] = field(default_factory=lambda: defaultdict(dict), init=False)
    _rows: list[Row] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._cuts: list[tuple[int, Machine, tuple[str, ...]]] = []
        self._shares: dict[str, list[tuple[int, int, float]]] = {c.model: [] for c in self.choices}
        for at, group in enumerate(self.groups):
            self._rows += self._group_rows(at, group)
        for model, own in self._shares.items():
            for lost in [None, *(at for at, group in enumerate(self.groups) if group.named)]:
                left = {column: -share for at, column, share in own if at != lost}
                self._rows.append((left | {0: 1}, -self.reserve.get(model, 0) if lost is None else 0))
        if self.rules.uniform:
            self._rows += self._cut_alike(self._cuts)

    def solve(
        self, goal: Mapping[Count, float], ranges: Mapping[Count, tuple[float, float]], seconds: float
    ) -> list[list[PlacedGpu]] | None:
        """The units of the fleet with the least sum of these weighted counts. Some GPUs may be empty."""
        cost, rows = defaultdict[int, float](float), list(self._rows)
        for name, weight in goal.items():
            for column, value in self._counts[name].items():
                cost[column] += weight * value
        for name, (least, most) in ranges.items():
            rows += [(self._counts[name], most + 1e-6)]
            rows += [({column: -value for column, value in self._counts[name].items()}, 1e-6 - least)]
        result = self._optimum(cost, rows, (self.scale, self.scale), seconds, 1e-3)
        if result.x is None:
            return None
        values = result.x.round().astype(int).tolist()
        counts = Counter({key: values[column] for key, column in self._columns.items()})
        return [unit for at in range(len(self.groups)) for unit in self._read(at, counts)]

    def _group_rows(self, at: int, group: UnitGroup) -> Iterator[Row]:
        machine, size, counts = group.machine, self.rules.node_gpus, self._counts
        added = self._column("added", at)
        yield {added: 1}, group.most_added
        counts["added"][added] = 1
        units = {added: 1}
        kept: dict[_Contents, Terms] = defaultdict(dict)
        for kind, count in Counter(map(_kind, group.units)).items():
            staying, removed = self._column("staying", at, kind), self._column("removed", at, kind)
            yield from equal({staying: 1, removed: 1}, count)
            units[staying], counts["removed"][removed], counts["effort"][staying] = 1, 1, len(kind)
            for contents, number in Counter(kind).items():
                kept[contents][staying] = -number
        for column in units:
            counts["gpus"][column], counts["size"][column] = size, size * weight_of(machine, self.rules)
        gpus: Terms = dict.fromkeys(units, -size)
        freed: dict[SliceOption, Terms] = defaultdict(dict)
        for contents, terms in kept.items():
            column, layout = self._column("kept", at, contents), tuple(c.slice for c in contents)
            yield from equal(terms | {column: 1}, 0) if group.frozen else [(terms | {column: 1}, 0)]
            gpus[column], counts["effort"][column] = 1, -1
            if same := next((own for own in machine.layouts if Counter(own) == Counter(layout)), None):
                self._cuts.append((column, machine, same))
            elif self.rules.uniform:
                yield {column: 1}, 0
            for choice, number in Counter(contents).items():
                freed[choice][column] = -number
            for model in dict.fromkeys(choice.model for choice in contents if choice.share):
                self._shares[model].append((at, column, sum(c.share for c in contents if c.model == model)))
        reused, supply = defaultdict[str, Terms](dict), defaultdict[str, Terms](dict)
        for choice, terms in freed.items():
            column = self._column("freed", at, choice)
            reused[choice.slice][column], counts["effort"][column] = -1, MOVE_EFFORT
            # A slice that serves nothing cannot stay.
            yield from [(terms | {column: 1}, 0)] if choice.share else equal(terms | {column: 1}, 0)
            if group.frozen:
                yield {column: 1}, 0
            if choice.share:
                self._shares[choice.model].append((at, column, -choice.share))
        for layout in machine.layouts:
            gpus[column := self._column("cut", at, layout)] = 1
            self._cuts.append((column, machine, layout))
            for name, number in Counter(layout).items():
                supply[name][column] = -number
        for choice in (choice for choice in self.choices if choice.hardware == machine.hardware):
            for how, slots in (("moved", reused), ("new", supply)):
                slots[choice.slice][column := self._column(how, at, choice)] = 1
                counts["watts"][column] = choice.watts
                self._shares[choice.model].append((at, column, choice.share))
        yield from (row for terms in (gpus, *reused.values()) for row in equal(terms, 0))
        yield from ((terms, 0) for terms in supply.values())

    def _read(self, at: int, counts: Counter[object]) -> list[list[PlacedGpu]]:
        """A GPU that keeps its cut has no layouts, so nothing finds room on it."""
        group, loss, size = self.groups[at], self.rules.loss, self.rules.node_gpus
        machine, units = group.machine, list[list[PlacedGpu]]()
        for unit in group.units:
            counts[key := ("staying", at, _kind(unit))] -= 1
            if counts[key] >= 0:
                units.append([PlacedGpu(machine, list(gpu.slices), gpu.node, gpu.was) for gpu in unit])
        units += [[] for _ in range(counts["added", at])]
        for number, own in enumerate(units):
            # Until the fleet is numbered, a new node only needs a number that no other has.
            node = own[0].node if own else -1 - at - number * len(self.groups)
            own += [PlacedGpu(machine, node=node) for _ in range(size - len(own))]
        # One GPU of each node in turn, so that the changes are spread over the nodes.
        gpus = [unit[place] for place in range(size) for unit in units]
        kept, cut = list[PlacedGpu](), list[PlacedGpu]()
        for gpu in gpus:
            counts[same := ("kept", at, _contents(gpu))] -= 1
            (kept if counts[same] >= 0 else cut).append(gpu)
        layouts = [layout for layout in machine.layouts for _ in range(counts["cut", at, layout])]
        for gpu in kept:
            gpu.machine = machine._replace(layouts=())
        for gpu, layout in zip(cut, layouts, strict=True):
            gpu.slices, gpu.machine = (
                [],
                machine._replace(layouts=(layout,)) if self.rules.uniform else machine,
            )
        slots = {
            "moved": self._free(kept, at, counts),
            "new": [(gpu, name) for gpu, layout in zip(cut, layouts, strict=True) for name in layout],
        }
        for how, own_slots in slots.items():
            spread((c for c in self.choices for _ in range(counts[how, at, c])), own_slots, gpus, loss)
        return units

    def _free(
        self, kept: Sequence[PlacedGpu], at: int, counts: Counter[object]
    ) -> list[tuple[PlacedGpu, str]]:
        """Take each model's slices from where it has most."""
        loss, slots = self.rules.loss, []
        held = holdings(kept, loss)
        for choice in dict.fromkeys(choice for gpu in kept for choice in gpu.slices):
            if not (count := counts["freed", at, choice]):
                continue
            load, holders = held[choice.model], [gpu for gpu in kept for own in gpu.slices if own == choice]
            for _ in range(count):
                gpu = (
                    max(reversed(holders), key=lambda gpu: load[gpu.lost_with(loss)]) if loss else holders[-1]
                )
                holders.remove(gpu)
                gpu.slices.remove(choice)
                load[gpu.lost_with(loss)] -= choice.share
                slots.append((gpu, choice.slice))
        return slots


def weight_of(machine: Machine, rules: Rules) -> float:
    """What a GPU adds to a fleet's size: 1, or its price where the plan is for the least cost."""
    return machine.price / min(rules.prices.values(), default=math.inf) if rules.minimise == "cost" else 1


def _contents(gpu: PlacedGpu) -> _Contents:
    return tuple(sorted(gpu.slices, key=lambda c: (c.slice, c.model, c.tuning or "")))


def _kind(unit: Unit) -> tuple[_Contents, ...]:
    return tuple(sorted(map(_contents, unit), key=lambda own: [(c.slice, c.model, c.share) for c in own]))
