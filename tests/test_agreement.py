"""For scenarios that mix every feature, a plan, its simulation and its live run agree on who is sent what."""

import numpy as np
import pytest
import yaml

from migload import load_scenario, open_run, plan, simulate
from migload.load.inputs.lengths import lengths_of
from migload.load.outcomes import Status
from migload.profiles.curves import Profile
from migload.profiles.rows import write_profile
from migload.simulation.batcher.emulation import emulation
from migload.simulation.simulate import simulate as simulation
from support.brute_force import row
from support.commands import migload

SECONDS = 3


def lone_ms(length):
    return 15 + length / 4


# Batches cost little more than single requests, so workloads of unlike lengths are cheaper apart.
# The other model does not batch, and needs several slices.
ROWS = [
    row(model, "gpu", batch, lone_ms(length) + batch - 1, gpu_type="l4", length=length)
    for model, batches in (("embed", (1, 8)), ("rank", (1,)))
    for length in (8, 128)
    for batch in batches
]


def drawn(seed, folder):
    """Workloads, a rate scale, a number of workers, and each workload's rate and lengths by construction."""
    rng = np.random.default_rng(seed)
    scale, workers = float(rng.choice([0.5, 1, 2])), 1 + seed % 2
    rates = {name: int(rng.integers(60, 90)) for name in ("short", "long")}
    lengths = {"short": [int(rng.integers(8, 24))], "long": [int(rng.integers(64, 128))]}
    workloads = [{"name": name, "model": "embed", "length": lengths[name][0]} for name in rates]
    for workload, kind in zip(workloads, rng.permutation(["log", "series", "steady"]), strict=False):
        rate, file = rates[workload["name"]] / scale, folder / f"{kind}.csv"
        if kind == "log":
            times_s = np.sort([0, SECONDS, *rng.uniform(0, SECONDS, round(rate * SECONDS) - 2)])
            file.write_text("\n".join(["time_s", *(f"{at_s:.6f}" for at_s in times_s)]))
        elif kind == "series":
            file.write_text("\n".join(["time_s,rps", *(f"{at_s},{rate}" for at_s in range(SECONDS))]))
        workload |= {"rate": rate} if kind == "steady" else {"arrivals": {"trace": {"file": str(file)}}}
    follower = {"name": "rank", "model": "rank", "length": {"choice": [10, 30, 50]}, "pad": [32, 64]}
    if seed % 3:
        follower["after"] = str(rng.choice(list(rates)))
    rates["rank"], lengths["rank"] = rates.get(follower.get("after"), 40), [32, 64]
    workloads.append(follower | ({} if "after" in follower else {"rate": 40 / scale}))
    return [workload | {"slo": {"p90": "300ms"}} for workload in workloads], scale, workers, rates, lengths


def within_chance(count, expected):
    return abs(count - expected) <= 4.5 * np.sqrt(expected) + 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_plan_its_simulation_and_its_emulated_run_send_the_same_requests_to_the_same_slices(seed, tmp_path):
    workloads, scale, workers, rates, lengths = drawn(seed, tmp_path)
    write_profile(profile := tmp_path / "profile.csv", ROWS)
    content = {"workloads": workloads, "duration": SECONDS, "warmup": 0, "seed": seed, "timeout": "60s"}
    (tmp_path / "given.yaml").write_text(yaml.safe_dump(content))
    planned = plan(tmp_path / "given.yaml", profile, rate_scale=scale, out=tmp_path / "plan")
    assert planned.pools, "The scenario is meant to need them."

    file = tmp_path / "plan" / "scenario.yaml"
    simulated = simulate(file, out=tmp_path / "simulated")
    result = migload("run", file, "--emulate", profile, "--processes", workers, "--out", tmp_path / "live")
    assert (tmp_path / "live" / "summary.json").exists(), result.stderr
    live = open_run(tmp_path / "live")
    assert list(live.summary.endpoints) == list(simulated.summary.endpoints)

    # The layout puts like GPUs together, so its slices are matched with the plan's by their rates.
    layout = (given := load_scenario(file)).layouts["plan"]
    specs = [spec for gpu in layout.gpus for spec in gpu.slices * gpu.count]
    slices = [entry for gpu in planned.gpus for entry in gpu.slices]
    emulated = emulation(profile, given, "plan").adapt(given).workloads
    names = [workload["name"] for workload in workloads]
    for index, workload in enumerate(workloads):
        name = workload["name"]
        own = [entry.rate for entry in slices if entry.group == planned.predicted[name].group]
        weights = np.array([spec.weight * (name in spec.workloads) for spec in specs])
        assert sorted(weights[weights > 0]) == pytest.approx(sorted(own), rel=1e-5)
        # A log's own rate varies by chance.
        assert sum(own) == pytest.approx(rates[name], rel=0.2)

        played, sent = (run.records().take(run.records().workload == index) for run in (simulated, live))
        assert within_chance(len(played), sum(own) * simulated.summary.duration_s)
        if "after" in workload:
            before = names.index(workload["after"])
            for run, records in ((simulated, played), (live, sent)):
                assert len(records) == np.count_nonzero(run.records().ok & (run.records().workload == before))
        elif workers == 1:
            assert np.sort(sent.scheduled_ns) == pytest.approx(played.scheduled_ns, abs=1000)
        else:
            # Each worker draws its own share of random arrivals, and the run's prediction plays those.
            assert len(sent) == live.prediction().workloads[name].scheduled
            assert within_chance(len(sent), sum(own) * simulated.summary.duration_s)

        # A request that a noisy host made too late to send went to no slice.
        reached = sent.take(sent.status != Status.DROPPED)
        for records in (played, reached):
            counts = np.bincount(records.endpoint, minlength=len(specs))
            assert not counts[weights == 0].any()
            assert all(map(within_chance, counts, weights / weights.sum() * len(records)))
        if workers == 1 and len(reached) == len(played):
            assert np.array_equal(np.bincount(reached.endpoint), np.bincount(played.endpoint))

        assert sorted(set(lengths_of(emulated[index]))) == lengths[name]
        assert played.values_ns().min() / 1e6 == pytest.approx(lone_ms(lengths[name][0]))
        # A request takes at least its length's time, and a third or more of them have the longest.
        for records in (played, reached):
            least_ms = np.quantile(records.values_ns()[records.ok], [0, 0.85]) / 1e6
            assert all(least_ms > lone_ms(np.array(lengths[name])[[0, -1]]) - 1)


@pytest.mark.slow
def test_a_live_chain_and_its_simulation_give_each_step_the_same_chains(tmp_path):
    workloads = [
        {"name": "query", "model": "embed", "rate": 60},
        {"name": "dense", "model": "embed", "after": "query", "share": "70%"},
        {"name": "sparse", "model": "rank", "after": "query", "share": "40%"},
        {"name": "last", "model": "embed", "after": ["dense", "sparse"], "share": "60%"},
    ]
    write_profile(profile := tmp_path / "profile.csv", ROWS)
    layout = [{"type": "l4", "slices": [{"slice": "gpu", "models": [model]}]} for model in ("embed", "rank")]
    content = {
        "workloads": [workload | {"length": 8} for workload in workloads],
        "layouts": {"l": {"gpus": layout}},
    }
    (file := tmp_path / "given.yaml").write_text(yaml.safe_dump(content | {"duration": 2, "warmup": 0}))
    result = migload("run", file, "--emulate", profile, "--processes", 2, "--out", tmp_path / "live")
    assert (tmp_path / "live" / "summary.json").exists(), result.stderr
    live = open_run(tmp_path / "live")
    played = simulation(live.scenario, Profile(ROWS), emulated=True, live=live.manifest).records

    def requests(records, lost):
        chains = records.take(~np.isin(records.chain_id, lost))
        return np.array(sorted(zip(chains.workload, chains.chain_id, chains.started_ns, strict=True)))

    # A noisy host may have made a request too late to send.
    lost = live.records().chain_id[~live.records().ok]
    ours, theirs = requests(live.records(), lost), requests(played, lost)
    assert np.array_equal(ours[:, :2], theirs[:, :2]) and ours[:, 2] == pytest.approx(theirs[:, 2], abs=1000)
    counts = np.bincount(played.workload)
    assert all(map(within_chance, counts, 120 * np.array([1, 0.7, 0.4, 0.6 * (1 - 0.3 * 0.6)])))
