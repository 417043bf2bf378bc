import csv
import json
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from migload.common.errors import BadInput
from migload.common.files import read_document
from migload.common.wording import number
from migload.profiles.rows import ProfileRow, write_profile
from migload.results.summary import TimeSplit
from migload.scenario.files import build_scenario, load_scenario
from migload.studies.capacity.options import SearchOptions
from migload.studies.compare.candidates import with_candidates
from migload.studies.compare.document import Comparison
from migload.studies.compare.report import print_comparison, write_comparison_report
from migload.studies.compare.study import LayoutComparison
from support.browser import browse, drawn_charts, fits_a_phone, table
from support.commands import ROOT, finish, migload, start, wait_until
from support.made_up_engines import TIMES, columns
from support.nvml import Host
from support.triton import onnx_model, python_model

PROFILE = ROOT / "examples" / "made-up-profile.csv"
SLOWER = {"1g.10gb": 4, "2g.20gb": 1}
TRAFFIC = {
    "duration": 5,
    "warmup": 1,
    "workloads": [
        {"model": "resnet50", "rate": 300, "slo": "p99=60ms"},
        {"model": "bert", "rate": 150, "slo": "p99=100ms"},
    ],
}


def simulated(out, layouts, traffic=TRAFFIC, **options):
    scenario = build_scenario(traffic | {"layouts": layouts})
    options = SearchOptions(**{"profile": PROFILE, "max_time_s": 40} | options)
    return LayoutComparison(scenario, out, options).run()


def test_with_no_layouts_each_full_mix_of_the_gpu_takes_part_once():
    layouts = with_candidates(build_scenario(TRAFFIC), type_name="a30").layouts
    assert sorted(layouts) == ["2g.12gb+2x1g.6gb", "2x2g.12gb", "4g.24gb", "4x1g.6gb", "whole"]
    profiled = with_candidates(build_scenario(TRAFFIC), profile=PROFILE).layouts
    assert {"7x1g.10gb", "7g.80gb", "4g.40gb+3g.40gb"} <= set(profiled)


def test_power_settings_stand_beside_the_default():
    scenario = build_scenario(TRAFFIC | {"layouts": {"a": "7g"}})
    layouts = with_candidates(scenario, power_limits_w=[250], clocks_mhz=[900]).layouts
    assert {name: (layout.gpus[0].power_limit, layout.gpus[0].clock) for name, layout in layouts.items()} == {
        "a": (None, None),
        "a@900MHz": (None, 900),
        "a@250W": (250, None),
        "a@250W@900MHz": (250, 900),
    }


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ({"endpoints": ["127.0.0.1:1"]}, {}, "migload capacity"),
        ({"layouts": {"split": "2x1cpu"}}, {"names": ["splt"]}, "Did you mean 'split'"),
        ({"layouts": {"split": "2x1cpu"}}, {"power_limits_w": [200]}, "cannot take that power setting"),
    ],
)
def test_candidates_that_make_no_sense_are_refused(content, flags, message):
    with pytest.raises(BadInput, match=message):
        with_candidates(build_scenario(TRAFFIC | content), **flags)


@pytest.mark.slow
def test_repeats_go_there_and_back_with_the_same_traffic_on_each_layout(tmp_path, monkeypatch):
    visits, runner = [], LayoutComparison.runner
    monkeypatch.setattr(
        LayoutComparison,
        "runner",
        lambda study, scenario, name, repeat: visits.append(name) or runner(study, scenario, name, repeat),
    )
    study = simulated(
        tmp_path, {"small": "2x1g", "large": "7x1g", "twin": "7x1g", "odd": "1g.20gb"}, repeats=2
    )
    assert visits == ["small", "large", "twin", "odd", "twin", "large", "small"]
    assert [(r.name, r.rank, r.verdict) for r in study.layouts] == [
        ("large", 1, "met"),
        ("twin", 1, "met"),
        ("small", 3, "missed"),
        ("odd", None, "failed"),
    ]
    counts = [
        [t.workloads["bert"].scheduled for t in r.trials if t.purpose == "reference"] for r in study.layouts
    ]
    assert counts[0] == counts[2] and counts[0][0] != counts[0][1]
    rows = list(csv.DictReader((tmp_path / "compare.csv").open(encoding="utf-8-sig")))
    assert [(row["layout"], row["origin"]) for row in rows[:2]] == [
        ("large", "simulated"),
        ("twin", "simulated"),
    ]
    assert "1g.20gb" in rows[3]["reason"]
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().attrib["errors"] == "1"
    assert "untuned" in (tmp_path / "compare.md").read_text()


@pytest.mark.slow
def test_interference_shows_on_a_shared_slice_and_not_between_slices(tmp_path):
    apart = [{"slice": "4g", "models": ["resnet50"]}, {"slice": "3g", "models": ["bert"]}]
    study = simulated(tmp_path, {"apart": apart, "shared": "7g"}, interference=True, max_time_s=6)
    costs = {layout.name: layout.interference[0] for layout in study.layouts}
    assert (costs["apart"].beyond_noise, costs["apart"].p99_ratio) == (False, pytest.approx(1, abs=0.05))
    assert costs["shared"].beyond_noise and costs["shared"].p99_ratio > 1.2


def test_a_tie_shows_first_tokens_at_the_slos_percentile_as_means_that_lead_to_each_repeat(tmp_path, capsys):
    rows = [ProfileRow(**columns() | TIMES.slowed(x)._asdict() | {"slice": s}) for s, x in SLOWER.items()]
    write_profile(tmp_path / "p.csv", rows)
    chat = {"model": "chat", "api": "chat", "rate": 1, "prompt_tokens": 400, "output_tokens": 8}
    traffic = {"duration": 30, "workloads": [chat | {"slo": "ttft.p97.5=2s,p50=9s"}]}
    layouts = {"slow": "1g.10gb", "quick": "2g.20gb"}
    study = simulated(
        tmp_path / "out", layouts, traffic, profile=tmp_path / "p.csv", max_rps=1, repeats=2, max_time_s=400
    )
    means = {}
    for layout in study.layouts:
        first, second = (run.workloads["chat"].bounds[0].observed_ms for run in layout.references)
        means[layout.name] = number((first + second) / 2)
        for run in layout.references:
            run.folder = f"{layout.name}-{run.seed}"
    assert [layout.rank for layout in study.layouts] == [1, 1]
    assert (
        f"mean first token P97.5 of chat is {means['quick']} ms on quick and {means['slow']}" in study.answer
    )
    write_comparison_report(study, tmp_path)
    print_comparison(study, tmp_path)
    printed, page = capsys.readouterr().out, (tmp_path / "compare.md").read_text()
    for layout in study.layouts:
        links = ", ".join(f"[{at}](./{r.folder}/report.html)" for at, r in enumerate(layout.references, 1))
        (row,) = (line for line in page.splitlines() if line.startswith(f"| 1= | {layout.name} |"))
        assert f"| {means[layout.name]} |" in row and f"mean of runs {links}" in row
        assert re.search(rf"1= +{layout.name} +met.* {means[layout.name]}\n", printed)
    assert "chat Mean first token P97.5 ms" in page and "P97.5 ms" in printed


@pytest.mark.slow
def test_tuning_mends_a_badly_set_layout_and_saves_it_as_a_scenario(tmp_path):
    poor = {
        "poor": [
            {"slice": "1g", "count": 6, "models": ["resnet50"]},
            {"slice": "1g", "models": ["bert"], "max_batch": 1},
        ]
    }
    before = simulated(tmp_path / "a", poor).layouts[0]
    after = simulated(tmp_path / "b", poor, tune=True).layouts[0]
    again = simulated(tmp_path / "c", load_scenario(tmp_path / "b" / "tuned.yaml").layouts).layouts[0]
    assert after.capacity.low_rps > 2 * before.capacity.high_rps
    assert again.capacity_rps == after.capacity_rps


@pytest.mark.slow
def test_a_folder_is_resumed_only_when_asked_and_only_for_the_same_traffic(tmp_path):
    simulated(tmp_path, {"a": "7g"}, max_time_s=6)
    with pytest.raises(BadInput, match="Add --resume"):
        simulated(tmp_path, {"a": "7g"})
    with pytest.raises(BadInput, match="different 'seed'"):
        simulated(tmp_path, {"a": "7g"}, TRAFFIC | {"seed": 2}, resume=True)


@pytest.mark.slow
def test_the_report_draws_its_charts_offline_and_keeps_names_as_text(tmp_path):
    name, profile = "<script>alert(1)</script>", tmp_path / "profile.csv"
    profile.write_text(PROFILE.read_text().replace("bert", name))
    traffic = json.loads(json.dumps(TRAFFIC).replace("bert", name))
    simulated(tmp_path / "out", {"<b>one</b>": "7g", "seven": "7x1g"}, traffic, profile=profile)
    # A simulation has no meter and no Triton, so the figures that those give are filled in.
    study = read_document(tmp_path / "out" / "compare.json", Comparison)
    for joules, layout in enumerate(study.layouts, 1):
        layout.j_per_good_request = joules
        layout.workloads[name].time_split = TimeSplit(client_ms=1, network_ms=2, queue_ms=3, compute_ms=4)
    write_comparison_report(study, tmp_path / "out")
    with browse(tmp_path / "out" / "report.html") as page:
        charts = drawn_charts(page)
        assert page.inner_text("h1") == study.answer
        assert "simulated" in page.inner_text("body")
        assert "SLO: p99 <= 100ms" in charts[f"{name}: P99 against load"]
        assert "<b>one</b>" in charts["Goodput against load"]
        assert name in charts["Attainment by workload and layout"]
        assert "Pareto front" in charts["Energy against latency"]
        assert "queue" in charts[f"{name}: mean latency in parts"]
        assert fits_a_phone(page)


@pytest.mark.slow
def test_a_count_of_gpus_and_its_cost_follow_from_the_figures_beside_them(tmp_path):
    simulated(tmp_path / "out", {"one": "7g"}, target_rps=20_000, price_per_hour=2.5)
    with browse(tmp_path / "out" / "report.html") as page:
        (row,) = table(page, "Cost")
        gpus = math.ceil(20_000 / float(row["Low end of its range"].replace(",", "")))
        assert (row["GPUs needed"], row["Their cost per hour"]) == (str(gpus), f"${2.5 * gpus:.2f}")
        assert "uses the low end" in page.inner_text("main")
        assert "$2.50 for each GPU and hour" in page.inner_text("main")


@pytest.mark.slow
def test_a_comparison_killed_half_way_resumes_without_repeating_a_trial(tmp_path):
    onnx_model(tmp_path / "models", "m")
    Path(onnx_model(tmp_path / "models", "broken"), "1", "model.onnx").write_text("not a graph")
    layouts = {
        "a": "1cpu",
        "b": {"slice": "1cpu", "max_batch": 1},
        "c": {"slice": "1cpu", "models": ["m", "broken"]},
    }
    workloads = [{"model": "m", "rate": 40, "slo": "p50=400ms"}]
    content = {
        "duration": 1,
        "warmup": 0,
        "model_repository": "models",
        "workloads": workloads,
        "layouts": layouts,
    }
    (tmp_path / "scenario.yaml").write_text(json.dumps(content))
    out = tmp_path / "out"
    command = ["compare", tmp_path / "scenario.yaml", "--out", out, "--repeats", 1, "--max-time", "6s"]

    def finished():
        return {path.parent.name: path.read_text() for path in out.glob("trials/*/trial.json")}

    process = start("migload", *command)
    wait_until(lambda: list(out.glob("trials/*-b-reference-*/trial.json")))
    process.kill()
    finish(process)
    before = finished()
    assert json.loads((out / "compare.json").read_text())["complete"] is False

    resumed = migload(*command, "--resume", "--json")
    study = json.loads(resumed.stdout)
    results = {layout["name"]: layout for layout in study["layouts"]}
    used = [Path(trial["folder"]).name for layout in results.values() for trial in layout["trials"]]
    assert (resumed.returncode, study["complete"]) == (0, True)
    assert before.items() < finished().items()
    assert sorted(used) == sorted(finished())
    assert len(list(out.glob("logs/*-a"))) == 1
    assert [results[name]["verdict"] for name in "abc"] == ["met", "met", "failed"]
    assert "broken" in results["c"]["reason"]


def test_no_gpu_changes_without_consent_and_a_dry_run_shows_every_layout(tmp_path, monkeypatch):
    host = Host(tmp_path, monkeypatch, "a100-80gb")
    python_model(tmp_path / "models", "p", 'input { name: "IN" data_type: TYPE_FP32 dims: 1 }', "")
    content = {"model_repository": "models", "workloads": [{"model": "p", "rate": 1, "slo": "p99=1s"}]}
    content |= {"layouts": {"a": "7x1g", "b": "4g+3g"}, "server": {"launcher": "embedded"}}
    scenario, before = build_scenario(content, tmp_path), host.gpu.settings()
    with pytest.raises(BadInput, match="needs your consent"):
        LayoutComparison(scenario, tmp_path / "out", SearchOptions()).run()
    shown = "\n".join(LayoutComparison(scenario, None, SearchOptions()).preview())
    assert "1g.10gb" in shown and "4g.40gb" in shown
    assert (host.gpu.settings(), (tmp_path / "out").exists()) == (before, False)
