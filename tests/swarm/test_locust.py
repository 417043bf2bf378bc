"""The real `locust` command, from start to exit status."""

import csv
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import suppress

import numpy as np
import psutil
import pytest

from migload.common.processes import free_port
from migload.results.storage import logged_requests
from support.commands import BIN, LOCUSTFILE, finish, locust, start, wait_until
from support.queue_server import queue_server
from support.scenarios import (
    assert_all_end,
    family,
    offsets_of,
    requests_of,
    summary_of,
    wait_for_load,
    write_scenario,
)

pytestmark = pytest.mark.slow


def quick(server, out, rate=200, slo="p99=5s", time="1s"):
    return [
        "--headless",
        "-H",
        server.url,
        "--model",
        "m",
        "--rate",
        rate,
        "--slo",
        slo,
        "-t",
        time,
        "--warmup",
        "0s",
        "--out",
        out,
    ]


def listening(processes):
    return {
        c.laddr.ip.removeprefix("::ffff:")
        for p in processes
        for c in p.net_connections()
        if c.status == psutil.CONN_LISTEN
    }


def test_a_scenario_on_real_tritons_reaches_locusts_own_outputs(tmp_path, out, served):
    workload = {"model": "m", "name": "=1+1", "rate": 100, "arrivals": "constant", "slo": {"p99": "5s"}}
    scenario = write_scenario(tmp_path, workload, **served, warmup="0.5s", duration="60s")
    outputs = ["--csv", tmp_path / "locust", "--html", tmp_path / "locust.html"]
    process = start(
        "locust",
        "--headless",
        "--scenario",
        scenario,
        "-t",
        2,
        "-u",
        3,
        "--processes",
        2,
        "--out",
        out,
        *outputs,
    )
    wait_for_load(out)
    processes = family(process)
    assert listening(processes) == {"127.0.0.1"}
    done = finish(process)
    assert done.returncode == 0 and "rate_per_user" in done.stderr
    assert_all_end(processes)
    summary = summary_of(out)
    assert (summary["verdict"], summary["complete"], summary["origin"]["device"]) == ("met", True, "cpu")
    assert summary["workloads"]["=1+1"]["ok"] == 200 == len(requests_of(out)["status"]) - 50
    assert all(endpoint["triton"]["m"]["executions"] > 0 for endpoint in summary["endpoints"].values())
    assert len(list((out / "logs").glob("triton-*.log"))) == 2
    row = next(csv.DictReader((tmp_path / "locust_stats.csv").read_text().splitlines()))
    assert (row["Name"], row["Request Count"]) == ("'=1+1", "200")
    assert '"num_requests": 200' in (tmp_path / "locust.html").read_text()


@pytest.mark.alone
def test_p50_is_within_2_ms_of_a_known_delay(out):
    with queue_server(0.02, workers=0) as server:
        assert locust(*quick(server, out, rate=50, time="2s")).returncode == 0
    assert 20 <= summary_of(out)["workloads"]["m"]["latency_ms"]["p50"] <= 22


@pytest.mark.alone
def test_a_freeze_shows_in_p99_and_does_not_lower_the_load(server, out):
    process = start("locust", *quick(server, out, slo="p99=100ms", time="10s"))
    wait_for_load(out)
    time.sleep(2)
    os.kill(server.pid, signal.SIGSTOP)
    frozen = time.monotonic()
    time.sleep(1)
    os.kill(server.pid, signal.SIGCONT)
    frozen_ms = (time.monotonic() - frozen) * 1000
    assert finish(process).returncode == 1
    result = summary_of(out)["workloads"]["m"]
    assert result["verdict"] == "missed"
    assert frozen_ms - 170 < result["latency_ms"]["p99"] < frozen_ms + 100
    assert np.bincount(np.array(requests_of(out)["sent_ns"]) // 10**9)[:10].min() > 150


def test_every_request_has_a_record_when_the_server_dies_half_way(tmp_path, out):
    with queue_server(0.05, workers=0) as server:
        workload = {"model": "m", "rate": 100, "arrivals": "constant", "slo": {"p99": "5s"}}
        scenario = write_scenario(tmp_path, workload, endpoints=[server.url], duration="2s")
        process = start("locust", "--headless", "--scenario", scenario, "--out", out)
        wait_for_load(out)
    assert finish(process).returncode == 1
    requests = requests_of(out)
    assert offsets_of(out) == list(range(0, 2000, 10))
    assert set(requests["status"]) == {"ok", "error"}


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--slo", "p99=50"], 2, "needs a unit"),
        (["-H", "127.0.0.1:{port}", "--processes", "2"], 3, "Cannot reach"),
    ],
)
def test_bad_input_ends_locust_with_one_message(server, out, flags, status, message):
    done = locust(*quick(server, out), *(flag.format(port=free_port()) for flag in flags))
    assert done.returncode == status and message in done.stderr and not out.exists()


@pytest.mark.parametrize(
    "flags",
    [["--web-port"], ["--headless", "--master", "--master-bind-host", "127.0.0.1", "--master-bind-port"]],
)
def test_a_port_that_is_taken_is_named_and_is_no_missed_slo(flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = locust(*flags, port := taken.getsockname()[1])
    assert done.returncode == 3 and f"port {port}" in done.stderr and flags[-1] in done.stderr


def test_the_web_ui_starts_retunes_and_stops_a_run(server, tmp_path, out):
    workload = {"model": "m", "rate_per_user": 20, "arrivals": "constant"}
    scenario = write_scenario(tmp_path, workload, endpoints=[server.url], duration=None)
    process = start("locust", "--scenario", scenario, "--out", out, "--web-port", port := free_port())

    def ask(path, **form):
        with suppress(OSError):
            data = urllib.parse.urlencode(form).encode() or None
            return json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", data))

    def wait_for_gap(gap_s):
        """It takes a second, so that each load is a step of its own."""
        seen = []
        server.arrivals()
        wait_until(
            lambda: (
                seen.extend(server.arrivals())
                or (len(seen) > 1 / gap_s and abs(np.median(np.diff(seen[-15:])) / gap_s - 1) < 0.1)
            )
        )

    try:
        wait_until(lambda: ask("swarm", user_count=1, spawn_rate=100))
        assert ask("swarm", user_count=1, spawn_rate=100)["success"], "as after a double click"
        wait_for_gap(1 / 20)
        assert listening(family(process)) == {"127.0.0.1"}
        ask("swarm", user_count=2, spawn_rate=100)
        wait_for_gap(1 / 40)
        ask("swarm", user_count=2, spawn_rate=100, rate_scale=1.5)
        wait_for_gap(1 / 60)
        assert ask("stop", now=1)
    finally:
        process.send_signal(signal.SIGINT)
    assert finish(process).returncode == 0
    summary = summary_of(out)
    assert summary["complete"]
    told = re.findall(r"([\d.]+) requests/s with Rate Scale ([\d.]+) and (\d) user", str(summary["warnings"]))
    assert [(scale, users) for _, scale, users in told] == [("1", "1"), ("1", "2"), ("1.5", "2")]
    assert [float(rate) for rate, *_ in told] == pytest.approx([20, 40, 60], rel=0.3)


def test_a_load_shape_sets_the_rate_and_ends_the_run(server, tmp_path, out):
    (shape := tmp_path / "shape.py").write_text(
        "from locust import LoadTestShape, events\n"
        "events.request.add_listener(lambda name, **_: print('heard', name))\n"
        "class Steps(LoadTestShape):\n"
        "    def tick(self):\n"
        "        return [(1, 100), (4, 100), None][min(2, int(self.get_run_time() / 1.5))]\n"
    )
    workload = {"model": "m", "rate_per_user": 10, "arrivals": "constant"}
    scenario = write_scenario(tmp_path, workload, endpoints=[server.url], duration=None)
    done = locust("-f", f"{LOCUSTFILE},{shape}", "--headless", "--scenario", scenario, "--out", out)
    assert done.returncode == 0 and summary_of(out)["complete"]
    gaps_ms = np.diff(sorted(requests_of(out)["scheduled_ns"])) / 1e6
    assert (gaps_ms[1], gaps_ms[-1]) == pytest.approx((100, 25), abs=0.01)
    assert done.stdout.count("heard m") == len(gaps_ms) + 1


def start_cluster(tmp_path, scenario, out):
    """A master and two workers, each in a folder of its own. One has another clock, where Linux allows it."""
    port = str(free_port())
    bind = ["--master-bind-host", "127.0.0.1", "--master-bind-port", port]
    master = start(
        "locust", "--master", *bind, "--expect-workers", 2, "--headless", "--scenario", scenario, "--out", out
    )
    shifted = ["unshare", "--time", "--monotonic", "100000"]
    if not shutil.which("unshare") or subprocess.run([*shifted, "true"], capture_output=True).returncode:
        shifted = []
    workers = []
    for name, prefix in (("first", []), ("second", shifted)):
        (tmp_path / name).mkdir()
        command = [*prefix, BIN / "locust", "-f", LOCUSTFILE, "--worker", "--master-port", port]
        workers.append(subprocess.Popen(command, cwd=tmp_path / name, stderr=subprocess.DEVNULL))
    return master, workers


@pytest.mark.alone
def test_a_master_and_two_workers_lose_no_record(tmp_path, out):
    with queue_server(1.0, workers=0) as slow:
        workload = {"model": "m", "rate": 200, "arrivals": "constant"}
        master, workers = start_cluster(
            tmp_path, write_scenario(tmp_path, workload, endpoints=[slow.url]), out
        )
        assert finish(master).returncode == 0
        arrivals = slow.arrivals()[1:]
    assert [worker.wait(30) for worker in workers] == [0, 0]
    requests = requests_of(out)
    assert offsets_of(out) == list(range(0, 1000, 5))
    assert set(requests["status"]) == {"ok"}
    assert max(arrivals) - min(arrivals) < 1.3


def test_a_lost_worker_makes_the_run_invalid_and_keeps_what_it_sent(server, tmp_path, out):
    workload = {"model": "m", "rate": 100, "arrivals": "constant", "slo": {"p99": "5s"}}
    master, workers = start_cluster(
        tmp_path, write_scenario(tmp_path, workload, endpoints=[server.url], duration="60s"), out
    )
    wait_until(lambda: logged_requests(out) > 300)
    processes = family(workers[0]) + family(workers[1])
    workers[1].kill()
    assert finish(master).returncode == 3
    assert_all_end(processes)
    summary = summary_of(out)
    assert summary["verdict"] == "invalid" and "was lost" in summary["reasons"][0]
    assert offsets_of(out)[:20] == list(range(0, 200, 10))
