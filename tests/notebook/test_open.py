import json
import shutil
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import migload
from migload.scenario.slo import METRICS
from support.commands import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
STORED = [
    str(path.relative_to(FIXTURES)) for path in sorted(FIXTURES.glob("format1*/*")) if path.name != "inputs"
]
RUNS = [name for name in STORED if (FIXTURES / name / "run.json").exists()]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return shutil.copytree(FIXTURES, tmp_path_factory.mktemp("stored") / "fixtures")


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", STORED)
def test_every_stored_result_opens_shows_itself_and_has_latencies(stored, name):
    result = migload.open(stored / name)
    table, polars = result.to_pandas(), result.to_polars()
    assert (list(table), len(table)) == (polars.columns, len(polars))
    assert table.filter(regex="^(latency|p99)_ms").max().max() > 0
    assert table.origin.notna().any()
    shown = Parsed(result._repr_html_())
    assert shown.tags <= {"div", "p", "br", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(shown.text.split()) & set(repr(result).split())
    assert "report.html" not in repr(result)


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_table_gives_the_figures_of_its_summary(stored, name):
    run = migload.open(stored / name)
    assert isinstance(run, migload.Run)
    table = run.to_pandas()
    for workload, result in run.summary.workloads.items():
        own = table[table.workload == workload]
        assert (len(own), own.latency_ms.count(), own.good.sum()) == (
            result.scheduled,
            result.ok,
            result.good,
        )
        for column in (f"{metric}_ms" for metric in METRICS):
            times, figures = own.get(column, own.latency_ms[:0]).dropna(), getattr(result, column)
            found = [*np.percentile(times, [50, 99], method="inverted_cdf")] if len(times) else [None, None]
            assert found == pytest.approx([figures and figures.p50, figures and figures.p99]), column


def test_the_warm_up_comes_only_when_asked_for_and_is_marked(stored):
    run = migload.open(stored / "format1" / "run")
    whole = run.to_pandas(warmup=True)
    assert list(whole.warmup) == [True] * 50 + [False] * 100
    assert list(whole[~whole.warmup].latency_ms) == list(run.to_pandas().latency_ms)


def test_the_rows_are_trials_layouts_and_slices(stored):
    trials = migload.open(stored / "format1" / "capacity").to_pandas()
    assert list(trials.outcome[:2]) == ["met", "overloaded"]
    assert list(trials.p99_ms[:2]) == pytest.approx([44.201285, 3438.531625])
    layouts = migload.open(stored / "format1" / "compare-interrupted").to_polars()
    assert layouts.select("layout", "verdict", "p50_ms").rows() == [
        ("small", "met", pytest.approx(12.186417)),
        ("large", "pending", None),
    ]
    plan = migload.open(stored / "format1-second" / "plan")
    assert migload.Plan.model_validate_json(plan.model_dump_json()) == plan
    slices = plan.to_pandas()
    assert len(slices) == sum(len(gpu.slices) for gpu in plan.gpus)
    assert list(slices.p99_ms) == [plan.predicted[name].latency_ms.p99 for name in slices.workloads]


def test_each_of_several_workloads_has_its_columns(stored, tmp_path):
    study = json.loads((stored / "format1" / "capacity" / "capacity.json").read_text())
    study["scenario"]["workloads"].append({"model": "bert", "rate": 1})
    study["trials"][0]["workloads"]["bert"] = study["trials"][1]["workloads"]["resnet50"]
    (tmp_path / "capacity.json").write_text(json.dumps(study))
    first = migload.open(tmp_path).to_pandas().iloc[0]
    assert [first["p99_ms.resnet50"], first["p99_ms.bert"]] == pytest.approx([44.201285, 3438.531625])


def test_a_study_with_no_trial_yet_has_an_empty_table(stored, tmp_path):
    study = json.loads((stored / "format1" / "capacity-interrupted" / "capacity.json").read_text())
    (tmp_path / "capacity.json").write_text(json.dumps(study | {"trials": []}))
    assert migload.open(tmp_path).to_pandas().empty


def test_names_stay_text_and_the_report_is_linked(stored, tmp_path, monkeypatch):
    name = "<img src=x onerror=alert(1)>$x$"
    text = (stored / "format1-second" / "compare" / "compare.json").read_text()
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b" / "compare.json").write_text(text.replace("large", name))
    (tmp_path / "a b" / "report.html").touch()
    monkeypatch.chdir(tmp_path)
    html = migload.open("a b")._repr_html_()
    assert "img" not in Parsed(html).tags
    assert name in Parsed(html).text
    assert 'href="./a%20b/report.html"' in html


def test_a_folder_of_results_is_told_from_a_result(stored):
    with pytest.raises(migload.BadInput, match=r"is not a result.*such as .*format1-second/tokens"):
        migload.open(stored / "format1-second")
    with pytest.raises(migload.BadInput, match="no such folder"):
        migload.open(stored / "gone")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_missing_library_is_named(stored, library, monkeypatch):
    run = migload.open(stored / "format1" / "run")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(migload.MigloadError, match=f"pip install {library}"):
        getattr(run, f"to_{library}")()


def test_importing_every_name_leaves_the_built_in_open():
    assert "open" not in migload.__all__
