"""What a fleet would take if the workloads of many lengths were padded, so that Triton could batch them."""

from collections.abc import Mapping
from contextlib import suppress

from migload.common.errors import BadInput
from migload.load.inputs.lengths import lengths_of
from migload.planning.format.outlook import Padding
from migload.planning.plan import NoPlan, Plan
from migload.planning.problem import Problem
from migload.planning.sizing.candidates import Candidates
from migload.planning.sizing.pooling import cheapest_pools
from migload.scenario.workload import Workload


def best_padding(problem: Problem, plan: Plan, deratings: Mapping[str, float] = {}) -> Padding | None:
    """One length, or buckets if those take fewer GPUs. None where padding has nothing to offer."""
    scenario = problem.scenario
    lengths = {w.name: sorted(filter(None, lengths_of(w))) for w in scenario.workloads if not w.api}
    varied = [w for w in scenario.workloads if len(set(lengths.get(w.name, ()))) > 1]
    if not varied or plan.rules.latency_share:
        return None
    single = {w.name: [_longest(w, lengths[w.name])] for w in varied}
    buckets = {name: _buckets(lengths[name], top) for name, (top,) in single.items()}
    best = None
    for pads in [single] if buckets == single else [single, buckets]:
        with suppress(NoPlan, BadInput):
            option = _sized(problem, plan, deratings, pads)
            best = option if option and (best is None or option.gpu_count < best.gpu_count) else best
        if best and best.gpu_count == 1:
            break
    # Those who pad already need to hear only of a saving.
    return best if best and (best.gpu_count < plan.unpadded_gpus or not all(w.pad for w in varied)) else None


def _longest(workload: Workload, lengths: list[int]) -> int:
    """So that nothing more is cut. A distribution may reach further than the draws from it."""
    drawn = workload.length and not (workload.pad or workload.data)
    return workload.length.longest if workload.length and drawn else lengths[-1]


def _buckets(lengths: list[int], top: int) -> list[int]:
    """Powers of two, from the one that holds most inputs. Each further shape breaks more batches."""
    usual = lengths[round(0.9 * (len(lengths) - 1))]
    powers = (1 << bits for bits in range((usual - 1).bit_length(), top.bit_length()))
    return [*(size for size in powers if 3 * size < 2 * top), top]


def _sized(
    problem: Problem, plan: Plan, deratings: Mapping[str, float], pads: Mapping[str, list[int]]
) -> Padding | None:
    """The scenario as the user would write it, after this advice."""
    scenario = problem.scenario
    workloads = (w.model_copy(update={"pad": tuple(pads.get(w.name, w.pad))}) for w in scenario.workloads)
    padded = problem._replace(scenario=scenario.model_copy(update={"workloads": tuple(workloads)}))
    candidates = Candidates(padded, cheapest_pools(padded, plan.chains))
    candidates.derate_workloads(deratings)
    own = (offer for offer in candidates.offers.values() if any(w.name in pads for w in offer.pool.workloads))
    if not any(offer.setting.gains_from_padding for offer in own):
        return None
    gpus = candidates.packer().cheapest(plan.rules.time_limit_s / 2)
    return Padding(pads=dict(pads), gpu_count=len(gpus))
