"""The simulator's speed, and its batcher against a real Triton's. Run it on an idle machine.

    python benchmarks/simulator.py [--short] [--only speed|tokens|emulated]

The emulated server is profiled once by `migload profile run`. Between the scored runs, a run at saturation
gauges its speed, and each scored run is simulated from the profile, scaled by the gauges before and after
it. Percentiles are over all rounds, and nothing from a scored run goes into a prediction.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from migload.profiles.curves import Profile
from migload.profiles.rows import ProfileRow
from migload.run.options import RunOptions
from migload.run.testbed import open_testbed
from migload.scenario.files import build_scenario, load_scenario
from migload.simulation.simulate import simulate
from migload.studies.profile.study import Profiling
from migload.studies.profile.sweep import ProfileSweep

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MADE_UP = EXAMPLES / "made-up-profile.csv"
LOADS = (0.3, 0.6, 0.8)
BATCHES = (1, 2, 4, 8)
TOLERANCES = {50: 0.10, 99: 0.20}
ROUNDS = 3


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
        longer = scenario.model_copy(update={"duration": 500 if short else 3000})
        for plays, ranged in (("one play", False), ("three plays for its range", True)):
            started = time.process_time()
            simulation = simulate(longer, profile, ranged=ranged)
            simulation.summary()
            rate = len(simulation.records) / (time.process_time() - started)
            yield row(
                f"Speed, {name}, {plays}", "1 M requests a CPU second", f"{rate / 1e6:.1f} M", rate >= 1e6
            )


def token_speed():
    """From the scenario to its summary, with its ranges, on made-up times. The least of three tries."""
    point = {"model": "chat", "gpu_type": "a100-80gb", "slice": "1g", "batch": 64, "origin": "made-up"}
    engine = {"engine": "vllm", "max_batch_tokens": 2048, "kv_tokens": 200_000}
    times = {"step_ms": 8, "prefill_ms": 0.03, "decode_ms": 0.05, "context_ms": 3e-5, "fit_error": 0.05}
    profile = Profile([ProfileRow(**point, **engine, **times)])
    chat = {"model": "chat", "slo": {"ttft": {"p99": "1s"}, "tpot": {"p99": "50ms"}}}
    chat["prompt_tokens"] = {"lognormal": {"median": 600, "sigma": 0.8, "max": 4000}}
    chat["output_tokens"] = {"lognormal": {"median": 150, "sigma": 0.7, "max": 1000}}
    sessions = {"rate": 2.5, "turns": 4, "think": "10s", "shared_prefix": 100}

    def took_s(workload, times):
        layout = {"slices": "1g", "count": times}
        content = {"duration": 3600, "workloads": [chat | workload], "layouts": {"one": layout}}
        scenario, started = build_scenario(content).scaled(times), time.process_time()
        simulate(scenario, profile).summary()
        return time.process_time() - started

    for name, workload in {"requests": {"rate": 10}, "sessions of four turns": sessions}.items():
        hour_s, tenfold_s = (min(took_s(workload, times) for _ in range(3)) for times in (1, 10))
        yield row(f"Tokens, {name}: an hour of 10 requests a second", "1 s", f"{hour_s:.2f} s", hour_s < 1)
        ratio = tenfold_s / hour_s
        yield row(f"Tokens, {name}: ten times the traffic", "10 times", f"{ratio:.1f} times", ratio <= 10)


def validate(name, content, emulate, work, short):
    options = RunOptions(emulate=emulate, quiet=True)
    scenario = build_scenario(content | {"warmup": 1, "duration": 7}, work)
    sweep = ProfileSweep(
        slices=(content["layouts"]["one"]["slice"],), batches=BATCHES, instances=(1,), duration_s=3, rounds=1
    )
    rows = Profiling(scenario, sweep, work / f"{name}-profile", options).run().rows
    profiled_rps = max(rows, key=lambda row: row.batch).throughput
    predicted, seen = ({load: [] for load in LOADS} for _ in range(2))
    with open_testbed(scenario, None, work, options) as testbed:
        gauges = [saturation_rps(testbed, scenario, work / f"{name}-gauge")]
        for seed, load in enumerate(LOADS * (1 if short else ROUNDS)):
            scored = scenario.scaled(load * gauges[-1]).model_copy(update={"seed": seed})
            run = testbed.measure(scored, work / f"{name}-{seed}")
            gauges.append(saturation_rps(testbed, scenario, work / f"{name}-gauge-{seed}"))
            profile = Profile(slowed(row, profiled_rps / np.mean(gauges[-2:])) for row in rows)
            predicted[load].append(latencies_ms(simulate(scored, profile, emulated=bool(emulate)).records))
            seen[load].append(latencies_ms(run.records()))
    for load in LOADS:
        for percentile, tolerance in TOLERANCES.items():
            ours, real = (np.percentile(np.concatenate(ms[load]), percentile) for ms in (predicted, seen))
            yield row(
                f"{name}, {load:.0%} of {min(gauges):.0f}-{max(gauges):.0f}/s, P{percentile}",
                f"within {tolerance:.0%}",
                f"{ours:.1f} ms predicted, {real:.1f} ms seen ({ours / real - 1:+.1%})",
                abs(ours / real - 1) <= tolerance,
            )


def saturation_rps(testbed, scenario, folder):
    """From the gaps between full batches, in a closed loop that keeps the server fed."""
    batch = BATCHES[-1]
    loop = scenario.workloads[0].model_copy(update={"rate": None, "concurrency": 2 * batch})
    gauge = scenario.model_copy(update={"workloads": (loop,), "warmup": 0.2, "duration": 2})
    ends_ns = np.sort(testbed.measure(gauge, folder).records().done_ns)[::batch][3:-2]
    return float(batch * 1e9 / np.diff(ends_ns).mean())


def slowed(row, factor):
    return row.model_copy(
        update={key: getattr(row, key) * factor for key in ("latency_ms", "latency_std_ms")}
    )


def latencies_ms(records):
    return records.between(1, 8).values_ns() / 1e6


def emulated(work, short):
    content = {
        "workloads": [{"model": "resnet50", "rate": 1}],
        "layouts": {"one": {"slice": "1g.10gb", "max_batch": BATCHES[-1]}},
    }
    return validate("Emulated 1g slice", content, MADE_UP, work, short)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--short", action="store_true", help="short runs, to try it")
    parser.add_argument("--only", choices=["speed", "tokens", "emulated"])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="an empty folder to keep the runs in")
    args = parser.parse_args()
    print("| Case | Target | Measured | |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        work = args.keep or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        parts = {
            "speed": speed(args.short),
            "tokens": token_speed(),
            "emulated": emulated(work, args.short),
        }
        results = [met for name, part in parts.items() if args.only in (None, name) for met in part]
    print(f"\nEmbedded Triton on {os.cpu_count()} {platform.machine()} cores, with no GPU.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
