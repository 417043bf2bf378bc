"""The flags of a plan, as it stores them."""

from typing import Annotated, Literal

from pydantic import Field

from migload.common.files import Record
from migload.planning.format.existing import ExistingFleet, Loss
from migload.scenario.growth import Growth

MOST_HEADROOM = 100
MOST_MONTHS = 120

Objective = Literal["gpus", "cost", "energy"]


class Assumption(Record):
    speedup: float
    like: str | None = None
    """The profiled type that it is this much faster than."""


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
