"""A report: an answer in a sentence, then sections. It is written as one offline HTML file or as Markdown."""

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from migload.common.files import write_atomically
from migload.common.text import printable
from migload.common.yaml_files import dump_yaml
from migload.report.blocks import Cell, Code, Facts, GpuBar, Grid, Linked, Links, Notices, Tone
from migload.report.charts import Chart, colour
from migload.report.conditions import servers_sentence, workloads_grid
from migload.scenario.files import stored_scenario

if TYPE_CHECKING:
    import jinja2

Block = str | Grid | Chart | GpuBar | Notices | Code | Facts
_FLAG = re.compile(r"(?<![\w-])(--[a-z][a-z-]{0,27})")


@dataclass
class Page:
    title: str
    lead: str
    """The answer, in a sentence."""
    tone: Tone = "plain"
    badges: Sequence[str] = ()
    """The figures' origin first, then such things as `untuned` or `partial`."""
    sections: list[tuple[str, list[Block]]] = field(default_factory=list)
    parent: Linked | None = None
    """The report that this one is a part of."""
    library: str | None = None
    """The path of a copy of the chart library. By default the page holds its own."""

    def section(self, title: str, *blocks: Block | None) -> Self:
        """Add the blocks that hold something, if any do. A string is a paragraph; `title` may be empty."""
        if kept := [block for block in blocks if block is not None and not _is_empty(block)]:
            self.sections.append((title, kept))
        return self

    def conditions(
        self,
        command: Sequence[str],
        scenario: Mapping[str, Any],
        *notes: str | None,
        layouts: Sequence[str] | None = None,
        setup: Grid | None = None,
    ) -> Self:
        """State the load, the SLOs and the layouts under the first section, and the command at the end.

        `notes` say what was made of that load. `layouts` are those that ran, by default all the scenario's.
        """
        if scenario:
            stored = stored_scenario(scenario)
            self.section("Load and SLOs", workloads_grid(stored), *notes, servers_sentence(stored, layouts))
            self.sections.insert(sum(not title for title, _ in self.sections[:1]), self.sections.pop())
        return self.how_to_repeat(command, scenario, setup)

    def how_to_repeat(
        self, command: Sequence[str], scenario: Mapping[str, Any] | None = None, setup: Grid | None = None
    ) -> Self:
        line = Code(_without_folder(command)) if command else None
        file = Code(dump_yaml(scenario), "The scenario, with its flags applied") if scenario else None
        return self.section("How to repeat it", line, file, setup)

    def html(self) -> str:
        blocks = [block for _, blocks in self.sections for block in blocks]
        parts = [part for block in blocks if isinstance(block, GpuBar) for part in block.slices]
        models = dict.fromkeys(model for part in parts for model in part.models)
        return _template().render(
            page=self,
            runs_of=lambda blocks: itertools.groupby(blocks, lambda block: type(block).__name__),
            model_colours={model: colour(index) for index, model in enumerate(models)},
            charted=any(isinstance(block, Chart) for block in blocks),
            plotly=plotly_script,
            around_flags=_FLAG.split,
        )

    def markdown(self) -> str:
        """The page without its charts."""
        parts = [f"# {_text(self.title)}", f"**{_text(self.lead)}**", _text(" | ".join(self.badges))]
        for title, blocks in self.sections:
            kinds = {type(block) for block in blocks}
            if kinds not in ({Chart}, {Chart, str}):
                parts += [f"## {_text(title)}"] if title else []
                parts += ["\n".join(_markdown(block)) for block in blocks]
        return "\n\n".join(filter(None, parts)) + "\n"

    def write(self, html: Path, markdown: Path | None = None) -> None:
        write_atomically(html, self.html())
        if markdown:
            write_atomically(markdown, self.markdown())


def asset(name: str) -> str:
    return resources.files("migload.report").joinpath("assets", name).read_text("utf-8")


def plotly_script() -> str:
    return asset("plotly.min.js")


@cache
def _template() -> "jinja2.Template":
    import jinja2

    loader = jinja2.PackageLoader("migload.report", "assets")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return templates.get_template("page.html")


def _without_folder(command: Sequence[str]) -> str:
    """The result folder is no longer empty, so a command that named it would be refused."""
    words = itertools.pairwise(["", Path(command[0]).name, *command[1:]])
    return shlex.join(
        word
        for before, word in words
        if before != "--out" and word.split("=")[0] not in ("--out", "--resume")
    )


def _is_empty(block: Block) -> bool:
    match block:
        case Grid(rows=content) | Notices(items=content) | Facts(items=content):
            return not content
        case Chart():
            return not block.traces
    return not block


def _markdown(block: Block) -> Iterator[str]:
    match block:
        case str():
            yield _text(block)
        case Grid():
            yield f"| {' | '.join(map(_text, block.header))} |"
            yield f"|{'|'.join('--:' if numeric else '---' for numeric in block.numeric)}|"
            yield from (f"| {' | '.join(map(_cell, row))} |" for row in block.rows)
        case Notices():
            yield from (f"- {_text(item)}" for item in block.items)
        case Facts():
            yield from (f"- {_text(label)}: {_text(str(value))}" for label, value in block.items)
        case GpuBar():
            parts = (f"{part.name} ({', '.join(part.models) or 'idle'})" for part in block.slices)
            yield f"- {_text(block.label)}: {_text(' + '.join(parts))}"
        case Code():
            fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", block.text)))
            yield from [f"{_text(block.title)}:", ""] if block.title else []
            yield f"{fence}\n{block.text.rstrip()}\n{fence}"


def _cell(cell: Cell) -> str:
    if isinstance(cell, Links):
        return f"{_text(cell.text)} {', '.join(map(_cell, cell.links))}"
    return f"[{_text(cell.text)}]({cell.href})" if isinstance(cell, Linked) else _text(str(cell))


def _text(text: str) -> str:
    flat = " ".join(printable(text).split())
    return re.sub(r"[\\`*\[\]|~&$]|<(?![= ])|(?<!\w)_|_(?![^\W_])|^[#>]|^[-+](?= )", r"\\\g<0>", flat)
