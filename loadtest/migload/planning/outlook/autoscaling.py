"""The rule of `deploy --autoscale`, played over the traces in steps of its polling.

Requests are a fluid here. Those that come while a pool has too few replicas, or a backlog, are all misses.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.wording import duration
from migload.gpu.notation import slice_size
from migload.load.schedules.replay import Replay
from migload.load.schedules.schedule import on_its_own, rate_curve
from migload.planning.demand.minutes import minute_edges_s
from migload.planning.demand.peaks import HOUR_S, MINUTE_S, loads_of
from migload.planning.demand.pool import Pool
from migload.planning.folder import planned_content
from migload.planning.format.outlook import Autoscaling, ScaledWorkload
from migload.planning.handover import facts_of
from migload.planning.plan import LAYOUT, Plan
from migload.planning.problem import Problem
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.trial import with_margin
from migload.readers.traffic.recording import RateCurve
from migload.scenario.chains import steps_to
from migload.scenario.files import build_scenario
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.serving.deploy.autoscale import ladders
from migload.serving.deploy.replicas import gather
from migload.serving.deploy.router import plan_routes
from migload.serving.deploy.scaling import COOL_DOWN_S, POLL_S, TOLERANCE, WINDOW_S, Ladder
from migload.serving.deploy.settings import Settings
from migload.serving.deploy.topology import Topology, build_topology
from migload.simulation.compiled import compiled

LAG_S = 15
"""From a request until a query can see it: one scrape."""

_SHORTEST_S, _LONGEST_S = HOUR_S, 366 * 24 * HOUR_S
# The requests' mean size is taken over this long, so that chance hardly shows in it.
_SIZE_WINDOW_S = 300
_STEPS_AN_HOUR = round(HOUR_S / POLL_S)


def check_autoscaling(problem: Problem) -> None:
    if problem.rules.start_s is None:
        return
    if problem.rules.latency_share:
        raise BadInput("--autoscale needs capacities that hold the SLOs. Remove --latency-share.")
    traced = any(workload.arrivals.trace for workload in problem.scenario.workloads)
    span_s = minute_edges_s(problem.scenario)[-1]
    if not traced or not _SHORTEST_S * (1 - 1e-3) <= span_s <= _LONGEST_S:
        found = f"these last {duration(span_s)}" if traced else "no workload has one"
        raise BadInput(f"--autoscale plays traces of an hour to a year, and {found}. Give one, or remove it.")


def autoscaled(plan: Plan, candidates: Candidates) -> Autoscaling | None:
    scenario, _, _, rules = candidates.problem
    if rules.start_s is None:
        return None
    times_s = POLL_S * np.arange(math.ceil(minute_edges_s(scenario)[-1] / POLL_S - 1e-3) + 1.0)
    topology = _topology(scenario, plan)
    settings = Settings(plan=facts_of(plan), start_s=rules.start_s)
    routes, (nodes, places) = plan_routes(topology, settings, []), _places(plan, topology)
    in_use, needed = np.zeros(len(times_s) - 1), {node: np.zeros(len(times_s) - 1, bool) for node in nodes}
    short, fixed = dict[str, Floats](), []
    pools = {workload.name: pool for pool in candidates.pools for workload in pool.workloads}
    for route, deployments, ladder in ladders(routes, gather(topology, routes, settings), topology, settings):
        pool = pools[route.workloads[0].name]
        fixed += [pool.name] * (not route.routable)
        wanted_rps = (
            _wanted_rps(scenario, pool, ladder, times_s) if route.routed else np.full(len(in_use), np.inf)
        )
        serving_rps, whole = np.zeros(len(in_use)), np.ones(len(in_use), bool)
        for own, rung, offset, fewest in zip(
            deployments, ladder.rungs, ladder.offsets, ladder.fewest, strict=True
        ):
            asks = np.minimum((wanted_rps + offset) / rung.capacity_rps, 2.0 * rung.slices)
            replicas = _replicas(asks, fewest, rung.slices, COOL_DOWN_S // POLL_S, TOLERANCE)
            ready = _lowest_of_last(replicas, 1 + math.ceil(rules.start_s / POLL_S))
            serving_rps += ready * rung.capacity_rps
            whole &= ready == rung.slices
            for at, (node, gpus) in enumerate(places[service.number] for service in own.services):
                in_use += gpus * (replicas > at)
                needed[node] |= replicas > at
        load_rps = _load_rps(scenario, pool, times_s)
        # All of its slices hold every minute that they were sized for, as the plan has checked.
        checked = whole & ~_skipped(pool, times_s) & plan.fits
        load_rps = np.where(checked, np.minimum(load_rps, serving_rps), load_rps)
        shares = _short_shares(load_rps, serving_rps, scenario.timeout / POLL_S)
        short |= dict.fromkeys((workload.name for workload in pool.workloads), shares)
    hours = len(in_use) / _STEPS_AN_HOUR
    return Autoscaling(
        gpu_hours=plan.gpu_count * hours,
        freed_gpu_hours=max(0, plan.gpu_count - in_use.mean()) * hours,
        idle_gpu_hours=sum(count * (1 - needed[node].mean()) for node, count in Counter(nodes).items())
        * hours,
        gpus=(_by_hour(in_use) / _by_hour(np.ones(len(in_use)))).round(3).tolist(),
        fixed=fixed,
        workloads={w.name: _outcome(scenario, w, short, times_s, plan) for w in scenario.workloads},
    )


def _topology(scenario: Scenario, plan: Plan) -> Topology:
    """The one that `deploy` builds. Of the devices, only their number matters here."""
    planned = build_scenario(planned_content(scenario, plan))
    devices = tuple(range(len(planned.devices)))
    return build_topology(planned.model_copy(update={"devices": devices}), LAYOUT, None)


def _places(plan: Plan, topology: Topology) -> tuple[list[int], list[tuple[int, float]]]:
    """Each GPU's node. And each server's, with its part of its GPU by size among the slices in use."""
    hosts = {gpu.number: host.node for host in topology.hosts for gpu in host.gpus}
    nodes = [hosts.get(at, at) for at in range(plan.gpu_count)]
    owners = [at for at, gpu in enumerate(plan.gpus) for _ in gpu.slices]
    places = []
    for service in topology.services:
        at = service.gpu.number if service.gpu else owners[service.number]
        whole = sum(slice_size(entry.slice) or 7 for entry in plan.gpus[at].slices)
        places.append((nodes[at], (slice_size(service.slice.name) or 7) / whole))
    return nodes, places


def _wanted_rps(scenario: Scenario, pool: Pool, ladder: Ladder, times_s: Floats) -> Floats:
    """At the start of each step. Before the traces, the traffic is like that of their first window."""
    curves = [rate_curve(on_its_own(scenario.workloads, workload)) for workload in pool.workloads]

    def measured(before_s: float) -> Floats:
        ends_s = np.maximum(times_s[:-1] - LAG_S - before_s, WINDOW_S)
        return np.asarray(sum(curve.at(ends_s) - curve.at(ends_s - WINDOW_S) for curve in curves) / WINDOW_S)

    return ladder.wanted_rps(measured(0), measured(ladder.lead_s))


def _load_rps(scenario: Scenario, pool: Pool, times_s: Floats) -> Floats:
    """In requests like those of the busiest minute. Capacities allow for a log's chance, so it has none."""
    loads = loads_of(scenario, pool.workloads, times_s[-1])
    owns = (on_its_own(scenario.workloads, workload) for workload in pool.workloads)
    samples = sum(own.batch * np.diff(_expected(own).at(times_s)) for own in owns) / POLL_S
    around_s = times_s[:-1] + POLL_S / 2 + np.array([[-_SIZE_WINDOW_S / 2], [_SIZE_WINDOW_S / 2]])
    work, count = (np.diff(curve.at(around_s), axis=0)[0] for curve in (loads.work, loads.samples))
    sizes = np.divide(work, count, out=np.ones(len(work)), where=count > 0)
    peak = loads.without(pool.skipped).work.busiest(MINUTE_S)[1]
    return np.asarray(samples * sizes * (pool.rate / peak if peak else 1))


def _expected(workload: Workload) -> RateCurve:
    return Replay(workload).smooth_curve if workload.arrivals.trace else rate_curve(workload)


def _skipped(pool: Pool, times_s: Floats) -> NDArray[np.bool_]:
    skipped = pool.skipped if len(pool.skipped) else np.zeros(1, bool)
    return skipped[np.minimum(times_s[:-1] // MINUTE_S, len(skipped) - 1).astype(np.intp)]


@compiled
def _replicas(asks: Floats, fewest: int, most: int, kept_steps: int, tolerance: float) -> Floats:
    """Kubernetes' autoscaler: it ignores an ask near what runs, rises at once, and falls after a time."""
    advised, running = np.empty(len(asks)), np.empty(len(asks))
    count = 0.0
    for step in range(len(asks)):
        near = count > 0 and abs(asks[step] / count - 1) <= tolerance
        advised[step] = count if near else min(max(np.ceil(asks[step]), fewest), most)
        if advised[step] < count:
            count = min(count, advised[max(0, step - kept_steps) : step + 1].max())
        else:
            count = advised[step]
        running[step] = count
    return running


def _lowest_of_last(values: Floats, count: int) -> Floats:
    from scipy.ndimage import minimum_filter1d

    return np.asarray(minimum_filter1d(values, count, mode="nearest", origin=(count - 1) // 2))


@compiled
def _short_shares(loads: Floats, capacities: Floats, timeout_steps: float) -> Floats:
    """The part of each step that has too little capacity or a backlog. A request leaves it at its timeout."""
    shares, backlog = np.zeros(len(loads)), 0.0
    for step in range(len(loads)):
        room = capacities[step] - loads[step]
        if room < -1e-9 * loads[step] or backlog > 0:
            shares[step] = 1.0 if backlog >= room else backlog / room
            backlog = min(max(0.0, backlog - room), timeout_steps * loads[step])
    return shares


def _by_hour(values: Floats) -> Floats:
    return np.add.reduceat(values, np.arange(0, len(values), _STEPS_AN_HOUR))


def _outcome(
    scenario: Scenario, workload: Workload, short: Mapping[str, Floats], times_s: Floats, plan: Plan
) -> ScaledWorkload:
    """The other requests miss as often as the plan allows at a slice's full capacity."""
    counts = np.diff(rate_curve(on_its_own(scenario.workloads, workload)).at(times_s))
    chained = any(bound.facts.of_chain for bound in workload.bounds)
    steps: Sequence[Workload] = steps_to(scenario.workloads, workload) if chained else [workload]
    shares = np.max([short[step.name] for step in steps], axis=0)
    missed = float(counts @ shares / counts.sum())
    totals = _by_hour(counts)
    met = all((1 - missed) * with_margin(bound).target >= bound.target for bound in workload.bounds)
    met &= workload.name not in plan.missed
    return ScaledWorkload(
        short_s=float(POLL_S * shares[counts > 0].sum()),
        missed=missed,
        worst_hour_missed=float((_by_hour(counts * shares)[totals > 0] / totals[totals > 0]).max()),
        verdict=("met" if met else "missed") if workload.bounds else "none",
    )
