"""What migload is doing, on standard error, so that standard output holds results alone."""

import errno
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from migload.common.errors import Exit, MigloadError
from migload.common.text import printable
from migload.common.wording import listing

_given: list[list[str]] = []
"""A list for each open `keeping_warnings`, of which the outermost is filled."""


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def _in_colour(message: str, colour: str) -> None:
    """Most runs have no use for rich until their end, and Locust has none."""
    from rich.console import Console

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(printable(message), style=colour)


def warn(message: str) -> None:
    """Show a warning now. The command's result stores it too, from `given_warnings`."""
    _in_colour(f"Warning: {message}", "yellow")
    if _given:
        _given[0].append(message)


@contextmanager
def keeping_warnings() -> Iterator[None]:
    """Around a command, or a call of the API."""
    _given.append([])
    try:
        yield
    finally:
        _given.pop()


def given_warnings() -> list[str]:
    """Those that this command has shown so far, each once."""
    return list(dict.fromkeys(_given[0])) if _given else []


def warn_unused(given: Mapping[str, object], reason: str) -> None:
    """Name those of these flags or keys that the user set, since they will do nothing."""
    if names := [name for name, value in given.items() if value]:
        warn(f"{listing(names, len(names))} {'have' if names[1:] else 'has'} no effect: {reason}.")


def report_failure(error: Exception) -> Exit:
    """Show why a command failed, and give its exit status. Only a bug in migload prints a traceback."""
    if isinstance(error, MigloadError):
        message, status = str(error), error.status
    elif isinstance(error, OSError):
        fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Fix that"
        message, status = f"{error}. {fix} and try again.", Exit.NOT_MEASURED
    else:
        traceback.print_exception(error)
        message, status = "this is a bug in migload. Please report the lines above.", Exit.NOT_MEASURED
    _in_colour(f"Error: {message}", "red")
    return status


@contextmanager
def step(title: str) -> Iterator[None]:
    """Announce a slow step, and how long it took."""
    started = time.monotonic()
    note(f"{title} ...")
    yield
    if (elapsed_s := time.monotonic() - started) >= 2:
        note(f"  done in {elapsed_s:.0f} s")
