"""A fleet that is there already, and the steps from it to a planned one."""

from typing import Any, Literal

from pydantic import Field

from migload.common.files import Record
from migload.planning.format.fleet import OfModel
from migload.profiles.curves import Hardware

Loss = Literal["gpu", "node"]
Action = Literal["add", "move", "recut", "remove", "borrow", "return"]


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
