"""Profiles of the servers that models bring."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from migload.common.errors import BadInput
from migload.load.protocols.server_limits import ServerLimits
from migload.models.fingerprint import model_hashes
from migload.profiles.curves import Profile
from migload.profiles.rows import ProfileRow
from migload.run.options import RunOptions
from migload.scenario.files import build_scenario
from migload.simulation.simulate import simulate
from migload.studies.profile.setup import point_scenario
from migload.studies.profile.study import Profiling
from migload.studies.profile.sweep import ProfileSweep, ProfileTable, points_of
from migload.studies.profile.token_loads import TokenTraffic, designed_loads
from support.llama import llama_command, write_model

CORE = [("cpu", "1cpu")]
SERVER = {"command": ["serve", "/weights/a.gguf", "{port}", "{max_batch}"], "max_batch": 16}
FIXED = {"command": ["serve", "{port}"]}


def scenario(server=SERVER, layout="1cpu", **keys):
    workloads = [{"model": "m", "rate": 1} | keys]
    return build_scenario({"models": {"m": server}, "workloads": workloads, "layouts": {"l": layout}})


def started_with(given, **flags):
    points = points_of(given, ProfileSweep(**flags), CORE)
    return [point_scenario(given, point, 1).layouts["profiled"].specs[0].max_batch for point in points]


def test_each_max_batch_that_a_plan_may_choose_gets_a_server():
    assert started_with(scenario()) == [4, 8, 16]
    assert started_with(scenario(layout={"slice": "1cpu", "max_batch": 6})) == [4, 6, 8, 16]
    assert started_with(scenario(), batches=[32, 2]) == [2, 32]
    assert started_with(scenario(FIXED), batches=[32, 2]) == [None]
    assert started_with(scenario(SERVER | {"protocol": "http"}), batches=[4]) == [None, None]


def test_a_server_with_a_limit_of_its_own_has_one_row_whatever_that_turns_out_to_be():
    (point,) = points_of(scenario(FIXED), ProfileSweep(), CORE)
    table = ProfileTable([ProfileRow(**point.columns, status="failed", origin="measured")], own_limit={"m"})
    times = {"batch": 256, "engine": "vllm", "max_batch_tokens": 2048, "step_ms": 5}
    table.add(ProfileRow(**point.columns | times, origin="measured"))
    assert [row.batch for row in table.rows] == [256] and table.rounds_of(point) == 1


def test_the_longest_request_of_a_conversation_holds_its_history():
    given = scenario(turns=3, prompt_tokens=100, output_tokens=20)
    assert TokenTraffic.of(given.workloads, 1).longest == 360


@given(st.integers(0, 2**32), st.integers(1, 256), st.booleans())
def test_the_loads_reach_the_longest_request_and_fit_the_server(seed, max_batch, streams):
    rng = np.random.default_rng(seed)
    prompts, outputs = np.ceil(rng.lognormal(rng.uniform(2, 7, (2, 1)), 1, (2, 50))).astype(int)
    traffic = TokenTraffic(prompts, outputs * streams, [1])
    context = max(64, round(traffic.longest * rng.uniform(1, 3)))
    limits = ServerLimits(
        engine="llama.cpp", max_batch=max_batch, kv_tokens=round(context * rng.uniform(1, 9))
    )
    loads = designed_loads(traffic, limits, context)
    longest = [max(load.prompts) + max(load.outputs) for load in loads]
    assert 0.95 * traffic.longest <= max(longest) <= context
    assert all(min(load.prompts) >= 1 and min(load.outputs) >= streams for load in loads)
    assert all(
        min(load.concurrency, max_batch) * n <= limits.kv_tokens
        for load, n in zip(loads, longest, strict=True)
    )


@pytest.mark.parametrize(
    "said",
    [
        "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`",
        "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
        "alloc_buffer: allocating 9 MiB on device 0: cudaMalloc failed: out of memory",
    ],
)
def test_a_model_that_does_not_fit_its_slice_is_told_by_its_log(said, tmp_path):
    server = {"command": ["sh", "-c", 'echo "$0"; exit 1', said, "{port}", "{max_batch}"], "max_batch": 2}
    done = Profiling(scenario(server), ProfileSweep(), tmp_path / "out", RunOptions()).run()
    assert [row.status for row in done.rows] == ["oom", "oom"]
    assert said in done.warnings[0] and "Not tried" in done.warnings[1]


def test_a_profile_holds_for_its_command_wherever_the_files_lie():
    def hashed(*words, protocol="openai", **keys):
        return model_hashes(scenario({"command": [*words, "{port}"], "protocol": protocol}, **keys), "m")

    assert hashed("/a/serve", "--model=/a/x.gguf") == hashed(
        "./serve", "--model=../b/x.gguf", prompt_tokens=9
    )
    assert hashed("serve", "one/llama") != hashed("serve", "two/llama")
    assert hashed("serve", "-c", "1024") != hashed("serve", "-c", "2048")
    assert hashed("serve", protocol="http") != hashed("serve", protocol="http", batch=8)


def test_a_server_that_migload_does_not_start_is_sent_to_profile_fit():
    content = {
        "workloads": [{"model": "m", "api": "chat", "rate": 1}],
        "endpoints": ["http://127.0.0.1:1/v1"],
    }
    with pytest.raises(BadInput, match="migload profile fit"):
        Profiling(build_scenario(content), ProfileSweep(), None, RunOptions())


@pytest.mark.slow
def test_llama_cpp_is_profiled_and_a_limit_that_leaves_too_little_context_is_left_out(tmp_path):
    model = write_model(tmp_path / "m.gguf", width=256)
    given = scenario(
        {"command": llama_command(model, "-c", 1024), "max_batch": 2}, prompt_tokens=300, output_tokens=8
    )
    sweep = ProfileSweep(batches=[2, 4], duration_s=0.5, rounds=1)
    done = Profiling(given, sweep, tmp_path / "out", RunOptions()).run()
    two, four = done.rows
    assert (two.status, two.engine, two.batch, two.max_batch_tokens) == ("ok", "llama.cpp", 2, 2048), two.note
    assert (two.kv_tokens, two.kv_pool, two.max_request_tokens) == (1024, "split", 512)
    assert four.status == "oom" and "308 tokens, and the server has room for 256" in four.note
    resumed = Profiling(given, sweep, tmp_path / "out", RunOptions(), resume=True)
    assert resumed.preview() == ["Every point is there already."]
    result = simulate(given, Profile.of(given, tmp_path / "out" / "profile.csv")).summary().workloads["m"]
    assert result.ok == result.scheduled and 0 < result.ttft_ms.p50 < result.latency_ms.p50
