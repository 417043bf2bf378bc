"""Loops over requests, compiled by numba on their first use and kept on disk."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    try:
        return cast(F, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:
        # In some jobs, neither the installation nor the home can be written.
        return cast(F, numba.njit(nogil=True)(function))


def compiled_in_place(function: F) -> F:
    """One that makes no array needs no counts of references, which take most of an event loop's time."""
    return cast(F, numba.njit(cache=True, nogil=True, _nrt=False)(function))
