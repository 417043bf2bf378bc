"""Dates as logs and spreadsheets spell them, to the nanosecond."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parserinfo
from numpy.typing import NDArray

from migload.common.units import NS_PER_S
from migload.readers.tables.columns import Column

DateOrder = Literal["dmy", "mdy"]

_DAY_NS = 86400 * NS_PER_S
_WORDS = parserinfo()
_MOMENT = re.compile(
    r"(?P<before>.{0,40}?)(?:(?:^|(?<=\d)T|[\s,_]+|(?<=\d{4}):)"
    r"(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<part>\d+))?)?\s*(?P<half>[AP]M)?\s*"
    r"(?P<utc>Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zh>\d\d?):?(?P<zm>\d\d)?)?(?: UTC)?(?P<after> \d{4})?)?",
    re.IGNORECASE,
)
_UNREADABLE = (
    "is not a date that migload reads. Write it like 2024-01-31 17:05:09.250, with Z or +01:00 for a zone."
)


@dataclass(frozen=True)
class Times:
    ns: NDArray[np.int64]
    """In the file's order."""
    dated: bool
    """True if `ns` counts from 1970 in UTC, and False for offsets."""
    local: bool = False
    """True for dates with no zone, which count from 1970 on the file's own clock."""

    def offsets_s(self) -> NDArray[np.float64]:
        """Seconds since the earliest row."""
        return np.asarray((self.ns - self.ns.min()) / NS_PER_S)


def read_dates(column: Column, order: DateOrder | None, *, relative: bool, order_fix: str) -> Times:
    """With `relative`, 01/02/2024 passes if both of its readings leave the rows equally far apart."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            stamps = pc.cast(column.cells, pa.timestamp("ns", zone))
            return Times(np.asarray(pc.cast(stamps, pa.int64())), dated=True, local=zone is None)
    days, day_of_row, clock_ns, zoned = _split(column)
    if days == [""]:
        steps = np.diff(clock_ns, prepend=clock_ns[0])
        column.require(steps > -_DAY_NS // 2, "seems to be on the next day. Add the dates.")
        return Times(clock_ns, dated=False, local=True)
    orders: tuple[DateOrder, ...] = (order,) if order else ("dmy", "mdy")
    readings = [
        np.array([_day_number(day, each, order is None) for day in days])[day_of_row] for each in orders
    ]
    valid = [reading for reading in readings if (reading >= 0).all()]
    if not valid:
        row = max(int(np.argmax(reading < 0)) for reading in readings)
        raise column.error(row, _UNREADABLE)
    apart = valid[0] - valid[-1]
    if (apart != (apart[0] if relative else 0)).any():
        fix = f"Write dates like 2024-01-31{f', or {order_fix}' if order_fix else ''}."
        raise column.error(int(np.argmax(apart != 0)), f"may give the day or the month first. {fix}")
    return Times(valid[0] * _DAY_NS + clock_ns, dated=True, local=not zoned)


def _split(column: Column) -> tuple[list[str], NDArray[np.intp], NDArray[np.int64], bool]:
    """The distinct dates, each row's index into them, its time of day in UTC, and whether it has a zone."""
    days: dict[str, int] = {}
    day_of_row, clock_ns = np.zeros(len(column), np.intp), np.zeros(len(column), np.int64)
    zoned = np.zeros(len(column), bool)
    for row, text in enumerate(text for chunk in column.cells.chunks for text in chunk.to_pylist()):
        match = _MOMENT.fullmatch(text)
        if not match or (since_midnight := _clock_ns(match)) is None:
            raise column.error(row, _UNREADABLE)
        day_of_row[row] = days.setdefault(match["before"] + (match["after"] or ""), len(days))
        clock_ns[row], zoned[row] = since_midnight, bool(match["utc"] or match["sign"])
    column.require(zoned == zoned[0], "mixes times with and without a time zone. Give all a zone.")
    return list(days), day_of_row, clock_ns, bool(zoned[0])


def _clock_ns(match: re.Match[str]) -> int | None:
    hour, minute, second = int(match["h"] or 0), int(match["m"] or 0), int(match["s"] or 0)
    if hour > (12 if match["half"] else 23) or minute > 59 or second > 60:
        return None
    if match["half"]:
        hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
    east = (int(match["zh"] or 0) * 60 + int(match["zm"] or 0)) * (-1 if match["sign"] == "-" else 1)
    return ((hour * 60 + minute - east) * 60 + second) * NS_PER_S + int(
        (match["part"] or "")[:9].ljust(9, "0")
    )


def _day_number(text: str, order: DateOrder, order_open: bool) -> int:
    """Days since 1970, or -1 for what is no date in this order."""
    words = re.findall(r"\d+|[^\W\d]+", re.sub(r"(?i)(?<=\d)(st|nd|rd|th)\b", "", text))
    words = [word for word in words if _WORDS.weekday(word) is None and word.lower() != "at"]
    if len(words) == 1 and re.fullmatch(r"\d{8}", words[0]):
        words = [words[0][:4], words[0][4:6], words[0][6:]]
    if len(words) != 3:
        return -1
    first, second, third = words
    if len(first) == 4 and first.isdigit():
        year, month, day = words
    # Nobody puts the month first in a date with points.
    elif first.isalpha() or (order == "mdy" and second.isdigit() and not (order_open and "." in text)):
        year, month, day = third, first, second
    else:
        year, month, day = third, second, first
    try:
        full_year = int(year) + (2000 if len(year) == 2 else 0)
        when = date(full_year, _WORDS.month(month) or int(month), int(day))
    except (ValueError, OverflowError):
        return -1
    return (when - date(1970, 1, 1)).days if 1970 <= full_year < 2200 else -1
