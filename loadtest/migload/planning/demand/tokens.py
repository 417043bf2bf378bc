"""The work behind requests to a token server. A minute of long prompts may need more than a busier one."""

from collections.abc import Sequence

import numpy as np

from migload.common.arrays import Floats
from migload.load.inputs.asks import asks_of
from migload.load.inputs.blocks import Ints
from migload.load.schedules.replay import Replay
from migload.readers.traffic.recording import RateCurve
from migload.results.sessions import session_s
from migload.scenario.workload import Workload
from migload.simulation.refusals import TOKEN_EFFORT
from migload.simulation.seam import Setting


def by_row(workload: Workload, seed: int) -> bool:
    """Whether its requests have the lengths of its trace's rows."""
    return bool(workload.api) and asks_of(workload, seed).by_row


def effort(workloads: Sequence[Workload]) -> int:
    """What one of their requests costs to simulate, in requests to Triton. Samples are that much shorter."""
    return TOKEN_EFFORT if any(workload.api for workload in workloads) else 1


def mean_turns(workloads: Sequence[Workload], seed: int) -> float:
    return max(asks_of(workload, seed).mean_turns if workload.turns else 1 for workload in workloads)


def filling_s(setting: Setting) -> float:
    """How long a token server takes to have its usual sessions and answers under way, from idle."""
    if not (workloads := [workload for workload in setting.model.workloads if workload.api]):
        return 0.0
    answer_s = min(setting.loaded_s, setting.model.scenario.timeout)
    return answer_s + max(
        session_s(workload, setting.model.scenario.seed, answer_s) for workload in workloads
    )


def token_curves(workload: Workload, arrivals: RateCurve, seed: int) -> list[RateCurve]:
    """The new tokens of its prompts, and those of its answers. A session's all count at its start."""
    asks = asks_of(workload, seed)
    each = [np.add.reduceat(own, asks.starts[:-1]) for own in (asks.new_tokens, asks.outputs)]
    means = [float(tokens.mean()) for tokens in each]
    counts = [arrivals.counts * mean for mean in means]
    if asks.by_row:
        edges = np.append(np.searchsorted(Replay(workload).logged_s(), arrivals.times_s[:-1]), asks.count)
        counts = [_weighed(arrivals.counts, tokens, edges) for tokens in each]
    return [
        arrivals._replace(counts=own, tail_rps=arrivals.tail_rps * mean)
        for own, mean in zip(counts, means, strict=True)
    ]


def _weighed(counts: Floats, tokens: Ints, edges: Ints) -> Floats:
    """Each step of a curve, by the mean of the rows between its edges. One with none is like those around."""
    held = np.flatnonzero(np.diff(edges))
    means = np.add.reduceat(tokens, edges[held]) / np.diff(edges)[held]
    return np.append(0, np.cumsum(np.diff(counts) * np.interp(np.arange(len(counts) - 1), held, means)))
