"""`sweep.json`: what a profile's rows were measured with, and how the sweep ended."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from migload.common.errors import Exit
from migload.common.files import PROFILE_FILE
from migload.profiles.rows import ProfileRow, read_profile
from migload.studies.kinds import StudyDocument


class ProfileStudy(StudyDocument):
    FILE = "sweep.json"

    power_absent: str | None = None
    refused: bool = False
    """A model or its inputs turned out to be wrong once it was loaded."""
    versions: dict[str, str] = Field(default_factory=dict)
    hardware: dict[str, Any] = Field(default_factory=dict)
    visits: list[ProfileRow] = Field(default_factory=list)
    """What each round measured. The rows pool them."""
    token_runs: dict[str, list[list[str]]] = Field(default_factory=dict)
    """For each point of a token server, the run folders of each round. Its row is one fit to them all."""
    rows: list[ProfileRow] = Field(default_factory=list, exclude=True)
    """Stored in `profile.csv`."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        study = super().read(folder)
        if (folder / PROFILE_FILE).exists():
            study.rows = read_profile(folder / PROFILE_FILE, allow_empty=True)
        return study

    def final_status(self) -> Exit:
        if self.refused:
            return Exit.BAD_INPUT
        return Exit.OK if any(row.status in ("ok", "oom") for row in self.rows) else Exit.NOT_MEASURED
