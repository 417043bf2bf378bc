"""Seeds whose traffic is typical. Pure.

Most of a short trial's luck is in its schedule: it may hold no bad burst at all, or three. Schedules
are known in advance, so a trial can take the one whose bursts are closest to the long-run average.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from migload.results.records import Times

_CANDIDATES = 64
_MOST_DRAWS = 1_000_000
# How full the real queue is at its boundary is not known, so bursts are weighed at several levels.
_UTILISATIONS = (0.5, 0.7, 0.85)


def typical_seed(
    schedules: Callable[[int], Sequence[Times]], targets: Sequence[float], first: int, warmup_ns: int
) -> int:
    """A seed from `first` on. `schedules` gives a seed's arrival times, an array for each SLO target."""
    drawn = [schedules(first)]
    count = min(_CANDIDATES, _MOST_DRAWS // max(1, sum(map(len, drawn[0]))))
    if count < 4:
        return first
    drawn += [schedules(first + offset) for offset in range(1, count)]
    oddness = np.zeros(count)
    for target, candidates in zip(targets, zip(*drawn, strict=True), strict=True):
        if all(len(times) > 1 and times[-1] > warmup_ns for times in candidates):
            oddness += _oddness(candidates, target, warmup_ns)
    return first + int(np.argmin(oddness))


def _oddness(candidates: Sequence[Times], target: float, warmup_ns: int) -> NDArray[np.float64]:
    """How far each schedule's misses in a fixed-service queue lie from the mean of them all."""
    gap_ns = sum(int(times[-1]) for times in candidates) / sum(map(len, candidates))
    rows = np.full((len(candidates), max(map(len, candidates))), -1.0)
    for row, times in zip(rows, candidates, strict=True):
        row[: len(times)] = times
    measured = rows >= warmup_ns
    rank = int(target * (np.count_nonzero(measured) - 1))
    oddness = np.zeros(len(candidates))
    for utilisation in _UTILISATIONS:
        # Lindley's recursion, in closed form.
        waits = np.arange(rows.shape[1]) * (utilisation * gap_ns) - rows
        waits -= np.fmin.accumulate(waits, axis=1)
        misses = np.count_nonzero((waits > np.partition(waits[measured], rank)[rank]) & measured, axis=1)
        oddness += ((misses - misses.mean()) / max(misses.mean(), 1)) ** 2
    return oddness
