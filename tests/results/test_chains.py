"""The figures of chains, from records whose every time is known."""

import re
from itertools import pairwise

import numpy as np
import pytest

from migload.load.outcomes import NEVER, Status
from migload.load.schedules.shares import picks
from migload.report.run import write_run_report
from migload.report.run_sentences import lead
from migload.results.folder import save_run
from migload.results.manifest import EndpointInfo, Manifest
from migload.results.records import ROW, Records
from migload.scenario.files import build_scenario, scenario_content

MS = 1_000_000


def chained(folder, slo, steps_ms=(30, 20), failing=(), late_ms=0, first=None):
    """A chain starts every 10 ms, for 1 s of warm-up and 10 s. `failing` chains break at the first step."""
    names = "abc"[: len(steps_ms)]
    workloads = [{"model": "a"} | (first or {"rate": 100})]
    workloads += [{"model": name, "after": before} for before, name in pairwise(names)]
    workloads[-1]["slo"] = slo
    started_ns, parts = np.arange(1100) * 10 * MS, []
    at_ns, going = started_ns, np.ones(1100, bool)
    for step, took_ms in enumerate(steps_ms):
        rows = np.full(1100, NEVER).astype(ROW)
        rows["workload"], rows["endpoint"], rows["error"], rows["status"] = step, 0, 0, Status.OK
        rows["scheduled_ns"] = rows["sent_ns"] = at_ns
        rows["done_ns"] = at_ns = at_ns + took_ms * MS
        rows["late_ns"] = 0 if step else late_ms * MS
        if step:
            rows["chain_ns"], rows["chain_late_ns"] = started_ns, late_ms * MS
        else:
            rows["status"][list(failing)] = Status.ERROR
        parts.append(rows[going])
        going = going & (rows["status"] == Status.OK)
    manifest = Manifest(
        scenario=scenario_content(build_scenario({"workloads": workloads})),
        endpoints=[EndpointInfo(name="s", url="s:1", models=list(names))],
        warmup_s=1,
        duration_s=10,
        complete=True,
    )
    return save_run(folder, manifest, Records.from_rows(np.concatenate(parts)))


def test_a_step_has_its_own_latency_and_counts_where_its_chain_began(tmp_path):
    run = chained(tmp_path, {"p99": "10ms", "end_to_end": {"p99": "2s"}}, steps_ms=(1500, 20, 5))
    a, b, c = run.summary.workloads.values()
    assert [w.scheduled for w in (a, b, c)] == [1000] * 3 and run.summary.verdict == "met"
    assert [w.latency_ms.p99 for w in (a, b, c)] == [1500, 20, 5]
    assert (a.end_to_end_ms, b.end_to_end_ms.p50, c.end_to_end_ms.p99) == (None, 1520, 1525)
    assert (c.chain.steps, run.summary.good) == (["a", "b", "c"], 1000)
    assert run.timeline.workloads["c"].offered_rps == [100] * 11
    assert run.timeline.chains["c"].p99_ms == [1525] * 11
    assert len(run.records().between(*run.summary.window_s)) == 3000
    assert "SLO met at 100 requests/s (a chain counts as one)" in lead(run.summary)


def test_steps_that_meet_their_bounds_can_miss_together(tmp_path):
    summary = chained(tmp_path, {"p99": "25ms", "end_to_end": {"p99": "45ms"}}).summary
    assert [bound.met for bound in summary.workloads["b"].bounds] == [True, False]
    assert (summary.verdict, summary.conclusive, summary.workloads["b"].attainment) == ("missed", True, 0)


@pytest.mark.parametrize("steps_ms", [(30, 20), (30, 20, 5)])
def test_a_failed_step_is_a_miss_for_the_chain_and_not_for_later_steps(tmp_path, steps_ms):
    slo = {"p99": "25ms", "end_to_end": {"p99": "1s"}, "max_errors": "50%"}
    run = chained(tmp_path, slo, steps_ms, failing=range(0, 1100, 10))
    *_, last = run.summary.workloads.values()
    assert (last.scheduled, last.ok, last.chain.started, last.chain.failed) == (900, 900, 1000, 100)
    assert [bound.attainment for bound in last.bounds] == [1, 0.9]
    assert (last.verdict, last.attainment) == ("missed", 0.9)
    assert run.timeline.workloads[last.model].attainment == [0.9] * 11


def test_max_errors_counts_the_failures_of_every_step(tmp_path):
    summary = chained(tmp_path, {"end_to_end": {"p50": "1s"}}, failing=range(0, 1100, 10)).summary
    assert summary.verdict == "missed" and "of the chains failed, and 1% may" in summary.reasons[0]


@pytest.mark.parametrize(("slo", "verdict"), [("end_to_end.p99=1s", "missed"), ("p99=1s", "invalid")])
def test_a_step_that_is_never_reached_is_not_met(tmp_path, slo, verdict):
    summary = chained(tmp_path, slo, failing=range(1100)).summary
    assert (summary.verdict, summary.workloads["b"].end_to_end_ms) == (verdict, None)
    assert "measured time" not in lead(summary)


@pytest.mark.parametrize(("late_ms", "verdict"), [(10, "invalid"), (2, "missed")])
def test_our_lateness_in_an_earlier_step_is_ours(tmp_path, late_ms, verdict):
    assert chained(tmp_path, "end_to_end.p99=45ms", late_ms=late_ms).summary.verdict == verdict


def test_a_later_step_has_the_stages_of_the_first(tmp_path):
    stages = {"arrivals": {"stages": [{"rate": 100, "duration": "5s"}] * 2}}
    run = chained(tmp_path, "end_to_end.p99=1s", (300, 20), failing=range(1000, 1100), first=stages)
    results = [(s.scheduled, s.attainment, s.verdict) for s in run.summary.workloads["b"].stages]
    assert results == [(500, 1, "met"), (400, 0.8, "missed")]


def rag(folder, slo, failing):
    """Two branches take 30 and 50 ms after a first step of 10, and then a token comes in 100 ms."""
    workloads = [{"model": "embed", "rate": 100}, *({"model": n, "after": "embed"} for n in ("a", "b"))]
    workloads.append({"model": "chat", "api": "chat", "after": ["a", "b"], "share": "60%", "slo": slo})
    ids, parts = np.arange(1000), []
    broken = [np.isin(ids, own) for own in failing]
    picked = picks("chat", 0.6, ids.astype(np.uint64))
    sent = [ids >= 0, ~broken[0], ~broken[0], picked & ~np.any(broken, axis=0)]
    for step, (at_ms, done_ms) in enumerate([(0, 10), (10, 40), (10, 60), (60, 900)]):
        rows = np.full(1000, NEVER).astype(ROW)
        rows["workload"], rows["endpoint"], rows["error"], rows["late_ns"], rows["chain_id"] = (
            step,
            0,
            0,
            0,
            ids,
        )
        rows["scheduled_ns"] = rows["sent_ns"] = (10 * ids + at_ms) * MS
        rows["done_ns"], rows["chain_ns"] = (10 * ids + done_ms) * MS, 10 * ids * MS if step else NEVER
        rows["status"], rows["first_ns"] = (broken[step], NEVER) if step < 3 else (0, (10 * ids + 160) * MS)
        parts.append(rows[sent[step]])
    manifest = Manifest(
        scenario=scenario_content(build_scenario({"workloads": workloads})),
        endpoints=[EndpointInfo(name="s", url="s:1", models=[w["model"] for w in workloads])],
        warmup_s=0,
        duration_s=10,
        complete=True,
    )
    return save_run(folder, manifest, Records.from_rows(np.concatenate(parts))), picked


@pytest.mark.parametrize(("limit", "verdict"), [("161ms", "met"), ("159ms", "missed")])
def test_a_bound_on_the_first_token_counts_from_the_first_step(tmp_path, limit, verdict):
    run, _ = rag(tmp_path, f"ttft.p95=101ms,end_to_end.ttft.p95={limit}", [[], [], []])
    assert (run.summary.verdict, run.summary.workloads["chat"].bounds[1].observed_ms) == (verdict, 160)


def test_the_wait_for_the_first_token_is_shown_with_no_bound_on_it(tmp_path):
    run, _ = rag(tmp_path, "p99=1s", [[], [], []])
    chat = run.summary.workloads["chat"]
    assert (chat.ttft_ms.p50, chat.end_to_end_ttft_ms.p50, chat.end_to_end_ms.p50) == (100, 160, 900)
    assert set(run.timeline.chains_ttft["chat"].p99_ms) == {160}
    write_run_report(run)
    for name, text in {
        "summary.md": r"a \+ b .* chat .*\n.*to the first token of chat[ |]*160",
        "summary.csv": "end_to_end_ttft_p99_ms",
        "junit.xml": "End to end, first token: P50 160 ms",
        "report.html": "chat: end to end, first token over time",
    }.items():
        assert re.search(text, (tmp_path / name).read_text()), name


def test_a_broken_chain_is_one_miss_unless_the_share_would_have_left_it_out(tmp_path):
    run, picked = rag(tmp_path, "end_to_end.ttft.p50=1s", [range(100), range(100, 300), range(200, 400)])
    chat = run.summary.workloads["chat"]
    assert (chat.chain.started, chat.chain.failed) == (picked.sum(), picked[:400].sum())
    assert chat.attainment == chat.bounds[0].attainment == picked[400:].sum() / picked.sum()
    assert (run.summary.offered_rps, run.summary.good) == (100, 600)


def test_a_total_counts_the_chains_that_no_step_spoilt(tmp_path):
    run, picked = rag(tmp_path, "end_to_end.ttft.p50=1ms", [range(100), [], []])
    assert run.summary.good == np.count_nonzero(~picked[100:])
