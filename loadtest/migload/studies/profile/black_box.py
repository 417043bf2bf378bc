"""The points of a server that is no Triton and takes no text: closed loops of its workload's requests."""

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import CannotMeasure
from migload.common.units import NS_PER_S
from migload.studies.profile.figures import LEAST_BATCHES, Figures, timing, turns_s
from migload.studies.profile.own_server import OwnServerBench
from migload.studies.profile.sweep import ProfilePoint

_NOTE = "Its server is measured as a black box, so 'batch' is the number of requests in flight."


class BlackBoxProfiler:
    def __init__(self, bench: OwnServerBench) -> None:
        self._bench, self.warnings = bench, bench.warnings
        self._scenario = bench.testbed.scenario
        bench.testbed.targets.probe(self._scenario)

    def length_of(self, point: ProfilePoint) -> None:
        return None

    def measure(self, point: ProfilePoint) -> Figures:
        workload = self._scenario.workloads[0].model_copy(update={"rate": None, "concurrency": point.batch})
        turn_s = self._bench.warm(point, workload)
        duration_s = max(self._scenario.duration or 0, round((LEAST_BATCHES + 2) * turn_s, 1))
        run, figures = self._bench.metered(point, workload, duration_s)
        records = run.records()
        sent_s, done_s = records.sent_ns / NS_PER_S, records.done_ns / NS_PER_S
        if not len(turns := turns_s(np.sort(done_s), point.batch, 0, duration_s)):
            raise CannotMeasure("No request ended in the measured time. Raise --duration.")
        figures |= timing([turns], point.batch)
        first_s = done_s[: point.batch] - sent_s[: point.batch].min()
        batches = max(1, figures["batches"] // point.batch)
        return figures | {"batches": batches, "at_once": at_once(first_s), "note": _NOTE}


def at_once(done_s: Floats) -> float:
    """How many of some requests that came together were served side by side, by when they ended.

    If n requests end k at a time, their mean time is (1 + k / n) / 2 of the last one's.
    """
    return max(1.0, len(done_s) * float(2 * done_s.mean() / done_s.max() - 1))
