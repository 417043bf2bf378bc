"""The manual's walk-throughs, with a tiny model under the real name and seconds of traffic."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from migload.planning.plan import read_plan
from migload.profiles.rows import read_profile
from migload.results.folder import open_run
from support.commands import ROOT, migload
from support.inputs import save_tokenizer
from support.llama import llama_program, write_model

TINY_MODEL = """
import transformers
sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1)
transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).save_pretrained(".")
"""


def follow(walkthrough, folder, rounds, **env):
    shorter = {"profile": ["--batch", 2, "--rounds", rounds, "-t", "0.3s"]}
    for words in map(shlex.split, re.findall(r"^\$ migload (.*)", walkthrough, re.MULTILINE)):
        done = migload(*words, *shorter.get(words[0], ()), cwd=folder, env=env)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_grafana_export_and_a_file_of_queries_end_in_a_confirmed_plan(tmp_path):
    example = shutil.copytree(ROOT / "examples" / "search", tmp_path / "examples" / "search")
    model = save_tokenizer(example / "sentence-transformers" / "all-MiniLM-L6-v2")
    subprocess.run([sys.executable, "-c", TINY_MODEL], cwd=model, check=True)
    kinds = {"": "Transformer", "pool": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (model / "modules.json").write_text(json.dumps(modules))
    (model / "pool").mkdir()
    (model / "pool" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    header = (example / "grafana.csv").read_text().splitlines()[0]
    rates = [f"2026-03-02 19:30:0{second},{rate} req/s" for second, rate in enumerate((40, 80, 120, 60))]
    (example / "grafana.csv").write_text("\n".join([header, *rates]))
    with (example / "scenario.yaml").open("a") as scenario:
        scenario.write("warmup: 0s\n")

    follow((ROOT / "docs" / "planning.md").read_text().split("\n## ")[1], tmp_path, 2, HF_HUB_OFFLINE=1)

    (row,) = read_profile(tmp_path / "results" / "search-profile" / "profile.csv")
    assert (row.model, row.length, row.rounds, row.origin) == ("search", 32, 2, "measured")
    plan = read_plan(tmp_path / "results" / "search-confirmed")
    assert (plan.confirmed, plan.traffic["search"].peak_rps) == (True, pytest.approx(120))
    assert str(plan.live_runs[-1].origin) == "measured on CPU"
    # A noisy profile can give more slices than fit here. Those that run get their share of 300 requests.
    live = open_run(tmp_path / "results" / "search-confirmed" / plan.live_runs[-1].folder).summary
    expected = 300 * len(live.endpoints) / plan.models["search"].slices
    assert live.workloads["search"].scheduled == pytest.approx(expected, abs=4 * expected**0.5)


@pytest.mark.slow
@pytest.mark.alone
def test_azures_trace_ends_in_a_confirmed_plan_for_llama_cpp(tmp_path, shared_data):
    path = f"{Path(llama_program()).parent}{os.pathsep}{os.environ['PATH']}"
    example = shutil.copytree(ROOT / "examples" / "chat", tmp_path / "examples" / "chat")
    write_model(example / "chat.gguf", width=256)
    trace = shared_data / "azure-llm-2023" / "AzureLLMInferenceTrace_code.csv"
    lines = trace.read_text().splitlines()
    header, rows = lines[0], lines[303:345]
    (example / trace.name).write_text("\n".join([header, *rows]))
    scenario = example / "scenario.yaml"
    # A higher percentile would have the peak played again and again.
    scenario.write_text(scenario.read_text().replace("p95", "p80") + "warmup: 0s\n")

    page = (ROOT / "docs" / "language-models.md").read_text()
    follow(page.partition("### From Azure's trace")[2].split("\n#")[0], tmp_path, 1, PATH=path)

    plan = read_plan(tmp_path / "results" / "chat-plan")
    assert plan.confirmed and plan.tokens["chat"].cost_per_million and plan.tokens["chat"].energy_absent
    live = open_run(tmp_path / "results" / "chat-plan" / plan.live_runs[-1].folder)
    assert {endpoint.limits.max_batch for endpoint in live.manifest.endpoints} == {2}
    asked = {min(512, int(row.split(",")[1])) for row in rows}
    sent = live.records().asked_prompt_tokens
    assert 512 in sent and set(sent.tolist()) <= asked
