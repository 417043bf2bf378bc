"""Drivers, GPUs and compute modes against the builds: what `doctor` says, and what `make setup` picks."""

import itertools
import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from importlib.machinery import PathFinder

import pytest

from migload.cli.checkup import examine
from migload.common.errors import CannotMeasure
from migload.gpu import installed, mps
from migload.gpu.builds import BUILDS, CudaHost, way_forward
from migload.gpu.readiness import ComputeMode
from migload.scenario.files import build_scenario
from migload.serving.embedded import stub_environment
from migload.serving.fleet import FleetOptions, preview_fleet
from support.commands import ROOT
from support.cuda import install_build
from support.triton import echo_model, onnx_model

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the table is of the x86-64 wheels")

DRIVERS = {535: 12020, 550: 12040, 565: 12070, 570: 12080, 575: 12090, 580: 13000}
GPUS = {"A100": 80, "A10": 86, "L40S": 89, "H100": 90, "B200": 100, "B300": 103, "RTX PRO 6000": 120}
WHEELS = {
    "gpu": ("1.32.0", "13.0", "sm_75 sm_80 sm_86 sm_89 sm_90a sm_120a"),
    "gpu-sm100": ("1.28.0", "13.0", "sm_75 sm_80 sm_86 sm_89 sm_90a sm_100a sm_120a compute_120"),
    "gpu-cuda12": ("1.26.0", "12.8", "sm_60 sm_70 sm_75 sm_80 sm_86 sm_90a compute_90"),
}
# The oldest driver on which each build serves on each GPU, written out from NVIDIA's compatibility rules.
OLDEST = {
    "gpu": {"A100": 580, "A10": 580, "L40S": 580, "H100": 580, "RTX PRO 6000": 580},
    "gpu-sm100": {"A100": 580, "A10": 580, "L40S": 580, "H100": 580, "B200": 580, "RTX PRO 6000": 580},
    "gpu-cuda12": {
        "A100": 525,
        "A10": 525,
        "L40S": 525,
        "H100": 525,
        "B200": 570,
        "B300": 570,
        "RTX PRO 6000": 570,
    },
}


def serves(extra, branch, gpu, mode):
    return mode == ComputeMode.DEFAULT and branch >= OLDEST[extra].get(gpu, 9999)


@pytest.fixture
def set_up(host, tmp_path, monkeypatch):
    """Give the stand-in's host a build, a driver, a GPU and a compute mode."""
    folders = {extra: install_build(tmp_path / extra, *wheel[1:]) for extra, wheel in WHEELS.items()}
    monkeypatch.setenv("PATH", str(tmp_path))

    def set_up(extra, branch, gpu, mode):
        monkeypatch.setattr(
            installed, "find_spec", lambda name: PathFinder.find_spec(name, [str(folders[extra])])
        )
        host.state.branch, host.state.cuda = branch, DRIVERS[branch]
        host.gpu.capability, host.gpu.compute_mode = GPUS[gpu], mode

    return set_up


def test_doctor_passes_only_what_can_serve_and_its_advice_leads_there(set_up, monkeypatch):
    # These two start a Triton, which would fail here on any build.
    monkeypatch.setattr(examine, "compute_checks", lambda *_, **__: ())
    monkeypatch.setattr(
        examine, "_embedded_check", lambda **_: examine.Diagnosis("Embedded Triton", "ok", "")
    )

    def fixes(*machine):
        set_up(*machine)
        return " ".join(check.fix for check in examine.examine(()) if check.status == "failed")

    for machine in itertools.product(WHEELS, DRIVERS, GPUS, ComputeMode):
        extra, branch, gpu, mode = machine
        advice = fixes(*machine)
        assert (advice == "") == serves(*machine), machine
        extra = next(iter(re.findall(r"make setup RUNTIME=([\w-]+)", advice)), extra)
        branch = int(next(iter(re.findall(r"Upgrade the driver to R(\d+)", advice)), branch))
        mode = ComputeMode.DEFAULT if "nvidia-smi -i 0 --compute-mode=DEFAULT" in advice else mode
        assert serves(extra, branch, gpu, mode), (machine, advice)


@pytest.mark.parametrize(
    ("machine", "layout", "message"),
    [
        (("gpu", 535, "A100", 0), "7x1g", "CUDA 13, which needs driver R580.*RUNTIME=gpu-cuda12"),
        (("gpu", 580, "B200", 0), "7x1g", "no kernels for compute capability 10.0.*RUNTIME=gpu-sm100"),
        (("gpu", 580, "A100", 2), "gpu", "PROHIBITED.*--compute-mode=DEFAULT"),
        (("gpu", 580, "A100", 3), "gpu", "admits one process"),
        (("gpu", 580, "A100", 3), {"slice": "gpu", "models": ["echo"], "servers": 2}, "admits one process"),
        (("gpu", 535, "A100", 3), {"slice": "gpu", "models": ["echo"]}, None),
        (("gpu", 580, "A100", 3), {"slice": "gpu", "models": ["echo"], "servers": 2, "sharing": "mps"}, None),
        (("gpu-cuda12", 535, "A100", 0), "7x1g", None),
    ],
)
def test_a_run_is_refused_before_the_gpu_is_changed(set_up, tmp_path, machine, layout, message):
    set_up(*machine)
    (tmp_path / mps.CONTROL).touch(0o755)
    onnx_model(tmp_path / "model_repository", "m")
    echo_model(tmp_path / "model_repository", "echo")
    model = "echo" if isinstance(layout, dict) else "m"
    scenario = build_scenario(
        {"workloads": [{"model": model, "rate": 1}], "layouts": {"it": layout}}, tmp_path
    )
    if message is None:
        assert preview_fleet(scenario, "it", FleetOptions())
    else:
        with pytest.raises(CannotMeasure, match=message):
            preview_fleet(scenario, "it", FleetOptions())


def test_two_cudnns_or_a_build_without_cuda_are_obstacles(tmp_path, monkeypatch):
    host = CudaHost((13, 0), {80})
    monkeypatch.setattr(installed, "find_spec", lambda _: None)
    assert installed.runtime_obstacle(host) == "No build of ONNX Runtime with CUDA is installed."
    for name in ("host/nvidia_cudnn_cu12", "venv/nvidia_cudnn_cu13"):
        (tmp_path / f"{name}-9.0.dist-info").mkdir(parents=True)
        monkeypatch.syspath_prepend((tmp_path / name).parent)
    assert "overwrite" not in installed.runtime_obstacle(host)
    (tmp_path / "venv/nvidia_cudnn_cu12-9.0.dist-info").mkdir()
    metadata.MetadataPathFinder().invalidate_caches()
    assert "overwrite each other's files" in installed.runtime_obstacle(host)


def test_the_installed_cudnn_comes_before_the_systems(tmp_path, monkeypatch):
    (own := tmp_path / "nvidia" / "cudnn" / "lib").mkdir(parents=True)
    monkeypatch.setattr(installed, "find_spec", lambda name: PathFinder.find_spec(name, [str(tmp_path)]))
    monkeypatch.setenv("LD_LIBRARY_PATH", "/usr/local/cuda/lib64")
    for env in (stub_environment(), installed.cudnn_env()):
        first, *_, last = env["LD_LIBRARY_PATH"].split(":")
        assert (first, last) == (str(own), "/usr/local/cuda/lib64")


def test_make_keeps_the_build_that_is_installed(tmp_path):
    (tmp_path / ".installed-gpu-cuda12").touch()
    make = ["make", "setup", "--dry-run", "--always-make", f"VENV={tmp_path}"]
    for flags, extra in (([], "gpu-cuda12"), (["RUNTIME=gpu"], "gpu")):
        said = subprocess.check_output(make + flags, cwd=ROOT, env={"PATH": os.defpath}, text=True)
        assert f'".[plan,export,{extra},dev]"' in said


def test_the_table_of_builds_is_that_of_the_pinned_wheels():
    """After a change of a pin, read the new wheel with `kernels_in`, and correct both tables."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, (version, cuda, kernels) in WHEELS.items():
        assert extras[extra][0].startswith("onnxruntime-gpu[cuda,cudnn]")
        pins = (ROOT / "constraints.txt").read_text() if extra == "gpu" else extras[extra][0]
        assert re.search(rf"onnxruntime-gpu\S*=={version}$", pins, re.MULTILINE)
        assert BUILDS["x86_64"][extra] == (tuple(map(int, cuda.split("."))), set(kernels.split()))


def test_arm_has_no_build_for_cuda_12():
    assert way_forward(CudaHost((12, 4), {90}, "aarch64")).startswith("Upgrade the driver to R580")


@pytest.mark.parametrize(
    ("smi", "extra", "message"),
    [
        ("echo 580.65.06, 9.0", "gpu", ""),
        ("echo 535.183.01, 8.0; echo 535.183.01, 8.6", "gpu-cuda12", ""),
        ("echo 580.65.06, 10.0", "gpu-sm100", ""),
        ("echo Driver/library version mismatch; exit 18", "cpu", "version mismatch"),
        ("echo 515.105.01, 8.0", None, "nothing was installed. Upgrade the driver to R580"),
    ],
)
def test_make_setup_picks_a_build_or_stops_before_it_downloads(tmp_path, smi, extra, message):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": os.pathsep.join([str(tmp_path), os.environ["PATH"], os.defpath])}
    make = [
        "make",
        "setup",
        f"PYTHON={sys.executable}",
        f"VENV={tmp_path / 'venv'}",
        *["--dry-run"] * bool(extra),
    ]
    done = subprocess.run(make, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode == 0, message in done.stderr) == (bool(extra), True), done.stderr
    assert f'".[plan,export,{extra},dev]"' in done.stdout if extra else not (tmp_path / "venv").exists()
