"""Texts and images as tensors, made by a Hugging Face processor before the clock starts."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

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
    with step(f"Preparing {amount}"), TorchProcess("migload.load.inputs.processor_child") as child:
        child.send(job)
        result: Processed = child.receive(f"The 'processor' could not prepare {amount}")
    return result
