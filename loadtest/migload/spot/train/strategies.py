"""The ways to run a training job on volatile workers, each with its cost, time and error bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from migload.common.errors import BadInput, did_you_mean
from migload.common.files import Document, Record
from migload.gpu.catalogue import type_name
from migload.profiles.rows import ProfileRow, read_profile
from migload.results.manifest import Origin
from migload.spot.train.bids import Bidding, Bids
from migload.spot.train.pools import MAX_WORKERS, ErrorModel, Preemptible, WorkerSchedule
from migload.spot.train.prices import PriceHistory

_SLACK = 1 + 1e-9


@dataclass(frozen=True)
class TrainingJob:
    workers: int
    iterations: int
    step_s: float
    deadline_s: float
    absence: float
    errors: ErrorModel | None = None
    """Without it, the target is the error bound of `workers` who are never interrupted."""


class Replayed(Record):
    deadline_missed: float
    """The share of the start times from which the job ended late."""
    mean_cost: float
    mean_time_s: float
    p95_time_s: float


class Strategy(Record):
    feasible: bool
    """Its expected time is within the deadline, and its error bound within the target."""
    reason: str | None = None
    """Why it is not feasible."""
    bid: float | None = None
    """None for preemptible workers, who do not bid."""
    workers: int | None = None
    """Those at `bid`; in a growing pool, those of the last iteration."""
    low_bid: float | None = None
    low_bid_workers: int = 0
    initial_workers: float | None = None
    growth: float | None = None
    iterations: int | None = None
    expected_cost: float | None = None
    expected_time_s: float | None = None
    error_bound: float | None = None
    replay: Replayed | None = None

    @property
    def dependable(self) -> bool:
        """A bid that is in time on average is often late from half of the start times."""
        return self.feasible and not (self.replay and self.replay.deadline_missed)


class SpotTraining(Document):
    origin: Origin = Field(default_factory=lambda: Origin(kind="simulated"))
    market: str
    history_s: float
    mean_price: float
    step_s: float
    deadline_s: float
    absence: float
    error_target: float | None
    cheapest: str | None = None
    """The name of the cheapest feasible strategy that is never late in the replays."""
    earliest_deadline_s: float | None = None
    """The soonest that any strategy meets the error target. None if none does."""
    no_interruptions: Strategy
    one_bid: Strategy
    two_bids: Strategy
    safe_bid: Strategy
    preemptible: Strategy
    growing_pool: Strategy
    warnings: list[str] = Field(default_factory=list)

    @property
    def strategies(self) -> dict[str, Strategy]:
        return {name: value for name, value in self if isinstance(value, Strategy)}


def plan_spot_training(history: PriceHistory, job: TrainingJob) -> SpotTraining:
    bidding = Bidding(history, job.iterations * job.step_s)
    workers = Preemptible(job.absence, job.step_s, history.mean)
    if job.errors:
        allowed = job.errors.allowed_inverse(job.iterations)
        steady = workers.steady(job.errors, job.deadline_s)
        growing = workers.growing(job.errors, job.deadline_s)
    else:
        allowed = 1 / job.workers
        steady = growing = workers.matching(job.workers, job.iterations)
    result = SpotTraining(
        market=history.market,
        history_s=history.length_s,
        mean_price=history.mean,
        step_s=job.step_s,
        deadline_s=job.deadline_s,
        absence=job.absence,
        error_target=job.errors.target if job.errors else None,
        no_interruptions=_by_bids(bidding, Bids(float(history.prices.max()), job.workers), job),
        one_bid=_by_bids(bidding, bidding.one_bid(job.workers, job.deadline_s), job),
        two_bids=_by_bids(bidding, bidding.two_bids(job.workers, job.deadline_s, allowed), job),
        safe_bid=_by_bids(bidding, bidding.safe_bid(job.workers, job.deadline_s), job),
        preemptible=_by_pool(workers, steady, job),
        growing_pool=_by_pool(workers, growing, job),
        warnings=[*history.warnings, *_warnings(history, job, allowed)],
    )
    costs = {name: each.expected_cost or 0 for name, each in result.strategies.items() if each.dependable}
    result.cheapest = min(costs, key=lambda name: float(f"{costs[name]:.9g}"), default=None)
    quickest = workers.steady(job.errors, 0) if job.errors else steady
    times_s = [bidding.work_s] if allowed * _SLACK >= 1 / job.workers else []
    result.earliest_deadline_s = min(
        times_s + ([workers.expected_time_s(quickest)] if quickest else []), default=None
    )
    return result


def profiled_step(path: Path, wanted: Mapping[str, str | int | None]) -> ProfileRow:
    """The one training row of a profile that has the `wanted` model, gpu_type, slice and batch."""
    rows = [row for row in read_profile(path) if row.task == "training" and row.status == "ok"]
    if not rows:
        raise BadInput(f"{path} has no training rows. Profile a training job, or give --step-time.")
    for key, value in wanted.items():
        flag = f"--{key.replace('_', '-')}"
        choices = sorted({str(getattr(row, key)) for row in rows})
        if value is None and len(choices) > 1:
            raise BadInput(f"{path} has training rows for {', '.join(choices[:25])}. Choose with {flag}.")
        text = type_name(str(value)) if key == "gpu_type" else str(value)
        matching = [name for name in choices if text.lower() in (name.lower(), name.split(".")[0])]
        if value is not None and len(matching) != 1:
            raise BadInput(f"{path} has no training row with {flag} {value}.{did_you_mean(text, choices)}")
        rows = [row for row in rows if value is None or str(getattr(row, key)) == matching[0]]
    rows = [row for row in rows if row.power_limit_w is None and row.clock_mhz is None] or rows
    if len(rows) > 1:
        raise BadInput(f"{len(rows)} rows of {path} fit, at different lengths or settings. Give --step-time.")
    return rows[0]


def _by_bids(bidding: Bidding, bids: Bids, job: TrainingJob) -> Strategy:
    replays = bidding.replay(bids)
    return _judged(
        job,
        bidding.expected_time_s(bids),
        job.errors.bound(job.iterations, bidding.mean_inverse_workers(bids)) if job.errors else None,
        bid=bids.high,
        workers=bids.workers,
        low_bid=bids.low if bids.extra else None,
        low_bid_workers=bids.extra,
        iterations=job.iterations,
        expected_cost=bidding.expected_cost(bids),
        replay=Replayed(
            deadline_missed=replays.missed_share(job.deadline_s),
            mean_cost=float(replays.costs.mean()),
            mean_time_s=float(replays.times_s.mean()),
            p95_time_s=float(np.quantile(replays.times_s, 0.95)),
        ),
    )


def _by_pool(workers: Preemptible, pool: WorkerSchedule | None, job: TrainingJob) -> Strategy:
    if pool is None:
        return Strategy(feasible=False, reason=f"needs over {MAX_WORKERS:,} workers")
    return _judged(
        job,
        workers.expected_time_s(pool),
        workers.bound(pool, job.errors) if job.errors else None,
        workers=pool.last,
        initial_workers=pool.first,
        growth=pool.growth,
        iterations=pool.iterations,
        expected_cost=workers.expected_cost(pool),
    )


def _judged(job: TrainingJob, time_s: float, bound: float | None, **figures: Any) -> Strategy:
    reason = "misses the deadline" if time_s > job.deadline_s * _SLACK else None
    if job.errors and bound is not None and bound > job.errors.target * _SLACK:
        reason = "misses the error target"
    return Strategy(feasible=not reason, reason=reason, expected_time_s=time_s, error_bound=bound, **figures)


def _warnings(history: PriceHistory, job: TrainingJob, allowed: float) -> list[str]:
    warnings = []
    if history.length_s < 3 * job.deadline_s:
        warnings.append(
            "The price history is under three times as long as the deadline, so its replays overlap and go "
            "round it again. Give a longer one."
        )
    if job.errors and allowed * _SLACK < 1 / job.workers:
        iterations = job.errors.iterations_needed(1 / job.workers)
        fixes = [f"--workers {math.ceil(1 / allowed)}"] if allowed > 0 else []
        fixes += [f"--iterations {iterations}"] if iterations else []
        warnings.append(
            f"No bid takes {job.workers} workers to the error target in {job.iterations:,} iterations. "
            f"Give {' or '.join(fixes) or 'more of both'}."
        )
    return warnings
