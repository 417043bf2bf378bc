"""All that can be checked of a model to export without loading torch."""

import re
from pathlib import Path

from migload.common.errors import BadInput, did_you_mean, prefixed
from migload.models.signature import parse_inputs
from migload.scenario.files import build_scenario
from migload.scenario.servers import ModelSpec
from migload.scenario.sources import BUILTINS, Kind, local_folder, source_kind


def spec_from_flags(source: str, inputs: list[str], weights: Path | None = None, **keys: object) -> ModelSpec:
    """The model that `migload export`'s flags describe. Paths are relative to the current folder."""
    named: dict[str, str] = {}
    for text in inputs:
        # From the right, since TensorFlow's names hold a colon.
        name, *rest = (part.strip() for part in text.rsplit(":", 2))
        if len(rest) != 2:
            raise BadInput(f"Cannot read --input {text}. Write NAME:TYPE:DIMS, like ids:int64:batch,seq.")
        if name in named:
            raise BadInput(f"--input names '{name}' twice. Keep one.")
        named[name] = ":".join(rest)
    model = {"source": source, "inputs": named, "weights": weights} | keys
    content = {"models": {"export": model}, "workloads": [{"model": "export", "rate": 1}]}
    return build_scenario(content, source="flags").exported["export"]


def check_spec(name: str, spec: ModelSpec) -> None:
    with prefixed(f"Model '{name}'"):
        _check(spec)


def _check(spec: ModelSpec) -> None:
    kind = source_kind(spec.source)
    parse_inputs(spec.inputs)
    if spec.pretrained and kind is not Kind.BUILTIN:
        raise BadInput("'pretrained' chooses the weights of a built-in model. Remove it.")
    if spec.pooling and kind is not Kind.PRETRAINED:
        raise BadInput("'pooling' is for a sentence-transformers model, by its name or folder. Remove it.")
    if spec.weights and kind is Kind.ONNX:
        raise BadInput("an ONNX file holds its own weights. Remove 'weights'.")
    for file in (spec.weights, Path(spec.source) if kind is Kind.ONNX else None):
        if file and not file.is_file():
            raise BadInput(f"there is no file {file}. Check the path.")
    if kind is Kind.FACTORY:
        if not re.fullmatch(r"(\w+(\.\w+)*|.+\.py):\w+(\.\w+)*", spec.source):
            raise BadInput(
                f"'{spec.source}' is not a factory. Write it like my_pkg.nets:build or nets.py:build."
            )
        if not spec.inputs:
            raise BadInput(
                "a factory's inputs must be named: --input ids:int64:batch,seq on the command line, "
                'or `inputs: {ids: "int64:batch,seq"}` in a scenario.'
            )
    if kind is Kind.PRETRAINED and not local_folder(spec):
        _check_hub_name(spec.source)


def _check_hub_name(source: str) -> None:
    if source.lower().endswith((".pt", ".pth", ".ckpt", ".safetensors", ".bin")):
        raise BadInput(f"{source} holds only weights. Give module:factory as source, and this as weights.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise BadInput(
            f"'{source}' is not a built-in model.{did_you_mean(source, BUILTINS)} Other sources are a "
            "Hugging Face name with its owner (google-bert/bert-base-uncased), a saved model's folder, "
            "module:factory, and an .onnx file."
        )
