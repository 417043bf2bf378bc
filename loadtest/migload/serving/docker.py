"""A container on a slice, through Docker's command-line client."""

import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from migload.common.errors import BadInput, CannotMeasure
from migload.common.progress import step
from migload.scenario.fields import is_sif
from migload.serving.containers import Command, Container, Image, mount_flags
from migload.serving.layout import Slice
from migload.telemetry.tenants import container_pid

DEFAULT_IMAGE = "nvcr.io/nvidia/tritonserver:25.08-py3"
REGISTER_RUNTIME = "sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl reload docker"
LOOPBACK = "127.0.0.1"


class DockerImage(Image):
    engine = "docker"

    def __init__(self, name: str, key: str, instead: str) -> None:
        super().__init__(check_image(name), key, instead)

    def check(self) -> None:
        if not shutil.which("docker"):
            raise CannotMeasure(
                f"Running {self.name} needs `docker` on the PATH. Install it, or {self._instead}."
            )
        if (engine := _docker("version")).returncode:
            raise CannotMeasure(
                f"Docker does not answer: {engine.stderr.strip()}\nStart it, or {self._instead}."
            )

    def is_here(self) -> bool:
        return bool(shutil.which("docker")) and _docker("image", "inspect", self.name).returncode == 0

    def fetch(self) -> None:
        if self.is_here():
            return
        with step(f"Pulling {self.name}"):
            # Its progress goes to standard error, as ours does.
            if subprocess.run(["docker", "pull", self.name], stdout=2, check=False).returncode:
                raise CannotMeasure(
                    f"Docker could not pull {self.name}. Check `{self._key}` and the network."
                )

    def command(self, container: Container) -> Command:
        argv = _run_command(container.name, container.where, container.ports, host_ipc=container.host_ipc)
        # Docker takes a secret from its own environment.
        argv += [*(flag for name in container.secrets for flag in ("--env", name)), *container.mounts]
        words = list(container.argv)
        if words and not container.entrypoint:
            argv.append(f"--entrypoint={words.pop(0)}")
        return Command(
            [*argv, self.name, *words], container.secrets, ["docker", "rm", "--force", container.name]
        )

    def server_pid(self, name: str, child_pid: int) -> int | None:
        return container_pid(name)


def answers() -> bool:
    return bool(shutil.which("docker")) and _docker("version").returncode == 0


def check_image(image: str) -> str:
    if is_sif(image):
        raise BadInput(f"Only Apptainer runs {image}. Name the image in its registry, like {DEFAULT_IMAGE}.")
    if not image[0].isalnum() or any(character.isspace() or character == "$" for character in image):
        raise BadInput(f"'{image}' is not the name of an image. Write it like {DEFAULT_IMAGE}.")
    return image


def _run_command(name: str, where: Slice, ports: Sequence[int], *, host_ipc: bool) -> list[str]:
    """`docker run` up to the image, for a container that is confined to a slice."""
    env, cpus = dict(where.env), where.cpus
    argv = ["docker", "run", "--rm", "--name", name, "--ulimit", "memlock=-1"]
    # The container sees this device alone, and then needs no CUDA_VISIBLE_DEVICES.
    if device := env.pop("CUDA_VISIBLE_DEVICES", ""):
        argv += _device_flags(device)
    elif "CUDA_MPS_PIPE_DIRECTORY" not in env:
        # Many images ask for every GPU by themselves.
        env["NVIDIA_VISIBLE_DEVICES"] = "void"
    if cpus:
        argv += ["--cpuset-cpus", ",".join(map(str, cpus))]
    if pipes := env.get("CUDA_MPS_PIPE_DIRECTORY"):
        # An MPS client must share the daemon's memory and user.
        argv += ["--ipc=host", "--user", f"{os.getuid()}:{os.getgid()}", *mount_flags(Path(pipes))]
    else:
        argv += ["--ipc=host"] if host_ipc else ["--shm-size", "2g"]
    argv += [flag for key, value in env.items() for flag in ("--env", f"{key}={value}")]
    if listening_address() == LOOPBACK:
        # A published port would put Docker's proxy in the path that is being timed.
        return [*argv, "--network", "host"]
    return argv + [f"--publish={LOOPBACK}:{port}:{port}" for port in ports]


def listening_address() -> str:
    """Where a server in a container must listen. Only Linux gives it the host's own network."""
    return LOOPBACK if platform.system() == "Linux" else "0.0.0.0"


def docker_cause(log: str) -> str | None:
    """Why a container did not start, where its log shows a cause with a known fix."""
    if "unresolvable CDI devices" not in log:
        return None
    return f"Docker's list of GPU devices lacks this slice. Use NVIDIA's runtime instead: {REGISTER_RUNTIME}"


def _docker(*args: str) -> subprocess.CompletedProcess[str]:
    argv = ["docker", *args]
    try:
        return subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=20, check=False)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(argv, 1, "", "no reply within 20 s")


def _device_flags(device: str) -> list[str]:
    """`--gpus` may go through a CDI spec, which lacks new slices. NVIDIA's runtime asks the driver."""
    runtimes = _docker("info", "--format", "{{range $name, $_ := .Runtimes}}{{$name}} {{end}}").stdout.split()
    if "nvidia" in runtimes:
        return ["--runtime=nvidia", "--env", f"NVIDIA_VISIBLE_DEVICES={device}"]
    return ["--gpus", f'"device={device}"']
