"""What the name of a series says: what it counts, whose traffic it is, and whether another counts it too."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from migload.common.errors import BadInput, did_you_mean
from migload.common.wording import listing
from migload.readers.tables.delimited import name_key, name_keys
from migload.scenario.arrivals import Trace

Labels = dict[str, str]
"""Those of a series. The name of its metric is under `metric`."""

MODEL_LABELS = ("model", "model_name", "served_model_name", "model_id")
# Locust and dashboards give the sum of their series as one more series.
TOTALS = ("aggregated", "total", "all")

_COUNTER = (
    r"(?i)(_total|_request_success|_request_failure|_bucket|(inference|exec|seconds|duration)_(count|sum))$"
    r"|^total.*(requests|count)|cumul"
)
_NOT_REQUESTS = (
    r"token|byte|error|fail|reject|throttl|[45]xx|latency|duration|seconds|_[mun]s$|_sum$|_created$|pending|queue"
    r"|running|waiting|in_?(flight|progress)|concurren|cache|memory|utili[sz]|power|energy|perinstance"
    r"|nv_inference_(exec_)?count"
)
# A histogram of the requests' latencies counts the requests.
_OBSERVED_REQUESTS = r"request_(duration|latency)\w*_(count|bucket)$"
# A heading of these words alone names nobody.
_PLAIN_WORDS = re.compile(
    r"(req|request|call|hit|count|op|event|infer|inference|invocation|prediction|arrival|rate|value|sec|second"
    r"|min|minute|hour|day|thousand|million|user|message|msg)s?|quer(y|ies)|(req|[rqc]|o)p[smh]|[smhkc]|\d+|hr"
    r"|per|of|in|num|number|total|all|sum|aggregated|overall|cumulative|mean|avg|average|max|peak|traffic|load"
    r"|throughput|volume|demand|offered|incoming|received|success|successful|http|https|grpc|api|nv|triton"
    r"|vllm|model|server|service|series|prod|production"
)

# Each of a pair of Prometheus servers has its own copy of every series.
_COPIES = ("prometheus_replica", "__replica__")
_SAMPLES = "nv_inference_count"


def label_key(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()


def labels_in(text: str) -> Labels:
    """Those in a legend such as `calls_total{model="a"}`, or in Datadog's `model:a,host:b`."""
    labels = dict(re.findall(r'(\w+) ?=~? ?"([^"]*)"', text))
    if re.fullmatch(r"[a-z_]+:[^:,{\s]+(, ?[a-z_]+:[^:,{\s]+)*", text) and not is_counter(text):
        labels = dict(re.findall(r"(\w+):([^,]+)", text))
    named = re.search(r"([A-Za-z][A-Za-z\d]*[_:.][\w:.]+)[{\[]", text)
    metric = labels.pop("__name__", named[1] if named else text if _is_metric(text) else "")
    return labels | {"metric": metric} if metric else labels


def is_counter(name: str) -> bool:
    return bool(re.search(_COUNTER, name))


def counts_requests(metric: str) -> bool:
    """Whether nothing in its name says that a metric counts something else."""
    return bool(re.search(_OBSERVED_REQUESTS, metric)) or not re.search(_NOT_REQUESTS, metric.lower())


def _is_named(text: str, name: str) -> bool:
    """Whether a heading or a cell is a name, but for its unit, or has it as a label."""
    key = label_key(name)
    return name_key(key) in name_keys(label_key(text)) or key in map(label_key, labels_in(text).values())


def _adds_plain_words(text: str, name: str) -> bool:
    # `llama-2` is not `llama`, although a number alone is a plain word.
    own = r"[\W_]*".join(map(re.escape, _words(name)))
    bare, found = re.subn(rf"(?<![^\W_]){own}(?![^\W_]|[-_.]\d)", " ", label_key(text)) if own else ("", 0)
    return bool(found) and not owner(bare)


def owner(text: str) -> str | None:
    """Whose traffic a heading says it is: `bert` for `bert (req/s)`, and None for `Requests/s`."""
    labels = labels_in(text)
    if re.search(r"\{.*\}|\w\(.*\[", text) or (labels and "metric" not in labels):
        return next((labels[key] for key in MODEL_LABELS if key in labels and "*" not in labels[key]), None)
    bare = re.sub(r"[(\[][^()\[\]]*/[^()\[\]]*[)\]]", " ", text)
    words = _words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", bare))
    return bare.strip() if not all(map(_PLAIN_WORDS.fullmatch, words)) else None


def first_borne(texts: Sequence[str], names: Sequence[str]) -> list[bool]:
    """Which texts bear the first of `names` that any of them does.

    `bert requests` does only if it is alone, since `bert mean` and `bert peak` must not be added up.
    """
    for name in names:
        stem = max(_words(name), key=len, default="")
        near = [stem in label_key(text) for text in texts]
        borne = [is_near and _is_named(text, name) for text, is_near in zip(texts, near, strict=True)]
        if any(borne):
            return borne
        borne = [is_near and _adds_plain_words(text, name) for text, is_near in zip(texts, near, strict=True)]
        if sum(borne) == 1:
            return borne
    return [False] * len(texts)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", label_key(text))


def _is_metric(text: str) -> bool:
    return bool(re.fullmatch(r"(nv_|vllm:|sglang:|tgi_)[\w:]+|[\w:]+_(total|bucket|sum|seconds_count)", text))


def counted_once(series: Sequence[Labels], trace: Trace) -> list[bool]:
    """Triton gives all its metrics one `model` label, and a histogram's buckets hold each other."""
    metrics = _of_requests(list(dict.fromkeys(labels.get("metric", "") for labels in series)), trace)
    kept = [labels.get("metric", "") in metrics for labels in series]
    own = [labels for labels, keep in zip(series, kept, strict=True) if keep]
    whole = [
        labels.get("le", "").lower() in ("", "+inf", "inf") and not labels.get("quantile")
        for labels in series
    ]
    kept = [keep and is_whole for keep, is_whole in zip(kept, whole, strict=True)]
    if not any(kept):
        raise _no_total(trace.file, own[0])
    for key in _COPIES:
        first = series[kept.index(True)].get(key)
        kept = [keep and labels.get(key) == first for labels, keep in zip(series, kept, strict=True)]
    return kept


def _of_requests(metrics: list[str], trace: Trace) -> list[str]:
    if metrics == [""]:
        return metrics
    if trace.metric:
        if trace.metric not in metrics:
            hint = did_you_mean(trace.metric, metrics) or f" It has {listing(metrics, 8)}."
            raise BadInput(f"{trace.file} has no metric '{trace.metric}'.{hint}")
        return [trace.metric]
    fitting = list(filter(counts_requests, metrics))
    fitting = [
        name
        for name in fitting
        if name == (count := name.replace("_bucket", "_count")) or count not in fitting
    ]
    # A legend's free text may stand where a metric's name does.
    if len(fitting) == 1 or (trace.sum and fitting and not any(map(is_counter, fitting))):
        return fitting
    keys = "\n".join(
        f"  `metric: {json.dumps(name, ensure_ascii=False)}`" for name in (fitting or metrics)[:12]
    )
    if fitting:
        added = "" if any(map(is_counter, fitting)) else "\n  `sum: true`, if they count different requests"
        raise BadInput(
            f"{trace.file} has several metrics, which may count the same requests twice. "
            f"Give the trace the one that counts each request once:\n{keys}{added}"
        )
    what = (
        "samples, of which a request may carry many"
        if _SAMPLES in metrics
        else "something else than requests"
    )
    raise BadInput(
        f"{trace.file} has only {listing(metrics)}, which by its name counts {what}. Export a count of "
        f"requests, such as nv_inference_request_success. If each one is a request, give the trace:\n{keys}"
    )


def _no_total(path: Path, labels: Labels) -> BadInput:
    what = "the quantiles of a summary" if labels.get("quantile") else "a histogram without its bucket +Inf"
    return BadInput(f"{path} holds {what}, and so no count of all requests. Export the metric's `_count`.")
