"""What a search may conclude from its trials: nothing from an invalid one, and no rate that cannot last."""

from dataclasses import replace

import numpy as np
import pytest

from migload.results.collect import summarise
from migload.results.manifest import EndpointInfo, Manifest
from migload.results.records import Records
from migload.scenario.files import build_scenario, scenario_content
from migload.scenario.workload import Workload
from migload.studies.capacity.drift import estimate_drift
from migload.studies.capacity.search import Limits, search
from migload.studies.digest import digest
from migload.studies.observe import observe
from support.queues import WARMUP_S, Queue, TokenQueue, as_records, latencies, poisson_ns

SCENARIO = build_scenario({"warmup": 0, "workloads": [{"model": "m", "rate": 100, "slo": "p99=50ms"}]})


def searched(spoilt):
    """Search a server that is too slow above 330/s. The run is invalid if `spoilt(scale, number)`."""
    trials = []

    def trial(step):
        scenario = SCENARIO.scaled(step.scale).model_copy(update={"duration": step.duration_s})
        at_s = np.arange(0, step.duration_s, 0.01 / step.scale)
        fault = spoilt(step.scale, len(trials) + 1)
        records = as_records(at_s, np.full(len(at_s), 0.2 if step.scale > 3.3 and not fault else 0.035))
        manifest = Manifest(
            scenario=scenario_content(scenario),
            endpoints=[EndpointInfo(name="s", models=["m"])],
            duration_s=step.duration_s,
            complete=True,
        )
        summary = summarise(manifest, records)
        if fault:
            summary.verdict, summary.reasons = "invalid", ["This measures the cache."]
        trials.append(digest("search", step.scale, scenario, summary, records, step.duration_s + 1))
        return trials[-1]

    return search(trial, Limits(100, 90, 2)), trials


def test_trials_that_are_all_invalid_give_no_rate_and_end_the_search_with_their_reason():
    found, trials = searched(lambda scale, number: True)
    assert (found.rps, found.high_rps, found.limit, len(trials)) == (None, None, "invalid", 3)
    assert found.reasons == ["This measures the cache."]


def test_where_trials_turn_invalid_the_answer_is_a_lower_bound_from_the_valid_ones():
    found, _ = searched(lambda scale, number: scale > 2)
    assert 190 < found.rps <= 200
    assert (found.limit, found.high_rps) == ("invalid", None)


@pytest.mark.parametrize("unlucky", [1, 2, 3, 5, 7])
def test_one_invalid_trial_changes_nothing(unlucky):
    found, _ = searched(lambda scale, number: number == unlucky)
    assert (found.limit, found.rps) == ("slo", pytest.approx(330, rel=0.04))


@pytest.mark.parametrize(("bound_s", "shortest_s"), [(60, 2), (1, 5)])
def test_a_bound_that_trials_cannot_reach_gives_no_more_than_the_throughput(bound_s, shortest_s):
    for seed in range(8):
        queue = Queue("fixed", bound_s, base_rps=20 + 15 * seed, seed=seed)
        queue.warmup_s = WARMUP_S
        assert 85 < search(queue.trial, Limits(queue.base_rps, 60, shortest_s)).rps < 100


@pytest.mark.parametrize(
    ("slo", "shared"), [({"tpot": {"p95": "50ms"}}, False), ({"ttft": {"p95": "200ms"}}, True)]
)
def test_a_token_server_is_not_given_a_rate_at_which_work_piles_up_outside_its_bound(slo, shared):
    for seed in range(6):
        assert 2 < TokenQueue(slo, 1 + seed, seed, shared).search(120).rps < 4


def test_one_overloaded_server_among_four_fails_the_trial():
    at_s, place = np.arange(1200) / 200, np.arange(1200) % 4
    done_s = np.where(place == 0, at_s * 1.5, at_s) + 0.01
    records = Records.punctual((at_s * 1e9).astype(np.int64), (done_s * 1e9).astype(np.int64), endpoint=place)
    workloads = [Workload(model="m", rate=200, slo="p99=10s")]
    seen = observe(workloads, records, list("abcd"), scale=1, duration_s=6, cost_s=6)
    assert (seen.passed, seen.served_share) == (False, pytest.approx(1 / 1.5, rel=0.02))


def test_a_workload_with_no_slo_takes_the_blame_for_its_own_growing_queue():
    workloads = [Workload(model="a", rate=20, slo="p99=50ms"), Workload(model="b", rate=20)]

    def trial(step):
        at_s = poisson_ns(1, 40 * step.scale, step.duration_s) / 1e9
        place, latency_s = np.arange(len(at_s)) % 2, np.full(len(at_s), 0.01)
        latency_s[1::2] = latencies(None, "fixed", at_s[1::2])
        records = replace(as_records(at_s, latency_s, servers=2), workload=place)
        return observe(workloads, records, ["x", "y"], scale=step.scale, duration_s=step.duration_s, cost_s=9)

    found = search(trial, Limits(40, 80, 5))
    assert (found.limit, found.workload, found.bound) == ("slo", "b", None)


def test_a_trace_is_not_given_a_mean_rate_whose_queue_outlasts_it():
    stages = [{"duration": "5s", "rate": 20}, {"duration": "5s", "rate": 20}]
    workloads = [Workload(model="m", arrivals={"stages": stages}, slo="p99=60s")]

    def trial(step):
        at_s = poisson_ns(1, 20 * step.scale, 10) / 1e9
        records = as_records(at_s, latencies(None, "fixed", at_s))
        return observe(workloads, records, ["s"], scale=step.scale, duration_s=10, cost_s=11, steady=False)

    assert 85 < search(trial, Limits(20, 120, 10)).rps <= 100


def test_a_trial_that_was_stopped_under_overload_is_not_taken_for_a_slow_host():
    def trial(rps, duration_s):
        """Twenty workers that take 50 ms each, so 400 requests a second at most, and never idle."""
        at_s = poisson_ns(rps, rps, 8 + duration_s) / 1e9
        done_s = at_s + 0.05
        for row in range(20, len(at_s)):
            done_s[row] = max(done_s[row], done_s[row - 20] + 0.05)
        records = as_records(at_s, done_s - at_s).between(8, 8 + duration_s)
        seen = observe(SCENARIO.workloads, records, ["s"], scale=rps / 100, duration_s=duration_s, cost_s=9)
        return seen.model_copy(update={"abandoned": rps > 400})

    trials = [trial(rps, 4) for rps in (270, 290, 300, 280)]
    stopped = trial(460, 1)
    assert stopped.served_share is None
    assert estimate_drift([*trials, stopped], "m", 3) == estimate_drift(trials, "m", 3) < 0.02
