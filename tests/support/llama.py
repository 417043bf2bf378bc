"""llama.cpp's real server on loopback, with a Llama of random weights that is made on the spot."""

import os
import runpy
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.commands import ROOT

write_model = runpy.run_path(str(ROOT / "examples" / "chat" / "make_model.py"))["write_model"]


@dataclass
class LlamaServer:
    url: str
    pid: int


def llama_program():
    """`make servers` installs it under .venv/llama. It may also be on PATH."""
    program = shutil.which("llama-server", path=f"{sys.prefix}/llama/bin:{os.environ['PATH']}")
    return program or pytest.skip("llama.cpp's llama-server is not installed: run `make servers`")


def llama_command(model, *flags):
    """For a scenario's `models`, with a `max_batch`."""
    where = ["--host", "{host}", "--port", "{port}", "--offline"]
    return [
        llama_program(),
        "-m",
        str(model),
        *where,
        "-t",
        "{cores}",
        "-np",
        "{max_batch}",
        *map(str, flags),
    ]


@contextmanager
def llama_server(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        llama_program(),
        "-m",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--offline",
        "-t",
        1,
        *flags,
    ]
    log = Path(model).with_name(f"llama-{port}.log")
    with (
        log.open("w") as output,
        subprocess.Popen(map(str, command), stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + 60
            while not _healthy(port):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield LlamaServer(f"http://127.0.0.1:{port}/v1", process.pid)
        finally:
            process.kill()


def _healthy(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False
