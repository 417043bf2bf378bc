"""A token server as numbers: what its scheduler may do, and how long a step takes."""

from typing import NamedTuple, Self

from migload.profiles.rows import MAX_TOKENS, ProfileRow, TokenEngine

# Its 8 GiB, for a model as large as Llama 3.1 8B.
_LLAMA_HOST_CACHE_TOKENS = 65_536


class EngineLimits(NamedTuple):
    engine: TokenEngine
    max_batch: int
    max_batch_tokens: int
    kv_tokens: int = MAX_TOKENS
    split: bool = False
    max_request_tokens: int = MAX_TOKENS
    prefix_cache: bool = True
    steps_ahead: int = 0
    host_cache_tokens: int = 0

    @classmethod
    def of(cls, row: ProfileRow) -> Self:
        assert row.engine and row.max_batch_tokens
        usual = _LLAMA_HOST_CACHE_TOKENS if row.engine == "llama.cpp" else 0
        return cls(
            row.engine,
            row.batch,
            row.max_batch_tokens,
            row.kv_tokens or MAX_TOKENS,
            row.kv_pool == "split",
            row.max_request_tokens or MAX_TOKENS,
            row.prefix_cache != "off",
            row.steps_ahead or 0,
            usual if row.host_cache_tokens is None else row.host_cache_tokens,
        )

    @property
    def longest(self) -> int:
        """The most tokens that one request can have."""
        return min(self.max_request_tokens, self.kv_tokens // (self.max_batch if self.split else 1))

    def with_endless_cache(self) -> Self:
        return self._replace(kv_tokens=MAX_TOKENS, max_request_tokens=self.longest)


class StepTimes(NamedTuple):
    """The columns of a `ProfileRow` with these names."""

    step_ms: float = 0.0
    prefill_step_ms: float = 0.0
    prefill_ms: float = 0.0
    decode_ms: float = 0.0
    context_ms: float = 0.0
    attention_ms: float = 0.0
    transit_ms: float = 0.0
    transit_token_ms: float = 0.0
    free_tokens: float = 0.0
    decode_discount: float = 0.0

    @classmethod
    def of(cls, row: ProfileRow) -> Self:
        return cls(*(getattr(row, name) or 0.0 for name in cls._fields))

    def slowed(self, factor: float) -> Self:
        return self._replace(
            **{name: factor * ms for name, ms in self._asdict().items() if name[-2:] == "ms"}
        )
