"""Service level objectives."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self

from pydantic import GetJsonSchemaHandler, model_serializer

from migload.common.errors import BadInput, did_you_mean
from migload.common.units import format_seconds, format_share, parse_seconds
from migload.common.yaml_files import lower_keys
from migload.scenario.fields import Section, Share


class Metric(NamedTuple):
    """A time that an SLO can bound. `summary.json` gives its percentiles as `NAME_ms`."""

    short: str
    """Before a percentile, where there is little room."""
    column: str
    """The attribute of `Records` that it is read from."""
    from_schedule: bool
    """True if the column is a point in time, to be counted from the scheduled time, and not a duration."""
    label: str
    phrase: str
    """It completes "answered 99% of its requests ... 50ms"."""
    needs: str = ""
    """For a time that not every request has. It completes "no request had ..."."""
    tokens: bool | None = None
    """True if only streams of tokens have it, and False if they do not."""
    per_token: bool = False
    """It is an answer's time divided among its tokens, so it needs their count."""
    of_chain: bool = False
    """It runs from the start of the chain that ends in the request."""
    bare: bool = False
    """An SLO bounds it by a percentile alone. Every other metric is a key of its own."""


LATENCY, FIRST_RESPONSE, TPOT, END_TO_END = "latency", "first_response", "tpot", "end_to_end"
TTFT, END_TO_END_TTFT = "ttft", "end_to_end_ttft"

METRICS = {
    LATENCY: Metric("", "done_ns", True, "latency", "within", bare=True),
    FIRST_RESPONSE: Metric(
        "first response", "first_ns", True, "first response", "with a first response within", tokens=False
    ),
    TTFT: Metric(
        "first token", "first_ns", True, "time to first token", "with a first token within", tokens=True
    ),
    TPOT: Metric(
        "per token",
        "tpot_ns",
        False,
        "time per output token",
        "with a time per token within",
        needs="two counted tokens",
        tokens=True,
        per_token=True,
    ),
    "gap": Metric("gap", "gap_ns", False, "longest gap", "with no gap over", needs="two responses"),
    END_TO_END: Metric("end to end", "done_ns", True, "end to end", "end to end within", of_chain=True),
    END_TO_END_TTFT: Metric(
        "end to end, first token",
        "first_ns",
        True,
        "end to end, first token",
        "with a first token, end to end, within",
        tokens=True,
        of_chain=True,
    ),
}
CHAIN_METRICS = tuple(name for name, metric in METRICS.items() if metric.of_chain)
REQUEST_METRICS = tuple(name for name, metric in METRICS.items() if not (metric.bare or metric.of_chain))
TOKEN_METRICS = tuple(name for name in REQUEST_METRICS if METRICS[name].tokens)

# The keys that an SLO has each metric's percentiles under.
_KEYS = {name: (name,) for name in METRICS} | {LATENCY: (), END_TO_END_TTFT: (END_TO_END, TTFT)}
_METRIC_UNDER = {keys: name for name, keys in _KEYS.items()}
_NAMES = (*REQUEST_METRICS, END_TO_END)

_PERCENTILE = r"[pP](\d{1,3}(?:\.\d+)?)"


class Bound(NamedTuple):
    """`percentile` per cent of the scheduled requests must succeed with `metric` at most `limit_s`."""

    metric: Literal[*METRICS]  # type: ignore[valid-type]
    percentile: float
    limit_s: float

    @property
    def facts(self) -> Metric:
        return METRICS[self.metric]

    @property
    def name(self) -> str:
        return figure_name(self.metric, self.percentile)

    @property
    def target(self) -> float:
        """The least attainment that meets this bound."""
        return round(self.percentile / 100, 12)

    @property
    def keys(self) -> tuple[str, ...]:
        """Those that an SLO has it under."""
        return _KEYS[self.metric]

    def __str__(self) -> str:
        return " ".join([*self.keys, f"p{self.percentile:.10g} <= {format_seconds(self.limit_s)}"])


class Slo(Section):
    bounds: tuple[Bound, ...] = ()
    max_errors: Share = 0.01

    @property
    def headline(self) -> Bound | None:
        """The bound of the highest percentile."""
        return max(self.bounds, key=lambda bound: precedence(bound.metric, bound.percentile), default=None)

    @property
    def errors_label(self) -> str:
        return f"errors <= {self.max_errors * 100:g}%"

    @property
    def ok_target(self) -> float:
        """The least share of the requests that must succeed."""
        return round(1 - self.max_errors, 12)

    @property
    def least_target(self) -> float:
        """If fewer than this share are within every bound on a metric, the SLO is missed."""
        return min((bound.target for bound in self.bounds), default=0.0)

    @property
    def end_to_end(self) -> tuple[Bound, ...]:
        """The bounds on the whole chain that ends in this workload."""
        return tuple(bound for bound in self.bounds if bound.facts.of_chain)

    @property
    def of_step(self) -> tuple[Bound, ...]:
        """The bounds on the workload's own requests."""
        return tuple(bound for bound in self.bounds if not bound.facts.of_chain)

    @property
    def each_metric(self) -> list[Bound]:
        """The bound of the highest percentile on each metric."""
        return list({b.metric: b for b in sorted(self.bounds, key=lambda b: b.percentile)}.values())

    @property
    def loosest_s(self) -> float:
        """The longest time that any bound allows, or 0."""
        return max((bound.limit_s for bound in self.bounds), default=0.0)

    def only(self, bounds: Iterable[Bound]) -> Self:
        return self.model_copy(update={"bounds": tuple(bounds)})

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str | int | float):
            value = _from_flag(str(value))
        if not isinstance(value, dict) or "bounds" in value:
            return value
        bounds = {key: entry for key, entry in value.items() if key != "max_errors"}
        return {"bounds": list(_bounds(bounds))} | {key: value[key] for key in value.keys() - bounds.keys()}

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        written: dict[str, Any] = {}
        for bound in self.bounds:
            _group(written, bound.keys)[f"p{bound.percentile:.10g}"] = format_seconds(bound.limit_s)
        return written | {"max_errors": format_share(self.max_errors)}

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        def group(*keys: str) -> dict[str, Any]:
            return {
                "type": "object",
                "properties": {key: group(*keys, key) for key in _NAMES if (*keys, key) in _METRIC_UNDER},
                "patternProperties": {f"^{_PERCENTILE}$": {"type": "string"}},
                "additionalProperties": False,
            }

        whole: dict[str, Any] = group() | {"type": ["object", "string"]}
        whole["properties"]["max_errors"] = {"type": ["string", "number"]}
        return whole


def figure_name(metric: str, percentile: float) -> str:
    """What a bound limits, as every table and sentence calls it: `P99`, or `first token P95`."""
    return f"{METRICS[metric].short} P{percentile:.10g}".lstrip()


def precedence(metric: str, percentile: float) -> tuple[float, bool, bool]:
    """Of a workload's bounds, the greatest by this key is its headline."""
    return percentile, METRICS[metric].of_chain, METRICS[metric].bare


def is_slo_key(key: str) -> bool:
    return key in ("max_errors", *_NAMES) or bool(re.fullmatch(_PERCENTILE, key))


def _group(entries: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    for key in keys:
        entries = entries.setdefault(key, {})
    return entries


def _example(*keys: str) -> str:
    return "".join(f"{key}: {{" for key in keys) + "p99: 50ms" + "}" * len(keys)


def _bounds(entries: dict[str, Any], under: tuple[str, ...] = ()) -> Iterator[Bound]:
    for key, entry in lower_keys(entries).items():
        keys = (*under, key)
        if keys in _METRIC_UNDER:
            if not (entry and isinstance(entry, dict)):
                raise BadInput(f"Give '{key}' a percentile, like {_example(*keys)}.")
            yield from _bounds(entry, keys)
        elif keys[::-1] in _METRIC_UNDER:
            raise BadInput(f"'{under[-1]}' belongs under '{key}', like {_example(*keys[::-1])}.")
        elif key in ("max_errors", *_NAMES):
            raise BadInput(f"'{key}' belongs right under 'slo', and not under '{under[-1]}'. Move it there.")
        elif isinstance(entry, dict) and is_slo_key(key):
            inner = (*under, *lower_keys(entry))[: len(under) + 1]
            example = _example(*(inner if inner in _METRIC_UNDER else under))
            raise BadInput(f"'{key}' takes a time, and belongs under what it bounds, like {example}.")
        else:
            yield _bound(under, key, entry)


def _bound(under: tuple[str, ...], key: str, limit: object) -> Bound:
    match = re.fullmatch(_PERCENTILE, key)
    if not match:
        known = ["p50", "p90", "p95", "p99", "p99.9", *["max_errors"] * (not under)]
        known += [name for name in _NAMES if (*under, name) in _METRIC_UNDER]
        raise BadInput(f"unknown SLO key '{key}'.{did_you_mean(key, known)}")
    if not 0 < float(match[1]) < 100:
        raise BadInput(f"'{key}' is not a percentile between 0 and 100. Write it like p99 or p99.9.")
    limit_s = parse_seconds(limit)
    if limit_s == 0:
        raise BadInput(f"No request can meet {key}: 0. Give a bound like 50ms.")
    return Bound(_METRIC_UNDER[under], float(match[1]), limit_s)


def _from_flag(text: str) -> dict[str, Any]:
    """Read `p50=20ms,p99=50ms,first_response.p99=10ms`."""
    entries: dict[str, Any] = {}
    for term in text.lower().split(","):
        match = re.fullmatch(rf"\s*((?:(?:{'|'.join(_NAMES)})[. ])*)([\w.]+)\s*(?:<=|[=:<])(.+)", term)
        if not match:
            raise BadInput(f"'{text}' is not an SLO. Give a percentile, a bound and its unit, like p99=50ms.")
        if match[2] in _NAMES:
            raise BadInput(f"Give '{match[2]}' a percentile, like {match[1]}{match[2]}.p99=50ms.")
        group = _group(entries, match[1].replace(".", " ").split())
        if match[2] in group:
            raise BadInput(f"'{match[2]}' is given twice. Keep one.")
        group[match[2]] = match[3].strip()
    return entries
