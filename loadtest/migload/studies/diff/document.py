"""What `migload diff` found. `--json` prints it."""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from pydantic import Field, SkipValidation

from migload.common.errors import Exit
from migload.common.files import Document, Record
from migload.results.manifest import Origin
from migload.scenario.schema import Scenario

Kind = Literal["run", "capacity", "comparison", "plan"]
Finding = Literal["worse", "better", "noise", "not-compared"]
Limit = Literal["at-least", "at-most"]
Topic = Literal[
    "traffic",
    "slo",
    "sizing",
    "models",
    "layout",
    "cuts",
    "slices",
    "servers",
    "versions",
    "host",
    "settings",
]
TOPICS: dict[Topic, str] = {topic: topic for topic in get_args(Topic)} | {
    "slo": "SLOs",
    "sizing": "sizing rules",
}


class Difference(Record):
    """In how the two results came about, or in the fleets of two plans."""

    topic: Topic
    layout: str | None = None
    workload: str | None = None
    subject: str
    """Empty where it is the workload or the layout as a whole."""
    before: str | None
    after: str | None
    """Null where that side has no such thing."""

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.layout, self.workload, self.subject)))

    @property
    def sentence(self) -> str:
        if self.before and self.after:
            return f"{self.label} is {self.before} in A and {self.after} in B"
        return f"{self.label} is only in {'A' if self.before else 'B'}"


class Change(Record):
    workload: str | None = None
    """Null for a figure of the whole."""
    layout: str | None = None
    """In a comparison."""
    metric: str
    bound: str | None = None
    """The SLO's percentile that it is about, if any."""
    before: float
    after: float
    before_is: Limit | None = None
    after_is: Limit | None = None
    """These two are set where the figure only bounds the true one."""
    readings: tuple[str, str] | None = None
    """What lies behind it on each side: an SLO's percentiles, or the bound that ends a capacity."""
    outcome: Finding
    conclusive: bool = True
    """False if it is within noise, and the noise could hide a regression beyond the tolerance."""
    detectable: float | None = None
    """The least change for the worse that would have counted, in the figure's unit. Null if none would."""


def stale_profile(model: str, before: Sequence[str], after: Sequence[str]) -> Iterator[str]:
    """For two predictions from the same batch times, given the hashes of the model's files in each."""
    if before and after and set(before).isdisjoint(after):
        yield f"The files of '{model}' have changed, and its times in the profile have not. Profile it again."


class Diff(Document):
    kind: Kind = "run"
    before: str
    after: str
    before_origin: Origin
    after_origin: Origin
    before_command: list[str]
    after_command: list[str]
    tolerance: float
    regression: bool = False
    conclusive: bool = True
    """There is a regression, or there is surely none beyond the tolerance."""
    trusted: bool = True
    """Both are complete and valid, of the same traffic, and made the same way."""
    obstacles: list[str]
    """Why it is not trusted. `warnings` has them too."""
    differences: list[Difference]
    changes: list[Change]
    warnings: list[str]
    scenario: SkipValidation[Scenario | None] = Field(exclude=True)
    layouts: Sequence[str] | None = Field(exclude=True)
    """These two are B's, for the page."""
    advice: str = Field("Run for longer, or raise --tolerance.", exclude=True)
    """What would tell, where it is not conclusive."""

    def model_post_init(self, context: object) -> None:
        self.trusted = not self.obstacles
        for change in self.changes if self.obstacles else ():
            change.outcome, change.conclusive, change.detectable = "not-compared", False, None
        self.regression = any(change.outcome == "worse" for change in self.changes)
        sure = self.regression or all(change.conclusive for change in self.changes)
        self.conclusive = self.trusted and sure

    def exit_status(self, *, require_conclusive: bool = False) -> Exit:
        if not self.trusted:
            return Exit.NOT_MEASURED
        if self.regression:
            return Exit.MISSED
        return Exit.INCONCLUSIVE if require_conclusive and not self.conclusive else Exit.OK


def slo_change(
    before_met: bool, after_met: bool, *, sure: bool, workload: str | None = None, layout: str | None = None
) -> Change:
    """An SLO that was met or not, as 1 or 0. `sure` is whether both verdicts are conclusive."""
    moved: Finding = "better" if after_met else "worse"
    return Change(
        workload=workload,
        layout=layout,
        metric="slo_met",
        before=before_met,
        after=after_met,
        outcome=moved if sure and before_met != after_met else "noise",
        conclusive=sure or after_met or not before_met,
    )
