"""Streams of tokens: CPU and memory beside AIPerf, agreement with it on llama.cpp, and 5,000 open streams.

python benchmarks/tokens.py PATH_TO_AIPERF [cost] [agreement] [streams]      All three by default.
"""

import json
import os
import re
import statistics
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
import yaml
from measuring import BIN, SERVER_CPU, Table, measure

import migload
from migload.load.schedules.schedule import arrival_times
from support.llama import llama_server, write_model
from support.token_server import token_server

RATE, TOKENS = 40, 100
SHORT_S, LONG_S = 5, 25
ROUNDS = int(os.environ.get("ROUNDS", 5))
STREAMS = 5000


def run_migload(url, seconds, workload, warmup_s=0):
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "scenario.yaml"), Path(folder, "out")
        content = {"duration": seconds, "warmup": warmup_s, "endpoints": [url], "workloads": [workload]}
        file.write_text(yaml.safe_dump(content))
        measured = measure([BIN / "migload", "run", file, "--out", out])
        assert (out / "summary.json").exists(), measured.output
        run = migload.open_run(out)
        return measured, run, run.records()


def run_aiperf(url, model, rate, requests, prompt_tokens, output_tokens, fields, *flags):
    options = {
        "model": model,
        "url": url.removesuffix("/v1"),
        "request-rate": rate,
        "request-count": requests,
        "isl": prompt_tokens,
        "osl": output_tokens,
        "extra-inputs": json.dumps(fields | {"ignore_eos": True}),
        "tokenizer": "openai-community/gpt2",
        "ui": "none",
    }
    switches = [
        "--streaming",
        "--use-server-token-count",
        "--no-gpu-telemetry",
        "--no-server-metrics",
        *flags,
    ]
    with tempfile.TemporaryDirectory() as out:
        argv = [part for name, value in options.items() for part in (f"--{name}", value)]
        measured = measure([AIPERF, "profile", *argv, *switches, "--artifact-dir", out], watched="aiperf")
        report = Path(out, "profile_export_aiperf.json")
        assert report.exists(), measured.output
        return measured, json.loads(report.read_text())


def cost(table):
    delays, seen = {"ttft_ms": 50, "tpot_ms": 10}, []
    workload = {"model": "plain", "rate": RATE, "prompt_tokens": 512, "output_tokens": TOKENS, "body": delays}

    def ours(seconds):
        measured, run, _ = run_migload(server.url, seconds, workload)
        result = run.summary.workloads["plain"]
        seen.append((result.ttft_from_send_ms.p50, result.tpot_ms.p50))
        return measured, result.output_tokens

    def theirs(seconds):
        measured, report = run_aiperf(server.url, "plain", RATE, RATE * seconds, 512, TOKENS, delays)
        return measured, report["request_count"]["avg"] * report["output_sequence_length"]["avg"]

    def one_round(tool):
        (short, few), (long, many) = tool(SHORT_S), tool(LONG_S)
        return (long.cpu_s - short.cpu_s) / (many - few) * 1e6, max(long.memory_mb)

    def floor_us():
        body = {"model": "plain", "messages": [{"role": "user", "content": "word " * 512}]}
        body |= {"max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}} | delays
        script = Path(__file__).with_name("bare_streams.py")
        return (
            float(measure([sys.executable, script, server.url, json.dumps(body), RATE, 10]).output) / TOKENS
        )

    with token_server(remember=False) as server:
        rounds = [(*one_round(ours), *one_round(theirs), floor_us()) for _ in range(ROUNDS)]
    our_us, our_mb, their_us, their_mb, least_us = map(statistics.median, zip(*rounds, strict=True))
    for label, mine, peer, unit, most in (
        (f"CPU per token, over a floor of {least_us:.1f} us", our_us, their_us, "us", 0.15),
        ("Memory", our_mb, their_mb, "MB", 0.5),
    ):
        figures = f"{mine:.1f} {unit} against {peer:.1f} {unit}: {mine / peer:.2f}"
        table.row(label, f"at most {most} of AIPerf's", figures, met=mine <= most * peer)
    for (name, true_ms), got_ms in zip(delays.items(), np.median(seen, axis=0), strict=True):
        met = abs(got_ms / true_ms - 1) <= 0.05
        table.row(f"Median {name}", f"within 5% of the server's {true_ms}", f"{got_ms:.3f}", met=met)


def servers_own_ms(log, requests):
    """What llama.cpp logged for its latest requests: the medians for the prompt, the answer and both."""
    lines = ("prompt eval time", "  eval time", "total time")
    found = (re.findall(rf"{line} = *([\d.]+) ms", log.read_text())[-requests:] for line in lines)
    return [statistics.median(map(float, times)) for times in found]


def agreement(table):
    """The tools' words differ, so migload is given the length at which the server counted AIPerf's.

    Requests do not overlap, since a queue would magnify the host's drift from one tool's turn to the other's.
    """
    requests, tokens, rounds = 15, 24, []
    names = ("time_to_first_token", "inter_token_latency", "request_latency")
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "tiny.gguf"), width=512, layers=4)
        with llama_server(model, "-np", 4, "-c", 4096) as server:
            (log,) = Path(folder).glob("*.log")
            for seed in range(7):
                flags = ["--arrival-pattern", "constant", "--random-seed", seed]
                _, report = run_aiperf(server.url, model.name, 1, requests, 40, tokens, {}, *flags)
                theirs = [report[name]["p50"] for name in names], servers_own_ms(log, requests)
                workload = {"model": model.name, "rate": 1, "arrivals": "constant", "output_tokens": tokens}
                workload["prompt_tokens"] = round(report["input_sequence_length"]["p50"])
                _, run, records = run_migload(server.url, requests, workload)
                result = run.summary.workloads[model.name]
                latency_ms = float(np.median(records.done_ns - records.sent_ns)) / 1e6
                ours = result.ttft_from_send_ms.p50, result.tpot_ms.p50, latency_ms
                rounds.append([ours, servers_own_ms(log, requests), *theirs])
    mine, under_mine, peer, under_peer = np.swapaxes(rounds, 0, 1)
    for at, label in enumerate(("time to first token", "time per output token", "latency")):
        raw = mine[:, at] / peer[:, at]
        steadied = raw * under_peer[:, at] / under_mine[:, at]
        for name, ratios in ((f"Median {label}", raw), ("The same, over the server's own time", steadied)):
            off = np.median(ratios) - 1
            figures = f"{off:+.1%} (by round, {ratios.min() - 1:+.1%} to {ratios.max() - 1:+.1%})"
            table.row(name, "within 5% of AIPerf's", figures, met=abs(off) <= 0.05)


def streams(table):
    """Each answer lasts 20 s, so the streams are all open from the end of the warm-up."""
    answer_s, seconds = 20, 60
    workload = {"model": "plain", "rate": 1.02 * STREAMS / answer_s, "arrivals": "constant"}
    workload |= {"output_tokens": answer_s + 1, "body": {"tpot_ms": 1000}}
    with token_server(remember=False) as server:
        measured, run, records = run_migload(server.url, seconds, workload, answer_s)
        with urllib.request.urlopen(server.url.removesuffix("/v1") + "/metrics") as page:
            most = int(page.read().split()[-1])
    table.row("Streams open at once, by the server's count", f"{STREAMS:,}", f"{most:,}", met=most >= STREAMS)
    early, peak = max(measured.memory_mb[: answer_s + 10]), max(measured.memory_mb[: answer_s + seconds])
    figures = f"{early:.0f} and {peak:.0f} MB"
    table.row("Memory once they are open, and at most", "under 5% more", figures, met=peak < 1.05 * early)
    scheduled = arrival_times(run.scenario.workloads[0], seed=1, warmup_s=answer_s, duration_s=seconds)
    whole = int((records.ok & (records.output_tokens == answer_s + 1)).sum())
    table.row(
        "Records",
        f"one for each of {len(scheduled):,} scheduled times",
        f"{len(records):,}, of which {whole:,} ok with all their tokens",
        met=np.array_equal(records.scheduled_ns, scheduled) and whole == len(records),
    )


if __name__ == "__main__":
    AIPERF, *chosen = sys.argv[1:] or sys.exit(__doc__)
    os.sched_setaffinity(0, [SERVER_CPU])
    results = Table("", "Target", "Measured")
    for part in (cost, agreement, streams):
        if part.__name__ in chosen or not chosen:
            part(results)
    results.close()
