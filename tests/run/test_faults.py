"""After each fault nothing of ours is left running, and what was measured can be read."""

import json
import os
import re
import resource
import signal
import time
from pathlib import Path

import psutil
import pytest

from migload import open_run, run_scenario
from migload.run import active
from support.commands import finish, migload, start, wait_until
from support.scenarios import (
    assert_all_end,
    family,
    named,
    offsets_of,
    requests_of,
    summary_of,
    wait_for_load,
    write_scenario,
)

pytestmark = pytest.mark.slow

WORKLOAD = {"model": "m", "rate": 100, "arrivals": "constant", "slo": {"p99": "5s"}}


def launch(program, tmp_path, out, *flags, **keys):
    scenario = write_scenario(tmp_path, WORKLOAD, **{"duration": "120s"} | keys)
    form = ["run", scenario] if program == "migload" else ["--headless", "--scenario", scenario]
    return start(program, *form, "--out", out, *flags)


def shared_memory(processes):
    paths = {entry.path for process in named(processes, "tritonserver") for entry in process.memory_maps()}
    return [Path(path) for path in paths if re.fullmatch(r"/dev/shm/\S+", path)]


@pytest.mark.parametrize(
    ("program", "number", "phase", "flags"),
    [
        ("migload", signal.SIGTERM, "servers", []),
        ("migload", signal.SIGINT, "locust", []),
        ("migload", signal.SIGINT, "load", []),
        ("locust", signal.SIGINT, "servers", []),
        ("locust", signal.SIGINT, "load", ["--processes", "2"]),
        ("locust", signal.SIGTERM, "load", []),
    ],
)
def test_a_signal_in_any_phase_leaves_a_partial_summary(tmp_path, out, served, program, number, phase, flags):
    process = launch(program, tmp_path, out, *flags, **served)
    marker = {"servers": "logs/triton-*", "locust": "run.json", "load": "requests.log"}[phase]
    wait_until(lambda: any(out.glob(marker)))
    processes = family(process)
    os.killpg(process.pid, number)
    assert finish(process).returncode == 130
    assert_all_end(processes)
    summary = summary_of(out)
    assert (summary["complete"], summary["verdict"]) == (False, "invalid")
    if phase == "load":
        assert summary["workloads"]["m"]["ok"] == json.loads((out / "run.json").read_text())["scheduled"] > 0


@pytest.mark.parametrize("long", [False, True])
def test_servers_end_before_the_summary_which_a_signal_cuts_only_if_it_is_long(
    tmp_path, out, served, monkeypatch, capsys, long
):
    finish_run, others, left = active.finish_run, set(psutil.Process().children()), []

    def signalled(*arguments):
        left.append(set(psutil.Process().children()) - others)
        signal.raise_signal(signal.SIGINT)
        return finish_run(*arguments)

    monkeypatch.setattr(active, "finish_run", signalled)
    if long:
        monkeypatch.setattr(active, "_QUICK_REQUESTS", 99)
    with pytest.raises(KeyboardInterrupt):
        run_scenario(write_scenario(tmp_path, WORKLOAD, **served), out=out)
    assert left == [set()]
    assert (out / "report.html").exists() != long
    assert (f"migload report {out}" in capsys.readouterr().err) == long
    assert open_run(out).summary.verdict == "met"


def test_a_signal_while_a_hung_server_is_drained_does_not_wait_for_it(server, tmp_path, out):
    process = launch("migload", tmp_path, out, endpoints=[server.url], duration="1s", timeout="1h")
    wait_for_load(out)
    os.kill(server.pid, signal.SIGSTOP)
    try:
        time.sleep(1.2)
        process.terminate()
        assert finish(process).returncode == 130
    finally:
        os.kill(server.pid, signal.SIGCONT)
    assert set(requests_of(out)["status"]) == {"ok", "cancelled"}


@pytest.mark.parametrize(
    ("program", "everything"), [("migload", False), ("migload", True), ("locust", False)]
)
def test_after_kill_9_report_recovers_what_had_ended(server, tmp_path, out, served, program, everything):
    process = launch(program, tmp_path, out, **{"endpoints": [server.url]} if everything else served)
    wait_for_load(out)
    time.sleep(2.5)
    processes = family(process)
    regions = shared_memory(processes)
    assert regions or everything
    killed_ns = time.monotonic_ns()
    for victim in processes if everything else processes[:1]:
        victim.kill()
    assert_all_end(processes)
    process.communicate()
    assert not any(region.exists() for region in regions)
    # A kill in the middle of sealing leaves this, at up to the size of the records.
    (draft := out / ".requests.parquet.1.part").touch()
    assert migload("report", out).returncode in (3, 130)
    assert not draft.exists()
    summary = summary_of(out)
    assert (summary["complete"], summary["verdict"]) == (False, "invalid")
    sure = (killed_ns - json.loads((out / "run.json").read_text())["clock_origin_ns"] - 2 * 10**9) // 10**7
    assert offsets_of(out)[:sure] == list(range(0, 10 * sure, 10)) != []


def test_a_dead_engine_makes_the_run_invalid(server, tmp_path, out):
    process = launch("migload", tmp_path, out, endpoints=[server.url])
    wait_for_load(out)
    processes = family(process)
    named(processes, "load.engine")[0].kill()
    assert finish(process).returncode == 3
    assert_all_end(processes)
    assert "engine process died" in summary_of(out)["reasons"][0]


def test_a_triton_that_crashes_is_named_and_its_requests_are_misses(tmp_path, out, served):
    process = launch("migload", tmp_path, out, **served, duration="2s")
    wait_for_load(out)
    processes = family(process)
    regions = shared_memory(processes)
    next(candidate for candidate in processes if candidate.name() == "tritonserver").kill()
    assert finish(process).returncode == 1
    assert_all_end(processes)
    assert not any(region.exists() for region in regions)
    summary = summary_of(out)
    assert summary["workloads"]["m"]["scheduled"] == 200
    assert any("died" in warning for warning in summary["warnings"])


def test_a_wall_clock_that_leaps_changes_no_figure(server, tmp_path, out):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\n"
        "real = time.time\n"
        f"loading = lambda: os.path.exists({str(out / 'requests.log')!r})\n"
        "time.time = lambda: real() + loading() * (time.monotonic() // 0.3) * 3600\n"
    )
    scenario = write_scenario(tmp_path, WORKLOAD, endpoints=[server.url], duration="3s")
    done = migload("run", scenario, "--processes", 2, "--out", out, env={"PYTHONPATH": tmp_path})
    summary = summary_of(out)
    assert (done.returncode, summary["duration_s"], summary["workloads"]["m"]["good"]) == (0, 3, 300)


def test_a_full_disk_ends_the_run_and_keeps_its_records(server, tmp_path, out):
    process = launch("migload", tmp_path, out, endpoints=[server.url])
    wait_for_load(out)
    processes = family(process)
    # With a limit on the size of files, writes fail part-way, as they do on a full disk.
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (size := 6000, size))
    done = finish(process)
    assert done.returncode == 3 and f"migload report {out}" in done.stderr
    assert_all_end(processes)
    assert migload("report", out).returncode == 3
    assert summary_of(out)["workloads"]["m"]["ok"] > 0
