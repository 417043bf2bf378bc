"""An OpenAI-compatible server with known delays, in a process of its own.

The model's name picks a trap. A request's `ttft_ms` and `tpot_ms` set its delays. A word is one token, and
a chat template adds seven, and one for each further message. Requests for one token, as migload's probes
are, never fail.
"""

import asyncio
import json
import resource
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import httptools
import orjson

TEMPLATE_TOKENS = 7
STYLES = ("plain", "crlf", "reasoning", "bundled", "stall", "special", "running-usage", "open-ended")
QUIRKS = ("no-usage", "strict", "short", "buffered", "fuzzy-cache", "quiet-cache", "small", "whole")
QUIRKS += ("quits",)
FAILURES = ("error-data", "error-event", "abort", "cut", "no-end", "garbage", "endless", "429", "500", "hang")
_BLOCK = 4


@dataclass
class TokenServer:
    url: str
    pid: int

    def take(self):
        """The bodies of the requests since the last call, without migload's probes."""
        with urllib.request.urlopen(self.url.removesuffix("/v1") + "/seen") as response:
            return json.load(response)


@contextmanager
def token_server(*, remember=True):
    with socket.create_server(("127.0.0.1", 0), backlog=8192) as listener:
        command = [sys.executable, __file__, str(listener.fileno()), "remember" * remember]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE) as process:
            try:
                yield TokenServer(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", process.pid)
            finally:
                process.kill()


def _chat_words(messages):
    words = ["template"] * (TEMPLATE_TOKENS - 1)
    for message in messages:
        content = message.get("content") or ""
        texts = [part.get("text", "image") for part in content] if isinstance(content, list) else [content]
        words += [message["role"], *" ".join(texts).split()]
    return words


class State:
    def __init__(self, remember):
        self.remember, self.seen, self.blocks = remember, [], set()
        self.running = self.most_running = self.hits = self.queries = self.generated = self.long_answers = 0

    def cached(self, words):
        """As vLLM's prefix cache does, in whole blocks."""
        if not self.remember:
            return 0
        starts = [hash(tuple(words[:end])) for end in range(_BLOCK, min(len(words), 512) + 1, _BLOCK)]
        hits = _BLOCK * sum(start in self.blocks for start in starts)
        self.blocks.update(starts)
        return hits

    def page(self):
        values = {
            "num_requests_running": self.running,
            "num_requests_waiting": 3,
            "kv_cache_usage_perc": 0.25,
            "prefix_cache_hits_total": self.hits,
            "prefix_cache_queries_total": self.queries,
            "generation_tokens_total": self.generated,
            "most_running": self.most_running,
        }
        return "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items()).encode()


class Peer(asyncio.Protocol):
    def __init__(self, state):
        self.state, self.parser, self.task = state, httptools.HttpRequestParser(self), None

    def connection_made(self, transport):
        self.transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def connection_lost(self, error):
        if self.task:
            self.task.cancel()

    def data_received(self, data):
        self.arrived = asyncio.get_running_loop().time()
        self.parser.feed_data(data)

    def on_url(self, url):
        self.path, self.body = url.decode(), b""

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        state = self.state
        if self.path == "/v1/models":
            names = (*STYLES, *QUIRKS, *FAILURES)
            self.reply({"data": [{"id": n, "max_model_len": 100 if n == "small" else None} for n in names]})
        elif self.path == "/metrics":
            self.reply(state.page())
        elif self.path == "/seen":
            self.reply(state.seen)
            state.seen = []
        elif self.path in ("/v1/embeddings", "/v1/rerank"):
            self.score(orjson.loads(self.body))
        elif self.path in ("/v1/chat/completions", "/v1/completions"):
            self.task = asyncio.ensure_future(self.complete(orjson.loads(self.body)))
        else:
            self.reply({"detail": "Not Found"}, 404)

    def reply(self, content, status=200):
        body = content if isinstance(content, bytes) else orjson.dumps(content)
        head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(head % (status, len(body)) + body)

    def write(self, data):
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def score(self, request):
        self.state.seen.append(request)
        texts = request.get("input") or [f"{request['query']} {text}" for text in request["documents"]]
        data = [{"index": index, "embedding": [0.125] * 768} for index in range(len(texts))]
        self.reply({"data": data, "usage": {"prompt_tokens": sum(len(text.split()) + 2 for text in texts)}})

    async def complete(self, request):
        state, model, chat = self.state, request["model"], "messages" in request
        words = _chat_words(request["messages"]) if chat else request["prompt"].split()
        tokens = request.get("max_completion_tokens") or request.get("max_tokens") or 16
        if tokens > 1 and state.remember:
            state.seen.append(request)
        if tokens == 1 and model in FAILURES:
            model = "plain"
        if model == "strict" and ("ignore_eos" in request or "max_tokens" in request):
            return self.reply({"error": {"message": "Unrecognized request argument"}}, 400)
        if model == "small" and len(words) + tokens > 100:
            return self.reply({"object": "error", "message": "The maximum context length is 100"}, 400)
        if model in ("429", "500", "whole"):
            return self.reply({"error": {"message": "Not now"}}, 200 if model == "whole" else int(model))
        tokens = max(1, tokens // 2) if model in ("short", "strict") else tokens
        cached = len(words) // 2 if model in ("fuzzy-cache", "quiet-cache") else state.cached(words)
        usage = {"prompt_tokens": len(words), "completion_tokens": tokens}
        if model != "quiet-cache":
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        state.hits, state.queries = state.hits + cached, state.queries + len(words)
        state.running += 1
        state.most_running = max(state.most_running, state.running)
        try:
            await self.stream(request, model, chat, usage)
        finally:
            state.running -= 1

    async def stream(self, request, model, chat, usage):
        loop, start, tokens = asyncio.get_running_loop(), self.arrived, usage["completion_tokens"]
        # One long answer in four ends after a few tokens, as if all were well.
        self.state.long_answers += model == "quits" and tokens > 1
        quits = model == "quits" and tokens > 1 and self.state.long_answers % 4 == 0
        ttft_s, tpot_s = request.get("ttft_ms", 0) / 1000, request.get("tpot_ms", 0) / 1000

        def event(content):
            data = orjson.dumps(content, option=orjson.OPT_INDENT_2 * (model == "crlf"))
            if model == "crlf":
                return b"".join(b"data:%b\r\n" % line for line in data.split(b"\n")) + b"\r\n"
            return b"data: %b\n\n" % data

        def chunk(delta, finish=None, **more):
            choice = {"delta": delta} if chat else {"text": delta.get("content", "")}
            common = {
                "id": "chatcmpl-0123456789abcdef0123456789abcdef",
                "created": 1790000000,
                "model": model,
            }
            kind = "chat.completion.chunk" if chat else "text_completion"
            choice |= {"index": 0, "logprobs": None, "finish_reason": finish}
            return event(common | {"object": kind, "choices": [choice], **more})

        self.transport.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        )
        self.write(chunk({"role": "assistant", "content": ""}) + b": ping\n\n")
        word, held = chunk({"content": " caf\N{LATIN SMALL LETTER E WITH ACUTE}"}), b""
        for number in range(tokens):
            stall_s = 0.1 * (model == "stall" and number >= tokens // 2)
            await asyncio.sleep(start + ttft_s + number * tpot_s + stall_s - loop.time())
            self.state.generated += 1
            if model in FAILURES and number == 2:
                return await self.fail(model, chunk)
            if quits and number == 3:
                self.write(b"data: [DONE]\n\n")
                return self.write(b"")
            if model == "buffered":
                held += word
            elif model == "reasoning" and number < tokens // 2:
                self.write(chunk({"reasoning" if number else "reasoning_content": "hm", "content": None}))
            elif model == "special" and number >= tokens // 2:
                self.write(chunk({"content": ""}))
            elif model == "running-usage":
                self.write(chunk({"content": "a"}, usage=usage | {"completion_tokens": number + 1}))
            elif model != "bundled" or number % 4 == 0 or number == tokens - 1:
                self.write(word)
        if held:
            self.write(held)
        await asyncio.sleep(request.get("usage_ms", 0) / 1000)
        counted = model not in ("no-usage", "running-usage") and "stream_options" in request
        self.write(chunk({}, "length") + (event({"choices": [], "usage": usage}) if counted else b""))
        self.write(b"data: [DONE]\n\n")
        # migload's probes wait for the response to end.
        if model != "open-ended" or tokens == 1 or "Say hi." in str(request):
            self.write(b"")
        return None

    async def fail(self, model, chunk):
        if model == "cut":
            return self.transport.close()
        if model == "hang":
            await asyncio.sleep(600)
        ending = {
            "error-data": b'data: {"error": {"message": "CUDA out of memory"}}\n\ndata: [DONE]\n\n',
            "error-event": b"event: error\ndata: the engine died\n\n",
            "abort": chunk({}, "abort") + b"data: [DONE]\n\n",
            "no-end": b": ping\n\n",
            "garbage": b"data: <html>\n\n",
            "endless": b"data: " + bytes(1_200_000),
        }
        self.write(ending[model])
        return self.write(b"")


async def serve():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    state, loop = State(bool(sys.argv[2])), asyncio.get_running_loop()
    await loop.create_server(lambda: Peer(state), sock=socket.socket(fileno=int(sys.argv[1])), backlog=8192)
    await loop.run_in_executor(None, sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve())
