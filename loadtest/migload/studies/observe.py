"""From a trial's measured records to what the search needs. Pure."""

import math
from collections.abc import Sequence

import numpy as np

from migload.common.arrays import Floats
from migload.common.units import NS_PER_MS, NS_PER_S
from migload.load.outcomes import Status
from migload.results.chains import WorkloadRecords
from migload.results.confidence import design_effect, near_misses
from migload.results.records import Mask, Records, Times
from migload.results.tokens import answer_s
from migload.results.trends import queue_growing
from migload.scenario.arrivals import Arrivals
from migload.scenario.chains import longest_way, steps_to
from migload.scenario.slo import FIRST_RESPONSE, LATENCY, Slo
from migload.scenario.workload import Workload
from migload.studies.backlog import overload, throughput
from migload.studies.service import service
from migload.studies.trial import BoundCheck, Observation, Pace, ServiceTimes, inner_share

# By Little's law, the mean number of requests in flight below which they hardly ever queue.
_IDLE_IN_FLIGHT = 0.15
_FEWEST, _FEWEST_IDLE = 20, 10
# On a server that is never idle, a pace is taken from this share of the requests, in each of some parts.
_PACE_SHARE, _PACE_PARTS = 0.05, 4


def observe(
    workloads: Sequence[Workload],
    records: Records,
    servers: Sequence[str],
    *,
    scale: float,
    duration_s: float,
    cost_s: float,
    steady: bool = True,
) -> Observation:
    """`steady` says that the rate was constant, so that a growing queue means overload."""
    checks: list[BoundCheck] = []
    shares: list[float] = []
    services: dict[str, ServiceTimes] = {}
    for index, workload in enumerate(workloads):
        played = WorkloadRecords.of(records, workloads, index)
        own = _checks(workload.name, workload.slo, played, servers) if workload.slo else []
        if workload.slo and workload.slo.end_to_end:
            metrics = {str(bound): bound.metric for bound in workload.slo.end_to_end}
            for check in own:
                if check.label not in map(str, workload.slo.of_step):
                    metric = metrics.get(check.label, LATENCY)
                    check.step, check.server = _slowest_step(records, workloads, workload, metric, servers)
        checks += own
        if own and (rps := _poisson_rps(workload)) and (found := service(played.own, rps)):
            services[workload.name] = found
        if steady and queue_growing(played.own):
            shares.append(_served_share(played.own))
    served_share = min(shares) if shares else overload(workloads, records, duration_s, steady=steady)
    growing = [
        workload.name
        for index, workload in enumerate(workloads if served_share else ())
        if served_alone(workloads, records.take(records.workload == index), duration_s, steady=steady)
    ]
    answered = throughput(workloads, records, duration_s, steady=steady)
    in_flight = records.values_ns()[records.ok].sum() / NS_PER_S / max(duration_s, 1e-9)
    return Observation(
        scale=scale,
        duration_s=duration_s,
        cost_s=cost_s,
        checks=checks,
        served_share=served_share,
        growing=growing,
        answered_rps=answered.rps,
        full=answered.full,
        idle=bool(len(records) and records.ok.all() and in_flight < _IDLE_IN_FLIGHT),
        answer_s=answer_s(records),
        paces={} if served_share else _paces(workloads, records),
        services=services,
    )


def served_alone(
    workloads: Sequence[Workload], own: Records, duration_s: float, *, steady: bool
) -> float | None:
    """An observation's `served_share`, for the records of one workload."""
    if steady and queue_growing(own):
        return _served_share(own)
    return overload(workloads, own, duration_s, steady=steady)


def shortest_s(workloads: Sequence[Workload]) -> float:
    """The least that a trial may last: in five times the bound, 20% of overload shows as a miss."""
    return max(2.0, 5 * longest_bound_s(workloads))


def longest_bound_s(workloads: Sequence[Workload]) -> float:
    """The steps of a chain add up, unless an end-to-end bound covers them."""

    def longest_s(steps: Sequence[Workload]) -> float:
        if (slo := steps[-1].slo) and slo.end_to_end:
            return slo.loosest_s
        return longest_way(steps, {step.name: step.slo.loosest_s if step.slo else 0.0 for step in steps})

    return max((longest_s(steps_to(workloads, workload)) for workload in workloads), default=0.0)


def lost_cause(workloads: Sequence[Workload], settled: Records, share_done: float, waiting_s: float) -> bool:
    """Whether a trial would fail by far even if the rest of it went perfectly.

    `settled` are the requests before the oldest open one, which has waited for `waiting_s`.
    """
    # No bound says how long a stream of tokens may flow, so it takes answers that have ended to know.
    flowing_s = answer_s(settled) or (math.inf if any(w.streams_tokens for w in workloads) else 0)
    if waiting_s > max(2.0, 5 * longest_bound_s(workloads), 5 * flowing_s):
        return True
    for index, workload in enumerate(workloads):
        if workload.slo:
            played = WorkloadRecords.of(settled, workloads, index)
            tests = [(played.within(bound), 1 - bound.target) for bound in workload.slo.bounds]
            for hits, allowed in [*tests, (played.judged(workload.slo).ok, workload.slo.max_errors)]:
                too_many = min(5 * allowed, (1 + allowed) / 2) * len(hits) / max(share_done, 1e-9)
                if len(hits) - np.count_nonzero(hits) > max(too_many, _FEWEST):
                    return True
    return False


def generator_gave_out(workloads: Sequence[Workload], records: Records) -> bool:
    """Of a run that was judged invalid. At the boundary any lateness tips a verdict, and that is not it."""
    if not len(records):
        return False
    # A time per token spreads any lateness over a whole answer.
    tightest_s = min((b.limit_s for w in workloads for b in w.bounds if not b.facts.per_token), default=1.0)
    late = records.late_ns > min(tightest_s, 1.0) / 4 * NS_PER_S
    impatient = records.timed_out_within(longest_bound_s(workloads))
    return bool(np.mean(late | impatient | (records.status == Status.DROPPED)) > 0.005)


def _poisson_rps(workload: Workload) -> float | None:
    plain = workload.arrivals == Arrivals() and not (workload.after or workload.streams_tokens)
    return workload.rate if plain else None


def _checks(name: str, slo: Slo, played: WorkloadRecords, servers: Sequence[str]) -> list[BoundCheck]:
    def check(label: str, records: Records, hits: Mask, allowed: float, values_ns: Times) -> BoundCheck:
        misses = len(hits) - int(np.count_nonzero(hits))
        server = _worst_server(records, hits, values_ns, servers)
        return BoundCheck(
            workload=name, label=label, allowed=allowed, requests=len(hits), misses=misses, server=server
        )

    records = played.judged(slo)
    errors = check(slo.errors_label, records, records.ok, slo.max_errors, records.values_ns())
    errors.design_effect = design_effect(~records.ok, records.session)
    checks = []
    for bound in slo.bounds:
        records = played.under(bound)
        hits, values_ns = records.within(bound), records.values_ns(bound.metric)
        limit_ns = bound.limit_s * NS_PER_S
        checks.append(check(str(bound), records, hits, round(1 - bound.target, 12), values_ns))
        if bound.facts.bare:
            checks[-1].limit_ms = limit_ns / NS_PER_MS
        if len(records):
            ranked = np.where(records.ok, values_ns, np.inf)
            levels = [bound.target / 2, 1 - inner_share(1 - bound.target), bound.target]
            body_ns, inner_ns, tail_ns = np.quantile(ranked, levels, method="inverted_cdf")
            if np.isfinite(tail_ns):
                checks[-1].strain = float(tail_ns / limit_ns)
                checks[-1].inner_strain = float(inner_ns / limit_ns)
                checks[-1].at_ease = len(records) >= _FEWEST and bool(
                    tail_ns + 1.2 * (tail_ns - body_ns) < limit_ns
                )
            checks[-1].design_effect = design_effect(
                near_misses(hits, bound.target, values_ns, limit_ns), records.session
            )
    # Errors come first, so that they take the blame where they alone break both bounds.
    return [errors, *checks]


def _slowest_step(
    records: Records, workloads: Sequence[Workload], last: Workload, metric: str, servers: Sequence[str]
) -> tuple[str, str | None]:
    """The step of a chain that most requests failed in, or else took longest in, and its worst server."""
    names = [workload.name for workload in workloads]
    steps = {s.name: records.take(records.workload == names.index(s.name)) for s in steps_to(workloads, last)}
    times_ns = {name: own.values_ns(metric if name == last.name else LATENCY) for name, own in steps.items()}

    def harm(name: str) -> tuple[int, float]:
        own = steps[name]
        return int(np.count_nonzero(~own.ok)), float(np.quantile(times_ns[name], 0.99)) if len(own) else 0.0

    name = max(steps, key=harm)
    return name, _worst_server(steps[name], steps[name].ok, times_ns[name], servers)


def _worst_server(records: Records, hits: Mask, values_ns: Times, servers: Sequence[str]) -> str | None:
    routed = records.endpoint < len(servers)
    if not routed.any():
        return None
    endpoint = records.endpoint[routed]
    harm = (values_ns if hits.all() else ~hits)[routed]
    return servers[int(np.argmax(np.bincount(endpoint, harm) / np.maximum(np.bincount(endpoint), 1)))]


def _paces(workloads: Sequence[Workload], records: Records) -> dict[str, Pace]:
    ahead, known = np.zeros(len(records), np.int64), np.zeros(len(records), bool)
    for server in np.unique(records.endpoint):
        rows = records.endpoint == server
        sent_ns, done_ns = records.sent_ns[rows], records.done_ns[rows]
        ahead[rows] = np.searchsorted(np.sort(sent_ns), sent_ns) - np.searchsorted(np.sort(done_ns), sent_ns)
        # Until the first of them is answered, requests of the warm-up may be ahead too.
        known[rows] = sent_ns >= done_ns[0]
    times_ms = (records.values_ns(FIRST_RESPONSE) - records.late_ns) / NS_PER_MS
    paces = {}
    for index, workload in enumerate(workloads):
        own = records.ok & known & (records.workload == index)
        own &= records.endpoint == records.endpoint[own].min(initial=2**16 - 1)
        if pace := _pace(times_ms[own], ahead[own]):
            paces[workload.name] = pace
    return paces


def _pace(times_ms: Floats, ahead: Times) -> Pace | None:
    if idle := np.count_nonzero(ahead == 0) >= _FEWEST_IDLE:
        samples_ms = times_ms[ahead == 0]
    elif _PACE_SHARE * len(ahead) >= _FEWEST:
        # They come together in a few lulls, so only whole parts of the trial are independent samples.
        parts = zip(np.array_split(times_ms, _PACE_PARTS), np.array_split(ahead, _PACE_PARTS), strict=True)
        samples_ms = np.array([ms[queued <= np.quantile(queued, _PACE_SHARE)].mean() for ms, queued in parts])
    else:
        return None
    if (mean_ms := float(samples_ms.mean())) <= 0:
        return None
    error = float(samples_ms.std(ddof=1)) / mean_ms / math.sqrt(len(samples_ms))
    return Pace(mean_ms=mean_ms, error=error, idle=bool(idle))


def _served_share(records: Records) -> float:
    """The rate of answers over the rate of requests. It is 1 where too few were answered to tell."""
    done_ns = records.done_ns[records.ok]
    if len(done_ns) < _FEWEST or not np.ptp(done_ns):
        return 1.0
    return min(1.0, float(len(done_ns) / len(records) * np.ptp(records.scheduled_ns) / np.ptp(done_ns)))
