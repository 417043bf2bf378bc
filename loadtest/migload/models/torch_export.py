"""A torch module to ONNX, checked against torch."""

from pathlib import Path
from typing import Any

import torch

from migload.models.builders import TorchModel, build_model
from migload.models.graphs import CHECK_BATCHES, describe, difference, mark_unbatched, open_session
from migload.models.signature import BATCH, Signature
from migload.models.stamp import GRAPH_FILE, Stamp, file_marks
from migload.scenario.servers import ModelSpec

# The newest that every ONNX Runtime from 1.18 on accepts, with the exporter's IR version 10.
OPSET = 20

# torch.export takes a dimension of size 1 for a constant.
_TRACE_BATCH = 2


class _Half(torch.nn.Module):  # type: ignore[misc]
    """Compute in FP16 and keep the outer types, so that the same requests suit both exports."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner.half()

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        outputs = self.inner(*(value.half() if value.is_floating_point() else value for value in inputs))
        return tuple(value.float() if value.is_floating_point() else value for value in outputs)


def export_module(spec: ModelSpec, folder: Path) -> Stamp:
    model = build_model(spec)
    examples = [model.example(batch, _other_length(model, batch), seed=batch) for batch in CHECK_BATCHES]
    with torch.no_grad():
        expected = [[output.numpy() for output in model.module(*example)] for example in examples]
    for part in model.module.modules():
        # The exporter cannot take transformers' fused attention apart for every model, T5 among them.
        if hasattr(part, "set_attn_implementation"):
            part.set_attn_implementation("eager")
    _trace(model, _Half(model.module).eval() if spec.fp16 else model.module, folder / GRAPH_FILE)

    session = open_session(folder / GRAPH_FILE)
    signature = Signature(inputs=model.inputs, outputs=describe(session.get_outputs()))
    errors = []
    for batch, example, wanted in zip(CHECK_BATCHES, examples, expected, strict=True):
        actual = session.run(None, {t.name: v.numpy() for t, v in zip(model.inputs, example, strict=True)})
        errors.append(difference(wanted, actual, fp16=spec.fp16))
        mark_unbatched(signature.outputs, actual, batch)
    return Stamp(recipe={}, files=file_marks(model.files), signature=signature, difference=max(errors))


def _other_length(model: TorchModel, batch: int) -> int | None:
    """Half the usual length for one of the checks, which shows a length that was traced as a constant."""
    sizes = {
        size
        for tensor in model.inputs
        for dim, size in zip(tensor.dims, tensor.shape(1), strict=True)
        if isinstance(dim, str) and dim != BATCH
    }
    return max(min(sizes) // 2, 2) if sizes and batch != CHECK_BATCHES[0] else None


def _trace(model: TorchModel, module: Any, path: Path) -> None:
    varying = tuple({i: dim for i, dim in enumerate(t.dims) if isinstance(dim, str)} for t in model.inputs)
    program = torch.onnx.export(
        module,
        model.example(_TRACE_BATCH),
        input_names=[tensor.name for tensor in model.inputs],
        output_names=[f"migload.output.{index}" for index in range(len(model.outputs))],
        dynamic_shapes=(varying,),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    _name_outputs(program.model.graph, model.outputs)
    program.save(path)


def _name_outputs(graph: Any, names: list[str]) -> None:
    """The exporter names inner values after their operators, so an output called `embedding` would clash."""
    for value in [*graph.initializers.values(), *(v for node in graph.all_nodes() for v in node.outputs)]:
        if value.name in names:
            value.name += ".inner"
    for value, name in zip(graph.outputs, names, strict=True):
        value.name = name
