"""Messages advise flags, and a caller in Python has keywords."""

import inspect
import re
from collections.abc import Callable, Container
from functools import wraps
from typing import ParamSpec, TypeVar

from migload.common.errors import MigloadError

P = ParamSpec("P")
R = TypeVar("R")

# Any other flag has the keyword of its own name.
_KEYWORDS = {
    "-H": "host",
    "-t": "duration",
    "--all": "all_layouts",
    "--from": "start_from",
    "--layout": "layouts",
    "--price": "prices",
    "--time-limit": "time_limit_s",
}


def keyword_of(flag: str, keywords: Container[str]) -> str | None:
    names = (flag.lstrip("-").replace("-", "_"), _KEYWORDS.get(flag))
    return next((name for name in names if name and name in keywords), None)


def in_python(function: Callable[P, R]) -> Callable[P, R]:
    """Add a note to its errors, with the keyword of each flag that they name."""
    keywords = inspect.signature(function).parameters

    @wraps(function)
    def noted(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except MigloadError as error:
            for flag in dict.fromkeys(re.findall(r"(?<![\w-])(?:--[a-z][a-z-]+|-[Ht]\b)", str(error))):
                keyword = keyword_of(flag, keywords)
                form = f"the keyword `{keyword}`" if keyword else "no keyword: it is for the command line"
                error.add_note(f"In {function.__name__}(), {flag} has {form}.")
            raise

    return noted
