"""The simulator's predictions and their 95% ranges, against live runs of MiniLM on one core.

    python benchmarks/predictions.py DIR [--seconds 150]

It profiles the model with `migload profile run`, and only then makes the runs that judge the predictions.
Those of one load are identical, down to the arrival times, and each has a new server. All runs are kept in
DIR, so the same command continues an unfinished benchmark, or judges a finished one with today's simulator.
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from measuring import Table

from migload.profiles.curves import Profile
from migload.profiles.rows import read_profile
from migload.results.folder import open_run
from migload.run.options import RunOptions
from migload.run.single import run_scenario
from migload.scenario.files import build_scenario
from migload.simulation.simulate import simulate
from migload.studies.profile.study import Profiling
from migload.studies.profile.sweep import ProfileSweep

LOADS = (0.3, 0.6, 0.8)
BATCHES = (1, 2, 4, 8)
ROUNDS = 5
REPEATS = 7
CONTENT = {
    "models": {"minilm": "minilm"},
    "workloads": [{"model": "minilm", "rate": 1, "length": 16}],
    "layouts": {"one": {"slice": "1cpu", "max_batch": BATCHES[-1]}},
    "warmup": 1,
    "duration": 10,
}
QUIET = RunOptions(quiet=True)


def measure(folder):
    """Take what is missing, and yield after each round and run."""
    scenario, profile = build_scenario(CONTENT, folder), folder / "profile" / "profile.csv"
    done = min(row.rounds or 0 for row in read_profile(profile)) if profile.exists() else 0
    for rounds in range(done + 1, ROUNDS + 1):
        sweep = ProfileSweep(batches=BATCHES, duration_s=1.5, rounds=rounds)
        Profiling(scenario, sweep, profile.parent, QUIET, resume=True).run()
        yield
    full_rps = max(row.throughput for row in read_profile(profile))
    for repeat in range(REPEATS):
        for load in LOADS:
            if not ((out := folder / f"run-{load}-{repeat}") / "summary.json").exists():
                shutil.rmtree(out, ignore_errors=True)
                run_scenario(scenario.scaled(round(load * full_rps)), out=out, options=QUIET)
                yield


def range_totals(table, held):
    """The table that follows `table`. `held` says, by percentile, whether each live run was in its range."""
    print()
    totals = Table("Over all runs", "Target", "Measured")
    totals.missed = table.missed
    for level, inside in held.items():
        share = f"{np.mean(inside):.0%}, {sum(inside)} of {len(inside)}"
        totals.row(
            f"The {level.upper()} is in its range", "95%", share, met=round(np.mean(inside), 2) >= 0.95
        )
    return totals


def close_totals(totals, floors):
    print(f"\nThe live runs' own median would have had a median error of {np.median(np.abs(floors)):.1%}.")
    totals.close()


def judge(folder):
    profile = Profile.load(folder / "profile" / "profile.csv")
    table = Table(
        "Case", "Predicted, ms", "95% range, ms", "Live runs, ms", "Held", "Width / spread, at most 2"
    )
    held, errors, floors = {"p50": [], "p99": []}, [], []
    for load in LOADS:
        runs = [open_run(path) for path in sorted(folder.glob(f"run-{load}-*"))]
        predicted = simulate(runs[0].scenario, profile).summary().workloads["minilm"]
        for level, inside in held.items():
            seen = np.array([getattr(run.summary.workloads["minilm"].latency_ms, level) for run in runs])
            ours, (low, high) = getattr(predicted.latency_ms, level), predicted.latency_range_ms[level]
            inside.extend(own := (low <= seen) & (seen <= high))
            if level == "p50":
                errors.extend(ours / seen - 1)
                floors.extend(np.median(seen) / seen - 1)
            table.row(
                f"{load:.0%} load, {runs[0].scenario.workloads[0].rate:g}/s, {level.upper()}",
                f"{ours:.1f}",
                f"{low:.1f} to {high:.1f}",
                f"{seen.min():.1f} to {seen.max():.1f}, median {np.median(seen):.1f}",
                f"{own.sum()} of {len(seen)}",
                f"{(high - low) / np.ptp(seen):.2f}",
                met=high - low <= 2 * np.ptp(seen),
            )
    totals = range_totals(table, held)
    error = np.median(np.abs(errors))
    totals.row(
        "Median error at P50", "10%", f"{error:.1%}, or {np.median(errors):+.1%} with signs", met=error <= 0.1
    )
    close_totals(totals, floors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--seconds", type=float, default=np.inf, help="start nothing new after this long")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + args.seconds
    for _ in measure(args.folder.resolve()):
        if time.monotonic() > deadline:
            sys.exit("Time is up. Run the same command again to continue.")
    judge(args.folder)


if __name__ == "__main__":
    main()
