"""A Python that has imported migload, and forks for each command. That saves a second of CPU every time.

A fork runs the installed script with a session, a folder and pipes of its own, and exits as any Python does.
"""

import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

_MODULES = (
    "migload.api",
    "migload.cli.main",
    "migload.cli.run_flags",
    "migload.planning.planner",
    "migload.report.run",
    "migload.studies.compare.study",
)


def run_forked(argv, env, cwd, timeout):
    """One at a time. What libraries read from `env` on import must be the same in each call."""
    line = _preloaded(tuple(env.items()))
    readers, writers = zip(os.pipe(), os.pipe(), strict=True)
    socket.send_fds(line, [json.dumps([argv, str(cwd)]).encode()], writers)
    for writer in writers:
        os.close(writer)
    pid = int(line.recv(16))
    with ThreadPoolExecutor() as threads:
        try:
            stdout, stderr = threads.map(_read, readers, timeout=timeout)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        finally:
            status = int(line.recv(16))
    return subprocess.CompletedProcess(argv, status, stdout, stderr)


def _read(descriptor):
    with os.fdopen(descriptor) as pipe:
        return pipe.read()


@functools.cache
def _preloaded(env):
    """It ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__]
        subprocess.Popen(command, env=dict(env), stdin=theirs, stdout=subprocess.PIPE, start_new_session=True)
    return ours


def _preload():
    import numba
    import pydantic

    for name in _MODULES:
        importlib.import_module(name)
    # Both libraries leave much of their work for the first use.
    numba.njit(lambda: 0)()
    models = [pydantic.BaseModel]
    for model in models:
        models += model.__subclasses__()
        if model.__module__.startswith("migload."):
            model.model_rebuild()
    gc.freeze()


def _next_command(line):
    """It returns only in a fork."""
    while True:
        message, pipes, _, _ = socket.recv_fds(line, 1 << 20, 2)
        if not message:
            os._exit(0)
        if not (pid := os.fork()):
            return *json.loads(message), pipes
        for pipe in pipes:
            os.close(pipe)
        line.send(b"%d" % pid)
        line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    _preload()
    with socket.socket(fileno=os.dup(0)) as line:
        sys.argv, cwd, pipes = _next_command(line)
    os.setsid()
    os.chdir(cwd)
    for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *pipes]):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    runpy.run_path(sys.argv[0], run_name="__main__")
