"""A run while it goes on: its clock, the end of its warm-up, its records and its open requests.

A frozen or slowing server shows only in the requests that have yet to end.
"""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from migload.common.units import NS_PER_S
from migload.load.messages import RecordBatch
from migload.load.outcomes import NEVER, Status
from migload.results.filling import longer_warmup_s, longest_warmup_s
from migload.results.records import ROW, Records
from migload.results.storage import ErrorTable
from migload.scenario.schema import Scenario

Rows = NDArray[np.void]
# The engines must hear that the warm-up goes on before it ends. They report four times a second.
_NOTICE_S = 0.55


class Progress:
    """What `watch` sees. Memory grows with the run only if `keep` is set."""

    def __init__(self, scenario: Scenario, workers: int, servers: int, *, keep: bool) -> None:
        self.now_s = 0.0
        """On the records' clock."""
        self.filling = scenario.warmup < longest_warmup_s(scenario)
        """The warm-up may yet be prolonged."""
        self.latest = {worker: RecordBatch(worker, b"", [], 0) for worker in range(workers)}
        self._scenario = scenario
        self._keep = keep
        self._errors = ErrorTable()
        self._kept = [np.empty(0, ROW)]
        self._silence = Silence(servers)

    @property
    def warmup_s(self) -> float:
        return self._scenario.warmup

    @property
    def elapsed_s(self) -> float:
        """The measured time so far. It is negative during the warm-up."""
        return self.now_s - self.warmup_s

    @property
    def reported_s(self) -> float:
        """Every worker has told of its requests up to this time on the records' clock."""
        return min(batch.at_ns for batch in self.latest.values()) / NS_PER_S

    @property
    def settled_s(self) -> float:
        """Every request scheduled in this much of the measured time has ended."""
        return min(batch.settled_ns for batch in self.latest.values()) / NS_PER_S - self.warmup_s

    @property
    def oldest_open_s(self) -> float:
        """At least how long the oldest open request has waited. Reports come four times a second."""
        return max(0.0, self.elapsed_s - self.settled_s - 0.3)

    def silent_s(self) -> list[float]:
        """By endpoint, how long it has had a request open and sent no answer and no part of one."""
        lengths_s: list[float] = (self._silence.lengths_ns() / NS_PER_S).tolist()
        return lengths_s

    def records(self) -> Records:
        """The measured requests that have ended. The slow ones among the latest are not here yet."""
        self._kept = [np.concatenate(self._kept)]
        return self.as_records(self._kept[0]).between(self.warmup_s, self.now_s + 1)

    def settled(self) -> Records:
        return self.records().between(0, self.warmup_s + self.settled_s)

    def as_records(self, rows: Rows) -> Records:
        return Records.from_rows(rows, self._errors.messages)

    def add(self, batch: RecordBatch) -> Rows:
        """Gives the rows of the requests that it says have ended."""
        rows = self._errors.decode(vars(batch))
        self.latest[batch.worker] = batch
        self._silence.add(batch, rows)
        if self._keep or self.filling:
            self._kept.append(rows)
        return rows

    def prolong_warmup(self) -> bool:
        """Shortly before the warm-up ends, make it longer if the servers have not filled. True if it was."""
        if not self.filling or self.reported_s < max(self.warmup_s - _NOTICE_S, self.warmup_s / 2):
            return False
        rows = np.concatenate([*self._kept, *map(open_rows, self.latest.values())])
        if warmup_s := longer_warmup_s(self._scenario, self.as_records(rows), self.reported_s):
            self._scenario = self._scenario.model_copy(update={"warmup": float(warmup_s)})
        self.filling = bool(warmup_s) and self.warmup_s < longest_warmup_s(self._scenario)
        if not (self.filling or self._keep):
            self._kept = [np.empty(0, ROW)]
        return bool(warmup_s)


def open_rows(batch: RecordBatch) -> Rows:
    """A row for each request that a worker has open. Where it sent only some, each stands for those near it.

    A row is done when its latest part came or, if none has, at the time of the batch.
    """
    sample = np.frombuffer(batch.open_rows, ROW)
    shown = np.bincount(sample["workload"], minlength=len(batch.open_counts))
    starts = np.cumsum(shown) - shown
    picks = [
        start + np.arange(count) * size // count
        for start, size, count in zip(starts, shown, batch.open_counts, strict=True)
        if count
    ]
    return sample[np.concatenate(picks)] if picks else sample


class Silence:
    """For how long each server has had a request open and sent nothing."""

    def __init__(self, servers: int) -> None:
        self._since_ns = np.zeros(servers, np.int64)
        self._waiting: dict[int, NDArray[np.bool_]] = {}
        """By worker, the servers at which it has a request open."""
        self._at_ns = 0

    def add(self, batch: RecordBatch, ended: Rows) -> None:
        sample, since_ns = np.frombuffer(batch.open_rows, ROW), self._since_ns
        answered = ended["status"] <= Status.REJECTED
        np.maximum.at(since_ns, ended["endpoint"][answered], ended["done_ns"][answered])
        begun = sample[sample["first_ns"] != NEVER]
        np.maximum.at(since_ns, begun["endpoint"], begun["done_ns"])
        # A server that had nothing to answer has been silent only since it was next asked.
        asked_ns = np.full(len(since_ns), batch.at_ns)
        np.minimum.at(asked_ns, sample["endpoint"], sample["sent_ns"])
        np.maximum(since_ns, asked_ns, out=since_ns, where=~self._awaited())
        self._waiting[batch.worker] = asked_ns < batch.at_ns
        self._at_ns = max(self._at_ns, batch.at_ns)

    def lengths_ns(self) -> NDArray[np.int64]:
        return np.where(self._awaited(), self._at_ns - self._since_ns, 0)

    def _awaited(self) -> NDArray[np.bool_]:
        return reduce(np.logical_or, self._waiting.values(), np.zeros(len(self._since_ns), bool))
