"""How a workload plays its trace: which part of it, when, how fast, and at what volume."""

from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.wording import duration
from migload.load.job import ArrivalPlan
from migload.readers.traffic.recording import RateCurve
from migload.scenario.workload import Workload


class Replay:
    def __init__(self, workload: Workload) -> None:
        from migload.load.schedules.lineup import delay_s
        from migload.readers.traffic.traces import read_trace

        assert workload.arrivals.trace
        self.workload, self.trace = workload, workload.arrivals.trace
        trace = self.trace
        self.recording = recording = read_trace(trace, trace.names or (workload.name, workload.model))
        self.is_log, self.repeats = recording.offsets_s is not None, bool(workload.rate)
        if workload.arrivals.gamma and self.is_log:
            raise BadInput(
                f"{trace.file} has a time for each request, so 'gamma' cannot set the gaps. Remove it."
            )
        if trace.start >= recording.length_s:
            raise BadInput(
                f"{trace.file} ends after {duration(recording.length_s)}. Lower the trace's 'start'."
            )
        self.end_s = min(recording.length_s, trace.start + (trace.length or np.inf))
        self._part = recording.curve.between(trace.start, self.end_s)
        self._period_s = self._part.length_s
        # The requests that the part holds, and those that its underlying rate leads one to expect.
        count = expected = float(self._part.counts[-1])
        if self.is_log:
            count = len(logged := recording.requests(trace.start, self.end_s, [0]))
            # A log that starts and ends on a request gets one mean gap more before it repeats.
            if count > 1 and logged[0] == 0 and logged[-1] >= self._period_s:
                self._period_s *= len(logged) / (len(logged) - 1)
        by_volume = trace.scale == "volume"
        if not count and not (expected and by_volume and trace.factor > 1):
            raise BadInput(f"{trace.file} has no requests for '{workload.name}' in that part. Move 'start'.")
        expected, self.factor = expected or count, trace.factor
        if workload.rate:
            wanted = workload.rate * self._period_s / trace.speed
            self.factor = 1 + (wanted - count) / expected if by_volume and wanted > count else wanted / count
        self.volume = self.factor if by_volume else 1.0
        self.speed = trace.speed * (1.0 if by_volume else self.factor)
        self._total = self.volume * (expected if self.volume > 1 else count)
        sent = min(1, self.volume) * count + max(0, self.volume - 1) * expected
        self.mean_rps = float(sent / self._period_s * self.speed)
        self.delay_s = delay_s(trace, recording)
        """At the file's own speed."""
        self.length_s = (self._part.length_s + self.delay_s * (not self.repeats)) / self.speed

    @cached_property
    def curve(self) -> RateCurve:
        """The traffic as it is played. A log's requests are counted by the second."""
        if not self.is_log:
            return self.smooth_curve
        logged_s, smooth = self.logged_s(), self.smooth_curve
        seconds = np.unique(np.floor(logged_s))
        times_s = np.unique(np.concatenate([seconds, seconds + 1, smooth.times_s]))
        times_s = np.append(times_s[times_s < smooth.length_s - 0.5 * (times_s > 0)], smooth.length_s)
        logged = np.append(np.searchsorted(logged_s, times_s[:-1]), len(logged_s))
        added = max(0, 1 - 1 / self.volume) * smooth.at(times_s)
        return RateCurve(times_s, min(1, self.volume) * logged + added, self.repeats)

    @property
    def smooth_curve(self) -> RateCurve:
        """The rate behind the traffic as it is played."""
        times_s = np.append(self._part.times_s[:-1], self._period_s if self.repeats else self._part.length_s)
        # Chance may leave a log's requests in a stretch for which its estimate has none.
        shares = self._part.counts / self._part.counts[-1] if self._part.counts[-1] else times_s / times_s[-1]
        curve = RateCurve(times_s / self.speed, shares * self._total, self.repeats)
        return curve.later(self.delay_s / self.speed)

    def sends(self, start_s: float, end_s: float) -> bool:
        """Whether any request is expected between two times of the file."""
        if start_s >= (end_s := min(end_s, self.end_s)):
            return False
        logged = len(self.recording.requests(start_s, end_s, [0])) if self.is_log else 0
        added = max(0, self.volume - self.is_log) * self.recording.curve.between(start_s, end_s).counts[-1]
        return bool(min(1, self.volume) * logged + added >= 0.5)

    def file_time_s(self, played_s: float) -> float:
        """The time since the file's first row that is played at this time, or that would be."""
        return float(self.file_times_s(np.array(played_s)))

    def file_times_s(self, played_s: Floats) -> Floats:
        into_s = played_s * self.speed - self.delay_s
        return self.trace.start + (into_s % self._period_s if self.repeats else into_s)

    def date(self, played_s: float) -> str | None:
        """The same as a date, if the file has dates."""
        if not (began := self.recording.began):
            return None
        moment = began + timedelta(seconds=round(self.file_time_s(played_s)))
        return f"{moment:%Y-%m-%d %H:%M:%S %Z}".strip()

    def plan_keys(self, seed: list[int]) -> dict[str, Any]:
        """The fields of the workload's `ArrivalPlan`."""
        smooth, by_time = self.smooth_curve, self.trace.scale == "time"
        keys: dict[str, Any] = {"warmup_rps": self.mean_rps, "by_time": by_time}
        shape = {"times_s": smooth.times_s.tolist(), "counts": smooth.counts.tolist(), "cyclic": self.repeats}
        if self.is_log and self.volume <= 1:
            keys |= {"tail_rps": self.mean_rps, "underlying": ArrivalPlan(seed=seed, **keys, **shape)}
        else:
            keys |= shape
        if self.workload.arrivals.gamma:
            return keys
        if not self.is_log:
            scattered = "rates" if self.recording.kind == "rates" else "counts"
            return keys | {"process": "steps" if self.trace.spread is False else scattered}
        logged_s = self._logged(seed)[0] / self.speed
        # The curve ends at its total, so a request right on that would never come.
        last = smooth.counts[-1] * (1 - 1e-12)
        positions = np.minimum(smooth.at(logged_s), last) if self.volume > 1 else logged_s * self.mean_rps
        period = float(smooth.counts[-1]) if self.repeats else None
        return keys | {
            "process": "trace",
            "trace": positions.tobytes(),
            "trace_period": period,
            "volume": self.volume,
        }

    def logged_s(self) -> Floats:
        """When the requests of a log are played."""
        return self._logged([0])[0] / self.speed

    def logged_rows(self, seed: list[int]) -> NDArray[np.intp]:
        """The table's row for each request of a log that is played."""
        assert self.recording.rows is not None
        return self.recording.rows[self._logged(seed)[1]]

    def _logged(self, seed: list[int]) -> tuple[Floats, NDArray[np.intp]]:
        """When the log's requests are played, at the file's own speed, and their places in the log."""
        times_s, before = self.recording.stretch(self.trace.start, self.end_s, seed)
        places = before + np.arange(len(times_s))
        if not (self.repeats and self.delay_s):
            return times_s + self.delay_s, places
        times_s = (times_s + self.delay_s) % self._period_s
        order = np.argsort(times_s, kind="stable")
        return times_s[order], places[order]
