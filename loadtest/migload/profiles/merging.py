"""One profile from several, such as those of jobs that each had one size of slice."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from migload.common.errors import BadInput
from migload.common.files import PROFILE_FILE
from migload.profiles.rows import MAX_ROWS, ProfileRow, read_profile

_USEFULNESS = {"failed": 0, "suspect": 1, "oom": 2, "ok": 2}


def merge_profiles(paths: Sequence[Path]) -> tuple[list[ProfileRow], list[str]]:
    """The rows of profiles or of sweeps' folders, and warnings. A result replaces a failure of its point."""
    files = [path / PROFILE_FILE if path.is_dir() else path for path in paths]
    found = [(row, file) for file in files for row in read_profile(file)]
    if len(found) > MAX_ROWS:
        raise BadInput(f"These have {len(found):,} rows, and a profile holds {MAX_ROWS:,}. Merge fewer.")
    kept: dict[tuple[object, ...], tuple[ProfileRow, Path]] = {}
    warnings = []
    for row, file in sorted(found, key=lambda entry: -_USEFULNESS[entry[0].status]):
        first, first_file = kept.setdefault(row.key, (row, file))
        if row == first:
            continue
        point = f"'{row.model}' on {row.slice} at batch {row.batch}"
        if _USEFULNESS[row.status] == _USEFULNESS["ok"]:
            raise BadInput(
                f"{first_file} and {file} both measured {point}. Leave one out. To add rounds to a profile, "
                "repeat its `migload profile run` with --resume and more --rounds."
            )
        warnings.append(f"The {row.status} row of {point} in {file} gave way to that in {first_file}.")
    _check_alike([(row, file) for row, file in kept.values() if row.status != "failed"])
    return [row for row, _ in kept.values()], warnings


def _check_alike(found: Sequence[tuple[ProfileRow, Path]]) -> None:
    """A plan compares a model's slices, so nothing but the slice may differ between their rows."""
    kinds: dict[str, dict[tuple[object, ...], tuple[ProfileRow, Path]]] = {}
    for row, file in found:
        kind = (file, row.model_hash, row.gpu_type, row.backend, row.engine, row.origin)
        kinds.setdefault(row.model, {})[kind] = row, file
    for model, own in kinds.items():
        for (one, file), (other, other_file) in itertools.combinations(own.values(), 2):
            if file != other_file and (difference := _difference(one, other)):
                raise BadInput(
                    f"{file} and {other_file} measured '{model}' {difference}, so their times cannot be "
                    "compared. Profile one of them again, or leave it out."
                )


def _difference(one: ProfileRow, other: ProfileRow) -> str | None:
    if one.model_hash and other.model_hash and not {*one.model_hash.split()} & {*other.model_hash.split()}:
        return "with different files or settings"
    if one.gpu_type != other.gpu_type:
        return None
    if (one.origin == "emulated") != (other.origin == "emulated"):
        return "on real and on emulated servers"
    for ours, theirs in ((one.backend, other.backend), (one.engine, other.engine)):
        if ours and theirs and ours != theirs:
            return f"on different servers ({ours} and {theirs})"
    return None
