import subprocess
import sys
import zipfile
from pathlib import Path

from support.commands import ROOT, migload


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    source = ROOT / "loadtest"
    files = (
        path for path in (source / "migload").rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    held = zipfile.ZipFile(wheel)
    assert {path.relative_to(source).as_posix() for path in files} <= set(held.namelist())
    assert b"plotly.js v" in held.read("migload/report/assets/plotly.min.js")
    assert b"MIT License" in held.read("migload/report/assets/plotly.LICENSE.txt")


def test_the_installed_locustfile_is_the_checkouts():
    installed = Path(migload("locustfile").stdout.strip())
    assert installed.read_text() == (ROOT / "loadtest" / "mig_serving.py").read_text()


def test_version_and_completion():
    assert migload("--version").stdout.startswith("migload 0.")
    asked = {"_MIGLOAD_COMPLETE": "complete_bash", "COMP_WORDS": "migload cap", "COMP_CWORD": 1}
    assert migload(env=asked).stdout.split() == ["capacity"]
