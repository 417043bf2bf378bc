"""What a client saw of one token server's requests, which is all that its fit needs."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.outcomes import NEVER, Status
from migload.results.records import Records

Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class SeenRequests:
    """All that one server worked on in one run, in order of arrival, on one clock."""

    at_s: Floats
    first_s: Floats
    """When the first token came. NaN where none did."""
    done_s: Floats
    prompt_tokens: Tokens
    output_tokens: Tokens
    """0 for an embedder or a reranker. For a request that was cut off, those that came."""
    cached_tokens: Tokens
    """The part of the prompt that came from the prefix cache, or NEVER where the server did not say."""
    timed: NDArray[np.bool_]
    """The fit is held to the times of these. The others, such as those cut off, only load the server."""

    @classmethod
    def of(cls, records: Records, start_s: float = 0.0) -> Self:
        """`records` are all those of one endpoint. Those before `start_s` are its warm-up."""
        cut_off = np.isin(records.status, (Status.TIMEOUT, Status.CANCELLED))
        records = records.take((records.ok | cut_off) & (records.sent_ns != NEVER))

        def known(*names: str) -> Tokens:
            """For each request, the first of these columns that has a value."""
            values = np.full(len(records), NEVER, np.int64)
            for column in (getattr(records, name) for name in names):
                values = values if column is None else np.where(values == NEVER, column, values)
            return values

        prompts, first_ns = known("prompt_tokens", "asked_prompt_tokens"), known("first_ns")
        seen = cls(
            records.sent_ns / NS_PER_S,
            np.where(first_ns == NEVER, np.nan, first_ns / NS_PER_S),
            records.done_ns / NS_PER_S,
            prompts,
            np.maximum(known("output_tokens", "texts"), 0),
            known("cached_tokens"),
            records.ok & (records.scheduled_ns >= start_s * NS_PER_S),
        )
        return seen.take(prompts > 0).in_order()

    def __len__(self) -> int:
        return len(self.at_s)

    def take(self, rows: NDArray[Any] | slice) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def in_order(self) -> Self:
        return self.take(np.argsort(self.at_s, kind="stable"))
