"""Inference requests and responses, to and from their protobuf messages."""

from typing import Any

from google.protobuf.message import DecodeError

from migload.common.errors import BadInput
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.tensors import Tensor, converted, from_raw, to_raw
from migload.load.protocols.kserve.requests import InferRequest
from migload.load.protocols.kserve.wire import Parameters, step_parameters
from migload.load.protocols.transport import SequenceStep
from migload.models.protobufs import service_pb2

# The field of `InferTensorContents` for each type. FP16 and BF16 have none.
_TYPED_FIELDS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{kind: f"{kind.lower()}_contents" for kind in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def encode_request(request: InferRequest, model: ModelInfo, *, typed: bool = False) -> bytes:
    """`typed` puts the values in each input's `contents`, in place of `raw_input_contents`."""
    message = service_pb2.ModelInferRequest(model_name=request.model, model_version=request.version)
    _set(message, request.parameters)
    if model.decoupled:
        # Without this, nothing marks a request's last response.
        _set(message, {"triton_enable_empty_final_response": True})
    for given in request.inputs:
        entry = message.inputs.add(name=given.name, datatype=given.datatype, shape=given.shape)
        _set(entry, given.parameters)
        if given.tensor is None:
            continue
        if not typed:
            message.raw_input_contents.append(to_raw(given.tensor, given.datatype))
        elif field := _TYPED_FIELDS.get(given.datatype):
            getattr(entry.contents, field).extend(given.tensor.ravel().tolist())
        else:
            raise BadInput(f"gRPC carries {given.datatype} only as raw bytes. Remove `binary: false`.")
    for name, parameters in request.outputs.items():
        _set(message.outputs.add(name=name), parameters)
    return bytes(message.SerializeToString(deterministic=True))


def can_be_typed(request: InferRequest) -> bool:
    return all(given.datatype in _TYPED_FIELDS for given in request.inputs)


def encode_fields(step: SequenceStep | None, request_id: str = "") -> bytes:
    """Fields to append to an encoded request. Serialised protobuf messages merge when they are joined."""
    request = service_pb2.ModelInferRequest(id=request_id)
    if step:
        _set(request, step_parameters(step))
    return bytes(request.SerializeToString())


def decode_outputs(message: bytes) -> dict[str, Tensor]:
    try:
        response = service_pb2.ModelInferResponse.FromString(message)
        if not response.raw_output_contents:
            return {
                output.name: converted(
                    list(getattr(output.contents, _TYPED_FIELDS[output.datatype])), output.datatype
                )
                for output in response.outputs
            }
        pairs = zip(response.outputs, response.raw_output_contents, strict=True)
        return {output.name: from_raw(raw, output.datatype) for output, raw in pairs}
    except (DecodeError, KeyError) as error:
        raise ValueError(error) from error


def _set(message: Any, parameters: Parameters) -> None:
    for key, value in parameters.items():
        setattr(message.parameters[key], _PARAMETER_FIELDS[type(value)], value)
