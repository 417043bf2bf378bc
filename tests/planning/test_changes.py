from pathlib import Path

import numpy as np
import pytest

from migload import plan
from migload.common.errors import BadInput
from migload.planning.packing.change_milp import ChangeMilp
from migload.planning.packing.changes import FleetChanger
from migload.planning.plan import read_plan
from migload.planning.report import changes
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario, load_scenario, scenario_content
from migload.studies.confirm.opening import open_plan
from migload.studies.confirm.refit import replan
from support.brute_force import row
from support.commands import migload
from support.fleets import (
    after_each_loss,
    by_share,
    capacities,
    during_each_step,
    least_share,
    random_fleet,
    server,
    simulated,
    steady,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
# By the latency share, a seventh takes 100 a second of 'a' or 'b', and a half 300 of 'c'.
ROWS = [row("a"), row("b"), row("c", "3g", latency_ms=10 / 3)]
NODES = {"gpus_per_node": 2, "survive_node_loss": True}


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr("migload.planning.sizing.offers._FINAL_REQUESTS", 150_000)
    monkeypatch.setattr("migload.planning.checking.forecast._MOST_REQUESTS", 150_000)


def by_rule(scenario, rows=ROWS, **options):
    return by_share(scenario, rows, **options)


def counts(result):
    return result.changes.kept, result.changes.recut, result.changes.added, result.changes.removed


def shifted(scenario, factors):
    workloads = (w.scaled(float(factor)) for w, factor in zip(scenario.workloads, factors, strict=False))
    return scenario.model_copy(update={"workloads": tuple(workloads)})


def written(layout, **rates):
    return build_scenario(scenario_content(steady(**rates)) | {"layouts": {"now": layout}})


def places(result):
    return [(gpu.node, [(entry.start, server(entry)) for entry in gpu.slices]) for gpu in result.gpus]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "options"), [(2, {}), (3, {"headroom": "10%"})])
def test_every_slo_holds_in_simulation_during_each_step(seed, options):
    scenario, rows = random_fleet(seed, gpus=3)
    old = plan(shifted(scenario, [1.5, 0.9, 0.4]), Profile(rows), **options)
    new = plan(scenario, Profile(rows), start_from=old, **options)
    assert new.changes.recut + new.changes.moved_slices
    safe = shifted(scenario, [new.changes.short.get(w.model, 1) for w in scenario.workloads])
    for up in during_each_step(old, new):
        assert simulated(safe, rows, up, capacities(old, new)) == "met"


@pytest.mark.parametrize(("seed", "options"), list(enumerate([{}, NODES, {"uniform": True}])))
def test_more_traffic_never_gives_fewer_gpus_and_the_same_changes_nothing(seed, options):
    scenario, rows = random_fleet(seed, gpus=5)
    old, sizes = by_rule(scenario, rows, **options), []
    for factors in 0.5 + np.random.default_rng(seed).uniform(0, 0.5, (3, 3)).cumsum(axis=0):
        new = by_rule(more := shifted(scenario, factors), rows, start_from=old, **options)
        sizes.append((new.gpu_count, new.changes.fresh_gpu_count))
        kept, recut, added, removed = counts(new)
        assert (kept + recut + added, kept + recut + removed) == (new.gpu_count, old.gpu_count)
        for up in during_each_step(old, new):
            assert least_share(more, up, capacities(old, new)) >= new.changes.safe_at - 1e-5
        for up in after_each_loss(new) if options is NODES else ():
            assert least_share(more, up, capacities(new)) >= 1 - 1e-5
    assert (np.diff(sizes, axis=0) >= 0).all()
    again = by_rule(more, rows, start_from=new, **options)
    assert (again.changes.steps, places(again)) == ([], places(new))


def test_a_tenth_more_of_one_model_cuts_few_of_a_hundred_gpus():
    scenario, rows = random_fleet(4, gpus=100)
    old = by_rule(scenario, rows)
    new = by_rule(shifted(scenario, [1.1, 1, 1]), rows, start_from=old)
    assert old.gpu_count >= 100
    assert new.changes.steps
    assert new.changes.recut <= 5
    assert new.gpu_count <= 1.02 * new.changes.fresh_gpu_count


def test_a_solver_that_finds_nothing_still_leaves_safe_steps_within_the_budget(monkeypatch):
    scenario, rows = random_fleet(5, gpus=4)
    old = by_rule(shifted(scenario, [1.5, 0.9, 0.4]), rows, **NODES)
    monkeypatch.setattr(ChangeMilp, "solve", lambda *_: None)
    new = by_rule(scenario, rows, start_from=old, gpus=old.gpu_count + 2, **NODES)
    assert (new.fits, new.changes.added, new.changes.removed) == (True, 2, 0)
    for up in during_each_step(old, new):
        assert least_share(scenario, up, capacities(old, new)) >= new.changes.safe_at - 1e-5
    assert all(least_share(scenario, up, capacities(new)) >= 1 for up in after_each_loss(new))


def test_a_slice_moves_before_a_gpu_is_cut_and_stays_in_its_place():
    old = by_rule(steady(a=400, b=300))
    new = by_rule(steady(a=300, b=400), start_from=old)
    (step,) = new.changes.steps
    assert (counts(new), step.action, step.starts[0].model) == ((1, 0, 0, 0), "move", "b")
    before, after = ({entry.start: entry.model for entry in each.gpus[0].slices} for each in (old, new))
    assert after == before | {step.start: "b"} != before
    assert (new.changes.safe_at, list(new.changes.short)) == (pytest.approx(0.75, abs=1e-5), ["b"])
    assert "75.0% for 'b'" in changes.safety(new)


def test_a_full_gpu_is_cut_again_with_a_spare_and_a_new_model_waits():
    old = by_rule(steady(a=700))
    new = by_rule(steady(a=300, c=300), start_from=old)
    assert [step.action for step in new.changes.steps] == ["borrow", "recut", "return"]
    assert (new.changes.spare_gpus, new.changes.safe_at, new.changes.unserved) == (1, 1, ["c"])
    assert len(list(during_each_step(old, new))) == 3


def test_less_traffic_and_a_retired_model_free_whole_nodes_and_cut_nothing():
    old = by_rule(steady(a=2800, c=2400), gpus_per_node=2)
    new = by_rule(steady(a=1000), [*ROWS, row("a", "3g", latency_ms=5)], start_from=old)
    assert (new.changes.recut, new.changes.added, new.rules.gpus_per_node) == (0, 0, 2)
    assert new.changes.removed >= 4
    assert all(gpu.node == old.gpus[gpu.was].node for gpu in new.gpus)


def test_a_written_layout_counts_with_its_own_settings_and_whole_gpus_are_cut():
    rows = [row("a", batch=batch, latency_ms=10) for batch in (1, 2)] + [row("a", "7g", latency_ms=2)]
    slow = {"type": "a100-80gb", "slices": [{"slice": "1g", "count": 7, "max_batch": 1}]}
    assert not by_rule(written(slow, a=700), rows, start_from="now").changes.steps
    retuned = by_rule(written(slow, a=900), rows, start_from="now")
    assert (counts(retuned), retuned.changes.moved_slices) == ((1, 0, 0, 0), 2)
    whole = [by_rule(written("gpu", a=rate), rows, start_from="now") for rate in (500, 900)]
    assert [counts(result) for result in whole] == [(1, 0, 0, 0), (0, 1, 0, 0)]
    assert whole[0].gpus[0].slices[0].slice == "gpu"


def test_shared_slices_are_each_given_a_model_and_the_steps_promise_nothing(tmp_path):
    new = by_rule(written("7x1g", a=400, b=300), start_from="now", out=tmp_path / "plan")
    assert (counts(new), new.changes.moved_slices) == ((1, 0, 0, 0), 7)
    assert (new.changes.safe_at, new.changes.unknown, new.changes.unserved) == (0, ["a", "b"], [])
    assert "not known to keep" in changes.safety(new) and "spare" not in changes.safety(new)
    deployed = migload(
        "deploy", tmp_path / "plan/scenario.yaml", "--target", "kubernetes", "--out", tmp_path / "k"
    )
    assert "not known to keep" in " ".join((deployed.stdout + deployed.stderr).split())
    (tmp_path / "plan/report.html").unlink()
    assert migload("report", tmp_path / "plan").returncode == 0
    assert "not known to keep" in (tmp_path / "plan/report.html").read_text()


def test_old_slices_that_miss_the_slo_hold_none_of_the_traffic():
    rows = [row("a", latency_ms=200), row("a", "3g")]
    new = plan(written("7x1g", a=10), Profile(rows), start_from="now")
    assert (counts(new), new.changes.safe_at) == ((0, 1, 0, 0), 0)


@pytest.mark.parametrize("rate", [1500, 2900])
def test_a_fleet_that_survives_ends_no_larger_than_one_from_nothing_and_does_not_shrink(monkeypatch, rate):
    def wasteful(changer):
        yield changer._finished(changer._overlaid(9))

    old = by_rule(steady(a=2800), gpus_per_node=2, headroom="50%")
    monkeypatch.setattr(FleetChanger, "_tries", wasteful)
    monkeypatch.setattr(FleetChanger, "_unchanged", lambda _: None)
    new = by_rule(more := steady(a=rate * 0.9), start_from=old, **NODES)
    assert (counts(new), new.changes.fresh_gpu_count) == ((6, 0, 0, 0), 4 if rate == 1500 else 6)
    assert all(least_share(more, up, capacities(new)) >= 1 for up in after_each_loss(new))


@pytest.mark.slow
def test_a_chain_and_pools_keep_their_slices_and_each_step_is_checked():
    def scenario(rate):
        tight = {"model": "a", "name": "tight", "rate": rate, "slo": {"p99": "40ms"}}
        loose = {"model": "a", "name": "loose", "rate": 500, "slo": {"p90": "1s"}}
        later = {"model": "b", "after": "tight", "slo": {"end_to_end": {"p99": "150ms"}}}
        return build_scenario({"workloads": [tight, loose, later]})

    old = plan(scenario(60), Profile(ROWS))
    assert old.pools
    assert not plan(scenario(60), Profile(ROWS), start_from=old).changes.steps
    new = plan(scenario(150), Profile(ROWS), start_from=old)
    assert (new.fits, new.pools.keys()) == (True, old.pools.keys())
    assert new.changes.short["b"] == new.changes.safe_at <= old.holds * 60 / 150 * 1.1
    assert list(during_each_step(old, new))


def test_a_better_type_is_added_to_the_old_gpus_and_replaces_none():
    rows = [*ROWS, row("a", latency_ms=5, gpu_type="h100-80gb")]
    old, prices = by_rule(steady(a=2800)), {"a100-80gb": 1, "h100-80gb": 1.5}
    new = by_rule(steady(a=4200), rows, start_from=old, minimise="cost", prices=prices)
    assert (counts(new), new.gpus[-1].type, new.changes.fresh_gpu_count) == ((4, 0, 1, 0), "h100-80gb", 3)
    assert not by_rule(steady(a=4200), rows, start_from=new, minimise="cost", prices=prices).changes.steps


def test_hosts_of_cpu_slices_keep_their_size():
    rows = [row("a", "2cpu", gpu_type="cpu")]
    old = by_rule(steady(a=400), rows, cores=4, survive_node_loss=True)
    new = by_rule(steady(a=600), rows, start_from=old)
    assert (counts(new), new.rules.cores) == ((3, 0, 0, 0), 4)
    assert any("--survive-gpu-loss" in warning for warning in new.warnings)


@pytest.mark.parametrize("folder", ["format1", "format1-second/plan"])
def test_a_plan_of_an_earlier_release_is_a_fleet(folder):
    old, examples = read_plan(FIXTURES / folder), FIXTURES.parents[1] / "examples"
    profile = examples / "made-up-profile.csv"
    new = plan(examples / "fleet.yaml", profile, latency_share=0.45, start_from=FIXTURES / folder)
    assert (new.changes.steps, counts(new)) == ([], (old.gpu_count, 0, 0, 0))


def test_a_stored_plan_is_made_again_from_the_same_fleet_and_rules(tmp_path):
    old = by_rule(steady(a=1400), **NODES)
    by_rule(steady(a=1500), start_from=old, out=tmp_path / "plan", uniform=True, **NODES)
    assert sum(gpu.count for gpu in load_scenario(tmp_path / "plan/before.yaml").layouts["before"].gpus) == 4
    stored = open_plan(tmp_path / "plan", None, emulated=True)
    again = replan(stored.order, stored, [], {"a"}).plan
    assert again.rules == stored.plan.rules
    assert counts(again) == (4, 0, again.gpu_count - 4, 0)
    assert again.gpu_count > stored.plan.gpu_count


@pytest.mark.parametrize(
    ("layout", "options", "cause"),
    [
        ({"type": "h100-80gb", "slices": "7x1g"}, {"gpu_type": "a100-80gb"}, "The fleet has h100-80gb"),
        ({"type": "h100-80gb", "slices": "7x1g"}, {}, "no rows for h100-80gb"),
        ([{"slice": "2g", "models": [model]} for model in "ab"], {}, "2g.20gb"),
        ({"slice": "1g", "servers": 2}, {}, "one server"),
        ({"slices": "1g", "count": 3, "node": 0}, {"gpus_per_node": 2}, "node 0 has 3 GPUs"),
        ("7x1g", {"start_from": "gone"}, "There is no 'gone'"),
        ("7x1g", {"start_from": __file__}, "not JSON"),
    ],
)
def test_a_fleet_that_cannot_be_used_is_refused_and_nothing_is_written(tmp_path, layout, options, cause):
    with pytest.raises(BadInput, match=f"^--from: .*{cause}"):
        by_rule(written(layout, a=1, b=1), out=tmp_path / "out", **{"start_from": "now"} | options)
    assert not list(tmp_path.iterdir())


def test_the_old_plan_is_not_overwritten(tmp_path):
    by_rule(steady(a=1), out=tmp_path)
    before = (tmp_path / "plan.json").read_bytes()
    with pytest.raises(BadInput, match="--out"):
        by_rule(steady(a=900), start_from=tmp_path, out=tmp_path)
    assert (tmp_path / "plan.json").read_bytes() == before
