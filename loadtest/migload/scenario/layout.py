"""Layouts that migload brings up. Every short form expands to GPUs that hold slices."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from migload.common.errors import BadInput
from migload.gpu.notation import cpu_cores, parse_slices
from migload.scenario.fields import (
    AnyCase,
    Count,
    FilePath,
    Megahertz,
    Name,
    Names,
    Seconds,
    Section,
    Watts,
)

Sharing = Annotated[Literal["time-slicing", "mps"], AnyCase]


class Neighbour(Section):
    """A training job that shares a slice with the servers, or has one to itself."""

    train: Name
    """A built-in model, or a key of `models`."""
    batch: Count = 32
    length: Count | None = None


class SliceSpec(Section):
    slice: str
    """A MIG profile such as 3g.40gb, `gpu` for a GPU without MIG, or CPU cores such as 2cpu."""
    count: Count = 1
    start: int | None = Field(default=None, ge=0)
    """The first memory slice, where the placement matters."""
    models: Names | None = None
    """By default, every model that a workload names."""
    workloads: Names | None = None
    """By default, it takes every workload of its models."""
    servers: Count = 1
    """Triton processes on the slice, each with its own queue."""
    sharing: Sharing | None = None
    mps_threads: int | None = Field(default=None, ge=1, le=100)
    """Per cent of the slice's threads that each MPS client may use."""
    max_batch: Count | None = None
    queue_delay: Seconds | None = None
    instances: Count | None = None
    """Copies of a model behind one queue."""
    weight: float | None = Field(default=None, gt=0)
    """The slice's share of its models' traffic, relative to their other slices. By default, its size."""
    neighbour: Neighbour | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not isinstance(value.get("slice"), str):
            return value
        (count, name), *others = parse_slices(value["slice"])
        if others or (count > 1 and "count" in value):
            raise BadInput(f"'{value['slice']}' names several slices. Give each kind an entry and a 'count'.")
        return value | {"slice": name} | ({"count": count} if count > 1 else {})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.start is not None and self.count > 1:
            raise BadInput("Several slices cannot share one 'start'. Give each an entry.")
        if self.mps_threads and self.sharing != "mps":
            raise BadInput("'mps_threads' only applies to MPS. Add `sharing: mps`.")
        if self.sharing == "mps" and cpu_cores(self.slice):
            raise BadInput("MPS shares a GPU, and this is a CPU slice. Remove 'sharing'.")
        return self


def _slice_list(value: Any) -> Any:
    entries: list[Any] = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, str):
            entries += [{"slice": name, "count": count} for count, name in parse_slices(entry)]
        else:
            entries.append(entry)
    return entries


class GpuGroup(Section):
    """`count` GPUs with the same slices, or this machine's cores if the slices are CPU slices."""

    slices: Annotated[tuple[SliceSpec, ...], BeforeValidator(_slice_list)] = Field(min_length=1)
    type: Annotated[str | None, AnyCase] = None
    count: Count = 1
    power_limit: Watts | None = None
    clock: Megahertz | None = None
    """Lock the SM clock at this speed."""
    node: int | None = Field(default=None, ge=0)
    """The number of the node that holds these GPUs. A node's GPUs have their indexes in the order given."""

    @property
    def on_cpu(self) -> bool:
        return cpu_cores(self.slices[0].slice) is not None

    @model_validator(mode="after")
    def _one_kind_of_device(self) -> Self:
        if any((cpu_cores(entry.slice) is not None) != self.on_cpu for entry in self.slices):
            raise BadInput("CPU slices and GPU slices cannot be mixed. Make them two layouts.")
        if self.on_cpu and (self.power_limit or self.clock):
            raise BadInput("CPU slices have no power settings. Remove 'power_limit' and 'clock'.")
        return self


class Layout(Section):
    gpus: tuple[GpuGroup, ...] = ()
    mig_parted: FilePath | None = None
    """An nvidia-mig-parted file, in place of `gpus`."""
    config: Name | None = None
    """The named config in that file."""
    survive: Annotated[Literal["gpu", "node"] | None, AnyCase] = None
    """The layout holds its SLOs after the loss of any one of these, and a deployment must keep that true."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str | list | tuple) or (isinstance(value, dict) and "slice" in value):
            return {"gpus": [{"slices": value}]}
        if isinstance(value, dict) and "slices" in value:
            return {"gpus": [value]}
        return value

    @property
    def on_cpu(self) -> bool:
        return any(gpu.on_cpu for gpu in self.gpus)

    @property
    def specs(self) -> list[SliceSpec]:
        return [spec for gpu in self.gpus for spec in gpu.slices]

    def with_slices(self, change: Callable[[tuple[SliceSpec, ...]], Iterable[SliceSpec]]) -> Self:
        gpus = tuple(gpu.model_copy(update={"slices": tuple(change(gpu.slices))}) for gpu in self.gpus)
        return self.model_copy(update={"gpus": gpus})

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.gpus) == bool(self.mig_parted) or bool(self.mig_parted) != bool(self.config):
            raise BadInput("Give slices such as 7x1g.10gb, or 'gpus', or 'mig_parted' with its 'config'.")
        if any(gpu.on_cpu != self.on_cpu for gpu in self.gpus):
            raise BadInput("CPU slices and GPU slices cannot be mixed. Make them two layouts.")
        placed = {gpu.node is not None for gpu in self.gpus}
        if (True in placed or self.survive == "node") and placed != {True}:
            raise BadInput("It is not known which GPUs share a node. Give each entry of 'gpus' a 'node'.")
        return self
