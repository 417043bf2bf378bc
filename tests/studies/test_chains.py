"""Searches over a chain, on simulated servers whose limit is known."""

import pytest

from migload.profiles.rows import write_profile
from migload.scenario.files import build_scenario
from migload.studies.capacity.options import SearchOptions
from migload.studies.capacity.study import CapacitySearch
from migload.studies.compare.study import LayoutComparison
from support.brute_force import row


def layout(first, last):
    return [{"slice": "1g", "models": ["m"], "count": first}, {"slice": "1g", "models": ["n"], "count": last}]


def test_layouts_are_ranked_by_the_chains_that_they_hold_and_the_slow_step_is_named(tmp_path):
    write_profile(tmp_path / "p.csv", [row("m", latency_ms=10), row("n", latency_ms=2)])
    first = {"model": "m", "rate": 50, "arrivals": "constant"}
    last = {"model": "n", "after": "m", "slo": "end_to_end.p99=30ms"}
    layouts = {"wrong": layout(1, 2), "right": layout(2, 1)}
    options = SearchOptions(profile=tmp_path / "p.csv", interference=True, repeats=2)
    scenario = build_scenario({"workloads": [last, first], "layouts": layouts, "duration": 5})
    study = LayoutComparison(scenario, tmp_path / "out", options).run()
    best, other = study.layouts
    assert (best.name, study.base_rps) == ("right", 50)
    assert (best.capacity_rps, other.capacity_rps) == pytest.approx((200, 100), rel=0.1)
    assert (other.capacity.workload, other.capacity.step) == ("n", "m")
    assert best.workloads["n"].end_to_end_ms.p99 == pytest.approx(12)
    assert {cost.workload: cost.alone.p99_ms for cost in best.interference} == {"m": 10, "n": 2}
    assert "A chain counts as one request" in study.answer
    assert "n: P99 end to end against load" in (tmp_path / "out" / "report.html").read_text()


def test_a_sweep_gives_each_step_its_share_and_each_chain_its_times(tmp_path):
    write_profile(tmp_path / "p.csv", [row("m", latency_ms=10), row("n", latency_ms=2)])
    first = {"model": "m", "rate": 50, "arrivals": "constant"}
    last = {"model": "n", "after": "m", "share": "40%", "slo": "end_to_end.p90=30ms"}
    scenario = build_scenario({"workloads": [first, last], "layouts": {"l": layout(1, 1)}, "duration": 20})
    options = SearchOptions(profile=tmp_path / "p.csv", interference=True, rates=[40, 80])
    study = CapacitySearch(scenario, None, tmp_path / "out", options).run()
    assert study.workload_rps == pytest.approx({"m": 80, "n": 32}) and "no SLO" not in study.answer
    assert study.interference[1].alone.offered_rps == pytest.approx(20, rel=0.15)
    assert all(trial.goodput_at_rate == trial.rps for trial in study.trials if trial.purpose == "sweep")
    assert "| 80.0 | n | end to end | 12.0 | 12.0 |" in (tmp_path / "out" / "capacity.md").read_text()
