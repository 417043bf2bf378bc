"""What the loop and the planner know of a server. Each kind of server fills this in, in its own folder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.profiles.curves import Profile, Site
from migload.profiles.rows import ProfileRow
from migload.results.folder import Run
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.serving.layout import Slice
from migload.simulation.luck import Doubt, Luck

Column = NDArray[Any] | int
"""A value for each request. A plain number stands for the same value in all."""

TURN = "turn"
"""The column that counts a session's turns from 0, where an arrival begins a session."""


class Requests(NamedTuple):
    """In order of arrival. A session's turns follow each other, and all have the time of its first."""

    at_s: Floats
    asks: Mapping[str, Column]
    """The columns of `ServerModel.asks`."""
    end_s: float = math.inf
    """No later turn is sent after this."""


class Answers(NamedTuple):
    done_s: Floats
    """Infinite for a request that was rejected."""
    busy_s: Sequence[float]
    """How long each server was at work. Work at half of its strength counts half."""
    observed: Mapping[str, NDArray[Any]] = {}
    """Any optional columns of `Records`, such as `first_ns`."""
    sent_s: Floats | None = None
    """Where there are later turns: when each request was sent, which is infinite if it never was."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Setting(ABC):
    """One way to run a model on a slice."""

    model: "ServerModel"
    rows: Sequence[ProfileRow]
    """Those that its times rest on."""
    doubt: Doubt
    keys: Mapping[str, Any] = field(default_factory=dict)
    """What a layout's slice says to get this setting."""
    warnings: Sequence[str] = ()
    power: ProfileRow | None = None
    """The row whose `power_w` and `idle_w` it has."""
    gains_from_padding: bool = False
    most_load: float = 0.99
    """The share of its ceiling that a plan may use. No sample is long enough to judge a fuller queue."""
    refusals: Mapping[str, tuple[float, str]] = field(default_factory=dict)
    """By workload: the share of its requests that fail at any load, and why."""

    @abstractmethod
    def serve(self, requests: Requests, seed: int, timeout_s: float) -> Answers:
        """Alone on its slice. A client cancels its request after `timeout_s`."""

    @abstractmethod
    def slowed(self, factor: float) -> Self:
        """With all of its work taking `factor` times as long."""

    @abstractmethod
    def ceiling_rps(self, rates: Sequence[float]) -> float:
        """The most that it serves with no bound, of its model's workloads in these proportions."""

    @property
    @abstractmethod
    def unloaded_s(self) -> float:
        """The latency of one request on an idle slice."""

    @property
    def loaded_s(self) -> float:
        """How long it takes over a request when it is full, without the wait."""
        return self.unloaded_s

    @property
    def work_s(self) -> float:
        """The most that one request adds to `busy_s`."""
        return self.unloaded_s

    @property
    def idle_w(self) -> float:
        """Its GPU's draw at rest, or 0 where the profile has none."""
        return (self.power and self.power.idle_w) or 0.0

    @property
    def added_w(self) -> float:
        """What the slice adds to that while it is at work."""
        return max(0.0, ((self.power and self.power.power_w) or 0.0) - self.idle_w)

    def between_stalls(self) -> Self:
        """Without the profile's stalls, if its times hold them."""
        return self

    def under(self, luck: Luck) -> Self:
        setting = self.slowed(self.doubt.factor(luck.slowness)) if luck.slowness else self
        return setting.between_stalls() if luck.stalls else setting


class SimulatedServer(NamedTuple):
    """One model in one process."""

    setting: Setting
    slice: int = 0
    weight: float = 1.0
    endpoint: int = 0
    """The process, as the records name it."""


class Waits(NamedTuple):
    """What each of a workload's chains needs before it sends the next of the waiting requests."""

    after: Sequence[int]
    """The workloads here whose timely answers count."""
    earliest_s: Floats
    lag_s: Floats
    """From such an answer to the request, which the chain spends on servers of another kind."""
    answers: NDArray[Any]
    """These three are by chain. One that needs no answers sends none of those requests."""


class Calls(NamedTuple):
    """Which answers send more requests."""

    waits: Sequence[Waits]
    """By workload."""
    workloads: NDArray[Any]
    chains: NDArray[Any]
    """For each request, an index of `waits`, and the index of its chain there."""


class Tangle(NamedTuple):
    """Servers that cannot be played one by one, and their requests.

    They share a slice, or are chosen by their load, or a chain comes back to them.
    """

    servers: Sequence[SimulatedServer]
    """In order of `slice`."""
    requests: Requests
    """Those that wait for an answer of these servers come last, by workload, at an infinite time."""
    routes: NDArray[Any]
    """An index of `servers`, or ~r for the one of `choices[r]` with the fewest open requests."""
    choices: Sequence[Sequence[int]] = ()
    calls: Calls | None = None


@dataclass(frozen=True, eq=False)
class ServerModel(ABC):
    """A model on one type of slice, as a profile shows it, and the workloads that it gets there."""

    shares: ClassVar[bool] = False
    """Whether this kind has `serve_together`."""
    follows: ClassVar[bool] = False
    """Whether that also makes a tangle's `calls`."""

    scenario: Scenario
    profile: Profile
    site: Site
    workloads: Sequence[Workload]

    @staticmethod
    @abstractmethod
    def takes(scenario: Scenario, workload: Workload) -> bool:
        """Whether the workload's server is of this kind. It refuses one that is, and cannot be simulated."""

    @abstractmethod
    def setting(self, where: Slice, *, emulated: bool) -> Setting:
        """The one that a layout's slice has."""

    @abstractmethod
    def settings(self, within_s: float, max_instances: int | None, *, margin: bool) -> Iterator[Setting]:
        """Those worth trying for bounds of up to `within_s`. Of two that serve as much, the first is taken.

        With `margin`, a profile that shows no drift is taken to have some.
        """

    def asks(self, workload: Workload, numbers: NDArray[Any], seed: int) -> Mapping[str, Column]:
        """What these of a workload's requests ask for, by their places in its schedule.

        With a column `TURN`, each number is a session, and has a row for each of its turns.
        """
        return {}

    def slowdown(self, run: Run, endpoints: Sequence[str], keys: Mapping[str, Any]) -> tuple[float, float]:
        """How long these servers of a live run worked, and how long the profile gives for that work."""
        return 0.0, 0.0

    @staticmethod
    def serve_together(tangle: Tangle, seed: int, timeout_s: float) -> Answers:
        """It also fills in the times, routes and chains that the tangle leaves open."""
        raise NotImplementedError
