import math

import numpy as np
import pytest

from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.playing import PrefixTree, Replica, TokenRequests, play, play_replicas
from support.plain_scheduler import PlainScheduler

VLLM = EngineLimits("vllm", max_batch=4, max_batch_tokens=100)
LLAMA = VLLM._replace(engine="llama.cpp")
SECONDS = StepTimes(step_ms=1000)
TREE = PrefixTree(np.array([-1, 0, 0, -1]), np.array([20, 40, 37, 33]))


def asked(at_s, prompts, outputs, **columns):
    columns = {name: value if name == "tree" else np.array(value) for name, value in columns.items()}
    return TokenRequests(np.array(at_s, float), np.array(prompts), np.array(outputs), **columns)


def random_case(seed):
    rng = np.random.default_rng(seed)
    count = 40
    limits = EngineLimits(
        rng.choice(["vllm", "vllm", "llama.cpp"]),
        max_batch=rng.integers(1, 9),
        max_batch_tokens=rng.choice([5, 32, 200]),
        kv_tokens=rng.choice([150, 300, 600, 10_000]),
        split=rng.random() < 0.3,
        prefix_cache=rng.random() < 0.8,
        steps_ahead=rng.integers(2),
        host_cache_tokens=rng.choice([0, 0, 200]),
    )
    times = StepTimes(*rng.random(9) * [5, 2, 0.2, 1, 0.02, 0.002, 3, 0.01, 10], seed % 3 / 2)
    follows = (rng.random(count) < rng.choice([0, 0.5])) * (np.arange(count) > 0)
    prompts, outputs = rng.integers(41, 80, count), rng.integers(1, 40, count)
    prefix = rng.integers(-1, 4, count)
    if not follows.any() and rng.random() < 0.3:
        outputs, prefix = 0 * outputs, np.full(count, -1)
    for row in np.flatnonzero(follows):
        prompts[row] += prompts[row - 1] + outputs[row - 1] - 40
    at_s = np.cumsum(rng.exponential(rng.choice([0.01, 0.1]), count))
    at_s = np.where(follows, rng.exponential(0.2, count), at_s)
    requests = TokenRequests(at_s, prompts, outputs, follows=follows, prefix=prefix, tree=TREE)
    return limits, times, requests, rng.choice([math.inf, 0.5])


def test_it_agrees_with_a_plain_scheduler():
    seen = dict.fromkeys(("preempted", "cached", "cancelled", "failed"), 0)
    for seed in range(100):
        *_, timeout_s = case = random_case(seed)
        got, plain = play(*case), PlainScheduler(*case)
        expected = plain.play()
        assert len(expected) == len(got.at_s)
        for row, each in expected.items():
            assert (got.at_s[row], got.done_s[row]) == pytest.approx((each.at, each.done), abs=2e-6), seed
            if each.output and each.done < math.inf:
                tokens = (len(each.times), each.cached, np.diff(each.times).max(initial=0))
                own = (got.output_tokens[row], got.cached_tokens[row], got.gap_s[row])
                assert (*own, got.first_s[row]) == pytest.approx((*tokens, [*each.times, math.inf][0])), seed
        seen["preempted"] += plain.preemptions
        seen["cached"] += (got.cached_tokens > 0).sum()
        seen["cancelled"] += ((got.done_s > got.at_s + timeout_s) & (got.done_s < np.inf)).sum()
        seen["failed"] += ((got.done_s == np.inf) & (got.first_s < np.inf)).sum()
    assert min(seen.values()) > 20, seen


def test_every_step_keeps_to_the_limits_and_every_request_ends_once():
    for seed in range(150, 600):
        limits, times, requests, _ = random_case(seed)
        got = play(limits, times, requests, log=True)
        steps, ok = got.steps, got.done_s < np.inf
        tokens = steps["prefill_tokens"] + steps["decodes"]
        assert ((tokens > 0) & (tokens <= limits.max_batch_tokens)).all()
        assert (steps["sequences"] <= limits.max_batch).all()
        assert (steps["held"] <= limits.kv_tokens).all()
        assert (got.output_tokens[ok] == requests.output_tokens[ok]).all()
        assert ((got.at_s < got.first_s) & (got.first_s <= got.done_s))[ok].all()
        assert got.done_s == pytest.approx(play(limits, times, requests).done_s)
        if limits.engine == "vllm":
            assert (ok == (requests.prompt_tokens + requests.output_tokens <= limits.longest)).all()
        if ok.all() and limits.kv_tokens == 10_000:
            assert steps["prefill_tokens"].sum() == (requests.prompt_tokens - got.cached_tokens).sum()
            assert steps["decodes"].sum() == np.maximum(requests.output_tokens - 1, 0).sum()


def test_a_lone_request_takes_the_sum_of_its_terms():
    times = StepTimes(10, 5, 0.1, 1, 0.01, 0.001, transit_ms=7, transit_token_ms=0.02, free_tokens=20)
    got = play(VLLM, times, asked([1], [150], [3]))
    first_ms = 2 * (10 + 5) + (80 + 30) * 0.1 + 150 * 149 / 2 * 0.001 + 7 + 3
    assert 1000 * (got.first_s[0] - 1) == pytest.approx(first_ms)
    assert 1000 * (got.done_s[0] - got.first_s[0]) == pytest.approx(12.51 + 12.52)
    assert got.gap_s[0] == pytest.approx(0.01252)


def test_a_long_prompt_comes_in_chunks_beside_the_decodes():
    got = play(VLLM, SECONDS._replace(prefill_ms=10), asked([0, 0.5], [10, 200], [6, 1]), log=True)
    assert got.steps["prefill_tokens"].tolist() == [10, 99, 99, 2, 0, 0]
    assert (got.first_s[1], got.gap_s[0]) == pytest.approx((6.13, 2))


def test_a_step_that_is_scheduled_ahead_misses_an_arrival():
    requests = asked([0, 2.5], [10, 10], [9, 1])
    assert [play(VLLM._replace(steps_ahead=n), SECONDS, requests).first_s[1] for n in (0, 1)] == [4, 5]


@pytest.mark.parametrize(("cache", "again"), [(True, 57 - 32), (False, 57)])
def test_a_preempted_request_computes_again_only_what_was_overwritten(cache, again):
    limits = VLLM._replace(kv_tokens=120, prefix_cache=cache)
    got = play(limits, SECONDS, asked([0, 0], [40, 40], [40, 20]), log=True)
    # After 17 steps both hold 56 tokens. The first grows to 79, which leaves 41 of the other's: two blocks.
    assert got.steps["prefill_tokens"][[0, 40]].tolist() == [80, again]
    assert (got.done_s.tolist(), got.gap_s.tolist()) == ([40, 43], [1, 24])


def test_slots_queue_and_a_full_shared_pool_fails_all_that_run():
    requests = asked([0, 0, 0], [40, 40, 40], [40, 20, 20])
    limits = LLAMA._replace(max_batch=2, kv_tokens=120)
    assert play(limits, SECONDS, requests).done_s.tolist() == [np.inf, 20, np.inf]
    assert play(limits._replace(split=True), SECONDS, requests).done_s.tolist() == [np.inf, 20, 20]


def test_a_timeout_frees_the_place_and_the_session_goes_on():
    requests = asked([0, 1, 4], [30, 200, 10], [100, 1, 1], follows=[0, 1, 0])
    got = play(LLAMA._replace(max_batch=1), SECONDS, requests, timeout_s=4.5)
    assert (got.at_s.tolist(), got.done_s.tolist()) == ([0, 5.5, 4], [5, 8, 6])
    assert got.cached_tokens[1] == 30


@pytest.mark.parametrize(("limits", "cached"), [(VLLM, 48), (LLAMA, 54), (VLLM._replace(kv_tokens=100), 16)])
def test_a_turn_comes_after_its_think_time_and_finds_what_is_left_of_its_history(limits, cached):
    got = play(limits, SECONDS, asked([0, 10, 6], [50, 70, 80], [5, 1, 1], follows=[0, 1, 0]))
    assert (got.at_s[1], got.cached_tokens[1]) == (15, cached)


def test_prompts_share_as_much_as_their_prefixes_do():
    got = play(LLAMA, SECONDS, asked(range(5), [50] * 5, [1] * 5, prefix=[1, 2, 1, 3, -1], tree=TREE))
    assert got.cached_tokens.tolist() == [0, 20, 40, 0, 0]


def test_an_embedders_texts_take_a_place_each_and_are_never_cut():
    got = play(VLLM, SECONDS, asked([0, 10], [60, 180], [0, 0], texts=[6, 3]), log=True)
    assert (got.done_s.tolist(), got.steps["prefill_tokens"].tolist()) == ([2, 13], [40, 20, 60, 60, 60])


def test_a_session_goes_to_the_least_loaded_replica_and_stays_there():
    requests = asked([0, 0.1, 0.5, 1.2, 1.7], [10, 10, 20, 10, 10], [9, 1, 9, 1, 1], follows=[0, 0, 1, 0, 0])
    got = play_replicas([Replica(VLLM, SECONDS)] * 2, requests, ~0, [[0, 1]], math.inf)
    assert got.routes.tolist() == [0, 1, 1, 1, 0]


def test_slots_of_their_own_take_a_pass_for_each_run_of_busy_ones():
    requests = asked([0] * 4, [10] * 4, [3, 1, 3, 2])
    got = play(LLAMA._replace(split=True), SECONDS, requests, log=True)
    assert (got.steps["passes"].tolist(), got.done_s.tolist()) == ([1, 2, 2], [5, 1, 5, 3])
    assert play(LLAMA, SECONDS, requests).done_s.tolist() == [3, 1, 3, 2]
