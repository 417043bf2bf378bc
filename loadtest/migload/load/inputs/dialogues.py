"""A workload's `data` as the texts of its requests, and which of those make up one conversation."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from migload.common.errors import BadInput
from migload.load.inputs.blocks import Ints, bounds_of
from migload.load.inputs.processors import marks_of
from migload.readers.prompts.conversations import Message, Text, turns_of, words
from migload.readers.prompts.images import image_urls
from migload.readers.prompts.samples import RawSamples, read_texts
from migload.scenario.workload import MAX_TURNS, Workload

BYTES_A_TOKEN = 4

_MOST_TEXTS = 100_000


@dataclass(frozen=True)
class Dialogues:
    samples: RawSamples
    """An item for each turn."""
    chat: bool
    starts: Ints
    """Conversation i has the items from `starts[i]` up to `starts[i + 1]`."""
    answer_tokens: Ints
    """Of the answer to each item that the data holds, judged by its size. 0 where it holds none."""

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def has_later_turns(self) -> bool:
        return len(self) < len(self.samples.items)

    def texts(self, item: int) -> list[Text]:
        return [json.loads(text) if self.chat else text for text in self.samples.items[item]]

    @cached_property
    def openings(self) -> list[list[Message]]:
        """The first request of each conversation that is given as messages."""
        texts = (self.texts(item)[0] for item in self.starts[:-1].tolist())
        return [text for text in texts if isinstance(text, list)]

    @cached_property
    def tokens(self) -> Ints:
        """Of each item, judged by its size."""
        return np.array([sum(map(_tokens, self.texts(at))) for at in range(len(self.samples.items))])

    @cached_property
    def images(self) -> Ints:
        """How many each item holds."""
        items = self.samples.items
        shown = (self.texts(at)[0] if '"image_url"' in items[at][0] else "" for at in range(len(items)))
        return np.array([len(image_urls(text)) if isinstance(text, list) else 0 for text in shown])


def read_dialogues(workload: Workload) -> Dialogues:
    chat = workload.api == "chat"
    whole = chat and bool(workload.turns)
    data = _read(workload.data, workload.column, chat, whole, marks_of(workload.data))
    if (len(data.samples.items[0]) == 2) != (workload.api == "rerank"):
        raise BadInput(
            f"'{workload.name}' is a rerank workload, so its data needs a query and a document in each "
            "row. Give it a table, and `column: [query, document]`."
            if workload.api == "rerank"
            else f"A {workload.api} request of '{workload.name}' takes single texts. Name one 'column'."
        )
    if workload.turns and workload.turns.all:
        if not data.has_later_turns:
            raise BadInput(
                f"'{workload.name}' has `turns: all`, and finds no second turn in {data.samples.source}. "
                "Give 'turns' a number, to make sessions of that many prompts."
            )
        if (most := int(np.diff(data.starts).max())) > MAX_TURNS:
            raise BadInput(
                f"A conversation of '{workload.name}' has {most:,} turns, and the limit is {MAX_TURNS:,}. "
                "Give 'turns' a number, to play that many of each."
            )
    return data


@lru_cache(maxsize=8)
def _read(
    paths: tuple[Path, ...], columns: tuple[str, ...], chat: bool, whole: bool, marks: Hashable
) -> Dialogues:
    raw = read_texts(paths, columns, chat=chat, whole=whole).spread(_MOST_TEXTS, by_length=True)
    if not whole or len(raw.items[0]) > 1:
        return Dialogues(raw, chat, np.arange(len(raw.items) + 1), np.zeros(len(raw.items), np.int64))
    items, sizes, answers = list[tuple[str, ...]](), [], []
    for (item,) in raw.items:
        text = json.loads(item)
        turns = turns_of(text) if isinstance(text, list) else [(text, "")]
        items += [(json.dumps(said),) for said, _ in turns]
        answers += [_tokens(answer) for _, answer in turns]
        sizes.append(len(turns))
    return Dialogues(replace(raw, items=items), chat, bounds_of(sizes), np.array(answers))


def _tokens(text: Text) -> int:
    plain = text if isinstance(text, str) else " ".join(map(words, text))
    return -(-len(plain.encode(errors="replace")) // BYTES_A_TOKEN)
