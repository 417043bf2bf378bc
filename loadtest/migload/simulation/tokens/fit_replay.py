"""Observed runs as requests to play again, so that an engine's times can be held against theirs."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.load.outcomes import NEVER
from migload.profiles.requests import SeenRequests, open_at, token_times_s
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.playing import PrefixTree, TokenRequests, play
from migload.simulation.tokens.state import NONE

# A search plays about this many requests each time, in stretches of the second number.
_MOST_REQUESTS = 2000
_STRETCH = 200
# A closed loop has all of its clients waiting for this share of the time, over this many requests.
_CLOSED_SHARE = 0.8
_CLOSED_REQUESTS = 12
# Runs are played on one clock, with this many times a run's length between it and the next.
_APART = 20
_SHORTEST_S, _LONGEST_S = 1e-6, 1e6


class ObservedLoad:
    """A closed loop stays closed: at its own times, it would pile up on an engine that is a little slow."""

    def __init__(self, runs: Sequence[SeenRequests]) -> None:
        parts, follows, start_s = [], [], 0.0
        for run in runs:
            order, later = _clients(run)
            shift_s = start_s - run.at_s[0]
            times = {name: getattr(run, name) + shift_s for name in ("at_s", "first_s", "done_s")}
            parts.append(replace(run, **times).take(order))
            follows.append(later)
            start_s += _APART * (run.done_s.max() - run.at_s[0])
        names = (field.name for field in fields(SeenRequests))
        self.seen = seen = SeenRequests(
            *(np.concatenate([getattr(p, name) for p in parts]) for name in names)
        )
        self.usual_prompt = float(np.median(seen.prompt_tokens))
        self.runs = np.repeat(np.arange(len(runs)), list(map(len, runs)))
        later, cached = np.concatenate(follows), np.maximum(seen.cached_tokens, 0)
        self._requests = TokenRequests(
            np.where(later, seen.at_s - np.roll(seen.done_s, 1), seen.at_s),
            seen.prompt_tokens,
            seen.output_tokens,
            seen.texts,
            follows=later,
            least_cached=cached // seen.texts,
        )

    @classmethod
    def sampled(cls, runs: Sequence[SeenRequests]) -> Self:
        """Of long runs, some stretches, from the least busy to the busiest."""
        if sum(map(len, runs)) <= _MOST_REQUESTS:
            return cls(runs)
        stretches = []
        for run in runs:
            waiting = open_at(run.at_s, run.at_s, run.done_s)
            timed = np.flatnonzero(run.timed)
            parts = np.array_split(timed, max(1, len(timed) // _STRETCH)) if len(timed) else []
            stretches += [(waiting[rows].mean(), run, rows) for rows in parts]
        stretches.sort(key=lambda stretch: stretch[0])
        count = _MOST_REQUESTS * len(stretches) // sum(len(rows) for *_, rows in stretches)
        chosen = np.unique(np.linspace(0, len(stretches) - 1, count).round().astype(int))
        return cls([_stretch(*stretches[at][1:]) for at in chosen])

    def times_s(self, limits: EngineLimits, times: StepTimes, shared_prefix: int = 0) -> dict[str, Floats]:
        """`shared_prefix` tokens begin every prompt for which the server gave no count of cached ones."""
        seen = self.seen
        unsaid = seen.cached_tokens == NEVER
        requests = self._requests._replace(
            most_cached=np.where(unsaid, shared_prefix, seen.cached_tokens // seen.texts),
            prefix=np.where(unsaid, 0, NONE) if shared_prefix else NONE,
            tree=PrefixTree(np.array([NONE]), np.array([shared_prefix])) if shared_prefix else PrefixTree(),
        )
        # llama.cpp's full cache delays no request, and those that it failed are not timed.
        answers = play(limits if limits.engine == "vllm" else limits.with_endless_cache(), times, requests)
        with np.errstate(invalid="ignore"):
            return token_times_s(answers.at_s, answers.first_s, answers.done_s, seen.output_tokens)

    def errors(self, limits: EngineLimits, times: StepTimes, shared_prefix: int) -> list[Floats]:
        """In logarithms: of each request, and of each rank within a run, which is far less noisy."""
        played, errors = self.times_s(limits, times, shared_prefix), []
        for metric, (rows, apart, seen, ranked) in self._logarithms.items():
            own = np.log(np.fmin(played[metric][rows], _LONGEST_S).clip(_SHORTEST_S)) + apart
            errors += [own - seen, np.sort(own) - ranked]
        return errors

    @cached_property
    def _logarithms(self) -> dict[str, tuple[NDArray[Any], ...]]:
        """Those of each run are raised above those of the run before, so that one sort ranks them all."""
        found: dict[str, tuple[NDArray[Any], ...]] = {}
        for metric, times_s in self.seen.times_s().items():
            if not len(rows := np.flatnonzero(times_s > 0)):
                continue
            apart = self.runs[rows] * np.log(_LONGEST_S / _SHORTEST_S)
            seen = np.log(times_s[rows]) + apart
            found[metric] = (rows, apart, seen, np.sort(seen))
        return found


def _clients(run: SeenRequests) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """The rows with each client's requests together, and which of them were sent on the answer before."""
    count = len(run)
    # The time that the requests were open, added up to each arrival.
    ends_s = np.sort(run.done_s)
    ended = np.searchsorted(ends_s, run.at_s, side="right")
    waiting = np.arange(1, count + 1) - ended
    open_s = waiting * run.at_s - np.cumsum(run.at_s) + np.append(0, np.cumsum(ends_s))[ended]
    closed = np.zeros(count, bool)
    # A request of several texts cannot be a turn.
    if count > _CLOSED_REQUESTS and run.texts.max() == 1:
        spans = np.lib.stride_tricks.sliding_window_view(np.arange(count), _CLOSED_REQUESTS + 1)
        first, last = spans[:, 0], spans[:, -1]
        full_s = (waiting[spans].max(axis=1) - 1 + _CLOSED_SHARE) * (run.at_s[last] - run.at_s[first])
        closed[spans[open_s[last] - open_s[first] > full_s]] = True
    idle: list[int] = []
    clients, by_end = np.arange(count), np.argsort(run.done_s, kind="stable")
    for at in np.flatnonzero(closed[1:] & closed[:-1]) + 1:
        idle = idle * bool(closed[at - 2]) + by_end[ended[at - 1] : ended[at]].tolist()
        if idle:
            clients[at] = clients[idle.pop(0)]
    order = np.argsort(clients, kind="stable")
    return order, clients[order] != order


def _stretch(run: SeenRequests, rows: NDArray[np.intp]) -> SeenRequests:
    """These rows, among the requests that they met. Those under way go on from where they were."""
    start_s, end_s = run.at_s[rows[0]], run.done_s[rows].max()
    timed = np.zeros(len(run), bool)
    timed[rows] = True
    met = timed | ((run.done_s > start_s) & (np.fmin(run.first_s, run.done_s) <= end_s))
    run = replace(run, timed=timed).take(met)
    begun = run.first_s < start_s
    share = np.divide(start_s - run.first_s, run.done_s - run.first_s, np.zeros(len(run)), where=begun)
    made = (share * run.output_tokens).astype(np.int64)
    return replace(
        run,
        at_s=np.maximum(run.at_s, start_s),
        prompt_tokens=run.prompt_tokens + made,
        output_tokens=run.output_tokens - made,
        cached_tokens=np.where(begun, run.prompt_tokens + made, run.cached_tokens),
    )
