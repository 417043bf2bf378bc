"""What a run folder records of the software and the machine."""

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from migload.common.processes import usable_cpus

_PACKAGES = (
    "migload",
    "locust",
    "grpcio",
    "numpy",
    "nvidia-ml-py",
    "onnxruntime",
    "onnxruntime-gpu",
)


def versions(*more: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in (*_PACKAGES, *more):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def host() -> dict[str, Any]:
    cpu = platform.machine()
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), cpu)
    memory_gib = round(psutil.virtual_memory().total / 2**30, 1)
    return {"cpu": cpu, "cores": len(usable_cpus()), "memory_gib": memory_gib, "system": platform.platform()}
