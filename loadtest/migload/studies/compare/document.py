"""`compare.json`. Rates are totals over the traffic mix."""

import math
from typing import Any, Literal

from pydantic import Field

from migload.common.errors import Exit
from migload.common.files import Record
from migload.results.manifest import EndpointInfo, Origin
from migload.results.summary import Interval, Verdict
from migload.studies.capacity.document import Capacity, Interference, SearchStudy, Sizing
from migload.studies.trial import Trial, WorkloadPoint

Criterion = Literal["slos", "capacity", "energy", "cost"]


class LayoutResult(Record):
    name: str
    rank: int | None = None
    """Tied layouts share one. Null for a layout that was not measured."""
    ahead_by: Criterion | None = None
    """What puts it ahead of the next rank."""
    behind: str | None = None
    behind_on: Criterion | None = None
    """These two are the nearest layout that is clearly ahead of it, and why."""
    verdict: Verdict | Literal["failed", "pending"] = "pending"
    """At the scenario's own rate."""
    conclusive: bool = False
    reason: str | None = None
    """Why it failed."""
    slos_met: int = 0
    capacity_rps: float | None = None
    capacity: Capacity = Field(default_factory=Capacity)
    j_per_good_request: float | None = None
    j_range: Interval | None = None
    """The least and the most of the repeats."""
    j_per_output_token: float | None = None
    power_absent: str | None = None
    gpus: int | None = None
    sizing: Sizing | None = None
    layout: dict[str, Any]
    """As a scenario would give it, after any tuning."""
    substitution: str | None = None
    """Set where the full-size slice took the place of a whole GPU: which, and why."""
    origin: Origin | None = None
    endpoints: list[EndpointInfo] = Field(default_factory=list)
    workloads: dict[str, WorkloadPoint] = Field(default_factory=dict)
    """At the scenario's own rate, over all repeats."""
    interference: list[Interference] = Field(default_factory=list)
    trials: list[Trial] = Field(default_factory=list)

    @property
    def references(self) -> list[Trial]:
        """Its runs at the scenario's own rate, one for each repeat."""
        return [trial for trial in self.trials if trial.purpose == "reference"]

    @property
    def reference(self) -> Trial | None:
        return next(iter(self.references), None)

    @property
    def price(self) -> float:
        """What its sizing takes: money if there is a price, and else GPUs or copies."""
        sizing = self.sizing
        return (sizing.cost_per_million or sizing.gpus or sizing.copies) if sizing else math.inf


class Comparison(SearchStudy):
    FILE = "compare.json"

    tuned: bool = False
    layouts: list[LayoutResult] = Field(default_factory=list)
    """The best first."""

    def final_status(self) -> Exit:
        verdicts = {layout.verdict for layout in self.layouts}
        if not verdicts & {"met", "missed"}:
            return Exit.NOT_MEASURED
        return Exit.OK if "met" in verdicts else Exit.MISSED
