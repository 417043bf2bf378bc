"""Arrays of requests, played on token servers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.profiles.rows import MAX_TOKENS
from migload.simulation.seam import Column
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.loop import run, run_chains
from migload.simulation.tokens.state import AS_BEFORE, MAX_SLOTS, NODE, NONE, REQUEST, SERVER, STEP, Table

Counts = NDArray[np.int32]

_VLLM_BLOCK = 16


class PrefixTree(NamedTuple):
    """The starts that prompts share. Each is its parent, or NONE, with more tokens up to its end."""

    parents: NDArray[Any] = np.empty(0, np.int32)
    ends: NDArray[Any] = np.empty(0, np.int32)


class TokenRequests(NamedTuple):
    at_s: Floats
    """In order. That of a later turn may stand anywhere, and is the time from the answer before it."""
    prompt_tokens: Column
    """With a session's history."""
    output_tokens: Column
    """0 for an embedder or a reranker."""
    texts: Column = 1
    """How many sequences of equal length the prompt's tokens are, where there is no output."""
    follows: Column = 0
    """1 for a later turn of the session in the row before."""
    prefix: Column = NONE
    """An index of `tree`."""
    tree: PrefixTree = PrefixTree()
    least_cached: Column = 0
    most_cached: Column = MAX_TOKENS
    """These bound the tokens of its prompt that are found in the cache, where a run has shown them."""
    end_s: float = math.inf
    """No later turn is sent after this."""
    followers: NDArray[Any] | None = None
    """For each, a row of the requests that wait for its answer, or NONE. Their `at_s` is their earliest."""
    lag_s: Floats | float = 0.0
    """From an answer to such a request."""


class TokenAnswers(NamedTuple):
    at_s: Floats
    """Infinite for a turn or a follower that was never sent."""
    first_s: Floats
    """Infinite if no token came."""
    done_s: Floats
    """Infinite for a request that was refused or failed, and past the timeout for one that was cancelled."""
    gap_s: Floats
    output_tokens: Counts
    cached_tokens: Counts
    routes: Counts
    busy_s: list[float]
    """By server."""
    steps: Table
    """With `log`, a record of `STEP` for each."""


class Trust(NamedTuple):
    """How far the times hold: for a step's decodes, their context, its prompts' tokens, and their depth."""

    trusted_batch: float = math.inf
    trusted_context: float = math.inf
    trusted_step: float = math.inf
    trusted_prompt: float = math.inf
    distrust: float = 0.0
    """With 1, a step that goes beyond one of them takes longer in proportion."""


class Replica(NamedTuple):
    limits: EngineLimits
    times: StepTimes
    weight: float = 1.0
    trust: Trust = Trust()


def play(
    limits: EngineLimits,
    times: StepTimes,
    requests: TokenRequests,
    timeout_s: float = math.inf,
    *,
    log: bool = False,
) -> TokenAnswers:
    return play_replicas([Replica(limits, times)], requests, 0, (), timeout_s, log=log)


def play_replicas(
    replicas: Sequence[Replica],
    asked: TokenRequests,
    routes: Column,
    choices: Sequence[Sequence[int]],
    timeout_s: float,
    *,
    log: bool = False,
) -> TokenAnswers:
    """A route is an index of `replicas`, or ~r for the one of `choices[r]` with the fewest open requests."""
    count, texts = len(asked.at_s), asked.texts
    requests = np.zeros(count + len(replicas), REQUEST)
    own = requests[:count]
    own["at"], own["prompt"], own["output"] = asked.at_s, asked.prompt_tokens, asked.output_tokens
    np.maximum(own["prompt"], 1, out=own["prompt"])
    own["first"], own["cached"], own["next_turn"] = np.inf, NONE, NONE
    own["server"], own["prefix"], own["lag"] = routes, asked.prefix, asked.lag_s
    own["least_cached"], own["most_cached"] = asked.least_cached, asked.most_cached
    later = np.broadcast_to(asked.follows, count) != 0
    firsts: NDArray[np.intp] | None = None
    followers = asked.followers
    if count and np.max(texts) > 1:
        texts = np.broadcast_to(texts, count)
        own["prompt"] = -(-own["prompt"] // texts)
        requests, later = np.repeat(requests, np.append(texts, [1] * len(replicas))), np.repeat(later, texts)
        own, firsts = requests[: -len(replicas)], np.cumsum(texts) - texts
        own["server"] = AS_BEFORE
        own["server"][firsts] = routes
        if followers is not None:
            followers = np.repeat(np.append(firsts, NONE)[followers], texts, axis=0)
    if followers is not None:
        own["awaits"] = np.bincount(followers[followers != NONE], minlength=len(own))
    turns = np.flatnonzero(later)
    own["next_turn"][turns - 1], own["server"][turns] = turns, NONE
    servers, nodes = _tables(replicas, requests, asked.tree, timeout_s)
    servers["last_turn"] = asked.end_s
    table = np.full((len(choices), max(map(len, choices), default=0)), NONE)
    for row, among in zip(table, choices, strict=True):
        row[: len(among)] = among
    given = (np.flatnonzero(~later & (own["server"] != AS_BEFORE) & (own["awaits"] == 0)), table)
    steps = np.zeros(0, STEP)
    if log:
        run(counted := servers.copy(), requests.copy(), nodes.copy(), *given, steps)
        # Rounding may differ by a step here and there between the two ways.
        steps = np.zeros(2 * counted["step"][0] + 1, STEP)
    if followers is None:
        run(servers, requests, nodes, *given, steps)
    else:
        run_chains(servers, requests, nodes, *given, steps, followers, np.full(len(servers), np.inf))
    unsent = np.append(turns[own["server"][turns] == NONE], np.flatnonzero(own["awaits"]))
    own["at"][unsent] = own["done"][unsent] = np.inf
    own["server"][unsent] = 0
    if firsts is not None:
        done_s, own = np.maximum.reduceat(own["done"], firsts), own[firsts]
        own["done"] = done_s
    times_s = (own["at"], own["first"], own["done"], own["earlier_gap"])
    counts = (own["made"], own["cached"], own["server"])
    return TokenAnswers(*times_s, *counts, servers["busy"].tolist(), steps[: servers["step"][0]])


def _tables(
    replicas: Sequence[Replica], requests: Table, tree: PrefixTree, timeout_s: float
) -> tuple[Table, Table]:
    """The servers and their caches, all empty."""
    count, each = len(requests) - len(replicas), 1 + len(tree.ends)
    servers, nodes = np.zeros(len(replicas), SERVER), np.zeros(count + each * len(replicas), NODE)
    own, ends = requests[:count], np.append(tree.ends, 0)
    own["node"], nodes["parent"] = np.arange(count), NONE
    if len(tree.ends):
        nodes["start"][:count] = np.minimum(ends[own["prefix"]], own["prompt"])
    for at, (server, replica) in enumerate(zip(servers, replicas, strict=True)):
        limits, times = replica.limits, replica.times
        ring, free, fails = count + at, count + at * each, limits.engine == "llama.cpp"
        requests["older"][ring] = requests["newer"][ring] = ring
        requests["at"][ring] = np.inf
        nodes["older"][free] = nodes["newer"][free] = free
        nodes["parent"][free + 1 : free + each] = np.where(tree.parents < 0, NONE, tree.parents + free + 1)
        nodes["start"][free + 1 : free + each] = ends[tree.parents]
        block = 1 if fails else _VLLM_BLOCK
        # One request may fill the whole cache, so one is not charged for its last block.
        kv_tokens = limits.kv_tokens + block // 2
        values = {name[:-2] + "s": ms / 1000 for name, ms in times._asdict().items() if name[-2:] == "ms"} | {
            "free_tokens": times.free_tokens,
            "decode_tokens": 1 - times.decode_discount,
            "weight": replica.weight,
            **replica.trust._asdict(),
            "timeout": timeout_s,
            "now": -np.inf,
            "max_batch": limits.max_batch,
            "budget": limits.max_batch_tokens,
            "kv": kv_tokens,
            "room": (kv_tokens + limits.host_cache_tokens) * limits.prefix_cache,
            "longest": limits.longest,
            "block": block,
            "fails": fails,
            "slots": limits.max_batch * (fails and limits.split and limits.max_batch <= MAX_SLOTS),
            "freed": -np.inf,
            "holders": NONE,
            "ahead": limits.steps_ahead,
            "ring": ring,
            "prompting": ring,
            "waiting": ring,
            "free": free,
            "turns": NONE,
            "answered": NONE,
        }
        for name, value in values.items():
            server[name] = value
    return servers, nodes
