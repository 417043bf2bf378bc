"""Profiles of several jobs, joined."""

import pytest

from migload.common.errors import BadInput
from migload.profiles.merging import merge_profiles
from migload.profiles.rows import read_profile, write_profile
from support.brute_force import row
from support.commands import migload

SMALL = row("m", "1g.10gb").model_copy(
    update={"model_hash": "a b", "backend": "native", "origin": "measured"}
)


def other(**columns):
    return SMALL.model_copy(update={"slice": "3g.40gb"} | columns)


def saved(folder, *rows):
    files = [folder / f"{at}.csv" for at in range(len(rows))]
    for file, one in zip(files, rows, strict=True):
        write_profile(file, [one])
    return files


def test_a_folder_and_a_file_become_one_profile_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "job").mkdir()
    write_profile(tmp_path / "job" / "profile.csv", [SMALL])
    saved(tmp_path, large := other(model_hash="b c"))
    command = ("profile", "merge", "job", "0.csv", "job/profile.csv", "--out", "all.csv")
    assert [migload(*command, cwd=tmp_path).returncode for _ in range(2)] == [0, 2]
    assert read_profile(tmp_path / "all.csv") == [SMALL, large]


def test_a_result_replaces_a_failure_in_either_order(tmp_path):
    files = saved(tmp_path, other(status="failed", model_hash="old"), other())
    for order in (files, files[::-1]):
        rows, (warning,) = merge_profiles(order)
        assert rows == [other()] and "The failed row" in warning


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"model_hash": "c"}, "different files"),
        ({"model_hash": "c", "gpu_type": "h100-80gb"}, "different files"),
        ({"backend": "embedded"}, r"\(native and embedded\)"),
        ({"origin": "emulated"}, "emulated"),
        ({"slice": "1g.10gb", "latency_ms": 99.0}, "both measured 'm' on 1g.10gb"),
        ({"slice": "1g.10gb", "status": "oom"}, "both measured"),
    ],
)
def test_rows_that_conflict_are_refused_with_both_files(tmp_path, columns, cause):
    with pytest.raises(BadInput, match=f"0.csv and .*1.csv .*{cause}"):
        merge_profiles(saved(tmp_path, SMALL, other(**columns)))
