"""A workload's lengths and texts, as the payloads of its flow."""

import json
from collections import Counter

import numpy as np

from migload.common.errors import BadInput
from migload.common.plain import to_plain
from migload.common.units import NS_PER_S
from migload.common.wording import plural
from migload.load.inputs.asks import Asks
from migload.load.inputs.blocks import Ints
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.payloads import MAX_POOL_BYTES, PayloadPool
from migload.load.inputs.understood import (
    InputsUnderstood,
    LengthsUnderstood,
    PromptsUnderstood,
    SessionsUnderstood,
)
from migload.load.job import SessionPlan
from migload.load.protocols.openai.prompts import BlockPlan, Dialect, PromptPlan, TokenScale, words
from migload.readers.prompts.conversations import Message, instructions
from migload.readers.prompts.conversations import words as words_of
from migload.readers.prompts.images import as_sent, with_urls

# A rarer system prompt would be in the cache only because the data repeats.
_SHARED_BY = 0.05
# More than a server's cache of encoded images holds.
_MANY_IMAGES = 1000


def _system_prompts(chats: list[list[Message]]) -> list[Message]:
    counts = Counter(json.dumps(message) for chat in chats for message in instructions(chat))
    least = max(min(2, len(chats)), _SHARED_BY * len(chats))
    return [json.loads(message) for message, count in counts.items() if count >= least]


def prompt_plan(asks: Asks, dialect: Dialect, scale: TokenScale) -> PromptPlan:
    workload = asks.workload
    plan = PromptPlan(dialect=dialect, scale=scale, batch=workload.batch, verbatim=workload.sends_verbatim)
    plan.system_prompts = _system_prompts(asks.data.openings if asks.data else [])
    if shared := workload.shared_prefix:
        if not asks.data and (shortest := asks.prompts[asks.turn == 0].min()) <= shared.tokens:
            raise BadInput(
                f"The shared prefix of '{workload.name}' is part of each prompt, and some have only "
                f"{shortest:,} tokens. Shorten it, or raise 'prompt_tokens'."
            )
        size = round(shared.tokens / scale.per_character)
        plan.prefixes = [words(size)[1:] + " " for _ in range(shared.count)]
    if asks.blocks:
        (ids, starts, tokens), common = asks.blocks
        plan.blocks = BlockPlan(ids=ids.tobytes(), starts=starts.tobytes(), tokens=tokens, common=common)
    return plan


def _payloads(asks: Asks, plan: PromptPlan) -> list[bytes]:
    """Each image goes into `plan` once, however many requests hold it."""
    names: dict[str, str] = {}
    requests, size = [], 0

    def named(url: str) -> str:
        nonlocal size
        if url not in names:
            names[url] = f"image {len(names)}"
            plan.images[names[url]] = sent = as_sent(url)
            size += len(sent)
        return names[url]

    for index, lengths in enumerate(zip(asks.prompts.tolist(), asks.outputs.tolist(), strict=True)):
        texts = (with_urls(text, named) if isinstance(text, list) else text for text in asks.texts(index))
        requests.append(json.dumps([*lengths, *texts]).encode())
        if (size := size + len(requests[-1])) > MAX_POOL_BYTES:
            name = asks.workload.name
            raise BadInput(f"The requests of '{name}' take over 1 GiB. Give it shorter 'data'.")
    return requests


def prompt_pool(asks: Asks, model: ModelInfo, dialect: Dialect, counted: TokenScale | None) -> PayloadPool:
    workload, scale = asks.workload, counted or TokenScale()
    plan, shared = prompt_plan(asks, dialect, scale), workload.shared_prefix
    requests = _payloads(asks, plan)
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
        sessions=_sessions(asks) if workload.turns else None,
        block_tokens=plan.blocks.tokens if plan.blocks else 0,
        repeated_share=asks.blocks.blocks.repeated_share(asks.prompts) if asks.blocks else None,
        images=len(plan.images),
        linked_images=sum(not url.startswith("data:") for url in plan.images.values()),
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
    if 0 < len(plan.images) < _MANY_IMAGES:
        warnings.append(
            f"'{workload.name}' has only {plural(len(plan.images), 'image')}. Once they repeat, a server "
            "that keeps encoded images, as vLLM does, will look quicker than on new ones. Give 'data' as "
            "many as the run has requests, or turn that cache off."
        )
    think_ns = np.rint(asks.think_s * NS_PER_S).astype(np.int64).tolist() if workload.turns else []
    sessions = SessionPlan(starts=asks.starts.tolist(), think_ns=think_ns) if workload.turns else None
    return PayloadPool(requests, [], [], understood, warnings, to_plain(plan), asks.by_row, sessions)


def _sessions(asks: Asks) -> SessionsUnderstood:
    turns, think_s = np.diff(asks.starts), asks.think_s[asks.turn > 0]
    return SessionsUnderstood(
        least_turns=int(turns.min()),
        mean_turns=asks.mean_turns,
        most_turns=int(turns.max()),
        think_s=np.quantile(think_s, [0, 0.5, 1]).tolist() if len(think_s) else [],
        longest_tokens=int((asks.history + asks.new_tokens).max()),
    )


def _lengths(lengths: Ints, source: str | None) -> LengthsUnderstood | None:
    if not source:
        return None
    least, median, most = (int(value) for value in np.quantile(lengths, [0, 0.5, 1], method="lower"))
    return LengthsUnderstood(least=least, median=median, most=most, source=source)
