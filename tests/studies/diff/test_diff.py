import json
from dataclasses import replace

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.load.outcomes import Status
from migload.report.run import write_run_report
from migload.results.folder import open_run, save_run
from migload.results.manifest import EndpointInfo, LoadStep, Manifest
from migload.studies.diff.runs import diff_runs
from support.commands import migload
from support.queues import as_records, serve


@pytest.fixture
def run(tmp_path):
    def make(
        seed,
        *,
        slower=1.0,
        failing=0.0,
        utilisation=0.5,
        model="m",
        complete=True,
        beside=(),
        triton="1",
        **keys,
    ):
        rng = np.random.default_rng(seed)
        arrived_s, latency_s = serve(rng, "lognormal", utilisation, 4000)
        records = as_records(arrived_s, latency_s * slower)
        failed = rng.random(len(records)) < failing
        records = replace(records, status=np.where(failed, Status.ERROR, Status.OK).astype(np.uint8))
        workload = {"name": model, "model": model, "rate": 100 * utilisation, "slo": "p99=120ms"}
        manifest = Manifest(
            scenario={"workloads": [workload | keys, *beside]},
            endpoints=[EndpointInfo(name="s", models=[model], triton_version=triton)],
            duration_s=float(arrived_s[-1]) + 0.001,
            complete=complete,
        )
        return save_run(tmp_path / str(seed), manifest, records)

    return make


def outcomes(diff):
    return {change.metric: change.outcome for change in diff.changes}


def test_runs_that_differ_only_by_their_seed_show_no_regression(run):
    baseline = run(0)
    for seed in range(1, 13):
        diff = diff_runs(baseline, run(seed), 0.1)
        assert (diff.exit_status(), diff.warnings) == (0, [])


def test_a_slower_server_is_a_regression_and_a_faster_one_is_not(run):
    fast, slow = run(1), run(2, slower=1.3)
    assert outcomes(diff_runs(fast, slow, 0.1))["p50_ms"] == "worse"
    assert outcomes(diff_runs(slow, fast, 0.1))["p50_ms"] == "better"
    assert [
        diff_runs(*runs, share).exit_status()
        for runs, share in [((fast, slow), 0.1), ((slow, fast), 0.1), ((fast, slow), 0.8)]
    ] == [1, 0, 0]


def test_failures_are_a_regression_though_the_latency_holds(run):
    found = outcomes(diff_runs(run(1), run(2, failing=0.03), 0.1))
    assert (found["failed_share"], found["attainment"], found["p50_ms"]) == ("worse", "worse", "noise")


def test_runs_that_cannot_be_compared_say_why(run):
    baseline = run(1)
    lighter = diff_runs(baseline, run(2, utilisation=0.2, slower=1.2), 0.1)
    assert "The traffic differs: m rate is 50/s in A and 20/s in B" in lighter.warnings[0]
    assert (lighter.exit_status(), lighter.regression) == (3, False)
    # At one rate, too: larger requests are slower, and so is a server with more workloads.
    for other in (
        run(5, slower=2, batch=8),
        run(6, slower=2, beside=[{"name": "n", "model": "n", "rate": 9}]),
    ):
        diff = diff_runs(baseline, other, 0.1)
        assert (diff.exit_status(), set(outcomes(diff).values())) == (3, {"not-compared"})
    partial = diff_runs(baseline, run(3, complete=False), 0.1)
    assert partial.exit_status() == 3 and "slo_met" not in {change.metric for change in partial.changes}
    edited = run(7, slower=2)
    edited.manifest.loads = [LoadStep(), LoadStep(at_s=5, scale=2)]
    assert "Rate Scale is only in B" in diff_runs(baseline, edited, 0.1).obstacles[0]
    with pytest.raises(BadInput, match="share no workload"):
        diff_runs(baseline, run(4, model="other"), 0.1)


def test_what_changed_is_named_and_the_slos_own_percentile_is_compared(run):
    before = run(1, slo="p75=120ms", data="/one/checkout/x.npy")
    after = run(2, slo="p75=120ms", data="/another/x.npy", slower=1.3, triton="2", version="7")
    diff = diff_runs(before, after, 0.1)
    assert [(each.topic, each.label, each.before, each.after) for each in diff.differences] == [
        ("models", "m version", None, "7"),
        ("servers", "triton version", "1", "2"),
    ]
    (figure,) = (change for change in diff.changes if change.metric == "p75_ms")
    assert (figure.after, figure.outcome) == (after.summary.workloads["m"].bounds[0].observed_ms, "worse")


@pytest.mark.slow
def test_the_command_exits_with_1_on_a_regression(run):
    fast, slow = run(1).folder, run(2, slower=1.5).folder
    write_run_report(open_run(fast))
    page = fast.parent / "diff.html"
    worse, better = migload("diff", fast, slow, "--html", page), migload("diff", slow, fast, "--json")
    assert 'href="./1/report.html"' in page.read_text() and "p99 &lt;= 120ms" in page.read_text()
    assert (worse.returncode, better.returncode) == (1, 0)
    assert "Regression: B is worse in m " in worse.stdout
    assert json.loads(better.stdout)["regression"] is False
