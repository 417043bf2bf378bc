"""Locust as a child of the supervisor. This imports little, so that Locust can start while the rest loads."""

import os
import site
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from migload.common.channel import SUPERVISOR_VARIABLE, Channel, Closed
from migload.common.errors import CannotMeasure, Exit
from migload.common.processes import Child
from migload.common.signals import shielded
from migload.load.messages import Done
from migload.run.options import RunOptions

LOCUSTFILE = Path(__file__).parents[1] / "swarm" / "locustfile.py"

_START_TIMEOUT_S = 90
# Another program can take the free port that we found before Locust's master binds it.
_ATTEMPTS = 3


class KeptLocust(ExitStack):
    """A Locust that, with its engines, stays up from one run to the next."""

    def __init__(self, options: RunOptions, log_folder: Path = Path()) -> None:
        super().__init__()
        self.log_folder = log_folder
        """Where the log of a Locust that was used goes when it ends."""
        self._options = options
        self._running: _LocustChild | None = None

    def start(self) -> None:
        """It returns at once. `channel` calls it too."""
        if not self._running:
            with shielded():
                self._running = self.enter_context(_LocustChild(self._options))
                self.callback(setattr, self, "_running", None)

    def channel(self, cpus: list[int] | None) -> Channel:
        """To a Locust that has its workers, on these cores."""
        log = self.log_folder / "locust.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(_ATTEMPTS):
            self.start()
            assert self._running
            self._running.log = log
            if self._running.is_up():
                if cpus:
                    self._running.child.pin(cpus)
                return self._running.channel
            self.close()
        last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-3:]).replace("Traceback", "")
        raise CannotMeasure(f"Locust did not start. See {log}, which ends:\n{last_lines}")


class _LocustChild(ExitStack):
    """It starts before the run has a folder, so it lives in a temporary one."""

    log: Path | None = None

    def __init__(self, options: RunOptions) -> None:
        super().__init__()
        argv = [sys.executable, "-P", "-m", "migload.swarm", "-f", str(LOCUSTFILE), "--headless"]
        argv += ["--only-summary", "--users", str(options.users), "--spawn-rate", str(options.users)]
        argv += ["--processes", str(options.processes)] if options.processes > 1 else []
        # The user's Locust settings are for the Locust that they start.
        env = {key: value for key, value in os.environ.items() if not key.startswith("LOCUST_")}
        # No flag keeps Locust from reading ~/.locust.conf, so it gets another home. Packages stay in place.
        home = Path(tempfile.mkdtemp(prefix="migload-locust-"))
        env |= {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
        self._output = self.enter_context((output := home / "locust.log").open("w+b"))
        self.callback(self._keep_log)
        ours, theirs = socket.socketpair()
        self.channel, self._greeted = Channel(self.enter_context(ours)), False
        with theirs:
            env[SUPERVISOR_VARIABLE], removal = str(theirs.fileno()), ["rm", "-r", str(home)]
            self.child = Child(
                argv, env=env, log=output, pass_fds=[theirs.fileno()], cleanup=removal, cwd=home
            )
        self.callback(self.child.stop, grace_s=0)
        self.callback(self._dismiss)

    def is_up(self) -> bool:
        with suppress(Closed):
            self._greeted = self._greeted or self.channel.receive(_START_TIMEOUT_S) is not None
        return self._greeted and self.child.poll() is None

    def _dismiss(self) -> None:
        if self._greeted:
            self.channel.send(Done(Exit.OK))
            with suppress(subprocess.TimeoutExpired):
                self.child.process.wait(2)

    def _keep_log(self) -> None:
        if self.log:
            # A full disk is reported when the run is summarised.
            with suppress(OSError), self.log.open("ab") as log:
                log.write(self._output.read())
