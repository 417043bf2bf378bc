"""Layouts at the peaks of a week. A 1g slice sustains 100 requests a second."""

import json

import pytest

from migload import BadInput, compare, load_scenario, plan, simulate
from migload.profiles.rows import write_profile
from migload.scenario.files import build_scenario
from support.brute_force import row
from support.commands import migload
from support.scenarios import write_scenario
from support.traffic import days, series

# With arrivals at random, 1% of requests wait over 90 ms at this load of a queue whose service takes 10 ms.
FULL_RPS = 77.5


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr("migload.planning.checking.forecast._MOST_REQUESTS", 100_000)
    monkeypatch.setattr("migload.planning.checking.given._PLAYED_SLICES", 4)


@pytest.fixture
def week(tmp_path):
    """Each model peaks at an hour of its own."""
    write_profile(tmp_path / "profile.csv", [row(), row("n")])
    arrivals = series(tmp_path, 5, m=days(7, 50, 400, 5, peak_hour=6), n=days(7, 20, 200, 5, peak_hour=18))
    workloads = [{"model": name, "arrivals": arrivals, "slo": "p99=100ms"} for name in "mn"]
    return {"workloads": workloads, "routing": "random", "profile": str(tmp_path / "profile.csv")}


def gpus(**counts):
    return {"gpus": [{"count": n, "slices": [{"slice": "7x1g", "models": m}]} for m, n in counts.items()]}


def test_the_refusal_of_a_week_names_the_way_on_which_gives_the_spare_capacity(week, tmp_path):
    file = write_scenario(
        tmp_path, *week.pop("workloads"), **week, duration=None, layouts={"own": gpus(m=1, n=1)}
    )
    refused = migload("simulate", file)
    assert refused.returncode == 2 and "simulate --peak" in refused.stderr
    done = migload("simulate", file, "--peak", "--rate-scale", "1.5", "--json", "--out", tmp_path / "out")
    (layout,) = json.loads(done.stdout)["layouts"]
    assert (done.returncode, layout["verdict"], layout["predicted"]["n"]["verdict"]) == (1, "missed", "met")
    holds = [1 + model["spare"] for model in layout["models"].values()]
    assert holds == pytest.approx([7 * FULL_RPS / 600, 7 * FULL_RPS / 300], rel=0.03)
    assert "'m' can take only" in migload("report", tmp_path / "out").stdout


def test_a_large_fleet_and_its_loss_are_judged_by_the_load_of_each_slice(week, tmp_path):
    scenario = build_scenario(week | {"layouts": {"own": gpus(m=100, n=2) | {"survive": "gpu"}}})
    (layout,) = simulate(scenario, peak=True, rate_scale=3, out=tmp_path / "out").layouts
    m, n = layout.models.values()
    assert 1 + m.spare == pytest.approx(700 * FULL_RPS / 1200, rel=0.04)
    assert (1 + n.spare, 1 + n.spare_after_loss) == pytest.approx(
        (14 * FULL_RPS / 600, 7 * FULL_RPS / 600), rel=0.04
    )
    assert layout.verdict == "missed"


def test_compare_takes_the_week_and_sees_that_shared_slices_need_not_hold_both_peaks_at_once(week, tmp_path):
    few = {"slices": [{"slice": "4x1g", "models": "m"}, {"slice": "3x1g", "models": "n"}]}
    scenario = build_scenario(week | {"layouts": {"apart": few, "shared": "7x1g", "unprofiled": "7g"}})
    study = compare(scenario, profile=week["profile"], out=tmp_path / "out")
    ranks = [(layout.name, layout.rank, layout.verdict) for layout in study.layouts]
    assert ranks == [("shared", 1, "met"), ("apart", 2, "missed"), ("unprofiled", None, "failed")]
    with pytest.raises(BadInput, match="Remove --tune"):
        compare(scenario, profile=week["profile"], tune=True)


def test_a_planned_chain_passes_at_the_peaks_of_its_week(week, tmp_path, monkeypatch):
    monkeypatch.setattr("migload.planning.sizing.offers._SCREEN_REQUESTS", 10_000)
    monkeypatch.setattr("migload.planning.sizing.offers._FINAL_REQUESTS", 30_000)
    week["workloads"][1] = {"model": "n", "after": "m", "slo": "end_to_end.p99=200ms"}
    planned = plan(build_scenario(week), percentile=90, out=tmp_path / "plan")
    layouts = build_scenario(week).model_copy(
        update={"layouts": load_scenario(tmp_path / "plan" / "scenario.yaml").layouts}
    )
    (layout,) = simulate(layouts, peak=True, percentile=90, out=tmp_path / "out").layouts
    assert layout.models["n"].rate == planned.models["n"].rate < 400
    assert planned.holds / 1.03 <= layout.holds < 1.2 * planned.holds
