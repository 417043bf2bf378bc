"""The short loads that settle a token server's step times, for the lengths that a scenario asks for.

A step's time has a term for the requests that decode, one for their context, and two for prompts. Ordinary
traffic moves these together, so each load here moves one of them.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from migload.load.inputs.asks import Asks
from migload.load.inputs.blocks import Ints
from migload.load.protocols.server_limits import ServerLimits
from migload.profiles.rows import MAX_TOKENS
from migload.scenario.workload import TokenLength, Workload

# On a CPU, llama.cpp is twice as slow over each token of a very short prompt, which a fit would take for a
# fixed delay. The chat template's part of a prompt is cached, and does not count.
_SHORT_PROMPT = 96
# Below this, a context costs too little to be told from noise.
_LONG_PROMPT = 256
_ANSWER = 24
_QUANTILES = (np.arange(32) + 0.5) / 32
# A generated prompt may come out a little longer than it was asked for.
_ROOM = 0.97


class TokenTraffic(NamedTuple):
    """The distinct requests of a model's workloads. A prompt is one text, its history included."""

    prompts: Ints
    outputs: Ints
    batches: list[int]
    """The texts that one request has."""

    @classmethod
    def of(cls, workloads: Sequence[Workload], seed: int) -> Self:
        each = [Asks(workload, seed) for workload in workloads]
        return cls(
            np.concatenate([(asks.history + asks.new_tokens) // asks.workload.batch for asks in each]),
            np.concatenate([asks.outputs for asks in each]),
            sorted({workload.batch for workload in workloads}),
        )

    @property
    def longest(self) -> int:
        return int((self.prompts + self.outputs).max())


class TokenLoad(NamedTuple):
    concurrency: int
    prompts: Sequence[int]
    outputs: Sequence[int]
    """Each request draws one of the prompts and one of these."""
    batch: int = 1

    def workload(self, base: Workload) -> Workload:
        outputs = TokenLength(choice=tuple(self.outputs)) if base.streams_tokens else None
        lengths = {"prompt_tokens": TokenLength(choice=tuple(self.prompts)), "output_tokens": outputs}
        return base.model_copy(
            update=lengths | {"rate": None, "concurrency": self.concurrency, "batch": self.batch}
        )


def designed_loads(traffic: TokenTraffic, limits: ServerLimits, context: int) -> list[TokenLoad]:
    """The first fills the server with short requests, and the last with the traffic's own.

    `context` is the most tokens of one request. The first has more clients than the server takes at once.
    """
    max_batch, kv_tokens = limits.max_batch or 1, limits.kv_tokens or MAX_TOKENS
    room, streams = int(_ROOM * context), bool(traffic.outputs.any())
    answer = min(_ANSWER, room // 4) * streams
    long = min(max(traffic.longest - answer, _LONG_PROMPT), room - answer)
    short = max(1, min(_SHORT_PROMPT, long // 3))
    # One very long prompt is enough to show its cost.
    middle = min(max(int(np.quantile(traffic.prompts, 0.75)), _LONG_PROMPT), long) if streams else long // 2
    # Answers of unlike lengths end one by one, so that the batch takes each smaller size on the way.
    tapering = range(answer // 2, answer + 1)

    def clients(most: int, tokens: float) -> int:
        return max(1, min(most, int(kv_tokens // tokens)))

    loads = [
        TokenLoad(clients(max_batch + 2, short + answer), [short], tapering),
        TokenLoad(1, [short], [answer]),
        TokenLoad(1, [long], [answer]),
        TokenLoad(clients((max_batch + 1) // 2, middle + answer), [middle], tapering),
    ]
    prompts = np.minimum(np.quantile(traffic.prompts, _QUANTILES, method="lower"), room - answer)
    outputs = np.minimum(np.quantile(traffic.outputs, _QUANTILES, method="lower"), room - prompts.max())
    # With a full cache, llama.cpp fails requests where the others make them wait.
    held = np.max if limits.engine == "llama.cpp" else np.mean
    own = TokenLoad(clients(max_batch, held(prompts) + held(outputs)), prompts.tolist(), outputs.tolist())
    return loads + [own._replace(batch=batch) for batch in traffic.batches]
