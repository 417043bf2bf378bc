"""A profile's predictions and their 95% ranges, against live runs of llama.cpp's server on one core.

    python benchmarks/token_predictions.py DIR

It profiles a Llama of random weights with `migload profile run`, and only then runs three loads that the
profile never saw. The runs of one load are identical, and each has a new server. All are kept in DIR, so the
same command continues an unfinished benchmark, or judges a finished one with today's simulator.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from measuring import Table
from predictions import close_totals, range_totals

from migload.profiles.curves import Profile
from migload.results.folder import open_run
from migload.run.options import RunOptions
from migload.run.single import run_scenario
from migload.scenario.files import build_scenario
from migload.simulation.kinds import server_model
from migload.simulation.simulate import simulate
from migload.studies.profile.study import Profiling
from migload.studies.profile.sweep import ProfileSweep
from support.llama import llama_command, write_model

MAX_BATCH = 4
REPEATS = 4
PROFILED = {"prompt_tokens": {"uniform": [80, 700]}, "output_tokens": {"uniform": [8, 32]}}
# Each with its share of the most that the profile says the server can take.
LOADS = {
    "chat": (0.6, {"prompt_tokens": {"uniform": [80, 160]}, "output_tokens": {"uniform": [16, 48]}}),
    "documents": (0.5, {"prompt_tokens": {"uniform": [300, 600]}, "output_tokens": {"uniform": [4, 12]}}),
    "conversations": (0.4, {"prompt_tokens": 100, "output_tokens": 16, "turns": 4, "think": "500ms"}),
}
METRICS = {"ttft_ms": "first token", "tpot_ms": "time a token", "latency_ms": "latency"}
TARGETS = {"p50": 0.1, "p99": 0.2}
QUIET = RunOptions(quiet=True)


def scenario_of(folder, keys):
    server = {"command": llama_command("model.gguf", "-c", 1024 * MAX_BATCH), "max_batch": MAX_BATCH}
    content = {"models": {"llama": server}, "workloads": [{"model": "llama", "rate": 1} | keys]}
    return build_scenario(content | {"layouts": {"one": "1cpu"}, "warmup": 2, "duration": 13}, folder)


def measure(folder):
    """Take what is missing."""
    write_model(folder / "model.gguf", width=512, layers=3)
    sweep, out = ProfileSweep(batches=[MAX_BATCH]), folder / "profile"
    Profiling(scenario_of(folder, PROFILED), sweep, out, QUIET, resume=out.exists()).run()
    profile = Profile.load(out / "profile.csv")
    for repeat in range(REPEATS):
        for name, (share, keys) in LOADS.items():
            if not ((out := folder / f"run-{name}-{repeat}") / "summary.json").exists():
                shutil.rmtree(out, ignore_errors=True)
                scenario = scenario_of(folder, keys)
                model = server_model(scenario, profile, profile.sites[0], scenario.workloads)
                most = next(model.settings(np.inf, None, margin=False)).ceiling_rps([1])
                run_scenario(scenario.scaled(round(share * most, 2)), out=out, options=QUIET)
    return profile


def judge(folder, profile):
    table = Table("Case", "Predicted, ms", "95% range, ms", "Live runs, ms", "Error of their median", "Held")
    held, floors = {level: [] for level in TARGETS}, []
    for name in LOADS:
        runs = [open_run(path) for path in sorted(folder.glob(f"run-{name}-*"))]
        results = [run.summary.workloads["llama"] for run in runs]
        # A live run may prolong its warm-up, and its prediction has to cover the same requests.
        alike = [run.scenario.model_copy(update={"warmup": run.summary.warmup_s}) for run in runs]
        simulated = [simulate(scenario, profile) for scenario in alike]
        predictions = [each.summary().workloads["llama"] for each in simulated]
        ranges = [each.manifest.predicted_ranges["llama"] for each in simulated]
        for metric, words in METRICS.items():
            for level, target in TARGETS.items():
                seen, ours = (
                    np.array([getattr(getattr(r, metric), level) for r in own])
                    for own in (results, predictions)
                )
                low, high = np.array([getattr(each, metric)[level] for each in ranges]).T
                held[level].extend(inside := (low <= seen) & (seen <= high))
                floors.extend([] if level != "p50" else np.median(seen) / seen - 1)
                error = np.median(ours / seen - 1)
                table.row(
                    f"{name}, {runs[0].scenario.workloads[0].rate:g}/s, {words}, {level.upper()}",
                    f"{np.median(ours):.1f}",
                    f"{np.median(low):.1f} to {np.median(high):.1f}",
                    f"{seen.min():.1f} to {seen.max():.1f}, median {np.median(seen):.1f}",
                    f"{error:+.0%}, at most {target:.0%}",
                    f"{inside.sum()} of {len(seen)}",
                    met=abs(error) <= target,
                )
    close_totals(range_totals(table, held), floors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    judge(folder, measure(folder))


if __name__ == "__main__":
    main()
