"""Ranges against a known truth: a host that drifts and stalls, by laws that the simulator does not share."""

import numpy as np
import pytest

from migload import plan
from migload.load.schedules.schedule import arrival_times
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from migload.simulation.simulate import simulate
from migload.studies.profile.figures import timing
from migload.studies.profile.sweep import pooled
from support.brute_force import row

SIZES = (1, 2, 4, 8)


class Host:
    """One run of it. Its speed holds for the run, and again for each second, and it freezes now and then."""

    def __init__(self, rng, drift, stalls_a_second):
        self.rng, self.stalls_a_second = rng, stalls_a_second
        self.speeds = np.exp(drift * (rng.normal() + 0.7 * rng.normal(size=1000)))

    def batch_s(self, size, now_s):
        took_s = (0.004 + 0.003 * size) * self.speeds[int(now_s)] * self.rng.lognormal(0, 0.05)
        stalled = self.rng.random() < self.stalls_a_second * took_s
        return took_s + (self.rng.lognormal(np.log(0.03), 0.8) if stalled else 0)

    def visit(self, size, start_s):
        turns_s = [self.batch_s(size, start_s)]
        while (spent_s := sum(turns_s)) < 1.5:
            turns_s.append(self.batch_s(size, start_s + spent_s))
        return row(batch=size, origin="measured", batch_overhead_ms=0, **timing([np.array(turns_s)], size))

    def latencies_ms(self, at_s, max_batch):
        done_s, free_s = [], 0.0
        while (first := len(done_s)) < len(at_s):
            start_s = max(free_s, at_s[first])
            size = min(max_batch, int(np.searchsorted(at_s, start_s, "right")) - first)
            free_s = start_s + self.batch_s(size, start_s)
            done_s += [free_s] * size
        return 1000 * (done_s - at_s)


def profiled(rng, truth, rounds):
    hosts = [Host(rng, *truth) for _ in range(rounds)]
    return Profile(pooled([host.visit(size, 2 * at) for host in hosts]) for at, size in enumerate(SIZES))


def scenario(rate, seed=1):
    workload = {"model": "m", "rate": rate, "slo": {"p99": "2s"}}
    keys = {"duration": 8, "warmup": 0, "seed": seed, "layouts": {"one": "1g"}}
    return build_scenario({"workloads": [workload], **keys})


def held(ranges, host, played, max_batch=8):
    at_s = arrival_times(played.workloads[0], seed=played.seed, warmup_s=0, duration_s=8) / 1e9
    seen = np.percentile(host.latencies_ms(at_s, max_batch), [50, 99], method="inverted_cdf")
    return [
        ranges[level][0] <= ms <= ranges[level][1] for level, ms in zip(("p50", "p99"), seen, strict=True)
    ]


def coverage(truth, rounds, profiles, rate=150):
    rng, played, inside, widths = np.random.default_rng(1), scenario(rate), [], []
    for _ in range(profiles):
        ranges = simulate(played, profiled(rng, truth, rounds)).manifest.predicted_ranges["m"].latency_ms
        inside += [held(ranges, Host(rng, *truth), played) for _ in range(10)]
        widths.append(ranges["p50"][1] / ranges["p50"][0])
    return *np.mean(inside, axis=0), np.median(widths)


@pytest.mark.slow
@pytest.mark.parametrize(("truth", "rounds", "widest"), [((0.06, 0), 3, 3), ((0.02, 0.1), 5, 1.7)])
def test_a_simulations_range_holds_in_95_of_100_runs(truth, rounds, widest):
    p50, p99, width = coverage(truth, rounds, profiles=60)
    assert min(p50, p99) >= 0.94 and width < widest


@pytest.mark.slow
def test_a_plans_range_holds_for_a_short_run_with_arrivals_of_its_own():
    rng, truth = np.random.default_rng(2), (0.005, 0)
    result = plan(scenario(100), profiled(rng, truth, 5))
    (only,) = result.gpus[0].slices
    ranges = result.predicted["m"].latency_range_ms
    inside = [held(ranges, Host(rng, *truth), scenario(100, seed), only.max_batch) for seed in range(200)]
    assert 0.92 <= np.mean(inside) < 0.995
