"""Spikes, windows and percentiles. By the latency share, a GPU takes exactly 700 requests a second."""

import numpy as np
import pytest

from migload import BadInput, plan
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from support.brute_force import row
from support.traffic import days, series

pytestmark = pytest.mark.usefixtures("short_samples")

STORM = "2025-03-04 14:00:00..2025-03-04 14:05:00"


def planned(arrivals, *others, **flags):
    workloads = [{"model": "m", "slo": "p99=100ms", "arrivals": arrivals}, *others]
    profile = Profile([row(), row("n")])
    return plan(build_scenario({"workloads": workloads}), profile, latency_share=0.45, **flags)


@pytest.fixture
def stormy(tmp_path):
    rates = days(2, 500, 2000, step_minutes=5)
    rates[288 + 14 * 12] = 4000
    return series(tmp_path, 5, m=rates)


def test_a_retry_storm_is_named_with_the_fleet_without_it(stormy, tmp_path):
    result = planned(stormy, out=tmp_path / "plan")
    (spike,) = result.spikes.found
    assert (result.gpu_count, result.spikes.gpu_count) == (6, 3)
    assert (spike.window, spike.length_s, spike.multiple) == (STORM, 300, pytest.approx(2))
    assert "One short spike sets the size" in (tmp_path / "plan" / "report.html").read_text()


@pytest.mark.parametrize("window", [STORM, "2025-03-04T14:00..14:05", "1d14h .. 1d14h5m"])
def test_a_window_is_left_out_of_a_whole_chain_and_its_time_is_counted(stormy, window):
    result = planned(stormy, {"model": "n", "after": "m", "slo": "p99=100ms"}, leave_out=window)
    assert [size.rate for size in result.models.values()] == pytest.approx([2000, 2000])
    assert (result.spikes, result.uncovered.left_out_s, result.uncovered.over_s) == (None, 300, 300)
    assert result.uncovered.request_shares["n"] == pytest.approx(4000 * 300 / (1250 * 2 * 86400), rel=0.01)


def test_a_percentile_says_how_long_the_traffic_is_more_than_the_fleet_takes(tmp_path):
    rates = np.random.default_rng(1).permutation(np.linspace(1001, 2000, 1000))
    result = planned(series(tmp_path, m=rates), percentile="p90")
    size = result.models["m"]
    assert size.rate == pytest.approx(1900) and result.spikes is None
    assert (result.uncovered.left_out_s, result.uncovered.over_s) == (
        6000,
        60 * sum(rates > size.capacity_rps + 0.1),
    )


def test_a_burst_in_a_log_is_a_spike_and_chance_is_none(tmp_path):
    random = np.random.default_rng(1)
    calm_s, burst_s = random.uniform(0, 3600, 36_000), random.uniform(610, 670, 54_000)
    for times_s, windows in ((calm_s, None), (np.append(calm_s, burst_s), ["10m..12m"])):
        (file := tmp_path / f"{len(times_s)}.csv").write_text(
            "\n".join(["time_s", "0", *map(str, np.sort(times_s))])
        )
        spikes = planned({"trace": {"file": str(file), "factor": 1 if windows else 100}}).spikes
        assert (spikes and [spike.window for spike in spikes.found]) == windows


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"leave_out": "tuesday"}, "not a window"),
        ({"leave_out": "2025-03-04 14:00"}, "not a window"),
        ({"leave_out": "2h..1h"}, "must end after"),
        ({"leave_out": "2024-03-04 14:00..14:05"}, "outside the traces.*2025-03-03 00:00:00..2025-03-05"),
        ({"leave_out": "2025-03-04 14:00+01:00..14:05"}, "no time zone"),
        ({"leave_out": "0s..3d"}, "leaves no minute"),
        ({"percentile": 0.99}, "50"),
    ],
)
def test_a_window_that_means_nothing_is_refused(stormy, flags, message):
    with pytest.raises(BadInput, match=message):
        planned(stormy, **flags)
