import numpy as np
import pytest
from scipy import stats

from migload.common.errors import BadInput
from migload.load.schedules.pacing import FAR_NS, Pacer
from migload.load.schedules.routing import picker, route_sequence
from migload.load.schedules.schedule import arrival_plan, arrival_times, check_size, mean_rate, run_length_s
from migload.scenario.files import build_scenario


def scenario(**keys):
    return build_scenario({"workloads": [{"model": "m"} | keys]})


def times(duration_s=100, warmup_s=0, seed=1, **keys):
    return (
        arrival_times(scenario(**keys).workloads[0], seed=seed, warmup_s=warmup_s, duration_s=duration_s)
        / 1e9
    )


def until(pacer, end_s):
    taken = [pacer.take()]
    while taken[-1][-1] < end_s * 1e9:
        taken.append(pacer.take())
    taken = np.concatenate(taken)
    return taken[taken < end_s * 1e9] / 1e9


def test_constant_arrivals_are_exact():
    drawn = times(10, 2, rate=200, arrivals="constant")
    assert drawn - drawn[0] == pytest.approx(np.arange(2400) / 200, abs=2e-9)


def test_constant_workloads_each_have_a_seeded_phase():
    def phases(seed):
        workloads = (scenario(name=f"w{n}", rate=1, arrivals="constant").workloads[0] for n in range(25))
        return [arrival_times(w, seed=seed, warmup_s=0, duration_s=1).item() / 1e9 for w in workloads]

    assert phases(1) == phases(1) != phases(2)
    assert np.histogram(phases(1), bins=10, range=(0, 1))[0].max() <= 6


def test_poisson_gaps_are_exponential_and_seeded():
    drawn = times(rate=200)
    assert stats.kstest(np.diff(drawn), "expon", args=(0, 1 / 200)).pvalue > 0.01
    assert np.array_equal(drawn, times(rate=200))
    assert not np.intersect1d(drawn, times(rate=200, seed=2)).size
    assert not np.intersect1d(drawn, times(rate=200, name="other")).size


def test_gamma_gaps_have_the_chosen_burstiness():
    gaps = np.diff(times(rate=1000, arrivals={"gamma": {"cv": 2}}))
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((0.001, 2), rel=0.03)


def test_bursts_keep_the_mean_and_are_silent_between():
    drawn = times(rate=200, arrivals={"bursts": {"on": "1s", "off": "4s"}})
    assert len(drawn) == pytest.approx(20_000, rel=0.03)
    assert (drawn % 5).max() <= 1


def test_a_day_swings_from_its_trough_to_its_peak():
    drawn = times(rate=1000, arrivals={"process": "constant", "daily": {"period": "100s", "trough": "25%"}})
    counts = np.bincount(drawn.astype(int))
    assert (counts[0], counts[50], counts.mean()) == pytest.approx((400, 1600, 1000), rel=0.01)


def test_stages_hold_ramp_and_rest():
    stages = [{"duration": "2s", "rate": 100}, {"duration": "2s", "rate": 300, "ramp": True}]
    stages += [{"duration": "1s", "rate": 0}, {"duration": "1s", "rate": 50}]
    arrivals = {"process": "constant", "stages": stages}
    assert run_length_s(scenario(arrivals=arrivals)) == 6
    assert np.bincount(times(6, 1, arrivals=arrivals).astype(int)) == pytest.approx(
        [100, 100, 100, 150, 250, 0, 50], abs=1
    )


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "t.csv").write_text("time_s\n10\n10.5\n10.75\n14\n")
    return {"file": str(tmp_path / "t.csv"), "spread": False}


def test_a_trace_plays_once_after_a_warmup_that_uses_none_of_it(trace):
    length_s = run_length_s(scenario(arrivals={"trace": trace}))
    drawn = times(length_s, 20, arrivals={"trace": trace})
    assert drawn[drawn >= 20] == pytest.approx([20, 20.5, 20.75, 24])
    assert 5 < np.sum(drawn < 20) < 30
    assert len(times(100, arrivals={"trace": trace})) == 4


def test_a_trace_can_be_sped_up_or_scaled_and_repeated(trace):
    assert times(arrivals={"trace": trace | {"speed": 2}}) == pytest.approx([0, 0.25, 0.375, 2])
    assert len(times(10, rate=40, arrivals={"trace": trace | {"scale": "time"}})) == pytest.approx(400, abs=1)
    assert mean_rate(scenario(arrivals={"trace": trace}).scaled(2).workloads[0]) == pytest.approx(2)


@pytest.mark.parametrize("arrivals", ["constant", {"gamma": {"cv": 3}}, "trace"])
def test_workers_split_a_schedule_without_changing_it(arrivals, trace):
    keys = {"rate": 100, "arrivals": {"trace": trace} if arrivals == "trace" else arrivals}
    plan = arrival_plan(scenario(**keys).workloads[0], 1)
    shares = [until(Pacer(plan, 1, worker, 3), 21) for worker in range(3)]
    assert np.array_equal(np.sort(np.concatenate(shares)), times(20, 1, **keys))


def test_poisson_workers_are_independent_and_add_up():
    plan = arrival_plan(scenario(rate=300).workloads[0], 1)
    merged = np.sort(np.concatenate([until(Pacer(plan, 0, worker, 3), 50) for worker in range(3)]))
    assert stats.kstest(np.diff(merged), "expon", args=(0, 1 / 300)).pvalue > 0.01


def test_retuning_changes_the_rate_from_that_moment():
    pacer = Pacer(arrival_plan(scenario(rate=10, arrivals="constant").workloads[0], 1), 0)
    first_ns, batch = (planned := pacer.take())[0], len(planned)
    faster = pacer.retune(first_ns + 250_000_000, 2, batch - 3)[:2]
    assert (faster - first_ns) / 1e9 == pytest.approx([0.275, 0.325])
    assert pacer.retune(first_ns + 300_000_000, 0, batch - 4)[0] == FAR_NS
    assert pacer.retune(5_000_000_000, 1, batch - 4)[:2] / 1e9 == pytest.approx([5.05, 5.15])


def test_too_many_requests_are_refused_at_once():
    with pytest.raises(BadInput, match="limit"):
        check_size(scenario(rate=1e6), 86400)


def test_round_robin_follows_the_weights_in_every_stretch():
    chosen = route_sequence("round-robin", [3, 2, 2], 700, 1)
    assert all(np.bincount(window).tolist() == [3, 2, 2] for window in chosen.reshape(-1, 7))
    pick = picker("round-robin", [0, 1, 2], [3, 2, 2], [], [1])
    assert [pick() for _ in range(700)] == chosen.tolist()


def test_random_routing_follows_the_weights_on_average():
    assert route_sequence("random", [1, 3], 20_000, 1).mean() == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("count", [3, 10_000])
def test_random_routing_makes_the_draws_of_numpy(count):
    weights = np.random.default_rng(0).lognormal(0, 3, count)
    drawn = np.random.default_rng(1).choice(count, 20_000, p=weights / sum(weights))
    assert (route_sequence("random", weights, 20_000, 1) == drawn).all()


def test_least_outstanding_avoids_the_busy_server_and_shares_ties():
    pick = picker("least-outstanding", [0, 1, 2], [1, 1, 1], [5, 0, 0], [1])
    assert [pick() for _ in range(4)] == [1, 2, 1, 2]
