"""The stream's parser and the readers, with no socket and no clock."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from migload.load.poller import Poller
from migload.load.protocols.http1.wire import BadResponse
from migload.load.protocols.openai.client import parse_metrics
from migload.load.protocols.openai.events import EventPattern, EventSplitter
from migload.load.protocols.openai.readers import TokenReader, UsageReader
from migload.load.protocols.transport import Request

LINES = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=8).map(str.encode)
EVENTS = st.tuples(st.sampled_from([b"", b"", b"error", b"ping"]), st.lists(LINES, min_size=1, max_size=3))


@st.composite
def streams(draw):
    """Events, and one of the ways that the standard allows to write them, cut anywhere."""
    events, end = draw(st.lists(EVENTS, max_size=5)), draw(st.sampled_from([b"\n", b"\n", b"\r\n", b"\r"]))
    parts = [draw(st.sampled_from([b"", b"\xef\xbb\xbf"]))]
    for kind, lines in events:
        text = draw(st.sampled_from([b"", b"", b": ping" + end, b": ping" + end * 2, b"id: 7" + end]))
        text += b"event: " + kind + end if kind else b""
        for line in lines:
            text += (b"data: " if line.startswith(b" ") or draw(st.booleans()) else b"data:") + line + end
        parts.append(text + end)
    stream = b"".join(parts)
    cuts = draw(st.lists(st.integers(0, len(stream)), max_size=12))
    cuts += list(itertools.accumulate(map(len, parts))) * draw(st.booleans())
    pieces = [stream[low:high] for low, high in itertools.pairwise([0, *sorted(cuts), len(stream)])]
    return [(kind, b"\n".join(lines)) for kind, lines in events], pieces


@settings(max_examples=200)
@given(streams())
def test_the_events_are_the_same_wherever_the_bytes_are_split(case):
    events, pieces = case
    for cut in (pieces, [bytes([byte]) for byte in b"".join(pieces)]):
        splitter = EventSplitter()
        assert [event for piece in cut for event in splitter.feed(piece)] == events


@given(
    st.lists(st.binary(max_size=30) | st.sampled_from([b"data: ", b"\n\n", b"{}", b"[1]", b'{"choices":']))
)
def test_any_bytes_give_an_answer_or_a_failure(pieces):
    for kind in (TokenReader, UsageReader):
        reader = kind(Request(0, 0, 0))
        with pytest.raises(BadResponse):
            for piece in pieces:
                reader.feed(piece, 1)
            reader.finish(1)


def chunk(finish=None, usage=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}], "usage": usage}


def read(*timed, poller=None):
    """The record of events that come at these times."""
    reader = TokenReader(request := Request(0, 0, 0), poller)
    for at, event in timed:
        reader.feed(b"data: %b\n\n" % json.dumps(event).encode(), at)
    return {"done": reader.finish(999)[0]} | request.observed


def usage(tokens):
    return {"prompt_tokens": 5, "completion_tokens": tokens}


def test_only_events_with_text_are_timed_and_only_usage_is_counted():
    seen = read(
        (1, chunk(role="assistant", content="")),
        (5, chunk(content="")),
        (100, chunk(content="a b c")),
        (110, chunk(tool_calls=[{"index": 0}])),
        (140, chunk(content="e")),
        (150, chunk(content="")),
        (160, chunk("stop")),
        (170, {"choices": [], "usage": usage(3)}),
    )
    assert seen == {
        "first_ns": 100,
        "done": 140,
        "gap_ns": 30,
        "tpot_ns": 20,
        "prompt_tokens": 5,
        "output_tokens": 3,
    }


def test_empty_texts_are_tokens_where_the_count_says_so():
    texts = [
        (10, chunk(content="a")),
        (20, chunk(content="")),
        (35, chunk(content="")),
        (40, chunk(content="b")),
    ]
    assert read(*texts, (50, chunk("stop", usage(4))))["gap_ns"] == 15
    assert read(*texts, (50, chunk("stop", usage(2))))["gap_ns"] == 30


def test_one_token_has_no_time_per_token_and_none_is_a_failure():
    assert read((10, chunk("length", usage(1), content="a"))).keys().isdisjoint({"tpot_ns", "gap_ns"})
    with pytest.raises(BadResponse, match="EMPTY"):
        read((10, chunk(role="assistant")), (20, chunk("stop")))


@pytest.mark.parametrize("count", [-1, "9", 2**40, 1.5, 0])
def test_a_count_that_is_no_count_is_null(count):
    assert "output_tokens" not in read((1, chunk(content="a")), (2, chunk("stop", usage(count), content="b")))


def test_a_first_token_that_lay_unread_is_our_lateness():
    reader = TokenReader(request := Request(0, 0, 0), poller := Poller())
    for poller.watched_ns, at in ((60, 100), (199, 200), (309, 310)):
        reader.feed(b'data: {"choices": [{"text": "a", "finish_reason": "length"}]}\n\n', at)
    reader.finish(400)
    assert request.unread_ns == 40


def test_an_embedding_error_under_status_200_is_a_failure():
    reader = UsageReader(Request(0, 0, 0))
    reader.feed(b'{"error": {"message": "out of memory"}}', 1)
    with pytest.raises(BadResponse, match="no result: out of memory"):
        reader.finish(1)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (
            '# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running{engine="0"} 2.0\n'
            'vllm:num_requests_running{engine="1"} 3.0\nvllm:num_requests_running_other 9\n'
            'vllm:kv_cache_usage_perc{engine="0"} 0.25\nvllm:kv_cache_usage_perc{engine="1"} 0.75\n'
            'vllm:prefix_cache_hits_total{model_name="a b"} 1e3\nvllm:prefix_cache_queries_total 4000\n',
            {"running": 5, "cache_used": 0.5, "cache_hits": 1000, "cache_queries": 4000},
        ),
        (
            'sglang:num_queue_reqs{tp_rank="0"} 4\nsglang:token_usage NaN\nsglang_num_running_reqs 1\n'
            'sglang:cached_tokens_total{cache_source="device"} 7\nsglang:prompt_tokens_total 70\n',
            {"waiting": 4, "running": 1, "cache_hits": 7, "cache_queries": 70},
        ),
        ("llamacpp:requests_deferred 2\r\nllamacpp:prompt_tokens_total 5\r\n", {"waiting": 2}),
        ("# TYPE te_queue_size gauge\nte_queue_size 6\n", {"waiting": 6}),
        ("<html>Welcome</html>", {}),
    ],
    ids=["vllm", "sglang", "llama.cpp", "tei", "other"],
)
def test_each_servers_metrics(page, expected):
    assert parse_metrics(page) == expected


TEXTS = st.text(st.sampled_from('ab :,"\\\né€'), max_size=4) | st.sampled_from(
    ["stop", "m", "content", "call"]
)


@settings(max_examples=200)
@given(st.lists(st.tuples(TEXTS, st.sampled_from([None] * 7 + ["stop"])), max_size=12), st.booleans())
def test_a_text_cut_out_by_its_pattern_is_what_parsing_gives(parts, escaped):
    quick, parsing = TokenReader(Request(0, 0, 0)), TokenReader(Request(0, 0, 0))
    parsing._pattern.useful = False
    for at, (text, reason) in enumerate(parts, 1):
        event = {"model": "m", "choices": [{"delta": {"content": text}, "finish_reason": reason}]}
        for reader in (quick, parsing):
            reader.feed(b"data: %b\n\n" % json.dumps(event, ensure_ascii=escaped).encode(), at)
    seen = [(r.texts, r._ended_ns, r._arrivals.times, r._arrivals.sizes) for r in (quick, parsing)]
    assert seen[0] == seen[1]


def test_a_pattern_gives_only_plain_text():
    (pattern := EventPattern()).learn(b'data: {"text":"a","end":null}\n\n', "a")
    assert pattern.text_of('data: {"text":" café","end":null}\n\n'.encode()) == " café"
    for inside in (b'a","error":"b', b"\\n", b"\xff", b"a\n\nb", b""):
        assert not pattern.text_of(b'data: {"text":"%b","end":null}\n\n' % inside)


@pytest.mark.parametrize(("gap_ms", "deferred"), [(10, [4, 5, 6, 7, 8]), (3, [])])
def test_only_the_well_spaced_middle_of_a_stream_is_read_later(gap_ms, deferred):
    (request := Request(0, 0, 0)).observe(asked_output_tokens=10)
    reader, after = TokenReader(request), []
    for number in range(1, 11):
        reader.feed(b'data: {"choices":[{"text":"a"}]}\n\n', number * gap_ms * 10**6)
        after += [number] * reader.unhurried()
    assert after == deferred
