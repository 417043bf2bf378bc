"""Scaling by the hour turns whole GPUs of the plan off, and cuts none again."""

import itertools

import numpy as np
import pytest

from migload import plan
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from support.brute_force import row
from support.fleets import by_share

# A 1g slice sustains 100 requests a second. The models peak in different hours.
RATES = {"a": [1000, 100, 400, 100], "b": [100, 1000, 400, 100], "c": [100, 100, 500, 100]}


def fewest(result, hour, survive):
    capacities = [[sum(s.capacity_rps for s in g.slices if s.model == m) for m in RATES] for g in result.gpus]
    rates = np.array([own[hour] for own in RATES.values()])
    for count in range(1, result.gpu_count + 1):
        for kept in map(np.array, itertools.combinations(capacities, count)):
            if (kept.sum(axis=0) - survive * kept.max(axis=0) >= rates - 1e-6).all():
                return count
    return None


@pytest.mark.parametrize("survive", [False, True])
def test_each_hour_keeps_the_fewest_of_the_plans_own_gpus(tmp_path, survive):
    workloads = []
    for model, rates in RATES.items():
        # The first and last minutes of an hour are calm, so that no peak reaches into the next.
        minutes = [rate if 0 < minute < 59 else 100 for rate in rates for minute in range(60)]
        lines = (f"{60 * at},{rate}" for at, rate in enumerate(minutes))
        (file := tmp_path / f"{model}.csv").write_text("\n".join(["time_s,rps", *lines]))
        workloads.append({"model": model, "arrivals": {"trace": {"file": file}}, "slo": {"p99": "100ms"}})
    profile = Profile([row(model) for model in RATES])
    result = plan(
        build_scenario({"workloads": workloads}), profile, latency_share=0.45, survive_gpu_loss=survive
    )
    expected = [fewest(result, hour, survive) for hour in range(4)]
    assert result.hourly.gpus == expected
    assert result.hourly.saving == pytest.approx(1 - sum(expected) / (4 * result.gpu_count))


def test_nodes_are_turned_off_whole_and_those_left_survive_the_loss_of_one(tmp_path):
    lines = (f"{60 * minute},{4000 if minute == 30 else 1000}" for minute in range(120))
    (file := tmp_path / "a.csv").write_text("\n".join(["time_s,rps", *lines]))
    workload = {"model": "a", "arrivals": {"trace": {"file": file}}, "slo": {"p99": "100ms"}}
    result = by_share(
        build_scenario({"workloads": [workload]}), [row("a")], gpus_per_node=2, survive_node_loss=True
    )
    assert result.hourly.gpus == [8, 4]
