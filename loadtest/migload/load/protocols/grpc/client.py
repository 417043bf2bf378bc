"""The calls over gRPC that are not load, to Triton or any other KServe v2 server."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from migload.common.errors import BadInput, MigloadError
from migload.load.access import metadata, redact, token_advice
from migload.load.address import Address
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.tensors import from_raw, to_raw
from migload.load.inputs.understood import Encoding
from migload.load.job import Access
from migload.load.outcomes import Status
from migload.load.protocols.base import Refused
from migload.load.protocols.grpc import codec
from migload.load.protocols.grpc.caller import CallFailed, GrpcCaller
from migload.load.protocols.grpc.calls import INFER, PACKAGES, STREAM_INFER, classify, http_status
from migload.load.protocols.kserve.client import (
    TIMEOUT_S,
    BadCall,
    Declined,
    KServeClient,
    NoSuchCall,
    lone_step,
)
from migload.load.protocols.kserve.requests import InferRequest
from migload.load.protocols.retries import Unanswered, persist
from migload.models.protobufs import service_pb2
from migload.scenario.workload import Workload

_TRIAL_TIMEOUT_S = 60.0
_DECLINED = ("NOT_FOUND", "INVALID_ARGUMENT", "INTERNAL", "ALREADY_EXISTS", "FAILED_PRECONDITION")
_FAULTS = ("INTERNAL", "UNKNOWN")
_PASSING = (*_FAULTS, "UNAVAILABLE")


class TritonClient(KServeClient):
    def __init__(self, url: str, access: Access | None = None, authority: str | None = None) -> None:
        self.url = url
        self._access = access or Access()
        # This refuses a header whose secret is missing.
        metadata(self._access)
        self._caller = GrpcCaller(Address(url=url, authority=authority), self._access)
        self._reads_raw: dict[str, bool] = {}

    def close(self) -> None:
        self._caller.close()

    def package(self) -> str | None:
        return self._caller.address.package

    def call(self, method: str, timeout_s: float = TIMEOUT_S, **fields: Any) -> Any:
        try:
            return self._call(method, timeout_s, **fields)
        except CallFailed as error:
            code, details = error.code, redact(error.details, self._access)
            if code == "UNIMPLEMENTED" and method != "ModelMetadata":
                raise NoSuchCall(details) from None
            # Triton says UNAVAILABLE of a model that is not ready.
            if not http_status(details) and (code in _DECLINED or "model" in details.lower()):
                raise (Declined if code in _FAULTS else BadCall)(details) from None
            raise self._explain(error) from None

    def first_error(self, payload: bytes, count: int, timeout_s: float) -> str | None:
        """Send `count` copies of a request at once and wait for them all. None if all succeed."""
        try:
            self._caller.call(INFER, payload, timeout_s, count)
        except CallFailed as error:
            return error.details
        return None

    def probe(self, workload: Workload, model: ModelInfo, payload: bytes, timeout_s: float) -> None:
        if model.stateful:
            payload += codec.encode_fields(lone_step(model))
        try:
            if not (workload.stream or model.decoupled or model.stateful):
                self._caller.call(INFER, payload, timeout_s)
                return
            replies = self._caller.call(STREAM_INFER, payload, timeout_s)
            faults = [
                service_pb2.ModelStreamInferResponse.FromString(reply).error_message for reply in replies
            ]
            code, details = "STREAM_ERROR", "".join(faults)
        except CallFailed as error:
            code, details = error.code, error.details or error.code
            failed = code in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "UNAUTHENTICATED") or http_status(details)
            if failed and classify(code, details)[0] != Status.REJECTED:
                raise self._explain(error) from None
        if details and (classify(code, details)[0] != Status.REJECTED or code == "RESOURCE_EXHAUSTED"):
            raise Refused(redact(details, self._access).strip().split("\n\n")[0][:600])

    def _choose_encoding(self, workload: Workload, model: ModelInfo, first: InferRequest) -> Encoding:
        """Some servers ignore raw contents, and run on nothing. One that answers in them reads them."""
        if workload.binary is not None:
            return Encoding.BINARY if workload.binary else Encoding.TYPED
        if model.has_config or not codec.can_be_typed(first):
            return Encoding.BINARY

        def trial() -> Any:
            try:
                return self._unary(INFER, codec.encode_request(first, model), _TRIAL_TIMEOUT_S)
            except CallFailed as error:
                return error

        if model.name not in self._reads_raw:
            answer = persist(trial, lambda got: isinstance(got, CallFailed) and got.code in _PASSING)
            self._reads_raw[model.name] = not isinstance(answer, CallFailed) and bool(
                answer.raw_output_contents
            )
        return Encoding.BINARY if self._reads_raw[model.name] else Encoding.TYPED

    def _encode(self, request: InferRequest, model: ModelInfo, encoding: Encoding) -> bytes:
        return codec.encode_request(request, model, typed=encoding is Encoding.TYPED)

    def _twin(self) -> "TritonClient":
        return TritonClient(self.url, self._access, self._caller.address.authority)

    def _call(self, method: str, timeout_s: float, **fields: object) -> Any:
        """Until the server has known a call, each package is tried."""
        request = getattr(service_pb2, f"{method}Request")(**fields).SerializeToString()
        known, unknown = self._caller.address, list[CallFailed]()
        for package in [known.package] if known.package else PACKAGES:
            try:
                response = self._unary(method, request, timeout_s, package)
            except CallFailed as error:
                # A proxy may answer in any way for a path that it does not know.
                if error.code != "UNIMPLEMENTED" and not (unknown and http_status(error.details)):
                    raise
                unknown.append(error)
            else:
                self._caller.address = replace(known, package=package)
                return response
        raise unknown[0]

    def _unary(self, method: str, request: bytes, timeout_s: float, package: str | None = None) -> Any:
        replies = self._caller.call(method, request, timeout_s, package=package)
        with suppress(IndexError, DecodeError):
            return getattr(service_pb2, f"{method}Response").FromString(replies[0])
        raise CallFailed("INTERNAL", "the server sent no response that can be read")

    def _explain(self, error: CallFailed) -> MigloadError:
        from migload.load.protocols.grpc.diagnosis import diagnose, proxy_error

        details = redact(error.details, self._access)
        if error.code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            return BadInput(f"{self.url} denied access: {details}. {token_advice(self.url)}")
        if status := http_status(details):
            return proxy_error(self.url, status)
        if error.code == "DEADLINE_EXCEEDED":
            return Unanswered(self.url)
        return diagnose(self._caller.address, self._access, error.code, details)


def is_ready(url: str, name: str) -> bool:
    """Whether the Triton at `url` is ready, and has this name. Another server may have taken the port."""
    with closing(TritonClient(url)) as client, suppress(CallFailed):
        return bool(client._call("ServerMetadata", 1).name == name and client._call("ServerReady", 1).ready)
    return False


def infer_arrays(
    url: str, model: str, inputs: Mapping[str, NDArray[Any]], timeout_s: float
) -> dict[str, NDArray[Any]]:
    """For a model that takes and gives FP32."""
    with closing(TritonClient(url)) as client:
        try:
            response = client._call(
                INFER,
                timeout_s,
                model_name=model,
                inputs=[{"name": name, "datatype": "FP32", "shape": x.shape} for name, x in inputs.items()],
                raw_input_contents=[to_raw(x, "FP32") for x in inputs.values()],
            )
        except CallFailed as error:
            raise Refused(error.details) from None
    outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {output.name: from_raw(raw, "FP32").reshape(output.shape) for output, raw in outputs}


def repeated(payload: bytes, times: int) -> bytes:
    """A request whose batch holds that of `payload` so many times, as Triton's batcher would join them."""
    request = service_pb2.ModelInferRequest.FromString(payload)
    for tensor in request.inputs:
        tensor.shape[0] *= times
    request.raw_input_contents[:] = [content * times for content in request.raw_input_contents]
    return bytes(request.SerializeToString())
