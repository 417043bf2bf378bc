"""One migload at a time in a folder that several may want to fill."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from migload.common.errors import CannotMeasure
from migload.common.progress import note


@contextmanager
def exclusive(path: Path, doing: str, fix: str) -> Iterator[None]:
    """Hold the lock at `path`, waiting for it if need be. `fix` is the advice if its folder is read-only."""
    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        note(f"Another migload is {doing}. Waiting for it ...")
        lock.acquire()
    except OSError as error:
        raise CannotMeasure(f"Cannot write to {path.parent}: {error.strerror}. {fix}") from error
    try:
        yield
    finally:
        lock.release()
