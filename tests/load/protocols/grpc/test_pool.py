"""The pool's decisions, with lanes that do only what a test tells them to."""

from collections import Counter
from importlib.util import module_from_spec, spec_from_file_location
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from migload.load.address import Address
from migload.load.protocols import grpc
from migload.load.protocols.transport import Request

# From the source, since a compiled lane can have no subclass in Python.
_SPEC = spec_from_file_location("pool", f"{grpc.__path__[0]}/pool.py")
_SPEC.loader.exec_module(pools := module_from_spec(_SPEC))


class Scripted(pools.Lane):
    def __init__(self):
        self.requests, self.closed = [], False

    def start(self, request, body):
        assert not self.closed and len(self.requests) < self.limit
        self.requests.append(request)

    def close(self):
        self.closed = True


class Bench:
    def __init__(self, connections=1, first=None):
        self.lanes, self.failures, self.warnings = [], {}, set()
        self.warn = self.warnings.add
        self.pool = pools.LanePool(Address(url="lb:1", connections=connections), self.open, None, self, first)
        self.pool.connect(timeout_s=0)

    def open(self):
        self.lanes.append(Scripted())
        return self.lanes[-1]

    def failed(self, request, done_ns, status, message):
        assert request not in self.failures
        self.failures[request] = message

    def send(self, count=1):
        requests = [Request(0, 0, 0) for _ in range(count)]
        for request in requests:
            self.pool.send(request, b"x")
        return requests

    def answer(self, lane):
        request = lane.requests.pop(0)
        self.pool.ended(lane)
        return request


def test_requests_take_turns_over_the_connections_asked_for():
    bench = Bench(connections=3)
    for lane in bench.lanes:
        bench.pool.ready(lane, 100)
    bench.send(30)
    assert [len(lane.requests) for lane in bench.lanes] == [10, 10, 10]


@pytest.mark.parametrize(("rate", "turn"), [(2000, 1), (50_000, 20)])
def test_only_at_a_high_rate_do_several_requests_in_a_row_share_a_connection(rate, turn):
    bench = Bench(connections=3)
    for lane in bench.lanes:
        bench.pool.ready(lane, 10**6)
    for number in range(12_000):
        bench.pool.send(Request(number, number * 10**9 // rate, 0), b"x")
    assert [len(lane.requests) for lane in bench.lanes] == pytest.approx([4000] * 3, abs=turn)
    numbers = [request.endpoint for request in bench.lanes[0].requests[-100:]]
    assert max(later - earlier for earlier, later in pairwise(numbers)) == 2 * turn + 1


def test_a_pool_that_starts_on_a_few_connections_takes_the_rest_as_they_get_busy():
    bench, sizes = Bench(connections=6, first=2), []
    for _ in range(40):
        for lane in [lane for lane in bench.lanes if not lane.limit]:
            bench.pool.ready(lane, 100)
        bench.send()
        sizes.append(len(bench.lanes))
    assert (sizes[7], sizes[8], sizes[-1]) == (2, 3, 6)


def test_another_connection_is_opened_before_the_first_is_full():
    bench = Bench()
    bench.pool.ready(bench.lanes[0], 10)
    bench.send(8)
    assert len(bench.lanes) == 1
    bench.send()
    assert len(bench.lanes) == 2


def test_a_wait_for_a_handshake_is_not_the_generators():
    bench = Bench()
    bench.pool.ready(bench.lanes[0], 1)
    _, second = bench.send(2)
    bench.pool.ready(bench.lanes[1], 1)
    assert (bench.lanes[1].requests, second.sent_ns, second.observed) == ([second], 0, None)


def test_a_wait_at_the_pools_own_limit_is_the_generators(monkeypatch):
    monkeypatch.setattr(pools, "MAX_POOL_SIZE", 1)
    bench = Bench()
    bench.pool.ready(bench.lanes[0], 1)
    _, served, timed_out = bench.send(3)
    bench.answer(bench.lanes[0])
    assert bench.pool.withdraw(timed_out) and bench.lanes[0].requests == [served]
    assert all(request.sent_ns == request.observed["held_ns"] > 0 for request in (served, timed_out))
    assert "at most 1." in bench.warnings.pop()


def test_a_server_that_retires_every_new_connection_is_down():
    bench = Bench()
    (request,) = bench.send()
    while not bench.failures and len(bench.lanes) < 100:
        bench.pool.retire(bench.lanes[-1], served=False)
    assert "retires each connection" in bench.failures[request] and len(bench.lanes) > 10


@given(
    st.integers(1, 3),
    st.lists(
        st.tuples(
            st.sampled_from(["send", "send", "ready", "answer", "retire", "lose"]),
            st.integers(0, 9),
            st.integers(0, 3),
        ),
        max_size=80,
    ),
)
def test_whatever_the_connections_do_each_request_ends_once(connections, events):
    bench, sent, ended, retired = Bench(connections), [], [], set()

    def act(event, lane, number):
        if event == "ready" and lane not in retired:
            bench.pool.ready(lane, number)
        elif event == "answer" and lane.requests:
            ended.append(bench.answer(lane))
        elif event == "retire" and lane not in retired:
            retired.add(lane)
            bench.pool.retire(lane, served=bool(lane.requests))
        elif event == "lose":
            lane.close()
            bench.pool.lost(lane, "gone")
            while lane.requests:
                ended.append(bench.answer(lane))

    for event, place, number in events:
        if event == "send":
            sent += bench.send(number)
        elif lanes := [lane for lane in bench.lanes if not lane.closed]:
            act(event, lanes[place % len(lanes)], number)
    for _ in range(len(sent) + 1):
        for lane in [lane for lane in bench.lanes if not lane.closed]:
            act("ready", lane, 5)
            act("answer", lane, 0)
    assert Counter([*ended, *bench.failures]) == Counter(sent)
    assert all(lane.closed for lane in retired)
