"""What a model repository holds, and which of its models this machine can serve. No server is started."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from migload.common.errors import BadInput, CannotMeasure
from migload.common.text import read_text
from migload.common.wording import listing
from migload.gpu.nvml import why_no_gpu
from migload.load.inputs.model_info import ModelInfo
from migload.load.protocols.kserve.client import model_info, with_members
from migload.models.config import (
    CONFIG_FILE,
    ONNX_BACKEND,
    ModelConfig,
    data_type,
    format_config,
    pb,
    read_config,
)
from migload.models.entries import Entry, has_versions, read_entries
from migload.scenario.servers import ServerSpec
from migload.scenario.sources import BUILTINS
from migload.serving.launchers import EMBEDDED_BACKENDS, choose_launcher

# NVIDIA's usual image lacks these.
_IN_OTHER_IMAGES = ("vllm", "tensorrtllm")
_TYPES = pb.ModelInput.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number


@dataclass(frozen=True)
class FoundModel:
    info: ModelInfo
    """It has no inputs if only the loaded model can tell them."""
    about: str
    exported: bool = False
    """It is a built-in model whose weights are still to be exported."""
    obstacle: str | None = None
    """Why this machine cannot serve it as it is."""
    needs_image: bool = False


@dataclass
class RepositoryContents:
    models: dict[str, FoundModel] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each other file or folder."""


def survey(repository: Path) -> RepositoryContents:
    if not repository.is_dir():
        raise BadInput(f"There is no folder {repository}. Give the one that holds a folder for each model.")
    if (repository / CONFIG_FILE).exists() or any(repository.glob("[0-9]*/model.*")):
        raise BadInput(f"{repository} is one model. Give the folder above it: {repository.resolve().parent}")
    result = RepositoryContents()
    for path in sorted(repository.glob("[!.]*")):
        try:
            result.models[path.name] = _examine(path)
        except BadInput as error:
            result.left_out[path.name] = str(error)
    for name, found in list(result.models.items()):
        for member in found.info.members:
            if result.models.pop(member, None):
                result.left_out[member] = f"It is a step of the ensemble '{name}', and gets its requests."
    return result


def _examine(path: Path) -> FoundModel:
    if not path.is_dir():
        move = f" To serve it, move it to {path.with_suffix('') / '1' / 'model.onnx'}."
        raise BadInput("It is not a model's folder." + move * (path.suffix == ".onnx"))
    if config := _awaiting_export(path):
        built_in = "built in, and exported at the first run"
        return FoundModel(_described(path.name, config, None), built_in, exported=True)
    entries = read_entries(path.parent, [path.name])
    info, *members = (_described(e.name, e.config, _graph(e)) for e in entries.values())
    info, entry = with_members(info, members), entries[path.name]
    versions = [str(version) for version in _versions(entry)]
    about = [
        f"an ensemble of {listing(info.members)}" if info.members else entry.backend,
        f"version {versions[-1]}" if len(list(path.glob("[0-9]*/"))) > 1 else "",
        f"no {CONFIG_FILE}" * (not (path / CONFIG_FILE).exists()),
        "stateful" * info.stateful,
        "decoupled" * info.decoupled,
    ]
    backends = {name: each.backend for name, each in entries.items()}
    needs_image = not set(backends.values()) <= set(EMBEDDED_BACKENDS)
    return FoundModel(info, ", ".join(filter(None, about)), False, _obstacle(backends), needs_image)


def _awaiting_export(folder: Path) -> ModelConfig | None:
    """A config that migload wrote. An export would replace the tensors of one that the user wrote."""
    if folder.name not in BUILTINS or has_versions(folder) or not (path := folder / CONFIG_FILE).exists():
        return None
    config = read_config(path)
    return config if read_text(path) == format_config(config) else None


def _versions(entry: Entry) -> list[int]:
    """Those that Triton loads. A request that names none gets the last."""
    assert entry.folder
    there = sorted(int(path.name) for path in entry.folder.glob("[0-9]*/") if path.name.isdecimal())
    policy = entry.config.version_policy
    if policy.HasField("specific"):
        return sorted(policy.specific.versions)
    return there if policy.HasField("all") else there[-(policy.latest.num_versions or 1) :]


def _graph(entry: Entry) -> Any:
    """The session of an ONNX model, where ONNX Runtime is installed."""
    assert entry.folder
    if entry.backend != ONNX_BACKEND or not find_spec("onnxruntime"):
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = None
    for version in _versions(entry):
        path = entry.folder / str(version) / (entry.config.default_model_filename or "model.onnx")
        if not path.exists():
            raise BadInput(
                f"{path} is missing, and Triton would load that version. Add it, or set 'version_policy'."
            )
        try:
            file = path / "model.onnx" if path.is_dir() else path
            session = onnxruntime.InferenceSession(file.resolve(), options, ["CPUExecutionProvider"])
        except Exception as error:
            cause = str(error).strip().rpartition("failed:")[2][:300].rstrip(".")
            raise BadInput(
                f"ONNX Runtime cannot load {path}: {cause}. Fetch it again, as with `git lfs pull`, "
                "or export it anew."
            ) from None
    return session


def _described(name: str, config: ModelConfig, graph: Any) -> ModelInfo:
    """As its server will describe it, having completed the config from the graph."""
    nodes = {node.name: node for node in graph.get_inputs()} if graph else {}
    if nodes and not config.max_batch_size and not any(t.dims for t in (*config.input, *config.output)):
        firsts = [node.shape[:1] or [1] for node in (*nodes.values(), *graph.get_outputs())]
        config.max_batch_size = int(not any(isinstance(first, int) for (first,) in firsts))
    scalars = [name for name, node in nodes.items() if not node.shape]
    if scalars and not any(declared.dims for declared in config.input):
        raise BadInput(
            f"Its input '{scalars[0]}' has no dimension, and Triton needs one. Export it with one."
        )
    batch = [-1] * bool(config.max_batch_size)

    def tensor(declared: Any) -> SimpleNamespace:
        dims, kind = list(declared.dims), _TYPES[declared.data_type].name
        if (node := nodes.get(declared.name)) and not (dims and declared.data_type):
            dims = [dim if isinstance(dim, int) else -1 for dim in node.shape[len(batch) :]] or [1]
            kind = data_type(node.type.removeprefix("tensor(").removesuffix(")"))
        datatype = kind.removeprefix("TYPE_").replace("STRING", "BYTES")
        return SimpleNamespace(name=declared.name, datatype=datatype, shape=batch + dims)

    inputs = list(map(tensor, config.input or [pb.ModelInput(name=name) for name in nodes]))
    info = model_info(SimpleNamespace(name=name, inputs=inputs, outputs=[]), config)
    whole = all(each.dims and each.datatype != "INVALID" for each in info.inputs.values())
    return info if whole else replace(info, inputs={})


def _obstacle(backends: dict[str, str]) -> str | None:
    no_gpu = why_no_gpu()
    for name, backend in backends.items():
        if backend in _IN_OTHER_IMAGES:
            return f"'{name}' needs Triton's {backend} backend. Give 'server' an 'image' that has it."
        if backend == "tensorrt" and no_gpu:
            return f"'{name}' is a TensorRT engine, which needs a GPU. {no_gpu}"
    try:
        choose_launcher(ServerSpec(), backends.values(), on_gpu=not no_gpu).check(backends)
    except CannotMeasure as error:
        return str(error)
    return None
