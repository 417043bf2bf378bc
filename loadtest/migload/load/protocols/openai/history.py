"""What a session has said so far, with the server's own answers."""

from collections.abc import Sequence
from typing import Any

from migload.load.poller import Poller
from migload.load.protocols.openai.prompts import Dialect, Prompter
from migload.load.protocols.openai.readers import TokenReader
from migload.load.protocols.transport import Request
from migload.readers.prompts.conversations import Text


class AnswerReader(TokenReader):
    """It keeps the text that a client sends back, which leaves out any reasoning."""

    def __init__(
        self, request: Request, poller: Poller | None = None, dialect: Dialect | None = None
    ) -> None:
        super().__init__(request, poller, dialect)
        self._parts: list[str] = []
        # It must see in which field each text comes.
        self._pattern.useful = False
        self.answer: str | None = None
        self.kept_share = 0.0
        """Of its events. These two are set once it has come whole."""

    def finish(self, read_ns: int) -> tuple[int, None]:
        ended = super().finish(read_ns)
        self.answer = "".join(self._parts)
        self.kept_share = len(self._parts) / max(1, len(self._arrivals.times))
        return ended

    def _read_choice(self, choice: dict[str, Any], read_ns: int) -> str:
        delta = choice.get("delta")
        if (text := choice.get("text") if delta is None else delta.get("content")) and isinstance(text, str):
            self._parts.append(text)
        return super()._read_choice(choice, read_ns)


class Transcript:
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self.text: Text = ""
        self.turns = self.output_tokens = 0
        self.tokens = 0
        """Those that were asked for, where the prompts are generated."""
        self.reusable_tokens = 0
        """The most of them that the server has seen before."""
        self.reader: AnswerReader | None = None
        """That of the latest turn, if it was sent."""

    def add(self, prompt_tokens: int, output_tokens: int, texts: Sequence[Text]) -> None:
        """The next turn. Where the one before has no answer, words of that length stand in for it."""
        if self.turns:
            said = self._prompter.shown(texts[0]) if texts else self._prompter.later_words(prompt_tokens)
            self.text = self._prompter.dialect.continued(self.text, self._answer(), said)
        else:
            self.text = self._prompter.prompt(prompt_tokens, texts)[0]
        self.tokens += prompt_tokens
        self.turns, self.output_tokens, self.reader = self.turns + 1, output_tokens, None

    def _answer(self) -> str:
        reader = self.reader
        seen = (reader and reader.request.observed) or {}
        tokens = seen.get("output_tokens", self.output_tokens)
        self.reusable_tokens = seen.get("prompt_tokens", max(self.tokens, self.reusable_tokens)) + tokens
        if not reader or reader.answer is None:
            self.tokens += self.output_tokens
            return self._prompter.words(self.output_tokens)
        self.tokens += round(tokens * reader.kept_share)
        # Some servers refuse an empty message.
        return reader.answer if reader.answer.strip() else self._prompter.words(1)
