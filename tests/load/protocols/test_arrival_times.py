"""An answer has the time at which it reached this machine, however much later it is read."""

import socket
import time
from contextlib import ExitStack, closing
from time import monotonic_ns

import pytest

from migload.load.address import Address
from migload.load.job import Access
from migload.load.poller import Poller
from migload.load.protocols import link
from support.callers import Caller, message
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

        def connect(patient):
            door = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            poller = stack.enter_context(closing(Poller(patient)))
            dialler = link.Dialler(Address(url=f"127.0.0.1:{door.getsockname()[1]}"), Access(), "h2")
            ours = stack.enter_context(closing(Listener(dialler, poller, [])))
            ours.server = stack.enter_context(door.accept()[0])
            ours.server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # The kernel begins to stamp packets a moment after it is first asked to.
            while not ours._stamped:
                ours.hear(b"a")
            ours.defer_reads(True)
            return ours

        yield connect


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


def test_long_answers_are_read_at_once_from_then_on(connect):
    ours = connect(True)
    ours.hear(bytes(20_000))
    ours.hear(b"a")
    ours.defer_reads(True)
    assert not ours._deferred


@pytest.mark.slow
def test_an_unread_answer_never_takes_the_time_of_the_next_on_its_connection():
    with queue_server(0, workers=0) as server, closing(Caller("direct", server.url, patient=True)) as caller:
        while not caller.poller._deferred:
            caller.call(message([1]))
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
