"""A token server's row, from migload's own runs or from other tools' files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from migload.common.errors import BadInput, did_you_mean
from migload.common.warning_codes import WarningCode
from migload.common.wording import listing, percent
from migload.gpu.catalogue import gpu_type, type_name
from migload.gpu.notation import WHOLE_GPU
from migload.load.protocols.server_limits import ServerLimits
from migload.profiles.request_files import read_requests
from migload.profiles.requests import SeenRequests
from migload.profiles.rows import CPU, MAX_BATCH, MAX_TOKENS, ProfileRow, slice_name
from migload.results.folder import Run
from migload.results.summary import EndpointResult
from migload.simulation.tokens.fit import fit_row

# The limits on sequences and on a step's tokens that each engine has by default, on a MIG slice.
_DEFAULTS = {"vllm": (256, 2048), "llama.cpp": (4, 2048)}
_FLAGS = {
    name: f"--{name.replace('_', '-')}" for name in ("engine", "max_batch", "max_batch_tokens", "kv_tokens")
}
# Cache hits beyond this share of the prompts must be known request by request.
_UNEXPLAINED_HITS = 0.1
# Below this share of the time at work, the power of a busy server is too far to extrapolate.
_LEAST_BUSY = 0.5


class LoadedServer(NamedTuple):
    """One of a run's endpoints, with all that it was sent."""

    run: Run
    endpoint: EndpointResult
    seen: SeenRequests

    @classmethod
    def of(cls, run: Run, index: int) -> "LoadedServer":
        endpoint, records = list(run.summary.endpoints.values())[index], run.records()
        records = records.take(records.endpoint == index)
        seen = SeenRequests.of(records, run.scenario.workloads, run.summary.warmup_s)
        if endpoint.limits and endpoint.limits.prefix_cache is False:
            seen = replace(seen, cached_tokens=0 * seen.cached_tokens)
        return cls(run, endpoint, seen)

    def fault(self) -> str | None:
        """Why its requests do not tell what work it did."""
        endpoint, summary = self.endpoint, self.run.summary
        workloads = [w for w in self.run.scenario.workloads if w.name in endpoint.workloads]
        if self.run.manifest.origin.kind == "simulated":
            return "The run is a simulation."
        if endpoint.behind or len({workload.model for workload in workloads}) > 1:
            return "It is several servers or models in one. Load each by itself."
        if any(w.streams_tokens and summary.workloads[w.name].output_tokens is None for w in workloads):
            return "It did not count the tokens of its answers."
        known = np.maximum(self.seen.cached_tokens, 0).sum() / max(1, self.seen.prompt_tokens.sum())
        hits = endpoint.metrics.cache_hit_rate if endpoint.metrics else None
        untold = any(summary.workloads[workload.name].cache_hit_rate is None for workload in workloads)
        if untold and hits is not None and abs(hits - known) > _UNEXPLAINED_HITS:
            return (
                f"It took {percent(hits, 0)} of its prompts from its cache, and did not say for which "
                "requests. Send unique prompts, or start vLLM with --enable-prompt-tokens-details."
            )
        return None

    @property
    def busy(self) -> float:
        """The share of the measured time in which it had a request."""
        start_s, end_s = self.run.summary.window_s
        at_s, done_s = self.seen.at_s.clip(start_s, end_s), self.seen.done_s.clip(start_s, end_s)
        before_s = np.maximum.accumulate(np.append(start_s, done_s))
        return float((before_s[1:] - np.maximum(before_s[:-1], at_s)).sum() / (end_s - start_s))


def fit_servers(servers: Sequence[LoadedServer], columns: dict[str, Any]) -> ProfileRow:
    """These are of one model on one kind of slice, with the same settings."""
    return _fitted([server.seen for server in servers], columns | _power(servers), 0, whole=True)


def import_requests(
    kind: str, paths: Sequence[Path], columns: dict[str, Any], given: ServerLimits, shared_prefix: int | None
) -> tuple[list[ProfileRow], list[str]]:
    """`columns` are the model, the GPU's type and the slice."""
    for name, example in (("model", "llama-8b"), ("slice", "1g.10gb, 4cpu, or gpu for a whole GPU")):
        if not (columns[name] or "").strip():
            raise BadInput(f"A file of requests does not name its {name}. Give --{name}, such as {example}.")
    kind_of_gpu = type_name(columns["gpu_type"])
    if slice_name(kind_of_gpu, columns["slice"]) != WHOLE_GPU and kind_of_gpu != CPU:
        # A layout can place MIG slices only on a GPU whose geometry is known.
        gpu_type(kind_of_gpu)
    runs, warnings = read_requests(kind, paths)
    limits, note = with_assumptions(given.model_copy(update={"engine": given.engine or "vllm"}))
    if given.engine == "llama.cpp" and given.kv_tokens and given.max_batch:
        limits["kv_pool"], note = "split", f"Its context is assumed to be split, as -np does. {note}".strip()
    if not given.engine:
        note = f"Its engine is assumed to be vLLM. Otherwise give --engine. {note}".strip()
    source = f"migload profile import {listing([path.name for path in runs], 3)}"
    columns = columns | limits | {"origin": "imported", "source": source, "note": note}
    return [_fitted(list(runs.values()), columns, shared_prefix, whole=False)], warnings


def given_limits(engine: str | None, *limits: int | None) -> ServerLimits:
    """From the values of the flags, in their order."""
    if engine is not None and (engine := engine.strip().lower()) not in _DEFAULTS:
        raise BadInput(
            f"'{engine}' is not an engine that migload simulates.{did_you_mean(engine, _DEFAULTS)}"
        )
    given = dict(zip(_FLAGS, (engine, *limits), strict=True))
    for name, most in (("max_batch", MAX_BATCH), ("max_batch_tokens", MAX_TOKENS), ("kv_tokens", MAX_TOKENS)):
        if int(given[name] or 0) > most:
            raise BadInput(f"{_FLAGS[name]} can be {most:,} at most. Give the server's own setting.")
    return ServerLimits.model_validate(given)


def flags_of(given: ServerLimits) -> dict[str, object]:
    return {flag: getattr(given, name) for name, flag in _FLAGS.items()}


def limits_of(server: LoadedServer, given: ServerLimits) -> ServerLimits:
    """What the server told, and otherwise what the flags give."""
    told = (server.endpoint.limits or ServerLimits()).model_dump(exclude_none=True)
    for name, value in given.model_dump(exclude_none=True).items():
        if told.setdefault(name, value) != value:
            raise BadInput(
                f"In {server.run.folder}, {server.endpoint.name} said that its {name} is {told[name]}. "
                f"Remove {_FLAGS[name]}."
            )
    return ServerLimits(**told)


def with_assumptions(limits: ServerLimits) -> tuple[dict[str, Any], str]:
    """A row's columns for these settings, and a note of all that had to be assumed."""
    engine = "llama.cpp" if limits.engine == "llama.cpp" else "vllm"
    max_batch, max_batch_tokens = _DEFAULTS[engine]
    known = limits.engine == engine
    assumed = {
        "max_batch": f"{max_batch} requests at once",
        "max_batch_tokens": f"{max_batch_tokens:,} tokens in a step" if known else "whole prompts in a step",
        "kv_tokens": "a KV cache that never fills",
    }
    assumed = {name: words for name, words in assumed.items() if getattr(limits, name) is None}
    notes = (
        [] if known else [f"It is taken to schedule as vLLM does, though it is {limits.engine or 'unknown'}."]
    )
    if assumed:
        flags = listing([_FLAGS[name] for name in assumed])
        notes.append(f"Assumed: {listing(list(assumed.values()))}. Give the server's own with {flags}.")
    columns = limits.model_dump(exclude={"max_batch"}) | {
        "engine": engine,
        "batch": limits.max_batch or max_batch,
        "max_batch_tokens": limits.max_batch_tokens or (max_batch_tokens if known else MAX_TOKENS),
        "prefix_cache": {True: "on", False: "off", None: None}[limits.prefix_cache],
    }
    return columns, " ".join(notes)


def _fitted(
    runs: list[SeenRequests], columns: dict[str, Any], prefix: int | None, *, whole: bool
) -> ProfileRow:
    try:
        return fit_row(runs, columns, prefix, whole=whole)
    except BadInput as error:
        # What was assumed is a likely cause.
        raise BadInput(f"{error} {columns['note']}".strip()) from None


def _power(servers: Sequence[LoadedServer]) -> dict[str, float]:
    """From the run that kept them busiest, of those in which the metered GPUs did no other work."""
    best = (_LEAST_BUSY, dict[str, float]())
    for run in {server.run.folder: server.run for server in servers}.values():
        busy = [server.busy for server in servers if server.run is run]
        power, loaded = run.summary.power, [e for e in run.summary.endpoints.values() if e.workloads]
        layout = run.scenario.layouts.get(run.manifest.layout or "")
        trained = layout and any(spec.neighbour for spec in layout.specs)
        alone = len(loaded) == len(busy) and not trained and not any(e.sharing for e in loaded)
        alone &= WarningCode.SHARED_GPU not in run.summary.warning_codes
        if alone and power and power.idle_w and power.mean_w > power.idle_w and np.mean(busy) >= best[0]:
            idle_w = power.idle_w / max(1, len(power.gpus))
            added_w = (power.mean_w - power.idle_w) / sum(busy)
            best = (float(np.mean(busy)), {"power_w": idle_w + added_w, "idle_w": idle_w})
    return best[1]
