"""Which columns of a trace hold a workload's traffic, and whether as rates, counts or a running total."""

import json
import re
from collections.abc import Sequence

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.units import NS_PER_S
from migload.common.wording import duration, listing
from migload.readers.tables.columns import Column
from migload.readers.tables.rates import rate_unit
from migload.readers.traffic.names import (
    TOTALS,
    counted_once,
    first_borne,
    is_counter,
    label_key,
    labels_in,
    owner,
)
from migload.readers.traffic.trace_file import COUNT_NAMES, TraceFile
from migload.scenario.arrivals import Trace, TraceKind

# The numbers that a log gives of each request.
_OF_A_REQUEST = (
    r"(?i)token|length|byte|size|batch|status|code|latency|duration|time|priority|user|session|gpu"
    r"|(\b|_)(id|ms)\b"
)
_ANY_AMOUNT = r"(?i)value|sum|total|n|y|hits|calls|sample_?count|_value"
# A log on so coarse a clock would have many requests at each time.
_SPARSE_STEP_NS = 10 * NS_PER_S

# By convention, the name of a recording rule ends in the function that made it.
_RECORDED_RATE = r":(sum_)?i?rate(\d+[smh])?$|per_second$"
# Fewer rises may be a ramp that someone typed.
_MANY_RISES = 7
# Whole numbers so high that rise and hardly fall are no rates.
_NO_RATE = 100_000


def series_columns(file: TraceFile, trace: Trace, names: Sequence[str]) -> list[Column]:
    """The columns to add up. None for a log of requests."""
    table = file.table
    if named := trace.rate_column or trace.count_column:
        return [table.column(named)]
    told = bool(trace.kind or trace.per or trace.sum or trace.metric or trace.step)
    if len(table.columns) == 1 or not table.has_header:
        unit = rate_unit(table.columns[0])
        if len(table.columns) > 2 and told:
            raise table.error(0, "the columns have no names. Add a header, or put one count on each line.")
        counted = told or table.find(*COUNT_NAMES) or (unit and unit.of_requests)
        return _own(file, trace, names, table.columns[-1:]) if counted else []
    if table.export:
        return file.amounts
    columns = _among_amounts(file, trace, names, told)
    kept = counted_once([labels_in(column.name) for column in columns], trace) if columns else []
    return _own(file, trace, names, [column for column, keep in zip(columns, kept, strict=True) if keep])


def _among_amounts(file: TraceFile, trace: Trace, names: Sequence[str], told: bool) -> list[Column]:
    known = file.table.find(*COUNT_NAMES)
    rates = [column for column in file.amounts if (unit := rate_unit(column)) and unit.of_requests]
    if trace.sum and not known:
        return [column for column in rates or _unlabelled(file) if label_key(column.name) not in TOTALS]
    sampled = told or bool(rates) or (bool(file.amounts) and (file.evenly_spaced or _is_sparse(file, names)))
    if sampled and not trace.model_column and (own := named_after(file.amounts, trace, names)):
        return [column for column in own if any(column is rate for rate in rates)] or own
    if (known and len(rates) < 2) or len(rates) == 1:
        return [known] if known else rates
    if not sampled:
        return []
    candidates = rates or _unlabelled(file)
    if not candidates:
        raise BadInput(
            f"{file.table.path} has no column of numbers. Name it as `rate_column` or `count_column`."
        )
    metrics = {labels_in(column.name).get("metric") for column in candidates}
    if None not in metrics and len(metrics) == len(candidates) > 1:
        return candidates  # Each is another metric, and `counted_once` picks one.
    if len(candidates) == 1 and (told or not rate_unit(candidates[0])):
        return candidates
    raise which_reading(file, candidates)


def _is_sparse(file: TraceFile, names: Sequence[str]) -> bool:
    """Whether uneven rows may be a series whose idle steps are left out."""
    amounts = [c.name for c in _unlabelled(file) if not re.search(_OF_A_REQUEST, c.name)]
    plain = any(re.fullmatch(_ANY_AMOUNT, name) for name in amounts) or any(first_borne(amounts, names))
    return bool(amounts) and (plain or (file.grid_ns or 0) >= _SPARSE_STEP_NS) and file.one_row_a_time


def _own(file: TraceFile, trace: Trace, names: Sequence[str], columns: list[Column]) -> list[Column]:
    """A column that bears another name may be another model's, however well its unit fits."""
    if len(columns) != 1 or trace.sum or trace.model_column or named_after(columns, trace, names):
        return columns
    column = columns[0]
    if not file.table.has_header or not (other := owner(column.name)):
        return columns
    if not (
        rate_unit(column) or trace.kind or trace.per or is_counter(labels_in(column.name).get("metric", ""))
    ):
        return columns  # Its unit is asked for, and each answer names the column.
    key = "rate_column" if rate_unit(column) or trace.per or trace.kind == "rates" else "count_column"
    raise BadInput(
        f"{file.table.path} has only the traffic of '{other}', which may be that of '{names[0]}' or another "
        "model's. If it is another's, export this workload's own. If not, give the trace "
        f"`{key}: {json.dumps(column.name, ensure_ascii=False)}`."
    )


def named_after(columns: Sequence[Column], trace: Trace, names: Sequence[str]) -> list[Column]:
    """The columns that bear the workload's name: as their header, or as a label in it."""
    borne = first_borne([column.name for column in columns], [trace.match] if trace.match else names)
    return [column for column, own in zip(columns, borne, strict=True) if own]


def is_counted(file: TraceFile, trace: Trace, column: Column) -> bool:
    """Whether a key or its name makes this the column of counts."""
    return bool(trace.count_column) or column is file.table.find(*COUNT_NAMES)


def which_reading(file: TraceFile, columns: Sequence[Column], *, counter: bool = False) -> BadInput:
    """The question for a file that can mean several things, with the key for each answer."""
    table, name = file.table, json.dumps(columns[0].name, ensure_ascii=False)
    step = duration((file.grid_ns or file.step_ns) / NS_PER_S) if len(table.columns) > 1 else "1 s"
    rates, counts = (f", {key}_column: {name}" * (not table.export) for key in ("rate", "count"))
    answers = {
        "Requests a second": f"kind: rates{rates}",
        "Requests a minute": f"kind: rates{rates}, per: minute",
        f"Requests in each {step}": f"kind: counts{counts}",
    }
    if unit := rate_unit(columns[0]):
        answers = {f"Requests in {duration(unit.per_s)}": f"kind: rates{rates}"}
    if counter:
        answers["A running total"] = f"kind: counter{counts}"
    if len(columns) > 1:
        answers["Rates, of all the columns together"] = "kind: rates, sum: true"
    if not table.export:
        answers["No traffic: each row is one request"] = "kind: timestamps"
    quoted = listing([f"'{column.name}'" for column in columns], 8)
    doubt = "They mostly rise" if counter else "Nothing states their unit"
    doubt = "None bears the workload's name" if len(columns) > 1 else doubt
    return BadInput(
        f"{table.path} has numbers in {quoted} every {step}, which can be read in several ways. {doubt}. "
        "Give the trace the keys that fit:\n"
        + "\n".join(f"  {what}: `{keys}`" for what, keys in answers.items())
    )


def _unlabelled(file: TraceFile) -> list[Column]:
    labels = {column.name for column in file.labels}
    return [column for column in file.amounts if column.name not in labels] or file.amounts


def series_kind(
    file: TraceFile, trace: Trace, columns: list[Column], metrics: Sequence[str], series: list[Floats]
) -> TraceKind:
    """`metrics` are those that the rows name, and `series` the values of each in order of time."""
    export, timed, column = file.table.export, len(file.table.columns) > 1, columns[0]
    counted = is_counted(file, trace, column)
    if export and export.kind and not trace.rate_column:
        return export.kind
    if metrics and all(re.search(_RECORDED_RATE, metric) for metric in metrics):
        return "rates"
    whole = all((values % 1 == 0).all() for values in series)
    rises = max((np.diff(values) for values in series), key=np.count_nonzero)
    rises = rises[rises > 0]
    rising = timed and len(rises) > 0 and all(map(_seldom_falls, series))
    names = metrics or [labels_in(column.name).get("metric", column.name)]
    named = timed and all(map(is_counter, names))
    if rising and named:
        return "counter"
    if rising and whole:
        # A counter has usually been running for far longer than the file.
        level, many = max(values[0] for values in series), len(rises) >= _MANY_RISES
        old = len(rises) >= 3 and level > 50 * np.median(rises)
        if export and old and level >= _NO_RATE:
            return "counter"
        if (old and many) if trace.rate_column else (old or many):
            raise which_reading(file, [column], counter=True)
    if trace.rate_column:
        return "rates"
    # With a row each second, counts are rates.
    if counted and (not timed or file.step_ns == NS_PER_S):
        return "counts"
    if counted and whole and (trace.count_column or not _may_be_a_legend(file, column)):
        return "counts"
    raise which_reading(file, [column], counter=rising or named)


def _may_be_a_legend(file: TraceFile, column: Column) -> bool:
    """Whole numbers under "Requests" may be a dashboard's rates, rounded."""
    return file.from_grafana or (file.times.dated and column.name.lower() == "requests")


def _seldom_falls(values: Floats) -> bool:
    """A restart takes a total down by far more than it rises in a step."""
    changes = np.diff(values)
    rises, falls = changes[changes > 0], changes[changes < 0]
    if not len(falls):
        return True
    return len(falls) <= (len(rises) + 3) // 5 and bool(np.median(-falls) > 2 * np.median(rises))
