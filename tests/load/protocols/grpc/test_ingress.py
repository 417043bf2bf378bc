"""Whole runs against real Tritons behind nginx, in plain text and with TLS."""

import re
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from migload.common.processes import free_port
from migload.load.messages import Stop
from migload.load.protocols.grpc.client import TritonClient
from support.commands import migload
from support.engines import drive
from support.nginx import nginx
from support.scenarios import summary_of, write_scenario
from support.triton import echo_model, triton

pytestmark = pytest.mark.slow

# nginx's defaults are 128 streams on a connection, and a new connection after 1,000 requests.
CONFIG = """
http {
  ssl_certificate PEMS/server.pem; ssl_certificate_key PEMS/server.pem;
  log_format served $connection_requests;
  upstream first { server REPLICA0; keepalive 400; }
  server { listen @ingress http2; listen @ingress_tls ssl http2; access_log served.log served;
           location / { grpc_pass first; } }
}
stream {
  ssl_certificate PEMS/server.pem; ssl_certificate_key PEMS/server.pem; ssl_alpn h2;
  upstream all { server REPLICA0; server REPLICA1; server REPLICA2; }
  server { listen @balancer; listen @balancer_tls ssl; proxy_pass all; }
}
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, pems):
    repository, ports = tmp_path_factory.mktemp("replicas"), defaultdict(free_port)
    echo_model(repository, "m", "dynamic_batching {}")
    # Its batches never fill, so a request takes 0.4 s however many there are.
    patient = echo_model(repository, "patient", "dynamic_batching { max_queue_delay_microseconds: 400000 }")
    (patient / "config.pbtxt").write_text(
        (patient / "config.pbtxt").read_text().replace("size: 8", "size: 512")
    )
    with ExitStack() as stack:
        replicas = [stack.enter_context(triton(repository, names)) for names in (None, ["m"], ["m"])]
        config = re.sub(r"@(\w+)", lambda name: f"127.0.0.1:{ports[name[1]]}", CONFIG)
        config = re.sub(r"REPLICA(\d)", lambda number: replicas[int(number[1])].url, config)
        folder = stack.enter_context(nginx(config.replace("PEMS", str(pems)), ports["ingress"]))
        urls = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        yield SimpleNamespace(replicas=replicas, served=folder / "served.log", **urls)


@pytest.fixture(params=["", "_tls"], ids=["plain", "tls"])
def through(request, fleet, pems):
    """The address of this name, and the scenario's keys for it."""
    keys = {"tls": {"ca": str(pems / "ca.pem")}} if request.param else {}
    return lambda name: (getattr(fleet, name + request.param), keys)


def counters(server, model):
    with closing(TritonClient(server.url)) as client:
        return Counter(client.statistics()[model])


@pytest.mark.alone
def test_300_in_flight_pass_128_streams_and_retired_connections(fleet, through):
    def until_one_is_retired(_, channel):
        deadline = time.monotonic() + 60
        while "1000" not in fleet.served.read_text().split() and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(0.5)
        channel.send(Stop(0, drain_s=None))

    url, keys = through("ingress")
    fleet.served.write_text("")
    before = counters(fleet.replicas[0], "patient")
    workload = {"model": "patient", "concurrency": 300}
    endpoints = [{"url": url, "connections": 1}]
    driven = drive(endpoints, workload, duration="90s", during=until_one_is_retired, **keys)
    served, result = counters(fleet.replicas[0], "patient") - before, driven.result
    assert "1000" in fleet.served.read_text().split()
    assert result.errors == {} and result.ok == result.scheduled == served["succeeded"] - 1
    # Through one connection, 128 at a time, it is over twice the server's.
    assert result.latency_ms.p50 < 1.5 * served["server_ns"] / served["succeeded"] / 1e6


def served_by_each(fleet, url, workload, **keys):
    before = [counters(replica, "m") for replica in fleet.replicas]
    result = drive(url, {"model": "m", "rate": 300, "arrivals": "constant"} | workload, **keys).result
    assert result.ok == result.scheduled
    served = [(counters(r, "m") - old)["succeeded"] for r, old in zip(fleet.replicas, before, strict=True)]
    return [count / sum(served) for count in served]


def test_three_replicas_share_the_load_by_default(fleet, through, kind):
    url, keys = through("balancer")
    assert served_by_each(fleet, url, {}, transport=kind, **keys) == pytest.approx([1 / 3] * 3, abs=0.08)


def test_streams_are_spread_too(fleet):
    assert served_by_each(fleet, fleet.balancer, {"stream": True}) == pytest.approx([1 / 3] * 3, abs=0.12)


def test_one_connection_says_that_the_address_is_one_server(fleet):
    assert max(served_by_each(fleet, [{"url": fleet.balancer, "connections": 1}], {})) > 0.98


def test_the_counters_of_replicas_are_not_taken_for_one_servers(fleet, tmp_path):
    scenario = write_scenario(tmp_path, {"model": "m", "rate": 100}, endpoints=[fleet.balancer])
    assert migload("run", scenario, "--out", tmp_path / "out").returncode == 0
    summary = summary_of(tmp_path / "out")
    endpoint = summary["endpoints"][fleet.balancer]
    assert summary["workloads"]["m"]["mean_batch"] is endpoint["foreign_requests"] is None
    assert "several servers" in endpoint["triton_absent"]
