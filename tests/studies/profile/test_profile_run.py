"""Sweeps through real Triton and real torch. A model's sleep bounds its times from below on any machine."""

import csv
import json
import os
import signal

import pytest

from migload import CannotMeasure
from migload.common.errors import Exit
from migload.gpu.spec import PowerSetting
from migload.profiles.curves import Profile
from migload.profiles.rows import read_profile
from migload.run.options import RunOptions
from migload.scenario.files import build_scenario, load_scenario
from migload.simulation.simulate import simulate
from migload.studies.profile import reserved_slice
from migload.studies.profile.study import Profiling
from migload.studies.profile.sweep import ProfileSweep
from support.commands import ROOT, finish, migload, start, wait_until
from support.factories.nets import source
from support.nvml import Host
from support.triton import echo_model, leftovers, python_model

pytestmark = pytest.mark.slow

# Left as they are, these batching settings would cut every batch to 1, and shed the rest.
CONFIG = """
    max_batch_size: 2
    input { name: "ids" data_type: TYPE_INT64 dims: -1 }
    output { name: "out" data_type: TYPE_INT64 dims: -1 }
    dynamic_batching { preferred_batch_size: 1 default_queue_policy { max_queue_size: 1 } }
"""
MODEL = """
    import time
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            arrays = [request.inputs()[0].as_numpy() for request in requests]
            if len(arrays) > 4:
                bytearray(1 << 50)
            time.sleep(0.001 * sum(array.size for array in arrays))
            return [pb.InferenceResponse([pb.Tensor("out", array)]) for array in arrays]
"""


def test_inference_survives_ctrl_c_resumes_records_oom_and_feeds_the_simulator(tmp_path):
    python_model(tmp_path / "model_repository", "m", CONFIG, MODEL)
    workload = {"model": "m", "rate": 2, "inputs": {"ids": {"shape": [20]}}}
    (file := tmp_path / "s.yaml").write_text(
        json.dumps({"workloads": [workload], "layouts": {"one": "1cpu"}})
    )
    out = tmp_path / "out"
    args = ["profile", "run", file, "--batch", "1,4,8,16", "-t", "0.5s", "--rounds", "1", "--out", out]

    process = start("migload", *args)
    wait_until(lambda: (out / "profile.csv").exists() or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    stopped = finish(process)
    assert (stopped.returncode, leftovers(process.pid)) == (Exit.INTERRUPTED, []), stopped.stderr
    assert "--resume --out" in stopped.stdout
    assert "unfinished" in (out / "report.html").read_text()
    first = read_profile(out / "profile.csv")[0]

    resumed = migload(*args, "--resume", "--json")
    assert (resumed.returncode, json.loads(resumed.stdout)["complete"]) == (0, True), resumed.stderr
    one, four, eight, sixteen = rows = read_profile(out / "profile.csv")
    assert one == first
    assert [(row.length, row.status) for row in rows] == [(20, s) for s in ("ok", "ok", "oom", "oom")]
    assert "MemoryError" in eight.note
    assert sixteen.note.startswith("Not tried")
    for row in (one, four):
        assert 20 * row.batch <= row.latency_ms < 100 * row.batch
        turn_ms = row.latency_ms + row.batch_overhead_ms
        assert row.throughput == pytest.approx(1000 * row.batch / turn_ms, rel=0.25)
        assert (row.origin, row.gpu_type, row.launcher) == ("measured", "cpu", "embedded")
        assert (row.power_w, row.energy_j_per_sample) == (None, None)
        assert row.memory_mib > 20
        assert row.activity < 0.9
    assert four.transit_ms == one.transit_ms >= 0

    config = tmp_path / "model_repository" / "m" / "config.pbtxt"
    config.write_text(config.read_text().replace("default_queue_policy { max_queue_size: 1 }", ""))
    predicted = simulate(load_scenario(file), Profile.load(out / "profile.csv"), "one").summary()
    alone_ms = one.latency_ms + one.batch_overhead_ms + one.transit_ms
    assert predicted.workloads["m"].latency_ms.p50 == pytest.approx(alone_ms, rel=0.4)

    code = tmp_path / "model_repository" / "m" / "1" / "model.py"
    code.write_text(code.read_text().replace("0.001", "0.0015"))
    for command in (["plan", file, "--profile", out / "profile.csv"], [*args, "--resume"]):
        refused = migload(*command, cwd=tmp_path)
        assert (refused.returncode, "'m' has changed" in refused.stderr) == (Exit.BAD_INPUT, True)


def test_an_emulated_sweep_goes_to_and_fro_and_gives_back_its_profile(tmp_path):
    made_up = ROOT / "examples" / "made-up-profile.csv"
    scenario = build_scenario({"workloads": [{"model": "resnet50", "rate": 1}]})
    sweep = ProfileSweep(slices=["1g"], batches=[8, 16], instances=[2], duration_s=0.5, rounds=2)
    _, row = Profiling(scenario, sweep, tmp_path, RunOptions(emulate=made_up)).run().rows
    assert [path.name.split("-")[-3] for path in sorted(tmp_path.glob("points/*"))] == ["8", "16", "16", "8"]
    assert row.rounds == 2 and row.drift < 0.3
    (truth,) = (other for other in read_profile(made_up) if other.key == row.key)
    assert 0.98 * truth.latency_ms < row.latency_ms < 1.5 * truth.latency_ms
    assert row.throughput == pytest.approx(32_000 / row.latency_ms, rel=0.3)
    assert (row.origin, row.memory_mib, row.activity, row.power_w) == ("emulated", None, None, None)


def test_training_takes_real_steps_on_its_core_and_records_oom(tmp_path):
    net, trace, out = source("paced"), tmp_path / "trace", tmp_path / "out"
    flags = (
        f"--task training --slices 1cpu --batch 2,8,16 --length 5,6 -t 0.2s --rounds 1 --out {out}".split()
    )
    model = ["--model", net["source"], "--input", "x:float32:batch,16"]
    done = migload("profile", "run", *model, *flags, env={"NETS_TRACE": trace}, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    two, eight, sixteen = read_profile(out / "profile.csv")
    assert (sixteen.status, sixteen.length, sixteen.latency_ms) == ("oom", None, None)
    for row in (two, eight):
        assert (row.task, row.length, row.status) == ("training", None, "ok")
        assert row.latency_ms >= 2 * row.batch
        assert row.throughput == pytest.approx(1000 * row.batch / row.latency_ms, rel=1e-5)
    with next(out.glob("points/*batch-8/steps.csv")).open(encoding="utf-8-sig") as file:
        steps_ms = [float(step["step_ms"]) for step in csv.DictReader(file)]
    assert eight.latency_ms == pytest.approx(sum(steps_ms) / len(steps_ms), rel=1e-5)
    cores, weights = map(set, zip(*(line.split(";") for line in trace.read_text().splitlines()), strict=True))
    assert cores == {str([max(os.sched_getaffinity(0))])}
    assert len(weights) > 16


def test_a_model_that_cannot_be_built_is_tried_once_and_is_bad_input(tmp_path):
    scenario = build_scenario({"models": {"m": source("absent")}, "workloads": [{"model": "m", "rate": 1}]})
    sweep = ProfileSweep(slices=["1cpu"], batches=[1, 2], tasks=["training"])
    done = Profiling(scenario, sweep, tmp_path, RunOptions()).run()
    assert done.exit_status() == Exit.BAD_INPUT
    assert [(row.status, "has no 'absent'" in row.note) for row in done.rows] == [("failed", True)] * 2
    assert next(tmp_path.glob("logs/training-*")).read_text().count("BadInput: ") == 1


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(reserved_slice, "IDLE_S", 0.4)
    return Host(tmp_path, monkeypatch, "h100-80gb")


def test_training_is_swept_over_power_limits_and_the_gpu_is_put_back(tmp_path, host, monkeypatch):
    monkeypatch.setenv("NETS_LIMITS", str(limits := tmp_path / "limits"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    before = host.gpu.settings()
    content = {"models": {"m": source("on_stand_in")}, "workloads": [{"model": "m", "rate": 1}]}
    sweep = ProfileSweep(
        ["2g"], [4], tasks=["training"], settings=[PowerSetting(200)], duration_s=0.5, rounds=1
    )
    rows = Profiling(build_scenario(content), sweep, tmp_path / "out", RunOptions(yes=True)).run().rows
    assert [(row.gpu_type, row.slice, row.power_limit_w) for row in rows] == [
        ("h100-80gb", "2g.20gb", limit) for limit in (None, 200)
    ]
    assert [line.split()[0] for line in limits.read_text().splitlines()] == ["400000", "200000"]
    assert limits.read_text().count(" MIG-") == 2
    for row in rows:
        assert (row.power_w, row.idle_w) == pytest.approx((80, 80), rel=0.25)
        assert row.energy_j_per_sample == pytest.approx(row.power_w / row.throughput)
    assert (host.gpu.settings(), host.journals()) == (before, [])


def test_a_job_profiles_the_slice_that_it_has_and_books_no_power(tmp_path, host):
    host.gpu.cut(at0="2g.20gb", at4="3g.40gb")
    host.give(4, "NVIDIA_VISIBLE_DEVICES")
    echo_model(tmp_path / "model_repository", "m", "instance_group { kind: KIND_CPU }")
    content = {"server": {"launcher": "embedded"}, "layouts": {"it": "7x1g"}}
    scenario = build_scenario(content | {"workloads": [{"model": "m", "rate": 1}]}, tmp_path)
    for sweep in (ProfileSweep(["2g"]), ProfileSweep([], settings=[PowerSetting(200)])):
        with pytest.raises(CannotMeasure, match=r"has 3g\.40gb, and cannot change"):
            Profiling(scenario, sweep, None, RunOptions())
    sweep = ProfileSweep([], [2], duration_s=0.5, rounds=1)
    done = Profiling(scenario, sweep, tmp_path / "out", RunOptions()).run()
    (row,) = done.rows
    assert (row.status, row.gpu_type, row.slice, host.state.changes) == ("ok", "h100-80gb", "3g.40gb", 0)
    assert (row.power_w, row.energy_j_per_sample) == (None, None)
    assert "other people's work" in done.power_absent


def test_inference_on_a_slice_records_its_power_memory_and_activity(tmp_path, host):
    host.gpu.cut(at0="3g.40gb")
    echo_model(tmp_path / "models", "m", "instance_group { kind: KIND_CPU }")
    content = {"model_repository": "models", "server": {"launcher": "embedded"}}
    scenario = build_scenario(content | {"workloads": [{"model": "m", "rate": 1}]}, tmp_path)
    done = Profiling(
        scenario, ProfileSweep(["3g"], [2], duration_s=1.5, rounds=1), tmp_path / "out", RunOptions()
    ).run()
    (row,) = done.rows
    assert (row.status, row.slice, host.state.changes) == ("ok", "3g.40gb", 0)
    assert row.power_w == pytest.approx(80, rel=0.25)
    assert row.energy_j_per_sample == pytest.approx(row.power_w / row.throughput)
    assert None not in (row.memory_mib, row.activity, row.idle_w)
    assert any("KIND_CPU" in warning for warning in done.warnings)
