"""From the slices on offer to a fleet, in stages: the least that will do, then the widest margin on it."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from migload.common.errors import BadInput, Exit, MigloadError
from migload.planning.curves import Hardware
from migload.planning.plan import Rules
from migload.planning.programme import Choice, Machine, Measure, Pool, Programme, Solution

# Room that is paid for anyway goes to the models, until each holds this multiple of its traffic.
COMFORT = 1.15
MAX_GPUS = 10_000

_GOALS: dict[str, Measure] = {"gpus": "gpus", "cost": "cost", "energy": "watts"}
_SLACK = 1e-6
_SURVIVAL_ROUNDS = 30
_MOST_NAMED_COLUMNS = 1500


class NoPlan(MigloadError):
    """The input is sound, and no fleet meets its SLOs."""

    status = Exit.MISSED


@dataclass
class Gpu:
    hardware: Hardware
    free: list[str]
    slices: list[Choice] = field(default_factory=list)

    def take(self, choice: Choice) -> None:
        self.free.remove(choice.slice)
        self.slices.append(choice)


@dataclass(frozen=True)
class Packing:
    gpus: list[Gpu]
    lower_bound: int
    """On the number of GPUs that hold the whole traffic."""
    holds: float

    @property
    def short(self) -> bool:
        return self.holds < 1 - _SLACK


def _check_size(choices: Sequence[Choice], rules: Rules) -> None:
    best: dict[str, float] = defaultdict(float)
    for choice in choices:
        best[choice.model] = max(best[choice.model], choice.share / choice.compute)
    if (count := max(sum(1 / (7 * share) for share in best.values()), rules.gpu_budget or 0)) > MAX_GPUS:
        raise BadInput(
            f"This plan would have about {count:,.0f} GPUs, and the limit is {MAX_GPUS:,}. Check the rates."
        )


def pack(choices: Sequence[Choice], machines: Sequence[Machine], rules: Rules) -> Packing:
    """Shares are of the traffic with its headroom."""
    _check_size(choices, rules)
    return _Packer(choices, machines, rules).pack()


def fewest_gpus(choices: Sequence[Choice], machines: Sequence[Machine], rules: Rules) -> int:
    """The first stage alone."""
    _check_size(choices, rules)
    return len(_Packer(choices, machines, rules).fewest()[0])


class _Packer:
    def __init__(self, choices: Sequence[Choice], machines: Sequence[Machine], rules: Rules) -> None:
        self.choices, self.machines, self.rules, self.seconds = choices, machines, rules, rules.time_limit_s
        self.models = list(dict.fromkeys(choice.model for choice in choices))
        self.reserve: dict[str, float] | None = {} if rules.survive_gpu_loss else None

    def fewest(self) -> tuple[list[Gpu], float]:
        gpus, lower_bound = self._least("gpus", {})
        if gpus is None:
            raise NoPlan(f"The solver found no fleet in {self.seconds:g} s. Raise --time-limit.")
        return gpus, lower_bound

    def pack(self) -> Packing:
        budget: dict[Measure, float] = {"gpus": self.rules.gpu_budget} if self.rules.gpu_budget else {}
        gpus, lower_bound = self.fewest()
        goal = _GOALS[self.rules.minimise]
        if budget and (goal == "gpus" or len(gpus) > budget["gpus"]):
            gpus = self._most_traffic(gpus, budget)
        else:
            if goal != "gpus":
                gpus = self._least(goal, budget)[0] or gpus
            if goal != "watts":
                gpus = self._widen(gpus, budget | {goal: self._total(gpus, goal)})
        return Packing(gpus, math.ceil(lower_bound - _SLACK), self._holds(gpus))

    def _solve(
        self,
        goal: Measure,
        scale: tuple[float, float],
        at_most: Mapping[Measure, float],
        share: float,
        named: int = 0,
    ) -> Solution | None:
        programme = Programme(self.choices, self.machines, self.reserve, named)
        gap = 5e-3 if goal in ("scale", "compute") else 1e-3
        return programme.solve(goal, scale=scale, at_most=at_most, seconds=share * self.seconds, gap=gap)

    def _least(self, goal: Measure, at_most: Mapping[Measure, float]) -> tuple[list[Gpu] | None, float]:
        """The fleet with the least `goal` that holds the traffic, and a lower bound on that."""
        if self.reserve is not None:
            return self._least_surviving(goal, at_most)
        solution = self._solve(goal, (1, 1), at_most, 0.7)
        return (self._place(solution.pools), solution.bound) if solution else (None, 0)

    def _least_surviving(
        self, goal: Measure, at_most: Mapping[Measure, float]
    ) -> tuple[list[Gpu] | None, float]:
        """Raise each model's reserve to what its placement turns out to need. Then try to beat that."""
        self.reserve, bound = {}, None
        deadline = time.monotonic() + 0.4 * self.seconds
        for _ in range(_SURVIVAL_ROUNDS):
            solution = self._solve(goal, (1, 1), at_most, 0.15 if time.monotonic() < deadline else 0.05)
            if solution is None:
                return self._exactly(goal, at_most, int(at_most.get("gpus", 0))), 0
            bound = solution.bound if bound is None else bound
            gpus = self._place(solution.pools)
            if not self._raise_reserves(gpus, 1):
                total = self._total(gpus, goal)
                if total - (1 - _SLACK if goal == "gpus" else 0.01 * total) > bound:
                    gpus = self._exactly(goal, {**at_most, goal: total * (1 - 1e-4)}, len(gpus)) or gpus
                return gpus, bound
        return None, 0

    def _exactly(
        self, goal: Measure, at_most: Mapping[Measure, float], count: int, scale: tuple[float, float] = (1, 1)
    ) -> list[Gpu] | None:
        if not 0 < count * len(self.choices) <= _MOST_NAMED_COLUMNS:
            return None
        solution = self._solve(goal, scale, at_most, 0.3, named=count)
        return self._place(solution.pools) if solution else None

    def _raise_reserves(self, gpus: list[Gpu], scale: float) -> bool:
        assert self.reserve is not None
        totals, losses = _shares(gpus)
        short = [model for model in self.models if totals[model] - losses[model] < scale - _SLACK]
        for model in short:
            self.reserve[model] = max(min(losses[model], 2 * scale), 1.1 * self.reserve.get(model, 0))
        return bool(short)

    def _most_traffic(self, least: list[Gpu], budget: Mapping[Measure, float]) -> list[Gpu]:
        count = int(budget["gpus"])
        found = [least] if len(least) <= count else []
        self.reserve = None if self.reserve is None else {}
        most = (
            count * 7 * min(max(c.share for c in self.choices if c.model == model) for model in self.models)
        )
        for _ in range(1 if self.reserve is None else 4):
            if solution := self._solve("scale", (0, most), budget, 0.3 if self.reserve is None else 0.1):
                found.append(self._place(solution.pools))
            if not solution or self.reserve is None or not self._raise_reserves(found[-1], solution.value):
                break
        if self.reserve is not None and (exact := self._exactly("scale", budget, count, (0, most))):
            found.append(exact)
        best = max(found, key=self._holds, default=[])
        if not self._holds(best):
            share = "slices on two GPUs" if self.rules.survive_gpu_loss else "a slice"
            raise NoPlan(
                f"A budget of {count} cannot give every model {share}. "
                f"The traffic needs {len(least)} GPUs: raise --gpus."
            )
        return best

    def _widen(self, gpus: list[Gpu], at_most: Mapping[Measure, float]) -> list[Gpu]:
        """For the same outlay, the widest margin for the tightest model, then the least power or space."""
        if (solution := self._solve("scale", (1, COMFORT), at_most, 0.15)) is not None:
            gpus = max(gpus, self._place(solution.pools), key=self._holds)
        metered = all(choice.watts for choice in self.choices)
        margin = min(COMFORT, self._holds(gpus))
        if margin == COMFORT or (metered and len(self.machines) > 1):
            solution = self._solve("watts" if metered else "compute", (margin, margin), at_most, 0.15)
            if solution and self._holds(leaner := self._place(solution.pools)) >= margin - _SLACK:
                gpus = leaner
        self._fill(gpus)
        return gpus

    def _fill(self, gpus: list[Gpu]) -> None:
        totals, _ = _shares(gpus)
        for gpu in gpus:
            for name in list(gpu.free):
                wanted = [
                    c for c in self.choices if c[1:3] == (gpu.hardware, name) and totals[c.model] < COMFORT
                ]
                if choice := min(wanted, key=lambda c: totals[c.model], default=None):
                    gpu.take(choice)
                    totals[choice.model] += choice.share

    def _place(self, pools: list[Pool]) -> list[Gpu]:
        """Deal the slices out: in order, which makes GPUs alike, or each model's as far apart as can be."""
        fleet: list[Gpu] = []
        for pool in pools:
            gpus = [Gpu(pool.hardware, list(layout)) for layout in pool.layouts]
            room: dict[str, list[int]] = defaultdict(list)
            for index, gpu in enumerate(gpus):
                for name in gpu.free:
                    room[name].append(index)
            held: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
            for choice in sorted(pool.choices, key=lambda choice: -choice.share):
                spots, load = room[choice.slice], held[choice.model]
                index = spots[0] if self.reserve is None else min(spots, key=load.__getitem__)
                spots.remove(index)
                load[index] += choice.share
                gpus[index].take(choice)
            fleet += [gpu for gpu in gpus if gpu.slices]
        return fleet

    def _holds(self, gpus: list[Gpu]) -> float:
        totals, losses = _shares(gpus)
        return min(totals[model] - losses[model] * self.rules.survive_gpu_loss for model in self.models)

    def _total(self, gpus: list[Gpu], measure: Measure) -> float:
        machines = {machine.hardware: machine for machine in self.machines}
        if measure == "watts":
            return sum(machines[gpu.hardware].idle_w + sum(c.watts for c in gpu.slices) for gpu in gpus)
        return sum(machines[gpu.hardware].price if measure == "cost" else 1 for gpu in gpus)


def _shares(gpus: list[Gpu]) -> tuple[dict[str, float], dict[str, float]]:
    """Each model's capacity in all, and on the GPU that has most of it."""
    totals: dict[str, float] = defaultdict(float)
    losses: dict[str, float] = defaultdict(float)
    for gpu in gpus:
        here: dict[str, float] = defaultdict(float)
        for choice in gpu.slices:
            here[choice.model] += choice.share
        for model, share in here.items():
            totals[model] += share
            losses[model] = max(losses[model], share)
    return totals, losses
