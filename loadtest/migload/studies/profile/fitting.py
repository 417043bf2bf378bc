"""`migload profile fit`: which model, slice and setting each server of some runs stands for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from migload.common.errors import BadInput, prefixed
from migload.common.progress import warn_unused
from migload.common.wording import listing
from migload.gpu.catalogue import type_name
from migload.load.inputs.lengths import lengths_of
from migload.load.protocols.server_limits import ServerLimits
from migload.profiles.fit import Observed, fit_rows
from migload.profiles.rows import CPU, ProfileRow, slice_name
from migload.results.folder import MANIFEST_NAME, Run, open_run
from migload.results.summary import EndpointResult
from migload.studies.profile.token_fitting import (
    LoadedServer,
    fit_servers,
    flags_of,
    limits_of,
    with_assumptions,
)
from migload.telemetry.triton_stats import read_histories

# Rows from different launchers stand for one point, so those columns are not part of the key.
_POINT = ("model", "gpu_type", "slice", "length", "instances", "power_limit_w", "clock_mhz")
_CACHES = ("kv_tokens", "host_cache_tokens")
_SETTINGS = ("engine", "max_batch_tokens", "kv_pool", "prefix_cache", "steps_ahead", *_CACHES)
_SAME_CACHE = 1.25
_SHARED = "Other work shared its slice, and the times include that."
_NO_STATISTICS = (
    "It needs one Triton's own times by batch size. An ensemble, a load balancer, a simulation and a run of "
    "an earlier migload have none."
)


def open_runs(folders: Sequence[Path]) -> list[Run]:
    """Each folder is a run, or has runs in it, as a study has."""
    found = [sorted(path.parent for path in f.rglob(MANIFEST_NAME)) or [f] for f in folders]
    return list(map(open_run, {folder.resolve(): folder for own in found for folder in own}.values()))


def fit_profile(
    runs: Sequence[Run],
    gpu_type: str | None = None,
    slice_: str | None = None,
    given: ServerLimits | None = None,
) -> tuple[list[ProfileRow], list[str]]:
    """`gpu_type`, `slice_` and `given` are for servers that do not name theirs."""
    points: dict[tuple[object, ...], list[tuple[dict[str, Any], Observed, Run]]] = defaultdict(list)
    rows, warnings = _token_rows(runs, gpu_type, slice_, given or ServerLimits())
    for run in runs:
        seen = list(_observe(run, gpu_type, slice_))
        for columns, observed in seen:
            points[tuple(columns[name] for name in _POINT)].append((columns, observed, run))
        batched = {workload.model for workload in run.scenario.workloads if not workload.api}
        if absent := sorted(batched - {columns["model"] for columns, _ in seen}):
            warnings.append(f"{run.folder} was left out for {listing(absent)}. {_NO_STATISTICS}")
    endpoints = [endpoint for run in runs for endpoint in run.summary.endpoints.values()]
    unused = {
        "--slice": slice_ and all(endpoint.slice for endpoint in endpoints),
        "--gpu-type": gpu_type and all(endpoint.gpu_type or endpoint.on_cpu for endpoint in endpoints),
    }
    warn_unused(unused, "the runs name their own")
    if given and not rows:
        warn_unused(flags_of(given), "no token server is fitted")
    for own in points.values():
        columns = _alike([each for each, _, _ in own], [run for *_, run in own])
        notes = dict.fromkeys(note for each, _, _ in own for note in each["note"])
        fitted, said = fit_rows([o for _, o, _ in own], columns | {"note": " ".join(notes)})
        rows += fitted
        warnings += [f"{columns['model']} on {columns['slice']} {text}" for text in said]
    if not rows:
        raise BadInput(f"These runs give no row of a profile. {' '.join(warnings[:1])}")
    return rows, list(dict.fromkeys(warnings))


def _token_rows(
    runs: Sequence[Run], gpu_type: str | None, slice_: str | None, given: ServerLimits
) -> tuple[list[ProfileRow], list[str]]:
    points: dict[tuple[object, ...], list[tuple[dict[str, Any], LoadedServer]]] = defaultdict(list)
    warnings = []
    for run in runs:
        for index, endpoint in enumerate(run.summary.endpoints.values()):
            loaded = [w for w in run.scenario.workloads if w.api and w.name in endpoint.workloads]
            if not loaded:
                continue
            if fault := (server := LoadedServer.of(run, index)).fault():
                warnings.append(f"{endpoint.name} of {run.folder} was left out. {fault}")
                continue
            settings, note = with_assumptions(limits_of(server, given))
            note += f" {_SHARED}" * bool(endpoint.sharing)
            columns = _place(run, endpoint, gpu_type, slice_) | _provenance(run, endpoint, loaded[0].model)
            columns |= settings | {"note": note.strip()}
            points[tuple(columns.get(name) for name in (*_POINT, "batch"))].append((columns, server))
    rows = []
    for own in points.values():
        columns = _alike([each for each, _ in own], [server.run for _, server in own])
        for name in _SETTINGS:
            values = {each[name] for each, _ in own}
            # The size of a cache differs a little from one start to the next.
            sizes = values - {None} if name in _CACHES else set()
            if len(values) > 1 and not (sizes and max(sizes) <= _SAME_CACHE * min(sizes)):
                raise BadInput(
                    f"'{columns['model']}' had more than one {name} in these runs. Fit each setting to a "
                    "profile of its own."
                )
            columns[name] = min(sizes or values)
        with prefixed(f"{columns['model']} on {columns['slice']}"):
            rows.append(fit_servers([server for _, server in own], columns))
    return rows, warnings


def _alike(each: Sequence[dict[str, Any]], runs: Sequence[Run]) -> dict[str, Any]:
    """The columns of one point, from those of its servers."""
    model = each[0]["model"]
    if len({(columns["origin"], columns["backend"]) for columns in each}) > 1:
        raise BadInput(
            f"These runs served '{model}' in different ways, emulated or on another backend. "
            "Fit each kind to a profile of its own."
        )
    if len({columns["model_hash"] for columns in each} - {""}) > 1:
        raise BadInput(f"'{model}' changed between these runs. Give those of one version.")
    names = list(dict.fromkeys(run.folder.name for run in runs))
    return each[0] | {"source": f"migload profile fit {listing(names, 3)}"}


def _provenance(run: Run, endpoint: EndpointResult, model: str) -> dict[str, Any]:
    return {
        "model": model,
        "origin": run.manifest.origin.kind,
        "model_hash": " ".join(run.manifest.model_hashes.get(model, ())),
        "launcher": endpoint.launcher,
        "backend": endpoint.backend,
    }


def _observe(run: Run, gpu_type: str | None, slice_: str | None) -> Iterator[tuple[dict[str, Any], Observed]]:
    histories = read_histories(run.folder, run.manifest.clock_origin_ns, by_size=True)
    records = run.records()
    for index, (name, endpoint) in enumerate(run.summary.endpoints.items()):
        busy = {m: h for m, h in histories.get(name, {}).items() if h.counters["executions"][-1]}
        for model, history in () if endpoint.triton_absent else busy.items():
            workloads = [
                workload
                for workload in run.scenario.workloads
                if workload.model == model and workload.name in endpoint.workloads
            ]
            # An ensemble runs no batches of its own, and its members have no workloads.
            if not workloads or (not history.member and any(other.member for other in busy.values())):
                continue
            alone = len(busy) == 1 and not endpoint.foreign_requests
            observed = Observed.of(
                records.take(records.endpoint == index) if alone else None, history, run.summary.window_s
            )
            if not len(observed.lengths_s) or not observed.counts:
                continue
            lengths = {length for workload in workloads for length in lengths_of(workload)}
            notes = {
                "Its inputs had several lengths, so the times hold for that mix alone.": len(lengths) > 1,
                _SHARED: not alone or endpoint.sharing,
            }
            columns = _place(run, endpoint, gpu_type, slice_) | _provenance(run, endpoint, model)
            columns |= {
                "length": lengths.pop() if len(lengths) == 1 else None,
                "instances": observed.instances,
                "note": [note for note, applies in notes.items() if applies],
            }
            yield columns, observed


def _place(run: Run, endpoint: EndpointResult, gpu_type: str | None, slice_: str | None) -> dict[str, Any]:
    if not (slice_ := endpoint.slice or slice_):
        raise BadInput(
            f"{run.folder} does not say what {endpoint.name} ran on. Give --slice, such as 1g.10gb, 4cpu, "
            "or gpu for a whole GPU."
        )
    if not (kind := CPU if slice_.endswith(CPU) else endpoint.gpu_type or gpu_type):
        raise BadInput(f"{run.folder} does not say which GPU {endpoint.name} had. Give --gpu-type a100-80gb.")
    gpus = run.scenario.layouts[run.manifest.layout].gpus if run.manifest.layout else ()
    if len(settings := {(gpu.power_limit, gpu.clock) for gpu in gpus} or {(None, None)}) > 1:
        raise BadInput(f"The GPUs of {run.folder} had different power settings. Run each by itself.")
    limit_w, clock_mhz = settings.pop()
    with prefixed(f"{run.folder}, {endpoint.name}"):
        name = slice_name(type_name(kind), slice_)
    return {"gpu_type": type_name(kind), "slice": name, "power_limit_w": limit_w, "clock_mhz": clock_mhz}
