"""The supervisor's own gRPC calls, against a real grpcio server."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import pytest

from migload.load.address import Address
from migload.load.job import Access
from migload.load.protocols.grpc.caller import CallFailed, GrpcCaller


@contextmanager
def calling(answer, compression=None, **options):
    """Each call of `Say` gets the responses of `answer(request, context)`."""
    options = {"max_receive_message_length": -1} | options
    handler = grpc.method_handlers_generic_handler(
        "inference.GRPCInferenceService", {"Say": grpc.unary_stream_rpc_method_handler(answer)}
    )
    settings = [(f"grpc.{name}", value) for name, value in options.items()]
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [handler], options=settings, compression=compression)
        address = Address(url=f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        server.start()
        try:
            with closing(GrpcCaller(address, Access())) as caller:
                yield caller
        finally:
            server.stop(0).wait()


def peer(request, context):
    yield context.peer().encode()


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_each_response_of_a_stream_comes_whole(compression):
    large = bytes(range(256)) * 20_000
    with calling(lambda request, _: iter([request, b"", request[:3]]), compression) as caller:
        assert caller.call("Say", large, 30) == [large, b"", large[:3]]


def test_calls_share_one_connection():
    with calling(peer) as caller:
        assert caller.call("Say", b"", 30) == caller.call("Say", b"", 30)


def test_a_connection_that_the_server_ended_while_it_was_idle_is_replaced():
    with calling(peer, max_connection_age_ms=50, max_connection_age_grace_ms=10_000) as caller:
        first, deadline = caller.call("Say", b"", 30), time.monotonic() + 30
        while caller.call("Say", b"", 30) == first:
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_copies_beyond_the_servers_limit_all_arrive_and_one_failure_is_told():
    count = iter(range(9))

    def answer(request, context):
        if next(count) == 4:
            context.abort(grpc.StatusCode.INTERNAL, "no room: 100% in use")
        yield b""

    with calling(answer, max_concurrent_streams=2) as caller, pytest.raises(CallFailed) as failed:
        caller.call("Say", b"", 30, copies=8)
    assert (failed.value.code, failed.value.details, next(count)) == ("INTERNAL", "no room: 100% in use", 8)


def test_a_call_that_timed_out_is_not_answered_in_place_of_the_next():
    def answer(request, context):
        while request == b"wait" and context.is_active():
            time.sleep(0.01)
        yield request

    with calling(answer) as caller:
        with pytest.raises(CallFailed) as failed:
            caller.call("Say", b"wait", 0.2)
        assert (failed.value.code, caller.call("Say", b"next", 30)) == ("DEADLINE_EXCEEDED", [b"next"])
