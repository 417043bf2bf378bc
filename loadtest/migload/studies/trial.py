"""One run as a study keeps it. Rates are totals over the traffic mix."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import Field

from migload.common.files import Document, Record
from migload.common.units import format_seconds
from migload.common.wording import ABSENT, duration, number, percent
from migload.results.manifest import EndpointInfo, Origin
from migload.results.summary import BoundResult, Interval, Percentiles, TimeSplit, Verdict, deciding_pair
from migload.scenario.chains import once_for_each_chain

Purpose = Literal["reference", "search", "alone", "tuning", "pilot", "sweep"]
"""A pilot passed, but was too short for its answers, so it was run again."""
Range = tuple[float | None, float | None]

# A trial of streams lasts at least this many of its answers.
ANSWERS_IN_A_TRIAL = 3
TRIAL_FILE = "trial.json"
# Of the histogram of service times.
STEPS_IN_A_DOUBLING = 4


def lies_below(lower: Range | None, upper: Range | None) -> bool:
    """Whether one range ends before the other starts. An end that is not known never does."""
    return bool(lower and upper and lower[1] is not None and lower[1] < (upper[0] or 0))


def inner_share(allowed: float) -> float:
    return min(10 * allowed, (1 + allowed) / 2)


class Step(NamedTuple):
    """A trial to run."""

    scale: float
    duration_s: float
    left_s: float = math.inf
    """What is left of --max-time."""


class OutOfTime(Exception):
    """A trial was given up, as it ran past --max-time."""


class BoundCheck(Record):
    """One bound of one workload in one trial. The bound on errors is one too."""

    workload: str
    label: str
    allowed: float
    """The share of requests that may miss."""
    requests: int
    misses: int
    design_effect: float = 1.0
    strain: float | None = None
    """The percentile over its bound, so that 1 is the boundary. Null where failures decide it."""
    inner_strain: float | None = None
    """The same of the percentile that `inner_share` of the requests exceed, which has less luck in it."""
    at_ease: bool = False
    """The bound would hold even if the tail were twice as long."""
    server: str | None = None
    """The server with the greatest share of misses, or the slowest if there were none."""
    step: str | None = None
    """Of a bound on a chain: its slowest step, which `server` then serves."""
    limit_ms: float | None = None
    """Of a bound on the latency of single requests."""

    @property
    def passed(self) -> bool:
        return self.misses <= self.allowed * self.requests


class Pace(Record):
    """The latency of a workload's requests that found the least work ahead. It shows the server's speed."""

    mean_ms: float
    error: float
    """The standard error, as a share of the mean."""
    idle: bool = True
    """They found none at all. If not, the pace holds some waiting, and rises with the load."""


class ServiceTimes(Record):
    """The service times of a workload's requests that waited, at servers that work off a queue in turn."""

    rps: float
    """The workload's own rate, without the luck of the schedule."""
    servers: int
    """They take the requests in turn."""
    instances: int
    """How many requests each works on at once."""
    means_ms: list[float]
    """Of equal parts of the trial, in order."""
    spread: dict[int, int]
    """The requests at each step of a logarithmic histogram, whose step 0 is the mean of their part."""
    idle: int
    idle_ms: float
    """The requests that did not wait, and their mean latency. It holds the time outside the server too."""


class WorkloadPoint(Record):
    """One workload in one trial."""

    verdict: Verdict
    conclusive: bool
    scheduled: int
    good: int
    offered_rps: float
    goodput_rps: float
    attainment: float | None
    attainment_interval: Interval | None
    p50_ms: float | None
    p99_ms: float | None
    p50_interval_ms: Range
    p99_interval_ms: Range
    time_split: TimeSplit | None
    end_to_end_ms: Percentiles | None = None
    end_to_end_ttft_ms: Percentiles | None = None
    first_step: str | None = None
    """These three are null unless it comes after another workload."""
    chain_goodput_rps: float | None = None
    """Of its first step's chains, those in which every request was good."""
    counted: int | None = None
    """The chains of which `attainment` is the share, where it is not that of the `scheduled` requests."""
    latency_ms: Percentiles | None = None
    ok: int | None = None
    ttft_ms: Percentiles | None = None
    tpot_ms: Percentiles | None = None
    output_tokens_per_s: float | None = None
    sessions_per_s: float | None = None
    """With `turns`. The other rates count each turn."""
    overloaded: bool = False
    """Its queue kept growing."""
    served_share: float | None = None
    """Then, the share of its offered rate that was answered."""
    bounds: list[BoundResult] = Field(default_factory=list)
    """As its run's page shows them."""

    def bound(self, label: str | None) -> BoundResult | None:
        return next((bound for bound in self.bounds if bound.label == label), None)


class Observation(Record):
    """What the search needs to know of a trial."""

    scale: float
    """The multiple of the scenario's traffic."""
    duration_s: float
    cost_s: float
    """The measured time with the warm-up, the start and the drain."""
    checks: list[BoundCheck]
    invalid: bool = False
    """Its run was invalid, so it is no evidence."""
    spoilt_by: Literal["generator", "no-requests", "other"] = "generator"
    reasons: list[str] = Field(default_factory=list)
    """These two are of an invalid trial."""
    abandoned: bool = False
    served_share: float | None = None
    """Where a queue kept growing: the share of the offered rate that was answered."""
    growing: list[str] = Field(default_factory=list)
    """The workloads whose queues those were."""
    answered_rps: float | None = None
    """The total rate that the servers were seen to keep up with."""
    full: bool = False
    """Some queue moved as much as one at its limit does."""
    idle: bool = False
    """Requests succeeded and hardly overlapped, so a lower rate would not be quicker."""
    answer_s: float = 0.0
    """How long the slower streams of tokens flowed. A server takes that long to fill up.

    With sessions it is at least half of their length, since a warm-up is two of these.
    """
    paces: dict[str, Pace] = Field(default_factory=dict)
    """By workload, on its first server. An overloaded trial has none."""
    services: dict[str, ServiceTimes] = Field(default_factory=dict)
    """By workload, where the trial shows them."""

    @property
    def passed(self) -> bool:
        steady = not self.invalid and self.served_share is None
        return steady and all(check.passed for check in self.checks)

    @property
    def lacked_requests(self) -> bool:
        """It is invalid only as it was too short to hold a request of each workload."""
        return self.invalid and self.spoilt_by == "no-requests"


def usual_answer_s(trials: Iterable[Observation]) -> float:
    """An overloaded server stretches its answers without end, so only the trials that passed count."""
    return max((trial.answer_s for trial in trials if trial.passed), default=0.0)


class Trial(Observation):
    purpose: Purpose
    rps: float
    seed: int
    verdict: Verdict
    conclusive: bool
    workloads: dict[str, WorkloadPoint]
    folder: str | None = None
    """Its run, from the study's folder. Simulated trials keep none."""
    mean_w: float | None = None
    j_per_good_request: float | None = None
    j_per_output_token: float | None = None
    power_absent: str | None = None
    foreign_requests: int = 0
    crashes: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)

    @property
    def outcome(self) -> Literal["invalid", "met", "overloaded", "missed"]:
        if self.invalid:
            return "invalid"
        return "met" if self.passed else "overloaded" if self.served_share else "missed"

    @property
    def is_evidence(self) -> bool:
        """Whether it says something of the capacity for the whole mix."""
        return self.purpose not in ("alone", "pilot")

    @property
    def goodput_rps(self) -> float:
        return once_for_each_chain(
            (p.first_step or name, p.goodput_rps if p.chain_goodput_rps is None else p.chain_goodput_rps)
            for name, p in self.workloads.items()
        )

    @property
    def offered_rps(self) -> float:
        """By chance, a short trial sends somewhat more or less than `rps`."""
        return sum(point.offered_rps for point in self.workloads.values() if not point.first_step)

    @property
    def deciding(self) -> tuple[str, BoundResult] | None:
        """The workload and the bound that were missed by the most, or else came closest to the limit."""
        return deciding_pair({name: point.bounds for name, point in self.workloads.items()})

    def tightest_bound(self) -> str:
        """The bound that was closest to being missed, or missed by the most."""
        checks = [check for check in self.checks if check.requests]
        if not checks:
            return ABSENT
        worst = max(checks, key=lambda c: (c.misses / c.requests / max(c.allowed, 1e-6), c.strain or 0))
        within = f"{percent(1 - worst.misses / worst.requests)} within"
        if bound := self.workloads[worst.workload].bound(worst.label):
            return f"{worst.workload} {bound.reading}, {within} {format_seconds(bound.limit_ms / 1000)}"
        return f"{worst.workload} {worst.label}: {within}"

    def __str__(self) -> str:
        length = duration(self.duration_s) + ", stopped early" * self.abandoned
        load = f"{number(self.rps, '/s')} for {length}"
        if self.purpose == "pilot":
            return f"{load}: too short for answers of {duration(self.answer_s)}"
        if self.invalid:
            return " ".join([f"{load}: invalid, so not counted.", *self.reasons])
        if not self.checks:
            return f"{load}: {'kept up' if self.passed else self.outcome}"
        return f"{load}: {self.outcome} ({self.tightest_bound()})"


class SavedTrial(Document):
    """`trial.json`, written once a trial has ended. A resumed study finds it by `key`."""

    key: str
    trial: Trial
    origin: Origin
    endpoints: list[EndpointInfo]
