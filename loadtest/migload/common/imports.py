"""What makes a process's imports cheaper."""

import atexit
import gc
import os
import sys
from importlib.util import find_spec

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


def import_secrets_without_openssl() -> None:
    """NumPy and pydantic import `secrets` for random bits, and its `hashlib` would load 4 MB of OpenSSL.

    Whoever imports `hashlib` later gets it whole. Some Pythons have no hashes but OpenSSL's.
    """
    if "hashlib" not in sys.modules and find_spec("_md5"):
        sys.modules["_hashlib"] = None  # type: ignore[assignment]
        import secrets  # noqa: F401

        for name in ("_hashlib", "hashlib", "hmac"):
            sys.modules.pop(name, None)
