import os

import pytest

from migload.scenario.files import build_scenario
from migload.serving.fleet import FleetOptions, start_fleet
from support.triton import leftovers


@pytest.fixture
def models(tmp_path):
    return tmp_path / "model_repository"


@pytest.fixture
def fleet_of(tmp_path):
    """Start a layout that serves the model `m`. Nothing of it may be left when the test ends."""

    def start(layout, options=None, **keys):
        content = {"workloads": [{"model": "m", "rate": 1}], "server": {"launcher": "embedded"}} | keys
        scenario = build_scenario(content | ({"layouts": {"it": layout}} if layout else {}), tmp_path)
        return start_fleet(scenario, "it" if layout else None, tmp_path / "logs", options or FleetOptions())

    before = leftovers(os.getpid())
    yield start
    assert set(leftovers(os.getpid())) <= set(before)


@pytest.fixture
def put_on_path(tmp_path, monkeypatch):
    """Install a shell script as a program."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def install(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}")
        (folder / name).chmod(0o755)

    return install
