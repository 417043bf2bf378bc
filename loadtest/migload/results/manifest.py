"""`run.json`: what was run, on what, and how it ended. With the records, it gives every figure."""

from typing import Any, Literal

from pydantic import Field

from migload.common.files import Document, Record
from migload.common.warning_codes import Warned
from migload.load.inputs.understood import InputsUnderstood
from migload.load.protocols.server_limits import ServerLimits
from migload.load.schedules.description import TrafficSummary
from migload.scenario.protocols import DEFAULT_PROTOCOL
from migload.scenario.takers import takes
from migload.scenario.workload import Workload


class Origin(Record):
    """Where figures come from. `device` is null for servers whose hardware we cannot see."""

    kind: Literal["measured", "imported", "emulated", "simulated", "assumed"] = "measured"
    device: Literal["gpu", "cpu"] | None = None

    def __str__(self) -> str:
        if self.kind != "measured":
            return self.kind
        return f"measured on {self.device.upper()}" if self.device else "measured on a running server"


class UpstreamInfo(Record):
    """A server behind a router, as the scenario describes it."""

    url: str
    slice: str | None = None
    gpu: str | None = None


class EndpointInfo(Record):
    name: str
    url: str = ""
    protocol: str = DEFAULT_PROTOCOL
    models: list[str] = Field(default_factory=list)
    only_workloads: list[str] | None = None
    """Null if it takes every workload of its models."""
    weight: float = 1.0
    slice: str | None = None
    start: int | None = None
    gpu: str | None = None
    """The physical GPU: its UUID where known."""
    gpu_type: str | None = None
    sharing: str | None = None
    launcher: str | None = None
    """Null for a server that migload did not start."""
    backend: str | None = None
    """`native` or `embedded`: the two ONNX Runtime backends differ in speed."""
    triton_version: str | None = None
    product: str | None = None
    """What it is, if it is not Triton."""
    limits: ServerLimits | None = None
    """For a token server."""
    behind: list[UpstreamInfo] = Field(default_factory=list)
    """Empty unless it is a router."""

    @property
    def servers(self) -> list[UpstreamInfo]:
        """Those behind it, or else itself."""
        return self.behind or [UpstreamInfo(url=self.url or self.name, slice=self.slice, gpu=self.gpu)]

    def takes(self, workload: Workload) -> bool:
        return takes(workload, self.models, self.only_workloads)

    @property
    def on_cpu(self) -> bool:
        """The slice of a server that migload did not start is whatever the scenario calls it."""
        return all((server.slice or "").endswith("cpu") for server in self.servers)


class ServerEvent(Record):
    """A change to a server during the run, on the records' clock."""

    at_s: float
    endpoint: str
    kind: Literal["notice", "lost", "back", "crashed"]


class LoadStep(Record):
    """The settings that the engines had from this time on the records' clock."""

    at_s: float = 0.0
    scale: float = 1.0
    """What the stored scenario's rates were multiplied by. Closed loops stay as they are."""
    users: int | None = None
    """Null unless a workload has a `rate_per_user`."""


class PredictedRange(Record):
    """What 95% of live runs should show of one workload, given how its servers' speed drifts."""

    latency_ms: dict[str, tuple[float, float]]
    one_verdict: bool
    """The SLO is met throughout the range, or missed throughout."""
    end_to_end_ms: dict[str, tuple[float, float]] | None = None
    end_to_end_ttft_ms: dict[str, tuple[float, float]] | None = None
    ttft_ms: dict[str, tuple[float, float]] | None = None
    tpot_ms: dict[str, tuple[float, float]] | None = None
    origin: Literal["measured", "assumed"] = "measured"
    """Assumed where the profile shows no drift."""


class Manifest(Warned, Document):
    scenario: dict[str, Any]
    """As run: after flags, with absolute paths."""
    layout: str | None = None
    origin: Origin = Field(default_factory=Origin)
    endpoints: list[EndpointInfo] = Field(default_factory=list)
    inputs: dict[str, InputsUnderstood] = Field(default_factory=dict)
    """What the requests of each workload held."""
    model_hashes: dict[str, list[str]] = Field(default_factory=dict)
    """Of each model that migload served: its files on Triton, or its own server's command."""
    started_at: str | None = None
    """The wall-clock time, with its zone, at which the records' clock reads 0."""
    clock_origin_ns: int | None = None
    """The supervisor's monotonic clock at that moment."""
    warmup_s: float = 0.0
    duration_s: float | None = None
    """The measured time. Null while a run with no set end goes on."""
    complete: bool = False
    """The schedule ran to its end, or to an end that migload or the web UI chose."""
    interrupted: bool = False
    scheduled: int | None = None
    """The engines' own count, warm-up included, against which the records are checked."""
    looks: int = 1
    """How often the verdict was or could have been looked at to decide when to stop."""
    workers: int = 1
    transport: str | None = None
    faults: list[str] = Field(default_factory=list)
    """Failures of the tester that make the run invalid."""
    events: list[ServerEvent] = Field(default_factory=list)
    loads: list[LoadStep] = Field(default_factory=list)
    """Empty unless the load followed Locust's users, or Rate Scale was changed."""
    users: int | None = None
    """As many as the command asked for, if a workload has a `rate_per_user`."""
    rate_scale: float | None = None
    """If Rate Scale was changed, the first one. The stored scenario includes it."""
    traffic: dict[str, TrafficSummary] = Field(default_factory=dict)
    """For each workload that has a trace."""
    power_absent: str | None = None
    """Why no power was read."""
    idle_w: float | None = None
    estimated_w: float | None = None
    """For a simulated run: the mean power of its GPUs, by the profile and how busy their slices were."""
    predicted_ranges: dict[str, PredictedRange] = Field(default_factory=dict)
    """By workload, for a simulated run."""
    command: list[str] = Field(default_factory=list)
    versions: dict[str, str] = Field(default_factory=dict)
    hardware: dict[str, Any] = Field(default_factory=dict)
