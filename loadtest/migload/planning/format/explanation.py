"""Why a fleet has its size, and what one of another size could take."""

from typing import Literal

from migload.common.files import Record

Cause = Literal[
    "mean", "peak", "margin", "slo", "headroom", "apart", "whole",
    "nodes", "loss", "uniform", "cost", "energy", "changes", "budget",
]  # fmt: skip


class SizeStep(Record):
    cause: Cause
    gpus: float
    """What this cause and those before it take. From `whole` on, it is a fleet that was packed."""


class PoolNeed(Record):
    """A pool on the slice that serves most of it for its size."""

    slice: str
    ceiling_rps: float
    """Of one slice that is never idle, at its fastest setting and the profile's speed."""
    capacity_rps: float
    """Of one slice, within the SLO and the margin."""
    gpus: float
    """The GPUs' worth of such slices for its peak, with the headroom."""
    bound: str | None = None
    """The one that stops a slice from taking more. Null if its throughput does."""


class OtherFleet(Record):
    """Cut to take the most traffic, as with --gpus."""

    gpu_count: int
    holds: float | None
    """Null if no fleet of this size was found."""


class Explanation(Record):
    steps: list[SizeStep]
    """The last is the plan's size."""
    busiest_at: str | None = None
    """The minute of the traces in which all pools together need most."""
    pools: dict[str, PoolNeed]
    """By the keys of `Plan.sizes`."""
    others: list[OtherFleet]
