"""Triton behind the seam: its settings are a batch limit and a number of instances."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.units import format_seconds
from migload.gpu.notation import WHOLE_GPU
from migload.load.inputs.lengths import lengths_of
from migload.load.schedules.schedule import stream_seed
from migload.profiles.curves import Curve
from migload.profiles.fit import Observed
from migload.profiles.rows import MAX_BATCH, ProfileRow
from migload.results.folder import Run
from migload.scenario.layout import SliceSpec
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.serving.layout import Slice
from migload.simulation.batcher.config import Batching, batching_of, check_workload
from migload.simulation.batcher.queues import Queue, Queued, Served, serve, serve_chains
from migload.simulation.batcher.times import BatchTimes, with_relief
from migload.simulation.luck import SLOW_END, Doubt
from migload.simulation.seam import Answers, Column, Requests, ServerModel, Setting, Tangle
from migload.telemetry.triton_stats import read_histories


@dataclass(frozen=True, eq=False, kw_only=True)
class BatcherSetting(Setting):
    model: "Batcher"
    batching: Batching
    times: BatchTimes
    in_turns: bool = False
    """Processes that take turns share the slice as unlike models do."""

    def serve(self, requests: Requests, seed: int, timeout_s: float) -> Answers:
        queues = [Queue(self.batching, self.times)]
        return _answers(queues, serve(queues, _queued(requests, self.model.lengths), seed, (), timeout_s))

    def slowed(self, factor: float) -> Self:
        return replace(self, times=self.times.slowed(factor))

    def between_stalls(self) -> Self:
        return replace(self, times=self.times.between_stalls()) if self.doubt.stall_s else self

    def ceiling_rps(self, rates: Sequence[float]) -> float:
        sizes, shares = [workload.batch for workload in self.model.workloads], np.divide(rates, sum(rates))
        size = float(shares @ sizes) if len(set(sizes)) > 1 else sizes[0]
        count = self.batching.max_batch // size if size == max(sizes) else self.batching.max_batch / size
        count = count if self.batching.dynamic else 1
        took_s = shares @ self.model.odds @ self.times.mean_s[:, round(count * size)]
        return float(self.batching.instances * count / (took_s + count * self.times.request_s))

    @property
    def unloaded_s(self) -> float:
        times, batching = self.times, self.batching
        alone_s = times.mean_s - (batching.instances - 1) * times.relief_s
        return float(alone_s[:, 1].max() + times.request_s + times.transit_s + batching.delay_s)

    @property
    def loaded_s(self) -> float:
        """A full batch of single requests with the longest inputs."""
        return float(self.times.mean_s[:, -1].max() + self.batching.max_batch * self.times.request_s)

    @property
    def work_s(self) -> float:
        return self.unloaded_s / self.batching.instances


class Batcher(ServerModel):
    shares = follows = True

    @staticmethod
    def takes(scenario: Scenario, workload: Workload) -> bool:
        if workload.api or workload.model in scenario.own_servers:
            return False
        check_workload(workload)
        return True

    @cached_property
    def pools(self) -> dict[str, NDArray[np.int64]]:
        """By workload: the lengths that its requests have with equal odds, or 0 where nothing tells."""
        return {w.name: np.array([length or 0 for length in lengths_of(w)]) for w in self.workloads}

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """A request's shape is an index of these."""
        return np.unique(np.concatenate(list(self.pools.values())))

    @cached_property
    def odds(self) -> NDArray[np.float64]:
        """Of each shape, by workload."""
        shapes = (np.searchsorted(self.lengths, own) for own in self.pools.values())
        return np.array([np.bincount(own, minlength=len(self.lengths)) / len(own) for own in shapes])

    def asks(self, workload: Workload, numbers: NDArray[Any], seed: int) -> Mapping[str, Column]:
        """A live run goes round its payloads, which it has put in a random order."""
        if len(pool := self.pools[workload.name]) == 1:
            return {"size": workload.batch, "length": int(pool[0])}
        random = np.random.default_rng(stream_seed(seed, workload.name, "payloads"))
        return {"size": workload.batch, "length": random.permutation(pool)[numbers % len(pool)]}

    def setting(self, where: Slice, *, emulated: bool) -> Setting:
        in_turns = where.sharing == "time-slicing" and not emulated
        # Servers that run at the same time count their instances together.
        servers = 1 if in_turns else where.spec.servers
        batching_up_to = partial(batching_of, self.scenario, self.site.model, where.spec, emulated=emulated)
        # The batch limit defaults to the profile's largest batch, which depends on the instances.
        instances = batching_up_to(1).instances * servers
        curves = self._curves(instances)
        batching = batching_up_to(min(curve.largest_batch for curve in curves))
        if batching.ordered and batching.instances > 1:
            raise BadInput(
                f"'{self.site.model}' has 'preserve_ordering' and several instances, which the simulator has "
                "no model of. Give its slices `instances: 1`, or take that out of its configuration."
            )
        for workload in (workload for workload in self.workloads if workload.batch > batching.max_batch):
            raise BadInput(
                f"'{workload.name}' sends {workload.batch} samples a request, and a server takes at most "
                f"{batching.max_batch}. Raise 'max_batch'."
            )
        times, doubt = BatchTimes.of(curves, batching.max_batch), Doubt.of(_rows(curves))
        if emulated:
            # An emulated model holds its batches for the profile's time, whatever the drift.
            times, doubt = replace(times, drift=0.0), Doubt()
        elif servers == 1:
            times = with_relief(times, self.profile, curves, self._asked, instances)
        return replace(self._setting(batching, times, doubt, curves), in_turns=in_turns)

    def settings(self, within_s: float, max_instances: int | None, *, margin: bool) -> Iterator[Setting]:
        """Every profiled one, with the fewest instances and the largest batch first."""
        base, request = self._own_batching(), max(workload.batch for workload in self.workloads)
        most, found = 1 if base.ordered else max_instances, []
        for instances in (n for n in self.profile.instance_counts(self.site) if not most or n <= most):
            curves = self._curves(instances)
            top = min(base.max_batch, *(curve.largest_batch for curve in curves))
            times = with_relief(BatchTimes.of(curves, top), self.profile, curves, self._asked, instances)
            doubt = Doubt.of(_rows(curves), assume=margin)
            limits = {top, *(size for size in curves[0].batches if size < top)}
            for limit in sorted((size for size in limits if size >= request), reverse=True):
                preferred = tuple(size for size in base.preferred if size <= limit)
                batching = replace(base, max_batch=limit, instances=instances, preferred=preferred)
                found.append(self._setting(batching, times.take(slice(None), limit), doubt, curves))
        smallest = min((setting.batching.max_batch for setting in found), default=0)
        for setting in found:
            # A rare long input never fills a batch, so the shortest decides whether a limit is worth a try.
            full_s = setting.loaded_s - np.ptp(setting.times.mean_s[:, -1])
            if setting.batching.max_batch == smallest or full_s * setting.doubt.factor(SLOW_END) <= within_s:
                yield setting

    def slowdown(self, run: Run, endpoints: Sequence[str], keys: Mapping[str, Any]) -> tuple[float, float]:
        """By Triton's statistics of its batches."""
        histories = read_histories(run.folder, run.manifest.clock_origin_ns, by_size=True)
        curves = self._curves(keys["instances"])
        odds = np.average(self.odds, 0, [len(own) for own in self.pools.values()])
        spent_s = expected_s = 0.0
        for own in (histories[name] for name in endpoints if self.site.model in histories.get(name, ())):
            seen = Observed.of(None, own[self.site.model], run.summary.window_s)
            each_s = odds @ [curve.seconds("latency_ms", list(seen.counts)) for curve in curves]
            expected_s += float(each_s @ [counts.sum() for counts in seen.counts.values()])
            spent_s += float(np.sum(list(seen.busy_ms.values()))) / 1000
        return spent_s, expected_s

    @staticmethod
    def serve_together(tangle: Tangle, seed: int, timeout_s: float) -> Answers:
        settings = [s.setting for s in tangle.servers if isinstance(s.setting, BatcherSetting)]
        lengths = np.unique(np.concatenate([setting.model.lengths for setting in settings]))
        queues = []
        for server, setting in zip(tangle.servers, settings, strict=True):
            # A length that a server is never sent may have any row.
            shapes = np.searchsorted(setting.model.lengths[:-1], lengths)
            times = setting.times.take(shapes, setting.batching.max_batch)
            name = f"{setting.model.site.model} {server.endpoint * setting.in_turns}"
            queues.append(Queue(setting.batching, times, server.slice, name, server.weight, server.endpoint))
        requests = _queued(tangle.requests, lengths)._replace(queue=tangle.routes)
        if tangle.calls:
            served = serve_chains(queues, requests, tangle.calls, seed, tangle.choices, timeout_s)
        else:
            served = serve(queues, requests, seed, tangle.choices, timeout_s)
        tangle.routes[:] = served.queue
        return _answers(queues, served)

    @property
    def _asked(self) -> list[int | None]:
        return [length or None for length in self.lengths.tolist()]

    def _curves(self, instances: int) -> list[Curve]:
        return [self.profile.curve(self.site, instances, length) for length in self._asked]

    def _own_batching(self) -> Batching:
        """A plan sets the batch limit, the instances and the delay. The rest is the model's own."""
        own = self.scenario.exported.get(self.site.model)
        keys = {"queue_delay": (own and own.queue_delay) or 0.0, "instances": 1}
        spec = SliceSpec(slice=WHOLE_GPU).model_copy(update=keys)
        batching = batching_of(self.scenario, self.site.model, spec, MAX_BATCH)
        return replace(batching, max_batch=(own and own.max_batch) or MAX_BATCH)

    def _setting(
        self, batching: Batching, times: BatchTimes, doubt: Doubt, curves: list[Curve]
    ) -> BatcherSetting:
        rows, limit, delay = _rows(curves), batching.max_batch, format_seconds(batching.delay_s)
        metered = (row for row in rows if row.power_w and row.idle_w)
        return BatcherSetting(
            model=self,
            rows=rows,
            doubt=doubt,
            keys={"max_batch": limit, "instances": batching.instances, "queue_delay": delay},
            warnings=_row_warnings(rows) + [text for curve in curves for text in curve.warnings_up_to(limit)],
            power=min(metered, key=lambda row: abs(row.batch - limit), default=None),
            gains_from_padding=batching.dynamic and limit > 1,
            batching=batching,
            times=times,
        )


KIND = Batcher


def _rows(curves: Sequence[Curve]) -> list[ProfileRow]:
    return [row for curve in curves for row in curve.rows]


def _queued(requests: Requests, lengths: NDArray[np.int64]) -> Queued:
    shapes = np.searchsorted(lengths, requests.asks["length"]) if len(lengths) > 1 else 0
    return Queued(requests.at_s, requests.asks["size"], shapes if np.ndim(shapes) else int(shapes))


def _answers(queues: Sequence[Queue], served: Served) -> Answers:
    return Answers(
        served.done_s, [s / q.batching.instances for s, q in zip(served.busy_s, queues, strict=True)]
    )


def _row_warnings(rows: Sequence[ProfileRow]) -> list[str]:
    warnings = []
    if any(row.sharing == "mps" and row.instances > 1 for row in rows):
        warnings.append(
            "The profile counted processes under MPS. Here that count stands for instances of the model in "
            "one Triton server, which may share a slice differently: confirm with a live run."
        )
    if any(row.batch_overhead_ms is None and row.origin != "made-up" for row in rows):
        warnings.append(
            "The profile has no server overhead for some rows, so real latencies will be higher. "
            "`migload profile run` measures it."
        )
    return warnings
