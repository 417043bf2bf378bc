"""migload against perf_analyzer and plain Locust, in turns on one core, with the server on another.

    python benchmarks/generator.py PERF_ANALYZER [PART ...] [--rounds 5] [--release CHECKOUT]

PERF_ANALYZER is the path of NVIDIA's command. The parts are small, overload, image, tls, rate, stall, report
and truth. Together they take about 45 minutes. `tls` needs Debian's nginx, and `truth` a release's checkout.
"""

import argparse
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from measuring import BIN, Table, measure, tls_ingress, trivial_triton

from migload import open_run
from migload.load.outcomes import NEVER, OPTIONAL
from migload.load.protocols.grpc.client import TritonClient
from migload.results.folder import begin_run
from migload.results.manifest import EndpointInfo, Manifest
from migload.results.records import ROW
from migload.results.storage import append_batch
from migload.scenario.files import build_scenario, scenario_content
from support.queue_server import queue_server

HERE = Path(__file__).parent
SHORT_S, LONG_S = 2, 20
HOLD_S = 3
PLAIN_USERS = 50
DELAY_MS = 5


def migload(url, model, rate, seconds, arrivals="poisson", ca=None, during=None, checkout=HERE.parent):
    with tempfile.TemporaryDirectory() as folder:
        workload = {"model": model, "rate": rate, "arrivals": arrivals, "slo": {"p99": "1s"}}
        scenario = {"workloads": [workload], "endpoints": [url], "duration": seconds, "warmup": 0}
        scenario |= {"tls": {"ca": ca}} if ca else {}
        Path(folder, "s.yaml").write_text(json.dumps(scenario))
        command = [BIN / "migload", "run", f"{folder}/s.yaml", "--out", f"{folder}/out"]
        run = measure(command, {"PYTHONPATH": str(checkout / "loadtest")}, during)
        run.records = open_run(Path(folder, "out")).records()
        summary = json.loads(Path(folder, "out", "summary.json").read_text())
    result = summary["workloads"][model]
    run.p50_ms, run.lag_ms = result["latency_ms"]["p50"], summary["generator"]["send_lag_ms"]
    return run


def perf_analyzer(url, model, rate, seconds, arrivals="poisson", ca=None):
    """It measures three windows, each 1.2 times the interval, and accepts them however they differ."""
    flags = {
        "--request-rate-range": round(rate),
        "--request-distribution": arrivals,
        "--measurement-interval": round(seconds / 3.6 * 1000),
        "--max-trials": 3,
        "--stability-percentage": 999,
    }
    command = [ARGS.perf_analyzer, "-m", model, "-u", url, "-i", "grpc", "--async", *chain(*flags.items())]
    command += ["--ssl-grpc-use-ssl", "--ssl-grpc-root-certifications-file", ca] if ca else []
    run = measure(command, limit_s=seconds * 5 + 30)
    if not (p50 := re.search(r"p50 latency: (\d+) usec", run.output)):
        sys.exit(f"perf_analyzer failed:\n{run.output}")
    run.p50_ms = int(p50[1]) / 1000
    return run


def plain_locust(url, model, rate, seconds, arrivals=None, ca=None):
    """It gets a second more, since its timer includes its start."""
    flags = [
        "--headless",
        "--only-summary",
        "-H",
        url,
        "-u",
        PLAIN_USERS,
        "-r",
        PLAIN_USERS,
        "-t",
        f"{seconds + 1}s",
    ]
    env = {"MODEL": model, "RATE": str(rate), "USERS": str(PLAIN_USERS)}
    return measure([BIN / "locust", "-f", HERE / "plain_locust.py", *flags], env)


def bare_loop_us(url, model, rate):
    return float(measure([sys.executable, HERE / "bare_loop.py", url, model, rate, 5]).output)


def in_rounds(one_round):
    """The median of each figure that a round yields."""
    figures = defaultdict(list)
    for _ in range(ARGS.rounds):
        for name, value in one_round():
            figures[name].append(value)
            print(name, f"{value:.4g}", file=sys.stderr, flush=True)
    return {name: median(values) for name, values in figures.items()}


def cost(table, server, name, most, model, rate, tools=(migload, perf_analyzer), url=None, ca=None):
    """Add the row for CPU per request. It gives the medians of that and of the runs' other figures."""

    def answered():
        with closing(TritonClient(server.url)) as client:
            return client.statistics()[model]["succeeded"]

    def counted(tool, seconds):
        before = answered()
        return tool(url or server.url, model, rate, seconds, ca=ca), answered() - before

    def one_round():
        for tool in tools:
            (short, few), (long, many) = counted(tool, SHORT_S), counted(tool, LONG_S)
            yield tool.__name__, (long.cpu_s - short.cpu_s) / (many - few) * 1e6
            if tool is not plain_locust:
                yield (tool.__name__, "p50"), long.p50_ms
            if tool is migload:
                yield from (("lag " + key, long.lag_ms[key]) for key in ("p50", "p99"))
                yield from (("short MB", max(short.memory_mb)), ("long MB", max(long.memory_mb)))
        if not ca:
            yield "floor", bare_loop_us(server.url, model, rate)

    got = in_rounds(one_round)
    ours, theirs = got["migload"], got["perf_analyzer"]
    plain = f"{got['plain_locust']:.0f} µs" if plain_locust in tools else ""
    floor = f", over a floor of {got['floor']:.0f}" if "floor" in got else ""
    cells = f"{ours:.0f} µs ({ours / theirs:.2f} x){floor}", f"{theirs:.0f} µs", plain
    table.row(f"CPU per request, {name}", f"at most {most} x", *cells, met=ours <= most * theirs)
    return got


def small(table, server):
    got = cost(table, server, "256 B at 2,000/s", 0.6, "small", 2000, (migload, perf_analyzer, plain_locust))
    lag = got["lag p50"], got["lag p99"]
    cells = "under 0.1 and 1 ms", "{:.3f} and {:.2f} ms".format(*lag), "", ""
    table.row("Send lag at 2,000/s, median and P99", *cells, met=lag[0] < 0.1 and lag[1] < 1)
    ours, theirs = got["migload", "p50"], got["perf_analyzer", "p50"]
    cells = "at most 0.15 ms above", f"{ours:.3f} ms", f"{theirs:.3f} ms", ""
    table.row("P50 of a trivial model at 2,000/s", *cells, met=ours <= theirs + 0.15)


def overload(table, server):
    """A slow core saturates Triton below this rate. The CPU then counts for each request answered."""
    got = cost(table, server, "256 B at 8,000/s offered", 0.8, "small", 8000)
    short, long = got["short MB"], got["long MB"]
    cells = "under 10% more", f"{short:.0f} and {long:.0f} MB", "", ""
    table.row(f"Memory at 8,000/s, for {SHORT_S} s and {LONG_S} s", *cells, met=long < 1.1 * short)


def image(table, server):
    cost(table, server, "602 KB at 300/s", 0.2, "image", 300)


def tls(table, server):
    with tls_ingress(server.url) as (url, ca):
        cost(table, server, "256 B at 2,000/s through TLS", 1.0, "small", 2000, url=url, ca=ca)


@contextmanager
def sink():
    command = [sys.executable, HERE / "sink.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.url = f"127.0.0.1:{int(process.stdout.readline())}"
        yield process


def rate(table, server):
    def delivered(tool, offered):
        """The rate that the sink counted once the tool was in its stride, and how busy the sink was."""
        before = sum(psutil.Process(target.pid).cpu_times()[:2])
        tool(target.url, "small", offered, HOLD_S, "constant")
        print(file=target.stdin, flush=True)
        tenths = json.loads(target.stdout.readline())
        start = next(index for index, count in enumerate(tenths) if count > 10) + 5
        busy = (sum(psutil.Process(target.pid).cpu_times()[:2]) - before) / (len(tenths[start - 5 :]) / 10)
        return sum(tenths[start : start + 20]) / 2, busy

    def highest(tool, offered):
        """Stride up or down until one rate holds and one does not, then bisect to within 6%."""
        held, failed = (0, None), math.inf
        while failed > 1.06 * held[0]:
            got, busy = delivered(tool, offered)
            held, failed = ((offered, busy), failed) if got >= 0.99 * offered else (held, offered)
            if held[0] and failed < math.inf:
                offered = round(math.sqrt(held[0] * failed))
            else:
                offered = round(offered * 1.5 if held[0] else offered / 1.5)
        return held

    def one_round():
        for tool, first in ((migload, 40_000), (perf_analyzer, 5000), (plain_locust, 1800)):
            yield from zip((tool.__name__, (tool.__name__, "sink")), highest(tool, first), strict=True)

    with sink() as target:
        got = in_rounds(one_round)
    names = ("migload", "perf_analyzer", "plain_locust")
    cells = [f"{got[name]:,.0f}/s (sink {got[name, 'sink']:.0%} busy)" for name in names]
    met = got["migload"] >= max(got["perf_analyzer"], 4 * got["plain_locust"])
    table.row("Highest rate held on one core", "perf_analyzer's, and 4 x plain Locust's", *cells, met=met)


def stall(table, server):
    def freeze(second):
        if second in (2, 16):
            os.kill(server.pid, signal.SIGSTOP if second == 2 else signal.SIGCONT)

    def one_round():
        try:
            memory_mb = migload(server.url, "image", 300, 17, during=freeze).memory_mb
        finally:
            os.kill(server.pid, signal.SIGCONT)
        yield from (("before", memory_mb[1]), ("stalled", max(memory_mb)))

    got = in_rounds(one_round)
    cells = "bounded: under 10% more", f"{got['before']:.0f} and {got['stalled']:.0f} MB", "", ""
    table.row(
        "Memory, 602 KB at 300/s, before and in a 14 s stall",
        *cells,
        met=got["stalled"] < 1.1 * got["before"],
    )


def truth(table, server):
    """Each figure is in microseconds, and less is truer."""
    versions = {"now": HERE.parent, "release": ARGS.release}

    def one_round():
        for version, checkout in versions.items():
            lag_ms = migload(server.url, "small", 2000, 5, checkout=checkout).lag_ms
            records = migload(delayed.url, "m", 300, 5, checkout=checkout).records
            beyond_us = (records.done_ns - records.sent_ns) / 1e3 - DELAY_MS * 1e3
            assert records.ok.all() and beyond_us.min() > 0
            for at in (50, 99):
                yield (f"Send lag at 2,000/s, P{at}", version), lag_ms[f"p{at}"] * 1e3
                name = f"Latency beyond a server's known delay of {DELAY_MS} ms, P{at}"
                yield (name, version), np.percentile(beyond_us, at)

    if not ARGS.release:
        sys.exit("Give --release for the part `truth`.")
    with queue_server(DELAY_MS / 1000, workers=0) as delayed:
        got = in_rounds(one_round)
    for name in sorted({name for name, _ in got}):
        now, then = (got[name, version] for version in versions)
        table.row(name, f"at most the release's {then:.0f} µs", f"{now:.0f} µs", "", "", met=now <= then)


def write_log(folder, count):
    """A made-up run of two workloads on seven servers, as the supervisor would have logged it."""
    workloads = [{"model": name, "rate": 2500, "slo": {"p50": "20ms", "p99": "50ms"}} for name in "ab"]
    endpoints = [EndpointInfo(name=f"server-{number}", models=["a", "b"]) for number in range(7)]
    scenario = scenario_content(build_scenario({"workloads": workloads}))
    begin_run(
        folder, Manifest(scenario=scenario, endpoints=endpoints, duration_s=count / 5000, complete=True)
    )
    rng, size = np.random.default_rng(1), 1250
    for start in range(0, count, size):
        rows = np.zeros(size, ROW)
        rows["workload"], rows["endpoint"] = rng.integers(0, 2, size), rng.integers(0, 7, size)
        rows["scheduled_ns"] = (start + rng.random(size) * size) * 200_000
        rows["late_ns"] = rng.exponential(50_000, size)
        rows["sent_ns"] = rows["scheduled_ns"] + rows["late_ns"]
        rows["done_ns"] = rows["sent_ns"] + rng.lognormal(16, 0.5, size)
        rows[list(OPTIONAL)] = NEVER
        append_batch(folder, rows.tobytes(), [""])


def report(table, server):
    def one_round():
        with tempfile.TemporaryDirectory() as folder:
            write_log(Path(folder), 10_000_000)
            started = time.monotonic()
            process = subprocess.Popen([BIN / "migload", "report", folder], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0 and Path(folder, "report.html").exists()
            yield from (("s", time.monotonic() - started), ("GB", usage.ru_maxrss * 1024 / 1e9))

    got = in_rounds(one_round)
    cells = "under 30 s and 2 GB", f"{got['s']:.1f} s and {got['GB']:.2f} GB", "", ""
    table.row("Summary and report of 10 million made-up records", *cells, met=got["s"] < 30 and got["GB"] < 2)


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (small, overload, image, tls, rate, stall, report, truth)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("perf_analyzer")
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--release", type=Path)
    ARGS = parser.parse_args()
    results = Table("Measure", "Target", "migload", "perf_analyzer", "Plain Locust")
    with trivial_triton() as triton:
        for name in ARGS.parts:
            PARTS[name](results, triton)
    results.close()
