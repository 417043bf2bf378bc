"""The figures of requests that are counted in tokens, and the doubts about them."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.common.wording import percent, plural
from migload.load.outcomes import NEVER, QUARTERS
from migload.results.figures import percentiles
from migload.results.records import Records
from migload.results.summary import ServerLoad, WorkloadResult
from migload.results.verdict import AT_ONCE_ADVICE, came_at_once
from migload.scenario.slo import TPOT
from migload.scenario.workload import Workload
from migload.telemetry.server_metrics import TOTALS, Readings

# Totals that fall more often than this in one run are those of different servers.
_MOST_RESTARTS = 2

Counts = NDArray[np.int32]


def add_tokens(result: WorkloadResult, own: Records, start_s: float, end_s: float) -> None:
    """`own` are all of the workload's records. A total is null unless every `ok` request has a count."""
    records, per_second = own.between(start_s, end_s), 1 / (end_s - start_s) if end_s > start_s else 0.0
    prompts, outputs = counts_of(records, "prompt_tokens"), counts_of(records, "output_tokens")
    if prompts is not None:
        result.prompt_tokens = int(prompts.sum())
        if (cached := cached_of(records)) is not None:
            result.cache_hit_rate = int(cached.sum()) / result.prompt_tokens
    if (reusable := counts_of(records, "reusable_tokens")) is not None:
        result.reusable_tokens = int(reusable.sum())
    if outputs is not None:
        result.output_tokens = int(outputs.sum())
        result.delivered_tokens_per_s = float(delivered(own, np.array([start_s, end_s]))[0]) * per_second
        result.output_tokens_per_s = result.delivered_tokens_per_s
    if result.ttft_ms and records.first_ns is not None:
        result.ttft_from_send_ms = percentiles((records.first_ns - records.sent_ns)[records.ok])


def delivered(records: Records, edges_s: Floats) -> Floats:
    """The output tokens that came between each two edges. Those of each quarter of a stream come evenly."""
    if records.output_tokens is None or records.first_ns is None:
        return np.zeros(len(edges_s) - 1)
    tokens = np.maximum(records.output_tokens, 0).astype(float)
    if records.texts is not None:
        # A stream that failed has no count, and its events are taken to be as large as the others'.
        counted = (tokens > 0) & (records.texts > 0)
        each = tokens[counted].sum() / max(1, records.texts[counted].sum())
        tokens = np.where(tokens > 0, tokens, each * np.maximum(records.texts, 0))
    first_ns = records.first_ns
    last_ns = (
        records.done_ns if records.last_ns is None else np.where(records.ok, records.done_ns, records.last_ns)
    )
    # The events do not tell when the tokens came, if some came after the last of them.
    marked = last_ns == records.last_ns
    between_ns = [first_ns + (last_ns - first_ns) * part // 4 for part in (1, 2, 3)]
    if marked.any():
        between_ns = list(np.where(marked, [getattr(records, name) for name in QUARTERS], between_ns))
    totals = np.zeros(len(edges_s))
    for start_ns, end_ns in pairwise([first_ns, *between_ns, last_ns]):
        span_ns = np.maximum(end_ns - start_ns, 1)
        totals += [tokens @ np.clip((edge_s * NS_PER_S - start_ns) / span_ns, 0, 1) / 4 for edge_s in edges_s]
    return np.diff(totals)


def answer_s(records: Records) -> float:
    """The time from the first token to the last that nine in ten streams stay within. 0 with no stream."""
    if records.asked_output_tokens is None or records.first_ns is None:
        return 0.0
    spans_ns = (records.done_ns - records.first_ns)[records.ok & (records.asked_output_tokens != NEVER)]
    return float(np.quantile(spans_ns, 0.9)) / NS_PER_S if len(spans_ns) else 0.0


def token_warnings(workload: Workload, records: Records, result: WorkloadResult) -> list[str]:
    name, warnings = f"'{workload.name}'", []
    if workload.streams_tokens and result.ok and result.output_tokens is None:
        warnings.append(
            f"The server gave no count of tokens for some answers of {name}, so they have no time per token "
            "and there is no total. Events are not tokens, so migload does not count those in its place."
        )
    if (at_once := came_at_once(records, TPOT).sum()) > result.ok / 100:
        warnings.append(
            f"In {percent(at_once / result.ok, 0)} of the answers of {name}, most tokens came all at once, "
            f"so those have no time per token, and their first token came late. {AT_ONCE_ADVICE}"
        )
    if cut := int(records.cut_off_streams().sum()):
        warnings.append(
            f"{plural(cut, 'answer')} of {name} reached the timeout while tokens still came. Raise 'timeout'."
        )
    return warnings


def server_load(readings: Readings, start_s: float, end_s: float) -> ServerLoad:
    def gauge(name: str) -> tuple[float | None, float | None]:
        times_s, values = readings.get(name, (np.empty(0), np.empty(0)))
        values = values[(times_s >= start_s) & (times_s <= end_s)]
        return (float(values.mean()), float(values.max())) if len(values) else (None, None)

    load = ServerLoad()
    load.running_mean, load.running_max = gauge("running")
    load.waiting_mean, load.waiting_max = gauge("waiting")
    load.cache_used_mean, load.cache_used_max = gauge("cache_used")
    hits, queries, tokens = (rise(readings, name, start_s) for name in TOTALS)
    load.cache_hit_rate = hits / queries if hits is not None and queries else None
    load.output_tokens = None if tokens is None else round(tokens)
    return load


def rise(readings: Readings, name: str, start_s: float) -> float | None:
    """To the last sample. A total that falls has been reset."""
    times_s, values = readings.get(name, (np.empty(0), np.empty(0)))
    if len(values) < 2 or (np.diff(values) < 0).any():
        return None
    return float(values[-1] - np.interp(start_s, times_s, values))


def of_several_servers(readings: Readings) -> bool:
    return any((np.diff(readings[name][1]) < 0).sum() > _MOST_RESTARTS for name in TOTALS if name in readings)


def counts_of(records: Records, column: str) -> Counts | None:
    """Those of the `ok` requests, if there are some and each has one."""
    values: Counts | None = getattr(records, column)
    if values is None or not records.ok.any() or (values[records.ok] == NEVER).any():
        return None
    return values[records.ok]


def cached_of(records: Records) -> Counts | None:
    """Some servers leave the count out where it is 0."""
    if records.cached_tokens is None or (records.cached_tokens[records.ok] == NEVER).all():
        return None
    return np.maximum(records.cached_tokens[records.ok], 0)
