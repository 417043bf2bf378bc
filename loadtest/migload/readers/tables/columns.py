"""One column of a user's table, as text or as numbers, with errors that name the line."""

import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.text import FORMULA
from migload.common.units import parse_seconds

MISSING = r"(?i)^\[?(|-|--|#?n/a|na|nan|null|none|undefined|not supported|unknown error)\]?$"

_OTHER_MARK = {".": ",", ",": "."}
_SPELLINGS = {"watt": "w", "watts": "w", "usd": "$", "percent": "%"}


def _unambiguous(mark: str) -> str:
    """A pattern for the numbers that make sense only with `mark` as their decimal mark."""
    point, group = f"[{mark}]", f"[{_OTHER_MARK[mark]}]"
    forms = (
        rf"\d+{point}(\d{{1,2}}|\d{{4,}})",
        rf"(0|\d{{4,}})?{point}\d+",
        rf"\d+{point}\d+[eE][-+]?\d+",
        rf"\d{{1,3}}([{_OTHER_MARK[mark]} ']\d{{3}})+{point}\d+",
        rf"\d{{1,3}}({group}\d{{3}}){{2,}}",
    )
    return rf"^[-+]?({'|'.join(forms)})$"


def first_match(cells: Any, pattern: str, *, invert: bool = False) -> int | None:
    """The first row that matches, or with `invert` the first that does not. Nulls are passed over."""
    row: int = pc.index(pc.match_substring_regex(cells, pattern), not invert).as_py()
    return None if row < 0 else row


def decimal_marks(cells: Any) -> set[str]:
    """The decimal marks that these cells certainly use."""
    return {mark for mark in _OTHER_MARK if first_match(cells, _unambiguous(mark)) is not None}


def same_unit(one: str, other: str) -> bool:
    try:
        return parse_seconds(f"1 {one}") == parse_seconds(f"1 {other}")
    except BadInput:
        return _SPELLINGS.get(one.lower(), one.lower()) == _SPELLINGS.get(other.lower(), other.lower())


@dataclass(frozen=True)
class RowSource:
    """The file, and the line of each row, for error messages."""

    path: Path
    lines: NDArray[np.int64]
    decimal_mark: str | None
    """That of the rest of the file, for a column whose own numbers are ambiguous."""
    word: str = "line"

    def error(self, row: int, message: str) -> BadInput:
        return BadInput(f"{self.path}, {self.word} {self.lines[row]}: {message}")


@dataclass(frozen=True)
class Column:
    name: str
    cells: Any
    """An Arrow array of trimmed strings."""
    source: RowSource

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def unit(self) -> str | None:
        """What the header says in brackets, as in `power.draw [W]`."""
        match = re.search(r"[(\[]\s*([^()\[\]]+?)\s*[)\]]$", self.name)
        return match[1] if match else None

    def take(self, rows: NDArray[np.bool_]) -> Self:
        source = replace(self.source, lines=self.source.lines[rows])
        return replace(self, cells=self.cells.filter(pa.array(rows)), source=source)

    def error(self, row: int, problem: str) -> BadInput:
        """An error that quotes a cell. `problem` goes on from there: "is not a number. ..."."""
        text = self.cells[row].as_py()
        cell = f"'{text[:60]}'" if text else "the empty cell"
        return self.source.error(row, f"{cell} in column '{self.name}' {problem}")

    def require(self, holds: NDArray[np.bool_], problem: str) -> None:
        """Stop at the first row for which `holds` is false."""
        if not holds.all():
            raise self.error(int(np.argmin(holds)), problem)

    def absent(self) -> NDArray[np.bool_]:
        """The rows that are empty or say N/A."""
        return np.asarray(pc.match_substring_regex(self.cells, MISSING), dtype=bool)

    def texts(self, *, missing: bool = False) -> list[str]:
        """The cells, without the formula escape of `write_csv`. An empty one is refused unless `missing`."""
        if not missing and (row := first_match(self.cells, "^$")) is not None:
            raise self.error(row, "needs a value. Fill it in or remove the row.")
        texts: list[str] = pc.replace_substring_regex(self.cells, f"^'({FORMULA})", r"\1").to_pylist()
        return texts

    def categories(self) -> tuple[list[str], NDArray[np.intp]]:
        """The distinct texts, and each row's index into them."""
        distinct = pc.unique(self.cells)
        labels = replace(self, cells=distinct).texts(missing=True)
        return labels, np.asarray(pc.index_in(self.cells, distinct), dtype=np.intp)

    def numbers(
        self, *, missing: bool = False, minimum: float | None = None, unit: str | None = None
    ) -> NDArray[np.float64]:
        """Finite numbers; with `missing`, NaN for N/A. The header and cells may name `unit`, and no other."""
        plain = self.plain_numbers(missing=missing, unit=unit)
        values = np.array(pc.cast(plain, pa.float64()), dtype=np.float64)
        self.require(~np.isinf(values), "is too large. Check its exponent.")
        if minimum is not None:
            self.require(~(values < minimum), f"is below {minimum:g}. Correct it or remove the row.")
        return values

    def optional_numbers(self, unit: str | None = None) -> list[float | None]:
        """From 0 up, with None for N/A."""
        values = self.numbers(missing=True, minimum=0, unit=unit).tolist()
        return [None if np.isnan(value) else value for value in values]

    def integers(self, *, minimum: int | None = None) -> NDArray[np.int64]:
        values = self.numbers(minimum=minimum)
        self.require(values == np.floor(values), "is not a whole number. Correct it or remove the row.")
        self.require(np.abs(values) <= 2**53, "is too large. Correct it or remove the row.")
        return values.astype(np.int64)

    def plain_numbers(self, *, missing: bool = False, unit: str | None = None) -> Any:
        """The cells in machine format: a decimal point, no grouping, no unit, and null for N/A."""
        if unit and self.unit and not same_unit(unit, self.unit):
            raise BadInput(
                f"{self.source.path}: column '{self.name}' must be in {unit}. Convert it, and its header."
            )
        if first_match(self.cells, r"^-?\d+$", invert=True) is None:
            return self.cells
        absent = self.absent()
        if not missing:
            self.require(~absent, "needs a number. Fill it in or remove the row.")
        cells = _tidy(pc.if_else(pa.array(absent), None, self.cells), unit)
        mark = self._decimal_mark(cells)
        point, group = f"[{mark}]", f"[{_OTHER_MARK[mark]} ']"
        number = rf"^-?((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)({point}\d*)?|{point}\d+)([eE][-+]?\d+)?$"
        if (row := first_match(cells, number, invert=True)) is not None:
            example = f"12{mark}5 {unit or ''}".strip()
            raise self.error(row, f"is not a number like {example}. Correct it or remove the row.")
        return pc.replace_substring(pc.replace_substring_regex(cells, group, ""), mark, ".")

    def _decimal_mark(self, cells: Any) -> str:
        marks = decimal_marks(cells)
        if len(marks) == 2:
            row = max(first_match(cells, _unambiguous(mark)) or 0 for mark in marks)
            raise self.error(row, "has a different decimal mark from the rows above. Use one throughout.")
        if marks:
            return marks.pop()
        # An unquoted comma cannot stand in a comma-separated number, so a quoted one proves nothing.
        ambiguous = {".": r"^-?\d{1,3},\d{3}$", ",": None, None: r"^-?\d{1,3}[.,]\d{3}$"}
        pattern = ambiguous[self.source.decimal_mark]
        if pattern and (at := first_match(cells, pattern)) is not None:
            whole, part = re.split("[.,]", cells[at].as_py())
            raise self.error(
                at, f"may be a fraction or thousands. Write it as {whole}.{part}0 or as {whole}{part}."
            )
        return self.source.decimal_mark or "."


def _tidy(cells: Any, unit: str | None) -> Any:
    if first_match(cells, r"[^\x00-\x7f]") is not None:
        minus = {ord("\N{MINUS SIGN}"): "-", ord("\N{RIGHT SINGLE QUOTATION MARK}"): "'"}
        texts = [text and unicodedata.normalize("NFKC", text).translate(minus) for text in cells.to_pylist()]
        cells = pa.array(texts, pa.string())
    label = rf"|^{re.escape(unit)} *| *{re.escape(unit)}$" if unit else ""
    return pc.replace_substring_regex(cells, rf"(?i)^\+{label}", "")
