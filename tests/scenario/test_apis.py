"""The scenario keys of the OpenAI-compatible API."""

import pytest

from migload.common.errors import BadInput
from migload.scenario.files import build_scenario, scenario_content
from migload.scenario.overrides import override

URL = "http://host:8000/v1"


def scenario(endpoints=(URL,), **keys):
    return build_scenario({"endpoints": endpoints, "workloads": [{"model": "m", "rate": 1, **keys}]})


@pytest.mark.parametrize(
    "typed",
    [
        " HTTP://host:8000/v1/ ",
        "host:8000/v1",
        "http://host:8000/v1/chat/completions",
        {"url": "host:8000", "protocol": "OpenAI"},
        {"URL": "http://host:8000/", "protocol": "openai"},
    ],
)
def test_an_address_as_users_type_it(typed):
    (endpoint,) = scenario([typed]).endpoints
    assert (endpoint.protocol, endpoint.url) == ("openai", URL)


def test_chat_and_a_long_timeout_are_the_defaults_and_are_stored():
    made = scenario()
    assert (made.workloads[0].api, made.timeout) == ("chat", 120)
    assert build_scenario(scenario_content(made)) == made
    assert scenario(api="embeddings").timeout == 10
    assert scenario([URL, "host"]).workloads[0].api is None
    assert scenario([{"url": URL, "models": "m"}, "host"]).workloads[0].api == "chat"


def test_a_host_on_the_command_line_speaks_the_scenarios_protocol():
    assert override(scenario(), host="other:9000").endpoints[0].url == "http://other:9000/v1"
    moved = override(scenario([]), host=URL)
    assert (moved.workloads[0].api, moved.timeout) == ("chat", 120)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"endpoints": ["host"], "prompt_tokens": 5}, "`protocol: openai`"),
        ({"endpoints": ["host"], "slo": {"ttft": {"p99": "1s"}}}, "Bound 'first_response'"),
        ({"endpoints": ["http://me:secret@host/v1"]}, "^(?!.*secret).*holds a password"),
        ({"endpoints": ["http://host/v1/x?key=1"]}, "not an HTTP address"),
        ({"endpoints": ["http://127.0..1/v1"]}, "not an HTTP address"),
        ({"endpoints": ["127.0..1:8001"]}, "not a gRPC address"),
        ({"slo": {"first_response": {"p99": "1s"}}}, "with 'ttft'"),
        ({"api": "rerank", "slo": {"tpot": {"p99": "1s"}}}, "answered in one piece"),
        ({"api": "embeddings", "output_tokens": 5}, "no use for 'output_tokens'"),
        ({"batch": 4, "length": 9}, "no use for 'length' and 'batch'"),
        ({"stream": False}, "always streams"),
        ({"body": {"max_tokens": 9}}, "Use the workload's 'output_tokens'"),
        ({"data": "asks.txt", "prompt_tokens": 9}, "both set their prompts"),
        ({"data": "asks.npz"}, "take text"),
        ({"verbatim": True}, "use 'shared_prefix'"),
        ({"prompt_tokens": {"column": "n"}}, "is one of a trace"),
        ({"prompt_tokens": 0}, "must be at least 1"),
        ({"api": "embedding"}, "Did you mean 'embeddings'"),
    ],
)
def test_keys_that_do_not_go_together(keys, message):
    with pytest.raises(BadInput, match=message):
        scenario(**keys)


def test_tls_is_not_dropped_in_silence():
    with pytest.raises(BadInput, match="Write https://"):
        build_scenario(scenario_content(scenario()) | {"tls": True})
