"""The ways to start a model's own server: on the host, or in a container."""

import os
import shutil
import time
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from migload.common.errors import BadInput, CannotMeasure, MigloadError
from migload.common.processes import free_port, is_listening
from migload.load.address import Address
from migload.load.job import Access
from migload.load.protocols.grpc.client import TritonClient
from migload.load.protocols.http1.client import HttpCaller
from migload.load.protocols.http1.wire import HttpSite
from migload.load.protocols.kserve.client import Declined
from migload.scenario.model_server import ModelServer
from migload.scenario.protocols import PROTOCOLS
from migload.scenario.schema import Scenario
from migload.serving import docker
from migload.serving.containers import Command, Container, Image, mount_flags
from migload.serving.launchers import Launch, Launcher, image_kind
from migload.serving.logs import command_cause

_MARK = "MIGLOAD_SERVER"
# A process that leaves the server's group still has its environment, and in that the mark of this launch.
_END_MARKED = 'grep -lzxF -- "$1" /proc/[0-9]*/environ | cut -d/ -f3 | xargs -r kill -KILL'
# A server may open its port a moment before it has its routes and its models.
WRONG_QUESTION_S = 20.0
_WRONG_PATH = (401, 403, 404, 405)


class OwnServer(Launcher):
    """It starts the server of one model."""

    backend = None
    title = "The server"
    poll_s = 0.1

    def __init__(self, model: str, spec: ModelServer) -> None:
        self.model, self.spec = model, spec
        self.protocol, self.ready_timeout_s = spec.protocol, spec.ready_timeout
        self._wrong_since: dict[str, float] = {}

    def url(self, port: int) -> str:
        return self.spec.url(f"{docker.LOOPBACK}:{port}")

    def command(self, launch: Launch) -> Command:
        # Unlike Triton, it cannot be asked who it is, so another server there would pass for it.
        if is_listening(docker.LOOPBACK, launch.port):
            raise CannotMeasure(f"Port {launch.port} is taken. End what listens there, or choose another.")
        host = docker.listening_address() if self.spec.image else docker.LOOPBACK
        values: dict[str, object] = {"model": self.model, "host": host, "port": launch.port}
        values |= launch.recipe.where.placeholders(self.spec)
        values |= {name: free_port() for name in self.spec.spare_ports}
        return self._command(launch, self.spec.filled_command(values), self.spec.plain_env(values))

    def awaited(self, launch: Launch) -> str | None:
        if not is_listening(docker.LOOPBACK, launch.port):
            return f"nothing listens on port {launch.port}"
        try:
            lack, wrong = self._ask(launch.port)
        except MigloadError as error:
            lack, wrong = str(error).rstrip("."), False
        if not wrong:
            self._wrong_since.pop(launch.token, None)
        elif (
            time.monotonic() - self._wrong_since.setdefault(launch.token, time.monotonic()) > WRONG_QUESTION_S
        ):
            fix = "Set its 'ready' to a path that needs no token, and answers 200 once the model has loaded"
            if not PROTOCOLS[self.protocol].takes_text and not self.spec.ready:
                fix = "Call the model what its server calls it"
            raise BadInput(f"The server of '{self.model}' is up, but {lack}. {fix}.")
        return lack

    def cause(self, log: str) -> str | None:
        for secret in filter(None, self._secrets().values()):
            log = log.replace(secret, "***")
        return command_cause(log, in_container=bool(self.spec.image))

    def warnings(self, launch: Launch) -> list[str]:
        with suppress(psutil.Error):
            listening = (s.laddr for s in psutil.net_connections("tcp") if s.status == psutil.CONN_LISTEN)
            if any(at and at[1] == launch.port and at[0] in ("0.0.0.0", "::") for at in listening):
                return [
                    f"The server of '{self.model}' listens on every address of this host, so others can "
                    'use it during the test. Give it "{host}" as its address.'
                ]
        return []

    @abstractmethod
    def _command(self, launch: Launch, argv: list[str], env: dict[str, str]) -> Command: ...

    def _secrets(self) -> dict[str, str]:
        """The variables that come from migload's own environment."""
        secrets: dict[str, str] = {}
        for name, entry in self.spec.env.items():
            if entry.env and entry.env not in os.environ:
                raise BadInput(f"The server of '{self.model}' needs the variable {entry.env}. Export it.")
            secrets |= {name: entry.prefix + os.environ[entry.env]} if entry.env else {}
        return secrets

    def _ask(self, port: int) -> tuple[str | None, bool]:
        """Why it is not ready, and whether that looks like the answer to a wrong question."""
        if path := self.spec.ready_path(self.model):
            caller = HttpCaller(HttpSite(Address(url=f"http://{docker.LOOPBACK}:{port}"), Access()))
            reply = caller.get(path)
            return None if reply.ok else f"{path} answers {caller.said(reply)}", reply.status in _WRONG_PATH
        with closing(TritonClient(self.url(port))) as client:
            try:
                ready = client.call("ModelReady", name=self.model).ready
                return None if ready else "its model is loading", False
            except Declined as error:
                return f"it says of the model: {error}", True


class OnHost(OwnServer):
    name = "command"

    def check(self, backends: Mapping[str, str]) -> None:
        self._secrets()
        if not self.spec.folder.is_dir():
            raise BadInput(f"The server of '{self.model}' runs in {self.spec.folder}, which is no folder.")
        self._program()

    def _command(self, launch: Launch, argv: list[str], env: dict[str, str]) -> Command:
        words = [str(Path(word).expanduser()) if word.startswith("~/") else word for word in argv[1:]]
        return Command(
            [self._program(), *words],
            {**launch.recipe.where.env, **env, **self._secrets(), _MARK: launch.token},
            _ending(launch),
            self.spec.folder,
        )

    def _program(self) -> str:
        name = self.spec.command[0]
        own_path = self.spec.env["PATH"].value if "PATH" in self.spec.env else None
        located = self.spec.folder / Path(name).expanduser() if "/" in name else Path(name)
        if found := shutil.which(located, path=own_path):
            return str(Path(found).absolute())
        if "/" in name and located.is_file():
            fix = "Make it executable."
        else:
            fix = (
                "Make each argument an item of the list."
                if " " in name
                else "Install it, or give its full path."
            )
        raise BadInput(f"The server of '{self.model}' needs `{name}`, which is no program here. {fix}")


class InContainer(OwnServer):
    name = "image"
    image: Image

    def __init__(self, model: str, spec: ModelServer, kind: type[Image]) -> None:
        super().__init__(model, spec)
        self.image = kind(str(spec.image), f"models.{model}.image", "run the command without 'image'")

    def check(self, backends: Mapping[str, str]) -> None:
        self._secrets()
        for mount in self.spec.mounts:
            if not mount.source.exists():
                raise BadInput(
                    f"The server of '{self.model}' mounts {mount.source}, which is missing. Make it."
                )
        self.image.check()

    def _command(self, launch: Launch, argv: list[str], env: dict[str, str]) -> Command:
        where = replace(launch.recipe.where, env={**launch.recipe.where.env, **env, _MARK: launch.token})
        container = Container(
            name=launch.token,
            where=where,
            ports=[launch.port],
            host_ipc=launch.recipe.shared_memory,
            mounts=[
                f for m in self.spec.mounts for f in mount_flags(m.source, m.inside, readonly=m.readonly)
            ],
            argv=argv,
            entrypoint=False,
            secrets=self._secrets(),
        )
        command = self.image.command(container)
        return replace(command, cleanup=command.cleanup or _ending(launch))


def _ending(launch: Launch) -> list[str]:
    return ["/bin/sh", "-c", _END_MARKED, "cleanup", f"{_MARK}={launch.token}"]


def own_launcher(scenario: Scenario, model: str) -> OwnServer:
    spec = scenario.own_servers[model]
    if not spec.image:
        return OnHost(model, spec)
    return InContainer(model, spec, image_kind(spec.image, scenario.server.launcher))
