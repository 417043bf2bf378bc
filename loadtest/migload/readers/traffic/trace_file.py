"""A trace's file, with all that is the same for every workload that reads it."""

from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.units import NS_PER_S
from migload.readers.tables.columns import Column
from migload.readers.tables.dates import Times
from migload.readers.tables.rates import holds_amounts, rate_unit
from migload.readers.tables.reader import read_table
from migload.readers.tables.times import TIME_NAMES, find_time_column, read_times
from migload.scenario.arrivals import Trace

RATE_NAMES = ("rps", "qps", "rate", "request_rate", "requests_per_second")
COUNT_NAMES = ("count", "counts", "requests", "request_count", "num_requests", "invocations", *RATE_NAMES)
GAP_NAMES = tuple(
    stem + unit for stem in ("interval", "gap", "interarrival") for unit in ("", "_s", "_ms", "_us", "_ns")
)

# No monitoring samples faster than this, but a busy log fills every tick of its clock.
_SHORTEST_STEP_S = 0.1


class TraceFile:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        chosen = filter(None, (trace.column, trace.model_column))
        self.table = read_table(trace.file, expect=[*chosen, *TIME_NAMES, *COUNT_NAMES, *GAP_NAMES])
        self._categories: dict[str, tuple[list[str], NDArray[np.intp]]] = {}

    @cached_property
    def time_column(self) -> Column:
        table = self.table
        if self._trace.column:
            return table.column(self._trace.column)
        if found := find_time_column(table):
            return found
        if len(table.columns) == 1 or not table.has_header:
            return table.columns[0]
        raise BadInput(
            f"{table.path} has no column named like a time, only: {', '.join(table.names[:12])}. "
            "Give the trace the right one as `column`."
        )

    @cached_property
    def times(self) -> Times:
        return self.read_times(self.time_column)

    def read_times(self, column: Column, unit: str | None = None) -> Times:
        return read_times(
            column,
            unit=self._trace.unit or unit,
            date_order=self._trace.date_order,
            unit_fix="give the trace `unit: s`, `ms`, `us` or `ns`",
            order_fix="give the trace `date_order: dmy` or `mdy`",
        )

    @cached_property
    def moments(self) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        """The distinct times, in nanoseconds from the first, and each row's index into them."""
        distinct, moment_of_row = np.unique(self.times.ns, return_inverse=True)
        return distinct - distinct[0], moment_of_row

    @cached_property
    def step_ns(self) -> int:
        """The usual time from one distinct time to the next."""
        return usual_step_ns(self.moments[0], NS_PER_S)

    @cached_property
    def others(self) -> list[Column]:
        """The columns that hold no times."""
        # A column of dates may have its times of day beside it.
        beside = None if self._trace.column else self.table.find("time")
        return [c for c in self.table.columns if c.name != self.time_column.name and c is not beside]

    @cached_property
    def labels(self) -> list[Column]:
        """The columns that tell apart rows with the same time."""
        if self.table.export:
            return self.table.columns[2:]
        most = np.bincount(self.moments[1]).max()
        return [
            column
            for column in (self.others if most > 1 else ())
            if not holds_amounts(column) or self._numbers_series(column, most)
        ]

    @cached_property
    def amounts(self) -> list[Column]:
        """The columns that may hold traffic."""
        if self.table.export:
            return self.table.columns[1:2]
        numeric = [column for column in self.others if holds_amounts(column) or rate_unit(column)]
        return [column for column in numeric if column.name != self._trace.model_column]

    @cached_property
    def series_of_row(self) -> NDArray[np.intp]:
        """Rows with the same labels have the same number."""
        series = np.zeros(len(self.table), np.intp)
        for column in self.labels:
            labels, label_of_row = self.categories(column)
            series = np.unique(series * len(labels) + label_of_row, return_inverse=True)[1]
        return series

    @cached_property
    def evenly_spaced(self) -> bool:
        """Whether the rows look like samples: even steps, and one row a step for each series."""
        moments_ns, step_s = self.moments[0], self.step_ns / NS_PER_S
        if len(moments_ns) < 2 or step_s < _SHORTEST_STEP_S:
            return False
        even = np.mean(np.abs(np.diff(moments_ns) / self.step_ns - 1) < 0.05)
        # A log with whole seconds has many gaps of one second by chance.
        if even <= (0.5 if step_s >= 5 else 0.8):
            return False
        return self.one_row_a_time

    @cached_property
    def one_row_a_time(self) -> bool:
        """Whether no series has two rows at one time, as a log on a coarse clock would."""
        (moments_ns, moment_of_row), rows = self.moments, len(self.table)
        samples = len(np.unique(self.series_of_row * len(moments_ns) + moment_of_row))
        return bool(2 * (self.series_of_row.max() + 1) <= rows and samples >= 0.9 * rows)

    @cached_property
    def grid_ns(self) -> int | None:
        """The step of which all gaps between rows are multiples, if monitoring may sample at that."""
        gaps_ns = np.diff(self.moments[0])
        if not len(gaps_ns):
            return None
        if (step_ns := int(np.gcd.reduce(gaps_ns))) == gaps_ns.min() or step_ns >= 10 * NS_PER_S:
            return step_ns
        # Rows that a script stamps as it writes them are each a little off.
        near_ns = np.median(gaps_ns[gaps_ns < 1.5 * gaps_ns.min()])
        steps = gaps_ns / near_ns
        on_grid = near_ns >= 10 * NS_PER_S and len(steps) > 4 and np.abs(steps - np.rint(steps)).max() < 0.2
        return round(near_ns / NS_PER_S) * NS_PER_S if on_grid else None

    @property
    def from_grafana(self) -> bool:
        """Its headings are then a legend's free text, and its numbers may be rounded."""
        return self.time_column.name == "Time" and self.times.dated

    def categories(self, column: Column) -> tuple[list[str], NDArray[np.intp]]:
        if column.name not in self._categories:
            self._categories[column.name] = column.categories()
        return self._categories[column.name]

    def _numbers_series(self, column: Column, most: int) -> bool:
        """A label may be a number, such as a GPU's. It then has one value for each row of a time."""
        labels, label_of_row = self.categories(column)
        if len(labels) > most or not all(label.isdigit() for label in labels):
            return False
        spans = np.unique(self.moments[1] * len(labels) + label_of_row)
        return bool(len(spans) >= 0.9 * len(labels) * len(self.moments[0]))


def open_trace(trace: Trace) -> TraceFile:
    """Workloads that share a file read it once."""
    shared = {key: getattr(trace, key) for key in ("file", "column", "model_column", "unit", "date_order")}
    return _open(Trace.model_construct(**shared), file_version(trace))


def file_version(trace: Trace) -> tuple[int, int]:
    """It changes when the file does."""
    stat = trace.file.stat() if trace.file.exists() else None
    return (stat.st_mtime_ns, stat.st_size) if stat else (0, 0)


def usual_step_ns(times_ns: NDArray[np.int64], alone_ns: int) -> int:
    """The median gap between sorted, distinct times. `alone_ns` if there is only one."""
    return int(np.quantile(np.diff(times_ns), 0.5, method="lower")) if len(times_ns) > 1 else alone_ns


@lru_cache(maxsize=4)
def _open(trace: Trace, version: tuple[int, int]) -> TraceFile:
    return TraceFile(trace)
