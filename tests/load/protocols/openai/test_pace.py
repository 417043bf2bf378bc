"""Tokens that are made 20 ms apart, and delivered in every way that servers and proxies do. No clock."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from migload.load.outcomes import NEVER, Status, pack_optional, pack_required
from migload.load.protocols.http1.wire import BadResponse
from migload.load.protocols.openai.readers import TokenReader
from migload.load.protocols.transport import Request
from migload.results.records import ROW, Records
from migload.results.verdict import judge
from migload.scenario.slo import Slo

MS = 1_000_000
WORDS = ["The", " understanding", " of", " a", " queue", ",", " however", " is", " not", " hard", "."]


def event(text=None, finish=None, **usage):
    choice = {"delta": {"content": text}, "finish_reason": finish}
    return b"data: %b\n\n" % json.dumps({"choices": [choice], "usage": usage or None}).encode()


def made_ms(number):
    return 100 + 20 * number


def bundles(sizes, words=WORDS):
    """Each event leaves when its last token is made."""
    ends = np.cumsum(sizes).tolist()
    return [
        (made_ms(end - 1), event("".join(words[at % len(words)] for at in range(end - size, end))))
        for size, end in zip(sizes, ends, strict=True)
    ]


def recorded(reads, tokens, end_ms=None, **usage):
    """The records of a hundred such answers."""
    request = Request(0, 0, 0)
    request.observe(asked_output_tokens=tokens)
    reader, end_ms = TokenReader(request), end_ms or reads[-1][0]
    for at_ms, data in [*reads, (end_ms, event(finish="length", completion_tokens=tokens, **usage))]:
        reader.feed(data, round(at_ms * MS))
    done_ns, _ = reader.finish(round(end_ms * MS))
    row = pack_required(0, 0, Status.OK, 0, 0, 0, done_ns, 0) + pack_optional(request.observed)
    return Records.from_rows(np.frombuffer(row * 100, ROW))


def verdict(records, slo):
    return judge(records, Slo.model_validate(slo), 1.0).verdict


def buffered(tokens, size):
    """As nginx does: a buffer is passed on when it is full, wherever that cuts an event."""
    reads, held = [], b""
    for at_ms, data in bundles([1] * tokens):
        held += data
        if len(held) >= size:
            reads.append((at_ms, held[:size]))
            held = held[size:]
    return [*reads, (made_ms(tokens - 1), held)]


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ([20, 20], [" tok"]),
        ([20, 20, 10], [" tok"]),
        ([4] * 8, ["x"]),
        ([1, *[20] * 3], WORDS),
        ([1, 3], WORDS),
    ],
)
def test_several_tokens_an_event_are_timed_truly(sizes, words):
    records = recorded(bundles(sizes, words), sum(sizes))
    assert records.tpot_ns[0] == 20 * MS
    assert (verdict(records, "tpot.p99=15ms"), verdict(records, "tpot.p99=21ms")) == ("missed", "met")


@settings(max_examples=100)
@given(st.lists(st.integers(1, 5), min_size=4, max_size=40), st.integers(0, 10))
def test_speculative_decoding_is_timed_truly(accepted, start):
    records = recorded(bundles([1, *accepted], WORDS[start:] + WORDS[:start]), 1 + sum(accepted))
    assert records.tpot_ns[0] == pytest.approx(20 * MS, rel=0.25 if sum(accepted) < 30 else 0.1)
    assert records.tpot_ns[0] >= 20 * MS


@settings(max_examples=100)
@given(st.integers(2, 150), st.sampled_from([1024, 4096, 32768]))
def test_a_buffer_never_makes_tokens_look_faster(tokens, size):
    records = recorded(buffered(tokens, size), tokens)
    assert records.tpot_ns[0] in (NEVER, 20 * MS) or records.tpot_ns[0] == pytest.approx(20 * MS, rel=0.1)
    assert verdict(records, "tpot.p99=18ms") != "met" and verdict(records, "gap.p99=18ms") != "met"


@pytest.mark.parametrize(
    "reads",
    [
        bundles([20]),
        bundles([17, 3]),
        [(made_ms(16), event("a")), (made_ms(19), event("b"))],
        [(480 + at / 50 + 3 * (at > 8), data) for at, (_, data) in enumerate(bundles([1] * 20))],
    ],
    ids=["one event", "nearly all in the first", "too little text to tell", "a burst with a hiccup"],
)
@pytest.mark.parametrize("slo", ["tpot.p99=1s", "gap.p99=1s"])
def test_a_time_that_was_not_observed_meets_no_bound(reads, slo):
    records = recorded(reads, 20)
    judgement = judge(records, Slo.model_validate(slo), 1.0)
    assert judgement.verdict == "invalid" and "proxy_buffering off" in judgement.reasons[-1]
    assert not records.good(Slo.model_validate(slo)).any()


def test_some_unobserved_answers_spoil_a_verdict_only_if_they_decide_it():
    records = recorded(bundles([1] * 20), 20)
    records.tpot_ns[:5] = NEVER
    slos = ("tpot.p90=25ms", "tpot.p99=25ms", "tpot.p99=15ms")
    assert [verdict(records, slo) for slo in slos] == ["met", "invalid", "missed"]


def test_answers_with_no_count_are_the_servers_misses():
    records = recorded(bundles([1] * 20), 20)
    records.tpot_ns[:5] = records.output_tokens[:5] = NEVER
    assert verdict(records, "tpot.p99=25ms") == "missed"


def test_a_running_count_tells_what_the_text_does_not():
    reads = [(made_ms(count - 1), event("same", completion_tokens=count)) for count in (8, 9, 10, 30)]
    assert recorded(reads, 30).tpot_ns[0] == 20 * MS


@pytest.mark.parametrize("visible", [1, 20, 127])
def test_tokens_with_no_event_end_the_answer_later(visible):
    records = recorded(bundles([1] * visible), 128, end_ms=made_ms(127))
    assert (records.done_ns[0], records.tpot_ns[0], records.gap_ns[0]) == (2640 * MS, 20 * MS, 20 * MS)


def test_tokens_with_no_event_between_the_texts_are_timed_with_them():
    reads = bundles([1] * 128)
    assert recorded([*reads[::7], reads[-1]], 128).tpot_ns[0] == pytest.approx(20 * MS, rel=0.05)


@pytest.mark.parametrize("usage", [{}, {"completion_tokens_details": {"reasoning_tokens": 108}}])
def test_hidden_reasoning_comes_before_the_first_token(usage):
    records = recorded(bundles([1] * 128)[108:], 128, **usage)
    assert (records.first_ns[0], records.tpot_ns[0], records.output_tokens[0]) == (2260 * MS, 20 * MS, 128)


@pytest.mark.parametrize(("code", "status"), [(503, Status.REJECTED), ("429", Status.REJECTED), (500, 1)])
def test_load_that_is_shed_inside_a_stream_is_rejected(code, status):
    error = {"error": {"object": "error", "message": "The request queue is full.", "code": code}}
    with pytest.raises(BadResponse, match="queue is full") as raised:
        TokenReader(Request(0, 0, 0)).feed(b"data: %b\n\n" % json.dumps(error).encode(), 1)
    assert raised.value.status == status
