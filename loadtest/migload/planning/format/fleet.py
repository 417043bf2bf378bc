"""A planned fleet: its GPUs and slices, and the traffic that each pool was sized for."""

from typing import Any

from pydantic import Field

from migload.common.files import Record
from migload.scenario.slo import END_TO_END, LATENCY, TTFT, Bound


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
