"""A few requests before the load, which find what a server accepts and how it counts."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any, NamedTuple

import numpy as np
import orjson

from migload.common.errors import BadInput, CannotMeasure
from migload.load.access import redact
from migload.load.inputs.asks import Asks
from migload.load.inputs.blocks import Ints
from migload.load.inputs.model_info import ModelInfo
from migload.load.outcomes import Status
from migload.load.protocols.http1.client import HttpCaller, HttpReply
from migload.load.protocols.http1.wire import BadResponse, framed, refusal
from migload.load.protocols.openai.history import AnswerReader, Transcript
from migload.load.protocols.openai.pool import prompt_plan
from migload.load.protocols.openai.prompts import (
    WORD_CHARACTERS,
    Dialect,
    Prompter,
    PromptPlan,
    TokenScale,
    words,
)
from migload.load.protocols.openai.readers import reader_of
from migload.load.protocols.retries import Unanswered, persist
from migload.load.protocols.transport import Request
from migload.readers.prompts.conversations import Text
from migload.readers.prompts.images import as_sent, with_urls
from migload.scenario.workload import Workload

# What a server answers to a path or a field that it does not know.
NOT_UNDERSTOOD = (400, 404, 405, 422, 501)

_TIMEOUT_S = 120.0
_FIRST_CHARACTERS = 16 * WORD_CHARACTERS
# Some hosted models give no shorter answer.
_SHORT_TOKENS = 16
_LONG_TOKENS, _LONG_S = 1024, 8.0
_TRIES_FOR_A_COUNT = 3
# The data's sessions are tried from the longest down, since their size only hints at their tokens. That
# ends after so many, or with one that leaves this much of the context free.
_MOST_SESSIONS_TRIED, _ROOMY = 8, 0.4


class _Answer(NamedTuple):
    reply: HttpReply
    seen: dict[str, int]
    """What the engine would record of it."""
    fault: BadResponse | None
    text: str = ""

    @property
    def shed(self) -> bool:
        return self.fault is not None and self.fault.status == Status.REJECTED


class Prober:
    """For one workload on one server. Nothing is concluded from a single failure."""

    def __init__(self, caller: HttpCaller, workload: Workload, model: ModelInfo) -> None:
        self._caller, self._workload, self._model = caller, workload, model
        self._url, self._name = caller.site.url, f"'{workload.name}'"
        self._dialect: Dialect | None = None
        self._tokens = 1
        """The shortest answer that it is known to give."""

    def probe(self, timeout_s: float) -> None:
        dialect = self._accepted(timeout_s)
        if not (answer := self._ask(dialect, self._words(dialect, 0), timeout_s)).shed:
            self._require(answer)

    def fit(self, asks: Asks) -> tuple[Dialect, TokenScale | None]:
        """How to send these requests. Those that would fail through our own doing are refused."""
        dialect = self._accepted(_TIMEOUT_S)
        scale = self._calibrate(dialect, int(np.median(asks.prompts)))
        self._check_images(dialect, asks)
        self._check_context(dialect, asks)
        if not dialect.streams:
            return dialect, scale
        self._check_conversation(dialect, asks)
        self._check_shortest(dialect, int(asks.outputs.min()))
        if asks.turn.any():
            self._check_histories(dialect, asks, scale)
        if dialect.exact and asks.outputs.max() > _SHORT_TOKENS:
            dialect = self._for_long_answers(dialect, asks)
        if not dialect.counts and (per_token := [b for b in self._workload.bounds if b.facts.per_token]):
            raise BadInput(
                f"{self._url} does not count the tokens that it streams, so the '{per_token[0].metric}' of "
                f"{self._name} cannot be measured. Bound 'gap' in its place."
            )
        if self._workload.ignore_eos and not dialect.exact and not dialect.counts:
            raise BadInput(
                f"{self._url} neither takes 'ignore_eos' nor counts its tokens, so the answers of "
                f"{self._name} may have any length. Add `ignore_eos: false` to take them as they come."
            )
        return dialect, scale

    def _accepted(self, timeout_s: float) -> Dialect:
        if not self._dialect:
            self._tokens = 1
            dialect, answer = self._try_forms(timeout_s)
            if answer.fault and not answer.shed and dialect.streams and answer.reply.json() is None:
                self._tokens = _SHORT_TOKENS
                dialect, answer = self._try_forms(timeout_s)
            self._require(answer)
            self._dialect = dialect
        return self._dialect

    def _try_forms(self, timeout_s: float) -> tuple[Dialect, _Answer]:
        """The first form of request that the server accepts and keeps to, or else the nearest to that."""
        tried = []
        for dialect in self._forms():
            answer = self._ask(dialect, self._words(dialect, 0), timeout_s)
            # A server may count the end of the text beyond the limit.
            overlong = answer.seen.get("output_tokens", 0) > self._tokens + 1
            if answer.reply.status not in NOT_UNDERSTOOD and not overlong:
                return dialect, answer
            tried.append((dialect, answer))
        return min(tried, key=lambda one: (bool(one[1].fault), one[1].reply.status in (404, 405)))

    def _forms(self) -> Iterator[Dialect]:
        workload, base = self._workload, self._caller.site.path
        fields: dict[str, Any] = {"model": self._model.name, **workload.body}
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

    def _calibrate(self, dialect: Dialect, tokens: int) -> TokenScale | None:
        """The server's own count of a few prompts gives the length of any. None if it gives no count."""

        def counted(characters: int) -> float:
            for _ in range(_TRIES_FOR_A_COUNT):
                answer = self._ask(dialect, self._words(dialect, characters), _TIMEOUT_S)
                self._require(answer, tokens)
                dialect.counts |= "output_tokens" in answer.seen
                if "prompt_tokens" in answer.seen:
                    break
            return answer.seen.get("prompt_tokens", 0) / self._workload.batch

        if not (overhead := counted(0)) or (rise := counted(_FIRST_CHARACTERS) - overhead) <= 0:
            return None
        scale = TokenScale(overhead=overhead, per_character=rise / _FIRST_CHARACTERS)
        if (characters := scale.characters(tokens)) > _FIRST_CHARACTERS:
            closer = (counted(characters) - overhead) / characters
            # A count far below the estimate is that of a server which cuts prompts short.
            if closer > 0.7 * scale.per_character:
                scale.per_character = closer
        return scale

    def _check_context(self, dialect: Dialect, asks: Asks) -> None:
        if not (context := self._model.context_tokens):
            return
        beyond = f"more than the server's context of {context:,} tokens. Raise the context, or"
        if over := int((asks.prompts + asks.outputs > context).sum()):
            raise BadInput(
                f"{over:,} of the {asks.count:,} distinct requests of {self._name} need {beyond} lower "
                "'prompt_tokens' or 'output_tokens'. Cap a trace's, as in {column: NAME, max: 2000}."
            )
        if not (asks.data and dialect.streams):
            return
        # No text has more tokens than bytes, so the server is asked only about one that may not fit.
        texts, room = _opening(asks, asks.new_tokens), context - int(asks.outputs.max())
        if len(orjson.dumps(texts)) > room:
            answer = self._ask(dialect, texts, _TIMEOUT_S)
            if answer.reply.status in (*NOT_UNDERSTOOD, 413) or answer.seen.get("prompt_tokens", 0) > room:
                raise BadInput(
                    f"The longest prompt of {self._name} and its answer need {beyond} lower 'output_tokens', "
                    f"or remove the prompts of over about {3 * room:,} characters from its 'data'."
                )

    def _check_conversation(self, dialect: Dialect, asks: Asks) -> None:
        """A chat template may refuse a role, or an order of roles."""
        if longest := max(asks.data.openings if asks.data else [], key=len, default=None):
            answer = self._ask(dialect, [self._started(dialect, asks, longest)], _TIMEOUT_S)
            if answer.fault and not answer.shed:
                raise BadInput(
                    f"{self._url} takes plain prompts, and refused a conversation from the data of "
                    f"{self._name} ({self._said(answer)}). Change its messages to suit the model."
                )

    def _check_images(self, dialect: Dialect, asks: Asks) -> None:
        if not asks.images[asks.turn == 0].any():
            return
        answer = self._ask(
            dialect, [self._started(dialect, asks, _opening(asks, asks.images)[0])], _TIMEOUT_S
        )
        if answer.fault and not answer.shed:
            raise BadInput(
                f"{self._url} refused a message with images from the data of {self._name} "
                f"({self._said(answer)}). Test a model that takes them, or remove them."
            )
        needed = answer.seen.get("prompt_tokens", 0) + int(asks.outputs.max())
        if (context := self._model.context_tokens) and needed > context:
            raise BadInput(
                f"A message of {self._name} needs {needed:,} tokens with its images and its answer, and the "
                f"server's context is {context:,}. Raise the context, or send fewer or smaller images."
            )

    def _check_histories(self, dialect: Dialect, asks: Asks, scale: TokenScale | None) -> None:
        """A turn that outgrew the context would fail through our doing, and only late in the run."""
        context = self._model.context_tokens
        answers = np.rint(asks.outputs * self._calibrate_turns(dialect, scale)).astype(np.int64)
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
                    f"The history of {over:,} of the {asks.count:,} distinct sessions of {self._name} grows "
                    f"to as much as {needs.max():,} tokens, and the server's context is {context:,}. {fix}"
                )
            return
        plan = prompt_plan(asks, dialect, scale or TokenScale())
        images = np.add.reduceat(asks.images, asks.starts[:-1])
        longest = np.unique(-needs, return_index=True)[1][:_MOST_SESSIONS_TRIED]
        for session in [*[int(images.argmax())] * bool(images.any()), *longest.tolist()]:
            turns = range(asks.starts[session], ends[session] + 1)
            answer = self._ask(dialect, [_last_prompt(plan, asks, turns, answers)], _TIMEOUT_S)
            needed = answer.seen.get("prompt_tokens", 0) + int(asks.outputs[turns[-1]])
            if answer.fault and not answer.shed:
                raise BadInput(
                    f"{self._url} refused the last turn of a long session of {self._name}, with its history "
                    f"({self._said(answer)}). {fix}"
                )
            if context and needed > context:
                raise BadInput(
                    f"The history of a session of {self._name} grows to {needed:,} tokens, and the server's "
                    f"context is {context:,}. {fix}"
                )
            if session in longest and (not context or needed < (1 - _ROOMY) * context):
                return

    def _calibrate_turns(self, dialect: Dialect, scale: TokenScale | None) -> float:
        """Sets what a turn adds to `scale`. Gives the tokens that each of an answer's takes up in a history.

        That is 1, unless the server reads its own text back as more tokens than it wrote.
        """
        (first,), filler = self._words(dialect, 0), words(_FIRST_CHARACTERS)

        def counted(said: str) -> int:
            answer = self._ask(dialect, [dialect.continued(first, said, filler)], _TIMEOUT_S)
            self._require(answer)
            return answer.seen.get("prompt_tokens", 0)

        if not (plain := counted(filler)) or not scale:
            return 1.0
        each = _FIRST_CHARACTERS * scale.per_character
        scale.turn_overhead = max(0.0, plain - scale.overhead - 2 * each)
        try:
            own = self._ask(dialect, [first], _LONG_S, _SHORT_TOKENS)
        except CannotMeasure:
            return 1.0
        if not own.text.strip() or not (tokens := own.seen.get("output_tokens")):
            return 1.0
        # A token or two may come of where the answer begins and ends.
        read = counted(own.text) - plain + each
        return read / tokens if read > tokens + 2 else 1.0

    def _check_shortest(self, dialect: Dialect, tokens: int) -> None:
        if tokens < self._tokens and self._ask(dialect, self._words(dialect, 0), _TIMEOUT_S, tokens).fault:
            raise BadInput(
                f"{self._url} refuses answers as short as the {tokens} tokens that {self._name} asks for. "
                f"Set 'output_tokens' to {self._tokens} or more."
            )

    def _for_long_answers(self, dialect: Dialect, asks: Asks) -> Dialect:
        """Without `ignore_eos`, if the server fails past the end of its text, as gpt-oss does."""
        texts = [
            self._started(dialect, asks, _opening(asks, -asks.new_tokens)[0] if asks.data else "Say hi.")
        ]
        tokens = min(int(asks.outputs.max()), _LONG_TOKENS)
        fields = {name: value for name, value in dialect.fields.items() if name != "ignore_eos"}
        without = replace(dialect, fields=fields)
        with suppress(Unanswered):
            if self._breaks(dialect, texts, tokens) and not self._breaks(without, texts, tokens):
                return without
        return dialect

    def _started(self, dialect: Dialect, asks: Asks, text: Text) -> Text:
        return Prompter(prompt_plan(asks, dialect, TokenScale())).started(text)

    def _breaks(self, dialect: Dialect, texts: list[Text], tokens: int) -> bool:
        try:
            answer = self._ask(dialect, texts, _LONG_S, tokens)
        except Unanswered:
            raise
        except CannotMeasure:
            return True
        return bool(answer.fault) and not answer.shed

    def _words(self, dialect: Dialect, characters: int) -> list[Text]:
        return list(Prompter(PromptPlan(dialect=dialect, batch=self._workload.batch)).generate(characters))

    def _ask(self, dialect: Dialect, texts: Sequence[Text], timeout_s: float, tokens: int = 0) -> _Answer:
        tokens = tokens or self._tokens
        texts = [with_urls(text, as_sent) if isinstance(text, list) else text for text in texts]
        plan, refusals = PromptPlan(dialect=dialect, batch=self._workload.batch), []

        def attempt() -> _Answer:
            reply = self._caller.post(dialect.path, dialect.body(texts, tokens), timeout_s)
            return _read(reply, plan)

        def doubtful(answer: _Answer) -> bool:
            """A refusal is believed when it comes twice."""
            if answer.fault and not answer.reply.ok and not answer.shed and not _passing(answer.reply):
                refusals.append(answer)
            return bool(answer.fault) and len(refusals) < 2

        return persist(attempt, doubtful)

    def _said(self, answer: _Answer) -> str:
        return redact(str(answer.fault), self._caller.site.access)[:600].rstrip(".")

    def _require(self, answer: _Answer, tokens: int = 0) -> None:
        """`tokens` is the length of prompt that was being tried."""
        self._caller.check_reached(reply := answer.reply)
        if not answer.fault:
            return
        api, said = self._workload.api, self._said(answer)
        start = f"{self._url} refused a first {api} request for {self._name} ({said})."
        if answer.shed:
            raise CannotMeasure(f"{start} Wait until it is idle, or lift its rate limit for this test.")
        if reply.status in (404, 405, 501):
            fix = "Check the workload's 'api' and 'model', and the URL, which usually ends in /v1."
        elif tokens:
            fix = f"It takes short prompts, so lower 'prompt_tokens' from {tokens:,}, or raise its context."
        else:
            fix = "Check the workload's 'api' and 'batch'. 'body' adds any field that the server needs."
        raise BadInput(f"{start} {fix}")


def _opening(asks: Asks, sizes: Ints) -> list[Text]:
    """The texts of the first turn that has the greatest of these."""
    firsts = asks.starts[:-1]
    return asks.texts(int(firsts[sizes[firsts].argmax()]))


def _last_prompt(plan: PromptPlan, asks: Asks, turns: range, answers: Ints) -> Text:
    """That of a session, with words in place of its answers."""
    transcript = Transcript(Prompter(plan))
    for turn in turns:
        transcript.add(int(asks.prompts[turn]), int(answers[turn]), asks.texts(turn))
    return transcript.text


def fetch(caller: HttpCaller, path: str) -> HttpReply:
    return persist(lambda: caller.get(path), _passing)


def answers_to(caller: HttpCaller, name: str) -> bool:
    """Whether a server has a model that it does not list, as Azure has its deployments.

    Some servers answer to any name, so it must also refuse one that is made up.
    """

    def status(path: str, model: str, fields: dict[str, Any]) -> int:
        body = framed(orjson.dumps({"model": model, **fields}))
        return persist(lambda: caller.post(caller.site.path + path, body, _TIMEOUT_S), _passing).status

    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stream": True}
    for path, fields in (("/chat/completions", chat), ("/embeddings", {"input": ["Hi"]})):
        if (own := status(path, name, fields)) in (200, 400, 422):
            made_up = status(path, f"migload-{secrets.token_hex(4)}", fields)
            return made_up != own and made_up in (400, 403, 404, 422)
    return False


def _passing(reply: HttpReply) -> bool:
    """A failure that says nothing about the request."""
    return reply.status in (408, HTTPStatus.TOO_MANY_REQUESTS) or (
        reply.status >= 500 and reply.status != 501
    )


def _read(reply: HttpReply, plan: PromptPlan) -> _Answer:
    if not reply.ok:
        return _Answer(reply, {}, refusal(reply.status, reply.body))
    request = Request(0, 0, 0)
    reader = AnswerReader(request, None, plan.dialect) if plan.dialect.streams else reader_of(request, plan)
    try:
        reader.begin(reply.headers)
        reader.feed(reply.body, 1)
        reader.finish(1)
    except BadResponse as fault:
        return _Answer(reply, {}, fault)
    text = reader.answer if isinstance(reader, AnswerReader) else None
    return _Answer(reply, request.observed or {}, None, text or "")
