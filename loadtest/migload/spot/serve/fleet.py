"""Fleets of on-demand and spot GPUs: how many are gone at a random moment, and what each model has left."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.planning.plan import Plan
from migload.readers.availability import Availability

# The number of ways to lose half of them still fits in a double.
MAX_SPOT_GPUS = 1000

# Capacities are whole billionths of a model's rate, so that the order of adding them changes no sum.
_PARTS = 10**9
_ROUNDING = 1000
_MAX_STATES = 2000


@dataclass(frozen=True)
class RateLosses:
    """Each GPU is preempted `per_hour` times for each hour it is up, and then is gone for `recovery_s`."""

    per_hour: float
    recovery_s: float
    together: float = 0.0
    """The share of the preemptions that take every spot GPU at once."""
    pool = MAX_SPOT_GPUS
    """The most spot GPUs that can be had."""

    @property
    def paid_share(self) -> float:
        """The share of the time for which a spot GPU is billed."""
        return (1 - self._gone(self.together)) * (1 - self._gone(1 - self.together))

    def lost(self, gpus: int) -> Floats:
        """The share of the time in which 0, 1, ... `gpus` of them do not serve."""
        from scipy.special import xlog1py, xlogy

        alone, jointly = self._gone(1 - self.together), self._gone(self.together)
        lost = np.arange(gpus + 1)
        chances: Floats = np.exp(log_choose(gpus, lost) + xlogy(lost, alone) + xlog1py(gpus - lost, -alone))
        chances *= 1 - jointly
        chances[-1] += jointly
        return chances

    def _gone(self, share: float) -> float:
        odds = self.per_hour * share * self.recovery_s / 3600
        return odds / (1 + odds)


@dataclass(frozen=True)
class TraceLosses:
    """The fleet's spot GPUs are a random few of the trace's `size`, and so vanish when those did."""

    trace: Availability
    size: int
    cold_start_s: float = 0.0
    """How long a GPU that the trace adds is billed before it serves."""

    @property
    def pool(self) -> int:
        return min(self.size, MAX_SPOT_GPUS)

    @property
    def paid_share(self) -> float:
        return float(self.trace.counts @ self.trace.spans_s / self.trace.length_s / self.size)

    def lost(self, gpus: int) -> Floats:
        up, shares = self._time_by_count
        lost = np.arange(gpus + 1)
        ways = log_choose(self.size - up[:, None], lost) + log_choose(up[:, None], gpus - lost)
        chances: Floats = shares @ np.exp(ways - log_choose(self.size, gpus))
        return chances

    @cached_property
    def _time_by_count(self) -> tuple[NDArray[np.intp], Floats]:
        serving = self.trace.after_cold_start(self.cold_start_s)
        shares = np.bincount(serving.counts, serving.spans_s) / serving.length_s
        return np.flatnonzero(shares), shares[shares > 0]


Losses = RateLosses | TraceLosses


def log_choose(total: int | NDArray[np.intp], chosen: int | NDArray[np.intp]) -> Floats:
    """The logarithm of a binomial coefficient, and minus infinity where there is no way."""
    from scipy.special import gammaln

    rest = np.maximum(total - chosen + 1.0, 0)
    return np.asarray(gammaln(total + 1.0) - gammaln(chosen + 1.0) - gammaln(rest))


@dataclass(frozen=True)
class SpotFleet:
    """Indexes into the plan's nodes, or its GPUs where it has none. A spare is a copy of one."""

    on_demand: tuple[int, ...]
    spot: tuple[int, ...]


@dataclass(frozen=True)
class Capacities:
    models: list[str]
    shares: NDArray[np.int64]
    """By node, then by model."""
    node_gpus: int = 1
    """They are rented and lost together. Where a plan has no nodes, each GPU is one."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        rates: dict[str, float] = {}
        for part in (part for gpu in plan.gpus for part in gpu.slices):
            rates[part.group] = rates.get(part.group, 0) + part.rate
        models = [model for model, rate in rates.items() if rate > 0]
        if not models:
            raise BadInput("The plan serves no traffic. Make one with `migload plan`.")
        size = plan.rules.node_gpus
        shares = np.zeros((-(-len(plan.gpus) // size), len(models)))
        for at, gpu in enumerate(plan.gpus):
            for part in (part for part in gpu.slices if part.group in models):
                shares[at // size, models.index(part.group)] += part.capacity_rps / rates[part.group]
        whole = np.ceil(np.minimum(shares, 1) * _PARTS).astype(np.int64)
        if (short := whole.sum(axis=0) < _PARTS - _ROUNDING).any():
            raise BadInput(
                f"The plan lacks the capacity for '{models[np.argmax(short)]}' even with every GPU up. "
                "Plan again with more GPUs."
            )
        return cls(models, whole, size)

    def gpus(self, nodes: Sequence[int]) -> list[int]:
        return [node * self.node_gpus + at for node in sorted(nodes) for at in range(self.node_gpus)]

    def nodes(self, gpus: Sequence[int]) -> tuple[int, ...]:
        return tuple(gpu // self.node_gpus for gpu in gpus[:: self.node_gpus])

    def attainments(self, fleet: SpotFleet, losses: Losses) -> Floats:
        """For each model, the share of the time in which the GPUs that are up can take all its traffic."""
        lost = losses.lost(len(fleet.spot))
        slack = self.shares[[*fleet.on_demand, *fleet.spot]].sum(axis=0) - _PARTS + _ROUNDING
        at_risk = self.shares[list(fleet.spot)].T.tolist()
        groups = (tuple(sorted(Counter(shares).items())) for shares in at_risk)
        held = np.array([_holds(each, int(spare)) for each, spare in zip(groups, slack, strict=True)])
        return np.clip(1 - (1 - held) @ lost, 0, 1)

    def by_need(self) -> list[int]:
        """The order in which GPUs go on demand: each covers the most of the traffic still uncovered."""
        needed = np.full(len(self.models), _PARTS)
        left, order = list(range(len(self.shares))), []
        while left:
            order.append(left.pop(int(np.argmax(np.minimum(self.shares[left], needed).sum(axis=1)))))
            needed = np.maximum(needed - self.shares[order[-1]], 0)
        return order

    def grow(self, on_demand: Sequence[int], losses: Losses) -> Iterator[tuple[SpotFleet, Floats]]:
        """The plan with its other GPUs as spot, then with one more spare at a time for its weakest model."""
        spot = sorted(set(range(len(self.shares))) - set(on_demand))
        while len(spot) * self.node_gpus <= losses.pool:
            fleet = SpotFleet(tuple(on_demand), tuple(spot))
            attainments = self.attainments(fleet, losses)
            yield fleet, attainments
            weakest = self.shares[:, np.argmin(attainments)]
            spot.append(int(np.lexsort((self.shares @ (1 - attainments), weakest))[-1]))


@lru_cache(maxsize=4096)
def _holds(groups: tuple[tuple[int, int], ...], slack: int) -> Floats:
    """For each number of GPUs lost at random, the chance that they take at most `slack` with them.

    `groups` gives each distinct capacity and how many GPUs have it. The ways to lose them are counted.
    """
    gpus = sum(size for _, size in groups)
    if sum(share * size for share, size in groups) <= slack:
        return np.ones(gpus + 1)
    gone, lost, ways = np.zeros(1, np.int64), np.zeros(1, np.int64), np.ones(1)
    for share, size in (group for group in groups if group[0]):
        taken = np.arange(min(size, slack // share) + 1)
        gone, lost = np.add.outer(gone, taken * share).ravel(), np.add.outer(lost, taken).ravel()
        ways = np.outer(ways, np.exp(log_choose(size, taken))).ravel()
        within = gone <= slack
        gone, lost, ways = gone[within], lost[within], ways[within]
        if len(gone) > _MAX_STATES:
            # Nearly equal losses merge into the largest of them, which can only overstate the risk.
            grain = max(1, slack // 250)
            keys, merged = np.unique(-(-gone // grain) * (gpus + 1) + lost, return_inverse=True)
            largest = np.zeros(len(keys), np.int64)
            np.maximum.at(largest, merged, gone)
            gone, lost, ways = largest, keys % (gpus + 1), np.bincount(merged, ways).astype(float)
    others = dict(groups).get(0, 0)
    spread = np.convolve(np.bincount(lost, ways), np.exp(log_choose(others, np.arange(others + 1))))
    return np.pad(spread, (0, gpus + 1 - len(spread))) / np.exp(log_choose(gpus, np.arange(gpus + 1)))
