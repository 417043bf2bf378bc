"""Real work on each idle slice, with its results checked: ONNX Runtime through Triton, and torch."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from migload.cli.checkup.diagnosis import Diagnosis
from migload.common.errors import MigloadError
from migload.gpu.faults import GpuFault, find_fault
from migload.gpu.installed import cudnn_env
from migload.gpu.partition import partition
from migload.load.protocols.grpc.client import infer_arrays
from migload.scenario.files import build_scenario
from migload.serving.fleet import FleetOptions, start_fleet

# An ONNX graph, MatMul(Relu(Conv(image, filters)), matrix): cuDNN, a kernel of ONNX Runtime's own, cuBLAS.
_GRAPH = Path(__file__).with_name("probe.pb")
_SHAPES = {"image": (2, 8, 16, 16), "filters": (8, 8, 3, 3), "matrix": (14, 16)}
# A GPU may multiply in TF32, which keeps three digits.
_TOLERANCE = 0.01
_TORCH_PROBE = Path(__file__).with_name("torch_probe.py")
_PROBE_S = 180

_REINSTALL = "Install migload again in a new venv, as `make setup` does. It picks the builds for this host."
_OTHER_IMAGE = "Use a Triton that supports this driver and GPU, as its release notes list them."


def compute_checks(devices: Sequence[str], *, on_gpu: bool, embedded: bool) -> Iterator[Diagnosis]:
    slices = {"the CPU": ""}
    if on_gpu:
        try:
            with partition(None, devices) as held:
                slices = {f"{s.name} ({s.uuid})": s.uuid for found in held.slices for s in found}
        except MigloadError as error:
            yield Diagnosis("torch and onnxruntime", "note", "not tried", str(error))
            return
    if embedded and not find_spec("onnxruntime"):
        yield _not_installed("onnxruntime")
    else:
        yield from _through_triton(slices, embedded)
    if not find_spec("torch"):
        yield _not_installed("torch")
        return
    with ThreadPoolExecutor(4) as pool:
        yield from pool.map(_torch, slices, slices.values())


def _not_installed(name: str) -> Diagnosis:
    fix = (
        "Testing a running server works without it. To export and serve models, run `make setup` in a clone."
    )
    return Diagnosis(name, "note", "not installed", fix)


def _through_triton(slices: dict[str, str], embedded: bool) -> Iterator[Diagnosis]:
    """With the launcher that a run would choose. `slices` maps a label to a UUID, which the CPU lacks."""
    labels = {uuid: label for label, uuid in slices.items()}
    content = {"workloads": [{"model": "probe", "rate": 1}], "devices": list(filter(None, labels))}
    with tempfile.TemporaryDirectory() as folder:
        scenario = build_scenario(content, Path(folder))
        (version := scenario.model_repository / "probe" / "1").mkdir(parents=True)
        shutil.copyfile(_GRAPH, version / "model.onnx")
        try:
            with start_fleet(scenario, None, Path(folder, "logs"), FleetOptions()) as fleet:
                for server in fleet.servers:
                    name = f"onnxruntime on {labels[server.where.uuid or '']}"
                    try:
                        yield _checked(name, server.url, server.launcher)
                    except MigloadError as error:
                        yield _failure(name, server.failure() or str(error), embedded)
        except MigloadError as error:
            yield _failure(f"onnxruntime on {', '.join(slices)}", str(error), embedded)


def _checked(name: str, url: str, launcher: str) -> Diagnosis:
    random = np.random.default_rng(0)
    inputs = {key: random.standard_normal(shape, np.float32) for key, shape in _SHAPES.items()}
    windows = sliding_window_view(inputs["image"], (3, 3), axis=(2, 3))
    expected = np.einsum("nchwij,fcij->nfhw", windows, inputs["filters"]).clip(0) @ inputs["matrix"]
    product = infer_arrays(url, "probe", inputs, _PROBE_S)["product"]
    work = f"a convolution and a matrix product through Triton ({launcher})"
    if np.allclose(product, expected, rtol=0, atol=_TOLERANCE * np.abs(expected).max()):
        return Diagnosis(name, "ok", f"{work} are right")
    return Diagnosis(
        name, "failed", f"{work} give wrong values", f"Trust no result from this host. {_REINSTALL}"
    )


def _failure(name: str, message: str, embedded: bool) -> Diagnosis:
    """The advice for the other faults is to run this very command."""
    fault = find_fault(message)
    fix = _REINSTALL if embedded else _OTHER_IMAGE
    if fault and fault in (GpuFault.NO_MEMORY, GpuFault.BUSY, GpuFault.CUDNN):
        fix = fault.value
    return Diagnosis(name, "failed", message.partition("\nIts log is")[0], fix)


def _torch(label: str, uuid: str) -> Diagnosis:
    """In a process of its own, since CUDA reads CUDA_VISIBLE_DEVICES once and may crash."""
    argv = [sys.executable, "-P", str(_TORCH_PROBE), "cuda" if uuid else "cpu"]
    name, env = f"torch on {label}", os.environ | cudnn_env() | {"CUDA_VISIBLE_DEVICES": uuid}
    try:
        done = subprocess.run(
            argv, env=env, capture_output=True, text=True, errors="replace", timeout=_PROBE_S
        )
    except subprocess.TimeoutExpired:
        return Diagnosis(name, "failed", f"no answer in {_PROBE_S} s", _REINSTALL)
    if done.returncode == 0:
        return Diagnosis(name, "ok", done.stdout.splitlines()[-1])
    said = done.stderr.strip().rpartition("\n")[2] or f"ended with status {done.returncode}"
    return _failure(name, said, embedded=True)
