"""An answer has the time at which it reached this machine, however much later it is read."""

import socket
import struct
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from time import monotonic_ns

import hpack
import pytest
from tritonclient.grpc import service_pb2

from migload.load.address import Address
from migload.load.engine import loop
from migload.load.engine.flow import EngineState, Flow
from migload.load.engine.recorder import Recorder
from migload.load.job import Access
from migload.load.outcomes import Status, some_columns
from migload.load.poller import Poller
from migload.load.protocols import link
from migload.load.protocols.grpc.http2 import DATA, END_HEADERS, END_STREAM, GOAWAY, HEADERS, PING, frame
from migload.run.endpoints import given_endpoints
from migload.run.targets import Targets
from migload.scenario.files import build_scenario
from support.callers import Caller, message
from support.http_server import as_model_server, http_server
from support.queue_server import queue_server


class Listener(link.Link):
    heard = 0

    def received(self, data):
        self.heard += len(data)

    def lost(self, reason):
        pytest.fail(reason)

    def hear(self, data, after=lambda: None):
        """The times between which the server sent it."""
        wanted, before_ns = self.heard + len(data), monotonic_ns()
        self.server.sendall(data)
        time.sleep(0.02)
        sent_ns = monotonic_ns()
        time.sleep(0.02)
        after()
        while self.heard < wanted:
            self._poller.poll(monotonic_ns() + 10**7)
        return range(before_ns, sent_ns)


@pytest.fixture
def connect():
    with ExitStack() as stack:
        door = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        dialler = link.Dialler(Address(url=f"127.0.0.1:{door.getsockname()[1]}"), Access(), "h2")

        def connect(patient, poller=None):
            poller = poller or stack.enter_context(closing(Poller(patient)))
            ours = stack.enter_context(closing(Listener(dialler, poller, [])))
            ours.server = stack.enter_context(door.accept()[0])
            ours.server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # The kernel begins to stamp packets a moment after it is first asked to.
            while not ours._stamped:
                ours.hear(b"a")
            ours.defer_reads(True)
            return ours

        yield connect


@pytest.fixture
def caller():
    """One whose reads are deferred."""
    with queue_server(0, workers=0) as server, closing(Caller("direct", server.url, patient=True)) as caller:
        while not caller.poller._deferred:
            caller.call(message([1]))
        yield caller


@pytest.mark.parametrize("patient", [False, True])
def test_a_late_read_has_the_time_of_arrival(connect, patient):
    ours = connect(patient)
    assert ours._deferred == patient
    sent = ours.hear(b"a")
    assert ours.read_ns in sent


@pytest.mark.parametrize("step_s", [-60, 60])
def test_a_wall_clock_that_is_set_leaves_the_time_of_the_read(connect, monkeypatch, step_s):
    ours = connect(True)
    sent = ours.hear(
        b"a", lambda: monkeypatch.setattr(link, "time_ns", lambda: time.time_ns() + step_s * 10**9)
    )
    assert sent.stop < ours.read_ns < monotonic_ns()


def test_an_answer_that_a_look_just_missed_has_the_time_of_arrival(connect):
    ours = connect(True)
    ours._poller._looked_ns = monotonic_ns() + 900_000
    sent = ours.hear(b"a")
    assert ours.read_ns in sent


def test_a_send_waits_for_the_read_of_its_own_connection_only(connect):
    ours = connect(True)
    other = connect(True, ours._poller)
    heard = other.heard
    other.server.sendall(b"a")
    sent = ours.hear(b"a", lambda: (ours.hurry(), ours._poller._flush()))
    assert ours.read_ns in sent and not ours._deferred and other.heard == heard


def test_a_look_that_stops_for_a_send_is_still_due_and_keeps_the_time_of_arrival(connect):
    ours = connect(True)
    poller, heard = ours._poller, ours.heard
    looked_ns = poller._looked_ns

    def cut_short():
        poller.look(until_ns=monotonic_ns())
        assert (ours.heard, poller._looked_ns) == (heard, looked_ns)

    sent = ours.hear(b"a", cut_short)
    assert ours.read_ns in sent


def test_after_one_long_answer_every_connection_to_its_server_is_read_at_once(connect):
    ours, other = connect(True), connect(True)
    ours.hear(bytes(20_000))
    ours.hear(b"a")
    for each in (ours, other):
        each.defer_reads(True)
        assert not each._deferred


@pytest.mark.slow
def test_an_unread_answer_never_takes_the_time_of_the_next_on_its_connection(caller):
    first = caller.send(message([1]))
    caller.poller._flush()
    assert caller.poller._unwatched.poll(30)
    time.sleep(0.2)
    second = caller.send(message([2]))
    # We are held up between the write and the next read.
    caller.poller._flush()
    time.sleep(0.2)
    assert not caller.poller._deferred
    caller.wait(first, second)
    assert caller.done_ns[first] < second.sent_ns < caller.done_ns[second]


@pytest.mark.slow
def test_a_call_that_an_unread_goaway_turns_back_counts_its_wait_as_ours(caller):
    request = caller.send(message([1]))
    lane, stream = request.handle
    time.sleep(0.02)
    lane.received(frame(GOAWAY, 0, 0, struct.pack(">II", stream.id - 2, 0)))
    assert caller.wait(request)[0][0] == Status.OK
    assert request.unread_ns >= 0.02e9


@pytest.mark.slow
@pytest.mark.parametrize("pinged", [False, True])
def test_an_answer_with_the_time_of_a_later_ping_counts_its_wait_as_ours(caller, pinged):
    request = caller.send(message([1]))
    lane, stream = request.handle
    lane.read_ns = request.sent_ns + 3_000_000
    body = bytes(5) + service_pb2.ModelInferResponse(raw_output_contents=[bytes(4)]).SerializeToString()
    trailers = hpack.Encoder().encode([("grpc-status", "0", True)])
    answer = frame(DATA, 0, stream.id, body) + frame(HEADERS, END_HEADERS | END_STREAM, stream.id, trailers)
    lane.received(answer + frame(PING, 0, 0, bytes(8)) * pinged)
    assert (caller.ended[request][0], request.unread_ns) == (Status.OK, 3_000_000 * pinged)


@pytest.mark.slow
@pytest.mark.parametrize(("slo", "at_once"), [(None, False), ("p99=1s", False), ("p50=1s,p99.9=2s", True)])
def test_a_bound_past_p99_has_every_answer_read_at_once(slo, at_once):
    with queue_server(0, workers=0) as server:
        scenario = build_scenario(
            {"endpoints": [server.url], "workloads": [{"model": "m", "rate": 1, "slo": slo}]}
        )
        with Targets(scenario, given_endpoints(scenario)) as targets:
            assert loop._far_tail_counts(targets.job(scenario, 1)) == at_once


def test_an_answer_that_came_unasked_does_not_end_a_request_before_it_was_sent(connect):
    # This waits until the kernel stamps packets.
    connect(False)

    def answer(asked):
        if not (asked.turn and asked.line.startswith("POST")):
            as_model_server(asked)

    with http_server(answer) as server, closing(Poller()) as poller:
        endpoint, workload = {"url": server.url, "protocol": "http"}, {"model": "m", "concurrency": 1}
        scenario = build_scenario({"endpoints": [endpoint], "workloads": [workload]})
        with Targets(scenario, given_endpoints(scenario)) as targets:
            job = replace(targets.job(scenario, 1), addresses=[Address(url=server.url, connections=1)])
        state = EngineState(job, 0, 1, poller, Recorder(job.accesses), [0])
        with closing(Flow(0, state)) as flow:
            flow.start()
            for _ in range(2):
                flow.arrive(monotonic_ns())
                while flow.busy:
                    poller.poll(monotonic_ns() + 10**7)
                server.requests[-1].reply(status=408)
                time.sleep(0.01)
    _, (status, sent_ns, done_ns) = some_columns("status", "sent_ns", "done_ns").iter_unpack(
        state.recorder.rows
    )
    assert status == Status.ERROR and done_ns >= sent_ns
