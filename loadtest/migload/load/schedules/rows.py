"""The rows of a trace that a workload plays, for requests that take more than their time from them."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.units import NS_PER_S
from migload.load.job import ArrivalPlan
from migload.load.schedules.pacing import ROW_GAP, Pacer
from migload.load.schedules.replay import Replay
from migload.load.schedules.schedule import arrival_plan, stream_seed
from migload.scenario.workload import Workload


class TraceRows:
    def __init__(self, workload: Workload, seed: int) -> None:
        """A later step has the load of its chain, and the rows of the first step, whose trace it is."""
        from migload.readers.traffic.trace_file import open_trace

        self._replay = Replay(workload)
        first = self._replay.trace.names[0] if workload.after else workload.name
        self._seed = stream_seed(seed, first, "spread")
        self.table, self.is_log = open_trace(self._replay.trace).table, self._replay.is_log
        self.volume = self._replay.volume

    @cached_property
    def played(self) -> NDArray[np.intp]:
        """The row of each request in `ArrivalPlan.trace`."""
        if not self.is_log:
            raise BadInput(
                f"{self.table.path} has no row for each request, so its columns cannot give their lengths. "
                "Give a number or a distribution."
            )
        rows = self._replay.logged_rows(self._seed)
        if not len(rows):
            raise BadInput(f"That part of {self.table.path} has no rows to take lengths from. Move 'start'.")
        return rows


def with_distinct_rows(plan: ArrivalPlan) -> ArrivalPlan:
    """Requests that share a time are moved a hair apart, so that a position tells which row it is."""
    positions = np.frombuffer(plan.trace)
    steps = np.arange(len(positions)) * ROW_GAP
    apart = np.minimum(np.maximum.accumulate(positions - steps), max(0, positions[-1] - steps[-1])) + steps
    return replace(plan, trace=apart.tobytes())


def logged_arrivals(
    workload: Workload, *, seed: int, warmup_s: float, duration_s: float, worker: int = 0, workers: int = 1
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """As `arrival_times`, for a workload that plays a trace by row, and the `Pacer.numbers` of those."""
    end_ns = round((warmup_s + duration_s) * NS_PER_S)
    pacer = Pacer(with_distinct_rows(arrival_plan(workload, seed)), warmup_s, worker, workers, batch=16_384)
    batches = [(pacer.take(), pacer.numbers())]
    while batches[-1][0][-1] < end_ns:
        batches.append((pacer.take(), pacer.numbers()))
    times, numbers = map(np.concatenate, zip(*batches, strict=True))
    return times[times < end_ns], numbers[times < end_ns]
