"""A checked fleet, written up as plan.json."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from migload.gpu.catalogue import gpu_type as catalogue_type
from migload.gpu.geometry import place
from migload.gpu.notation import WHOLE_GPU
from migload.load.inputs.lengths import length_warnings
from migload.load.schedules.description import TrafficSummary, describe_traces, trace_warnings
from migload.load.schedules.schedule import mean_rate, rate_curve
from migload.load.schedules.shares import reach
from migload.planning.assumptions import assumption_warnings
from migload.planning.checking.fleet import CheckedFleet
from migload.planning.checking.migration import Migration
from migload.planning.demand.peaks import stretch_record
from migload.planning.demand.pool import Pool
from migload.planning.existing import dropped_rules
from migload.planning.format.fleet import (
    LeftOut,
    PlannedChain,
    PlannedGpu,
    PlannedModel,
    PlannedSlice,
    WorkloadPool,
)
from migload.planning.format.rules import Rules
from migload.planning.packing.changes import moves_between
from migload.planning.packing.placement import PlacedGpu
from migload.planning.plan import Plan, Planned, SpeedMargin
from migload.planning.problem import Problem
from migload.planning.report.changes import planned_changes, renumbering
from migload.planning.report.padding import best_padding
from migload.planning.report.tokens import token_costs
from migload.planning.report.what_if import free_cutting, hourly_needs, what_ifs
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.offers import Offer, why_none
from migload.profiles.rows import CPU
from migload.results.manifest import Origin
from migload.scenario.chains import bounds_over, steps_to
from migload.scenario.limits import timeout_warnings
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.simulation.luck import SLOW_END
from migload.simulation.refusals import check_backend
from migload.simulation.seam import Setting
from migload.simulation.warnings import setting_warnings

_STATUSES = {
    "oom": "The model does not fit.",
    "failed": "Its server failed.",
    "suspect": "Its rows are suspect.",
}


def written_up(candidates: Candidates, chains: list[PlannedChain], fleet: CheckedFleet) -> Planned:
    (scenario, profile, _, rules), pools = candidates.problem, candidates.pools
    settings = list(dict.fromkeys(offer.setting for offers in fleet.slices.values() for offer in offers))
    rows = list(dict.fromkeys(row for setting in settings for row in setting.rows))
    check_backend(scenario, rows)
    sizes = {pool.name: _size(pool, fleet.slices[pool.name]) for pool in pools}
    busy = {name: iter(own) for forecast in fleet.forecasts for name, own in forecast.busy.items()}
    assumed, gpus = {row.gpu_type for row in rows if row.origin == "assumed"}, []
    for gpu in fleet.packing.gpus:
        offers = list(map(candidates.offer, gpu.slices))
        watts = gpu.machine.idle_w + sum(o.added_w * min(1, next(busy[o.pool.name])) for o in offers)
        starts = _starts(gpu, fleet.migration, rules)
        gpus.append(_planned_gpu(gpu, offers, starts, sizes, watts if candidates.metered else None))
        gpus[-1].assumed = gpus[-1].type in assumed
    plan = Plan(
        origin=Origin(kind="assumed" if assumed else "simulated"),
        gpu_count=len(gpus),
        lower_bound=fleet.packing.lower_bound,
        gpus_needed=fleet.packing.needed if rules.gpu_budget else None,
        profile=profile.name,
        profile_origins=sorted({row.origin for row in rows}),
        backends=sorted({row.backend for row in rows if row.backend}),
        rules=rules,
        speed_margin=_speed_margin(settings),
        holds=fleet.holds,
        fits=fleet.fits,
        cost_per_hour=sum(rules.prices[gpu.type] for gpu in gpus) if rules.prices else None,
        estimated_w=sum(gpu.estimated_w or 0 for gpu in gpus) or None,
        models={
            m: _total([sizes[pool.name] for pool in pools if pool.model == m]) for m in scenario.model_names
        },
        pools={
            pool.name: WorkloadPool(
                model=pool.model, workloads=[w.name for w in pool.workloads], size=sizes[pool.name]
            )
            for pool in pools
            if pool.apart
        },
        chains=chains,
        tokens=token_costs(candidates, fleet),
        left_out=_left_out(candidates),
        predicted={name: p for forecast in fleet.forecasts for name, p in forecast.predictions.items()},
        traffic=_traffic(scenario),
        free_cutting=free_cutting(candidates),
        changes=fleet.migration and planned_changes(candidates, fleet.migration, fleet.packing.gpus),
        gpus=gpus,
    )
    if not rules.gpu_budget:
        plan.what_if = what_ifs(candidates, fleet, plan)
        plan.hourly = hourly_needs(candidates, fleet.packing, plan)
    plan.padding = best_padding(candidates.problem, plan, candidates.deratings)
    plan.warnings = list(dict.fromkeys(setting_warnings(settings) + _warnings(candidates.problem, plan)))
    return Planned(plan, rows)


def _size(pool: Pool, offers: Sequence[Offer]) -> PlannedModel:
    size = PlannedModel(rate=pool.rate, capacity_rps=sum(o.capacity_rps for o in offers), slices=len(offers))
    size.sessions = any(workload.turns for workload in pool.workloads)
    size.stretch = stretch_record(pool.stretches[statistics.mode(offers).deciding])
    return size


def _total(sizes: Sequence[PlannedModel]) -> PlannedModel:
    keys = ("rate", "capacity_rps", "slices")
    totals = {key: sum(getattr(size, key) for size in sizes) for key in keys}
    return PlannedModel(**totals, sessions=any(size.sessions for size in sizes)) if sizes[1:] else sizes[0]


def _left_out(candidates: Candidates) -> list[LeftOut]:
    scenario, profile, types, rules = candidates.problem
    usable = {(site.model, site.hardware.gpu_type, site.slice) for site in profile.sites}
    reasons: dict[tuple[str, str | None, str, str], str] = {
        (row.model, None, row.gpu_type, row.slice): row.note or _STATUSES[row.status]
        for row in sorted(profile.rows, key=lambda row: -row.batch)
        if row.model in scenario.model_names and row.gpu_type in types and row.task == "inference"
        if (row.model, row.gpu_type, row.slice) not in usable
    }
    for offers in candidates.unfit:
        pool, site = offers[0].pool, offers[0].site
        key = (pool.model, pool.name if pool.apart else None, str(site.hardware), site.slice)
        reasons[key] = "No batch is within --latency-share." if rules.latency_share else why_none(offers)
    return [
        LeftOut(model=model, pool=pool, gpu_type=gpu, slice=name, reason=reasons[model, pool, gpu, name])
        for model, pool, gpu, name in sorted(reasons, key=str)
    ]


def _warnings(problem: Problem, plan: Plan) -> list[str]:
    scenario, profile, types, rules = problem
    warnings = trace_warnings(scenario, None) + list(assumption_warnings(rules.assume))
    unbounded = (w.name for w in scenario.workloads if not w.slo and not bounds_over(scenario.workloads, w))
    warnings += [f"'{name}' has no SLO, so only the timeout bounds its latency." for name in unbounded]
    warnings += timeout_warnings(scenario) + dropped_rules(rules) + renumbering(plan)
    if (missed := plan.missed) and rules.latency_share:
        warnings.append(
            f"The latency share leaves no room for queueing: in simulation {', '.join(missed)} would "
            "miss. Plan without --latency-share to size for the SLOs themselves."
        )
    warnings += [text for workload in scenario.workloads for text in length_warnings(workload)]
    own = (row for row in profile.rows if row.model in scenario.model_names and row.gpu_type in types)
    if suspects := sum(row.status == "suspect" for row in own):
        warnings.append(f"Suspect rows of the profile were left out: {suspects}.")
    return warnings


def _speed_margin(settings: Sequence[Setting]) -> SpeedMargin | None:
    doubts = [setting.doubt for setting in settings]
    slower = round(max(doubt.factor(SLOW_END) for doubt in doubts) - 1, 6)
    assumed = any(doubt.assumed for doubt in doubts)
    return SpeedMargin(slower=slower, origin="assumed" if assumed else "measured") if slower else None


def _traffic(scenario: Scenario) -> dict[str, TrafficSummary]:
    """A later step has its share of its chain's."""
    traced = describe_traces(scenario)

    def summary(steps: Sequence[Workload]) -> TrafficSummary:
        first, share = steps[0], reach(steps)
        whole = traced.get(first.name) or TrafficSummary(
            mean_rps=mean_rate(first), peak_rps=rate_curve(first).rates.max(initial=first.rate or 0)
        )
        rates = {"mean_rps": share * whole.mean_rps, "peak_rps": share * whole.peak_rps}
        return whole.model_copy(update=rates)

    return {workload.name: summary(steps_to(scenario.workloads, workload)) for workload in scenario.workloads}


def _starts(gpu: PlacedGpu, migration: Migration | None, rules: Rules) -> list[int | None]:
    """On a GPU that keeps its cut, each slice stays where it is."""
    kind, names = gpu.machine.hardware.gpu_type, [choice.slice for choice in gpu.slices]
    if names == [WHOLE_GPU] or kind == CPU:
        return [None] * len(names)
    if migration and rules.existing and gpu.was is not None:
        old, written = migration.before[gpu.was], rules.existing.gpus[gpu.was]
        if (moves := moves_between(old, gpu)) is not None:
            starts = defaultdict(list)
            for at, entry in enumerate(written.slices):
                starts[moves.get(at, old.slices[at])].append(entry.start)
            return [starts[choice].pop(0) for choice in gpu.slices]
    return [spot.start for spot in place(catalogue_type(kind), names)]


def _planned_gpu(
    gpu: PlacedGpu,
    offers: Sequence[Offer],
    starts: Sequence[int | None],
    sizes: Mapping[str, PlannedModel],
    watts: float | None,
) -> PlannedGpu:
    hardware = gpu.machine.hardware
    slices = [
        PlannedSlice(
            slice=choice.slice,
            start=start,
            model=offer.site.model,
            pool=offer.pool.name if offer.pool.apart else None,
            rate=sizes[offer.pool.name].rate * offer.capacity_rps / sizes[offer.pool.name].capacity_rps,
            capacity_rps=offer.capacity_rps,
            batch_ms=offer.slow.loaded_s * 1000,
            **offer.setting.keys,
        )
        for choice, offer, start in zip(gpu.slices, offers, starts, strict=True)
    ]
    return PlannedGpu(
        type=hardware.gpu_type,
        power_limit_w=hardware.power_limit_w,
        clock_mhz=hardware.clock_mhz,
        slices=sorted(slices, key=lambda entry: (entry.start or 0, entry.group, entry.slice)),
        node=gpu.node,
        was=gpu.was,
        estimated_w=watts and min(watts, hardware.power_limit_w or watts),
    )
