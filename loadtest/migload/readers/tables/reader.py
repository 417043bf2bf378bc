"""The one reader for users' tables (CSV, TSV, JSON, access logs)."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from migload.common.errors import BadInput, did_you_mean
from migload.common.text import read_text
from migload.readers.tables import access_log
from migload.readers.tables.columns import Column, RowSource, decimal_marks
from migload.readers.tables.delimited import (
    Row,
    check_width,
    data_rows,
    find_layout,
    lines_of,
    name_key,
    name_keys,
)
from migload.readers.tables.exports import Export, read_export
from migload.readers.tables.json_rows import (
    cell_text,
    document_rows,
    fields_of,
    is_json_lines,
    json_document,
    json_rows,
    looks_like_json,
)

MAX_ROWS = 20_000_000

_CHUNK_ROWS = 4096
# A line that may hold no data: with no digit, or a comment, or a total.
_NO_DATA = r'(?im)\n([^\d\n]*$|[" ]*(#|//|(grand )?total|sum))'
_BETWEEN_ITEMS = r"[}\]]\s*,\s*[{\[]"


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    """With no header, they are named "1", "2" and so on."""
    has_header: bool
    skipped: Sequence[int] = ()
    """The lines that hold no data, such as titles, comments and totals. Blank lines are not among them."""
    export: Export | None = None
    """If it is one, each row is a sample: its `timestamp`, its value, and a column for each label."""

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def path(self) -> Path:
        return self.columns[0].source.path

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def find(self, *names: str) -> Column | None:
        """The column with the first of `names` that is there, whatever its case, spacing or unit."""
        keys = [name_keys(name) for name in self.names]
        for name, form in itertools.product(names, (0, 1)):
            found = [c for c, key in zip(self.columns, keys, strict=True) if key[form] == name_key(name)]
            if len(found) > 1:
                raise BadInput(f"{self.path} has {len(found)} columns called '{name}'. Keep one.")
            if found:
                return found[0]
        return None

    def column(self, *names: str) -> Column:
        if (found := self.find(*names)) is None:
            hint = did_you_mean(names[0], self.names) if self.has_header else " Add a header row."
            raise BadInput(f"{self.path} has no column '{names[0]}'.{hint}")
        return found

    def take(self, rows: NDArray[np.bool_]) -> Self:
        return replace(self, columns=[column.take(rows) for column in self.columns])

    def error(self, row: int, message: str) -> BadInput:
        """An error that begins with the file and the line of a row."""
        return self.columns[0].source.error(row, message)


def read_table(
    path: Path,
    *,
    expect: Sequence[str] = (),
    allow_empty: bool = False,
    whole_lines: bool = False,
    max_rows: int = MAX_ROWS,
) -> Table:
    """Read a table. `expect` lists names that its header may hold, which tells the header from a title.

    `whole_lines` leaves out a last line with no ending, as in a log that is still being written.
    """
    text = read_text(path).replace("\n\ufeff", "\n")
    if whole_lines and not looks_like_json(text):
        text = text[: text.rfind("\n") + 1]
    if access_log.is_access_log(text):
        table = _from_log(path, text, max_rows)
    elif looks_like_json(text):
        table = _from_json(path, text, max_rows)
    else:
        table = _from_text(path, text, expect, max_rows)
    if len(table) > max_rows:
        raise _too_many_rows(path, max_rows)
    if not len(table) and not allow_empty:
        raise BadInput(f"{path} has no rows of data. Give a file with rows in it.")
    return table


def _check_lines(path: Path, text: str, first_line: int, limit: int) -> None:
    """Counting the lines that surely hold a row is far faster than reading them."""
    if (lines := text.count("\n") + 1 - (first_line - 1)) <= limit:
        return
    start = sum(map(len, itertools.islice(lines_of(text), first_line - 1)))
    if lines - _count(_NO_DATA, text[max(0, start - 1) :]) > limit:
        raise _too_many_rows(path, limit)


def _check_items(path: Path, text: str, limit: int) -> None:
    """The same for the items of a JSON document."""
    if (commas := text.count(",")) < limit:
        return
    flat = "{" not in text and text.count("[") == 1
    if (commas if flat else _count(_BETWEEN_ITEMS, text)) >= limit:
        raise _too_many_rows(path, limit)


def _count(pattern: str, text: str) -> int:
    return int(pc.count_substring_regex(pa.scalar(text, pa.large_string()), pattern).as_py())


def _too_many_rows(path: Path, limit: int) -> BadInput:
    return BadInput(f"{path} has over {limit:,} rows, which is the limit. Shorten it.")


def _from_text(path: Path, text: str, expect: Sequence[str], max_rows: int) -> Table:
    layout = find_layout(path, text, expect)
    _check_lines(path, text, layout.first_line, max_rows)
    skipped = list(layout.title_lines)
    lines, arrays = _collect(path, data_rows(path, text, layout, skipped), layout.width)
    marks = set().union(*(decimal_marks(array[:1000]) for array in arrays))
    # Semicolons come from places where a point may group thousands.
    mark = marks.pop() if len(marks) == 1 else None if marks or layout.separator == ";" else "."
    names = layout.names or [str(number + 1) for number in range(layout.width)]
    return Table(_columns(names, arrays, RowSource(path, lines, mark)), layout.names is not None, skipped)


def _from_log(path: Path, text: str, max_rows: int) -> Table:
    _check_lines(path, text, 1, max_rows)
    skipped: list[int] = []
    lines, arrays = _collect(path, access_log.log_rows(text, skipped), len(access_log.NAMES))
    return Table(_columns(access_log.NAMES, arrays, RowSource(path, lines, ".")), True, skipped)


def _from_json(path: Path, text: str, max_rows: int) -> Table:
    if is_json_lines(text):
        _check_lines(path, text, 1, max_rows)
        return table_of_items(path, *json_rows(path, text))
    _check_items(path, text, max_rows)
    document = json_document(path, text)
    if found := read_export(path, document):
        return replace(table_of_items(path, "sample", enumerate(found[1], start=1)), export=found[0])
    return table_of_items(path, "item", document_rows(document))


def table_of_items(path: Path, word: str, items: Iterator[tuple[int, Any]]) -> Table:
    """JSON values as rows. Each comes with its number, which counts what `word` says."""
    positions: dict[str, int] = {}
    names: dict[str, str] = {}

    def rows() -> Iterator[Row]:
        for line, item in items:
            for name in (fields := fields_of(item)):
                if name not in positions:
                    names.setdefault(name_key(name), name.strip())
                    positions[name] = list(names).index(name_key(name))
                    check_width(path, len(positions))
            cells = [""] * len(names)
            for name, value in fields.items():
                cells[positions[name]] = cell_text(value)
            yield line, cells

    lines, arrays = _collect(path, rows(), 1)
    columns = _columns(names.values() or ["1"], arrays, RowSource(path, lines, ".", word))
    return Table(columns, any(not name.isdigit() for name in names))


def _columns(names: Iterable[str], arrays: list[Any], source: RowSource) -> list[Column]:
    return [Column(name, array, source) for name, array in zip(names, arrays, strict=True)]


def _collect(path: Path, rows: Iterator[Row], width: int) -> tuple[NDArray[np.int64], list[Any]]:
    """Turn rows into columns a chunk at a time, so that no cell stays a Python object."""
    check_width(path, width)
    lines = [np.empty(0, np.int64)]
    chunks: list[list[Any]] = [[] for _ in range(width)]
    count = 0
    while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
        lines.append(np.array([line for line, _ in chunk]))
        by_column = list(itertools.zip_longest(*(cells for _, cells in chunk), fillvalue=""))
        chunks += [[pa.repeat("", count)] for _ in range(len(by_column) - len(chunks))]
        for parts, cells in itertools.zip_longest(chunks, by_column, fillvalue=[""] * len(chunk)):
            parts.append(pc.utf8_trim_whitespace(pa.array(cells, pa.string())))
        count += len(chunk)
        if count > MAX_ROWS:
            raise _too_many_rows(path, MAX_ROWS)
    return np.concatenate(lines), [pa.chunked_array(parts, pa.string()) for parts in chunks]
