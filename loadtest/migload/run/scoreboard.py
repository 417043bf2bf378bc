"""A run's latest rates, and its verdict so far, by the report's own code, from ended and open requests."""

import itertools
import time
from collections import defaultdict, deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.ma  # NumPy would load it for the first quantile, in the middle of the load.
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S
from migload.load.messages import BoundStatus, RecordBatch, WorkloadStatus
from migload.load.outcomes import NEVER, Status
from migload.results.chains import WorkloadRecords, leading_to
from migload.results.collect import summarise
from migload.results.figures import nearest_rank_ms, percentiles
from migload.results.manifest import Manifest
from migload.results.records import ROW, Mask, Records, Times, joined, narrowed, start_times
from migload.results.verdict import too_late
from migload.run.live import Progress, Rows, open_rows
from migload.run.statuses import bound_status, error_statuses, workload_status
from migload.scenario.chains import steps_to
from migload.scenario.fields import MAX_SECONDS
from migload.scenario.schema import Scenario
from migload.scenario.slo import Bound

# Attainment is counted exactly. Whether the run is valid is judged on all its requests up to this many.
_MOST_JUDGED = 50_000
# That judging takes at most this share of a core, which the engines may need.
_JUDGING_SHARE = 0.05
# While all goes well, only a slow trend can make it invalid. So it waits this long, or half the time so far.
_CALM_S = 5.0

# Reports come four times a second. A rate is over the last second, or up to ten if that holds few requests.
_SPANS = (4, 12, 40)
_ENOUGH = 50


class Scoreboard:
    def __init__(self, scenario: Scenario, manifest: Manifest, progress: Progress) -> None:
        self.reasons: list[str] = []
        """Why the run so far has no verdict."""
        self._workloads, self._manifest, self._progress = scenario.workloads, manifest, progress
        places = {workload.name: index for index, workload in enumerate(self._workloads)}
        chains = [steps_to(self._workloads, workload) for workload in self._workloads]
        self._broken: dict[int, dict[int, int]] = {
            index: {} for index, steps in enumerate(chains) if any(step.after[1:] for step in steps)
        }
        """Where branches lead to a workload: its chains that have failed and may still be open, by id."""
        self._fresh = [np.empty(0, ROW)]
        self._rates = Rates(len(self._workloads))
        self._tallies: dict[tuple[int, Bound | None], NDArray[np.int64]] = defaultdict(
            lambda: np.zeros(3, np.int64)
        )
        """Of the measured requests that have ended: how many, the hits, and whether any had its time."""
        self._ended = np.zeros(len(self._workloads), np.int64)
        self._sample = _Sample([places[steps[0].name] for steps in chains])
        self._invalid: set[str] = set()
        self._next_judging_s = self._calm_until_s = 0.0

    def add(self, batch: RecordBatch, ended: Rows) -> None:
        self._fresh.append(ended)
        self._rates.add(batch, ended)

    def statuses(self) -> list[WorkloadStatus]:
        """Each workload's attainment so far, and its latest rates and times."""
        as_records, fresh, waiting = self._progress.as_records, np.concatenate(self._fresh), self._open()
        self._fresh = [np.empty(0, ROW)]
        latest, all_open = as_records(fresh), as_records(waiting)
        window_s = self._progress.warmup_s, self._progress.now_s + 1
        undone = all_open.between(*window_s)
        self._count(latest.between(*window_s))
        self._sample.add(fresh)
        places = range(len(self._workloads))
        all_played = [WorkloadRecords.of(latest, self._workloads, index) for index in places]
        all_bounds = [self._bounds(index, undone, all_played[index], all_open) for index in places]
        kept = all(bound["standing"] == "met" for bounds in all_bounds for bound in bounds)
        if not (kept and latest.ok.all()) or too_late(latest).any():
            self._calm_until_s = 0
        self._judge(waiting)
        offered_rps, tokens_per_s, statuses = self._rates.offered_rps(), self._rates.tokens_per_s(), []
        for index, workload in enumerate(self._workloads):
            played, bounds = all_played[index], all_bounds[index]
            sent = int(self._ended[index] + np.count_nonzero(undone.workload == index))
            latency = percentiles(played.own.values_ns()[played.own.ok])
            rates = offered_rps[index], tokens_per_s[index] if workload.streams_tokens else None
            invalid = workload.name in self._invalid
            whole = {
                metric: percentiles(self._times(index, Bound(metric, 50, MAX_SECONDS), played, all_open))
                for metric in workload.chain_metrics
            }
            statuses.append(workload_status(workload.name, sent, *rates, latency, bounds, invalid, whole))
        return statuses

    def _open(self) -> Rows:
        """The open requests, as if they were done now."""
        batches = self._progress.latest.values()
        rows = np.concatenate(parts := [open_rows(batch) for batch in batches])
        rows["done_ns"] = np.repeat([batch.at_ns for batch in batches], [len(part) for part in parts])
        return rows

    def _count(self, ended: Records) -> None:
        for index, workload in enumerate(self._workloads):
            played = WorkloadRecords.of(ended, self._workloads, index)
            if index in self._broken:
                played = played._replace(chains=self._unbroken(played.chains, index))
                self._note_broken(played.chains, index)
            self._ended[index] += len(played.own)
            self._tallies[index, None] += (len(judged := played.judged(workload.slo)), judged.ok.sum(), 0)
            for bound in workload.bounds:
                records = played.under(bound)
                hits = records.keeps_to(bound).sum()
                self._tallies[index, bound] += (len(records), hits, records.shows(bound.metric))

    def _unbroken(self, requests: Records, index: int) -> Records:
        """Without those of chains that have been counted, since another of their branches failed."""
        broken = self._broken.get(index)
        return requests.take(~np.isin(np.asarray(requests.chain_id), list(broken))) if broken else requests

    def _note_broken(self, chains: Records, index: int) -> None:
        failed = chains.take(~chains.ok)
        settled_ns = min(batch.settled_ns for batch in self._progress.latest.values())
        known = self._broken[index] | dict(zip(np.asarray(failed.chain_id), failed.started_ns, strict=True))
        self._broken[index] = {chain: began_ns for chain, began_ns in known.items() if began_ns >= settled_ns}

    def _bounds(
        self, index: int, undone: Records, fresh: WorkloadRecords, waiting: Records
    ) -> list[BoundStatus]:
        workload, (counted, ok, _) = self._workloads[index], self._tallies[index, None].tolist()
        bounds = [self._bound(index, bound, undone, fresh, waiting) for bound in workload.bounds]
        return bounds + error_statuses(workload.slo, ok, counted)

    def _bound(
        self, index: int, bound: Bound, undone: Records, fresh: WorkloadRecords, waiting: Records
    ) -> BoundStatus:
        """An open request counts once it is past the bound, or has shown the time that the bound is on."""
        counted, hits, shown = self._tallies[index, bound].tolist()
        undone = self._under(undone, index, bound)
        decided, kept = _decided(undone, bound), undone.keeps_to(bound)
        # If answers came and none had this time, the report has no attainment either.
        unchecked = self._tallies[index, None][1] and not shown
        counted, hits = counted + int(decided.sum()), hits + int((decided & kept).sum())
        attainment = hits / counted if counted and not unchecked else None
        times_ns = np.sort(self._times(index, bound, fresh, waiting))
        observed_ms = nearest_rank_ms(times_ns, [bound.target])[0] if len(times_ns) else None
        return bound_status(bound, attainment, observed_ms, percentiles(times_ns))

    def _times(self, index: int, bound: Bound, fresh: WorkloadRecords, waiting: Records) -> Times:
        waiting = self._under(waiting, index, bound)
        times_ns = waiting.values_ns(bound.metric)[_decided(waiting, bound)]
        ended_ns = fresh.under(bound).observed_ns(bound.metric)
        return times_ns if ended_ns is None else np.concatenate([times_ns, ended_ns])

    def _under(self, waiting: Records, index: int, bound: Bound) -> Records:
        """The open requests that a bound counts. A chain is open at whichever step it has reached."""
        if not bound.facts.of_chain:
            return waiting.take(waiting.workload == index)
        steps = self._unbroken(leading_to(waiting, self._workloads, index), index)
        # The first token of an earlier step is not the one that the user waits for.
        first_ns = np.where(steps.workload == index, np.asarray(steps.first_ns), NEVER)
        return replace(steps, scheduled_ns=steps.started_ns, first_ns=first_ns)

    def _judge(self, waiting: Rows) -> None:
        """Summarise the run so far, with the open requests that have missed, for what makes it invalid."""
        elapsed_s = self._progress.elapsed_s
        if time.monotonic() < self._next_judging_s or elapsed_s <= self._calm_until_s:
            return
        began_s = time.thread_time()
        waiting = waiting[
            np.argsort(start_times(waiting["scheduled_ns"], waiting["chain_ns"]), kind="stable")
        ]
        records, missed = self._progress.as_records(waiting), np.zeros(len(waiting), bool)
        for index, workload in enumerate(self._workloads):
            own = records.take(mine := records.workload == index)
            for bound in workload.bounds:
                under = self._under(own, index, bound)
                missed[mine] |= _decided(under, bound) & ~under.keeps_to(bound)
        self._sample.parts = [joined(self._sample.parts)]
        rows = joined([*self._sample.parts, self._sample.thinned(waiting[missed])])
        so_far = {"complete": True, "duration_s": elapsed_s}
        summary = summarise(self._manifest.model_copy(update=so_far), self._progress.as_records(rows))
        # One whose requests are all still open may yet get a verdict.
        self._invalid = {
            name
            for name, result in summary.workloads.items()
            if result.verdict == "invalid" and (result.chain.started if result.chain else result.scheduled)
        }
        self.reasons = summary.reasons if self._invalid and summary.verdict == "invalid" else []
        self._calm_until_s = 0 if summary.verdict == "invalid" else elapsed_s + min(_CALM_S, elapsed_s / 2)
        self._next_judging_s = time.monotonic() + (time.thread_time() - began_s) / _JUDGING_SHARE


class _Sample:
    """A run's requests, thinned at random to a bounded number. The steps of a chain are thinned alike."""

    def __init__(self, first_steps: list[int]) -> None:
        self.parts = [narrowed(np.empty(0, ROW))]
        self._first_steps = np.array(first_steps)
        self._shares = np.ones(len(first_steps))
        self._random = np.random.default_rng(0).random

    def thinned(self, rows: Rows) -> Rows:
        return narrowed(rows[self._random(len(rows)) < self._shares[rows["workload"]]])

    def add(self, rows: Rows) -> None:
        if len(kept := self.thinned(rows)):
            self.parts.append(kept)
        while sum(map(len, self.parts)) > _MOST_JUDGED:
            rows = joined(self.parts)
            first_steps = self._first_steps[rows["workload"]]
            busiest = np.bincount(first_steps).argmax()
            self._shares[self._first_steps == busiest] /= 2
            self.parts = [rows[(first_steps != busiest) | (self._random(len(rows)) < 0.5)]]


def _decided(waiting: Records, bound: Bound) -> Mask:
    """Which open requests already have the time that a bound is on, or have waited past the bound."""
    metric = bound.facts
    showing: Mask = getattr(waiting, metric.column) != NEVER
    return (showing & (metric.column != "done_ns")) | (~waiting.keeps_to(bound) & metric.from_schedule)


class _Totals(NamedTuple):
    at_s: float
    scheduled: Floats
    texts: Floats


class Rates:
    """By workload: requests as they are sent, and tokens as they arrive."""

    def __init__(self, workloads: int) -> None:
        self._size, none = workloads, np.zeros(workloads)
        self._totals: dict[int, deque[_Totals]] = defaultdict(
            lambda: deque([_Totals(0, none, none)], maxlen=_SPANS[-1] + 1)
        )
        self._ended_texts: dict[int, Floats] = defaultdict(none.copy)
        """These two are by worker."""
        self._counted = np.zeros((3, workloads))
        """The tokens and the events of the answers that have a count, and the answers that have none."""

    def add(self, batch: RecordBatch, ended: Rows) -> None:
        streams = ended[ended["texts"] > 0]
        counted = streams["output_tokens"] != NEVER
        tokens, texts = streams["output_tokens"], streams["texts"]
        columns = texts, tokens * counted, texts * counted, ~counted & (streams["status"] == Status.OK)
        sums = [np.bincount(streams["workload"], column, self._size) for column in columns]
        self._ended_texts[batch.worker] += sums[0]
        self._counted += sums[1:]
        all_texts = self._ended_texts[batch.worker] + (batch.open_texts or 0)
        scheduled = np.zeros(self._size) + (batch.scheduled or 0)
        self._totals[batch.worker].append(_Totals(batch.at_ns / NS_PER_S, scheduled, all_texts))

    def offered_rps(self) -> list[float]:
        rates = self._over(_SPANS[0], "scheduled")
        for shorter, longer in itertools.pairwise(_SPANS):
            rates = np.where(rates * shorter / _SPANS[0] < _ENOUGH, self._over(longer, "scheduled"), rates)
        return list(map(float, rates))

    def tokens_per_s(self) -> list[float | None]:
        """An event is taken to be as large as those of the answers so far. None if they had no count."""
        return [
            float(rate * tokens / texts) if texts else None if uncounted else float(rate)
            for rate, tokens, texts, uncounted in zip(
                self._over(_SPANS[0], "texts"), *self._counted, strict=True
            )
        ]

    def _over(self, reports: int, name: str) -> Floats:
        rates = np.zeros(self._size)
        for totals in self._totals.values():
            first, last = totals[max(0, len(totals) - 1 - reports)], totals[-1]
            if last.at_s > first.at_s:
                rates += (getattr(last, name) - getattr(first, name)) / (last.at_s - first.at_s)
        return rates
