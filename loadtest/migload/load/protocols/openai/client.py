"""The calls that are not load: a server's models, the requests that it accepts, and its metrics."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from migload.common.errors import MigloadError, did_you_mean
from migload.load.inputs.asks import Asks
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.payloads import PayloadPool
from migload.load.protocols.base import Client, NoSuchModel
from migload.load.protocols.http1.client import HttpCaller, HttpReply
from migload.load.protocols.http1.wire import HttpSite
from migload.load.protocols.openai.asker import NOT_UNDERSTOOD
from migload.load.protocols.openai.limits import read_limits
from migload.load.protocols.openai.pool import prompt_pool
from migload.load.protocols.openai.probing import Prober, answers_to, fetch
from migload.load.protocols.openai.prompts import Dialect, TokenScale
from migload.load.protocols.server_limits import ServerLimits, Startup
from migload.scenario.workload import Api, Workload

_TEI_APIS: dict[str, Api] = {"embedding": "embeddings", "reranker": "rerank"}

# By our name in `server_metrics`, the servers' own names with `_` in place of `:`. NIM's have no prefix.
_NAMES = {
    "running": (
        *("vllm_num_requests_running", "sglang_num_running_reqs", "llamacpp_requests_processing"),
        *("trtllm_num_requests_running", "num_requests_running"),
    ),
    "waiting": (
        *("vllm_num_requests_waiting", "sglang_num_queue_reqs", "llamacpp_requests_deferred"),
        *("te_queue_size", "trtllm_num_requests_waiting", "num_requests_waiting"),
    ),
    "cache_used": (
        *("vllm_kv_cache_usage_perc", "vllm_gpu_cache_usage_perc", "sglang_token_usage"),
        *("llamacpp_kv_cache_usage_ratio", "trtllm_kv_cache_utilization"),
        *("kv_cache_usage_perc", "gpu_cache_usage_perc"),
    ),
    "cache_hits": ("vllm_prefix_cache_hits_total", "sglang_cached_tokens_total", "prefix_cache_hits_total"),
    "cache_queries": (
        *("vllm_prefix_cache_queries_total", "sglang_prompt_tokens_total"),
        "prefix_cache_queries_total",
    ),
    "output_tokens": (
        *("vllm_generation_tokens_total", "sglang_generation_tokens_total"),
        *("llamacpp_tokens_predicted_total", "trtllm_generation_tokens_total", "generation_tokens_total"),
    ),
}
_ANY_NAME = "|".join(name.replace("_", "[_:]", 1) for names in _NAMES.values() for name in names)
# Parsing all of vLLM's histograms each second would take more CPU than the load does.
_LINES = re.compile(rf"^(?:{_ANY_NAME})[{{ ].*", re.MULTILINE)


class OpenAiClient(Client):
    def __init__(self, site: HttpSite) -> None:
        self._caller, self._url, self._base = HttpCaller(site), site.url, site.path
        self._root = site.path.removesuffix("/v1")
        self._probers: dict[tuple[str, str | None], Prober] = {}
        self._fitted: dict[str, tuple[Dialect, TokenScale | None]] = {}
        self._owner: str | None = None
        # As most servers have it, then trtllm-serve, then NIM.
        self._pages = [f"{self._root}/metrics", f"{self._root}/prometheus/metrics", f"{self._base}/metrics"]

    def version(self) -> None:
        self.ready_models()

    def product(self) -> str:
        return "an OpenAI-compatible server"

    def ready_models(self) -> list[str]:
        return list(self._listed)

    def model(self, name: str, version: str = "") -> ModelInfo:
        """A server that lists no models is taken at the scenario's word."""
        listed = self._listed
        if name in listed or not listed:
            return listed.get(name) or ModelInfo(name, {}, {})
        # Ollama lists each model with its tag, and takes this one as understood.
        if tagged := listed.get(f"{name}:latest"):
            return replace(tagged, name=name)
        if not any(model.any_name for model in listed.values()) and answers_to(self._caller, name):
            return ModelInfo(name, {}, {})
        error = NoSuchModel(f"{self._url} has no model '{name}'.{did_you_mean(name, listed)}")
        error.sole = next(iter(listed.values())) if len(listed) == 1 else None
        raise error

    def build_pool(self, workload: Workload, model: ModelInfo, seed: int) -> PayloadPool:
        asks = Asks(workload, seed)
        asks.check_live()
        if workload.name not in self._fitted:
            self._fitted[workload.name] = self._prober(workload, model).fit(asks)
        return prompt_pool(asks, model, *self._fitted[workload.name])

    def probe(self, workload: Workload, model: ModelInfo, payload: bytes, timeout_s: float) -> None:
        self._prober(workload, model).probe(timeout_s)

    def metrics(self) -> dict[str, float]:
        for path in list(self._pages):
            with suppress(MigloadError, ValueError):
                reply = self._caller.get(path, 1)
                if reply.ok and (values := parse_metrics(reply.body.decode(errors="replace"))):
                    self._pages = [path]
                    return values
                # trtllm-serve's /metrics is JSON, which each reading empties. Text may yet gain names.
                if reply.status in (401, 403, *NOT_UNDERSTOOD) or reply.json() is not None:
                    self._pages.remove(path)
                continue
            break
        return {}

    def limits(self, startup: Startup) -> ServerLimits:
        contexts = {model.context_tokens for model in self._listed.values()}
        limits = read_limits(self._owner, self._page, startup)
        limits.max_request_tokens = limits.max_request_tokens or (
            None if len(contexts) != 1 else contexts.pop()
        )
        return limits

    def _page(self, path: str) -> HttpReply | None:
        with suppress(MigloadError):
            return reply if (reply := fetch(self._caller, self._root + path)).ok else None
        return None

    @cached_property
    def _listed(self) -> dict[str, ModelInfo]:
        reply = fetch(self._caller, f"{self._base}/models")
        self._caller.check_reached(reply)
        with suppress(LookupError, TypeError, AttributeError):
            entries = reply.json()["data"]
            self._owner = next((entry.get("owned_by") for entry in entries), None)
            return {str(entry["id"]): _described(entry) for entry in entries}
        with suppress(LookupError, TypeError, AttributeError):
            info = fetch(self._caller, f"{self._root}/info").json()
            model = _described({"id": info["model_id"], "max_model_len": info["max_input_length"]})
            api = _TEI_APIS.get(next(iter(info["model_type"]), ""))
            self._owner = "tei"
            return {model.name: replace(model, any_name=True, api=api)}
        return {}

    def _prober(self, workload: Workload, model: ModelInfo) -> Prober:
        return self._probers.setdefault((workload.name, workload.api), Prober(self._caller, workload, model))


def _described(entry: dict[str, Any]) -> ModelInfo:
    context = entry.get("max_model_len") or (entry.get("meta") or {}).get("n_ctx")
    return ModelInfo(
        str(entry["id"]),
        {},
        {},
        context_tokens=context if isinstance(context, int) else None,
        any_name=entry.get("owned_by") == "llamacpp",
    )


def parse_metrics(page: str) -> dict[str, float]:
    """A server with several engines has a line for each. Shares are averaged, and all else is added."""
    values: dict[str, list[float]] = defaultdict(list)
    for family in text_string_to_metric_families("\n".join(_LINES.findall(page))):
        for sample in family.samples:
            if math.isfinite(sample.value):
                values[sample.name.replace(":", "_")].append(sample.value)
    figures = {}
    for ours, theirs in _NAMES.items():
        if found := next(filter(None, map(values.get, theirs)), None):
            figures[ours] = sum(found) / (len(found) if ours == "cache_used" else 1)
    return figures
