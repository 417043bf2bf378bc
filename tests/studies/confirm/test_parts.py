"""The parts of a plan that a machine runs, and what they do to its GPU."""

import pytest

from migload import BadInput, CannotMeasure, confirm, plan
from migload.planning.folder import planned_content
from migload.planning.plan import read_plan
from migload.profiles.curves import Profile
from migload.results.folder import save_run
from migload.run.options import RunOptions
from migload.scenario.files import build_scenario
from migload.serving.slices import plan_slices, reserve_slices
from migload.simulation.simulate import simulate
from migload.studies.confirm import parts, study
from support.brute_force import row
from support.triton import echo_model

# Only four cores bring 'big' within its bound. Either slice takes just under 100 requests a second.
ROWS = [
    row("big", "4cpu", latency_ms=10, gpu_type="cpu"),
    row("big", "1cpu", latency_ms=2000, gpu_type="cpu"),
    row("small", "1cpu", latency_ms=10, gpu_type="cpu"),
]


def scenario(folder, **rates):
    for model in rates:
        echo_model(folder / "model_repository", model)
    workloads = [{"model": model, "rate": rate, "slo": {"p50": "1s"}} for model, rate in rates.items()]
    return build_scenario(
        {"workloads": workloads, "duration": 10, "server": {"launcher": "embedded"}}, folder
    )


@pytest.mark.parametrize(
    ("cores", "scope", "rates"),
    [
        (19, "fleet", [{"big": 250, "small": 500}]),
        (18, "gpu", [{"big": 250 / 3, "small": 500 / 3}]),
        (5, "slice", [{"big": 250 / 3}, {"small": 500 / 6}]),
    ],
)
def test_the_largest_part_that_leaves_the_generator_a_core_is_run(tmp_path, monkeypatch, cores, scope, rates):
    for module in (parts.__name__, "migload.serving.slices"):
        monkeypatch.setattr(f"{module}.usable_cpus", lambda: list(range(cores)))
    wanted = scenario(tmp_path, big=250, small=500)
    content = planned_content(wanted, plan(wanted, Profile(ROWS), cores=6))
    chosen = parts.largest_parts(build_scenario(content), [], RunOptions())
    assert chosen.scope == scope
    assert [{w.name: w.rate for w in part.workloads} for part in chosen.scenarios] == list(
        map(pytest.approx, rates)
    )


@pytest.fixture
def cut_and_simulated(tmp_path, monkeypatch, host):
    """Each run takes its slices from the GPU, and is simulated. Gives the GPU's count of changes in each."""
    changes = []

    def run(scenario, *, layout, out, options):
        with reserve_slices(plan_slices(scenario, layout), tmp_path, yes=options.yes):
            changes.append(host.state.changes)
            simulated = simulate(scenario, Profile.load(scenario.profile), layout)
        return save_run(out, simulated.manifest, simulated.records)

    monkeypatch.setattr(study, "run_scenario", run)
    return changes


def test_a_gpu_is_cut_once_for_all_the_parts_on_a_layout(tmp_path, host, cut_and_simulated):
    rows = [
        row(m, size, latency_ms=10) for m, size in zip("abc", ("7g.80gb", "4g.40gb", "7g.80gb"), strict=True)
    ]
    stored = plan(scenario(tmp_path, a=20, b=20, c=20), Profile(rows), out=tmp_path / "plan")
    before = host.gpu.settings()
    result = confirm(tmp_path / "plan", out=tmp_path / "out", yes=True)
    assert (stored.gpu_count, result.confirmed, len(cut_and_simulated)) == (3, True, 3)
    assert len(set(cut_and_simulated)) == 2
    assert (host.gpu.mode_changes, host.gpu.settings(), host.journals()) == (2, before, [])


@pytest.mark.parametrize("stored", [True, False], ids=["confirm", "plan --confirm"])
def test_a_refused_command_keeps_the_plan_and_goes_on_in_the_same_folder(
    tmp_path, host, cut_and_simulated, stored
):
    wanted, profile, out = scenario(tmp_path, m=100), Profile([row()]), tmp_path / "out"
    plan(wanted, profile, out=tmp_path / "plan")

    def command(**flags):
        if stored:
            return confirm(tmp_path / "plan", out=out, **flags)
        return plan(wanted, profile, confirm=True, out=out, **flags)

    with pytest.raises(BadInput, match=r"(?s)not confirmed.*--yes"):
        command()
    assert (host.state.changes, read_plan(out).confirmed) == (0, None)
    host.state.root = 0
    with pytest.raises(CannotMeasure, match="sudo"):
        command(yes=True)
    host.state.root = 1
    assert command(yes=True).confirmed
    with pytest.raises(BadInput, match="--resume"):
        command(yes=True)


@pytest.fixture
def job(tmp_path, host, cut_and_simulated):
    """Confirms the plan in a job that has one slice."""
    host.gpu.cut(at0="2g.20gb", at2="1g.10gb", at3="1g.10gb", at4="3g.40gb")

    def job(start):
        host.give(start)
        return confirm(tmp_path / "plan", out=tmp_path / "out", resume=True)

    yield job
    assert host.state.changes == 0


def test_jobs_with_one_slice_each_confirm_a_plan_between_them(tmp_path, job, cut_and_simulated):
    rows = [row("a", "1g.10gb", latency_ms=10), row("b", "3g.40gb", latency_ms=10)]
    stored = plan(scenario(tmp_path, a=150, b=20), Profile(rows), out=tmp_path / "plan")
    with pytest.raises(CannotMeasure, match="none of the plan's slices"):
        job(0)
    for start in (2, 3, 0):
        first = job(start)
        assert (first.confirmed, first.exit_status(confirming=True), len(cut_and_simulated)) == (None, 3, 1)
        assert "no such slice: 'b' on 3g.40gb of a100-80gb." in first.warnings[0]
    assert "Not confirmed yet" in (tmp_path / "out" / "report.html").read_text()
    (run,) = first.live_runs
    assert run.workloads["a"].offered_rps == pytest.approx(150 / stored.models["a"].slices, rel=0.15)
    last = job(4)
    assert (last.confirmed, len(last.live_runs), len(cut_and_simulated)) == (True, 2, 2)
    assert not any("Not tried" in warning for warning in last.warnings)


def test_after_one_jobs_miss_the_next_job_tries_the_new_plan(tmp_path, job, monkeypatch):
    def rows(a_ms):
        return Profile([row("a", "1g.10gb", latency_ms=a_ms), row("b", "3g.40gb", latency_ms=10)])

    def slower(scenario, *, layout, out, options):
        simulated = simulate(scenario, rows(25), layout)
        return save_run(out, simulated.manifest, simulated.records)

    monkeypatch.setattr(study, "run_scenario", slower)
    plan(scenario(tmp_path, a=60, b=20), rows(10), out=tmp_path / "plan")
    first, last = job(2), job(4)
    assert (first.confirmed, last.confirmed, last.gpus) == (None, True, first.gpus)
    assert [run.attempt for run in last.live_runs if "b" in run.workloads] == [last.live_runs[-1].attempt]
    assert last.models["a"].slices > 1


def test_a_plan_for_other_gpus_is_refused_before_anything_is_written(tmp_path, host):
    plan(scenario(tmp_path, m=20), Profile([row(gpu_type="h100-80gb")]), out=tmp_path / "plan")
    with pytest.raises(BadInput, match=r"needs h100-80gb.*--emulate"):
        confirm(tmp_path / "plan", out=tmp_path / "out", yes=True)
    assert host.state.changes == 0 and not (tmp_path / "out").exists()
