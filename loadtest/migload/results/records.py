"""Per-request records in memory, one array a column."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from migload.common.units import NS_PER_S
from migload.load.outcomes import (
    CODES,
    DROP_MESSAGES,
    NEVER,
    OPTIONAL,
    PRESENT_WITH,
    Columns,
    DropCause,
    Status,
)
from migload.scenario.slo import LATENCY, METRICS, Bound, Slo

Times = NDArray[np.int64]
Mask = NDArray[np.bool_]

ROW = np.dtype([(name, f"<{code}") for name, code in CODES.items()])

# It stands for the messages that a full table of errors has no room for.
OTHER_ERRORS = "other errors"


def narrowed(rows: NDArray[np.void]) -> NDArray[np.void]:
    """Without the optional columns that no row has. Most runs then need a quarter of the memory."""
    absent = {name for name in OPTIONAL if (rows[PRESENT_WITH.get(name, name)] == NEVER).all()}
    return _with_columns(rows, CODES.keys() - absent)


def joined(parts: Sequence[NDArray[np.void]]) -> NDArray[np.void]:
    """Narrowed rows, with each column that any of them has."""
    names = {name for part in parts for name in part.dtype.names or ()}
    return np.concatenate([_with_columns(part, names) for part in parts])


def _with_columns(rows: NDArray[np.void], names: set[str]) -> NDArray[np.void]:
    if (own := set(rows.dtype.names or ())) == names:
        return rows
    result = np.empty(len(rows), [(name, ROW[name]) for name in CODES if name in names])
    for name in names:
        result[name] = rows[name] if name in own else NEVER
    return result


def start_times(scheduled_ns: Times, chain_ns: Times | None) -> Times:
    return scheduled_ns if chain_ns is None else np.where(chain_ns == NEVER, scheduled_ns, chain_ns)


@dataclass(frozen=True)
class Records(Columns):
    """Rows in order of `started_ns`.

    `workload` and `endpoint` index the manifest's lists, and `error` indexes `errors`.
    """

    errors: tuple[str, ...] = ("",)

    @classmethod
    def punctual(
        cls,
        scheduled_ns: Times,
        done_ns: Times,
        *,
        workload: int | NDArray[Any] = 0,
        endpoint: int | NDArray[Any] = 0,
        status: int | NDArray[Any] = Status.OK,
    ) -> Self:
        """The records of a generator that is never late, such as a simulated one."""

        def column(values: int | NDArray[Any], kind: type[np.integer[Any]]) -> NDArray[Any]:
            return np.broadcast_to(np.asarray(values, kind), len(scheduled_ns))

        return cls(
            workload=column(workload, np.uint16),
            endpoint=column(endpoint, np.uint16),
            status=column(status, np.uint8),
            scheduled_ns=scheduled_ns,
            sent_ns=scheduled_ns,
            done_ns=done_ns,
            late_ns=column(0, np.int64),
            error=column(0, np.uint16),
        )

    @classmethod
    def from_rows(cls, rows: NDArray[np.void], errors: tuple[str, ...] = ("",)) -> Self:
        chain_ns = rows["chain_ns"] if "chain_ns" in (rows.dtype.names or ()) else None
        order = np.argsort(start_times(rows["scheduled_ns"], chain_ns), kind="stable")
        # The fields of a packed row are unaligned, and indexing them in place is several times slower.
        columns: dict[str, Any] = {name: rows[name].copy()[order] for name in rows.dtype.names or ()}
        return cls(**columns, errors=errors)

    def __len__(self) -> int:
        return len(self.scheduled_ns)

    def take(self, rows: Mask | NDArray[np.intp] | slice) -> Self:
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        columns: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        columns = {n: c[rows] if isinstance(c, np.ndarray) else c for n, c in columns.items()}
        return type(self)(**columns)

    def between(self, start_s: float, end_s: float) -> Self:
        """The requests of a window, without a copy."""
        start, end = np.searchsorted(self.started_ns, [round(start_s * NS_PER_S), round(end_s * NS_PER_S)])
        return self.take(slice(start, end))

    @cached_property
    def started_ns(self) -> Times:
        """The time that puts a request in a window: when it was scheduled, or the first step of its chain."""
        return start_times(self.scheduled_ns, self.chain_ns)

    @cached_property
    def ok(self) -> Mask:
        return np.equal(self.status, int(Status.OK))

    def waited(self) -> Self:
        """Those that tell of a queue. A timeout waited at least that long, and other failures say nothing."""
        return self.take(self.ok | (self.status == Status.TIMEOUT))

    def dropped_for(self, cause: DropCause) -> Mask:
        if self.drop_cause is not None:
            return np.equal(self.drop_cause, cause)
        # The first release stored the cause only as the request's error message.
        return np.array([text == DROP_MESSAGES[cause] for text in self.errors])[self.error]

    def values_ns(self, metric: str = LATENCY) -> Times:
        """What a bound on `metric` limits. It means something only where `ok`."""
        column: Times | None = getattr(self, METRICS[metric].column)
        if not METRICS[metric].from_schedule:
            return np.zeros(len(self), np.int64) if column is None else np.maximum(column, 0)
        if column is None or column is self.done_ns:
            return self.done_ns - self.scheduled_ns
        return np.where(column == NEVER, self.done_ns, column) - self.scheduled_ns

    def observed_ns(self, metric: str) -> Times | None:
        """The values of the `ok` requests that have one, or None if `metric` was not recorded."""
        name = METRICS[metric].column
        evidence = getattr(self, PRESENT_WITH.get(name, name))
        if evidence is None or (evidence == NEVER).all():
            return None
        return self.values_ns(metric)[self.observed(metric)]

    def observed(self, metric: str) -> Mask:
        """The `ok` requests that have a value of a recorded `metric`."""
        facts = METRICS[metric]
        return self.ok if facts.from_schedule else self.ok & (getattr(self, facts.column) != NEVER)

    def shows(self, metric: str) -> bool:
        """Whether these requests say anything about `metric`. Lone responses say nothing about gaps."""
        if not METRICS[metric].needs:
            return True
        column = getattr(self, METRICS[metric].column)
        return column is not None and bool((column[self.ok] != NEVER).any())

    def within(self, bound: Bound) -> Mask:
        return self.keeps_to(bound) if self.shows(bound.metric) else np.zeros(len(self), bool)

    def good(self, slo: Slo | None) -> Mask:
        """The requests that count towards goodput: those within every bound."""
        return reduce(np.logical_and, map(self.within, slo.bounds if slo else ()), self.ok)

    def keeps_to(self, bound: Bound) -> Mask:
        """What each request says by itself."""
        quick = self.values_ns(bound.metric) <= round(bound.limit_s * NS_PER_S)
        return self.ok & quick & ~self.unobserved(bound.metric)

    def unobserved(self, metric: str) -> Mask:
        """The answers whose times between tokens were not seen. An answer of one token has none to see."""
        if not METRICS[metric].needs or self.asked_output_tokens is None:
            return np.zeros(len(self), bool)
        unseen: Mask = self.ok & (self.asked_output_tokens != NEVER)
        if (column := getattr(self, METRICS[metric].column)) is not None:
            unseen &= column == NEVER
        if self.output_tokens is not None:
            unseen &= self.output_tokens != 1
        return unseen

    def timed_out_within(self, limit_s: float) -> Mask:
        """The requests that we gave up on while an answer within `limit_s` was still possible."""
        early: Mask = self.values_ns() < round(limit_s * NS_PER_S)
        return early & np.equal(self.status, int(Status.TIMEOUT))

    def cut_off_streams(self) -> Mask:
        """The answers that timed out while their tokens still came. Their times are the least possible."""
        if self.tpot_ns is None:
            return np.zeros(len(self), bool)
        flowing: Mask = self.tpot_ns != NEVER
        return flowing & np.equal(self.status, int(Status.TIMEOUT))
