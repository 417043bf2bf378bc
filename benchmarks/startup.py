"""The time from the command to the first request of the load, and a run's memory, against a release.

    python benchmarks/startup.py CHECKOUT [--rounds 5] [--bin FOLDER]

CHECKOUT is a checkout of the release. It runs with the packages of this environment, or with those of the
one whose commands are in FOLDER. It takes about twelve minutes.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median

from measuring import BIN, CLIENT_CPU, CONFIG, SERVER_CPU, Table, measure

from support.triton import python_model, triton

ROOT = Path(__file__).resolve().parents[1]
# The most of the release's time, and the most MB. Locust's own command has only to beat the release.
TARGETS = {"migload": ("`migload run`", 0.5, 170), "locust": ("`locust --headless`", 1, None)}
# The cores and the seconds of a run. Memory is taken in the longer, which leaves the server its own core.
CORES = {"one core": (f"{CLIENT_CPU}", 20), "two cores": (f"{SERVER_CPU},{CLIENT_CPU}", 2)}

NOTING = """
import time

import numpy as np
import triton_python_backend_utils as pb

ZERO = np.zeros((1, 1), np.float32)
ARRIVALS = open({path!r}, "ab", buffering=0)

class TritonPythonModel:
    def execute(self, requests):
        ARRIVALS.write(b"%f\\n" % time.monotonic() * len(requests))
        return [pb.InferenceResponse([pb.Tensor("OUTPUT", ZERO)]) for _ in requests]
"""


def one_run(checkout, commands, program, cores, seconds, scenario, arrivals):
    """The seconds until the server had the load's first request, and the most memory in MB."""
    arrivals.write_bytes(b"")
    with tempfile.TemporaryDirectory() as out:
        locust = ["-f", checkout / "loadtest/mig_serving.py", "--headless", "--scenario"]
        argv = [commands / program, *(locust if program == "locust" else ["run"]), scenario, "--out", out]
        argv += ["-t", f"{seconds}s"]
        env = {"PYTHONPATH": str(checkout / "loadtest"), "PYTHONDONTWRITEBYTECODE": ""}
        started_s = time.monotonic()
        run = measure(["taskset", "--cpu-list", cores, *argv], env)
        if not (summary := Path(out, "summary.json")).exists():
            sys.exit(f"{program} of {checkout} failed:\n{run.output}")
        result = json.loads(summary.read_text())["workloads"]["small"]
    if result["ok"] < result["scheduled"]:
        sys.exit("Some requests failed, so the first cannot be told. Run this on an idle machine.")
    # Any before these only probed the model.
    return float(arrivals.read_text().split()[-result["ok"]]) - started_s, max(run.memory_mb, default=0)


def in_rounds(versions, rounds, *files):
    """The medians of each case. A first round, which does not count, compiles the sources."""
    figures = defaultdict(list)
    for counts in [False, *[True] * rounds]:
        for program, cores, version in product(TARGETS, CORES, versions):
            start_s, memory_mb = one_run(*versions[version], program, *CORES[cores], *files)
            print(program, cores, version, f"{start_s:.2f} s {memory_mb:.0f} MB", file=sys.stderr, flush=True)
            figures[program, cores, version] += [(start_s, memory_mb)] * counts
    return {case: [median(column) for column in zip(*runs, strict=True)] for case, runs in figures.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bin", type=Path, default=BIN)
    args = parser.parse_args()
    versions = {"now": (ROOT, BIN), "release": (args.checkout.resolve(), args.bin)}
    os.sched_setaffinity(0, [SERVER_CPU])
    with tempfile.TemporaryDirectory() as folder:
        models, scenario, arrivals = (Path(folder, name) for name in ("models", "s.yaml", "arrivals"))
        python_model(models, "small", CONFIG.format(dims=[64]), NOTING.format(path=str(arrivals)))
        with triton(models) as server:
            workload = {"model": "small", "rate": 2000, "slo": {"p99": "1s"}}
            content = {"workloads": [workload], "endpoints": [server.url], "warmup": 0}
            scenario.write_text(json.dumps(content))
            got = in_rounds(versions, args.rounds, scenario, arrivals)
    table = Table("Measure", "Target", "Now", "The release")
    for program, (command, most_share, most_mb) in TARGETS.items():
        for cores in CORES:
            now_s, then_s = (got[program, cores, version][0] for version in versions)
            cells = f"at most {most_share} x", f"{now_s:.2f} s ({now_s / then_s:.2f} x)", f"{then_s:.2f} s"
            table.row(f"To the first request, {command} on {cores}", *cells, met=now_s <= most_share * then_s)
        now_mb, then_mb = (got[program, "one core", version][1] for version in versions)
        cells = f"at most {(most_mb := most_mb or then_mb):.0f} MB", f"{now_mb:.0f} MB", f"{then_mb:.0f} MB"
        table.row(f"Memory at 2,000/s of 256 B, {command}", *cells, met=now_mb <= most_mb)
    table.close()


if __name__ == "__main__":
    main()
