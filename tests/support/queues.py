"""Seeded queues with Poisson arrivals, on which the statistics and the search are tried."""

import heapq
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.signal import lfilter

from migload.load.outcomes import Status
from migload.results.confidence import assess
from migload.results.records import Records
from migload.scenario.workload import Workload
from migload.studies.capacity.search import Limits, search
from migload.studies.observe import lost_cause, observe, shortest_s
from migload.studies.seeds import typical_seed
from support.queue_kinds import IN_TURN, SERVERS, in_order

SERVICE_S = 0.01
WARMUP_S = 0.5
# A real Triton's speed lay between 0.89 and 1.13 of its mean within 150 s. These two give that spread.
DRIFT, _DRIFT_MEMORY_S = 0.06, 20
_SERVICE_TIMES = {
    "fixed": lambda rng, count: np.full(count, SERVICE_S),
    "exponential": lambda rng, count: rng.exponential(SERVICE_S, count),
    "lognormal": lambda rng, count: rng.lognormal(np.log(SERVICE_S) - 0.125, 0.5, count),
    "stalling": lambda rng, count: SERVICE_S * np.where(rng.random(count) < 0.001, 11, 0.99),
}
KINDS = ("fixed", "exponential", "lognormal")
OTHER_KINDS = (*SERVERS, "stalling")
UTILISATIONS = (0.5, 0.6, 0.7, 0.8, 0.9)


def slowness(rng, seconds, drift):
    """A factor on the service times for each second. Its logarithm wanders around 0 by `drift`."""
    kept = np.exp(-1 / _DRIFT_MEMORY_S)
    shocks = rng.normal(0, drift, int(seconds) + 2)
    shocks[1:] *= np.sqrt(1 - kept**2)
    return np.exp(lfilter([1], [1, -kept], shocks))


def latencies(rng, kind, arrived_s, factors=1.0):
    """From an empty queue, in seconds."""
    server, times = SERVERS.get(kind, (in_order, kind))
    return server(arrived_s, _SERVICE_TIMES[times](rng, len(arrived_s)) * factors)


def serve(rng, kind, utilisation, count, drift=0.0):
    arrived_s = np.cumsum(rng.exponential(SERVICE_S / utilisation, count))
    factors = slowness(rng, arrived_s[-1], drift)[arrived_s.astype(int)] if drift else 1.0
    return arrived_s, latencies(rng, kind, arrived_s, factors)


def poisson_ns(seed, rps, end_s):
    rng = np.random.default_rng(seed)
    return np.sort(rng.integers(0, end_s * 1e9, rng.poisson(rps * end_s)))


def as_records(arrived_s, latency_s, servers=1):
    shed = np.isinf(latency_s)
    return Records.punctual(
        (arrived_s * 1e9).astype(np.int64),
        ((arrived_s + np.where(shed, 0, latency_s)) * 1e9).astype(np.int64),
        status=np.where(shed, Status.ERROR, Status.OK),
        endpoint=np.arange(len(arrived_s)) % servers,
    )


@cache
def long_run(kind, utilisation, count, drift):
    """The slowest quarter of a long simulation's latencies, slowest first."""
    latency_s = serve(np.random.default_rng(0), kind, utilisation, count, drift)[1]
    return np.sort(latency_s)[: -count // 4 : -1].copy()


def bound_missed_by(kind, utilisation, share, count, drift=0.0):
    """The latency that `share` of the requests exceed in a long simulation."""
    return float(long_run(kind, utilisation, count, drift)[int(share * count)])


@dataclass
class Queue:
    """A queue under test, which counts the seconds of load that it is given."""

    kind: str
    limit_s: float
    base_rps: float
    seed: int
    overhead_s: float = 0.0
    load_s: float = 0.0
    drift: float = 0.0
    slower: float = 1.0
    """A lasting factor on the service times."""
    cliff_rps: float = np.inf
    """Above it, they double."""
    paused_s: float = 0.0
    """The time that has passed outside its trials."""

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.workloads = [Workload(model="m", rate=self.base_rps, slo=f"p99={self.limit_s * 1e6:.0f}us")]
        self.seen = []
        self.warmup_s = max(WARMUP_S, 2 * self.limit_s)
        self.slowness = self.slower * slowness(np.random.default_rng([self.seed, 1]), 10_000, self.drift)

    @property
    def now_s(self):
        return self.load_s + self.overhead_s * len(self.seen) + self.paused_s

    def records(self, scale, duration_s, typical=False):
        rps, end_s, seed = scale * self.base_rps, self.warmup_s + duration_s, int(self.rng.integers(2**62))
        if typical:
            seed = typical_seed(lambda s: [poisson_ns(s, rps, end_s)], [0.99], seed, int(self.warmup_s * 1e9))
        arrived_s = poisson_ns(seed, rps, end_s) / 1e9
        factors = self.slowness[(self.now_s + arrived_s).astype(int)] * (2 if rps > self.cliff_rps else 1)
        latency_s = latencies(self.rng, self.kind, arrived_s, factors)
        servers = IN_TURN if self.kind == "round-robin" else 1
        return as_records(arrived_s, latency_s, servers).between(self.warmup_s, end_s)

    def trial(self, step):
        records, ran_s = self.records(step.scale, step.duration_s, typical=True), step.duration_s
        if not records.good(self.workloads[0].slo).all():
            ran_s = self._abandoned_at(records, ran_s)
        self.load_s += self.warmup_s + ran_s
        self.seen.append(
            observe(
                [self.workloads[0].model_copy(update={"rate": step.scale * self.base_rps})],
                records.between(self.warmup_s, self.warmup_s + ran_s),
                ["server"],
                scale=step.scale,
                duration_s=ran_s,
                cost_s=self.warmup_s + ran_s + self.overhead_s,
            )
        )
        return self.seen[-1]

    def _abandoned_at(self, records, duration_s):
        for second in range(1, int(duration_s), max(1, int(duration_s / 8))):
            settled = records.take(records.done_ns <= (self.warmup_s + second) * 1e9)
            if lost_cause(self.workloads, settled, second / duration_s, 0):
                return second
        return duration_s

    def search(self, budget_s, **limits):
        return search(self.trial, Limits(self.base_rps, budget_s, shortest_s(self.workloads), **limits))

    def again(self, loss=0.0):
        """This queue on another day. All its times stretch alike, so it loses just that share of capacity."""
        slower = 1 / (1 - loss)
        stretched = {"limit_s": self.limit_s * slower, "slower": slower, "cliff_rps": self.cliff_rps / slower}
        return replace(self, seed=self.seed + 10**6, load_s=0.0, **stretched)

    def bisect(self, trial_s, halvings):
        """MLPerf's way: double or halve until the verdict flips, then bisect, in trials of one length."""

        def passes(scale):
            self.load_s += self.warmup_s + trial_s
            good = self.records(scale, trial_s).good(self.workloads[0].slo)
            return good.sum() >= 0.99 * len(good)

        first = passes(1)
        factor = 2 if first else 0.5
        scale = factor
        while passes(scale) == first:
            scale *= factor
        low, high = sorted([scale, scale / factor])
        for _ in range(halvings):
            middle = (low + high) / 2
            low, high = (middle, high) if passes(middle) else (low, middle)
        return (low + high) / 2 * self.base_rps


def population(size, truth_count, drift=0.0, overhead_s=0.0, *, first=0, kinds=KINDS, loads=UTILISATIONS):
    """Queues with their true capacity, at one of `loads`. The first guess is off by up to 4 times."""
    rng = np.random.default_rng(5 + first)
    for seed in range(first, first + size):
        kind, utilisation = kinds[seed % len(kinds)], loads[seed % len(loads)]
        true_rps = utilisation / SERVICE_S
        # But for its cliff, that queue would keep its bound at a higher rate.
        cliff_rps, utilisation = (true_rps, 1.06 * utilisation) if kind == "cliff" else (np.inf, utilisation)
        limit_s = bound_missed_by(kind, utilisation, 0.01, truth_count, drift)
        start_rps = true_rps * 4 ** rng.uniform(-1, 1)
        yield Queue(kind, limit_s, start_rps, seed, overhead_s, drift=drift, cliff_rps=cliff_rps), true_rps


def race(size, truth_count, method):
    """The root-mean-square relative error of `method(queue)`, and its mean seconds of load."""
    errors, loads_s = [], []
    for template, true_rps in population(size, truth_count):
        queue = replace(template)
        errors.append(method(queue) / true_rps - 1)
        loads_s.append(queue.load_s)
    return float(np.sqrt(np.mean(np.square(errors)))), float(np.mean(loads_s))


def best_bisection(size, truth_count, load_s):
    """The least error that bisection reaches with about `load_s` of load, and its mean load."""
    # Finding the first bracket takes about 2.6 trials.
    plans = [(load_s / (halvings + 2.6) - WARMUP_S, halvings) for halvings in range(1, 7)]
    return min(race(size, truth_count, lambda queue, plan=plan: queue.bisect(*plan)) for plan in plans)


def verdict_rates(requests, miss_rate, runs, truth_count):
    """The shares of runs that end conclusive, and conclusive but wrong, about a P99 at 50% to 90% load."""
    rng = np.random.default_rng([requests, round(miss_rate * 1e6)])
    conclusive = wrong = 0
    for run in range(runs):
        kind, utilisation = KINDS[run % 3], UTILISATIONS[run % 5]
        limit_s = bound_missed_by(kind, utilisation, miss_rate, truth_count)
        latency_s = serve(rng, kind, utilisation, requests + 2000)[1][2000:]
        verdict = assess(latency_s <= limit_s, 0.99, backlog=latency_s * 1e9, limit_ns=limit_s * 1e9)
        conclusive += verdict.conclusive
        wrong += verdict.conclusive and verdict.met != (miss_rate <= 0.01)
    return conclusive / runs, wrong / runs


@dataclass
class TokenQueue:
    """A token server that gives 4 answers a second at most, of 1 s each on average.

    It has four slots with a queue in front, or with `shared`, no queue and a speed that its streams share.
    """

    slo: dict
    base_rps: float
    seed: int
    shared: bool = False
    SLOTS, TOKENS, TPOT_S, WARMUP_S = 4, 50, 0.02, 2.0

    def __post_init__(self):
        self.rng, self.seen = np.random.default_rng(self.seed), []
        self.workloads = [Workload(model="m", api="chat", rate=self.base_rps, slo=self.slo)]

    def _in_slots(self, arrived_s, work_s):
        free_s, first_s = [0.0] * self.SLOTS, []
        for at_s, own_s in zip(arrived_s, work_s, strict=True):
            first_s.append(max(at_s, heapq.heappop(free_s)))
            heapq.heappush(free_s, first_s[-1] + own_s)
        return np.array(first_s), first_s + work_s

    def _sharing(self, arrived_s, work_s):
        done_s, running, now_s, given_s = np.zeros(len(arrived_s)), [], 0.0, 0.0
        for row, at_s in enumerate([*arrived_s, np.inf]):
            while running:
                speed = min(1, self.SLOTS / len(running))
                if (end_s := now_s + (running[0][0] - given_s) / speed) > at_s:
                    given_s += (at_s - now_s) * speed
                    break
                given_s, ended = heapq.heappop(running)
                now_s = done_s[ended] = end_s
            if row < len(arrived_s):
                now_s = at_s
                heapq.heappush(running, (given_s + work_s[row], row))
        return arrived_s, done_s

    def trial(self, step):
        end_s = self.WARMUP_S + step.duration_s
        arrived_s = poisson_ns(self.rng.integers(2**62), step.scale * self.base_rps, end_s) / 1e9
        tokens = self.rng.integers(self.TOKENS // 2, 3 * self.TOKENS // 2 + 1, len(arrived_s))
        first_s, done_s = (self._sharing if self.shared else self._in_slots)(arrived_s, tokens * self.TPOT_S)
        first_ns, done_ns = ((times_s * 1e9).astype(np.int64) for times_s in (first_s + self.TPOT_S, done_s))
        records = replace(
            as_records(arrived_s, done_s - arrived_s),
            first_ns=first_ns,
            tpot_ns=(done_ns - first_ns) // (tokens - 1),
            output_tokens=tokens,
            asked_output_tokens=tokens,
        ).between(self.WARMUP_S, end_s)
        times = {"duration_s": step.duration_s, "cost_s": done_s.max(initial=end_s)}
        self.seen.append(observe(self.workloads, records, ["server"], scale=step.scale, **times))
        return self.seen[-1]

    def search(self, budget_s, **limits):
        shortest = shortest_s(self.workloads)
        return search(
            self.trial, Limits(self.base_rps, budget_s, shortest, rarest_rps=self.base_rps, **limits)
        )
