"""A transport with no engine around it, which a test sends single requests through."""

import time
from functools import partial

import numpy as np
from tritonclient.grpc import service_pb2

from migload.load.address import Address
from migload.load.job import Access
from migload.load.outcomes import Status
from migload.load.poller import Poller
from migload.load.protocols.grpc.direct import DirectTransport
from migload.load.protocols.grpc.grpcio import UnaryTransport
from migload.load.protocols.grpc.streams import StreamTransport
from migload.load.protocols.transport import Request


def message(values, model="m", name="INPUT"):
    values = np.asarray(values, np.float32)
    tensor = {"name": name, "datatype": "FP32", "shape": [1, len(values)]}
    request = service_pb2.ModelInferRequest(
        model_name=model, inputs=[tensor], raw_input_contents=[values.tobytes()]
    )
    return request.SerializeToString()


class Caller:
    def __init__(self, kind, url, timeout_s=30, access=None, patient=False, **address):
        self.poller, self.ended, self.warnings = Poller(patient), {}, set()
        self.done_ns = {}
        self.warn = self.warnings.add
        streams = partial(StreamTransport, decoupled=False, sequences=0)
        build = {"direct": DirectTransport, "grpcio": UnaryTransport, "streams": streams}[kind]
        self.transport = build(Address(url=url, **address), access or Access(), self.poller, self)
        self.close = self.transport.close
        self.connected = self.transport.connect(timeout_s)

    def succeeded(self, request, done_ns, response):
        output = service_pb2.ModelInferResponse.FromString(response).raw_output_contents[0]
        self.failed(request, done_ns, Status.OK, np.frombuffer(output, np.float32))

    def failed(self, request, done_ns, status, message):
        assert request not in self.ended and done_ns >= request.sent_ns
        self.ended[request] = (status, message)
        self.done_ns[request] = done_ns

    def send(self, body):
        request = Request(0, 0, time.monotonic_ns())
        request.checked = 0
        self.transport.send(request, self.transport.prepare(body))
        return request

    def wait(self, *requests):
        deadline = time.monotonic() + 60
        while not all(request in self.ended for request in requests):
            assert time.monotonic() < deadline
            self.poller.poll(time.monotonic_ns() + 10_000_000)
        return [self.ended[request] for request in requests]

    def call(self, body):
        return self.wait(self.send(body))[0]
