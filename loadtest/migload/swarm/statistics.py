"""Feeds records to Locust's own statistics, for its table, charts, CSV and HTML."""

import time
from collections import defaultdict
from typing import Any

from migload.common.text import no_formula, printable
from migload.common.units import NS_PER_MS, NS_PER_S
from migload.load.messages import Prepare, RecordBatch
from migload.load.outcomes import NEVER, some_columns
from migload.swarm.patches import has_request_listeners, log_requests, restart_statistics

# NumPy would add a third to the memory of each Locust process.
_READ = some_columns("workload", "error", "scheduled_ns", "done_ns", "chain_ns")
Rows = list[tuple[int, int, int, int, int]]


class StatisticsFeed:
    """The tables are emptied after the warm-up, so that they match the summary. The charts keep it."""

    def __init__(self, environment: Any, order: Prepare) -> None:
        self._environment = environment
        self._labels = [(method, _label(name)) for method, name in order.labels]
        self._warmup_s = order.warmup_s
        self._measuring = False
        self.origin_s = time.time()

    def prolong(self, warmup_s: float) -> None:
        self._warmup_s, self._measuring = warmup_s, False

    def add(self, batch: RecordBatch) -> None:
        rows = list(_READ.iter_unpack(batch.rows))
        # A step of a chain belongs to the window of its first.
        from_ns = round(self._warmup_s * NS_PER_S)
        measured = [row for row in rows if (row[2] if row[4] == NEVER else row[4]) >= from_ns]
        if measured and not self._measuring:
            self._measuring = True
            restart_statistics(self._environment.stats, self._labels, self.origin_s + self._warmup_s)
        by_workload = defaultdict(list)
        for row in measured if self._measuring else rows:
            by_workload[row[0]].append(row)
        # One event a request costs more than sending it, so it is fired only if a plugin listens.
        add = self._fire_each if has_request_listeners(self._environment) else self._merge
        for workload, own in by_workload.items():
            method, name = self._labels[workload]
            add(method, name, own, batch.errors)

    def _fire_each(self, method: str, name: str, rows: Rows, errors: list[str]) -> None:
        for latency_ms, (_, error, *_) in zip(_latencies_ms(rows), rows, strict=True):
            self._environment.events.request.fire(
                request_type=method,
                name=name,
                response_time=latency_ms,
                response_length=0,
                exception=_label(errors[error]) or None,
                context={},
            )

    def _merge(self, method: str, name: str, rows: Rows, errors: list[str]) -> None:
        stats, origin_s = self._environment.stats, self.origin_s
        done_s = [origin_s + done_ns / NS_PER_S for _, _, _, done_ns, _ in rows]
        log_requests(stats, method, name, _latencies_ms(rows), done_s)
        for error in [error for _, error, _, _, _ in rows if error]:
            stats.log_error(method, name, _label(errors[error]))


def _latencies_ms(rows: Rows) -> list[float]:
    return [(done_ns - scheduled_ns) / NS_PER_MS for _, _, scheduled_ns, done_ns, _ in rows]


def _label(text: str) -> str:
    """Locust writes names to its CSV as they are, where a spreadsheet would run `=...` as a formula."""
    return printable(no_formula(text))
