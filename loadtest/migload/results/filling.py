"""Whether the servers have filled, for live and simulated runs alike.

A server is full once requests leave it as fast as they come, which takes at least as long as an answer.
Sessions also take as long as they last to reach their steady mix of turns.
Time in a queue is left out. An overloaded server is full already, and more warm-up only adds to its backlog.
"""

import math
from typing import NamedTuple

import numpy as np

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.outcomes import NEVER
from migload.load.schedules.schedule import arrival_plan
from migload.results.records import Records
from migload.results.sessions import session_s
from migload.scenario.chains import longest_way, steps_to
from migload.scenario.schema import Scenario
from migload.scenario.slo import FIRST_RESPONSE

# These meet an empty server, so what they wait is the model's time and not a queue's.
_FIRST = 5
# Answers grow slower as the server fills, so the first to fill it must have made way for the next.
_ANSWERS = 2
# A server that takes every stream, and slows them all, never fills under overload. So the wait ends after
# this many of its first answers, or after fewer if it is swamped.
_MOST_FIRST_ANSWERS, _WHEN_SWAMPED = 8, 3
# Of the servers' time, the share that goes to answers no longer than the one that is waited for.
_COVERED = 0.9
_RISE = 0.05


class _Step(NamedTuple):
    start_s: float
    """When its first request was sent."""
    answer_s: float = 0.0
    first_answer_s: float = 0.0
    piling_up: bool = False
    """The number of streams still rises by more than chance."""
    swamped: bool = False
    """Fewer than half as many streams end as begin."""


def longest_warmup_s(scenario: Scenario) -> float:
    """No chain outlasts a timeout for each step. A warm-up of 0 asks to measure from an empty server."""
    steps = max(len(steps_to(scenario.workloads, workload)) for workload in scenario.workloads)
    sessions_s = max(session_s(w, scenario.seed, scenario.timeout) for w in scenario.workloads)
    return scenario.warmup and max(scenario.warmup, sessions_s + steps * scenario.timeout)


def longer_warmup_s(scenario: Scenario, records: Records, now_s: float | None = None) -> float | None:
    """The next warm-up to try, or None if the scenario's will do.

    `records` hold the open requests too, as done when their latest part came, or else at `now_s`.
    """
    warmup_s, longest_s = scenario.warmup, longest_warmup_s(scenario)
    if warmup_s >= longest_s:
        return None
    needed_s = _needed_s(scenario, records, now_s or warmup_s)
    return min(math.ceil(max(needed_s, warmup_s + 1)), longest_s) if needed_s > warmup_s else None


def fill_s(records: Records, now_s: float) -> float:
    """How long one workload's own answers take to fill its servers."""
    step = _step(records, now_s)
    return min(_ANSWERS * step.answer_s, _MOST_FIRST_ANSWERS * step.first_answer_s)


def _needed_s(scenario: Scenario, records: Records, now_s: float) -> float:
    """The least that the warm-up must last, by what has been seen so far."""
    workloads = scenario.workloads
    seen = {w.name: _step(records.take(records.workload == at), now_s) for at, w in enumerate(workloads)}
    answer_s = {name: step.answer_s for name, step in seen.items()}
    first_answer_s = {name: step.first_answer_s for name, step in seen.items()}
    longer_s, needs_s = 1.1 * scenario.warmup, []
    for workload in workloads:
        chain = steps_to(workloads, workload)
        steps = [seen[step.name] for step in chain]
        start_s = steps[0].start_s
        answers_s = start_s + _ANSWERS * longest_way(chain, answer_s)
        most = _WHEN_SWAMPED if any(step.swamped for step in steps) else _MOST_FIRST_ANSWERS
        most_s = start_s + most * longest_way(chain, first_answer_s)
        needs_s.append(min(max(answers_s, longer_s * any(step.piling_up for step in steps)), most_s))
        if workload.turns:
            # The first sessions must have reached their last turns, and those must have filled the server.
            turn_s = min(seen[workload.name].answer_s, most * seen[workload.name].first_answer_s)
            needs_s.append(session_s(workload, scenario.seed, turn_s) + _ANSWERS * turn_s)
        # At a low rate, nothing may be known yet of answers that are likely to be long.
        if workload.streams_tokens and start_s > max(now_s - 1, now_s / 2) and not chain[0].concurrency:
            needs_s.append(longer_s * (arrival_plan(chain[0], 0).warmup_rps * scenario.timeout >= 1))
    return max(needs_s)


def _step(records: Records, now_s: float) -> _Step:
    records = records.take(records.scheduled_ns < now_s * NS_PER_S)
    begun = np.zeros(len(records), bool) if records.first_ns is None else records.first_ns != NEVER
    start_s = int(records.scheduled_ns[0]) / NS_PER_S if len(records) else now_s
    if not len(records := records.take(records.ok | begun)):
        return _Step(start_s)
    sent_s = records.scheduled_ns / NS_PER_S
    first_s = np.clip(sent_s + records.values_ns(FIRST_RESPONSE) / NS_PER_S, sent_s, now_s)
    last_s = np.clip(records.done_ns / NS_PER_S, first_s, now_s)
    waits_s = first_s - sent_s
    own_s = np.minimum(waits_s, 2 * waits_s[:_FIRST].max()) + last_s - first_s
    ordered_s = np.sort(own_s)
    answer_s = ordered_s[np.searchsorted(np.cumsum(ordered_s), _COVERED * ordered_s.sum())]
    before, after = (_flowing(first_s, last_s, now_s * (n - 1) / 3, now_s * n / 3) for n in (2, 3))
    piling_up = after - before > max(_RISE * after, math.sqrt(after))
    swamped = piling_up and after - before > np.count_nonzero(first_s < now_s) / 3 / 2
    return _Step(start_s, float(answer_s), float(own_s[:_FIRST].mean()), piling_up, bool(swamped))


def _flowing(first_s: Floats, last_s: Floats, start_s: float, end_s: float) -> float:
    """The mean number of streams between their first part and their last."""
    return float((last_s.clip(start_s, end_s) - first_s.clip(start_s, end_s)).sum()) / (end_s - start_s)
