"""Results on standard output. Nothing here reads markup, so names print as they are."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from migload.common.text import printable
from migload.report.blocks import Cell, Grid, Tone, Toned

_STYLES: dict[Tone, str] = {"good": "green", "bad": "red", "warn": "yellow", "plain": ""}

# In a notebook, rich would show an empty output for each text that it captures.
console = Console(markup=False, emoji=False, highlight=False, force_jupyter=False)


class Said(NamedTuple):
    text: str
    tone: Tone
    bold: bool


class SaidPath(NamedTuple):
    label: str
    path: object


Transcript = list[Said | SaidPath | Grid]
_transcripts: list[Transcript] = []


@contextmanager
def transcribed() -> Iterator[Transcript]:
    """Keep what the block would print, for a notebook to show."""
    _transcripts.append([])
    try:
        yield _transcripts[-1]
    finally:
        _transcripts.pop()


def say(text: str = "", tone: Tone = "plain", *, bold: bool = False, label: str = "") -> None:
    """A paragraph, wrapped between words. Further lines are indented under a `label` such as `Warning: `."""
    if _transcripts:
        _transcripts[-1].append(Said(label + text, tone, bold))
        return
    style = f"{'bold ' if bold else ''}{_STYLES[tone]}".strip()
    indent = "  " if label else ""
    for paragraph in printable(label + text).split("\n"):
        lines = Text(paragraph).wrap(console, console.width - len(indent), overflow="fold")
        for number, line in enumerate(lines):
            console.print(indent * (number > 0) + line.plain.rstrip(), style=style, soft_wrap=True)


def say_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(warning, "warn", label="Warning: ")


def say_path(label: str, path: object) -> None:
    """A path or a command on one line, so that it can be clicked or copied."""
    if _transcripts:
        _transcripts[-1].append(SaidPath(label, path))
        return
    console.print(printable(f"{label}: {path}"), soft_wrap=True)


def print_grid(grid: Grid) -> None:
    """A table that fits the terminal by folding its text. Figures are never cut."""
    if _transcripts:
        _transcripts[-1].append(grid)
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading, numeric in zip(grid.header, grid.numeric, strict=True):
        table.add_column(_text(heading), justify="right" if numeric else "left", overflow="fold")
    for row in grid.rows:
        table.add_row(*map(_text, row))
    for at, (column, numeric) in enumerate(zip(table.columns, grid.numeric, strict=True)):
        words = [*grid.header[at].split(), *(str(row[at]) for row in grid.rows)]
        if (widest := max(map(len, words), default=0)) <= 8 or numeric:
            column.width = max([widest, *map(len, grid.header[at].split("\n"))])
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def print_grids(*grids: Grid | None) -> None:
    """Those that have rows, each after an empty line."""
    for grid in grids:
        if grid and grid.rows:
            say()
            print_grid(grid)


def _text(cell: Cell) -> Text:
    return Text(printable(str(cell)), _STYLES[cell.tone] if isinstance(cell, Toned) else "")
