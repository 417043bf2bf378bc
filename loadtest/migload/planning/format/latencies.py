"""How each workload fares on a planned fleet, in simulation and live."""

from typing import Literal

from pydantic import Field

from migload.common.files import Record
from migload.planning.format.fleet import OfModel
from migload.results.manifest import Origin
from migload.results.summary import BoundResult, Interval, Percentiles, Verdict

Scope = Literal["fleet", "gpu", "slice"]
"""What a live run holds: the whole fleet, or one GPU or slice of a kind with its share of the traffic."""


class Prediction(OfModel):
    """One workload in a simulation of the finished plan, on other seeds than those that sized it."""

    slo: str
    requests: int
    attainment: float | None
    verdict: Verdict
    """At the slow end of the range, as is `attainment`."""
    bounds: list[BoundResult] = Field(default_factory=list)
    """At the slow end too."""
    latency_ms: Percentiles
    latency_range_ms: dict[str, Interval] | None = None
    """Null if the speed is taken to be steady."""
    end_to_end_ms: Percentiles | None = None
    """Of the chains that end in it. Null unless it comes after another workload."""
    end_to_end_range_ms: dict[str, Interval] | None = None
    end_to_end_ttft_ms: Percentiles | None = None
    end_to_end_ttft_range_ms: dict[str, Interval] | None = None
    ttft_ms: Percentiles | None = None
    ttft_range_ms: dict[str, Interval] | None = None
    tpot_ms: Percentiles | None = None
    tpot_range_ms: dict[str, Interval] | None = None
    gap_ms: Percentiles | None = None


class LiveResult(Record):
    verdict: Verdict
    conclusive: bool
    offered_rps: float
    bounds: list[BoundResult] = Field(default_factory=list)
    attainment: float | None
    latency_ms: Percentiles
    end_to_end_ms: Percentiles | None = None
    end_to_end_ttft_ms: Percentiles | None = None
    ttft_ms: Percentiles | None = None
    tpot_ms: Percentiles | None = None
    gap_ms: Percentiles | None = None


class LiveRun(Record):
    attempt: int
    """Which plan it tried, from 1."""
    gpu_count: int
    scope: Scope
    folder: str
    """Within the plan's folder."""
    origin: Origin
    workloads: dict[str, LiveResult]
