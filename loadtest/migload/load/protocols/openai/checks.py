"""Refuses prompts, images and histories that would fail through our own doing, before the load."""

import numpy as np
import orjson

from migload.common.errors import BadInput, CannotMeasure
from migload.load.inputs.asks import Asks
from migload.load.inputs.blocks import Ints
from migload.load.protocols.openai.asker import (
    FIRST_CHARACTERS,
    LONG_S,
    NOT_UNDERSTOOD,
    SHORT_TOKENS,
    TIMEOUT_S,
    Asker,
    opening,
)
from migload.load.protocols.openai.history import Transcript
from migload.load.protocols.openai.pool import prompt_plan
from migload.load.protocols.openai.prompts import Dialect, Prompter, PromptPlan, TokenScale, words
from migload.readers.prompts.conversations import Text

# The data's sessions are tried from the longest down, since their size only hints at their tokens. That
# ends after so many, or with one that leaves this much of the context free.
_MOST_SESSIONS_TRIED, _ROOMY = 8, 0.4


def check_context(asker: Asker, dialect: Dialect, asks: Asks) -> None:
    if not (context := asker.model.context_tokens):
        return
    beyond = f"more than the server's context of {context:,} tokens. Raise the context, or"
    if over := int((asks.prompts + asks.outputs > context).sum()):
        raise BadInput(
            f"{over:,} of the {asks.count:,} distinct requests of {asker.name} need {beyond} lower "
            "'prompt_tokens' or 'output_tokens'. Cap a trace's, as in {column: NAME, max: 2000}."
        )
    if not (asks.data and dialect.streams):
        return
    # No text has more tokens than bytes, so the server is asked only about one that may not fit.
    texts, room = opening(asks, asks.new_tokens), context - int(asks.outputs.max())
    if len(orjson.dumps(texts)) > room:
        answer = asker.ask(dialect, texts, TIMEOUT_S)
        if answer.reply.status in (*NOT_UNDERSTOOD, 413) or answer.seen.get("prompt_tokens", 0) > room:
            raise BadInput(
                f"The longest prompt of {asker.name} and its answer need {beyond} lower 'output_tokens', "
                f"or remove the prompts of over about {3 * room:,} characters from its 'data'."
            )


def check_conversation(asker: Asker, dialect: Dialect, asks: Asks) -> None:
    """A chat template may refuse a role, or an order of roles."""
    if longest := max(asks.data.openings if asks.data else [], key=len, default=None):
        answer = asker.ask(dialect, [asker.started(dialect, asks, longest)], TIMEOUT_S)
        if answer.fault and not answer.shed:
            raise BadInput(
                f"{asker.url} takes plain prompts, and refused a conversation from the data of "
                f"{asker.name} ({asker.said(answer)}). Change its messages to suit the model."
            )


def check_images(asker: Asker, dialect: Dialect, asks: Asks) -> None:
    if not asks.images[asks.turn == 0].any():
        return
    answer = asker.ask(dialect, [asker.started(dialect, asks, opening(asks, asks.images)[0])], TIMEOUT_S)
    if answer.fault and not answer.shed:
        raise BadInput(
            f"{asker.url} refused a message with images from the data of {asker.name} "
            f"({asker.said(answer)}). Test a model that takes them, or remove them."
        )
    needed = answer.seen.get("prompt_tokens", 0) + int(asks.outputs.max())
    if (context := asker.model.context_tokens) and needed > context:
        raise BadInput(
            f"A message of {asker.name} needs {needed:,} tokens with its images and its answer, and the "
            f"server's context is {context:,}. Raise the context, or send fewer or smaller images."
        )


def check_shortest(asker: Asker, dialect: Dialect, tokens: int) -> None:
    if tokens < asker.tokens and asker.ask(dialect, asker.words(dialect, 0), TIMEOUT_S, tokens).fault:
        raise BadInput(
            f"{asker.url} refuses answers as short as the {tokens} tokens that {asker.name} asks for. "
            f"Set 'output_tokens' to {asker.tokens} or more."
        )


def check_histories(asker: Asker, dialect: Dialect, asks: Asks, scale: TokenScale | None) -> None:
    """A turn that outgrew the context would fail through our doing, and only late in the run."""
    context = asker.model.context_tokens
    answers = np.rint(asks.outputs * _calibrate_turns(asker, dialect, scale)).astype(np.int64)
    ends = asks.starts[1:] - 1
    needs = (asks.before(asks.new_tokens + answers) + asks.new_tokens + asks.outputs)[ends]
    fix = "Raise the context, or lower 'turns'" + (
        " or 'output_tokens', or remove the longest conversations from its 'data'."
        if asks.data
        else ", 'prompt_tokens' or 'output_tokens'."
    )
    if context and not asks.data:
        if over := int((needs > context).sum()):
            raise BadInput(
                f"The history of {over:,} of the {asks.count:,} distinct sessions of {asker.name} grows "
                f"to as much as {needs.max():,} tokens, and the server's context is {context:,}. {fix}"
            )
        return
    plan = prompt_plan(asks, dialect, scale or TokenScale())
    images = np.add.reduceat(asks.images, asks.starts[:-1])
    longest = np.unique(-needs, return_index=True)[1][:_MOST_SESSIONS_TRIED]
    for session in [*[int(images.argmax())] * bool(images.any()), *longest.tolist()]:
        turns = range(asks.starts[session], ends[session] + 1)
        answer = asker.ask(dialect, [_last_prompt(plan, asks, turns, answers)], TIMEOUT_S)
        needed = answer.seen.get("prompt_tokens", 0) + int(asks.outputs[turns[-1]])
        if answer.fault and not answer.shed:
            raise BadInput(
                f"{asker.url} refused the last turn of a long session of {asker.name}, with its history "
                f"({asker.said(answer)}). {fix}"
            )
        if context and needed > context:
            raise BadInput(
                f"The history of a session of {asker.name} grows to {needed:,} tokens, and the server's "
                f"context is {context:,}. {fix}"
            )
        if session in longest and (not context or needed < (1 - _ROOMY) * context):
            return


def _calibrate_turns(asker: Asker, dialect: Dialect, scale: TokenScale | None) -> float:
    """Sets what a turn adds to `scale`. Gives the tokens that each of an answer's takes up in a history.

    That is 1, unless the server reads its own text back as more tokens than it wrote.
    """
    (first,), filler = asker.words(dialect, 0), words(FIRST_CHARACTERS)

    def counted(said: str) -> int:
        answer = asker.ask(dialect, [dialect.continued(first, said, filler)], TIMEOUT_S)
        asker.require(answer)
        return answer.seen.get("prompt_tokens", 0)

    if not (plain := counted(filler)) or not scale:
        return 1.0
    each = FIRST_CHARACTERS * scale.per_character
    scale.turn_overhead = max(0.0, plain - scale.overhead - 2 * each)
    try:
        own = asker.ask(dialect, [first], LONG_S, SHORT_TOKENS)
    except CannotMeasure:
        return 1.0
    if not own.text.strip() or not (tokens := own.seen.get("output_tokens")):
        return 1.0
    # A token or two may come of where the answer begins and ends.
    read = counted(own.text) - plain + each
    return read / tokens if read > tokens + 2 else 1.0


def _last_prompt(plan: PromptPlan, asks: Asks, turns: range, answers: Ints) -> Text:
    """That of a session, with words in place of its answers."""
    transcript = Transcript(Prompter(plan))
    for turn in turns:
        transcript.add(int(asks.prompts[turn]), int(answers[turn]), asks.texts(turn))
    return transcript.text
