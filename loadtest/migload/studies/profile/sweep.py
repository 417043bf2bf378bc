"""The points of a profiling sweep, and which of them a profile already answers."""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median
from typing import Any, NamedTuple

import numpy as np

from migload.common.errors import BadInput
from migload.gpu.spec import PowerSetting
from migload.load.inputs.lengths import lengths_of
from migload.profiles.report import describe_point
from migload.profiles.rows import CPU, MAX_BATCH, MAX_INSTANCES, ProfileRow, Task
from migload.scenario.schema import Scenario

MAX_POINTS = 10_000
MAX_LENGTH = 1_000_000
MAX_POINT_S = 3600.0
MAX_ROUNDS = 100
WARMUP_S = 0.5

# Starting Triton and Locust, or loading torch, on a usual server with a model of a usual size.
_START_S = 6.0
_MOST_OWN_LENGTHS = 4
_USUAL_BATCHES = (1, 2, 4, 8, 16, 32)

# Drift multiplies these, so their usual value is the geometric mean.
_TIMES = ("latency_ms", "latency_p50_ms", "latency_p99_ms", "throughput", "energy_j_per_sample")
_MEANS = ("latency_std_ms", "batch_overhead_ms", "activity", "power_w", "idle_w")
_MEDIANS = ("transit_ms", "after_idle_ms", "reshape_ms", "at_once")


@dataclass(frozen=True)
class ProfileSweep:
    """What to vary, for each model of a scenario."""

    slices: Sequence[str] = ()
    """By default those of the scenario's layouts, or else one of each size."""
    batches: Sequence[int] = ()
    """For a token server, its values of `max_batch`, and for another own server, the requests in flight."""
    lengths: Sequence[int] = ()
    """By default those of the workloads, or else each model's usual one."""
    instances: Sequence[int] = (1,)
    tasks: Sequence[Task] = ("inference",)
    settings: Sequence[PowerSetting] = ()
    """Each is tried besides the GPU's own."""
    duration_s: float = 3.0
    """Of a point, in each round."""
    rounds: int = 3

    def __post_init__(self) -> None:
        for what, values, most in (
            ("batch", self.batches, MAX_BATCH),
            ("length", self.lengths, MAX_LENGTH),
            ("instances", self.instances, MAX_INSTANCES),
            ("rounds", [self.rounds], MAX_ROUNDS),
        ):
            if wrong := [value for value in values if not 1 <= value <= most]:
                raise BadInput(f"--{what} takes numbers from 1 to {most:,}, and not {wrong[0]}.")
        if not (self.instances and self.tasks):
            raise BadInput("A sweep needs an instance count and a task. Give one of each.")
        if not 0 < self.duration_s <= MAX_POINT_S:
            raise BadInput("--duration is the measured time of one point. Give more than 0s, and at most 1h.")


class Place(NamedTuple):
    """A slice under one power setting. It is held once, for all its points."""

    gpu_type: str
    slice: str
    setting: PowerSetting = PowerSetting()


class ProfilePoint(NamedTuple):
    place: Place
    model: str
    task: Task
    instances: int
    batch: int
    length: int | None
    """None asks for the model's usual length. In a row, it means that the model has none."""

    def __str__(self) -> str:
        return describe_point(ProfileRow.model_construct(**self.columns))

    @classmethod
    def of(cls, row: ProfileRow) -> "ProfilePoint":
        place = Place(row.gpu_type, row.slice, PowerSetting(row.power_limit_w, row.clock_mhz))
        return cls(place, row.model, row.task, row.instances, row.batch, row.length)

    @property
    def columns(self) -> dict[str, Any]:
        own = {name: value for name, value in self._asdict().items() if name != "place"}
        gpu_type, slice_, (limit_w, clock_mhz) = self.place
        return own | {"gpu_type": gpu_type, "slice": slice_, "power_limit_w": limit_w, "clock_mhz": clock_mhz}

    @property
    def usual_s(self) -> float:
        """The time that it takes beyond its measured one, as far as that is known before it runs."""
        lone_requests = self.task == "inference" and self.batch == 1
        return WARMUP_S + (_START_S * (1 + lone_requests) if self.task == "inference" else 1.0)


def points_of(
    scenario: Scenario, sweep: ProfileSweep, slices: Sequence[tuple[str, str]]
) -> list[ProfilePoint]:
    """In the order of measuring: what is slow to change changes least often, and sizes rise."""
    settings = list(dict.fromkeys([PowerSetting(), *sweep.settings]))
    places = [Place(kind, name, s) for kind, name in slices for s in settings[: 1 if kind == CPU else None]]
    axes = {model: _axes(scenario, model, sweep) for model in scenario.model_names}
    if (count := len(places) * sum(math.prod(map(len, own)) for own in axes.values())) > MAX_POINTS:
        raise BadInput(
            f"The sweep has {count:,} points, and the limit is {MAX_POINTS:,}. Give shorter lists."
        )
    return [
        ProfilePoint(place, model, *values)
        for place, model in itertools.product(places, axes)
        for values in itertools.product(*axes[model])
    ]


def with_own_limit(scenario: Scenario) -> set[str]:
    """The token servers that no `max_batch` reaches. Each has one point, whose batch stands as 1."""
    return {name for name, own in scenario.own_servers.items() if own.takes_text and not own.max_batch}


def _axes(scenario: Scenario, model: str, sweep: ProfileSweep) -> list[Sequence[Any]]:
    """Its tasks, instance counts, batches and lengths."""
    tasks, batches = sorted(set(sweep.tasks)), sorted(set(sweep.batches or _USUAL_BATCHES))
    if not (own := scenario.own_servers.get(model)):
        return [tasks, sorted(set(sweep.instances)), batches, _lengths(scenario, model, sweep)]
    if model in with_own_limit(scenario):
        batches = [1]
    elif not own.takes_text:
        batches = sorted({1, *batches})
    elif own.max_batch and not sweep.batches:
        specs = (spec for layout in scenario.layouts.values() for spec in layout.specs)
        named = {spec.max_batch for spec in specs if spec.max_batch and model in scenario.models_on(spec)}
        batches = sorted(named | {max(1, own.max_batch // part) for part in (1, 2, 4)})
    return [tasks, [1], batches, [None]]


def _lengths(scenario: Scenario, model: str, sweep: ProfileSweep) -> Sequence[int | None]:
    if sweep.lengths:
        return sorted(set(sweep.lengths))
    drawn = sorted(n for w in scenario.workloads if w.model == model for n in lengths_of(w) if n)
    if len(set(drawn)) <= _MOST_OWN_LENGTHS:
        return sorted(set(drawn)) or [None]
    median, longest = drawn[len(drawn) // 2], drawn[-1]
    # A straight line across a long tail would overstate all that lies on it.
    between = [round(math.sqrt(median * longest))] if longest > 4 * median else []
    return sorted({drawn[0], median, *between, longest})


class ProfileTable:
    """The rows so far. A point that an earlier sitting left failed or suspect is tried again."""

    def __init__(
        self,
        rows: Sequence[ProfileRow] = (),
        visits: Sequence[ProfileRow] = (),
        own_limit: Container[str] = (),
    ) -> None:
        self._own_limit = own_limit
        self._rows = {self._point(row): row for row in rows}
        self._visits: dict[ProfilePoint, list[ProfileRow]] = defaultdict(list)
        self._rounds: dict[ProfilePoint, dict[int | None, float]] = defaultdict(dict)
        """How many rounds each length of a point has had. Infinite where it needs no more."""
        for visit in visits:
            if visit.status == "ok":
                self._visits[self._point(visit)].append(visit)
        for point, row in self._rows.items():
            if row.status in ("ok", "oom"):
                self._count(point)

    @property
    def rows(self) -> list[ProfileRow]:
        """What is measured with single requests holds for every batch size, and with one instance for all."""

        def whole(point: ProfilePoint, row: ProfileRow) -> ProfileRow:
            if row.latency_ms and (single := self._rows.get(point._replace(instances=1))):
                row = row.model_copy(update={"reshape_ms": single.reshape_ms})
            if not row.latency_ms or not (lone := self._rows.get(point._replace(batch=1))):
                return row
            return row.model_copy(update={"transit_ms": lone.transit_ms, "after_idle_ms": lone.after_idle_ms})

        return [whole(point, row) for point, row in self._rows.items()]

    @property
    def visits(self) -> list[ProfileRow]:
        return [visit for own in self._visits.values() for visit in own]

    def add(self, visit: ProfileRow) -> None:
        point = self._point(visit)
        # A server that failed to start never told its model's lengths, so its row may be filed otherwise.
        alike = [
            p for p in self._rows if p[:5] == point[:5] and p != point and None in (p.length, point.length)
        ]
        for other in alike:
            if self._rows[other].status == "failed" and visit.status != "failed":
                del self._rows[other]
        self._visits[point].append(visit)
        self._rows[point] = pooled(self._visits[point])
        self._count(point)

    def rounds_of(self, point: ProfilePoint) -> float:
        """A model with no length has one row for all lengths, and any length will do for the usual one."""
        by_length = self._rounds.get(point._replace(length=None), {})
        lengths = by_length if point.length is None else (None, point.length)
        return max((by_length.get(length, 0) for length in lengths), default=0)

    def smaller_out_of_memory(self, point: ProfilePoint) -> ProfilePoint | None:
        """A point that asked for no more than this one in any way, and did not fit."""
        smaller = (
            other
            for other, row in self._rows.items()
            if row.status == "oom"
            and other[:3] == point[:3]
            and other.instances <= point.instances
            and other.batch <= point.batch
            and (other.length or 0) <= (point.length or math.inf)
        )
        return next(smaller, None)

    def _point(self, row: ProfileRow) -> ProfilePoint:
        return ProfilePoint.of(row)._replace(batch=1 if row.model in self._own_limit else row.batch)

    def _count(self, point: ProfilePoint) -> None:
        rounds = len(self._visits[point]) if self._rows[point].status == "ok" else 0
        self._rounds[point._replace(length=None)][point.length] = rounds or math.inf


def pooled(visits: Sequence[ProfileRow]) -> ProfileRow:
    """One row from a point's rounds. One that failed is noted, and any lack of memory rules the point out."""
    good = [visit for visit in visits if visit.status == "ok"]
    if not good or visits[-1].status == "oom":
        return visits[-1]

    def known(column: str) -> list[float]:
        return [value for visit in good if (value := getattr(visit, column)) is not None]

    if good[-1].engine:
        # Its last fit took in every round. vLLM finds a little more or less room at each start.
        means = {column: fmean(known(column)) for column in _MEANS if known(column)}
        return good[-1].model_copy(update=means | {"kv_tokens": min(known("kv_tokens"), default=None)})
    figures: dict[str, object] = {"rounds": len(good), "batches": sum(known("batches")) or None}
    figures |= {column: max(known(column), default=None) for column in ("memory_mib", "latency_max_ms")}
    for columns, centre in ((_TIMES, geometric_mean), (_MEANS, fmean), (_MEDIANS, median)):
        figures |= {column: centre(known(column)) for column in columns if known(column)}
    if len(good) > 1:
        cycles_ms = np.array([(visit.latency_ms or 0) + (visit.batch_overhead_ms or 0) for visit in good])
        # Part of the difference between rounds is the chance of their few batches.
        chances = np.array([(visit.latency_std_ms or 0) ** 2 / (visit.batches or 1) for visit in good])
        variance = np.log(cycles_ms).var(ddof=1) - np.mean(chances / cycles_ms**2)
        figures["drift"] = min(1.0, float(np.sqrt(max(0.0, variance))))
    lost = [f"A round was left out: {visit.note}" for visit in visits if visit.status != "ok"]
    figures["note"] = next(filter(None, [*lost, *(visit.note for visit in good)]), "")
    return good[0].model_copy(update=figures)
