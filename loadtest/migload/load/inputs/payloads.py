"""A workload's pool of distinct requests, serialised before the clock starts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from migload.common.errors import BadInput
from migload.load.inputs.advice import wanted_inputs
from migload.load.inputs.generated import (
    USUAL_POOL,
    describe_values,
    draw_lengths,
    generate,
    implied_value,
)
from migload.load.inputs.model_info import ModelInfo, TensorInfo
from migload.load.inputs.own_data import OwnData, read_own_data
from migload.load.inputs.padding import cut_warnings
from migload.load.inputs.samples import Sample, Shapes, read_input
from migload.load.inputs.shapes import check_shapes, given_shapes, padded, sequence_length, shape_of
from migload.load.inputs.tensors import Tensor, raw_size, to_raw
from migload.load.inputs.understood import InputsUnderstood
from migload.load.job import ExpectedOutputs, SessionPlan
from migload.load.schedules.schedule import stream_seed
from migload.scenario.workload import InputSpec, Workload

MAX_POOL_BYTES = 1 << 30

_USUAL_POOL_BYTES = 16 << 20

Encoder = Callable[[Workload, ModelInfo, dict[str, Tensor]], bytes]


@dataclass(frozen=True)
class PayloadPool:
    requests: list[bytes]
    expected: list[ExpectedOutputs]
    """For `check`: the outputs for each request."""
    sequence_lengths: list[int]
    """Where the data holds whole sequences, their lengths. The requests are their steps, in order."""
    understood: InputsUnderstood | None = None
    warnings: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    by_row: bool = False
    sessions: SessionPlan | None = None
    """These three go into the workload's `FlowPlan`."""


def build_pool(workload: Workload, model: ModelInfo, seed: int, encode: Encoder) -> PayloadPool:
    check_shapes(workload, model)
    rng = np.random.default_rng(stream_seed(seed, workload.name, "payloads"))
    data = read_own_data(workload, model, rng)
    samples = [sample for sequence in data.sequences for sample in sequence]
    named = {name: spec.file for name, spec in workload.inputs.items() if spec.file}
    files = {
        name: read_input(path, model.inputs[name], given_shapes(workload)) for name, path in named.items()
    }
    real_count = max([len(samples), *map(len, files.values())])
    own_count = len(samples) // workload.batch if data.processed else real_count
    count = workload.payloads or own_count or _usual_count(workload, model)
    lengths = draw_lengths(workload.length, count, rng) if workload.length else [None] * count

    requests: list[bytes] = []
    expected: list[ExpectedOutputs] = []
    shapes: list[Shapes] = []
    unpadded: list[int] = []
    pool_bytes = 0
    for index, length in enumerate(lengths):
        places = range(index * workload.batch, (index + 1) * workload.batch)
        batch = [samples[place % len(samples)] if samples else Sample({}) for place in places]
        rows = [
            _completed(
                sample.inputs | {name: tensors[place % len(tensors)] for name, tensors in files.items()},
                workload,
                model,
                length,
                rng,
            )
            for place, sample in zip(places, batch, strict=True)
        ]
        unpadded.append(max(sequence_length(row, model) for row in rows))
        if workload.pad and not data.processed:
            rows = [padded(row, workload, model, unpadded[-1]) for row in rows]
        inputs = _joined(rows, model.inputs, workload.name)
        requests.append(encode(workload, model, inputs))
        shapes.append({name: tensor.shape for name, tensor in inputs.items()})
        expected += [_expected(batch, workload, model)] if workload.check else []
        if (pool_bytes := pool_bytes + len(requests[-1])) > MAX_POOL_BYTES:
            raise BadInput(
                f"The requests of '{workload.name}' take over 1 GiB. Set 'payloads' to {index} or less."
            )

    total = max([data.total, *map(len, files.values())])
    used = min(total, real_count, count * workload.batch)
    sources = _sources(workload, model, data)
    understood = InputsUnderstood.of(shapes, model, sources, samples=total or None, samples_used=used or None)
    warnings = data.warnings + _unused_keys(workload, model, data, shapes)
    warnings += cut_warnings(workload.name, unpadded, max(workload.pad)) if workload.pad else []
    whole = len(data.sequences) > 1 and not workload.payloads
    return PayloadPool(
        requests, expected, list(map(len, data.sequences)) if whole else [], understood, warnings
    )


def _in_data(data: OwnData) -> set[str]:
    return {name for sequence in data.sequences for sample in sequence for name in sample.inputs}


def _sources(workload: Workload, model: ModelInfo, data: OwnData) -> dict[str, str]:
    specs = {name: workload.inputs.get(name) or InputSpec() for name in model.inputs}
    sources = {name: describe_values(model.inputs[name], spec) for name, spec in specs.items()}
    sources |= dict.fromkeys(_in_data(data), data.source)
    return sources | {name: spec.file.name for name, spec in specs.items() if spec.file}


def _unused_keys(workload: Workload, model: ModelInfo, data: OwnData, shapes: list[Shapes]) -> list[str]:
    """Warnings for the keys that lost to the data, or to another key."""
    name, real, warnings = workload.name, _in_data(data), []
    if workload.processor and not data.processed:
        warnings.append(f"'{name}' has no texts or images as its 'data', so 'processor' has no effect.")
    for key, spec in workload.inputs.items():
        if key in real and (spec.range or spec.value is not None):
            warnings.append(f"The data of '{name}' fills '{key}', so its 'range' or 'value' has no effect.")
        wanted, info = spec.shape or (), model.inputs[key]
        sent = {request[key][info.batched :] for request in shapes if key in request}
        if wanted and not workload.pad and not all(map(replace(info, dims=wanted).fits, sent)):
            warnings.append(
                f"The data of '{name}' sets the shape of '{key}', so its 'shape' has no effect. "
                "To change its length, use 'pad'."
            )
        if wanted and info.leads_with_batch and workload.batch > 1 and wanted[0] != workload.batch:
            warnings.append(
                f"The 'shape' of '{key}' holds a batch of its own, so 'batch' has no effect on it."
            )
    real |= {key for key, spec in workload.inputs.items() if spec.file}
    known = {key: shape[model.inputs[key].batched :] for key, shape in shapes[0].items() if key in real}
    made = [info for info in wanted_inputs(workload, model) if info.name not in real]
    if workload.length and all(
        len({shape_of(i, workload, model, known, n) for n in (1, 2)}) == 1 for i in made
    ):
        warnings.append(
            f"The data or a 'shape' sets every size of '{name}', so 'length' has no effect. "
            "Remove it, or use 'pad'."
        )
    return warnings


def _usual_count(workload: Workload, model: ModelInfo) -> int:
    length = workload.length.longest if workload.length else None
    size = sum(
        raw_size(shape_of(info, workload, model, {}, length), info.datatype)
        for info in wanted_inputs(workload, model)
    )
    size = max(size * workload.batch, 1)
    return max(
        min(32 if length else 2, MAX_POOL_BYTES // 2 // size), min(USUAL_POOL, _USUAL_POOL_BYTES // size), 1
    )


def _completed(
    real: dict[str, Tensor],
    workload: Workload,
    model: ModelInfo,
    length: int | None,
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    tensors = dict(real)
    shapes = {name: tensor.shape for name, tensor in real.items()}
    for info in wanted_inputs(workload, model):
        if info.name in real:
            continue
        if workload.data and info.name not in workload.inputs and implied_value(info) is None:
            raise BadInput(
                f"The data of '{workload.name}' lacks the input '{info.name}'. "
                "Add it there, or name it under 'inputs' to have it generated."
            )
        spec = workload.inputs.get(info.name) or InputSpec()
        tensors[info.name] = generate(info, spec, shape_of(info, workload, model, shapes, length), rng)
    return tensors


def _joined(tensors: list[dict[str, Tensor]], infos: dict[str, TensorInfo], name: str) -> dict[str, Tensor]:
    if len({tuple((key, tensor.shape) for key, tensor in sorted(one.items())) for one in tensors}) > 1:
        raise BadInput(
            f"The samples of '{name}' differ in shape, so they cannot share a batch. "
            "Add 'pad', or set 'batch' to 1."
        )
    return {
        key: np.stack([one[key] for one in tensors]) if infos[key].batched else first
        for key, first in tensors[0].items()
    }


def _expected(batch: list[Sample], workload: Workload, model: ModelInfo) -> ExpectedOutputs:
    if model.decoupled or not all(sample.outputs for sample in batch):
        raise BadInput(
            f"'check' needs one response a request, and outputs in the data of '{workload.name}': "
            "'validation_data' in JSON, or arrays named as the outputs in .npz. Add them, or remove 'check'."
        )
    outputs = _joined([sample.outputs for sample in batch], model.outputs, workload.name)
    datatypes = {name: info.datatype for name, info in model.outputs.items()}
    return {name: (to_raw(tensor, datatypes[name]), datatypes[name]) for name, tensor in outputs.items()}
