import numpy as np
import pytest

from support.commands import migload
from support.engines import drive
from support.llama import llama_server, write_model
from support.queue_server import queue_server
from support.scenarios import requests_of, summary_of, write_scenario


@pytest.mark.slow
def test_several_workers_follow_every_answer_once(server, tmp_path, out):
    last = {"name": "last", "model": "m", "after": "m", "slo": {"end_to_end": {"p90": "2s"}}}
    path = write_scenario(tmp_path, {"model": "m", "rate": 200}, last, endpoints=[server.url], warmup="0.5s")
    done = migload("run", path, "--processes", 2, "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr
    first, later = summary_of(out)["workloads"].values()
    assert first["ok"] == later["ok"] == later["chain"]["started"] > 100
    assert later["end_to_end_ms"]["mean"] == pytest.approx(
        first["latency_ms"]["mean"] + later["latency_ms"]["mean"]
    )
    stored = requests_of(out)
    rows = zip(stored["workload"], stored["chain_ns"], stored["scheduled_ns"], stored["warmup"], strict=True)
    counted = {"m": [], "last": []}
    for name, chain_ns, scheduled_ns, warmup in rows:
        counted[name].append((scheduled_ns if chain_ns is None else chain_ns, warmup))
    assert sorted(counted["m"]) == sorted(counted["last"])
    assert "m > last" in done.stdout and "m &gt; last" in (out / "report.html").read_text()


@pytest.mark.slow
def test_a_question_is_embedded_searched_and_answered_over_two_protocols(tmp_path):
    chat = {"model": "chat", "after": ["embed", "search"], "prompt_tokens": 40, "output_tokens": 4}
    embed = {"model": "embed", "api": "embeddings", "rate": 20, "arrivals": "constant", "prompt_tokens": 20}
    with (
        llama_server(model := write_model(tmp_path / "tiny.gguf")) as answers,
        llama_server(model, "--embeddings", "--pooling", "mean") as embedder,
        queue_server(0.2, 0, ["search"]) as search,
    ):
        urls = {"chat": answers.url, "embed": embedder.url, "search": search.url}
        endpoints = [{"url": url, "models": [name]} for name, url in urls.items()]
        driven = drive(endpoints, chat, embed, {"model": "search", "after": "embed", "share": "50%"})
    last, first, searched = (driven.records.take(driven.records.workload == at) for at in range(3))
    assert driven.records.ok.all() and 0 < len(searched) < len(last) == len(first) == 8
    waits_ms = (last.first_ns - first.scheduled_ns) / 1e6
    assert driven.result.end_to_end_ttft_ms.mean == pytest.approx(waits_ms.mean())
    searches = np.isin(last.chain_id, searched.chain_id)
    assert (waits_ms - last.values_ns("ttft") / 1e6)[searches].min() > 200
