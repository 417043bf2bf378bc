"""`confirm.json`: how far a confirmation has come. What it found is in the `plan.json` beside it."""

from typing import ClassVar

from pydantic import Field

from migload.common.errors import Exit
from migload.studies.kinds import StudyDocument


class Confirmation(StudyDocument):
    FILE: ClassVar[str] = "confirm.json"

    plan_hash: str = ""
    """Of the fleet that it began with."""
    runs: dict[str, str] = Field(default_factory=dict)
    """The folder of each run that judged its part, by a hash of all that went into it."""
    untried: list[str] = Field(default_factory=list)
    """The parts that no job has had the slice for."""
    status: Exit = Exit.NOT_MEASURED

    def final_status(self) -> Exit:
        return self.status
