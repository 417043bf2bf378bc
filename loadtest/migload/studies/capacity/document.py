"""`capacity.json`, and the GPUs that a target rate needs by it. Rates are totals over the traffic mix."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from migload.common.errors import Exit
from migload.common.files import Record
from migload.results.manifest import EndpointInfo, Origin
from migload.studies.kinds import StudyDocument
from migload.studies.trial import Trial, WorkloadPoint


class Capacity(Record):
    rps: float | None = None
    """0 when no rate meets the SLOs, and null when the search got nowhere."""
    low_rps: float | None = None
    high_rps: float | None = None
    """Null when the servers' limit was not reached: `rps` is then only a floor."""
    scale: float | None = None
    drift: float | None = None
    """How much the servers' speed varied between trials, as a share. The range allows for it."""
    method: Literal["misses", "service-times"] = "misses"
    """What the estimate rests on: the trials' misses alone, or a queue with the service times seen."""
    limit: Literal["slo", "generator", "max-rate", "time", "no-rate", "invalid", "stopped"] = "time"
    """What stopped the rate from rising."""
    reasons: list[str] = Field(default_factory=list)
    """Where that was invalid trials: why they were."""
    repeats_rps: list[float] = Field(default_factory=list)
    """Where it pools repeats: what each of them found."""
    workload: str | None = None
    bound: str | None = None
    server: str | None = None
    step: str | None = None
    """Where `bound` is on a chain: its slowest step, which `server` serves."""


class Sizing(Record):
    """What it takes to serve `target_rps`, going by the low end of the 95% range."""

    target_rps: float
    copies: int
    """Of the whole layout, or of the set of servers."""
    gpus: int | None
    """Null for CPU slices."""
    headroom: float | None
    """How far the traffic could grow, as a share of the target. Null where that is the capacity itself."""
    price_per_hour: float | None = None
    cost_per_million: float | None = None

    @property
    def each_rps(self) -> float:
        """What one copy is taken to handle."""
        return self.target_rps * (1 + (self.headroom or 0)) / self.copies


class Interference(Record):
    workload: str
    alone: WorkloadPoint
    together: WorkloadPoint
    p99_ratio: float | None
    beyond_noise: bool


class SearchStudy(StudyDocument):
    answer: str = "Unfinished. Nothing has been measured."
    origin: Origin | None = None
    """Null until a trial has ended."""
    base_rps: float
    """The scenario's own rate."""


class CapacityStudy(Capacity, SearchStudy):
    FILE = "capacity.json"

    layout: str | None = None
    rates: list[float] = Field(default_factory=list)
    """Those of a fixed sweep. Empty for a search."""
    endpoints: list[EndpointInfo] = Field(default_factory=list)
    workload_rps: dict[str, float] = Field(default_factory=dict)
    sizing: Sizing | None = None
    interference: list[Interference] = Field(default_factory=list)
    trials: list[Trial] = Field(default_factory=list)

    def final_status(self) -> Exit:
        if self.rps is None and self.rates and not any(trial.invalid for trial in self.trials[:1]):
            return Exit.MISSED if any(trial.checks for trial in self.trials) else Exit.OK
        if self.rps is None:
            return Exit.NOT_MEASURED
        return Exit.OK if self.rps else Exit.MISSED


def gpu_count(endpoints: Sequence[EndpointInfo]) -> int | None:
    """Null for CPU slices. Running servers that name no GPU are taken to share one."""
    if all(endpoint.on_cpu for endpoint in endpoints):
        return None
    return max(1, len({server.gpu for endpoint in endpoints for server in endpoint.servers} - {None}))


def size(
    capacity: Capacity, gpus: int | None, target_rps: float | None, price: float | None
) -> Sizing | None:
    """With a price and no target, the cost is that of one copy kept full."""
    if not (capacity.rps and capacity.low_rps) or not (target_rps or price):
        return None
    copies = math.ceil(target_rps / capacity.low_rps) if target_rps else 1
    headroom = copies * capacity.low_rps / target_rps - 1 if target_rps else None
    target_rps = target_rps or capacity.rps
    per_hour = price * copies * (gpus or 1) if price else None
    return Sizing(
        target_rps=target_rps,
        copies=copies,
        gpus=copies * gpus if gpus else None,
        headroom=headroom,
        price_per_hour=per_hour,
        cost_per_million=per_hour / (target_rps * 3600) * 1e6 if per_hour else None,
    )
