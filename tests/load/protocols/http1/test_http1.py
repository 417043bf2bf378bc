"""The HTTP/1.1 transport and the supervisor's calls, against servers that misbehave on purpose."""

import errno
import socket
import ssl
import threading
import time
import tracemalloc
from contextlib import closing, contextmanager

import pytest
import trustme

from migload.common.errors import BadInput, CannotMeasure
from migload.load.address import Address
from migload.load.job import Access
from migload.load.outcomes import Status
from migload.load.poller import Poller
from migload.load.protocols.http1 import transport as transports
from migload.load.protocols.http1.client import HttpCaller
from migload.load.protocols.http1.wire import HttpSite, framed
from migload.load.protocols.places import Places
from migload.load.protocols.transport import Request
from support.http_server import Asked, http_server


class Sender:
    def __init__(self, url, access=None, limit=1 << 20, **address):
        self.poller, self.ended, self.warnings = Poller(), {}, set()
        self.warn = self.warnings.add
        site = HttpSite(Address(url=url, **address), access or Access())
        self.transport = transports.HttpTransport(site, site.path + "/x", limit, self.poller, self)
        self.close = self.transport.close

    def succeeded(self, request, done_ns, response):
        self.failed(request, done_ns, Status.OK, response)

    def failed(self, request, done_ns, status, message):
        assert request not in self.ended and done_ns >= request.sent_ns
        self.ended[request] = (status, message)

    def send(self, body=b"{}"):
        request = Request(0, 0, time.monotonic_ns())
        request.checked = 0
        self.transport.send(request, framed(body))
        return request

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            self.poller.poll(time.monotonic_ns() + 5_000_000)
            for chore in self.poller.chores:
                chore(time.monotonic_ns())

    def wait(self, *requests):
        self.until(lambda: all(request in self.ended for request in requests))
        return [self.ended[request] for request in requests]

    def call(self, body=b"{}"):
        return self.wait(self.send(body))[0]


@contextmanager
def sending(answer, **options):
    with http_server(answer) as server, closing(Sender(server.url, **options)) as sender:
        yield server, sender


def echo(asked):
    asked.reply(asked.body)


def saying(data):
    def answer(asked):
        asked.peer.sendall(data)
        asked.hang_up()

    return answer


def test_requests_in_turn_share_one_connection():
    with sending(echo) as (server, sender):
        bodies = [b"1", b"2" * 900_000, b"3"]
        assert [sender.call(body) for body in bodies] == [(Status.OK, body) for body in bodies]
    assert [(asked.line, asked.turn) for asked in server.requests] == [
        ("POST /x HTTP/1.1", turn) for turn in range(3)
    ]


def test_no_request_waits_for_another():
    all_here = threading.Barrier(150, timeout=30)
    with sending(lambda asked: (all_here.wait(), echo(asked))) as (_, sender):
        requests = [sender.send(b"%d" % number) for number in range(150)]
        assert sender.wait(*requests) == [(Status.OK, b"%d" % number) for number in range(150)]
    assert not sender.warnings and not any(request.observed for request in requests)


def test_requests_take_turns_over_the_connections_asked_for():
    with sending(echo, connections=3, authority="chat.example.com") as (server, sender):
        for _ in range(9):
            sender.call()
    assert [asked.turn for asked in server.requests] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert {asked.headers["host"] for asked in server.requests} == {"chat.example.com"}


def test_waiting_for_a_socket_is_our_lateness_and_is_said(monkeypatch):
    real = Places.take

    def only_one(*arguments):
        monkeypatch.setattr(Places, "take", none)
        return real(*arguments)

    def none(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(Places, "take", only_one)
    with sending(lambda asked: (time.sleep(0.05), echo(asked))) as (server, sender):
        first, second, third = (sender.send() for _ in range(3))
        sender.transport.cancel(third)
        assert sender.wait(first, second) == [(Status.OK, b"{}")] * 2
    assert len(server.requests) == 2 and first.observed is None
    assert second.sent_ns - first.sent_ns >= second.observed["held_ns"] > 45e6
    assert "no socket to spare (Too many open files)" in sender.warnings.pop()


def test_an_idle_connection_is_retired_before_the_stated_timeout():
    with sending(lambda asked: asked.reply(keep_alive="timeout=1, max=100")) as (server, sender):
        sender.call()
        answered = time.monotonic()
        sender.until(lambda: server.ended)
        assert 0.5 < server.ended[0] - answered < 3
        assert sender.call()[0] == Status.OK


def test_a_timeout_that_is_not_stated_is_learnt():
    def answer(asked):
        asked.reply()
        if asked.connection == 0:
            time.sleep(0.7)
            asked.hang_up()

    with sending(answer) as (server, sender):
        sender.call()
        sender.until(lambda: not sender.transport._open)
        sender.call()
        sender.until(lambda: 1 in server.ended)
    assert server.ended[1] - server.ended[0] < 3


def test_a_request_that_crosses_a_close_is_sent_again_once_and_counted():
    with sending(lambda asked: asked.hang_up() if asked.turn else echo(asked)) as (_, sender):
        sender.call()
        assert sender.wait(request := sender.send(b"7")) == [(Status.OK, b"7")]
    assert request.observed == {"resends": 1}
    with sending(Asked.hang_up) as (server, sender):
        assert sender.call() == (Status.ERROR, "UNAVAILABLE: the server closed the connection")
    assert len(server.requests) == 1


def test_a_request_that_the_server_held_is_not_sent_again():
    with sending(lambda a: (time.sleep(0.4), a.hang_up()) if a.turn else echo(a)) as (server, sender):
        assert [sender.call()[0] for _ in range(2)] == [Status.OK, Status.ERROR]
    assert len(server.requests) == 2


OK = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    ("data", "status", "start"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nto the end", Status.OK, b"to the end"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"Content-Length: 2\r\n\r\nhi", Status.OK, b"hi"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n", Status.OK, b"ab"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n", Status.ERROR, "CUT_SHORT: "),
        (OK + b"Content-Length: 9\r\n\r\nhi", Status.ERROR, "CUT_SHORT: "),
        (b"\0\0\0\4\0\0\0\0\0", Status.ERROR, "BAD_RESPONSE: "),
        (OK + b"X: " + b"x" * 100_000, Status.ERROR, "TOO_LARGE: the response's headers"),
        (
            b'HTTP/1.0 429 X\r\n\r\n{"error": {"message": "Slow\\ndown"}}',
            Status.REJECTED,
            "HTTP 429: Slow down",
        ),
        (b'HTTP/1.0 400 X\r\n\r\n{"detail": "Too long"}', Status.ERROR, "HTTP 400: Too long"),
        (b"HTTP/1.0 502 X\r\n\r\n<html><title>Bad Gateway</title>", Status.ERROR, "HTTP 502: Bad Gateway"),
        (b"HTTP/1.1 301 X\r\nContent-Length: 0\r\n\r\n", Status.ERROR, "HTTP 301"),
    ],
    ids=range(11),
)
def test_each_kind_of_response_ends_its_request_once(data, status, start):
    with sending(saying(data)) as (_, sender):
        for outcome, text in (sender.call(), sender.call()):
            assert (outcome, text[: len(start)]) == (status, start)


@pytest.mark.parametrize("status", [200, 500])
def test_an_endless_response_fails_in_bounded_memory(status):
    def answer(asked):
        asked.peer.sendall(b"HTTP/1.1 %d X\r\n\r\n" % status)
        for _ in range(2000):
            asked.peer.sendall(bytes(100_000))

    with sending(answer) as (_, sender):
        tracemalloc.start()
        outcome = sender.call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert outcome == (Status.ERROR, "TOO_LARGE: the response is over max_response_mib, 1 MiB")
    assert peak < 3 << 20


def test_cancelling_closes_the_connection():
    with sending(lambda asked: None) as (server, sender):
        request = sender.send()
        sender.until(lambda: server.requests)
        sender.transport.cancel(request)
        sender.until(lambda: server.ended)
    assert not sender.ended


def test_a_port_with_no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with closing(Sender(url)) as sender:
            assert not sender.transport.connect(5)
            assert sender.call() == (Status.ERROR, "UNAVAILABLE: Connection refused")
        with pytest.raises(CannotMeasure, match=r"Cannot reach .* Connection refused"):
            caller(url).get("/")


def caller(url, access=None):
    return HttpCaller(HttpSite(Address(url=url), access or Access()))


def test_tls_and_a_token_from_the_environment(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("KEY", "sesame")
    access = Access(ca=str(tmp_path / "ca.pem"), headers={"authorization": ("Bearer ", "KEY")})
    with http_server(echo, context) as server, closing(Sender(server.url, access)) as sender:
        assert sender.transport.connect(5)
        assert sender.call(b"x" * 200_000) == (Status.OK, b"x" * 200_000)
        assert caller(server.url, access).post("/", framed(b"[1]"), 5).json() == [1]
        with pytest.raises(CannotMeasure, match="not signed by a CA that migload trusts"):
            caller(server.url).get("/")
        with pytest.raises(CannotMeasure, match="write https://"):
            caller(server.url.replace("https", "http")).get("/")
    assert [asked.headers["authorization"] for asked in server.requests] == ["Bearer sesame"] * 2


def test_a_denial_gives_the_fix_and_not_the_token(monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    with http_server(lambda asked: asked.reply(b'{"error": "bad key sesame"}', 401)) as server:
        client = caller(server.url, Access(headers={"authorization": ("Bearer ", "KEY")}))
        with pytest.raises(BadInput, match=r"HTTP 401: bad key \$\{KEY\}.*metadata:"):
            client.check_reached(client.get("/"))
