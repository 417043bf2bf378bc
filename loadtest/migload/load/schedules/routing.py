"""Which of a model's servers gets the next request."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Picker = Callable[[], int]

_CELLS = 4096


def route_sequence(
    routing: str, weights: Sequence[float], count: int, seed: int | Sequence[int]
) -> NDArray[np.intp]:
    """The first `count` choices, as indexes into `weights`, of a routing that needs no feedback."""
    return next(_batches(routing, weights, count + len(weights), seed))[:count]


def picker(
    routing: str,
    endpoints: Sequence[int],
    weights: Sequence[float],
    outstanding: list[int],
    seed: Sequence[int],
) -> Picker:
    """A function that gives the next endpoint. `outstanding` is the live count for every endpoint."""
    if len(endpoints) == 1:
        return itertools.repeat(endpoints[0]).__next__
    if routing == "least-outstanding":
        return _least_outstanding(list(zip(endpoints, weights, strict=True)), outstanding)
    chosen = (np.asarray(endpoints)[batch].tolist() for batch in _batches(routing, weights, 256, seed))
    return itertools.chain.from_iterable(chosen).__next__


def _batches(
    routing: str, weights: Sequence[float], size: int, seed: int | Sequence[int]
) -> Iterator[NDArray[np.intp]]:
    shares = np.asarray(weights, float) / sum(weights)
    rng = np.random.default_rng(seed)
    if routing == "random":
        yield from _random(shares, size, rng)
    # Server i takes its kth turn at (k + phase) / share, which spreads each one's turns evenly. The
    # phases differ by seed, so that workers do not all start on the same server.
    phases = (rng.permutation(len(shares)) + 0.5) / len(shares)
    taken = np.zeros(len(shares), np.intp)
    for end in itertools.count(size, size):
        due = np.ceil(end * shares - phases).astype(np.intp)
        servers = np.repeat(np.arange(len(shares)), due - taken)
        turns = np.concatenate([np.arange(first, last) for first, last in zip(taken, due, strict=True)])
        yield servers[np.argsort((turns + phases[servers]) / shares[servers], kind="stable")]
        taken = due


def _random(shares: NDArray[np.float64], size: int, rng: np.random.Generator) -> Iterator[NDArray[np.intp]]:
    """The draws of `rng.choice`. A table settles most of them, which is faster than a search for each."""
    ends = shares.cumsum() / shares.cumsum()[-1]
    firsts = ends.searchsorted(np.arange(_CELLS) / _CELLS, "right")
    while True:
        draws = rng.random(size)
        picks = firsts[(draws * _CELLS).astype(np.intp)]
        later = draws >= ends[picks]
        picks[later] = ends.searchsorted(draws[later], "right")
        yield picks


def _least_outstanding(servers: list[tuple[int, float]], outstanding: list[int]) -> Picker:
    def pick() -> int:
        best = min(servers, key=lambda server: outstanding[server[0]] / server[1])
        # Ties go to the server that has waited longest.
        servers.remove(best)
        servers.append(best)
        return best[0]

    return pick
