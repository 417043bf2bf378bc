"""How the Locust process reaches the engine and the supervisor, which run free of gevent."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gevent

from migload.common.channel import Channel, Message, pack, unpack

# Locust's own messages carry these two kinds between its master and its workers.
TO_WORKER = "migload_to_worker"
TO_MASTER = "migload_to_master"


def send(runner: Any, kind: str, message: Message, client_id: str | None = None) -> None:
    runner.send_message(kind, pack(message), client_id)


def listen(runner: Any, kind: str, handle: Callable[[Message], object]) -> None:
    runner.register_message(kind, lambda msg, **_: handle(unpack(msg.data)))


def on_ctrl_z(loading: Callable[[], bool], stop: Callable[[], object]) -> None:
    """The engines are out of the terminal's reach, so Ctrl-Z must `stop` a load. Otherwise it suspends us."""
    gevent.signal_handler(
        signal.SIGTSTP, lambda: stop() if loading() else os.kill(os.getpid(), signal.SIGSTOP)
    )


def start_module(
    module: str, *, stdout: int | None = None, env: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], Channel]:
    """The child is in a session of its own, out of Ctrl-C's reach, and ends when the channel closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            env=env and {**os.environ, **env},
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, Channel(ours)
