"""Plans for token servers, from made-up step times."""

import json

import numpy as np
import pytest
import yaml

from migload import load_scenario, plan
from migload.common.errors import BadInput
from migload.load.inputs.asks import Asks
from migload.load.schedules.schedule import mean_rate
from migload.planning.assumptions import sped_up
from migload.planning.demand.peaks import busiest_stretches
from migload.planning.plan import NoPlan
from migload.planning.report import latencies, sentences
from migload.profiles.curves import Profile
from migload.profiles.rows import ProfileRow
from migload.scenario.files import build_scenario
from migload.simulation.simulate import simulate
from migload.simulation.tokens.engine import StepTimes
from migload.studies.confirm.length import long_enough
from support.brute_force import row as triton_row
from support.commands import migload
from support.traffic import series

SERVER = {"image": "vllm:1", "command": ["vllm", "{port}", "--max-num-seqs", "{max_batch}"], "max_batch": 32}
CHAT = {"model": "chat", "rate": 20, "prompt_tokens": 200, "output_tokens": 21}


pytestmark = pytest.mark.usefixtures("short_samples")


def row(**columns):
    point = {"model": "chat", "gpu_type": "a100-80gb", "slice": "7g", "batch": 32, "origin": "made-up"}
    times = {"step_ms": 10, "prefill_ms": 0.1, "decode_ms": 1, "drift": 0}
    return ProfileRow(
        **point | {"engine": "vllm", "max_batch_tokens": 512, "kv_tokens": 99_999} | times | columns
    )


def scenario(*workloads, folder=None, **keys):
    models = {w["model"]: SERVER for w in workloads if w["model"] != "m"}
    models |= {"box": SERVER | {"protocol": "http"}} if "box" in models else {}
    return build_scenario({"models": models, "workloads": workloads} | keys, *filter(None, [folder]))


def planned(workload, *rows, **keys):
    return plan(scenario(CHAT | workload), Profile(rows or [row()]), **keys)


def azure(folder, *minutes):
    """Each minute is its count of requests, and their two lengths."""
    lines = [
        f"2023-11-16 18:{minute:02}:{second:09.6f},{prompt},{output},10.1.2.3"
        for minute, (count, prompt, output) in enumerate(minutes)
        for second in np.arange(count) * 60 / count
    ]
    (folder / "azure.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens,client", *lines]))
    return {
        "model": "chat",
        "arrivals": {"trace": {"file": "azure.csv", "kind": "timestamps"}},
        "slo": "p90=5s",
    }


@pytest.mark.parametrize(
    ("ttft", "tpot", "deciding"), [(60, 99, "ttft p95 <= 60ms"), (9000, 16, "tpot p90 <= 16ms")]
)
def test_the_headline_names_the_token_bound_that_decides(ttft, tpot, deciding):
    fleet = planned({"slo": f"ttft.p95={ttft}ms,tpot.p90={tpot}ms"})
    assert f"within {deciding}, which is the bound that decides" in sentences.opening(fleet)
    results = latencies.by_workload(fleet.predicted)
    assert latencies.bounds(results).rows[0][1] == deciding and "P95\nms" in latencies.times(results).header


@pytest.mark.parametrize("slo", ["ttft.p90=60ms", "tpot.p90=16ms", "gap.p50=25ms", "p90=350ms"])
def test_each_bound_sets_the_size_and_holds_in_another_simulation(slo, tmp_path):
    fleet = planned({"rate": 100, "slo": slo}, row(batch=16), row(), out=tmp_path / "plan")

    def verdict(scale):
        given = load_scenario(tmp_path / "plan" / "scenario.yaml").scaled(scale)
        return (
            simulate(given.model_copy(update={"seed": 77}), Profile([row(batch=16), row()])).summary().verdict
        )

    assert fleet.fits and fleet.gpu_count > 6 and (verdict(1), verdict(2)) == ("met", "missed")


def test_a_slice_is_sized_for_the_slow_end_and_away_from_saturation():
    one = row(batch=1, prefill_ms=0, decode_ms=0, drift=0.03, fit_error=0.04)
    fleet = planned({"arrivals": "constant", "slo": "p50=9s"}, one)
    assert fleet.gpus[0].slices[0].capacity_rps == pytest.approx(0.9 / 0.21 / np.exp(1.96 * 0.05), rel=0.002)
    low, high = (chat := fleet.predicted["chat"]).tpot_range_ms["p50"]
    assert low < chat.tpot_ms.p50 == pytest.approx(10) and high > 10.5


def test_a_tight_time_per_token_gets_a_small_max_batch_and_so_does_its_deployment(tmp_path):
    def limits(slo, **keys):
        fleet = planned({"prompt_tokens": 10, "slo": slo}, row(batch=4), row(), **keys)
        return {entry.max_batch for gpu in fleet.gpus for entry in gpu.slices}

    assert (limits("tpot.p99=15ms", out=tmp_path / "plan"), limits("tpot.p99=99ms")) == ({4}, {32})
    done = migload(
        "deploy", tmp_path / "plan" / "scenario.yaml", "--target", "compose", "--out", tmp_path / "d"
    )
    services = yaml.safe_load((tmp_path / "d" / "compose.yaml").read_text())["services"].values()
    servers = [own for own in services if own.get("image") == "vllm:1"]
    assert done.returncode == 0 and servers
    assert all([*own.get("entrypoint", []), *own.get("command", [])][-1] == "4" for own in servers)


def test_a_million_tokens_cost_their_share_of_the_price_and_of_the_energy():
    metered = row(batch=1, prefill_ms=0, decode_ms=0, power_w=160, idle_w=60)
    own = planned({"rate": 2, "slo": "p50=9s"}, metered, prices={"a100-80gb": 3.6}).tokens["chat"]
    assert (own.prompt_tokens_per_s, own.output_tokens_per_s) == pytest.approx((400, 42))
    assert own.cost_per_million == pytest.approx(0.001 / 42e-6)
    assert own.j_per_million == pytest.approx((60 + 100 * 2 * 0.21) / 42e-6, rel=0.01)
    bare = planned({"rate": 2, "slo": "p50=9s"}, row(batch=1)).tokens["chat"]
    assert (bare.j_per_million, bare.cost_per_million) == (None, None)
    assert "power" in bare.energy_absent and "--price" in bare.cost_absent


def test_quiet_minutes_count_in_the_energy_of_a_token(tmp_path):
    given = scenario(azure(tmp_path, (120, 10, 21), *[(12, 10, 21)] * 4), folder=tmp_path)
    metered = row(batch=1, prefill_ms=0, decode_ms=0, power_w=160, idle_w=60)
    rate = 168 / 295
    expected = (60 + 100 * rate * 0.21) / (21e-6 * rate)
    assert plan(given, Profile([metered])).tokens["chat"].j_per_million == pytest.approx(expected, rel=0.02)


def test_slices_that_cannot_serve_are_left_out_with_the_reason(tmp_path):
    rows = [
        row(slice="1g", status="oom", note="The weights need 15 GiB."),
        row(slice="2g", batch=1, kv_tokens=128),
        row(slice="3g", batch=1, prefill_ms=9),
        row(batch=1),
    ]
    fleet = planned({"rate": 1, "slo": "ttft.p90=500ms"}, *rows, out=tmp_path / "plan")
    reasons = {own.slice: own.reason for own in fleet.left_out}
    assert reasons.keys() == {"1g.10gb", "2g.20gb", "3g.40gb"}
    assert "128 tokens" in reasons["2g.20gb"] and "ttft p90 <= 500ms" in reasons["3g.40gb"]
    assert "The weights need 15 GiB." in (tmp_path / "plan" / "report.html").read_text()
    with pytest.raises(NoPlan, match=r"0% of the requests of 'chat' keep to tpot p90 <= 5ms"):
        planned({"slo": "ttft.p90=1s,tpot.p90=5ms"}, row(batch=1))
    with pytest.raises(BadInput, match="--latency-share"):
        planned({}, latency_share="45%")


@pytest.mark.parametrize("heavy", [(200, 2000, 5), (200, 20, 120)])
def test_the_minute_with_the_most_work_decides_and_plays_its_own_rows(heavy, tmp_path):
    workload = azure(tmp_path, (600, 20, 5), (60, 20, 5), heavy, (60, 20, 5))
    workload["arrivals"] = {"trace": {"file": "azure.csv", "factor": 5}}
    rows = [row(batch=2), row(batch=1)]
    fleet = plan(scenario(workload, folder=tmp_path), Profile(rows), out=tmp_path / "plan")
    assert fleet.models["chat"].stretch.start_s == pytest.approx(120, abs=26) and fleet.gpu_count > 3
    (tmp_path / "azure.csv").unlink()
    peak = load_scenario(tmp_path / "plan" / "scenario.yaml")
    asks = Asks(peak.workloads[0], 1)
    assert (np.median(asks.prompts), np.median(asks.outputs)) == heavy[1:]
    assert simulate(peak, Profile(rows)).summary().verdict == "met"
    assert "10.1.2.3" not in peak.workloads[0].arrivals.trace.file.read_text()


def test_a_later_step_is_planned_and_simulated_with_the_lengths_of_its_chains_rows(tmp_path):
    logged = azure(tmp_path, (120, 20, 5), (60, 20, 5), (60, 3000, 40), (60, 20, 5))
    first = {"model": "m", "arrivals": logged["arrivals"]}
    given = scenario(
        first, {"model": "chat", "after": "m", "share": "80%", "slo": logged["slo"]}, folder=tmp_path
    )
    profile = Profile([row(batch=1), triton_row()])
    fleet = plan(given, profile, out=tmp_path / "plan")
    assert fleet.models["chat"].stretch.start_s == pytest.approx(120, abs=26) and fleet.gpu_count > 1
    assert fleet.predicted["chat"].ttft_ms.p50 > 300
    assert fleet.tokens["chat"].output_tokens_per_s == pytest.approx(0.8 * 3600 / 240, rel=0.1)
    (tmp_path / "azure.csv").unlink()
    stored = load_scenario(tmp_path / "plan" / "inputs" / "scenario.yaml")
    layouts = load_scenario(tmp_path / "plan" / "scenario.yaml").layouts
    records = simulate(stored.model_copy(update={"layouts": layouts, "warmup": 0}), profile).records
    own = records.take(records.workload == 1)
    inside = np.abs(own.chain_ns / 1e9 - 150)
    assert set(own.prompt_tokens[inside < 25]) == {3000} and set(own.prompt_tokens[inside > 35]) == {20}


def test_a_plan_needs_no_command_until_its_servers_are_to_start(tmp_path):
    plan(
        build_scenario({"workloads": [CHAT | {"slo": "p90=1s"}]}),
        Profile([row(batch=1)]),
        out=tmp_path / "plan",
    )
    for words in (("confirm", "plan"), ("deploy", "plan/scenario.yaml", "--target", "compose")):
        done = migload(*words, "--out", "out", cwd=tmp_path)
        assert done.returncode == 2 and "Give 'chat' a 'command' or an 'image'" in done.stderr


def test_long_requests_outside_the_busiest_minutes_still_need_their_context(tmp_path):
    given = scenario(azure(tmp_path, (600, 200, 20), (1, 20, 5), *[(1, 900, 5)] * 40), folder=tmp_path)
    assert all(part.start_s < 30 for part in busiest_stretches(given, given.workloads))
    split = {"engine": "llama.cpp", "kv_pool": "split", "kv_tokens": 4096, "decode_ms": 0}
    fleet = plan(given, Profile([row(batch=4, **split), row(batch=16, **split)]))
    assert {entry.max_batch for gpu in fleet.gpus for entry in gpu.slices} == {4}


def test_a_log_that_is_played_again_finds_none_of_its_own_prompts_cached(tmp_path):
    lines = (
        {
            "timestamp": 1000 * at,
            "input_length": 1024,
            "output_length": 2,
            "hash_ids": [at // 2, 100 + at // 2],
        }
        for at in range(50)
    )
    (tmp_path / "moon.jsonl").write_text("\n".join(map(json.dumps, lines)))
    given = scenario(
        {
            "model": "chat",
            "arrivals": {"trace": {"file": "moon.jsonl", "kind": "timestamps", "unit": "ms"}},
            "slo": "p90=1s",
        },
        folder=tmp_path,
    )
    first = plan(given, Profile([row(batch=1)]), out=tmp_path / "plan").predicted["chat"].ttft_ms
    assert (first.mean, first.p90) == pytest.approx(((122.4 + 11.6) / 2, 122.4), rel=0.03)
    assert Asks(load_scenario(tmp_path / "plan" / "scenario.yaml").workloads[0], 1).blocks


def test_sessions_are_judged_once_their_later_turns_have_come():
    """A short sample of a large fleet would hold only first turns, which have no history."""
    talk = {"rate": 100, "turns": 4, "think": "100s", "slo": "p90=9s"}
    fleet = planned(talk, row(batch=1, prefix_cache="off", decode_ms=0))
    size, work_s = fleet.models["chat"], sum(0.21 + 1e-4 * (200 + 221 * turn) for turn in range(4)) + 0.02
    assert size.sessions and size.rate == 100 and 0.8 < size.capacity_rps * work_s / size.slices < 0.91
    assert fleet.tokens["chat"].output_tokens_per_s == pytest.approx(8400)
    assert fleet.predicted["chat"].ttft_ms.p50 > 60 and fleet.predicted["chat"].requests > 100_000


def test_a_rag_chain_shares_a_fleet_with_tritons_and_other_servers(tmp_path):
    embed = {"model": "embed", "api": "embeddings", "rate": 30, "prompt_tokens": 30}
    rerank = {"model": "rerank", "api": "rerank", "after": "embed", "share": "60%", "batch": 4}
    chat = CHAT | {"rate": None, "after": ["embed", "rerank"], "slo": "end_to_end.ttft.p90=500ms"}
    given = scenario(
        embed, rerank, chat, *({"model": m, "rate": 50, "slo": "p90=100ms"} for m in ("m", "box"))
    )
    rows = [row(model=name, slice="1g", batch=batch) for name in ("embed", "rerank") for batch in (4, 8)]
    rows += [row(slice="2g", batch=16), row(slice="2g"), triton_row(), triton_row("box", at_once=1)]
    fleet = plan(given, Profile(rows), prices={"a100-80gb": 2}, out=tmp_path / "plan")
    assert fleet.fits and fleet.predicted["chat"].end_to_end_ttft_ms.p90 < 500
    assert fleet.tokens.keys() == {"embed", "rerank", "chat"}
    assert fleet.tokens["rerank"].prompt_tokens_per_s == pytest.approx(18 * 4 * 128)
    spent = (
        own.cost_per_million * (own.output_tokens_per_s or own.prompt_tokens_per_s)
        for own in fleet.tokens.values()
    )
    assert 0.5 < sum(spent) * 3600 / 1e6 / fleet.cost_per_hour < 1
    assert (
        simulate(load_scenario(tmp_path / "plan" / "scenario.yaml"), Profile(rows)).summary().verdict == "met"
    )


def test_a_slower_server_has_slower_steps_and_the_same_wire():
    slower = StepTimes.of(sped_up(row(transit_ms=3, free_tokens=8), 0.5))
    assert slower == StepTimes(step_ms=20, prefill_ms=0.2, decode_ms=2, transit_ms=3, free_tokens=8)


def test_a_live_run_repeats_a_peak_with_too_few_requests(tmp_path):
    given = scenario(azure(tmp_path, (601, 20, 5)) | {"slo": "p95=1s"}, folder=tmp_path, duration=60)
    assert long_enough(given) is given
    longer = long_enough(given.scaled(0.02))
    assert (longer.duration, mean_rate(longer.workloads[0], 240)) == pytest.approx((240, 0.2), rel=0.01)
    assert long_enough(given.scaled(0.001)).duration == 600


def test_a_log_that_is_scaled_up_has_lengths_in_a_peak_minute_with_no_row(tmp_path):
    sparse = azure(tmp_path, (3, 50, 5), *[(0, 0, 0)] * 8, (3, 70, 5)) | {"name": "sparse"}
    sparse["arrivals"]["trace"] |= {"factor": 50, "delay": "0s"}
    busy = CHAT | {
        "rate": None,
        "arrivals": series(tmp_path, chat=np.array([1, 1, 1, 1, 9, 1, 1, 1, 1, 1.0])),
    }
    busy["arrivals"]["trace"]["delay"] = "0s"
    given = scenario(sparse, busy, folder=tmp_path)
    cut = busiest_stretches(given, given.workloads)[0].workloads[0]
    assert set(Asks(cut, 1).prompts) == {70}
    assert plan(given, Profile([row()]), out=tmp_path / "plan").fits
    assert simulate(load_scenario(tmp_path / "plan/scenario.yaml"), Profile([row()])).summary()
