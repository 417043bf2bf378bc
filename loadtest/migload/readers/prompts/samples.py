"""Users' own texts and images, as they are before any processor."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from migload.common.errors import BadInput
from migload.common.text import read_text
from migload.common.wording import listing, plural
from migload.scenario.data import IMAGE_SUFFIXES, LINE_SUFFIXES, files_below

if TYPE_CHECKING:
    from migload.readers.prompts.columns import Row


@dataclass(frozen=True)
class RawSamples:
    items: list[tuple[str, ...]]
    """Each a text, a pair of texts, or the path of an image."""
    total: int
    """How many the data holds."""
    source: str
    warnings: list[str]

    def spread(self, count: int, *, by_length: bool) -> Self:
        """At most `count` of them, evenly spaced, so that the first and the last or longest stay."""
        if len(self.items) <= count:
            return self
        items = sorted(self.items, key=lambda item: sum(map(len, item))) if by_length else self.items
        chosen = [items[at * (len(items) - 1) // max(count - 1, 1)] for at in range(count)]
        return type(self)(chosen, self.total, self.source, self.warnings)


def read_texts(
    paths: Sequence[Path], columns: Sequence[str] = (), *, chat: bool = False, whole: bool = False
) -> RawSamples:
    """A sample is a line of a text file, a row of a table, or a text file in a folder.

    For a `chat`, it is the JSON of its text or of its messages: all of them if `whole`, or else those of one
    request.
    """
    from migload.readers.prompts.columns import read_rows
    from migload.readers.prompts.tables import MAX_TEXT_BYTES

    items: list[tuple[str, ...]] = []
    sources, warnings = [], []
    for path in paths:
        rows: list[Row]
        if path.is_dir():
            rows = [(read_text(file, MAX_TEXT_BYTES).strip(),) for file in files_below(path)]
            sources.append(f"the files in {path.name}")
        elif path.suffix.lower() in LINE_SUFFIXES:
            lines = (line.lstrip("\ufeff").strip() for line in read_text(path, MAX_TEXT_BYTES).split("\n"))
            rows = [(line,) for line in lines if line]
            sources.append(f"the lines of {path.name}")
        else:
            rows, source = read_rows(path, columns, chat=chat, whole=whole)
            sources.append(source)
        filled = [row for row in rows if all(row)]
        if not filled:
            raise BadInput(f"{path} holds no text. Give a file with a text on each line.")
        if empty := len(rows) - len(filled):
            warnings.append(f"Left out of {path.name}, for want of a text: {plural(empty, 'sample')}.")
        items += [_item(row, chat=chat) for row in filled]
    if len(set(map(len, items))) > 1:
        raise BadInput("Some files of 'data' give pairs of texts, and others single ones. Keep one kind.")
    return RawSamples(items, len(items), listing(sources), warnings)


def _item(row: "Row", *, chat: bool) -> tuple[str, ...]:
    if isinstance(row, list):
        return (json.dumps(row),)
    return tuple(map(json.dumps, row)) if chat else row


def read_images(paths: Sequence[Path]) -> RawSamples:
    files = files_below(*paths)
    images: list[tuple[str, ...]] = [(str(f),) for f in files if f.suffix.lower() in IMAGE_SUFFIXES]
    others = [file.name for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]
    warnings = [f"Left out, as they are not images that migload reads: {listing(others)}."] if others else []
    return RawSamples(images, len(images), f"the images in {listing([p.name for p in paths])}", warnings)
