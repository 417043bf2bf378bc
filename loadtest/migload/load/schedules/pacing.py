"""Arrival times from a plan. Nothing here reads a clock or hears of a response."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.job import ArrivalPlan

# Later than any run ends: the time of a request that will not come.
FAR_NS = 1 << 61

# A series is drawn this many requests at a time, whatever the batch, so that all batches give one schedule.
_DRAWN_AT_ONCE = 1024
# The least distance between two requests of a trace, on the curve's count, for `Pacer.numbers` to part them.
ROW_GAP = 1e-5
_NEAR_ROWS = 32
_ADDED_AT_ONCE = 256
# Below this share of a trace, finding the next request that is kept would hold up the timed loop.
_LEAST_KEPT = 1e-4
_DRAWN = ("poisson", "constant", "gamma")


class ArrivalCurve:
    """The expected count of requests by each time, from the start of the warm-up, and its inverse."""

    def __init__(self, plan: ArrivalPlan, warmup_s: float) -> None:
        self._plan = plan
        self._warmup_s = warmup_s
        self.warmup_count = plan.warmup_rps * warmup_s
        self._times = np.array(plan.times_s)
        self._counts = np.array(plan.counts)
        self._rates = np.append(np.diff(self._counts) / np.diff(self._times), plan.tail_rps)

    def count_at(self, time_s: float) -> float:
        return float(self.counts_at(np.array(time_s)))

    def counts_at(self, times_s: Floats) -> Floats:
        rest = np.maximum(times_s - self._warmup_s, 0)
        start: Floats | float = self.warmup_count
        with np.errstate(invalid="ignore"):
            if self._plan.cyclic:
                cycles, rest = np.divmod(rest, self._times[-1])
                start = start + cycles * self._counts[-1]
            piece = np.searchsorted(self._times, rest, side="right") - 1
            counts = start + self._counts[piece] + (rest - self._times[piece]) * self._rates[piece]
            return np.where(times_s < self._warmup_s, times_s * self._plan.warmup_rps, counts)

    def times_at(self, counts: Floats) -> Floats:
        rest = np.maximum(counts - self.warmup_count, 0)
        start: Floats | float = self._warmup_s
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._plan.cyclic:
                cycles, rest = np.divmod(rest, self._counts[-1])
                start = start + cycles * self._times[-1]
            piece = np.searchsorted(self._counts, rest, side="right") - 1
            times = start + self._times[piece] + (rest - self._counts[piece]) / self._rates[piece]
            return np.where(counts < self.warmup_count, counts / self._plan.warmup_rps, times)


class _Volume:
    """A worker's recorded requests on their own clock, with some left out or with Poisson ones added."""

    def __init__(self, plan: ArrivalPlan, warmup_s: float, worker: int, workers: int, batch: int) -> None:
        self._curve = ArrivalCurve(plan, warmup_s)
        self._underlying = ArrivalCurve(plan.underlying, warmup_s) if plan.underlying else self._curve
        self._source = _share(plan, self._curve.warmup_count, worker, workers, batch)
        self._rng, self._workers = np.random.default_rng([*plan.seed, worker, 1]), workers
        self.scale, self._since, self._reached = 1.0, 0.0, 0.0
        self._waiting: Floats = np.empty(0)
        self._passed: Floats = np.empty(0)
        """The recorded requests that the last batch was chosen from, and any just before them."""

    def take(self, after: float) -> Floats:
        """The next batch, once all requests up to `after` are sent."""
        passed, points = [self._passed[self._passed > after]], np.empty(0)
        while not len(points) and self.scale >= _LEAST_KEPT:
            while not len(self._waiting):
                batch = next(self._source, np.array([np.inf]))
                self._waiting = batch[batch >= self._since]
            added = self._poisson() if self.scale > 1 else np.empty(0)
            self._reached = min([self._waiting[-1], *added[-1:]])
            own, self._waiting = np.split(self._waiting, [self._waiting.searchsorted(self._reached, "right")])
            passed.append(own)
            if self.scale < 1:
                own = own[(self._rng.random(len(own)) < self.scale) | np.isinf(own)]
            points = np.sort(np.append(own, added[added <= self._reached]))
        self._passed = np.concatenate(passed)
        return points if len(points) else np.array([np.inf])

    def retune(self, point: float, sent: Floats, scale: float) -> Floats:
        """The batch that takes the place of the last from `point` on. `sent` is what was sent of that."""
        left = np.append(self._passed, self._waiting)
        # Requests that share a time may have been sent in part.
        self._waiting, self._passed = left[left >= point][np.sum(sent >= point) :], np.empty(0)
        self.scale, self._since, self._reached = scale, point, point
        return self.take(point)

    def _poisson(self) -> Floats:
        reached = self._underlying.counts_at(self._curve.times_at(np.array(self._reached)))
        counts = reached + np.cumsum(self._rng.exponential(self._workers / (self.scale - 1), _ADDED_AT_ONCE))
        points = self._curve.counts_at(self._underlying.times_at(counts))
        return np.where(np.isfinite(points), np.maximum(points, self._reached), np.inf)


class Pacer:
    """One worker's share of a workload's arrivals, in batches of nanoseconds. It can be retuned."""

    def __init__(
        self, plan: ArrivalPlan, warmup_s: float, worker: int = 0, workers: int = 1, batch: int = 1024
    ) -> None:
        self._plan, self._share = plan, (worker, workers, batch)
        self._begin(warmup_s)
        self._logged, self._period = np.frombuffer(plan.trace), plan.trace_period or np.inf
        self._points: Floats = np.empty(0)
        self._scale = 1.0
        # Where the plan and the run stood at the last change of scale: as times if by time, else as counts.
        self._anchor_plan = self._anchor_run = 0.0

    def _begin(self, warmup_s: float) -> None:
        plan = self._plan
        self._curve = ArrivalCurve(plan, warmup_s)
        self._source = _share(plan, self._curve.warmup_count, *self._share)
        recorded = plan.process not in _DRAWN and not plan.by_time
        self._volume = _Volume(plan, warmup_s, *self._share) if recorded else None

    def take(self) -> NDArray[np.int64]:
        """The next arrivals. The batch is never empty: an ended schedule gives `FAR_NS`."""
        if self._volume:
            self._points = self._volume.take(self._points.max(initial=-np.inf))
        else:
            self._points = next(self._source, np.array([np.inf]))
        return self._times()

    def retune(self, at_ns: int, scale: float, unsent: int) -> NDArray[np.int64]:
        """Run at `scale` times the plan from `at_ns`. Gives the arrivals that replace the `unsent` ones."""
        count = self._curve.count_at(at_ns / NS_PER_S)
        sent, self._points = np.split(self._points, [len(self._points) - unsent])
        if self._volume:
            self._points = self._volume.retune(self._points.min(initial=count), sent, scale)
        else:
            now = at_ns / NS_PER_S if self._plan.by_time else count
            self._anchor_plan += (now - self._anchor_run) * self._scale
            self._anchor_run, self._scale = now, scale
        return self._times()

    def prolong(self, warmup_s: float, at_ns: int) -> NDArray[np.int64]:
        """Make the warm-up this long. Gives the arrivals from `at_ns` on, as if it had been so all along."""
        before, at_s = self._volume, (at_ns - 0.5) / NS_PER_S
        self._begin(warmup_s)
        now = at_s if self._plan.by_time else self._curve.count_at(at_s)
        planned = self._anchor_plan + (now - self._anchor_run) * self._scale
        point = self._curve.count_at(planned) if self._plan.by_time else planned
        if before and self._volume:
            self._points = self._volume.retune(point, np.empty(0), before.scale)
        else:
            coming = (batch[batch >= point] for batch in self._source if len(batch) and batch[-1] >= point)
            self._points = next(coming, np.array([np.inf]))
        return self._times()

    def numbers(self) -> NDArray[np.int64]:
        """For the last batch, which of the trace's requests each is, counted on when the trace repeats.

        One that is added to the trace gets any row near it, and those of the warm-up take turns. These
        count from a trace's length below 0, since they only stand in for that row.
        """
        count, start = len(self._logged), self._curve.warmup_count
        points = np.where(np.isfinite(self._points), self._points, 0)
        past = np.maximum(points - start, 0) + ROW_GAP / 2
        laps, positions = np.divmod(past, self._period)
        rows = self._logged.searchsorted(positions) - 1
        logged = (points >= start) & (rows >= 0) & (positions - self._logged[rows] < ROW_GAP)
        near = min(_NEAR_ROWS, count)
        nearby = np.clip(rows - near // 2, 0, count - near) + positions // ROW_GAP % near
        others = np.where(points < start, points // 1 % count, nearby) - count
        return np.where(logged, laps * count + rows, others).astype(np.int64)

    def _times(self) -> NDArray[np.int64]:
        if self._scale == 0:
            return np.full(len(self._points), FAR_NS)
        planned = self._curve.times_at(self._points) if self._plan.by_time else self._points
        scaled = self._anchor_run + np.maximum(planned - self._anchor_plan, 0) / self._scale
        times_s = scaled if self._plan.by_time else self._curve.times_at(scaled)
        return np.rint(np.fmin(times_s * NS_PER_S, FAR_NS)).astype(np.int64)


def _share(plan: ArrivalPlan, warmup_count: float, worker: int, workers: int, batch: int) -> Iterator[Floats]:
    """Poisson streams add up to one, so each worker draws its own. Other processes would change their
    burstiness when added, so every worker draws the same one and keeps each nth request of it."""
    if plan.per_user or plan.process == "poisson":
        own = _renewals(plan, np.random.default_rng([*plan.seed, worker]), batch)
        stretch, phase = (1, worker / workers) if plan.per_user else (workers, 0.0)
        yield from (points * stretch + phase for points in own)
        return
    rng = np.random.default_rng(plan.seed)
    size = batch * workers
    dealt = 0
    drawn = plan.process in _DRAWN
    for points in _renewals(plan, rng, size) if drawn else _recorded(plan, warmup_count, rng, size):
        mine = points[(worker - dealt) % workers :: workers]
        dealt += len(points)
        if len(mine):
            yield mine


def _renewals(plan: ArrivalPlan, rng: np.random.Generator, size: int) -> Iterator[Floats]:
    # Without a phase of its own, every constant workload would fire at the same instants. Workers share it.
    last = np.random.default_rng(plan.seed).random() - 1 if plan.process == "constant" else 0.0
    while True:
        if plan.process == "constant":
            gaps = np.ones(size)
        elif plan.process == "gamma":
            gaps = rng.gamma(plan.cv**-2, plan.cv**2, size)
        else:
            gaps = rng.standard_exponential(size)
        # Summing from `last` gives the same floats whatever the size of a batch.
        gaps[0] += last
        points = np.cumsum(gaps)
        last = points[-1]
        yield points


def _recorded(
    plan: ArrivalPlan, warmup_count: float, rng: np.random.Generator, size: int
) -> Iterator[Floats]:
    own, other = rng.spawn(2)
    for points in _renewals(plan, rng, size):
        yield points[points < warmup_count]
        if points[-1] >= warmup_count:
            break
    source = _logged(plan, own, size) if plan.process == "trace" else _series(plan, own)
    if plan.volume > 1:
        source = _merged(source, (points / (1 - 1 / plan.volume) for points in _renewals(plan, other, size)))
    for points in source:
        yield warmup_count + points


def _logged(plan: ArrivalPlan, rng: np.random.Generator, size: int) -> Iterator[Floats]:
    rows = np.frombuffer(plan.trace, np.float64)
    for start in itertools.count(0, plan.trace_period) if plan.trace_period and len(rows) else [0]:
        for first in range(0, len(rows), size):
            points = start + rows[first : first + size]
            yield points[rng.random(len(points)) < plan.volume] if plan.volume < 1 else points


def _series(plan: ArrivalPlan, rng: np.random.Generator) -> Iterator[Floats]:
    edges = [0, plan.counts[-1]] if plan.process == "rates" else plan.counts
    for cycle in itertools.count(0, edges[-1]) if plan.cyclic else [0]:
        for low, high in itertools.pairwise(cycle + edge for edge in edges):
            # Rounding the running total keeps the fractions of a rate from being lost.
            for left in range(round(high) - round(low), 0, -_DRAWN_AT_ONCE):
                count = min(left, _DRAWN_AT_ONCE)
                if plan.process == "steps":
                    # A little way in, so that no rounding error puts them in the piece before.
                    yield np.full(count, min(low + 1e-6, (low + high) / 2))
                    continue
                # The lowest of `left` uniform points are partial sums of left + 1 exponential gaps.
                sums = np.cumsum(rng.standard_exponential(count))
                points = low + (high - low) * sums / (sums[-1] + rng.gamma(left - count + 1))
                low = points[-1]
                yield points


def _merged(ending: Iterator[Floats], endless: Iterator[Floats]) -> Iterator[Floats]:
    """Two rising streams as one."""
    waiting = next(endless)
    for points in ending:
        while len(points):
            until = min(points[-1], waiting[-1])
            yield np.sort(np.concatenate([points[points <= until], waiting[waiting <= until]]))
            points = points[points > until]
            waiting = waiting[waiting > until] if waiting[-1] > until else next(endless)
    yield waiting
    yield from endless
