"""Sessions of several turns, replayed conversations and shared blocks, through a real engine."""

import base64
import json
import time

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.load import messages
from migload.load.outcomes import Status
from support.engines import drive
from support.token_server import TEMPLATE_TOKENS, token_server

pytestmark = pytest.mark.slow

CHAT = {"model": "plain", "rate": 40, "turns": 3, "think": "30ms", "prompt_tokens": 40, "output_tokens": 8}
ANSWER = " caf\N{LATIN SMALL LETTER E WITH ACUTE}" * 8


def whole_sessions(records):
    sessions = (records.take(records.session == number) for number in np.unique(records.session))
    whole = [own for own in sessions if len(own) == own.turns[0]]
    assert whole and all(own.turn.tolist() == list(range(1, len(own) + 1)) for own in whole)
    return whole


def longest(requests):
    """The last request of each session."""
    return list({json.dumps(request["messages"][0]): request["messages"] for request in requests}.values())


@pytest.mark.parametrize("routing", ["round-robin", "least-outstanding"])
def test_a_session_thinks_carries_its_answers_and_keeps_to_one_replica(tokens, routing):
    slo = {"ttft": {"p50": "5s"}}
    with token_server() as other:
        workload = CHAT | {"routing": routing, "slo": slo, "body": {"tpot_ms": 3}}
        run = drive([tokens.url, other.url], workload, duration="0.7s")
        sent = tokens.take() + other.take()
    sessions = whole_sessions(run.records)
    assert {tuple(own.endpoint) for own in sessions} == {(0, 0, 0), (1, 1, 1)}
    for own in sessions:
        assert own.prompt_tokens.tolist() == own.asked_prompt_tokens.tolist() == [40, 88, 136]
        assert own.cached_tokens[1:].tolist() == [40, 88] and own.reusable_tokens.tolist() == [0, 48, 96]
    thoughts_ns = np.concatenate([own.scheduled_ns[1:] - own.done_ns[:-1] for own in sessions])
    assert thoughts_ns.min() == 30e6
    assert {message["content"] for said in longest(sent) for message in said[1::2]} == {ANSWER}
    result = run.result
    assert result.verdict == "met" and result.sessions.first_turns.cache_hit_rate <= TEMPLATE_TOKENS / 40
    assert result.sessions.later_turns.cache_hit_rate > 0.45
    assert result.sessions.later_turns.scheduled == np.count_nonzero(run.records.turn > 1)


@pytest.mark.parametrize("model", ["429", "cut"])
def test_a_server_that_fails_gets_every_turn_at_its_full_length(tokens, model):
    records = drive(tokens.url, CHAT | {"model": model, "ignore_eos": False}).records
    assert not records.ok.any()
    assert all(own.asked_prompt_tokens.tolist() == [40, 88, 136] for own in whole_sessions(records))
    lengths = {sum(len(m["content"].split()) + 1 for m in said) + 6 for said in longest(tokens.take())}
    assert max(lengths) == 136


def test_a_turn_that_is_dropped_stays_in_the_history(tokens):
    slow = CHAT | {"rate": 100, "body": {"ttft_ms": 40}}
    records = drive(tokens.url, slow, max_in_flight=3, duration="0.6s").records
    after_drops = [own for own in whole_sessions(records) if own.status[0] == Status.DROPPED and own.ok.any()]
    assert after_drops
    assert all((own.prompt_tokens == [40, 88, 136])[own.ok].all() for own in after_drops)


def test_sessions_outlive_a_lost_replica_a_new_rate_and_a_longer_warm_up(tokens):
    def during(engine, channel):
        time.sleep(0.15)
        for message in (messages.Route([0]), messages.Tune(0.0, 1), messages.Prolong(1.0)):
            channel.send(message)

    with token_server() as other:
        workload = CHAT | {"rate": 100, "turns": 2, "think": "0.7s"}
        records = drive(
            [tokens.url, other.url], workload, during=during, warmup="0.9s", duration="0.8s"
        ).records
    assert {tuple(own.endpoint) for own in whole_sessions(records)} == {(0, 1), (1, 1)}
    assert np.count_nonzero(records.turn == 1) == np.count_nonzero(records.turn == 2)


def test_reasoning_stays_out_of_the_history_and_completions_have_one_too(tokens):
    run = drive(tokens.url, CHAT | {"model": "reasoning"}, CHAT | {"api": "completions"})
    for index, expected in enumerate([[40, 84, 128], [40, 88, 136]]):
        own = whole_sessions(run.records.take(run.records.workload == index))[0]
        assert own.prompt_tokens.tolist() == own.asked_prompt_tokens.tolist() == expected


def test_a_history_that_would_outgrow_the_context_is_refused(tokens, tmp_path):
    with pytest.raises(BadInput, match=r"grows to as much as 144 tokens, and the server's context is 100"):
        drive(tokens.url, CHAT | {"model": "small"})
    (path := tmp_path / "asks.jsonl").write_text(json.dumps({"turns": ["so " * 30] * 3}))
    workload = {"model": "small", "rate": 5, "data": str(path), "output_tokens": 2}
    with pytest.raises(BadInput, match=r"last turn of a long session.*maximum context.*lower 'turns'"):
        drive(tokens.url, workload | {"turns": "all"})
    assert drive(tokens.url, workload | {"turns": 2, "rate": 30}).records.ok.all()


def test_whole_conversations_are_replayed_with_the_servers_answers(tokens, shared_data):
    path = shared_data / "sharegpt-format/conversations.json"
    asked = {
        tuple(turn["value"] for turn in row["conversations"][::2]) for row in json.loads(path.read_text())
    }
    run = drive(tokens.url, {"model": "plain", "rate": 100, "data": str(path), "turns": "all"})
    sent = {(said[0]["content"][10:], *(m["content"] for m in said[2::2])) for said in longest(tokens.take())}
    assert asked <= sent and max(map(len, asked)) > 1 and run.records.ok.all()
    assert "sessions: 1 to " in next(run.inputs["plain"].prompts.lines())


def test_local_images_are_sent_inline_and_urls_as_they_are(tokens, tmp_path):
    (tmp_path / "cat.png").write_bytes(png := b"\x89PNG\r\n\x1a\n cat")
    link = {"type": "image_url", "image_url": {"url": "https://images.invalid/dog.png", "detail": "low"}}
    said = [("human", "<image>\nWho is it?"), ("gpt", "A cat."), ("human", "Why?")]
    rows = [
        {"image": "cat.png", "messages": [{"from": who, "value": what} for who, what in said]},
        {"messages": [{"role": "user", "content": [link, {"type": "text", "text": "And this?"}]}]},
    ]
    (path := tmp_path / "asks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = drive(tokens.url, {"model": "plain", "rate": 50, "data": str(path), "turns": "all"})
    inline = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"},
    }
    sent = [request["messages"] for request in tokens.take() if "image_url" in str(request)]
    assert {json.dumps(said[0]["content"][1:]) for said in sent} == {
        json.dumps([image, {"type": "text", "text": text}])
        for image, text in ((inline, "Who is it?"), (link, "And this?"))
    }
    assert any(said[-1]["content"] == "Why?" for said in sent)
    assert "images: 2 distinct, 1 as URLs" in "\n".join(run.inputs["plain"].prompts.lines())


def test_hash_ids_share_their_blocks_within_a_run_and_with_no_other(tokens, tmp_path):
    chains = [[1, 2, 3], [1, 2, 4], [5, 6], [1, 7], [5, 6, 8]]
    rows = (
        {"timestamp": 60 * at, "input_length": 64 * len(ids), "output_length": 2, "hash_ids": ids}
        for at, ids in enumerate(chains)
    )
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trace = {"file": str(path), "unit": "ms", "spread": False}
    workload = {"model": "plain", "arrivals": {"trace": trace}, "slo": {"ttft": {"p50": "5s"}}}
    for _ in range(2):
        run = drive(tokens.url, workload, warmup="0.3s", duration=None)
        measured = run.records.between(0.3, 9)
        assert measured.prompt_tokens.tolist() == [64 * len(ids) for ids in chains]
        assert (measured.cached_tokens // 64).tolist() == [0, 2, 0, 1, 2]
        assert run.result.verdict == "met"
    assert "blocks of 64, so that 38% of their tokens" in next(run.inputs["plain"].prompts.lines())


def test_images_count_towards_the_context(tokens, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG")
    (path := tmp_path / "asks.jsonl").write_text(json.dumps({"prompt": "Who?", "images": ["a.png"] * 80}))
    with pytest.raises(BadInput, match=r"109 tokens with its images"):
        drive(tokens.url, {"model": "small", "rate": 5, "data": str(path), "output_tokens": 20})
