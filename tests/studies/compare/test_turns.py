import math

import pytest

from migload.scenario.files import build_scenario
from migload.studies.capacity.options import SearchOptions
from migload.studies.compare.study import LayoutComparison
from migload.studies.compare.turns import share_after, there_and_back
from migload.studies.runner import TrialRunner
from support.commands import ROOT


def visits(names, change_s):
    shares, order = dict.fromkeys(names, 0), ""
    for name, passes in there_and_back(names, lambda name: shares[name] < 1):
        shares[name] = share_after(passes, 120, change_s)
        order += name
    return order


@pytest.mark.parametrize(
    ("names", "change_s", "order"),
    [
        ("ABC", 30, "ABC"),
        ("ABC", 20, "ABCBA"),
        ("AB", 10, "ABABA"),
        ("AB", 0, "ABABABA"),
        ("A", 0, "A"),
    ],
)
def test_layouts_take_as_many_turns_as_a_change_of_layout_affords(names, change_s, order):
    assert visits(names, change_s) == order


def test_repeats_that_mirror_each_other_take_turns_only_for_more_than_two_passes():
    assert [share_after(1, 120, change_s, mirrored=True) for change_s in (20, 10)] == [1, 0.25]


@pytest.mark.slow
def test_equal_layouts_come_out_equal_on_a_host_that_keeps_slowing(tmp_path, monkeypatch):
    simulated, clock = TrialRunner._simulated, []

    def slowing(runner, purpose, scale, scenario, profile):
        """The capacity falls by 1% in each second of load."""
        saved = simulated(runner, purpose, scale, scenario.scaled(math.exp(sum(clock) / 100)), profile)
        saved.trial.answered_rps = None
        clock.append(saved.trial.cost_s)
        return saved

    def difference(change_s):
        clock.clear()
        monkeypatch.setattr(LayoutComparison, "_change_s", lambda study: change_s)
        workloads = [{"model": "bert", "rate": 150, "slo": "p99=100ms"}]
        content = {"duration": 2, "warmup": 0, "workloads": workloads, "layouts": {"a": "2g", "b": "2g"}}
        options = SearchOptions(profile=ROOT / "examples" / "made-up-profile.csv", max_time_s=40)
        study = LayoutComparison(build_scenario(content), tmp_path / str(change_s), options).run()
        rps = {layout.name: layout.capacity_rps for layout in study.layouts}
        return abs(math.log(rps["a"] / rps["b"]))

    monkeypatch.setattr(TrialRunner, "_simulated", slowing)
    assert difference(change_s=60) > 0.3
    assert difference(change_s=1) < 0.1
