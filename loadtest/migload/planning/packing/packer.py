"""From slice capacities to a fleet, in two stages: the smallest fleet, then the widest margin on it."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from migload.common.errors import BadInput
from migload.planning.format.rules import Rules
from migload.planning.packing.layouts import of_one_size
from migload.planning.packing.milp import MAX_GPUS, GpuPool, Machine, Measure, Milp, SliceOption, Solution
from migload.planning.packing.placement import (
    SLACK,
    PlacedGpu,
    assign,
    fill,
    occupy,
    reinforce,
    scatter,
    shares,
    whole_nodes,
)
from migload.planning.plan import NoPlan

# Room that is paid for anyway goes to the models, until each holds this multiple of its traffic.
TARGET_MARGIN = 1.15

_Limits = Mapping[Measure, float]

_GOALS: dict[str, Measure] = {"gpus": "gpus", "cost": "cost", "energy": "watts"}
_SURVIVAL_ROUNDS = 6
_MOST_NAMED_COLUMNS = 1500
_MOST_SCATTERED_GPUS = 300


@dataclass(frozen=True)
class Packing:
    gpus: list[PlacedGpu]
    lower_bound: int
    """On the number of GPUs that hold the whole traffic."""
    holds: float
    needed: int
    """The GPUs of the smallest fleet that was found to hold it."""

    def __post_init__(self) -> None:
        """The same fleet is simulated in the same way, however it came about."""
        for gpu in self.gpus:
            gpu.slices.sort(key=lambda choice: (-choice.share, choice.model, choice.slice))

    @property
    def short(self) -> bool:
        return self.holds < 1 - SLACK


def _check_size(choices: Sequence[SliceOption], rules: Rules) -> None:
    best: dict[str, float] = defaultdict(float)
    for choice in choices:
        best[choice.model] = max(best[choice.model], choice.share / choice.compute)
    if (
        count := max(sum(1 / ((rules.cores or 7) * share) for share in best.values()), rules.gpu_budget or 0)
    ) > MAX_GPUS:
        raise BadInput(
            f"This plan would have about {count:,.0f} GPUs, and the limit is {MAX_GPUS:,}. Check the rates."
        )


class Packer:
    """Shares are of the traffic with its headroom."""

    def __init__(self, choices: Sequence[SliceOption], machines: Sequence[Machine], rules: Rules) -> None:
        _check_size(choices, rules)
        if rules.uniform and not rules.mixed_sizes:
            machines = [machine._replace(layouts=of_one_size(machine.layouts)) for machine in machines]
        self.choices, self.machines, self.rules, self.seconds = choices, machines, rules, rules.time_limit_s
        self.models = list(dict.fromkeys(choice.model for choice in choices))
        self.reserve: dict[str, float] | None = {} if rules.loss else None
        self.near = 1.0

    def fewest(self) -> tuple[list[PlacedGpu], float]:
        """The first stage alone: the fewest GPUs, and a lower bound on their number."""
        gpus, lower_bound = self._least("gpus", {})
        if gpus is None and self.rules.uniform:
            mixed = "" if self.rules.mixed_sizes else ", or add --mixed-sizes"
            raise NoPlan(
                "No one cut was found that has a slice for every model within its SLO. Profile the models on "
                f"a size that they share{mixed}."
            )
        if gpus is None:
            raise NoPlan(f"The solver found no fleet in {self.seconds:g} s. Raise --time-limit.")
        return gpus, lower_bound

    def cheapest(self, seconds: float) -> list[PlacedGpu]:
        """The first stage for the plan's own goal, with no budget and in about this long."""
        self.seconds, goal = seconds, _GOALS[self.rules.minimise]
        return (self._least(goal, {})[0] if goal != "gpus" else None) or self.fewest()[0]

    def least_cost(self, seconds: float) -> float:
        """What the `cheapest` fleet takes of the plan's own goal."""
        return _total(self.cheapest(seconds), _GOALS[self.rules.minimise])

    def most_held(self, count: int, seconds: float) -> float:
        """The share of the traffic that this many GPUs can be cut for, or 0 if no way was found."""
        self.seconds = seconds
        try:
            return self.holds(self._most_traffic([], {"gpus": count}))
        except NoPlan:
            return 0.0

    def pack(self) -> Packing:
        budget: dict[Measure, float] = {"gpus": self.rules.gpu_budget} if self.rules.gpu_budget else {}
        gpus, lower_bound = self.fewest()
        goal, needed, step = _GOALS[self.rules.minimise], len(gpus), self.rules.node_gpus
        if budget and (goal == "gpus" or len(gpus) > budget["gpus"]):
            gpus = self._most_traffic(gpus, budget)
        else:
            if goal != "gpus":
                gpus = self._least(goal, budget)[0] or gpus
            if goal != "watts":
                gpus = self._widen(gpus, budget | {goal: _total(gpus, goal)})
        return Packing(
            _like_together(gpus), step * math.ceil(lower_bound / step - SLACK), self.holds(gpus), needed
        )

    def holds(self, gpus: Sequence[PlacedGpu]) -> float:
        totals, losses = shares(gpus, self.rules.loss)
        return min(totals[model] - losses[model] for model in self.models)

    def _solve(
        self, goal: Measure, scale: tuple[float, float], at_most: _Limits, share: float, named: int = 0
    ) -> Solution | None:
        """One MILP, in this `share` of the time limit."""
        milp = Milp(self.choices, self.machines, self.rules, self.reserve, self.near, named)
        gap = 5e-3 if goal in ("scale", "compute") else 1e-3
        return milp.solve(goal, scale=scale, at_most=at_most, seconds=share * self.seconds, gap=gap)

    def _least(self, goal: Measure, at_most: _Limits) -> tuple[list[PlacedGpu] | None, float]:
        """The fleet with the least `goal` that holds the traffic, and a lower bound on that."""
        if goal == "watts" and self.rules.loss == "node":
            # The MILP takes the reserve to be at work, so it would add a node to make that smaller.
            fewest = min(len(self.fewest()[0]), at_most.get("gpus", math.inf))
            limits: list[_Limits] = [at_most, {"gpus": fewest}]
            fleets = (self._least_surviving(goal, own)[0] for own in limits)
            return min(filter(None, fleets), key=_drawn_w, default=None), 0
        if self.rules.loss:
            return self._least_surviving(goal, at_most)
        solution = self._solve(goal, (1, 1), at_most, 0.7)
        return (self._place(solution.pools), solution.bound) if solution else (None, 0)

    def _least_surviving(self, goal: Measure, at_most: _Limits) -> tuple[list[PlacedGpu] | None, float]:
        """Raise each model's reserve to what its placement turns out to need. Then try to beat that."""
        found, bound = self._reinforced(goal, at_most)
        if not found:
            return None, 0
        best = min(found, key=lambda gpus: _total(gpus, goal))
        if goal != "gpus":
            return self._exactly(goal, {**at_most, goal: _total(best, goal)}, len(best)) or best, bound
        deadline = time.monotonic() + 0.3 * self.seconds
        while (count := len(best) - self.rules.node_gpus) > bound - SLACK and time.monotonic() < deadline:
            # The solver finds its way far better when it may start from a part of the traffic.
            fewer = self._exactly("scale", {"gpus": count}, count, (0, 1.01))
            if not fewer or self.holds(fewer) < 1 - SLACK:
                break
            best = fewer
        return best, bound

    def _reinforced(self, goal: Measure, at_most: _Limits) -> tuple[list[list[PlacedGpu]], float]:
        """Fleets that survive, and a lower bound."""
        self.reserve, self.near = {}, 1.0
        found: list[list[PlacedGpu]] = []
        deadline = time.monotonic() + 0.3 * self.seconds
        solution = self._solve(goal, (1, 1), at_most, 0.3)
        bound = solution.bound if solution else 0
        if solution and goal == "gpus":
            solution, bound = self._evenly_reserved(solution)
        # Later reserves are guesses, and prove nothing.
        for _ in range(_SURVIVAL_ROUNDS):
            if solution is None:
                break
            if self.rules.loss == "node":
                # Whole nodes have room left, and it helps only where it is shared among the models.
                limits = {**at_most, goal: max(bound, solution.value)}
                solution = self._solve("scale", (1, 2), limits, 0.1) or solution
            short = self._raise_reserves(gpus := self._lay_out(solution.pools), 1)
            cuts = list(dict.fromkeys(gpu.machine for gpu in gpus))
            reinforce(gpus, self.choices, cuts if self.rules.uniform else self.machines, self.rules)
            occupy(gpus, self.choices, self.rules)
            found += [gpus] if len(gpus) <= at_most.get("gpus", math.inf) else []
            if not short or time.monotonic() > deadline or (goal == "gpus" and len(gpus) < bound + SLACK):
                break
            solution = self._solve(goal, (1, 1), at_most, 0.1)
        return found, bound

    def _evenly_reserved(self, solution: Solution) -> tuple[Solution, float]:
        """Of n GPUs or nodes, one holds at least 1/n of a model. Find the least n that allows for it."""
        step = self.rules.node_gpus
        count = step * math.ceil(solution.bound / step - SLACK)
        while True:
            parts = max(2, count // self.rules.lost_gpus)
            self.reserve = dict.fromkeys(self.models, 1 / (parts - 1))
            tighter = self._solve("gpus", (1, 1), {}, 0.1)
            if not tighter or tighter.bound < count + SLACK:
                return tighter or solution, count
            count += step

    def _exactly(
        self, goal: Measure, at_most: _Limits, count: int, scale: tuple[float, float] = (1, 1)
    ) -> list[PlacedGpu] | None:
        named = count // self.rules.lost_gpus
        if not 0 < named * len(self.choices) <= _MOST_NAMED_COLUMNS:
            return None
        solution = self._solve(goal, scale, at_most, 0.3, named=named)
        return self._place(solution.pools) if solution else None

    def _raise_reserves(self, gpus: list[PlacedGpu], scale: float) -> bool:
        assert self.reserve is not None
        totals, losses = shares(gpus, self.rules.loss)
        short = [model for model in self.models if totals[model] - losses[model] < scale - SLACK]
        for model in short:
            self.reserve[model] = max(min(losses[model], scale), self.reserve.get(model, 0))
        return bool(short)

    def _most_traffic(self, least: list[PlacedGpu], budget: _Limits) -> list[PlacedGpu]:
        count = int(budget["gpus"])
        found = [least] if len(least) <= count else []
        self.reserve = None if self.reserve is None else {}
        best_shares = (max(c.share for c in self.choices if c.model == model) for model in self.models)
        most = count * (self.rules.cores or 7) * min(best_shares)
        for _ in range(1 if self.reserve is None else 4):
            if solution := self._solve("scale", (0, most), budget, 0.3 if self.reserve is None else 0.15):
                found.append(self._place(solution.pools))
            if not solution or not solution.value or self.reserve is None:
                break
            self.near = solution.value
            self._raise_reserves(found[-1], self.near)
        if self.reserve is not None and (exact := self._exactly("scale", budget, count, (0, most))):
            found.append(exact)
        best = max(found, key=self.holds, default=[])
        if not self.holds(best):
            share = f"slices on two {self.rules.lost_unit}s" if self.rules.loss else "a slice"
            raise NoPlan(
                f"No way was found to give every model {share} within a budget of {count}. "
                f"The traffic needs {len(least)}: raise --gpus."
            )
        return best

    def _widen(self, gpus: list[PlacedGpu], at_most: _Limits) -> list[PlacedGpu]:
        """For the same cost, the widest margin for the tightest model, then the least power or space."""
        self.near = TARGET_MARGIN
        if (solution := self._solve("scale", (1, TARGET_MARGIN), at_most, 0.15)) is not None:
            gpus = max(gpus, self._place(solution.pools), key=self.holds)
        metered = all(choice.watts for choice in self.choices)
        margin = min(TARGET_MARGIN, self.holds(gpus))
        if margin == TARGET_MARGIN or (metered and len(self.machines) > 1):
            solution = self._solve("watts" if metered else "compute", (margin, margin), at_most, 0.15)
            if solution and self.holds(leaner := self._place(solution.pools)) >= margin - SLACK:
                gpus = leaner
        fill(gpus, self.choices, TARGET_MARGIN)
        return gpus

    def _place(self, pools: list[GpuPool]) -> list[PlacedGpu]:
        occupy(gpus := self._lay_out(pools), self.choices, self.rules)
        return gpus

    def _lay_out(self, pools: list[GpuPool]) -> list[PlacedGpu]:
        """Whole nodes may still have empty GPUs."""
        rules = self.rules
        if rules.uniform:
            pools = [p._replace(machine=p.machine._replace(layouts=tuple(p.layouts[:1]))) for p in pools]
        gpus = assign(pools, rules.loss, rules.gpus_per_node)
        if rules.loss == "gpu" and len(gpus) <= _MOST_SCATTERED_GPUS:
            gpus = max(gpus, scatter(pools), key=_evenness)
        return whole_nodes(gpus, rules.gpus_per_node)


def _like_together(gpus: list[PlacedGpu]) -> list[PlacedGpu]:
    """Within each node, so that a layout can count them."""
    kinds = [(gpu.machine.hardware, frozenset(Counter(gpu.slices).items())) for gpu in gpus]
    order = {kind: at for at, kind in enumerate(dict.fromkeys(kinds))}
    places = {gpu: (gpu.node or 0, order[kind]) for gpu, kind in zip(gpus, kinds, strict=True)}
    return sorted(gpus, key=places.__getitem__)


def _evenness(gpus: list[PlacedGpu]) -> float:
    """Higher where more capacity survives a loss, and where it is better shared among the models."""
    totals, losses = shares(gpus, "gpu")
    return sum(math.sqrt(max(0, totals[model] - losses[model])) for model in totals)


def _drawn_w(gpus: list[PlacedGpu]) -> float:
    """With each model's traffic shared among its slices."""
    slices, busy = [choice for gpu in gpus for choice in gpu.slices], defaultdict[str, float](float)
    for choice in slices:
        busy[choice.model] += min(1, choice.share)
    return sum(gpu.machine.idle_w for gpu in gpus) + sum(c.watts / busy[c.model] for c in slices)


def _total(gpus: list[PlacedGpu], measure: Measure) -> float:
    if measure == "watts":
        return sum(gpu.machine.idle_w + sum(choice.watts for choice in gpu.slices) for gpu in gpus)
    return sum(gpu.machine.price if measure == "cost" else 1 for gpu in gpus)
