"""An engine's limits and the size of its KV cache, from its pages, its log and its command."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from migload.load.protocols.http1.client import HttpReply
from migload.load.protocols.server_limits import ServerLimits, Startup

Fetch = Callable[[str], HttpReply | None]
"""A page, by its path from the server's root."""

_LLAMA_BATCH_TOKENS = 2048
_MOST_KEPT = 10**9
# vLLM chooses its two limits as a pair, by the GPU's memory.
_VLLM_SEQUENCES = {2048: 256, 8192: 1024}


def read_limits(owner: str | None, fetch: Fetch, startup: Startup) -> ServerLimits:
    """`owner` is who the server says its models belong to. Only that engine's pages are asked for."""
    if owner == "llamacpp":
        return _llama(_fields(fetch("/props")), startup)
    if owner == "tei":
        info = _fields(fetch("/info"))
        return ServerLimits(
            engine="tei",
            max_batch=_count(info.get("max_batch_requests") or info.get("max_concurrent_requests")),
            max_batch_tokens=_count(info.get("max_batch_tokens")),
        )
    if owner == "sglang" or "max_total_num_tokens=" in startup.log:
        return _sglang(startup.log)
    if owner == "vllm" or "vLLM API server" in startup.log:
        return _vllm(_cache_config(fetch("/metrics")), startup.log)
    return ServerLimits()


def _vllm(cache: dict[str, str], log: str) -> ServerLimits:
    """It logs `max_num_seqs` only if that was set. The blocks of a hybrid model overstate its tokens."""
    blocks, size = (_count(cache.get(label)) for label in ("num_gpu_blocks", "block_size"))
    told = _count(cache.get("kv_cache_size_tokens")) or _last(r"GPU KV cache size: ([\d,]+)", log)
    caching = [*re.findall(r"enable_prefix_caching=(\w+)", log), cache.get("enable_prefix_caching")]
    budget = _last(r"max_num_batched_tokens(?:=|': )(\d+)", log)
    as_usual = "non-default args" in log and "'max_num_batched_tokens'" not in log
    usual = _VLLM_SEQUENCES.get(budget or 0) if as_usual else None
    return ServerLimits(
        engine="vllm",
        max_batch=_last(r"'max_num_seqs': (\d+)", log) or usual,
        max_batch_tokens=budget,
        kv_tokens=told or (blocks and size and blocks * size),
        kv_pool="shared",
        max_request_tokens=_last(r"Maximum concurrency for ([\d,]+) tokens", log),
        prefix_cache=next((word == "True" for word in caching[::-1] if word in ("True", "False")), None),
        steps_ahead=int("Asynchronous scheduling is enabled" in log) if log else None,
    )


def _sglang(log: str) -> ServerLimits:
    """Its arguments are logged first, and the values that it settled on after them."""
    return ServerLimits(
        engine="sglang",
        max_batch=_last(r"max_running_requests=(\d+)", log),
        max_batch_tokens=min(
            filter(
                None,
                (_last(rf"{key}=(-?\d+)", log) for key in ("chunked_prefill_size", "max_prefill_tokens")),
            ),
            default=None,
        ),
        kv_tokens=_last(r"max_total_num_tokens=(\d+)", log),
        kv_pool="shared",
        max_request_tokens=_last(r"context_len=(\d+)", log),
        prefix_cache="disable_radix_cache=True" not in log if log else None,
        steps_ahead=int("disable_overlap_schedule=True" not in log) if log else None,
    )


def _llama(props: dict[str, Any], startup: Startup) -> ServerLimits:
    """At its usual verbosity it logs neither its batch size nor its pool, so the command has to tell."""
    command, log = startup
    settings = props.get("default_generation_settings")
    context = _count(settings.get("n_ctx")) if isinstance(settings, dict) else None
    slots = _count(props.get("total_slots"))
    limits = ServerLimits(engine="llama.cpp", max_batch=slots, max_request_tokens=context, steps_ahead=0)
    if not command or not slots or not context:
        return limits
    shared = bool(re.search("kv_unified += true", log)) or _switch(command, "kv-unified|kvu") is True
    pool = _last(r"llama_context: n_ctx += (\d+)", log)
    asked = _last(r"(?m)^(?:-b\n|--batch[-_]size\n|LLAMA_ARG_BATCH=)(\d+)$", command)
    limits.kv_pool = "shared" if shared else "split"
    limits.kv_tokens = (pool or context) if shared else slots * context
    limits.max_batch_tokens = _last(r"n_batch += (?:n_ubatch = )?(\d+)", log) or asked or _LLAMA_BATCH_TOKENS
    limits.prefix_cache = _switch(command, "cache-prompt") is not False
    kept = _last(r"cache state: [1-9]\d* prompts.* (\d+) est\)", log)
    limits.host_cache_tokens = 0 if "prompt cache is disabled" in log else kept and min(kept, _MOST_KEPT)
    return limits


def _switch(command: str, names: str) -> bool | None:
    """The last that llama.cpp was told of a setting that is on or off, by a variable or a flag."""
    variable = names.partition("|")[0].replace("-", "_").upper()
    found = re.findall(rf"(?m)^(?:--?(no-)?(?:{names})|LLAMA_ARG_{variable}=(\w+))$", command)
    return not found[-1][0] and found[-1][1] not in ("0", "false", "off", "disabled") if found else None


def _cache_config(reply: HttpReply | None) -> dict[str, str]:
    """The labels of vLLM's metric, if it has one engine."""
    page = reply.body.decode(errors="replace") if reply else ""
    lines = re.findall(r"(?m)^vllm[:_]cache_config_info\{.*", page)
    with suppress(ValueError):
        (family,) = text_string_to_metric_families("\n".join(lines))
        (sample,) = family.samples
        return sample.labels
    return {}


def _fields(reply: HttpReply | None) -> dict[str, Any]:
    return found if reply and isinstance(found := reply.json(), dict) else {}


def _last(pattern: str, text: str) -> int | None:
    return _count(found[-1].replace(",", "")) if (found := re.findall(pattern, text)) else None


def _count(value: object) -> int | None:
    return int(str(value)) if re.fullmatch("[1-9][0-9]{0,11}", str(value)) else None
