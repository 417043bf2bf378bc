"""A model that comes with a server of its own, which migload starts in place of Triton."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote

from pydantic import (
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from migload.common.errors import BadInput
from migload.common.yaml_files import lower_keys
from migload.scenario.credentials import Header
from migload.scenario.fields import AnyCase, Count, FilePath, ImageName, OneOrMany, Seconds, Section
from migload.scenario.protocols import DEFAULT_TEXT_PROTOCOL, PROTOCOLS
from migload.scenario.servers import ModelSpec

# Other text in braces, such as JSON or a chat template, stays as it is.
_PLACEHOLDER = re.compile(r"(?<![{$])\{(port[2-5]?|host|model|cores|max_batch)\}")
_SECRET_VARIABLE = re.compile(r"(?i)(^|_)(token|key|secret|password)$")
_SECRET_FLAG = re.compile(r"--(api|hf)[-_](key|token)(?==|$)")
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY")
# What these start is no child of theirs, so it could be neither confined nor ended.
_CONTAINER_CLIENTS = ("docker", "docker-compose", "podman", "nerdctl")


class Mount(Section):
    """A file or folder of the host, in a container. Its short form is Docker's `SOURCE:TARGET:ro`."""

    source: FilePath
    target: str | None = None
    """By default, the same path."""
    readonly: bool = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        source, _, target = re.sub(":r[ow]$", "", value).partition(":")
        return {"source": source, "target": target or None, "readonly": value.endswith(":ro")}

    @field_validator("target")
    @classmethod
    def _absolute(cls, target: str | None) -> str | None:
        if target and not re.fullmatch("/[^:]+", target):
            raise BadInput(f"'{target}' is not a full path in the container. Write it like ./models:/models.")
        return target

    @property
    def inside(self) -> str:
        return self.target or str(self.source)


class ModelServer(Section):
    """`{host}`, `{port}`, `{model}`, `{cores}` and `{max_batch}` are filled into `command` and `env`."""

    command: tuple[str, ...] = ()
    """The program and its arguments. No shell reads them."""
    image: ImageName | None = None
    """Run in a container of this image. With no `command`, the image's own runs."""
    protocol: Annotated[Literal[*PROTOCOLS], AnyCase] = DEFAULT_TEXT_PROTOCOL  # type: ignore[valid-type]
    ready: str | None = None
    """A path that answers 200 once it serves. By default /health, or KServe's call for a ready model."""
    ready_timeout: Seconds = Field(default=600.0, gt=0)
    env: dict[str, Header] = Field(default_factory=dict)
    mounts: Annotated[tuple[Mount, ...], OneOrMany] = ()
    max_batch: Count | None = None
    """For `{max_batch}`, on slices that set none."""
    folder: FilePath = Field(default=Path(), validate_default=True)
    """Where a command on the host runs. By default, beside the scenario."""

    @field_validator("command", mode="before")
    @classmethod
    def _words(cls, command: Any) -> Any:
        if isinstance(command, str):
            words = command.split()
            with suppress(ValueError):
                words = shlex.split(command)
            listed = ", ".join(w if re.fullmatch(r"[\w./=-]+", w) else repr(w) for w in words[:40])
            raise BadInput(f"No shell reads the command, so write it as a list: [{listed}]")
        return list(map(_as_text, command)) if isinstance(command, list | tuple) else command

    @field_validator("command")
    @classmethod
    def _runnable(cls, command: tuple[str, ...]) -> tuple[str, ...]:
        if command and (not command[0] or command[0].startswith("-")):
            raise BadInput("Start the list with the program, even for an image, like [vllm, serve, ...].")
        for word in command:
            if "\0" in word:
                raise BadInput("A command cannot hold a NUL character. Remove it.")
            if flag := _SECRET_FLAG.match(word):
                raise BadInput(
                    f"{flag[0]} takes a secret, and the scenario is saved with the results. Use the server's "
                    'variable for it, like env: {HF_TOKEN: "${HF_TOKEN}"}.'
                )
        return command

    @field_validator("env", mode="before")
    @classmethod
    def _texts(cls, env: Any) -> Any:
        return {name: _as_text(value) for name, value in env.items()} if isinstance(env, dict) else env

    @field_validator("env")
    @classmethod
    def _allowed(cls, env: dict[str, Header]) -> dict[str, Header]:
        for name, entry in env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, flags=re.ASCII) or "\0" in (entry.value or ""):
                raise BadInput(f"'{name}' cannot be a variable. Write it like env: {{LOG_LEVEL: info}}.")
            if name in _DEVICE_VARIABLES:
                raise BadInput(f"migload sets {name} itself, to confine the server to its slice. Remove it.")
            if entry.value and _SECRET_VARIABLE.search(name):
                raise BadInput(
                    f"'{name}' looks like a secret, and the scenario is saved with the results. "
                    f'Take it from the environment, like {name}: "${{{name}}}".'
                )
        return env

    @field_validator("ready")
    @classmethod
    def _path(cls, ready: str | None) -> str | None:
        if ready is not None and ("://" in ready or not re.fullmatch("[!-~]+", ready)):
            raise BadInput(f"'{ready}' is not a path. Write it like /health.")
        return ready and "/" + ready.removeprefix("/")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.command and not self.image:
            raise BadInput("Give the server's 'command', or its 'image'.")
        programs = [PurePosixPath(word).name for word in self.command[:1]]
        if not self.image and programs[0] in _CONTAINER_CLIENTS:
            raise BadInput(
                f"migload could neither confine nor end a container that {programs[0]} starts. "
                "Give 'image', and as 'command' what runs inside it."
            )
        if not self.image and programs[0] == "sudo":
            raise BadInput("migload could not end a server that runs as another user. Remove sudo.")
        if "port" not in self.placeholders:
            raise BadInput(
                'Each server needs a port of its own. Put "{port}" in \'command\', like --port, "{port}", '
                "or in a variable under 'env'."
            )
        if self.mounts and not self.image:
            raise BadInput("'mounts' are for a container. Add 'image', or remove them.")
        if self.ready and PROTOCOLS[self.protocol].over_grpc:
            raise BadInput(
                "A gRPC server has no paths, and is asked whether its model is ready. Remove 'ready'."
            )
        if bool(self.max_batch) != ("max_batch" in self.placeholders):
            raise BadInput(
                "'max_batch' reaches this server only through \"{max_batch}\" in its command. Give both, "
                'like max_batch: 16 and --max-num-seqs, "{max_batch}".'
            )
        return self

    @property
    def placeholders(self) -> set[str]:
        texts = [*self.command, *(entry.value or "" for entry in self.env.values())]
        return {name for text in texts for name in _PLACEHOLDER.findall(text)}

    @property
    def takes_text(self) -> bool:
        """Whether it is a token server."""
        return PROTOCOLS[self.protocol].takes_text

    @property
    def spare_ports(self) -> list[str]:
        """The placeholders for ports that the server must have, and that migload does not use."""
        return sorted(name for name in self.placeholders - {"port"} if name.startswith("port"))

    def ready_path(self, model: str) -> str | None:
        """None for gRPC."""
        usual = PROTOCOLS[self.protocol].ready_path
        return self.ready or (usual and usual.format(model=quote(model, safe="")))

    def url(self, address: str) -> str:
        """That of the server which listens at `host:port`."""
        return PROTOCOLS[self.protocol].read_url(f"http://{address}")

    def filled_command(self, values: Mapping[str, object]) -> list[str]:
        return [_filled(word, values) for word in self.command]

    def plain_env(self, values: Mapping[str, object]) -> dict[str, str]:
        """The variables that are no secrets."""
        return {name: _filled(e.value, values) for name, e in self.env.items() if e.value is not None}


def _filled(text: str, values: Mapping[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]), text)


def _as_text(value: Any) -> Any:
    """YAML reads an unquoted {port} as a mapping, and true as a flag."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        return f"{{{next(iter(value))}}}"
    return str(value).lower() if isinstance(value, bool | float) else value


def _either_kind(value: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    """Its keys say which kind a model is, so that an error is about that kind alone."""
    keys = lower_keys(value).keys() if isinstance(value, dict) else set()
    own = sorted(keys & (ModelServer.model_fields.keys() - ModelSpec.model_fields.keys()))
    if own and "source" in keys:
        raise BadInput(f"'source' is for a model on Triton, and '{own[0]}' for another server. Keep one.")
    kind = ModelServer if own or isinstance(value, ModelServer) else ModelSpec
    return kind.model_validate(value, context=info.context)


AnyModel = Annotated[ModelSpec | ModelServer, WrapValidator(_either_kind)]
