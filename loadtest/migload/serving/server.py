"""One running server: a `tritonserver`, or a model's own."""

import os
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from migload.common.errors import CannotMeasure
from migload.common.processes import Child, describe_exit, free_port
from migload.common.signals import shielded
from migload.common.wording import duration
from migload.gpu.mps import terminate_clients
from migload.load.protocols.server_limits import Startup
from migload.serving.docker import docker_cause
from migload.serving.launchers import Launch, Recipe
from migload.serving.logs import port_taken
from migload.serving.staging import stage
from migload.telemetry.tenants import with_descendants

_PORT_ATTEMPTS = 5
_LOG_TAIL_BYTES = 1 << 20
_SHARED_MEMORY = Path("/dev/shm")
_CLEANUP = 'workspace=$1 token=$2; shift 2; [ $# -eq 0 ] || "$@"; rm -rf -- "$workspace" /dev/shm/"$token"-*'


@dataclass(eq=False)
class Server:
    name: str
    recipe: Recipe
    models: list[str]
    """Those that the slice names. Members of ensembles are loaded besides."""

    def __post_init__(self) -> None:
        self.where = self.recipe.where
        self.launcher = self.recipe.launcher.name
        self.backend = self.recipe.launcher.backend
        self.protocol = self.recipe.launcher.protocol
        self.after_restart: Callable[[], None] = lambda: None
        self._run: _Run | None = None
        self._keep_port = self.recipe.port is not None
        self._closed = False
        # Held for each change of `_run`, never while waiting, so that a stop cuts a slow start short.
        self._lock = threading.RLock()

    @property
    def url(self) -> str:
        return self.recipe.launcher.url(self._current().launch.port)

    @property
    def http_url(self) -> str | None:
        port = self._current().launch.http_port
        return f"http://127.0.0.1:{port}" if port else None

    @property
    def pid(self) -> int:
        return self._current().child.pid

    def warnings(self) -> list[str]:
        return self.recipe.launcher.warnings(self._current().launch)

    def startup(self) -> Startup:
        run = self._current()
        return Startup(run.command, run.log_tail())

    def pids(self) -> set[int]:
        """The server's process and its backends' stubs."""
        run = self._current()
        return with_descendants([run.server_pid]) if run.server_pid and run.child.poll() is None else set()

    def launch(self) -> None:
        """Start the process, and return at once."""
        with self._lock:
            if self._closed:
                raise CannotMeasure(f"The server {self.name} has been shut down.")
            before = self._run.launch if self._run and self._keep_port else None
            port = before.port if before else self.recipe.port or free_port()
            http_port = before.http_port if before else free_port() if self.recipe.http else None
            self.kill()
            with shielded():
                self._run = _Run(self.recipe, port, http_port)

    def wait_ready(self) -> None:
        """Return once every model is loaded. Another port is tried if someone took the chosen one."""
        attempts = 1 if self._keep_port else _PORT_ATTEMPTS
        while not (run := self._current()).becomes_ready():
            attempts -= 1
            if run.stopped or not port_taken(run.log_tail()):
                raise CannotMeasure(self.failure())
            if not attempts:
                raise CannotMeasure(
                    f"Port {run.launch.port} is taken. End what listens there, or choose another."
                )
            self.launch()
        self._keep_port = True

    def failure(self) -> str | None:
        """None while it runs. Otherwise how it ended, with the cause from its log."""
        run = self._current()
        if (status := run.child.poll()) is None:
            return None
        launcher = self.recipe.launcher
        if run.stopped:
            return f"{launcher.title} {self.name} was stopped by migload."
        cause = docker_cause(log := run.log_tail()) or launcher.cause(log)
        ending = f"{launcher.title} {self.name} {describe_exit(status)}"
        return f"{ending}{f': {cause}' if cause else '.'}\nIts log is {self.recipe.log}"

    def kill(self) -> str | None:
        """End it at once, as the loss of its machine would. Returns a warning if that may hurt others."""
        with self._lock:
            if not self._run:
                return None
            try:
                confirmed = terminate_clients(self.where.env, self.pids())
            finally:
                self._run.kill()
        if confirmed:
            return None
        return (
            f"The MPS daemon did not confirm the end of {self.name}'s work, so the other servers on its "
            "slice may have hung or failed because of migload. Run again."
        )

    def restart(self) -> None:
        """Start it anew on the same port, and return once it is ready."""
        self.launch()
        self.wait_ready()
        self.after_restart()

    def close(self) -> None:
        """End it for good."""
        with self._lock:
            self._closed = True
            self.kill()

    def _current(self) -> "_Run":
        assert self._run is not None, "the server was never launched"
        return self._run


class _Run:
    """One process of a server, from its start to its end."""

    def __init__(self, recipe: Recipe, port: int, http_port: int | None) -> None:
        token = f"migload-{os.getpid()}-{secrets.token_hex(4)}"
        workspace = Path(tempfile.mkdtemp(prefix=f"{token}-"))
        self.recipe = recipe
        self.launch = Launch(recipe, token, workspace, port, http_port)
        self.server_pid: int | None = None
        self.stopped = False
        try:
            self._log_start = recipe.log.stat().st_size if recipe.log.exists() else 0
            stage(workspace / "models", recipe.entries)
            command = recipe.launcher.command(self.launch)
            cleanup = ["/bin/sh", "-c", _CLEANUP, "cleanup", str(workspace), token, *command.cleanup]
            env = os.environ | dict(command.env)
            self.command = "\n".join([*map("=".join, env.items()), *map(str, command.argv)])
            self.child = Child(
                command.argv,
                env=env,
                log=recipe.log,
                cpus=recipe.where.cpus,
                cleanup=cleanup,
                cwd=command.cwd,
            )
        except BaseException:
            shutil.rmtree(workspace, ignore_errors=True)
            raise

    def becomes_ready(self) -> bool:
        """Wait until it serves (True) or has ended (False)."""
        launcher = self.recipe.launcher
        deadline = time.monotonic() + launcher.ready_timeout_s
        while self.child.poll() is None:
            if not (lack := launcher.awaited(self.launch)):
                self.server_pid = launcher.server_pid(self.launch, self.child.pid)
                # Both ends hold the regions open by now. Unnamed, they cannot outlast even a kill -9.
                for region in _SHARED_MEMORY.glob(f"{self.launch.token}-*"):
                    region.unlink(missing_ok=True)
                return True
            if time.monotonic() > deadline:
                raise CannotMeasure(
                    f"{launcher.title} was not ready after {duration(launcher.ready_timeout_s)}: {lack}.\n"
                    f"Its log is {self.recipe.log}"
                )
            time.sleep(launcher.poll_s)
        return False

    def kill(self) -> None:
        self.stopped = self.stopped or self.child.poll() is None
        self.child.stop(grace_s=0)

    def log_tail(self) -> str:
        with suppress(OSError), self.recipe.log.open("rb") as log:
            log.seek(max(self._log_start, self.recipe.log.stat().st_size - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")
        return ""
