"""`summary.json`: the figures of a run's measured window. What was not measured is None."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from pydantic import Field

from migload.common.errors import Exit
from migload.common.files import Document, Record
from migload.common.warning_codes import Warned
from migload.common.wording import number, percent
from migload.results.manifest import EndpointInfo, Origin
from migload.scenario.chains import once_for_each_chain
from migload.scenario.slo import END_TO_END, END_TO_END_TTFT, figure_name

Verdict = Literal["met", "missed", "invalid", "none"]
Interval = tuple[float, float]


class Percentiles(Record):
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None
    mean: float | None = None


class Figures(Record):
    scheduled: int
    ok: int
    good: int
    """Answered `ok` within every bound of the SLO."""
    offered_rps: float
    ok_rps: float
    goodput_rps: float
    attainment: float | None
    latency_ms: Percentiles
    statuses: dict[str, int]
    bounded_ms: dict[str, float | None] = Field(default_factory=dict)
    """The percentiles that the SLO bounds, by names such as `first token P95`."""


class MlperfRule(Record):
    """MLPerf's early-stopping rule for its Server scenario, which takes requests as independent."""

    passed: bool
    requests_needed: int


class BoundResult(Record):
    label: str
    metric: str
    percentile: float
    limit_ms: float
    observed_ms: float | None
    """This percentile of the `ok` requests."""
    attainment: float | None
    interval: Interval | None
    met: bool
    conclusive: bool
    mlperf: MlperfRule | None = None

    @property
    def name(self) -> str:
        return figure_name(self.metric, self.percentile)

    @property
    def reading(self) -> str:
        """Such as `first token P95 247 ms`."""
        return f"{self.name} {number(self.observed_ms, 'ms')}"

    @property
    def tightness(self) -> tuple[bool, float, float]:
        """Missed bounds rank by how many times the allowed misses they had, and others by the time used."""
        missed = not self.met and self.attainment is not None
        excess = (1 - (self.attainment or 0)) / (1 - self.percentile / 100) if missed else 0.0
        return missed, excess, (self.observed_ms or 0) / self.limit_ms

    def shown(self, share: float | None) -> str:
        """An attainment in per cent, with one decimal more than the target has, and at least two."""
        return percent(share, max(2, len(f"{self.percentile:.10g}".partition(".")[2]) + 1))


def deciding_bound(bounds: Iterable[BoundResult]) -> BoundResult | None:
    """The one that was missed by the most, or else came closest to its limit."""
    return max(bounds, key=lambda bound: bound.tightness, default=None)


def deciding_pair(bounds: Mapping[str, Iterable[BoundResult]]) -> tuple[str, BoundResult] | None:
    """The same among several workloads, with the name of its own."""
    pairs = ((name, bound) for name, own in bounds.items() for bound in own)
    return max(pairs, key=lambda pair: pair[1].tightness, default=None)


class ErrorsResult(Record):
    """The check of `max_errors`, as a share of the requests that must succeed."""

    label: str
    target: float
    attainment: float | None
    interval: Interval | None
    met: bool
    conclusive: bool


class ModelStats(Record):
    """Triton's own means for one model on one server. They include other clients' requests."""

    requests: int
    executions: int
    mean_batch: float | None
    server_ms: float | None
    queue_ms: float | None
    compute_ms: float | None
    busy_s: float
    """Time spent executing batches, added over the model's instances."""


class TimeSplit(Record):
    """The mean latency in parts. `network_ms` is the rest: the wire and gRPC on both sides."""

    client_ms: float
    network_ms: float | None = None
    queue_ms: float | None = None
    compute_ms: float | None = None


class StageResult(Figures):
    name: str
    start_s: float
    end_s: float
    verdict: Verdict


class ChainResult(Record):
    """The chains that end in one workload."""

    steps: list[str]
    levels: list[list[str]] | None = None
    """The same with the steps that run side by side together, if some do."""
    started: int
    """Without those that a share left out."""
    failed: int
    """At any step."""
    interval_ms: dict[str, tuple[float | None, float | None]] = Field(default_factory=dict)
    range_ms: dict[str, Interval] | None = None
    """These two are `latency_interval_ms` and `latency_range_ms`, for `end_to_end_ms`."""
    ttft_interval_ms: dict[str, tuple[float | None, float | None]] = Field(default_factory=dict)
    ttft_range_ms: dict[str, Interval] | None = None
    """These two are the same for `end_to_end_ttft_ms`."""


class ChainTimes(NamedTuple):
    figures: Percentiles
    interval_ms: dict[str, tuple[float | None, float | None]]
    range_ms: dict[str, Interval] | None


class TurnsResult(Record):
    scheduled: int
    ok: int
    attainment: float | None
    ttft_ms: Percentiles
    latency_ms: Percentiles
    mean_prompt_tokens: float | None
    cache_hit_rate: float | None


class SessionsResult(Record):
    started_per_s: float
    first_turns: TurnsResult
    later_turns: TurnsResult


class WorkloadResult(Figures):
    model: str
    verdict: Verdict
    conclusive: bool
    reasons: list[str] = Field(default_factory=list)
    """Why the verdict is not `met`."""
    more_s: float | None = None
    """About how much longer a run would need to be conclusive. None if that cannot be estimated."""
    closed_loop: bool = False
    bounds: list[BoundResult] = Field(default_factory=list)
    max_errors: ErrorsResult | None = None
    """Null where a bound already allows fewer failures."""
    doubt: Literal["filling", "speed"] | None = None
    """Why it is not conclusive, where the cause is neither a range nor a growing queue."""
    attainment_interval: Interval | None = None
    latency_interval_ms: dict[str, tuple[float | None, float | None]] = Field(default_factory=dict)
    latency_range_ms: dict[str, Interval] | None = None
    ttft_range_ms: dict[str, Interval] | None = None
    tpot_range_ms: dict[str, Interval] | None = None
    """Of a prediction: where 95% of live runs should have each percentile."""
    range_origin: Literal["measured", "assumed"] | None = None
    """Assumed where the profile shows no drift: the ranges are then a margin, with no odds."""
    first_response_ms: Percentiles | None = None
    gap_ms: Percentiles | None = None
    end_to_end_ms: Percentiles | None = None
    end_to_end_ttft_ms: Percentiles | None = None
    chain: ChainResult | None = None
    good_chains: int | None = None
    """Of the chains that its first step began, those in which every request was good, at whichever step."""
    ttft_ms: Percentiles | None = None
    ttft_from_send_ms: Percentiles | None = None
    """Without the generator's send lag, as other tools give it."""
    tpot_ms: Percentiles | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    """These two are the server's counts, added over the `ok` requests."""
    output_tokens_per_s: float | None = None
    delivered_tokens_per_s: float | None = None
    """Both are the tokens that came during the measured time, whenever their request was scheduled."""
    cache_hit_rate: float | None = None
    """The share of the prompts' tokens that the server says it took from its prefix cache."""
    reusable_tokens: int | None = None
    """The most that histories and a trace's `hash_ids` could add to those hits, over the `ok` requests."""
    sessions: SessionsResult | None = None
    """With `turns`. All other figures count each turn as a request."""
    errors: dict[str, int] = Field(default_factory=dict)
    """The failed requests by message. The rarer messages share the entry `OTHER_ERRORS`."""
    queue_growing: bool = False
    unsustained: bool = False
    """The queue grew so fast that the bounds held only because the run ended."""
    mean_batch: float | None = None
    time_split: TimeSplit | None = None
    stages: list[StageResult] = Field(default_factory=list)

    @property
    def good_in_total(self) -> int:
        """What its chain, or it alone, adds to a total."""
        return self.good if self.good_chains is None else self.good_chains

    def end_to_end(self) -> dict[str, ChainTimes]:
        """By metric, the times that its chains have."""
        if not (chain := self.chain):
            return {}
        times = {
            END_TO_END: (self.end_to_end_ms, chain.interval_ms, chain.range_ms),
            END_TO_END_TTFT: (self.end_to_end_ttft_ms, chain.ttft_interval_ms, chain.ttft_range_ms),
        }
        return {metric: ChainTimes(own[0], *own[1:]) for metric, own in times.items() if own[0]}


class ServerLoad(Record):
    """From a server's `/metrics`, which include other clients' requests. What it does not give is None."""

    running_mean: float | None = None
    running_max: float | None = None
    waiting_mean: float | None = None
    waiting_max: float | None = None
    cache_used_mean: float | None = None
    cache_used_max: float | None = None
    """The share of its KV cache that is in use."""
    cache_hit_rate: float | None = None
    output_tokens: int | None = None


class EndpointResult(EndpointInfo):
    workloads: dict[str, Figures] = Field(default_factory=dict)
    triton: dict[str, ModelStats] = Field(default_factory=dict)
    """By model, ensemble members included."""
    metrics: ServerLoad | None = None
    metrics_absent: str | None = None
    """These two are for an OpenAI-compatible server."""
    foreign_requests: int | None = 0
    """Requests that Triton counted beyond those we sent."""
    triton_absent: str | None = None
    """Why `triton` is empty and `foreign_requests` null."""


class GpuPower(Record):
    energy_j: float
    mean_w: float
    max_w: float | None = None
    method: Literal["counter", "integrated"]
    metrics: dict[str, float] = Field(default_factory=dict)
    """Means of what else was recorded, such as `sm_clock_mhz` and `temperature_c`."""
    throttled_share: float | None = None


class Power(Record):
    source: str
    energy_j: float
    mean_w: float
    j_per_good_request: float | None
    j_per_output_token: float | None = None
    """All the energy, that of other workloads included, over the output tokens that came meanwhile."""
    idle_w: float | None = None
    gpus: dict[str, GpuPower] = Field(default_factory=dict)
    estimated_w_by_endpoint: dict[str, float] = Field(default_factory=dict)
    """An estimate: only the whole GPU has a meter."""


class Generator(Record):
    send_lag_ms: Percentiles
    workers: int = 1
    transport: str | None = None


class OutageResult(Record):
    """The traffic from the loss of some servers until it was within its SLOs again."""

    at_s: float
    endpoints: list[str]
    back_s: float | None
    lost: int
    attainment: float | None
    recovery_s: float | None
    """None if it had not recovered when the run ended."""


class Summary(Warned, Document):
    verdict: Verdict
    conclusive: bool
    complete: bool
    interrupted: bool = False
    origin: Origin
    layout: str | None = None
    started_at: str | None
    warmup_s: float
    duration_s: float
    reasons: list[str] = Field(default_factory=list)
    more_s: float | None = None
    workloads: dict[str, WorkloadResult]
    endpoints: dict[str, EndpointResult]
    generator: Generator
    power: Power | None = None
    power_absent: str | None = None
    outages: list[OutageResult] = Field(default_factory=list)

    @property
    def window_s(self) -> tuple[float, float]:
        """The measured time, on the records' clock."""
        return self.warmup_s, self.warmup_s + self.duration_s

    @property
    def offered_rps(self) -> float:
        """In this and the next two totals, a chain counts as one request."""
        return sum(result.offered_rps for result in self.workloads.values() if not result.chain)

    @property
    def good(self) -> int:
        firsts = ((w.chain.steps[0] if w.chain else n, w.good_in_total) for n, w in self.workloads.items())
        return round(once_for_each_chain(firsts))

    @property
    def goodput_rps(self) -> float:
        return self.good / self.duration_s if self.duration_s else 0.0

    @property
    def deciding(self) -> tuple[str, BoundResult] | None:
        """The workload and the bound that were missed by the most, or else came closest to the limit."""
        return deciding_pair({name: workload.bounds for name, workload in self.workloads.items()})

    def tail(self, metric: str) -> str:
        """The highest field of `Percentiles` that an SLO bounds for a metric, or else `p99`."""
        own = {b.percentile for w in self.workloads.values() for b in w.bounds if b.metric == metric}
        return f"p{max(own & {90, 95, 99}, default=99):g}"

    def exit_status(self, *, require_conclusive: bool = False) -> Exit:
        if self.interrupted:
            return Exit.INTERRUPTED
        if self.verdict == "invalid" or not (self.complete or self.verdict == "missed"):
            return Exit.NOT_MEASURED
        if require_conclusive and self.verdict != "none" and not self.conclusive:
            return Exit.INCONCLUSIVE
        return Exit.MISSED if self.verdict == "missed" else Exit.OK
