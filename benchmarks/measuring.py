"""What the generator's benchmarks share: a Triton on its own core, and a measured command on another."""

import ctypes
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import trustme

from migload.common.processes import free_port, usable_cpus
from migload.run.provenance import host

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.nginx import nginx
from support.triton import python_model, triton

SERVER_CPU, CLIENT_CPU = usable_cpus()[0], usable_cpus()[-1]
PR_SET_CHILD_SUBREAPER = 36
BIN = Path(sys.executable).parent

CONFIG = """
max_batch_size: 128
input {{ name: "INPUT" data_type: TYPE_FP32 dims: {dims} }}
output {{ name: "OUTPUT" data_type: TYPE_FP32 dims: [1] }}
dynamic_batching {{}}
"""
TRIVIAL = """
import numpy as np
import triton_python_backend_utils as pb

ZERO = np.zeros((1, 1), np.float32)

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("OUTPUT", ZERO)]) for _ in requests]
"""


@contextmanager
def trivial_triton():
    """Real Triton with the models `small` (256 bytes in) and `image` (602 KB in)."""
    os.sched_setaffinity(0, [SERVER_CPU])
    with tempfile.TemporaryDirectory() as repository:
        for name, dims in (("small", [64]), ("image", [3, 224, 224])):
            python_model(repository, name, CONFIG.format(dims=dims), TRIVIAL)
        with triton(repository) as server:
            yield server


@contextmanager
def tls_ingress(upstream):
    """nginx on the server's core, which adds TLS and passes the bytes on. It gives its address and its CA."""
    authority, port = trustme.CA(), free_port()
    with (
        authority.cert_pem.tempfile() as ca,
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as pem,
    ):
        tls = f"ssl_certificate {pem}; ssl_certificate_key {pem}; ssl_alpn h2;"
        with nginx(
            f"stream {{ server {{ listen 127.0.0.1:{port} ssl; {tls} proxy_pass {upstream}; }} }}", port
        ):
            yield f"127.0.0.1:{port}", ca


@dataclass
class Measured:
    output: str
    cpu_s: float
    """Of the command and all its descendants."""
    memory_mb: list[float]
    """The resident memory of them all, once a second while the watched process runs."""


def measure(argv, env=None, during=None, limit_s=900, watched="migload.load.engine"):
    # A process counts only once it is waited for, so those that outlive their parents must fall to us.
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("This system cannot count the CPU time of a whole family of processes.")
    others = psutil.Process().children()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = ["taskset", "--cpu-list", str(CLIENT_CPU), *map(str, argv)]
    memory_mb, deadline = [], time.monotonic() + limit_s
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(
            command, env=os.environ | (env or {}), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as process:
            while process.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                if time.monotonic() > deadline:
                    process.kill()
                with suppress(psutil.Error):
                    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
                    if any(watched in " ".join(member.cmdline()) for member in family):
                        memory_mb.append(sum(member.memory_info().rss for member in family) / 1e6)
                        if during:
                            during(len(memory_mb))
        output.seek(0)
        text = output.read()
    for orphan in set(psutil.Process().children()) - set(others):
        orphan.wait(10)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Measured(text, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, memory_mb)


class Table:
    def __init__(self, *header):
        self.missed = False
        print("| " + " | ".join([*header, ""]) + " |\n" + "|---" * (len(header) + 1) + "|", flush=True)

    def row(self, *cells, met):
        self.missed |= not met
        print("| " + " | ".join([*cells, "met" if met else "MISSED"]) + " |", flush=True)

    def close(self):
        machine, python = host(), sys.version.split()[0]
        print(f"\n{os.cpu_count()} cores of {machine['cpu']}, {machine['system']}, Python {python}, no GPU.")
        sys.exit(self.missed)
