"""Chains in a real engine."""

import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest

from migload.load.engine.flow import EngineState
from migload.load.engine.recorder import Recorder
from migload.load.engine.steps import open_flows
from migload.load.messages import Stop
from migload.load.outcomes import DropCause, Status
from migload.load.poller import Poller
from migload.run.endpoints import given_endpoints
from migload.run.targets import Targets
from migload.scenario.files import build_scenario
from support.engines import drive
from support.queue_server import queue_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def endpoints():
    with queue_server(0.005, 0, ["quick"]) as quick, queue_server(0.3, 0, ["slow"]) as slow:
        yield [quick.url, slow.url]


def step(name, model, after, **keys):
    return {"name": name, "model": model, "after": after} | keys


@pytest.mark.parametrize("transport", ["direct", "grpcio"])
def test_each_answer_is_followed_once_even_after_the_end(endpoints, transport):
    workloads = [step("c", "quick", "b"), step("b", "quick", "slow"), step("d", "quick", "slow")]
    driven = drive(endpoints, *workloads, {"model": "slow", "rate": 100}, transport=transport, warmup="0.2s")
    c, b, d, first = (driven.records.take(driven.records.workload == index) for index in range(4))
    assert driven.records.ok.all() and len(first) > 30 and c.scheduled_ns.max() > 0.8e9
    for before, later in ((first, b), (b, c), (first, d)):
        assert np.array_equal(later.scheduled_ns, before.done_ns)
        assert np.array_equal(later.chain_ns, first.scheduled_ns)
    assert np.array_equal(c.chain_late_ns, first.late_ns + b.late_ns)
    assert len({result.scheduled for result in driven.summary.workloads.values()}) == 1
    assert driven.result.end_to_end_ms.p50 >= 310 > driven.result.latency_ms.p50


def test_a_step_that_fails_ends_its_chain(endpoints):
    last = step("last", "quick", "slow", slo="end_to_end.p50=50ms")
    driven = drive(endpoints, last, {"model": "slow", "rate": 100}, timeout="0.1s")
    assert (driven.result.scheduled, driven.result.attainment, driven.summary.verdict) == (0, 0, "missed")
    assert driven.result.chain.failed == len(driven.records) > 20


def test_dropped_and_cancelled_steps_keep_their_chain(endpoints):
    def interrupt(engine, channel):
        time.sleep(0.25)
        channel.send(Stop(0, 0.0))

    first = {"model": "quick", "rate": 200, "arrivals": "constant"}
    records = drive(
        endpoints, step("last", "slow", "quick"), first, max_in_flight=20, during=interrupt
    ).records
    last, answered = records.take(records.workload == 0), records.take((records.workload == 1) & records.ok)
    assert np.array_equal(last.chain_ns, answered.scheduled_ns)
    assert (last.status == Status.CANCELLED).any() and (last.drop_cause >= DropCause.SERVER_STALLED).any()


@pytest.mark.alone
def test_a_stall_of_ours_in_the_first_step_makes_the_chain_invalid(endpoints):
    def stall(engine, channel):
        time.sleep(0.3)
        os.kill(engine.pid, signal.SIGSTOP)
        time.sleep(0.24)
        os.kill(engine.pid, signal.SIGCONT)

    last = step("last", "quick", "quick", slo="end_to_end.p99=180ms")
    driven = drive(endpoints[0], last, {"model": "quick", "rate": 200}, duration="0.7s", during=stall)
    assert driven.result.verdict == "invalid" and not driven.result.bounds[0].met


def test_a_closed_loop_can_start_a_chain(endpoints):
    driven = drive(endpoints[0], step("last", "quick", "quick"), {"model": "quick", "concurrency": 2})
    assert driven.result.closed_loop and driven.result.scheduled == driven.summary.workloads["quick"].ok > 2


def test_a_step_waits_for_the_branches_that_took_its_chain(endpoints):
    branches = step("near", "quick", "quick", share="50%"), step("far", "slow", "quick", share="50%")
    last = step("last", "quick", ["near", "far"])
    records = drive(endpoints, last, *branches, {"model": "quick", "rate": 200}).records
    last, near, far, first = (records.take(records.workload == index) for index in range(4))
    assert records.ok.all() and 0 < len(np.intersect1d(near.chain_id, far.chain_id)) < len(last) < len(first)
    done_ns = {}
    for branch in (near, far):
        for chain, at_ns in zip(branch.chain_id, branch.done_ns, strict=True):
            done_ns[chain] = max(at_ns, done_ns.get(chain, 0))
    assert sorted(zip(last.chain_id, last.scheduled_ns, strict=True)) == sorted(done_ns.items())


def test_a_branch_that_fails_ends_its_chain_though_the_other_answers(endpoints):
    branches = step("near", "quick", "quick"), step("far", "slow", "quick", share="50%")
    last = step("last", "quick", ["near", "far"], slo="end_to_end.p90=1s")
    driven = drive(endpoints, last, *branches, {"model": "quick", "rate": 200}, timeout="0.25s")
    *_, far, first = driven.summary.workloads.values()
    assert far.ok == 0 < far.scheduled <= driven.result.chain.failed
    assert driven.result.chain.started == first.scheduled == driven.result.ok + driven.result.chain.failed


def test_a_step_forgets_a_chain_once_every_branch_has_told_of_it(endpoints):
    branches = step("near", "quick", "quick"), step("far", "quick", "quick", share="50%")
    workloads = [step("last", "quick", ["near", "far"]), *branches, {"model": "quick", "rate": 1}]
    scenario = build_scenario({"endpoints": endpoints[:1], "workloads": workloads})
    with Targets(scenario, given_endpoints(scenario)) as targets:
        targets.probe(scenario)
        job = replace(targets.job(scenario, 1), max_in_flight=5)
    state = EngineState(job, 0, 1, poller := Poller(), Recorder([]), [0])
    last, near, _, first = flows = open_flows(state)
    first.start()
    for _ in range(40):
        first.arrive(time.monotonic_ns())
    waited, deadline = False, time.monotonic() + 20
    while any(flow.busy for flow in flows) and time.monotonic() < deadline:
        poller.poll(time.monotonic_ns() + 1_000_000)
        waited |= bool(last._joining)
    for flow in flows:
        flow.close()
    poller.close()
    assert (waited, near.scheduled, last.scheduled, last._joining) == (True, 5, 5, {})
