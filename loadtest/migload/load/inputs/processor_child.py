"""The work of the process that runs a Hugging Face tokenizer or image processor."""

import sys
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from migload.common.errors import BadInput
from migload.load.inputs.processors import Processed, ProcessorJob

# A tokenizer with no limit gives a huge number.
_NO_LIMIT = 10**9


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
