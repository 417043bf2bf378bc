"""What a comparison does to an A100's MIG mode. Its layouts are applied, and no server is started."""

import pytest

from migload.run.options import RunOptions
from migload.scenario.files import build_scenario
from migload.serving.slices import plan_slices, reserve_slices
from migload.studies.capacity.options import SearchOptions
from migload.studies.compare.answer import comparison_answer, comparison_warnings
from migload.studies.compare.study import LayoutComparison
from support.triton import echo_model

LAYOUTS = {"halves": "4g+3g", "whole": [{"slice": "gpu", "max_batch": 4}], "sevenths": "7x1g"}


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Gives the study's document, and the first slice of each layout that was applied."""
    echo_model(tmp_path / "model_repository", "m")
    applied = []

    def measure(study, entry, repeat, passes):
        with reserve_slices(plan_slices(study.scenario, entry.name), tmp_path, yes=True) as held:
            applied.append(held.slices[0].name)
        entry.finished = repeat + 1

    def run(repeats=1):
        content = {"workloads": [{"model": "m", "rate": 1, "slo": "p99=1s"}], "layouts": LAYOUTS}
        scenario = build_scenario(content | {"server": {"launcher": "embedded"}}, tmp_path)
        options = SearchOptions(run=RunOptions(yes=True), repeats=repeats)
        return LayoutComparison(scenario, tmp_path / "out", options).run(), applied

    monkeypatch.setattr(LayoutComparison, "_measure", measure)
    return run


@pytest.mark.parametrize(
    ("mig_on", "order"), [(False, ["gpu", "4g.40gb", "1g.10gb"]), (True, ["4g.40gb", "1g.10gb", "gpu"])]
)
def test_two_repeats_change_the_mode_only_there_and_back(host, compare, mig_on, order):
    if mig_on:
        host.gpu.cut(at0="2g.20gb")
    before = host.gpu.settings()
    assert compare(repeats=2)[1] == order + order[::-1]
    assert (host.gpu.mode_changes, host.gpu.settings(), host.journals()) == (2, before, [])


@pytest.mark.parametrize(("obstacle", "fix"), [("persistence", "-pm 0"), ("held_open", "fuser")])
def test_where_mig_stays_on_the_full_size_slice_stands_in_and_the_answer_says_so(
    host, compare, obstacle, fix
):
    host.gpu.cut(at0="2g.20gb")
    setattr(host.gpu, obstacle, 1)
    before = host.gpu.settings()
    study, applied = compare()
    assert sorted(applied) == ["1g.10gb", "4g.40gb", "7g.80gb"]
    assert (host.gpu.mode_changes, host.gpu.settings(), host.journals()) == (0, before, [])
    (whole,) = [layout for layout in study.layouts if layout.substitution]
    assert whole.layout == {"gpus": [{"slices": [{"slice": "7g", "max_batch": 4}]}]}
    whole.rank = 1
    assert "so whole ran on the full-size slice" in comparison_answer(study)
    assert any("7g.80gb" in warning and fix in warning for warning in comparison_warnings(study))
