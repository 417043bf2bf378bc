"""What changed between two runs, beyond noise.

A change counts when the two runs' intervals do not overlap, and it is larger than a tolerance too. An
interval only covers the luck within a run; the tolerance stands for what a host does between runs.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from migload.common.errors import BadInput
from migload.common.units import NS_PER_MS
from migload.common.wording import number
from migload.results.confidence import assess, percentile_intervals
from migload.results.figures import nearest_rank_ms
from migload.results.folder import Run
from migload.results.summary import WorkloadResult
from migload.scenario.slo import METRICS, Bound, figure_name
from migload.scenario.workload import Workload
from migload.studies.diff.document import Change, Diff, slo_change, stale_profile
from migload.studies.diff.sides import Fact, Side, diff_of

_LEVELS = (50, 90, 95, 99)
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
    sides = _side(before), _side(after)
    return diff_of("run", *sides, tolerance, changes, _obstacles(before, after), _notes(before, after))


def _side(run: Run) -> Side:
    manifest, layout = run.manifest, run.scenario.layouts.get(run.manifest.layout or "")
    side = Side(run.folder, run.summary.origin, manifest.command, run.scenario, [manifest.layout or ""])
    side.add_scenario(run.scenario)
    side.add_traces(manifest.traffic)
    if layout:
        side.add_layout(layout)
    side.add_servers(manifest.endpoints)
    side.add_machine(manifest)
    if manifest.users:
        side.recorded[Fact("traffic", "users")] = str(manifest.users)
    if any(step.scale != 1 for step in manifest.loads):
        steps = (f"{step.scale:.4g} times from {step.at_s:.0f} s" for step in manifest.loads)
        side.given[Fact("traffic", "Rate Scale")] = ", ".join(steps)
    side.given[Fact("settings", "workers")] = str(manifest.workers)
    for model, hashes in manifest.model_hashes.items():
        side.add_hashes(Fact("models", f"{model} files"), hashes)
    return side


def _latencies(name: str, before: Run, after: Run, tolerance: float) -> Iterator[Change]:
    bounds = (*_workload(before, name).bounds, *_workload(after, name).bounds)
    old_times, new_times = _times(before, name, bounds), _times(after, name, bounds)
    for (metric, level), old in old_times.items():
        if new := new_times.get((metric, level)):
            least_ms = max(tolerance * old.value, _LEAST_MS)
            if METRICS[metric].from_schedule:
                # The generator's own lateness is in the latency, and a change in that is not the server's.
                near = f"p{min(_LEVELS, key=lambda usual: abs(usual - level))}"
                lags_ms = [getattr(run.summary.generator.send_lag_ms, near) or 0 for run in (before, after)]
                least_ms += abs(lags_ms[1] - lags_ms[0])
            scope = "" if METRICS[metric].bare else f"{metric}_"
            change = _change(name, f"{scope}p{level:.10g}_ms", old, new, least_ms)
            if any((bound.metric, bound.percentile) == (metric, level) for bound in bounds):
                change.bound = figure_name(metric, level)
            yield change


def _times(run: Run, name: str, bounds: Sequence[Bound]) -> dict[tuple[str, float], _Estimate]:
    """By metric and percentile: the usual ones, and those of `bounds`."""
    result, records = run.summary.workloads[name], run.measured(name)
    times = {}
    for metric in (metric for metric, facts in METRICS.items() if not facts.of_chain):
        values_ns = records.observed_ns(metric) if getattr(result, f"{metric}_ms") else None
        if values_ns is not None and len(values_ns):
            levels = sorted({*_LEVELS, *(bound.percentile for bound in bounds if bound.metric == metric)})
            sessions = None if records.session is None else records.session[records.observed(metric)]
            figures_ms = nearest_rank_ms(np.sort(values_ns), [level / 100 for level in levels])
            ranges = percentile_intervals(values_ns / NS_PER_MS, levels, sessions)
            for level, figure_ms, ends in zip(levels, figures_ms, ranges, strict=True):
                times[metric, level] = _Estimate(figure_ms, *ends)
    for (metric, own), level in itertools.product(result.end_to_end().items(), _LEVELS):
        if (ms := getattr(own.figures, f"p{level}")) is not None:
            times[metric, level] = _Estimate(ms, *own.interval_ms.get(f"p{level}", _OPEN))
    return times


def _shares(name: str, before: Run, after: Run, tolerance: float) -> Iterator[Change]:
    old, new = before.summary.workloads[name], after.summary.workloads[name]
    if not (old.scheduled and new.scheduled):
        return
    later = {bound.label: bound for bound in new.bounds}
    for was in old.bounds:
        if (now := later.get(was.label)) and was.attainment is not None and now.attainment is not None:
            first, second = (_Estimate(b.attainment or 0, *(b.interval or _OPEN)) for b in (was, now))
            least = max(tolerance * (1 - was.attainment), _LEAST_SHARE)
            change = _change(name, "attainment", first, second, least, more_is_better=True)
            change.bound = was.name
            change.conclusive |= now.met and now.conclusive
            yield change
    judged = "invalid" not in (old.verdict, new.verdict)
    if judged and (slo := _workload(before, name).slo) and slo == _workload(after, name).slo:
        sure = old.conclusive and new.conclusive
        yield slo_change(old.verdict == "met", new.verdict == "met", sure=sure, workload=name)
    if old.ok < old.scheduled or new.ok < new.scheduled:
        first, second = _failed(before, name), _failed(after, name)
        yield _change(name, "failed_share", first, second, max(tolerance * first.value, _LEAST_SHARE))
    if old.closed_loop and new.closed_loop:
        for metric in ("ok_rps", "output_tokens_per_s"):
            if (rates := (getattr(old, metric), getattr(new, metric)))[0] and rates[1] is not None:
                first, second = map(_throughput, (old, new), rates)
                yield _change(name, metric, first, second, tolerance * first.value, more_is_better=True)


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


def _throughput(result: WorkloadResult, rate: float) -> _Estimate:
    """In a closed loop the rate is the latency turned over, so it is as sure as that is."""
    middle_ms, ends_ms = result.latency_ms.p50 or 0, result.latency_interval_ms.get("p50", _OPEN)
    return _Estimate(rate, *(rate * middle_ms / ms if ms else None for ms in ends_ms[::-1]))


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
            continue
        if _other_load(_workload(before, name), _workload(after, name), old, new):
            rates = f"{number(old.offered_rps, '/s')} and then {number(new.offered_rps, '/s')}"
            yield f"The traffic differs: '{name}' was offered {rates}. Run both at one load."
        elif after.summary.origin.kind == "simulated" and new.latency_ms == old.latency_ms:
            hashes = (run.manifest.model_hashes.get(new.model, ()) for run in (before, after))
            yield from stale_profile(new.model, *hashes)


def _notes(before: Run, after: Run) -> Iterator[str]:
    for name in before.summary.workloads:
        if name in after.summary.workloads and _workload(before, name).slo != _workload(after, name).slo:
            yield f"'{name}' has another SLO in each run, so only the bounds that both have are compared."
    backends = [{server.backend for server in run.manifest.endpoints} - {None} for run in (before, after)]
    if all(backends) and backends[0] != backends[1]:
        yield "The runs used different ONNX Runtime backends, which differ in speed."


def _other_load(was: Workload, now: Workload, old: WorkloadResult, new: WorkloadResult) -> bool:
    """Where the scenarios do not tell. The rate of a closed loop, or of a later step, follows the servers."""
    if now.after or any(each.concurrency or each.rate for each in (was, now)):
        return False
    luck = 3 * (1 / max(old.scheduled, 1) + 1 / max(new.scheduled, 1)) ** 0.5
    return abs(new.offered_rps - old.offered_rps) > max(0.05, luck) * old.offered_rps
