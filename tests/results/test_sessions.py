"""The warm-up, the verdict and the capacity of sessions, from records whose every time is known."""

from dataclasses import replace

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.load.inputs.asks import Asks
from migload.load.schedules.schedule import arrival_times
from migload.results.collect import summarise
from migload.results.filling import longer_warmup_s
from migload.results.manifest import EndpointInfo, Manifest
from migload.results.records import Records
from migload.results.verdict import judge
from migload.scenario.files import build_scenario, scenario_content
from migload.studies.backlog import throughput
from migload.studies.capacity.answer import counted
from migload.studies.capacity.options import SearchOptions, search_limits
from migload.studies.digest import digest

CHAT = {"model": "m", "api": "chat", "rate": 20, "turns": 5, "think": "10s", "slo": {"ttft": {"p99": "1s"}}}


def scenario_of(warmup="5s", **keys):
    return build_scenario({"endpoints": ["http://s/v1"], "warmup": warmup, "workloads": [CHAT | keys]})


def played(scenario, answer_s=1.0, duration_s=100):
    """Each first token comes at once."""
    (workload,) = scenario.workloads
    starts_ns = arrival_times(workload, seed=1, warmup_s=scenario.warmup, duration_s=duration_s)
    asked = Asks(workload, scenario.seed).of(np.arange(len(starts_ns)))
    at_ns = starts_ns[asked.session] + (asked.turn * (asked.think_s + answer_s) * 1e9).astype(int)
    records = replace(
        Records.punctual(at_ns, at_ns + round(answer_s * 1e9)),
        first_ns=at_ns + 10**6,
        session=asked.session,
        turn=asked.turn + 1,
        turns=np.bincount(asked.session)[asked.session],
    )
    return records.take(np.argsort(at_ns)).between(0, scenario.warmup + duration_s)


def summary_of(scenario, records):
    manifest = Manifest(
        scenario=scenario_content(scenario),
        endpoints=[EndpointInfo(name="s", models=["m"], protocol="openai")],
        warmup_s=scenario.warmup,
        duration_s=100,
        complete=True,
    )
    return summarise(manifest, records)


def test_the_warm_up_lasts_until_the_mix_of_turns_is_steady():
    scenario = scenario_of()
    while longer_s := longer_warmup_s(scenario, played(scenario, duration_s=0)):
        scenario = scenario.model_copy(update={"warmup": longer_s})
    assert 44 <= scenario.warmup <= 52
    summary = summary_of(scenario, records := played(scenario))
    result = summary.workloads["m"]
    assert (result.verdict, result.conclusive) == ("met", True)
    assert (result.sessions.started_per_s, result.offered_rps) == pytest.approx((20, 100), rel=0.05)
    kept_up = throughput(scenario.workloads, records.between(*summary.window_s), 100, steady=True)
    assert kept_up.rps == pytest.approx(20, rel=0.05)
    trial = digest("search", 1, scenario, summary, records, 150)
    assert (trial.rps, counted([trial]), trial.answer_s) == (20, "sessions", pytest.approx(44 / 2))
    assert search_limits(scenario, SearchOptions(), 180).shortest_s == 40


def test_a_search_asks_how_to_scale_a_trace_whose_prompts_share_blocks(shared_data):
    trace = {"file": str(shared_data / "mooncake/conversation_trace.head500.jsonl"), "unit": "ms"}
    single = {"rate": None, "turns": None, "think": None}
    with pytest.raises(BadInput, match="`scale: time`"):
        search_limits(scenario_of(arrivals={"trace": trace}, **single), SearchOptions(), 180)
    faster = scenario_of(arrivals={"trace": trace | {"scale": "time"}}, **single)
    assert search_limits(faster, SearchOptions(), 180).base_rps == pytest.approx(3, rel=0.1)


def test_a_pass_that_rests_on_turns_which_slow_answers_put_off_is_invalid():
    scenario = scenario_of(warmup="46s")
    result = summary_of(scenario, played(scenario, answer_s=20)).workloads["m"]
    assert result.bounds[0].met and (result.verdict, result.unsustained) == ("invalid", True)
    assert "fewer turns than its sessions hold" in result.reasons[0]


def test_with_no_warm_up_a_pass_on_early_turns_is_not_conclusive():
    summary = summary_of(scenario := scenario_of(warmup=0), played(scenario))
    assert (summary.verdict, summary.conclusive) == ("met", False)
    assert any("had only just begun" in warning for warning in summary.warnings)


def test_misses_of_one_session_count_as_one_cluster():
    sessions = np.arange(20_000) % 1000
    hits = sessions % 143 != 0
    times_ns = np.arange(20_000) * 10**6
    records = replace(Records.punctual(times_ns, times_ns + 1, status=~hits), first_ns=times_ns)
    slo = scenario_of().workloads[0].slo
    assert judge(records, slo, 20).conclusive
    assert not judge(replace(records, session=sessions), slo, 20).conclusive
