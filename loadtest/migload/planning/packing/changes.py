"""From a fleet that exists to one that holds the traffic, with the fewest changes."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from migload.planning.packing.change_milp import MOVE_EFFORT, ChangeMilp, Count, Unit, UnitGroup, weight_of
from migload.planning.packing.milp import SliceOption
from migload.planning.packing.packer import TARGET_MARGIN, Packer, Packing
from migload.planning.packing.placement import SLACK, PlacedGpu, fill, occupy, reinforce, shares

# Before a GPU is added, up to this share of the fleet is cut again. More is cut only where the fleet would
# end further than this above one that is planned from nothing.
_WILLING_CUTS = 0.03
_MOST_EXCESS = 0.02
_MOST_NAMED_COLUMNS = 600
_RESERVE_ROUNDS = 4
# A budget that is too small leaves no room at all, and the solver needs some.
_NEARLY = 0.99

_Ranges = Mapping[Count, tuple[float, float]]


class FleetChanger:
    """`fresh` is the fleet for the same traffic from nothing, which tells how large the new one may be."""

    def __init__(self, packer: Packer, before: Sequence[PlacedGpu], fresh: Packing) -> None:
        self._packer, self._rules, self._before, self._fresh = packer, packer.rules, before, fresh
        self._machines = {machine.hardware: machine for machine in packer.machines}
        used = {gpu.machine.hardware for gpu in fresh.gpus}
        self._addable = [machine for machine in packer.machines if machine.hardware in used]
        units = defaultdict[Hashable, list[PlacedGpu]](list)
        for gpu in before:
            units[gpu.node if self._rules.gpus_per_node else gpu].append(gpu)
        self._units: list[Unit] = list(units.values())
        self._size = self._rules.node_gpus * self._size_of([unit[0] for unit in self._units])
        self._near = self._size_of(fresh.gpus) * (1 + _MOST_EXCESS)
        self._scale = _NEARLY * fresh.holds if fresh.short else 1

    def pack(self) -> Packing:
        gpus = self._unchanged() or min(self._tries(), key=self._badness, default=None)
        # Survival rests on guesses, which may end well above the fresh fleet.
        too_large = gpus and len(self._machines) == 1 and self._size_of(gpus) > max(self._size, self._near)
        if not gpus or too_large:
            gpus = self._finished(self._overlaid(len(self._units) if too_large else 0))
        return replace(self._fresh, gpus=gpus, holds=self._packer.holds(gpus))

    def _unchanged(self) -> list[PlacedGpu] | None:
        rules, gpus = self._rules, [replace(gpu, slices=list(gpu.slices)) for gpu in self._before]
        cuts = {(gpu.machine.hardware, tuple(sorted(c.slice for c in gpu.slices))) for gpu in gpus}
        alike = len({(hardware.gpu_type, cut) for hardware, cut in cuts}) == len(
            {h.gpu_type for h, _ in cuts}
        )
        alike &= all(cut in (tuple(sorted(own)) for own in self._machines[h].layouts) for h, cut in cuts)
        earlier = rules.existing and rules.existing.fresh_gpu_count
        less_traffic = not earlier or len(self._fresh.gpus) < earlier
        fine = (
            len(gpus) == rules.node_gpus * len(self._units) <= (rules.gpu_budget or math.inf)
            and (self._size <= self._near or not less_traffic)
            and (alike or not rules.uniform)
            and all(choice.share for gpu in gpus for choice in gpu.slices)
        )
        return gpus if fine and self._holds(gpus) else None

    def _tries(self) -> Iterator[list[PlacedGpu]]:
        """Survival is exact for a few units at a time. Otherwise it rests on reserves, which are guesses."""
        if groups := self._some_named():
            frozen = (gpu for group in groups if group.frozen for unit in group.units for gpu in unit)
            if gpus := self._solve(groups, shares(frozen, self._rules.loss)[1]):
                yield (gpus := self._finished(gpus))
                if self._badness(gpus)[0] <= self._near:
                    return
        groups = [
            UnitGroup(
                machine, self._units_of(self._units, hardware), math.inf if machine in self._addable else 0
            )
            for hardware, machine in self._machines.items()
        ]
        serving = shares(self._before, self._rules.loss)[1]
        reserve = shares(self._fresh.gpus, self._rules.loss)[1] | {m: s for m, s in serving.items() if s}
        for _ in range(_RESERVE_ROUNDS):
            if not (gpus := self._solve(groups, reserve)):
                return
            losses = shares(gpus, self._rules.loss)[1]
            if not (enough := self._holds(gpus)):
                cuts = list(dict.fromkeys(gpu.machine for gpu in gpus if gpu.machine.layouts))
                machines = cuts if self._rules.uniform else list(self._machines.values())
                reinforce(gpus, self._packer.choices, machines, self._rules)
            if len(gpus) <= (self._rules.gpu_budget or math.inf):
                yield self._finished(gpus)
            if enough:
                return
            reserve = {model: max(share, losses[model]) for model, share in reserve.items()}

    def _some_named(self) -> list[UnitGroup] | None:
        """Each new unit by itself, and as many of the old ones as can be solved. The others are frozen."""
        rules = self._rules
        if not rules.loss or rules.lost_gpus != rules.node_gpus:
            return None
        more = max(0, len(self._fresh.gpus) // rules.node_gpus - len(self._units)) + 2
        new = [UnitGroup(machine, most_added=1, named=True) for machine in self._addable for _ in range(more)]
        if (room := _MOST_NAMED_COLUMNS // len(self._packer.choices) - len(new)) < 2:
            return None
        stride = math.ceil(len(self._units) / room)
        rest = [unit for at, unit in enumerate(self._units) if at % stride]
        return [
            *(
                UnitGroup(self._machines[u[0].machine.hardware], [u], named=True)
                for u in self._units[::stride]
            ),
            *new,
            *(
                UnitGroup(machine, units, frozen=True)
                for hardware, machine in self._machines.items()
                if (units := self._units_of(rest, hardware))
            ),
        ]

    def _solve(self, groups: Sequence[UnitGroup], reserve: Mapping[str, float]) -> list[PlacedGpu] | None:
        """The size is settled first, by a rule that never gives more traffic fewer GPUs. Then the changes."""
        rules, seconds = self._rules, 0.3 * self._rules.time_limit_s
        milp = ChangeMilp(groups, self._packer.choices, rules, self._scale, reserve)
        budget: _Ranges = {"gpus": (0, rules.gpu_budget or math.inf)}
        growing: _Ranges = {**budget, "removed": (0, 0)}
        shrinking: _Ranges = {**budget, "added": (0, 0)}
        willing, near = math.ceil(_WILLING_CUTS * len(self._before)), self._near
        gentle = milp.solve({"size": 1}, {**growing, "effort": (0, willing)}, seconds)
        # A fresh fleet may be small by a better kind of GPU, which is no reason to give up the old ones.
        if len(self._machines) > 1 and (smallest := milp.solve({"size": 1}, growing, seconds)):
            near = max(near, self._size_of(_gpus(smallest)))
        least = min(self._size, self._size_of(self._fresh.gpus))
        most = max(self._size, min(near, self._size_of(_gpus(gentle)) if gentle else math.inf))
        hint = MOVE_EFFORT / 10
        goal: dict[Count, float] = {"effort": 1, "added": hint, "removed": -hint}
        if rules.minimise == "energy":
            goal["watts"] = hint / 10 / max(choice.watts for choice in self._packer.choices)
        ranges: _Ranges = {**(growing if most > self._size else shrinking), "size": (least, most)}
        units = milp.solve(goal, ranges, seconds) or gentle
        # A budget may be met only by swapping GPUs for those of another kind.
        units = units or milp.solve(goal | {"size": 2, "removed": 4 * rules.node_gpus}, budget, seconds)
        return _gpus(units) if units else None

    def _overlaid(self, least_units: int) -> list[PlacedGpu]:
        """The last resort: the fresh fleet, on the old GPUs that are most like its own.

        Some of its units come twice if it has too few, so that more traffic never gives fewer GPUs.
        """
        size, gpus = self._rules.node_gpus, list[PlacedGpu]()
        fresh: list[Unit] = [self._fresh.gpus[at : at + size] for at in range(0, len(self._fresh.gpus), size)]
        fresh = list(itertools.islice(itertools.cycle(fresh), max(least_units, len(fresh))))
        for at, (unit, old) in enumerate(zip(fresh, _partners(fresh, self._units), strict=True)):
            node = old[0].node if old else -1 - at
            places = _partners([[gpu] for gpu in unit], [[gpu] for gpu in old])
            for gpu, place in zip(unit, places, strict=True):
                gpus.append(PlacedGpu(gpu.machine, list(gpu.slices), node, place[0].was if place else None))
        return gpus

    def _finished(self, gpus: list[PlacedGpu]) -> list[PlacedGpu]:
        """With the free room of new cuts in use. Old GPUs and nodes keep their order, before new ones."""
        occupy(gpus, self._packer.choices, self._rules)
        if self._rules.minimise != "energy":
            fill(gpus, self._packer.choices, TARGET_MARGIN)
        old = {gpu.node for gpu in gpus if gpu.was is not None}
        numbers = itertools.count(1 + max(gpu.node or 0 for gpu in self._before))
        nodes = {node: next(numbers) for node in dict.fromkeys(gpu.node for gpu in gpus) if node not in old}
        for gpu in gpus:
            gpu.node = nodes.get(gpu.node, gpu.node) if self._rules.gpus_per_node else None
        return sorted(gpus, key=lambda gpu: (gpu.node or 0, math.inf if gpu.was is None else gpu.was))

    def _badness(self, gpus: Sequence[PlacedGpu]) -> tuple[float, float]:
        moves = [moves_between(self._before[gpu.was], gpu) for gpu in gpus if gpu.was is not None]
        effort = sum(1 if own is None else MOVE_EFFORT * len(own) for own in moves)
        return self._size_of(gpus) * (self._size_of(gpus) > self._size), effort

    def _holds(self, gpus: Sequence[PlacedGpu]) -> bool:
        return self._packer.holds(gpus) >= self._scale - SLACK

    def _size_of(self, gpus: Sequence[PlacedGpu]) -> float:
        return math.fsum(weight_of(gpu.machine, self._rules) for gpu in gpus)

    @staticmethod
    def _units_of(units: Sequence[Unit], hardware: Hashable) -> list[Unit]:
        return [unit for unit in units if unit[0].machine.hardware == hardware]


def _gpus(units: Sequence[Unit]) -> list[PlacedGpu]:
    return [gpu for unit in units for gpu in unit]


def _partners(new: Sequence[Unit], old: Sequence[Unit]) -> list[Unit]:
    """For each new unit an old one of its hardware, or none: first with its slices, then with its cuts."""
    partners: list[Unit] = [()] * len(new)

    def key(unit: Unit, fields: Sequence[str]) -> Hashable:
        each = (
            sorted(str([getattr(c, name) for name in fields]) for c in gpu.slices if fields) for gpu in unit
        )
        return unit[0].machine.hardware, frozenset(map(tuple, each))

    for fields in (("slice", "model", "tuning"), ("slice",), ()):
        free = defaultdict[Hashable, list[Unit]](list)
        for unit in reversed(old):
            free[key(unit, fields)].append(unit)
        for at, unit in enumerate(new):
            if not partners[at] and (alike := free[key(unit, fields)]):
                partners[at] = alike.pop()
        old = [unit for own in free.values() for unit in reversed(own)]
    return partners


def moves_between(old: PlacedGpu, new: PlacedGpu) -> dict[int, SliceOption] | None:
    """What the slices that change get, by their places on the old GPU. None if it must be cut again."""
    if Counter(choice.slice for choice in old.slices) != Counter(choice.slice for choice in new.slices):
        return None
    coming, going = list(new.slices), []
    for at, choice in enumerate(old.slices):
        if choice in coming:
            coming.remove(choice)
        else:
            going.append(at)
    by_size = sorted(going, key=lambda at: old.slices[at].slice), sorted(coming, key=lambda c: c.slice)
    return dict(sorted(zip(*by_size, strict=True)))
