"""Searches over a chain, on simulated servers whose limit is known."""

import pytest

from migload.profiles.rows import write_profile
from migload.scenario.files import build_scenario, scenario_content
from migload.studies.capacity.answer import capacity_answer
from migload.studies.capacity.document import CapacityStudy
from migload.studies.capacity.options import SearchOptions
from migload.studies.capacity.report import write_capacity_report
from migload.studies.compare.study import LayoutComparison
from migload.studies.digest import base_rates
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
    assert "where n misses end to end P99 <= 30ms first" in study.answer
    assert "n: P99 end to end against load" in (tmp_path / "out" / "report.html").read_text()


def test_a_study_gives_each_step_its_share_and_each_chain_its_times(tmp_path):
    write_profile(tmp_path / "p.csv", [row("m", latency_ms=10), row("n", latency_ms=2)])
    first = {"model": "m", "rate": 50, "arrivals": "constant"}
    last = {"model": "n", "after": "m", "share": "40%", "slo": "end_to_end.p90=30ms"}
    layouts = {"one": layout(1, 1), "two": layout(1, 2)}
    scenario = build_scenario({"workloads": [first, last], "layouts": layouts, "duration": 20})
    options = SearchOptions(profile=tmp_path / "p.csv", interference=True)
    best = LayoutComparison(scenario, tmp_path / "out", options).run().layouts[0]
    assert (base_rates(scenario), best.capacity_rps) == ({"m": 50, "n": 20}, pytest.approx(100, rel=0.1))
    assert best.interference[1].alone.offered_rps == pytest.approx(20, rel=0.15)
    assert best.reference.goodput_rps == best.reference.offered_rps

    alone = next(trial for trial in best.trials if trial.purpose == "alone")
    sweep = CapacityStudy(scenario=scenario_content(scenario), base_rps=50, rates=[50], rps=50, scale=1)
    sweep.trials = [alone, best.reference.model_copy(update={"purpose": "sweep"})]
    write_capacity_report(sweep, tmp_path)
    assert "| 50.0 | n | end to end | 12.0 | 12.0 |" in (tmp_path / "capacity.md").read_text()
    assert not alone.checks and "no SLO" not in capacity_answer(sweep)
