"""One request before the load, and what its answer shows."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

from migload.common.errors import BadInput, CannotMeasure
from migload.load.access import redact
from migload.load.inputs.asks import Asks
from migload.load.inputs.blocks import Ints
from migload.load.inputs.model_info import ModelInfo
from migload.load.outcomes import Status
from migload.load.protocols.http1.client import HttpCaller, HttpReply
from migload.load.protocols.http1.wire import BadResponse, refusal
from migload.load.protocols.openai.history import AnswerReader
from migload.load.protocols.openai.pool import prompt_plan
from migload.load.protocols.openai.prompts import WORD_CHARACTERS, Dialect, Prompter, PromptPlan, TokenScale
from migload.load.protocols.openai.readers import reader_of
from migload.load.protocols.retries import persist
from migload.load.protocols.transport import Request
from migload.readers.prompts.conversations import Text
from migload.readers.prompts.images import as_sent, with_urls
from migload.scenario.workload import Workload

# What a server answers to a path or a field that it does not know.
NOT_UNDERSTOOD = (400, 404, 405, 422, 501)

TIMEOUT_S, LONG_S = 120.0, 8.0
FIRST_CHARACTERS = 16 * WORD_CHARACTERS
# Some hosted models give no shorter answer.
SHORT_TOKENS = 16


class ProbeAnswer(NamedTuple):
    reply: HttpReply
    seen: dict[str, int]
    """What the engine would record of it."""
    fault: BadResponse | None
    text: str = ""

    @property
    def shed(self) -> bool:
        return self.fault is not None and self.fault.status == Status.REJECTED


class Asker:
    """For one workload on one server. Nothing is concluded from a single failure."""

    def __init__(self, caller: HttpCaller, workload: Workload, model: ModelInfo) -> None:
        self.caller, self.workload, self.model = caller, workload, model
        self.url, self.name = caller.site.url, f"'{workload.name}'"
        self.tokens = 1
        """The shortest answer that it is known to give."""

    def ask(self, dialect: Dialect, texts: Sequence[Text], timeout_s: float, tokens: int = 0) -> ProbeAnswer:
        tokens = tokens or self.tokens
        texts = [with_urls(text, as_sent) if isinstance(text, list) else text for text in texts]
        plan, refusals = PromptPlan(dialect=dialect, batch=self.workload.batch), []

        def attempt() -> ProbeAnswer:
            reply = self.caller.post(dialect.path, dialect.body(texts, tokens), timeout_s)
            return _read(reply, plan)

        def doubtful(answer: ProbeAnswer) -> bool:
            """A refusal is believed when it comes twice."""
            if answer.fault and not answer.reply.ok and not answer.shed and not passing(answer.reply):
                refusals.append(answer)
            return bool(answer.fault) and len(refusals) < 2

        return persist(attempt, doubtful)

    def words(self, dialect: Dialect, characters: int) -> list[Text]:
        return list(Prompter(PromptPlan(dialect=dialect, batch=self.workload.batch)).generate(characters))

    def started(self, dialect: Dialect, asks: Asks, text: Text) -> Text:
        return Prompter(prompt_plan(asks, dialect, TokenScale())).started(text)

    def said(self, answer: ProbeAnswer) -> str:
        return redact(str(answer.fault), self.caller.site.access)[:600].rstrip(".")

    def require(self, answer: ProbeAnswer, tokens: int = 0) -> None:
        """`tokens` is the length of prompt that was being tried."""
        self.caller.check_reached(reply := answer.reply)
        if not answer.fault:
            return
        api, said = self.workload.api, self.said(answer)
        start = f"{self.url} refused a first {api} request for {self.name} ({said})."
        if answer.shed:
            raise CannotMeasure(f"{start} Wait until it is idle, or lift its rate limit for this test.")
        if reply.status in (404, 405, 501):
            fix = "Check the workload's 'api' and 'model', and the URL, which usually ends in /v1."
        elif tokens:
            fix = f"It takes short prompts, so lower 'prompt_tokens' from {tokens:,}, or raise its context."
        else:
            fix = "Check the workload's 'api' and 'batch'. 'body' adds any field that the server needs."
        raise BadInput(f"{start} {fix}")


def opening(asks: Asks, sizes: Ints) -> list[Text]:
    """The texts of the first turn that has the greatest of these."""
    firsts = asks.starts[:-1]
    return asks.texts(int(firsts[sizes[firsts].argmax()]))


def passing(reply: HttpReply) -> bool:
    """A failure that says nothing about the request."""
    return reply.status in (408, HTTPStatus.TOO_MANY_REQUESTS) or (
        reply.status >= 500 and reply.status != 501
    )


def _read(reply: HttpReply, plan: PromptPlan) -> ProbeAnswer:
    if not reply.ok:
        return ProbeAnswer(reply, {}, refusal(reply.status, reply.body))
    request = Request(0, 0, 0)
    reader = AnswerReader(request, None, plan.dialect) if plan.dialect.streams else reader_of(request, plan)
    try:
        reader.begin(reply.headers)
        reader.feed(reply.body, 1)
        reader.finish(1)
    except BadResponse as fault:
        return ProbeAnswer(reply, {}, fault)
    text = reader.answer if isinstance(reader, AnswerReader) else None
    return ProbeAnswer(reply, request.observed or {}, None, text or "")
