"""`diff` on capacities, comparisons and plans."""

import json
from xml.etree import ElementTree

import pytest

from migload import api
from migload.common.errors import BadInput
from migload.common.files import write_document
from migload.results.manifest import Origin
from migload.studies.capacity.document import Capacity, CapacityStudy, size
from migload.studies.diff.folders import diff_folders
from support.commands import ROOT, migload

PROFILE = ROOT / "examples" / "made-up-profile.csv"
SCENARIO = {"workloads": [{"model": "bert", "rate": 150, "slo": "p99=100ms"}]}


@pytest.fixture
def capacity(tmp_path):
    def make(
        rps,
        reach=0.02,
        *,
        target_rps=None,
        gpus=1,
        complete=True,
        slo="p99=100ms",
        kind="measured",
        **figures,
    ):
        found = Capacity(rps=rps, low_rps=rps * (1 - reach), high_rps=rps * (1 + reach), limit="slo")
        found = found.model_copy(update=figures)
        scenario = {"workloads": [SCENARIO["workloads"][0] | {"slo": slo}]}
        study = CapacityStudy(**dict(found), base_rps=150, scenario=scenario, origin=Origin(kind=kind))
        study.complete, study.sizing = complete, size(found, gpus, target_rps, None)
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        write_document(folder / study.FILE, study)
        return folder

    return make


def statuses(before, after):
    diff = diff_folders(before, after, 0.1)
    return diff.exit_status(), diff.exit_status(require_conclusive=True)


@pytest.mark.parametrize(
    ("after", "reach", "expected"),
    [
        (80, 0.02, (1, 1)),
        (97, 0.02, (0, 0)),
        (130, 0.02, (0, 0)),
        (80, 0.3, (0, 4)),
        (100, 0.3, (0, 4)),
        (40, 0.3, (1, 1)),
        (0, 0.3, (1, 1)),
    ],
)
def test_a_loss_of_capacity_counts_when_the_ranges_can_show_it(capacity, after, reach, expected):
    assert statuses(capacity(100, reach), capacity(after, reach)) == expected


def test_a_small_loss_needs_more_proof_than_a_large_one(capacity):
    # Each loss is 1.5 standard deviations of the difference between its two searches.
    small, large = (capacity(100, 0.05), capacity(94.7, 0.05)), (capacity(100, 0.2), capacity(80, 0.2))
    assert [diff_folders(*pair, 0).exit_status() for pair in (small, large)] == [0, 1]


def test_a_lower_bound_shows_no_loss_and_a_partial_search_nothing(capacity):
    assert statuses(capacity(100), capacity(50, high_rps=None, limit="generator")) == (0, 4)
    assert statuses(capacity(100, high_rps=None, limit="time"), capacity(50)) == (1, 1)
    assert statuses(*(capacity(100, high_rps=None, limit="max-rate") for _ in "ab")) == (0, 0)
    assert statuses(capacity(100), capacity(50, complete=False)) == (3, 3)


def test_a_looser_slo_or_an_emulated_server_does_not_pass_the_gate(capacity):
    assert statuses(capacity(100), capacity(100, slo="p99=200ms")) == (3, 3)
    assert statuses(capacity(100), capacity(100, kind="emulated")) == (3, 3)


def test_more_gpus_are_a_regression_unless_luck_can_explain_them(capacity):
    assert statuses(capacity(100, target_rps=950), capacity(100, target_rps=950, gpus=2)) == (1, 1)
    assert statuses(capacity(100, target_rps=979), capacity(99.5, target_rps=979)) == (0, 4)


@pytest.mark.slow
def test_what_cannot_be_told_is_said_with_the_smallest_change_that_would_show(capacity, tmp_path):
    before, after = capacity(100, 0.3), capacity(90, 0.3)
    files = ["--markdown", tmp_path / "diff.md", "--junit", tmp_path / "diff.xml"]
    done = migload("diff", before, after, "--require-conclusive", *files)
    smallest = diff_folders(before, after, 0.1).changes[0].detectable
    assert done.returncode == 4
    for text in (done.stdout, (tmp_path / "diff.md").read_text()):
        assert f"a change under {smallest:.0f}% would not show" in text and "No regression" not in text
    assert ElementTree.parse(tmp_path / "diff.xml").getroot().attrib["errors"] == "1"
    assert statuses(before, capacity(99 - smallest, 0.3))[0] == 1
    assert statuses(before, capacity(101 - smallest, 0.3))[0] == 0


@pytest.mark.slow
def test_a_layout_that_loses_its_slo_and_a_plan_that_needs_more_gpus(tmp_path, capacity):
    def results(name, slices, rate):
        workload = SCENARIO["workloads"][0] | {"rate": rate}
        file = tmp_path / f"{name}.yaml"
        file.write_text(json.dumps({"duration": 10, "workloads": [workload], "layouts": {"one": slices}}))
        api.compare(file, profile=PROFILE, max_time=20, out=tmp_path / f"{name}-compare")
        assert migload("plan", file, "--profile", PROFILE, "--out", tmp_path / f"{name}-plan").returncode == 0

    results("a", "7x1g", 300)
    results("b", "1g", 3000)
    for kind, expected in (("compare", {"slo_met", "capacity_rps"}), ("plan", {"gpus"})):
        before, after = tmp_path / f"a-{kind}", tmp_path / f"b-{kind}"
        assert {
            c.metric for c in diff_folders(before, after, 0.1).changes if c.outcome == "worse"
        } == expected
        assert [statuses(after, before)[0], statuses(before, before)[0]] == [0, 0]
    with pytest.raises(BadInput, match=r"is a plan, and .* is a capacity"):
        diff_folders(tmp_path / "a-plan", capacity(1), 0.1)
