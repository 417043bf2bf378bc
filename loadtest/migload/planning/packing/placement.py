"""Which slice goes on which GPU, once the MILP has counted them. Shares are of a model's traffic."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from migload.planning.format.existing import Loss
from migload.planning.format.rules import Rules
from migload.planning.packing.milp import GpuPool, Machine, SliceOption

# The solver's own tolerance.
SLACK = 1e-6


@dataclass(eq=False)
class PlacedGpu:
    machine: Machine
    slices: list[SliceOption] = field(default_factory=list)
    node: int | None = None
    was: int | None = None
    """Its place in the fleet that exists."""

    def lost_with(self, loss: Loss | None) -> Hashable:
        """The same for all GPUs that one loss takes."""
        return self.node if loss == "node" else self

    def has_room(self, choice: SliceOption) -> bool:
        if choice.hardware != self.machine.hardware:
            return False
        return _legal(tuple(sorted(c.slice for c in (*self.slices, choice))), self.machine.layouts)

    def share(self, model: str) -> float:
        return sum(choice.share for choice in self.slices if choice.model == model)


@lru_cache(maxsize=4096)
def _legal(names: tuple[str, ...], layouts: tuple[tuple[str, ...], ...]) -> bool:
    return any(Counter(names) <= Counter(layout) for layout in layouts)


def assign(pools: Sequence[GpuPool], loss: Loss | None, per_node: int | None) -> list[PlacedGpu]:
    """Assign the slices in order, which makes GPUs alike, or each model's so that a `loss` takes least."""
    fleet: list[PlacedGpu] = []
    for pool in pools:
        gpus = [PlacedGpu(pool.machine) for _ in pool.layouts]
        if loss == "node" and per_node:
            # Dealt like cards, so that each node gets its part of each layout.
            for at, gpu in enumerate(gpus):
                gpu.node = len(fleet) + at % (len(gpus) // per_node)
        slots = [(gpu, name) for gpu, layout in zip(gpus, pool.layouts, strict=True) for name in layout]
        spread(pool.choices, slots, gpus, loss)
        fleet += gpus
    return [gpu for gpu in fleet if gpu.slices]


def spread(
    choices: Iterable[SliceOption],
    slots: Sequence[tuple[PlacedGpu, str]],
    fleet: Sequence[PlacedGpu],
    loss: Loss | None,
) -> None:
    """Put each slice in a slot of its size: the first, or one where a `loss` takes least of its model."""
    room: dict[str, dict[Hashable, list[PlacedGpu]]] = defaultdict(lambda: defaultdict(list))
    for gpu, name in slots:
        room[name][loss and gpu.lost_with(loss)].append(gpu)
    held = holdings(fleet, loss)
    for choice, count in sorted(Counter(choices).items(), key=lambda pair: -pair[0].share):
        free, load = room[choice.slice], held[choice.model]
        # Among equals the roomiest goes first, which leaves later models a choice.
        heap = [(load.get(key, 0), -len(own), at, key) for at, (key, own) in enumerate(free.items()) if own]
        heapq.heapify(heap)
        for _ in range(count):
            *_, at, key = heapq.heappop(heap)
            free[key].pop(0).slices.append(choice)
            load[key] += choice.share
            if free[key]:
                heapq.heappush(heap, (load[key], -len(free[key]), at, key))


def whole_nodes(gpus: Sequence[PlacedGpu], size: int | None) -> list[PlacedGpu]:
    """Node by node, with empty GPUs in the places that are left. Those of no node fill nodes in order."""
    if not size:
        return list(gpus)
    groups: dict[tuple[Machine, int | None], list[PlacedGpu]] = defaultdict(list)
    for gpu in gpus:
        groups[gpu.machine, gpu.node].append(gpu)
    fleet: list[PlacedGpu] = []
    for (machine, _), own in groups.items():
        fleet += own + [PlacedGpu(machine) for _ in range(-len(own) % size)]
    for at, gpu in enumerate(fleet):
        gpu.node = at // size
    return fleet


def scatter(pools: Sequence[GpuPool]) -> list[PlacedGpu]:
    """Spread the slices with no regard for the pools' layouts, which may keep all of one size on one GPU.

    A slice that finds no room is left out.
    """
    fleet: list[PlacedGpu] = []
    for pool in pools:
        used = dict.fromkeys((PlacedGpu(pool.machine) for _ in pool.layouts), 0)
        held: dict[str, dict[PlacedGpu, float]] = defaultdict(dict)
        for choice in sorted(pool.choices, key=lambda choice: (-choice.compute, -choice.share)):
            load = held[choice.model]
            ranked = sorted(used, key=lambda gpu: (load.get(gpu, 0), used[gpu]))
            if gpu := next((gpu for gpu in ranked if gpu.has_room(choice)), None):
                gpu.slices.append(choice)
                used[gpu] += choice.compute
                load[gpu] = load.get(gpu, 0) + choice.share
        fleet += [gpu for gpu in used if gpu.slices]
    return fleet


def holdings(gpus: Iterable[PlacedGpu], loss: Loss | None) -> dict[str, dict[Hashable, float]]:
    """Each model's capacity, by the loss that would take it."""
    held: dict[str, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for gpu in gpus:
        for choice in gpu.slices:
            held[choice.model][gpu.lost_with(loss)] += choice.share
    return held


def shares(gpus: Iterable[PlacedGpu], loss: Loss | None = None) -> tuple[dict[str, float], dict[str, float]]:
    """Each model's capacity in all, and the most of it that a `loss` takes."""
    totals: dict[str, float] = defaultdict(float)
    losses: dict[str, float] = defaultdict(float)
    for model, own in holdings(gpus, loss).items():
        totals[model], losses[model] = sum(own.values()), max(own.values()) if loss else 0
    return totals, losses


def fill(gpus: Sequence[PlacedGpu], choices: Sequence[SliceOption], enough: float) -> None:
    """Give the room that is left to the tightest models, while they have less than `enough`."""
    totals, _ = shares(gpus)
    for gpu in gpus:
        while wanted := [c for c in choices if totals[c.model] < enough - SLACK and gpu.has_room(c)]:
            choice = min(wanted, key=lambda c: (totals[c.model], -c.share))
            gpu.slices.append(choice)
            totals[choice.model] += choice.share


def occupy(gpus: Sequence[PlacedGpu], choices: Sequence[SliceOption], rules: Rules) -> None:
    """Give the tightest models every slice of a uniform cut, and the room that whole nodes have left."""
    totals, _ = shares(gpus)
    every = rules.uniform or (rules.gpus_per_node and rules.minimise != "energy")
    for gpu in (gpu for gpu in gpus if every or not gpu.slices):
        while wanted := [choice for choice in choices if gpu.has_room(choice)]:
            choice = min(wanted, key=lambda c: (totals[c.model], -c.share / c.compute))
            gpu.slices.append(choice)
            totals[choice.model] += choice.share


def reinforce(
    gpus: list[PlacedGpu], choices: Sequence[SliceOption], machines: Sequence[Machine], rules: Rules
) -> None:
    """Add slices, on new GPUs or nodes if need be, until every model survives any one loss."""
    loss, nodes = rules.loss, itertools.count(1 + max(gpu.node or 0 for gpu in gpus))
    held = holdings(gpus, loss)
    for model in dict.fromkeys(choice.model for choice in choices):
        own, load = [choice for choice in choices if choice.model == model], held[model]
        while (lack := 1 + (most := max(load.values())) - sum(load.values())) > SLACK:
            spare = [PlacedGpu(machine) for machine in machines]
            # What goes beyond the model's fullest GPU or node would only raise the worst loss.
            gains = {
                (gpu, choice): min(lack, choice.share, most - here) / choice.compute
                for gpu in [*gpus, *spare]
                if (here := load.get(gpu.lost_with(loss), 0)) < most - SLACK
                for choice in own
                if gpu.has_room(choice)
            }
            gpu, choice = max(gains, key=lambda pair: (pair[0] not in spare, gains[pair]))
            if gpu in spare:
                gpu.node = next(nodes) if rules.gpus_per_node else None
                gpus += [gpu, *(PlacedGpu(gpu.machine, node=gpu.node) for _ in range(rules.node_gpus - 1))]
            gpu.slices.append(choice)
            load[gpu.lost_with(loss)] += choice.share
