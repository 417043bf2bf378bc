"""Published runs of real vLLM servers, imported and then simulated as a user would."""

import json

import numpy as np

from migload.results.folder import open_run
from support.commands import migload

METRICS = ("ttft", "tpot", "latency")
RUNS = (
    "blis/h100-codellama34b-long",
    "blis/h100-codellama34b-prefill-b64",
    "llmservingsim/rtx4090-llama8b-seqs256",
    "llmservingsim/rtxpro6000-llama8b",
)
_FLAGS = {
    "max_num_seqs": "--max-batch",
    "max_num_batched_tokens": "--max-batch-tokens",
    "kv_tokens": "--kv-tokens",
}


class VllmRun:
    def __init__(self, data, name):
        self.table = data / f"{name}.csv"
        self.facts = json.loads((data / f"{name}.json").read_text())

    def errors(self, folder, *, half):
        """By metric, at P50 and P99. With `half`, the first half is fitted and the second is judged."""
        header, *lines = self.table.read_text().splitlines()
        cut = len(lines) // 2
        (folder / "fitted.csv").write_text("\n".join([header, *lines[: cut if half else None]]))
        settings = [f"{flag}={self.facts[name]}" for name, flag in _FLAGS.items() if self.facts[name]]
        place = ("--model", "chat", "--gpu-type", "h100-80gb", "--slice", "gpu")
        self._migload(
            folder, "profile", "import", "fitted.csv", "--format=requests", *place, *settings, "--out=p.csv"
        )
        workload = {"model": "chat", "api": "completions", "arrivals": {"trace": str(self.table)}}
        if shared := self.facts.get("shared_prefix_tokens"):
            workload["shared_prefix"] = shared
        scenario = {"workloads": [workload], "layouts": {"whole": "gpu"}, "warmup": 0, "timeout": "10m"}
        (folder / "s.yaml").write_text(json.dumps(scenario))
        self._migload(folder, "simulate", "s.yaml", "--profile=p.csv", "--out=simulated")
        records = open_run(folder / "simulated").records()
        _, _, outputs, ttft_ms, latency_ms = np.loadtxt(lines, delimiter=",").T
        assert records.ok.all()
        assert records.output_tokens.tolist() == outputs.tolist()
        tpot_ms = (latency_ms - ttft_ms) / np.maximum(outputs - 1, 1)
        errors = {}
        for metric, real_ms in zip(METRICS, (ttft_ms, tpot_ms, latency_ms), strict=True):
            rows = (np.arange(len(lines)) >= cut * half) & (outputs > (metric == "tpot"))
            ours, real = (
                np.percentile(ms[rows], (50, 99)) for ms in (records.values_ns(metric) / 1e6, real_ms)
            )
            errors[metric] = ours / real - 1
        return errors

    @staticmethod
    def _migload(folder, *words):
        done = migload(*words, cwd=folder)
        assert done.returncode == 0, done.stderr
