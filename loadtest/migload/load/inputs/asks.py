"""What each request to a language model asks for, for live and simulated runs alike."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.wording import plural
from migload.load.inputs.blocks import Blocks, Ints, TraceBlocks, bounds_of, read_blocks, runs
from migload.load.inputs.dialogues import Dialogues, read_dialogues
from migload.load.inputs.generated import draw_lengths, draw_times
from migload.load.inputs.processors import marks_of
from migload.load.schedules.rows import TraceRows
from migload.load.schedules.schedule import stream_seed
from migload.readers.prompts.conversations import Text, instructions
from migload.scenario.chains import with_load
from migload.scenario.schema import Scenario
from migload.scenario.workload import TokenLength, Workload

if TYPE_CHECKING:
    from migload.readers.tables.columns import Column

_USUAL_TOKENS = 128
_USUAL_COUNT = 1024
_MOST_TOKENS = 1_000_000
_MOST_TURNS = 2_000_000
_MOST_LIVE_ROWS = 2_000_000
# As Azure's, Mooncake's and BurstGPT's traces name them.
_USUAL_COLUMNS = {
    "prompt_tokens": ("prompt_tokens", "input_tokens", "ContextTokens", "input_length", "Request tokens"),
    "output_tokens": ("output_tokens", "GeneratedTokens", "output_length", "Response tokens"),
}


class Asked(NamedTuple):
    """A row for each request. Those of one session follow each other, in order."""

    session: Ints
    """Which of the arrivals began it."""
    turn: Ints
    """From 0. A later turn goes to the server of the turn before, however that one ended."""
    think_s: Floats
    """From the end of the turn before. 0 for a first turn."""
    prompt_tokens: Ints
    """The history included. For embeddings and rerank, those of all the texts of the request."""
    history_tokens: Ints
    """The prompt and the answer of the turn before, with which this prompt begins."""
    output_tokens: Ints
    blocks: Blocks
    """The start that it shares with other sessions: a `shared_prefix`, or a trace's `hash_ids`."""


class Asks:
    """A workload's distinct sessions, which its arrivals play. Without `turns`, each is one request.

    The arrays have an entry for each turn. A length of 0 is one that the request does not set.
    """

    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload, self.warnings, self._seed = workload, list[str](), seed
        self.sources: dict[str, str] = {}
        self._rng = np.random.default_rng(stream_seed(seed, workload.name, "payloads"))
        self._rows = TraceRows(workload, seed) if workload.arrivals.trace else None
        self.data = data = read_dialogues(workload) if workload.data else None
        self._order = self._rng.permutation(len(data) if data else 0)
        self.warnings += data.samples.warnings if data else []
        keys = ["prompt_tokens"] * (not data) + ["output_tokens"] * workload.streams_tokens
        self._columns = {key: column for key in keys if (column := self._column(key))}
        traced = {key: self._traced(key, column) for key, column in self._columns.items()}
        self.by_row = bool(traced)
        """There is a session for each request of the trace. Otherwise the sessions take turns."""
        self.count = len(next(iter(traced.values()))) if traced else workload.payloads or self._usual_count()
        turns = self._turns()
        self.starts = bounds_of(turns)
        """Session i has the turns from `starts[i]` up to `starts[i + 1]`."""
        self.turn = np.arange(self.starts[-1]) - np.repeat(self.starts[:-1], turns)
        lengths = {key: np.repeat(traced[key], turns) if key in traced else self._drawn(key) for key in keys}
        self.prompts = lengths.get("prompt_tokens", np.zeros_like(self.turn))
        """Without the history."""
        self.outputs = lengths.get("output_tokens", np.zeros_like(self.turn))
        self.think_s = np.zeros(len(self.turn))
        if workload.think:
            self.think_s[self.turn > 0] = draw_times(workload.think, len(self.turn) - self.count, self._rng)
        self.blocks = self._blocks()

    def of(self, numbers: Ints) -> Asked:
        """The requests of some arrivals. Where `by_row`, `logged_arrivals` gives a live run's numbers.

        0, 1, 2 and so on play the sessions in turn, or a trace's rows in order and then again.
        """
        starts, places = runs(self.starts, numbers % self.count)
        session = np.repeat(np.arange(len(numbers)), np.diff(starts))
        history = self.history[places]
        return Asked(
            session=session,
            turn=self.turn[places],
            think_s=self.think_s[places],
            prompt_tokens=history + self.new_tokens[places],
            history_tokens=history,
            output_tokens=self.outputs[places],
            blocks=self._shared(numbers).take(session),
        )

    @property
    def trace_columns(self) -> list["Column"]:
        """Those that its requests are made from."""
        ids = self._rows.table.find("hash_ids") if self._rows and self.blocks else None
        return [column for column in (*self._columns.values(), ids) if column is not None]

    def check_live(self) -> None:
        """Each worker of a live run holds every row."""
        if self._rows and self.by_row and self.count > _MOST_LIVE_ROWS:
            raise BadInput(
                f"{self._rows.table.path} gives the lengths of {self.count:,} requests, and a live run's "
                f"limit is {_MOST_LIVE_ROWS:,}. Play a part of it, with 'start' and 'length'."
            )

    @property
    def mean_turns(self) -> float:
        return len(self.turn) / self.count

    @cached_property
    def new_tokens(self) -> Ints:
        """What each turn adds. Those of `data` are judged by its size, since only a server can count them."""
        if not self.data:
            return self.prompts * self.workload.batch
        shared = self.workload.shared_prefix
        own: Ints = np.maximum(self.data.tokens[self.items], 1).sum(axis=1)
        own[self.turn == 0] += shared.tokens * self.workload.batch if shared else 0
        return own

    @cached_property
    def history(self) -> Ints:
        return self.before(self.new_tokens + self.outputs)

    @cached_property
    def images(self) -> Ints:
        """Those that each turn adds. No length here counts their tokens."""
        return self.data.images[self.items[:, 0]] if self.data else np.zeros_like(self.turn)

    def before(self, amounts: NDArray[Any]) -> NDArray[Any]:
        """For each turn, the total of those before it in its session."""
        totals = np.cumsum(amounts) - amounts
        own: NDArray[Any] = totals - totals[np.arange(len(totals)) - self.turn]
        return own

    @cached_property
    def items(self) -> Ints:
        """For each turn, the items of the data that it sends."""
        assert self.data
        if self.data.has_later_turns:
            firsts = self.data.starts[np.resize(self._order, self.count)]
            items: Ints = np.repeat(firsts, np.diff(self.starts)) + self.turn
            return items[:, None]
        return np.resize(self._order, (len(self.turn), self.workload.batch))

    def texts(self, index: int) -> list[Text]:
        """Those that a turn adds."""
        if not self.data:
            return []
        rows = [self.data.texts(item) for item in self.items[index].tolist()]
        if self.turn[index] and isinstance(text := rows[0][0], list) and not self.data.has_later_turns:
            return [text[len(instructions(text)) :]]
        return [*rows[0][:-1], *(row[-1] for row in rows)]

    def _usual_count(self) -> int:
        if not self.data:
            return _USUAL_COUNT
        count = -(-len(self.data) // self.workload.batch)
        outputs = self.workload.output_tokens
        varied = self.workload.turns or (outputs and len(outputs.choice) != 1)
        return count * max(1, _USUAL_COUNT // count) if varied else count

    def _turns(self) -> Ints:
        wanted, data = self.workload.turns, self.data
        if not wanted:
            return np.ones(self.count, np.int64)
        limits = [] if wanted.all else [np.array(draw_lengths(wanted, self.count, self._rng))]
        if data and data.has_later_turns:
            limits.append(np.diff(data.starts)[np.resize(self._order, self.count)])
        turns: Ints = np.min(limits, axis=0)
        if turns.sum() > _MOST_TURNS:
            raise BadInput(
                f"The distinct sessions of '{self.workload.name}' have {turns.sum():,} turns, and the limit "
                f"is {_MOST_TURNS:,}. Lower 'turns', or give it a part of its data or its trace."
            )
        return turns

    def _column(self, key: str) -> "Column | None":
        """A trace's own lengths are used unless the workload gives others."""
        wanted: TokenLength | None = getattr(self.workload, key)
        if not self._rows or (wanted and not wanted.column):
            return None
        if wanted and wanted.column:
            return self._rows.table.column(wanted.column)
        return self._rows.table.find(*_USUAL_COLUMNS[key]) if self._rows.is_log else None

    def _traced(self, key: str, column: "Column") -> Ints:
        assert self._rows
        wanted: TokenLength | None = getattr(self.workload, key)
        lengths = column.integers(minimum=0)
        most = wanted.max if wanted else None
        column.require((lengths <= _MOST_TOKENS) | bool(most), "is over a million tokens. Correct it.")
        lengths = lengths[self._rows.played]
        if empty := int(np.count_nonzero(lengths == 0)):
            self.warnings.append(f"'{column.name}' is 0 in {plural(empty, 'row')}, which ask for 1 token.")
        self.sources[key] = f"column '{column.name}' of {self._rows.table.path.name}"
        if most and (cut := int(np.count_nonzero(lengths > most))):
            self.sources[key] += f", with {plural(cut, 'row')} cut to {most:,}"
        return np.clip(lengths, 1, most)

    def _drawn(self, key: str) -> Ints:
        wanted: TokenLength | None = getattr(self.workload, key)
        if not wanted and self.data and self.data.answer_tokens.any():
            return self._recorded(self.data)
        self.sources[key] = f"'{key}'" if wanted else f"the default, as there is no '{key}'"
        wanted = wanted or TokenLength(choice=(_USUAL_TOKENS,))
        return np.array(draw_lengths(wanted, len(self.turn), self._rng))

    def _recorded(self, data: Dialogues) -> Ints:
        self.sources["output_tokens"] = "the data's answers, at four bytes a token"
        tokens = data.answer_tokens[self.items[:, 0]]
        return np.where(tokens, tokens, int(np.median(data.answer_tokens[data.answer_tokens > 0])))

    def _blocks(self) -> TraceBlocks | None:
        workload, rows = self.workload, self._rows
        if not (rows and rows.is_log and (column := rows.table.find("hash_ids"))):
            return None
        lengths = self._columns.get("prompt_tokens")
        if rival := next((key for key in ("turns", "shared_prefix") if getattr(workload, key)), None):
            why = f"it has '{rival}'"
        elif not lengths or not workload.streams_tokens:
            why = "its prompts are not those of the trace"
        elif blocks := read_blocks(column, rows.played, lengths.integers(minimum=0)[rows.played]):
            if rows.volume != 1:
                self.warnings.append(
                    f"The trace of '{workload.name}' is played at another volume, so its prompts share less "
                    "than its 'hash_ids' say. `scale: time` keeps all that they share."
                )
            return blocks
        else:
            why = f"no size of block makes them add up to '{lengths.name}'"
        self.warnings.append(
            f"The 'hash_ids' of the trace of '{workload.name}' are not replayed, since {why}. "
            "So its prompts may share less than they did."
        )
        return None

    def _shared(self, numbers: Ints) -> Blocks:
        if self.blocks:
            return self.blocks.of(numbers)
        if not (shared := self.workload.shared_prefix):
            return Blocks(np.empty(0, np.int64), np.zeros(len(numbers) + 1, np.int64), 0)
        rng = np.random.default_rng(stream_seed(self._seed, self.workload.name, "prefixes"))
        return Blocks(
            rng.integers(shared.count, size=len(numbers)), np.arange(len(numbers) + 1), shared.tokens
        )


def asks_in(scenario: Scenario, workload: Workload) -> Asks:
    """A later step takes its lengths from its chain's trace."""
    return asks_of(with_load(scenario.workloads, workload), scenario.seed)


def asks_of(workload: Workload, seed: int) -> Asks:
    """The same one while its files stay the same, since a plan asks for it many times."""
    trace = workload.arrivals.trace
    return _kept(_Source(workload, seed, marks_of([*workload.data, *([trace.file] if trace else [])])))


@dataclass(frozen=True)
class _Source:
    workload: Workload = field(hash=False)
    seed: int
    marks: Hashable


@lru_cache(maxsize=64)
def _kept(source: _Source) -> Asks:
    return Asks(source.workload, source.seed)
