"""`make test-gpu`, rehearsed on a CPU slice beside the stand-in's GPU."""

import json
import os
import socket
import subprocess
import sys

import pytest

from support.acceptance import scrubbed
from support.commands import ROOT
from support.nvml import uuid


def accept(folder, watts, *args):
    listing = f"GPU 0: A100 (UUID: {uuid(0)})\n  MIG 3g.40gb Device 0: (UUID: {uuid(0, 4)})"
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = -L ] && echo "{listing}" || echo {watts}\n')
    (folder / "nvidia-smi").chmod(0o755)
    env = os.environ | {"MIGLOAD_TEST_SLICE": "1cpu", "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    env.pop("MIGLOAD_TEST_CHANGES", None)
    pytest_gpu = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", f"--basetemp={folder / 'work'}"]
    done = subprocess.run(
        [*pytest_gpu, ROOT / "tests/gpu/test_hardware.py", *args],
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
    )
    (path,) = folder.glob("results/*.json")
    assert f"attach results/{path.name}" in done.stdout
    return done, json.loads(path.read_text())


@pytest.mark.slow
def test_a_sound_host_passes_without_privilege_and_is_left_alone(host, tmp_path):
    host.gpu.cut(at4="3g.40gb")
    host.state.root = 0
    done, report = accept(tmp_path, 80, "-k", "not mps")
    assert (done.returncode, report["accepted"], host.state.changes) == (0, True, 0), done.stdout
    assert [check["name"] for check in report["checks"] if check["status"] != "ok"] == [
        "the catalogue has the geometry that nvml reports",
        "every layout is applied and restored",
        "a power limit and a clock are set and restored",
        "live power reaches the pages of a sweep and of a comparison",
    ]
    assert report["doctor"]["machine"]["gpus"][0]["slices"] == ["3g.40gb"]


@pytest.mark.slow
def test_a_host_whose_power_readings_disagree_fails(host, tmp_path):
    done, report = accept(tmp_path, 120, "-k", "power_agrees")
    assert (done.returncode, report["accepted"]) == (1, False)
    assert "failed  power agrees with nvidia smi" in done.stdout
    assert uuid(0) not in json.dumps(report)


def test_the_file_names_no_host_user_or_secret(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "rack7-a.corp.example")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    text = (
        "GPU=0 ; hostname=3f2a ; on rack7-a.corp.example with hf_abcdefgh in /home/ada/x "
        f"by https://ada:pw@proxy.corp:3128/simple for {uuid(0, 4)}"
    )
    assert scrubbed({"checks": [text, 3]}) == {
        "checks": [
            "GPU=0 ; hostname=HOST ; on HOST with $HF_TOKEN in ~/x by https://HOST/simple for MIG-UUID",
            3,
        ]
    }
