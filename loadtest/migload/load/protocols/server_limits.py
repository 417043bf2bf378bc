"""What a token server says of how much it takes at once. A run stores it, and a profile rests on it."""

from typing import Literal, NamedTuple

from migload.common.files import Record


class ServerLimits(Record):
    """Null is what the server did not tell."""

    engine: Literal["vllm", "sglang", "llama.cpp", "tei"] | None = None
    max_batch: int | None = None
    """Requests at work together."""
    max_batch_tokens: int | None = None
    """In one step."""
    kv_tokens: int | None = None
    """The whole KV cache."""
    kv_pool: Literal["shared", "split"] | None = None
    """Split gives each of the `max_batch` requests an equal part."""
    max_request_tokens: int | None = None
    """A prompt and its answer together."""
    host_cache_tokens: int | None = None
    """How many more tokens of past prompts the host's memory keeps."""
    prefix_cache: bool | None = None
    steps_ahead: int | None = None
    """1 if it chooses a step's requests while the step before still runs."""


class Startup(NamedTuple):
    """How a server came up. Both are empty unless migload started it."""

    command: str = ""
    """Its variables and its arguments, one a line. They may hold secrets."""
    log: str = ""
