"""Which of a table's columns hold what is to be sent. Where two could be meant, the user is asked."""

import re
from collections.abc import Sequence
from pathlib import Path

from migload.common.errors import BadInput, did_you_mean
from migload.common.wording import listing
from migload.readers.prompts.conversations import Message, conversation, first_words, instructions, role
from migload.readers.prompts.images import is_at_hand, named_in, with_images
from migload.readers.prompts.tables import read_text_table
from migload.readers.tables.delimited import name_key

_TEXT_NAMES = (
    *("text", "query", "prompt", "sentence", "question", "input", "content", "document", "passage"),
    "instruction",
)
_CHAT_NAMES = ("messages", "conversations", "conversation", "turns")
_SYSTEM_NAMES = ("system", "system_prompt")
_IMAGE_NAMES = ("image", "images", "image_url", "image_path")
# Parts of a stored request, which the workload's own keys set.
_SETTINGS = (*_SYSTEM_NAMES, "tools", "max_tokens", "max_completion_tokens", "response_format", *_IMAGE_NAMES)
_ANSWERS = re.compile("answer|response|output|completion|reply|target|solution|chosen|rejected")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|ids|uuid|idx|index|key|hash))$|[a-z]I[dD]$")
_ROWS_LOOKED_AT = 1000

Table = dict[str, list[str]]
Row = tuple[str, ...] | list[Message]
"""One or two texts, or the messages of a chat."""


def read_rows(
    path: Path, columns: Sequence[str], *, chat: bool, whole: bool = False
) -> tuple[list[Row], str]:
    """The rows and their source. Only a `chat` takes messages; others get the person's first words."""
    table = read_text_table(path, columns or (*_TEXT_NAMES, *_CHAT_NAMES))
    joined = [] if columns else _instruction(table)
    names = [_named(name, table, path) for name in columns] or joined or _text_column(table, path)
    source = f"column {' and '.join(map(repr, names))} of {path.name}"
    rows: list[Row] = list(zip(*(table[name] for name in names), strict=True))
    if joined:
        rows = [("\n\n".join(filter(None, map(str, row))),) for row in rows]
    elif len(names) == 1 and _is_conversation(names[0], table[names[0]]):
        chats = [_messages(names[0], cell, whole) for cell in table[names[0]]]
        if not any(map(first_words, chats)):
            raise BadInput(
                f"No turn in {source} holds words of a 'user' or a 'human'. Call the person one of those."
            )
        rows = [
            messages if chat and first_words(messages) else (first_words(messages),) for messages in chats
        ]
        source = f"the {'messages' if chat else 'first question'} in {source}"
    elif speakers := _speakers(table):
        rows = [row for row, speaker in zip(rows, speakers, strict=True) if speaker == "user"]
        return rows, f"the person's words in {source}"
    if chat and not columns and (system := _find(table, *_SYSTEM_NAMES)):
        rows = list(map(_with_system, rows, table[system]))
        names, source = [*names, system], f"{source}, after its '{system}'"
    if chat:
        shown = None if columns else _image_column(table, path)
        cells = table[shown] if shown else [""] * len(rows)
        rows = [_with_images(row, named_in(cell), path) for row, cell in zip(rows, cells, strict=True)]
        names, source = ([*names, shown], f"{source}, with its '{shown}'") if shown else (names, source)
    others = [f"'{n}'" for n, cells in table.items() if n not in names and _is_missed(n, cells)]
    return rows, f"{source} (not {listing(others)})" if others else source


def _named(name: str, table: Table, path: Path) -> str:
    if not (found := name if name in table else _find(table, name)):
        raise BadInput(f"{path} has no column '{name}'.{did_you_mean(name, table)}")
    return found


def _find(table: Table, *names: str) -> str | None:
    return next((known for name in names for known in table if name_key(known) == name_key(name)), None)


def _instruction(table: Table) -> list[str]:
    """In Alpaca's and Dolly's sets, a prompt is an instruction and any text that it is about."""
    parts = [_find(table, "instruction"), _find(table, "input", "context")]
    rivals = [name for name in _candidates(table) if name not in parts]
    # Alpaca's own `text` is the other columns together, answer included.
    if None in parts or (rivals and not (rivals == ["text"] and _find(table, "output"))):
        return []
    return list(map(str, parts))


def _candidates(table: Table) -> list[str]:
    return [
        name
        for name, cells in table.items()
        if _is_conversation(name, cells) or (name_key(name) in _TEXT_NAMES and not _is_json(cells))
    ]


def _text_column(table: Table, path: Path) -> list[str]:
    """The one column with a usual name or with conversations, or else the only one that is not an id."""
    usual = _candidates(table)
    names = usual or [name for name, cells in table.items() if _has_words(cells) and not _is_id(name, cells)]
    if len(names) > 1:
        raise BadInput(
            f"{path} has text in the columns {listing(names, 8)}. Add `column: {names[0]}` to the workload "
            f"to send one, or `column: [{names[0]}, {names[1]}]` for a model that takes pairs."
        )
    if table and not names:
        raise BadInput(
            f"{path} has no text in its columns {listing(list(table))}. Give it a column of text, "
            "or name the one to send with 'column'."
        )
    if names and not usual and (_is_json(table[names[0]]) or _ANSWERS.search(names[0].lower())):
        raise BadInput(
            f"{path} has no column of prompts that migload knows, and '{names[0]}' may hold something else. "
            f"Add `column: {names[0]}` to the workload to send it as it is, or add a column 'prompt'."
        )
    return names


def _messages(name: str, cell: str, whole: bool) -> list[Message]:
    """A column of conversations may have plain prompts among them."""
    messages = conversation(cell, of_questions=name_key(name) == "turns", whole=whole)
    if messages is None and not _is_json([cell]):
        return [{"role": "user", "content": cell}]
    return messages or []


def _with_system(row: Row, system: str) -> Row:
    messages = row if isinstance(row, list) else [{"role": "user", "content": row[0]}]
    if not system or not first_words(messages) or instructions(messages):
        return row
    return [{"role": "system", "content": system}, *messages]


def _image_column(table: Table, path: Path) -> str | None:
    """A data set may have been fetched without its images."""
    name = _find(table, *_IMAGE_NAMES)
    images = (image for cell in _given(table[name] if name else []) for image in named_in(cell))
    return name if any(is_at_hand(image, path.parent) for image in images) else None


def _with_images(row: Row, images: list[str], path: Path) -> Row:
    if isinstance(row, list):
        return with_images(row, images, path)
    return with_images([{"role": "user", "content": row[0]}], images, path) if images and row[0] else row


def _speakers(table: Table) -> list[str]:
    """Who wrote each row, in a log that has a message in each."""
    name = _find(table, "role", "from", "speaker")
    speakers = [role({"role": cell}) for cell in table[name]] if name else []
    return speakers if {"user", "assistant"} <= set(speakers) else []


def _given(cells: list[str]) -> list[str]:
    return [cell for cell in cells[:_ROWS_LOOKED_AT] if cell]


def _is_conversation(name: str, cells: list[str]) -> bool:
    filled = (cell for cell in _given(cells) if cell != "[]")
    return any(conversation(cell, of_questions=name_key(name) == "turns") is not None for cell in filled)


def _is_missed(name: str, cells: list[str]) -> bool:
    """Whether a reader might expect the column to be sent."""
    setting = name_key(name) in map(name_key, _SETTINGS) and any(cells)
    return setting or _is_prose(cells) or _is_conversation(name, cells)


def _is_prose(cells: list[str]) -> bool:
    """Unlike ids, dates and labels, most of it is words with spaces between them."""
    given = _given(cells)
    return 2 * sum((" " in cell or not cell.isascii()) and cell[0].isalpha() for cell in given) > len(given)


def _is_id(name: str, cells: list[str]) -> bool:
    codes = all(re.fullmatch(r"[!-~]*\d[!-~]*", cell) for cell in _given(cells))
    return bool(_ID_NAME.search(name)) or (codes and not _is_json(cells))


def _has_words(cells: list[str]) -> bool:
    return any(map(str.isalpha, "".join(_given(cells))))


def _is_json(cells: list[str]) -> bool:
    return any(cells) and all(cell[0] + cell[-1] in ("[]", "{}") for cell in _given(cells))
