"""What makes a process's imports cheaper."""

import atexit
import gc
import os

# NumPy's BLAS starts a thread for each core as it loads, and each spins for a while. A run uses none of them.
NO_BLAS_THREADS = {"OPENBLAS_NUM_THREADS": "1"}


def import_numpy_without_threads() -> None:
    """The servers that this process starts still get the user's own setting."""
    added = NO_BLAS_THREADS.keys() - os.environ.keys()
    os.environ.update({name: NO_BLAS_THREADS[name] for name in added})
    import numpy  # noqa: F401

    for name in added:
        del os.environ[name]


def collect_rarely() -> None:
    """Imports make objects that last, which the collector would keep walking, and walk again at exit."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
