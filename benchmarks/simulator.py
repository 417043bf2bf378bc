"""The simulator's speed, and its predictions against a real Triton. Run it on an idle machine.

    python benchmarks/simulator.py [--short] [--only speed|emulated|onnx]

Each server is profiled by `migload profile run` before and after the scored runs. The two profiles are
averaged, against drift in the machine's speed, and nothing from a scored run goes into them.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

from migload.planning.curves import Profile
from migload.planning.simulate import simulate
from migload.run.bench import RunOptions, open_bench
from migload.scenario.files import build_scenario, load_scenario
from migload.studies.profile import run_profile
from migload.studies.profile_sweep import Sweep

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MADE_UP = EXAMPLES / "made-up-profile.csv"
LOADS = (0.3, 0.6, 0.8)
BATCHES = (1, 2, 4, 8)
TOLERANCES = {"p50": 0.10, "p99": 0.20}
TIMES = (
    "latency_ms",
    "latency_std_ms",
    "batch_overhead_ms",
    "request_overhead_ms",
    "transit_ms",
    "throughput",
)


def row(case, target, measured, met):
    print(f"| {case} | {target} | {measured} | {'met' if met else 'MISSED'} |", flush=True)
    return met


def speed(short):
    """From the scenario to its summary: schedules, routing, batching, percentiles and the verdict."""
    profile, example = Profile.load(MADE_UP), load_scenario(EXAMPLES / "fleet.yaml")
    shared = {"slice": "1g", "count": 7, "queue_delay": "2ms", "instances": 2}
    workloads = [{"model": model, "rate": 500, "slo": {"p99": "200ms"}} for model in example.model_names]
    cases = {
        "seven slices": example.scaled(3),
        "shared slices, queue delay, least outstanding": build_scenario(
            {"workloads": workloads, "layouts": {"shared": shared}, "routing": "least-outstanding"}
        ),
    }
    for name, scenario in cases.items():
        # The first simulation loads or compiles the loops.
        simulate(scenario, profile).summary()
        started = time.process_time()
        simulation = simulate(scenario.model_copy(update={"duration": 500 if short else 3000}), profile)
        simulation.summary()
        rate = len(simulation.records) / (time.process_time() - started)
        yield row(f"Speed, {name}", "1 M requests a CPU second", f"{rate / 1e6:.1f} M", rate >= 1e6)


def validate(name, content, emulate, work, short):
    slice_ = content["layouts"]["one"]["slice"]
    options = RunOptions(emulate=emulate, quiet=True)
    scenario = build_scenario(content | {"warmup": 2, "duration": 8 if short else 30}, work)
    sweep = Sweep(slices=(slice_,), batches=BATCHES, instances=(1,), duration_s=1.5 if short else 3)
    before = run_profile(scenario, sweep, work / f"{name}-before", options).rows
    saturation_rps = max(before, key=lambda row: row.batch).throughput
    with open_bench(scenario, None, work, options) as bench:
        runs = [
            bench.measure(scenario.scaled(load * saturation_rps), work / f"{name}-{load}", report=False)
            for load in LOADS
        ]
    after = before if short else run_profile(scenario, sweep, work / f"{name}-after", options).rows
    profile = Profile(map(averaged, before, after))
    for load, run in zip(LOADS, runs, strict=True):
        simulation = simulate(scenario.scaled(load * saturation_rps), profile, emulated=bool(emulate))
        (predicted,), (measured,) = simulation.summary().workloads.values(), run.summary.workloads.values()
        for level, tolerance in TOLERANCES.items():
            ours, real = getattr(predicted.latency_ms, level), getattr(measured.latency_ms, level)
            yield row(
                f"{name}, {load:.0%} of {saturation_rps:.0f}/s, {level.upper()}",
                f"within {tolerance:.0%}",
                f"{ours:.1f} ms predicted, {real:.1f} ms seen ({ours / real - 1:+.1%})",
                abs(ours / real - 1) <= tolerance,
            )


def averaged(one, other):
    means = {key: ((getattr(one, key) or 0) + (getattr(other, key) or 0)) / 2 for key in TIMES}
    return one.model_copy(update=means)


def emulated(work, short):
    content = {
        "workloads": [{"model": "resnet50", "rate": 1}],
        "layouts": {"one": {"slice": "1g.10gb", "max_batch": BATCHES[-1]}},
    }
    return validate("Emulated 1g slice", content, MADE_UP, work, short)


def onnx(work, short):
    content = {
        "models": {"minilm": "minilm"},
        "workloads": [{"model": "minilm", "rate": 1, "length": 16}],
        "layouts": {"one": {"slice": "1cpu", "max_batch": BATCHES[-1]}},
    }
    return validate("MiniLM on one core", content, None, work, short)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--short", action="store_true", help="short runs, to try it")
    parser.add_argument("--only", choices=["speed", "emulated", "onnx"])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="an empty folder to keep the runs in")
    args = parser.parse_args()
    print("| Case | Target | Measured | |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        work = args.keep or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        parts = {
            "speed": speed(args.short),
            "emulated": emulated(work, args.short),
            "onnx": onnx(work, args.short),
        }
        results = [met for name, part in parts.items() if args.only in (None, name) for met in part]
    print(f"\nEmbedded Triton on {os.cpu_count()} {platform.machine()} cores, with no GPU.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
