"""Simulated answers as a run's records."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.outcomes import NEVER, Columns, Status
from migload.results.records import Records, Times
from migload.scenario.slo import METRICS
from migload.simulation.compiled import compiled
from migload.simulation.luck import Stalls
from migload.simulation.seam import Answers, Column

Rows = NDArray[np.intp] | slice

_OK, _TIMEOUT, _REJECTED = map(int, (Status.OK, Status.TIMEOUT, Status.REJECTED))
_ON_CLOCK = {metric.column for metric in METRICS.values() if metric.from_schedule}


def picked(column: Column, rows: Rows) -> Column:
    return column if isinstance(column, int) else column[rows]


def joined(parts: Sequence[Column], counts: Sequence[int]) -> Column:
    if len(parts) == 1 or all(isinstance(part, int) and part == parts[0] for part in parts):
        return parts[0]
    return np.concatenate([np.broadcast_to(part, n) for part, n in zip(parts, counts, strict=True)])


def gathered(parts: Sequence[tuple[NDArray[np.intp], Answers]], count: int) -> Answers:
    """The answers of several servers, each in the rows of its requests."""
    done_s, observed = np.empty(count), dict[str, NDArray[Any]]()
    sent_s = np.zeros(count) if any(answers.sent_s is not None for _, answers in parts) else None
    for rows, answers in parts:
        done_s[rows] = answers.done_s
        if sent_s is not None and answers.sent_s is not None:
            sent_s[rows] = answers.sent_s
        for name, column in answers.observed.items():
            if name not in observed:
                observed[name] = np.full(count, NEVER, column.dtype)
            observed[name][rows] = column
    return Answers(done_s, [busy_s for _, answers in parts for busy_s in answers.busy_s], observed, sent_s)


def as_ns(times_s: Floats) -> Times:
    return np.rint(times_s * NS_PER_S, out=np.empty(len(times_s), np.int64), casting="unsafe")


def as_records(
    at_s: Floats, answers: Answers, rows: Rows, timeout_s: float, clock: Stalls, **columns: Any
) -> Records:
    scheduled_ns, done_ns = np.empty((2, len(at_s)), np.int64)
    status = np.empty(len(at_s), np.uint8)
    _end(
        at_s, clock.restored(answers.done_s[rows]), round(timeout_s * NS_PER_S), scheduled_ns, done_ns, status
    )
    observed: dict[str, Any] = {name: column[rows] for name, column in answers.observed.items()}
    for name in observed.keys() & _ON_CLOCK:
        times_ns = as_ns(clock.restored(observed[name] / NS_PER_S))
        observed[name] = np.where((observed[name] == NEVER) | (times_ns > done_ns), NEVER, times_ns)
    return replace(Records.punctual(scheduled_ns, done_ns, status=status, **columns), **observed)


@compiled
def _end(
    at_s: Floats, done_s: Floats, timeout_ns: int, scheduled_ns: Times, done_ns: Times, status: NDArray[Any]
) -> None:
    """A request that outlasts the timeout ends there, whenever its server is done with it."""
    for row in range(len(at_s)):
        rejected = done_s[row] == np.inf
        start_ns = np.int64(at_s[row] * NS_PER_S + 0.5)
        end_ns = start_ns if rejected else np.int64(done_s[row] * NS_PER_S + 0.5)
        scheduled_ns[row], done_ns[row] = start_ns, min(end_ns, start_ns + timeout_ns)
        status[row] = _REJECTED if rejected else _TIMEOUT if end_ns > start_ns + timeout_ns else _OK


def moved(records: Records, at_s: Floats) -> Records:
    """The same requests, scheduled at other times."""
    by_ns = as_ns(at_s) - records.scheduled_ns
    times = {name: getattr(records, name) for name in ("scheduled_ns", "sent_ns", *_ON_CLOCK)}
    known: dict[str, Any] = {
        name: np.where(ns == NEVER, NEVER, ns + by_ns) for name, ns in times.items() if ns is not None
    }
    return replace(records, **known)


def merged(parts: Sequence[Records]) -> Records:
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate([part.started_ns for part in parts]), kind="stable")
    columns: dict[str, Any] = {}
    for name in (column.name for column in fields(Columns)):
        own = [getattr(part, name) for part in parts]
        if known := [column for column in own if column is not None]:
            filled = [known[0].dtype.type(NEVER) if column is None else column for column in own]
            columns[name] = picked(joined(filled, list(map(len, parts))), order)
    return Records(**columns)
