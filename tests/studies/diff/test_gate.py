"""`diff` on capacities, comparisons and plans."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from migload import api
from migload.common.errors import BadInput
from migload.common.files import write_document
from migload.profiles.rows import read_profile, write_profile
from migload.results.manifest import Origin
from migload.studies.capacity.document import Capacity, CapacityStudy, size
from migload.studies.diff.folders import diff_folders
from migload.studies.diff.report import diff_page
from support.commands import ROOT, migload

PROFILE = ROOT / "examples" / "made-up-profile.csv"
BERT = {"model": "bert", "rate": 150, "slo": "p99=100ms"}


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
        scenario = {"workloads": [BERT | {"slo": slo}]}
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


def test_a_capacity_that_is_only_a_floor_is_shown_as_one(capacity, tmp_path):
    diff = diff_folders(capacity(600, high_rps=None, limit="max-rate"), capacity(700), 0.1)
    assert diff.changes[0].before_is == "at-least"
    assert "| \\>600 | 700 |" in diff_page(diff, tmp_path / "diff.md").markdown()
    assert (diff.changes[0].outcome, diff.changes[0].detectable) == ("noise", None)
    assert "a higher --max-rate" in diff.advice
    swept = diff_folders(capacity(100, 0.3, rates=[50, 150]), capacity(100, 0.3), 0.1)
    assert "without --rates" in diff_page(swept, tmp_path / "diff.md").markdown()


def test_a_comparison_of_peaks_is_not_said_to_be_no_comparison(tmp_path):
    (tmp_path / "peak.json").write_text("{}")
    with pytest.raises(BadInput, match="holds peaks, which have no diff"):
        diff_folders(tmp_path, tmp_path, 0.1)


def scenario(folder, *workloads, **keys):
    file = folder / f"{len(list(folder.iterdir()))}.yaml"
    file.write_text(json.dumps({"duration": 5, "workloads": workloads} | keys))
    return file


def worse(before, after):
    return {change.metric for change in diff_folders(before, after, 0.1).changes if change.outcome == "worse"}


@pytest.mark.slow
def test_a_layout_that_loses_its_slo_is_a_regression_only_at_the_same_rate(tmp_path):
    for name, slices, rate in (("a", "7x1g", 500), ("b", "1g", 500), ("c", "1g", 100)):
        file = scenario(tmp_path, BERT | {"rate": rate}, layouts={"one": slices})
        api.compare(file, profile=PROFILE, max_time=20, out=tmp_path / name)
    a, b, c = (tmp_path / name for name in "abc")
    assert worse(a, b) == {"slo_met", "capacity_rps"}
    assert [each.topic for each in diff_folders(a, b, 0.1).differences] == ["layout"]
    assert [statuses(*pair)[0] for pair in ((a, b), (b, a), (a, a))] == [1, 0, 0]

    done = migload("diff", c, b, "--junit", tmp_path / "diff.xml", "--require-conclusive")
    assert done.returncode == 3 and "The traffic differs: bert rate is 100/s in A" in done.stdout
    totals = ElementTree.parse(tmp_path / "diff.xml").getroot().attrib
    assert (totals["failures"], totals["errors"]) == ("0", "1")


@pytest.mark.slow
def test_plans_show_their_cuts_and_are_compared_only_for_the_same_demand(tmp_path, capacity):
    def plan(*workloads, profile=PROFILE, **flags):
        file = scenario(tmp_path, *workloads)
        api.plan(file, profile, out=file.with_suffix(""), **flags)
        return file.with_suffix("")

    def topics(before, after):
        return {each.topic for each in diff_folders(before, after, 0.1).differences}

    resnet = {"model": "resnet50", "rate": 100, "slo": "p99=100ms"}
    both, rows = plan(BERT, resnet), read_profile(PROFILE)
    write_profile(whole := tmp_path / "whole.csv", [row for row in rows if row.slice.startswith("7g")])
    uncut = plan(BERT, resnet, profile=whole)
    assert worse(both, uncut) == {"gpus"} and topics(both, uncut) == {"models", "cuts", "slices"}
    assert (statuses(both, both), topics(both, both)) == ((0, 0), set())

    alone = plan(BERT)
    assert "resnet50 is only in A" in diff_folders(both, alone, 0.1).obstacles[0]
    busier = diff_folders(alone, plan(BERT | {"rate": 160}), 0.1)
    assert [each.label for each in busier.differences if each.topic == "traffic"] == ["bert rate"]
    assert statuses(alone, plan(BERT, survive_gpu_loss=True)) == (3, 3)
    shutil.rmtree(alone / "inputs")
    assert statuses(both, alone) == (3, 3)
    with pytest.raises(BadInput, match=r"is a plan, and .* is a capacity"):
        diff_folders(both, capacity(1), 0.1)
