"""A model's own KServe server, known only by its latency at each concurrency."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from migload import plan
from migload.common.errors import BadInput
from migload.planning.folder import planned_content
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from migload.simulation.blackbox.queue import serve_by_load
from migload.simulation.simulate import simulate
from migload.studies.profile.black_box import at_once
from support.brute_force import row

SERVER = {"command": ["box", "{port}", "{max_batch}"], "protocol": "http", "max_batch": 8}


def profile(workers, side_by_side):
    """Of a server whose workers each take 10 ms for a request."""
    return Profile(
        row("m", batch=n, latency_ms=10 * max(1, n / workers), at_once=min(n, side_by_side))
        for n in (1, 2, 4, 8, 16, 32, 64)
    )


def scenario(*workloads, layout="1g"):
    content = {"duration": 600, "models": {"m": SERVER}, "layouts": {"l": layout} if layout else {}}
    return build_scenario(content | {"workloads": [{"model": "m"} | keys for keys in workloads]})


@pytest.mark.parametrize(("side_by_side", "mean_ms"), [(1, 15), (64, 20)], ids=["M/D/1", "processor sharing"])
def test_servers_of_one_throughput_wait_as_their_order_of_service_says(side_by_side, mean_ms):
    result = simulate(scenario({"rate": 50}), profile(1, side_by_side)).summary().workloads["m"]
    assert result.latency_ms.mean == pytest.approx(mean_ms, rel=0.04)


def test_four_workers_answer_a_burst_four_at_a_time_and_that_shows_their_number():
    done_s, busy_s = serve_by_load(np.zeros(16), np.ones(16), np.array([100.0, 200, 300, 400]), 4)
    assert done_s == pytest.approx(np.repeat([0.01, 0.02, 0.03, 0.04], 4))
    assert (busy_s, at_once(done_s)) == pytest.approx((0.04, 4))


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_all_work_is_done_once_and_none_before_it_came(seed, side_by_side):
    rng = np.random.default_rng(seed)
    at_s, work = np.sort(rng.uniform(0, 20, 30).round()), rng.exponential(1, 30)
    done_s, busy_s = serve_by_load(at_s, work, np.array([2.0]), side_by_side)
    assert np.all(done_s >= at_s + work / 2 - 1e-9) and busy_s == pytest.approx(work.sum() / 2)


def test_it_is_planned_with_no_setting_that_was_not_profiled():
    given = scenario({"rate": 500, "slo": "p99=60ms"}, layout=None)
    result = plan(given, profile(2, 2))
    entries = [entry for gpu in result.gpus for entry in gpu.slices]
    assert (len(entries), entries[0].slice_keys) == (4, {})
    assert simulate(build_scenario(planned_content(given, result)), profile(2, 2)).summary().verdict == "met"


def test_what_its_profile_cannot_tell_is_refused():
    with pytest.raises(BadInput, match="its own 'max_batch' of 8, and not with 4"):
        simulate(scenario({"rate": 1}, layout={"slice": "1g", "max_batch": 4}), profile(1, 1))
    with pytest.raises(BadInput, match="unlike requests"):
        simulate(scenario({"rate": 1}, {"name": "large", "rate": 1, "batch": 16}), profile(1, 1))
    with pytest.raises(BadInput, match="on its own server"):
        simulate(scenario({"rate": 1}), Profile([row("m", latency_ms=1)]))
