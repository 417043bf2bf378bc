"""Figures and verdicts of streams of tokens, from records whose every time is known."""

import json

import numpy as np
import pytest

from migload.load.inputs.understood import InputsUnderstood, PromptsUnderstood
from migload.load.outcomes import NEVER, Status
from migload.results.collect import summarise
from migload.results.manifest import EndpointInfo, Manifest
from migload.results.power import PowerResult
from migload.results.records import ROW, Records
from migload.results.summary import Power
from migload.scenario.files import build_scenario, scenario_content

S, MS = 10**9, 10**6


def answers(each_ms=100):
    """Ten requests a second for 12 s, to a server that makes one answer of 100 tokens at a time."""
    rows = np.full(120, NEVER).astype(ROW)
    rows["workload"] = rows["endpoint"] = rows["error"] = rows["status"] = rows["late_ns"] = 0
    rows["scheduled_ns"] = rows["sent_ns"] = np.arange(120) * 100 * MS
    rows["first_ns"] = np.arange(120) * each_ms * MS
    rows["done_ns"] = rows["first_ns"] + each_ms * MS
    rows["tpot_ns"] = rows["gap_ns"] = each_ms * MS // 99
    for name in ("prompt_tokens", "output_tokens", "asked_prompt_tokens", "asked_output_tokens"):
        rows[name] = 100
    return rows


def summary_of(rows, folder=None, *, stamped=True, **keys):
    workload = {"model": "m", "api": "chat", "rate": 10} | keys
    scenario = build_scenario({"endpoints": ["http://s/v1"], "workloads": [workload]})
    prompts = PromptsUnderstood(api="chat", model="m", exact_output=True, stamped=stamped)
    manifest = Manifest(
        scenario=scenario_content(scenario),
        endpoints=[EndpointInfo(name="s", models=["m"], protocol="openai")],
        inputs={"m": InputsUnderstood(requests=1, tensors=[], prompts=prompts)},
        warmup_s=2,
        duration_s=10,
        complete=True,
        clock_origin_ns=0,
    )
    return summarise(manifest, Records.from_rows(rows), folder)


def with_metrics(folder, **series):
    rows = (dict(zip(series, values, strict=True)) for values in zip(*series.values(), strict=True))
    lines = (json.dumps({"format": 1, "t_ns": at * S, "endpoint": "s"} | row) for at, row in enumerate(rows))
    (folder / "metrics.jsonl").write_text("\n".join(lines))
    return folder


def test_an_overloaded_server_gets_the_rate_and_the_energy_of_what_it_delivered(tmp_path, monkeypatch):
    meter = PowerResult(power=Power(source="nvml", energy_j=2000, mean_w=200, j_per_good_request=None))
    monkeypatch.setattr("migload.results.collect.collect_power", lambda *_, **__: meter)
    summary = summary_of(answers(each_ms=250), tmp_path)
    assert summary.workloads["m"].output_tokens_per_s == pytest.approx(400)
    assert summary.power.j_per_output_token == pytest.approx(0.5)


def test_the_tokens_of_streams_that_timed_out_were_delivered_too():
    rows = answers()
    rows["texts"], rows["last_ns"] = 50, rows["done_ns"]
    for part, name in enumerate(("quarter_ns", "half_ns", "three_quarters_ns"), 1):
        rows[name] = rows["first_ns"] + part * 25 * MS
    rows["status"][::2], rows["output_tokens"][::2], rows["done_ns"][::2] = Status.TIMEOUT, NEVER, 99 * S
    assert summary_of(rows).workloads["m"].output_tokens_per_s == pytest.approx(1000)


def test_a_stream_that_stalls_has_its_tokens_counted_when_they_came():
    rows = answers()[20:21]
    rows["texts"], rows["done_ns"], rows["last_ns"] = 100, 1000 * S, 1000 * S
    rows["quarter_ns"], rows["half_ns"], rows["three_quarters_ns"] = 3 * S, 4 * S, 12 * S
    assert summary_of(rows).workloads["m"].output_tokens_per_s == pytest.approx(7.5)


@pytest.mark.parametrize(
    ("column", "count", "keys", "verdicts"),
    [
        ("output_tokens", 98, {}, ["met", "missed"]),
        ("output_tokens", 60, {}, ["invalid", "missed"]),
        ("output_tokens", 60, {"ignore_eos": False}, ["met", "missed"]),
        ("output_tokens", 300, {}, ["met", "invalid"]),
        ("prompt_tokens", 50, {}, ["invalid", "missed"]),
    ],
)
def test_a_verdict_stands_only_if_other_lengths_cannot_have_made_it(column, count, keys, verdicts):
    rows = answers()
    rows[column] = count
    assert [summary_of(rows, slo=slo, **keys).verdict for slo in ("p99=1s", "p99=10ms")] == verdicts


@pytest.mark.parametrize(("keys", "verdict"), [({}, "invalid"), ({"verbatim": True}, "met")])
def test_hits_of_repeated_texts_count_only_if_the_user_asked_for_them(tmp_path, keys, verdict):
    (data := tmp_path / "texts.txt").write_text("a b\n")
    rows = answers()
    rows["cached_tokens"] = 90
    keys = {"api": "embeddings", "data": str(data), "slo": "p99=1s"} | keys
    assert summary_of(rows, stamped=False, **keys).verdict == verdict


@pytest.mark.parametrize(("queries", "verdict"), [(1000, "invalid"), (5000, "met")], ids=["ours", "others'"])
def test_hits_that_only_the_metrics_show_count_if_they_must_be_ours(tmp_path, queries, verdict):
    totals = [at * queries for at in range(13)]
    folder = with_metrics(tmp_path, cache_queries=totals, cache_hits=[total / 2 for total in totals])
    assert summary_of(answers(), folder, slo="p99=1s").verdict == verdict


def test_the_metrics_of_several_replicas_are_not_read_as_one_servers(tmp_path):
    folder = with_metrics(tmp_path, output_tokens=[900, 10, 950, 60, 990, 90, 999], running=[1] * 7)
    (endpoint,) = summary_of(answers(), folder).endpoints.values()
    assert endpoint.metrics is None and "several servers" in endpoint.metrics_absent


def test_bounds_that_hold_only_because_the_run_ended_are_not_met():
    result = summary_of(answers(each_ms=150), slo="p99=60s").workloads["m"]
    assert (result.verdict, result.bounds[0].met) == ("invalid", True) and "Lower the rate" in result.reasons[
        0
    ]
    assert summary_of(answers(), slo="p99=60s").verdict == "met"
