"""A model's own server that takes tensors, behind the seam. Its one setting is the one that was profiled."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, Self

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.common.units import NS_PER_S
from migload.models.fingerprint import require_one_request
from migload.results.folder import Run
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.serving.layout import Slice
from migload.simulation.batcher.config import check_workload
from migload.simulation.blackbox.queue import serve_by_load
from migload.simulation.luck import Doubt
from migload.simulation.seam import Answers, Requests, ServerModel, Setting

_LIMITED = 0.75


@dataclass(frozen=True, eq=False, kw_only=True)
class BlackBoxSetting(Setting):
    answers_rps: Floats
    """With 1, 2, 3 and so on in flight."""
    at_once: int
    variation: float
    """The standard deviation of a lone request's time, as a share of its mean."""

    def serve(self, requests: Requests, seed: int, timeout_s: float) -> Answers:
        """Nothing says that the server drops a request whose client has gone, so it is taken to go on."""
        sigma = math.sqrt(math.log1p(self.variation**2))
        work = np.random.default_rng(seed).lognormal(-(sigma**2) / 2, sigma, len(requests.at_s))
        done_s, busy_s = serve_by_load(requests.at_s, work, self.answers_rps, self.at_once)
        return Answers(done_s, [busy_s])

    def slowed(self, factor: float) -> Self:
        return replace(self, answers_rps=self.answers_rps / factor)

    def ceiling_rps(self, rates: Sequence[float]) -> float:
        """Beyond the speed of a long queue, any queue that grows long stays so."""
        return float(self.answers_rps[-1])

    @property
    def unloaded_s(self) -> float:
        return float(1 / self.answers_rps[0])

    @property
    def loaded_s(self) -> float:
        return float(self.at_once / self.answers_rps[self.at_once - 1])


class BlackBox(ServerModel):
    @staticmethod
    def takes(scenario: Scenario, workload: Workload) -> bool:
        if workload.api or workload.model not in scenario.own_servers:
            return False
        check_workload(workload)
        require_one_request(scenario, workload.model)
        return True

    def setting(self, where: Slice, *, emulated: bool) -> Setting:
        own = self.scenario.own_servers[self.site.model].max_batch
        if own and where.spec.max_batch not in (None, own):
            raise BadInput(
                f"'{self.site.model}' is profiled with its own 'max_batch' of {own}, and not with "
                f"{where.spec.max_batch}. Remove that from the slice, or give it to the model and profile "
                "again."
            )
        return self._setting(margin=True)

    def settings(self, within_s: float, max_instances: int | None, *, margin: bool) -> Iterator[Setting]:
        yield self._setting(margin=margin)

    def slowdown(self, run: Run, endpoints: Sequence[str], keys: Mapping[str, Any]) -> tuple[float, float]:
        """The work that the profile's speeds would do while requests were open, and the work done."""
        setting, records, names = self._setting(margin=False), run.records(), list(run.summary.endpoints)
        speeds, possible, answered = np.append(0, setting.answers_rps), 0.0, 0
        for name in endpoints:
            own = records.take(records.ok & (records.endpoint == names.index(name)))
            order = np.argsort(edges_ns := np.append(own.sent_ns, own.done_ns), kind="stable")
            in_flight = np.cumsum(np.where(order < len(own), 1, -1))[:-1]
            possible += float(speeds.take(in_flight, mode="clip") @ np.diff(edges_ns[order])) / NS_PER_S
            answered += len(own)
        return possible * setting.unloaded_s, answered * setting.unloaded_s

    def _setting(self, *, margin: bool) -> BlackBoxSetting:
        rows = [row for row in self.profile.rows_of(self.site) if row.at_once and row.latency_ms]
        if not rows or rows[0].batch > 1:
            raise BadInput(
                f"{self.profile.name} does not show {self.site} on its own server, with one request in "
                "flight and more. Measure that with `migload profile run`."
            )
        counts, means_s = np.array([(row.batch, (row.latency_ms or 0) / 1000) for row in rows]).T
        every = np.arange(1, counts[-1] + 1)
        # A burst tells the server's limit only if it is larger than that.
        limited = [row.at_once for row in rows if row.at_once and row.at_once < _LIMITED * row.batch]
        metered = (row for row in rows if row.power_w and row.idle_w)
        return BlackBoxSetting(
            model=self,
            rows=rows,
            doubt=Doubt.of(rows, assume=margin),
            power=max(metered, key=lambda row: row.batch, default=None),
            answers_rps=every / np.interp(every, counts, means_s),
            at_once=round(median(limited or [rows[-1].batch])),
            variation=(rows[0].latency_std_ms or 0) / 1000 / means_s[0],
        )


KIND = BlackBox
