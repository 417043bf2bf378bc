"""`backend: "onnxruntime"` for the embedded Triton, which has no native one.

Triton's dynamic batcher hands over a list of requests. They are joined, run once, and split again.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

# What the native backend gives a model that can batch and whose configuration says nothing.
_DEFAULT_MAX_BATCH = 4
_CONV_SEARCHES = ("EXHAUSTIVE", "HEURISTIC", "DEFAULT")
_TYPE_NAMES = {"float": "FP32", "float16": "FP16", "double": "FP64", "bfloat16": "BF16"}


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(draft: Any) -> Any:
        config = draft.as_dict()
        declared = config["input"] and config["output"]
        if not (declared and all(map(_is_whole, _tensors(config)))):
            _complete(config, _open_session(config, on_gpu=False, optimise=False))
        # The native backend adds no batcher to a configuration that declares its inputs and outputs.
        if not declared and config["max_batch_size"] > 1 and "sequence_batching" not in config:
            draft.set_dynamic_batching()
        return draft

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        if config.get("batch_input") or any(tensor.get("allow_ragged_batch") for tensor in config["input"]):
            raise RuntimeError("ragged batches need the native backend: use the docker or local launcher")
        on_gpu = args["model_instance_kind"] == "GPU"
        self.session = _open_session(config, on_gpu=on_gpu)
        if on_gpu:
            _report_cpu_nodes(config["name"], self.session)
        _check_tensors(config, self.session)
        self.outputs = [tensor["name"] for tensor in config["output"]]

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{t.name(): _recoded(t.as_numpy(), bytes.decode) for t in r.inputs()} for r in requests]
        try:
            results = self._run(feeds)
        except Exception as error:
            failure = pb_utils.TritonError(f"ONNX Runtime: {error}")
            return [pb_utils.InferenceResponse(error=failure) for _ in requests]
        encoded = [[_recoded(array, str.encode) for array in arrays] for arrays in results]
        return [pb_utils.InferenceResponse(list(map(pb_utils.Tensor, self.outputs, e))) for e in encoded]

    def _run(self, feeds: list[dict[str, NDArray[Any]]]) -> list[list[NDArray[Any]]]:
        if len(feeds) == 1:
            return [self.session.run(self.outputs, feeds[0])]
        joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        arrays = self.session.run(self.outputs, joined)
        results, start = [], 0
        for feed in feeds:
            end = start + len(next(iter(feed.values())))
            results.append([array[start:end] for array in arrays])
            start = end
        if any(len(array) != start for array in arrays):
            raise ValueError("an output's first dimension is not the batch. Set max_batch_size to 0.")
        return results


def _open_session(config: dict[str, Any], *, on_gpu: bool, optimise: bool = True) -> Any:
    # Imported late: a complete configuration is checked in a stub of its own, which then needs none of it.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    asked = _parameter(config, "intra_op_thread_count")
    options.intra_op_num_threads = asked or (1 if on_gpu else len(os.sched_getaffinity(0)))
    # A spinning thread takes its core from Triton's own threads, and from other models on the slice.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", str(int(on_gpu)))
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError("this ONNX Runtime has no CUDA. Install migload's extra `gpu` in place of `cpu`.")
    tuning = {}
    if on_gpu:
        onnxruntime.preload_dlls()
        tuning["cudnn_conv_algo_search"] = _CONV_SEARCHES[_parameter(config, "cudnn_conv_algo_search")]
    session = onnxruntime.InferenceSession(_model_file(config), options, providers=[(provider, tuning)])
    if session.get_providers()[0] != provider:
        raise RuntimeError(
            "ONNX Runtime could not use the GPU and fell back to the CPU. Run `migload doctor`."
        )
    session.disable_fallback()
    return session


def _parameter(config: dict[str, Any], name: str) -> int:
    return int(config.get("parameters", {}).get(name, {}).get("string_value", 0))


def _report_cpu_nodes(model: str, session: Any) -> None:
    """migload reads this line in the server's log."""
    nodes = [
        (node.op_type, node.name)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == "CPUExecutionProvider"
        for node in part.get_nodes()
    ]
    print(f"\nmigload.cpu_nodes {json.dumps({'model': model, 'nodes': nodes})}", flush=True)


def _model_file(config: dict[str, Any]) -> str:
    # For a backend written in Python, Triton's "model dir" is the folder of the version.
    path = f"{pb_utils.get_model_dir()}/{config.get('default_model_filename') or 'model.onnx'}".encode()
    # In bytes, since the stub's Python takes file names for ASCII in any locale.
    return os.path.realpath(path + b"/model.onnx" * os.path.isdir(path)).decode()  # noqa: PTH112


def _tensors(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [*config["input"], *config["output"]]


def _is_whole(tensor: dict[str, Any]) -> bool:
    return bool(tensor["dims"]) and tensor["data_type"] != "TYPE_INVALID"


def _complete(config: dict[str, Any], session: Any) -> None:
    """Fill in what the configuration leaves out, from the graph."""
    graph = {"input": session.get_inputs(), "output": session.get_outputs()}
    can_batch = all(_dims(node)[:1] == [-1] for nodes in graph.values() for node in nodes)
    if can_batch and not config["max_batch_size"] and not any(t["dims"] for t in _tensors(config)):
        config["max_batch_size"] = _DEFAULT_MAX_BATCH
    for side, nodes in graph.items():
        found = {node.name: _describe(node, batched=config["max_batch_size"] > 0) for node in nodes}
        config[side] = [
            tensor if _is_whole(tensor) else tensor | found.get(tensor["name"], {}) for tensor in config[side]
        ] or list(found.values())


def _describe(node: Any, *, batched: bool) -> dict[str, Any]:
    dims = _dims(node)[batched:]
    shape: dict[str, Any] = {"dims": dims} if dims else {"dims": [1], "reshape": {"shape": []}}
    return {"name": node.name, "data_type": _data_type(node)} | shape


def _dims(node: Any) -> list[int]:
    return [dim if isinstance(dim, int) else -1 for dim in node.shape]


def _data_type(node: Any) -> str:
    element: str = node.type.removeprefix("tensor(").removesuffix(")")
    return f"TYPE_{_TYPE_NAMES.get(element, element.upper())}"


def _check_tensors(config: dict[str, Any], session: Any) -> None:
    """Fail at load time, as the native backend does, and not on every request."""
    graph = {
        "input": session.get_inputs() + session.get_overridable_initializers(),
        "output": session.get_outputs(),
    }
    for side, nodes in graph.items():
        by_name = {node.name: node for node in nodes}
        for tensor in config[side]:
            name = tensor["name"]
            if name not in by_name:
                raise RuntimeError(f"config.pbtxt has the {side} '{name}', but the model has {list(by_name)}")
            if (actual := _data_type(by_name[name])) != tensor["data_type"]:
                raise RuntimeError(
                    f"config.pbtxt has '{name}' as {tensor['data_type']}, the model as {actual}"
                )
            if config["max_batch_size"] > 1 and _dims(by_name[name])[:1] not in ([-1], []):
                raise RuntimeError(f"'{name}' has a fixed first dimension, so max_batch_size must be 0")


def _recoded(array: NDArray[Any], convert: Callable[[Any], Any]) -> NDArray[Any]:
    """Triton holds a string as bytes, and ONNX Runtime as text."""
    return np.vectorize(convert, otypes=[object])(array) if array.dtype == object else array
