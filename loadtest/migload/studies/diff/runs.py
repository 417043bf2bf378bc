"""What changed between two runs, beyond noise.

A change counts when the two runs' intervals do not overlap, and it is larger than a tolerance too. An
interval only covers the luck within a run; the tolerance stands for what a host does between runs.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from migload.common.errors import BadInput
from migload.common.units import NS_PER_MS
from migload.common.wording import number
from migload.results.confidence import assess, percentile_intervals
from migload.results.folder import Run
from migload.results.summary import WorkloadResult
from migload.scenario.slo import REQUEST_METRICS
from migload.scenario.workload import Workload
from migload.studies.diff.document import Change, Diff, stale_profile

_LEVELS = ("p50", "p90", "p95", "p99")
# A share of requests that is smaller than this has not changed.
_LEAST_SHARE = 0.001
_LEAST_MS = 0.25
_OPEN = (None, None)
_POWER_BATCHES = 5
# Student's t for 95% with that many batches.
_POWER_T = 2.776


class _Estimate(NamedTuple):
    """A figure and its 95% range. An end that is not known is None."""

    value: float
    low: float | None
    high: float | None

    def doubts(self) -> tuple[float, float]:
        """How far the range reaches down, and up."""
        down = math.inf if self.low is None else self.value - self.low
        return down, math.inf if self.high is None else self.high - self.value


def diff_runs(before: Run, after: Run, tolerance: float) -> Diff:
    if not before.summary.workloads.keys() & after.summary.workloads.keys():
        raise BadInput(
            f"{before.folder} and {after.folder} share no workload. Give two runs of one scenario."
        )
    changes: list[Change] = []
    for name in before.summary.workloads:
        if name in after.summary.workloads:
            changes += _latencies(name, before, after, tolerance)
            changes += _shares(name, before, after, tolerance)
    changes += _energy(before, after, tolerance)
    obstacles = list(_obstacles(before, after))
    return Diff(
        before=str(before.folder),
        after=str(after.folder),
        before_origin=before.summary.origin,
        after_origin=after.summary.origin,
        trusted=not obstacles,
        changes=changes,
        warnings=[*obstacles, *_notes(before, after)],
    )


def _latencies(name: str, before: Run, after: Run, tolerance: float) -> Iterator[Change]:
    old_times, new_times = _times(before, name), _times(after, name)
    for scope, level in itertools.product([scope for scope in old_times if scope in new_times], _LEVELS):
        old, new = old_times[scope][level], new_times[scope][level]
        if old and new:
            least_ms = max(tolerance * old.value, _LEAST_MS)
            if scope not in ("tpot_", "gap_"):
                # The generator's own lateness is in the latency, and a change in that is not the server's.
                lags_ms = [getattr(run.summary.generator.send_lag_ms, level) or 0 for run in (before, after)]
                least_ms += abs(lags_ms[1] - lags_ms[0])
            yield _change(name, f"{scope}{level}_ms", old, new, least_ms)


def _times(run: Run, name: str) -> dict[str, dict[str, _Estimate | None]]:
    """By the start of the metric's name, then by level."""
    result = run.summary.workloads[name]
    times = {"": (result.latency_ms, result.latency_interval_ms)}
    times |= {f"{metric}_": (own.figures, own.interval_ms) for metric, own in result.end_to_end().items()}
    for metric in REQUEST_METRICS:
        figures = getattr(result, f"{metric}_ms")
        if figures and (values_ns := run.measured(name).observed_ns(metric)) is not None:
            ranges = percentile_intervals(values_ns / NS_PER_MS, [float(level[1:]) for level in _LEVELS])
            times[f"{metric}_"] = figures, dict(zip(_LEVELS, ranges, strict=True))
    return {
        scope: {
            level: None if (ms := getattr(figures, level)) is None else _Estimate(ms, *ends.get(level, _OPEN))
            for level in _LEVELS
        }
        for scope, (figures, ends) in times.items()
    }


def _shares(name: str, before: Run, after: Run, tolerance: float) -> Iterator[Change]:
    old, new = before.summary.workloads[name], after.summary.workloads[name]
    if not (old.scheduled and new.scheduled):
        return
    same_slo = _workload(before, name).headline == _workload(after, name).headline
    if same_slo and old.attainment is not None and new.attainment is not None:
        first, second = (_Estimate(r.attainment or 0, *(r.attainment_interval or _OPEN)) for r in (old, new))
        least = max(tolerance * (1 - old.attainment), _LEAST_SHARE)
        change = _change(name, "attainment", first, second, least, more_is_better=True)
        sure = old.conclusive and new.conclusive
        if (old.verdict, new.verdict) == ("met", "missed"):
            change.outcome = "worse" if sure else change.outcome
            change.conclusive = change.outcome == "worse"
        else:
            change.conclusive |= new.verdict == "met" and new.conclusive
        yield change
    if old.ok < old.scheduled or new.ok < new.scheduled:
        first, second = _failed(before, name), _failed(after, name)
        yield _change(name, "failed_share", first, second, max(tolerance * first.value, _LEAST_SHARE))
    if old.closed_loop and new.closed_loop:
        first, second = _throughput(old), _throughput(new)
        yield _change(name, "ok_rps", first, second, tolerance * old.ok_rps, more_is_better=True)


def _energy(before: Run, after: Run, tolerance: float) -> Iterator[Change]:
    for metric in ("j_per_good_request", "j_per_output_token"):
        old, new = (run.summary.power and getattr(run.summary.power, metric) for run in (before, after))
        if old and new:
            yield _change(None, metric, _joules(before, old), _joules(after, new), tolerance * old)


def _change(
    workload: str | None,
    metric: str,
    old: _Estimate,
    new: _Estimate,
    least: float,
    *,
    more_is_better: bool = False,
) -> Change:
    """`least` is the smallest change that counts."""
    sign = -1 if more_is_better else 1
    (old_gain, old_harm), (new_gain, new_harm) = old.doubts()[::sign], new.doubts()[::sign]
    harm, detectable = sign * (new.value - old.value), max(least, old_harm + new_gain)
    change = Change(workload=workload, metric=metric, before=old.value, after=new.value, outcome="noise")
    change.detectable = detectable if math.isfinite(detectable) else None
    if harm > detectable:
        change.outcome = "worse"
    elif -harm > max(least, old_gain + new_harm):
        change.outcome = "better"
    else:
        change.conclusive = harm + math.hypot(old_gain, new_harm) <= least
    return change


def _failed(run: Run, name: str) -> _Estimate:
    failed = ~run.measured(name).ok
    return _Estimate(float(failed.mean()), *(assess(failed, 0.5).interval or _OPEN))


def _throughput(result: WorkloadResult) -> _Estimate:
    """In a closed loop the rate is the latency turned over, so it is as sure as that is."""
    middle_ms, ends_ms = result.latency_ms.p50 or 0, result.latency_interval_ms.get("p50", _OPEN)
    return _Estimate(result.ok_rps, *(result.ok_rps * middle_ms / ms if ms else None for ms in ends_ms[::-1]))


def _joules(run: Run, joules: float) -> _Estimate:
    """From batch means of the power, and the luck in the count of requests."""
    steps = np.array(list(run.timeline.power_w.values()), float).sum(axis=0)
    measured = np.array(run.timeline.time_s) >= run.summary.warmup_s
    watts = steps[measured & np.isfinite(steps)] if steps.ndim else np.empty(0)
    if len(watts) < _POWER_BATCHES:
        return _Estimate(joules, None, None)
    means = np.array([batch.mean() for batch in np.array_split(watts, _POWER_BATCHES)])
    good = max(1, run.summary.good)
    spread = _POWER_T * float(np.sqrt(means.var(ddof=1) / means.mean() ** 2 / _POWER_BATCHES + 1 / good))
    return _Estimate(joules, joules * (1 - spread), joules * (1 + spread))


def _workload(run: Run, name: str) -> Workload:
    return next(workload for workload in run.scenario.workloads if workload.name == name)


def _obstacles(before: Run, after: Run) -> Iterator[str]:
    """Why the two cannot be compared."""
    for run in (before, after):
        if not run.summary.complete or run.summary.verdict == "invalid":
            yield f"{run.folder} is {'invalid' if run.summary.complete else 'partial'}, so run it again."
    for name, old in before.summary.workloads.items():
        if not (new := after.summary.workloads.get(name)):
            yield f"'{name}' is only in {before.folder}. Make a baseline without it."
        elif _other_load(_workload(before, name), _workload(after, name), old, new):
            rates = f"{number(old.offered_rps, '/s')} and then {number(new.offered_rps, '/s')}"
            yield f"'{name}' was offered {rates}, which alone changes its latency. Run both at one load."
        elif after.summary.origin.kind == "simulated" and new.latency_ms == old.latency_ms:
            hashes = (run.manifest.model_hashes.get(new.model, ()) for run in (before, after))
            yield from stale_profile(new.model, *hashes)


def _notes(before: Run, after: Run) -> Iterator[str]:
    for name in after.summary.workloads:
        if name not in before.summary.workloads:
            yield f"'{name}' is only in {after.folder}, so it is left out."
        elif _workload(before, name).headline != _workload(after, name).headline:
            yield f"'{name}' has another SLO in each run, so its attainment is left out."
    backends = [{server.backend for server in run.manifest.endpoints} - {None} for run in (before, after)]
    if all(backends) and backends[0] != backends[1]:
        yield "The runs used different ONNX Runtime backends, which differ in speed."


def _other_load(was: Workload, now: Workload, old: WorkloadResult, new: WorkloadResult) -> bool:
    """The rate of a closed loop, or of a chain's later step, follows the servers."""
    if was.concurrency or now.concurrency or now.after:
        return (was.concurrency, was.share) != (now.concurrency, now.share)
    if was.rate and was.rate == now.rate:
        return False
    luck = 3 * (1 / max(old.scheduled, 1) + 1 / max(new.scheduled, 1)) ** 0.5
    return abs(new.offered_rps - old.offered_rps) > max(0.05, luck) * old.offered_rps
