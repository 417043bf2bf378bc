"""Checks of a plan's nodes and steps, with no code of the planner's."""

from collections import Counter
from unittest import mock

import numpy as np

from migload import plan
from migload.planning.checking import forecast
from migload.profiles.curves import Profile
from migload.scenario.files import build_scenario, scenario_content
from migload.simulation.simulate import simulate
from support.brute_force import row


def steady(**rates):
    workloads = [{"model": model, "rate": rate, "slo": {"p99": "100ms"}} for model, rate in rates.items()]
    return build_scenario({"workloads": workloads})


def by_share(scenario, rows, **options):
    """A plan by the latency share, whose capacities are plain. Its predictions get only a short sample."""
    with mock.patch.object(forecast, "_MOST_REQUESTS", 2000):
        return plan(scenario, Profile(rows), latency_share=0.45, **options)


def random_fleet(seed, gpus):
    """Three models, each with a size that suits it, and traffic for at least this many GPUs."""
    rng, rows, rates = np.random.default_rng(seed), [], {}
    for model, part, size in zip("abc", rng.dirichlet([4] * 3), rng.permutation([1, 2, 7]), strict=True):
        each_ms = rng.uniform(5, 10)
        rows += [
            row(model, f"{size}g", latency_ms=each_ms / size),
            row(model, "3g", latency_ms=each_ms / 2.7),
        ]
        rates[model] = float(part * gpus * 7000 / each_ms)
    return steady(**rates), rows


def server(entry):
    return entry.slice, entry.model, entry.pool, entry.max_batch, entry.instances, entry.queue_delay


def servers(gpus):
    return Counter(server(entry) for gpu in gpus for entry in gpu.slices)


def capacities(*plans):
    """By server, as the last of these plans counts it."""
    steps = [step for plan in plans if plan.changes for step in plan.changes.steps]
    entries = [entry for plan in plans for gpu in plan.gpus for entry in gpu.slices]
    entries += [entry for step in steps for entry in step.stops + step.starts]
    return {server(entry): entry.capacity_rps for entry in entries}


def after_each_loss(plan):
    for node in {gpu.node for gpu in plan.gpus}:
        yield servers(gpu for gpu in plan.gpus if gpu.node != node)


def during_each_step(old, new):
    """The servers that are up. It also checks that the steps lead from the one plan to the other."""
    fleet = {("old", at): servers([gpu]) for at, gpu in enumerate(old.gpus)}
    most_spares = 0
    for step in new.changes.steps:
        place = ("new", step.gpu) if step.was is None else ("old", step.was)
        gpu = fleet.setdefault(place if step.spare is None else ("spare", step.spare), Counter())
        stops, starts = Counter(map(server, step.stops)), Counter(map(server, step.starts))
        if step.action == "move":
            assert stops <= gpu
            assert [entry.slice for entry in step.stops] == [entry.slice for entry in step.starts]
        else:
            assert stops == gpu
        gpu -= stops
        yield sum(fleet.values(), Counter())
        gpu += starts
        most_spares = max(most_spares, sum(kind == "spare" and bool(own) for (kind, _), own in fleet.items()))
    assert most_spares == new.changes.spare_gpus
    assert {place: own for place, own in fleet.items() if own} == {
        ("new", at) if gpu.was is None else ("old", gpu.was): servers([gpu])
        for at, gpu in enumerate(new.gpus)
    }


def least_share(scenario, up, capacity):
    return min(
        sum(count * capacity[own] for own, count in up.items() if own[1] == workload.model) / workload.rate
        for workload in scenario.workloads
    )


def simulated(scenario, rows, up, capacity):
    """The verdict on these servers, each on a GPU of its own."""
    gpus = [
        {"count": count, "type": "a100-80gb", "slices": [_spec(*own) | {"weight": capacity[own]}]}
        for own, count in up.items()
    ]
    content = scenario_content(scenario) | {"layouts": {"up": {"gpus": gpus}}, "routing": "random"}
    return simulate(build_scenario(content | {"seed": 99, "duration": 20}), Profile(rows)).summary().verdict


def _spec(name, model, _pool, max_batch, instances, queue_delay):
    keys = {"max_batch": max_batch, "instances": instances, "queue_delay": queue_delay}
    return {"slice": name, "models": [model]} | keys
