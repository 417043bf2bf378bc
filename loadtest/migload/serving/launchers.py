"""The ways to start a `tritonserver`: embedded, from the PATH, or in NVIDIA's image."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from migload.common.errors import BadInput, CannotMeasure
from migload.common.extras import require
from migload.common.processes import is_listening
from migload.load.protocols.grpc.client import is_ready
from migload.models.config import ONNX_BACKEND
from migload.models.entries import Entry
from migload.scenario.fields import is_sif
from migload.scenario.protocols import DEFAULT_PROTOCOL
from migload.scenario.servers import ServerSpec
from migload.serving import docker, embedded
from migload.serving.apptainer import ApptainerImage
from migload.serving.containers import Command, Container, Image, mount_flags
from migload.serving.docker import DockerImage
from migload.serving.layout import Slice
from migload.serving.logs import find_cause

EMULATED_BACKEND = "emulated"
_OUR_BACKENDS = {ONNX_BACKEND: "onnx_runtime.py", EMULATED_BACKEND: "emulated.py"}
EMBEDDED_BACKENDS = (ONNX_BACKEND, "python", "ensemble")
_OWN_FLAGS = ("--id", "--grpc-port", "--allow-grpc", "--grpc-use-ssl", "--model-repository", "--model-store")
_SHELL_SIGN = re.compile(r"[^\w.+@%=,:\x80-\U0010ffff-]", re.ASCII)
_NOT_ASCII = re.compile(r"[^\0-\x7f]")


@dataclass(frozen=True)
class Recipe:
    """All that it takes to start a server, again and again."""

    launcher: "Launcher"
    entries: Sequence[Entry]
    log: Path
    where: Slice
    args: Sequence[str] = ()
    http: bool = False
    port: int | None = None
    """By default, a free one."""
    shared_memory: bool = False
    """The load passes its tensors through the host's."""


@dataclass(frozen=True)
class Launch:
    """One start of one server."""

    recipe: Recipe
    token: str
    """Names the server, its container and its shared memory. No other launch has it."""
    workspace: Path
    """A temporary folder, with the staged repository in `models`."""
    port: int
    http_port: int | None

    def triton_args(self, address: str = docker.LOOPBACK) -> list[str]:
        return [
            f"--id={self.token}",
            f"--model-repository={self.workspace / 'models'}",
            f"--grpc-address={address}",
            f"--grpc-port={self.port}",
            f"--http-address={address}",
            f"--http-port={self.http_port}" if self.http_port else "--allow-http=false",
            # Statistics come over gRPC and power from NVML, and Triton's GPU metrics fail under MIG.
            "--allow-metrics=false",
            f"--metrics-address={address}",
            "--exit-timeout-secs=1",
            f"--backend-config=shm-region-prefix-name={self.token}-",
            *self.recipe.args,
        ]


class Launcher(ABC):
    """The defaults are Triton's."""

    name: str
    backend: ClassVar[str | None] = "native"
    """Which ONNX Runtime backend its servers have."""
    title = "Triton"
    protocol = DEFAULT_PROTOCOL
    poll_s, ready_timeout_s = 0.03, 600.0
    image: Image | None = None
    """Set if its servers run in containers."""
    python_backends: ClassVar[Collection[str]] = ("python", "vllm")
    """They run on Triton's Python backend, which puts a model's name into a shell's command unquoted."""

    def check(self, backends: Mapping[str, str]) -> None:
        """Refuse at once what cannot work. `backends` holds each model's."""
        for model, backend in backends.items():
            if backend in self.python_backends:
                self._check_name(model, _SHELL_SIGN)
        if self.image:
            self.image.check()

    def fetch(self) -> None:
        """Download the server, unless it is here."""
        if self.image:
            self.image.fetch()

    @abstractmethod
    def command(self, launch: Launch) -> Command: ...

    def server_pid(self, launch: Launch, child_pid: int) -> int | None:
        """The process under which the server's own processes run."""
        return self.image.server_pid(launch.token, child_pid) if self.image else child_pid

    def url(self, port: int) -> str:
        return f"{docker.LOOPBACK}:{port}"

    def awaited(self, launch: Launch) -> str | None:
        """None once the server is ready. Until then, what it lacks."""
        if not is_ready(self.url(launch.port), launch.token):
            return "its models have not all loaded"
        # It opens this port after gRPC's.
        if launch.http_port and not is_listening(docker.LOOPBACK, launch.http_port):
            return f"nothing listens on port {launch.http_port}"
        return None

    def cause(self, log: str) -> str | None:
        """Why the server ended, by its log."""
        return find_cause(log)

    def warnings(self, launch: Launch) -> list[str]:
        """About a server that has become ready."""
        return []

    def _check_name(self, model: str, refused: re.Pattern[str]) -> None:
        if sign := refused.search(model):
            raise CannotMeasure(
                f"The launcher '{self.name}' cannot load '{model}', whose name holds '{sign[0]}'. Rename the "
                "model with the letters a to z, digits, dots and dashes."
            )


class Embedded(Launcher):
    name = "embedded"
    backend = "embedded"
    python_backends = ("python", *_OUR_BACKENDS)

    def check(self, backends: Mapping[str, str]) -> None:
        if reason := embedded.obstacle():
            raise CannotMeasure(reason)
        for model, backend in backends.items():
            if backend not in (*EMBEDDED_BACKENDS, EMULATED_BACKEND):
                raise CannotMeasure(
                    f"'{model}' needs Triton's {backend} backend, and the embedded server has only ONNX "
                    "Runtime and Python. Use `server: {launcher: docker}`, with an 'image' that has it."
                )
            # It imports a model's own Python only from a path in ASCII.
            if backend == "python":
                self._check_name(model, _NOT_ASCII)
        super().check(backends)
        if ONNX_BACKEND in backends.values():
            require("Serving an ONNX model", "onnxruntime")

    def fetch(self) -> None:
        embedded.ensure_installed()

    def command(self, launch: Launch) -> Command:
        server = embedded.ensure_installed()
        backends = launch.workspace / "backends"
        backends.mkdir()
        (backends / "python").symlink_to(server / "backends" / "python")
        for backend, file in _OUR_BACKENDS.items():
            (backends / backend).mkdir()
            shutil.copyfile(Path(__file__).with_name("backends") / file, backends / backend / "model.py")
        argv = [
            str(server / "bin" / "tritonserver"),
            f"--backend-directory={backends}",
            f"--cache-directory={server / 'caches'}",
            *launch.triton_args(),
        ]
        entries = launch.recipe.entries
        sides = [side for entry in entries for side in (entry.config.input, entry.config.output)]
        declared = all(sides) and all(tensor.dims and tensor.data_type for side in sides for tensor in side)
        if declared and not any(entry.backend == "python" for entry in entries):
            # Completing a configuration starts one more Python for each model, and waits a second for it.
            argv.append("--disable-auto-complete-config")
        return Command(argv, embedded.stub_environment() | dict(launch.recipe.where.env))


class Local(Launcher):
    name = "local"

    def check(self, backends: Mapping[str, str]) -> None:
        if not shutil.which("tritonserver"):
            raise CannotMeasure(
                "The launcher 'local' needs `tritonserver` on the PATH. Add it, or use `launcher: embedded`."
            )
        super().check(backends)

    def command(self, launch: Launch) -> Command:
        return Command(["tritonserver", *launch.triton_args()], launch.recipe.where.env)


class InImage(Launcher):
    """NVIDIA's own Triton, in a container."""

    image: Image

    def __init__(self, image: str | None, kind: type[Image]) -> None:
        self.image = kind(image or docker.DEFAULT_IMAGE, "server.image", "use `launcher: embedded`")
        self.name = kind.engine

    def command(self, launch: Launch) -> Command:
        recipe = launch.recipe
        folders = (launch.workspace, *(entry.folder for entry in recipe.entries if entry.folder))
        container = Container(
            name=launch.token,
            where=recipe.where,
            ports=[port for port in (launch.port, launch.http_port) if port],
            host_ipc=recipe.shared_memory,
            mounts=[flag for folder in folders for flag in mount_flags(folder, readonly=True)],
            argv=["tritonserver", *launch.triton_args(docker.listening_address())],
        )
        return self.image.command(container)


def image_kind(image: str | None, launcher: str) -> type[Image]:
    """Docker runs an image, unless the scenario asks for Apptainer, or only Apptainer can."""
    if launcher == "apptainer" or (image and is_sif(image) and launcher != "docker"):
        return ApptainerImage
    if launcher != "docker" and shutil.which("apptainer") and not docker.answers():
        return ApptainerImage
    return DockerImage


def check_args(args: Sequence[str]) -> None:
    for arg in args:
        if (flag := arg.partition("=")[0]) in _OWN_FLAGS:
            raise BadInput(f"server.args: migload must set {flag} itself to reach its servers. Remove it.")


def choose_launcher(spec: ServerSpec, backends: Collection[str], *, on_gpu: bool) -> Launcher:
    """`auto` prefers a native server on a GPU, or where the embedded one cannot serve. It pulls no image."""
    if spec.launcher in ("embedded", "local"):
        return Embedded() if spec.launcher == "embedded" else Local()
    if spec.image or spec.launcher != "auto":
        return InImage(spec.image, image_kind(spec.image, spec.launcher))
    if on_gpu or embedded.obstacle() or set(backends) - set(EMBEDDED_BACKENDS):
        if shutil.which("tritonserver"):
            return Local()
        for kind in (DockerImage, ApptainerImage):
            if (launcher := InImage(None, kind)).image.is_here():
                return launcher
    return Embedded()
