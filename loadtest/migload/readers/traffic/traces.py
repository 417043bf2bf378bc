"""Recorded traffic: a time for each request, the gaps between requests, or a series over time."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.units import NS_PER_S
from migload.readers.tables.dates import Times
from migload.readers.tables.times import find_time_column, stated_unit
from migload.readers.traffic.choice import series_columns
from migload.readers.traffic.own_rows import own_requests
from migload.readers.traffic.recording import Recording
from migload.readers.traffic.series import SeriesReader
from migload.readers.traffic.smoothing import underlying_rate
from migload.readers.traffic.trace_file import COUNT_NAMES, GAP_NAMES, TraceFile, file_version, open_trace
from migload.scenario.arrivals import Trace

# A clock is coarse if its steps are at least this long.
_COARSE_S = 0.005
# So many rows, this far apart and evenly so, are more likely samples than requests.
_FEWEST_SAMPLES = 5
_SAMPLED_S = 5.0
_OF_PLAYING = ("start", "length", "speed", "factor", "scale", "delay")


def read_trace(trace: Trace, names: Sequence[str]) -> Recording:
    """One workload's traffic. `names` pick its rows or columns, unless the trace gives `match`."""
    as_recorded = {key: Trace.model_fields[key].default for key in _OF_PLAYING}
    return _read(trace.placed().model_copy(update=as_recorded), tuple(names), file_version(trace))


@lru_cache(maxsize=1024)
def _read(trace: Trace, names: tuple[str, ...], version: tuple[int, int]) -> Recording:
    file = open_trace(trace)
    if trace.kind == "intervals" or (not trace.kind and _holds_gaps(file, trace)):
        recording = _from_intervals(file, trace, names)
    elif trace.kind != "timestamps" and (columns := series_columns(file, trace, names)):
        recording = SeriesReader(file, trace, names, columns).read()
    else:
        recording = _from_timestamps(file, trace, names)
    if not recording.curve.counts[-1]:
        raise BadInput(f"{trace.file} counts no requests. Give a trace with some traffic.")
    timed = recording.kind == "timestamps" or (recording.offsets_s is None and len(file.table.columns) > 1)
    return replace(recording, skipped_lines=file.table.skipped, began=_began(file) if timed else None)


def _holds_gaps(file: TraceFile, trace: Trace) -> bool:
    table = file.table
    if trace.column or trace.count_column or trace.rate_column or table.find(*COUNT_NAMES):
        return False
    return not find_time_column(table) and bool(table.find(*GAP_NAMES))


def _began(file: TraceFile) -> datetime | None:
    if not file.times.dated:
        return None
    moment = datetime.fromtimestamp(file.times.ns.min() / NS_PER_S, UTC)
    return moment.replace(tzinfo=None) if file.times.local else moment


def _check_plainly_times(file: TraceFile) -> None:
    table = file.table
    try:
        plainly_times = file.times.dated or bool((np.diff(file.times.ns) >= 0).all())
    except BadInput:
        plainly_times = any(mark in table.columns[0].cells[0].as_py() for mark in ":/-")
    if not plainly_times or len(table.columns) > 1:
        raise table.error(
            0,
            "with no header, these rows may be times, counts or gaps, or else rates. Give the trace `kind: "
            "timestamps`, `kind: counts`, `kind: rates`, or `kind: intervals` for a file of perf_analyzer's.",
        )


def _from_timestamps(file: TraceFile, trace: Trace, names: Sequence[str]) -> Recording:
    table = file.table
    if not table.has_header and not trace.column:
        if not trace.kind:
            _check_plainly_times(file)
        if len(table.columns) > 1:
            raise table.error(0, "the columns have no names. Add a header, or give the trace `column: 1`.")
    mine, doubts, _ = own_requests(file, trace, names)
    moments_ns, moment_of_row = file.moments
    length_s = _spanned(file, moments_ns[-1] / NS_PER_S)
    if not trace.kind:
        _check_not_sampled(file)
        _check_stray_dates(file)
    tick_s, tied = _tick_s(np.diff(moments_ns)), len(moments_ns) < len(table)
    coarse = tied and tick_s >= _COARSE_S
    rows = np.flatnonzero(mine)[np.argsort(moment_of_row[mine], kind="stable")]
    offsets_s = moments_ns[moment_of_row[rows]] / NS_PER_S
    spread_s = tick_s if trace.spread or (coarse and trace.spread is None) else 0.0
    curve = underlying_rate(offsets_s, length_s + spread_s, tick_s if coarse else spread_s)
    others = len(table) - len(offsets_s)
    return Recording(
        "timestamps", curve, offsets_s, spread_s, other_rows=others, warnings=list(doubts), rows=rows
    )


def _check_not_sampled(file: TraceFile) -> None:
    """An export of a query that found no data has its times, and nothing beside them."""
    step_s = file.step_ns / NS_PER_S
    if step_s < _SAMPLED_S or not file.evenly_spaced or len(file.moments[0]) < _FEWEST_SAMPLES:
        return
    empty = [f"its column '{column.name}' is empty" for column in file.others if column.absent().all()]
    if empty or file.from_grafana:
        raise BadInput(
            f"{file.table.path} has a row every {step_s:g} s, but {[*empty, 'no column of values'][0]}. "
            "Export it again with its rates, or give the trace `kind: timestamps` if each row is one request."
        )


def _check_stray_dates(file: TraceFile) -> None:
    """One mistyped year would spread a log's requests over years."""
    (moments_ns, moment_of_row), rows = file.moments, len(file.table)
    before = np.argmax(np.diff(moments_ns))
    early = int(np.sum(moment_of_row <= before))
    lone = min(early, rows - early) <= rows / 20
    if rows > 20 and lone and np.diff(moments_ns)[before] > 0.9 * moments_ns[-1]:
        raise file.time_column.error(
            int(np.argmax(moment_of_row == before + (2 * early > rows))),
            "lies far from the other rows, across a gap of over 90% of the trace. Correct it, or give the "
            "trace `kind: timestamps` if no request came for that long.",
        )


def _tick_s(gaps_ns: NDArray[np.int64]) -> float:
    """The clock's step. Every gap between two times is a whole number of steps, but for rounding."""
    digit_ns = int(np.gcd.reduce(gaps_ns))
    ticks_ns = gaps_ns[gaps_ns > np.quantile(gaps_ns, 0.75) / 100]
    usual_ns = float(f"{np.quantile(ticks_ns, 0.1, method='lower'):.3g}")
    off_ns = np.abs(ticks_ns - usual_ns * np.rint(ticks_ns / usual_ns))
    rounded = np.mean(off_ns <= min(3 * digit_ns, usual_ns / 100)) >= 0.9
    return (usual_ns if rounded else digit_ns) / NS_PER_S


def read_gaps(file: TraceFile, trace: Trace) -> Times:
    table = file.table
    if trace.column or len(table.columns) > 1:
        column = table.column(*([trace.column] if trace.column else GAP_NAMES))
    else:
        column = table.columns[0]
    as_perf_analyzer = not table.has_header and not stated_unit(column)
    if as_perf_analyzer and not trace.unit:
        whole = column.numbers() % 1 == 0
        column.require(whole, "is not whole microseconds, as perf_analyzer's are. Give the trace a `unit`.")
    gaps = file.read_times(column, "us" if as_perf_analyzer else None)
    column.require((gaps.ns >= 0) & (not gaps.dated), "is not a gap between two requests. Correct it.")
    return gaps


def _from_intervals(file: TraceFile, trace: Trace, names: Sequence[str]) -> Recording:
    mine, doubts, _ = own_requests(file, trace, names)
    ends_s = np.cumsum(read_gaps(file, trace).ns, dtype=np.float64) / NS_PER_S
    curve = underlying_rate(ends_s[mine], _spanned(file, ends_s[-1]), 0.0)
    rows, others = np.flatnonzero(mine), int((~mine).sum())
    return Recording("intervals", curve, ends_s[rows], other_rows=others, warnings=list(doubts), rows=rows)


def _spanned(file: TraceFile, length_s: float) -> float:
    if length_s <= 0:
        raise BadInput(f"{file.table.path} spans no time. Give it at least two rows with different times.")
    return float(length_s)
