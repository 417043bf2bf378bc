"""What the first requests find out about servers that differ from vLLM, or that fail now and then."""

import itertools
import json
from contextlib import closing, contextmanager

import pytest

from migload.common.errors import BadInput
from migload.common.plain import from_plain
from migload.load.job import Access
from migload.load.protocols.base import load_protocol
from migload.load.protocols.openai.prompts import Prompter, PromptPlan
from migload.run.endpoints import given_endpoints
from migload.run.targets import Targets
from migload.scenario.files import build_scenario
from support.http_server import http_server

CAPS = {"max_tokens", "max_completion_tokens"}


def stream(asked, body, tokens=None, *, counted=True, ending=b""):
    tokens = tokens or body.get("max_completion_tokens") or body["max_tokens"]
    usage = {"prompt_tokens": len(json.dumps(body["messages"]).split()), "completion_tokens": tokens}
    events = [{"choices": [{"delta": {"content": " a"}}]}] * tokens
    events.append(
        {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage if counted else None}
    )
    asked.reply(ending or b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events))


def refuse(asked, status=400):
    asked.reply(b'{"error": {"message": "No"}}', status)


@contextmanager
def serving(post, listed=("m",), context=None):
    def answer(asked):
        if asked.line.startswith("POST"):
            post(asked, json.loads(asked.body))
        else:
            asked.reply(json.dumps({"data": [{"id": n, "max_model_len": context} for n in listed]}).encode())

    with http_server(answer) as server:
        yield f"{server.url}/v1"


def first_request(url, **keys):
    """The body that the load would begin with."""
    scenario = build_scenario({"endpoints": [url], "workloads": [{"model": "m", "rate": 1} | keys]})
    with Targets(scenario, given_endpoints(scenario)) as targets:
        targets.probe(scenario)
        (flow,) = targets.job(scenario, 1).flows
    prompt_tokens, output_tokens, *texts = json.loads(flow.payloads[0])
    prompter = Prompter(from_plain(PromptPlan, flow.settings))
    sent = prompter.dialect.body(prompter.prompt(prompt_tokens, texts), output_tokens)
    return json.loads(sent.partition(b"\r\n\r\n")[2])


@pytest.mark.parametrize("both", [True, False])
def test_ollama_gets_the_limit_that_it_keeps_to(both):
    def post(asked, body):
        refuse(asked) if body.keys() >= CAPS and not both else stream(
            asked, body, body.get("max_tokens", 300)
        )

    with serving(post) as url:
        assert first_request(url, ignore_eos=False, output_tokens=50)["max_tokens"] == 50


def test_trtllm_gets_ignore_eos_with_one_limit():
    with serving(lambda asked, body: refuse(asked) if body.keys() >= CAPS else stream(asked, body)) as url:
        body = first_request(url)
    assert body["ignore_eos"] and len(body.keys() & CAPS) == 1


@pytest.mark.parametrize("always", [False, True])
def test_ignore_eos_is_left_out_only_if_it_is_what_breaks_long_answers(always):
    def post(asked, body):
        breaks = body["max_tokens"] > 40 and (always or "ignore_eos" in body)
        stream(asked, body, ending=b'data: {"error": {"message": "Unexpected token"}}\n\n' * breaks)

    with serving(post) as url:
        assert ("ignore_eos" in first_request(url)) == always


def test_a_server_with_a_shortest_answer_is_probed_with_that():
    with serving(
        lambda asked, body: stream(asked, body) if body.get("max_tokens", 0) >= 16 else refuse(asked)
    ) as url:
        assert first_request(url)["ignore_eos"]
        with pytest.raises(BadInput, match="Set 'output_tokens' to 16 or more"):
            first_request(url, output_tokens={"uniform": [4, 100]})


@pytest.mark.parametrize(
    "listed", [["m:latest", "other:7b"], ["gpt-4o", "gpt-4o-mini"]], ids=["Ollama", "Azure"]
)
def test_a_model_that_is_listed_under_another_name_is_found(listed):
    with serving(
        lambda asked, body: stream(asked, body) if body["model"] == "m" else refuse(asked, 404), listed
    ) as url:
        assert first_request(url)["model"] == "m"
        with pytest.raises(BadInput, match="has no model 'n'"):
            first_request(url, model="n")


def test_a_server_that_answers_to_any_name_does_not_hide_a_typo():
    with serving(stream, ["llama", "qwen"]) as url, pytest.raises(BadInput, match="Did you mean 'llama'"):
        first_request(url, model="lama")


@pytest.mark.parametrize(
    "fail",
    [
        lambda asked, body: refuse(asked, 500),
        lambda asked, body: refuse(asked, 503),
        lambda asked, body: refuse(asked, 400),
        lambda asked, body: asked.hang_up(),
        lambda asked, body: stream(asked, body, ending=b'data: {"error": "No"}\n\n'),
        lambda asked, body: stream(asked, body, counted=False),
    ],
    ids=["500", "503", "400", "hang-up", "in the stream", "no count"],
)
@pytest.mark.parametrize("every", [2, 3])
def test_a_passing_failure_changes_no_request(fail, every):
    numbers = itertools.count()
    with serving(lambda asked, body: (stream if next(numbers) % every else fail)(asked, body)) as url:
        body = first_request(url, slo="tpot.p99=1s", prompt_tokens=200)
    assert body.keys() >= {"ignore_eos", "stream_options", *CAPS}
    assert len(json.dumps(body["messages"]).split()) == pytest.approx(200, abs=2)


def test_answers_of_unknown_length_need_the_users_word():
    def post(asked, body):
        refuse(asked) if "ignore_eos" in body else stream(asked, body, counted=False)

    with serving(post) as url:
        with pytest.raises(BadInput, match="Add `ignore_eos: false`"):
            first_request(url)
        assert first_request(url, ignore_eos=False)["max_tokens"] == 128


def test_a_real_prompt_that_cannot_fit_is_refused(tmp_path):
    (path := tmp_path / "asks.txt").write_text(f"short one\n{'word ' * 150}\n")
    with serving(stream, context=200) as url:
        assert first_request(url, data=str(path), output_tokens=10)
        with pytest.raises(BadInput, match="The longest prompt of 'm' and its answer need more"):
            first_request(url, data=str(path), output_tokens=100)


def test_sglang_counts_each_document_of_a_rerank_apart():
    def post(asked, body):
        pairs = ((text, len(f"{body['query']} {text}".split())) for text in body["documents"])
        scores = [{"score": 0.5, "document": text, "meta_info": {"prompt_tokens": n}} for text, n in pairs]
        asked.reply(json.dumps(scores).encode())

    with serving(post) as url:
        body = first_request(url, api="rerank", batch=8, prompt_tokens=300)
    assert [len(f"{body['query']} {text}".split()) for text in body["documents"]] == [300] * 8


@pytest.mark.parametrize(
    ("path", "prefix", "cache"),
    [("/prometheus/metrics", "trtllm_", "kv_cache_utilization"), ("/v1/metrics", "", "gpu_cache_usage_perc")],
    ids=["trtllm-serve", "NIM"],
)
def test_metrics_are_found_where_each_server_has_them(path, prefix, cache):
    values = {"num_requests_running": 2, "num_requests_waiting": 7, cache: 0.5}
    page = "".join(f'{prefix}{name}{{model_name="m"}} {value}\n' for name, value in values.items())

    def answer(asked):
        wanted = asked.line.split()[1]
        asked.reply(page.encode()) if wanted == path else asked.reply(
            b"[]", 200 if wanted == "/metrics" else 404
        )

    with (
        http_server(answer) as server,
        closing(load_protocol("openai").open_client(f"{server.url}/v1", Access())) as client,
    ):
        assert client.metrics() == client.metrics() == {"running": 2, "waiting": 7, "cache_used": 0.5}
    assert sum(asked.line.startswith("GET /metrics") for asked in server.requests) == 1


def written(tmp_path, rows):
    (path := tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_messages_are_sent_as_written_with_a_start_of_their_own_after_a_shared_system_prompt(tmp_path):
    said = [("system", "Be brief."), ("user", "Why?"), ("assistant", "So."), ("user", "And then?")]
    messages = [{"role": role, "content": content} for role, content in said]
    data = written(tmp_path, [{"messages": [*messages, {"role": "assistant", "content": "Done."}]}] * 2)
    with serving(stream) as url:
        assert first_request(url, data=data, verbatim=True)["messages"] == messages
        sent = first_request(url, data=data)["messages"]
    stamp, _, sent[1]["content"] = sent[1]["content"].partition(" ")
    assert stamp.isdigit() and sent == messages


def test_a_system_prompt_of_one_row_is_not_left_for_the_cache(tmp_path):
    rows = [{"system": f"Document {number}", "prompt": "Sum it up."} for number in range(3)]
    with serving(stream) as url:
        system, user = first_request(url, data=written(tmp_path, rows))["messages"]
    assert system["content"][:9].isdigit() and user == {"role": "user", "content": "Sum it up."}


def test_a_conversation_that_the_chat_template_refuses_is_not_the_servers_failure(tmp_path):
    data = written(tmp_path, [{"system": "Be brief.", "prompt": "Why so?"}])
    with (
        serving(lambda asked, body: refuse(asked) if body["messages"][1:] else stream(asked, body)) as url,
        pytest.raises(BadInput, match=r"refused a conversation from the data of 'm' \(HTTP 400: No"),
    ):
        first_request(url, data=data)
