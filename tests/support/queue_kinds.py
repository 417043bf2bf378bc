"""Ways to work off requests. Each takes their arrival and service times, and gives their latencies.

All have the throughput of one server that takes the requests one by one.
"""

import heapq
from bisect import bisect_right

import numpy as np

IN_TURN, _INSTANCES, _MAX_BATCH = 4, 3, 8


def in_order(arrived_s, service_s):
    """Lindley's recursion."""
    walk = np.cumsum(service_s) - service_s - arrived_s
    return walk - np.minimum.accumulate(walk) + service_s


def _far_away(arrived_s, service_s):
    return in_order(arrived_s, service_s) + 0.015


def _round_robin(arrived_s, service_s):
    latency_s = np.zeros(len(arrived_s))
    for own in (slice(first, None, IN_TURN) for first in range(IN_TURN)):
        latency_s[own] = in_order(arrived_s[own], IN_TURN * service_s[own])
    return latency_s


def _instances(arrived_s, service_s):
    free_s, done_s = [0.0] * _INSTANCES, []
    for at_s, own_s in zip(arrived_s.tolist(), service_s.tolist(), strict=True):
        done_s.append(max(at_s, free_s[0]) + _INSTANCES * own_s)
        heapq.heapreplace(free_s, done_s[-1])
    return np.array(done_s) - arrived_s


def _batching(arrived_s, service_s):
    """A lone request takes 2.75 times its share of a full batch."""
    at_s, own_s, done_s, now_s = arrived_s.tolist(), service_s.tolist(), [], 0.0
    while (first := len(done_s)) < len(at_s):
        now_s = max(now_s, at_s[first])
        size = min(_MAX_BATCH, bisect_right(at_s, now_s, first) - first)
        now_s += own_s[first] * (2 + 0.75 * size)
        done_s += [now_s] * size
    return np.array(done_s) - arrived_s


def _by_wait(slowdown):
    """A server whose service times follow the wait. An infinite one is a request that is shed."""

    def serve(arrived_s, service_s):
        free_s, latency_s = 0.0, []
        for at_s, own_s in zip(arrived_s.tolist(), service_s.tolist(), strict=True):
            wait_s = max(0.0, free_s - at_s)
            latency_s.append(wait_s + own_s * slowdown(wait_s))
            free_s = free_s if latency_s[-1] == np.inf else at_s + latency_s[-1]
        return np.array(latency_s)

    return serve


# With the kind of their service times.
SERVERS = {
    "batching": (_batching, "fixed"),
    "instances": (_instances, "lognormal"),
    "round-robin": (_round_robin, "lognormal"),
    "far away": (_far_away, "lognormal"),
    "shedding": (_by_wait(lambda wait_s: np.inf if wait_s > 0.15 else 1), "lognormal"),
    "thrashing": (_by_wait(lambda wait_s: 1 + min(wait_s, 0.2) / 2), "lognormal"),
    "cliff": (in_order, "lognormal"),
}
