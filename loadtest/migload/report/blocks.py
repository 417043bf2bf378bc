"""What a report is made of. Blocks hold plain text; HTML, Markdown and the terminal each escape it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal
from urllib.parse import quote

Tone = Literal["good", "bad", "warn", "plain"]

# A table's width on a phone. Each column's padding takes two of them.
_PHONE_CHARACTERS = 47
_LONGEST_WORD = 17
_VERDICT_TONES: dict[str, Tone] = {"met": "good", "missed": "bad", "invalid": "warn"}


@dataclass(frozen=True)
class Toned:
    """Text that is coloured as good, bad or a warning."""

    text: str
    tone: Tone

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Linked:
    """Text that leads to another file, by its path from this report's folder."""

    text: str
    path: str

    @property
    def href(self) -> str:
        return f"./{quote(self.path)}"

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Links:
    """Text that several links follow, as in `mean of 1, 2`."""

    text: str
    links: Sequence[Linked]

    def __str__(self) -> str:
        return f"{self.text} {', '.join(map(str, self.links))}"


Cell = str | Toned | Linked | Links


def verdict_tone(verdict: str) -> Tone:
    return _VERDICT_TONES.get(verdict, "plain")


def verdict_cell(verdict: str, conclusive: bool = True) -> Toned:
    note = " (not conclusive)" if not conclusive and verdict in ("met", "missed") else ""
    return Toned("no SLO" if verdict == "none" else verdict + note, verdict_tone(verdict))


@dataclass(frozen=True)
class Grid:
    """A table. In the terminal, a newline in a heading breaks it there."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    deciding: Sequence[str] = ()
    """The headings of the columns that a narrow screen shows right after the first, with no scrolling."""

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, Cell]]) -> "Grid":
        """From rows that map the same headings to their cells."""
        rows = list(rows)
        return cls(list(rows[0]) if rows else [], [list(row.values()) for row in rows])

    def decided_by(self, *headings: str) -> "Grid":
        """A phone has room for about three. Headings that the table lacks are passed over."""
        return replace(self, deciding=headings)

    @property
    def in_view(self) -> dict[int, float]:
        """The columns that a narrow screen shows first, in that order, each with its share of the width."""
        named = (self.header.index(heading) for heading in self.deciding if heading in self.header)
        first = list(dict.fromkeys([0, *(named if self.deciding else range(len(self.header))[:3])]))
        texts = [[self.header[at], *(str(row[at]) for row in self.rows)] for at in first]
        return dict(zip(first, _shares_of_a_phone(texts), strict=True))

    @property
    def numeric(self) -> list[bool]:
        """Which columns hold figures, and so align to the right."""
        figure = re.compile(r"-$|[-+<>~$]?\d[\d,.]*(?![a-wyzA-Z\d.,:])(?! ?x ?\d)")
        return [
            at > 0 and all(figure.match(str(row[at])) for row in self.rows if str(row[at]))
            for at in range(len(self.header))
        ]

    def without_empty_columns(self) -> "Grid":
        kept = [
            at for at in range(len(self.header)) if any(str(row[at]) not in ("", "-") for row in self.rows)
        ]
        rows = [[row[at] for at in kept] for row in self.rows]
        return replace(self, header=[self.header[at] for at in kept], rows=rows)


def _shares_of_a_phone(columns: Sequence[Sequence[str]]) -> list[float]:
    """Room for each column's longest word, or else the longest are broken. The rest goes to long cells."""
    words = [1 + max(map(len, " ".join(texts).split()), default=0) for texts in columns]
    room = _PHONE_CHARACTERS - 2 * len(columns)
    most = max((n for n in range(1, _LONGEST_WORD) if sum(min(n, word) for word in words) <= room), default=1)
    widths = [min(most, word) for word in words]
    wants = [
        min(max(map(len, texts[1:]), default=0), room) - w for texts, w in zip(columns, widths, strict=True)
    ]
    wants, left = [max(want, 1) for want in wants], room - sum(widths)
    return [round((w + left * want / sum(wants)) / room, 3) for w, want in zip(widths, wants, strict=True)]


@dataclass(frozen=True)
class Notices:
    """Sentences that must not be missed, such as warnings."""

    items: Sequence[str]
    tone: Tone = "warn"


@dataclass(frozen=True)
class Code:
    """A command or a file. With a `title`, HTML shows it folded."""

    text: str
    title: str = ""


@dataclass(frozen=True)
class Facts:
    """Headline figures, as (label, value) tiles."""

    items: Sequence[tuple[str, Cell]]


@dataclass(frozen=True)
class BarSlice:
    name: str
    start: int
    size: int
    models: Sequence[str] = ()


@dataclass(frozen=True)
class GpuBar:
    """A GPU cut into slices. `width`, `start` and `size` count memory slices, or cores."""

    label: str
    width: int
    slices: Sequence[BarSlice]
