"""What a protocol provides. It is the `PROTOCOL` of `NAME/protocol.py`, and is imported on first use."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

from migload.common.errors import BadInput
from migload.load.address import Balancing
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.tensors import Tensor
from migload.load.job import Access, FlowPlan, Job
from migload.load.poller import Poller
from migload.load.protocols.transport import Sink, Transport

if TYPE_CHECKING:
    from migload.load.inputs.payloads import PayloadPool
    from migload.load.protocols.server_limits import ServerLimits, Startup
    from migload.scenario.workload import Workload


class NoSuchModel(BadInput):
    sole: ModelInfo | None = None
    """The server's only model, where a scenario may call that by a name of its own."""


class Refused(BadInput):
    """The server answered, and did not accept the request."""


class Client(Protocol):
    """The supervisor's calls to one server, outside the timed loop. Failures are `MigloadError`s."""

    def version(self) -> str | None:
        """The server's version, if it gives one. This also checks that the server can be reached."""

    def product(self) -> str | None:
        """What the server is. None for Triton."""
        return None

    def package(self) -> str | None:
        """That of its gRPC service, once `model` has found it."""
        return None

    def ready_models(self) -> list[str]: ...

    def model(self, name: str, version: str = "") -> ModelInfo:
        """Raises `NoSuchModel` if the server does not have it."""

    def build_pool(self, workload: "Workload", model: ModelInfo, seed: int) -> "PayloadPool": ...

    def probe(self, workload: "Workload", model: ModelInfo, payload: bytes, timeout_s: float) -> None:
        """Send one request and wait for its end. Raises `Refused`, unless the server only shed it."""

    def statistics(self) -> Mapping[str, Mapping[str, int]]:
        """The `triton_stats.COUNTERS` of each model. Empty if the server does not give them."""
        return {}

    def metrics(self) -> Mapping[str, float]:
        """Those of `server_metrics.GAUGES` and `TOTALS` that the server gives."""
        return {}

    def limits(self, startup: "Startup") -> "ServerLimits | None":
        """For a token server."""
        return None

    def balancing(self) -> Balancing | None:
        """How the address spreads its load, if it is seen to hide several servers."""
        return None

    def close(self) -> None:
        """For a client that keeps a connection."""
        return


class WireProtocol(Protocol):
    label: str
    """The request type in Locust's statistics."""

    def open_client(self, url: str, access: Access, authority: str | None = None) -> Client: ...

    def choose_transport(self, flows: list[FlowPlan], wanted: str) -> str:
        """The name of the transport for this protocol's flows. `wanted` is the scenario's `transport`."""
        return "http/1.1"

    def open_transport(
        self, job: Job, flow: FlowPlan, endpoint: int, poller: Poller, sink: Sink
    ) -> Transport:
        """Called in the engine, once for each of the flow's endpoints."""

    def read_outputs(self, response: bytes) -> dict[str, Tensor]:
        """The flat tensors of a response, for `check`. Raises `ValueError` if it is malformed."""
        raise ValueError("its answers hold no tensors")


def load_protocol(name: str) -> WireProtocol:
    protocol: WireProtocol = import_module(f"migload.load.protocols.{name}.protocol").PROTOCOL
    return protocol
