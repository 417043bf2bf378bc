"""`config.pbtxt`, read and written through Triton's own protobuf classes."""

import re
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from migload.common.errors import BadInput, did_you_mean
from migload.common.text import read_text

CONFIG_FILE = "config.pbtxt"
MAX_CONFIG_BYTES = 4 << 20
ONNX_BACKEND = "onnxruntime"
# An export records each input's usual shape and values under these, followed by its name.
SHAPE_PARAMETER = "migload.shape."
RANGE_PARAMETER = "migload.range."

# tritonclient ships its generated classes without types.
pb: Any = model_config_pb2
ModelConfig: TypeAlias = Any

_BACKEND_OF_SUFFIX = {
    ".onnx": ONNX_BACKEND,
    ".py": "python",
    ".plan": "tensorrt",
    ".pt": "pytorch",
    ".xml": "openvino",
    ".savedmodel": "tensorflow",
}


def read_config(path: Path) -> ModelConfig:
    text = read_text(path, MAX_CONFIG_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return text_format.Parse(text, pb.ModelConfig())
    except text_format.ParseError as error:
        raise BadInput(_explain(path, text, error)) from error
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply for a Triton model config. Check the file.") from None


def format_config(config: ModelConfig) -> str:
    return str(text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True))


def backend_of(config: ModelConfig, folder: Path) -> str:
    """The backend that Triton will choose, or `ensemble`. Empty if nothing tells."""
    # A platform starts with its backend, as tensorrt_plan does.
    if named := config.backend or config.platform.partition("_")[0]:
        return str(named)
    files = [Path(config.default_model_filename), *sorted(folder.glob("[0-9]*/model.*"))]
    return next((_BACKEND_OF_SUFFIX[file.suffix] for file in files if file.suffix in _BACKEND_OF_SUFFIX), "")


def _explain(path: Path, text: str, error: text_format.ParseError) -> str:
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
