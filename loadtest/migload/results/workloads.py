"""One workload's part of a summary, and the warnings about it."""

import itertools
import math

import numpy as np

from migload.common.units import NS_PER_MS
from migload.common.wording import number, plural
from migload.load.outcomes import STATUS_NAMES
from migload.results.chains import WorkloadRecords
from migload.results.confidence import assess, percentile_intervals
from migload.results.figures import percentiles
from migload.results.filling import fill_s
from migload.results.manifest import Manifest
from migload.results.records import OTHER_ERRORS, Records
from migload.results.summary import ChainResult, Figures, ModelStats, StageResult, TimeSplit, WorkloadResult
from migload.results.trends import queue_growing, still_cold_s
from migload.results.verdict import Judgement, advice, observed_ms
from migload.scenario.chains import levels_of, with_load
from migload.scenario.slo import END_TO_END_TTFT, LATENCY, METRICS, REQUEST_METRICS, Slo
from migload.scenario.workload import Workload

_PERCENTILES = (50, 90, 95, 99)
_MOST_MESSAGES = 20
# Latency rises by this much a second where the load is this much over what a server can take.
_LEAST_OVERLOAD = 0.01


def workload_result(
    steps: list[Workload],
    played: WorkloadRecords,
    judgement: Judgement,
    manifest: Manifest,
    duration_s: float,
    stats: list[ModelStats],
) -> WorkloadResult:
    """Of the last of `steps`, from its measured records, and its model's `stats` on each of its servers."""
    workload, records = with_load(steps, steps[-1]), played.own
    headline = str(workload.headline) if workload.headline else None
    # Stages raise the load on purpose, and a closed loop's queue cannot grow.
    steady = not workload.concurrency and not workload.arrivals.stages
    growing = steady and queue_growing(played.judged(workload.slo))
    partial = judgement.verdict == "met" and not manifest.complete
    result = WorkloadResult(
        **dict(figures_of(workload, played, duration_s)),
        model=workload.model,
        verdict="invalid" if partial else judgement.verdict,
        conclusive=judgement.conclusive and not partial and not (growing and judgement.verdict == "met"),
        reasons=judgement.reasons,
        more_s=None if judgement.more_s == math.inf else judgement.more_s,
        closed_loop=bool(workload.concurrency),
        bounds=judgement.bounds,
        max_errors=judgement.max_errors,
        attainment_interval=next((b.interval for b in judgement.bounds if b.label == headline), None),
        latency_interval_ms=_intervals_ms(records),
        errors=_errors(records),
        queue_growing=growing,
        mean_batch=_pooled(stats, "mean_batch", "executions"),
        time_split=_time_split(records, stats),
        stages=_stages(workload, played, manifest.warmup_s, manifest.warmup_s + duration_s),
    )
    # A trace's traffic may rise and fall again.
    may_pass = result.verdict == "met" and not workload.arrivals.trace
    if growing and may_pass and _falls_behind(played.judged(workload.slo)):
        result.verdict, result.unsustained, result.more_s = "invalid", True, None
        result.reasons.append(
            "The bounds held only because the run ended: its queue kept growing. Lower the rate, or run "
            "longer to see if it levels off."
        )
    if predicted := manifest.predicted_ranges.get(workload.name):
        result.latency_range_ms, result.range_origin = predicted.latency_ms, predicted.origin
        result.ttft_range_ms, result.tpot_range_ms = predicted.ttft_ms, predicted.tpot_ms
        if not predicted.one_verdict:
            result.conclusive, result.doubt = False, "speed"
    for metric in REQUEST_METRICS:
        applies = METRICS[metric].tokens in (None, workload.streams_tokens)
        if applies and (values_ns := records.observed_ns(metric)) is not None:
            setattr(result, f"{metric}_ms", percentiles(values_ns))
    if workload.after:
        chains = played.chains
        result = result.model_copy(update=played.end_to_end(workload))
        result.chain = ChainResult(
            steps=[step.name for step in steps],
            levels=levels_of(steps) if any(step.after[1:] for step in steps) else None,
            started=len(chains),
            failed=int(np.count_nonzero(~chains.ok)),
            interval_ms=_intervals_ms(chains),
            range_ms=predicted.end_to_end_ms if predicted else None,
            ttft_interval_ms=_intervals_ms(chains, END_TO_END_TTFT) if result.end_to_end_ttft_ms else {},
            ttft_range_ms=predicted.end_to_end_ttft_ms if predicted else None,
        )
    if (slo := workload.slo) and slo.bounds[1:] and result.attainment_interval:
        good = played.good_chains(slo) if slo.end_to_end else played.good(slo)
        result.attainment_interval = assess(
            good, slo.least_target, looks=manifest.looks, sessions=played.judged(slo).session
        ).interval
    return result


def doubt_start(
    result: WorkloadResult, played: WorkloadRecords, slo: Slo | None, start_s: float, end_s: float
) -> None:
    """For a measured time that began before the servers were ready for it. `played` include the warm-up."""
    if result.verdict == "invalid":
        return
    if more_s := still_cold_s(played.own, start_s, end_s):
        warm = played.between(start_s + more_s, end_s)
        if warm.judge(slo, end_s - start_s - more_s).verdict != "missed":
            result.verdict, result.conclusive = "invalid", False
            result.reasons.append(
                "The server was slow from its first request until well into the measured time, so the "
                f"figures are partly those of its start. Set 'warmup' to {math.ceil(start_s + more_s)}s."
            )
    elif result.verdict == "met" and not start_s and (short_s := 2 * fill_s(played.own, end_s) - end_s) > 0:
        # With no warm-up, it has met the SLO mostly while it was still filling.
        result.conclusive, result.doubt, result.more_s = False, "filling", max(short_s, result.more_s or 0)


def figures_of(workload: Workload, played: WorkloadRecords, duration_s: float) -> Figures:
    records, counted = played.own, len(played.judged(workload.slo)) if workload.bounds else 0
    ok, hits = int(records.ok.sum()), int(played.good(workload.slo).sum())
    per_second = 1 / duration_s if duration_s > 0 else 0.0
    return Figures(
        scheduled=len(records),
        ok=ok,
        good=hits,
        offered_rps=len(records) * per_second,
        ok_rps=ok * per_second,
        goodput_rps=hits * per_second,
        attainment=hits / counted if counted else None,
        latency_ms=percentiles(records.values_ns()[records.ok]),
        bounded_ms={bound.name: observed_ms(played.under(bound), bound) for bound in workload.bounds},
        statuses={
            name: int(np.count_nonzero(records.status == code)) for code, name in enumerate(STATUS_NAMES)
        },
    )


def workload_warnings(workload: Workload, records: Records, result: WorkloadResult) -> list[str]:
    name = f"'{workload.name}'"
    warnings = []
    if result.closed_loop and not workload.after:
        warnings.append(
            f"{name} is a closed loop: a slow server lowers its load, so its latency looks better than it "
            "would under real traffic. To test an SLO, replace its 'concurrency' with a 'rate'."
        )
    if result.queue_growing and not result.unsustained:
        warnings.append(
            f"The latency of {name} kept rising, so a longer run would look worse. Lower the rate."
        )
    if result.verdict == "none" and result.ok < result.scheduled:
        warnings.append(
            f"{result.scheduled - result.ok:,} requests of {name} failed. Add an 'slo' to make that count."
        )
    if records.resends is not None and (resent := int(np.count_nonzero(records.resends > 0))):
        warnings.append(
            f"{plural(resent, 'request')} of {name} met a connection that the server was closing, and went "
            "again on a new one. The latency includes both tries."
        )
    noticeable_ms = max(2.0, min((bound.limit_s * 100 for bound in workload.bounds), default=0))
    own_ms = percentiles(records.late_ns[records.ok]).p99 or 0
    shortest = result.ttft_ms or result.latency_ms
    if result.verdict != "invalid" and own_ms > max(noticeable_ms, (shortest.p99 or 0) / 10):
        warnings.append(
            f"The generator's own lateness adds up to {number(own_ms, 'ms')} to the P99 of {name}. "
            + advice(records)
        )
    return warnings


def _falls_behind(records: Records) -> bool:
    """Whether the latency doubled from the first quarter to the last, at the pace of a real overload."""
    ok = records.take(records.ok)
    if (quarter := len(ok) // 4) == 0:
        return False
    (first_ns, last_ns), (from_ns, to_ns) = (
        (np.median(values[:quarter]), np.median(values[-quarter:]))
        for values in (ok.values_ns(), ok.started_ns)
    )
    return bool(last_ns - first_ns > max(first_ns, _LEAST_OVERLOAD * (to_ns - from_ns)))


def _intervals_ms(records: Records, metric: str = LATENCY) -> dict[str, tuple[float | None, float | None]]:
    sessions = None if records.session is None else records.session[records.ok]
    values_ms = records.values_ns(metric)[records.ok] / NS_PER_MS
    intervals = percentile_intervals(values_ms, _PERCENTILES, sessions)
    return {f"p{p}": interval for p, interval in zip(_PERCENTILES, intervals, strict=True)}


def _errors(records: Records) -> dict[str, int]:
    """The counts add up to the failed requests."""
    counts = np.bincount(records.error[~records.ok])
    frequent = (index for index in np.argsort(-counts, kind="stable") if counts[index])
    named = (index for index in frequent if records.errors[index] not in ("", OTHER_ERRORS))
    errors = {records.errors[index]: int(counts[index]) for index in itertools.islice(named, _MOST_MESSAGES)}
    rest = int(counts.sum()) - sum(errors.values())
    return errors | ({OTHER_ERRORS: rest} if rest else {})


def _pooled(stats: list[ModelStats], mean: str, weight: str = "requests") -> float | None:
    total = sum(getattr(entry, weight) for entry in stats)
    return sum((getattr(e, mean) or 0) * getattr(e, weight) for e in stats) / total if total else None


def _time_split(records: Records, stats: list[ModelStats]) -> TimeSplit | None:
    if not records.ok.any():
        return None
    split = TimeSplit(client_ms=float(records.late_ns.mean(where=records.ok)) / NS_PER_MS)
    split.queue_ms, split.compute_ms = _pooled(stats, "queue_ms"), _pooled(stats, "compute_ms")
    if split.queue_ms is not None and split.compute_ms is not None:
        mean_ms = float(records.values_ns().mean(where=records.ok)) / NS_PER_MS
        split.network_ms = max(0.0, mean_ms - split.client_ms - split.queue_ms - split.compute_ms)
    return split


def _stages(workload: Workload, played: WorkloadRecords, first_s: float, last_s: float) -> list[StageResult]:
    stages = workload.arrivals.stages
    edges_s = itertools.accumulate((stage.duration for stage in stages), initial=first_s)
    results = []
    for place, (stage, (start_s, end_s)) in enumerate(
        zip(stages, itertools.pairwise(edges_s), strict=True), 1
    ):
        if start_s >= last_s:
            break
        end_s = last_s if place == len(stages) else min(end_s, last_s)
        part = played.between(start_s, end_s)
        results.append(
            StageResult(
                **dict(figures_of(workload, part, end_s - start_s)),
                name=stage.name or f"stage {place}",
                start_s=start_s,
                end_s=end_s,
                verdict=part.judge(workload.slo, end_s - start_s).verdict if len(part.chains) else "none",
            )
        )
    return results
