"""The latest rates of a run: requests as they are sent, and tokens as they arrive."""

import itertools
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.messages import RecordBatch
from migload.load.outcomes import NEVER, Status
from migload.run.live import Rows

# Reports come four times a second. A rate is over the last second, or up to ten if that holds few requests.
_SPANS = (4, 12, 40)
_ENOUGH = 50


class _Totals(NamedTuple):
    at_s: float
    scheduled: Floats
    texts: Floats


class Rates:
    """All figures are by workload."""

    def __init__(self, workloads: int) -> None:
        self._size, none = workloads, np.zeros(workloads)
        self._totals: dict[int, deque[_Totals]] = defaultdict(
            lambda: deque([_Totals(0, none, none)], maxlen=_SPANS[-1] + 1)
        )
        self._ended_texts: dict[int, Floats] = defaultdict(none.copy)
        """These two are by worker."""
        self._counted = np.zeros((3, workloads))
        """The tokens and the events of the answers that have a count, and the answers that have none."""

    def add(self, batch: RecordBatch, ended: Rows) -> None:
        streams = ended[ended["texts"] > 0]
        counted = streams["output_tokens"] != NEVER
        tokens, texts = streams["output_tokens"], streams["texts"]
        columns = texts, tokens * counted, texts * counted, ~counted & (streams["status"] == Status.OK)
        sums = [np.bincount(streams["workload"], column, self._size) for column in columns]
        self._ended_texts[batch.worker] += sums[0]
        self._counted += sums[1:]
        all_texts = self._ended_texts[batch.worker] + (batch.open_texts or 0)
        scheduled = np.zeros(self._size) + (batch.scheduled or 0)
        self._totals[batch.worker].append(_Totals(batch.at_ns / NS_PER_S, scheduled, all_texts))

    def offered_rps(self) -> list[float]:
        rates = self._over(_SPANS[0], "scheduled")
        for shorter, longer in itertools.pairwise(_SPANS):
            rates = np.where(rates * shorter / _SPANS[0] < _ENOUGH, self._over(longer, "scheduled"), rates)
        return list(map(float, rates))

    def tokens_per_s(self) -> list[float | None]:
        """An event is taken to be as large as those of the answers so far. None if they had no count."""
        return [
            float(rate * tokens / texts) if texts else None if uncounted else float(rate)
            for rate, tokens, texts, uncounted in zip(
                self._over(_SPANS[0], "texts"), *self._counted, strict=True
            )
        ]

    def _over(self, reports: int, name: str) -> Floats:
        rates = np.zeros(self._size)
        for totals in self._totals.values():
            first, last = totals[max(0, len(totals) - 1 - reports)], totals[-1]
            if last.at_s > first.at_s:
                rates += (getattr(last, name) - getattr(first, name)) / (last.at_s - first.at_s)
        return rates
