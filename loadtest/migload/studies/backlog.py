"""Whether the servers kept up with a trial, which no miss shows under a loose bound. Pure."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.schedules.schedule import mean_rate, on_its_own
from migload.results.records import Records
from migload.scenario.chains import with_load
from migload.scenario.slo import FIRST_RESPONSE
from migload.scenario.workload import Workload

_WINDOWS = 5
# In multiples of how far the wait in a queue at full load wanders by chance.
_FULL, _OVERLOADED = 0.5, 2.5
# A smaller change of the latency may be one of the host's speed.
_NOTICEABLE = 0.25
# At exactly its throughput, a queue still grows without end.
_SPARE = 0.02


class Backlog(NamedTuple):
    """That of one workload at one server."""

    kept_up: float
    """The rate of answers over the rate of requests."""
    doubt: float
    """The share by which luck in the service times may have raised that."""
    full: bool
    """It may have been at its limit."""
    growing: bool
    """It surely was beyond it."""


class Throughput(NamedTuple):
    rps: float
    """The total rate of the mix that the servers were seen to keep up with."""
    full: bool


def overload(
    workloads: Sequence[Workload], records: Records, duration_s: float, *, steady: bool
) -> float | None:
    """If a queue kept growing, the rate of its answers over that of its requests."""
    queues = _by_workload(workloads, records, duration_s, steady)
    return min((queue.kept_up for own in queues.values() for queue in own if queue.growing), default=None)


def throughput(
    workloads: Sequence[Workload], records: Records, duration_s: float, *, steady: bool
) -> Throughput:
    queues = _by_workload(workloads, records, duration_s, steady)
    # By chance each workload sends more or less than its share. Those that load a full queue count.
    full = [index for index, own in queues.items() if any(queue.full for queue in own)]
    telling = full or list(queues)
    rates = [w.rate or mean_rate(w, duration_s) for w in (on_its_own(workloads, each) for each in workloads)]
    if not (expected := duration_s * sum(rates[index] for index in telling)):
        return Throughput(0.0, False)
    total_rps = sum(rate for rate, workload in zip(rates, workloads, strict=True) if not workload.after)
    counted = records.ok & np.isin(records.workload, telling)
    # The rates are of sessions, so a turn counts for its part of one.
    answered = counted.sum() if records.turns is None else (1 / np.maximum(records.turns[counted], 1)).sum()
    kept_up = min((q.kept_up * (1 - q.doubt) for own in queues.values() for q in own), default=1.0)
    return Throughput(float(total_rps * kept_up * answered / expected), bool(full))


def _by_workload(
    workloads: Sequence[Workload], records: Records, duration_s: float, steady: bool
) -> dict[int, list[Backlog]]:
    """Without `steady` a queue may grow at a peak, and only what is left of it at the end counts."""
    return {
        index: list(_queues(own, duration_s, even=steady and not with_load(workloads, w).arrivals.bursts))
        for index, w in enumerate(workloads)
        if len(own := records.take(records.workload == index))
    }


def _queues(records: Records, duration_s: float, *, even: bool) -> Iterator[Backlog]:
    waited = records.waited()
    for server in np.unique(waited.endpoint):
        own = waited.take(waited.endpoint == server)
        if len(own) >= _WINDOWS:
            yield _queue(own, duration_s, even=even)


def _queue(records: Records, duration_s: float, *, even: bool) -> Backlog:
    luck = 1 / math.sqrt(len(records))
    waits_s, flows_s = _parts_s(records)
    # Streams that share a server slow each other from the first on, so they are set against the quickest.
    stretched_s = waits_s + flows_s - flows_s.min()
    if even:
        medians_s = np.array([np.median(window) for window in np.array_split(stretched_s, _WINDOWS)])
        first_s = float(np.median(np.array_split(waits_s, _WINDOWS)[0]))
        rise_s = (medians_s.max() - first_s) * _WINDOWS / (_WINDOWS - 1)
        swing_s = medians_s.max() - min(first_s, medians_s.min())
        least_s = max(_OVERLOADED * luck * duration_s, _NOTICEABLE * (first_s + flows_s.min()))
        growing = bool(rise_s > least_s and medians_s[_WINDOWS // 2 :].min() > first_s + rise_s / 4)
    else:
        quiet_s = duration_s - np.ptp(records.started_ns) / NS_PER_S
        left_s = np.median(stretched_s[-_WINDOWS:]) - np.median(waits_s[:_WINDOWS]) - quiet_s
        rise_s, swing_s, growing = max(0.0, left_s), max(0.0, left_s), False
    if growing and np.median(flows_s) > (1 + _NOTICEABLE) * flows_s.min():
        # In overload even the quickest was slowed, by an amount that is not known.
        rise_s += flows_s.min()
    swing = float(swing_s) / duration_s
    kept_up = duration_s / (duration_s + float(rise_s))
    return Backlog(kept_up, min(luck + _SPARE, swing / _FULL), swing > _FULL * luck, growing)


def _parts_s(records: Records) -> tuple[Floats, Floats]:
    """The time to each answer's first token, and that of the rest. Any other answer is all wait.

    The rest is taken at the mean length, since a long answer is no sign of a queue.
    """
    whole_s, flows_s = records.values_ns() / NS_PER_S, np.zeros(len(records))
    if records.output_tokens is None or not (rows := records.ok & (records.output_tokens > 1)).any():
        return whole_s, flows_s
    first_s, later = records.values_ns(FIRST_RESPONSE) / NS_PER_S, records.output_tokens[rows] - 1
    flows_s[rows] = (whole_s - first_s)[rows] * later.mean() / later
    flows_s[~rows] = np.median(flows_s[rows])
    return first_s, flows_s
