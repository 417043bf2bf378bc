"""What each protocol is like. Code outside a protocol's folder asks these facts, and never its name."""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

from migload.common.errors import BadInput


class ProtocolFacts(NamedTuple):
    read_url: Callable[[object], str]
    routed_calls: str
    """The paths that a router passes on. Statistics, shared memory and settings belong to one server."""
    url_sign: str = ""
    """A pattern that only its URLs hold, so that an endpoint need not name it."""
    ready_path: str | None = None
    """What answers 200 once `{model}` is served."""
    over_grpc: bool = False
    """Or else over HTTP/1.1."""
    takes_text: bool = False
    """Its workloads have an `api` and send prompts, in place of tensors."""
    no_metrics: str | None = None
    """What a report says of a server that gives no metrics, where one is expected to."""


# Users paste the URL of one call as often as that of the API.
_OPENAI_END = r"/(chat/completions|completions|embeddings|rerank|models)$"
_KSERVE_END = r"(?<!/)/v2(/models/.*|/?\s*)$"

_GRPC_CALLS = (
    r"^/(inference\.GRPCInferenceService/(Server(Live|Ready|Metadata)|Model(Ready|Metadata|Config|Infer"
    r"|StreamInfer))|grpc\.health\.v1\.Health/Check)$"
)
_KSERVE_CALLS = (
    r"^/v2(/health/(live|ready)|/models/(?!stats$)[^/]+(/versions/\d+)?"
    r"(/(ready|config|infer|generate|generate_stream))?)?$"
)
_OPENAI_CALLS = r"^/(v1/(models|chat/completions|completions|embeddings|rerank|ranking)|rerank|info)$"
_HOST_AND_PORT = r"(\[[0-9a-fA-F:.]+\]|\w[\w-]{0,62}(?:\.[\w-]{1,63})*\.?)(?::(\d{1,5}))?"


def parse_address(value: object) -> str:
    """`host:port` of a gRPC server, with Triton's port 8001 where none is given."""
    text = str(value).strip()
    scheme, _, rest = text.rpartition("://")
    if scheme.lower() == "grpcs":
        raise BadInput(f"For TLS, write '{rest}' and add `tls: true` to the scenario.")
    match = re.fullmatch(rf"{_HOST_AND_PORT}/?", rest, flags=re.ASCII)
    if not match or scheme.lower() not in ("", "grpc", "http") or not 0 < int(match[2] or 8001) < 65536:
        raise BadInput(f"'{value}' is not a gRPC address. Write it like gpu-host:8001 or [::1]:8001.")
    return f"{match[1]}:{int(match[2] or 8001)}"


def parse_url(value: object, usual_path: str = "") -> str:
    """`http://host:port/path` of an HTTP server. The scheme decides on TLS."""
    text = str(value).strip()
    pattern = rf"(?:(https?)://)?{_HOST_AND_PORT}((?:/[\w.~%:@+=-]+)*)/?"
    if "@" in text.partition("://")[2].partition("/")[0]:
        raise BadInput("This URL holds a password, which would be saved with the results. Use 'metadata'.")
    match = re.fullmatch(pattern, text, flags=re.ASCII | re.IGNORECASE)
    if not match or not 0 < int(match[3] or 80) < 65536:
        raise BadInput(f"'{value}' is not an HTTP address. Write it like http://gpu-host:8000{usual_path}.")
    scheme = (match[1] or "http").lower()
    port = f":{int(match[3])}" if match[3] else ""
    return f"{scheme}://{match[2]}{port}{match[4] or usual_path}"


def host_and_port(url: str) -> tuple[str, int]:
    """Of what `parse_address` or `parse_url` gives."""
    parts = urlsplit(url if "://" in url else f"//{url}")
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def _openai_url(value: object) -> str:
    return parse_url(re.sub(_OPENAI_END, "", parse_url(value, "/v1")), "/v1")


def _kserve_url(value: object) -> str:
    return re.sub(_KSERVE_END, "", parse_url(value))


# By the names of their folders in `load/protocols`.
PROTOCOLS = {
    "grpc": ProtocolFacts(parse_address, _GRPC_CALLS, over_grpc=True),
    "http": ProtocolFacts(_kserve_url, _KSERVE_CALLS, _KSERVE_END, ready_path="/v2/models/{model}/ready"),
    "openai": ProtocolFacts(
        _openai_url,
        _OPENAI_CALLS,
        r"(?<!/)/v1(/|\s*$)",
        ready_path="/health",
        takes_text=True,
        no_metrics="It has no metrics with the names of vLLM, SGLang, trtllm-serve, NIM, llama.cpp or TEI. "
        "SGLang needs --enable-metrics, llama.cpp --metrics, and trtllm-serve return_perf_metrics and "
        "enable_iter_perf_stats.",
    ),
}
# Where none is named: that of an endpoint or a Triton, and that of a workload's `api` or an own server.
DEFAULT_PROTOCOL, DEFAULT_TEXT_PROTOCOL = "grpc", "openai"
