"""Batch times for any batch size, length and instance count, from the points that a profile holds."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.errors import BadInput, did_you_mean
from migload.common.wording import listing
from migload.gpu.catalogue import GPU_TYPES, type_name
from migload.gpu.notation import WHOLE_GPU
from migload.models.fingerprint import model_hashes
from migload.profiles.rows import CPU, ProfileRow, read_profile, slice_name
from migload.scenario.schema import Scenario

# How many times the longest profiled length an input may have.
_FURTHEST_LENGTH = 1.25


class Hardware(NamedTuple):
    """A type of GPU under one power setting. None is the GPU's default."""

    gpu_type: str
    power_limit_w: float | None = None
    clock_mhz: int | None = None

    def __str__(self) -> str:
        limit = f" at {self.power_limit_w:g} W" if self.power_limit_w else ""
        return self.gpu_type + limit + (f" at {self.clock_mhz} MHz" if self.clock_mhz else "")


class Site(NamedTuple):
    """A model on a slice."""

    model: str
    hardware: Hardware
    slice: str

    def __str__(self) -> str:
        gpu = "" if self.hardware.gpu_type == CPU else f" of {self.hardware}"
        return f"{self.model} on {self.slice}{gpu}"


@dataclass(frozen=True)
class Curve:
    """A weighted sum of sweeps over the batch size. Between profiled lengths it has two, otherwise one."""

    site: Site
    sweeps: tuple[tuple[float, tuple[ProfileRow, ...]], ...]
    warnings: tuple[str, ...] = ()
    """One for each way in which it extrapolates."""

    @property
    def rows(self) -> list[ProfileRow]:
        return [row for _, sweep in self.sweeps for row in sweep]

    @property
    def largest_batch(self) -> int:
        return min(sweep[-1].batch for _, sweep in self.sweeps)

    @property
    def batches(self) -> list[int]:
        return sorted({row.batch for row in self.rows if row.batch <= self.largest_batch})

    def seconds(self, column: str, sizes: Sequence[int] | NDArray[np.int64]) -> Floats:
        """A column in ms, interpolated. Beyond the profile, times grow so as to add no throughput."""
        sizes = np.asarray(sizes)
        total = np.zeros(len(sizes))
        occupying = column.startswith(("latency", "batch_overhead"))
        weights = sum(weight for weight, _ in self.sweeps)
        for weight, sweep in self.sweeps:
            if known := [(row.batch, ms) for row in sweep if (ms := getattr(row, column)) is not None]:
                batches, values = np.array(known).T
                scale = weight * np.maximum(1, sizes / batches[-1]) if occupying else weight / weights
                total += np.interp(sizes, batches, values) * scale
        return total / 1000

    def warnings_up_to(self, max_batch: int) -> list[str]:
        warnings = list(self.warnings)
        if (smallest := max(sweep[0].batch for _, sweep in self.sweeps)) > 1:
            warnings.append(
                f"{self.site.model} has no batch below {smallest} in the profile, so smaller ones are "
                "assumed to take as long. Profile batch 1 too."
            )
        if max_batch > self.largest_batch:
            warnings.append(
                f"{self.site} allows batches of {max_batch}, but the profile ends at {self.largest_batch}. "
                "Larger batches are extrapolated in proportion: profile them, or lower max_batch."
            )
        return warnings


class Profile:
    """The usable inference rows of a profile, by site."""

    def __init__(self, rows: Iterable[ProfileRow], name: str = "the profile") -> None:
        self.name = name
        self.rows = list(rows)
        self._rows: dict[Site, list[ProfileRow]] = defaultdict(list)
        for row in sorted(self.rows, key=lambda row: row.batch):
            if row.task == "inference":
                hardware = Hardware(row.gpu_type, row.power_limit_w, row.clock_mhz)
                self._rows[Site(row.model, hardware, row.slice)].append(row)
        self.sites = [site for site in self._rows if self.instance_counts(site)]
        if not self.sites:
            raise BadInput(f"{name} has no usable inference row. Add some with `migload profile run`.")
        self.gpu_types = sorted({site.hardware.gpu_type for site in self.sites})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls(read_profile(path), str(path))

    @classmethod
    def of(cls, scenario: Scenario, path: str | os.PathLike[str] | None) -> Self:
        """The one at `path`, or else the scenario's own."""
        if (path := path or scenario.profile) is None:
            raise BadInput("This needs batch times. Give --profile FILE. `migload profile run` makes one.")
        profile = cls.load(path)
        check_measured(profile.rows, scenario, profile.name)
        return profile

    def choose_type(self, name: str | None) -> str:
        """The profile's name for a GPU type. With None, its only type of GPU."""
        gpus = [kind for kind in self.gpu_types if kind != CPU]
        if name is None and len(gpus) == 1:
            return gpus[0]
        if name is None and gpus:
            raise BadInput(
                f"{self.name} covers {', '.join(gpus)}. Choose one as a layout's 'type', or with the "
                "--gpu-type of `migload plan`, `migload simulate` or `migload compare`."
            )
        if name is None or type_name(name) not in self.gpu_types:
            raise BadInput(
                f"{self.name} has no rows for {name or 'a GPU'}, only for {', '.join(self.gpu_types)}. "
                "Times do not carry over between devices: profile on the one you mean."
            )
        return type_name(name)

    def site(self, model: str, hardware: Hardware, slice_: str) -> Site:
        """Where the profile has a model on a slice. A GPU without MIG may stand for its largest slice."""
        site = Site(model, hardware, slice_name(hardware.gpu_type, slice_))
        if site in self._rows:
            return site
        if (known := GPU_TYPES.get(hardware.gpu_type)) and site.slice == WHOLE_GPU:
            largest = site._replace(slice=known.plain_profiles[-1].name)
            if largest in self._rows:
                return largest
        self.check_model(model)
        alike = [s.slice for s in self.sites if s[:2] == site[:2]]
        offered = alike or dict.fromkeys(str(s.hardware) for s in self.sites if s.model == model)
        raise BadInput(f"{self.name} has no rows for {site}, only for {', '.join(offered)}. Profile it too.")

    def check_model(self, model: str) -> None:
        models = {site.model for site in self.sites}
        if model not in models and (notes := [r.note for r in self.rows if r.model == model and r.note]):
            raise BadInput(f"{self.name} has no usable rows for '{model}'. Its last one says: {notes[-1]}")
        if model not in models:
            raise BadInput(f"{self.name} has no usable rows for '{model}'.{did_you_mean(model, models)}")

    def tried(self, site: Site) -> list[ProfileRow]:
        """With those that failed."""
        return self._rows[site]

    def rows_of(self, site: Site) -> list[ProfileRow]:
        return [row for row in self._rows[site] if row.status == "ok"]

    def instance_counts(self, site: Site) -> list[int]:
        return sorted({row.instances for row in self.rows_of(site)})

    def curve(self, site: Site, instances: int, length: int | None = None) -> Curve:
        if any(row.engine for row in self.rows_of(site)):
            raise BadInput(
                f"{self.name} has {site} as a token server, and its workload sends tensors. Give the "
                "workload an 'api', such as `api: chat`."
            )
        counts = self.instance_counts(site)
        tried = {row.instances: row.status for row in self._rows[site]}
        if not counts or (instances not in counts and tried.get(instances) == "oom"):
            raise BadInput(
                f"{self.name} shows that {site} runs out of memory or fails with {instances} instances. "
                "Use fewer, or a larger slice."
            )
        nearest = max((count for count in counts if count <= instances), default=counts[0])
        warnings = []
        if nearest != instances:
            warnings.append(
                f"{site} was profiled with {nearest} instances and not {instances}, so more of them are "
                "assumed to add no throughput. Profile that count."
            )
        rows = [row for row in self.rows_of(site) if row.instances == nearest]
        weights, warning = _length_weights(site.model, {row.length for row in rows}, length)
        sweeps = tuple(
            (weight * max(1, instances / nearest), tuple(row for row in rows if row.length == at))
            for at, weight in weights.items()
        )
        return Curve(site, sweeps, (*warnings, *filter(None, [warning])))


def check_measured(rows: Iterable[ProfileRow], scenario: Scenario, name: str) -> None:
    """Refuse rows that were measured on other files than those of the scenario's model, if both are known."""
    for model, measured in sorted({(row.model, row.model_hash) for row in rows if row.model_hash}):
        present = model_hashes(scenario, model) if model in scenario.model_names else []
        if present and set(present).isdisjoint(measured.split()):
            raise BadInput(
                f"'{model}' has changed since {name} measured it, so those times are another model's. "
                "Profile it again, with `migload profile run` and a new --out."
            )


def _length_weights(
    model: str, rows: set[int | None], length: int | None
) -> tuple[dict[int | None, float], str | None]:
    """How much each profiled length counts towards `length`, and the warning that goes with that."""
    lengths = sorted(known for known in rows if known is not None)
    if length in rows or not lengths:
        return {length if lengths else None: 1.0}, None
    if length is None and len(lengths) > 1:
        raise BadInput(
            f"The profile has {model} at the lengths {listing(list(map(str, lengths)))}, and its workload "
            f"gives none. Add one, like `length: {lengths[-1]}`."
        )
    if length is None:
        return {lengths[0]: 1.0}, None
    if length < lengths[0]:
        warning = f"{model} has no length below {lengths[0]} in the profile. Shorter inputs get that time."
        return {lengths[0]: 1.0}, warning
    if length > _FURTHEST_LENGTH * lengths[-1]:
        raise BadInput(
            f"{model} gets inputs of length {length}, and the profile ends at {lengths[-1]}. Profile it with "
            f"`migload profile run --length {length}`, or cut its inputs with `pad: {lengths[-1]}`."
        )
    if length > lengths[-1]:
        warning = (
            f"{model} has no length above {lengths[-1]} in the profile. The time of longer inputs is taken "
            "to grow with the square of their length, as attention's does."
        )
        return {lengths[-1]: (length / lengths[-1]) ** 2}, warning
    below, above = max(n for n in lengths if n < length), min(n for n in lengths if n > length)
    share = (length - below) / (above - below)
    return {below: 1 - share, above: share}, None
