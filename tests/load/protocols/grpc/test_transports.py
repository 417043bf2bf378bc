"""One contract for both unary transports, against real Triton and against a grpcio server."""

import time
from contextlib import closing

import numpy as np
import pytest

from migload.common.processes import free_port
from migload.load.outcomes import Status
from migload.load.protocols.grpc import http2
from support.callers import Caller, message
from support.queue_server import queue_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def grpcio_server():
    with queue_server(0.001, workers=0) as server:
        yield server


@pytest.fixture(params=["zoo", "grpcio_server"])
def caller(request, kind):
    with closing(Caller(kind, request.getfixturevalue(request.param).url)) as caller:
        yield caller


def test_each_response_finds_its_request(caller):
    for start in range(0, 120, 4):
        values = [number / 1000 for number in range(start, start + 4)]
        outcomes = caller.wait(*[caller.send(message([value])) for value in values])
        assert [output[0] for _, output in outcomes] == pytest.approx(values)


def test_messages_over_4_mib_pass_both_ways(caller):
    values = np.random.default_rng(1).random(1_500_000, np.float32)
    for status, output in caller.wait(*[caller.send(message(values)) for _ in range(3)]):
        assert status == Status.OK and np.array_equal(output, values)


def test_an_error_carries_its_message_and_spares_the_connection(caller):
    status, text = caller.call(message([0], model="naïve%"))
    assert status == Status.ERROR and text.startswith("NOT_FOUND") and "naïve%" in text
    assert caller.call(message([0]))[0] == Status.OK


def test_a_cancelled_request_never_comes_back(caller):
    cancelled = caller.send(message(np.full(200_000, 1.5)))
    caller.poller.poll(0)
    caller.transport.cancel(cancelled)
    assert caller.call(message([1.6]))[0] == Status.OK
    assert cancelled not in caller.ended


def test_a_full_queue_is_a_rejection(kind, zoo):
    with closing(Caller(kind, zoo.url)) as caller:
        outcomes = caller.wait(*[caller.send(message([1.05], "full")) for _ in range(60)])
    assert {status for status, _ in outcomes} == {Status.OK, Status.REJECTED}


def test_stream_limits_and_goaway_lose_nothing(kind):
    options = {"grpc.max_concurrent_streams": 3, "grpc.max_connection_age_ms": 100}
    # With this on, gRPC also refuses streams within the limit while its handlers wind down.
    options["grpc.http.overload_protection"] = 0
    with (
        queue_server(0.005, workers=0, options=options) as server,
        closing(Caller(kind, server.url)) as caller,
    ):
        outcomes = [
            o for _ in range(12) for o in caller.wait(*[caller.send(message([0])) for _ in range(15)])
        ]
        assert [status for status, _ in outcomes] == [Status.OK] * 180
        assert len(server.arrivals()) == 180


def test_a_dead_server_fails_requests_and_is_found_again(kind):
    with queue_server(30) as server, closing(Caller(kind, server.url)) as caller:
        held = caller.send(message([0]))
        server.process.kill()
        assert caller.wait(held)[0][0] == caller.call(message([0]))[0] == Status.ERROR
        with queue_server(0, port=int(server.url.split(":")[1])):
            deadline = time.monotonic() + 30
            while caller.call(message([0]))[0] != Status.OK:
                assert time.monotonic() < deadline
                time.sleep(0.02)


def test_connecting_tells_whether_a_server_is_there(kind, grpcio_server):
    with closing(Caller(kind, grpcio_server.url.replace("127.0.0.1", "localhost"))) as there:
        assert there.connected
    with closing(Caller(kind, f"127.0.0.1:{free_port()}", timeout_s=0.1)) as absent:
        assert not absent.connected


def test_running_out_of_stream_ids_opens_a_new_connection(zoo):
    with closing(Caller("direct", zoo.url)) as caller:
        (first,) = caller.transport._live
        first._connection._next_id = http2.MAX_STREAM_ID - 4
        assert [caller.call(message([0]))[0] for _ in range(6)] == [Status.OK] * 6
        assert first.closed
