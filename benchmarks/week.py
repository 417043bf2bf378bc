"""What does it cost to plan from a week of one-minute rates, and is the fleet that of its peak?
And from a week's log of chat requests, with their lengths? And does its report open as fast as an hour's?

    python benchmarks/week.py [--reports]

Each plan is the real command in a process of its own, from its start to its exit.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from measuring import BIN, Table
from pyarrow import csv

from migload.common.yaml_files import dump_yaml
from migload.planning.plan import read_plan
from migload.profiles.rows import ProfileRow, write_profile
from migload.scenario.files import build_scenario
from support.browser import browse
from support.brute_force import row
from support.fleets import by_share
from support.traffic import series

PROFILE = Path(__file__).resolve().parents[1] / "examples" / "made-up-profile.csv"
OPENINGS = 7
PEAK_RPS = 20_000
MONDAY = np.datetime64("2025-03-03T00:00:00")
CHAT = {"command": ["vllm", "{port}", "--max-num-seqs", "{max_batch}"], "max_batch": 64}


def wave(minutes):
    """A daily one, with quiet weekends."""
    return (1.3 - np.cos(2 * np.pi * minutes / 1440)) * np.where(minutes // 1440 % 7 < 5, 1, 0.6)


def write_export(path, weeks):
    """With noise, as Grafana exports it."""
    minutes = np.arange(weeks * 7 * 1440)
    rates = wave(minutes) * np.random.default_rng(1).lognormal(0, 0.05, len(minutes))
    dates = np.char.replace((MONDAY + 60 * minutes).astype(str), "T", " ")
    rows = (
        f"{date},{rate:.0f} req/s\n" for date, rate in zip(dates, rates * PEAK_RPS / rates.max(), strict=True)
    )
    path.write_text('"Time","bert"\n' + "".join(rows))
    return {"arrivals": {"trace": {"file": str(path)}}}


def write_log(path, mean_rps):
    """The same wave as a log in the form of Azure's, with prompts that are longest in the evening."""
    rng, seconds = np.random.default_rng(2), np.arange(7 * 86_400)
    rates = wave(seconds // 60)
    at_s = np.repeat(seconds, rng.poisson(mean_rps * rates / rates.mean()))
    at_us = np.sort(at_s * 1_000_000 + rng.integers(1_000_000, size=len(at_s)))
    prompts = rng.lognormal(6.7 - 0.2 * np.sin(2 * np.pi * at_s / 86_400), 0.7).clip(1, 8000)
    columns = {
        "TIMESTAMP": MONDAY + at_us.astype("m8[us]"),
        "ContextTokens": prompts.astype(int),
        "GeneratedTokens": rng.lognormal(5, 0.7, len(at_s)).clip(1, 1000).astype(int),
    }
    csv.write_csv(pa.table(columns), path)
    return {"model": "chat", "arrivals": {"trace": str(path)}, "slo": "ttft.p99=2s,tpot.p99=80ms"}


def write_chat_profile(path):
    """Made up, for a model of some 3 billion parameters."""
    point = {"model": "chat", "gpu_type": "a100-80gb", "origin": "made-up", "drift": 0.02, "fit_error": 0.03}
    point |= {"engine": "vllm", "max_batch_tokens": 512, "transit_ms": 5, "idle_w": 60}
    rows = (
        ProfileRow(
            **point,
            slice=f"{compute}g",
            batch=batch,
            kv_tokens=90_000 * memory - 60_000,
            step_ms=30 / memory,
            prefill_ms=0.17 / compute,
            context_ms=0.0005 / memory,
            power_w=60 + 40 * compute,
        )
        for compute, memory in {1: 1, 2: 2, 3: 4, 4: 4, 7: 8}.items()
        for batch in (16, 32, 64)
    )
    write_profile(path, rows)
    return path


def plan(folder, load, profile=PROFILE):
    """The plan, its seconds and its peak memory in MB."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    models = {"models": {"chat": CHAT}} if profile != PROFILE else {}
    (folder / "in.yaml").write_text(
        dump_yaml(models | {"workloads": [{"model": "bert", "slo": {"p99": "100ms"}} | load]})
    )
    started = time.monotonic()
    command = [BIN / "migload", "plan", folder / "in.yaml", "--profile", profile, "--out", folder / "plan"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        usage = os.wait4(process.pid, 0)[2]
    took_s = time.monotonic() - started
    return (
        read_plan(folder / "plan"),
        took_s,
        usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    )


def report(folder, models, gpus, hours):
    """Of a plan for about this many GPUs, whose models peak at different times."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    rates = wave(np.arange(60 * hours)) * np.random.default_rng(1).lognormal(0, 0.05, (models, 60 * hours))
    columns = {
        f"m{at}": np.roll(own, 70 * at) * 700 * gpus / models / own.max() for at, own in enumerate(rates)
    }
    load = {"arrivals": series(folder, **columns), "slo": {"p99": "100ms"}}
    scenario = build_scenario({"workloads": [{"model": name} | load for name in columns]})
    by_share(scenario, list(map(row, columns)), gpus_per_node=gpus // 125 or None, out=folder / "plan")
    return folder / "plan" / "report.html"


def opening_s(*files):
    """The median time until each has drawn its charts, with no network. They take turns."""
    times_s = []
    for file in files * OPENINGS:
        with browse(file) as page:
            page.wait_for_selector("body[data-drawn]")
            times_s.append(page.evaluate("performance.now()") / 1000)
    return np.median(np.reshape(times_s, (OPENINGS, -1)), axis=0)


def reports():
    table = Table("Report", "An hour's", "A week's", "Ratio, at most 1.25")
    with tempfile.TemporaryDirectory() as folder:
        for models, gpus in ((2, 7), (30, 1000)):
            hour_s, week_s = opening_s(*(report(folder, models, gpus, hours) for hours in (1, 168)))
            cells = (f"{hour_s:.2f} s", f"{week_s:.2f} s", f"{week_s / hour_s:.2f}")
            table.row(f"{models} models, {gpus:,} GPUs", *cells, met=week_s <= 1.25 * hour_s)
    print()
    return table


def main():
    opened = reports()
    if sys.argv[1:] == ["--reports"]:
        opened.close()
    with tempfile.TemporaryDirectory() as folder:
        # The first plan on a machine compiles the simulator, once.
        plan(folder, {"rate": 100})
        steady, steady_s, steady_mb = plan(folder, {"rate": PEAK_RPS})
        week, week_s, week_mb = plan(folder, write_export(Path(folder, "week.csv"), 1))
        ten, ten_s, ten_mb = plan(folder, write_export(Path(folder, "ten.csv"), 10))
        tokens = write_chat_profile(Path(folder, "chat.csv"))
        plan(folder, {"model": "chat", "rate": 1, "slo": "p50=9s"}, tokens)
        chat = plan(folder, write_log(Path(folder, "log.csv"), 1), tokens)
        more = plan(folder, write_log(Path(folder, "more.csv"), 10), tokens)
    table = Table("Traffic", "GPUs", "Time", "Memory", "Target")
    for name, result, took_s, memory_mb, target, met in (
        ("Steady 20,000/s", steady, steady_s, steady_mb, "", True),
        ("One week", week, week_s, week_mb, "under 60 s and 1 GB", week_s < 60 and week_mb < 1000),
        ("Ten weeks", ten, ten_s, ten_mb, "10 times a week's", max(ten_s / week_s, ten_mb / week_mb) <= 10),
    ):
        sized = steady.gpu_count <= result.gpu_count <= 1.25 * steady.gpu_count
        table.row(
            name, str(result.gpu_count), f"{took_s:.1f} s", f"{memory_mb:.0f} MB", target, met=met and sized
        )
    for name, (result, took_s, memory_mb), target, met in (
        ("A week of chat, 1/s", chat, "under 60 s and 1 GB", chat[1] < 60 and chat[2] < 1000),
        ("The same, 10/s", more, "10 times that", max(more[1] / chat[1], more[2] / chat[2]) <= 10),
    ):
        cells = (str(result.gpu_count), f"{took_s:.1f} s", f"{memory_mb:.0f} MB", target)
        table.row(name, *cells, met=met and result.fits)
    table.missed |= opened.missed
    table.close()


if __name__ == "__main__":
    main()
