"""Pools simulated on their slices, with their traffic split at random. Chained ones play together."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from migload.planning.checking.blame import blamed_steps
from migload.planning.demand.peaks import busiest_stretches
from migload.planning.demand.pool import Pool
from migload.planning.demand.stretch import Stretch
from migload.planning.demand.tokens import effort, filling_s, mean_turns
from migload.planning.plan import PlannedChain, Prediction
from migload.planning.sizing.offers import Offer
from migload.results.chains import WorkloadRecords
from migload.results.figures import percentiles
from migload.results.manifest import PredictedRange
from migload.results.records import Records
from migload.results.summary import Percentiles
from migload.scenario.schema import Scenario
from migload.scenario.slo import METRICS, REQUEST_METRICS
from migload.scenario.workload import Workload
from migload.simulation.cohort import SimulatedFlow
from migload.simulation.luck import SLOW_END, Luck
from migload.simulation.play import Played, SimulatedFleet
from migload.simulation.ranges import Runs, any_doubt
from migload.simulation.seam import SimulatedServer

# A queue near saturation needs many requests to forget that it started empty.
_REQUESTS_A_SLICE = 100_000
_MOST_REQUESTS = 1_000_000
# Sizing uses the scenario's seed and those just after it.
_FRESH_SEEDS = 1_000_003
_SEEDS_A_REPEAT = 10_007

Slices = Mapping[str, Sequence[Offer]]
"""By pool."""


class Forecast(NamedTuple):
    predictions: dict[str, Prediction]
    """By workload."""
    busy: dict[str, list[float]]
    """By pool: the share of the time that each of its slices is at work."""
    blamed: frozenset[str]
    """The pools that need more. A chain may miss at its last step because of an earlier one."""

    @property
    def missed(self) -> bool:
        return any(prediction.verdict == "missed" for prediction in self.predictions.values())


class Forecaster:
    def __init__(self, scenario: Scenario, pools: Sequence[Pool], chains: Sequence[PlannedChain]) -> None:
        """`pools` are one, or all that chains link."""
        self.pools, self._chains, self._timeout_s = pools, chains, scenario.timeout
        self._pool_of = {workload.name: pool for pool in pools for workload in pool.workloads}
        self._workloads = [workload for workload in scenario.workloads if workload.name in self._pool_of]
        self._stretches = pools[0].stretches
        if pools[1:]:
            masks = [pool.skipped for pool in pools if len(pool.skipped)]
            skipped = reduce(np.logical_or, masks or [pools[0].skipped])
            self._stretches = tuple(busiest_stretches(scenario, self._workloads, skipped))
        self._seed = scenario.seed + _FRESH_SEEDS
        self._effort = effort(self._workloads) * mean_turns(self._workloads, scenario.seed)
        self._known: dict[tuple[Stretch, float, tuple[Offer, ...]], Forecast] = {}
        self.chained = any(workload.after for workload in self._workloads)

    def forecast(self, slices: Slices, load: float = 1, run_requests: float | None = None) -> Forecast:
        """Each workload's worst stretch at the slow end, and how busy the slices are in the busiest.

        With the `run_requests` of the whole plan, the latencies are those at the usual speed, with ranges.
        """
        offers = tuple(offer for pool in self.pools for offer in slices[pool.name])
        parts = [stretch.scaled(load) for stretch in self._stretches]
        slow = {part: self._at_speed(part, SLOW_END, offers) for part in parts}
        worst = {
            name: max(parts, key=lambda part: _badness(slow[part].predictions[name]))
            for name in self._pool_of
        }
        predictions = {name: slow[part].predictions[name] for name, part in worst.items()}
        result = Forecast(
            predictions, slow[parts[0]].busy, frozenset().union(*(f.blamed for f in slow.values()))
        )
        if run_requests is None or not any_doubt(offer.setting.doubt for offer in offers):
            return result
        ranges = {part: self._ranges(part, offers, run_requests) for part in set(worst.values())}
        for name, part in worst.items():
            usual = self._at_speed(part, 0, offers).predictions[name]
            times: dict[str, object] = {key: value for key, value in usual if isinstance(value, Percentiles)}
            ends = {key: value for key, value in ranges[part][name] if isinstance(value, dict)}
            times |= {key.replace("_ms", "_range_ms"): value for key, value in ends.items()}
            predictions[name] = predictions[name].model_copy(update=times)
        return result._replace(busy=self._at_speed(parts[0], 0, offers).busy)

    def _fleet(self, stretch: Stretch, offers: Sequence[Offer]) -> SimulatedFleet:
        def flow(workload: Workload) -> SimulatedFlow:
            name = self._pool_of[workload.name].name
            return SimulatedFlow(
                workload, [at for at, o in enumerate(offers) if o.pool.name == name], after=workload.after
            )

        settings = {offer: stretch.served_by(offer.setting) for offer in set(offers)}
        servers = [
            SimulatedServer(settings[offer], at, offer.capacity_rps) for at, offer in enumerate(offers)
        ]
        return SimulatedFleet(list(map(flow, stretch.asking(self._workloads))), servers, self._timeout_s)

    def _play(
        self, fleet: SimulatedFleet, stretch: Stretch, count: float, luck: Luck
    ) -> tuple[Played, float]:
        seed = self._seed + _SEEDS_A_REPEAT * luck.repeat
        schedules, length_s = stretch.whole(count, seed)
        by_name = {workload.name: own for workload, own in zip(self._workloads, schedules, strict=True)}
        return fleet.play(by_name, seed, luck), length_s

    def _ranges(
        self, stretch: Stretch, offers: Sequence[Offer], requests: float
    ) -> dict[str, PredictedRange]:
        """Of runs as long as a live run of the plan, each with arrivals of its own."""
        fleet, start_s = self._fleet(stretch, offers), _filling_s(stretch, offers)
        end_s = start_s + _run_s(stretch, self._effort)

        def run(luck: Luck) -> Records:
            return self._play(fleet, stretch, stretch.rate * end_s, luck)[0].records()

        doubts = [offer.setting.doubt for offer in offers]
        return Runs(run, self._workloads, (start_s, end_s), doubts, requests * self._effort).ranges()

    def _at_speed(self, stretch: Stretch, slowness: float, offers: tuple[Offer, ...]) -> Forecast:
        if known := self._known.get((stretch, slowness, offers)):
            return known
        start_s = _filling_s(stretch, offers)
        count = min(_MOST_REQUESTS, _REQUESTS_A_SLICE * (len(offers) + 1)) / self._effort
        count = max(count, 2 * start_s * stretch.rate)
        played, end_s = self._play(self._fleet(stretch, offers), stretch, count, Luck(slowness))
        every, length_s = played.records(), end_s - start_s
        records = every.between(start_s, end_s) if start_s else every
        busy, counted = {pool.name: list[float]() for pool in self.pools}, len(records) / max(1, len(every))
        for offer, busy_s in zip(offers, played.busy_s.tolist(), strict=True):
            busy[offer.pool.name].append(busy_s * counted / length_s)
        predictions = {
            w.name: _predict(
                w, self._pool_of[w.name], WorkloadRecords.of(records, self._workloads, at), length_s
            )
            for at, w in enumerate(self._workloads)
        }
        result = Forecast(predictions, busy, frozenset())
        if missed := [name for name, own in predictions.items() if own.verdict == "missed"]:
            steps = blamed_steps(records, self._workloads, self._chains) or missed
            result = result._replace(blamed=frozenset(self._pool_of[name].name for name in steps))
        return self._known.setdefault((stretch, slowness, offers), result)


def _filling_s(stretch: Stretch, offers: Sequence[Offer]) -> float:
    return max(filling_s(stretch.served_by(offer.setting)) for offer in set(offers))


def _run_s(stretch: Stretch, cost: float) -> float:
    """Steady traffic is cut short at high rates, which can only widen a range."""
    return stretch.length_s if stretch.shaped else min(stretch.length_s, _MOST_REQUESTS / cost / stretch.rate)


def _badness(prediction: Prediction) -> tuple[bool, bool, float, float]:
    missed = prediction.verdict == "missed"
    return bool(prediction.requests), missed, -(prediction.attainment or 0), prediction.latency_ms.p99 or 0


def _predict(workload: Workload, pool: Pool, played: WorkloadRecords, length_s: float) -> Prediction:
    """Answers that time out make a live run invalid, and a plan miss."""
    slo, own = workload.slo, played.own
    verdict = played.judge(slo, length_s).verdict
    streamed = (m for m in REQUEST_METRICS if workload.streams_tokens and METRICS[m].tokens is not False)
    seen = {metric: own.observed_ns(metric) for metric in streamed}
    tokens = {f"{metric}_ms": percentiles(ns) for metric, ns in seen.items() if ns is not None}
    return Prediction(
        model=pool.model,
        pool=pool.name if pool.apart else None,
        slo=", ".join(map(str, workload.bounds)),
        requests=len(own),
        attainment=float(played.within(slo.headline).mean()) if slo and slo.headline and len(own) else None,
        verdict="missed" if verdict == "invalid" and len(own) else verdict,
        latency_ms=percentiles(own.values_ns()[own.ok]),
    ).model_copy(update=played.end_to_end(workload) | tokens)
