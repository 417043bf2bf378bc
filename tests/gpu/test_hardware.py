"""Checks that need a real GPU: `make test-gpu`. They change no setting unless MIGLOAD_TEST_CHANGES=1.

On a host with several GPUs, choose one with CUDA_VISIBLE_DEVICES. `test_acceptance.py` rehearses them with
MIGLOAD_TEST_SLICE=1cpu, which serves on that slice in place of the GPU.
"""

import csv
import json
import os
import shutil
import subprocess
import time

import pytest
import yaml

from migload.common.wording import plural
from migload.gpu import mps
from migload.gpu.catalogue import find_gpu_type
from migload.gpu.choice import choose
from migload.gpu.devices import mig_devices, mig_mode
from migload.gpu.geometry import maximal_layouts
from migload.gpu.limits import power_range
from migload.gpu.mig import detect_type, read_state
from migload.gpu.nvml import session, why_no_gpu
from migload.gpu.partition import partition
from migload.gpu.sensors import Sensor
from migload.gpu.spec import GpuSpec
from migload.telemetry.power.meter import PowerMeter
from support.commands import finish, migload, start
from support.factories import nets
from support.metered import tune_and_compare

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
CPU_SLICE = os.getenv("MIGLOAD_TEST_SLICE")
SECONDS = 1 if CPU_SLICE else 5

changes = pytest.mark.skipif(
    os.getenv("MIGLOAD_TEST_CHANGES") != "1",
    reason="changes GPU settings: set MIGLOAD_TEST_CHANGES=1, as root",
)


@pytest.fixture
def gpu():
    if reason := why_no_gpu():
        pytest.fail(reason, pytrace=False)
    with session():
        chosen = choose(())[0].gpu
        before = settings(chosen)
        yield chosen
        assert settings(chosen) == before


def settings(gpu):
    return mig_mode(gpu), sorted(device.name for device in mig_devices(gpu)), power_range(gpu).current_w


@pytest.fixture
def found(record_property):
    """Say in the closing table what a check has found."""
    return lambda text: record_property("found", text)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The checks share its model repository and its profile."""
    return tmp_path_factory.mktemp("host")


@pytest.fixture
def one_slice(gpu):
    """One that exists, so that using it needs no privilege."""
    with partition(None, ()) as held:
        return CPU_SLICE or held.slices[0][0].name


def scenario(project, **keys):
    content = {
        "duration": f"{SECONDS}s",
        "warmup": "0.5s",
        "models": {"m": nets.source("convolutional", "float32:batch,3,16,16")},
        "workloads": [{"model": "m", "rate": 100}],
    }
    (path := project / "scenario.yaml").write_text(yaml.safe_dump(content | keys))
    return path


def succeed(*args):
    done = finish(start("migload", *args), timeout=850)
    # Root is told where slices lie, and a plan may want its slice elsewhere.
    if "needs your consent" in done.stderr:
        pytest.skip("it would change the GPU")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.startswith("Error")]
        cause = next(iter(errors), f"migload {args[0]} exited with status {done.returncode}")
        pytest.fail(f"{cause}\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}", pytrace=False)
    return done.stdout


def run(project, out, **keys):
    summary = json.loads(succeed("run", scenario(project, **keys), "--json", "--out", out / "run"))
    assert summary["workloads"]["m"]["ok"] == summary["workloads"]["m"]["scheduled"] > 0
    assert summary["origin"]["device"] == ("cpu" if CPU_SLICE else "gpu")
    return summary


def test_doctor_finds_no_fault(record_property, found):
    done = migload("doctor", "--json", env={"CUDA_VISIBLE_DEVICES": ""} if CPU_SLICE else {})
    record_property("doctor", checkup := json.loads(done.stdout))
    if failed := [
        f"{c['name']}: {c['found']} {c['fix']}" for c in checkup["checks"] if c["status"] == "failed"
    ]:
        pytest.fail("\n".join(failed), pytrace=False)
    served = [c["name"] for c in checkup["checks"] if c["name"].startswith("onnxruntime on")]
    assert served, "no slice was tried"
    found(f"driver {checkup['machine']['driver']}; right values on {plural(len(served), 'slice')}")


def test_the_devices_are_those_that_nvidia_smi_lists(gpu):
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout
    assert gpu.uuid in listing
    for device in mig_devices(gpu):
        assert any(device.uuid in line and device.name in line for line in listing.splitlines())


def test_the_catalogue_has_the_geometry_that_nvml_reports(gpu):
    known, reported = find_gpu_type(gpu.name, gpu.pci_id), detect_type(gpu)
    if known is None or reported is known:
        pytest.skip("needs root, and a GPU of the catalogue with MIG on")
    for profile in known.plain_profiles:
        real = reported.profile(profile.name)
        assert (real.starts, real.memory_slices) == (profile.starts, profile.memory_slices)
        assert profile.sm_count in (None, real.sm_count)


def test_power_agrees_with_nvidia_smi(gpu, found):
    query = ["nvidia-smi", f"--id={gpu.uuid}", "--query-gpu=power.draw", "--format=csv,noheader,nounits"]
    watts = []
    with PowerMeter.open(None, [gpu.uuid], tuple) as meter, meter.window() as window:
        for _ in range(5 * SECONDS):
            watts.append(float(subprocess.run(query, capture_output=True, text=True, check=True).stdout))
            time.sleep(0.2)
    theirs = sum(watts) / len(watts)
    assert window.mean_w == pytest.approx(theirs, rel=0.1)
    assert window.metrics["sm_clock_mhz"] > 0
    found(f"{window.mean_w:.1f} W, and nvidia-smi says {theirs:.1f} W")


def test_a_model_is_exported(project):
    succeed("export", scenario(project))
    assert (project / "model_repository/m/1/model.onnx").stat().st_size > 0


def test_locust_loads_every_idle_slice(gpu, project, tmp_path, found):
    summary = run(project, tmp_path, layouts={"cpu": CPU_SLICE} if CPU_SLICE else {})
    assert [warning for warning in summary["warnings"] if "runs on the CPU" in warning] == []
    assert CPU_SLICE or summary["power"]["gpus"][gpu.uuid]["mean_w"] > 0
    latency_ms = summary["workloads"]["m"]["latency_ms"]["p50"]
    found(f"{plural(len(summary['endpoints']), 'server')}, P50 {latency_ms:.2f} ms")


def test_a_slice_is_profiled(project, one_slice, found):
    sweep = ["--slices", one_slice, "--batch", "1,4", "--duration", f"{SECONDS / 2}s", "--rounds", 1]
    succeed("profile", "run", scenario(project), *sweep, "--out", project / "profile")
    rows = list(csv.DictReader((project / "profile/profile.csv").read_text().splitlines()))
    assert [(row["slice"], row["batch"]) for row in rows] == [(one_slice, "1"), (one_slice, "4")]
    assert all(row["status"] in ("ok", "suspect") and float(row["latency_ms"]) > 0 for row in rows), rows
    found(f"a batch of 4 takes {float(rows[1]['latency_ms']):.2f} ms on {one_slice}")


def test_a_plan_is_confirmed(gpu, project, found):
    if not (profile := project / "profile/profile.csv").exists():
        pytest.skip("needs the profile")
    file = scenario(project, workloads=[{"model": "m", "rate": 50, "slo": {"p90": "500ms"}}])
    kind = ["--gpu-type", "cpu", "--cores", 1] if CPU_SLICE else []
    succeed(
        "plan",
        file,
        "--profile",
        profile,
        *kind,
        "--max-instances",
        1,
        "--confirm",
        "--out",
        project / "plan",
    )
    plan = json.loads((project / "plan/plan.json").read_text())
    assert plan["confirmed"] is True, plan["warnings"]
    found(f"its SLO held in {plural(len(plan['live_runs']), 'live run')}")


def test_two_servers_really_use_mps(project, one_slice, tmp_path):
    if not shutil.which(mps.CONTROL):
        pytest.skip(f"needs {mps.CONTROL}")
    layout = [{"slice": one_slice, "servers": 2, "sharing": "mps", "mps_threads": 50}]
    assert len(run(project, tmp_path, layouts={"shared": layout})["endpoints"]) == 2


@changes
@pytest.mark.timeout(3600)
def test_every_layout_is_applied_and_restored(gpu):
    if mig_mode(gpu) is None:
        pytest.skip("this GPU has no MIG")
    before = read_state(gpu)
    for layout in maximal_layouts(detect_type(gpu)):
        names, starts = zip(*((placed.profile.name, placed.start) for placed in layout), strict=True)
        with partition([GpuSpec(names, starts)], [gpu.uuid], yes=True) as held:
            assert [(s.name, s.start) for s in held.slices[0]] == list(zip(names, starts, strict=True))
        assert read_state(gpu) == before


@changes
def test_a_power_limit_and_a_clock_are_set_and_restored(gpu):
    allowed = power_range(gpu)
    low_w, mhz = allowed.limits_w[0], allowed.clocks_mhz[len(allowed.clocks_mhz) // 2]
    with partition([GpuSpec(("gpu",), power_limit_w=low_w, clock_mhz=mhz)], [gpu.uuid], yes=True):
        time.sleep(1)
        sensor = Sensor(gpu)
        conditions = sensor.conditions()
        sensor.close()
    assert (conditions["power_limit_w"], conditions["sm_clock_mhz"]) == (low_w, mhz)


@changes
def test_live_power_reaches_the_pages_of_a_sweep_and_of_a_comparison(
    gpu, project, one_slice, tmp_path, found
):
    allowed = power_range(gpu)
    if not allowed.limits_w or allowed.limits_w[0] >= allowed.current_w:
        pytest.skip("this GPU has no lower power limit")
    workloads = [{"model": "m", "rate": 50, "slo": {"p90": "500ms"}}]
    file = scenario(project, workloads=workloads, layouts={"one": one_slice})
    settings, layouts = tune_and_compare(succeed, file, tmp_path, allowed.limits_w[:1], "--settle", "2s")
    assert len(settings) == len(layouts) == 2
    assert all(0 < float(row["W"]) < 1.1 * allowed.current_w for row in settings)
    found(" and ".join(f"{row['W']} W at {row['Setting']}" for row in settings))
