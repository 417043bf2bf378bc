"""Triton's dynamic batcher as an event loop, compiled by numba.

The rules are those of `DynamicBatchScheduler::GetDynamicBatch` and `InstanceQueue::Dequeue` in Triton's
core. Requests stay in order, so a queue is one linked list: from `head` to `cursor` lie the batches that are
formed and wait for an instance, and from `cursor` on lie the requests that the batcher has yet to place.

Models that share a slice share its speed equally while they are at work. So each slice has a clock of work
done, which runs at 1/n of real time while n models are busy, and batches end by that clock.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.simulation.compiled import compiled_in_place

NONE = -1
STEPS_PER_S = 4
"""Of the track of a slice's speed."""

REQUEST = np.dtype(
    [("at", "f8"), ("done", "f8")]
    + [(name, "i4") for name in ("queue", "next", "size")]
    + [("shape", "i2"), ("leads", "?")],
    align=True,
)
QUEUE = np.dtype(
    [(name, "f8") for name in ("delay", "due", "weight", "timeout", "idle", "reshape", "transit")]
    + [(name, "i8") for name in ("slice", "model", "max_batch", "max_preferred", "instances")]
    + [(name, "i8") for name in ("first_instance", "head", "cursor", "tail", "formed", "open", "open_shape")]
    + [(name, "i8") for name in ("running", "turn", "batches", "server")]
    + [("busy", "f8")]
)
INSTANCE = np.dtype(
    [("ends", "f8"), ("freed", "f8")]
    + [(name, "i8") for name in ("queue", "first", "count", "size", "shape")]
)
SLICE = np.dtype(
    [(name, "f8") for name in ("work", "at", "next")]
    + [(name, "i8") for name in ("first_queue", "end_queue", "busy_models", "ending")]
)
# A workload, where a chain comes back to these slices: its next request, and where its chains' waits begin.
STEP = np.dtype([("timeout", "f8")] + [(name, "i8") for name in ("row", "first_wait")])
# One chain before one step: the latest answer that it has had, and how many it still needs.
WAIT = np.dtype([("at", "f8"), ("lag", "f8"), ("answers", "i8")])
# For each request: its workload and its chain. `waiting` is a list of its own, which holds the requests that
# answers have called for, in order of arrival.
LINK = np.dtype([(name, "i4") for name in ("step", "chain", "waiting")])

Rows = NDArray[Any]


@compiled_in_place
def run_greedy(
    at: Floats, mean: Floats, spread: Floats, relief: Floats, idle: float, noise: Floats, spells: Floats,
    free: Floats, done: Floats,
) -> tuple[int, float]:  # fmt: skip
    """One queue of like requests with no delay and no preferred size: a free instance takes all that fit.

    It gives the same times as `run_slices`, several times faster. Returns the batches and the busy time.
    """
    first, batches, busy = 0, 0, 0.0
    while first < len(at):
        instance = 0
        for other in range(1, len(free)):
            if free[other] < free[instance]:
                instance = other
        start = max(free[instance], at[first])
        end, limit = first + 1, min(len(at), first + len(mean) - 1)
        while end < limit and at[end] < start:
            end += 1
        resting = -1
        for other in range(len(free)):
            resting += free[other] <= start
        took = mean[end - first] - resting * relief[end - first]
        took = max(0.0, took + spread[end - first] * noise[batches & (len(noise) - 1)])
        took = (took + idle * (start > free[instance])) * _spell(spells, start, 0)
        free[instance] = start + took
        for request in range(first, end):
            done[request] = start + took
        first, batches, busy = end, batches + 1, busy + took
    return batches, busy


@compiled_in_place
def run_slices(
    requests: Rows, queues: Rows, instances: Rows, slices: Rows, busy_instances: Rows, outstanding: Rows,
    choices: Rows, preferred: Rows, mean: Floats, spread: Floats, relief: Floats, noise: Floats,
    spells: Floats, scheduled: int, steps: Rows, followers: Rows, waits: Rows, links: Rows,
) -> None:  # fmt: skip
    """Fill in each request's `done`. One whose `queue` is ~r goes to the least loaded of `choices[r]`.

    The first `scheduled` requests have their times. The others get theirs from answers, if they are sent.
    """
    arrived = followed = called = started = 0
    while True:
        part = slices[0]
        for other in range(1, len(slices)):
            if slices[other].next < part.next:
                part = slices[other]
        coming = arrived if arrived < scheduled else NONE
        if followed < called:
            follower = links[followed].waiting
            coming = follower if coming == NONE or requests[follower].at < requests[coming].at else coming
        if coming != NONE and requests[coming].at < part.next:
            request = requests[coming]
            if request.queue < 0:
                request.queue = _least_outstanding(
                    queues, outstanding, choices[~request.queue], arrived + followed
                )
            part = slices[queues[request.queue].slice]
            _advance(part, request.at)
            _enqueue(requests, queues[request.queue], outstanding, coming)
            arrived += coming < scheduled
            followed += coming >= scheduled
        elif part.next == np.inf:
            return
        else:
            _advance(part, part.next)
            if part.ending != NONE:
                instance = instances[part.ending]
                if len(steps):
                    answered = part.at + queues[instance.queue].transit
                    called = _call_followers(
                        requests, steps, followers, waits, links, instance, answered, followed, called
                    )
                outstanding[queues[instance.queue].server] -= instance.count
                _finish(requests, queues, instance, part, busy_instances)
        for index in range(part.first_queue, part.end_queue):
            queue = queues[index]
            while queue.head != NONE:
                if queue.formed and queue.running < queue.instances:
                    draw = noise[started & (len(noise) - 1)]
                    spell = _spell(spells, part.at, queue.slice)
                    times = (mean[index], spread[index], relief[index], draw, spell)
                    _start(requests, queue, instances, part, busy_instances, *times)
                    started += 1
                elif not _form(requests, queue, outstanding, preferred[index], part.at):
                    break
        _find_next_event(queues, instances, part)


@compiled_in_place
def _spell(spells: Floats, now: float, part: int) -> float:
    """Each slice reads the track from another place."""
    return float(spells[(int(now * STEPS_PER_S) + 1021 * part) & (len(spells) - 1)])


@compiled_in_place
def _least_outstanding(queues: Rows, outstanding: Rows, choices: Rows, turn: int) -> int:
    """As in a live run, all of a server's requests count, and a tie goes to the one that waited longest."""
    best, least = NONE, (np.inf, 0)
    for index in choices:
        if index != NONE:
            load = (outstanding[queues[index].server] / queues[index].weight, queues[index].turn)
            if load < least:
                best, least = index, load
    queues[best].turn = turn + 1
    return best


@compiled_in_place
def _advance(part: Any, now: float) -> None:
    part.work += (now - part.at) / max(1, part.busy_models)
    part.at = now


@compiled_in_place
def _enqueue(requests: Rows, queue: Any, outstanding: Rows, index: int) -> None:
    if queue.head == NONE:
        queue.head = index
    else:
        requests[queue.tail].next = index
    if queue.cursor == NONE:
        queue.cursor = index
    queue.tail = index
    outstanding[queue.server] += 1


@compiled_in_place
def _form(requests: Rows, queue: Any, outstanding: Rows, preferred: Rows, now: float) -> bool:
    """Move waiting requests into the open batch, or a new one. False if the batcher has to wait."""
    queue.due = np.inf
    if queue.formed >= 2 * queue.instances:
        return False
    if queue.cursor != NONE and now - requests[queue.cursor].at > queue.timeout:
        _drop_cancelled(requests, queue, outstanding, now)
    if queue.cursor == NONE:
        return False
    shape = queue.open_shape if queue.open else requests[queue.cursor].shape
    size, end = queue.open, queue.cursor
    marked_size, marked_end, full, stopped = 0, NONE, False, False
    while end != NONE and not stopped:
        grown = size + requests[end].size
        if size and grown > queue.max_preferred and not marked_size:
            marked_size, marked_end, full = (size if end != queue.cursor else 0), end, True
        stopped = grown > queue.max_batch or requests[end].shape != shape
        if not stopped:
            size, end = grown, requests[end].next
            if preferred[size]:
                marked_size, marked_end = size, end
    due = requests[queue.cursor].at + queue.delay
    overdue = queue.delay > 0 and now >= due
    if marked_size and not overdue:
        size, end, full = marked_size, marked_end, full or queue.delay == 0
    elif stopped or size >= queue.max_preferred:
        full = True
    elif queue.delay > 0 and not overdue and not (queue.open and not preferred[queue.open]):
        queue.due = due
        return False
    if not queue.open:
        requests[queue.cursor].leads = True
        queue.formed += 1
    queue.cursor, queue.open, queue.open_shape = end, 0 if full else size, shape
    return True


@compiled_in_place
def _drop_cancelled(requests: Rows, queue: Any, outstanding: Rows, now: float) -> None:
    """Their client has timed out. Those that are in a batch already are run all the same."""
    placed, index = NONE, queue.head
    while index != queue.cursor:
        placed, index = index, requests[index].next
    while index != NONE and now - requests[index].at > queue.timeout:
        requests[index].done = now
        outstanding[queue.server] -= 1
        index = requests[index].next
    queue.cursor = index
    if placed == NONE:
        queue.head = index
    else:
        requests[placed].next = index
    if index == NONE:
        queue.tail = placed


@compiled_in_place
def _start(
    requests: Rows, queue: Any, instances: Rows, part: Any, busy_instances: Rows, mean: Floats,
    spread: Floats, relief: Floats, draw: float, spell: float,
) -> None:  # fmt: skip
    first = queue.head
    count = size = 0
    while queue.formed:
        more, more_size, end = 1, requests[queue.head].size, requests[queue.head].next
        while end != queue.cursor and not requests[end].leads:
            more, more_size, end = more + 1, more_size + requests[end].size, requests[end].next
        # An instance adds the overdue batches behind its own, while they fit.
        overdue = queue.delay > 0 and part.at - requests[queue.head].at > queue.delay
        fits = size + more_size <= queue.max_batch and requests[queue.head].shape == requests[first].shape
        if count and not (overdue and fits):
            break
        count, size, queue.head = count + more, size + more_size, end
        queue.formed -= 1
    if not queue.formed:
        queue.open = 0
    shape = requests[first].shape
    # The first column of a table, which no batch size needs, holds the time for each request.
    took = mean[shape, size] + count * mean[shape, 0]
    took -= (queue.instances - queue.running - 1) * relief[shape, size]
    took = max(0.0, took + spread[shape, size] * draw)
    index = queue.first_instance
    while instances[index].count:
        index += 1
    instance = instances[index]
    if instance.size and (instance.size != size or instance.shape != shape):
        took += queue.reshape
    instance.size, instance.shape = size, shape
    took = (took + queue.idle * (part.at > instance.freed)) * spell
    instance.ends, instance.first, instance.count = part.work + took, first, count
    queue.running += 1
    queue.batches += 1
    queue.busy += took
    part.busy_models += busy_instances[queue.model] == 0
    busy_instances[queue.model] += 1


@compiled_in_place
def _finish(requests: Rows, queues: Rows, instance: Any, part: Any, busy_instances: Rows) -> None:
    index = instance.first
    for _ in range(instance.count):
        requests[index].done = part.at
        index = requests[index].next
    queue = queues[instance.queue]
    queue.running -= 1
    instance.count, instance.freed = 0, part.at
    busy_instances[queue.model] -= 1
    part.busy_models -= busy_instances[queue.model] == 0


@compiled_in_place
def _call_followers(
    requests: Rows, steps: Rows, followers: Rows, waits: Rows, links: Rows, instance: Any, answered: float,
    followed: int, called: int,
) -> int:  # fmt: skip
    """Schedule the next steps of a batch's requests. Returns the new end of the waiting list."""
    index = instance.first
    for _ in range(instance.count):
        step, chain = links[index].step, links[index].chain
        for follower in followers[step]:
            if follower == NONE or answered - requests[index].at > steps[step].timeout:
                break
            wait = waits[steps[follower].first_wait + chain]
            wait.at, wait.answers = max(wait.at, answered + wait.lag), wait.answers - 1
            if wait.answers:
                continue
            row = steps[follower].row
            steps[follower].row += 1
            requests[row].at, links[row].chain = wait.at, chain
            # It overtakes those that wait for a longer transit, or for a branch elsewhere.
            place = called
            while place > followed and requests[links[place - 1].waiting].at > wait.at:
                links[place].waiting = links[place - 1].waiting
                place -= 1
            links[place].waiting = row
            called += 1
        index = requests[index].next
    return called


@compiled_in_place
def _find_next_event(queues: Rows, instances: Rows, part: Any) -> None:
    part.next, part.ending = np.inf, NONE
    for index in range(part.first_queue, part.end_queue):
        queue = queues[index]
        if queue.due < part.next:
            part.next, part.ending = queue.due, NONE
        if not queue.running:
            continue
        for slot in range(queue.first_instance, queue.first_instance + queue.instances):
            ends = part.at + max(0.0, instances[slot].ends - part.work) * part.busy_models
            if instances[slot].count and ends < part.next:
                part.next, part.ending = ends, slot
