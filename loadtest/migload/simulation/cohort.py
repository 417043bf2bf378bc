"""Workloads that bear on each other's times, played on their servers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.wording import listing
from migload.load.schedules.routing import route_sequence
from migload.load.schedules.schedule import stream_seed
from migload.results.records import Records
from migload.scenario.workload import Workload
from migload.serving.layout import MAX_SERVERS
from migload.simulation.chains import Chains, Schedule
from migload.simulation.luck import Luck, Stalls
from migload.simulation.records import Rows, as_records, gathered, joined, picked
from migload.simulation.seam import Answers, Calls, Column, Requests, SimulatedServer, Tangle, Waits
from migload.simulation.sessions import in_order, sessions_of

_BY_LOAD = "least-outstanding"


class SimulatedFlow(NamedTuple):
    """Where one workload's requests go."""

    workload: Workload
    servers: Sequence[int]
    routing: str = "random"
    after: Sequence[str] = ()
    """The workloads whose answers take the place of its schedule."""

    @property
    def by_load(self) -> bool:
        return self.routing == _BY_LOAD and len(self.servers) > 1


class Cohort:
    """Its columns hold one flow's requests after another's, and its routes are indexes of its `servers`."""

    def __init__(
        self,
        flows: Mapping[int, SimulatedFlow],
        servers: Sequence[SimulatedServer],
        timeout_s: float,
        *,
        cancels: bool,
        detours: bool,
    ) -> None:
        """`flows` are by their places in the fleet, and `servers` are the whole fleet's.

        With `detours`, a chain may leave for servers of another kind and come back.
        """
        self._places, self.flows = list(flows), list(flows.values())
        self._timeout_s, self._cancel_s = timeout_s, timeout_s if cancels else math.inf
        self.servers = np.unique(np.concatenate([flow.servers for flow in self.flows]))
        self._choices = [np.searchsorted(self.servers, flow.servers).tolist() for flow in self.flows]
        self.names = names = [flow.workload.name for flow in self.flows]
        own = [servers[at] for at in self.servers]
        kind, *others = {type(server.setting.model) for server in own}
        returns = any(after in names for flow in self.flows for after in flow.after)
        self._calls = returns or (detours and kind.follows and len(names) > 1)
        self._tangled = self._calls or any(flow.by_load for flow in self.flows)
        self._endpoints = np.array([server.endpoint for server in own])
        slices = [0 if self._tangled else server.slice for server in own]
        _, self._firsts, group_of = np.unique(slices, return_index=True, return_inverse=True)
        self._group_of = group_of.astype(np.min_scalar_type(len(own)))
        """For each server: the group that it is played with."""
        able = kind.follows if self._calls else kind.shares
        if (self._tangled or len(self._firsts) < len(own)) and (others or not able):
            raise BadInput(
                f"The servers of {listing([repr(name) for name in names])} bear on each other in a way that "
                "cannot be simulated for their kind. Give each workload slices of its own, with `workloads:` "
                f"and one server on each, and a 'routing' other than {_BY_LOAD}."
            )

    def play(
        self, servers: Sequence[SimulatedServer], chains: Chains, seed: int, luck: Luck
    ) -> tuple[list[tuple[Schedule, Records]], Sequence[float]]:
        """What each flow sent with its records, and how long each server was at work."""
        arrivals, waits = list[Schedule](), list[Waits]()
        for name in self.names:
            if self._calls:
                waits.append(chains.waits(name, self.names))
            arrivals.append(chains.arrivals(name, waits[-1] if waits else None))
        sent = [self._sent(at, servers, schedule, seed, luck) for at, schedule in enumerate(arrivals)]
        sessions, end_s = [sessions_of(asked) for asked, _ in sent], 0.0
        for at, (begun, schedule) in enumerate(zip(sessions, arrivals, strict=True)):
            if begun is not None:
                end_s = max(end_s, schedule.end_s or schedule.at_s.max(initial=0))
                arrivals[at], sent[at] = (
                    Schedule(schedule.at_s[begun]),
                    (sent[at][0], picked(sent[at][1], begun)),
                )
        counts = [len(schedule.at_s) for schedule in arrivals]
        at_s = luck.clock.skipped(np.asarray(joined([schedule.at_s for schedule in arrivals], counts)))
        keys = {key for asked, _ in sent for key in asked}
        asks = {key: joined([asked.get(key, 0) for asked, _ in sent], counts) for key in keys}
        requests = Requests(at_s, asks, float(luck.clock.skipped(np.array([end_s]))[0]))
        routes = joined([routed for _, routed in sent], counts)
        seed += MAX_SERVERS * luck.repeat
        if self._tangled:
            answers, routes, arrivals = self._together(
                servers, requests, routes, arrivals, waits, seed, luck.clock
            )
        else:
            answers = self._apart(servers, requests, routes, seed)
        played = []
        firsts = np.cumsum([0, *counts[:-1]])
        for place, schedule, begun, first in zip(self._places, arrivals, sessions, firsts, strict=True):
            rows: Rows = slice(first, first + len(schedule.at_s))
            if schedule.chains is not None and (called := schedule.at_s < np.inf).size > called.sum():
                rows = first + np.flatnonzero(called)
                schedule = Schedule(schedule.at_s[called], chains=schedule.chains[called])
            columns = {"workload": place, "endpoint": self._endpoints[picked(routes, rows)]}
            sent_s = schedule.at_s
            if begun is not None and answers.sent_s is not None:
                sent_s = np.maximum(sent_s, luck.clock.restored(answers.sent_s[rows]))
            own = as_records(sent_s, answers, rows, self._timeout_s, luck.clock, **columns)
            own = own if begun is None else in_order(own, begun, sent_s)
            played.append((schedule, own))
        return played, answers.busy_s

    def _sent(
        self, at: int, servers: Sequence[SimulatedServer], schedule: Schedule, seed: int, luck: Luck
    ) -> tuple[Mapping[str, Column], Column]:
        """What a flow's requests ask for, and their routes."""
        flow, choices, count = self.flows[at], self._choices[at], len(schedule.at_s)
        numbers = np.arange(count, dtype=np.int32) if schedule.numbers is None else schedule.numbers
        asks = servers[choices[0]].setting.model.asks(flow.workload, numbers, seed + luck.shuffle)
        if flow.by_load or len(choices) == 1:
            return asks, ~at if flow.by_load else choices[0]
        weights = [servers[choice].weight for choice in choices]
        seeds = [*stream_seed(seed, flow.workload.name, "routing"), luck.shuffle]
        return asks, np.array(choices, np.int32)[route_sequence(flow.routing, weights, count, seeds)]

    def _apart(
        self, servers: Sequence[SimulatedServer], requests: Requests, routes: Column, seed: int
    ) -> Answers:
        """Slice by slice, which is far faster."""
        seeds, count = (seed + self.servers).tolist(), len(requests.at_s)
        if len(self.flows) == len(servers) == 1:
            return servers[0].setting.serve(requests, seeds[0], self._cancel_s)
        order, routes = np.argsort(requests.at_s, kind="stable"), np.broadcast_to(routes, count)
        groups = self._group_of[routes][order]
        ends = np.cumsum(np.bincount(groups, minlength=len(self._firsts)))
        by_slice, parts = np.split(order[np.argsort(groups, kind="stable")], ends[:-1]), []
        for first, end, rows in zip(self._firsts, [*self._firsts[1:], len(servers)], by_slice, strict=True):
            own, setting = _taken(requests, rows), servers[first].setting
            if end == first + 1:
                parts.append((rows, setting.serve(own, seeds[first], self._cancel_s)))
            else:
                tangle = Tangle(servers[first:end], own, routes[rows] - first)
                parts.append((rows, setting.model.serve_together(tangle, seeds[first], self._cancel_s)))
        return gathered(parts, count)

    def _together(
        self,
        servers: Sequence[SimulatedServer],
        requests: Requests,
        routes: Column,
        arrivals: Sequence[Schedule],
        waits: Sequence[Waits],
        seed: int,
        clock: Stalls,
    ) -> tuple[Answers, Column, list[Schedule]]:
        """All at once. It also gives the routes and the arrivals that were left open, infinite if unsent."""
        order, counts = np.argsort(requests.at_s, kind="stable"), [len(own.at_s) for own in arrivals]
        flows, routes = np.repeat(np.arange(len(counts)), counts), np.full(len(order), routes, np.int32)
        chains = (np.arange(len(own.at_s)) if own.chains is None else own.chains for own in arrivals)
        waits = [own._replace(earliest_s=clock.skipped(own.earliest_s)) for own in waits]
        calls = Calls(waits, flows[order], np.concatenate(list(chains))[order]) if waits else None
        tangle = Tangle(servers, _taken(requests, order), routes[order], self._choices, calls)
        answers = servers[0].setting.model.serve_together(tangle, seed + int(self.servers[0]), self._cancel_s)
        routes[order], arrivals = tangle.routes, list(arrivals)
        for at, own in enumerate(waits):
            if calls and own.after:
                rows = calls.workloads == at
                arrivals[at] = Schedule(clock.restored(tangle.requests.at_s[rows]), chains=calls.chains[rows])
        return gathered([(order, answers)], len(order)), routes, arrivals


def _taken(requests: Requests, rows: NDArray[np.intp]) -> Requests:
    asks = {key: picked(column, rows) for key, column in requests.asks.items()}
    return Requests(requests.at_s[rows], asks, requests.end_s)
