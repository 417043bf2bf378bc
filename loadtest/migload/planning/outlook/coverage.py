"""Spikes that set a fleet's size, and the time that a fleet does not cover because minutes were left out."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from migload.common.arrays import Floats
from migload.planning.checking.fleet import CheckedFleet, pool_holds
from migload.planning.demand.minutes import by_minute, minute_edges_s, replays_of, window_text
from migload.planning.demand.peaks import MINUTE_S, WINDOWS, loads_of
from migload.planning.demand.pool import Pool
from migload.planning.format.outlook import Spike, Spikes, Uncovered
from migload.planning.outlook.resizing import resized
from migload.planning.plan import NoPlan, Plan
from migload.planning.sizing.candidates import Candidates
from migload.results.records import Mask
from migload.scenario.schema import Scenario

# A spike is this many times as high as all the rest, and this many standard deviations of a count above it.
_STANDS_OUT, _BEYOND_CHANCE = 1.25, 4
# It lasts so many minutes at most, or one sample, and no more than this share of the trace.
_LONGEST_MINUTES, _MOST_SHARE = 15, 0.05


def spikes_of(candidates: Candidates, plan: Plan) -> Spikes | None:
    """None unless the fleet is smaller without them."""
    problem = candidates.problem
    by_model = ([p for p in candidates.pools if p.model == model] for model in problem.scenario.model_names)
    found = [spike for pools in by_model if (spike := _spike(problem.scenario, pools))]
    needed = plan.gpus_needed or (plan.changes.fresh_gpu_count if plan.changes else plan.gpu_count)
    if not found or needed == plan.rules.node_gpus:
        return None
    windows = list(dict.fromkeys([*problem.rules.leave_out, *(spike.window for spike in found)]))
    rules = problem.rules.model_copy(update={"leave_out": windows})
    with suppress(NoPlan):
        if (count := len(resized(candidates, problem._replace(rules=rules)))) < needed:
            return Spikes(found=found, gpu_count=count)
    return None


def _spike(scenario: Scenario, pools: Sequence[Pool]) -> Spike | None:
    workloads = [workload for pool in pools for workload in pool.workloads]
    if not (replays := replays_of(scenario, workloads)):
        return None
    edges_s = minute_edges_s(scenario)
    load = loads_of(scenario, workloads, edges_s[-1]).without(pools[0].skipped).work
    step_s = max((replay.recording.step_s or 0) / replay.speed for replay in replays)
    most = int(min(max(_LONGEST_MINUTES, np.ceil(step_s / MINUTE_S) + 1), _MOST_SHARE * len(edges_s)))
    for width_s, _ in WINDOWS if most else ():
        rates = by_minute(load, edges_s, width_s)
        first, end, rest = _around_peak(rates, most)
        if rates.max() > max(_STANDS_OUT * rest, rest + _BEYOND_CHANCE * np.sqrt(rest / width_s)):
            start_s, end_s = float(edges_s[first]), float(edges_s[end])
            busiest = max(replays, key=lambda replay: float(np.ptp(replay.curve.at(edges_s[[first, end]]))))
            return Spike(
                model=pools[0].model,
                window=window_text(busiest, start_s, end_s),
                length_s=end_s - start_s,
                multiple=rates.max() / rest,
            )
    return None


def _around_peak(rates: Floats, most: int) -> tuple[int, int, float]:
    """The run of at most so many minutes that stands above all others, and the highest of those."""
    peak = int(np.argmax(rates))
    before, after = (np.append(0, np.maximum.accumulate(own)) for own in (rates, rates[::-1]))
    firsts = np.arange(max(0, peak - most + 1), peak + 1)
    rest = float(np.maximum(before[firsts], after[np.maximum(0, len(rates) - firsts - most)]).min())
    if rates[peak] < _STANDS_OUT * rest or not rest:
        return peak, peak + 1, float(rates[peak])
    # A minute that is only a little above the rest is a part of the usual peak around the spike.
    above = np.flatnonzero(rates >= np.sqrt(_STANDS_OUT) * rest)
    first, end = int(above[0]), int(above[-1]) + 1
    return first, end, float(max(before[first], after[len(rates) - end]))


def uncovered_time(candidates: Candidates, fleet: CheckedFleet) -> Uncovered | None:
    scenario, pools = candidates.problem.scenario, [pool for pool in candidates.pools if len(pool.skipped)]
    if not pools:
        return None
    edges_s = minute_edges_s(scenario)
    lengths_s, over = (
        np.diff(edges_s),
        {pool: _over(scenario, pool, pool_holds(candidates, fleet, pool, fleet.slices)) for pool in pools},
    )
    counts = {
        pool: np.diff(loads_of(scenario, pool.workloads, edges_s[-1]).samples.at(edges_s)) for pool in pools
    }
    return Uncovered(
        span_s=edges_s[-1],
        left_out_s=lengths_s @ np.any([pool.skipped for pool in pools], axis=0),
        over_s=lengths_s @ np.any(list(over.values()), axis=0),
        request_shares={p.name: counts[p] @ over[p] / counts[p].sum() for p in pools if over[p].any()},
    )


def _over(scenario: Scenario, pool: Pool, holds: float) -> Mask:
    """The minutes left out that pass those it was sized for, in any way, by more than it has to spare."""
    edges_s = minute_edges_s(scenario)
    over = np.zeros(len(pool.skipped), bool)
    for load in loads_of(scenario, pool.workloads, edges_s[-1]).curves:
        for width_s, _ in WINDOWS:
            rates = by_minute(load, edges_s, width_s)
            over |= rates > holds * rates[~pool.skipped].max() * (1 + 1e-6)
    return over & pool.skipped
