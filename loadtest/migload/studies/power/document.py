"""`power.json`: what a power sweep found. What was not measured is None."""

from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field, model_validator

from migload.common.errors import Exit
from migload.common.files import Record
from migload.gpu.spec import PowerSetting
from migload.results.manifest import Origin
from migload.results.summary import Interval
from migload.studies.kinds import StudyDocument

Unit = Literal["good request", "sample", "epoch"]


class GpuSetting(Record, frozen=True):
    power_limit_w: float | None = None
    clock_mhz: int | None = None
    """None is an unlocked clock."""

    def __str__(self) -> str:
        return str(PowerSetting(self.power_limit_w, self.clock_mhz))


@dataclass(frozen=True)
class PowerTrial:
    job: str
    unit: Unit
    setting: GpuSetting
    default: bool
    duration_s: float
    energy_j: float
    units: float
    phase: str = "sweep"
    """Or `confirm`."""
    round: int = 1
    """The runs of one round have the same traffic, and lie close in time."""
    verdict: str = "none"
    conclusive: bool = True
    origin: str = "measured"
    latency_ms: dict[str, float] = field(default_factory=dict)
    """By workload, at the highest percentile of its SLO."""
    bound_ms: dict[str, float] = field(default_factory=dict)
    """Each time that an SLO bounds, by a name such as `chat first token P95`."""
    metrics: dict[str, float] = field(default_factory=dict)
    missed: str = ""
    """What missed, in words."""
    folder: str = ""
    """Its run, from the study's folder. Only a run of requests has one."""


class SettingResult(Record):
    """One setting, over its runs in the sweep."""

    setting: GpuSetting
    runs: int
    mean_w: float
    j_per_unit: float | None
    units_per_s: float
    saving: float | None
    """The share of the default's energy per unit that it spares."""
    slowdown: float | None
    latency_ms: dict[str, float]
    bound_ms: dict[str, float] = Field(default_factory=dict)
    rejected: str | None
    """Why it cannot be chosen."""
    missed: str | None = None
    """Where that is an SLO: what missed, in the first run that did."""
    judged: bool = True
    """False if it was rejected because its runs were invalid."""

    @model_validator(mode="after")
    def _read_first_release(self) -> Self:
        """Version 0.1 stored only the text."""
        if "judged" not in self.model_fields_set:
            self.judged = self.rejected != "no valid run"
        return self


class RelativeChange(Record):
    """From the default to the chosen setting. `change` is a share of `default`, with its 95% range."""

    default: float
    chosen: float
    change: float
    interval: Interval | None


class Year(Record):
    """For the work that the default setting does in a year without a pause."""

    default_kwh: float
    chosen_kwh: float
    saved_kwh: float
    saved_cost: float


class Outcome(Record):
    job: str
    unit: Unit
    default: GpuSetting
    best: GpuSetting | None
    confirmed: bool = False
    """Fresh runs bore the choice out. The changes then come from those runs alone."""
    conclusive: bool = True
    """The chosen setting's runs were long enough to be sure of their SLO verdicts."""
    j_per_unit: RelativeChange | None = None
    s_per_unit: RelativeChange | None = None
    latency_ms: dict[str, RelativeChange] = Field(default_factory=dict)
    """By workload, at the highest percentile of its SLO."""
    bound_ms: dict[str, RelativeChange] = Field(default_factory=dict)
    year: Year | None = None
    points: list[SettingResult]
    tracks_power: dict[str, float] = Field(default_factory=dict)
    """Each recorded metric's correlation with watts, over the runs."""

    @property
    def tied(self) -> bool:
        """The default would do too, and the range of the saving against it holds zero."""
        interval = self.j_per_unit.interval if self.j_per_unit else None
        passes = not any(point.rejected for point in self.points if point.setting == self.default)
        return bool(passes and interval and interval[1] >= 0)

    @property
    def winners(self) -> list[GpuSetting | None]:
        return [self.best, self.default] if self.tied else [self.best]


class PowerStudy(StudyDocument):
    FILE = "power.json"

    origin: Origin
    made_up: bool = False
    """The sweep is an example whose figures were never measured."""
    max_slowdown: float
    price_per_kwh: float
    layout: str | None = None
    jobs: list[Outcome] = Field(default_factory=list)
    trials: list[PowerTrial] = Field(default_factory=list)
    """The rows of `sweep.csv`."""

    @property
    def live(self) -> bool:
        """This command made the runs, and did not read them from a file."""
        return bool(self.settings)

    def final_status(self) -> Exit:
        if not all(any(point.judged for point in job.points) for job in self.jobs):
            return Exit.NOT_MEASURED
        return Exit.OK if all(job.best for job in self.jobs) else Exit.MISSED
