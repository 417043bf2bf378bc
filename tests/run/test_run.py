"""`migload run` and the Python API."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from migload import BadInput, open_run, run_scenario
from migload.common.processes import free_port
from migload.run.preemption import plan_steps
from migload.scenario.servers import Preemption
from migload.telemetry.steal import STOLEN
from support.commands import migload
from support.queue_server import queue_server
from support.scenarios import offsets_of, requests_of, summary_of, write_scenario
from support.triton import python_model


@pytest.mark.slow
def test_json_output_secrets_and_an_inconclusive_verdict(tmp_path, out):
    with queue_server(0, token="Bearer s3cr3t") as server:
        workload = {"model": "m", "rate": 50, "slo": {"p99.9": "5s"}}
        scenario = write_scenario(
            tmp_path, workload, endpoints=[server.url], metadata={"authorization": "Bearer ${TOKEN}"}
        )
        done = migload(
            "run", scenario, "--out", out, "--json", "--require-conclusive", env={"TOKEN": "s3cr3t"}
        )
    assert done.returncode == 4 and json.loads(done.stdout) == summary_of(out)
    assert summary_of(out)["verdict"] == "met" and summary_of(out)["more_s"] > 1
    assert not any(b"s3cr3t" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    again = migload("run", scenario, "--out", out)
    assert again.returncode == 2 and "overwrites nothing" in again.stderr


@pytest.mark.slow
def test_until_conclusive_stops_once_it_is_sure(server, out):
    flags = ["-H", server.url, "--model", "m", "--rate", 200, "--slo", "p90=5s", "--warmup", 0, "-t", 1]
    assert (
        migload("run", *flags, "--until-conclusive", "2m", "--require-conclusive", "--out", out).returncode
        == 0
    )
    assert summary_of(out)["duration_s"] < 60 and json.loads((out / "run.json").read_text())["looks"] > 10


@pytest.mark.slow
def test_the_api_runs_in_a_thread_and_leaves_the_interpreter_unpatched(server, tmp_path, out):
    scenario = write_scenario(
        tmp_path, {"model": "m", "rate": 20, "arrivals": "constant"}, endpoints=[server.url]
    )
    script = f"""
import sys, concurrent.futures, migload
thread = concurrent.futures.ThreadPoolExecutor()
run = thread.submit(migload.run_scenario, {str(scenario)!r}, out={str(out)!r}).result()
assert migload.open_run(run.folder).summary == run.summary
print(run.summary.workloads["m"].ok, sorted({{"gevent", "locust", "torch"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "20 []\n"


@pytest.mark.slow
def test_preempting_one_of_two_tritons_is_accounted_for_and_recovers(tmp_path, out, served):
    workload = {"model": "m", "rate": 100, "arrivals": "constant", "slo": {"p99": "5s"}}
    preemption = {"notice": "0.5s", "events": [{"at": "1s", "servers": [1], "back_after": "0.5s"}]}
    scenario = write_scenario(tmp_path, workload, **served, preemption=preemption, duration="8s")
    assert migload("run", scenario, "--out", out).returncode == 0
    requests, (outage,) = requests_of(out), summary_of(out)["outages"]
    assert offsets_of(out) == list(range(0, 8000, 10))
    assert (outage["lost"], outage["recovery_s"]) == (0, 0)
    taken = np.array(requests["scheduled_ns"])[np.array(requests["endpoint"]) == outage["endpoints"][0]] / 1e9
    assert taken.min() < 0.5 and taken.max() > outage["back_s"]
    assert not ((taken > outage["at_s"]) & (taken < outage["back_s"])).any()
    assert "Recover" in (out / "summary.md").read_text()


@pytest.mark.slow
def test_an_ensembles_wait_in_its_members_queue_is_queue_time(tmp_path, out):
    tensors = 'input {name: "X" data_type: TYPE_FP32 dims: 1} output {name: "Y" data_type: TYPE_FP32 dims: 1}'
    source = """
        import time, triton_python_backend_utils as pb

        class TritonPythonModel:
            def execute(self, requests):
                time.sleep(0.05)
                return [pb.InferenceResponse([pb.Tensor("Y", r.inputs()[0].as_numpy())]) for r in requests]
    """
    python_model(tmp_path / "models", "slow", tensors, source)
    maps = 'input_map {key: "X" value: "X"} output_map {key: "Y" value: "Y"}'
    step = f'model_name: "slow" model_version: -1 {maps}'
    (pipeline := tmp_path / "models" / "pipeline").mkdir()
    config = f'platform: "ensemble" {tensors} ensemble_scheduling {{ step {{ {step} }} }}'
    (pipeline / "config.pbtxt").write_text(config)
    workload = {"model": "pipeline", "rate": 40, "arrivals": "constant", "slo": {"p50": "20s"}}
    keys = {"model_repository": "models", "layouts": {"one": "1cpu"}, "timeout": "15s"}
    summary = run_scenario(write_scenario(tmp_path, workload, **keys), out=out).summary
    split, (server,) = summary.workloads["pipeline"].time_split, summary.endpoints.values()
    assert split.queue_ms == pytest.approx(server.triton["slow"].queue_ms, rel=0.05)
    assert split.queue_ms > 400 and split.network_ms < split.queue_ms / 4
    assert any("'timeout' of 15s" in warning for warning in summary.warnings)


@pytest.mark.parametrize(
    "servers",
    [
        {"layouts": {"four": [{"slice": "1cpu", "servers": 4}]}},
        {"endpoints": [{"url": f"127.0.0.1:{free_port()}", "name": name, "models": "m"} for name in "abcd"]},
    ],
    ids=["started", "running"],
)
def test_too_many_pairs_are_refused_before_any_server_is_started_or_asked(tmp_path, out, servers):
    workloads = [{"model": "m", "name": f"w{n}", "rate": 1} for n in range(250)]
    with pytest.raises(BadInput, match="1,000 pairs, and the limit is 900"):
        run_scenario(write_scenario(tmp_path, *workloads, **servers), out=out)
    assert not out.exists()


def test_an_availability_trace_takes_whole_gpus_away(tmp_path):
    (trace := tmp_path / "t.json").write_text('{"metadata": {"gap_seconds": 60}, "data": [4, 2, 4]}')
    servers = [
        SimpleNamespace(name=name, where=SimpleNamespace(gpu=gpu))
        for name, gpu in (("a", "G0"), ("b", "G1"), ("c", "G1"))
    ]
    steps = plan_steps(Preemption(trace=trace, speed=10, notice="1s", cold_start="2s"), servers)
    expected = [
        (at_s, action, place)
        for at_s, action in ((5, "notice"), (6, "lost"), (14, "return"))
        for place in (1, 2)
    ]
    assert steps == expected


def test_help_imports_nothing_heavy():
    script = "import sys, migload.cli.main; print(sorted({'numpy', 'pydantic', 'grpc'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_a_mistyped_scenario_gets_one_message_and_no_folder(tmp_path):
    done = migload("run", write_scenario(tmp_path, {"model": "m", "rat": 1}), cwd=tmp_path)
    assert (
        done.returncode == 2 and len(done.stderr.splitlines()) == 1 and "Did you mean 'rate'" in done.stderr
    )
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("file", "given", "hint"),
    [
        ("report.html", ".", "Its own report is .*report.html"),
        ("trials/001/run.json", ".", "such as .*trials/001"),
        ("a/run.json", "a/run.json", "such as .*/a\\.$"),
        ("a/run.json", "b", "no such folder"),
    ],
)
def test_what_is_not_a_run_folder_gets_a_pointer(tmp_path, file, given, hint):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    with pytest.raises(BadInput, match=hint):
        open_run(tmp_path / given)


@pytest.mark.slow
@pytest.mark.parametrize(("share", "warned"), [(0.02, False), (0.2, True)])
def test_a_run_warns_when_the_hypervisor_takes_the_cores(server, tmp_path, out, monkeypatch, share, warned):
    monkeypatch.setattr(
        psutil, "cpu_times", lambda: SimpleNamespace(steal=share * psutil.cpu_count() * time.monotonic())
    )
    scenario = write_scenario(tmp_path, {"model": "m", "rate": 20}, endpoints=[server.url])
    assert (STOLEN in run_scenario(scenario, out=out).summary.warnings) == warned
