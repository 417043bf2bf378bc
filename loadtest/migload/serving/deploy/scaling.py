"""The rule by which replicas follow the load: as a query for KEDA, and as arithmetic for a simulation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

START_S = 120.0
"""From a new replica to its first answer, unless the user says."""
WINDOW_S = 120
"""A rate is the mean of this long."""
POLL_S = 15
COOL_DOWN_S = 600
"""A Deployment keeps the most replicas that it was asked for in this long."""
TOLERANCE = 0.1
"""Kubernetes lets a load pass its target by this share before it acts."""


class Rung(NamedTuple):
    """The like slices of a pool on one node: one Deployment."""

    capacity_rps: float
    """Of each."""
    slices: int


@dataclass(frozen=True)
class Ladder:
    """A pool's slices. Each rung fills before the next starts, so the last nodes are the first to empty."""

    rungs: Sequence[Rung]
    spare_rps: float = 0.0
    """The most capacity that the loss which the plan survives can take."""
    headroom: float = 0.0
    start_s: float = START_S

    @property
    def lead_s(self) -> int:
        """From the middle of a measured window until the replicas that it asks for serve."""
        return round(WINDOW_S / 2 + POLL_S + self.start_s)

    @property
    def margin(self) -> float:
        return (1 + self.headroom) * (1 + TOLERANCE)

    @property
    def fewest(self) -> list[int]:
        """Each rung's replicas with no load. They leave a server after the loss."""
        return [int(count) for count in self.replicas(0, 0)]

    def wanted_rps(self, rate: ArrayLike, earlier: ArrayLike) -> NDArray[np.float64]:
        """A rise is taken to go on. `earlier` is the rate `lead_s` before."""
        return np.asarray(np.maximum(rate, 2 * np.asarray(rate) - earlier) * self.margin)

    def replicas(self, rate: ArrayLike, earlier: ArrayLike) -> NDArray[np.int64]:
        """What each rung is asked for, on the last axis."""
        capacities, slices = np.array(self.rungs).T
        wanted = (self.wanted_rps(rate, earlier)[..., None] + self.offsets) / capacities
        counts: NDArray[np.int64] = np.clip(np.ceil(wanted), 0, slices).astype(np.int64)
        return counts

    def queries(self, counter: str) -> list[str]:
        """`replicas` in PromQL, before each is divided by its rung's capacity. `counter` counts requests."""
        rate, earlier = (
            f"sum(rate({counter}[{WINDOW_S}s]{offset}))" for offset in ("", f" offset {self.lead_s}s")
        )
        ahead = f"(2 * {rate} - {earlier} > {rate} or {rate})"
        return [f"clamp_min({ahead} * {self.margin:.6g} + {offset:.10g}, 0)" for offset in self.offsets]

    @property
    def offsets(self) -> NDArray[np.float64]:
        """The spare capacity and a sliver of one more slice, less what the rungs below hold."""
        held = np.prod(self.rungs, axis=1)
        sliver = min(rung.capacity_rps for rung in self.rungs) / 100
        offsets: NDArray[np.float64] = self.spare_rps + sliver - (np.cumsum(held) - held)
        return offsets
