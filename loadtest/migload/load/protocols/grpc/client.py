"""The calls over gRPC that are not load, to Triton or any other KServe v2 server."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from numpy.typing import NDArray

from migload.common.errors import BadInput, MigloadError
from migload.load.access import metadata, redact, tls_context, token_advice
from migload.load.address import Address
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.tensors import from_raw, to_raw
from migload.load.inputs.understood import Encoding
from migload.load.job import Access
from migload.load.outcomes import Status
from migload.load.protocols.base import Refused
from migload.load.protocols.grpc import codec
from migload.load.protocols.grpc.calls import INFER, PACKAGES, STREAM_INFER, classify, http_status, path_of
from migload.load.protocols.grpc.diagnosis import diagnose, proxy_error
from migload.load.protocols.grpc.grpcio import open_channel
from migload.load.protocols.kserve.client import (
    TIMEOUT_S,
    BadCall,
    Declined,
    KServeClient,
    NoSuchCall,
    lone_step,
)
from migload.load.protocols.kserve.requests import InferRequest
from migload.load.protocols.places import Places
from migload.load.protocols.retries import Unanswered, persist
from migload.models.protobufs import service_pb2
from migload.scenario.workload import Workload

_TRIAL_TIMEOUT_S = 60.0
_Code = grpc.StatusCode
_DECLINED = (
    *(_Code.NOT_FOUND, _Code.INVALID_ARGUMENT, _Code.INTERNAL),
    *(_Code.ALREADY_EXISTS, _Code.FAILED_PRECONDITION),
)
_FAULTS = (_Code.INTERNAL, _Code.UNKNOWN)


class TritonClient(KServeClient):
    def __init__(self, url: str, access: Access | None = None, authority: str | None = None) -> None:
        self.url = url
        self._address = Address(url=url, authority=authority)
        self._access = access or Access()
        if self._access.tls:
            # This names what is wrong with a file, where grpcio would only fail to connect.
            tls_context(self._access, "h2")
        self._metadata = metadata(self._access) or None
        places = None
        # The first call says that the name is unknown.
        with suppress(OSError):
            places = Places(self._address)
        self._channel = open_channel(self._address, self._access, places)
        self._reads_raw: dict[str, bool] = {}

    def close(self) -> None:
        self._channel.close()

    def package(self) -> str | None:
        return self._address.package

    def call(self, method: str, timeout_s: float = TIMEOUT_S, **fields: Any) -> Any:
        try:
            return self._call(method, timeout_s, **fields)
        except grpc.RpcError as error:
            code, details = error.code(), redact(error.details() or "", self._access)
            if code == _Code.UNIMPLEMENTED and method != "ModelMetadata":
                raise NoSuchCall(details) from None
            # Triton says UNAVAILABLE of a model that is not ready.
            if not http_status(details) and (code in _DECLINED or "model" in details.lower()):
                raise (Declined if code in _FAULTS else BadCall)(details) from None
            raise self._explain(error) from None

    def first_error(self, payload: bytes, count: int, timeout_s: float) -> str | None:
        """Send `count` copies of a request at once and wait for them all. None if all succeed."""
        infer = self._channel.unary_unary(path_of(INFER, self._address))
        calls = [infer.future(payload, timeout=timeout_s, metadata=self._metadata) for _ in range(count)]
        failed = [call for call in calls if call.exception()]
        return str(failed[0].details()) if failed else None

    def probe(self, workload: Workload, model: ModelInfo, payload: bytes, timeout_s: float) -> None:
        if model.stateful:
            payload += codec.encode_fields(lone_step(model))
        options = {"timeout": timeout_s, "metadata": self._metadata, "wait_for_ready": False}
        try:
            if not (workload.stream or model.decoupled or model.stateful):
                self._channel.unary_unary(path_of(INFER, self._address))(payload, **options)
                return
            stream = self._channel.stream_stream(path_of(STREAM_INFER, self._address))
            replies = stream(iter([payload]), **options)
            faults = [
                service_pb2.ModelStreamInferResponse.FromString(reply).error_message for reply in replies
            ]
            code, details = "STREAM_ERROR", "".join(faults)
        except grpc.RpcError as error:
            code, details = error.code().name, error.details() or error.code().name
            unreachable = (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.UNAUTHENTICATED)
            failed = error.code() in unreachable or http_status(details)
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
        if model.name not in self._reads_raw:
            infer = self._channel.unary_unary(
                path_of(INFER, self._address), response_deserializer=service_pb2.ModelInferResponse.FromString
            )
            trial = partial(
                infer.future, codec.encode_request(first, model), _TRIAL_TIMEOUT_S, self._metadata
            )
            call = persist(trial, lambda call: call.code() in (*_FAULTS, _Code.UNAVAILABLE))
            self._reads_raw[model.name] = not call.exception() and bool(call.result().raw_output_contents)
        return Encoding.BINARY if self._reads_raw[model.name] else Encoding.TYPED

    def _encode(self, request: InferRequest, model: ModelInfo, encoding: Encoding) -> bytes:
        return codec.encode_request(request, model, typed=encoding is Encoding.TYPED)

    def _twin(self) -> "TritonClient":
        return TritonClient(self.url, self._access, self._address.authority)

    def _call(self, method: str, timeout_s: float, **fields: object) -> Any:
        """Until the server has known a call, each package is tried."""
        request = getattr(service_pb2, f"{method}Request")(**fields).SerializeToString()
        read = getattr(service_pb2, f"{method}Response").FromString
        unknown: list[grpc.RpcError] = []
        for package in [self._address.package] if self._address.package else PACKAGES:
            address = replace(self._address, package=package)
            send = self._channel.unary_unary(path_of(method, address), response_deserializer=read)
            try:
                response = send(request, timeout=timeout_s, metadata=self._metadata)
            except grpc.RpcError as error:
                # A proxy may answer in any way for a path that it does not know.
                if error.code() != _Code.UNIMPLEMENTED and not (
                    unknown and http_status(error.details() or "")
                ):
                    raise
                unknown.append(error)
            else:
                self._address = address
                return response
        raise unknown[0]

    def _explain(self, error: Any) -> MigloadError:
        details = redact(error.details() or "", self._access)
        if error.code() in (_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED):
            return BadInput(f"{self.url} denied access: {details}. {token_advice(self.url)}")
        if status := http_status(details):
            return proxy_error(self.url, status)
        if error.code() == _Code.DEADLINE_EXCEEDED:
            return Unanswered(self.url)
        return diagnose(self._address, self._access, error.code().name, details)


def is_ready(url: str, name: str) -> bool:
    """Whether the Triton at `url` is ready, and has this name. Another server may have taken the port."""
    # A new channel each time, since a shared one backs off for a second after each refusal.
    with closing(TritonClient(url)) as client, suppress(grpc.RpcError):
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
        except grpc.RpcError as error:
            raise Refused(error.details()) from None
    outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {output.name: from_raw(raw, "FP32").reshape(output.shape) for output, raw in outputs}


def repeated(payload: bytes, times: int) -> bytes:
    """A request whose batch holds that of `payload` so many times, as Triton's batcher would join them."""
    request = service_pb2.ModelInferRequest.FromString(payload)
    for tensor in request.inputs:
        tensor.shape[0] *= times
    request.raw_input_contents[:] = [content * times for content in request.raw_input_contents]
    return bytes(request.SerializeToString())
