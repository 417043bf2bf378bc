"""Finds the form of request that a server accepts and keeps to."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from migload.common.errors import CannotMeasure
from migload.load.inputs.asks import Asks
from migload.load.protocols.openai.asker import (
    LONG_S,
    NOT_UNDERSTOOD,
    SHORT_TOKENS,
    Asker,
    ProbeAnswer,
    opening,
)
from migload.load.protocols.openai.prompts import Dialect
from migload.load.protocols.retries import Unanswered
from migload.readers.prompts.conversations import Text

_LONG_TOKENS = 1024


def find_dialect(asker: Asker, timeout_s: float) -> Dialect:
    asker.tokens = 1
    dialect, answer = _try_forms(asker, timeout_s)
    if answer.fault and not answer.shed and dialect.streams and answer.reply.json() is None:
        asker.tokens = SHORT_TOKENS
        dialect, answer = _try_forms(asker, timeout_s)
    asker.require(answer)
    return dialect


def _try_forms(asker: Asker, timeout_s: float) -> tuple[Dialect, ProbeAnswer]:
    """The first form of request that the server accepts and keeps to, or else the nearest to that."""
    tried = []
    for dialect in _forms(asker):
        answer = asker.ask(dialect, asker.words(dialect, 0), timeout_s)
        # A server may count the end of the text beyond the limit.
        overlong = answer.seen.get("output_tokens", 0) > asker.tokens + 1
        if answer.reply.status not in NOT_UNDERSTOOD and not overlong:
            return dialect, answer
        tried.append((dialect, answer))
    return min(tried, key=lambda one: (bool(one[1].fault), one[1].reply.status in (404, 405)))


def _forms(asker: Asker) -> Iterator[Dialect]:
    workload, base = asker.workload, asker.caller.site.path
    fields: dict[str, Any] = {"model": asker.model.name, **workload.body}
    if workload.api == "embeddings":
        yield Dialect(path=f"{base}/embeddings", form="input", fields=fields)
    elif workload.api == "rerank":
        # As vLLM and llama.cpp have it, then TEI, then NIM.
        yield Dialect(path=f"{base}/rerank", form="documents", fields=fields)
        yield Dialect(path=f"{base.removesuffix('/v1')}/rerank", form="texts", fields=workload.body)
        yield Dialect(path=f"{base}/ranking", form="passages", fields=fields)
    else:
        chat = workload.api == "chat"
        usual = Dialect(
            path=f"{base}{'/chat' * chat}/completions", form="messages" if chat else "prompt", fields={}
        )
        # Ollama ignores the newer name. OpenAI refuses the older, and trtllm-serve both at once.
        names = ("max_completion_tokens", "max_tokens")
        limits = [names, names[:1], names[1:]] if chat else [names[1:]]
        options = given if isinstance(given := fields.get("stream_options"), dict) else {}
        usage: dict[str, Any] = {"stream_options": options | {"include_usage": True}}
        for extras in [*[usage | {"ignore_eos": True}] * workload.ignore_eos, usage, {}]:
            for caps in limits:
                yield replace(usual, fields=fields | {"stream": True} | extras, caps=caps)


def for_long_answers(asker: Asker, dialect: Dialect, asks: Asks) -> Dialect:
    """Without `ignore_eos`, if the server fails past the end of its text, as gpt-oss does."""
    texts = [asker.started(dialect, asks, opening(asks, -asks.new_tokens)[0] if asks.data else "Say hi.")]
    tokens = min(int(asks.outputs.max()), _LONG_TOKENS)
    fields = {name: value for name, value in dialect.fields.items() if name != "ignore_eos"}
    without = replace(dialect, fields=fields)
    with suppress(Unanswered):
        if _breaks(asker, dialect, texts, tokens) and not _breaks(asker, without, texts, tokens):
            return without
    return dialect


def _breaks(asker: Asker, dialect: Dialect, texts: list[Text], tokens: int) -> bool:
    try:
        answer = asker.ask(dialect, texts, LONG_S, tokens)
    except Unanswered:
        raise
    except CannotMeasure:
        return True
    return bool(answer.fault) and not answer.shed
