"""From the bytes of an answer to its times and its counts of tokens."""

import re
from contextlib import suppress
from typing import Any, Final

import orjson

from migload.common.units import NS_PER_S
from migload.load.outcomes import QUARTERS
from migload.load.poller import LOOK_NS, Poller
from migload.load.protocols.http1.connection import Headers, ResponseReader
from migload.load.protocols.http1.wire import BadResponse, error_text, refusal
from migload.load.protocols.openai.events import EventPattern, EventSplitter
from migload.load.protocols.openai.pace import EventLog
from migload.load.protocols.openai.prompts import Dialect, PromptPlan
from migload.load.protocols.transport import Request

_MAX_COUNT = 2**31 - 1
_END_BYTES = 1024
# It stands for a part of an answer that is not plain text.
_A_TOKEN = "call"
# After so many texts in a row that came too far apart to share a look, reads are deferred.
_SPACED_TEXTS: Final = 3
_SPACED_NS: Final = LOOK_NS * 5 // 4


class TokenReader(ResponseReader):
    """A stream of chat or completions. Only an event with text starts the clock.

    An event with empty text may be a special token. Those after the first text count as tokens if the
    server's usage has more tokens than there were texts.
    """

    def __init__(
        self, request: Request, poller: Poller | None = None, dialect: Dialect | None = None
    ) -> None:
        self.request, self._poller, self._dialect = request, poller, dialect
        self._events, self._arrivals = EventSplitter(), EventLog()
        self._pattern = EventPattern()
        self._asked = (request.observed or {}).get("asked_output_tokens", 1)
        self.texts = self._last_ns = self._gap_ns = self._ended_ns = self._spaced = 0
        self._unread_ns = self._gap_unread_ns = 0
        """How long the latest text may have lain unread, and the one that ended the longest gap."""
        self._reason = ""
        self._reasoned = False
        self._usage: dict[str, Any] = {}

    def begin(self, headers: Headers) -> None:
        if b"json" in headers.get(b"content-type", b""):
            raise BadResponse("NOT_A_STREAM: the server answered in one piece of JSON")

    def feed(self, data: bytes, read_ns: int) -> bool:
        between = self._events.between
        if between and (plain := self._pattern.text_of(data)):
            self._read_text(plain, read_ns)
            return False
        had_text, events = self.texts, self._events.feed(data)
        for kind, text in events:
            if kind == b"error":
                raise _stream_error(text)
            try:
                event = orjson.loads(text)
                if event.get("error") or event.get("object") == "error":
                    raise _stream_error(text)
                texts = [self._read_choice(choice, read_ns) for choice in event.get("choices") or ()]
                if usage := event.get("usage"):
                    self._read_usage(dict(usage))
                elif had_text and between and self._events.between and len(events) == len(texts) == 1:
                    self._pattern.learn(data, texts[0])
            except (ValueError, AttributeError, TypeError):
                if text.strip() == b"[DONE]":
                    self._ended_ns = self._ended_ns or read_ns
                    return True
                if text.strip() and kind in (b"", b"message"):
                    raise BadResponse("BAD_RESPONSE: an event is not a chunk of an answer") from None
        if not had_text:
            self._arrivals.split = self._events.within_event
        return False

    def unhurried(self) -> bool:
        """The first token and the last that was asked for are read at once, as others may follow closely."""
        return self._spaced >= _SPACED_TEXTS and not self._ended_ns and not 0 <= self._asked - self.texts <= 1

    def finish(self, read_ns: int) -> tuple[int, None]:
        if not self._ended_ns:
            # Some servers leave out the blank line after their last event.
            with suppress(BadResponse):
                self.feed(b"\n\n", read_ns)
        if not self._ended_ns:
            raise BadResponse("CUT_SHORT: the stream ended with neither a finish reason nor [DONE]")
        request, arrivals, counts = self.request, self._arrivals, _counts(self._usage)
        tokens = counts.get("output_tokens", 0)
        if not self.texts:
            if not tokens:
                raise BadResponse("EMPTY: the stream ended without a token")
            request.observe(first_ns=read_ns, **counts)
            return read_ns, None
        if not tokens and self._ended_early():
            raise BadResponse("CUT_SHORT: the stream ended early, with no count of its tokens")
        if not self._reasoned:
            # Reasoning that is not streamed comes before the first text.
            tokens -= _detail(self._usage, "completion_tokens_details", "reasoning_tokens") or 0
        if tokens <= self.texts < len(arrivals.times):
            arrivals.drop_empty()
        pace = arrivals.pace(tokens if tokens > 0 else self.texts, request.sent_ns, self._ended_ns)
        if pace.gap_ns is not None:
            counts["gap_ns"] = pace.gap_ns
        if pace.tpot_ns is not None and tokens > 0:
            counts["tpot_ns"] = pace.tpot_ns
        request.observe(first_ns=arrivals.times[0], **counts)
        request.unread_ns = max(request.unread_ns, self._unread_ns, self._gap_unread_ns)
        return pace.last_ns, None

    def record_progress(self) -> None:
        """However the stream ends, its tokens were delivered."""
        if times := self._arrivals.times:
            quarters = {name: times[len(times) * part // 4] for part, name in enumerate(QUARTERS, 1)}
            self.request.observe(texts=self.texts, first_ns=times[0], last_ns=times[-1], **quarters)

    def abandon(self, now_ns: int) -> None:
        """Of a stream that still flows, the least that its times could have come to."""
        self.record_progress()
        times = self._arrivals.times
        if times and now_ns - times[-1] < max(NS_PER_S, 2 * self._gap_ns):
            tpot_ns = (now_ns - times[0]) // max(1, self._asked - 1)
            self.request.observe(gap_ns=max(self._gap_ns, now_ns - times[-1]), tpot_ns=tpot_ns)

    def so_far(self, now_ns: int, tokens_per_text: float) -> tuple[int, dict[str, int]] | None:
        """The time of the latest token, and the columns of a stream that is still open."""
        times = self._arrivals.times
        if not times:
            return None
        tokens = _counts(self._usage).get("output_tokens") or round(self.texts * tokens_per_text)
        gap_ns = max(self._gap_ns, now_ns - times[-1])
        columns = {"first_ns": times[0], "gap_ns": gap_ns, "output_tokens": tokens}
        if now_ns - times[0] >= NS_PER_S:
            later = len(times) - self._arrivals.together(self.request.sent_ns)
            # The next delivery is taken to come now, and to be as large as the first.
            event_ns = max((times[-1] - times[0]) / max(later, 1), (now_ns - times[0]) / len(times))
            columns["tpot_ns"] = round(event_ns * len(times) / max(tokens, len(times)))
        return times[-1], columns

    def _ended_early(self) -> bool:
        """Without a count, from a server that gives one, or that was told not to stop."""
        if not self._dialect or len(self._arrivals.times) >= self._asked:
            return False
        return self._dialect.counts or (self._dialect.exact and self._reason == "stop")

    def _read_usage(self, usage: dict[str, Any]) -> None:
        self._usage, arrivals = usage, self._arrivals
        if len(arrivals.counts) == len(arrivals.times) - 1:
            arrivals.counts.append(_counts(usage).get("output_tokens", 0))

    def _read_choice(self, choice: dict[str, Any], read_ns: int) -> str:
        """Gives its text, if that is all its news."""
        delta = choice.get("delta")
        text = choice.get("text") if delta is None else delta.get("content")
        if reason := choice.get("finish_reason"):
            if reason in ("error", "abort"):
                raise BadResponse(f"STREAM_ERROR: its finish reason is '{reason}'")
            self._reason, self._ended_ns = str(reason), read_ns
        if not text and delta:
            thought = delta.get("reasoning_content") or delta.get("reasoning")
            self._reasoned = self._reasoned or bool(thought)
            text = thought or delta.get("refusal") or (_A_TOKEN if delta.get("tool_calls") else text)
        if text:
            self._read_text(text if isinstance(text, str) else _A_TOKEN, read_ns)
        elif text == "" and self.texts and not reason:
            self._arrivals.add(read_ns, "")
        return text if isinstance(text, str) and text != _A_TOKEN and not reason else ""

    def _read_text(self, text: str, read_ns: int) -> None:
        watched_ns = self._poller.watched_ns if self._poller else read_ns
        last_ns, self._last_ns = self._last_ns, read_ns
        self._unread_ns = read_ns - watched_ns
        self._spaced = self._spaced + 1 if last_ns and read_ns - last_ns > _SPACED_NS else 0
        self.texts += 1
        self._arrivals.add(read_ns, text)
        if not last_ns:
            self.request.unread_ns = max(0, read_ns - max(watched_ns, self.request.sent_ns))
        elif read_ns - last_ns > self._gap_ns:
            self._gap_ns, self._gap_unread_ns = read_ns - last_ns, self._unread_ns


class UsageReader(ResponseReader):
    """Embeddings. Only the two ends are kept, since parsing the numbers would take the core."""

    __slots__ = ("_head", "_stated", "_tail")

    def __init__(self, request: Request) -> None:
        self.request = request
        self._head = self._tail = self._stated = b""

    def begin(self, headers: Headers) -> None:
        self._stated = headers.get(b"x-compute-tokens", b"")

    def feed(self, data: bytes, read_ns: int) -> bool:
        self._head += data[: _END_BYTES - len(self._head)]
        self._tail = (self._tail + data[-_END_BYTES:])[-_END_BYTES:]
        return False

    def finish(self, read_ns: int) -> tuple[int, None]:
        head, ends = self._head, self._head + self._tail
        if head.lstrip()[:1] + self._tail.rstrip()[-1:] not in (b"{}", b"[]"):
            raise BadResponse("BAD_RESPONSE: the answer is not whole JSON")
        if not re.search(rb'"(embedding|index|relevance_score|score|logit)"\s*:', ends):
            with suppress(orjson.JSONDecodeError):
                head = error_text(orjson.loads(head)).encode()
            raise BadResponse(f"BAD_RESPONSE: it holds no result: {head.decode(errors='replace')}")
        self._count(ends)
        if self._stated.isdigit() and len(self._stated) < 10:
            self.request.observe(prompt_tokens=int(self._stated))
        return read_ns, None

    def _count(self, ends: bytes) -> None:
        if counted := _stated(b"prompt", ends) or _stated(b"total", ends):
            self._stated = b"%d" % counted[0]
        if cached := _stated(b"cached", ends):
            self.request.observe(cached_tokens=cached[0])


class ScoreReader(UsageReader):
    """A reranker's scores. SGLang counts each document's tokens apart, so the whole answer is kept."""

    __slots__ = ("_body", "_documents")

    def __init__(self, request: Request, documents: int) -> None:
        super().__init__(request)
        self._body, self._documents = bytearray(), documents

    def feed(self, data: bytes, read_ns: int) -> bool:
        self._body += data
        return super().feed(data, read_ns)

    def _count(self, ends: bytes) -> None:
        body = bytes(self._body)
        if usage := re.search(rb'"usage"\s*:\s*\{.{0,300}', body, re.DOTALL):
            super()._count(usage[0])
        elif len(each := _stated(b"prompt", body)) == self._documents:
            self._stated = b"%d" % sum(each)
            if cached := _stated(b"cached", body):
                self.request.observe(cached_tokens=min(sum(cached), _MAX_COUNT))
        elif b'"meta_info"' not in body:
            super()._count(ends)


def reader_of(request: Request, plan: PromptPlan, poller: Poller | None = None) -> ResponseReader:
    if plan.dialect.streams:
        return TokenReader(request, poller, plan.dialect)
    return ScoreReader(request, plan.batch) if plan.dialect.has_query else UsageReader(request)


def _stated(kind: bytes, text: bytes) -> list[int]:
    return list(map(int, re.findall(rb'"%b_tokens"\s*:\s*([1-9]\d{0,8})\b' % kind, text)))


def _counts(usage: dict[str, Any]) -> dict[str, int]:
    counts = {
        "prompt_tokens": usage.get("prompt_tokens") or None,
        "output_tokens": usage.get("completion_tokens") or None,
        "cached_tokens": _detail(usage, "prompt_tokens_details", "cached_tokens"),
    }
    return {name: n for name, n in counts.items() if isinstance(n, int) and 0 <= n <= _MAX_COUNT}


def _detail(usage: dict[str, Any], group: str, name: str) -> int | None:
    count = details.get(name) if isinstance(details := usage.get(group), dict) else None
    return count if isinstance(count, int) and count >= 0 else None


def _stream_error(text: bytes) -> BadResponse:
    """SGLang sends status 200 before it finds its queue full, so the error holds the true status."""
    try:
        error = orjson.loads(text)
    except orjson.JSONDecodeError:
        return BadResponse(f"STREAM_ERROR: {text.decode(errors='replace')}")
    code = re.search(rb'"(?:code|status|status_code|http_status_code)"\s*:\s*"?(\d{3})\b', text)
    status = refusal(int(code[1]) if code else 500, b"").status
    return BadResponse(f"STREAM_ERROR: {error_text(error)}", status)
