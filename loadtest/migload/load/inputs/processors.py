"""Texts and images as tensors, made by a Hugging Face processor before the clock starts."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from migload.common.errors import BadInput
from migload.common.extras import require
from migload.common.progress import step
from migload.common.torch_process import TorchProcess
from migload.common.wording import plural
from migload.load.inputs.tensors import Tensor
from migload.models.stamp import file_marks
from migload.readers.prompts.samples import RawSamples, read_images, read_texts
from migload.scenario.data import DataKind, data_kind, files_below
from migload.scenario.workload import Workload

# A tokenizer with no limit gives a huge number.
_NO_LIMIT = 10**9
TOKENS = "input_ids"

_USUAL_COUNT = {DataKind.TEXT: 4096, DataKind.IMAGES: 64}
_MOST_IMAGES = 2000


class ProcessorJob(NamedTuple):
    processor: str
    is_text: bool
    items: tuple[tuple[str, ...], ...]
    longest: int | None
    """The tokens at which a text is cut, where the tokenizer's own limit is not meant."""


@dataclass(frozen=True)
class Processed:
    rows: list[dict[str, Tensor]]
    """Each sample's tensors by the processor's names, with no padding."""
    full_lengths: list[int] = field(default_factory=list)
    """Each text's tokens before it was cut."""
    pad_id: int = 0
    pads_left: bool = False


def raw_samples(workload: Workload) -> RawSamples:
    """The part of a workload's texts or images that its requests are made from."""
    kind = data_kind(workload.data, workload.column)
    count = max(_USUAL_COUNT[kind], (workload.payloads or 0) * workload.batch)
    if kind is DataKind.TEXT:
        return _texts(workload.data, workload.column, count, marks_of(workload.data))
    images = read_images(workload.data).spread(count, by_length=False)
    if len(images.items) > _MOST_IMAGES:
        raise BadInput(
            f"'{workload.name}' asks for over the limit of {_MOST_IMAGES:,} images. Lower 'payloads'."
        )
    return images


def marks_of(paths: Sequence[Path]) -> Hashable:
    """It changes when the files do. A plan asks for a workload's lengths many times."""
    return tuple(file_marks(files_below(*paths)).items())


@lru_cache(maxsize=32)
def _texts(paths: tuple[Path, ...], columns: tuple[str, ...], count: int, marks: Hashable) -> RawSamples:
    return read_texts(paths, columns).spread(count, by_length=True)


def process(workload: Workload, raw: RawSamples) -> Processed:
    assert workload.processor
    is_text = data_kind(workload.data, workload.column) is DataKind.TEXT
    require("Preparing texts and images", "transformers", *([] if is_text else ["PIL"]))
    return _run(ProcessorJob(workload.processor, is_text, tuple(raw.items), max(workload.pad, default=None)))


@lru_cache(maxsize=32)
def _run(job: ProcessorJob) -> Processed:
    amount = plural(len(job.items), "text" if job.is_text else "image")
    with step(f"Preparing {amount}"), TorchProcess(__name__) as child:
        child.send(job)
        result: Processed = child.receive(f"The 'processor' could not prepare {amount}")
    return result


def tokenise(job: ProcessorJob) -> Processed:
    tokenizer = _load("AutoTokenizer", job.processor, "tokenizer")
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise BadInput(f"{job.processor} has no tokenizer files. Name one that has, with 'processor'.")
    most = tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else None
    if most and job.longest and job.longest > most:
        raise BadInput(f"{job.processor} takes at most {most} tokens, and not {job.longest}. Lower that.")
    texts = [list(column) for column in zip(*job.items, strict=True)]
    limit = job.longest or most
    options = {"return_token_type_ids": True, "return_attention_mask": True}
    encoded = tokenizer(*texts, truncation=bool(limit), max_length=limit, **options)
    return Processed(
        [dict(zip(encoded, map(np.array, row), strict=True)) for row in zip(*encoded.values(), strict=True)],
        full_lengths=list(map(len, tokenizer(*texts, verbose=False)["input_ids"])),
        pad_id=tokenizer.pad_token_id if tokenizer.pad_token else tokenizer.eos_token_id or 0,
        pads_left=tokenizer.padding_side == "left",
    )


def process_images(job: ProcessorJob) -> Processed:
    from PIL import Image, ImageOps

    processor = _load("AutoImageProcessor", job.processor, "image processor")
    rows = []
    for (path,) in job.items:
        try:
            with Image.open(path) as image:
                upright = ImageOps.exif_transpose(image).convert("RGB")
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise BadInput(f"{path} cannot be read as an image ({error}). Remove it.") from None
        rows.append({name: np.asarray(batch[0]) for name, batch in processor(upright).items()})
    return Processed(rows)


def _load(kind: str, name: str, noun: str) -> Any:
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise BadInput(
            f"Cannot load a {noun} from {name}: {' '.join(str(error).split())[:300]}\n"
            "Check the network, or give 'processor' a Hugging Face name or a saved model's folder."
        ) from error


def work(connection: Connection) -> None:
    job: ProcessorJob = connection.recv()
    if job.is_text or not find_spec("torchvision"):
        # transformers then starts in a third of the time.
        modules: dict[str, Any] = sys.modules
        modules["torch"] = None
    connection.send(tokenise(job) if job.is_text else process_images(job))
