"""A profile sweep's results: in the terminal, as JSON, and as report.html."""

from pathlib import Path

from migload.common.files import FORMAT, PROFILE_FILE
from migload.profiles.report import print_profile, write_profile_report
from migload.profiles.rows import ProfileRow
from migload.report.conditions import setup_grid
from migload.studies.kinds import StudyKind
from migload.studies.profile.document import ProfileStudy


def profile_json(rows: list[ProfileRow], warnings: list[str], path: Path, *, complete: bool) -> object:
    content = {"format": FORMAT, "profile": str(path), "complete": complete, "warnings": warnings}
    return content | {"rows": [row.model_dump() for row in rows]}


def _write(study: ProfileStudy, folder: Path) -> None:
    setup = setup_grid({"Started": study.started_at, "Hardware": study.hardware, "Versions": study.versions})
    made_by = study.command, study.scenario, setup
    write_profile_report(
        study.rows, _warnings(study), folder / "report.html", *made_by, complete=study.complete
    )


def _print(study: ProfileStudy, folder: Path) -> None:
    paths = folder / PROFILE_FILE, folder / "report.html"
    print_profile(study.rows, _warnings(study), *paths, complete=study.complete)


def _to_json(study: ProfileStudy, folder: Path) -> object:
    return profile_json(study.rows, _warnings(study), folder / PROFILE_FILE, complete=study.complete)


def _warnings(study: ProfileStudy) -> list[str]:
    return list(filter(None, [study.stopped_by, *study.warnings, study.power_absent]))


KIND = StudyKind("profile", ProfileStudy, _write, _print, _to_json)
