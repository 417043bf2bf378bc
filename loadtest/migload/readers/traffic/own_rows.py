"""Which rows of a trace hold a workload's traffic."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from migload.common.errors import BadInput, did_you_mean
from migload.common.wording import listing
from migload.readers.tables.columns import Column
from migload.readers.tables.delimited import name_key
from migload.readers.traffic.names import (
    MODEL_LABELS,
    TOTALS,
    Labels,
    counted_once,
    first_borne,
    label_key,
    labels_in,
    owner,
)
from migload.readers.traffic.trace_file import TraceFile
from migload.scenario.arrivals import Trace

Mask = NDArray[np.bool_]

_LEGENDS = ("series", "metric", "name", "label", "legend", "group")
_PATHS = ("path", "request_uri", "uri", "url", "request")
# KServe's two protocols, and TorchServe's.
_MODEL_IN_PATH = (
    r"/v2/models/([^/]+)(?:/versions/[^/]+)?/(?:infer|generate)|/v1/models/([^/:]+)[^:]*:predict"
    r"|/predictions/([^/ ]+)"
)
_PROBE = (
    r"(?i)(health[z/]?|health/\w+|ready|readyz|live|livez|ping|metrics|metadata|config|stats|statistics|index"
    r"|/v[12]|/v1/models|favicon\.ico)/?( HTTP\S*)?$"
)
_ALL_REQUESTS, _ALL_SERIES = "kind: timestamps, sum: true", "sum: true"
# With more, the labels tell requests apart, and not series.
_MOST_SERIES = 10_000


class OwnRows(NamedTuple):
    mask: Mask
    warnings: Sequence[str] = ()
    metrics: Sequence[str] = ()
    """Those of the rows, where the file names them."""


def own_requests(file: TraceFile, trace: Trace, names: Sequence[str]) -> OwnRows:
    """Of a log: the rows with the workload's name, or all of them if the file names no model."""
    paths, calls, called = file.table.find(*_PATHS), np.ones(len(file.table), bool), None
    if is_access_log := paths and re.search(r"(^|\s|//[^/]+)/", paths.cells[0].as_py()):
        calls, called = _calls(file, paths)
    if own := _of_model(file, trace, names, _models(file) or called, calls, _ALL_REQUESTS):
        return own
    if not paths or not is_access_log:
        return OwnRows(calls)
    if trace.sum or len(held := _held(file, paths, calls)) == 1:
        return OwnRows(calls)
    if not held:
        raise BadInput(
            f"{file.table.path} has only health checks and the like. Give a log of inference calls."
        )
    raise _whose(file, paths, names, calls, _ALL_REQUESTS)


def own_series(file: TraceFile, trace: Trace, names: Sequence[str], *, named: bool, counts: bool) -> OwnRows:
    """The series with the workload's name, or else their total. `named` if their column bears that name.

    The rows of a plain table of `counts` are added up, unless a column names their series.
    """
    everything = np.ones(len(file.table), bool)
    keyed = trace.model_column or (trace.match and not named)
    column = _bearing(file, [trace.match] if trace.match and keyed else names)
    total = _bearing(file, TOTALS)
    if total and len(file.categories(total)[0]) > 1 and not keyed and (trace.sum or not column):
        return _counted_once(file, trace, OwnRows(_matching(file, total, TOTALS, everything).mask))
    own = None
    if keyed or column or not named:
        own = _of_model(file, trace, names, column or _models(file), everything, _ALL_SERIES)
    picked = _counted_once(file, trace, own or OwnRows(everything))
    if own or trace.sum:
        return picked
    legends = [c for c in file.others if name_key(c.name) in _LEGENDS and c not in file.amounts]
    several = [column for column in file.labels if len(_held(file, column, picked.mask)) > 1]
    if several and (file.table.export or not counts or any(c is d for c in several for d in legends)):
        raise _whose(file, several[0], names, picked.mask, _ALL_SERIES)
    for legend in () if named or file.table.export else legends:
        if len(held := _held(file, legend, picked.mask)) == 1 and _is_anothers(held[0], names):
            raise _whose(file, legend, names, picked.mask)
    return picked


def _is_anothers(legend: str, names: Sequence[str]) -> bool:
    return bool(owner(legend)) and not any(first_borne([legend], names))


def _models(file: TraceFile) -> Column | None:
    column = file.table.find(*MODEL_LABELS)
    return column if column and not column.absent().all() else None


def _of_model(
    file: TraceFile, trace: Trace, names: Sequence[str], column: Column | None, among: Mask, add: str
) -> OwnRows | None:
    """The rows that the keys pick, or that have the workload's name in `column`. None if nothing picks."""
    wanted = [trace.match] if trace.match else names
    if trace.model_column:
        column = file.table.column(trace.model_column)
    elif trace.match:
        column = column or _bearing(file, wanted) or file.table.column("model")
    elif trace.sum or not column:
        return None
    own = _matching(file, column, wanted, among)
    if own.mask.any():
        return own
    if not trace.model_column and not trace.match:
        raise _whose(file, column, names, ~column.absent(), add)
    raise BadInput(
        f"{file.table.path} has no row with '{wanted[0]}' in column '{column.name}'."
        f"{did_you_mean(wanted[0], file.categories(column)[0][:1000])} Give the trace the value as `match`."
    )


def _matching(file: TraceFile, column: Column, wanted: Sequence[str], among: Mask) -> OwnRows:
    """The rows with one of these names, and a warning about others that come close."""
    labels, label_of_row = file.categories(column)
    borne = _named(labels, wanted)
    mine = np.array(borne)[label_of_row] & among
    if not mine.any():
        return OwnRows(mine)
    name = labels[borne.index(True)]
    close = np.array([not label or name_key(label) == name_key(name) for label in labels])[label_of_row]
    rows = np.flatnonzero(close & among & ~mine)
    problem = f"is not '{name}', so it is left out, as one of {len(rows):,} such rows. Check them."
    return OwnRows(mine, [str(column.error(row, problem)) for row in rows[:1].tolist()])


def _named(labels: Sequence[str], wanted: Sequence[str]) -> list[bool]:
    keys = [label_key(label) for label in labels]
    exact = next((key for key in map(label_key, wanted) if key in keys), None)
    if exact is not None or wanted is TOTALS:
        return [key == exact for key in keys]
    return first_borne(labels, wanted)


def _bearing(file: TraceFile, names: Sequence[str]) -> Column | None:
    """The first column of labels that holds one of these. That of models goes before a job or a pod."""
    models = _models(file)
    columns = [models] if models and names is not TOTALS else []
    return next((c for c in (*columns, *file.labels) if any(_named(file.categories(c)[0], names))), None)


def _counted_once(file: TraceFile, trace: Trace, own: OwnRows) -> OwnRows:
    numbers, firsts = np.unique(file.series_of_row[own.mask], return_index=True)
    if len(numbers) > _MOST_SERIES:
        return own
    series = [_labels(file, row) for row in np.flatnonzero(own.mask)[firsts].tolist()]
    kept = counted_once(series, trace)
    metrics = {labels.get("metric", "") for labels, keep in zip(series, kept, strict=True) if keep} - {""}
    return OwnRows(own.mask & np.isin(file.series_of_row, numbers[kept]), own.warnings, sorted(metrics))


def _labels(file: TraceFile, row: int) -> Labels:
    labels: Labels = {}
    for column in file.others:
        text, key = column.cells[row].as_py(), name_key(column.name)
        if file.table.export or key in ("le", "quantile"):
            labels[column.name if file.table.export else key] = text
        elif key in (*_LEGENDS, "metricname", "query"):
            labels |= labels_in(text)
    return labels


def _calls(file: TraceFile, paths: Column) -> tuple[Mask, Column | None]:
    """The rows of an access log that call a model, and the models where the paths name them."""
    distinct, path_of_row = file.categories(paths)
    found = (re.search(_MODEL_IN_PATH, path) for path in distinct)
    models = [match[match.lastindex or 0] if match else "" for match in found]
    calls = np.array([not re.search(_PROBE, path) for path in distinct])[path_of_row]
    if method := file.table.find("method", "request_method"):
        methods, method_of_row = file.categories(method)
        posted = calls & np.array([name.upper() == "POST" for name in methods])[method_of_row]
        calls = posted if posted.any() else calls
    cells = pa.chunked_array([pa.array(models).take(path_of_row)])
    return calls, replace(paths, name="model", cells=cells) if any(models) else None


def _held(file: TraceFile, column: Column, rows: Mask) -> list[str]:
    """The texts of these rows, the most frequent first."""
    labels, label_of_row = file.categories(column)
    counts = np.bincount(label_of_row[rows], minlength=len(labels))
    return [labels[at] for at in np.argsort(-counts, kind="stable") if counts[at]]


def _whose(file: TraceFile, column: Column, names: Sequence[str], rows: Mask, add: str = "") -> BadInput:
    held = _held(file, column, rows)
    keys = f"match: {json.dumps(held[0], ensure_ascii=False)}"
    if name_key(column.name) != "model":
        keys = f"model_column: {json.dumps(column.name, ensure_ascii=False)}, {keys}"
    return BadInput(
        f"{file.table.path} has traffic for {listing([repr(name) for name in held], 8)} in its column "
        f"'{column.name}', and none bears the name '{names[0]}'. So it may be this workload's, or another's. "
        f"To use one, give the trace `{keys}`."
        + f" To add them up, give it `{add}`."
        * bool(add and held[1:])
    )
