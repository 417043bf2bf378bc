"""The requests in other tools' files: a plain table, AIPerf's records, or GuideLLM's report."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.errors import BadInput, prefixed
from migload.common.text import read_text
from migload.common.units import NS_PER_MS, NS_PER_S, parse_seconds
from migload.common.wording import listing, plural
from migload.load.outcomes import NEVER
from migload.profiles.requests import SeenRequests, Tokens
from migload.profiles.rows import MAX_TOKENS
from migload.readers.tables.columns import Column
from migload.readers.tables.json_rows import json_document, json_rows, looks_like_json
from migload.readers.tables.reader import Table, read_table, table_of_items
from migload.readers.tables.times import read_times, stated_unit

_MAX_ROWS = 2_000_000
_COLUMNS = ("arrival_s", "prompt_tokens", "output_tokens", "ttft_ms", "latency_ms")
_OPTIONAL = ("cached_tokens", "session", "status", "error")
_TIME_UNITS = ("ms", "s", "us", "ns")
_ANSWERED = ("", "ok", "200", "success", "successful", "completed")
_WARM_UP = "warmup"
_NO_ERROR = ("0", "false")

Fields = dict[str, Any]


class _Format(NamedTuple):
    pattern: str
    """Of its files in a folder."""
    read: Callable[[Path], Table]


def read_requests(kind: str, paths: Sequence[Path]) -> tuple[dict[Path, SeenRequests], list[str]]:
    """Each file, given or in a given folder, is one run of one server."""
    pattern, read = REQUEST_FORMATS[kind]
    runs, spans, warnings = {}, [], []
    for file in {file.resolve(): file for path in paths for file in _files(path, pattern)}.values():
        table = read(file)
        arrival = _time_column(table, "arrival", "s")
        times = read_times(arrival)
        runs[file], said = _requests(table, arrival, times.offsets_s())
        warnings += [f"{file.name} {text}" for text in said]
        spans += [(times.ns.min(), times.ns.max(), file)] if times.dated else []
    for (_, end_ns, one), (start_ns, _, other) in pairwise(sorted(spans)):
        if start_ns <= end_ns:
            raise BadInput(
                f"{one} and {other} were recorded at the same time. If they are copies, or of two servers, "
                "import one. If they loaded one server together, join them into one file."
            )
    return runs, warnings


def _files(path: Path, pattern: str) -> list[Path]:
    files = sorted(f for f in path.rglob(pattern) if f.name[0] != ".") if path.is_dir() else [path]
    if not files:
        raise BadInput(f"{path} holds no {pattern}. Give the file that has a record for each request.")
    return files


def _requests(table: Table, arrival: Column, at_s: Floats) -> tuple[SeenRequests, list[str]]:
    """With warnings that begin with a verb."""
    ttft, latency = _time_column(table, "ttft", "ms"), _time_column(table, "latency", "ms")
    ttft_s, latency_s = _seconds(ttft), _seconds(latency)
    prompt, output = table.column("prompt_tokens"), table.column("output_tokens")
    prompts, outputs = _counts(prompt), _counts(output)
    optional = cached, session, status, error = [table.find(name) for name in _OPTIONAL]
    failed = np.isnan(latency_s) | ~_among(status, (*_ANSWERED, _WARM_UP)) | ~_among(error, _NO_ERROR)
    if (outputs[~failed] > 0).any():
        # Among streams, an answer with no token is one that failed.
        failed |= (outputs <= 0) & ~(ttft_s > 0)
        output.require(failed | (outputs > 0), "must count the answer's tokens. Fill it in.")
        ttft.require(failed | (ttft_s > 0), "needs the time to the first token. Measure with streaming on.")
        too_soon = latency_s < ttft_s - 1e-9
        latency.require(failed | ~too_soon, "is less than its first token took. Check the units.")
    else:
        output.require(failed | (outputs == 0) | ~(ttft_s < latency_s), "must count the answer's tokens.")
        outputs = np.zeros_like(outputs)
    prompt.require(failed | (prompts > 0), "must count the prompt's tokens. Fill it in.")
    latency.require(failed | (latency_s > 0), "must be above 0. Correct it or remove the row.")
    if failed.all():
        raise BadInput(f"Every request of {table.path} failed, or has no latency. Give a run with answers.")
    hits = _counts(cached) if cached else np.full(len(table), NEVER)
    if cached:
        cached.require(failed | (hits <= prompts), "exceeds prompt_tokens, which must include it.")
    timed = ~failed & (~_among(status, (_WARM_UP,), absent=False) if status else True)
    seen = SeenRequests(
        at_s, at_s + ttft_s, at_s + latency_s, prompts, np.ones_like(prompts), outputs, hits, timed, timed
    )
    sessions = np.where(session.absent(), NEVER, session.categories()[1]) if session else NEVER
    seen = seen.with_cache_hits(seen.histories(np.where(failed, NEVER, sessions)))
    warnings = []
    if failed.any():
        warnings.append(
            f"has {plural(int(failed.sum()), 'request')} of {len(table):,} that failed or were cut off. "
            "They count as load for as long as they were open, and their times are not fitted."
        )
    used = {column.name for column in (arrival, ttft, latency, prompt, output, *optional) if column}
    if unused := [name for name in table.names if name not in used]:
        warnings.append(f"has columns that are not used: {listing(unused)}. All its rows are one server's.")
    return seen.with_failures_as_load(failed).in_order(), warnings


def _time_column(table: Table, stem: str, usual: str) -> Column:
    """Any unit of time will do, if the header names it."""
    column = table.column(*(f"{stem}_{unit}" for unit in (usual, *_TIME_UNITS)), stem)
    if stem != "arrival" and not stated_unit(column):
        raise BadInput(f"{table.path}: column '{column.name}' has no unit. Name it like {stem}_{usual}.")
    return column


def _seconds(column: Column) -> Floats:
    unit = stated_unit(column)
    return column.numbers(missing=True, minimum=0, unit=unit) * parse_seconds(f"1 {unit}")


def _counts(column: Column) -> Tokens:
    values = column.numbers(missing=True, minimum=0)
    column.require(~(values % 1 > 0), "is not a whole number. Correct it or remove the row.")
    column.require(~(values > MAX_TOKENS), "is too many tokens. Correct it or remove the row.")
    return np.nan_to_num(values, nan=NEVER).astype(np.int64)


def _among(column: Column | None, words: Sequence[str], *, absent: bool = True) -> NDArray[np.bool_]:
    if column is None:
        return np.array(absent)
    labels, rows = column.categories()
    return np.where(column.absent(), absent, np.isin([label.lower() for label in labels], words)[rows])


def _plain(path: Path) -> Table:
    return read_table(path, expect=(*_COLUMNS, *_OPTIONAL), max_rows=_MAX_ROWS)


def _aiperf(path: Path) -> Table:
    word, items = json_rows(path, _json_text(path))
    return _table(path, word, items, _aiperf_request, "AIPerf's profile_export.jsonl")


def _aiperf_request(record: Fields) -> Fields:
    """The server's counts come first, since AIPerf's own leave out the chat template."""
    about, metrics = record["metadata"], record["metrics"]

    def tokens(*names: str) -> Any:
        return next((metrics[name]["value"] for name in names if name in metrics), None)

    def ms(name: str) -> float | None:
        metric = metrics.get(name)
        return metric and 1000 * float(metric["value"]) * parse_seconds(f"1 {metric['unit']}")

    open_ms = (float(about["request_end_ns"]) - float(about["request_start_ns"])) / NS_PER_MS
    failed = record.get("error") or about.get("was_cancelled")
    warm_up = _WARM_UP in (about.get("benchmark_phase"), about.get("phase_kind"))
    return {
        "arrival_ns": about["request_start_ns"],
        "prompt_tokens": tokens("usage_prompt_tokens", "input_sequence_length", "error_isl"),
        "output_tokens": tokens("usage_completion_tokens", "output_sequence_length", "output_token_count"),
        "cached_tokens": tokens("usage_prompt_cache_read_tokens"),
        "ttft_ms": ms("time_to_first_token") or ms("ttft"),
        "latency_ms": ms("request_latency") or max(0.0, open_ms),
        "session": about.get("x_correlation_id"),
        "status": "failed" if failed else _WARM_UP if warm_up else "ok",
    }


def _guidellm(path: Path) -> Table:
    """The stages of a sweep follow each other on one clock."""
    document = json_document(path, _json_text(path))

    def requests() -> Iterator[Fields]:
        for stage in document["benchmarks"]:
            totals = stage.get("request_totals") or stage["metrics"]["request_totals"]
            if (kept := len(stage["requests"]["successful"])) < int(totals["successful"]):
                raise BadInput(
                    f"{path} keeps only a sample of a stage's requests, {kept} of {totals['successful']}, "
                    "and a fit needs all that loaded the server. Run GuideLLM without its output sampling."
                )
            for status in ("successful", "errored", "incomplete"):
                flat = map(_guidellm_request, stage["requests"].get(status) or ())
                yield from (request | {"status": status} for request in flat if request)

    return _table(path, "request", enumerate(requests(), 1), dict, "GuideLLM's benchmarks.json")


def _guidellm_request(request: Fields) -> Fields:
    """Empty for one that was never sent. The times have been under `info` since version 0.4."""
    info = request.get("info") or {}
    if timings := info.get("timings"):
        names = ("request_start", "first_token_iteration", "last_token_iteration", "request_end")
        times = [timings.get(name) or timings.get(name.replace("_token", "")) for name in names]
        times[3] = times[3] or timings.get("resolve_end")
    else:
        times = [request[name] for name in ("start_time", "first_token_time", "last_token_time", "end_time")]
    start, first, last, end = (float(time) if time and float(time) > 0 else None for time in times)
    if start is None:
        return {}
    done = last or end
    return {
        "arrival_ns": round(start * NS_PER_S),
        "prompt_tokens": request["prompt_tokens"],
        "output_tokens": request.get("output_tokens"),
        "cached_tokens": (request.get("input_metrics") or {}).get("cached_tokens"),
        "ttft_s": first and first - start,
        "latency_s": done and done - start,
        "session": info.get("conversation_id"),
    }


def _json_text(path: Path) -> str:
    if not looks_like_json(text := read_text(path)):
        raise BadInput(f"{path} does not begin as JSON. For a table of requests, give --format requests.")
    return text


def _table(
    path: Path, word: str, items: Iterator[tuple[int, Any]], flat: Callable[[Any], Fields], wanted: str
) -> Table:
    def rows() -> Iterator[tuple[int, Fields]]:
        number = 0
        try:
            for number, item in items:
                with prefixed(f"{path}, {word} {number}"):
                    fields = flat(item)
                yield number, fields
        except BadInput:
            raise
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            lacks = f"lacks {error}" if isinstance(error, KeyError) else "has a value of the wrong kind"
            where = f", near {word} {number}," if number else ""
            raise BadInput(f"{path}{where} {lacks}. Give {wanted}, or check --format.") from None

    if not len(table := table_of_items(path, word, rows())):
        raise BadInput(f"{path} holds no request. Give {wanted}, with its requests.")
    return table


REQUEST_FORMATS = {
    "requests": _Format("*.csv", _plain),
    "aiperf": _Format("profile_export.jsonl", _aiperf),
    "guidellm": _Format("*.json", _guidellm),
}
