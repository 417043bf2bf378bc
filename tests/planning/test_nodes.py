from collections import Counter

import pytest

from migload import plan
from migload.common.errors import BadInput
from migload.planning.folder import planned_content
from migload.planning.plan import NoPlan
from migload.planning.report import sentences, tables
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from support.brute_force import row
from support.fleets import after_each_loss, by_share, capacities, random_fleet, simulated, steady

# By the latency share, 'a' takes 700 a second on a GPU of sevenths, and 'b' 600 on one of halves.
ROWS = [row("a"), row("a", "3g", latency_ms=5), row("b", "3g", latency_ms=10 / 3)]


def by_rule(rates, rows=ROWS, **options):
    return by_share(steady(**rates), rows, **options)


def cuts(result):
    return {(gpu.type, tuple(sorted(entry.slice for entry in gpu.slices))) for gpu in result.gpus}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0])
def test_every_slo_holds_in_simulation_after_the_loss_of_each_node(seed):
    scenario, rows = random_fleet(seed, gpus=4)
    result = plan(scenario, Profile(rows), gpus_per_node=2, survive_node_loss=True, time_limit_s=2)
    assert set(Counter(gpu.node for gpu in result.gpus).values()) == {2}
    for up in after_each_loss(result):
        assert simulated(scenario, rows, up, capacities(result)) == "met"
    layout = build_scenario(planned_content(scenario, result)).layouts["plan"]
    assert layout.survive == "node"
    assert [gpu.node for gpu in layout.gpus for _ in range(gpu.count)] == [gpu.node for gpu in result.gpus]


@pytest.mark.parametrize(
    ("rate", "options", "gpus"),
    [
        (5601, {}, 16),
        (5600, {"survive_gpu_loss": True}, 16),
        (100, {"survive_node_loss": True}, 16),
        (11200, {"survive_node_loss": True}, 24),
        (11200, {"survive_node_loss": True, "headroom": "1%"}, 32),
    ],
)
def test_nodes_are_whole_and_no_more_than_needed(rate, options, gpus):
    result = by_rule({"a": rate}, gpus_per_node=8, **options)
    assert result.gpu_count == result.lower_bound == gpus
    assert all(gpu.slices for gpu in result.gpus)


def test_the_least_energy_does_not_count_the_reserve_as_busy():
    rows = [row("a", power_w=150, idle_w=50)]
    result = by_rule({"a": 8000}, rows, gpus_per_node=8, survive_node_loss=True, minimise="energy")
    assert result.gpu_count == 24


def test_a_budget_that_is_one_short_names_the_fleet_that_would_do():
    result = by_rule({"a": 9900}, gpus=15, survive_gpu_loss=True, time_limit_s=30)
    assert (result.fits, result.gpus_needed) == (False, 16)
    assert sentences.opening(result).endswith("The traffic needs 16 GPUs.")
    assert dict(tables.facts(result).items)["GPUs needed"] == "16"
    assert [(step.cause, step.gpus) for step in result.explanation.steps[-3:]] == [
        ("whole", 15),
        ("loss", 16),
        ("budget", 15),
    ]


def test_a_uniform_plan_has_one_cut_and_says_what_it_costs():
    rates = {"a": 2800, "b": 1200}
    result = by_rule(rates, uniform=True)
    assert cuts(result) == {("a100-80gb", ("3g.40gb", "3g.40gb"))}
    assert (result.gpu_count, result.free_cutting.gpu_count) == (9, 6)
    assert "3 more GPUs than free cutting" in sentences.uniformity(result)
    mixed = by_rule(rates, uniform=True, mixed_sizes=True)
    assert (mixed.gpu_count, len(cuts(mixed))) == (6, 1)


def test_each_type_has_its_own_uniform_cut_and_its_own_nodes():
    rows = [row("a"), row("b", "3g", gpu_type="h100-80gb")]
    prices = {"a100-80gb": 1, "h100-80gb": 2}
    options = {"gpus_per_node": 2, "survive_node_loss": True, "minimise": "cost", "prices": prices}
    result = by_rule({"a": 1400, "b": 800}, rows, uniform=True, **options)
    assert (len(cuts(result)), result.cost_per_hour) == (2, 4 * 1 + 6 * 2)
    assert len({(gpu.node, gpu.type) for gpu in result.gpus}) == 5


def test_models_that_share_no_size_have_no_uniform_plan():
    with pytest.raises(NoPlan, match="--mixed-sizes"):
        by_rule({"a": 1, "b": 1}, ROWS[::2], uniform=True)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"survive_node_loss": True}, "--gpus-per-node 8"),
        ({"gpus_per_node": 8, "gpus": 12}, "Give 8 or 16"),
        ({"gpus_per_node": 8, "cores": 4}, "Remove --gpus-per-node"),
        ({"gpus_per_node": 0}, "gpus_per_node"),
        ({"mixed_sizes": True}, "--uniform"),
    ],
)
def test_flags_with_no_meaning_together_are_refused(options, fix):
    with pytest.raises(BadInput, match=fix):
        by_rule({"a": 1}, **options)
