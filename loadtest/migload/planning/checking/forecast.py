"""Pools simulated on their slices, with their traffic split at random. Chained ones play together."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from migload.planning.checking.blame import blamed_steps
from migload.planning.demand.peaks import busiest_stretches
from migload.planning.demand.pool import Pool
from migload.planning.demand.stretch import Stretch
from migload.planning.demand.tokens import effort, filling_s, mean_turns
from migload.planning.format.fleet import PlannedChain
from migload.planning.format.latencies import Prediction
from migload.planning.sizing.offers import Offer
from migload.results.chains import WorkloadRecords
from migload.results.figures import percentiles
from migload.results.manifest import PredictedRange
from migload.results.records import Records
from migload.results.summary import Percentiles
from migload.scenario.schema import Scenario
from migload.scenario.slo import LATENCY, METRICS, REQUEST_METRICS
from migload.scenario.workload import Workload
from migload.simulation.chains import Schedule
from migload.simulation.cohort import SimulatedFlow
from migload.simulation.luck import SLOW_END, Luck
from migload.simulation.play import SimulatedFleet
from migload.simulation.ranges import Runs, any_doubt
from migload.simulation.seam import Setting, SimulatedServer

# A queue near saturation needs many requests to forget that it started empty.
_REQUESTS_A_SLICE = 100_000
_MOST_REQUESTS = 1_000_000
# Sizing uses the scenario's seed and those just after it.
_FRESH_SEEDS = 1_000_003
_SEEDS_A_REPEAT = 10_007

Slices = Mapping[str, Sequence[Offer]]
"""By pool."""
_Servers = Sequence[SimulatedServer]
_Busy = dict[str, list[float]]


class _Staff(NamedTuple):
    servers: tuple[SimulatedServer, ...]
    routed: bool

    @property
    def settings(self) -> set[Setting]:
        return {server.setting for server in self.servers}


class Forecast(NamedTuple):
    predictions: dict[str, Prediction]
    """By workload."""
    busy: _Busy
    """By pool: the share of the time that each of its slices is at work."""
    blamed: frozenset[str]
    """The pools that need more. A chain may miss at its last step because of an earlier one."""

    @property
    def missed(self) -> bool:
        return any(prediction.verdict == "missed" for prediction in self.predictions.values())


class Forecaster:
    def __init__(
        self, scenario: Scenario, pools: Sequence[Pool], chains: Sequence[PlannedChain], least_each: int = 0
    ) -> None:
        """`pools` are one, or all that chains or slices link. A server gets some `least_each` requests."""
        self._routing, self._least_each = scenario.routing, least_each
        self.pools, self._chains, self._timeout_s = pools, chains, scenario.timeout
        self._pool_of = {workload.name: pool for pool in pools for workload in pool.workloads}
        self.workloads = [workload for workload in scenario.workloads if workload.name in self._pool_of]
        self.stretches = pools[0].stretches
        if pools[1:]:
            masks = [pool.skipped for pool in pools if len(pool.skipped)]
            skipped = reduce(np.logical_or, masks or [pools[0].skipped])
            self.stretches = tuple(busiest_stretches(scenario, self.workloads, skipped))
        self._seed = scenario.seed + _FRESH_SEEDS
        self._effort = effort(self.workloads) * mean_turns(self.workloads, scenario.seed)
        self._known: dict[tuple[Stretch, _Staff], Forecast] = {}
        self.chained = any(workload.after for workload in self.workloads)

    def forecast(self, slices: Slices, load: float = 1, run_requests: float | None = None) -> Forecast:
        offers = (offer for pool in self.pools for offer in slices[pool.name])
        servers = [SimulatedServer(offer.setting, at, offer.capacity_rps) for at, offer in enumerate(offers)]
        return self.on_servers(servers, load, run_requests)

    def on_servers(
        self, servers: _Servers, load: float, run_requests: float | None = None, *, routed: bool = False
    ) -> Forecast:
        """Each workload's worst stretch at the slow end, and how busy the slices are in the busiest.

        With the `run_requests` of the whole plan, the latencies are those at the usual speed, with ranges.
        """
        staff = _Staff(tuple(servers), routed)
        parts = [stretch.scaled(load) for stretch in self.stretches]
        slow = {part: self._at_slow_end(part, staff) for part in parts}
        worst = {
            name: max(parts, key=lambda part: _badness(slow[part].predictions[name]))
            for name in self._pool_of
        }
        predictions = {name: slow[part].predictions[name] for name, part in worst.items()}
        result = Forecast(
            predictions, slow[parts[0]].busy, frozenset().union(*(f.blamed for f in slow.values()))
        )
        if run_requests is None or not any_doubt(setting.doubt for setting in staff.settings):
            return result
        ranges = {part: self._ranges(part, staff, run_requests) for part in set(worst.values())}
        usual = {part: self._as_usual(part, staff) for part in {parts[0], *ranges}}
        for name, part in worst.items():
            ends = ((key, value) for key, value in ranges[part][name] if isinstance(value, dict))
            times = usual[part][0][name] | {key.replace("_ms", "_range_ms"): value for key, value in ends}
            predictions[name] = predictions[name].model_copy(update=times)
        return result._replace(busy=usual[parts[0]][1])

    def flows(self, servers: _Servers, *, routed: bool) -> list[SimulatedFlow]:
        """Traffic is split at random, unless it is `routed` as the scenario says."""
        taken = [{workload.name for workload in server.setting.model.workloads} for server in servers]
        return [
            SimulatedFlow(
                workload,
                [at for at, names in enumerate(taken) if workload.name in names],
                (workload.routing or self._routing) if routed else "random",
                workload.after,
            )
            for workload in self.workloads
        ]

    def _fleet(self, stretch: Stretch, staff: _Staff) -> SimulatedFleet:
        settings = {own: stretch.served_by(own) for own in staff.settings}
        servers = [server._replace(setting=settings[server.setting]) for server in staff.servers]
        return SimulatedFleet(self.flows(servers, routed=staff.routed), servers, self._timeout_s)

    def _schedules(self, stretch: Stretch, count: float, seed: int) -> tuple[dict[str, Schedule], float]:
        schedules, length_s = stretch.whole(count, seed)
        return {w.name: own for w, own in zip(self.workloads, schedules, strict=True)}, length_s

    def _ranges(self, stretch: Stretch, staff: _Staff, requests: float) -> dict[str, PredictedRange]:
        """Of runs as long as a live run of the plan, each repeat with arrivals of its own."""
        fleet, start_s = self._fleet(stretch, staff), _filling_s(stretch, staff)
        end_s, schedules = start_s + _run_s(stretch, self._effort), lru_cache(maxsize=1)(self._schedules)

        def run(luck: Luck) -> Records:
            seed = self._seed + _SEEDS_A_REPEAT * luck.repeat
            return fleet.play(schedules(stretch, stretch.rate * end_s, seed)[0], seed, luck).records()

        doubts = [server.setting.doubt for server in staff.servers]
        return Runs(run, self.workloads, (start_s, end_s), doubts, requests * self._effort).ranges()

    def _sample(self, stretch: Stretch, staff: _Staff, luck: Luck) -> tuple[Records, _Busy, float]:
        """The requests after the servers have filled, how busy those are, and for how long."""
        start_s, size = _filling_s(stretch, staff), len(staff.servers)
        count = min(_MOST_REQUESTS, _REQUESTS_A_SLICE * (size + 1))
        count = max(count, min(10 * _MOST_REQUESTS, self._least_each * size))
        sample = max(count / self._effort, 2 * start_s * stretch.rate)
        schedules, end_s = self._schedules(stretch, sample, self._seed)
        played = self._fleet(stretch, staff).play(schedules, self._seed, luck)
        every, length_s = played.records(), end_s - start_s
        records = every.between(start_s, end_s) if start_s else every
        busy, counted = {pool.name: list[float]() for pool in self.pools}, len(records) / max(1, len(every))
        for server, busy_s in zip(staff.servers, played.busy_s.tolist(), strict=True):
            busy[self._pool_of[server.setting.model.workloads[0].name].name].append(
                busy_s * counted / length_s
            )
        return records, busy, length_s

    def _each(self, records: Records) -> Iterator[tuple[Workload, WorkloadRecords]]:
        return ((w, WorkloadRecords.of(records, self.workloads, at)) for at, w in enumerate(self.workloads))

    def _as_usual(self, stretch: Stretch, staff: _Staff) -> tuple[dict[str, dict[str, Percentiles]], _Busy]:
        records, busy, _ = self._sample(stretch, staff, Luck())
        return {w.name: _times(w, own) for w, own in self._each(records)}, busy

    def _at_slow_end(self, stretch: Stretch, staff: _Staff) -> Forecast:
        if known := self._known.get((stretch, staff)):
            return known
        records, busy, length_s = self._sample(stretch, staff, Luck(SLOW_END))
        predictions = {
            w.name: _predict(w, self._pool_of[w.name], own, length_s) for w, own in self._each(records)
        }
        result = Forecast(predictions, busy, frozenset())
        if missed := [name for name, own in predictions.items() if own.verdict == "missed"]:
            steps = blamed_steps(records, self.workloads, self._chains) or missed
            result = result._replace(blamed=frozenset(self._pool_of[name].name for name in steps))
        return self._known.setdefault((stretch, staff), result)


def _filling_s(stretch: Stretch, staff: _Staff) -> float:
    return max(filling_s(stretch.served_by(setting)) for setting in staff.settings)


def _run_s(stretch: Stretch, cost: float) -> float:
    """Steady traffic is cut short at high rates, though no shorter than the sample that checks it."""
    return stretch.length_s if stretch.shaped else min(stretch.length_s, _MOST_REQUESTS / cost / stretch.rate)


def _badness(prediction: Prediction) -> tuple[bool, bool, float, float]:
    missed = prediction.verdict == "missed"
    return bool(prediction.requests), missed, -(prediction.attainment or 0), prediction.latency_ms.p99 or 0


def _predict(workload: Workload, pool: Pool, played: WorkloadRecords, length_s: float) -> Prediction:
    """Answers that time out make a live run invalid, and a plan miss."""
    slo, own = workload.slo, played.own
    verdict = (judgement := played.judge(slo, length_s)).verdict
    return Prediction(
        model=pool.model,
        pool=pool.name if pool.apart else None,
        slo=", ".join(map(str, workload.bounds)),
        requests=len(own),
        attainment=float(played.within(slo.headline).mean()) if slo and slo.headline and len(own) else None,
        verdict="missed" if verdict == "invalid" and len(own) else verdict,
        bounds=judgement.bounds,
        latency_ms=(times := _times(workload, played))["latency_ms"],
    ).model_copy(update=times)


def _times(workload: Workload, played: WorkloadRecords) -> dict[str, Percentiles]:
    """By their fields in a prediction."""
    streamed = (m for m in REQUEST_METRICS if workload.streams_tokens and METRICS[m].tokens is not False)
    own = played.own
    seen = {metric: own.observed_ns(metric) for metric in streamed} | {LATENCY: own.values_ns()[own.ok]}
    times = {f"{metric}_ms": percentiles(ns) for metric, ns in seen.items() if ns is not None}
    return played.end_to_end(workload) | times
