"""The one loop that plays traffic on simulated servers: for `simulate`, for sizing and for checking a plan.

Workloads that bear on each other's times make a cohort. Cohorts are played one after another, and the records
of a chain's step are the arrivals of the next.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from migload.common.arrays import Floats
from migload.results.records import Records
from migload.simulation.chains import Chains, Schedule
from migload.simulation.cohort import Cohort, SimulatedFlow
from migload.simulation.luck import Luck
from migload.simulation.records import merged
from migload.simulation.seam import SimulatedServer


class Played(NamedTuple):
    own: list[Records]
    """By flow."""
    busy_s: Floats
    """By server."""

    def records(self) -> Records:
        return merged(self.own)


@dataclass(frozen=True)
class SimulatedFleet:
    flows: Sequence[SimulatedFlow]
    servers: Sequence[SimulatedServer]
    """In order of `slice`."""
    timeout_s: float
    cancels: bool = True
    """False if the servers still work on requests that have timed out."""

    def play(self, schedules: Mapping[str, Schedule], seed: int, luck: Luck) -> Played:
        """`schedules` are by workload, for those that follow no other."""
        settings = {setting: setting.under(luck) for setting in {server.setting for server in self.servers}}
        own: dict[str, Records] = {}
        busy_s = np.zeros(len(self.servers))
        followed = {after for flow in self.flows for after in flow.after}
        steps = [flow.workload for flow in self.flows if flow.after or flow.workload.name in followed]
        chains = Chains(steps, schedules, seed)
        for cohort in self._cohorts:
            given = (self.servers[at] for at in cohort.servers)
            servers = [server._replace(setting=settings[server.setting]) for server in given]
            records, busy_s[cohort.servers] = cohort.play(servers, chains, seed, luck)
            own |= zip((flow.workload.name for flow in cohort.flows), records, strict=True)
        return Played([own[flow.workload.name] for flow in self.flows], busy_s)

    @cached_property
    def _cohorts(self) -> list[Cohort]:
        """A workload bears on those that share a slice with it, on those that follow it, and so on."""
        places = {flow.workload.name: at for at, flow in enumerate(self.flows)}
        bears = np.eye(len(self.flows), dtype=np.float32)
        first_on: dict[int, int] = {}
        for at, flow in enumerate(self.flows):
            beside = [first_on.setdefault(self.servers[server].slice, at) for server in flow.servers]
            bears[at, beside] = bears[beside, at] = bears[[places[after] for after in flow.after], at] = 1
        for _ in range(len(self.flows).bit_length()):
            bears = np.sign(bears @ bears)
        earliest_first = np.argsort(bears.sum(axis=0), kind="stable")
        groups = dict.fromkeys(
            tuple(np.flatnonzero(bears[at] * bears[:, at]).tolist()) for at in earliest_first
        )
        return [
            Cohort({at: self.flows[at] for at in own}, self.servers, self.timeout_s, cancels=self.cancels)
            for own in groups
        ]
