"""`peak.json`."""

from typing import Any, Literal

from pydantic import Field

from migload.common.errors import Exit
from migload.common.files import Record
from migload.planning.checking.given import ModelAtPeak
from migload.planning.format.latencies import Prediction
from migload.results.manifest import Origin
from migload.studies.kinds import StudyDocument


class LayoutAtPeak(Record):
    name: str
    rank: int | None = None
    """By `holds`. Tied layouts share one."""
    verdict: Literal["met", "missed", "failed"] = "failed"
    reason: str | None = None
    """Why it could not be simulated."""
    holds: float | None = None
    """The multiple of the traffic that every model can take, after any loss that the layout survives."""
    gpus: int | None = None
    layout: dict[str, Any]
    models: dict[str, ModelAtPeak] = Field(default_factory=dict)
    """By model, or by pool where a model's workloads have slices of their own."""
    predicted: dict[str, Prediction] = Field(default_factory=dict)
    """By workload, in its worst minute, at the slow end of the servers' speeds."""


class PeakStudy(StudyDocument):
    FILE = "peak.json"

    origin: Origin = Field(default_factory=lambda: Origin(kind="simulated"))
    profile: str = ""
    profile_origins: list[str] = Field(default_factory=list)
    leave_out: list[str] = Field(default_factory=list)
    percentile: float | None = None
    layouts: list[LayoutAtPeak] = Field(default_factory=list)
    """The best first."""

    @property
    def resumable(self) -> bool:
        return False

    def final_status(self) -> Exit:
        return Exit.OK if any(layout.verdict == "met" for layout in self.layouts) else Exit.MISSED
