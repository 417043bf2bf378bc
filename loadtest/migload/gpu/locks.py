"""Locks on GPUs and MIG devices that hold across users, and that the kernel drops when their owner dies."""

import errno
import fcntl
import os
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from migload.common.errors import CannotMeasure

# Every command probes the locks for an instant, so one failed attempt does not prove an owner.
_ATTEMPTS = 5


def state_path(name: str) -> Path:
    """Every user can write /var/tmp, it is the same place under sudo, and it survives a reboot."""
    return Path(os.getenv("MIGLOAD_STATE_DIR") or "/var/tmp", f"migload-{name.replace('/', '_')}")


class Lock(AbstractContextManager["Lock"]):
    """Where the folder is read-only or has no locks, as in some jobs, it locks nothing.

    That will do for using a GPU as it is, since its processes show that it is taken.
    """

    def __init__(self, uuid: str) -> None:
        self._path = path = state_path(f"{uuid}.lock")
        self._file: int | None = None
        self._fault: OSError | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Linux refuses O_CREAT on another user's file in a sticky folder, even where it exists.
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL))
                path.chmod(0o644)
            # NFS gives an exclusive lock only to a writer.
            mode = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
            self._file = os.open(path, mode | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            self._fault = error
            if error.errno not in (errno.EROFS, errno.EACCES) or os.path.lexists(path):
                self.require_real()

    def acquire(self, *, shared: bool = False, attempts: int = _ATTEMPTS) -> bool:
        if self._file is None:
            return True
        for attempt in range(attempts):
            time.sleep(0.02 if attempt else 0)
            try:
                fcntl.flock(self._file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError as error:
                self._fault = error
            return True
        return False

    def require_real(self) -> None:
        """For whoever is about to change the GPU."""
        if self._fault:
            raise CannotMeasure(
                f"Cannot open the GPU lock {self._path}: {self._fault.strerror}. "
                "Set MIGLOAD_STATE_DIR to a folder that all users of this GPU can write."
            ) from self._fault

    def __exit__(self, *exception: object) -> None:
        if self._file is not None:
            os.close(self._file)


def held_alone(uuid: str) -> bool:
    """Whether a running migload has this device to itself."""
    if not state_path(f"{uuid}.lock").exists():
        return False
    with Lock(uuid) as lock:
        return not lock.acquire(shared=True, attempts=1)
