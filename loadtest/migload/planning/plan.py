"""`plan.json`: a fleet, what each of its slices serves, and what the simulator expects of it."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from migload.common.errors import Exit, MigloadError
from migload.common.files import Document, Record, read_document
from migload.load.schedules.description import TrafficSummary
from migload.profiles.curves import Hardware
from migload.profiles.rows import ProfileRow
from migload.results.manifest import Origin
from migload.results.summary import Interval, Percentiles, Verdict
from migload.scenario.growth import Growth
from migload.scenario.slo import END_TO_END, LATENCY, TTFT, Bound

PLAN_FILE = "plan.json"
LAYOUT = "plan"
MOST_HEADROOM = 100
MOST_MONTHS = 120

Objective = Literal["gpus", "cost", "energy"]
Loss = Literal["gpu", "node"]
Action = Literal["add", "move", "recut", "remove", "borrow", "return"]
Scope = Literal["fleet", "gpu", "slice"]
"""What a live run holds: the whole fleet, or one GPU or slice of a kind with its share of the traffic."""


class NoPlan(MigloadError):
    """The input is valid, but no fleet meets its SLOs."""

    status = Exit.MISSED


class OfModel(Record):
    model: str
    pool: str | None = None
    """Null unless the model's workloads are kept apart."""

    @property
    def group(self) -> str:
        """Its key in `Plan.sizes`."""
        return self.pool or self.model


class PlannedSlice(OfModel):
    slice: str
    start: int | None
    """None for a GPU without MIG."""
    max_batch: int | None = None
    instances: int | None = None
    queue_delay: str | None = None
    """These three are the keys of a layout's slice. Null where its kind of server has no use for one."""
    rate: float
    """The requests a second that it is assigned."""
    capacity_rps: float
    """The most that it could be assigned, by the plan's rule."""
    batch_ms: float
    """How long a full batch takes, at the slow end."""

    @property
    def slice_keys(self) -> dict[str, Any]:
        return self.model_dump(include={"max_batch", "instances", "queue_delay"}, exclude_none=True)


class PlannedGpu(Record):
    type: str
    power_limit_w: float | None = None
    clock_mhz: int | None = None
    slices: list[PlannedSlice]
    estimated_w: float | None = None
    assumed: bool = False
    """Its times were not profiled."""
    node: int | None = None
    was: int | None = None
    """Its place among the GPUs of `Rules.existing`, from 0."""


class StepSlice(OfModel):
    slice: str
    max_batch: int | None = None
    instances: int | None = None
    queue_delay: str | None = None
    capacity_rps: float
    """0 for one that serves nothing of this traffic within its SLO."""


class ChangeStep(Record):
    """One GPU's change, or one slice's. What it stops is drained first, and the next step waits for it."""

    action: Action
    type: str
    was: int | None = None
    gpu: int | None = None
    """These two are its places in the old fleet and in the plan."""
    node: int | None = None
    spare: int | None = None
    """The number of a GPU that is borrowed, and that neither fleet has."""
    start: int | None = None
    """Of a slice that moves."""
    stops: list[StepSlice]
    starts: list[StepSlice]
    holds: float | None
    """The multiple of the traffic that the fleet can take meanwhile, by its slices' capacities."""


class Changes(Record):
    kept: int
    """GPUs that keep their cut, though some of their slices may move."""
    recut: int
    added: int
    removed: int
    moved_slices: int
    """They get another model or other settings."""
    spare_gpus: int
    fresh_gpu_count: int
    """Of a plan from nothing."""
    safe_at: float
    """The share of the traffic, up to 1, at which the SLOs hold during every step."""
    short: dict[str, float] = Field(default_factory=dict)
    """That share by the keys of `Plan.sizes`, where it is under 1."""
    unserved: list[str] = Field(default_factory=list)
    """Those that the old fleet has no slices for. They do not count for `safe_at`."""
    unknown: list[str] = Field(default_factory=list)
    """Those of `short` that may hold more, on old slices that they share, which count for nothing."""
    old_capacities_rps: list[list[float]] = Field(default_factory=list)
    """Of each slice of each GPU in `Rules.existing`, for this traffic."""
    steps: list[ChangeStep]


class FreeCutting(Record):
    """The plan without --uniform."""

    gpu_count: int
    cost_per_hour: float | None = None
    holds: float | None = None
    """Within a budget: the multiple of the traffic that it can take."""


class PlannedStretch(Record):
    """The part of the traces that decided a model's slices."""

    start_s: float
    """From the start of the traces, as they are played."""
    length_s: float
    mean_rps: float
    peak_rps: float
    """In its busiest second."""
    date: str | None = None


class PlannedModel(Record):
    rate: float
    """With traces, in the model's busiest minute."""
    capacity_rps: float
    slices: int
    sessions: bool = False
    """Whether its rates count sessions, and not requests."""
    stretch: PlannedStretch | None = None


class WorkloadPool(Record):
    """Some workloads of a model, with slices of their own."""

    model: str
    workloads: list[str]
    size: PlannedModel | None = None


class PlannedChain(Record):
    """An end-to-end bound, and the part of it for which each step was sized."""

    percentile: float
    limit_ms: float
    budgets_ms: dict[str, float]
    """By workload, from the first step to the last. The last one's is for the time that `metric` ends at."""
    metric: str = END_TO_END
    percentiles: dict[str, float] = Field(default_factory=dict)
    """Of the steps that run beside others, with which they share the misses."""

    @property
    def last(self) -> str:
        return list(self.budgets_ms)[-1]

    @property
    def bound(self) -> Bound:
        return Bound(self.metric, self.percentile, self.limit_ms / 1000)

    def budget(self, step: str) -> Bound:
        metric = TTFT if self.bound.facts.tokens and step == self.last else LATENCY
        return Bound(
            metric, self.percentiles.get(step, self.percentile), round(self.budgets_ms[step] / 1000, 6)
        )


class PlannedTokens(Record):
    """Over all of the traffic, with the fleet always on. Its slices' share of their GPUs is an estimate."""

    prompt_tokens_per_s: float
    """Without the history that a session sends again."""
    output_tokens_per_s: float | None
    j_per_million: float | None = None
    cost_per_million: float | None = None
    """These two are for output tokens, or for those of the prompts where there is no output."""
    energy_absent: str | None = None
    cost_absent: str | None = None


class LeftOut(OfModel):
    """A profiled slice that the plan could not use."""

    gpu_type: str
    slice: str
    reason: str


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


class ModelBasis(Record):
    """Hashes by which two plans tell whether a model changed, and whether its times did."""

    files: list[str]
    rows: str


class SpeedMargin(Record):
    """How much longer than profiled the batches may take. It is the most of any model."""

    slower: float
    origin: Literal["measured", "assumed"]
    """Assumed if the profile shows no drift for some model."""


class Assumption(Record):
    speedup: float
    like: str | None = None
    """The profiled type that it is this much faster than."""


class Prediction(OfModel):
    """One workload in a simulation of the finished plan, on other seeds than those that sized it."""

    slo: str
    requests: int
    attainment: float | None
    verdict: Verdict
    """At the slow end of the range, as is `attainment`."""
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


class ExistingSlice(Record):
    slice: str
    start: int | None = None
    models: list[str]
    workloads: list[str] | None = None
    keys: dict[str, Any] = Field(default_factory=dict)
    """Its batching, as a layout has it."""


class ExistingGpu(Record):
    type: str
    power_limit_w: float | None = None
    clock_mhz: int | None = None
    node: int | None = None
    slices: list[ExistingSlice]

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.type, self.power_limit_w, self.clock_mhz)


class ExistingFleet(Record):
    name: str
    gpus: list[ExistingGpu]
    gpus_per_node: int | None = None
    cores: int | None = None
    headroom: float = 0.0
    loss: Loss | None = None
    uniform: bool = False
    """These five are what it was planned for, as far as that is known."""
    fresh_gpu_count: int | None = None
    """Of its own `Changes`. It gives up GPUs only for traffic that needs fewer than this."""


class Rules(Record):
    """What the plan was asked for."""

    minimise: Objective = "gpus"
    latency_share: float | None = Field(default=None, gt=0, le=1)
    max_instances: int | None = Field(default=None, ge=1)
    headroom: float = Field(default=0.0, ge=0, le=MOST_HEADROOM)
    survive_gpu_loss: bool = False
    survive_node_loss: bool = False
    gpus_per_node: int | None = Field(default=None, ge=1, le=128)
    uniform: bool = False
    mixed_sizes: bool = False
    """The one cut of a uniform plan may have slices of several sizes."""
    gpu_budget: int | None = Field(default=None, ge=1)
    cores: int | None = Field(default=None, ge=1, le=4096)
    """Of a host that takes the place of a GPU."""
    prices: dict[str, Annotated[float, Field(gt=0, le=1e9)]] = Field(default_factory=dict)
    """For each GPU-hour, by type."""
    time_limit_s: float = Field(default=10.0, gt=0, le=86400)
    assume: dict[str, Assumption] = Field(default_factory=dict)
    """By type."""
    growth: Growth | None = None
    """Of the workloads that have none of their own."""
    months: int | None = Field(default=None, ge=0, le=MOST_MONTHS)
    leave_out: list[str] = Field(default_factory=list)
    """Windows of the traces that the fleet is not sized for."""
    percentile: float | None = Field(default=None, ge=50, le=100)
    """Of each model's minutes. The fleet is not sized for those above it."""
    start_s: float | None = Field(default=None, ge=0, le=3600)
    """How long a server takes to start, in a simulation of autoscaling. Null for none."""
    existing: ExistingFleet | None = None

    @property
    def unit(self) -> str:
        """What the fleet is counted in."""
        return "host" if self.cores else "GPU"

    @property
    def node_gpus(self) -> int:
        """How many GPUs come and go together."""
        return self.gpus_per_node or 1

    @property
    def loss(self) -> Loss | None:
        """The worst that the fleet survives. A host of CPU slices takes the place of a GPU."""
        if self.survive_node_loss and self.gpus_per_node:
            return "node"
        return "gpu" if self.survive_gpu_loss or self.survive_node_loss else None

    @property
    def lost_gpus(self) -> int:
        return self.node_gpus if self.loss == "node" else 1

    @property
    def lost_unit(self) -> str:
        return "node" if self.loss == "node" else self.unit


class Plan(Document):
    gpu_count: int
    lower_bound: int
    """No fleet with one model a slice holds the traffic on fewer GPUs, at these capacities."""
    gpus_needed: int | None = None
    """With a budget: the smallest fleet that was found for the whole traffic."""
    origin: Origin = Field(default_factory=lambda: Origin(kind="simulated"))
    profile: str = ""
    profile_origins: list[str] = Field(default_factory=list)
    """Where the rows that the plan rests on came from."""
    backends: list[str] = Field(default_factory=list)
    """The backends on which those rows were measured, where the profile tells."""
    models_measured: dict[str, ModelBasis] = Field(default_factory=dict)
    rules: Rules = Field(default_factory=Rules)
    speed_margin: SpeedMargin | None = None
    holds: float = 1.0
    """The multiple of the traffic that the fleet can take; after the worst loss that it must survive."""
    fits: bool = True
    """False if the GPU budget is too small, or if the finished plan misses an SLO that it was sized for."""
    confirmed: bool | None = None
    """Whether this plan met its SLOs in live runs. Null if none judged it."""
    live_runs: list[LiveRun] = Field(default_factory=list)
    slowdowns: dict[str, float] = Field(default_factory=dict)
    """By model: what the profile's times were multiplied by, after an earlier plan missed live."""
    cost_per_hour: float | None = None
    estimated_w: float | None = None
    warnings: list[str] = Field(default_factory=list)
    models: dict[str, PlannedModel] = Field(default_factory=dict)
    pools: dict[str, WorkloadPool] = Field(default_factory=dict)
    chains: list[PlannedChain] = Field(default_factory=list)
    tokens: dict[str, PlannedTokens] = Field(default_factory=dict)
    """For token servers, by the keys of `sizes`."""
    left_out: list[LeftOut] = Field(default_factory=list)
    padding: Padding | None = None
    predicted: dict[str, Prediction] = Field(default_factory=dict)
    """By workload."""
    traffic: dict[str, TrafficSummary] = Field(default_factory=dict)
    """By workload."""
    what_if: list[WhatIf] = Field(default_factory=list)
    hourly: Hourly | None = None
    growth: list[GrowthMonth] = Field(default_factory=list)
    runs_out: RunsOut | None = None
    spikes: Spikes | None = None
    uncovered: Uncovered | None = None
    autoscaling: Autoscaling | None = None
    free_cutting: FreeCutting | None = None
    changes: Changes | None = None
    gpus: list[PlannedGpu]

    @property
    def unit(self) -> str:
        return self.rules.unit

    @property
    def margin_assumed(self) -> bool:
        return self.speed_margin is not None and self.speed_margin.origin == "assumed"

    def workloads_of(self, entry: PlannedSlice) -> list[str]:
        return [name for name, prediction in self.predicted.items() if prediction.group == entry.group]

    def exit_status(self, *, confirming: bool = False) -> Exit:
        if not self.fits or self.confirmed is False:
            return Exit.MISSED
        return Exit.NOT_MEASURED if confirming and not self.confirmed else Exit.OK

    @property
    def sizes(self) -> dict[str, PlannedModel]:
        """By each set of slices that shares its traffic: a pool, or a model that has none."""
        split = {pool.model for pool in self.pools.values()}
        whole = {name: size for name, size in self.models.items() if name not in split}
        return whole | {name: pool.size for name, pool in self.pools.items() if pool.size}

    @property
    def unpadded_gpus(self) -> int:
        """What the traffic needs as it is, whatever the budget."""
        return self.lower_bound if self.rules.gpu_budget else self.gpu_count

    @property
    def missed(self) -> list[str]:
        return [name for name, prediction in self.predicted.items() if prediction.verdict == "missed"]


class Planned(NamedTuple):
    plan: Plan
    rows: list[ProfileRow]
    """The part of the profile that the plan is based on."""


def read_plan(path: str | os.PathLike[str]) -> Plan:
    """Open a plan.json, or the folder that holds one."""
    path = Path(path)
    return read_document(path / PLAN_FILE if path.is_dir() else path, Plan)
