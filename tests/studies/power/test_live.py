"""Whole commands, with real Tritons and Locust, on the stand-in's GPUs."""

import json
import os
import shlex
import signal
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from migload.telemetry.steal import STOLEN
from support.browser import browse, click_point, drawn_charts, fits_a_phone
from support.commands import ROOT, finish, migload, start, wait_until
from support.links import walk
from support.metered import tune_and_compare
from support.nvml import uuid
from support.queue_server import queue_server
from support.triton import embedded_command, python_model

pytestmark = pytest.mark.slow

CONFIG = """
    input { name: "INPUT" data_type: TYPE_FP32 dims: 4 }
    output { name: "OUTPUT" data_type: TYPE_FP32 dims: 4 }
    instance_group { kind: KIND_CPU }
"""
# The seconds and joules of a request at each power limit. The cheapest limit is too slow for the SLO.
MODEL = f"""
    import sys, time
    import triton_python_backend_utils as pb
    sys.path.append({str(ROOT / "tests")!r})
    from support.nvml import attach

    COST = {{400: (0.002, 30), 200: (0.01, 12), 150: (0.02, 24), 100: (0.09, 2)}}

    class TritonPythonModel:
        def initialize(self, args):
            self.gpu = attach().gpus[0]

        def execute(self, requests):
            seconds, joules = COST[self.gpu.limit_mw // 1000]
            time.sleep(seconds)
            self.gpu.work_j += joules * len(requests)
            inputs = [pb.get_input_tensor_by_name(request, "INPUT").as_numpy() for request in requests]
            return [pb.InferenceResponse([pb.Tensor("OUTPUT", values)]) for values in inputs]
"""


def scenario(folder, **keys):
    workload = {"model": "m", "rate": 10, "arrivals": "constant", "slo": {"p50": "80ms", "p90": "2s"}}
    content = {"duration": "1s", "warmup": "0s", "model_repository": "models", "workloads": [workload]}
    if "endpoints" not in keys:
        content["server"] = {"launcher": "embedded"}
        python_model(folder / "models", "m", CONFIG, MODEL)
    (folder / "scenario.yaml").write_text(yaml.safe_dump(content | keys))
    return folder / "scenario.yaml"


def test_seven_slices_get_seven_servers_and_one_meter(host, tmp_path):
    argv, env = embedded_command()
    recorder = tmp_path / "tritonserver"
    recorder.write_text(
        f'#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" >> {tmp_path}/given\n'
        f"exec env {shlex.join(f'{key}={value}' for key, value in env.items())} {shlex.join(argv)} "
        '--disable-auto-complete-config "$@"\n'
    )
    recorder.chmod(0o755)
    before, host.gpu.base_w = host.gpu.settings(), 210
    workloads = [{"model": "m", "rate": 35, "arrivals": "constant"}]
    file = scenario(
        tmp_path, layouts={"seven": "7x1g.10gb"}, server={"launcher": "local"}, workloads=workloads
    )
    model = tmp_path / "models" / "m" / "1" / "model.py"
    model.write_text(model.read_text().replace("(0.002, 30)", "(0.002, 0)"))
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = migload("run", file, "--yes", "--json", "--out", tmp_path / "out", env={"PATH": path})
    summary = json.loads(done.stdout)
    assert sorted((tmp_path / "given").read_text().split()) == [uuid(0, start) for start in range(7)]
    assert [server["workloads"]["m"]["ok"] for server in summary["endpoints"].values()] == [5] * 7
    power = summary["power"]
    assert (list(power["gpus"]), power["mean_w"]) == ([uuid(0)], pytest.approx(210, rel=0.1))
    assert power["idle_w"] == pytest.approx(210, rel=0.1)
    assert sum(power["estimated_w_by_endpoint"].values()) == pytest.approx(power["mean_w"])
    assert (host.gpu.settings(), host.journals()) == (before, [])


def test_kill_9_of_a_run_leaves_a_layout_that_restore_undoes_and_power_that_report_reads(host, tmp_path):
    before = host.gpu.settings()
    file = scenario(tmp_path, duration="60s", layouts={"capped": {"slices": "3g", "power_limit": "200W"}})
    process = start("migload", "run", file, "--yes", "--out", tmp_path / "out")
    wait_until(lambda: process.poll() or host.gpu.work_j > 400)
    process.kill()
    finish(process)
    assert (host.gpu.mode, host.gpu.limit_mw) == (1, 200_000)
    rebuilt = migload("report", tmp_path / "out", "--json")
    assert "migload restore" in rebuilt.stderr
    assert json.loads(rebuilt.stdout)["power"]["mean_w"] == pytest.approx(80 + 10 * 12, rel=0.25)
    assert migload("restore").returncode == 0
    assert (host.gpu.settings(), host.journals()) == (before, [])


def test_live_power_reaches_the_pages_of_a_sweep_and_of_a_comparison(host, tmp_path):
    def run(*words):
        done = migload(*words)
        assert done.returncode == 0, done.stderr

    before, file = host.gpu.settings(), scenario(tmp_path, layouts={"half": "3g"})
    flags = ["--settle", "0.2s", "--repeats", "1"]
    settings, layouts = tune_and_compare(run, file, tmp_path, [200, 150, 100], *flags)
    assert (host.gpu.settings(), host.journals()) == (before, [])

    (job,) = json.loads((tmp_path / "tuned/power.json").read_text())["jobs"]
    assert (job["best"]["power_limit_w"], job["confirmed"]) == (200, True)
    cheapest = min(job["points"], key=lambda point: point["mean_w"])
    assert (cheapest["setting"]["power_limit_w"], cheapest["rejected"]) == (100, "misses an SLO")
    assert job["j_per_unit"]["change"] == pytest.approx((8 + 12) / (8 + 30) - 1, abs=0.1)
    missed = f"misses an SLO: the P50 of m is {settings[-1]['m P50 ms']} ms, with 0.00% within 80ms"
    assert [row["Outcome"] for row in settings] == ["", "best", "", missed]
    joules = {row["Layout"]: float(row["J per good request"]) for row in layouts}
    assert joules == pytest.approx({"half@200W": 8 + 12, "half": 8 + 30}, rel=0.25)

    assert [walk(tmp_path / name / "report.html")[1] for name in ("tuned", "compared")] == [[], []]
    with browse(tmp_path / "tuned" / "report.html", within=tmp_path) as page:
        assert drawn_charts(page) and page.inner_text("h1").startswith("200 W meets every SLO")
        stated = [
            "10.0 requests/s",
            "p50 <= 80ms",
            "half, which is 3g",
            f"-i {uuid(0)} -pl 200",
            "power tune",
        ]
        assert [text for text in stated if text not in page.inner_text("main")] == []
        assert fits_a_phone(page)
        page.goto((tmp_path / "compared" / "report.html").as_uri())
        page.get_by_role("link", name="half@200W").first.click()
        assert "Power of each physical GPU" in drawn_charts(page)
        by_row = page.url
        page.locator(".kicker a").click()
        drawn_charts(page)
        click_point(page, "Attainment by workload and layout", 0)
        assert page.url == by_row
    again = migload("power", "tune", tmp_path / "tuned", "--json", "--out", tmp_path / "again")
    assert json.loads(again.stdout)["jobs"] == [job]
    recorded = (tmp_path / "again" / "summary.md").read_text()
    assert "p50 <= 80ms" in recorded and "report.html" not in recorded and " -t" not in recorded


def test_ctrl_c_in_a_sweep_of_a_running_server_restores_the_gpu_and_gives_no_answer(host, tmp_path):
    host.gpu.limit_mw = 350_000
    before = host.gpu.settings()
    with queue_server() as server:
        host.gpu.run(server.pid)
        file = scenario(tmp_path, endpoints=[{"url": server.url, "gpu": 0}])
        flags = ["--clocks", "900MHz", "--settle", "0s", "--yes", "--out", tmp_path / "out"]
        process = start("migload", "power", "tune", file, *flags)
        wait_until(
            lambda: process.poll() or (host.gpu.locked_mhz and (tmp_path / "out" / "sweep.csv").exists())
        )
        os.killpg(process.pid, signal.SIGINT)
        done = finish(process)
    assert done.returncode == 130, done.stderr
    assert (host.gpu.settings(), host.journals()) == (before, [])
    study = json.loads((tmp_path / "out" / "power.json").read_text())
    assert (study["complete"], study["jobs"][0]["best"], len(study["jobs"][0]["points"])) == (False, None, 1)
    assert set(study["warnings"]) <= {STOLEN}


def test_a_log_is_merged_into_a_finished_run(tmp_path):
    with queue_server() as server:
        done = migload("run", scenario(tmp_path, endpoints=[server.url]), "--json", "--out", tmp_path / "out")
    started = datetime.fromisoformat(json.loads(done.stdout)["started_at"]).astimezone(UTC)
    moments = (started + timedelta(seconds=step / 20) for step in range(-20, 60))
    rows = "".join(f"{moment:%Y/%m/%d %H:%M:%S.%f}, 150.00 W\n" for moment in moments)
    (tmp_path / "smi.csv").write_text("timestamp, power.draw [W]\n" + rows)
    merged = migload("power", "merge", tmp_path / "out", tmp_path / "smi.csv", "--timezone", "UTC", "--json")
    assert json.loads(merged.stdout)["power"]["j_per_good_request"] == pytest.approx(15)


@pytest.mark.alone
def test_training_gets_the_least_energy_within_its_slowdown(host, tmp_path):
    before, host.gpu.base_w = host.gpu.settings(), 5
    model = {
        "source": f"{ROOT}/tests/support/factories/powered.py:build",
        "inputs": {"x": "float32:batch,16"},
    }
    flags = ["--train", "net", "--batch", "4", "--clocks", "1200MHz,600MHz", "--max-slowdown", "100%"]
    # The stand-in's first reading of a run is its mean since the run before, which a short run would show.
    flags += ["--settle", "1s", "-t", "2s", "--repeats", "1", "--yes", "--json", "--out", tmp_path / "out"]
    done = migload("power", "tune", scenario(tmp_path, models={"net": model}), *flags)
    assert done.returncode == 0, done.stderr
    (job,) = json.loads(done.stdout)["jobs"]
    assert (job["best"]["clock_mhz"], job["confirmed"]) == (1200, True)
    assert job["j_per_unit"]["chosen"] == pytest.approx((3 + 5 * 0.042) / 4, rel=0.25)
    cheapest = min(job["points"], key=lambda point: point["j_per_unit"])
    assert (cheapest["setting"]["clock_mhz"], cheapest["rejected"]) == (600, "too slow")
    assert (host.gpu.settings(), host.journals()) == (before, [])
