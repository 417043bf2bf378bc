import subprocess
import sys

import psutil
import pytest

from migload.common.errors import BadInput, CannotMeasure
from migload.common.files import claim_folder, safe_name
from migload.common.processes import Child
from support.commands import wait_until
from support.scenarios import assert_all_end


def test_a_child_and_its_files_go_when_its_owner_is_killed(tmp_path):
    (leftover := tmp_path / "leftover").touch()
    script = (
        "import sys; from migload.common.processes import Child;"
        f"child = Child(['sleep', '600'], cleanup=['rm', {str(leftover)!r}]);"
        "print(child.pid, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        child = psutil.Process(int(owner.stdout.readline()))
        owner.kill()
    assert_all_end([child])
    wait_until(lambda: not leftover.exists())


def test_a_child_is_moved_to_other_cores_with_its_descendants():
    with Child(["sh", "-c", "sleep 600 & wait"]) as child:
        family = [shell := psutil.Process(child.pid), *wait_until(shell.children)]
        child.pin(last := shell.cpu_affinity()[-1:])
        assert [member.cpu_affinity() for member in family] == [last, last]


def test_a_missing_program_is_named():
    with pytest.raises(CannotMeasure, match="no-such-program"):
        Child(["no-such-program"])


def test_a_folder_that_holds_anything_is_refused(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(BadInput, match="overwrites nothing"):
        claim_folder(tmp_path, "run")


def test_runs_in_the_same_second_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {claim_folder(None, "../../up").resolve() for _ in range(3)}
    assert len(folders) == 3
    assert {folder.parent for folder in folders} == {tmp_path / "results"}


@pytest.mark.parametrize("name", ["..", "../x", "-rf", "a/b", ""])
def test_a_name_cannot_steer_a_path(name):
    assert "/" not in safe_name(name)
    assert safe_name(name)[0] not in ".-"
