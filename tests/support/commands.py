"""The real `migload` and `locust` commands, as a user runs them."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from support.preloaded import run_forked

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
LOCUSTFILE = ROOT / "loadtest" / "mig_serving.py"
TIMEOUT_S = 240


def _environment():
    """Without what pytest and migload set in this process as tests go by."""
    passing = ("PYTEST_CURRENT_TEST", "GRPC_VERBOSITY")
    return {key: value for key, value in os.environ.items() if key not in passing} | {"COLUMNS": "200"}


_USUAL = _environment()


def start(program, *args, env=None, cwd=None):
    """Start a command in a process group of its own, as a shell would."""
    prefix = ["-f", LOCUSTFILE] if program == "locust" else []
    return subprocess.Popen(
        [str(part) for part in (BIN / program, *prefix, *args)],
        env=_environment() | {key: str(value) for key, value in (env or {}).items()},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, timeout=TIMEOUT_S):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def migload(*args, env=None, cwd=None):
    """With an environment of its own, or from a thread, it starts a new Python, as `start` does."""
    usual = not env and _environment() == _USUAL and threading.current_thread() is threading.main_thread()
    if not (usual and sys.platform == "linux"):
        return finish(start("migload", *args, env=env, cwd=cwd))
    done = run_forked([str(part) for part in (BIN / "migload", *args)], _USUAL, cwd or Path.cwd(), TIMEOUT_S)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def locust(*args, env=None, cwd=None):
    return finish(start("locust", *args, env=env, cwd=cwd))


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value
