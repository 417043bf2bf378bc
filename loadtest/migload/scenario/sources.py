"""What a model's `source` stands for, and so what prepares its texts or images."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from migload.common.files import Document, read_document
from migload.scenario.servers import ModelSpec

STAMP_FILE = "export.json"
VERSION_FOLDER = "1"


class ExportOrigin(Document):
    """The part of an export's stamp that a scenario reads."""

    recipe: dict[str, Any]
    processor: str | None = None
    """The Hugging Face name or the folder that prepares texts or images for it."""


class Kind(Enum):
    BUILTIN = auto()
    PRETRAINED = auto()
    """A Hugging Face name, or a folder that `save_pretrained` wrote."""
    FACTORY = auto()
    ONNX = auto()


def source_kind(source: str) -> Kind:
    if source.lower() in BUILTINS:
        return Kind.BUILTIN
    if source.lower().endswith(".onnx"):
        return Kind.ONNX
    return Kind.FACTORY if ":" in source else Kind.PRETRAINED


def default_name(source: str) -> str:
    """`google-bert/bert-base-uncased` gives `bert-base-uncased`, and `pkg.nets:build` gives `nets`."""
    kind = source_kind(source)
    if kind is Kind.FACTORY:
        return re.split(r"[./]", source.rpartition(":")[0].removesuffix(".py"))[-1]
    if kind is Kind.BUILTIN:
        return source.lower()
    return Path(source).stem if kind is Kind.ONNX else Path(source).name


def local_folder(spec: ModelSpec) -> Path | None:
    """The folder of a model that `save_pretrained` wrote, if the source names one."""
    folder = spec.folder / Path(spec.source).expanduser()
    return folder if (folder / "config.json").is_file() else None


def hub_source(spec: ModelSpec) -> str | None:
    """Where transformers finds the model's tokenizer or image processor."""
    if builtin := BUILTINS.get(spec.source.lower()):
        return builtin.hub_name
    return str(local_folder(spec) or spec.source) if source_kind(spec.source) is Kind.PRETRAINED else None


def default_processor(spec: ModelSpec | None, entry: Path) -> str | None:
    """The Hugging Face name or the folder that a model comes from, by `models` or by its export."""
    if spec is None and (stamp := entry / VERSION_FOLDER / STAMP_FILE).exists():
        origin = read_document(stamp, ExportOrigin)
        return origin.processor or hub_source(ModelSpec(source=origin.recipe["source"]))
    return hub_source(spec) if spec else None


@dataclass(frozen=True)
class Builtin:
    architecture: str
    """A `model_type` of the transformers library."""
    hub_name: str
    """Where its trained weights are."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """How it differs from the architecture's default configuration."""


_IMAGENET = {"num_labels": 1000}

# The models that `migload export` knows by name. They need no download.
BUILTINS = {
    "resnet18": Builtin(
        "resnet",
        "microsoft/resnet-18",
        _IMAGENET | {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]},
    ),
    "resnet50": Builtin("resnet", "microsoft/resnet-50", _IMAGENET),
    "distilbert": Builtin("distilbert", "distilbert/distilbert-base-uncased"),
    "bert-base": Builtin("bert", "google-bert/bert-base-uncased"),
    "minilm": Builtin(
        "bert",
        "sentence-transformers/all-MiniLM-L6-v2",
        {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536},
    ),
    "vit": Builtin("vit", "google/vit-base-patch16-224", _IMAGENET),
}
