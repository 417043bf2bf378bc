"""A column of times: dates in the usual spellings, Unix times, or offsets with a unit."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import tz
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.units import NS_PER_S, parse_seconds
from migload.readers.tables.columns import Column, first_match, same_unit
from migload.readers.tables.dates import DateOrder, Times, read_dates
from migload.readers.tables.reader import Table

_STEMS = ("timestamp", "time", "datetime", "date", "arrival", "arrival_time", "offset", "elapsed", "ts", "t")
_ENDINGS = ("", "utc", "s", "sec", "seconds", "ms", "us", "ns")
TIME_NAMES = (
    *(f"{stem}_{ending}".rstrip("_") for stem in _STEMS for ending in _ENDINGS),
    *("start_time", "arrived_at", "created_at", "time_local", "time_iso8601"),
    *("second", "seconds", "minute", "minutes", "hour"),
)

# From 2001 to 2039. The ranges of the four units lie far apart.
_UNIX_S = (1e9, 2.2e9)
_NUMBER = r"^[-+]?\d[\d ,']*\.?\d*([eE][-+]?\d+)?|^[-+]?\.\d+"
_MINUTE_NS = 60 * NS_PER_S


def find_time_column(table: Table) -> Column | None:
    """The column whose name says that it holds times. `date` beside `time` counts as one column."""
    day, clock = table.find("date", "day"), table.find("time")
    if day and clock and len(clock) and re.match(r"\d\d?:\d\d", clock.cells[0].as_py()):
        return replace(day, cells=pc.binary_join_element_wise(day.cells, clock.cells, " "))
    return table.find(*TIME_NAMES)


def read_times(
    column: Column,
    *,
    unit: str | None = None,
    date_order: DateOrder | None = None,
    timezone: tzinfo | None = None,
    unit_fix: str = "",
    order_fix: str = "",
) -> Times:
    """Read times, and refuse what could be read in two ways.

    Dates with no zone are in `timezone`. Without one, only differences between rows mean something.
    `unit_fix` and `order_fix` tell the user how the caller takes `unit` and `date_order`.
    """
    column.require(~column.absent(), "needs a time. Fill it in or remove the row.")
    sample = column.cells[:100]
    dates = pc.match_substring_regex(sample, r"\d[-/:]\d|\d\.\d+\.\d{4}|\d\.\d\d?\.\d|\pL.*\d{4}|\d{8}T")
    if 2 * pc.sum(dates, min_count=0).as_py() <= len(sample):
        return _numbers(column, unit, unit_fix)
    times = read_dates(column, date_order, relative=timezone is None, order_fix=order_fix)
    if timezone and times.dated and times.local:
        return Times(_to_utc(column, times.ns, timezone), True)
    return times


def stated_unit(column: Column) -> str | None:
    """The unit of time that a column's header or first cell states: `t (ms)`, `time_s`, `5 ms`."""
    in_cell = re.sub(_NUMBER, "", column.cells[0].as_py()).strip() if len(column) else ""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name))
    # A lone `m`, `h` or `d` in a name is more likely something else.
    in_name = [word for word in words[-1:] if word.lower() not in ("m", "h", "d")]
    for word in (in_cell, column.unit or "", *in_name):
        if word.isalpha() and _unit_ns(word):
            return word
    return None


def time_zone(name: str | None) -> tzinfo:
    """An IANA name, an offset such as +02:00, or by default this machine's zone."""
    if name is None:
        return tz.tzlocal()
    if match := re.fullmatch(r"(?:UTC|GMT)?\s*([+-])(\d\d?)(?::?(\d\d))?", name.strip(), re.IGNORECASE):
        return tz.tzoffset(name, int(f"{match[1]}1") * (int(match[2]) * 3600 + int(match[3] or 0) * 60))
    zone = tz.gettz(name.strip()) if re.fullmatch(r"\w[\w/+-]*", name.strip()) else None
    if zone is None:
        raise BadInput(f"'{name}' is not a time zone. Write it like Europe/Berlin, UTC or +02:00.")
    return zone


def _unit_ns(unit: str) -> int | None:
    try:
        return round(parse_seconds(f"1 {unit}") * NS_PER_S)
    except BadInput:
        return None


def _numbers(column: Column, unit: str | None, unit_fix: str) -> Times:
    stated = stated_unit(column)
    if unit and stated and not same_unit(unit, stated):
        raise column.error(0, f"is marked as {stated}, but the unit given is {unit}. Keep one.")
    plain = column.plain_numbers(unit=stated)
    values = np.asarray(pc.cast(plain, pa.float64()))
    size_ns = _unit_ns(unit or stated or "?") or _unix_unit_ns(values)
    if size_ns is None:
        fix = f"Name it in the header, like 'time_s' or 'time_ms'{f', or {unit_fix}' if unit_fix else ''}."
        raise column.error(len(column) - 1, f"has no unit: it may be in s, ms, us or ns. {fix}")
    column.require(np.abs(values) < 4.5e18 / size_ns, "is too large for a time. Check it and its unit.")
    dated = bool(len(values)) and values.min() * size_ns >= _UNIX_S[0] * NS_PER_S
    if first_match(plain, r"^-?\d+$", invert=True) is None:
        return Times(np.asarray(pc.cast(plain, pa.int64())) * size_ns, dated)
    whole = np.floor(values)
    # A double holds a Unix time to a quarter of a microsecond, so the digits beyond that are noise.
    part_ns = np.round((values - whole) * size_ns, -3 if dated else 0)
    return Times(whole.astype(np.int64) * size_ns + part_ns.astype(np.int64), dated)


def _unix_unit_ns(values: NDArray[np.float64]) -> int | None:
    for size_ns in (NS_PER_S, 1_000_000, 1000, 1):
        seconds = values * (size_ns / NS_PER_S)
        if ((seconds >= _UNIX_S[0]) & (seconds < _UNIX_S[1])).all():
            return size_ns
    return None


def _to_utc(column: Column, local_ns: NDArray[np.int64], timezone: tzinfo) -> NDArray[np.int64]:
    minutes, rows = np.unique(local_ns // _MINUTE_NS, return_inverse=True)
    offsets_s = np.zeros(len(minutes), np.int64)
    for index, minute in enumerate(minutes.tolist()):
        moment = (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)).replace(tzinfo=timezone)
        offset = moment.utcoffset() or timedelta()
        if offset != moment.replace(fold=1).utcoffset():
            raise column.error(
                int(np.argmax(rows == index)),
                "falls in a change of daylight saving time. Give the times in UTC or with their offset.",
            )
        offsets_s[index] = offset.total_seconds()
    return local_ns - offsets_s[rows] * NS_PER_S
