"""The loop of `plan --confirm`, against servers that are slower than the profile says."""

import json
from unittest import mock

import pytest

from migload import plan as make
from migload.planning.plan import read_plan
from migload.profiles.curves import Profile
from migload.profiles.rows import read_profile, write_profile
from migload.results.folder import save_run
from migload.scenario.files import build_scenario
from migload.simulation.simulate import simulate
from migload.studies.confirm import parts, study
from support.brute_force import row
from support.commands import migload
from support.triton import echo_model

SCENARIO = {
    "workloads": [{"model": "m", "rate": 40, "arrivals": "constant", "slo": {"p90": "250ms"}}],
    "warmup": 0,
    "duration": 2,
}


@pytest.fixture
def folder(tmp_path):
    """For a scenario, with its models."""
    for model in "mn":
        echo_model(tmp_path / "model_repository", model)
    return tmp_path


def core(latency_ms):
    return [row(slice="1cpu", gpu_type="cpu", latency_ms=latency_ms)]


@pytest.mark.slow
def test_a_miss_is_refitted_and_planned_again_and_its_runs_fit_a_profile(tmp_path):
    write_profile(tmp_path / "hoped.csv", core(10))
    write_profile(tmp_path / "real.csv", core(40))
    (tmp_path / "s.yaml").write_text(json.dumps(SCENARIO))
    flags = "--profile hoped.csv --gpu-type cpu --cores 1 --confirm --emulate real.csv --out plan"
    done = migload("plan", "s.yaml", *flags.split(), cwd=tmp_path)
    plan = read_plan(tmp_path / "plan")
    assert (done.returncode, plan.confirmed) == (0, True), done.stdout + done.stderr
    first, *_, last = plan.live_runs
    assert (first.gpu_count, first.workloads["m"].verdict) == (1, "missed")
    assert (last.gpu_count, last.workloads["m"].verdict) == (plan.gpu_count, "met")
    assert plan.gpu_count > 1 and plan.slowdowns["m"] == pytest.approx(4, rel=0.25)
    (corrected,) = read_profile(tmp_path / "plan" / "profile.csv")
    assert corrected.latency_ms == pytest.approx(10 * plan.slowdowns["m"])
    assert "Confirmed at the peak" in done.stdout and "emulated" in done.stdout
    assert (tmp_path / "plan" / last.folder / "predicted.json").exists()

    fitted = migload("profile", "fit", "plan/confirm", "--out", "fit.csv", cwd=tmp_path)
    assert fitted.returncode == 0, fitted.stderr
    (one,) = read_profile(tmp_path / "fit.csv")
    assert (one.slice, one.origin, one.latency_ms) == ("1cpu", "emulated", pytest.approx(40, rel=0.25))


@pytest.mark.parametrize(("ran_on", "confirmed"), [("tesla-t4", True), ("l4", None)])
def test_a_run_on_another_type_of_gpu_confirms_nothing(folder, monkeypatch, ran_on, confirmed):
    profile = Profile([row(slice="gpu", gpu_type="t4")])

    def elsewhere(scenario, *, layout, out, options):
        simulated = simulate(scenario, profile, layout)
        simulated.manifest.endpoints[0].gpu_type = ran_on
        return save_run(out, simulated.manifest, simulated.records)

    monkeypatch.setattr(study, "run_scenario", elsewhere)
    monkeypatch.setattr(study, "largest_parts", lambda planned, *_: parts.Parts("fleet", [planned]))
    assert (
        make(build_scenario(SCENARIO, folder), profile, confirm=True, out=folder / "out").confirmed
        is confirmed
    )


@pytest.mark.parametrize(
    ("hoped_ms", "faults", "confirmed", "status", "runs"),
    [(80, [], False, 1, 3), (220, [], False, 1, 1), (20, ["The engine died."], None, 3, 1)],
    ids=["every plan misses", "no other plan", "invalid run"],
)
def test_the_loop_ends_and_says_how(folder, monkeypatch, hoped_ms, faults, confirmed, status, runs):
    def too_slow(scenario, *, layout, out, options):
        simulated = simulate(scenario, Profile(core(300)), layout)
        return save_run(out, simulated.manifest.model_copy(update={"faults": faults}), simulated.records)

    monkeypatch.setattr(study, "run_scenario", too_slow)
    monkeypatch.setattr(study, "largest_parts", lambda planned, *_: parts.Parts("fleet", [planned]))
    plan = make(
        build_scenario(SCENARIO, folder), Profile(core(hoped_ms)), cores=1, confirm=True, out=folder / "out"
    )
    assert (plan.confirmed, plan.exit_status(confirming=True)) == (confirmed, status)
    fleets = [run.gpu_count for run in plan.live_runs]
    assert fleets == sorted(set(fleets)) and (len(fleets), fleets[-1]) == (runs, plan.gpu_count)
    assert read_plan(folder / "out") == plan
    page = (folder / "out" / "report.html").read_text()
    assert "<h1>Not confirmed" in page and f'href="./{plan.live_runs[-1].folder}/report.html"' in page
    assert ("(P90 " in page or "within p90 &lt;= 250ms)" in page) == (confirmed is False)


def test_the_page_of_an_interrupted_confirmation_says_so_first(folder, monkeypatch):
    monkeypatch.setattr(study, "run_scenario", mock.Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr(study, "largest_parts", lambda planned, *_: parts.Parts("fleet", [planned]))
    with pytest.raises(KeyboardInterrupt):
        make(build_scenario(SCENARIO, folder), Profile(core(10)), cores=1, confirm=True, out=folder / "out")
    page = (folder / "out" / "report.html").read_text()
    assert "<h1>Not confirmed: it was interrupted" in page and '<header class="warn">' in page


@pytest.mark.parametrize("whole", [True, False], ids=["whole fleet", "steps apart"])
def test_a_live_miss_grows_the_step_that_was_slow(folder, monkeypatch, whole):
    def cores(first_ms):
        return [row(m, "1cpu", gpu_type="cpu", latency_ms=ms) for m, ms in (("m", first_ms), ("n", 2))]

    def slower(scenario, *, layout, out, options):
        simulated = simulate(scenario, Profile(cores(12)), layout)
        return save_run(out, simulated.manifest, simulated.records)

    monkeypatch.setattr(study, "run_scenario", slower)
    monkeypatch.setattr(parts, "preview_testbed", lambda *_: ["no change"])
    monkeypatch.setattr(parts, "usable_cpus", lambda: range(64 if whole else 2))
    steps = [{"model": "m", "rate": 85}, {"model": "n", "after": "m", "slo": "end_to_end.p99=200ms"}]
    scenario = build_scenario({"workloads": steps, "duration": 60}, folder)
    planned = make(scenario, Profile(cores(8)), cores=1, confirm=True, out=folder / "out")
    assert planned.confirmed and list(planned.slowdowns) == ["m"]
    assert (planned.models["m"].slices, planned.models["n"].slices) == (2, 1)
    assert {bool(run.workloads["n"].end_to_end_ms) for run in planned.live_runs if "n" in run.workloads} == {
        whole
    }
    assert any("ran apart" in warning for warning in planned.warnings) != whole
