"""A workload's requests as the loop takes them, and its answers as a run records them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from migload.common.units import NS_PER_S
from migload.load.inputs.asks import Asks
from migload.load.inputs.blocks import Blocks
from migload.load.outcomes import NEVER
from migload.simulation.seam import TURN, Answers, Calls, Column, Requests
from migload.simulation.tokens.playing import PrefixTree, TokenAnswers, TokenRequests
from migload.simulation.tokens.state import NONE


def columns_of(asks: Asks, numbers: NDArray[Any], place: int) -> dict[str, Column]:
    """For the workload at `place` in its scenario."""
    workload, asked = asks.workload, asks.of(numbers.astype(np.int64))
    columns: dict[str, Column] = {"prompt": asked.prompt_tokens, "output": asked.output_tokens}
    columns |= {"workload": place, "texts": workload.batch, "start": 0, TURN: 0, "think_s": 0}
    if asks.blocks:
        columns["start"] = numbers
    elif workload.shared_prefix:
        columns["start"] = asked.blocks.ids
    if workload.turns:
        columns |= {TURN: asked.turn, "think_s": asked.think_s}
    return columns


def token_requests(requests: Requests, traffic: Mapping[int, Asks]) -> TokenRequests:
    """`traffic` is by place in the scenario."""
    asked, count = requests.asks, len(requests.at_s)
    prefix, tree = np.full(count, NONE), PrefixTree()
    for place, asks in traffic.items():
        # An encoder keeps no cache.
        if asks.workload.streams_tokens and (asks.blocks or asks.workload.shared_prefix):
            rows = np.flatnonzero(np.broadcast_to(asked["workload"] == place, count))
            prefix[rows], tree = _grown(tree, _blocks(asks, np.broadcast_to(asked["start"], count)[rows]))
    at_s = np.where(asked[TURN], asked["think_s"], requests.at_s)
    lengths = (asked["prompt"], asked["output"], asked["texts"])
    return TokenRequests(at_s, *lengths, asked[TURN], prefix, tree, asked["template"], end_s=requests.end_s)


def chained(asked: TokenRequests, calls: Calls) -> TokenRequests:
    """With the requests that wait for answers tied to those of their own chains."""
    waiting = [at for at, waits in enumerate(calls.waits) if waits.after]
    at_s, lag_s = asked.at_s.copy(), np.zeros(len(asked.at_s))
    followers = np.full((len(asked.at_s), len(waiting)), NONE)
    for column, workload in enumerate(waiting):
        waits = calls.waits[workload]
        rows = np.flatnonzero((calls.workloads == workload) & (asked.at_s == np.inf))
        chains = calls.chains[rows]
        at_s[rows], lag_s[rows] = waits.earliest_s[chains], waits.lag_s[chains]
        by_chain = np.full(len(waits.answers), NONE)
        by_chain[chains] = rows
        awaited = np.isin(calls.workloads, waits.after)
        followers[awaited, column] = by_chain[calls.chains[awaited]]
    return asked._replace(at_s=at_s, followers=followers, lag_s=lag_s)


def _blocks(asks: Asks, starts: NDArray[Any]) -> Blocks:
    if shared := asks.workload.shared_prefix:
        return Blocks(starts, np.arange(len(starts) + 1), shared.tokens)
    assert asks.blocks
    return asks.blocks.of(starts.astype(np.int64))


def _grown(tree: PrefixTree, blocks: Blocks) -> tuple[NDArray[Any], PrefixTree]:
    """Each prompt's last shared block, and the tree with these blocks added."""
    _, firsts, nodes = np.unique(blocks.ids, return_index=True, return_inverse=True)
    nodes = np.append(nodes + len(tree.ends), NONE)
    depths = firsts - blocks.starts[np.searchsorted(blocks.starts, firsts, side="right") - 1]
    parents = np.append(tree.parents, np.where(depths, nodes[firsts - 1], NONE))
    grown = PrefixTree(parents, np.append(tree.ends, (depths + 1) * blocks.tokens))
    return np.where(np.diff(blocks.starts), nodes[blocks.starts[1:] - 1], NONE), grown


def recorded(asked: TokenRequests, got: TokenAnswers, timeout_s: float) -> Answers:
    """A server counts the tokens of a whole answer only. A stream that is cut off still shows its pace."""
    count, whole = len(got.done_s), (got.done_s <= got.at_s + timeout_s) & (got.done_s < np.inf)
    prompts = np.full(count, asked.prompt_tokens, np.int32)
    observed = {"asked_prompt_tokens": prompts, "prompt_tokens": np.where(whole, prompts, NEVER)}
    if (streams := np.broadcast_to(asked.output_tokens, count) > 0).any():
        made, paced = got.output_tokens, (got.output_tokens > 1) & (got.done_s < np.inf)
        spans_s = np.subtract(got.done_s, got.first_s, where=paced, out=np.zeros(count))
        observed |= {
            "first_ns": _ns(got.first_s, made > 0),
            "gap_ns": _ns(got.gap_s, paced),
            "tpot_ns": _ns(spans_s / np.maximum(made - 1, 1), paced),
            "texts": np.where(streams, made, NEVER),
            "output_tokens": np.where(whole & streams, made, NEVER),
            "cached_tokens": np.where(whole & streams, got.cached_tokens, NEVER),
            "asked_output_tokens": np.where(streams, asked.output_tokens, NEVER).astype(np.int32),
        }
    sent_s = got.at_s if np.any(asked.follows) else None
    return Answers(np.ascontiguousarray(got.done_s), got.busy_s, observed, sent_s)


def _ns(times_s: NDArray[Any], known: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.where(known, times_s * NS_PER_S + 0.5, NEVER).astype(np.int64)
