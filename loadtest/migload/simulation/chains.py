"""How far each chain has come in a simulation. The engine's steps do the same for one chain at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.schedules.shares import first_chain_id, taken
from migload.results.records import Records
from migload.scenario.chains import steps_to
from migload.scenario.workload import Workload
from migload.simulation.records import as_ns
from migload.simulation.seam import Waits


class Schedule(NamedTuple):
    """One workload's requests."""

    at_s: Floats
    numbers: NDArray[Any] | None = None
    """Their places in the workload's whole schedule, if those are not simply counted."""
    chains: NDArray[Any] | None = None
    """For a later step: the index of each one's chain in the first step's schedule."""
    end_s: float | None = None
    """When the run ends, and its sessions with it. By default, at the last arrival."""
    dealt: NDArray[Any] | None = None
    """With several workers, what each counts its arrivals as. Unlike `numbers`, these are never a trace's."""


class Chains:
    def __init__(self, workloads: Sequence[Workload], schedules: Mapping[str, Schedule], seed: int) -> None:
        """`workloads` are those that follow or are followed. `schedules` are of all that follow none."""
        self._schedules = schedules
        self._steps = {workload.name: steps_to(workloads, workload) for workload in workloads}
        self._ids: dict[str, NDArray[np.int64]] = {}
        for name in (workload.name for workload in workloads if not workload.after):
            own = schedules[name]
            counted = np.arange(len(own.at_s)) if own.dealt is None else own.dealt
            self._ids[name] = first_chain_id(seed, name) + counted
        self._taken = {name: taken(steps, self._ids[steps[0].name]) for name, steps in self._steps.items()}
        self._done_s: dict[str, Floats] = {}
        """By step, when each chain was through with it: never if it failed, and at 0 if left out."""

    def steps_before(self, name: str) -> list[str]:
        return [step.name for step in self._steps.get(name, ())][:-1]

    def arrivals(self, name: str) -> Schedule:
        """Steps that have yet to be played are taken to answer at once."""
        if not self.steps_before(name):
            return self._schedules[name]
        ready_s = self._ready_s(name)
        return _in_order(ready_s, self._taken[name] & (ready_s < np.inf))

    def awaiting(self, name: str, together: Sequence[str]) -> tuple[Schedule, Waits]:
        """For a step that is played `together` with some before it. A request that waits has no time yet."""
        earlier = self.steps_before(name)
        awaited = [together.index(step) for step in earlier if step in together]
        if not awaited:
            return self.arrivals(name), Waits([], np.empty(0), np.empty(0, np.intp))
        ready_s = self._ready_s(name)
        sent = self._taken[name] & (ready_s < np.inf)
        answers = np.sum([self._taken[together[at]] for at in awaited], axis=0) * sent
        return _in_order(np.where(answers, np.inf, ready_s), sent), Waits(awaited, ready_s, answers)

    def passed(self, name: str, schedule: Schedule, records: Records) -> Records:
        """Take note of a workload's `records`, and give them their chains."""
        if name not in self._steps:
            return records
        first, done_s = self._steps[name][0].name, np.where(records.ok, records.done_ns / NS_PER_S, np.inf)
        if schedule.chains is None:
            self._done_s[name] = done_s
            return replace(records, chain_id=self._ids[first])
        self._done_s[name] = np.where(self._taken[name], np.inf, 0.0)
        self._done_s[name][schedule.chains] = done_s
        began_ns, ids = as_ns(self._schedules[first].at_s[schedule.chains]), self._ids[first][schedule.chains]
        return replace(records, chain_ns=began_ns, chain_id=ids).take(
            np.argsort(schedule.chains, stable=True)
        )

    def _ready_s(self, name: str) -> Floats:
        """When each chain was through with all the steps before."""
        first, *_ = steps = self._steps[name]
        known = (self._done_s[step.name] for step in steps[:-1] if step.name in self._done_s)
        return reduce(np.maximum, known, self._schedules[first.name].at_s)


def _in_order(at_s: Floats, sent: NDArray[np.bool_]) -> Schedule:
    chains = np.flatnonzero(sent)
    chains = chains[np.argsort(at_s[chains], kind="stable")]
    return Schedule(at_s[chains], chains=chains)
