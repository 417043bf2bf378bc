"""Loops over requests, compiled by numba on their first use and kept on disk."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import numpy as np

from migload.common.extras import PLANNING, require

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Each thread holds a few samples in memory.
_THREADS = 4
_KEPT_BYTES = 30_000_000


def compiled(function: F) -> F:
    try:
        return _jit(function, cache=True)
    except RuntimeError:
        # In some jobs, neither the installation nor the home can be written.
        return _jit(function)


def compiled_in_place(function: F) -> F:
    """One that makes no array needs no counts of references, which take most of an event loop's time."""
    return _jit(function, cache=True, _nrt=False)


def _jit(function: F, **options: bool) -> F:
    if find_spec("numba") is None:
        # Its module still loads, so that a stored plan opens without the extra.
        return cast(F, lambda *_, **__: require("Simulating", *PLANNING))
    import numba

    return cast(F, numba.njit(nogil=True, **options)(function))


def in_threads(work: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
    """As `map`, for work that is mostly in these loops and in numpy, which release the interpreter lock."""
    # Once it has freed a block this large, glibc keeps the samples' memory, which halves a search's time.
    np.empty(_KEPT_BYTES, np.uint8)
    if len(arguments[0]) == 1:
        # Another thread would keep memory of its own.
        return list(map(work, *arguments))
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
        return list(threads.map(work, *arguments))
