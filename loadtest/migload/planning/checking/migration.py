"""The steps from a fleet that exists to a planned one, simulated where each pool has least."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from migload.planning.checking.forecast import Forecaster
from migload.planning.packing.milp import SliceOption
from migload.planning.packing.placement import SLACK, PlacedGpu, shares
from migload.planning.packing.steps import Edit, in_service, ordered_edits
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.standing import sharing_pools

_LOWER_LOADS = (1, 0.98, 0.95, 0.9, 0.8, 0.7, 0.5, 0.25)


class Migration(NamedTuple):
    before: Sequence[PlacedGpu]
    edits: list[Edit]
    safe_at: dict[str, float]
    """By each pool that the old fleet serves: the share of its traffic that every step holds, up to 1."""
    fresh_gpus: int
    unknown: list[str]
    """The pools that may hold more than that, on old slices that they share."""


def checked_migration(
    candidates: Candidates,
    forecasters: Sequence[Forecaster],
    before: Sequence[PlacedGpu],
    after: Sequence[PlacedGpu],
    fresh_gpus: int,
) -> Migration:
    """The steps may use up the headroom and the reserve for a loss, unless they then miss in simulation."""
    rules, (old, _), (new, _) = candidates.problem.rules, shares(before), shares(after)
    load, served = 1 + rules.headroom, {choice.model for gpu in before for choice in gpu.slices}
    tries, sharing = [], sharing_pools(candidates)
    for most in (1 / load, math.inf):
        floors = {name: min(most, old[name], share) for name, share in new.items()}
        edits = ordered_edits(before, after, floors)
        by_capacity = {
            name: share and min(1, load * share + SLACK) for name, share in floors.items() if name in served
        }
        safe_at, least = dict(by_capacity), _least_slices(before, edits)
        for forecaster in forecasters if edits and not rules.latency_share else ():
            names = [pool.name for pool in forecaster.pools]
            if not all(safe_at.get(name) for name in names):
                continue
            slices = {name: list(map(candidates.offer, least[name])) for name in names}
            loads = (factor * min(safe_at[name] for name in names) for factor in _LOWER_LOADS)
            held = next((load for load in loads if not forecaster.forecast(slices, load).missed), 0)
            safe_at |= dict.fromkeys(names, held)
        unknown = sorted(name for name in sharing if safe_at.get(name, 0) < 1)
        tries.append(Migration(before, edits, dict.fromkeys(unknown, 0.0) | safe_at, fresh_gpus, unknown))
        if safe_at == by_capacity:
            break
    return max(tries, key=lambda migration: sum(migration.safe_at.values()))


def _least_slices(before: Sequence[PlacedGpu], edits: Sequence[Edit]) -> Mapping[str, list[SliceOption]]:
    """Each pool's slices at the moment when they hold least."""
    least: dict[str, tuple[float, Counter[SliceOption]]] = {}
    for serving in in_service(before, edits):
        for name in {choice.model for choice in serving}:
            own = Counter({c: count for c, count in serving.items() if c.model == name and c.share})
            if (share := sum(c.share * count for c, count in own.items())) < least.get(name, [math.inf])[0]:
                least[name] = share, own
    return {name: list(own.elements()) for name, (_, own) in least.items()}
