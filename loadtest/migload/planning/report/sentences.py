"""A plan in words."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from migload.common.wording import duration, listing, money, number, percent, plural
from migload.gpu.notation import slice_size
from migload.planning.format.fleet import PlannedGpu
from migload.planning.plan import Plan
from migload.planning.report.latencies import miss
from migload.profiles.curves import Hardware
from migload.profiles.rows import CPU
from migload.readers.traffic.recording import clock
from migload.report.blocks import Tone
from migload.simulation.luck import ASSUMED_MARGIN

# A second with this multiple of its minute's mean rate is worth a mention.
_BURST = 1.5
_ASSUMED = " (assumed)"


def tone(plan: Plan) -> Tone:
    if not plan.fits or plan.confirmed is False:
        return "bad"
    return "warn" if plan.missed or _padding_saves(plan) else "good"


def badges(plan: Plan) -> list[str]:
    live = [f"live runs {run.origin}" for run in plan.live_runs[-1:]]
    backends = [f"{' and '.join(plan.backends)} backend"] * bool(plan.backends)
    margins = ["assumed margin"] * plan.margin_assumed
    return ["simulated", f"{' and '.join(plan.profile_origins)} profile", *backends, *margins, *live]


def unit_heading(plan: Plan) -> str:
    return "Hosts" if plan.rules.cores else "GPUs"


def _padding_saves(plan: Plan) -> bool:
    return plan.padding is not None and plan.padding.gpu_count < plan.unpadded_gpus


def opening(plan: Plan) -> str:
    """Unlike lengths come first, since they can change the answer many times over."""
    if not (padding := plan.padding):
        return _lead(plan)
    keys = {name: f"`pad: {sizes if sizes[1:] else sizes[0]}`" for name, sizes in padding.pads.items()}
    alike = len(set(keys.values())) == 1
    pads = next(iter(keys.values())) if alike else listing([f"{key} for '{n}'" for n, key in keys.items()], 8)
    fleet = plural(padding.gpu_count, plan.unit)
    effect = f"{fleet} would do" if _padding_saves(plan) else f"it would take {fleet}, which saves none"
    names = listing([f"'{name}'" for name in keys])
    return (
        f"Unlike lengths stop Triton from batching the requests of {names}. With {pads}, {effect}. "
        f"As they are: {_lead(plan)}"
    )


def apart(plan: Plan) -> str | None:
    if not (models := dict.fromkeys(f"'{pool.model}'" for pool in plan.pools.values())):
        return None
    return (
        f"The workloads of {listing(list(models))} get slices of their own, which costs less than sharing "
        "them. Your clients or your router must keep them apart too."
    )


def _lead(plan: Plan) -> str:
    rules = plan.rules
    types = Counter(gpu.type + _ASSUMED * gpu.assumed for gpu in plan.gpus)
    fleet = listing([f"{count:,} x {name}" for name, count in types.items()])
    after_loss = f" after the loss of any one {rules.lost_unit}" if rules.loss else ""
    if not plan.fits and plan.holds < 1 + rules.headroom:
        after_loss += f", where its headroom asks for {1 + rules.headroom:.0%}" * bool(rules.headroom)
        return (
            f"The budget is too small: {fleet} can take {percent(plan.holds, 1)} of the traffic{after_loss}. "
            f"{_needed(plan)}"
        )
    if not plan.fits:
        missed = listing([miss(name, plan.predicted[name]) for name in plan.missed], 3)
        where = f", on which {missed} missed" * bool(missed)
        return (
            f"No fleet was found that meets every SLO in simulation. The last one tried was {fleet}{where}."
        )
    kinds = f" of type {next(iter(types))}" if len(types) == 1 else f": {fleet}"
    kinds = f" of {plural(rules.cores, 'core')}" if rules.cores else kinds
    size = rules.gpus_per_node
    nodes = f", in {plural(plan.gpu_count // size, 'node')} of {size}" if size else ""
    return f"{plural(plan.gpu_count, plan.unit)}{kinds}{nodes}. {_cause(plan)}"


def _needed(plan: Plan) -> str:
    """The lower bound alone may be no more than the budget that failed."""
    if (needed := plan.fewest_gpus) > plan.lower_bound:
        return f"The smallest fleet that was found for the whole traffic has {plural(needed, plan.unit)}."
    return f"The traffic needs {plural(needed, plan.unit)}."


def _cause(plan: Plan) -> str:
    """What sets the size: the model that takes most of the fleet, its traffic and its SLOs."""
    if plan.rules.gpu_budget == plan.gpu_count and plan.rules.minimise == "gpus":
        return "The budget sets that number."
    if plan.changes and plan.gpu_count > plan.changes.fresh_gpu_count:
        return "A smaller fleet would take more changes."
    sizes: Counter[str] = Counter()
    for entry in (entry for gpu in plan.gpus for entry in gpu.slices):
        sizes[entry.group] += slice_size(entry.slice) or 7
    ((name, size),) = sizes.most_common(1)
    model, rules = plan.sizes[name], plan.rules
    workloads = [workload for workload, result in plan.predicted.items() if result.group == name]
    unit = "sessions/s" if model.sessions else "/s"
    load = number(model.rate, unit)
    if stretch := model.stretch:
        when = stretch.date or f"{clock(stretch.start_s)} into the trace"
        timed = any(plan.traffic[w].trace for w in workloads)
        load = number(stretch.mean_rps, unit) + f" in the {duration(stretch.length_s)} from {when}" * timed
        if stretch.peak_rps > _BURST * stretch.mean_rps:
            load += f", with a burst of {number(stretch.peak_rps, '/s')}"
    slos = dict.fromkeys(plan.predicted[w].slo for w in workloads if plan.predicted[w].slo)
    slos |= dict.fromkeys(
        f"its {number(ms, 'ms')} of {chain.bound}"
        for chain in plan.chains
        for step, ms in chain.budgets_ms.items()
        if plan.predicted[step].group == name and step != chain.last
    )
    need = plan.explanation.pools[name] if plan.explanation else None
    own = {bound.label: bound.label for workload in workloads for bound in plan.predicted[workload].bounds}
    own |= {
        str(chain.budget(step)): f"{chain.budget(step)}, its budget in {chain.bound}"
        for chain in plan.chains
        for step in chain.budgets_ms.keys() & set(workloads)
    }
    deciding = own.get(need.bound or "") if need and len(own) > 1 else None
    within = f"{deciding}, which is the bound that decides" if deciding else listing(list(slos), 3)
    needs = [f"within {within}"] * bool(slos)
    needs += [f"with {rules.headroom:.0%} of headroom"] * bool(rules.headroom)
    needs += [f"after the loss of any one {rules.lost_unit}"] * bool(rules.loss)
    share = f"takes the most, {size / sizes.total():.0%}" if len(sizes) > 1 else "sets that number"
    setter = f"{named(name, workloads)} {share}"
    return f"{setter}: {', '.join([load, *needs])}."


def named(pool: str, workloads: Sequence[str]) -> str:
    """With its workloads, where they go by other names."""
    if list(workloads) == [pool]:
        return f"'{pool}'"
    return f"'{pool}' (workload{'s' * (len(workloads) > 1)} {listing([repr(name) for name in workloads], 3)})"


def margin(plan: Plan) -> str | None:
    rules = plan.rules
    if not plan.fits:
        return None
    rule = "by the --latency-share rule" if rules.latency_share else "within its SLOs"
    rule += f", after the loss of any one {rules.lost_unit}" * bool(rules.loss)
    rule += f". That uses up its {rules.headroom:.0%} of headroom" * bool(rules.headroom)
    fleet = "By the profile, which the live run did not bear out, the" if plan.confirmed is False else "The"
    return f"{fleet} fleet can take {percent(plan.holds, 0)} of the traffic {rule}."


def least(plan: Plan) -> str | None:
    """Whether a smaller fleet could do."""
    rules = plan.rules
    if not plan.fits:
        return None
    if rules.gpu_budget:
        return _needed(plan)
    fresh = plan.changes.fresh_gpu_count if plan.changes else plan.gpu_count
    if rules.minimise != "gpus" or plan.gpu_count > max(fresh, plan.lower_bound):
        return f"No fleet of under {plural(plan.lower_bound, plan.unit)} is enough."
    if plan.gpu_count > plan.lower_bound:
        return f"No smaller fleet was found, though one of {plan.lower_bound:,} is not ruled out."
    kind = " of whole nodes" * bool(rules.gpus_per_node) + " that is cut alike" * rules.uniform
    return f"No smaller fleet{kind} is enough{', with one model a slice' * (len(plan.sizes) > 1)}."


def assumed(plan: Plan) -> str | None:
    speeds = [
        f"{name} is {one.speedup:g} times as fast as {one.like}" for name, one in plan.rules.assume.items()
    ]
    return f"It is assumed that {listing(speeds)}." if speeds else None


def uniformity(plan: Plan) -> str | None:
    if not (free := plan.free_cutting):
        return None
    lead = f"Every {plan.unit} of a type is cut alike."
    if free.holds:
        return f"{lead} Cut freely, the budget could take {percent(free.holds, 0)} of the traffic."
    count = plan.changes.fresh_gpu_count if plan.changes else plan.gpu_count
    more, cost = count - free.gpu_count, ""
    own = None if plan.changes else plan.cost_per_hour
    if own and free.cost_per_hour and not math.isclose(own, free.cost_per_hour):
        cost = f", for {money(free.cost_per_hour)} an hour in place of {money(own)}"
    price = (
        f"That takes {plural(more, 'more ' + plan.unit)}" if more > 0 else f"That takes no more {plan.unit}s"
    )
    return f"{lead} {price} than free cutting, which needs {free.gpu_count:,}{cost}."


def speed_margin(plan: Plan) -> str | None:
    if not plan.speed_margin:
        return None
    work = "servers" if plan.tokens else "batches"
    sized = f"It is sized for {work} up to {percent(plan.speed_margin.slower, 0)} slower than profiled"
    if plan.margin_assumed:
        return f"{sized}. Where the profile shows no drift, a margin of {ASSUMED_MARGIN:.0%} is assumed."
    fit = " and the error of its fit" * bool(plan.tokens)
    return f"{sized}, which allows for the profile's drift{fit}."


def token_basis(plan: Plan) -> str | None:
    if not (costs := plan.tokens.values()):
        return None
    notes = ["These are means over all of the traffic, with the fleet always on."]
    if any(size.sessions for size in plan.sizes.values()):
        notes.append("A turn's prompt counts without its history.")
    if any(own.j_per_million or own.cost_per_million for own in costs):
        notes.append(
            "A million tokens are those of answers, or of prompts for a model with no output. Slices share "
            f"their {plan.unit} by size, which is an estimate."
        )
    absent = (reason for own in costs for reason in (own.energy_absent, own.cost_absent) if reason)
    return " ".join([*notes, *dict.fromkeys(absent)])


def on_times(plan: Plan) -> str:
    rules, notes = plan.rules, []
    if rules.loss or rules.headroom:
        lost = f" and no {rules.lost_unit} lost" * bool(rules.loss)
        notes.append(f"All of this is with the scenario's own traffic{lost}.")
    if any(result.latency_range_ms for result in plan.predicted.values()):
        notes.append(
            "Bounds are judged at the slow end of the drift, and the other times are at the usual speed. "
            "The ranges allow for drift, stalls and one run's chance."
        )
    return " ".join(notes)


def left_out(plan: Plan) -> list[str]:
    return [
        f"{own.slice}{where} is left out for '{own.group}'. {own.reason}"
        for own in plan.left_out
        for where in [f" of {own.gpu_type}" * (own.gpu_type != CPU)]
    ]


def untried(plan: Plan) -> str | None:
    return "It has not been run. `migload confirm` tries it live." if plan.fits else None


def marked(plan: Plan, label: str) -> str:
    return label + _ASSUMED * (plan.origin.kind == "assumed")


def saving(plan: Plan) -> str | None:
    if not (hourly := plan.hourly):
        return None
    hours, fewest, most = len(hourly.gpus), min(hourly.gpus), max(hourly.gpus)
    saving = marked(plan, f"{hourly.saving:.0%}")
    if fewest == plan.gpu_count:
        return "Every hour needs the whole fleet, so scaling with the traffic would save nothing."
    whole = "node" if plan.rules.gpus_per_node and plan.rules.loss != "gpu" else plan.unit
    when = f", from {hourly.busiest_at}," if hourly.busiest_at else ""
    turns = f" No hour needs all {plan.gpu_count:,}, since the models peak at different times."
    turns *= most < plan.gpu_count and _for_unlike_peaks(plan) >= 0.5
    return (
        f"The busiest hour{when} needs {most:,} of these {plan.unit}s, and the quietest {fewest:,}.{turns} "
        f"Scaling by the hour would save {saving} of the "
        f"{plan.unit}-hours: {sum(hourly.gpus):,} in place of {hours * plan.gpu_count:,}. That only turns "
        f"whole {whole}s off, cut as they are."
    )


def _for_unlike_peaks(plan: Plan) -> float:
    steps = itertools.pairwise(plan.explanation.steps if plan.explanation else ())
    return sum(step.gpus - before.gpus for before, step in steps if step.cause == "apart")


def hardware(gpu: PlannedGpu) -> str:
    return str(Hardware(gpu.type, gpu.power_limit_w, gpu.clock_mhz)) + _ASSUMED * gpu.assumed


def method(plan: Plan) -> list[str]:
    rules = plan.rules
    capacity = (
        "A slice's capacity is the highest rate at which its simulated latencies meet the SLO with a margin, "
        "under the workload's own arrivals."
    )
    if rules.latency_share:
        capacity = (
            f"A setting is allowed if a full batch takes under {rules.latency_share:g} of the SLO bound, "
            "and its capacity is then its full throughput."
        )
    sizing = [capacity, "A model's traffic is split at random, in proportion to its slices' capacities."]
    if plan.tokens:
        sizing.append(
            "A token server is also kept away from saturation, and minutes with the most tokens count among "
            "the busiest. Where a workload has turns, its rates are sessions a second."
        )
    if rules.headroom:
        sizing.append(f"The fleet is sized for {rules.headroom:.0%} more traffic than the scenario has.")
    if any(model.stretch for model in plan.sizes.values()):
        sizing.append(
            "Each model is sized for its own busiest minutes, as if they went on, and scenario.yaml plays "
            "the minute that decided its slices. The counts by hour leave out the time to start servers."
        )
    if any(result.end_to_end_ms for result in plan.predicted.values()):
        sizing.append(
            "Each step of a chain is sized for its budget, which is its part of the end-to-end bound. The "
            "steps are then simulated together, and one that overruns its budget gets more slices. With "
            "traces, scenario.yaml plays one minute for all of them."
        )
    if plan.what_if or (plan.explanation and plan.explanation.others):
        sizing.append("Fleets other than the plan's are sized in the same way, but not simulated again.")
    if plan.changes:
        sizing.append(
            "The steps are simulated with each model on the slices that it has at its lowest point. Any "
            "other fleet on this page is planned from nothing."
        )
    source = [
        f"{'Step' if plan.tokens else 'Batch'} times come from {plan.profile}.",
        "The predictions come from simulating the finished plan with new random seeds.",
    ]
    if not plan.live_runs:
        source.append("Nothing here was measured on this fleet.")
    if plan.estimated_w:
        source.append("Power is estimated from the profile's, by how busy each slice is.")
    return [" ".join(sizing), " ".join(source)]
