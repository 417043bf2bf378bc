"""The MILP: how many GPUs get each legal layout, and how many slices each model gets."""

import contextlib
import ctypes
import os
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from migload.common.arrays import Floats
from migload.planning.format.rules import Rules
from migload.profiles.curves import Hardware

Measure = Literal["gpus", "cost", "watts", "compute", "scale"]
Terms = dict[int, float]
Row = tuple[Terms, float]
"""A sum of columns, and the most that it may be."""

MAX_GPUS = 10_000


class SliceOption(NamedTuple):
    """A way to use one slice."""

    model: str
    """Packing takes each pool for a model, by its name."""
    hardware: Hardware
    slice: str
    share: float
    """Its capacity over the model's rate."""
    watts: float = 0.0
    compute: int = 1
    tuning: str | None = None
    """Names the setting of a slice that exists, where that is not the best one."""

    @property
    def least_compute(self) -> float:
        """What all of the model's traffic takes on such slices."""
        return self.compute * max(1, 1 / self.share)


class Machine(NamedTuple):
    """A GPU type that the plan may use."""

    hardware: Hardware
    layouts: tuple[tuple[str, ...], ...]
    price: float = 1.0
    idle_w: float = 0.0


class GpuPool(NamedTuple):
    """GPUs of one kind by their layouts, and the slices to put on them."""

    machine: Machine
    layouts: list[tuple[str, ...]]
    choices: list[SliceOption]


@dataclass(frozen=True)
class Solution:
    pools: list[GpuPool]
    value: float
    bound: float
    """What the solver proved about the best value."""


@dataclass
class IntegerProgram:
    """Its columns are counts, but for the first, which is the scale of the traffic."""

    _columns: dict[Hashable, int] = field(default_factory=lambda: {"scale": 0}, init=False)

    def _column(self, *key: Hashable) -> int:
        return self._columns.setdefault(key, len(self._columns))

    def _optimum(
        self, goal: Terms, rows: Sequence[Row], scale: tuple[float, float], seconds: float, gap: float
    ) -> Any:
        from scipy import optimize, sparse

        cost = np.zeros(len(self._columns))
        cost[list(goal)] = list(goal.values())
        lower, upper = np.zeros(len(cost)), np.full(len(cost), np.inf)
        lower[0], upper[0] = scale
        cells = [(value, at, column) for at, (terms, _) in enumerate(rows) for column, value in terms.items()]
        values, *places = zip(*cells, strict=True)
        matrix = sparse.coo_array((values, tuple(places)), shape=(len(rows), len(cost)))
        with _stdout_silenced():
            return optimize.milp(
                cost,
                integrality=np.minimum(np.arange(len(cost)), 1),
                bounds=optimize.Bounds(lower, upper),
                constraints=optimize.LinearConstraint(matrix, ub=[most for _, most in rows]),
                options={"time_limit": seconds, "mip_rel_gap": gap},
            )

    def _cut_alike(self, gpus: Iterable[tuple[int, Machine, tuple[str, ...]]]) -> Iterator[Row]:
        """These columns count GPUs by their layouts, of which each type may have only one."""
        chosen: dict[str, Terms] = defaultdict(dict)
        for column, machine, layout in gpus:
            used = self._column("used", machine.hardware.gpu_type, layout)
            chosen[machine.hardware.gpu_type][used] = 1
            yield {column: 1, used: -2 * MAX_GPUS}, 0
        yield from ((terms, 1) for terms in chosen.values())


def equal(terms: Terms, value: float) -> list[Row]:
    return [(terms, value), ({column: -factor for column, factor in terms.items()}, -value)]


@dataclass
class Milp(IntegerProgram):
    """Every model gets `scale` times its rate.

    GPUs of a kind are alike, so they are counted and not named, and the size of the MILP does not grow
    with the fleet.

    Surviving a loss depends on what shares a GPU, which counts cannot tell. With a `reserve`, a slice is
    discounted as if its model, at a scale of `near`, will lose that reserve or a slice like it, whichever is
    more. Every fleet that survives passes with an empty reserve, so that gives a lower bound. With `named`
    GPUs of each kind instead, or nodes where a node is what may be lost, survival is exact and the MILP is
    far harder.
    """

    choices: Sequence[SliceOption]
    machines: Sequence[Machine]
    rules: Rules
    reserve: Mapping[str, float] | None = None
    near: float = 1.0
    named: int = 0

    def solve(
        self,
        goal: Measure,
        *,
        scale: tuple[float, float],
        at_most: Mapping[Measure, float],
        seconds: float,
        gap: float = 1e-4,
    ) -> Solution | None:
        """The least `goal`, or the greatest scale. None if no solution exists or was found in time."""
        rows = [*self._supply(), *self._demand(scale[1])]
        if self.rules.gpus_per_node:
            rows += self._whole_nodes(self.rules.gpus_per_node)
        if self.rules.uniform:
            rows += self._cut_alike((column, machine, layout) for column, _, machine, layout in self._gpus())
        rows += [(self._measure(measure), most * (1 + 1e-9)) for measure, most in at_most.items()]
        result = self._optimum(self._measure(goal), rows, scale, seconds, gap)
        if result.x is None:
            return None
        sign = -1 if goal == "scale" else 1
        pools = self._read(result.x.round().astype(int).tolist())
        return Solution(pools, sign * result.fun, sign * result.mip_dual_bound)

    @property
    def _pools(self) -> list[Machine]:
        return [machine for machine in self.machines for _ in range(self.named or 1)]

    def _gpus(self) -> Iterator[tuple[int, int, Machine, tuple[str, ...]]]:
        for pool, machine in enumerate(self._pools):
            for layout in machine.layouts:
                yield self._column("gpus", pool, layout), pool, machine, layout

    def _slices(self) -> Iterator[tuple[int, int, SliceOption]]:
        for pool, machine in enumerate(self._pools):
            for choice in self.choices:
                if choice.hardware == machine.hardware:
                    yield self._column("slices", pool, choice), pool, choice

    def _supply(self) -> Iterator[Row]:
        """No more slices of a size are used than the layouts have."""
        rows: dict[tuple[int, str], Terms] = defaultdict(dict)
        counts: dict[int, Terms] = defaultdict(dict)
        for column, pool, choice in self._slices():
            rows[pool, choice.slice][column] = 1
        for column, pool, _, layout in self._gpus():
            counts[pool][column] = 1
            for name in set(layout):
                rows[pool, name][column] = -layout.count(name)
        yield from ((terms, 0) for terms in rows.values())
        yield from ((terms, self.rules.lost_gpus) for terms in counts.values() if self.named)

    def _whole_nodes(self, size: int) -> Iterator[Row]:
        rows: dict[Hashable, Terms] = {}
        for column, pool, machine, _ in self._gpus():
            key = pool if self.rules.loss == "node" else machine.hardware
            rows.setdefault(key, {self._column("nodes", key): -size})[column] = 1
        return (row for terms in rows.values() for row in equal(terms, 0))

    def _demand(self, most: float) -> Iterator[Row]:
        by_model: dict[str, list[tuple[int, int, SliceOption]]] = defaultdict(list)
        for column, pool, choice in self._slices():
            by_model[choice.model].append((column, pool, choice))
        for slices in by_model.values():
            row = {0: 1.0} | {column: -self._usable_share(choice, most) for column, _, choice in slices}
            for lost in range(len(self._pools)) if self.named else [None]:
                yield row | {column: 0 for column, pool, _ in slices if pool == lost}, 0
        if self.reserve is not None:
            yield {column: -1 for column, *_ in self._gpus()}, -2 * self.rules.lost_gpus

    def _usable_share(self, choice: SliceOption, most: float) -> float:
        # Capacity beyond the whole demand is of no use, and leaving it out tightens the relaxation.
        if self.reserve is None or self.named:
            return min(choice.share, most)
        share = min(choice.share, self.near)
        return share * self.near / (self.near + max(share, self.reserve.get(choice.model, 0)))

    def _measure(self, measure: Measure) -> Terms:
        if measure == "scale":
            return {0: -1}
        if measure == "compute":
            return {column: choice.compute for column, _, choice in self._slices()}
        if measure == "watts":
            idle = {column: machine.idle_w for column, _, machine, _ in self._gpus()}
            return idle | {column: choice.watts for column, _, choice in self._slices()}
        return {column: machine.price if measure == "cost" else 1 for column, _, machine, _ in self._gpus()}

    def _read(self, counts: list[int]) -> list[GpuPool]:
        pools = [GpuPool(machine, [], []) for machine in self._pools]
        for column, pool, _, layout in self._gpus():
            pools[pool].layouts.extend([layout] * counts[column])
        for column, pool, choice in self._slices():
            pools[pool].choices.extend([choice] * counts[column])
        return pools


def fewest_kept(
    kinds: Mapping[tuple[float, ...], int], loads: Floats, seconds: float, *, survive: bool
) -> int | None:
    """The fewest GPUs of a fleet that hold each model's load. None if no such choice was found.

    `kinds` counts the GPUs by their share of each model's traffic. The columns are how many of each kind
    stay on, whether any does, and what each model loses with its fullest GPU.
    """
    from scipy import optimize, sparse

    shares, counts = np.array(list(kinds)).T, np.array(list(kinds.values()))
    models, size = shares.shape
    model, kind = np.nonzero(shares * survive)
    each_kind, each_model = sparse.eye_array(size, format="csr"), sparse.eye_array(models, format="csr")
    blocks: list[list[Any]] = [
        [sparse.csr_array(shares), None, -each_model],
        [-each_kind, sparse.diags_array(counts.astype(float)), None],
        [None, sparse.diags_array(-shares[model, kind]) @ each_kind[kind], each_model[model]],
    ]
    least = np.append(loads, np.zeros(size + len(kind)))
    with _stdout_silenced():
        result = optimize.milp(
            np.repeat([1, 0], [size, size + models]),
            constraints=optimize.LinearConstraint(sparse.block_array(blocks), least),
            integrality=np.repeat([1, 0], [2 * size, models]),
            bounds=optimize.Bounds(0, [*counts, *[1] * size, *[np.inf] * models]),
            options={"time_limit": seconds},
        )
    return None if result.x is None else round(result.fun)


@contextlib.contextmanager
def _stdout_silenced() -> Iterator[None]:
    """HiGHS prints stray debugging lines from C++, which would spoil --json."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 1)
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
