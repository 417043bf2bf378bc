"""A series of rates, of counts or of a running total, as one curve."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.units import NS_PER_S, parse_seconds
from migload.common.wording import duration, plural
from migload.readers.tables.columns import Column
from migload.readers.tables.rates import rate_unit, read_amounts
from migload.readers.traffic import counters
from migload.readers.traffic.choice import is_counted, named_after, series_kind
from migload.readers.traffic.names import labels_in
from migload.readers.traffic.own_rows import OwnRows, own_series
from migload.readers.traffic.recording import RateCurve, Recording, clock
from migload.readers.traffic.trace_file import TraceFile, usual_step_ns
from migload.scenario.arrivals import Trace

Nanoseconds = NDArray[np.int64]

# Rows that lie this many steps apart have a gap between them.
_GAP_STEPS = 1.5
# More repeated times than this are several series, and no change of the clock.
_MOST_REPEATED = 0.25
# The periods that CloudWatch's console offers above a minute.
_USUAL_PERIODS_S = (300, 900, 3600, 6 * 3600, 86400)


class _Samples(NamedTuple):
    """One series, in order of time. A value is NaN where its cell is empty."""

    column: Column
    rows: NDArray[np.intp]
    times_ns: Nanoseconds
    values: Floats


class _Steps(NamedTuple):
    starts_ns: Nanoseconds
    ends_ns: Nanoseconds
    rates: Floats


class SeriesReader:
    def __init__(self, file: TraceFile, trace: Trace, names: Sequence[str], columns: list[Column]) -> None:
        self._file, self._trace, self._names, self._columns = file, trace, names, columns
        self._timed = len(file.table.columns) > 1
        rows = np.arange(len(file.table))
        self._moments_ns, self._moment_of_row = file.moments if self._timed else (rows * NS_PER_S, rows)
        self._step_ns = file.step_ns if self._timed else round((trace.step or 1) * NS_PER_S)
        self._counted = is_counted(file, trace, columns[0])
        export = file.table.export
        self._idle = trace.gaps == "idle" or (not trace.gaps and bool(export and export.omits_idle_steps))
        self._warnings: list[str] = []
        self._gaps: list[tuple[int, Column, int]] = []
        """For each gap: its length, and the column and row before it."""
        self._bridged = 0.0
        self._mended = 0
        self._scrape_s = 0.0

    def read(self) -> Recording:
        file, trace = self._file, self._trace
        mine, warnings, metrics = self._rows()
        self._warnings += warnings
        headed = [labels_in(column.name).get("metric") for column in self._columns]
        if trace.metric and trace.metric not in (*metrics, *headed):
            raise BadInput(f"{trace.file} names no metric '{trace.metric}'. Remove the trace's `metric`.")
        per_s = [self._per_s(column) for column in self._columns]
        series = [one for pair in zip(self._columns, per_s, strict=True) for one in self._split(*pair, mine)]
        if not series:
            raise BadInput(f"{file.table.path} has no number for '{self._names[0]}'. Check the export.")
        values = [one.values[~np.isnan(one.values)] for one in series]
        kind = (
            "rates" if any(per_s) else trace.kind or series_kind(file, trace, self._columns, metrics, values)
        )
        read = {"rates": self._rates, "counts": self._counts, "counter": self._increases}[kind]
        steps = [read(one) for one in series]
        last_ns = 0 if kind == "counter" else self._covered_ns or self._step_ns
        curve = _added(steps, int(self._moments_ns[-1]) + last_ns)
        if self._gaps:
            self._check_gaps(float(curve.counts[-1]))
        rows_ns = max(usual_step_ns(np.unique(one.times_ns), self._step_ns) for one in series)
        covered_ns = self._covered_ns if kind == "counts" or self._idle else None
        return Recording(
            kind,
            curve,
            step_s=round(self._scrape_s, 1) or (covered_ns or rows_ns) / NS_PER_S,
            columns=list(metrics or (column.name for column in self._columns if file.table.has_header)),
            series=len(series),
            mended=self._mended,
            other_rows=int((~mine).sum()),
            warnings=list(dict.fromkeys(self._warnings)),
        )

    def _rows(self) -> OwnRows:
        file, trace = self._file, self._trace
        if not self._timed:
            return OwnRows(np.ones(len(file.table), bool))
        named = not file.table.export and bool(named_after(self._columns, trace, self._names))
        counts = (trace.kind == "counts" or self._counted) and not rate_unit(self._columns[0])
        return own_series(file, trace, self._names, named=named, counts=counts)

    @cached_property
    def _covered_ns(self) -> int | None:
        """The time that a row stands for, where the file or a key shows it."""
        file, export = self._file, self._file.table.export
        if stated_s := self._trace.step or (export and export.step_s):
            if len(self._moments_ns) > 1 and stated_s * NS_PER_S > 1.25 * np.diff(self._moments_ns).min():
                raise BadInput(
                    f"{file.table.path} has rows closer together than `step: {clock(stated_s)}`. Lower it."
                )
            return round(stated_s * NS_PER_S)
        if not self._timed:
            return self._step_ns
        step_s = (file.grid_ns or 0) / NS_PER_S
        if export and export.omits_idle_steps and not 0 < step_s <= 60 and step_s not in _USUAL_PERIODS_S:
            raise BadInput(
                f"{export.source} leaves idle periods out, so a row of {file.table.path} may cover a minute, "
                "or all the time until the next. Give the trace the query's period, such as `step: 1m`."
            )
        return file.grid_ns

    def _per_s(self, column: Column) -> float | None:
        """The time that a column's rates are for, if the file or a key says."""
        trace, unit = self._trace, rate_unit(column)
        given_s = parse_seconds(f"1 {trace.per}") if trace.per else None
        if unit and ((given_s or unit.per_s) != unit.per_s or trace.kind == "counter"):
            key = f"per: {trace.per}" if trace.per else "kind: counter"
            raise column.error(
                0, f"is a rate for {duration(unit.per_s)}, but the trace has `{key}`. Keep one."
            )
        per_s = unit.per_s if unit else given_s
        if per_s and per_s != 1 and not self._timed:
            raise column.error(0, "has no time, so it is unclear how long it lasts. Add a column of times.")
        return per_s

    def _split(self, column: Column, per_s: float | None, mine: NDArray[np.bool_]) -> Iterator[_Samples]:
        """The series in the workload's rows of one column."""
        if not self._timed and _is_list(column.cells[0].as_py()):
            raise column.error(0, "holds several numbers. Put one count on each line.")
        values, rows = read_amounts(column.take(mine), per_s), np.flatnonzero(mine)
        labels = self._file.series_of_row[rows] if self._timed else np.zeros(len(rows), np.intp)
        if not self._file.table.export and len(np.unique(labels)) > max(100, len(rows) / 2):
            labels = np.zeros_like(labels)
        order = np.lexsort((self._moment_of_row[rows], labels))
        again = (np.diff(labels[order]) == 0) & (np.diff(self._moment_of_row[rows[order]]) == 0)
        if (self._trace.sum or (per_s and self._counted)) and again.sum() > _MOST_REPEATED * len(rows):
            # Series with no labels: the nth row of each time belongs to the nth.
            places = np.arange(len(rows))
            firsts = np.maximum.accumulate(np.where(np.append(False, again), 0, places))
            labels[order] = labels[order] * len(rows) + places - firsts
            order = np.lexsort((self._moment_of_row[rows], labels))
        for own in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            if not np.isnan(values[own]).all():
                yield _Samples(
                    column, rows[own], self._moments_ns[self._moment_of_row[rows[own]]], values[own]
                )

    def _counts(self, one: _Samples) -> _Steps:
        """A step with no row had no requests. Rows on no grid each last until the next."""
        until_next_ns = np.append(np.diff(self._moments_ns), self._covered_ns or self._step_ns)
        spans_ns = until_next_ns[self._moment_of_row[one.rows]]
        if self._covered_ns:
            spans_ns = np.where(spans_ns < 1.25 * self._covered_ns, spans_ns, self._covered_ns)
        known = ~np.isnan(one.values)
        counts = np.where(known, one.values, 0)
        if not self._idle:
            self._gaps += [
                (int(spans_ns[at]), one.column, int(one.rows[at])) for at in np.flatnonzero(~known)
            ]
            counts[~known] = np.interp(one.times_ns[~known], one.times_ns[known], one.values[known])
            self._bridged += counts[~known].sum()
        return _Steps(one.times_ns, one.times_ns + spans_ns, counts / spans_ns * NS_PER_S)

    def _rates(self, one: _Samples) -> _Steps:
        """A rate lasts until the next row. A gap is idle, or gets the mean of the rates on its two sides."""
        one, step_ns, gapped = self._tidy(one, self._covered_ns)
        ends_ns = np.append(one.times_ns[1:], one.times_ns[-1] + step_ns)
        ends_ns[gapped] = one.times_ns[gapped] + step_ns
        between = (one.values[gapped] + one.values[gapped + 1]) / 2 * (not self._idle)
        self._bridged += float(between @ (one.times_ns[gapped + 1] - ends_ns[gapped])) / NS_PER_S
        return _Steps(
            np.append(one.times_ns, ends_ns[gapped]),
            np.append(ends_ns, one.times_ns[gapped + 1]),
            np.append(one.values, between),
        )

    def _increases(self, one: _Samples) -> _Steps:
        one, step_ns, _ = self._tidy(one, None)
        times_s, step = one.times_ns / NS_PER_S, f"`step: {clock(step_ns / NS_PER_S)}`"
        rises, mended = counters.mended(one.values, times_s)
        if not self._trace.step and (jump := counters.first_jump(rises, times_s)) is not None:
            raise one.column.error(
                one.rows[jump + 1],
                f"is {rises[jump]:,.0f} above the row before: a burst, or a server that joined a sum. "
                f"If it is a burst, give the trace {step}. If not, export a series for each server.",
            )
        read = counters.as_scraped(times_s, rises, self._trace.step)
        if not self._trace.step and (read.scrape_s or 0) > 1.05 * counters.LONGEST_SCRAPE_S:
            every = clock(round(read.scrape_s or 0))
            raise BadInput(
                f"The total in {self._file.table.path} rises only every {every}. If it is scraped that "
                f"seldom, give the trace `step: {every}`. If its requests come in bursts, give it {step}."
            )
        self._mended, self._scrape_s = self._mended + mended, max(self._scrape_s, read.scrape_s or 0)
        edges_ns = np.rint(read.edges_s * NS_PER_S).astype(np.int64)
        return _Steps(edges_ns[:-1], edges_ns[1:], read.rates)

    def _tidy(self, one: _Samples, covered_ns: int | None) -> tuple[_Samples, int, NDArray[np.intp]]:
        """A series with one number for each time, its step, and the samples that a gap follows."""
        step_ns = usual_step_ns(np.unique(one.times_ns), self._step_ns)
        # A few rows that come early leave the usual step as it is, but a sparse series has no usual step.
        if covered_ns and (self._idle or self._trace.step or _is_uneven(one.times_ns, step_ns)):
            step_ns = covered_ns
        known = np.flatnonzero(~np.isnan(one.values))
        absent = known[0] + len(one.values) - 1 - known[-1]
        if absent and len(self._columns) == 1 and not self._idle:
            problem = f"is read as no traffic, as one of {plural(absent, 'such cell')} at the series' ends."
            self._warnings.append(str(one.column.error(one.rows[0 if known[0] else known[-1] + 1], problem)))
        order = known[np.lexsort((-one.values[known], one.times_ns[known]))]
        first = np.append(True, np.diff(one.times_ns[order]) > 0)
        if np.mean(~first) > _MOST_REPEATED:
            fix = "Add a column that tells the series apart, or give the trace `sum: true` to add them up."
            raise one.column.error(one.rows[order[~first][0]], f"has the same time as another row. {fix}")
        if not first.all():
            problem = (
                f"is left out, as one of {plural((~first).sum(), 'row')} whose time comes twice: the higher "
                "one counts. Export in UTC, or add a column that tells the series apart."
            )
            self._warnings.append(str(one.column.error(one.rows[order[~first][0]], problem)))
        rows, times_ns, values = (part[order[first]] for part in (one.rows, one.times_ns, one.values))
        gaps_ns = np.diff(times_ns)
        # Samples that come each second are often stamped a second late.
        gapped = np.flatnonzero(gaps_ns > max(_GAP_STEPS * step_ns, 2 * NS_PER_S * (step_ns == NS_PER_S)))
        if not self._idle:
            self._gaps += [(int(gaps_ns[at] - step_ns), one.column, int(rows[at])) for at in gapped]
        return _Samples(one.column, rows, times_ns, values), step_ns, gapped

    def _check_gaps(self, total: float) -> None:
        longest_ns, column, row = max(self._gaps, key=lambda gap: gap[0])
        gaps = (
            f"Column '{column.name}' of {column.source.path.name} has {plural(len(self._gaps), 'gap')}, of "
            f"{duration(sum(gap[0] for gap in self._gaps) / NS_PER_S)} in all. The longest lasts "
            f"{duration(longest_ns / NS_PER_S)}, near {column.source.word} {column.source.lines[row]}."
        )
        if self._trace.gaps:
            return
        if self._bridged > total / 2:
            raise BadInput(
                f"{gaps} If no requests came then, give the trace `gaps: idle`. If their values were lost, "
                "`gaps: lost` fills them from both sides."
            )
        self._warnings.append(f"{gaps} Each is filled from both sides, so a peak in one is not seen.")


def _is_uneven(times_ns: Nanoseconds, step_ns: int) -> bool:
    return bool(2 * np.sum(np.abs(np.diff(times_ns) / step_ns - 1) < 0.05) < len(times_ns) - 1)


def _is_list(cell: str) -> bool:
    """Numbers with spaces between them that cannot be groups of thousands."""
    words = cell.split()
    return len(words) > 1 and all(map(str.isdigit, words)) and (len(words) > 2 or len(words[1]) != 3)


def _added(series: list[_Steps], length_ns: int) -> RateCurve:
    starts_ns, ends_ns, rates = map(np.concatenate, zip(*series, strict=True))
    edges_ns, edge_of = np.unique(np.concatenate([starts_ns, ends_ns, [0, length_ns]]), return_inverse=True)
    total, active = (
        np.cumsum(np.bincount(edge_of, np.concatenate([weights, -weights, [0, 0]])))[:-1]
        for weights in (rates, np.sign(rates))
    )
    # Where no series has traffic, the running sum may hold an error of rounding.
    counts = np.cumsum(np.maximum(total, 0) * (active > 0) * np.diff(edges_ns) / NS_PER_S)
    return RateCurve(edges_ns / NS_PER_S, np.append(0, counts))
