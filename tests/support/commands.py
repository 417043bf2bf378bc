"""The real `migload` and `locust` commands, as a user runs them."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
LOCUSTFILE = ROOT / "loadtest" / "mig_serving.py"


def start(program, *args, env=None, cwd=None):
    """Start a command in a process group of its own, as a shell would."""
    prefix = ["-f", LOCUSTFILE] if program == "locust" else []
    return subprocess.Popen(
        [str(part) for part in (BIN / program, *prefix, *args)],
        env=os.environ | {"COLUMNS": "200"} | {key: str(value) for key, value in (env or {}).items()},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, timeout=240):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def migload(*args, env=None, cwd=None):
    return finish(start("migload", *args, env=env, cwd=cwd))


def locust(*args, env=None, cwd=None):
    return finish(start("locust", *args, env=env, cwd=cwd))


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value
