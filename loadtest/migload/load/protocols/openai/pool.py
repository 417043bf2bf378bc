"""A workload's lengths and texts, as the payloads of its flow."""

import json
from collections import Counter

import numpy as np

from migload.common.errors import BadInput
from migload.load.inputs.asks import Asks
from migload.load.inputs.blocks import Ints
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.payloads import MAX_POOL_BYTES, PayloadPool
from migload.load.inputs.understood import InputsUnderstood, LengthsUnderstood, PromptsUnderstood
from migload.load.protocols.openai.prompts import Dialect, PromptPlan, TokenScale, words
from migload.readers.prompts.conversations import Message, instructions
from migload.readers.prompts.conversations import words as words_of

# A rarer system prompt would be in the cache only because the data repeats.
_SHARED_BY = 0.05


def openings(asks: Asks) -> list[list[Message]]:
    """The first request of each conversation in the data."""
    data = asks.data
    texts = (data.texts(item)[0] for item in data.starts[:-1].tolist()) if data else ()
    return [text for text in texts if isinstance(text, list)]


def system_prompts(chats: list[list[Message]]) -> list[Message]:
    counts = Counter(json.dumps(message) for chat in chats for message in instructions(chat))
    least = max(min(2, len(chats)), _SHARED_BY * len(chats))
    return [json.loads(message) for message, count in counts.items() if count >= least]


def prompt_pool(asks: Asks, model: ModelInfo, dialect: Dialect, counted: TokenScale | None) -> PayloadPool:
    workload, scale = asks.workload, counted or TokenScale()
    plan = PromptPlan(dialect=dialect, scale=scale, batch=workload.batch, verbatim=workload.sends_verbatim)
    plan.system_prompts = system_prompts(openings(asks))
    if shared := workload.shared_prefix:
        if not asks.data and asks.prompts.min() <= shared.tokens:
            raise BadInput(
                f"The shared prefix of '{workload.name}' is part of each prompt, and some have only "
                f"{asks.prompts.min():,} tokens. Shorten it, or raise 'prompt_tokens'."
            )
        size = round(shared.tokens / scale.per_character)
        plan.prefixes = [words(size)[1:] + " " for _ in range(shared.count)]
    requests, size = [], 0
    for index, lengths in enumerate(zip(asks.prompts.tolist(), asks.outputs.tolist(), strict=True)):
        requests.append(json.dumps([*lengths, *asks.texts(index)]).encode())
        if (size := size + len(requests[-1])) > MAX_POOL_BYTES:
            raise BadInput(f"The requests of '{workload.name}' take over 1 GiB. Give it shorter 'data'.")
    prompts = PromptsUnderstood(
        api=str(workload.api),
        model=model.name,
        batch=workload.batch,
        data=asks.data.samples.source if asks.data else None,
        prompt_tokens=_lengths(asks.prompts, asks.sources.get("prompt_tokens")),
        output_tokens=_lengths(asks.outputs, asks.sources.get("output_tokens")),
        exact_output=dialect.exact,
        stamped=not (asks.data and plan.verbatim),
        shared_tokens=shared.tokens if shared else 0,
        system_bytes=sum(len(words_of(message).encode()) for message in plan.system_prompts),
        template_tokens=round(scale.overhead) if counted else None,
    )
    total = asks.data.samples.total if asks.data else None
    used = min(len(asks.data), asks.count * workload.batch) if asks.data else None
    understood = InputsUnderstood(
        requests=asks.count, samples=total, samples_used=used, tensors=[], prompts=prompts
    )
    warnings = list(asks.warnings)
    if not counted and not asks.data:
        warnings.append(
            f"The server of '{workload.name}' does not count the tokens of a prompt, so one word is taken as "
            "one token."
        )
    return PayloadPool(requests, [], [], understood, warnings, plan.model_dump(), asks.by_row)


def _lengths(lengths: Ints, source: str | None) -> LengthsUnderstood | None:
    if not source:
        return None
    least, median, most = (int(value) for value in np.quantile(lengths, [0, 0.5, 1], method="lower"))
    return LengthsUnderstood(least=least, median=median, most=most, source=source)
