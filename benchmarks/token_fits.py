"""Profiles of token servers against real vLLM runs, through `profile import` and `simulate`.

    python benchmarks/token_fits.py [--only runs|sweeps]

`runs` fits each of four published runs, whole and by its first half, and predicts it from its arrivals and
lengths. `sweeps` has only averages and percentiles to go by, so its fit is not that of `profile import`: the
same step times are fitted to the medians of every other stage, and all stages are then predicted.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from migload.profiles.requests import token_times_s
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.playing import TokenRequests, play

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.vllm_runs import METRICS, RUNS, VllmRun  # noqa: E402

DATA = ROOT.parent / "shared" / "data"
# The sweeps name no settings. These are GuideLLM's most requests, and vLLM's own for this model on an H100.
SWEEP_LIMITS = EngineLimits("vllm", 512, 8192, 420_000)
SWEEP_GUESS = StepTimes(6, 1, 0.025, 0.02, 4e-5, 1e-6, transit_ms=8, transit_token_ms=0.002, free_tokens=150)
BANDS = {"under 50%": (0, 0.5), "50 to 75%": (0.5, 0.75), "75 to 90%": (0.75, 0.9), "over 90%": (0.9, 2)}


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def heading(*first):
    row(*first, *(f"{metric} P50 / P99" for metric in METRICS))


def runs(data):
    heading("Run", "Fitted on", "Judged on")
    for name in RUNS:
        for half in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                errors = VllmRun(data, name).errors(Path(folder), half=half)
            parts = ("first half", "second half") if half else ("all", "all")
            row(Path(name).name, *parts, *(f"{p50:+.1%} / {p99:+.1%}" for p50, p99 in errors.values()))


def stage_errors(stage, times):
    """By metric, at P50 and P99. Requests are evenly paced, and only those that end in the stage count."""
    rng, duration_s = np.random.default_rng(0), float(stage["duration_s"])
    kind, _, rate = stage["stage"].partition("@")
    count = round(float(rate) * duration_s) if rate else int(stage["requests"])
    prompts, outputs = (
        rng.integers(int(stage[name]) // 2, int(stage[name]) * 3 // 2 + 1, count)
        for name in ("nominal_prompt", "nominal_output")
    )
    at_s = np.arange(count) / float(rate) if rate else np.zeros(count)
    follows = (np.arange(count) > 0) & (kind == "synchronous")
    answers = play(SWEEP_LIMITS, times, TokenRequests(at_s, prompts, outputs, follows=follows, most_cached=0))
    played = token_times_s(answers.at_s, answers.first_s, answers.done_s, outputs)
    ended = answers.done_s <= max(duration_s, answers.done_s[0])
    ours = 1000 * np.array([np.percentile(played[metric][ended], (50, 99)) for metric in METRICS])
    theirs = [[float(stage[f"{m.replace('tpot', 'itl')}_p{p}_ms"]) for p in (50, 99)] for m in METRICS]
    return ours / theirs - 1


def sweeps(data):
    with (data / "llm-inferno" / "llama8b-sweeps.csv").open() as file:
        stages = list(csv.DictReader(file))
    shapes = [stages[at : at + 10] for at in range(0, len(stages), 10)]
    # The second stage of each shape sends all at once, and its rate is the peak.
    fitted = [stage for own in shapes for stage in own[::2]]

    def residuals(logarithms):
        times = StepTimes(*np.exp(logarithms - 1) * SWEEP_GUESS)
        return np.log1p([stage_errors(stage, times)[:2, 0] for stage in fitted]).ravel()

    found = least_squares(residuals, np.ones(len(SWEEP_GUESS)), diff_step=0.05, loss="soft_l1", f_scale=0.05)
    times = StepTimes(*np.exp(found.x - 1) * SWEEP_GUESS)
    loads, errors = [], []
    for own in shapes:
        for stage in own[3::2]:
            loads.append(float(stage["stage"].partition("@")[2]) / float(own[1]["achieved_rps"]))
            errors.append(stage_errors(stage, times))
    heading("Share of the peak rate", "Stages not fitted on")
    for band, (low, high) in BANDS.items():
        if own := [error for load, error in zip(loads, errors, strict=True) if low <= load < high]:
            row(band, str(len(own)), *(f"{p50:+.0%} / {p99:+.0%}" for p50, p99 in np.median(own, axis=0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=("runs", "sweeps"))
    parser.add_argument("--data", type=Path, default=DATA, help="Holds blis, llmservingsim and llm-inferno.")
    options = parser.parse_args()
    if not options.data.is_dir():
        sys.exit(f"{options.data} is absent. Give the folder of the published runs as --data.")
    for part in (runs, sweeps):
        if options.only in (None, part.__name__):
            part(options.data.resolve())
            print()


if __name__ == "__main__":
    main()
