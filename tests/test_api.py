import pytest

import migload
from support.commands import ROOT

PROFILE = ROOT / "examples" / "made-up-profile.csv"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "s.yaml").write_text(
        f"profile: {PROFILE}\nlayouts: {{small: 1g, large: 3g}}\n"
        "workloads: [{model: resnet50, rate: 100, slo: {p90: 100ms}}]\n"
    )
    return tmp_path / "s.yaml"


def test_plan_takes_paths_a_rate_scale_and_headroom_in_percent(file, tmp_path):
    plan = migload.plan(str(file), rate_scale=3, headroom="20%", max_instances=1, out=tmp_path / "plan")
    assert (plan.rules.headroom, plan.models["resnet50"].rate) == (0.2, 300)
    assert {path.name for path in (tmp_path / "plan").iterdir()} >= {
        "plan.json",
        "report.html",
        "scenario.yaml",
    }


def test_simulate_gives_a_run_that_can_be_opened_again(file, tmp_path):
    run = migload.simulate(file, layout="large", duration="10s", rate_scale=2, out=tmp_path / "run")
    assert (run.summary.origin.kind, run.summary.layout) == ("simulated", "large")
    assert run.summary.workloads["resnet50"].offered_rps == pytest.approx(200, rel=0.1)
    assert migload.open_run(tmp_path / "run").summary == run.summary
    assert len(run.to_pandas()) == run.summary.workloads["resnet50"].scheduled


def test_a_plan_with_no_folder_shows_itself_and_names_no_file(file):
    plan = migload.plan(file, max_instances=1)
    assert plan.folder is None
    assert "resnet50" in repr(plan)
    assert "scenario.yaml" not in repr(plan)
    assert plan.to_polars()["rate"].sum() == pytest.approx(100)


def test_an_error_gives_the_keywords_of_the_flags_that_it_names(file):
    with pytest.raises(migload.BadInput, match="--gpus-per-node") as caught:
        migload.plan(file, survive_node_loss=True)
    assert "In plan(), --gpus-per-node has the keyword `gpus_per_node`." in caught.value.__notes__


def test_compare_ranks_layouts(file, tmp_path):
    result = migload.compare(file, profile=PROFILE, max_time="30s", out=tmp_path / "compare")
    capacities = {layout.name: layout.capacity_rps for layout in result.layouts}
    assert capacities["large"] > 2 * capacities["small"] > 0
    assert result.to_pandas().equals(migload.open(result.folder).to_pandas())
    assert result._repr_html_() == migload.open(tmp_path / "compare")._repr_html_()


@pytest.mark.slow
def test_capacity_searches_live_servers(file, tmp_path):
    result = migload.capacity(file, emulate=PROFILE, max_rate="50/s", max_time=20, out=tmp_path / "capacity")
    assert (result.complete, result.rps) == (True, pytest.approx(50))
    assert list(result.to_pandas().p99_ms) == [trial.workloads["resnet50"].p99_ms for trial in result.trials]


def test_servers_that_share_a_cpu_slice_are_named_and_drawn_as_one(tmp_path):
    (tmp_path / "p.csv").write_text(
        "format,model,gpu_type,slice,batch,latency_ms,origin\n1,m,cpu,1cpu,1,2,made-up\n"
    )
    (tmp_path / "s.yaml").write_text(
        "layouts: {two: [{slice: 1cpu, servers: 2}, 1cpu]}\nworkloads: [{model: m, rate: 20}]\n"
    )
    run = migload.simulate(tmp_path / "s.yaml", tmp_path / "p.csv", duration="2s", out=tmp_path / "run")
    page = (tmp_path / "run" / "report.html").read_text()
    assert all("The servers 1cpu-0 and 1cpu-1 share one 1cpu slice." in text for text in (repr(run), page))
    assert page.count('<div class="slice"') == 2
