"""The cheapest mix of on-demand and spot GPUs that keeps a plan's capacity for a share of the time."""

from dataclasses import dataclass, replace

from pydantic import Field

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.files import Document, Record
from migload.planning.plan import Plan
from migload.results.manifest import Origin
from migload.spot.serve.fleet import MAX_SPOT_GPUS, Capacities, Losses, SpotFleet, TraceLosses

# The search looks this far past its answer, in cost and in risk, to show what more safety would cost.
_DEARER = 1.25
_SAFER = 0.1
_TOLERANCE = 1e-12


class Mix(Record):
    on_demand: int
    spot: int
    cost_per_hour: float
    attainment: float
    """The share of the time in which the worst-off model has the capacity for its SLO."""
    holds: bool


class ChosenMix(Mix):
    on_demand_gpus: list[int]
    spot_gpus: list[int]
    """Indexes into the plan's GPUs. One that comes twice has a spare with the same layout."""
    models: dict[str, float]
    """Each model's attainment."""


class Backtest(Record):
    """The choice that the first half of a trace leads to, scored on both halves."""

    first_half: Mix
    second_half: Mix


class SpotServing(Document):
    origin: Origin = Field(default_factory=lambda: Origin(kind="simulated"))
    target: float
    on_demand_price: float
    spot_price: float
    best: ChosenMix
    all_on_demand: Mix
    all_spot: Mix | None
    """With as many spares as hold the target, or else the safest one tried. None if the pool is too small."""
    plan_on_spot: Mix | None
    """The plan's GPUs as spot, with no spare."""
    frontier: list[Mix]
    """The mixes tried that no other beats in both cost and attainment."""
    backtest: Backtest | None = None
    warnings: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class SpotMarket:
    on_demand_price: float
    spot_price: float
    losses: Losses


def plan_spot_serving(plan: Plan, market: SpotMarket, target: float) -> SpotServing:
    if len(plan.gpus) > MAX_SPOT_GPUS:
        raise BadInput(
            f"The plan has over {MAX_SPOT_GPUS:,} GPUs, which is the limit here. Split it by model."
        )
    if len(types := sorted({gpu.type for gpu in plan.gpus})) > 1:
        raise BadInput(
            f"The plan mixes {' and '.join(types)}, and the prices and losses are those of one type. "
            "Give `migload plan` one --gpu-type."
        )
    if plan.missed or plan.confirmed is False:
        raise BadInput(
            "The plan misses its SLOs even with every GPU up. Plan again, without --gpus or --latency-share."
        )
    capacities = Capacities.of(plan)
    mixes = _search(capacities, market, target)
    only_spot = [mix for mix in mixes if not mix.on_demand]
    result = SpotServing(
        target=target,
        on_demand_price=market.on_demand_price,
        spot_price=market.spot_price,
        best=_cheapest(mixes),
        all_on_demand=next(mix for mix in mixes if not mix.spot),
        all_spot=_cheapest(only_spot) if only_spot else None,
        plan_on_spot=only_spot[0] if only_spot else None,
        frontier=_frontier(mixes),
    )
    if "made-up" in plan.profile_origins:
        result.warnings.append(
            "The plan rests on a made-up profile, so this says nothing about real hardware."
        )
    if isinstance(market.losses, TraceLosses):
        result.backtest = _backtest(capacities, market, market.losses, target)
        result.warnings += _trace_warnings(result, market.losses, capacities.node_gpus)
    return result


def _search(capacities: Capacities, market: SpotMarket, target: float) -> list[ChosenMix]:
    order = capacities.by_need()
    ceiling = len(order) * capacities.node_gpus * market.on_demand_price
    mixes = []
    for count in range(len(order) + 1):
        before = None
        for fleet, attainments in capacities.grow(order[:count], market.losses):
            mixes.append(mix := _mix(capacities, fleet, attainments, market, target))
            if mix.holds:
                ceiling = min(ceiling, _DEARER * mix.cost_per_hour)
            # The all-spot fleet is shown whatever it costs, so it grows until it holds or no spare helps.
            stalled = before is not None and attainments.sum() - before < 1e-7
            hopeless = stalled and (mix.attainment > 0.01 or mix.cost_per_hour > ceiling)
            enough = mix.cost_per_hour > ceiling and (count > 0 or mix.holds)
            if enough or hopeless or 1 - mix.attainment <= _SAFER * (1 - target):
                break
            before = attainments.sum()
    return mixes


def _mix(
    capacities: Capacities, fleet: SpotFleet, attainments: Floats, market: SpotMarket, target: float
) -> ChosenMix:
    on_demand, spot = capacities.gpus(fleet.on_demand), capacities.gpus(fleet.spot)
    billed = len(spot) * market.losses.paid_share
    return ChosenMix(
        on_demand=len(on_demand),
        spot=len(spot),
        cost_per_hour=len(on_demand) * market.on_demand_price + billed * market.spot_price,
        attainment=float(attainments.min()),
        holds=bool(attainments.min() >= target - _TOLERANCE),
        on_demand_gpus=on_demand,
        spot_gpus=spot,
        models=dict(zip(capacities.models, attainments.tolist(), strict=True)),
    )


def _cheapest(mixes: list[ChosenMix]) -> ChosenMix:
    """The cheapest that holds, or else the cheapest of the safest."""
    return min(mixes, key=lambda mix: (0 if mix.holds else round(2 - mix.attainment, 4), mix.cost_per_hour))


def _frontier(mixes: list[ChosenMix]) -> list[Mix]:
    frontier: list[Mix] = []
    for mix in sorted(mixes, key=lambda mix: (mix.cost_per_hour, -mix.attainment)):
        if not frontier or mix.attainment > frontier[-1].attainment + _TOLERANCE:
            frontier.append(mix)
    return frontier


def _backtest(capacities: Capacities, market: SpotMarket, losses: TraceLosses, target: float) -> Backtest:
    trace = losses.trace
    first, second = trace.between(0, trace.length_s / 2), trace.between(trace.length_s / 2, trace.length_s)
    past = replace(market, losses=replace(losses, trace=first, size=max(1, first.peak)))
    future = replace(market, losses=replace(losses, trace=second))
    choice = _cheapest(_search(capacities, past, target))
    fleet = SpotFleet(capacities.nodes(choice.on_demand_gpus), capacities.nodes(choice.spot_gpus))
    scored = _mix(capacities, fleet, capacities.attainments(fleet, future.losses), future, target)
    return Backtest(first_half=choice, second_half=scored)


def _trace_warnings(result: SpotServing, losses: TraceLosses, node_gpus: int) -> list[str]:
    warnings = []
    if result.backtest and not result.backtest.second_half.holds:
        warnings.append(
            "The choice made from the first half of the trace misses the target on its second half, so this "
            "market's past is a poor guide. Use a longer trace, or take a safer mix from the list."
        )
    if result.plan_on_spot is None or result.best.spot + node_gpus > losses.pool:
        warnings.append(
            f"The trace never has more than {losses.pool} GPUs up, so no mix with more spot GPUs was tried. "
            "Use a trace of a larger pool, or --preemption-rate."
        )
    if losses.trace.length_s < 86400:
        warnings.append(
            "The trace covers less than a day, so it may lack the worst losses. Use a longer one."
        )
    return warnings
