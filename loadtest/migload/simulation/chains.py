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
from migload.simulation.records import as_ns, moved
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
        self._took_s: dict[str, Floats] = {}
        """By step, how long each chain was there in a rehearsal."""

    def steps_before(self, name: str) -> list[str]:
        return [step.name for step in self._steps.get(name, ())][:-1]

    def arrivals(self, name: str, waits: Waits | None = None) -> Schedule:
        """A request that `waits` for answers has no time yet."""
        if not self.steps_before(name):
            return self._schedules[name]
        ready_s = self._ready_s(name)
        sent = np.flatnonzero(self._taken[name] & (ready_s < np.inf))
        at_s = np.where(waits.answers, np.inf, ready_s) if waits and waits.after else ready_s
        chains = sent[np.argsort(at_s[sent], kind="stable")]
        numbers = self._schedules[self._steps[name][0].name].numbers
        return Schedule(at_s[chains], chains if numbers is None else numbers[chains], chains)

    def waits(self, name: str, together: Sequence[str]) -> Waits:
        """For a step that is played `together` with others, some of which may come before it."""
        awaited = [together.index(step) for step in self.steps_before(name) if step in together]
        if not awaited:
            return Waits([], np.empty(0), np.empty(0), np.empty(0, np.intp))
        earliest_s, lags_s = self._ready_s(name, together), dict[str, Floats]()
        for step in self._steps[name]:
            lag_s = reduce(
                np.maximum, (lags_s[after] for after in step.after), np.full(len(earliest_s), -np.inf)
            )
            if step.name in together:
                lags_s[step.name] = np.where(self._taken[step.name], 0, lag_s)
            else:
                lags_s[step.name] = lag_s + self._took_s.get(step.name, 0)
        answers = np.sum([self._taken[together[at]] for at in awaited], axis=0)
        return Waits(
            awaited, earliest_s, np.maximum(lag_s, 0), answers * (self._taken[name] & (earliest_s < np.inf))
        )

    def rehearsed(self, name: str, schedule: Schedule, records: Records) -> None:
        """Until the step has `passed`, each chain is taken to spend as long there, and not to fail."""
        if name in self._steps:
            took_s = self._took_s[name] = np.zeros(len(self._taken[name]))
            took_s[slice(None) if schedule.chains is None else schedule.chains] = (
                records.values_ns() / NS_PER_S
            )

    def passed(self, name: str, schedule: Schedule, records: Records) -> Records:
        """Take note of a workload's `records`, and give them their chains.

        Those of a rehearsal are moved to the answers that they follow, and left out where those failed.
        """
        if name not in self._steps:
            return records
        if name in self._took_s and schedule.chains is not None:
            at_s = self._ready_s(name)[schedule.chains]
            sent = at_s < np.inf
            schedule, records = (
                Schedule(at_s[sent], chains=schedule.chains[sent]),
                moved(records.take(sent), at_s[sent]),
            )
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

    def _ready_s(self, name: str, at_once: Sequence[str] = ()) -> Floats:
        """When each chain was through with all the steps before. Those not yet played take no time."""
        steps, ends_s = self._steps[name], dict[str, Floats]()
        for step in steps:
            before = (ends_s[after] for after in step.after)
            ends_s[step.name] = ready_s = reduce(np.maximum, before, self._schedules[steps[0].name].at_s)
            if step.name in self._done_s:
                ends_s[step.name] = np.maximum(ready_s, self._done_s[step.name])
            elif step.name in self._took_s and step.name not in at_once:
                ends_s[step.name] = ready_s + self._took_s[step.name]
        return ready_s
