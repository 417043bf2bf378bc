import heapq

import numpy as np
import pytest

from migload.load.schedules.shares import first_chain_id, picks
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario
from migload.simulation.simulate import simulate
from support.brute_force import row

APART = [{"slice": "1g", "models": ["m"]}, {"slice": "1g", "models": ["n"]}]
LAST = {"name": "last", "model": "n", "after": "m", "slo": "end_to_end.p99=100ms"}
SERVER = {"command": ["vllm", "{port}"]}


def token_row(model, **columns):
    engine = {"engine": "vllm", "max_batch_tokens": 2048, "prefill_ms": 0, "latency_ms": None}
    return row(model).model_copy(update=engine | columns)


def played(rows, *workloads, layout=APART, **keys):
    content = {"duration": 20, "warmup": 1, "workloads": workloads, "layouts": {"l": layout}}
    return simulate(build_scenario(content | keys), Profile(rows))


def first_come_first_served(starts_s, steps):
    """Each step is a server's name, its time and the transit. Returns when each chain ends."""
    coming, free_s, ends_s = [(at_s, chain, 0) for chain, at_s in enumerate(starts_s)], {}, {}
    while coming:
        at_s, chain, place = heapq.heappop(coming)
        server, took_s, transit_s = steps[place]
        free_s[server] = max(at_s, free_s.get(server, 0)) + took_s
        ends_s[chain] = free_s[server] + transit_s
        if place + 1 < len(steps):
            heapq.heappush(coming, (ends_s[chain], chain, place + 1))
    return np.array([ends_s[chain] for chain in range(len(starts_s))])


def test_a_chain_that_returns_to_its_first_server_matches_a_plain_queue():
    rows = [row("m", latency_ms=10, transit_ms=7.3), row("n", latency_ms=13.7, transit_ms=0.1)]
    again = {"name": "again", "model": "m", "after": "last"}
    records = played(rows, again, {"model": "m", "rate": 40}, LAST).records
    starts_s = records.scheduled_ns[records.workload == 1] / 1e9
    m, n = ("m", 0.01, 0.0073), ("n", 0.0137, 0.0001)
    ends_s = first_come_first_served(starts_s.tolist(), [m, n, m])
    assert records.done_ns[records.workload == 0] / 1e9 == pytest.approx(ends_s, abs=1e-8)


def test_the_answers_of_a_batch_reach_the_next_step_together():
    rows = [row("m", batch=batch, latency_ms=50) for batch in (1, 32)] + [row("n", latency_ms=2)]
    first = {"model": "m", "rate": 200, "arrivals": "constant"}
    last = played(rows, first, LAST).summary().workloads["last"]
    assert last.latency_ms.p99 == pytest.approx(10 * 2, abs=2.01)


def test_a_timeout_in_the_first_step_sends_nothing_on_and_is_a_miss():
    summary = played(
        [row("m"), row("n", latency_ms=1)], {"model": "m", "rate": 200}, LAST, timeout="0.5s"
    ).summary()
    first, last = summary.workloads.values()
    assert 0 < last.scheduled == first.ok < first.scheduled == last.chain.started
    assert last.verdict == "missed"


@pytest.mark.parametrize("routing", ["round-robin", "least-outstanding"])
def test_each_follower_is_routed_over_its_own_servers(routing):
    layout = [APART[0], APART[1] | {"count": 2}]
    workloads = {"model": "m", "rate": 20}, LAST, LAST | {"name": "beside"}
    summary = played([row("m"), row("n")], *workloads, layout=layout, routing=routing).summary()
    _, *servers = summary.endpoints.values()
    counts = [sum(figures.ok for figures in server.workloads.values()) for server in servers]
    assert counts == pytest.approx([summary.workloads["m"].ok] * 2, abs=2)


def test_a_predicted_chain_has_a_range():
    rows = [row("m", drift=0.1), row("n", drift=0.1)]
    last = played(rows, {"model": "m", "rate": 10, "arrivals": "constant"}, LAST).summary().workloads["last"]
    low, high = last.chain.range_ms["p50"]
    assert 15 < low < last.end_to_end_ms.p50 < high < 26


def test_steps_that_share_a_slice_slow_each_other_down():
    first = {"model": "m", "rate": 1000 / 15, "arrivals": "constant"}
    apart, shared = (
        played([row("m"), row("n")], first, LAST, layout=layout, duration=2).summary().workloads
        for layout in (APART, "1g")
    )
    assert (apart["m"].latency_ms.max, apart["last"].end_to_end_ms.max) == pytest.approx((10, 20))
    # Each chain asks 20 ms of a slice that has 15 for it, so the first step falls behind too.
    assert shared["m"].latency_ms.p50 > 100


TOOK_S = {"m": 0.0031, "n": 0.0047, "o": 0.0059}


def drawn_steps(seed):
    random, steps = np.random.default_rng(seed), [{"name": "0", "model": "m", "rate": 45}]
    for place in range(1, 6):
        after = random.choice(place, random.integers(1, min(place, 3) + 1), replace=False)
        share = str(random.choice(["100%", "100%", "70%", "40%"]))
        model = str(random.choice(list(TOOK_S)))
        steps.append({"name": str(place), "model": model, "after": list(map(str, after)), "share": share})
    return steps


def played_steps(steps, tokens="", **keys):
    """The models in `tokens` are token servers that take one request at a time."""
    models = sorted({step["model"] for step in steps})
    rows = [row(model, latency_ms=1000 * TOOK_S[model]) for model in models if model not in tokens]
    rows += [token_row(model, step_ms=500 * TOOK_S[model]) for model in tokens]
    steps = [
        step | {"api": "chat", "output_tokens": 2} if step["model"] in tokens else step for step in steps
    ]
    keys["models"] = {model: SERVER for model in models if model in tokens}
    return played(rows, *steps, layout=[{"slice": "1g", "models": [model]} for model in models], **keys)


def check_who_is_sent_what_and_when(steps, records):
    """One chain after another, by the manual's words."""
    columns = records.workload, records.chain_id.tolist(), records.scheduled_ns, records.done_ns, records.ok
    ends = {(str(step), chain): end for step, chain, *end in zip(*columns, strict=True)}
    assert len(ends) == len(records)
    earlier = {"0": set()}
    for step in steps[1:]:
        name, share = step["name"], float(step["share"][:-1]) / 100
        earlier[name] = set(step["after"]).union(*(earlier[after] for after in step["after"]))
        for chain in records.chain_id[records.workload == 0].tolist():
            before = [ends[other, chain] for other in earlier[name] if (other, chain) in ends]
            reached = any((after, chain) in ends for after in step["after"])
            sent = reached and picks(name, share, chain) and all(ok for *_, ok in before)
            assert ((name, chain) in ends) == sent
            assert not sent or abs(ends[name, chain][0] - max(done_ns for _, done_ns, _ in before)) <= 1


@pytest.mark.parametrize("tokens", ["", "m", "no", "mno"])
@pytest.mark.parametrize("seed", range(8))
def test_any_chain_sends_each_step_its_requests_even_as_some_time_out(seed, tokens):
    records = played_steps(steps := drawn_steps(seed), tokens, duration=6, warmup=0, timeout="12ms").records
    assert not records.ok.all()
    check_who_is_sent_what_and_when(steps, records)


@pytest.mark.parametrize("tokens", ["", "mno"])
@pytest.mark.parametrize("seed", range(8))
def test_each_server_takes_the_steps_of_any_chain_in_their_order_of_arrival(seed, tokens):
    records = played_steps(steps := drawn_steps(seed), tokens, duration=6, warmup=0).records
    for model in {step["model"] for step in steps}:
        own = records.take(np.array([step["model"] == model for step in steps])[records.workload])
        work_s = TOOK_S[model] * np.arange(len(own))
        ends_s = np.maximum.accumulate(np.sort(own.scheduled_ns) / 1e9 - work_s) + work_s + TOOK_S[model]
        assert np.sort(own.done_ns) / 1e9 == pytest.approx(ends_s, abs=1e-8)


@pytest.mark.parametrize("rate", [30, 90, 125])
def test_a_chain_that_returns_by_way_of_another_kind_comes_near_one_on_a_single_kind(rate):
    again = {"name": "again", "model": "m", "after": "n"}
    steps, times = [{"model": "m", "rate": rate}, {"model": "n", "after": "m"}, again], []
    for tokens in ("", "m", "n"):
        whole = played_steps(steps, tokens, duration=100).summary().workloads["again"].end_to_end_ms
        times.append((whole.p50, whole.p99))
    assert np.array(times[1:]) == pytest.approx(np.array([times[0]] * 2), rel=0.05)


@pytest.mark.parametrize("between", [[], [{"name": "between", "model": "n", "after": "first"}]])
def test_a_step_that_returns_to_a_batch_of_tokens_comes_as_a_sessions_next_turn_does(between):
    """Played from fixed arrivals, its first tokens took twice as long at P99."""
    rows = [token_row("m", batch=64, step_ms=12, prefill_ms=0.1, prefix_cache="off")]
    rows.append(row("n", latency_ms=1e-6, transit_ms=30))
    first = {
        "name": "first",
        "model": "m",
        "api": "chat",
        "rate": 10,
        "prompt_tokens": 180,
        "output_tokens": 20,
    }
    again = first | {"name": "again", "rate": None, "prompt_tokens": 380}
    again["after"] = [first, *between][-1]["name"]
    keys = {"duration": 60, "warmup": 0, "models": {"m": SERVER}}
    chained = played(rows, first, *between, again, layout=APART[: 1 + len(between)], **keys).records
    session = first | {"turns": 2, "think": f"{30 * len(between)}ms"}
    turns = played(rows, session, layout=APART[:1], **keys).records
    ours, expected = chained.take(chained.workload == 1 + len(between)), turns.take(turns.turn == 2)
    ours, expected = (own.take(own.scheduled_ns < 50e9) for own in (ours, expected))
    assert np.sort(ours.values_ns("ttft")) == pytest.approx(np.sort(expected.values_ns("ttft")), abs=1e3)


def test_a_request_of_several_texts_calls_the_next_step_with_its_last():
    first = {"model": "m", "api": "embeddings", "batch": 3, "rate": 1, "arrivals": "constant"}
    again = {"name": "again", "model": "m", "api": "embeddings", "batch": 2, "after": "m"}
    simulation = played([token_row("m", step_ms=10)], first, again, layout="1g", models={"m": SERVER})
    whole = simulation.summary().workloads["again"].end_to_end_ms
    assert (whole.p50, whole.max) == pytest.approx((50, 50))


def test_chains_are_counted_as_a_live_run_counts_them_though_a_traces_rows_repeat(tmp_path):
    (file := tmp_path / "log.csv").write_text("time_s,prompt_tokens,output_tokens\n0,9,2\n1,30,4\n2,70,3\n")
    first = {
        "model": "chat",
        "api": "chat",
        "rate": 5,
        "arrivals": {"trace": {"file": file, "kind": "timestamps"}},
    }
    layout = [{"slice": "1g", "models": ["chat"]}, APART[1]]
    keys = {"layout": layout, "models": {"chat": SERVER}, "duration": 4}
    rows = [token_row("chat", step_ms=10), row("n")]
    records = played(rows, first, {"model": "n", "after": "chat"}, **keys).records
    own = records.take(records.workload == 0)
    assert set(own.prompt_tokens) == {9, 30, 70}
    assert np.array_equal(own.chain_id, first_chain_id(1, "chat") + np.arange(len(own)))
