"""Child processes that Ctrl-C cannot reach, and that never outlive their owner."""

import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from migload.common.cgroups import cpu_quota
from migload.common.errors import CannotMeasure
from migload.common.signals import shielded

# The keeper waits on a pipe that only the owner holds. A line on it means that the owner has ended
# the group itself. The end of the pipe means that the owner died, even by kill -9.
_KEEPER = """
group=$1; shift
if ! read -r _; then
  kill -TERM -"$group"; kill -CONT -"$group"
  for _ in 1 2 3 4 5 6 7 8 9 10; do kill -0 -"$group" || break; sleep 0.3; done
  kill -KILL -"$group"
fi
[ $# -eq 0 ] || "$@"
"""

# A slow server binds its port long after it was chosen, and some would share one without a word.
_promised: deque[int] = deque(maxlen=1500)


class Child:
    """A command in a process group of its own. `cleanup` is a command to run once the group has ended."""

    def __init__(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        pass_fds: Sequence[int] = (),
        cpus: Sequence[int] | None = None,
        cleanup: Sequence[str] = (),
        cwd: Path | None = None,
    ) -> None:
        with shielded(), ExitStack() as stack:
            output = stack.enter_context(log.open("ab")) if log else None
            if cpus and hasattr(os, "sched_setaffinity"):
                # A child inherits the calling thread's cores, so even its first thread is pinned.
                stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                os.sched_setaffinity(0, cpus)
            try:
                self.process = subprocess.Popen(
                    argv,
                    env=env,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=pass_fds,
                    start_new_session=True,
                )
            except OSError as error:
                raise CannotMeasure(
                    f"Cannot start {argv[0]}: {error.strerror}. Check that it is installed."
                ) from error
            self.pid = self.process.pid
            self._keeper = _watcher(_KEEPER, "keeper", str(self.pid), *cleanup)

    def poll(self) -> int | None:
        """The exit status, or None while it runs."""
        return self.process.poll()

    def pin(self, cpus: Sequence[int]) -> None:
        """Move it and its descendants to these cores. Parents go first, so that a new child inherits them."""
        import psutil

        family = [psutil.Process(self.pid)] if hasattr(os, "sched_setaffinity") else []
        for member in family:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in member.threads():
                    os.sched_setaffinity(thread.id, cpus)
                family += member.children()

    def send_signal(self, number: int) -> None:
        """Signal the whole group."""
        if self._keeper.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def stop(self, grace_s: float = 3.0) -> None:
        """Ask it to end, kill its group after `grace_s`, and clean up. Calling it again does nothing."""
        if self._keeper.returncode is not None:
            return
        with shielded():
            if grace_s > 0 and self.poll() is None:
                self.process.terminate()
                self.send_signal(signal.SIGCONT)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(grace_s)
            self.send_signal(signal.SIGKILL)
            self.process.wait()
            self._keeper.communicate(b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Will:
    """A command that runs when this process dies, even by kill -9, unless it has been revoked."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._executor = _watcher('read -r _ || { "$@" & }', "will", *argv)

    def revoke(self) -> None:
        self._executor.communicate(b"\n")

    def execute(self) -> None:
        """Start the command now, and do not wait for it."""
        self._executor.communicate()


def _watcher(script: str, *argv: str) -> subprocess.Popen[bytes]:
    """A shell that reads a pipe which only this process holds."""
    return subprocess.Popen(
        ["/bin/sh", "-c", script, *argv],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def free_port() -> int:
    """A loopback port that was free a moment ago. Whoever binds it must be ready to try another."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            if (port := int(probe.getsockname()[1])) not in _promised:
                _promised.append(port)
                return port


def is_listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


def own_command() -> list[str]:
    """This process's command line, as results record it. That of a notebook would repeat nothing."""
    if hasattr(sys, "ps1"):
        return []
    return [Path(sys.argv[0]).name, *sys.argv[1:]]


def usable_cpus() -> list[int]:
    """Under a quota, only as many as it lets work without a pause."""
    cpus = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    return cpus[-max(1, int(cpu_quota() or len(cpus))) :]


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = (
        ", by a person, a scheduler, or the kernel if memory ran short" if -status == signal.SIGKILL else ""
    )
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


def answer_of(argv: Sequence[str], timeout_s: float, **options: Any) -> str | None:
    """What a command prints, or None if it is missing, fails or takes too long."""
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(argv, capture_output=True, text=True, timeout=timeout_s, check=True, **options)
        return str(done.stdout)
    return None
