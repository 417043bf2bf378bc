"""The shape of each input: as the scenario gives it, as it is generated, and once it is padded."""

from dataclasses import replace

from migload.common.errors import BadInput, did_you_mean
from migload.load.inputs.advice import UNDECLARED_LINES, lines_to_add, shape_flag
from migload.load.inputs.model_info import ModelInfo, TensorInfo
from migload.load.inputs.padding import bucket, resized
from migload.load.inputs.samples import Shapes
from migload.load.inputs.tensors import Tensor, raw_size
from migload.scenario.data import DataKind, data_kind
from migload.scenario.workload import Workload

MAX_REQUEST_BYTES = 256 << 20


def check_shapes(workload: Workload, model: ModelInfo) -> None:
    for name, spec in workload.inputs.items():
        if name not in model.inputs:
            raise BadInput(
                f"Model '{model.name}' has no input '{name}'.{did_you_mean(name, model.inputs)} "
                f"These lines fit it:\n{lines_to_add(workload, model)}"
            )
        if spec.shape is not None and not model.inputs[name].fits(spec.shape):
            raise BadInput(
                f"The shape {list(spec.shape)} does not fit input '{name}' of '{model.name}', which is "
                f"{list(model.inputs[name].dims)} without the batch dimension. "
                f"These lines fit it:\n{lines_to_add(workload, model)}"
            )
    infos = model.inputs.values()
    own_batch = all(info.leads_with_batch for info in infos) and not workload.data
    limit = model.max_batch or (workload.batch if own_batch or any(info.batched for info in infos) else 1)
    if workload.batch > limit:
        raise BadInput(
            f"Model '{model.name}' takes batches of at most {limit}. Lower the workload's 'batch'."
        )
    if workload.length and not any(-1 in _own_shape(info, workload) for info in infos):
        raise BadInput(
            f"'length' has no open dimension to fill in '{workload.name}'. Put -1 in an input's shape."
        )


def given_shapes(workload: Workload) -> Shapes:
    return {name: spec.shape for name, spec in workload.inputs.items() if spec.shape is not None}


def shape_of(
    info: TensorInfo, workload: Workload, model: ModelInfo, real: Shapes, length: int | None
) -> tuple[int, ...]:
    """Open sizes come from a like input (a mask follows its tokens), or `length`, or the export's hint."""
    shape = _own_shape(info, workload)
    settled = given_shapes(workload) | real
    if -1 in shape and info.name not in settled:
        shape = next(
            (known for name, known in settled.items() if model.inputs[name].dims == info.dims), shape
        )
    if -1 in shape and length:
        shape = tuple(length if size == -1 else size for size in shape)
    if -1 in shape and info.usual_shape and info.fits(info.usual_shape):
        shape = info.usual_shape
    if -1 in shape:
        raise BadInput(
            f"Input '{info.name}' of '{model.name}' has the open shape {list(info.dims)}, and its size sets "
            f"the cost of a request. With no scenario file, pass {shape_flag(workload, model)}, and with "
            f"one, add these lines to the workload. Put in your own sizes:\n{lines_to_add(workload, model)}"
        )
    _check_size(info, shape, workload)
    return shape


def can_pad(workload: Workload, model: ModelInfo) -> bool:
    is_images = data_kind(workload.data, workload.column) is DataKind.IMAGES
    return not is_images and any(map(_open_axes, model.inputs.values()))


def sequence_length(tensors: dict[str, Tensor], model: ModelInfo) -> int:
    """The longest size along a dimension that varies."""
    return max((t.shape[axis] for n, t in tensors.items() for axis in _open_axes(model.inputs[n])), default=0)


def padded(
    tensors: dict[str, Tensor], workload: Workload, model: ModelInfo, longest: int
) -> dict[str, Tensor]:
    """With zeros, to the bucket of `longest`. A shorter dimension, like a decoder's, is another sequence."""
    if not any(_open_axes(model.inputs[name]) for name in tensors):
        raise BadInput(f"'{model.name}' has no input of varying length to pad. Remove 'pad'.")
    length, size, result = sequence_length(tensors, model), bucket(longest, workload.pad), {}
    for name, tensor in tensors.items():
        axes = [axis for axis in _open_axes(model.inputs[name]) if tensor.shape[axis] == length]
        shape = tuple(size if axis in axes else own for axis, own in enumerate(tensor.shape))
        _check_size(model.inputs[name], shape, workload)
        for axis in axes:
            tensor = resized(tensor, axis, size)
        result[name] = tensor
    return result


def _open_axes(info: TensorInfo) -> list[int]:
    axes = [axis for axis, size in enumerate(info.dims) if size == -1]
    return [] if info.datatype == "BYTES" else axes[info.leads_with_batch :]


def _own_shape(info: TensorInfo, workload: Workload) -> tuple[int, ...]:
    spec = workload.inputs.get(info.name)
    if spec and spec.shape is not None:
        return spec.shape
    return (workload.batch, *info.dims[1:]) if info.leads_with_batch else info.dims


def _check_size(info: TensorInfo, shape: tuple[int, ...], workload: Workload) -> None:
    if raw_size(shape, info.datatype) * (workload.batch if info.batched else 1) > MAX_REQUEST_BYTES:
        raise BadInput(
            f"Input '{info.name}' of shape {list(shape)} is over the limit of 256 MiB. Make it smaller."
        )


def with_given_inputs(workload: Workload, model: ModelInfo) -> ModelInfo:
    """The model as this workload calls it. One that declares no inputs takes the scenario's."""
    if model.inputs or model.has_config:
        for name, spec in workload.inputs.items():
            info = model.inputs.get(name)
            if info and spec.datatype not in (None, info.datatype):
                raise BadInput(
                    f"'{model.name}' says that its input '{name}' is {info.datatype}, and the scenario says "
                    f"{spec.datatype}. Remove 'datatype'."
                )
            if info and spec.batched not in (None, info.batched):
                raise BadInput(
                    f"'{model.name}' declares its input '{name}', and so whether that has a batch. "
                    "Remove 'batched'."
                )
        return model
    inputs = {
        name: TensorInfo(name, spec.datatype, spec.shape, batched=spec.batched is not False)
        for name, spec in workload.inputs.items()
        if spec.datatype and spec.shape is not None
    }
    if not inputs or len(inputs) < len(workload.inputs):
        raise BadInput(
            f"'{model.name}' does not declare its inputs, so the scenario must give the name, 'datatype' and "
            f"'shape' of each. Add lines like these to the workload:\n{UNDECLARED_LINES}"
        )
    return replace(model, inputs=inputs)
