"""When Triton would answer each request: queues and their batch times in, finishing times out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.simulation.batcher.config import Batching
from migload.simulation.batcher.loops import (
    INSTANCE,
    LINK,
    NONE,
    QUEUE,
    REQUEST,
    SLICE,
    STEP,
    STEPS_PER_S,
    WAIT,
    run_greedy,
    run_slices,
)
from migload.simulation.batcher.times import BatchTimes
from migload.simulation.seam import Calls

_NOISE_DRAWS = 1 << 16
_SPEED_STEPS = 1 << 14
# Half of a profile's drift, by variance, passes in about this long. The rest outlasts a run. A profile of
# some minutes cannot show what is slower still, which is taken to be as large as each of those halves.
_SPELL_S = 1.0


@dataclass(frozen=True)
class Queue:
    """One model in one server. Queues with the same `slice` and another `model` slow each other down."""

    batching: Batching
    times: BatchTimes
    slice: int = 0
    model: str = ""
    weight: float = 1.0
    server: int | None = None
    """Queues of one server have the same. By default, it has no other."""


class Queued(NamedTuple):
    """Requests in order of arrival. A plain number stands for the same value in every request."""

    at_s: Floats
    size: NDArray[Any] | int = 1
    shape: NDArray[Any] | int = 0
    queue: NDArray[Any] | int = 0
    """An index of the queues, or ~r to take the one of `choices[r]` with the fewest open requests."""


class Served(NamedTuple):
    done_s: Floats
    queue: NDArray[Any] | int
    batches: list[int]
    """For each queue, as is `busy_s`."""
    busy_s: list[float]


def serve(
    queues: Sequence[Queue],
    requests: Queued,
    seed: int = 0,
    choices: Sequence[Sequence[int]] = (),
    timeout_s: float = math.inf,
) -> Served:
    """Play the requests through. Queues come in order of `slice`, and no request exceeds its `max_batch`.

    A client cancels its request after `timeout_s`. The dynamic batcher then drops it from its queue, whereas
    a model with no batcher still runs it.
    """
    noise, spells = _luck(queues, seed)
    first = queues[0].batching
    alike = all(isinstance(column, int) for column in requests[1:]) and len(queues) == 1 and not choices
    if alike and not (first.delay_s or first.preferred or queues[0].times.reshape_s):
        served = _serve_greedily(queues[0], requests, noise, spells)
        # The fast loop cannot drop requests.
        if timeout_s == math.inf or not (first.dynamic and (served.done_s - requests.at_s > timeout_s).any()):
            return served
    return _serve_rows(queues, _rows(requests), seed, choices, timeout_s)


def serve_chains(
    queues: Sequence[Queue],
    requests: Queued,
    calls: Calls,
    seed: int,
    choices: Sequence[Sequence[int]],
    timeout_s: float,
) -> Served:
    """The same where answers call for more requests, whose times and chains it fills in."""
    rows, scheduled = _rows(requests), int(np.searchsorted(requests.at_s, np.inf))
    links, steps = np.zeros(len(rows), LINK), np.zeros(len(calls.waits), STEP)
    links["step"], links["chain"] = calls.workloads, calls.chains
    steps["row"] = scheduled + np.searchsorted(calls.workloads[scheduled:], np.arange(len(steps)))
    ends = np.cumsum([0, *(len(own.answers) for own in calls.waits)])
    steps["timeout"], steps["first_wait"] = timeout_s, ends[:-1]
    waits = np.zeros(ends[-1], WAIT)
    waits["at"] = np.concatenate([own.earliest_s for own in calls.waits])
    waits["lag"] = np.concatenate([own.lag_s for own in calls.waits])
    waits["answers"] = np.concatenate([own.answers for own in calls.waits])
    followers = [[at for at, own in enumerate(calls.waits) if n in own.after] for n in range(len(steps))]
    chains = scheduled, steps, _padded(followers), waits, links
    served = _serve_rows(queues, rows, seed, choices, timeout_s, chains)
    requests.at_s[:], calls.chains[:] = rows["at"], links["chain"]
    return served


def _luck(queues: Sequence[Queue], seed: int) -> tuple[Floats, Floats]:
    return _shifted(max(q.times.variation for q in queues), max(q.times.drift for q in queues), seed)


@lru_cache(maxsize=8)
def _shifted(variation: float, drift: float, seed: int) -> tuple[Floats, Floats]:
    """Each seed reads the same two long tables from another place, which is far cheaper than new draws."""
    shift = int(np.random.default_rng(seed).integers(_NOISE_DRAWS))
    return np.roll(_noise(variation), shift), np.roll(_spells(drift), shift)


@lru_cache(maxsize=64)
def _noise(variation: float) -> Floats:
    """Gamma draws with mean 0 and deviation 1: nearly normal for a small variation, exponential for 1."""
    if not variation:
        return np.zeros(1)
    draws = np.random.default_rng(0x6E6F).gamma(variation**-2, size=_NOISE_DRAWS)
    return np.asarray((draws - draws.mean()) / draws.std())


@lru_cache(maxsize=64)
def _spells(drift: float) -> Floats:
    """What multiplies the batch times in each step of time: an Ornstein-Uhlenbeck process, in logarithms."""
    if not drift:
        return np.ones(1)
    memory = np.exp(-np.arange(_SPEED_STEPS) / (STEPS_PER_S * _SPELL_S))
    shocks = np.random.default_rng(0x6472).normal(size=_SPEED_STEPS)
    logs = np.fft.irfft(np.fft.rfft(shocks) * np.fft.rfft(memory))
    return np.asarray(np.exp(drift / math.sqrt(2) * (logs - logs.mean()) / logs.std()))


def _serve_greedily(queue: Queue, requests: Queued, noise: Floats, spells: Floats) -> Served:
    batching, times = queue.batching, queue.times
    counts = np.arange(batching.max_batch // int(requests.size) + 1 if batching.dynamic else 2)
    cells = (requests.shape, counts * requests.size)
    mean, spread, relief = (table[cells] for table in times.tables)
    free, done = np.zeros(batching.instances), np.empty(len(requests.at_s))
    mean += counts * times.request_s
    batches, busy_s = run_greedy(requests.at_s, mean, spread, relief, times.idle_s, noise, spells, free, done)
    if times.transit_s:
        done += times.transit_s
    return Served(done, 0, [batches], [busy_s])


def _rows(requests: Queued) -> NDArray[Any]:
    rows = np.zeros(len(requests.at_s), REQUEST)
    rows["at"], rows["size"], rows["shape"], rows["queue"] = requests
    rows["next"] = NONE
    return rows


def _serve_rows(
    queues: Sequence[Queue],
    rows: NDArray[Any],
    seed: int,
    choices: Sequence[Sequence[int]],
    timeout_s: float,
    chains: tuple[int, *tuple[NDArray[Any], ...]] | None = None,
) -> Served:
    """Event by event. `chains` are the last five arguments of `run_slices`."""
    states, slices = _initial_state(queues)
    # A microsecond more, so that rounding cannot turn a dropped request into one answered just in time.
    states["timeout"] = [timeout_s + 1e-6 if queue.batching.dynamic else math.inf for queue in queues]
    instances = np.zeros(states["instances"].sum(), INSTANCE)
    instances["queue"] = np.repeat(np.arange(len(queues)), states["instances"])
    padded = _padded(choices)
    busy_instances, outstanding = np.zeros((2, len(queues)), np.int64)
    chains = chains or (len(rows), np.zeros(0, STEP), _padded([]), np.zeros(0, WAIT), np.zeros(0, LINK))
    tables = (*_tables(queues), *_luck(queues, seed))
    run_slices(rows, states, instances, slices, busy_instances, outstanding, padded, *tables, *chains)
    # A follower that was never sent may have no queue.
    done_s = rows["done"] + states["transit"].take(rows["queue"], mode="clip")
    return Served(done_s, rows["queue"], states["batches"].tolist(), states["busy"].tolist())


def _padded(lists: Sequence[Sequence[int]]) -> NDArray[Any]:
    padded = np.full((len(lists), max(map(len, lists), default=0)), NONE)
    for row, indexes in zip(padded, lists, strict=True):
        row[: len(indexes)] = indexes
    return padded


def _preferred(batching: Batching) -> Sequence[int]:
    """Without a batcher, every size is as good as any other and none is worth growing to."""
    return batching.preferred or [batching.max_batch] if batching.dynamic else [0]


def _initial_state(queues: Sequence[Queue]) -> tuple[NDArray[Any], NDArray[Any]]:
    states = np.zeros(len(queues), QUEUE)
    models: dict[tuple[int, str], int] = {}
    servers: dict[int, int] = {}
    for index, (state, queue) in enumerate(zip(states, queues, strict=True)):
        batching = queue.batching
        state["server"] = index if queue.server is None else servers.setdefault(queue.server, index)
        state["model"] = models.setdefault((queue.slice, queue.model), len(models))
        state["max_batch"], state["instances"] = batching.max_batch, batching.instances
        state["delay"], state["weight"] = batching.delay_s * batching.dynamic, queue.weight
        state["max_preferred"], state["idle"] = max(_preferred(batching)), queue.times.idle_s
        state["reshape"], state["transit"] = queue.times.reshape_s, queue.times.transit_s
    states["first_instance"] = np.cumsum(states["instances"]) - states["instances"]
    states["head"] = states["cursor"] = NONE
    states["due"] = np.inf
    _, firsts, states["slice"] = np.unique([q.slice for q in queues], return_index=True, return_inverse=True)
    slices = np.zeros(len(firsts), SLICE)
    slices["first_queue"], slices["end_queue"], slices["next"] = firsts, [*firsts[1:], len(queues)], np.inf
    return states, slices


def _tables(queues: Sequence[Queue]) -> tuple[NDArray[np.bool_], Floats, Floats, Floats]:
    shapes, sizes = np.max([queue.times.mean_s.shape for queue in queues], axis=0)
    preferred = np.zeros((len(queues), sizes), bool)
    mean, spread, relief = np.zeros((3, len(queues), shapes, sizes))
    for index, queue in enumerate(queues):
        preferred[index, list(_preferred(queue.batching))] = True
        cells = (index, *map(slice, queue.times.mean_s.shape))
        mean[cells], spread[cells], relief[cells] = queue.times.tables
        mean[index, :, 0] = queue.times.request_s
    return preferred, mean, spread, relief
