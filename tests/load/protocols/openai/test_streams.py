"""A real engine against a server with known delays, and the traps that have misled other tools."""

import json
import signal
import socket
import time

import numpy as np
import pytest

from migload import capacity, open_run
from migload.common.errors import BadInput
from migload.load.messages import Stop
from migload.results.records import ROW
from migload.scenario.files import build_scenario
from support.engines import drive
from support.http_server import http_server
from support.nginx import nginx
from support.token_server import FAILURES, STYLES, TEMPLATE_TOKENS

pytestmark = pytest.mark.slow


def chat(model, tokens=8, rate=10, slo=None, name=None, **body):
    keys = {"model": model, "name": name, "rate": rate, "arrivals": "constant", "slo": slo}
    return keys | {"output_tokens": tokens, "prompt_tokens": 50, "body": body}


def warned(run, name, words):
    return any(f"'{name}'" in warning and words in warning for warning in run.summary.warnings)


@pytest.mark.alone
def test_known_delays_come_out_in_every_style_of_stream(tokens):
    workloads = [chat(style, 21, rate=4, ttft_ms=80, tpot_ms=10, usage_ms=40) for style in STYLES]
    for number, workload in enumerate(workloads):
        workload["rate"] += number / 7
    workloads.append(workloads[0] | {"name": "completions", "api": "completions", "rate": 3.7})
    run = drive(tokens.url, *workloads, duration="1.5s", warmup="0.3s")
    for index, (name, result) in enumerate(run.summary.workloads.items()):
        stall_ms = 100 * (name == "stall")
        assert result.ok == result.scheduled >= 5, name
        assert result.ttft_ms.p50 == pytest.approx(80, abs=2.4), name
        assert result.tpot_ms.p50 == pytest.approx(10 + stall_ms / 20, rel=0.03), name
        assert result.latency_ms.p50 == pytest.approx(280 + stall_ms, rel=0.03), name
        gap_ms = {"stall": 110, "bundled": 40}.get(name, 10)
        # Any hiccup of the machine lengthens a longest gap, so the calmest request shows the true one.
        assert run.records.gap_ns[run.records.workload == index].min() / 1e6 == pytest.approx(
            gap_ms, abs=3
        ), name
        assert (result.output_tokens, result.prompt_tokens) == (21 * result.ok, 50 * result.ok), name
        assert result.output_tokens_per_s == pytest.approx(result.output_tokens / 1.5, rel=0.2)
        assert result.first_response_ms is None


def test_each_kind_of_failure_is_counted(tokens):
    run = drive(tokens.url, *(chat(kind, rate=5) for kind in FAILURES), timeout="3s")
    found = {name: (result.errors, result.statuses) for name, result in run.summary.workloads.items()}
    for name, status, message in [
        ("error-data", "error", "STREAM_ERROR: CUDA out of memory"),
        ("error-event", "error", "STREAM_ERROR: the engine died"),
        ("abort", "error", "STREAM_ERROR: its finish reason is 'abort'"),
        ("cut", "error", "CUT_SHORT: the server closed the connection"),
        ("no-end", "error", "CUT_SHORT: the stream ended with neither a finish reason nor [DONE]"),
        ("garbage", "error", "BAD_RESPONSE: an event is not a chunk of an answer"),
        ("endless", "error", "TOO_LARGE: an event is over 1 MiB"),
        ("429", "rejected", "HTTP 429: Not now"),
        ("500", "error", "HTTP 500: Not now"),
        ("hang", "timeout", "no answer within the timeout"),
    ]:
        errors, statuses = found.pop(name)
        assert (errors, statuses[status]) == ({message: 2}, 2), name
        assert run.summary.workloads[name].output_tokens is None
    assert not found and not warned(run, "hang", "tokens still came")


def test_a_request_is_good_only_within_every_bound(tokens):
    slo = {"ttft": {"p99": "5s"}, "tpot": {"p90": "2ms"}, "p99": "9s"}
    run = drive(
        tokens.url,
        chat("plain", 30, slo=slo, tpot_ms=20),
        chat("plain", 30, slo=slo | {"tpot": {"p90": "1s"}}, name="quick"),
    )
    slow, quick = run.summary.workloads.values()
    assert {bound.metric: bound.met for bound in slow.bounds} == {
        "ttft": True,
        "tpot": False,
        "latency": True,
    }
    assert (slow.verdict, slow.ok, slow.good, slow.attainment) == ("missed", 4, 0, 0)
    assert slow.attainment_interval[0] == 0
    assert (quick.verdict, quick.good) == ("met", 4)


def test_what_makes_the_figures_doubtful_is_said(tokens):
    quirks = ("plain", "no-usage", "strict", "short", "buffered", "fuzzy-cache")
    run = drive(
        tokens.url,
        *(chat(quirk, 100 if quirk == "buffered" else 20, tpot_ms=5) for quirk in quirks),
        chat("plain", name="tiny") | {"prompt_tokens": 3},
    )
    results = run.summary.workloads
    assert all(result.ok == 4 for result in results.values())
    assert not warned(run, "plain", "tokens") and results["plain"].verdict == "none"
    assert results["plain"].cache_hit_rate < TEMPLATE_TOKENS / 50
    assert (results["no-usage"].output_tokens, results["no-usage"].tpot_ms) == (None, None)
    assert results["no-usage"].ttft_ms.p50 and warned(run, "no-usage", "no count of tokens")
    for name, cause in (("short", "ignores 'ignore_eos'"), ("strict", "cannot be told to go on")):
        assert results[name].verdict == "invalid"
        assert (
            f"10.0 tokens on average, where 20.0 were asked for. The server {cause}"
            in results[name].reasons[0]
        )
    assert warned(run, "tiny", "had 8.00 tokens on average, where 3.00 were asked for")
    assert warned(run, "buffered", "all at once") and results["buffered"].tpot_ms is None
    assert results["fuzzy-cache"].cache_hit_rate == 0.5
    assert run.summary.verdict == "invalid" and "measures the cache" in run.summary.reasons[-1]


def test_streams_that_end_early_with_no_count_are_the_servers_fault(tokens):
    result = drive(tokens.url, chat("quits", rate=20, slo="tpot.p99=1s", tpot_ms=5)).result
    assert result.errors == {"CUT_SHORT: the stream ended early, with no count of its tokens": 2}
    assert (result.verdict, result.output_tokens) == ("missed", 6 * 8)


def test_tokens_behind_nginxs_buffer_do_not_look_faster():
    def answer(asked):
        if not asked.body:
            return asked.reply(b"{}")
        count = json.loads(asked.body)["max_tokens"]
        token = {"id": "x" * 150, "choices": [{"delta": {"content": " a"}}]}
        end = {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": {"completion_tokens": count}}
        asked.peer.sendall(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        for event in [token] * count + [end]:
            time.sleep(0.02 * (event is token))
            asked.peer.sendall(b"data: %b\n\n" % json.dumps(event).encode())
        return asked.hang_up()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    workloads = [chat("m", count, rate=5, slo="tpot.p50=15ms", name=f"n{count}") for count in (16, 48)]
    # The test's server reads this header only in lower case.
    config = "http { server { listen 127.0.0.1:%d; location / { proxy_pass %s; %s; } } }"
    length = "proxy_set_header content-length $content_length"
    with http_server(answer) as server, nginx(config % (port, server.url, length), port):
        short, long = drive(f"http://127.0.0.1:{port}/v1", *workloads).summary.workloads.values()
    assert short.verdict == "invalid" and "their times were not observed" in short.reasons[0]
    assert long.verdict != "met" and long.tpot_ms.p50 > 17


def test_our_timeout_on_a_healthy_stream_is_not_a_miss(tokens):
    slow = chat("plain", 100, slo={"ttft": {"p99": "900ms"}, "tpot": {"p99": "100ms"}}, tpot_ms=30)
    run = drive(tokens.url, slow, slow | {"name": "late", "slo": {"tpot": {"p99": "1ms"}}}, timeout="1s")
    assert run.result.verdict == "invalid" and "Raise 'timeout'" in run.result.reasons[-1]
    assert warned(run, "plain", "while tokens still came")
    assert run.summary.workloads["late"].verdict == "missed"


def test_reading_a_first_token_late_is_not_a_miss(tokens):
    def stall(engine, channel):
        time.sleep(0.2)
        engine.send_signal(signal.SIGSTOP)
        time.sleep(0.9)
        engine.send_signal(signal.SIGCONT)

    workload = chat("plain", 3, rate=1, slo={"ttft": {"p99": "800ms"}}, ttft_ms=400, tpot_ms=500)
    result = drive(tokens.url, workload, during=stall).result
    # It is read with the second, and takes its time.
    assert result.ttft_ms.p50 >= 900
    assert result.verdict == "invalid" and "generator's own lateness" in result.reasons[-1]


def test_a_search_waits_for_long_answers_to_fill_the_server(tokens, tmp_path):
    """The bound alone would allow a warm-up of 0.5 s, which is less than one answer."""
    workload = chat("plain", 2, slo={"ttft": {"p50": "200ms"}}, tpot_ms=700)
    scenario = build_scenario({"endpoints": [tokens.url], "workloads": [workload], "warmup": 0})
    study = capacity(scenario, out=tmp_path, max_rate=10, max_time="8s")
    pilot, trial = study.trials
    assert (pilot.purpose, pilot.abandoned, trial.purpose) == ("pilot", False, "search")
    assert open_run(tmp_path / trial.folder).summary.warmup_s > 1.3 and trial.duration_s > 2


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (chat("no-usage", slo={"tpot": {"p99": "1s"}}), "does not count the tokens.*Bound 'gap'"),
        (chat("small") | {"prompt_tokens": 500}, "context length is 100.*lower 'prompt_tokens' from 500"),
        (chat("whole"), "NOT_A_STREAM"),
        (chat("plian"), "no model 'plian'. Did you mean 'plain'"),
    ],
)
def test_what_cannot_work_is_refused_before_the_load(tokens, workload, message):
    with pytest.raises(BadInput, match=message):
        drive(tokens.url, workload)
    assert not tokens.take()


def test_the_engine_reports_the_tokens_of_streams_that_are_still_open(tokens):
    seen = []

    def watch(_, channel):
        while not any((batch := channel.receive()).open_texts):
            assert not batch.rows
        seen.extend(np.frombuffer(batch.open_rows, ROW)["first_ns"])
        channel.send(Stop(at_ns=0, drain_s=0))

    drive(tokens.url, chat("plain", 100, rate=10, tpot_ms=50), during=watch, duration="60s")
    assert max(seen) > 0
