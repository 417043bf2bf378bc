"""A plan says why it has its size. By the latency share, a 1g slice sustains 100 requests a second."""

import re
from functools import partial

import numpy as np
import pytest

from migload import plan
from migload.planning.report import charts, explanation, sentences, tables
from migload.planning.report.page import print_plan
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from support import fleets
from support.brute_force import row
from support.fleets import steady
from support.traffic import series

# The solver's limit is wall time, of which a busy machine gives it little.
by_share = partial(fleets.by_share, time_limit_s=100)


def steps(result):
    return {step.cause: step.gpus for step in result.explanation.steps}


def rows(grid):
    return [[str(cell) for cell in cells] for cells in grid.rows]


def two_peaks(folder, hours):
    """'ranker' needs 3.4 GPUs from 14:00, and 'b' 3 from 21:00. At other times each needs a slice."""
    minute = np.arange(60 * hours) % 1440 if hours > 1 else np.arange(60) * 24
    ranker, b = (np.where(abs(minute - 60 * at - 30) < 25, top, 100) for at, top in ((14, 2380), (21, 2100)))
    folder.mkdir()
    own = {"arrivals": series(folder, ranker=ranker, b=b), "slo": {"p99": "100ms"}}
    scenario = build_scenario(
        {"workloads": [{"name": "ranker", "model": "bert"} | own, {"model": "b"} | own]}
    )
    return by_share(scenario, [row("bert"), row("b")], out=folder / "plan"), folder / "plan"


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    return two_peaks(tmp_path_factory.mktemp("week") / "in", 7 * 24)


def test_peaks_that_do_not_coincide_explain_7_gpus_over_hours_of_4(week):
    result, _ = week
    assert (result.gpu_count, max(result.hourly.gpus)) == (7, 4)
    mean = (200 + (2280 + 2000) * 49 / 1440) / 700
    busiest = {"peak": 2480 / 700, "margin": 2480 / 700, "slo": 2480 / 700}
    assert steps(result) == pytest.approx({"mean": mean, **busiest, "apart": 6.4, "whole": 7}, abs=1e-4)
    assert [cells[1:] for cells in rows(explanation.causes(result))] == [
        ["0.5", "0.5"],
        ["+3.0", "3.5"],
        ["+2.9", "6.4"],
        ["+0.6", "7.0"],
    ]


def test_the_terminal_and_the_page_give_the_cause_the_busiest_hour_and_both_names(week, capsys):
    print_plan(*week)
    page = (week[1] / "report.html").read_text().replace("&#39;", "'")
    for text in (" ".join(capsys.readouterr().out.split()), page):
        assert "'bert' (workload 'ranker') takes the most" in text
        assert "The busiest minute, at 2025-03-03 14:06:00" in text
        assert "Peaks that do not coincide" in text
        assert "The busiest hour, from 2025-03-03 14:00:00, needs 4 of these GPUs" in text
    assert "Load and SLOs" in page and "the trace ranker-b.csv" in page
    assert rows(explanation.models(week[0], wide=False))[0][:3] == ["bert", "ranker", "2,380/s"]


def test_a_weeks_page_is_little_larger_than_an_hours(week, tmp_path):
    hour, long = ((folder / "report.html").read_text() for _, folder in (two_peaks(tmp_path / "in", 1), week))
    assert len(long) - len(hour) < 40_000
    assert not re.search(r"<(script|link|img)[^>]* (src|href)=\"(?!data:)", long)


def test_a_year_of_hours_is_thinned_and_keeps_its_peak(week):
    gpus = [1] * 8760
    gpus[5003] = 7
    (line,) = charts.by_hour(week[0], "", "Needed", gpus).traces
    assert (len(line["y"]) <= 361, max(line["y"]), line["x"][-1]) == (True, 7, 8760)


def test_each_step_and_each_other_fleet_is_the_plan_with_those_flags():
    def planned(**rules):
        return by_share(steady(a=2000, b=1300), [row("a"), row("b")], headroom=0.2, **rules)

    rules = {"gpus_per_node": 4, "survive_node_loss": True}
    result = planned(**rules)
    counts = [planned().gpu_count, planned(gpus_per_node=4).gpu_count, result.gpu_count]
    assert [steps(result)[cause] for cause in ("whole", "nodes", "loss")] == counts == [6, 8, 12]
    assert (steps(result)["slo"], steps(result)["headroom"]) == pytest.approx((33 / 7, 1.2 * 33 / 7))
    others = {fleet.gpu_count: fleet.holds for fleet in result.explanation.others}
    assert {n: others[n] for n in (8, 16)} == pytest.approx(
        {n: planned(gpus=n, **rules).holds for n in (8, 16)}
    )


def test_a_budget_that_is_too_small_says_what_one_more_gpu_buys():
    result = by_share(steady(a=2000), [row("a")], gpus=2)
    assert (
        explanation.next_one(result) == "With one more GPU it would take about 105%, and with one fewer 35%."
    )


def test_each_figure_says_what_it_assumes_of_the_headroom():
    result = by_share(steady(a=4375), [row("a")], headroom=0.2)
    assert "128% of the traffic by the --latency-share rule. That uses up its 20%" in sentences.margin(result)
    assert rows(explanation.fleets(result)) == [
        ["1 fewer", "7", "112%", "93%"],
        ["As planned", "8", "128%", "106%"],
        ["1 more", "9", "144%", "120%"],
    ]
    assert ["20% more traffic, so 144% with the headroom", "9"] in rows(tables.what_ifs(result))


@pytest.mark.usefixtures("short_samples")
def test_the_margin_and_the_slo_take_what_the_capacities_lost():
    workload = {"model": "m", "rate": 3500, "slo": {"p50": "1s", "p95": "40ms"}}
    result = plan(build_scenario({"workloads": [workload]}), Profile([row(drift=None)]))
    capacity_rps = result.gpus[0].slices[0].capacity_rps
    expected = {"mean": 5, "peak": 5, "margin": 5.5, "slo": 500 / capacity_rps, "whole": result.gpu_count}
    assert {cause: steps(result)[cause] for cause in expected} == pytest.approx(expected, rel=1e-3)
    assert sentences.opening(result).endswith("within p95 <= 40ms, which is the bound that decides.")
