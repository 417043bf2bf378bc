"""Lines for users to paste into a workload whose requests cannot be built, or are refused."""

import json
import shlex

from migload.load.inputs.generated import implied_value
from migload.load.inputs.model_info import ModelInfo, TensorInfo
from migload.load.inputs.understood import InputsUnderstood
from migload.scenario.workload import Workload

UNDECLARED_LINES = """\
    inputs:
      input-0: {datatype: FP32, shape: [4]}    # a sample's shape; the request's is [batch, 4]"""

_GUESSED_SIZE = 128


def wanted_inputs(workload: Workload, model: ModelInfo) -> list[TensorInfo]:
    """Optional inputs are sent only where the user names them, or where there are no others."""
    named = [info for info in model.inputs.values() if not info.optional or info.name in workload.inputs]
    return named if named or workload.data else list(model.inputs.values())


def lines_to_add(workload: Workload, model: ModelInfo) -> str:
    """The `inputs:` block that would settle a workload's requests, with a guess for each open size."""
    lines = ["    inputs:"]
    for info in wanted_inputs(workload, model):
        is_random = "INT" in info.datatype and implied_value(info) is None
        values = f", range: {list(info.usual_range or (0, 100))}" * is_random
        keys = f"{_declaration(info, workload)}shape: {_guess(info, workload)}{values}"
        lines.append(f"      {_key(info.name)}: {{{keys}}}    # {info.datatype} {list(info.dims)}")
    return "\n".join(lines)


def shape_flag(workload: Workload, model: ModelInfo) -> str:
    """The same guesses, as `--shape`."""
    shapes = [
        f"{info.name}:{','.join(map(str, _guess(info, workload)))}"
        for info in wanted_inputs(workload, model)
        if -1 in info.dims
    ]
    return f"--shape {shlex.quote(' '.join(shapes))}"


def after_refusal(workload: Workload, model: ModelInfo, sent: InputsUnderstood | None) -> str:
    """What else to send, when a server has refused these requests."""
    if sent is None:
        return "Change the workload to suit the model."
    lines = ["It held:", *sent.lines()]
    if sent.samples is not None:
        lines.append("Check that these are what the model takes. 'pad' sets a length, and cuts to it.")
        return "\n".join(lines)
    lines += [
        "Give the model values that it accepts, with one of these in the workload:",
        "    data: samples    # a .txt, .csv, .jsonl or .npz file, or a folder with a file for each",
        "    inputs:",
    ]
    for tensor in sent.tensors:
        info = model.inputs[tensor.name]
        declaration = _declaration(info, workload)
        shape = f"shape: {tensor.largest[info.batched :]}, " if declaration or -1 in info.dims else ""
        if info.datatype == "BYTES":
            values = 'file: samples}    # or one text, as {value: "Once upon a time"}'
        elif (implied := implied_value(info)) is not None:
            values = f"value: {implied}}}"
        else:
            others = "{range: [0, 2]}" if "INT" in info.datatype else "{range: [-1, 1]}"
            values = (
                f"value: 1}}    # or {others}, or {{file: samples.npy}}{', or other sizes' * bool(shape)}"
            )
        lines.append(f"      {_key(info.name)}: {{{declaration}{shape}{values}")
    return "\n".join(lines)


def _declaration(info: TensorInfo, workload: Workload) -> str:
    """The keys that stand in for metadata that the server lacks, and that pasted lines must keep."""
    if not ((spec := workload.inputs.get(info.name)) and spec.datatype):
        return ""
    return f"datatype: {info.datatype}, " + "batched: false, " * (spec.batched is False)


def _guess(info: TensorInfo, workload: Workload) -> list[int]:
    guess = 1 if info.datatype == "BYTES" else _GUESSED_SIZE
    shape = [guess if size == -1 else size for size in info.usual_shape or info.dims]
    return [workload.batch, *shape[1:]] if info.leads_with_batch else shape


def _key(name: str) -> str:
    return name if name.isidentifier() else json.dumps(name)
