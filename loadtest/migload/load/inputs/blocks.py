"""A trace's `hash_ids`: the blocks at the start of each prompt that other prompts have too."""

import json
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from migload.readers.tables.columns import Column

Ints = NDArray[np.int64]

# Mooncake's blocks, then those of other published traces.
_SIZES = (512, 16, 32, 64, 128, 256, 1024)
# A block that this share of the prompts has, and at least this many, is a system prompt and no one user's.
_COMMON_SHARE, _COMMON_ROWS = 0.05, 20


class Blocks(NamedTuple):
    """Two prompts have the same id only where they are alike up to the end of that block."""

    ids: Ints
    starts: Ints
    """Prompt i begins with the blocks `ids[starts[i] : starts[i + 1]]`. The rest of it is its own."""
    tokens: int
    """Of one block. A prompt may end within its last."""

    def take(self, rows: Ints) -> "Blocks":
        starts, places = runs(self.starts, rows)
        return Blocks(self.ids[places], starts, self.tokens)

    def repeated_share(self, lengths: Ints) -> float:
        """Of the tokens of prompts with these lengths, those in blocks that an earlier one had."""
        again = np.ones(len(self.ids), bool)
        again[np.unique(self.ids, return_index=True)[1]] = False
        counts = np.diff(bounds_of(again)[self.starts])
        return float(np.minimum(counts * self.tokens, lengths).sum() / lengths.sum())


class TraceBlocks(NamedTuple):
    blocks: Blocks
    common: int
    """The ids below this stay the same when the trace repeats or is added to. Other users bring the rest."""

    def of(self, numbers: Ints) -> Blocks:
        """For arrivals with these `Pacer.numbers`."""
        laps, rows = np.divmod(numbers, len(self.blocks.starts) - 1)
        ids, starts, tokens = self.blocks.take(rows)
        laps = np.repeat(laps, np.diff(starts))
        kept = (ids < self.common) | (laps >= 0)
        ids = np.where(ids < self.common, ids, ids + laps * (self.blocks.ids.max(initial=0) + 1))
        return Blocks(ids[kept], bounds_of(kept)[starts], tokens)


def bounds_of(sizes: Ints | NDArray[np.bool_] | list[int]) -> Ints:
    """Where runs of these sizes start, and where the last ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def runs(starts: Ints, chosen: Ints) -> tuple[Ints, Ints]:
    """Some runs of an array, end to end: their new starts, and where each item was."""
    sizes = starts[chosen + 1] - starts[chosen]
    new = bounds_of(sizes)
    return new, np.arange(new[-1]) + np.repeat(starts[chosen] - new[:-1], sizes)


def read_blocks(column: "Column", rows: NDArray[np.intp], lengths: Ints) -> TraceBlocks | None:
    """Of some rows, whose prompts have these lengths. None if no size of block fits those."""
    tree: dict[tuple[int, str], int] = {}
    nodes, sizes = [], []
    for row, cell in zip(rows.tolist(), column.cells.take(rows).to_pylist(), strict=True):
        node, named = -1, _listed(cell)
        if named is None:
            raise column.error(row, "is not a list of ids, such as [0, 14, 15]. Correct it.")
        nodes += [node := tree.setdefault((node, str(name)), len(tree)) for name in named]
        sizes.append(len(named))
    counts = np.array(sizes)
    fits = (size for size in _SIZES if ((np.abs(lengths - counts * size) < size) | (counts == 0)).all())
    if not (size := next(fits, 0)):
        return None
    ids = np.array(nodes, np.int64)
    uses = np.bincount(ids)
    shared = uses[ids] > 1
    ranks = np.argsort(np.argsort(-uses, kind="stable"))
    common = int(np.count_nonzero(uses >= max(_COMMON_ROWS, _COMMON_SHARE * len(rows))))
    return TraceBlocks(Blocks(ranks[ids[shared]], bounds_of(shared)[bounds_of(counts)], size), common)


def _listed(cell: str) -> list[object] | None:
    try:
        named = json.loads(cell or "[]")
    except (ValueError, RecursionError):
        return None
    return named if isinstance(named, list) else None
