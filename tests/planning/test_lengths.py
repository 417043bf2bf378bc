"""Plans for inputs of many lengths, and for unlike workloads on one model."""

import json
import re

import pytest
from typer.testing import CliRunner

from migload import plan
from migload.cli.main import app
from migload.planning.format.rules import Rules
from migload.planning.plan import Plan
from migload.planning.problem import Problem
from migload.planning.report.padding import best_padding
from migload.planning.sizing.pooling import cheapest_pools
from migload.profiles.curves import Profile
from migload.profiles.rows import ProfileRow, write_profile
from migload.scenario.files import build_scenario, load_scenario
from migload.simulation.kinds import server_model
from migload.simulation.simulate import simulate
from migload.spot.serve.fleet import Capacities
from support.scenarios import write_scenario

# A batch takes 3 ms, and a microsecond for each token on the small slice.
ROWS = [
    ProfileRow(
        model="bert",
        gpu_type="a100-80gb",
        slice="1g.10gb",
        batch=batch,
        length=length,
        latency_ms=3 + batch * length / 1000,
        origin="made-up",
    )
    for batch in (1, 64)
    for length in (16, 4096)
]
PROFILE = Profile(ROWS)
SHORT = {"name": "short", "model": "bert", "rate": 20_000, "length": 16, "slo": {"p99": "40ms"}}
LONG = {"name": "long", "model": "bert", "rate": 12_000, "length": 128, "slo": {"p99": "400ms"}}
VARIED = {"model": "bert", "rate": 20_000, "length": {"uniform": [16, 48]}, "slo": {"p99": "40ms"}}


def planned(*workloads):
    return plan(build_scenario({"workloads": list(workloads)}), PROFILE)


def command(tmp_path, *workloads):
    write_profile(tmp_path / "profile.csv", ROWS)
    scenario = write_scenario(tmp_path, *workloads, profile="profile.csv")
    done = CliRunner().invoke(
        app, ["plan", str(scenario), "--out", str(tmp_path / "out")], catch_exceptions=False
    )
    assert done.exit_code == 0
    return " ".join(done.stdout.split()), json.loads((tmp_path / "out" / "plan.json").read_text())


@pytest.mark.slow
def test_the_plan_says_first_that_unlike_lengths_stop_batching_and_its_advice_holds(tmp_path):
    said, stored = command(tmp_path, VARIED)
    assert stored["gpu_count"] >= 9
    assert said.startswith("Unlike lengths stop Triton from batching")
    (pad,) = re.findall(r"With `pad: (\d+)`, 1 GPU would do", said)
    advised = planned(VARIED | {"pad": int(pad)})
    assert (int(pad), advised.gpu_count, advised.fits, advised.padding) == (48, 1, True, None)


def test_a_rare_long_input_is_advised_buckets():
    rare = VARIED | {"rate": 8000, "length": {"choice": [*range(17, 33)] * 4 + [2048, 2048]}}
    unpadded = Plan(gpu_count=50, lower_bound=50, gpus=[])
    padding = best_padding(
        Problem(build_scenario({"workloads": [rare]}), PROFILE, ["a100-80gb"], Rules()), unpadded
    )
    (pads,) = padding.pads.values()
    assert (pads[0], pads[-1], padding.gpu_count) == (32, 2048, 1)


def test_a_rare_length_weighs_by_its_odds():
    scenario = build_scenario({"workloads": [SHORT, LONG]})
    model = server_model(scenario, PROFILE, PROFILE.sites[0], scenario.workloads)
    batch_ms = 3 + 64 * (0.99 * 16 + 0.01 * 128) / 1000
    assert next(model.settings(1, None, margin=False)).ceiling_rps([99, 1]) == pytest.approx(
        64_000 / batch_ms
    )


def test_unlike_workloads_get_slices_of_their_own_which_their_scenario_keeps(tmp_path):
    said, stored = command(tmp_path, SHORT, LONG)
    assert stored["gpu_count"] == 1 and "slices of their own" in said
    assert stored["models"]["bert"]["rate"] == 32_000
    scenario = load_scenario(tmp_path / "out" / "scenario.yaml")
    summary = simulate(scenario, Profile.load(scenario.profile)).summary()
    assert summary.verdict == "met"
    served = {tuple(n for n, got in s.workloads.items() if got.ok) for s in summary.endpoints.values()}
    assert served == {("short",), ("long",)}
    assert len(Capacities.of(planned(SHORT, LONG)).models) == 2


def test_workloads_share_slices_where_that_costs_no_more():
    light = build_scenario({"workloads": [SHORT | {"rate": 50}, LONG | {"rate": 50}]})
    assert [pool.name for pool in cheapest_pools(Problem(light, PROFILE, ["a100-80gb"], Rules()), [])] == [
        "bert"
    ]
