"""What on this machine stands between a user and a run, and the facts that a bug report needs."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from migload.cli.checkup.compute import compute_checks
from migload.cli.checkup.diagnosis import Diagnosis
from migload.cli.checkup.gpus import driver_check, gpu_checks, gpu_facts, serving_checks
from migload.common.errors import MigloadError
from migload.gpu import mps
from migload.gpu.choice import choose
from migload.gpu.installed import installed_build
from migload.gpu.journal import abandoned
from migload.gpu.nvml import NvmlFailure, driver_versions, gpus, session, why_no_gpu
from migload.load.engine.compiled import Build, build
from migload.models.config import ONNX_BACKEND
from migload.run.provenance import host, versions
from migload.scenario.servers import ServerSpec
from migload.serving.apptainer import ApptainerImage
from migload.serving.docker import DEFAULT_IMAGE, REGISTER_RUNTIME, DockerImage
from migload.serving.embedded import install_folder, obstacle
from migload.serving.launchers import Embedded, InImage, choose_launcher
from migload.serving.round_trip import check_round_trip

_CUDA_USERS = ("torch", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def examine(devices: Sequence[str]) -> Iterator[Diagnosis]:
    yield _engine_check()
    yield driver_check()
    has_gpu, can_serve = why_no_gpu() is None, []
    embedded = isinstance(choose_launcher(ServerSpec(), [ONNX_BACKEND], on_gpu=has_gpu), Embedded)
    if has_gpu:
        with session():
            for gpu in [choice.gpu for choice in choose(devices)] if devices else gpus():
                yield from gpu_checks(gpu)
                yield from (checks := serving_checks(gpu, embedded=embedded))
                can_serve.append(all(check.status != "failed" for check in checks))
        yield _on_path("MPS", mps.CONTROL, "For `sharing: mps`, install the driver's compute utilities.")
    for uuid in abandoned():
        yield Diagnosis(uuid, "failed", "left changed by a killed run", "Run: migload restore")
    yield _on_path(
        "Native Triton", "tritonserver", "For `launcher: local`, put Triton's bin folder on the PATH."
    )
    yield _docker_check(with_gpu=has_gpu)
    yield _apptainer_check()
    if any(can_serve) or not has_gpu:
        yield from compute_checks(devices, on_gpu=has_gpu, embedded=embedded)
    yield _embedded_check(needed=embedded)


def machine_facts() -> dict[str, Any]:
    """They name no host, user or device."""
    facts: dict[str, Any] = host() | {"versions": versions(*_CUDA_USERS)}
    facts |= {"driver": None, "cuda": None, "gpus": []}
    runtime = installed_build()
    facts["onnxruntime_build"] = runtime and {
        "cuda": ".".join(map(str, runtime.cuda)),
        "kernels": sorted(runtime.kernels),
    }
    with suppress(NvmlFailure), session():
        facts |= driver_versions()
        facts["gpus"] = [gpu_facts(gpu) for gpu in gpus()]
    return facts


def _engine_check() -> Diagnosis:
    if (state := build()) is Build.CURRENT:
        return Diagnosis("Engine", "ok", "compiled")
    if state is Build.STALE:
        return Diagnosis("Engine", "note", "runs as Python, since its source has changed", "Run: make setup")
    fix = "For less CPU, install a C compiler and Python's headers, and then install migload again."
    return Diagnosis("Engine", "note", "runs as Python", fix)


def _embedded_check(*, needed: bool) -> Diagnosis:
    name = "Embedded Triton"
    if reason := obstacle():
        return Diagnosis(name, "failed" if needed else "note", "cannot run here", reason)
    if not install_folder().exists():
        return Diagnosis(name, "note", "not fetched yet", "The first run fetches it with pip.")
    try:
        check_round_trip()
    except MigloadError as error:
        fix = f"Delete {install_folder()} to fetch it anew, or use `launcher: docker`."
        return Diagnosis(name, "failed", str(error).partition("\n")[0], fix)
    return Diagnosis(name, "ok", "starts, and returns a known tensor intact")


def _docker_check(*, with_gpu: bool) -> Diagnosis:
    image = InImage(None, DockerImage).image
    if not shutil.which("docker"):
        return _on_path("Docker", "docker", "For `launcher: docker`, install Docker.")
    try:
        image.check()
    except MigloadError as error:
        fix = "Run: sudo systemctl start docker && sudo usermod -aG docker $USER. Then log in again."
        return Diagnosis("Docker", "note", str(error).partition("\n")[0], fix)
    if with_gpu and not any(map(shutil.which, ("nvidia-container-runtime-hook", "nvidia-ctk"))):
        fix = f"Install nvidia-container-toolkit, then run: {REGISTER_RUNTIME}"
        return Diagnosis("Docker", "note", "answers, but cannot hand out GPUs", fix)
    if not image.is_here():
        fix = f"To let `launcher: auto` use the native server, run: docker pull {image.name}"
        return Diagnosis("Docker", "note", "answers, but has no Triton image", fix)
    return Diagnosis("Docker", "ok", f"answers, and has {image.name}")


def _apptainer_check() -> Diagnosis:
    image = ApptainerImage(DEFAULT_IMAGE, "server.image", "")
    if not shutil.which("apptainer"):
        return _on_path("Apptainer", "apptainer", "For `launcher: apptainer`, load its module or install it.")
    if not image.is_here():
        fix = f"To let `launcher: auto` use the native server, run: {image.pull_command}"
        return Diagnosis("Apptainer", "note", "is here, but has no Triton image", fix)
    return Diagnosis("Apptainer", "ok", f"has {image.name}")


def _on_path(name: str, program: str, fix: str) -> Diagnosis:
    if path := shutil.which(program):
        return Diagnosis(name, "ok", path)
    return Diagnosis(name, "note", f"{program} is not on the PATH", fix)
