import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from migload import compare
from migload.report.blocks import Toned
from migload.results.manifest import EndpointInfo, Origin
from migload.scenario.files import build_scenario
from migload.studies.capacity.answer import search_warnings
from migload.studies.capacity.document import Capacity, gpu_count, size
from migload.studies.capacity.drift import between_searches, widened
from migload.studies.capacity.interference import interference
from migload.studies.capacity.report_parts import interference_grid
from migload.studies.capacity.search import Limits, conclude
from migload.studies.compare.answer import comparison_answer, comparison_warnings
from migload.studies.compare.charts import pareto_front
from migload.studies.compare.document import Comparison, LayoutResult
from migload.studies.compare.ranking import pooled_capacity, rank
from migload.studies.compare.report import _ranking, print_comparison
from migload.studies.trial import BoundCheck, Observation, Pace, Trial, WorkloadPoint
from migload.telemetry.steal import STOLEN
from support.commands import ROOT


def layout(name, rps, *, met=True, joules=None, gpus=1, backend=None):
    verdict = "met" if met else "missed"
    return LayoutResult(
        name=name,
        layout={},
        verdict=verdict,
        slos_met=int(met),
        workloads={"m": WorkloadPoint.model_construct(verdict=verdict, conclusive=False)},
        capacity_rps=rps,
        capacity=Capacity(
            rps=rps, scale=rps / 100, low_rps=0.95 * rps, high_rps=1.05 * rps, limit="slo", workload="m"
        ),
        j_per_good_request=joules,
        j_range=joules and (joules, joules),
        gpus=gpus,
        origin=Origin(device="gpu"),
        endpoints=[EndpointInfo(name="s", backend=backend)],
    )


def study(*layouts):
    return Comparison.model_construct(layouts=rank(layouts), complete=True, base_rps=100)


@pytest.mark.parametrize(
    ("a", "b", "why"),
    [
        (layout("a", 103), layout("b", 99, met=False), "b already misses the SLO of m"),
        (
            layout("a", 300, joules=9),
            layout("b", 200, joules=1),
            "50% more than b, where m is overloaded first",
        ),
        (
            layout("a", 200, joules=3, gpus=2),
            layout("b", 205, joules=4),
            "a tie with b, but on 25% less energy",
        ),
        (layout("a", 200, joules=4), layout("b", 205, joules=4, gpus=2), "on 1 GPU in place of 2"),
    ],
)
def test_slos_then_capacity_then_energy_then_cost_decide_and_the_answer_says_which(a, b, why):
    result = study(b, a)
    assert [(entry.name, entry.rank) for entry in result.layouts] == [("a", 1), ("b", 2)]
    assert comparison_answer(result).startswith("a is best")
    assert why in comparison_answer(result)


def test_a_tie_is_called_a_tie_and_does_not_chain():
    result = study(
        *(layout(name, rps, joules=rps**0.1) for name, rps in {"c": 170, "b": 185, "a": 200}.items())
    )
    assert [(entry.name, entry.rank) for entry in result.layouts] == [("a", 1), ("b", 1), ("c", 2)]
    assert (result.layouts[2].behind, result.layouts[2].behind_on) == ("a", "capacity")
    assert comparison_answer(result).startswith("a and b tie")


@given(st.lists(st.tuples(st.integers(80, 130), st.integers(90, 115), st.booleans()), min_size=1, max_size=8))
def test_layouts_of_one_rank_overlap_and_every_other_names_one_that_it_does_not_overlap(figures):
    def apart(a, b):
        return {
            "slos": a.slos_met > b.slos_met and b.capacity.low_rps <= 100,
            "capacity": a.capacity.low_rps > b.capacity.high_rps,
            "energy": 1.025 * a.j_per_good_request < 0.975 * b.j_per_good_request,
        }

    ranked = rank([layout(str(n), rps, joules=j, met=met) for n, (rps, j, met) in enumerate(figures)])
    by_name = {entry.name: entry for entry in ranked}
    assert [entry.rank for entry in ranked] == sorted(entry.rank for entry in ranked)
    for entry in ranked:
        assert not any(any(apart(other, entry).values()) for other in ranked if other.rank == entry.rank)
        if entry.rank > 1:
            leader = by_name[entry.behind]
            assert leader.rank < entry.rank and apart(leader, entry)[entry.behind_on]


def test_a_tie_is_priced_by_its_cheapest_layout(tmp_path, capsys):
    dear, cheap = layout("dear", 205), layout("cheap", 200)
    dear.capacity.low_rps = 120
    for entry in (dear, cheap):
        entry.layout, entry.sizing = {"slices": "7g"}, size(entry.capacity, 1, target_rps=1000, price=2.0)
    print_comparison(study(dear, cheap), tmp_path)
    printed = " ".join(capsys.readouterr().out.split())
    assert "cheap, the cheapest of those that tie: Serving 1,000 requests/s needs 6 GPUs" in printed


@pytest.mark.parametrize(
    ("p50_ms", "p99_ms", "cell", "figure"),
    [(10, 50, "within noise", "P99"), (20, 49, "x2.00", "P50"), (10, 100, "x2.00", "P99")],
)
def test_neighbours_are_red_only_beside_the_figure_whose_ranges_part(p50_ms, p99_ms, cell, figure):
    def run(purpose, p50_ms, p99_ms):
        ranges = {"p50_interval_ms": (p50_ms - 1, p50_ms + 1), "p99_interval_ms": (p99_ms - 9, p99_ms + 9)}
        point = WorkloadPoint.model_construct(
            p50_ms=p50_ms, p99_ms=p99_ms, attainment_interval=None, **ranges
        )
        return Trial.model_construct(purpose=purpose, workloads={"m": point}, folder=purpose)

    trials = [run("alone", 10, 50), run("reference", p50_ms + 0.001, p99_ms)]
    ((_, cost, name, alone, together),) = interference_grid({"": (interference(trials), trials)}).rows
    assert (str(cost), name, isinstance(cost, Toned)) == (cell, figure, cell != "within noise")
    assert (alone.path, together.path) == ("alone/report.html", "reference/report.html")


def drifting(name, rps):
    entry = layout(name, rps)
    low, high = widened(0.97 * rps, rps, 1.03 * rps, 0.06)
    entry.capacity = entry.capacity.model_copy(update={"low_rps": low, "high_rps": high, "drift": 0.06})
    return entry


@pytest.mark.parametrize(("rps", "ranks"), [(132, [1, 2]), (120, [1, 1])])
def test_slow_spells_that_lower_both_layouts_alike_do_not_make_a_tie(rps, ranks, tmp_path, capsys):
    fast, slow = drifting("a", rps), drifting("b", 100)
    assert fast.capacity.low_rps < slow.capacity.high_rps
    result = study(slow, fast)
    assert [entry.rank for entry in result.layouts] == ranks
    print_comparison(result, tmp_path)
    (low, _), (_, high) = re.findall(r"([\d.]+) to ([\d.]+)", capsys.readouterr().out)[:2]
    assert (float(low) > float(high)) == (ranks == [1, 2])


@pytest.mark.parametrize(
    ("drift", "purpose", "advice"),
    [
        (0.01, "search", "Raise --max-time."),
        (0.01, "sweep", "Add --rates between 60.0 and 115."),
        (0.13, "search", "Use a quieter host."),
    ],
)
def test_the_warning_of_a_wide_range_names_its_cause_and_a_flag_that_applies(drift, purpose, advice):
    found = Capacity(rps=100, low_rps=60, high_rps=115, drift=drift, limit="slo")
    trials = [Trial.model_construct(purpose=purpose, warnings=["Made up."], crashes=["It died."])]
    wide, *standing = search_warnings(found, trials)
    assert "range is wide" in wide and wide.endswith(advice)
    assert search_warnings(found, trials, on_range=False) == standing == ["Made up.", "It died."]


def test_a_narrow_miss_that_the_search_refutes_does_not_decide():
    result = study(layout("a", 200), layout("b", 300, met=False))
    assert comparison_answer(result).startswith("b is best: it handles 300 requests/s")


def test_when_every_layout_misses_the_answer_says_so_first():
    result = study(layout("a", 80, met=False), layout("b", 40, met=False))
    assert comparison_answer(result).startswith(
        "No layout meets every SLO at the scenario's 100 requests/s. a "
    )
    assert result.exit_status() == 1


def test_the_embedded_backend_is_said_to_favour_more_servers_on_a_gpu():
    whole, split = layout("a", 100, backend="embedded"), layout("b", 200, backend="embedded")
    assert comparison_warnings(study(whole, split)) == []
    split.endpoints *= 7
    assert "favours layouts with more servers" in comparison_warnings(study(whole, split))[0]
    whole.origin = split.origin = Origin(device="cpu")
    assert comparison_warnings(study(whole, split)) == []


def test_layouts_on_different_backends_raise_a_warning():
    native = layout("a", 200, backend="native")
    assert comparison_warnings(study(native, layout("b", 100, backend="native"))) == []
    assert "backends" in comparison_warnings(study(native, layout("b", 100, backend="embedded")))[0]


def test_repeats_that_disagree_widen_the_bracket_to_hold_both():
    def repeat(limit):
        def trial(scale, misses, strain):
            check = BoundCheck(
                workload="m", label="p99", allowed=0.01, requests=9000, misses=misses, strain=strain
            )
            return Observation(scale=scale, duration_s=9, cost_s=9, checks=[check])

        return [trial(0.99 * limit, 0, 0.9), trial(1.01 * limit, 4000, 9)]

    steady, drifting = (pooled_capacity([repeat(2), repeat(limit)], Limits(100, 60, 2)) for limit in (2, 3))
    assert steady.high_rps < 1.05 * steady.low_rps
    assert drifting.low_rps < 203 < 240 < drifting.rps < 250 < 297 < drifting.high_rps


@pytest.mark.parametrize("limits", [(2, 3), (3, 2), (2, 2.6, 2.3), (2.5, 2, 3.5)])
def test_the_tie_test_holds_every_repeat_however_much_of_the_range_is_drift(limits):
    def repeat(limit):
        def trial(scale, misses, strain, pace_ms):
            check = BoundCheck(
                workload="m", label="p99", allowed=0.01, requests=9000, misses=misses, strain=strain
            )
            paces = {"m": Pace(mean_ms=pace_ms / limit, error=0.01)}
            seen = Observation(scale=scale, duration_s=9, cost_s=9, checks=[check], paces=paces)
            return seen.model_copy(update={"served_share": 0.99 if misses else None})

        return [trial(0.99 * limit, 0, 0.9, 10), trial(1.03 * limit, 4000, 9, 10)]

    repeats, bounds = list(map(repeat, limits)), Limits(100, 60, 2)
    pooled = pooled_capacity(repeats, bounds)
    down, up = between_searches(pooled)
    for rps in (conclude(each, bounds).rps for each in repeats):
        assert pooled.low_rps <= rps <= pooled.high_rps
        assert -down - 1e-9 <= math.log(rps / pooled.rps) <= up + 1e-9


def test_a_layout_whose_queue_keeps_growing_does_not_meet_the_scenarios_rate(tmp_path):
    content = {"duration": 5, "warmup": 0, "layouts": {"small": {"slice": "1g", "max_batch": 1}}}
    content["workloads"] = [{"model": "resnet50", "rate": 200, "slo": "p99=10s"}]
    study = compare(build_scenario(content), profile=ROOT / "examples/made-up-profile.csv", out=tmp_path)
    assert (study.layouts[0].verdict, study.exit_status()) == ("missed", 1)
    assert 135 < study.layouts[0].capacity_rps < 1 / 0.0064
    (row,) = study.to_polars().to_dicts()
    assert row["p50_ms"] < row["p90_ms"] < row["p95_ms"] < row["p99_ms"]


@pytest.mark.parametrize(("rps", "heading"), [(100, "J per"), (50, "Capacity")])
def test_a_phone_shows_the_figure_that_puts_the_best_layout_ahead(rps, heading):
    ranked = study(layout("a", 100, joules=3), layout("b", rps, joules=4))
    assert _ranking(ranked, wide=True).deciding[-1].startswith(heading)


def test_sizing_goes_by_the_low_end_of_the_bracket():
    servers = [EndpointInfo(name=str(n), slice="3g.40gb", gpu=f"GPU-{n % 2}") for n in range(4)]
    sizing = size(Capacity(rps=520, low_rps=400), gpu_count(servers), target_rps=1000, price=3.0)
    assert (sizing.copies, sizing.gpus, sizing.headroom) == (3, 6, pytest.approx(0.2))
    assert sizing.cost_per_million == pytest.approx(6 * 3.0 / 3.6)
    assert gpu_count([EndpointInfo(name="a", slice="1cpu")]) is None
    assert gpu_count([EndpointInfo(name="a", slice="cpu")]) is None


def test_the_pareto_front_leaves_out_what_is_beaten_on_both_counts():
    assert pareto_front([(3, 1), (1, 5), (2, 6), (2, 2), (4, 1)]) == [(1, 5), (2, 2), (3, 1)]


@pytest.mark.parametrize(("stolen", "said"), [(2, 0), (3, 1), (5, 1)])
def test_a_search_warns_once_if_most_of_its_trials_lost_time_to_the_hypervisor(stolen, said):
    trials = [
        Trial.model_construct(warnings=[STOLEN] * (n < stolen), checks=[], workloads={}) for n in range(5)
    ]
    assert search_warnings(layout("a", 200).capacity, trials).count(STOLEN) == said
