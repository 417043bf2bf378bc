"""The servers under test: what they serve, how they start, how to reach them, and their power."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from migload.common.errors import BadInput
from migload.scenario.credentials import Metadata, OptionalTls
from migload.scenario.fields import (
    AnyCase,
    Count,
    FilePath,
    ImageName,
    ModelSource,
    Name,
    Names,
    OneOrMany,
    Seconds,
    Section,
)
from migload.scenario.protocols import DEFAULT_PROTOCOL, PROTOCOLS, parse_address

Devices = Annotated[tuple[int | str, ...], OneOrMany]

# No more than a pool of connections holds.
MAX_CONNECTIONS = 1000


class ModelSpec(Section):
    TEXT_KEY = "source"

    source: ModelSource
    """A built-in name, a Hugging Face name, `module:factory`, or an .onnx file."""
    folder: FilePath = Field(default=Path(), validate_default=True)
    """Where a factory's module is looked for first. By default, beside the scenario."""
    weights: FilePath | None = None
    inputs: dict[str, str] = Field(default_factory=dict)
    """Each input's type and dimensions, like `int64:batch,seq`."""
    fp16: bool = False
    pretrained: bool = False
    """Download a built-in model's trained weights in place of seeded random ones."""
    pooling: bool = False
    """Include a sentence-transformers model's pooling, so that it returns one embedding."""
    max_batch: Count | None = None
    queue_delay: Seconds | None = None


class ServerSpec(Section):
    launcher: Annotated[Literal["auto", "embedded", "local", "docker", "apptainer"], AnyCase] = "auto"
    image: ImageName | None = None
    args: Annotated[tuple[str, ...], OneOrMany] = ()
    """More arguments for tritonserver."""


class Upstream(Section):
    """A server behind a router. migload sends it nothing itself."""

    url: str
    """Its `host:port`, by which its processes are told from other users of its GPU."""
    gpu: int | str | None = None
    slice: Name | None = None

    @field_validator("url", mode="before")
    @classmethod
    def _address(cls, url: object) -> str:
        return parse_address(re.sub(r"(?<!/)/v[12]/?$", "", str(url)))


class Endpoint(Section):
    """A server that already runs."""

    TEXT_KEY = "url"

    protocol: Annotated[Literal[*PROTOCOLS], AnyCase] = DEFAULT_PROTOCOL  # type: ignore[valid-type]
    url: str
    name: Name | None = None
    models: Names | None = None
    """By default, whichever of the workloads' models it has."""
    workloads: Names | None = None
    """By default, it takes every workload of its models."""
    gpu: int | str | None = None
    """The index or UUID of its GPU, to read power from."""
    slice: Name | None = None
    weight: float | None = Field(default=None, gt=0)
    behind: tuple[Upstream, ...] = ()
    """If this is a router: its servers, whose GPUs then count for power and cost."""
    connections: Annotated[Count, Field(le=MAX_CONNECTIONS)] | None = None
    """For each workload and Locust worker. By default, enough to reach every replica behind a balancer."""
    authority: Name | None = None
    """The host name that an ingress routes by, where that is not the one in `url`."""
    tls: OptionalTls = None
    metadata: Metadata = Field(default_factory=dict)
    """Headers for every call to this endpoint, and to no other."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value := super().expand(value), dict):
            return value
        url = str(value.get("url"))
        if secure := re.match(r"(?i)\s*grpcs://(.*)", url):
            return value | {"url": secure[1], "tls": value.get("tls") or True}
        for protocol, facts in PROTOCOLS.items():
            if facts.url_sign and re.search(facts.url_sign, url):
                return {"protocol": protocol} | value
        return value

    @field_validator("url", mode="before")
    @classmethod
    def _address(cls, url: object, info: ValidationInfo) -> str:
        return PROTOCOLS[info.data.get("protocol", DEFAULT_PROTOCOL)].read_url(url)

    @field_validator("authority")
    @classmethod
    def _host_name(cls, authority: str | None) -> str | None:
        if authority and not re.fullmatch(r"\w[\w.-]*(:\d{1,5})?", authority, flags=re.ASCII):
            raise BadInput(f"'{authority}' is not a host name. Write it like bert.example.com.")
        return authority

    @model_validator(mode="after")
    def _encrypted_as_meant(self) -> Self:
        if self.tls and self.url.startswith("http://"):
            raise BadInput(f"The endpoint has 'tls', and {self.url} is plain text. Write https://.")
        return self


class PowerSpec(Section):
    TEXT_KEY = "source"

    source: Annotated[Literal["nvml", "dcgm", "nvidia-smi", "none"], AnyCase]
    url: str | None = None
    """dcgm-exporter's metrics page."""
    file: FilePath | None = None
    """An `nvidia-smi --format=csv` log, merged after the run."""
    timezone: str | None = None
    """The log's time zone, if it is not this machine's."""
    gpus: Devices = ()
    """Indexes or UUIDs, besides those that the endpoints name."""

    @model_validator(mode="after")
    def _located(self) -> Self:
        if self.source == "dcgm" and not re.match(r"https?://", self.url or ""):
            raise BadInput('dcgm-exporter needs an address. Add url: "http://gpu-host:9400/metrics".')
        if self.source == "nvidia-smi" and not self.file:
            raise BadInput("An nvidia-smi log needs its path. Add 'file'.")
        return self


class Outage(Section):
    at: Seconds
    """When the servers vanish, from the start of the measured time."""
    servers: Annotated[tuple[int | str, ...], OneOrMany]
    """Their names, or their numbers from 0."""
    back_after: Seconds | None = None


class Preemption(Section):
    """Take away servers that migload started, and bring them back."""

    events: tuple[Outage, ...] = ()
    trace: FilePath | None = None
    """An availability trace, in place of `events`."""
    speed: float = Field(default=1.0, gt=0)
    notice: Seconds = 0.0
    """How long before the loss routing stops using a server."""
    cold_start: Seconds = 0.0
    """Time to get a machine, before its server starts to load."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.events) == bool(self.trace):
            raise BadInput("Give either 'events' or 'trace'.")
        return self
