"""`timeline.json`: a run step by step, on the records' clock, warm-up included."""

from pydantic import Field

from migload.common.files import Document, Record


class Series(Record):
    """One value for each step. A request belongs to the step it was scheduled in."""

    offered_rps: list[float]
    goodput_rps: list[float]
    failed_rps: list[float]
    attainment: list[float | None]
    p50_ms: list[float | None]
    p90_ms: list[float | None]
    p95_ms: list[float | None]
    p99_ms: list[float | None]


class TritonSeries(Record):
    mean_batch: list[float | None]
    queue_ms: list[float | None]
    compute_ms: list[float | None]


class TokenSeries(Record):
    ttft_p50_ms: list[float | None]
    ttft_p99_ms: list[float | None]
    tpot_p50_ms: list[float | None]
    tpot_p99_ms: list[float | None]


class Distribution(Record):
    """The measured window's latency: `shares[i]` of the `ok` requests took at most `latency_ms[i]`."""

    shares: list[float]
    latency_ms: list[float]


class Timeline(Document):
    step_s: float
    """1, unless the run is too long for that."""
    time_s: list[float]
    """The start of each step."""
    workloads: dict[str, Series]
    chains: dict[str, Series] = Field(default_factory=dict)
    """End to end, by the workload that a chain ends in."""
    chains_ttft: dict[str, Series] = Field(default_factory=dict)
    """The same to the first token."""
    endpoints: dict[str, Series] = Field(default_factory=dict)
    triton: dict[str, dict[str, TritonSeries]] = Field(default_factory=dict)
    """By endpoint, then by model."""
    tokens: dict[str, TokenSeries] = Field(default_factory=dict)
    """By workload."""
    bounded_ms: dict[str, dict[str, list[float | None]]] = Field(default_factory=dict)
    """By workload, the percentiles that its SLO bounds."""
    metrics: dict[str, dict[str, list[float | None]]] = Field(default_factory=dict)
    """By endpoint, then by gauge: `running`, `waiting` and `cache_used`."""
    power_w: dict[str, list[float | None]] = Field(default_factory=dict)
    """By physical GPU."""
    distributions: dict[str, Distribution] = Field(default_factory=dict)
