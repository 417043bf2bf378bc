"""The engine against a server whose answer is known."""

import os
import shutil
import signal
import sys
import time

import numpy as np
import psutil
import pytest
import trustme
from scipy import stats

from migload.common.errors import BadInput, CannotMeasure
from migload.load.engine import compiled
from migload.load.messages import Stop
from migload.load.outcomes import DROP_MESSAGES, DropCause, Status
from migload.load.schedules.schedule import arrival_times
from migload.scenario.workload import Workload
from support.engines import drive
from support.queue_server import queue_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with queue_server(0.005, workers=0) as server:
        yield server


def freeze(pid, after_s, for_s):
    time.sleep(after_s)
    os.kill(pid, signal.SIGSTOP)
    time.sleep(for_s)
    os.kill(pid, signal.SIGCONT)


def seen_by(server, workload, **keys):
    """The run, and its arrivals at the server on the run's clock, without the probe."""
    server.arrivals()
    driven = drive(server.url, {"model": "m"} | workload, **keys)
    return driven, np.array(server.arrivals()[1:]) - driven.origin_s


@pytest.mark.alone
@pytest.mark.parametrize("arrivals", ["poisson", {"gamma": {"cv": 2}}], ids=["poisson", "gamma"])
def test_the_server_sees_the_requested_process(server, arrivals):
    _, seen = seen_by(server, {"rate": 100, "arrivals": arrivals}, duration="2s")
    wanted = (
        arrival_times(Workload(model="m", rate=100, arrivals=arrivals), seed=1, warmup_s=0, duration_s=2)
        / 1e9
    )
    assert len(seen) == len(wanted) and (seen >= wanted).all()
    assert np.median(seen - wanted) < 0.01
    assert stats.variation(np.diff(seen)) == pytest.approx(stats.variation(np.diff(wanted)), rel=0.25)


@pytest.mark.alone
def test_the_azure_trace_replays_with_each_request_in_its_place(server, shared_data):
    path = shared_data / "azure-llm-2023" / "AzureLLMInferenceTrace_code.csv"
    stamps = np.array([line.split(",")[0] for line in path.read_text().splitlines()[1:]], "datetime64[ns]")
    wanted = (stamps - stamps[0]).astype(float) / 1e9 / 100
    wanted = wanted[wanted < 3]
    driven, seen = seen_by(server, {"arrivals": {"trace": {"file": str(path), "speed": 100}}}, duration="3s")
    assert driven.records.scheduled_ns / 1e9 == pytest.approx(wanted, abs=1e-6)
    assert len(seen) == len(wanted) > 100 and (seen >= wanted).all()
    assert np.median(driven.records.sent_ns / 1e9 - wanted) < 0.01


@pytest.mark.parametrize("transport", ["direct", "grpcio"])
def test_a_hung_server_gives_timeouts_and_drops_that_are_its_own(server, transport):
    driven = drive(
        server.url,
        {"model": "m", "rate": 200, "slo": {"p99": "100ms"}},
        during=lambda *_: freeze(server.pid, 0.1, 1.1),
        duration="1s",
        timeout="0.5s",
        max_in_flight=50,
        transport=transport,
    )
    assert driven.summary.verdict == "missed"
    assert driven.result.statuses["timeout"] >= 40
    stalled = driven.records.dropped_for(DropCause.SERVER_STALLED).sum()
    assert driven.result.errors[DROP_MESSAGES[DropCause.SERVER_STALLED]] == stalled > 0


def test_an_in_flight_limit_that_is_too_low_is_our_fault(server):
    workload = {"model": "m", "rate": 500, "slo": {"p99": "5s"}}
    summary = drive(server.url, workload, max_in_flight=1).summary
    assert summary.verdict == "invalid" and "Raise max_in_flight" in summary.reasons[-1]


def test_a_starved_generator_gives_invalid_and_advice(server):
    workload = {"model": "m", "rate": 100, "slo": {"p99": "100ms"}}
    summary = drive(
        server.url, workload, duration="1.2s", during=lambda engine, _: freeze(engine.pid, 0.2, 0.7)
    ).summary
    assert summary.verdict == "invalid" and "--processes" in summary.reasons[0]


def test_a_response_that_we_read_late_keeps_its_time_or_is_our_lateness():
    workload = {"model": "m", "concurrency": 1, "slo": {"p99": "0.7s"}}
    with queue_server(0.3, workers=0) as slow:
        stamped, unstamped = (
            drive(slow.url, workload, during=lambda engine, _: freeze(engine.pid, 0.2, 0.9), transport=way)
            for way in ("direct", "grpcio")
        )
    assert 0.3e9 <= stamped.records.done_ns[0] - stamped.records.sent_ns[0] < 0.7e9
    assert unstamped.result.latency_ms.max > 700 and unstamped.summary.verdict == "invalid"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_engine_runs_compiled(server):
    mapped = []
    drive(
        server.url,
        {"model": "m", "rate": 50},
        during=lambda engine, _: mapped.extend(
            part.path for part in psutil.Process(engine.pid).memory_maps()
        ),
    )
    assert str(compiled.library("migload.load.engine.loop")) in mapped, "Run: make setup"


def test_a_build_of_other_source_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setattr(compiled, "FOLDER", tmp_path)
    monkeypatch.setattr(compiled, "FINGERPRINT_FILE", tmp_path / "fingerprint")
    monkeypatch.setattr(compiled, "sources", lambda: [tmp_path / "loop.py"])
    monkeypatch.setattr(sys, "meta_path", finders := list(sys.meta_path))
    before = list(finders)
    assert compiled.build() is compiled.Build.MISSING
    (tmp_path / "loop.py").write_text("a = 1")
    compiled.library(f"{compiled.GROUP}__mypyc").touch()
    compiled.FINGERPRINT_FILE.write_text(compiled.fingerprint())
    assert compiled.build() is compiled.Build.CURRENT
    (tmp_path / "loop.py").write_text("a = 2")
    compiled.prefer_compiled()
    assert compiled.build() is compiled.Build.STALE and finders == before


def test_an_overloaded_server_gives_missed():
    with queue_server(0.01) as single:
        driven = drive(single.url, {"model": "m", "rate": 200, "slo": {"p99": "100ms"}}, duration="0.8s")
    assert driven.summary.verdict == "missed" and driven.result.ok == driven.result.scheduled


def test_a_closed_loop_keeps_its_number_in_flight_and_says_what_it_is(server):
    driven = drive(server.url, {"model": "m", "concurrency": 3})
    records = driven.records
    in_flight = [np.sum((records.scheduled_ns <= t) & (t < records.done_ns)) for t in records.scheduled_ns]
    assert set(in_flight) == {3}
    assert driven.result.closed_loop and "closed loop" in driven.summary.warnings[0]


def test_an_interruption_cancels_what_cannot_be_drained(server):
    def interrupt(_, channel):
        os.kill(server.pid, signal.SIGSTOP)
        time.sleep(0.4)
        channel.send(Stop(at_ns=0, drain_s=0.1))

    try:
        driven = drive(
            server.url, {"model": "m", "rate": 100, "arrivals": "constant"}, duration="60s", during=interrupt
        )
    finally:
        os.kill(server.pid, signal.SIGCONT)
    assert driven.records.status[-1] == Status.CANCELLED and driven.summary.duration_s < 30


def test_traffic_is_split_by_slice_size(server):
    with queue_server(0, workers=0) as other:
        endpoints = [{"url": server.url, "slice": "3g.40gb"}, {"url": other.url, "slice": "1g.10gb"}]
        driven = drive(endpoints, {"model": "m", "rate": 200, "arrivals": "constant"})
    assert [endpoint.workloads["m"].ok for endpoint in driven.summary.endpoints.values()] == [60, 20]


def test_mutual_tls_with_a_token(tmp_path, monkeypatch):
    authority = trustme.CA()
    theirs, ours = authority.issue_cert("triton.test"), authority.issue_cert("client.test")
    pems = {"ca": authority.cert_pem, "cert": theirs.cert_chain_pems[0], "key": theirs.private_key_pem}
    tls = {"server_name": "triton.test"}
    for key, pem in (pems | {"cert": ours.cert_chain_pems[0], "key": ours.private_key_pem}).items():
        pem.write_to_path(tls.setdefault(key, str(tmp_path / key)))
    workload, metadata = {"model": "m", "rate": 100}, {"authorization": "Bearer ${TOKEN}"}
    with queue_server(
        0, token="Bearer right", tls={k: v.bytes().decode() for k, v in pems.items()}
    ) as secure:
        monkeypatch.setenv("TOKEN", "right")
        result = drive(secure.url, workload, tls=tls, metadata=metadata).result
        assert result.ok == result.scheduled > 0
        with pytest.raises(CannotMeasure, match="tls: true"):
            drive(secure.url, workload)
        with pytest.raises(CannotMeasure, match="'cert' and 'key'"):
            drive(secure.url, workload, tls={"ca": tls["ca"], "server_name": "triton.test"})
        monkeypatch.setenv("TOKEN", "hunter2")
        with pytest.raises(BadInput, match=r"bad token: Bearer \$\{TOKEN\}"):
            drive(secure.url, workload, tls=tls, metadata=metadata)
