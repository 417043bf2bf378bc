"""A Multi-Process Service daemon of our own for one GPU or MIG device."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from migload.common.errors import CannotMeasure
from migload.common.files import safe_name
from migload.common.processes import Child, answer_of

CONTROL = "nvidia-cuda-mps-control"
THREADS = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_PIPES = "CUDA_MPS_PIPE_DIRECTORY"
_START_S = 10.0
_ANSWER_S = 3.0


@dataclass(frozen=True)
class Mps:
    uuid: str
    pipe_folder: Path
    log_folder: Path

    def client_env(self, threads: int | None = None) -> dict[str, str]:
        """The daemon renumbers devices, so its clients too must name theirs by UUID."""
        env = {"CUDA_VISIBLE_DEVICES": self.uuid, _PIPES: str(self.pipe_folder)}
        return env | ({THREADS: str(threads)} if threads else {})

    def check_clients(self, pids: Mapping[str, Collection[int]]) -> None:
        """Stop unless a process of each server is a client: one that misses the daemon runs on in silence."""
        clients = _clients(self.client_env()).keys()
        if outside := [name for name, own in pids.items() if clients.isdisjoint(own)]:
            raise CannotMeasure(
                f"{', '.join(outside)} should use MPS but does not, so the run would measure time-slicing. "
                f"Its models must run on the GPU, as the user who runs migload. See {self.log_folder}."
            )


def terminate_clients(env: Mapping[str, str], pids: Collection[int]) -> bool:
    """Have the daemon end the GPU work of those of `pids` that are its clients, so that they can be killed.

    A client that is killed at work can hang or corrupt the others. False if the daemon did not confirm.
    """
    if _PIPES not in env or not pids:
        return True
    own = {client: server for client, server in _clients(env).items() if client in pids}
    answers = [_ask(env, f"terminate_client {server} {client}") for client, server in own.items()]
    # The answer is CUDA's status.
    return all((answer or "").strip() == "0" for answer in answers)


def inherited_threads() -> str:
    """The percentage that each client gets from a daemon which the environment names. Empty with none."""
    return (_ask({}, "get_default_active_thread_percentage") or "").strip() if os.getenv(_PIPES) else ""


def _clients(env: Mapping[str, str]) -> dict[int, int]:
    """For each client, the MPS server that it is on."""

    def listed(command: str) -> list[int]:
        return [int(pid) for pid in re.findall(r"^\s*(\d+)\s*$", _ask(env, command) or "", re.MULTILINE)]

    return {
        pid: server for server in listed("get_server_list") for pid in listed(f"get_client_list {server}")
    }


def _ask(env: Mapping[str, str], command: str) -> str | None:
    """The answer of the daemon that `env` leads to, or None if there is none."""
    env = {**os.environ, **env}
    return answer_of([CONTROL], _ANSWER_S, input=f"{command}\n", env=env, start_new_session=True)


def check_installed() -> None:
    if not shutil.which(CONTROL):
        raise CannotMeasure(
            f"MPS needs {CONTROL}, which is not on the PATH. Install the driver's compute utilities "
            "(nvidia-compute-utils on Ubuntu), or use `sharing: time-slicing`."
        )


@contextmanager
def mps_daemon(uuid: str, log_folder: Path) -> Iterator[Mps]:
    check_installed()
    logs = (log_folder / f"mps-{safe_name(uuid)}").absolute()
    logs.mkdir(parents=True, exist_ok=True)
    # The folder holds sockets, whose paths must be short.
    with tempfile.TemporaryDirectory(prefix="migload-mps-", dir="/tmp", ignore_cleanup_errors=True) as pipes:
        mps = Mps(uuid, Path(pipes), logs)
        # The daemon's own percentage would cap every client's.
        env = {key: value for key, value in os.environ.items() if not key.startswith("CUDA_MPS_")}
        env |= mps.client_env() | {"CUDA_MPS_LOG_DIRECTORY": str(logs)}
        # In the foreground it stays our child, and so ends with us even after kill -9.
        with Child([CONTROL, "-f"], env=env, log=logs / "daemon.log", cleanup=["rm", "-rf", pipes]) as daemon:
            _wait_until_ready(mps, daemon)
            try:
                yield mps
            finally:
                _ask(mps.client_env(), "quit")


def _wait_until_ready(mps: Mps, daemon: Child) -> None:
    deadline = time.monotonic() + _START_S
    while _ask(mps.client_env(), "get_server_list") is None:
        if daemon.poll() is not None or time.monotonic() > deadline:
            said = (mps.log_folder / "daemon.log").read_text(errors="replace").strip()[-500:]
            raise CannotMeasure(f"The MPS daemon for {mps.uuid} did not start. See {mps.log_folder}. {said}")
        time.sleep(0.05)
