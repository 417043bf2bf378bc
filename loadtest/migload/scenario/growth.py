"""Growth as people write it: `6%/month`, `+80% a year`, `-2% per month`, `2x/year`."""

import re
from typing import Annotated

from pydantic import BeforeValidator

from migload.common.errors import BadInput

_MONTHS = {"month": 1, "mo": 1, "quarter": 3, "year": 12, "yr": 12}
_AMOUNT = r"([+-]?(?:\d{1,9}\.?\d*|\.\d+)) *(%|x)"
_PERIOD = rf"(?:/|per |an? |each |every )? *({'|'.join(_MONTHS)})(?:ly)?"
_MOST_A_MONTH = 10


def parse_growth(value: object) -> str:
    """In its one spelling, such as `6%/month`."""
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-").replace("\N{MULTIPLICATION SIGN}", "x")
    if re.fullmatch(r"0(\.0*)? *%?", text):
        return "0%/month"
    if re.fullmatch(_AMOUNT, text):
        raise BadInput(f"'{value}' needs a period: write {text}/month or {text}/year.")
    if not (match := re.fullmatch(f"{_AMOUNT} *{_PERIOD}", text)):
        raise BadInput(f"'{value}' cannot be read as growth. Write it like 6%/month, 80%/year or -2%/month.")
    percent = float(match[1]) if match[2] == "%" else 100 * (float(match[1]) - 1)
    if percent <= -100:
        raise BadInput(f"'{value}' would leave no traffic. Write a fall like -2%/month.")
    period = next(name for name, months in _MONTHS.items() if months == _MONTHS[match[3]])
    growth = f"{percent:.6f}".rstrip("0").rstrip(".") + f"%/{period}"
    if grown_by(growth, 1) > _MOST_A_MONTH:
        raise BadInput(f"'{value}' is over the limit of {_MOST_A_MONTH} times a month. Check the number.")
    return growth


def grown_by(growth: str, months: int) -> float:
    """The multiple of the traffic after so many months. Growth compounds."""
    percent, period = growth.split("%/")
    return float((1 + float(percent) / 100) ** (months / _MONTHS[period]))


Growth = Annotated[str, BeforeValidator(parse_growth)]
