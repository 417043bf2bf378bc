"""All that an engine needs to offer the load. It is plain data, so that it can travel to other hosts."""

import secrets
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from migload.load.address import Address

# Each output's raw bytes and datatype.
ExpectedOutputs = dict[str, tuple[bytes, str]]

# A balancer that deals connections in turn shares 120 evenly among 2, 3, 4, 5, 6, 8, 10 or 12 replicas.
_POOL, _EVEN = 120, 12
# By default an nginx worker has 512 connections, and spends two on each that it passes on.
_TO_AN_ADDRESS = 200
# A process may be allowed no more than 1,024 descriptors.
_FROM_AN_ENGINE = 900


@dataclass(kw_only=True)
class ArrivalPlan:
    """A process of unit rate, and the curve that turns its count into time.

    `counts[i]` requests are expected by `times_s[i]` of the measured time. Past its last point the
    curve repeats if `cyclic`, and otherwise rises at `tail_rps`.
    """

    seed: list[int]
    process: Literal["poisson", "constant", "gamma", "trace", "rates", "counts", "steps"] = "poisson"
    """`rates` is Poisson with exactly the curve's total, and `counts` with exactly the count of each piece.
    `steps` sends each piece's requests at its start."""
    cv: float = 1.0
    warmup_rps: float
    times_s: list[float] = field(default_factory=lambda: [0.0])
    counts: list[float] = field(default_factory=lambda: [0.0])
    cyclic: bool = False
    tail_rps: float = 0.0
    per_user: bool = False
    trace: bytes = b""
    """A trace's requests as float64 positions on the curve's count."""
    trace_period: float | None = None
    """The count after which the trace starts again. None plays it once."""
    volume: float = 1.0
    """Below 1, the share of a trace's requests that is sent. Above 1, random requests make up the rest."""
    by_time: bool = False
    """A change of scale plays the schedule faster, and does not add to it."""
    underlying: "ArrivalPlan | None" = None
    """For recorded traffic, the Poisson process from which a change of scale adds requests."""


@dataclass(kw_only=True)
class Access:
    """TLS settings and headers. It holds the names of secrets and never their values."""

    tls: bool = False
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    server_name: str | None = None
    headers: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    """For each header, its text and the environment variable whose value follows that."""


@dataclass(kw_only=True)
class SequencePlan:
    lengths: list[int]
    """The payloads, in order, are sequences of these lengths. A single length applies to the whole pool."""
    live: int
    first_id: int
    text_ids: bool = False
    idle_s: float
    """The server forgets a sequence that gets no step for this long."""


@dataclass(kw_only=True)
class SessionPlan:
    starts: list[int]
    """Session i has the payloads from `starts[i]` up to `starts[i + 1]` as its turns."""
    think_ns: list[int]
    """For each payload, the time from the end of the turn before."""


@dataclass(kw_only=True)
class CheckPlan:
    expected: list[ExpectedOutputs]
    """One for each payload."""
    every: int
    rtol: float
    atol: float


@dataclass(kw_only=True)
class FlowPlan:
    """One workload. `arrivals` is None in a closed loop, and for a later step of a chain."""

    name: str
    protocol: str
    payloads: list[bytes]
    endpoints: list[int]
    weights: list[float]
    routing: str = "round-robin"
    routing_seed: list[int] = field(default_factory=lambda: [0])
    arrivals: ArrivalPlan | None = None
    concurrency: int = 0
    after: list[str] = field(default_factory=list)
    share: float = 1.0
    first_chain_id: int = 0
    patience_s: float | None = None
    """The SLO's longest bound: a server that holds a request for longer is stalling."""
    highest_percentile: float = 0.0
    """Of the SLO's bounds."""
    stream: bool = False
    decoupled: bool = False
    sequences: SequencePlan | None = None
    check: CheckPlan | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Whatever else its protocol needs in the engine."""
    by_row: bool = False
    """There is a payload for each request of the trace. Otherwise the payloads take turns."""
    sessions: SessionPlan | None = None
    """With these, the same holds of sessions."""


@dataclass(kw_only=True)
class Job:
    addresses: list[Address]
    flows: list[FlowPlan]
    accesses: list[Access]
    """One for each address."""
    transports: dict[str, str]
    """The name of each protocol's transport."""
    warmup_s: float = 0.0
    duration_s: float | None = None
    timeout_s: float = 10.0
    max_in_flight: int = 20_000
    max_response_bytes: int = 256 << 20
    salt: int = field(default_factory=lambda: secrets.randbits(62))
    """For texts that all workers must make alike, and that no other run may repeat."""

    def shared_by(self, workers: int) -> Self:
        """This job with the connections that each of so many engines opens to a `spread` address."""
        pools = Counter(endpoint for flow in self.flows for endpoint in flow.endpoints)
        addresses = list(self.addresses)
        for place, count in pools.items():
            if addresses[place].spread:
                most = min(_POOL, _TO_AN_ADDRESS // (count * workers), _FROM_AN_ENGINE // pools.total())
                connections = most - most % _EVEN if most > _EVEN else max(most, 1)
                addresses[place] = replace(addresses[place], connections=connections)
        return replace(self, addresses=addresses)

    @property
    def transport(self) -> str:
        return ", ".join(self.transports.values())
