"""The service time of each request, for servers that work off a queue in turn. Pure.

Where `n` instances share a queue, a request starts once all but `n - 1` of those before it are answered.
Its latency then parts exactly into a wait and a service time.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_MS, NS_PER_S
from migload.results.records import Records
from migload.studies.trial import STEPS_IN_A_DOUBLING, ServiceTimes

_MOST_INSTANCES = 16
_FEWEST = 50
_PART_S, _MOST_PARTS = 4.0, 12
# Service times under this share of their mean are stored alike.
_LEAST = 1 / 16
# With too few instances, more than this share of the requests would end before they start.
_IMPOSSIBLE = 0.005
# Answers this much closer together than usual came in one batch. By chance, one pair in 50 is.
_TOGETHER, _BATCHED = 0.02, 0.1
# What the checks of a queue let pass: a share of the mean service time, and standard errors on top.
_SLACK, _LUCK = 0.03, 3.5


def service(records: Records, rps: float) -> ServiceTimes | None:
    """Of one workload with Poisson arrivals. None if too few requests waited, or no such queue fits."""
    if len(records) < _FEWEST or not records.ok.all():
        return None
    # At even gaps, any latency that is the same for all would pass for a wait.
    if (gaps_ns := np.diff(records.scheduled_ns)).std() < gaps_ns.mean() / 2:
        return None
    places = np.unique(records.endpoint)
    servers = [records.take(records.endpoint == place) for place in places]
    in_turn = np.array_equal(records.endpoint[len(places) :], records.endpoint[: -len(places)])
    if not in_turn or any(map(_in_batches, servers)):
        return None
    for instances in range(1, _MOST_INSTANCES + 1):
        columns = zip(*(_parted(server, instances) for server in servers), strict=True)
        at_s, waits_ms, works_ms, place = map(np.concatenate, columns)
        # Time outside the server overlaps with a wait, so only a longer wait shows the service time alone.
        if np.count_nonzero(queued := waits_ms > 0) < _FEWEST:
            break
        outside_ms = works_ms[~queued].mean() - works_ms[queued].mean() if not queued.all() else 0.0
        queued = waits_ms > max(0.0, outside_ms)
        rows = np.flatnonzero(queued)[np.argsort(at_s[queued])]
        if len(rows) < _FEWEST or np.mean(works_ms[rows] <= 0) > _IMPOSSIBLE:
            continue
        count = max(1, min(round(np.ptp(at_s) / _PART_S), len(rows) // _FEWEST, _MOST_PARTS))
        parts = np.array_split(works_ms[rows], count)
        shares = np.concatenate([part / part.mean() for part in parts])
        if _independent(shares, waits_ms[rows], place[rows]):
            idle_ms = works_ms[waits_ms == 0]
            return ServiceTimes(
                rps=rps,
                servers=len(places),
                instances=instances,
                means_ms=[float(part.mean()) for part in parts],
                spread=_histogram(shares),
                idle=len(idle_ms),
                idle_ms=float(idle_ms.mean()) if len(idle_ms) else 0.0,
            )
    return None


def _in_batches(server: Records) -> bool:
    gaps_ns = np.diff(np.sort(server.done_ns))
    return len(gaps_ns) <= _MOST_INSTANCES or bool(np.mean(gaps_ns < _TOGETHER * gaps_ns.mean()) > _BATCHED)


def _parted(server: Records, instances: int) -> tuple[NDArray[Any], ...]:
    """Each request's time, its wait, the rest of its latency, and its server."""
    freed_ns = np.sort(server.done_ns)[:-instances]
    due_ns, done_ns = server.scheduled_ns[instances:], server.done_ns[instances:]
    waits_ns = np.maximum(freed_ns - due_ns, 0)
    rest_ns = done_ns - due_ns - waits_ns
    return due_ns / NS_PER_S, waits_ns / NS_PER_MS, rest_ns / NS_PER_MS, server.endpoint[instances:]


def _independent(shares: Floats, waits_ms: Floats, place: Floats) -> bool:
    """Whether the service times depend neither on the wait, nor on the server, nor on each other."""
    excess, spread = shares - 1, float(shares.std())
    groups = [waits_ms > level for level in np.quantile(waits_ms, [0.5, 0.9])]
    groups += [place == each for each in np.unique(place)]
    alike = all(
        abs(excess[group].mean()) < _SLACK + _LUCK * spread / math.sqrt(group.sum())
        for group in groups
        if group.any()
    )
    echo = abs(float(excess[1:] @ excess[:-1])) / len(excess)
    return alike and echo < _SLACK + _LUCK * spread**2 / math.sqrt(len(excess))


def _histogram(shares: Floats) -> dict[int, int]:
    steps = np.rint(STEPS_IN_A_DOUBLING * np.log2(np.maximum(shares, _LEAST)))
    return dict(Counter(steps.astype(int).tolist()))
