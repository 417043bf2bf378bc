"""Which workloads of a model share slices.

Unlike lengths break each other's batches, and one tight SLO holds back all that queues with it, so apart
they may need fewer GPUs.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from migload.common.errors import BadInput
from migload.load.inputs.lengths import lengths_of
from migload.planning.demand.pool import Pool, step_bounds
from migload.planning.format.fleet import PlannedChain
from migload.planning.plan import NoPlan
from migload.planning.problem import Problem
from migload.planning.sizing.candidates import Candidates
from migload.scenario.schema import Scenario
from migload.scenario.takers import takes
from migload.scenario.workload import Workload

_MOST_POOLS = 8

_Split = Mapping[str, tuple[Pool, ...]]
"""By model."""


def cheapest_pools(problem: Problem, chains: Sequence[PlannedChain]) -> list[Pool]:
    """By rough sizes. A model's workloads share its slices unless keeping them apart costs less."""
    scenario, rules = problem.scenario, problem.rules

    gpus = rules.existing.gpus if rules.existing else []
    takers = {(tuple(s.models), s.workloads and tuple(s.workloads)) for gpu in gpus for s in gpu.slices}
    served = {model for models, _ in takers for model in models}

    def taken_by(workload: Workload) -> Hashable:
        """A model that has slices already keeps its pools."""
        return frozenset(taker for taker in takers if takes(workload, *taker))

    @cache
    def pool(places: tuple[int, ...]) -> Pool:
        return Pool.of(problem, [scenario.workloads[at] for at in places], chains)

    def split_by(key: Callable[[Workload], Hashable]) -> _Split:
        keys = {model: taken_by if model in served else key for model in scenario.model_names}
        return {model: tuple(map(pool, _grouped(scenario, model, own))) for model, own in keys.items()}

    def sized(split: _Split) -> tuple[float, dict[str, float]]:
        """The whole fleet's cost, and each model's compute slices."""
        with suppress(NoPlan, BadInput):
            packer = Candidates(problem, _pools(split), rough=True).packer()
            compute = {
                model: sum(min(c.least_compute for c in packer.choices if c.model == p.name) for p in own)
                for model, own in split.items()
            }
            return sum(compute.values()) if rules.gpu_budget else packer.least_cost(
                rules.time_limit_s / 4
            ), compute
        return math.inf, dict.fromkeys(split, math.inf)

    keys = (lambda _: None, _lengths, lambda w: (_lengths(w), w.batch, step_bounds(w, chains)))
    splits = list(map(split_by, keys))
    splits = [split for at, split in enumerate(splits) if split not in splits[:at]]
    if len(splits) == 1:
        return _pools(splits[0])
    sizes, tried = list(map(sized, splits)), range(len(splits))
    mixed = {model: splits[min(tried, key=lambda at: sizes[at][1][model])][model] for model in splits[0]}
    if mixed not in splits:
        splits.insert(1, mixed)
        sizes.insert(1, sized(mixed))
    return _pools(min(zip(splits, sizes, strict=True), key=lambda pair: pair[1][0])[0])


def _pools(split: _Split) -> list[Pool]:
    return [pool for own in split.values() for pool in own]


def _lengths(workload: Workload) -> Hashable:
    if workload.api:
        return workload.api, workload.prompt_tokens, workload.data
    return frozenset(lengths_of(workload))


def _grouped(scenario: Scenario, model: str, key: Callable[[Workload], Hashable]) -> list[tuple[int, ...]]:
    own = {at: workload for at, workload in enumerate(scenario.workloads) if workload.model == model}
    keys = {at: key(workload) if len(own) > 1 else None for at, workload in own.items()}
    few, groups = len(set(keys.values())) <= _MOST_POOLS, dict[Hashable, list[int]]()
    for at in own:
        groups.setdefault(few and keys[at], []).append(at)
    return list(map(tuple, groups.values()))
