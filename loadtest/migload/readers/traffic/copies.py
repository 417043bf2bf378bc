"""Copies of traces that may be passed on. A log's copy has none of its addresses or texts."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from migload.common.files import replacing
from migload.readers.tables.columns import Column
from migload.readers.traffic.trace_file import open_trace
from migload.readers.traffic.traces import read_gaps, read_trace
from migload.scenario.arrivals import Trace


def copy_traces(
    traces: Mapping[str, Trace], needed: Mapping[str, Sequence[Column]], folder: Path
) -> dict[str, dict[str, Any]]:
    """For each workload, the keys that read the same traffic from its copy under `folder`.

    Of a log, only the times are kept, and the columns that are `needed` by a workload.
    """
    alike: dict[object, dict[str, Trace]] = {}
    for name, trace in traces.items():
        kind = read_trace(trace, trace.names).kind
        alike.setdefault((trace.file, trace.column, trace.unit, trace.date_order, kind), {})[name] = trace
    keys: dict[str, dict[str, Any]] = {}
    for number, own in enumerate(alike.values(), 1):
        first = next(iter(own.values()))
        (place := folder / f"trace-{number}").mkdir(parents=True, exist_ok=True)
        if read_trace(first, first.names).rows is not None:
            kept = [column for name in own for column in needed.get(name, ())]
            keys |= _copy_log(own, kept, place / f"{first.file.stem}.csv")
        else:
            # It keeps its name, which tells its format.
            keys |= {name: {"file": shutil.copyfile(first.file, place / first.file.name)} for name in own}
    return keys


def _copy_log(traces: Mapping[str, Trace], kept: Sequence[Column], copy: Path) -> dict[str, dict[str, Any]]:
    """Every row stays, since the first and the last set the clock. A column marks each workload's rows."""
    first = next(iter(traces.values()))
    file, kind = open_trace(first), read_trace(first, first.names).kind
    times = read_gaps(file, first) if kind == "intervals" else file.times
    dates = np.datetime_as_string(times.ns.view("M8[ns]"), timezone="naive" if times.local else "UTC")
    columns, keys = {"time": dates if times.dated else times.ns}, {}
    shared = {"file": copy, "kind": kind, "column": "time", "unit": None if times.dated else "ns"}
    for number, (name, trace) in enumerate(traces.items(), 1):
        marks = columns[f"workload_{number}"] = np.full(len(times.ns), "-")
        marks[read_trace(trace, trace.names).rows] = "x"
        keys[name] = shared | {"model_column": f"workload_{number}", "match": "x", "sum": False}
    with replacing(copy) as output:
        csv.write_csv(pa.table(columns | {column.name: column.cells for column in kept}), output)
    return keys
