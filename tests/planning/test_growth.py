"""The months ahead. By the latency share, a GPU of seven slices takes exactly 700 requests a second."""

import csv
import math

import numpy as np
import pytest

from migload import BadInput, plan
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario, scenario_content
from migload.scenario.growth import grown_by, parse_growth
from support.brute_force import row
from support.traffic import series

pytestmark = pytest.mark.usefixtures("short_samples")

PROFILE = Profile([row(), row("n")])


def scenario(*workloads):
    return build_scenario({"workloads": [{"model": "m", "slo": "p99=100ms"} | own for own in workloads]})


def exact(*workloads, **flags):
    return plan(scenario(*workloads), PROFILE, latency_share=0.45, **flags)


def counts(result):
    return [month.gpu_count for month in result.growth]


@pytest.mark.parametrize(
    ("text", "in_a_year"),
    [
        ("6%/month", 1.06**12),
        (" +6 % per Month ", 1.06**12),
        ("80% a year", 1.8),
        ("\N{MINUS SIGN}2.5%/mo", 0.975**12),
        ("10% quarterly", 1.1**4),
        ("2x/yr", 2),
        (0, 1),
    ],
)
def test_growth_compounds_however_it_is_written(text, in_a_year):
    assert grown_by(growth := parse_growth(text), 12) == pytest.approx(in_a_year)
    stored = build_scenario(scenario_content(scenario({"rate": 1, "growth": text})))
    assert stored.workloads[0].growth == growth


@pytest.mark.parametrize(
    ("workload", "flags", "message"),
    [
        ({"growth": "6%"}, {}, "write 6%/month or 6%/year"),
        ({"growth": 0.06}, {}, "cannot be read as growth"),
        ({}, {"growth": "6,5%/month"}, "cannot be read as growth"),
        ({}, {"growth": "6%/week"}, "cannot be read as growth"),
        ({}, {"growth": "-100%/year"}, "no traffic"),
        ({}, {"growth": "6000%/month"}, "over the limit"),
        ({}, {"growth": "6%/month", "months": 121}, "120"),
        ({}, {"months": 6}, "needs growth"),
        (
            {"growth": "6%/month"},
            {"assume": {"h100-80gb": 2}, "gpu_type": ["a100-80gb", "h100-80gb"]},
            "one type",
        ),
    ],
)
def test_growth_that_cannot_be_planned_is_refused(tmp_path, workload, flags, message):
    with pytest.raises(BadInput, match=message):
        exact({"rate": 100} | workload, out=tmp_path / "plan", **flags)
    assert not (tmp_path / "plan").exists()


def test_a_later_step_has_no_growth_of_its_own():
    with pytest.raises(BadInput, match="first step"):
        scenario({"rate": 1}, {"model": "n", "after": "m", "growth": "1%/month"})


def test_the_budget_says_what_to_buy_and_by_when(tmp_path):
    result = exact({"rate": 1200}, growth="6%/month", prices={"a100-80gb": 2}, out=tmp_path)
    assert counts(result) == [math.ceil(1200 * 1.06**month / 700) for month in range(13)]
    assert (result.runs_out.month, result.runs_out.gpu_count) == (3, 2)
    rows = list(csv.DictReader((tmp_path / "growth.csv").read_text().splitlines()))
    assert {row["month"]: row["gpus_to_buy"] for row in rows if row["gpus_to_buy"] != "0"} == {
        "3": "1",
        "10": "1",
    }
    assert float(rows[-1]["cost_per_month"]) == 4 * 2 * 730
    assert "runs out in month 3" in (tmp_path / "report.html").read_text()


def test_a_fleet_must_be_cut_again_when_one_model_grows_as_another_shrinks():
    result = exact(
        {"rate": 350}, {"model": "n", "rate": 900, "growth": "-10%/month"}, growth="15%/month", months=3
    )
    assert (counts(result), result.runs_out.month) == ([2] * 4, None)
    assert result.runs_out.as_cut_month == 1 + int(math.log(result.models["m"].capacity_rps / 350, 1.15))


def test_a_budget_runs_out_and_a_month_past_the_limits_says_why():
    result = exact({"rate": 1000}, growth="5x/month", gpus=10)
    assert counts(result) == [2, 8, 36, 179, 893, 4465, None]
    assert result.runs_out.month == 2 and "limit is 10,000" in result.growth[-1].problem


@pytest.mark.parametrize("case", ["steady", "mix", "chain", "bursts"])
def test_a_month_has_the_fleet_of_a_plan_for_its_traffic(tmp_path, case):
    first, *others = {
        "steady": [{"rate": 3000}, {"model": "n", "rate": 2000}],
        "mix": [{"rate": 3000, "slo": "p99=40ms"}, {"name": "bulk", "rate": 2000, "slo": "p99=2s"}],
        "chain": [{"rate": 2000}, {"model": "n", "after": "m", "slo": "end_to_end.p99=200ms"}],
        "bursts": [{"arrivals": series(tmp_path, m=np.array([50, 500, 200])) | {"gamma": {"cv": 2}}}],
    }[case]
    flags = {"headroom": "10%", "survive_gpu_loss": case == "steady"}
    given = scenario(first | {"growth": "70%/month"}, *others)
    later = given.model_copy(update={"workloads": (given.workloads[0].scaled(1.7), *given.workloads[1:])})
    today, grown = counts(plan(given, PROFILE, months=1, **flags))
    assert today < grown == plan(later, PROFILE, months=0, **flags).gpu_count


def test_the_fleet_that_exists_runs_out_and_whole_nodes_are_bought(tmp_path):
    exact({"rate": 2000}, gpus_per_node=4, out=tmp_path / "old")
    result = exact(
        {"rate": 3000}, gpus_per_node=4, start_from=tmp_path / "old", growth="100%/quarter", months=3
    )
    assert (result.runs_out.gpu_count, result.runs_out.month) == (4, 0)
    assert (counts(result), [month.gpus_to_buy for month in result.growth]) == ([8, 8, 8, 12], [4, 0, 0, 4])
