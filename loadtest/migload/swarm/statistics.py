"""Feeds records to Locust's own statistics, for its table, charts, CSV and HTML."""

import time
from typing import Any

import numpy as np
from locust import stats as locust_stats
from numpy.typing import NDArray

from migload.common.channel import Message
from migload.common.text import no_formula, printable
from migload.common.units import NS_PER_MS, NS_PER_S
from migload.load.outcomes import ROW

_METHOD = "gRPC"


class StatisticsFeed:
    """The warm-up shows while it lasts and stays in the charts. The tables then match the summary."""

    def __init__(self, environment: Any, job: Message) -> None:
        self._environment = environment
        self._names = [_label(flow["name"]) for flow in job["flows"]]
        self._warmup_ns = round(job["warmup_s"] * NS_PER_S)
        self._measuring = False
        self.origin_s = time.time()

    def add(self, batch: Message) -> None:
        rows = np.frombuffer(batch["rows"], ROW)
        measured = rows["scheduled_ns"] >= self._warmup_ns
        if not self._measuring and measured.any():
            self._forget_warmup()
        rows = rows[measured] if self._measuring else rows
        # One event a request costs more than sending it, so it is fired only if a plugin listens.
        add = self._fire_each if len(self._environment.events.request._handlers) > 1 else self._merge
        for workload in np.flatnonzero(np.bincount(rows["workload"])).tolist():
            add(self._names[workload], rows[rows["workload"] == workload], batch["errors"])

    def _forget_warmup(self) -> None:
        stats = self._environment.stats
        history = stats.history
        stats.reset_all()
        stats.history, self._measuring = history, True
        for entry in (stats.total, *(stats.get(name, _METHOD) for name in self._names)):
            entry.start_time = self.origin_s + self._warmup_ns / NS_PER_S

    def _fire_each(self, name: str, rows: NDArray[np.void], errors: list[str]) -> None:
        for latency_ms, error in zip(_latencies_ms(rows).tolist(), rows["error"].tolist(), strict=True):
            self._environment.events.request.fire(
                request_type=_METHOD,
                name=name,
                response_time=latency_ms,
                response_length=0,
                exception=_label(errors[error]) or None,
                context={},
            )

    def _merge(self, name: str, rows: NDArray[np.void], errors: list[str]) -> None:
        stats = self._environment.stats
        latencies_ms = _latencies_ms(rows)
        entry: Any = locust_stats.StatsEntry(stats, name, _METHOD)
        entry.num_requests = len(rows)
        entry.total_response_time = float(latencies_ms.sum())
        entry.min_response_time, entry.max_response_time = (
            float(latencies_ms.min()),
            float(latencies_ms.max()),
        )
        entry.last_request_timestamp = self.origin_s + int(rows["done_ns"].max()) / NS_PER_S
        entry.num_reqs_per_sec = _counts((self.origin_s + rows["done_ns"] / NS_PER_S).astype(np.int64))
        for latency_ms, count in _counts(np.rint(latencies_ms)).items():
            entry.response_times[locust_stats.bucket_response_time(latency_ms)] += count
        stats.get(name, _METHOD).extend(entry)
        stats.total.extend(entry)
        for error in rows["error"][rows["error"] > 0].tolist():
            stats.log_error(_METHOD, name, _label(errors[error]))


def _latencies_ms(rows: NDArray[np.void]) -> NDArray[np.float64]:
    latencies_ms: NDArray[np.float64] = (rows["done_ns"] - rows["scheduled_ns"]) / NS_PER_MS
    return latencies_ms


def _counts(values: NDArray[Any]) -> dict[Any, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _label(text: str) -> str:
    """Locust writes names to its CSV as they are, where a spreadsheet would run `=...` as a formula."""
    return printable(no_formula(text))
