"""How far observed runs took a server, and whether its stated settings allow that."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.profiles.requests import SeenRequests, open_at
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.playing import TokenRequests, play

# A load counts as seen if this many requests met it.
_WITNESSES = 3
# Other traffic is taken to have lengths this many times smaller or larger.
OTHER_LENGTHS = 4
# The network and the tokenizer may swap requests that are closer than this, and a few others.
_CLEARLY_S, _STRAY_SHARE = 0.01, 0.01


class WorkProbe(NamedTuple):
    """Equal requests that come together."""

    work: str
    requests: int
    prompt_tokens: int
    output_tokens: int

    def took_s(self, limits: EngineLimits, times: StepTimes) -> float:
        asked = TokenRequests(np.zeros(self.requests), self.prompt_tokens, self.output_tokens)
        return float(play(EngineLimits(*limits[:3]), times, asked).done_s.max())


class Coverage(NamedTuple):
    """The columns of a `ProfileRow` with these names."""

    seen_batch: int
    seen_step_tokens: int
    seen_context_tokens: int
    seen_prompt_tokens: int

    @classmethod
    def of(cls, runs: Sequence[SeenRequests], limits: EngineLimits) -> Self:
        batches, tokens, contexts = [], [], []
        for run in runs:
            first_s = np.fmin(run.first_s, run.done_s)
            streams = run.output_tokens > 1
            starts_s = np.where(streams, first_s, run.at_s)
            middles_s = ((starts_s + run.done_s) / 2)[run.timed]
            new = run.prompt_tokens - np.maximum(run.cached_tokens, 0)
            batches.append(open_at(middles_s, starts_s, run.done_s, run.texts))
            contexts.append(
                open_at(middles_s, starts_s, run.done_s, run.prompt_tokens + run.output_tokens // 2)
            )
            tokens.append(open_at(run.at_s[run.timed], run.at_s, first_s, new))
        longest = max(int((run.prompt_tokens // run.texts)[run.timed].max()) for run in runs)
        batch = min(_reached(batches), limits.max_batch)
        return cls(
            batch,
            min(max(_reached(tokens), longest, batch), limits.max_batch_tokens),
            min(max(_reached(contexts), longest), limits.kv_tokens),
            longest,
        )

    def is_light(self, limits: EngineLimits) -> bool:
        """Whether the server has room for over twice the requests that it was seen with."""
        return 2 * self.seen_batch < limits.max_batch and 2 * self.seen_context_tokens < limits.kv_tokens

    def probes(self, seen: SeenRequests) -> list[WorkProbe]:
        """Work like that of `seen`, and other work that it covers."""
        _, batch, prompt, output = usual = self._usual(seen)
        context, longest = self.seen_context_tokens, self.seen_prompt_tokens
        probes = [
            usual,
            WorkProbe("many short prompts at once", self.seen_batch, -(-prompt // OTHER_LENGTHS), output),
            WorkProbe("many short answers at once", batch, prompt, -(-output // OTHER_LENGTHS)),
            WorkProbe("long prompts at once", max(1, min(batch, context // longest)), longest, output),
            WorkProbe("one request at a time", 1, prompt, output),
            WorkProbe("one request at a time", 1, prompt, min(1, output)),
        ]
        return list({probe[1:]: probe for probe in reversed(probes)}.values())

    def far_probes(self, seen: SeenRequests) -> list[WorkProbe]:
        """Work of other lengths, which a profile is asked about although it did not see it."""
        _, batch, prompt, output = self._usual(seen)
        return [
            WorkProbe(
                "long contexts at once", -(-batch // 2), OTHER_LENGTHS * prompt, OTHER_LENGTHS * output
            ),
            WorkProbe("one long prompt", 1, OTHER_LENGTHS * prompt, min(1, output)),
            WorkProbe("one short prompt", 1, -(-prompt // OTHER_LENGTHS), min(1, output)),
        ]

    def _usual(self, seen: SeenRequests) -> WorkProbe:
        prompt, output = (
            int(np.mean(tokens)) for tokens in (seen.prompt_tokens // seen.texts, seen.output_tokens)
        )
        batch = max(1, min(self.seen_batch, self.seen_context_tokens // prompt))
        return WorkProbe("many requests at once", batch, prompt, output)


def is_out_of_order(runs: Sequence[SeenRequests]) -> bool:
    """Whether first tokens came before those of clearly earlier requests, which one queue does not allow."""
    overtaking = []
    for run in (run.take(run.timed & (run.output_tokens > 0)) for run in runs):
        latest_s = np.append(-np.inf, np.maximum.accumulate(run.first_s))
        earlier = np.searchsorted(run.at_s, run.at_s - _CLEARLY_S)
        overtaking += (run.first_s < latest_s[earlier] - _CLEARLY_S / 2).tolist()
    return sum(overtaking) >= max(_WITNESSES, _STRAY_SHARE * len(overtaking))


def check_settings(runs: Sequence[SeenRequests], limits: EngineLimits, coverage: Coverage) -> None:
    longest = max(int((run.prompt_tokens // run.texts + run.output_tokens)[run.timed].max()) for run in runs)
    if longest > limits.longest:
        raise BadInput(
            f"A request had {longest:,} tokens, and these settings have room for {limits.longest:,}. "
            "Check --kv-tokens, which counts tokens and not blocks."
        )
    if (streams := _reached(list(map(_streams, runs)))) > limits.max_batch:
        raise BadInput(
            f"{streams:,} answers streamed at once, so the server's limit is not {limits.max_batch:,}. Give "
            "its own as --max-batch. If they came from several replicas, give each one's requests apart."
        )
    if coverage.seen_batch < min(2, limits.max_batch):
        raise BadInput(
            "These requests ran one at a time, so they do not show what a batch costs. Add a load with as "
            "many at once as the server is to take."
        )


def _streams(run: SeenRequests) -> Floats:
    """Only the middle half of each answer counts, since a client may read two ends in either order."""
    run = run.take(run.timed & (run.output_tokens > 1))
    quarter_s = (run.done_s - run.first_s) / 4
    return open_at(run.first_s + 2 * quarter_s, run.first_s + quarter_s, run.done_s - quarter_s)


def _reached(levels: Sequence[Floats]) -> int:
    return int(np.sort(np.concatenate([np.zeros(_WITNESSES), *levels]))[-_WITNESSES])
