"""A queue whose speed depends on how many requests it holds (a flow-equivalent server)."""

import numpy as np

from migload.common.arrays import Floats
from migload.simulation.compiled import compiled


@compiled
def serve_by_load(at_s: Floats, work: Floats, speeds: Floats, at_once: int) -> tuple[Floats, float]:
    """When each request ends, and the time for which there was any.

    With n requests, `speeds[n - 1]` of work is done a second, or the last speed beyond those. The oldest
    `at_once` share it equally, and the others wait.
    """
    count = len(at_s)
    done_s, serving, left = np.empty(count), np.empty(at_once, np.int64), np.empty(at_once)
    now_s, busy_s = 0.0, 0.0
    arrived = started = active = 0
    while started < count or active:
        while active < at_once and started < arrived:
            serving[active], left[active] = started, work[started]
            started, active = started + 1, active + 1
        if not active:
            now_s, arrived = at_s[arrived], arrived + 1
            continue
        each = speeds[min(active + arrived - started, len(speeds)) - 1] / active
        first = np.argmin(left[:active])
        step_s = left[first] / each
        joins = arrived < count and at_s[arrived] < now_s + step_s
        if joins:
            step_s = at_s[arrived] - now_s
        now_s, busy_s = now_s + step_s, busy_s + step_s
        left[:active] -= step_s * each
        if joins:
            arrived += 1
        else:
            done_s[serving[first]], active = now_s, active - 1
            serving[first], left[first] = serving[active], left[active]
    return done_s, busy_s
