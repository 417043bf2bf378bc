"""Makes each prompt as it is sent, and gives its answer a reader."""

import orjson

from migload.common.plain import from_plain
from migload.load.job import FlowPlan, Job
from migload.load.poller import Poller
from migload.load.protocols.http1.connection import HttpConnection, ResponseReader
from migload.load.protocols.http1.transport import HttpTransport
from migload.load.protocols.http1.wire import BadResponse, HttpSite
from migload.load.protocols.openai.history import AnswerReader, Transcript
from migload.load.protocols.openai.prompts import BlockPrompter, Prompter, PromptPlan
from migload.load.protocols.openai.readers import TokenReader, reader_of
from migload.load.protocols.transport import Request, SequenceStep, Sink, TurnRequest


class PromptTransport(HttpTransport):
    def __init__(self, job: Job, flow: FlowPlan, endpoint: int, poller: Poller, sink: Sink) -> None:
        self._plan = plan = from_plain(PromptPlan, flow.settings)
        site = HttpSite(job.addresses[endpoint], job.accesses[endpoint])
        super().__init__(site, plan.dialect.path, job.max_response_bytes, poller, sink)
        self._payloads = flow.payloads
        self._prompter = BlockPrompter(plan, f"{job.salt} {flow.name}") if plan.blocks else Prompter(plan)
        self._tokens_per_text = 1.0

    def send(self, request: Request, body: bytes, step: SequenceStep | None = None) -> None:
        prompt_tokens, output_tokens, *texts = orjson.loads(body)
        if prompt_tokens:
            request.observe(asked_prompt_tokens=prompt_tokens * self._plan.batch)
        if output_tokens:
            request.observe(asked_output_tokens=output_tokens)
        reader = reader_of(request, self._plan, self._poller)
        if isinstance(prompter := self._prompter, BlockPrompter):
            text, reusable_tokens = prompter.replayed(request.number, prompt_tokens)
            request.observe(reusable_tokens=reusable_tokens)
            self.post(reader, prompter.dialect.body([text], output_tokens))
        else:
            self.post(reader, prompter.dialect.body(prompter.prompt(prompt_tokens, texts), output_tokens))

    def answered(self, reader: ResponseReader, read_ns: int) -> None:
        _record_progress(reader)
        super().answered(reader, read_ns)
        seen = reader.request.observed or {}
        if "texts" in seen and "output_tokens" in seen:
            self._tokens_per_text = seen["output_tokens"] / seen["texts"]

    def refused(self, reader: ResponseReader, at_ns: int, fault: BadResponse) -> None:
        _record_progress(reader)
        super().refused(reader, at_ns, fault)

    def dropped(self, connection: HttpConnection, reason: str) -> None:
        _record_progress(connection.reader)
        super().dropped(connection, reason)

    def open_texts(self) -> int:
        readers = (connection.reader for connection in self._open)
        return sum(reader.texts for reader in readers if isinstance(reader, TokenReader))

    def so_far(self, request: Request, now_ns: int) -> tuple[int, dict[str, int]] | None:
        """Of an open request that has had a token: the time of its latest, and its columns until now."""
        reader = request.handle.reader if isinstance(request.handle, HttpConnection) else None
        return reader.so_far(now_ns, self._tokens_per_text) if isinstance(reader, TokenReader) else None


class TurnTransport(PromptTransport):
    def send(self, request: Request, body: bytes, step: SequenceStep | None = None) -> None:
        assert isinstance(request, TurnRequest)
        session, dialect = request.session, self._plan.dialect
        transcript = session.history = session.history or Transcript(self._prompter)
        # A turn that was dropped is part of the history too.
        for turn in range(transcript.turns, session.turn + 1):
            prompt_tokens, output_tokens, *texts = orjson.loads(self._payloads[session.first + turn])
            transcript.add(prompt_tokens, output_tokens, texts)
        request.observe(asked_output_tokens=output_tokens, reusable_tokens=transcript.reusable_tokens)
        if prompt_tokens:
            request.observe(asked_prompt_tokens=transcript.tokens)
        transcript.reader = reader = AnswerReader(request, self._poller, dialect)
        self.post(reader, dialect.body([transcript.text], output_tokens))


def _record_progress(reader: ResponseReader | None) -> None:
    if isinstance(reader, TokenReader):
        reader.record_progress()
