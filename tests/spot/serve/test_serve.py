import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import bdtr

from migload.common.errors import BadInput
from migload.common.files import write_document
from migload.planning.format.fleet import PlannedGpu, PlannedSlice
from migload.planning.plan import Plan
from migload.readers.availability import Availability, read_availability
from migload.spot.serve import fleet as spot_fleet
from migload.spot.serve.fleet import Capacities, RateLosses, SpotFleet, TraceLosses
from migload.spot.serve.mix import SpotMarket, plan_spot_serving
from support.browser import browse, drawn_charts, fits_a_phone
from support.commands import ROOT, migload


def plan_of(*gpus, rate=100.0):
    """Each GPU is {model: capacity}, and every model has the same rate."""

    def part(model, capacity):
        share = capacity / sum(gpu.get(model, 0) for gpu in gpus)
        where = {"slice": "1g.10gb", "start": 0, "max_batch": 1, "instances": 1, "batch_ms": 1}
        return PlannedSlice(model=model, rate=rate * share, capacity_rps=capacity, **where)

    planned = [PlannedGpu(type="a100-80gb", slices=[part(*item) for item in gpu.items()]) for gpu in gpus]
    return Plan(gpu_count=len(gpus), lower_bound=1, gpus=planned)


def gone_for(share, together=0.0):
    return RateLosses(per_hour=share / (1 - share), recovery_s=3600, together=together)


@pytest.mark.parametrize(
    ("needed", "gone", "spot_price", "target"),
    [
        (3, 0.1, 0.3, 0.99),
        (8, 0.05, 0.7, 0.999),
        (12, 0.3, 0.65, 0.95),
        (2, 0.2, 0.6, 0.9999),
        (7, 0.01, 0.9, 0.97),
    ],
)
def test_independent_losses_match_the_binomial_closed_form(needed, gone, spot_price, target):
    result = plan_spot_serving(
        plan_of(*[{"m": 100 / needed}] * needed), SpotMarket(1, spot_price, gone_for(gone)), target
    )

    def holds(on_demand, spot):
        return bdtr(on_demand + spot - needed, spot, gone) if spot else 1

    for mix in (*result.frontier, result.all_spot, result.plan_on_spot):
        assert mix.attainment == pytest.approx(holds(mix.on_demand, mix.spot), abs=1e-10)
    costs = {
        (on_demand, spot): on_demand + spot * spot_price * (1 - gone)
        for on_demand in range(needed + 1)
        for spot in range(needed - on_demand, 60)
        if holds(on_demand, spot) >= target
    }
    assert (result.best.on_demand, result.best.spot) == min(costs, key=costs.get)
    assert result.best.cost_per_hour == pytest.approx(min(costs.values()))
    assert result.all_spot.spot == min(spot for on_demand, spot in costs if not on_demand)
    assert (result.all_on_demand.cost_per_hour, result.all_on_demand.attainment) == (needed, 1)


def test_the_gpus_of_a_node_are_rented_and_lost_together():
    plan = plan_of(*[{"m": 100 / 8}] * 12)
    plan.rules.gpus_per_node = 4
    result = plan_spot_serving(plan, SpotMarket(1, 0.3, gone_for(0.1)), 0.99)
    assert result.plan_on_spot.attainment == pytest.approx(bdtr(1, 3, 0.1))
    assert (result.best.spot, result.best.attainment) == (16, pytest.approx(bdtr(2, 4, 0.1)))
    assert result.best.cost_per_hour == pytest.approx(16 * 0.3 * 0.9)
    assert set(result.best.spot_gpus) == set(range(12))


def by_enumeration(gpus, on_demand, model, gone):
    total = 0
    for up in itertools.product((True, False), repeat=len(gpus) - on_demand):
        alive = itertools.compress(gpus, (True,) * on_demand + up)
        if sum(gpu.get(model, 0) for gpu in alive) >= 100:
            total += (1 - gone) ** sum(up) * gone ** (len(up) - sum(up))
    return total


GPU = st.dictionaries(st.sampled_from("ab"), st.sampled_from([20, 35, 50, 120]), min_size=1)


@given(st.lists(GPU, max_size=5), st.integers(0, 2))
def test_all_slices_of_a_gpu_vanish_together(more, on_demand):
    gpus = [{"a": 50, "b": 70}, {"a": 50, "b": 35}, *more]
    fleet = SpotFleet(tuple(range(on_demand)), tuple(range(on_demand, len(gpus))))
    attainments = Capacities.of(plan_of(*gpus)).attainments(fleet, gone_for(0.2))
    assert attainments == pytest.approx([by_enumeration(gpus, on_demand, model, 0.2) for model in "ab"])


def test_merging_states_in_a_large_fleet_only_overstates_the_risk(monkeypatch):
    gpus = [{"m": 11 + 1.37 * offset} for offset in np.sqrt(np.arange(11))]
    monkeypatch.setattr(spot_fleet, "_MAX_STATES", 4)
    [merged] = Capacities.of(plan_of(*gpus)).attainments(SpotFleet((), tuple(range(11))), gone_for(0.2))
    assert 0 <= by_enumeration(gpus, 0, "m", 0.2) - merged + 1e-12 < 0.01


def test_spares_cannot_make_up_for_gpus_that_vanish_together():
    plan = plan_of(*[{"m": 25}] * 4)
    assert plan_spot_serving(plan, SpotMarket(1, 0.3, gone_for(0.05)), 0.99).best.on_demand == 0
    together = plan_spot_serving(plan, SpotMarket(1, 0.3, gone_for(0.05, together=1)), 0.99)
    assert (together.best.on_demand, together.best.spot) == (4, 0)
    assert together.all_spot.attainment == pytest.approx(0.95)


def test_spares_go_to_the_models_that_need_them():
    result = plan_spot_serving(
        plan_of({"a": 100}, {"b": 50}, {"b": 50}), SpotMarket(1, 0.2, gone_for(0.09)), 0.99
    )
    assert [result.best.spot_gpus.count(0), len(result.best.spot_gpus)] == [2, 6]


def test_a_plan_that_is_short_with_every_gpu_up_is_refused():
    with pytest.raises(BadInput, match="lacks the capacity for 'm'"):
        Capacities.of(plan_of({"m": 90}))


def test_a_cold_start_delays_only_the_gpus_that_were_added():
    trace = Availability(np.array([0.0, 10, 20, 24]), np.array([4, 1, 3, 2]), 40)
    losses = TraceLosses(trace, 4, cold_start_s=5)
    assert losses.lost(4) == pytest.approx([10 / 40, 0, 15 / 40, 15 / 40, 0])
    assert losses.paid_share == pytest.approx((40 + 10 + 12 + 32) / 160)


def test_the_choice_from_bamboos_first_half_is_scored_on_its_second(shared_data):
    trace = read_availability(shared_data / "bamboo" / "p3-trace.csv")
    assert (trace.peak, trace.length_s) == (32, 40920)
    result = plan_spot_serving(
        plan_of(*[{"m": 12.5}] * 8), SpotMarket(3.06, 0.918, TraceLosses(trace, 32)), 0.99
    )
    first, second = result.backtest.first_half, result.backtest.second_half
    assert (first.on_demand, first.spot) == (second.on_demand, second.spot)

    random = np.random.default_rng(1)
    for half, mix in enumerate((first, second)):
        moments_s = (half + random.random(100_000)) * trace.length_s / 2
        up = trace.counts[np.searchsorted(trace.times_s, moments_s, side="right") - 1]
        enough = mix.on_demand + random.hypergeometric(up, 32 - up, mix.spot) >= 8
        assert mix.attainment == pytest.approx(enough.mean(), abs=0.005)
    assert (first.holds, second.holds) == (True, False)
    assert "second half" in result.warnings[0]
    assert result.best.holds


@pytest.mark.parametrize(
    "content",
    [
        "0,add,a\r\n0,add,b\r\n60000,remove,a\r\n120000,add,c\r\n180000,DONE,\r\n",
        '[0, "add", {"nodes": ["a", "b"]}]\n[60000, "remove", {"nodes": ["a"]}]\n'
        '[120000, "add", {"nodes": ["c"]}]\n[180000, "DONE", {"nodes": []}]',
        '{"metadata": {"gap_seconds": 30}, "data": [2, 2, 1, 1, 2, 2]}',
        "Time (min);GPUs\n0;2\n1;1\n2;2\n",
        "timestamp,event,node\n2024-01-31 10:00,Add,a\n2024-01-31 10:00,Add,b\n2024-01-31 10:01,Remove,a\n"
        "2024-01-31 10:02,Add,c\n2024-01-31 10:03,Done,\n",
    ],
)
def test_each_form_of_availability_trace_gives_the_same_steps(tmp_path, content):
    (tmp_path / "trace").write_text(content)
    trace = read_availability(tmp_path / "trace")
    assert (trace.times_s.tolist(), trace.counts.tolist(), trace.length_s) == ([0, 60, 120], [2, 1, 2], 180)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0,add,a\n5,remove,b\n", "line 2: cannot remove 'b', which is not up"),
        ("0,add,a\n5,lose,a\n", "line 2: 'lose' .* is not an event"),
        ('{"data": [1, 2]}', "lacks 'metadata.gap_seconds'"),
        ('{"metadata": {"gap_seconds": 5}, "data": [1, -2]}', "item 2 of 'data'"),
        ("timestamp,price\n0,1\n5,2\n", "not an availability trace"),
    ],
)
def test_a_broken_availability_trace_is_refused(tmp_path, content, message):
    (tmp_path / "trace").write_text(content)
    with pytest.raises(BadInput, match=message):
        read_availability(tmp_path / "trace")


def test_spotserves_traces_end_at_their_marker(shared_data):
    trace = read_availability(shared_data / "spotserve" / "trace_0304_real.txt")
    assert (trace.counts.tolist(), trace.length_s) == ([7, 8, 10, 9, 10, 8], 22 * 60)


@pytest.mark.slow
def test_the_command_writes_its_answer_as_json_and_as_a_report(tmp_path):
    write_document(tmp_path / "plan.json", plan_of(*[{"<script>": 30, "bert": 40}] * 4))
    command = ("spot", "serve", tmp_path, "--on-demand-price", 4, "--spot-price", 1.2)
    trace = ROOT / "examples" / "spot" / "made-up-availability.json"
    done = migload(*command, "--trace", trace, "--json", "--out", tmp_path / "out")
    result = json.loads(done.stdout)
    assert (done.returncode, result["format"]) == (0, 1)
    assert result["best"]["cost_per_hour"] < result["all_on_demand"]["cost_per_hour"] == 16
    assert result == json.loads((tmp_path / "out" / "spot-serve.json").read_text())
    with browse(tmp_path / "out" / "report.html") as page:
        assert len(drawn_charts(page)) == 2
        assert "<script>" in page.get_by_role("cell").all_text_contents()
        assert fits_a_phone(page)

    done = migload(*command, "--preemption-rate", "0.1", "--recovery", "15m", cwd=tmp_path)
    assert done.returncode == 2
    assert "like 0.05/h" in done.stderr
