"""`plan.json`: a fleet, what each of its slices serves, and what the simulator expects of it."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from migload.common.errors import Exit, MigloadError
from migload.common.files import Document, Record, read_document
from migload.load.schedules.description import TrafficSummary
from migload.planning.format.existing import Changes
from migload.planning.format.explanation import Explanation
from migload.planning.format.fleet import (
    LeftOut,
    OfModel,
    PlannedChain,
    PlannedGpu,
    PlannedModel,
    PlannedTokens,
    WorkloadPool,
)
from migload.planning.format.latencies import LiveRun, Prediction
from migload.planning.format.outlook import (
    Autoscaling,
    FreeCutting,
    GrowthMonth,
    Hourly,
    Padding,
    RunsOut,
    Spikes,
    Uncovered,
    WhatIf,
)
from migload.planning.format.rules import Rules
from migload.profiles.rows import ProfileRow
from migload.results.manifest import Origin

PLAN_FILE = "plan.json"
LAYOUT = "plan"
INPUTS = "inputs"


class NoPlan(MigloadError):
    """The input is valid, but no fleet meets its SLOs."""

    status = Exit.MISSED


class ModelBasis(Record):
    """Hashes by which two plans tell whether a model changed, and whether its times did."""

    files: list[str]
    rows: str


class SpeedMargin(Record):
    """How much longer than profiled the batches may take. It is the most of any model."""

    slower: float
    origin: Literal["measured", "assumed"]
    """Assumed if the profile shows no drift for some model."""


class Plan(Document):
    gpu_count: int
    lower_bound: int
    """No fleet with one model a slice holds the traffic on fewer GPUs, at these capacities."""
    gpus_needed: int | None = None
    """With a budget: the smallest fleet that was found for the whole traffic."""
    origin: Origin = Field(default_factory=lambda: Origin(kind="simulated"))
    command: list[str] = Field(default_factory=list)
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
    explanation: Explanation | None = None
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

    def workloads_of(self, entry: OfModel) -> list[str]:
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
    def fewest_gpus(self) -> int:
        """Of the smallest fleet that was found for the whole traffic, where the plan's is a budget."""
        return self.gpus_needed or self.lower_bound

    @property
    def unpadded_gpus(self) -> int:
        """What the traffic needs as it is, whatever the budget."""
        return self.fewest_gpus if self.rules.gpu_budget else self.gpu_count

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
