"""Signs that a server did other work than was asked of it: shorter texts, longer ones, or cached ones."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from migload.common.wording import number, percent
from migload.load.inputs.understood import PromptsUnderstood
from migload.results.records import Records
from migload.results.summary import EndpointResult, WorkloadResult
from migload.results.tokens import cached_of, counts_of
from migload.scenario.workload import Workload

# More than this share of the tokens changes the result.
_STRAY_HITS = _ANSWER_TOLERANCE = 0.05
_PROMPT_TOLERANCE = 0.1
# A server's count of prompts' tokens is read at other moments than the ends of the measured time.
_ALL_OURS = 1.25


class OtherLoad(NamedTuple):
    reason: str
    lighter: bool = True

    def spoil(self, result: WorkloadResult) -> None:
        """A miss under a lighter load stands, and so does a pass under a heavier one."""
        if result.verdict == "met" and not self.lighter:
            return
        result.reasons.append(self.reason)
        if result.verdict != "missed" or not self.lighter:
            result.verdict, result.conclusive = "invalid", False


def other_loads(workload: Workload, records: Records, prompts: PromptsUnderstood) -> Iterator[OtherLoad]:
    """`records` are the workload's, in the measured time."""
    if means := _means(records, "output_tokens"):
        got, asked = means
        said = f"Its answers had {number(got)} tokens on average, where {number(asked)} were asked for."
        if workload.ignore_eos and got < (1 - _ANSWER_TOLERANCE) * asked:
            cause = "ignores 'ignore_eos', or its context is too short"
            yield OtherLoad(
                f"{said} The server {cause if prompts.exact_output else 'cannot be told to go on'}. "
                "Add `ignore_eos: false` to measure answers of the length that it chooses."
            )
        elif got > (1 + _ANSWER_TOLERANCE) * asked + 1:
            fix = "Give 'body' the server's own field for that limit."
            yield OtherLoad(f"{said} The server ignores 'max_tokens'. {fix}", lighter=False)
    if (means := _means(records, "prompt_tokens")) and means[0] < (1 - _PROMPT_TOLERANCE) * means[1]:
        yield OtherLoad(
            f"The server counted {number(means[0])} tokens a prompt, where {number(means[1])} were asked "
            "for, so it cuts them short. Raise its context, or lower 'prompt_tokens'."
        )
    cached, counts = cached_of(records), counts_of(records, "prompt_tokens")
    if cached is not None and counts is not None and not workload.verbatim:
        reusable = counts_of(records, "reusable_tokens")
        stray = (
            np.maximum(cached - _meant_hits(prompts) - (0 if reusable is None else reusable), 0).sum()
            / counts.sum()
        )
        if stray > _STRAY_HITS:
            yield _cached(stray, prompts)


def long_prompt_warnings(workload: Workload, records: Records) -> list[str]:
    if (means := _means(records, "prompt_tokens")) and means[0] > (1 + _PROMPT_TOLERANCE) * means[1]:
        history = " A history also grows if the server reads its answers back as more tokens than it wrote."
        return [
            f"The prompts of '{workload.name}' had {number(means[0])} tokens on average, where "
            f"{number(means[1])} were asked for. The chat template and the random number at the start set a "
            "least length." + history * bool(workload.turns)
        ]
    return []


def hits_in_metrics(
    endpoint: EndpointResult,
    queries: float,
    results: Mapping[str, WorkloadResult],
    prompts: Mapping[str, PromptsUnderstood],
) -> dict[str, OtherLoad]:
    """By workload, for a server that tells of its cache only in its metrics. They include other clients'."""
    own = {name: part.ok for name, part in endpoint.workloads.items() if name in prompts and part.ok}
    rate = endpoint.metrics and endpoint.metrics.cache_hit_rate
    total = sum((results[name].prompt_tokens or 0) * ok / results[name].ok for name, ok in own.items())
    if not rate or not total:
        return {}
    ours = rate if queries <= _ALL_OURS * total else 1 - (1 - rate) * queries / total
    meant = {n: _meant_hits(prompts[n]) + (results[n].reusable_tokens or 0) / results[n].ok for n in own}
    stray = ours - sum(meant[name] * ok for name, ok in own.items()) / total
    untold = (name for name in own if results[name].cache_hit_rate is None)
    return {name: _cached(stray, prompts[name]) for name in untold} if stray > _STRAY_HITS else {}


def _cached(stray: float, prompts: PromptsUnderstood) -> OtherLoad:
    fix = (
        "Turn off any cache that matches parts of prompts or similar prompts."
        if prompts.stamped
        else "The texts repeat. Add `verbatim: false` to make each distinct, or `verbatim: true` to mean it."
    )
    return OtherLoad(
        f"The server took {percent(stray, 0)} more of the prompts from its cache than they have in common, "
        f"so this measures the cache. {fix}"
    )


def _meant_hits(prompts: PromptsUnderstood) -> float:
    """The most tokens that a request shares with others: the chat template, and what comes first."""
    shared = prompts.shared_tokens * (1 + _PROMPT_TOLERANCE) + prompts.system_bytes
    return prompts.batch * ((prompts.template_tokens or 0) + shared)


def _means(records: Records, column: str) -> tuple[float, float] | None:
    """The server's count and the length that was asked for, over the answers that have both."""
    got, asked = getattr(records, column), getattr(records, f"asked_{column}")
    if got is None or asked is None or not (rows := records.ok & (got > 0) & (asked > 0)).any():
        return None
    return float(got[rows].mean()), float(asked[rows].mean())
