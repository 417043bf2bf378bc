"""A few requests before the load, which find what a server accepts and how it counts."""

import secrets
from typing import Any

import numpy as np
import orjson

from migload.common.errors import BadInput
from migload.load.inputs.asks import Asks
from migload.load.inputs.model_info import ModelInfo
from migload.load.protocols.http1.client import HttpCaller, HttpReply
from migload.load.protocols.http1.wire import framed
from migload.load.protocols.openai.asker import FIRST_CHARACTERS, SHORT_TOKENS, TIMEOUT_S, Asker, passing
from migload.load.protocols.openai.checks import (
    check_context,
    check_conversation,
    check_histories,
    check_images,
    check_shortest,
)
from migload.load.protocols.openai.dialects import find_dialect, for_long_answers
from migload.load.protocols.openai.prompts import Dialect, TokenScale
from migload.load.protocols.retries import persist
from migload.scenario.workload import Workload

_TRIES_FOR_A_COUNT = 3


class Prober:
    """For one workload on one server."""

    def __init__(self, caller: HttpCaller, workload: Workload, model: ModelInfo) -> None:
        self._asker = Asker(caller, workload, model)
        self._dialect: Dialect | None = None

    def probe(self, timeout_s: float) -> None:
        asker, dialect = self._asker, self._accepted(timeout_s)
        if not (answer := asker.ask(dialect, asker.words(dialect, 0), timeout_s)).shed:
            asker.require(answer)

    def fit(self, asks: Asks) -> tuple[Dialect, TokenScale | None]:
        """How to send these requests. Those that would fail through our own doing are refused."""
        asker, dialect = self._asker, self._accepted(TIMEOUT_S)
        scale = _calibrate(asker, dialect, int(np.median(asks.prompts)))
        check_images(asker, dialect, asks)
        check_context(asker, dialect, asks)
        if not dialect.streams:
            return dialect, scale
        check_conversation(asker, dialect, asks)
        check_shortest(asker, dialect, int(asks.outputs.min()))
        if asks.turn.any():
            check_histories(asker, dialect, asks, scale)
        if dialect.exact and asks.outputs.max() > SHORT_TOKENS:
            dialect = for_long_answers(asker, dialect, asks)
        if not dialect.counts and (per_token := [b for b in asker.workload.bounds if b.facts.per_token]):
            raise BadInput(
                f"{asker.url} does not count the tokens that it streams, so the '{per_token[0].metric}' of "
                f"{asker.name} cannot be measured. Bound 'gap' in its place."
            )
        if asker.workload.ignore_eos and not dialect.exact and not dialect.counts:
            raise BadInput(
                f"{asker.url} neither takes 'ignore_eos' nor counts its tokens, so the answers of "
                f"{asker.name} may have any length. Add `ignore_eos: false` to take them as they come."
            )
        return dialect, scale

    def _accepted(self, timeout_s: float) -> Dialect:
        self._dialect = self._dialect or find_dialect(self._asker, timeout_s)
        return self._dialect


def _calibrate(asker: Asker, dialect: Dialect, tokens: int) -> TokenScale | None:
    """The server's own count of a few prompts gives the length of any. None if it gives no count."""

    def counted(characters: int) -> float:
        for _ in range(_TRIES_FOR_A_COUNT):
            answer = asker.ask(dialect, asker.words(dialect, characters), TIMEOUT_S)
            asker.require(answer, tokens)
            dialect.counts |= "output_tokens" in answer.seen
            if "prompt_tokens" in answer.seen:
                break
        return answer.seen.get("prompt_tokens", 0) / asker.workload.batch

    if not (overhead := counted(0)) or (rise := counted(FIRST_CHARACTERS) - overhead) <= 0:
        return None
    scale = TokenScale(overhead=overhead, per_character=rise / FIRST_CHARACTERS)
    if (characters := scale.characters(tokens)) > FIRST_CHARACTERS:
        closer = (counted(characters) - overhead) / characters
        # A count far below the estimate is that of a server which cuts prompts short.
        if closer > 0.7 * scale.per_character:
            scale.per_character = closer
    return scale


def fetch(caller: HttpCaller, path: str) -> HttpReply:
    return persist(lambda: caller.get(path), passing)


def answers_to(caller: HttpCaller, name: str) -> bool:
    """Whether a server has a model that it does not list, as Azure has its deployments.

    Some servers answer to any name, so it must also refuse one that is made up.
    """

    def status(path: str, model: str, fields: dict[str, Any]) -> int:
        body = framed(orjson.dumps({"model": model, **fields}))
        return persist(lambda: caller.post(caller.site.path + path, body, TIMEOUT_S), passing).status

    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stream": True}
    for path, fields in (("/chat/completions", chat), ("/embeddings", {"input": ["Hi"]})):
        if (own := status(path, name, fields)) in (200, 400, 422):
            made_up = status(path, f"migload-{secrets.token_hex(4)}", fields)
            return made_up != own and made_up in (400, 403, 404, 422)
    return False
