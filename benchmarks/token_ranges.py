"""Fits of random made-up token servers, against loads that they were not fitted on.

    python benchmarks/token_ranges.py [--engines 24] [--seed 0]

Every other engine has only the plain terms. Each is fitted on Poisson runs of one mix of lengths, and then
predicts that mix, and mixes with prompts or answers four times as long or as short, at 40% load.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from migload.common.errors import BadInput
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.fit import fit_row
from migload.simulation.tokens.playing import play

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.made_up_engines import columns, poisson, prediction_errors, ranges_hold, seen

LIMITS = EngineLimits("vllm", 64, 2048, 400_000)
FITTED_LOADS = {"one run": (0.6,), "light and heavy": (0.15, 0.8), "overloaded": (3,)}
OTHER_LENGTHS = ((1, 1), (4, 4), (4, 0.25), (0.25, 4), (0.25, 0.25))


def engine(rng, *, plain):
    step_ms = rng.uniform(4, 25)
    prefill, decode, context = step_ms * np.exp(
        rng.uniform(*np.log([(3e-3, 1e-3, 2e-6), (0.02, 0.03, 3e-5)]))
    )
    times = StepTimes(step_ms, 0, prefill, decode, context, transit_ms=rng.uniform(0, 8))
    if plain:
        return times._replace(decode_discount=1)
    free, attention = rng.uniform(0.2, 1) * step_ms / prefill, rng.uniform(0, 1e-4) * prefill
    return times._replace(prefill_step_ms=rng.uniform(0, 2), attention_ms=attention, free_tokens=free)


def at_load(times, share, count, lengths, seed):
    lengths = [round(tokens) for tokens in lengths]
    peak_rps = 600 / play(LIMITS, times, poisson(600, 1e6, *lengths)).done_s.max()
    return poisson(count, share * peak_rps, *lengths, seed=seed)


def trial(seed, loads):
    """The errors at P50 and whether the ranges held, or None if the fit refused."""
    rng = np.random.default_rng(seed)
    times, lengths = engine(rng, plain=seed % 2), rng.uniform((200, 40), (800, 160))
    runs = [at_load(times, share, 300 // len(loads), lengths, seed) for share in loads]
    try:
        row = fit_row([seen(run, LIMITS, times) for run in runs], columns(LIMITS) | {"steps_ahead": 0})
    except BadInput:
        return None
    others = [at_load(times, 0.4, 1000, lengths * scale, seed + 1) for scale in OTHER_LENGTHS]
    errors = [p50 for asked in others for p50, _ in prediction_errors(row, asked, LIMITS, times).values()]
    return np.abs(errors), [ranges_hold(row, asked, LIMITS, times) for asked in others], row.fit_error


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engines", type=int, default=24, help="For each kind of fitted load.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Fitted on | Refused | Median doubt | P50s within 10% | Worst P50 | Ranges that held |")
    for name, loads in FITTED_LOADS.items():
        fits = [fit for at in range(options.engines) if (fit := trial(options.seed + at, loads))]
        errors, held, doubts = map(np.array, zip(*fits, strict=True)) if fits else np.full((3, 1), np.nan)
        shares = (np.median(doubts), np.mean(errors < 0.1), errors.max(), held.mean())
        print(f"| {name} | {options.engines - len(fits)} |", *(f"{s:.1%} |" for s in shares), flush=True)


if __name__ == "__main__":
    main()
