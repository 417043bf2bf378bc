"""What the service times and the latencies of all requests add to the trials' misses."""

import math
from dataclasses import replace

import numpy as np
import pytest

from migload.studies.capacity.drift import wandering
from migload.studies.capacity.queueing import by_service_times
from migload.studies.capacity.search import Limits, conclude
from migload.studies.service import service
from migload.studies.trial import Step
from support.queue_kinds import IN_TURN
from support.queues import DRIFT, SERVICE_S, Queue, as_records, population, serve, slowness

TRUTH = 150_000


def seen(kind, servers=1, utilisation=0.8):
    return service(as_records(*serve(np.random.default_rng(1), kind, utilisation, 6000), servers), 80)


@pytest.mark.parametrize(
    ("kind", "servers", "instances", "outside_ms"),
    [("lognormal", 1, 1, 0), ("far away", 1, 1, 15), ("instances", 1, 3, 0), ("round-robin", IN_TURN, 1, 0)],
)
def test_a_latency_is_parted_into_the_wait_the_service_and_the_network(kind, servers, instances, outside_ms):
    found, service_ms = seen(kind, servers), 10 * servers * instances
    assert (found.servers, found.instances) == (servers, instances)
    assert np.mean(found.means_ms) == pytest.approx(service_ms, rel=0.03)
    assert found.idle_ms == pytest.approx(service_ms + outside_ms, rel=0.05)


@pytest.mark.parametrize("kind", ["batching", "shedding"])
def test_a_server_that_is_no_such_queue_shows_no_service_times(kind):
    assert seen(kind, utilisation=0.9) is None


def test_an_exponential_queue_gets_the_capacity_of_its_formula():
    limit_s = 0.15
    true_rps = 1 / SERVICE_S - math.log(100) / limit_s
    for seed in range(3):
        found = Queue("exponential", limit_s, 40 + 20 * seed, seed).search(175)
        assert (found.method, found.rps) == ("service-times", pytest.approx(true_rps, rel=0.035))
        assert 0.9 * found.rps < found.low_rps < true_rps < found.high_rps < 1.08 * found.rps


@pytest.mark.parametrize("kind", ["instances", "round-robin", "far away", "shedding", "cliff"])
def test_the_range_holds_the_truth_on_other_servers(kind):
    ((queue, true_rps),) = population(1, TRUTH, kinds=[kind], loads=[0.7])
    found = queue.search(175)
    assert 0.8 * true_rps < found.low_rps < true_rps < found.high_rps < 1.2 * true_rps
    assert found.method == ("misses" if kind in ("shedding", "cliff") else "service-times")


def test_a_bound_that_leaves_hardly_any_wait_is_left_to_the_misses():
    queue = Queue("fixed", 0.05, 60, 0)
    trials = [queue.trial(Step(1, 30))]
    bounds = [trials[0].checks[-1].model_copy(update={"limit_ms": ms, "allowed": 0.5}) for ms in (15, 29)]
    tight, loose = (by_service_times(trials, bound, 1) for bound in bounds)
    assert (tight, 60 * loose.scale) == (None, pytest.approx(85, rel=0.01))


def test_the_latencies_of_lighter_trials_narrow_the_range_of_a_server_that_batches():
    ((queue, true_rps),) = population(1, TRUTH, kinds=["batching"], loads=[0.7])
    queue = replace(queue, base_rps=50)
    found = queue.search(175)
    for trial in queue.seen:
        trial.checks[-1].inner_strain = None
    by_misses = conclude(queue.seen, Limits(queue.base_rps, 175, 2))
    assert by_misses.low_rps < found.low_rps < true_rps < found.high_rps


def test_a_wandering_speed_is_told_from_noise_and_leaves_its_mean_less_sure():
    rng, at_s = np.random.default_rng(3), np.arange(0, 600, 4)
    noise, variances = rng.normal(0, 0.05, len(at_s)), np.full(len(at_s), 0.05**2)
    steady = wandering(at_s, noise, variances)
    drifting = wandering(at_s, noise + np.log(slowness(rng, 600, DRIFT)[at_s]), variances)
    assert steady.drift < 0.02
    assert drifting.drift == pytest.approx(DRIFT, rel=0.3)
    assert drifting.error > 2 * steady.error
