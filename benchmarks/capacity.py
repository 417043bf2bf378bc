"""The capacity search and the verdicts' confidence, against queues whose truth is known.

    python benchmarks/capacity.py [live] [search] [ranges] [gate] [others] [turns] [confidence] [--short]

`live` runs `migload capacity` on a server that is one queue with a fixed service time, for 130 s.
The others need no clock. `ranges`, `gate` and `others` share their searches, which take several minutes.
`--short` only shows that the benchmark runs, and is too small to judge by.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from migload.studies.capacity.search import Limits, OngoingSearch, conclude
from migload.studies.compare.ranking import pooled_capacity
from migload.studies.compare.turns import share_after, there_and_back
from migload.studies.diff.capacities import capacity_change
from migload.studies.observe import shortest_s

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import queues
from support.commands import finish, start
from support.queue_server import queue_server

TRUTH = 4_000_000
BOUND_S = 0.06
LIVE_S = 130
# What a live search of that length has for its trials, and what each costs besides its load.
SEARCH_S, OVERHEAD_S = 125, 0.4
# The same under the default --max-time.
DEFAULT_SEARCH_S = 175
SPEEDS = {"steady speed": 0.0, "drifting speed": queues.DRIFT}
ROUNDS = 5
# The constants of the search and the gate were chosen on queues with lower seeds.
FRESH = 20_000
# A layout's time in a comparison, what a change of layout takes, and how much the host slows in a minute.
COMPARE_S, CHANGE_S, SLOWING = 120, 8, 0.05


def long_run_capacity(bound_s):
    """The rate at which a long simulation of the fixed-service queue has `bound_s` as its P99."""
    low, high = 0.05, 0.98
    for _ in range(10):
        middle = (low + high) / 2
        latency_s = queues.serve(np.random.default_rng(0), "fixed", middle, TRUTH)[1]
        low, high = (middle, high) if np.quantile(latency_s, 0.99) <= bound_s else (low, middle)
    return (low + high) / 2 / queues.SERVICE_S


def live(short):
    truth = long_run_capacity(BOUND_S)
    with queue_server(delay_s=queues.SERVICE_S) as server, tempfile.TemporaryDirectory() as folder:
        workload = {"model": "m", "rate": 20, "slo": {"p99": f"{BOUND_S}s"}}
        scenario = Path(folder, "queue.yaml")
        scenario.write_text(json.dumps({"workloads": [workload], "endpoints": [server.url]}))
        started = time.monotonic()
        flags = ["--json", "--out", Path(folder, "out"), "--max-time", "45s" if short else f"{LIVE_S}s"]
        done = finish(start("migload", "capacity", scenario, "--yes", *flags))
        took_s = time.monotonic() - started
        arrivals_s = server.arrivals()
    found = json.loads(done.stdout or "{}")
    if not found.get("rps"):
        sys.exit(done.stderr)
    error = found["rps"] / truth - 1
    measured = (
        f"{found['rps']:.1f}/s ({found['low_rps']:.1f} to {found['high_rps'] or np.inf:.1f}), {error:+.1%}"
    )
    yield "Live queue, 10 ms service, P99 60 ms", f"within 7% of {truth:.1f}/s", measured, abs(error) <= 0.07
    trials = len(found["trials"])
    yield "Its time", f"at most {LIVE_S} s", f"{took_s:.0f} s, {trials} trials", took_s <= LIVE_S
    # The server's longest waits for a request, one for each change of trial. A drain counts as idle.
    gaps_s = np.sort(np.diff(arrivals_s[1:]))[1 - trials :]
    measured = f"median {np.median(gaps_s):.2f} s, mean {gaps_s.mean():.2f} s, longest {gaps_s.max():.2f} s"
    yield "Time with no request between trials", "under 0.8 s", measured, np.median(gaps_s) < 0.8


def search(short):
    size = 30 if short else 300
    population = queues.population(size, TRUTH, overhead_s=OVERHEAD_S, first=FRESH)
    results = [(queue, queue.search(SEARCH_S), truth) for queue, truth in population]
    errors = np.array([found.rps / truth - 1 for _, found, truth in results])
    error, load_s = np.sqrt(np.mean(errors**2)), np.mean([queue.load_s for queue, _, _ in results])
    measured = f"RMS error {pooled(errors**2, 0.5)} in {load_s:.0f} s of load"
    yield f"Search on {size} simulated queues", "at most 4.1%", measured, error <= 0.041
    for kind in queues.KINDS:
        own = errors[[queue.kind == kind for queue, _, _ in results]]
        yield f"Of those, {kind} service times", "", f"{np.mean(abs(own) <= 0.07):.0%} within 7%", None
    # The longest bisection that is still less exact: the one that is as exact takes longer yet.
    beaten_s = 0.0
    for factor in (2.05, 4.1, 8.2):
        rival_error, rival_s = queues.best_bisection(size, TRUTH, factor * load_s)
        if rival_error <= error:
            break
        beaten_s = rival_s
    share = load_s / beaten_s if beaten_s else np.inf
    measured = f"at most {share:.0%} (bisection falls short with {beaten_s:.0f} s)"
    yield "Load time against bisection at equal error", "at most 50%", measured, share <= 0.5


def thrice(queue):
    """Its capacity, that on another day, and that with a loss of 20%."""
    return [each.search(DEFAULT_SEARCH_S) for each in (queue, queue.again(), queue.again(0.2))]


def changes(earlier, later):
    return [capacity_change(old, new, tolerance=0.1) for old in earlier for new in later if new is not old]


@cache
def searched(short, drift, other_kinds):
    """A row of figures for each queue. `diff` sets its searches against every other one of such a server."""
    size, truth = 3 if short else 75, TRUTH // 8 if other_kinds else TRUTH
    kinds = {"kinds": queues.OTHER_KINDS, "loads": (0.6, 0.7, 0.8)} if other_kinds else {}
    population = list(queues.population(ROUNDS * size, truth, drift, OVERHEAD_S, first=FRESH, **kinds))
    with ProcessPoolExecutor() as pool:
        found = list(pool.map(thrice, [queue for queue, _ in population], chunksize=5))
    rows, intact, lessened = [], defaultdict(list), defaultdict(list)
    for (queue, true_rps), (*both, less) in zip(population, found, strict=True):
        intact[queue.kind, true_rps] += both
        lessened[queue.kind, true_rps].append(less)
    for (queue, true_rps), (*both, _) in zip(population, found, strict=True):
        unchanged, lost = (changes(both, later[queue.kind, true_rps]) for later in (intact, lessened))
        rows.append(
            {
                "kind": queue.kind,
                "squared": np.mean([(each.rps / true_rps - 1) ** 2 for each in both]),
                "held": np.mean([each.low_rps <= true_rps <= (each.high_rps or np.inf) for each in both]),
                "down": both[0].low_rps / both[0].rps - 1,
                "up": (both[0].high_rps or np.inf) / both[0].rps - 1,
                "alarm": np.mean([change.outcome == "worse" for change in unchanged]),
                "unsure": np.mean([not change.conclusive for change in unchanged]),
                "caught": np.mean([change.outcome == "worse" for change in lost]),
            }
        )
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def pooled(values, power=1):
    """Over all rounds, and in the median round."""
    median = np.median(values.reshape(ROUNDS, -1).mean(axis=1))
    return f"{values.mean() ** power:.1%} (median round {median**power:.1%})"


def range_rows(found, case):
    held = found["held"]
    yield f"RMS error, {2 * len(held):,} searches, {case}", "", pooled(found["squared"], 0.5), None
    yield "Ranges that hold the truth", "at least 94%", pooled(held), held.mean() >= 0.94
    yield "The median range", "", f"{np.median(found['down']):+.0%} to {np.median(found['up']):+.0%}", None


def gate_rows(found, case, least):
    alarms, caught = found["alarm"], found["caught"]
    yield f"`diff` flags an unchanged capacity, {case}", "at most 5%", pooled(alarms), alarms.mean() <= 0.05
    yield "It cannot tell", "", pooled(found["unsure"]), None
    yield "It flags a loss of 20%", f"at least {least:.0%}", pooled(caught), caught.mean() >= least


def ranges(short):
    for speed, drift in SPEEDS.items():
        yield from range_rows(searched(short, drift, False), speed)


def gate(short):
    for speed, drift in SPEEDS.items():
        yield from gate_rows(searched(short, drift, False), speed, 0.8 if drift else 0.9)


def others(short):
    for speed, drift in SPEEDS.items():
        found, case = searched(short, drift, True), f"other servers, {speed}"
        yield from range_rows(found, case)
        yield from gate_rows(found, case, 0.8 if drift else 0.9)
        for kind in queues.OTHER_KINDS:
            squared, held, alarms, caught = (
                found[key][found["kind"] == kind].mean() for key in ("squared", "held", "alarm", "caught")
            )
            measured = (
                f"{squared**0.5:.1%} off, {held:.0%} held, {alarms:.1%} false alarms, {caught:.0%} caught"
            )
            yield f"Of those, {kind}", "", measured, None


def twins(queue, repeats, change_s):
    """The logarithm of the ratio of two equal layouts' capacities, searched as a comparison does.

    A change of layout takes `CHANGE_S`, but is weighed as `change_s`.
    """
    pair, now_s, last = [queue, queue.again()], 0.0, None
    limits = Limits(queue.base_rps, COMPARE_S / repeats, shortest_s(queue.workloads))
    pair[0].slowness = pair[1].slowness = np.exp(SLOWING * np.minimum(np.arange(10_000), 600) / 60)
    searches = [[], []]
    for repeat in range(repeats):
        for own in searches:
            earlier = conclude(own[-1].trials, limits).scale if own else None
            own.append(OngoingSearch(replace(limits, start=earlier, stride=1.15) if earlier else limits))
        order = [0, 1][:: -1 if repeat % 2 else 1]
        for at, passes in there_and_back(order, lambda at: not searches[at][-1].over):
            pair[at].paused_s += now_s + CHANGE_S * (last != (at, repeat)) - pair[at].now_s
            searches[at][-1].go_on(pair[at].trial, share_after(passes, limits.budget_s, change_s))
            now_s, last = pair[at].now_s, (at, repeat)
    first, second = (pooled_capacity([each.trials for each in own], limits).rps for own in searches)
    return np.log(first / second)


def turns(short):
    size = ROUNDS * (2 if short else 9)
    for repeats in (1, 2):
        errors = []
        for change_s in (np.inf, CHANGE_S):
            population = queues.population(size, TRUTH, 0, OVERHEAD_S, first=FRESH)
            errors.append(np.array([twins(queue, repeats, change_s) for queue, _ in population]) ** 2)
        measured = f"{pooled(errors[1], 0.5)}; with one turn each, {pooled(errors[0], 0.5)}"
        case = f"RMS difference of two equal layouts on a host that slows, --repeats {repeats}"
        # The second shows why a comparison does without two passes where its repeats mirror each other.
        target = "less than with one turn" if repeats == 1 else ""
        yield case, target, measured, errors[1].mean() < errors[0].mean() if target else None


def confidence(short):
    runs = 60 if short else 900
    for requests in (500, 2000, 20_000, 100_000):
        rates = (0.002, 0.005, 0.008, 0.0125, 0.02, 0.05)
        wrong = [queues.verdict_rates(requests, rate, runs, TRUTH)[1] for rate in rates]
        worst = f"{max(wrong):.1%} at a true miss rate of {rates[np.argmax(wrong)]:.2%}"
        measured = f"{np.mean(wrong):.1%} (worst: {worst})"
        yield f"Conclusive and wrong, {requests:,} requests", "at most 5%", measured, np.mean(wrong) <= 0.05
    for rates in ((0.0005, 0.0019, 0.051, 0.1), (0.0019, 0.051)):
        sure = [queues.verdict_rates(20_000, rate, runs, TRUTH)[0] for rate in rates]
        each = ", ".join(f"{share:.0%} at {rate:.2%}" for share, rate in zip(sure, rates, strict=True))
        case = "Conclusive, 20,000 requests, " + ("far from 1%" if len(rates) > 2 else "just 5 times from 1%")
        yield case, "at least 80%", f"{np.mean(sure):.0%} ({each})", np.mean(sure) >= 0.8


def main():
    parts = {part.__name__: part for part in (live, search, ranges, gate, others, turns, confidence)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--short", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part '{unknown.pop()}'")
    print("| Case | Target | Measured | |\n|---|---|---|---|")
    missed = False
    for name in args.parts or parts:
        for case, target, measured, met in parts[name](args.short):
            print(
                f"| {case} | {target} | {measured} | {'' if met is None else 'met' if met else 'MISSED'} |",
                flush=True,
            )
            missed |= met is not None and not met
    print(f"\n{os.cpu_count()} CPU cores ({platform.machine()}), Python {platform.python_version()}, no GPU.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
