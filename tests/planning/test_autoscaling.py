"""The scaling rule over a trace. A 1g slice holds about 70 requests a second within the SLO."""

import re

import numpy as np
import pytest
import yaml

from migload import BadInput, plan, simulate
from migload.planning.outlook import autoscaling
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from support.brute_force import row
from support.commands import migload
from support.traffic import days, series

pytestmark = pytest.mark.usefixtures("short_samples")


def planned(workload, *others, **flags):
    workloads = [{"model": "m", "slo": "p99=100ms"} | workload, *others]
    return plan(build_scenario({"workloads": workloads}), Profile([row(), row("n")]), autoscale=True, **flags)


def test_a_daily_wave_frees_slices_and_keeps_the_slo(tmp_path):
    rates = days(1, 400, 4000)
    result = planned({"arrivals": series(tmp_path, m=rates)}, gpus_per_node=2, out=tmp_path / "plan")
    own, size = result.autoscaling, result.models["m"]
    assert own.workloads["m"].missed < 0.001 and own.workloads["m"].verdict == "met"
    # The rule asks for a tenth more than the load, and lags on the way down.
    least = 24 * result.gpu_count * np.mean(rates / size.capacity_rps)
    assert least < own.gpu_hours - own.freed_gpu_hours == pytest.approx(sum(own.gpus), abs=0.1)
    assert sum(own.gpus) < 1.25 * least and 0 < own.idle_gpu_hours < own.freed_gpu_hours
    assert "Autoscaling frees slices worth" in (tmp_path / "plan" / "report.html").read_text()


@pytest.mark.parametrize("start_s", [60, 300])
def test_a_sudden_rise_misses_until_the_replicas_serve_and_so_does_its_chain(tmp_path, start_s):
    rates = np.repeat([100.0, 1000.0], 60)
    later = {"model": "n", "after": "m", "share": "5%", "slo": "end_to_end.p99=1s"}
    result = planned({"arrivals": series(tmp_path, m=rates)}, later, start_time=f"{start_s}s")
    first, last = result.autoscaling.workloads.values()
    # The rise is seen after the lag, and in full within a window. The backlog then drains.
    assert start_s + autoscaling.LAG_S < first.short_s < start_s + autoscaling.LAG_S + 120 + 300
    assert first.missed == pytest.approx(1000 * first.short_s / (1100 * 3600))
    assert first.worst_hour_missed == pytest.approx(first.short_s / 3600)
    assert (first.verdict, last.verdict, last.missed) == ("missed", "missed", pytest.approx(first.missed))


@pytest.mark.parametrize(
    "flags", [{"survive_gpu_loss": True}, {"gpus_per_node": 2, "survive_node_loss": True}]
)
def test_the_ladders_that_are_played_are_those_that_keda_gets(tmp_path, monkeypatch, flags):
    played, wanted_rps = [], autoscaling._wanted_rps
    monkeypatch.setattr(autoscaling, "_wanted_rps", lambda *own: played.append(own[2]) or wanted_rps(*own))
    workload, other = (
        {"arrivals": series(tmp_path, m=np.repeat([100.0, 900.0], 30))},
        {"model": "n", "rate": 300},
    )
    planned(workload, other, headroom="10%", start_time="3m", out=tmp_path / "plan", **flags)
    source = tmp_path / "plan/scenario.yaml"
    migload("deploy", source, "--target", "kubernetes", "--autoscale", "--out", tmp_path / "k")
    specs = [own["spec"] for own in yaml.safe_load_all((tmp_path / "k/autoscale.yaml").read_text())]
    rungs = [
        own for ladder in played for own in zip(ladder.rungs, ladder.fewest, ladder.queries("@"), strict=True)
    ]
    assert len(rungs) >= 2
    for spec, (rung, fewest, query) in zip(specs, rungs, strict=True):
        trigger = spec["triggers"][0]["metadata"]
        assert (spec["minReplicaCount"], spec["maxReplicaCount"]) == (fewest, rung.slices)
        assert float(trigger["threshold"]) == pytest.approx(rung.capacity_rps, rel=1e-5)
        assert re.fullmatch(re.escape(query).replace("@", ".+"), trigger["query"])


def test_replicas_rise_at_once_ignore_a_small_change_and_fall_after_the_cool_down():
    asks = np.array([10, 10.9, 11.2, 99, 5, 5, 5, 0.5, 0, 0, 0, 0.0])
    assert autoscaling._replicas(asks, 0, 20, 2, 0.1).tolist() == [10, 10, 12, 20, 20, 20, 5, 5, 5, 1, 0, 0]
    ready = autoscaling._lowest_of_last(np.array([1, 1, 5, 5, 5, 5, 2, 5.0]), 4)
    assert ready.tolist() == [1, 1, 1, 1, 1, 5, 2, 2]


def test_traffic_with_nothing_to_follow_is_refused(tmp_path):
    for workload in ({"rate": 10}, {"arrivals": series(tmp_path, m=np.ones(10))}):
        with pytest.raises(BadInput, match="an hour to a year"):
            planned(workload)


def test_sessions_grow_and_have_their_spare_capacity_but_are_not_scaled(tmp_path):
    steps = {"engine": "vllm", "max_batch_tokens": 512, "kv_tokens": 99_999, "step_ms": 10, "decode_ms": 1}
    profile = Profile([row("chat", "7g", 32, None, prefill_ms=0.1, **steps)])
    talk = {"model": "chat", "prompt_tokens": 200, "output_tokens": 21, "turns": 2, "slo": "ttft.p95=500ms"}
    talk["arrivals"] = series(tmp_path, chat=np.repeat([2.0, 20.0], 30))
    given = build_scenario({"models": {"chat": {"command": ["vllm", "{port}"]}}, "workloads": [talk]})
    result = plan(given, profile, autoscale=True, growth="2x/month", months=1, out=tmp_path / "plan")
    assert (result.autoscaling.fixed, result.autoscaling.freed_gpu_hours) == (["chat"], 0)
    assert result.growth[1].gpu_count == np.ceil(2 * result.gpu_count / result.holds)
    (layout,) = simulate(tmp_path / "plan" / "scenario.yaml", peak=True, out=tmp_path / "peak").layouts
    assert layout.models["chat"].sessions and result.holds / 1.03 < layout.holds < 1.3 * result.holds
