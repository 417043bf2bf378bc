"""The real commands against llama.cpp's real server."""

import csv
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from support.commands import locust, migload
from support.engines import drive
from support.llama import llama_program, llama_server, write_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama") / "tiny.gguf")


@pytest.fixture(scope="module")
def llama(model):
    with llama_server(model, "-np", 4, "-c", 4096, "--metrics") as server:
        yield server


def test_from_init_to_a_report(llama, tmp_path):
    file, out = tmp_path / "scenario.yaml", tmp_path / "out"
    assert migload("init", "-H", llama.url, "--out", file).returncode == 0
    scenario = yaml.safe_load(file.read_text())
    (first,) = scenario["workloads"]
    assert (first["model"], first["api"]) == ("tiny.gguf", "chat")
    first |= {"rate": 4, "output_tokens": 16, "slo": {"ttft": {"p50": "20s"}, "tpot": {"p50": "2s"}}}
    lengths = {"prompt_tokens": {"uniform": [60, 300]}, "output_tokens": {"uniform": [2, 20]}}
    scenario["workloads"].append(first | {"name": "text", "api": "completions", **lengths})
    file.write_text(yaml.safe_dump(scenario))

    done = migload("run", file, "-t", "2s", "--warmup", "0s", "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "time to first token" in done.stdout and "answers: 16 tokens" in done.stdout + done.stderr
    summary, rows = (
        json.loads((out / "summary.json").read_text()),
        pq.read_table(out / "requests.parquet").to_pylist(),
    )
    assert {row["status"] for row in rows} == {"ok"}
    assert all(row["output_tokens"] == row["asked_output_tokens"] for row in rows)
    assert all(row["prompt_tokens"] == pytest.approx(row["asked_prompt_tokens"], rel=0.1) for row in rows)
    metrics = summary["endpoints"][llama.url]["metrics"]
    results = summary["workloads"].values()
    assert sum(result["output_tokens"] for result in results) == metrics["output_tokens"]
    assert metrics["waiting_max"] is not None and metrics["cache_hit_rate"] is None
    assert summary["workloads"]["text"]["cache_hit_rate"] < 0.06
    assert all(0 < result["ttft_ms"]["p50"] < result["latency_ms"]["p50"] for result in results)
    with (out / "summary.csv").open() as table:
        assert float(next(csv.DictReader(table))["tpot_p50_ms"]) > 0
    assert "time per output token" in (out / "report.html").read_text()


def test_bare_locust_with_workers_and_no_scenario(llama, tmp_path):
    flags = [
        "--model",
        "chat",
        "--rate",
        3,
        "--slo",
        "ttft.p50=20s",
        "--warmup",
        "0s",
        "--out",
        tmp_path / "out",
    ]
    done = locust("--headless", "-H", llama.url, "-t", "2s", "--processes", 2, *flags)
    assert done.returncode == 0, done.stderr
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    result = summary["workloads"]["chat"]
    assert summary["generator"]["workers"] == 2 and "OpenAI" in done.stdout + done.stderr
    assert result["output_tokens"] == 128 * result["scheduled"] > 0


def test_compare_ranks_two_small_servers_against_one_large(shared_data, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("the layouts need two cores")
    subprocess.run(
        [sys.executable, shared_data.parent / "tools/tiny-gguf", tmp_path / "tiny.gguf"], check=True
    )
    command = [llama_program(), "-m", "tiny.gguf", "--host", "{host}", "--port", "{port}", "-t", "{cores}"]
    lengths = {"prompt_tokens": 200, "output_tokens": 8}
    scenario = {
        "models": {"chat": {"command": [*command, "-np", 2, "-c", 1024, "--metrics", "--offline"]}},
        "workloads": [{"model": "chat", "rate": 4, **lengths, "slo": {"ttft": {"p50": "400ms"}}}],
        "layouts": {"halves": "2x1cpu", "whole": "2cpu"},
        "duration": "2s",
        "warmup": 0,
    }
    (tmp_path / "s.yaml").write_text(json.dumps(scenario))
    flags = ["--repeats", 1, "--max-time", "6s", "--json", "--out", tmp_path / "out"]
    layouts = json.loads(migload("compare", tmp_path / "s.yaml", *flags).stdout)["layouts"]
    assert {layout["name"]: len(layout["endpoints"]) for layout in layouts} == {"halves": 2, "whole": 1}
    for layout in layouts:
        assert layout["rank"] and layout["workloads"]["chat"]["ttft_ms"]["p50"] > 0
        summary = json.loads((tmp_path / "out" / layout["trials"][0]["folder"] / "summary.json").read_text())
        result = summary["workloads"]["chat"]
        counted = sum(endpoint["metrics"]["output_tokens"] for endpoint in summary["endpoints"].values())
        assert result["output_tokens"] == counted == 8 * result["scheduled"]
        assert result["prompt_tokens"] == pytest.approx(200 * result["ok"], rel=0.1)
    assert "P50 time to first token against load" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("api", "flags"), [("embeddings", ["--embeddings", "--pooling", "mean"]), ("rerank", ["--reranking"])]
)
def test_embeddings_and_rerank(model, api, flags):
    with llama_server(model, *flags) as server:
        workload = {"model": "any", "api": api, "rate": 10, "batch": 2, "prompt_tokens": 100}
        result = drive(server.url, workload | {"arrivals": "constant"}).result
    assert result.ok == 4 and result.prompt_tokens == pytest.approx(4 * 2 * 100, rel=0.05)


def test_a_later_turn_finds_its_history_in_the_cache(llama):
    workload = {"model": "tiny.gguf", "rate": 3, "arrivals": "constant", "turns": 3, "output_tokens": 4}
    run = drive(llama.url, workload | {"prompt_tokens": 100, "slo": {"ttft": {"p50": "20s"}}}, duration="2s")
    first = run.records.take(run.records.session == 0)
    assert len(first) > 1 and run.records.ok.all() and run.result.verdict == "met"
    assert (first.cached_tokens[1:] >= first.prompt_tokens[:-1]).all() and first.cached_tokens[0] < 50
    assert (np.abs(np.diff(first.prompt_tokens) - 104) < 15).all()
