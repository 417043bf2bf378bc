"""The one loop that plays traffic on simulated servers: for `simulate`, for sizing and for checking a plan.

Workloads that bear on each other's times make a cohort. Cohorts are played one after another, and the records
of a chain's step are the arrivals of the next.

A chain may come back to its servers by way of another kind. Each kind is then a cohort, and they rehearse in
turn: to each, the steps on the others take as long as they last did. Fixed arrivals would not do, since a
server's own pace sets when its later steps come.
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

_REHEARSALS = 2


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
        for cohorts in self._cohorts:
            played: dict[str, tuple[Schedule, Records]] = {}
            for cohort in cohorts * _REHEARSALS if cohorts[1:] else cohorts:
                given = (self.servers[at] for at in cohort.servers)
                servers = [server._replace(setting=settings[server.setting]) for server in given]
                each, busy_s[cohort.servers] = cohort.play(servers, chains, seed, luck)
                played |= zip(cohort.names, each, strict=True)
                for name in cohort.names if cohorts[1:] else ():
                    chains.rehearsed(name, *played[name])
            for name in sorted(played, key=lambda name: len(chains.steps_before(name))):
                own[name] = chains.passed(name, *played[name])
        return Played([own[flow.workload.name] for flow in self.flows], busy_s)

    @cached_property
    def _cohorts(self) -> list[list[Cohort]]:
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
        return list(map(self._by_kind, groups))

    def _by_kind(self, places: Sequence[int]) -> list[Cohort]:
        """Kinds that share a slice stay together, and are refused."""
        parts: dict[type, list[int]] = {}
        kinds_on: dict[int, set[type]] = {}
        for at in places:
            servers = [self.servers[server] for server in self.flows[at].servers]
            parts.setdefault(kind := type(servers[0].setting.model), []).append(at)
            for server in servers:
                kinds_on.setdefault(server.slice, set()).add(kind)
        apart = len(parts) > 1 and all(len(kinds) == 1 for kinds in kinds_on.values())
        flows = ({at: self.flows[at] for at in own} for own in (parts.values() if apart else [places]))
        return [
            Cohort(own, self.servers, self.timeout_s, cancels=self.cancels, detours=apart) for own in flows
        ]
