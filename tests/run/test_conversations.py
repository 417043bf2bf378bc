"""Sessions in a whole run: on two workers and two replicas, begun by a trace, and beside a chain."""

import json

import numpy as np
import pytest

from migload.results.folder import open_run
from support.commands import migload
from support.token_server import token_server

pytestmark = pytest.mark.slow


def test_the_measured_time_has_the_steady_mix_of_turns(tmp_path):
    (tmp_path / "day.csv").write_text(
        "\n".join(["time_ms,input_tokens", *(f"{50 * n},30" for n in range(20))])
    )
    sessions = {"name": "chat", "turns": 3, "think": "0.8s", "arrivals": {"trace": "day.csv"}, "rate": 20}
    steps = [{"name": "embed", "api": "embeddings", "rate": 10}, {"name": "answer", "after": "embed"}]
    workloads = [
        {"model": "plain"} | ({} if "api" in keys else {"output_tokens": 2}) | keys
        for keys in (sessions | {"slo": {"ttft": {"p50": "20s"}}}, *steps)
    ]
    with token_server() as one, token_server() as other:
        content = {"endpoints": [one.url, other.url], "routing": "random", "workloads": workloads}
        (path := tmp_path / "scenario.yaml").write_text(json.dumps(content | {"warmup": "1s"}))
        done = migload("run", path, "-t", "1s", "--processes", 2, "--out", tmp_path / "out")
    run = open_run(tmp_path / "out")
    records, summary = run.records(), run.summary
    own = records.take(records.workload == 0)
    assert own.ok.all() and (records.session[records.workload > 0] == -1).all()
    assert len(set(zip(own.session, own.turn, strict=True))) == len(own)
    assert len(set(zip(own.session, own.endpoint, strict=True))) == len(set(own.session))
    assert np.array_equal(own.prompt_tokens, 32 * own.turn - 2) and set(own.endpoint) == {0, 1}
    assert summary.warmup_s >= 2 and set(own.between(*summary.window_s).turn) == {1, 2, 3}
    assert summary.workloads["chat"].sessions.started_per_s == 20
    assert "sessions: 3 turns, each 800 ms after" in done.stdout + done.stderr and " later " in done.stdout
    assert "A later turn carries the history" in (tmp_path / "out" / "report.html").read_text()
