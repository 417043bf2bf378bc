"""What a command prints of a result, as a notebook's cell or as plain text.

The HTML has no script and no style sheet, so it needs no network, keeps the notebook's own colours, and
still shows in a notebook that is not trusted.
"""

from collections.abc import Iterable
from html import escape
from pathlib import Path
from urllib.parse import quote

from rich.text import Text

from migload.common.text import printable
from migload.report.blocks import Cell, Grid, Tone, Toned
from migload.report.terminal import Said, SaidPath, Transcript, console, print_grid, say, say_path

# They can be read on white and on black.
_COLOURS: dict[Tone, str] = {"good": "#1a8a43", "bad": "#e0443a", "warn": "#b07400", "plain": "inherit"}


def as_text(transcript: Transcript) -> str:
    with console.capture() as capture:
        for part in transcript:
            match part:
                case Said(text, tone, bold):
                    say(text, tone, bold=bold)
                case SaidPath(label, path):
                    say_path(label, path)
                case Grid():
                    print_grid(part)
    return Text.from_ansi(capture.get()).plain.strip("\n")


def as_html(transcript: Transcript) -> str:
    # Between two dollar signs, Jupyter would otherwise see a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_part, transcript))}</div>'


def _part(part: Said | SaidPath | Grid) -> str:
    match part:
        case Said(text, tone, bold):
            style = f"margin: 4px 0; color: {_COLOURS[tone]}" + "; font-weight: bold" * bold
            return f'<p style="{style}">{_text(text)}</p>' if text else ""
        case SaidPath(label, path):
            shown = f"<code>{_text(str(path))}</code>"
            if isinstance(path, Path) and path.is_file() and not path.is_absolute():
                shown = f'<a href="./{quote(str(path))}" target="_blank">{_text(str(path))}</a>'
            return f'<p style="margin: 4px 0">{_text(label)}: {shown}</p>'
        case Grid():
            sides = ["right" if numeric else "left" for numeric in part.numeric]
            head, body = _row("th", part.header, sides), "".join(_row("td", row, sides) for row in part.rows)
            return f'<table style="margin: 8px 0"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _row(tag: str, cells: Iterable[Cell], sides: list[str]) -> str:
    def element(cell: Cell, side: str) -> str:
        colour = _COLOURS[cell.tone if isinstance(cell, Toned) else "plain"]
        return f'<{tag} style="text-align: {side}; color: {colour}">{_text(str(cell))}</{tag}>'

    return f"<tr>{''.join(map(element, cells, sides))}</tr>"


def _text(text: str) -> str:
    return escape(printable(text)).replace("\n", "<br>")
