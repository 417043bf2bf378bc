"""What a client saw of one token server's requests, which is all that its fit needs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.outcomes import NEVER
from migload.results.records import Records
from migload.scenario.workload import Workload

Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class SeenRequests:
    """All that one server worked on in one run, in order of arrival, on one clock."""

    at_s: Floats
    first_s: Floats
    """When the first token came. NaN where none did."""
    done_s: Floats
    prompt_tokens: Tokens
    texts: Tokens
    """How many the prompt's tokens are of, in a request to an embedder or a reranker."""
    output_tokens: Tokens
    """0 for an embedder or a reranker. For a request that was cut off, those that came."""
    cached_tokens: Tokens
    """The part of the prompt that came from the prefix cache, or NEVER where the server did not say."""
    timed: NDArray[np.bool_]
    """The fit is held to the times of these. The others, such as those cut off, only load the server."""
    end_timed: NDArray[np.bool_]
    """Of those, the ones whose ends count too."""

    @classmethod
    def of(cls, records: Records, workloads: Sequence[Workload], start_s: float = 0.0) -> Self:
        """`records` are all those of one endpoint. Those before `start_s` are its warm-up."""
        records = records.take(records.sent_ns != NEVER)

        def known(*names: str) -> Tokens:
            """For each request, the first of these columns that has a value."""
            values = np.full(len(records), NEVER, np.int64)
            for column in (getattr(records, name) for name in names):
                values = values if column is None else np.where(values == NEVER, column, values)
            return values

        first_ns, timed = known("first_ns"), records.ok & (records.scheduled_ns >= start_s * NS_PER_S)
        seen = cls(
            records.sent_ns / NS_PER_S,
            np.where(first_ns == NEVER, np.nan, first_ns / NS_PER_S),
            records.done_ns / NS_PER_S,
            known("prompt_tokens", "asked_prompt_tokens"),
            np.array([workload.batch for workload in workloads])[records.workload],
            np.maximum(known("output_tokens", "texts"), 0),
            known("cached_tokens"),
            timed,
            timed,
        )
        shared = np.array([w.batch * w.shared_prefix.tokens if w.shared_prefix else NEVER for w in workloads])
        meant = np.maximum(shared[records.workload], known("reusable_tokens"))
        # The first request finds nothing in the cache.
        meant[np.argsort(records.sent_ns)[:1]] = NEVER
        return seen.with_cache_hits(meant).with_failures_as_load(~records.ok).in_order()

    def __len__(self) -> int:
        return len(self.at_s)

    def take(self, rows: NDArray[Any] | slice) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def in_order(self) -> Self:
        return self.take(np.argsort(self.at_s, kind="stable"))

    def with_cache_hits(self, likely: Tokens) -> Self:
        """The `likely` ones, if the server counted none. Servers that do count may leave out a count of 0."""
        counted = (self.cached_tokens != NEVER).any()
        return replace(self, cached_tokens=np.maximum(self.cached_tokens, 0) if counted else likely)

    def histories(self, sessions: Tokens) -> Tokens:
        """For a later turn, the prompt and the answer of the turn before. NEVER stands for none."""
        order = np.lexsort((self.at_s, sessions))
        follows = (np.diff(sessions[order]) == 0) & (sessions[order[1:]] != NEVER)
        tokens = np.full(len(self), NEVER)
        tokens[order[1:][follows]] = (self.prompt_tokens + self.output_tokens)[order[:-1][follows]]
        return np.where(tokens < self.prompt_tokens, tokens, NEVER)

    def with_failures_as_load(self, failed: NDArray[np.bool_]) -> Self:
        """Those that failed before their first token are left out.

        One with no count of its tokens is taken to have gone as the answers around it, while it was open.
        """
        streams = self.take(~failed & (self.output_tokens > 1)).in_order()
        if not len(streams):
            return self.take(~failed)
        ttft_s = np.interp(self.at_s, streams.at_s, streams.first_s - streams.at_s)
        tpot_s = np.median((streams.done_s - streams.first_s) / (streams.output_tokens - 1))
        first_s = np.where(np.isnan(self.first_s), self.at_s + ttft_s, self.first_s)
        likely = np.nan_to_num((self.done_s - first_s) / max(tpot_s, 1e-6)).clip(
            0, streams.output_tokens.max()
        )
        outputs = np.where(self.output_tokens == NEVER, likely, self.output_tokens).astype(np.int64)
        prompts = np.where(self.prompt_tokens > 0, self.prompt_tokens, int(np.median(streams.prompt_tokens)))
        return replace(self, prompt_tokens=prompts, output_tokens=outputs).take(~failed | (outputs > 0))

    def times_s(self) -> dict[str, Floats]:
        """Those that count."""
        first_s = np.where(self.timed, self.first_s, np.nan)
        done_s = np.where(self.timed & self.end_timed, self.done_s, np.nan)
        return token_times_s(self.at_s, first_s, done_s, self.output_tokens)


def token_times_s(at_s: Floats, first_s: Floats, done_s: Floats, outputs: Tokens) -> dict[str, Floats]:
    """By metric. NaN for a request that has none, such as the time a token of an answer with one."""
    return {
        "ttft": np.where(outputs > 0, first_s - at_s, np.nan),
        "tpot": (done_s - first_s) / np.where(outputs > 1, outputs - 1, np.nan),
        "latency": done_s - at_s,
    }


def open_at(times_s: Floats, starts_s: Floats, ends_s: Floats, weights: Tokens | int = 1) -> Floats:
    """The sum of the weights of those that have begun by each of these times, and not yet ended."""

    def passed(edges_s: Floats) -> Floats:
        order = np.argsort(edges_s)
        totals = np.append(0.0, np.cumsum(np.broadcast_to(weights, len(order))[order]))
        return totals[np.searchsorted(edges_s[order], times_s, side="right")]

    return passed(starts_s) - passed(ends_s)
