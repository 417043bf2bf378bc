"""What is sent: prompts, their lengths, and each server's form of request."""

import json
import os
from collections import Counter

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.run.endpoints import given_endpoints
from migload.run.targets import Targets
from migload.scenario.files import build_scenario
from support.engines import drive
from support.http_server import http_server
from support.queue_server import queue_server
from support.token_server import TEMPLATE_TOKENS

pytestmark = pytest.mark.slow


def prompts(requests):
    return [request["messages"][0]["content"] for request in requests]


def test_no_prompt_starts_like_another_even_with_the_same_seed(tokens):
    workload = {"model": "plain", "rate": 500, "payloads": 1, "prompt_tokens": 40, "output_tokens": 2}
    runs = [drive(tokens.url, workload, seed=7) for _ in range(2)]
    sent = prompts(tokens.take())
    assert len(sent) > 300 and len({prompt[:13] for prompt in sent}) == len(sent)
    assert all(run.result.cache_hit_rate <= TEMPLATE_TOKENS / 40 for run in runs)


def test_a_shared_prefix_hits_the_cache_and_is_no_fault(tokens):
    shared = {"shared_prefix": {"tokens": 100, "count": 2}, "prompt_tokens": 200, "output_tokens": 2}
    run = drive(tokens.url, {"model": "plain", "rate": 200, **shared})
    sent = prompts(tokens.take())
    assert len({prompt[:400] for prompt in sent}) == 2 and len({prompt[:413] for prompt in sent}) == len(sent)
    assert run.result.prompt_tokens == 200 * run.result.ok
    assert run.result.cache_hit_rate == pytest.approx(0.5, abs=0.04) and run.summary.verdict == "none"


def test_lengths_follow_their_distributions(tokens):
    lengths = {"prompt_tokens": {"uniform": [20, 400]}, "output_tokens": {"choice": [2, 6]}}
    records = drive(tokens.url, {"model": "plain", "rate": 500, **lengths}).records
    assert (records.prompt_tokens == records.asked_prompt_tokens).all()
    assert np.quantile(records.prompt_tokens, [0.1, 0.9]) == pytest.approx([58, 362], abs=25)
    assert set(records.output_tokens) == {2, 6}


def test_real_prompts_stay_text_and_get_a_start_of_their_own(tokens, tmp_path):
    texts = [
        'Say "hi" \\ {0} %s\r\nhost: x',
        "Qu'est-ce que l'\N{LATIN SMALL LETTER E WITH ACUTE}t\U0001f600?",
    ]
    (path := tmp_path / "asks.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in texts))
    workload = {"model": "plain", "rate": 50, "data": str(path), "output_tokens": 2, "body": {"topP": 0.5}}
    drive(tokens.url, workload, workload | {"name": "verbatim", "verbatim": True, "api": "completions"})
    sent = tokens.take()
    stamped = prompts(request for request in sent if "messages" in request)
    assert {prompt[10:] for prompt in stamped} == set(texts) and len(set(stamped)) == len(stamped)
    assert {request["prompt"] for request in sent if "prompt" in request} == set(texts)
    assert all(request["topP"] == 0.5 for request in sent)


def test_a_trace_replays_each_row_with_its_own_lengths(tokens, tmp_path):
    rows = [(at // 3 * 20, 20 + at, 2 + at % 7) for at in range(45)]
    lines = ["timestamp_ms,In,GeneratedTokens", *(",".join(map(str, row)) for row in rows[30:] + rows[:30])]
    (path := tmp_path / "day.csv").write_text("\n".join(lines))
    workload = {
        "model": "plain",
        "arrivals": {"trace": {"file": str(path), "spread": False}},
        "prompt_tokens": {"column": "in", "max": 60},
    }
    records = drive(tokens.url, workload).records
    times_ms = np.rint(records.scheduled_ns / 1e6)
    assert sorted(zip(times_ms, records.prompt_tokens, records.output_tokens, strict=True)) == sorted(
        (at, min(prompt, 60), output) for at, prompt, output in rows
    )


def test_a_later_step_has_the_lengths_of_its_chains_row(tokens, tmp_path):
    lines = ["timestamp_ms,ContextTokens,Out", *(f"{20 * at},{20 + at},{2 + at % 7}" for at in range(20))]
    (path := tmp_path / "day.csv").write_text("\n".join(lines))
    embed = {"model": "plain", "api": "embeddings", "prompt_tokens": 15}
    first = embed | {"name": "first", "arrivals": {"trace": {"file": str(path), "spread": False}}}
    branch = embed | {"name": "branch", "after": "first", "share": "50%"}
    chat = {"model": "plain", "after": ["first", "branch"], "output_tokens": {"column": "Out"}}
    records = drive(tokens.url, first, branch, chat).records
    own = records.take(records.workload == 2)
    rows = np.rint(own.chain_ns / 20e6)
    assert len(own) == 20 and set(records.asked_prompt_tokens[records.workload < 2]) == {15}
    assert np.array_equal([own.prompt_tokens, own.output_tokens], [20 + rows, 2 + rows % 7])


@pytest.mark.parametrize(
    ("file", "median"),
    [
        ("azure-llm-2023/AzureLLMInferenceTrace_code.csv", 1469),
        ("mooncake/conversation_trace.head500.jsonl", None),
    ],
)
def test_public_traces_bring_their_lengths(tokens, shared_data, file, median):
    trace = {"file": str(shared_data / file)} | ({} if median else {"unit": "ms"})
    workload = {"model": "plain", "arrivals": {"trace": trace}}
    scenario = build_scenario({"endpoints": [tokens.url], "workloads": [workload]})
    with Targets(scenario, given_endpoints(scenario)) as targets:
        flow, understood = targets.job(scenario, 1).flows[0], targets.inputs(scenario)["plain"].prompts
        assert not targets.warnings(scenario)
    assert flow.by_row and json.loads(flow.payloads[0]) == ([4808, 10] if median else [6758, 500])
    assert not median or understood.prompt_tokens.median == median


def test_requests_too_long_for_the_context_are_refused(tokens):
    workload = {
        "model": "small",
        "rate": 5,
        "prompt_tokens": {"choice": [20, 20, 20, 99]},
        "output_tokens": 5,
    }
    with pytest.raises(BadInput, match=r"256 of the 1,024 .* more than the server's context of 100 tokens"):
        drive(tokens.url, workload)


def test_embeddings_and_rerank_beside_a_model_on_grpc(tokens, tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text("query,document\nwhy so,just because\nhow so,like this\n")
    common = {"model": "plain", "rate": 20, "batch": 3}
    with queue_server(0.001, workers=0) as triton:
        run = drive(
            [tokens.url, triton.url],
            common | {"name": "embed", "api": "embeddings", "prompt_tokens": 30},
            common | {"name": "rank", "api": "rerank", "data": str(pairs), "column": ["query", "document"]},
            {"model": "m", "rate": 20},
        )
    embed, rank, tensors = run.summary.workloads.values()
    assert all(result.ok == result.scheduled > 0 for result in (embed, rank, tensors))
    assert (embed.prompt_tokens, rank.prompt_tokens) == (90 * embed.ok, 18 * rank.ok)
    assert (embed.output_tokens, embed.ttft_ms, tensors.prompt_tokens) == (None, None, None)
    last = [request for request in tokens.take() if "query" in request][-1]
    assert last["query"] in ("why so", "how so") and set(last["documents"]) == {"just because", "like this"}


@pytest.mark.parametrize(("path", "field"), [("/rerank", "texts"), ("/v1/ranking", "passages")])
def test_the_rerank_calls_of_tei_and_nim_are_found(path, field):
    info = {"model_id": "BAAI/bge-reranker", "max_input_length": 512, "model_type": {"reranker": {}}}

    def answer(asked):
        if asked.line.split()[1] == path:
            tokens = sum(len(json.dumps(text).split()) for text in json.loads(asked.body)[field])
            asked.reply(b'[{"index": 0, "score": 0.5}]', x_compute_tokens=tokens)
        else:
            asked.reply(json.dumps(info).encode(), 200 if "/info" in asked.line and field == "texts" else 404)

    with http_server(answer) as server:
        result = drive(f"{server.url}/v1", {"model": "rank", "api": "rerank", "rate": 20, "batch": 2}).result
    assert result.prompt_tokens == 256 * result.scheduled > 0
    assert Counter(asked.line for asked in server.requests).most_common(1)[0][0] == f"POST {path} HTTP/1.1"


def test_a_wrong_path_or_a_missing_token_gives_its_fix(tokens, monkeypatch):
    workload = {"model": "plain", "rate": 5, "output_tokens": 2}
    with pytest.raises(BadInput, match=r"HTTP 404: Not Found.*usually ends in /v1"):
        drive([{"url": tokens.url + "beta", "protocol": "openai"}], workload)
    monkeypatch.setenv("KEY", os.urandom(8).hex())
    with (
        http_server(lambda asked: asked.reply(status=401)) as server,
        pytest.raises(BadInput, match="denied"),
    ):
        drive(f"{server.url}/v1", workload, metadata={"authorization": "Bearer ${KEY}"})
    assert server.requests[0].headers["authorization"] == f"Bearer {os.environ['KEY']}"
