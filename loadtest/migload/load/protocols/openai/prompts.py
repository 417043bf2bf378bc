"""The text and the JSON of a request. Each is made as it is sent, so that no two prompts start alike."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import orjson

from migload.load.inputs.blocks import Blocks, TraceBlocks
from migload.load.protocols.http1.wire import framed
from migload.readers.prompts.conversations import Message, Text
from migload.readers.prompts.images import with_urls

# With the space before it, each is four characters, and one token in the usual vocabularies.
_WORDS = """
    act add age air all and any arm art ask bad bag bar bed big bit box boy bus but buy can car cat cup cut
    day dog dry ear eat egg end eye far few fit fly for fun gas get got hat her him his hit hot how ice job
    key kid law lay leg let lie lot low man map may mix net new not now off oil old one our out own pay per
    put red run say sea see set she sit six sky son sun tax tea ten the top try two use war way who why win
""".split()  # noqa: SIM905
WORD_CHARACTERS = 4
_STAMP_DIGITS = 9
_SPARE_WORDS = 16_384
_QUERY_CHARACTERS = 8 * WORD_CHARACTERS
# So many words tell as many blocks apart as a stamp does prompts.
_BLOCK_WORDS = 5


@dataclass(kw_only=True)
class Dialect:
    """How one server wants the requests of one API."""

    path: str
    form: Literal["messages", "prompt", "input", "documents", "texts", "passages"]
    """The field that holds the text."""
    fields: dict[str, Any]
    """Those that are the same in every request."""
    caps: tuple[str, ...] = ()
    """The fields that limit the answer's length."""
    counts: bool = False
    """The server gives the number of tokens that it streamed."""

    @property
    def exact(self) -> bool:
        """The server is told to go on until the answer has its length."""
        return "ignore_eos" in self.fields

    @property
    def streams(self) -> bool:
        return bool(self.caps)

    @property
    def has_query(self) -> bool:
        return self.form in ("documents", "texts", "passages")

    def body(self, texts: Sequence[Text], output_tokens: int) -> bytes:
        """For rerank, the first text is the query."""
        own: dict[str, Any]
        match self.form:
            case "messages":
                own = {"messages": _messages(texts[0])}
            case "prompt":
                own = {"prompt": texts[0]}
            case "input":
                own = {"input": texts}
            case "passages":
                own = {"query": {"text": texts[0]}, "passages": [{"text": text} for text in texts[1:]]}
            case _:
                own = {"query": texts[0], self.form: texts[1:]}
        return framed(orjson.dumps(self.fields | own | dict.fromkeys(self.caps, output_tokens)))

    def continued(self, history: Text, answer: str, said: Text) -> Text:
        """The prompt of a later turn. One that begins with a call of a tool has that as the answer."""
        if self.form != "messages":
            return f"{history}{answer} {str(said).lstrip()}"
        after = _messages(said)
        answers = [{"role": "assistant", "content": answer}] * (after[0]["role"] != "assistant")
        return [*_messages(history), *answers, *after]


def _messages(text: Text) -> list[Message]:
    return text if isinstance(text, list) else [{"role": "user", "content": text}]


@dataclass(kw_only=True)
class TokenScale:
    """How the server counts a generated text. The defaults are for one that does not say."""

    overhead: float = 4.0
    """The tokens of the stamp, of the chat template and, for rerank, of the query."""
    per_character: float = 1 / WORD_CHARACTERS
    turn_overhead: float = 0.0
    """What the chat template adds for an answer and the turn after it."""

    def characters(self, tokens: int) -> int:
        return max(0, round((tokens - self.overhead) / self.per_character))


@dataclass(kw_only=True)
class BlockPlan:
    """`TraceBlocks`, with its arrays as bytes."""

    ids: bytes
    starts: bytes
    tokens: int
    common: int


@dataclass(kw_only=True)
class PromptPlan:
    """A workload's `FlowPlan.settings`. Each payload is the JSON of its two lengths and any real texts."""

    dialect: Dialect
    scale: TokenScale = field(default_factory=TokenScale)
    batch: int = 1
    prefixes: list[str] = field(default_factory=list)
    verbatim: bool = False
    system_prompts: list[Any] = field(default_factory=list)
    """Those that many of the data's conversations share, as they do in real traffic."""
    images: dict[str, str] = field(default_factory=dict)
    """What is sent for each image that a payload only names."""
    blocks: BlockPlan | None = None


class Prompter:
    """It is seeded by the system and never by the scenario, so no worker, trial or run repeats another."""

    def __init__(self, plan: PromptPlan) -> None:
        self._plan, self.dialect = plan, plan.dialect
        self._random = random.Random()
        self._filler = words(_SPARE_WORDS * WORD_CHARACTERS)

    def prompt(self, tokens: int, texts: Sequence[Text]) -> Sequence[Text]:
        """The texts of a request that is no later turn."""
        plan = self._plan
        prefix = self._random.choice(plan.prefixes) if plan.prefixes else ""
        if texts:
            return [self.started(self.shown(text), prefix) for text in texts]
        return [prefix + text for text in self.generate(plan.scale.characters(tokens) - len(prefix))]

    def shown(self, text: Text) -> Text:
        """With its images."""
        images = self._plan.images
        return (
            with_urls(text, lambda url: images.get(url, url)) if images and isinstance(text, list) else text
        )

    def words(self, tokens: float) -> str:
        return self._fill(max(WORD_CHARACTERS, round(tokens / self._plan.scale.per_character)))

    def later_words(self, tokens: int) -> str:
        """They need no stamp, since the history before them has one."""
        return self.words(tokens - self._plan.scale.turn_overhead)

    def started(self, text: Text, prefix: str = "") -> Text:
        """A real text with a start of its own. In a chat, that follows any system prompt that is shared."""
        start = prefix if self._plan.verbatim else f"{prefix}{self._stamp()} "
        if isinstance(text, str):
            return start + text
        if not start:
            return text
        shared = self._plan.system_prompts
        at = next(at for at, message in enumerate(text) if message not in shared)
        content = text[at].get("content") or ""
        content = (
            [{"type": "text", "text": start}, *content] if isinstance(content, list) else f"{start}{content}"
        )
        return [*text[:at], text[at] | {"content": content}, *text[at + 1 :]]

    def generate(self, characters: int) -> list[str]:
        """The texts of one request, each a stamp and then this many characters."""
        sizes = [_QUERY_CHARACTERS] * self._plan.dialect.has_query + [max(0, characters)] * self._plan.batch
        return [self._stamp() + self._fill(size) for size in sizes]

    def _stamp(self) -> str:
        return f"{self._random.randrange(10**_STAMP_DIGITS):0{_STAMP_DIGITS}}"

    def _fill(self, size: int, word: int | None = None) -> str:
        start = (self._random.randrange(_SPARE_WORDS) if word is None else word) * WORD_CHARACTERS
        while start + size > len(self._filler):
            self._filler *= 2
        return self._filler[start : start + size]


class BlockPrompter(Prompter):
    """For a trace's `hash_ids`. A block's text follows from its id and a salt that a run's workers share."""

    def __init__(self, plan: PromptPlan, salt: str) -> None:
        super().__init__(plan)
        assert plan.blocks
        ids, starts = (np.frombuffer(array, np.int64) for array in (plan.blocks.ids, plan.blocks.starts))
        self._blocks = TraceBlocks(Blocks(ids, starts, plan.blocks.tokens), plan.blocks.common)
        self._salt, self._filler = salt, words(_SPARE_WORDS * WORD_CHARACTERS, salt)

    def replayed(self, number: int, tokens: int) -> tuple[str, int]:
        """The prompt of an arrival, and how many of its tokens other prompts have too."""
        ids, _, size = self._blocks.of(np.array([number]))
        digests = [hashlib.blake2b(f"{self._salt} {id_}".encode(), digest_size=16) for id_ in ids.tolist()]
        keys = [*(int.from_bytes(digest.digest()) for digest in digests), self._random.getrandbits(128)]
        ends = [self._plan.scale.characters(min(size * count, tokens)) for count in range(len(keys))]
        sizes = np.diff([*ends, self._plan.scale.characters(tokens)]).tolist()
        stamp = f"{keys[0] % 10**_STAMP_DIGITS:0{_STAMP_DIGITS}}"
        return stamp + "".join(map(self._block, keys, sizes)), min(size * len(ids), tokens)

    def _block(self, key: int, size: int) -> str:
        key, word = divmod(key, _SPARE_WORDS)
        own = "".join(f" {_WORDS[key // len(_WORDS) ** at % len(_WORDS)]}" for at in range(_BLOCK_WORDS))
        return (own + self._fill(size, word))[:size]


def words(characters: int, seed: str | None = None) -> str:
    """Random words, each after a space."""
    count = characters // WORD_CHARACTERS + 1
    return "".join(f" {word}" for word in random.Random(seed).choices(_WORDS, k=count))[:characters]
