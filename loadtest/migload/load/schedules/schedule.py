"""From a workload to its arrival plan, for live and simulated runs alike."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.units import NS_PER_S
from migload.load.job import ArrivalPlan
from migload.load.schedules.pacing import ArrivalCurve, Pacer
from migload.load.schedules.replay import Replay
from migload.load.schedules.shares import reach
from migload.readers.traffic.recording import RateCurve, clock
from migload.scenario.arrivals import Daily, Gamma, Stage
from migload.scenario.chains import steps_to, with_load
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload

DEFAULT_DURATION_S = 60.0
MAX_REQUESTS = 500_000_000

# Straight pieces in the curve of a ramp or a day.
_PIECES = 96


def stream_seed(seed: int, workload: str, purpose: str) -> list[int]:
    """It goes by name, so a workload's traffic stays the same when others come or go."""
    return [seed, zlib.crc32(workload.encode()), zlib.crc32(purpose.encode())]


def arrival_plan(workload: Workload, seed: int) -> ArrivalPlan:
    arrivals = workload.arrivals
    rate = workload.rate or workload.rate_per_user or 0.0
    keys: dict[str, Any] = {"process": arrivals.process, "warmup_rps": rate, "tail_rps": rate}
    if arrivals.gamma:
        keys |= {"process": "gamma", "cv": arrivals.gamma.cv}
    if arrivals.trace:
        keys |= Replay(workload).plan_keys(stream_seed(seed, workload.name, "spread"))
    elif arrivals.stages:
        keys |= _stages(arrivals.stages)
    elif arrivals.daily:
        keys |= _day(arrivals.daily, rate)
    elif (bursts := arrivals.bursts) and bursts.off:
        period = arrivals.burst_cycle_s
        keys |= {
            "times_s": [0.0, bursts.on, period],
            "counts": [0.0, rate * period, rate * period],
            "cyclic": True,
        }
    return ArrivalPlan(
        seed=stream_seed(seed, workload.name, "arrivals"), per_user=bool(workload.rate_per_user), **keys
    )


def on_its_own(workloads: Sequence[Workload], workload: Workload) -> Workload:
    """A step taken out of its chain: with its share of the load, and only the bounds on its own requests."""
    if not workload.after:
        return workload
    slo = workload.slo and workload.slo.only(workload.slo.of_step)
    alone = with_load(workloads, workload).model_copy(update={"after": (), "share": 1.0, "slo": slo})
    share = reach(steps_to(workloads, workload))
    return alone if share == 1 or alone.concurrency else _thinned(alone, share)


def _thinned(workload: Workload, share: float) -> Workload:
    """A random share of its requests. They keep their clock, and their gaps come nearer to Poisson's."""
    if (trace := workload.arrivals.trace) and trace.scale == "time":
        workload = workload.with_trace(speed=Replay(workload).speed, factor=1.0, scale="volume")
    arrivals = workload.arrivals
    if arrivals.gamma or arrivals.process == "constant":
        cv = math.sqrt(1 - share + share * (arrivals.gamma.cv**2 if arrivals.gamma else 0))
        arrivals = arrivals.model_copy(update={"process": "poisson", "gamma": Gamma(cv=max(cv, 0.01))})
    return workload.model_copy(update={"arrivals": arrivals}).scaled(share)


def rate_curve(workload: Workload) -> RateCurve:
    """The requests that are expected by each time. For steady traffic, its length is 0."""
    if workload.arrivals.trace:
        return Replay(workload).curve
    plan = arrival_plan(workload, 0)
    return RateCurve(np.array(plan.times_s), np.array(plan.counts), plan.cyclic, plan.tail_rps)


def own_length_s(scenario: Scenario) -> float | None:
    """The scenario's duration, or else the length of its longest trace or stages."""
    lengths = [_shape_length_s(workload) for workload in scenario.workloads]
    return scenario.duration or max(lengths) or None


def run_length_s(scenario: Scenario) -> float:
    return own_length_s(scenario) or DEFAULT_DURATION_S


def mean_rate(workload: Workload, duration_s: float | None = None) -> float:
    """Requests a second over the measured time, with one user for `rate_per_user`."""
    _require_open_loop(workload)
    if duration_s is None and workload.rate:
        return workload.rate
    plan = arrival_plan(workload, 0)
    duration_s = duration_s or _shape_length_s(workload) or DEFAULT_DURATION_S
    count = ArrivalCurve(plan, 0).count_at(duration_s)
    if plan.trace and not plan.trace_period:
        logged = float(np.searchsorted(np.frombuffer(plan.trace), count, side="right"))
        count = logged * min(1, plan.volume) + count * max(0, 1 - 1 / plan.volume)
    return count / duration_s


def check_size(scenario: Scenario, duration_s: float) -> float:
    """About how many requests a run makes. Too many are refused, as is a trace that would send none."""
    for replay in (Replay(workload) for workload in scenario.workloads if workload.arrivals.trace):
        if not replay.repeats and (delay_s := replay.delay_s / replay.speed) >= duration_s:
            raise BadInput(
                f"The trace of '{replay.workload.name}' begins {clock(delay_s)} into a run of "
                f"{clock(duration_s)}. Remove the duration, or give the trace `delay: 0s` to play it at once."
            )
    if (total := request_count(scenario, duration_s)) > MAX_REQUESTS:
        raise BadInput(
            f"This run would make {total:,.0f} requests, and the limit is {MAX_REQUESTS:,}. "
            + (for_long_traces(scenario) or "Lower the rates or the duration.")
        )
    return total


def request_count(scenario: Scenario, duration_s: float) -> float:
    loads = (on_its_own(scenario.workloads, workload) for workload in scenario.workloads)
    open_loop = [workload for workload in loads if not workload.concurrency]
    return sum(mean_rate(workload, duration_s) for workload in open_loop) * (duration_s + scenario.warmup)


def for_long_traces(scenario: Scenario) -> str | None:
    """The way on from a run that is too large, if it has traces."""
    if not any(workload.arrivals.trace for workload in scenario.workloads):
        return None
    return (
        "`migload simulate --peak` and `migload compare --peak` judge layouts at the traces' peaks, from a "
        "profile. To play a part, give the traces a 'start' and a 'length'."
    )


def arrival_times(
    workload: Workload, *, seed: int, warmup_s: float, duration_s: float, worker: int = 0, workers: int = 1
) -> NDArray[np.int64]:
    """What a worker of a live run schedules, in nanoseconds from the start of the warm-up."""
    _require_open_loop(workload)
    end_ns = round((warmup_s + duration_s) * NS_PER_S)
    pacer = Pacer(arrival_plan(workload, seed), warmup_s, worker, workers, batch=16_384)
    batches = [pacer.take()]
    while batches[-1][-1] < end_ns:
        batches.append(pacer.take())
    times = np.concatenate(batches)
    return times[: np.searchsorted(times, end_ns)]


def _require_open_loop(workload: Workload) -> None:
    if workload.concurrency:
        raise BadInput(
            f"'{workload.name}' is a closed loop, with no rate. Replace 'concurrency' with a 'rate'."
        )


def _shape_length_s(workload: Workload) -> float:
    if workload.arrivals.trace:
        replay = Replay(workload)
        # A window leaves out its end, so one more microsecond takes in the last row of a log.
        return replay.length_s + 1e-6 * replay.is_log
    return sum(stage.duration for stage in workload.arrivals.stages)


def _stages(stages: tuple[Stage, ...]) -> dict[str, Any]:
    spans: list[float] = []
    rates: list[float] = []
    before = 0.0
    for stage in stages:
        pieces = _PIECES if stage.ramp else 1
        start = before if stage.ramp else stage.rate
        spans += [stage.duration / pieces] * pieces
        rates += [start + (stage.rate - start) * (piece + 0.5) / pieces for piece in range(pieces)]
        before = stage.rate
    first = stages[0]
    warmup_rps = first.rate / 10 if first.ramp else first.rate
    return _pieces(np.array(spans), np.array(rates)) | {"warmup_rps": warmup_rps, "tail_rps": before}


def _day(daily: Daily, rate: float) -> dict[str, Any]:
    swing = (1 - daily.trough) / (1 + daily.trough)
    rates = rate * (1 - swing * np.cos(2 * np.pi * (np.arange(_PIECES) + 0.5) / _PIECES))
    spans_s = np.full(_PIECES, daily.period / _PIECES)
    return _pieces(spans_s, rates) | {"warmup_rps": float(rates[0]), "cyclic": True}


def _pieces(spans_s: NDArray[np.float64], rates: NDArray[np.float64]) -> dict[str, Any]:
    times_s, counts = np.cumsum(spans_s).tolist(), np.cumsum(spans_s * rates).tolist()
    return {"times_s": [0.0, *times_s], "counts": [0.0, *counts]}
