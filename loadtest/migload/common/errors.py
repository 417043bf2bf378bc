"""The errors that users see, and the exit status that each one stands for."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    MISSED = 1
    BAD_INPUT = 2
    NOT_MEASURED = 3
    INCONCLUSIVE = 4
    INTERRUPTED = 130


class MigloadError(Exception):
    """A failure whose message names the cause and the fix. It is shown without a traceback."""

    status = Exit.NOT_MEASURED


class BadInput(MigloadError, ValueError):
    """A file, flag or name is wrong. It is a `ValueError` so that validators may raise it."""

    status = Exit.BAD_INPUT


class CannotMeasure(MigloadError):
    """The input is valid, but a server, a GPU or this machine prevents the measurement."""


@contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Start the message of any `BadInput` from the block with the file, line or flag that it is about."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error: the closest of `known`, or else a list of them."""
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f" Did you mean '{by_lower[close[0]]}'?"
    names = sorted(by_lower.values())
    if not names:
        return ""
    return f" Choose from: {', '.join(names[:25])}{' and others' if len(names) > 25 else ''}."
