"""The calls over REST that are not load. Their JSON is read into gRPC's messages, whose fields it has."""

from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import orjson
from google.protobuf import json_format

from migload.common.errors import BadInput, CannotMeasure, MigloadError
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.payloads import PayloadPool
from migload.load.inputs.understood import Encoding
from migload.load.protocols.base import NoSuchModel, Refused
from migload.load.protocols.http import codec
from migload.load.protocols.http.transport import model_path
from migload.load.protocols.http1.client import HttpCaller, HttpReply
from migload.load.protocols.http1.wire import HttpSite, framed
from migload.load.protocols.kserve.client import (
    TIMEOUT_S,
    BadCall,
    Declined,
    KServeClient,
    NoSuchCall,
    lone_step,
)
from migload.load.protocols.kserve.regions import Region
from migload.load.protocols.kserve.requests import InferRequest
from migload.load.protocols.kserve.wire import is_shed
from migload.models.protobufs import service_pb2
from migload.scenario.workload import Workload

_REGION = "/v2/systemsharedmemory/region/{name}"
# For each call: whether it is a POST, and its path.
_ROUTES = {
    "ServerMetadata": (False, "/v2"),
    "RepositoryIndex": (True, "/v2/repository/index"),
    "ModelMetadata": (False, "{model}"),
    "ModelConfig": (False, "{model}/config"),
    "ModelStatistics": (False, "/v2/models/stats"),
    "SystemSharedMemoryStatus": (False, "/v2/systemsharedmemory/status"),
    "SystemSharedMemoryRegister": (True, f"{_REGION}/register"),
    "SystemSharedMemoryUnregister": (True, f"{_REGION}/unregister"),
}
_NO_ROUTE = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_BINARY = "binary_tensor_data"


class RestClient(KServeClient):
    def __init__(self, site: HttpSite) -> None:
        self.url, self._site, self._caller = site.url, site, HttpCaller(site)

    def call(self, method: str, timeout_s: float = TIMEOUT_S, **fields: Any) -> Any:
        (posts, route), name = _ROUTES[method], fields.pop("name", "")
        path = self._site.path + route.format(name=name, model=model_path(name, fields.pop("version", "")))
        if posts:
            reply = self._caller.post(path, framed(orjson.dumps(fields) if fields else b""), timeout_s)
        else:
            reply = self._caller.get(path, timeout_s)
        self._caller.check_reached(reply)
        if not reply.ok:
            missing = reply.status in _NO_ROUTE and method != "ModelMetadata"
            raise (NoSuchCall if missing else Declined if reply.status >= 500 else BadCall)(
                self._caller.said(reply)
            )
        try:
            response = getattr(service_pb2, f"{method}Response")()
            content = _as_message(method, orjson.loads(reply.body or b"{}"))
            return json_format.ParseDict(content, response, ignore_unknown_fields=True)
        except (ValueError, TypeError, LookupError, json_format.ParseError):
            if method != "ModelMetadata":
                raise NoSuchCall(f"its answer to {path} is not KServe's") from None
            raise self._not_kserve(f"its answer to {path} is no model's metadata") from None

    def ready_models(self) -> list[str]:
        """KServe's own server has no repository index, and lists its models elsewhere."""
        with suppress(MigloadError, TypeError, LookupError):
            return super().ready_models() or [
                str(name) for name in self._caller.get(f"{self._site.path}/v2/models").json()["models"]
            ]
        return []

    def model(self, name: str, version: str = "") -> ModelInfo:
        try:
            return super().model(name, version)
        except NoSuchModel:
            if self.about is None and not self.ready_models():
                raise self._not_kserve(f"it answers neither /v2 nor {model_path(name, version)}") from None
            raise

    def build_pool(
        self, workload: Workload, model: ModelInfo, seed: int, region: Region | None = None
    ) -> PayloadPool:
        if model.decoupled or workload.stream:
            why = f"'{model.name}' is decoupled" if model.decoupled else f"'{workload.name}' has 'stream'"
            raise BadInput(f"{why}, and KServe's REST API has no streams. Use the server's gRPC port.")
        pool = super().build_pool(workload, model, seed, region)
        return replace(pool, settings={"path": f"{model_path(workload.model, workload.version)}/infer"})

    def probe(self, workload: Workload, model: ModelInfo, payload: bytes, timeout_s: float) -> None:
        path = f"{self._site.path}{model_path(workload.model, workload.version)}/infer"
        body = codec.with_step(payload, lone_step(model)) if model.stateful else payload
        reply = self._caller.post(path, body, timeout_s)
        if reply.ok:
            self._check_answer(reply)
        elif reply.status != HTTPStatus.TOO_MANY_REQUESTS and not is_shed(said := self._caller.said(reply)):
            self._caller.check_reached(reply)
            if codec.JSON_LENGTH.encode() in payload[:100] and not self.has(_BINARY):
                said += ". It does not offer binary tensors, so give the workload `binary: false`"
            raise Refused(said)

    def _check_answer(self, reply: HttpReply) -> None:
        """The load is judged by its statuses, so a 200 must mean an answer."""
        try:
            codec.listed_outputs(codec.whole_response(reply.headers, reply.body))
        except ValueError:
            raise Refused(f"{self._caller.said(reply)}. That answer has no outputs.") from None

    def _choose_encoding(self, workload: Workload, model: ModelInfo, first: InferRequest) -> Encoding:
        binary = self.has(_BINARY) if workload.binary is None else workload.binary
        return Encoding.BINARY if binary else Encoding.JSON

    def _encode(self, request: InferRequest, model: ModelInfo, encoding: Encoding) -> bytes:
        return codec.encode_request(request, binary=encoding is Encoding.BINARY, stateful=model.stateful)

    def _twin(self) -> "RestClient":
        return RestClient(self._site)

    def _not_kserve(self, sign: str) -> CannotMeasure:
        return CannotMeasure(
            f"{self.url} speaks HTTP, but not KServe v2: {sign}. Check the port and the path. If an ingress "
            "routes by host name, give the endpoint that name as its 'authority'. For an OpenAI-compatible "
            "server, use `protocol: openai`."
        )


def _as_message(method: str, content: Any) -> Any:
    """REST leaves out the outermost field of some responses."""
    if method == "SystemSharedMemoryStatus":
        return {"regions": {region["name"]: {} for region in content}}
    field = {"ModelConfig": "config", "RepositoryIndex": "models"}.get(method)
    return {field: content} if field else {**content}
