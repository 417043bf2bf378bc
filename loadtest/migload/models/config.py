"""`config.pbtxt`, read and written through Triton's own protobuf classes."""

import copy
import re
from pathlib import Path
from typing import Any, TypeAlias

from migload.common.errors import BadInput, did_you_mean
from migload.common.text import read_text
from migload.models.protobufs import model_config_pb2
from migload.models.signature import Signature, Tensor

CONFIG_FILE = "config.pbtxt"
MAX_CONFIG_BYTES = 4 << 20
ONNX_BACKEND = "onnxruntime"
# An export records each input's usual shape and values under these, followed by its name.
SHAPE_PARAMETER = "migload.shape."
RANGE_PARAMETER = "migload.range."

pb = model_config_pb2
ModelConfig: TypeAlias = Any

_BACKEND_OF_SUFFIX = {
    ".onnx": ONNX_BACKEND,
    ".py": "python",
    ".plan": "tensorrt",
    ".pt": "pytorch",
    ".xml": "openvino",
    ".savedmodel": "tensorflow",
}

DEFAULT_MAX_BATCH = 8

_TYPE_NAMES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}
_TYPE_NAMES |= {"float": "FP32", "double": "FP64"}


def read_config(path: Path) -> ModelConfig:
    from google.protobuf import text_format

    text = read_text(path, MAX_CONFIG_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return text_format.Parse(text, pb.ModelConfig())
    except text_format.ParseError as error:
        raise BadInput(_explain(path, text, error)) from error
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply for a Triton model config. Check the file.") from None


def format_config(config: ModelConfig) -> str:
    from google.protobuf import text_format

    return str(text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True))


def backend_of(config: ModelConfig, folder: Path) -> str:
    """The backend that Triton will choose, or `ensemble`. Empty if nothing tells."""
    # A platform starts with its backend, as tensorrt_plan does.
    if named := config.backend or config.platform.partition("_")[0]:
        return str(named)
    files = [Path(config.default_model_filename), *sorted(folder.glob("[0-9]*/model.*"))]
    return next((_BACKEND_OF_SUFFIX[file.suffix] for file in files if file.suffix in _BACKEND_OF_SUFFIX), "")


def _explain(path: Path, text: str, error: Any) -> str:
    line = error.GetLine()
    place = f"{path}, line {line}" if line else str(path)
    if line and (blank := re.search(r"\$\{\w+\}", "".join(text.split("\n")[line - 1 : line]))):
        return f"{place}: {blank[0]} is a template's placeholder. Fill it in."
    cause = re.sub(r"^\d+(:\d+)? : ('.*?': )?", "", str(error))[:300].rstrip(".")
    if unknown := re.search(r'"inference\.ModelConfig" has no field named "(\w+)"', cause):
        fields = [field.name for field in pb.ModelConfig.DESCRIPTOR.fields]
        return f"{place}: unknown field '{unknown[1]}'.{did_you_mean(unknown[1], fields)}"
    return f"{place}: {cause}. See Triton's model configuration guide."


def ensemble_members(config: ModelConfig) -> list[str]:
    return list(dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step))


def cannot_batch(config: ModelConfig) -> bool:
    """A configuration with no dimensions leaves the question to the backend."""
    return not config.max_batch_size and any(tensor.dims for tensor in config.input)


def exported_config(
    name: str,
    signature: Signature,
    max_batch: int | None,
    queue_delay_s: float | None,
    existing: ModelConfig | None,
) -> ModelConfig:
    """The graph sets the tensors. All else in an `existing` configuration stays, unless it is given."""
    config = pb.ModelConfig(name=name) if existing is None else copy.deepcopy(existing)
    config.backend = ONNX_BACKEND
    config.ClearField("default_model_filename")
    is_batched = signature.is_batched
    for side, tensors in (("input", signature.inputs), ("output", signature.outputs)):
        config.ClearField(side)
        for tensor in tensors:
            getattr(config, side).add(**_declared(tensor, is_batched))
    _note_inputs(config, signature)
    if not is_batched:
        if (max_batch or 1) > 1 or queue_delay_s:
            raise BadInput(
                f"Model '{name}' cannot batch, since not every input and output starts with a batch "
                "dimension. Remove 'max_batch' and 'queue_delay', or give it one."
            )
        config.max_batch_size = 0
        config.ClearField("dynamic_batching")
        return config
    config.max_batch_size = max_batch or config.max_batch_size or DEFAULT_MAX_BATCH
    if not config.HasField("sequence_batching"):
        config.dynamic_batching.SetInParent()
        if queue_delay_s is not None:
            config.dynamic_batching.max_queue_delay_microseconds = round(queue_delay_s * 1e6)
    return config


def data_type(name: str) -> str:
    """Triton's name for one of NumPy's or ONNX's."""
    return f"TYPE_{_TYPE_NAMES.get(name, name.upper())}"


def _declared(tensor: Tensor, is_batched: bool) -> dict[str, Any]:
    dims = [dim if isinstance(dim, int) else -1 for dim in tensor.dims[is_batched:]]
    # Triton has no empty `dims`: a scalar is declared as one element, and reshaped.
    shape: dict[str, Any] = {"dims": dims} if dims else {"dims": [1], "reshape": {"shape": []}}
    return {"name": tensor.name, "data_type": data_type(tensor.dtype)} | shape


def _note_inputs(config: ModelConfig, signature: Signature) -> None:
    """Tell the load generator which shapes and values suit the model. Backends pass over such parameters."""
    for key in [key for key in config.parameters if key.startswith((SHAPE_PARAMETER, RANGE_PARAMETER))]:
        del config.parameters[key]
    for tensor, declared in zip(signature.inputs, config.input, strict=True):
        if -1 in declared.dims:
            shape = tensor.shape(1)[signature.is_batched :]
            config.parameters[SHAPE_PARAMETER + tensor.name].string_value = ",".join(map(str, shape))
        if safe := tensor.safe_range:
            config.parameters[RANGE_PARAMETER + tensor.name].string_value = f"{safe[0]},{safe[1]}"
