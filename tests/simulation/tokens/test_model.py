import json

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.profiles.curves import Profile
from migload.profiles.requests import SeenRequests
from migload.profiles.rows import ProfileRow, read_profile, write_profile
from migload.report.run import print_run, write_run_report
from migload.results.folder import save_run
from migload.run.options import RunOptions
from migload.scenario.files import build_scenario
from migload.simulation.kinds import server_model
from migload.simulation.luck import SLOW_END, Luck
from migload.simulation.simulate import simulate
from migload.simulation.tokens.engine import StepTimes
from migload.simulation.tokens.fit import fit_row
from support.brute_force import row as triton_row

SERVER = {"command": ["vllm", "{port}", "--max-num-seqs", "{max_batch}"], "max_batch": 8}
CHAT = {"model": "chat", "rate": 2, "arrivals": "constant", "prompt_tokens": 100, "output_tokens": 11}


def row(**columns):
    point = {"model": "chat", "gpu_type": "a100-80gb", "slice": "1g", "batch": 8, "origin": "imported"}
    limits = {"engine": "vllm", "max_batch_tokens": 2048, "kv_tokens": 100_000}
    return ProfileRow(
        **point | limits | {"step_ms": 10, "prefill_ms": 0.1, "transit_ms": 3, "drift": 0} | columns
    )


def scenario(*workloads, layout="1g", server=SERVER, **keys):
    given = {"duration": 20, "models": {"chat": server}, "workloads": workloads, "layouts": {"l": layout}}
    return build_scenario(given | keys)


def played(given, *rows):
    return simulate(given, Profile(rows or [row()]))


def model_of(given, *rows):
    profile = Profile(rows or [row()])
    return server_model(given, profile, profile.sites[0], given.workloads)


def test_a_row_survives_its_file(tmp_path):
    rows = [row(engine="llama.cpp", kv_pool="split", prefix_cache="off", attention_ms=1.25e-7)]
    write_profile(tmp_path / "p.csv", rows)
    assert read_profile(tmp_path / "p.csv") == rows


@pytest.mark.parametrize(("slo", "verdict"), [("ttft.p99=24ms", "met"), ("tpot.p99=10ms", "missed")])
def test_a_prediction_has_a_live_runs_figures(slo, verdict):
    result = played(scenario(CHAT | {"slo": slo})).summary().workloads["chat"]
    times = (result.ttft_ms.p50, result.tpot_ms.p50, result.gap_ms.p99, result.latency_ms.p50)
    assert times == pytest.approx((23, 10.1, 10.1, 124))
    assert (result.prompt_tokens, result.output_tokens, result.verdict) == (4000, 440, verdict)
    assert result.output_tokens_per_s == pytest.approx(22, rel=0.03)


def test_the_fits_error_widens_the_ranges():
    chat = played(scenario(CHAT), row(drift=0.03, fit_error=0.04)).summary().workloads["chat"]
    ranges = [chat.latency_range_ms["p50"], chat.ttft_range_ms["p50"], chat.tpot_range_ms["p50"]]
    assert ranges == pytest.approx(np.outer([124, 23, 10.1], np.exp([-0.098, 0.098])), rel=0.001)


def test_power_is_each_gpus_rest_and_each_slices_share_of_work():
    given = scenario(CHAT, layout={"slices": "2x1g", "count": 2})
    power = played(given, row(idle_w=50, power_w=90)).summary().power
    watts = 2 * 50 + 40 * 2 * 0.121
    assert (power.mean_w, power.j_per_output_token) == pytest.approx((watts, watts / 22), rel=0.002)
    assert played(given).summary().power is None


def test_a_run_shows_how_much_slower_than_the_profile_it_was(tmp_path):
    given = scenario(CHAT | {"rate": 10, "arrivals": "poisson"}, duration=5)
    slow = played(given, row(step_ms=15, prefill_ms=0.15, transit_ms=4.5))
    spent_s, expected_s = model_of(given).slowdown(
        save_run(tmp_path, slow.manifest, slow.records), ["1g.10gb-0"], {}
    )
    assert spent_s / expected_s == pytest.approx(1.5, rel=0.03)


def test_it_cannot_be_emulated(tmp_path):
    with pytest.raises(BadInput, match="migload simulate"):
        RunOptions(emulate=tmp_path).server_factory(scenario(CHAT), None)


def test_the_slow_end_gains_nothing_from_batches_far_beyond_the_fit():
    setting = next(model_of(scenario(CHAT), row(prefill_ms=0, seen_batch=1)).settings(1, None, margin=True))
    assert setting.ceiling_rps([1]) == pytest.approx(8 / 0.11, rel=0.001)
    assert setting.under(Luck(SLOW_END)).ceiling_rps([1]) == pytest.approx(8 / 0.41, rel=0.001)


@pytest.mark.parametrize(
    ("columns", "slow_ms"),
    [({"seen_step_tokens": 25}, 3 + 2 * 20), ({"seen_prompt_tokens": 10}, 3 + 20 * 49.5 / 20)],
)
def test_the_slow_end_grows_with_prompts_far_beyond_the_fit(columns, slow_ms):
    chat = played(scenario(CHAT), row(fit_error=1e-6, **columns)).summary().workloads["chat"]
    assert chat.ttft_range_ms["p50"] == pytest.approx((23, slow_ms), rel=0.001)


def test_the_slow_end_has_no_more_cache_than_was_seen_where_its_size_is_unknown():
    model = model_of(scenario(CHAT), row(kv_tokens=None, seen_context_tokens=250))
    setting = next(model.settings(1, None, margin=True))
    assert setting.under(Luck(SLOW_END)).ceiling_rps([1]) == pytest.approx(2 / 0.132, rel=0.02)


def test_the_range_allows_for_texts_with_more_tokens_than_their_size_suggests(tmp_path):
    (tmp_path / "texts.txt").write_text("word" * 120 + "\n")
    texts = {"model": "chat", "rate": 2, "arrivals": "constant", "data": str(tmp_path / "texts.txt")}
    given = scenario(texts | {"output_tokens": 2})
    chat = played(given, row(fit_error=1e-6)).summary().workloads["chat"]
    assert (chat.ttft_ms.p50, *chat.ttft_range_ms["p50"]) == pytest.approx((25, 21, 31), abs=0.2)


def test_the_ranges_are_shown(tmp_path, capsys):
    result = played(scenario(CHAT), row(fit_error=0.05))
    write_run_report(run := save_run(tmp_path, result.manifest, result.records))
    print_run(run)
    for text in (capsys.readouterr().out, (tmp_path / "summary.md").read_text()):
        assert "95% of live runs" in text and "20.9 to 25.4" in text


def test_the_slow_end_grows_with_contexts_far_beyond_the_fit():
    chat = played(scenario(CHAT), row(seen_context_tokens=25, fit_error=1e-6)).summary().workloads["chat"]
    assert chat.tpot_ms.p50 == pytest.approx(10.1, rel=0.001)
    assert chat.tpot_range_ms["p50"] == pytest.approx((10.1, 10.1 * 101 / 50), rel=0.001)


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"seen_prompt_tokens": 49}, "prompts of 100 tokens"),
        ({"seen_prompt_tokens": 50, "seen_step_tokens": 16}, "steps of 100 tokens"),
        ({"kv_tokens": None}, "never to fill"),
        ({"note": "Assumed: 256 sequences."}, "Assumed: 256 sequences."),
        ({"batch": 4}, "the profile ends at 4"),
    ],
)
def test_it_says_what_the_profile_did_not_show(columns, warning):
    (given,) = played(scenario(CHAT), row(**columns)).manifest.warnings
    assert warning in given


def test_a_shared_prefix_is_computed_once():
    result = played(scenario(CHAT | {"shared_prefix": {"tokens": 70, "count": 2}}, warmup=10))
    chat = result.summary().workloads["chat"]
    assert (chat.cache_hit_rate, chat.ttft_ms.p50) == pytest.approx((0.64, 16.6))
    assert (result.records.cached_tokens == 0).sum() == 2


def test_a_chat_template_that_a_fit_found_in_the_cache_is_no_work():
    varied = {"arrivals": "poisson", "rate": 8, "prompt_tokens": {"uniform": [50, 900]}}
    records = played(given := scenario(CHAT | varied, duration=15), row(template_tokens=30)).records
    columns = row().model_dump(exclude_none=True, exclude=set(StepTimes._fields)) | {"steps_ahead": 0}
    fitted = fit_row([SeenRequests.of(records, given.workloads)], columns)
    assert fitted.template_tokens == 30
    for api, ttft_ms in (("chat", 20), ("completions", 23)):
        result = played(scenario(CHAT | {"api": api}), fitted).summary().workloads["chat"]
        assert result.ttft_ms.p50 == pytest.approx(ttft_ms, rel=0.03)


def test_a_traces_hash_ids_are_found_in_the_cache(tmp_path):
    blocks = [[0, 1, 2], [0, 3, 4], [0, 1, 5], [6, 7, 8], [0, 3, 4]]
    lines = [
        json.dumps(
            {"timestamp_ms": 2000 * at, "input_length": 1500, "output_length": 2 + at, "hash_ids": ids}
        )
        for at, ids in enumerate(blocks)
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    chat = {"model": "chat", "arrivals": {"trace": {"file": str(tmp_path / "t.jsonl"), "kind": "timestamps"}}}
    records = played(scenario(chat, warmup=0, duration=9)).records
    assert records.cached_tokens.tolist() == [0, 512, 1024, 0, 1488]
    assert records.output_tokens.tolist() == [2, 3, 4, 5, 6]


def test_an_embedder_answers_when_all_of_its_texts_are_done():
    embed = {"model": "chat", "api": "embeddings", "rate": 2, "arrivals": "constant", "prompt_tokens": 50}
    result = played(scenario(embed | {"batch": 10})).summary().workloads["chat"]
    assert (result.latency_ms.p50, result.ttft_ms, result.prompt_tokens) == (pytest.approx(73), None, 20_000)


def test_requests_that_cannot_fit_fail_and_the_reason_is_given():
    result = played(scenario(CHAT | {"prompt_tokens": {"choice": [100, 500]}}), row(max_request_tokens=400))
    assert np.array_equal(result.records.ok, result.records.asked_prompt_tokens == 100)
    assert any("more than the 400 tokens" in text for text in result.manifest.warnings)


def test_a_stream_that_times_out_keeps_its_first_token_and_its_pace():
    records = played(scenario(CHAT | {"output_tokens": 1000}, timeout="0.3s")).records
    assert records.cut_off_streams().all() and (records.output_tokens == -1).all()
    assert records.values_ns("ttft") == pytest.approx(23e6) and records.tpot_ns == pytest.approx(10.1e6)


def test_routing_by_load_shortens_the_wait_for_a_place():
    chat = CHAT | {"rate": 18, "arrivals": "poisson"}
    layout = {"slice": "3x1g", "max_batch": 1}
    random, by_load = (
        played(scenario(chat, layout=layout, routing=routing)).summary().workloads["chat"].ttft_ms.p90
        for routing in ("random", "least-outstanding")
    )
    assert by_load < 0.6 * random


@pytest.mark.parametrize(
    ("server", "batches", "offered"),
    [
        (SERVER, [8], [8, 4, 2, 1]),
        (SERVER, [4, 16], [16, 4]),
        ({"command": ["vllm", "{port}", "--max-num-seqs=6"]}, [8], [6]),
        ({"command": ["vllm", "{port}"]}, [8], [8]),
    ],
)
def test_it_offers_the_limits_that_can_reach_the_server(server, batches, offered):
    model = model_of(scenario(CHAT, server=server), *(row(batch=batch) for batch in batches))
    settings = list(model.settings(1, None, margin=True))
    assert [setting.replica.limits.max_batch for setting in settings] == offered
    assert [setting.keys for setting in settings] == [
        {"max_batch": n} if server is SERVER else {} for n in offered
    ]


@pytest.mark.parametrize(
    ("keys", "rows", "message"),
    [
        (
            {"server": {"command": ["vllm", "{port}", "--max_num_batched_tokens", "512"]}},
            [row()],
            "512 tokens",
        ),
        ({"layout": {"slice": "1g", "servers": 2}}, [row()], "share a slice"),
        ({}, [row(batch=4), row(status="oom", note="too little context")], "too little context"),
        ({}, [row(slice="2g"), row(status="oom", note="the weights do not fit")], "weights do not fit"),
        ({}, [triton_row("chat", gpu_type="a100-80gb")], "times of batches"),
    ],
)
def test_what_the_profile_cannot_tell_is_refused(keys, rows, message):
    with pytest.raises(BadInput, match=message):
        played(scenario(CHAT, **keys), *rows)


def test_a_token_servers_row_is_refused_for_tensors():
    given = build_scenario({"workloads": [{"model": "chat", "rate": 1}], "layouts": {"l": "1g"}})
    with pytest.raises(BadInput, match="as a token server"):
        played(given)


@pytest.mark.parametrize("routing", ["round-robin", "least-outstanding"])
def test_a_session_thinks_between_its_turns_on_one_replica_until_the_run_ends(routing):
    talk = CHAT | {"name": "talk", "turns": 3, "think": "2s", "arrivals": "poisson"}
    records = played(scenario(CHAT, talk, layout="3x1g", routing=routing, warmup=0)).records
    assert (np.diff(records.scheduled_ns) >= 0).all() and records.scheduled_ns[-1] < 20e9 and records.ok.all()
    own = records.take(records.workload == 1)
    own = own.take(np.lexsort((own.turn, own.session)))
    later = np.flatnonzero(own.turn > 1)
    assert own.scheduled_ns[later] - own.done_ns[later - 1] == pytest.approx(2e9, abs=2)
    assert np.array_equal(own.endpoint[later], own.endpoint[later - 1]) and len(set(own.endpoint)) == 3
    lengths = set(zip(own.turn, own.turns, own.prompt_tokens, own.cached_tokens, strict=True))
    assert lengths == {(1, 3, 100, 0), (2, 3, 211, 96), (3, 3, 322, 208)}
    last = np.append(own.turn[1:] == 1, True)
    assert own.done_ns[last & (own.turn < 3)].min() > 18e9


def test_a_full_batch_of_a_reranker_counts_texts():
    rerank = {"model": "chat", "api": "rerank", "rate": 1, "batch": 4, "prompt_tokens": 50}
    setting = next(model_of(scenario(rerank)).settings(1, None, margin=False))
    assert (setting.unloaded_s, setting.loaded_s) == pytest.approx((0.033, 0.053))


def test_a_chain_can_come_back_to_its_token_server():
    again = {"name": "again", "model": "chat", "after": "chat", "prompt_tokens": 200, "output_tokens": 1}
    result = played(scenario(CHAT, again)).summary().workloads["again"]
    assert (result.end_to_end_ttft_ms.p50, result.chain.failed) == (pytest.approx(124 + 33), 0)
