"""How long do twelve months of growth take on 1,000 GPUs, and is the last month's fleet that of its own plan?

    python benchmarks/growth.py

Ten models each have a week of one-minute rates. Each plan is the real command, from its start to its exit.
"""

import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import BIN, Table
from week import MONDAY, PROFILE, wave

from migload.common.yaml_files import dump_yaml
from migload.planning.assumptions import sped_up
from migload.planning.plan import read_plan
from migload.profiles.curves import Profile
from migload.profiles.rows import write_profile

MODELS = 10
PEAK_RPS = {"bert": 92_000, "resnet50": 216_000}
BOUNDS_MS = {"bert": 100, "resnet50": 60}
CASES = {
    "Single GPUs": [],
    "Nodes of 8 that survive a loss": ["--gpus-per-node", "8", "--survive-node-loss"],
}


def write_inputs(folder):
    """The made-up models at other speeds, each with its peak at another hour and a growth of its own."""
    rng, minutes, made_up = np.random.default_rng(1), np.arange(7 * 1440), Profile.load(PROFILE).rows
    rows, workloads, columns = [], [], {}
    for at in range(MODELS):
        base, speed = list(PEAK_RPS)[at % 2], rng.uniform(0.6, 1.6)
        own = (sped_up(row, speed) for row in made_up if row.model == base)
        rows += [row.model_copy(update={"model": f"{base}-{at}"}) for row in own]
        rates = wave(minutes + 100 * at) * rng.lognormal(0, 0.05, len(minutes))
        columns[f"{base}-{at}"] = rates * speed * PEAK_RPS[base] / rates.max()
        slo = {"p99": f"{BOUNDS_MS[base] / speed:.1f}ms"}
        workloads.append({"model": f"{base}-{at}", "slo": slo, "growth": f"{at}%/month"})
    dates = (MONDAY + 60 * minutes).astype(str)
    lines = (
        ",".join([date, *(f"{rate:.0f} req/s" for rate in rates)])
        for date, *rates in zip(dates, *columns.values(), strict=True)
    )
    (folder / "week.csv").write_text("\n".join([",".join(["Time", *columns]), *lines]))
    write_profile(folder / "profile.csv", rows)
    return workloads


def plan(folder, workloads, months, *flags):
    """The plan for the traffic after so many months, its seconds, and its seconds of CPU."""
    traces = ({"file": "week.csv", "factor": (1 + at / 100) ** months} for at in range(MODELS))
    traced = [own | {"arrivals": {"trace": trace}} for own, trace in zip(workloads, traces, strict=True)]
    (folder / "in.yaml").write_text(dump_yaml({"workloads": traced, "profile": "profile.csv"}))
    out, started = tempfile.mkdtemp(dir=folder), time.monotonic()
    before_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(
        [BIN / "migload", "plan", folder / "in.yaml", "--out", out, *flags], check=True, capture_output=True
    )
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before_s
    return read_plan(out), time.monotonic() - started, cpu_s


def main():
    table = Table("Fleet", "GPUs now", "Month 12", "Planned directly", "Time", "CPU time", "Target")
    with tempfile.TemporaryDirectory() as name:
        workloads = write_inputs(folder := Path(name))
        for case, flags in CASES.items():
            # The first plan on a machine compiles the simulator, so the one that is not timed comes first.
            direct = plan(folder, workloads, 12, "--months", "0", *flags)[0].gpu_count
            grown, took_s, cpu_s = plan(folder, workloads, 0, "--months", "12", *flags)
            counts = [grown.gpu_count, grown.growth[-1].gpu_count, direct]
            met = took_s < 60 and counts[0] >= 1000 and counts[1] == direct
            times = (f"{took_s:.0f} s", f"{cpu_s:.0f} s")
            table.row(case, *(f"{count:,}" for count in counts), *times, "under 60 s, and equal", met=met)
    table.close()


if __name__ == "__main__":
    main()
