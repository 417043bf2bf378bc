"""Loops over requests, compiled by numba on their first use and kept on disk."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Each thread holds a few samples in memory.
_THREADS = 4
_KEPT_BYTES = 30_000_000


def compiled(function: F) -> F:
    try:
        return cast(F, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:
        # In some jobs, neither the installation nor the home can be written.
        return cast(F, numba.njit(nogil=True)(function))


def compiled_in_place(function: F) -> F:
    """One that makes no array needs no counts of references, which take most of an event loop's time."""
    return cast(F, numba.njit(cache=True, nogil=True, _nrt=False)(function))


def in_threads(work: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
    """As `map`, for work that is mostly in these loops and in numpy, which release the interpreter lock."""
    # Once it has freed a block this large, glibc keeps the samples' memory, which halves a search's time.
    np.empty(_KEPT_BYTES, np.uint8)
    if len(arguments[0]) == 1:
        # Another thread would keep memory of its own.
        return list(map(work, *arguments))
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
        return list(threads.map(work, *arguments))
