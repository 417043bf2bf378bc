import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from migload.common.errors import CannotMeasure
from migload.common.extras import PLANNING, require
from support.commands import ROOT, finish, migload, start
from support.triton import echo_model, triton

PROFILE = ROOT / "examples" / "made-up-profile.csv"
ABSENT = "numba|llvmlite|scipy|plotly|tritonclient|torch|transformers|onnx|onnxruntime|PIL|pandas"
HIDING = f"""
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *where: None if name in {ABSENT.split("|")} else find(name, *where)
"""
REST = """
import importlib, pkgutil, migload
from migload.cli.main import app

for name in ("capacity", "compare", "plan", "tokens"):
    folder = f"stored/{name}"
    for command in (["report", folder], ["diff", folder, folder]):
        assert not app(command, standalone_mode=False), command
assert not app(["init"], standalone_mode=False)
for package in ("cli", "studies", "planning", "spot", "notebook"):
    for module in pkgutil.walk_packages([f"{migload.__path__[0]}/{package}"], f"migload.{package}."):
        if not module.name.endswith("torch_probe"):
            importlib.import_module(module.name)
"""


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
    assert b"NVIDIA" in held.read("migload/models/triton.LICENSE.txt")


def test_the_installed_locustfile_is_the_checkouts():
    installed = Path(migload("locustfile").stdout.strip())
    assert installed.read_text() == (ROOT / "loadtest" / "mig_serving.py").read_text()


def test_version_and_completion():
    assert migload("--version").stdout.startswith("migload 0.")
    asked = {"_MIGLOAD_COMPLETE": "complete_bash", "COMP_WORDS": "migload cap", "COMP_CWORD": 1}
    assert migload(env=asked).stdout.split() == ["capacity"]


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": ROOT.as_uri(), "dir_info": {"editable": True}}, ["--editable", f"{ROOT}[plan]"]),
        ({"url": ROOT.as_uri(), "dir_info": {}}, [f"{ROOT}[plan]"]),
        (
            {"url": "https://example.org/m", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["migload[plan] @ git+https://example.org/m@abc"],
        ),
        ({"url": "https://example.org/m.whl"}, ["migload[plan] @ https://example.org/m.whl"]),
        ({"url": "file:///gone/m.whl"}, [".[plan]"]),
        ({}, [".[plan]"]),
    ],
)
def test_a_missing_extra_is_installed_from_where_migload_came(monkeypatch, origin, source):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(metadata.PathDistribution, "read_text", lambda *_: json.dumps(origin))
    with pytest.raises(CannotMeasure) as refusal:
        require("Planning", *PLANNING)
    command = shlex.split(str(refusal.value).rpartition("un: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", *source]


@pytest.fixture
def without_extras(tmp_path):
    """Runs a command, with its children, as if only the dependencies of a plain install were there."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert not [line for line in needed if re.match(ABSENT, line)]
    (tmp_path / "sitecustomize.py").write_text(HIDING)

    def run(*args, program="migload"):
        return finish(start(program, *args, env={"PYTHONPATH": tmp_path}, cwd=tmp_path))

    return run


@pytest.mark.slow
def test_load_testing_needs_no_extra(without_extras, tmp_path):
    echo_model(tmp_path / "models", "m")
    workload = {"model": "m", "rate": 20, "slo": "p50=5s"}
    with triton(tmp_path / "models") as server:
        scenario = {"duration": 1, "warmup": 0, "workloads": [workload], "endpoints": [server.url]}
        (tmp_path / "s.yaml").write_text(json.dumps(scenario | {"profile": str(PROFILE)}))
        ran = without_extras("run", "s.yaml", "--out", "run")
    assert ran.returncode == 0, ran.stderr
    assert "cannot predict this run. Simulating needs numba" in " ".join((ran.stdout + ran.stderr).split())
    assert "plotly.js v" in (tmp_path / "run" / "report.html").read_text()
    # What the other commands load, and the pages of every kind of stored result.
    shutil.copytree(ROOT / "tests" / "fixtures" / "format1-second", tmp_path / "stored")
    (tmp_path / "rest.py").write_text(REST)
    rest = without_extras("rest.py", program="python")
    assert rest.returncode == 0, rest.stdout + rest.stderr


@pytest.mark.slow
def test_planning_without_its_extra_stops_before_any_work(without_extras, tmp_path):
    done = without_extras("plan", ROOT / "examples" / "fleet.yaml", "--profile", PROFILE, "--out", "out")
    assert (done.returncode, done.stdout) == (3, "")
    assert "[plan]" in done.stderr and not (tmp_path / "out").exists()
