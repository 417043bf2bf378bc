"""A run's requests, a row each. A time is null wherever the report's percentiles leave the request out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from migload.common.units import NS_PER_MS, NS_PER_S
from migload.load.outcomes import NEVER, STATUS_NAMES
from migload.results.chains import WorkloadRecords
from migload.results.folder import Run
from migload.results.records import Records
from migload.scenario.slo import METRICS

_COUNTS = ("prompt_tokens", "output_tokens", "cached_tokens", "chain_id", "session", "turn")


def request_table(run: Run, *, warmup: bool) -> pa.Table:
    start_s, end_s = run.summary.window_s
    records = run.records().between(0 if warmup else start_s, end_s)
    workloads = run.scenario.workloads
    good = np.zeros(len(records), bool)
    for index, workload in enumerate(workloads):
        good[records.workload == index] = WorkloadRecords.of(records, workloads, index).good(workload.slo)
    columns = {
        "workload": _named(records.workload, [workload.name for workload in workloads]),
        "endpoint": _named(records.endpoint, [endpoint.name for endpoint in run.manifest.endpoints]),
        "scheduled_s": records.scheduled_ns / NS_PER_S,
        "warmup": records.started_ns < round(start_s * NS_PER_S),
        "status": _named(records.status, STATUS_NAMES),
        "good": good,
    }
    for metric, facts in METRICS.items():
        has = np.array([bool(getattr(run.summary.workloads[w.name], f"{metric}_ms")) for w in workloads])
        if facts.bare or has.any():
            columns[f"{metric}_ms"] = _times_ms(records, metric, has[records.workload])
    columns["late_ms"] = pa.array(records.late_ns / NS_PER_MS, mask=~records.ok)
    for name in _COUNTS:
        if (values := getattr(records, name)) is not None:
            columns[name] = pa.array(values, pa.int64(), mask=values == NEVER)
    columns["error"] = _named(records.error, [text or None for text in records.errors])
    return pa.table(columns | {"origin": pa.repeat(str(run.summary.origin), len(records))})


def _times_ms(records: Records, metric: str, applies: NDArray[np.bool_]) -> pa.Array:
    values_ns = records.values_ns(metric)
    if METRICS[metric].of_chain:
        values_ns = values_ns + records.scheduled_ns - records.started_ns
    return pa.array(values_ns / NS_PER_MS, mask=~(applies & records.observed(metric)))


def _named(codes: NDArray[Any], names: Sequence[str | None]) -> pa.Array:
    return pa.array(names, pa.string()).take(codes)
