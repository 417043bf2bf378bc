"""A plan under other conditions: what-ifs, hours, months of growth, spikes and autoscaling."""

from typing import Literal

from migload.common.files import Record
from migload.results.summary import Verdict


class FreeCutting(Record):
    """The plan without --uniform."""

    gpu_count: int
    cost_per_hour: float | None = None
    holds: float | None = None
    """Within a budget: the multiple of the traffic that it can take."""


class Padding(Record):
    """The fleet if the workloads of many lengths were padded."""

    pads: dict[str, list[int]]
    """By workload."""
    gpu_count: int


class WhatIf(Record):
    """The fleet with the traffic, the SLOs' bounds or the batch times multiplied by `factor`."""

    change: Literal["traffic", "slo", "speed"]
    factor: float
    gpu_count: int | None = None
    cost_per_hour: float | None = None
    problem: str | None = None
    """Why there is no such fleet."""


class Hourly(Record):
    gpus: list[int]
    """How many of the plan's GPUs, cut as they are, each hour of the traces needs for its busiest minute."""
    saving: float
    """The share of GPU-hours that turning the others off would save."""
    busiest_at: str | None = None


class GrowthMonth(Record):
    """The fleet for the traffic at the end of a month. Month 0 has the scenario's own."""

    month: int
    traffic: float
    """The mean rate of all workloads, as a multiple of the scenario's."""
    gpu_count: int | None
    gpus_to_buy: int | None = None
    """Beyond the fleet that is there, and what earlier months bought."""
    cost_per_hour: float | None = None
    problem: str | None = None
    """Why there is no such fleet. No later month is planned."""


class RunsOut(Record):
    rates: dict[str, str]
    """The growth of each workload."""
    gpu_count: int
    """Of the fleet that is there: that of `Rules.existing`, or else the plan's."""
    month: int | None
    """The first that needs more. Null if none of those planned does."""
    as_cut_month: int | None
    """The first that may need other slices than the plan's."""


class Spike(Record):
    """A few minutes that stand far above all the rest of a model's traffic."""

    model: str
    window: str
    """As --leave-out takes it."""
    length_s: float
    multiple: float
    """Of the highest rate outside it."""


class Spikes(Record):
    found: list[Spike]
    gpu_count: int
    """The fleet without them."""


class Uncovered(Record):
    """What --leave-out and --percentile give up."""

    span_s: float
    left_out_s: float
    """The time for which some model was not sized."""
    over_s: float
    """The part of that in which some model's traffic is more than its slices take."""
    request_shares: dict[str, float]
    """By the keys of `Plan.sizes`: the share of its requests that come in its own part of that time."""


class ScaledWorkload(Record):
    short_s: float
    """How long its model has too few replicas, or a backlog. With an end-to-end bound, any step's does."""
    missed: float
    """The share of its requests that come in that time. All of them count as misses."""
    worst_hour_missed: float
    verdict: Verdict
    """Over the whole of the traces."""


class Autoscaling(Record):
    """The rule of `deploy --autoscale`, simulated over the traces."""

    gpu_hours: float
    """Of the fleet, always on."""
    freed_gpu_hours: float
    """Of slices with no replica, by their parts of their GPUs, which stay cut as they are."""
    idle_gpu_hours: float
    """The part of that on nodes with no replica at all."""
    gpus: list[float]
    """For each hour, the GPUs' worth of slices that have a replica."""
    fixed: list[str]
    """The keys of `Plan.sizes` that have no router to count their requests, and are not scaled."""
    workloads: dict[str, ScaledWorkload]
