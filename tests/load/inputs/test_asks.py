"""What sessions and replayed traces ask for, as live runs and simulations both read it."""

import json

import numpy as np
import pytest

from migload.common.errors import BadInput
from migload.load.inputs.asks import Asks
from migload.load.schedules.rows import logged_arrivals
from migload.readers.prompts.images import as_sent, with_urls
from migload.scenario.files import build_scenario


def asks(**keys):
    workload = {"model": "m", "api": "chat"} | ({} if "arrivals" in keys else {"rate": 1}) | keys
    return Asks(build_scenario({"endpoints": ["http://a/v1"], "workloads": [workload]}).workloads[0], 1)


def blocks_of(asked):
    return [part.tolist() for part in np.split(asked.blocks.ids, asked.blocks.starts[1:-1])]


def test_the_history_comes_on_top_of_each_turns_new_tokens():
    asked = asks(turns=3, think="5s", prompt_tokens=100, output_tokens=20, shared_prefix=40).of(np.arange(2))
    assert (asked.session.tolist(), asked.turn.tolist()) == ([0, 0, 0, 1, 1, 1], [0, 1, 2] * 2)
    assert asked.prompt_tokens.tolist() == [100, 220, 340] * 2
    assert asked.history_tokens.tolist() == [0, 120, 240] * 2
    assert asked.think_s.tolist() == [0, 5, 5] * 2
    assert (blocks_of(asked), asked.blocks.tokens) == ([[0]] * 6, 40)


def test_turns_and_think_times_follow_their_distributions():
    own = asks(turns={"uniform": [1, 4]}, think={"lognormal": {"median": "2s", "sigma": 1, "max": "1m"}})
    asked = own.of(np.arange(10 * own.count))
    assert np.bincount(asked.turn).tolist() == [10240, 7680, 5120, 2560]
    assert np.quantile(asked.think_s[asked.turn > 0], [0.5, 0.8413]) == pytest.approx([2, 2 * np.e], rel=0.01)


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"think": "1s"}, "Add `turns: 3`"),
        ({"turns": 2, "think": 5}, "unit"),
        ({"turns": 2, "think": {"uniform": ["2s", "1s"]}}, "Swap"),
        ({"turns": 1001}, "1,000 turns at most"),
        ({"turns": "all"}, "Add 'data'"),
        ({"turns": 2, "rate": None, "concurrency": 4}, "open loop"),
        ({"turns": 2, "api": "embeddings"}, "no use for 'turns'"),
    ],
)
def test_sessions_that_cannot_be_are_refused(keys, fix):
    with pytest.raises(BadInput, match=fix):
        asks(**keys)


def test_sharegpt_gives_its_first_question_unless_turns_are_asked_for(shared_data):
    path = shared_data / "sharegpt-format/conversations.json"
    said = [[turn["value"] for turn in row["conversations"]] for row in json.loads(path.read_text())]
    for turns, most in ((None, 1), (2, 2), ("all", 99)):
        own = asks(data=str(path), turns=turns)
        sessions = {
            tuple(own.texts(at)[0][0]["content"] for at in range(*own.starts[n : n + 2]))
            for n in range(own.count)
        }
        assert sessions == {tuple(texts[::2][:most]) for texts in said}
    assert set(own.outputs) == {-(-len(answer) // 4) for texts in said for answer in texts[1::2]}


def test_a_tools_result_follows_the_call_that_it_answers(tmp_path):
    system, first, last = ({"role": role, "content": "Go on."} for role in ("system", "user", "user"))
    call = {"role": "assistant", "tool_calls": [{"id": "c1"}]}
    result = {"role": "tool", "content": "7", "tool_call_id": "c1"}
    messages = [system, first, call, result, {"role": "assistant", "content": "Seven."}, last]
    (path := tmp_path / "log.jsonl").write_text(json.dumps({"messages": messages}))
    own = asks(data=str(path), turns="all")
    assert [own.texts(at)[0] for at in range(3)] == [[system, first], [call, result], [last]]


def test_plain_prompts_make_sessions_of_several(tmp_path):
    (path := tmp_path / "asks.txt").write_text("one\ntwo\nsix\n")
    own = asks(data=str(path), turns=3)
    assert sorted(own.texts(at)[0] for at in range(3)) == ["one", "six", "two"]
    with pytest.raises(BadInput, match="no second turn"):
        asks(data=str(path), turns="all")


def test_mooncakes_prompts_share_what_its_ids_say(shared_data):
    path = shared_data / "mooncake/conversation_trace.head500.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    own = asks(
        arrivals={"trace": {"file": str(path), "unit": "ms", "spread": False, "scale": "time"}}, rate=10
    )
    times_ns, numbers = logged_arrivals(own.workload, seed=1, warmup_s=5, duration_s=99)
    asked = own.of(numbers)

    def hits(prompts):
        seen = set()
        return [(len(seen.intersection(ids)), seen.update(ids))[0] for ids in prompts]

    first, expected = int(np.searchsorted(times_ns, 5e9)), hits(row["hash_ids"] for row in rows)
    found = hits(blocks_of(asked))
    assert asked.blocks.tokens == 512 and max(expected) > 20
    assert asked.prompt_tokens[first : first + 500].tolist() == [row["input_length"] for row in rows]
    # Neither the warm-up nor an earlier lap has sent more of them than the system prompt.
    assert found[:first] == [0] + [1] * (first - 1)
    assert (
        found[first + 1 : first + 500] == expected[1:]
        and found[first + 501 :] == expected[1:][: len(found[first + 501 :])]
    )


@pytest.mark.parametrize(
    ("content", "fix"), [(None, "which is not there"), (b"root:x:0:0", "is not a PNG, JPEG")]
)
def test_only_an_image_that_is_there_is_sent(tmp_path, content, fix):
    if content:
        (tmp_path / "cat.png").write_bytes(content)
    parts = [{"type": "image", "image": "cat.png"}, {"type": "text", "text": "Who?"}]
    (path := tmp_path / "asks.jsonl").write_text(json.dumps([{"role": "user", "content": parts}]))
    with pytest.raises(BadInput, match=fix):
        with_urls(asks(data=str(path)).texts(0)[0], as_sent)


def test_a_column_of_images_that_were_not_fetched_is_named_as_left_out(tmp_path):
    (path := tmp_path / "asks.csv").write_text("prompt,image\nWho is it?,coco/1.jpg\n")
    assert asks(data=str(path)).data.samples.source.endswith("(not 'image')")
