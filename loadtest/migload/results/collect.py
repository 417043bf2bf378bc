"""The collector: records, Triton's counters and power samples in, summary and timeline out."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from migload.common.units import NS_PER_MS, NS_PER_S
from migload.common.warning_codes import WarningCode
from migload.common.wording import duration
from migload.load.outcomes import NEVER
from migload.results.chains import WorkloadRecords
from migload.results.figures import percentiles
from migload.results.loads import load_warnings
from migload.results.manifest import Manifest
from migload.results.other_load import hits_in_metrics, long_prompt_warnings, other_loads
from migload.results.outages import outages, silence_warnings
from migload.results.power import collect_power
from migload.results.records import Records
from migload.results.replicas import MIXED_COUNTERS, are_mixed
from migload.results.series import (
    bound_series,
    distribution,
    gauge_series,
    series,
    step_edges,
    token_series,
    triton_series,
)
from migload.results.sessions import doubt_mix, sessions_result
from migload.results.summary import EndpointResult, Generator, ModelStats, Summary
from migload.results.timeline import Timeline
from migload.results.tokens import add_tokens, of_several_servers, rise, server_load, token_warnings
from migload.results.verdict import how_sure, worst
from migload.results.workloads import doubt_start, figures_of, workload_result, workload_warnings
from migload.scenario.chains import steps_to, with_load
from migload.scenario.files import stored_scenario
from migload.scenario.protocols import PROTOCOLS
from migload.scenario.slo import END_TO_END_TTFT
from migload.scenario.workload import Workload
from migload.telemetry.server_metrics import read_metrics
from migload.telemetry.triton_stats import History, read_histories

_MIXED_METRICS = "The address hides several servers, and the metrics come from one at a time."


def summarise(manifest: Manifest, records: Records, folder: Path | None = None) -> Summary:
    """`records` include the warm-up. `folder` holds the power samples and Triton's counters, if any."""
    return Collector(manifest, records, folder).summary


class Collector:
    def __init__(self, manifest: Manifest, records: Records, folder: Path | None = None) -> None:
        self._manifest = manifest
        self._records = records
        self._scenario = stored_scenario(manifest.scenario)
        self._workloads = self._scenario.workloads
        histories = read_histories(folder, manifest.clock_origin_ns)
        self._histories = {name: _with_members_queues(models) for name, models in histories.items()}
        self._metrics = read_metrics(folder, manifest.clock_origin_ns)
        self._prompts = {name: inputs.prompts for name, inputs in manifest.inputs.items() if inputs.prompts}
        self._start_s = manifest.warmup_s
        self._duration_s = _measured_s(manifest, records)
        self._end_s = self._start_s + self._duration_s
        self._step_s, self._edges_s = step_edges(self._end_s if len(records) else 0)
        self._good = np.zeros(len(records), bool)
        self._watts: dict[str, list[float | None]] = {}
        self._starved = False
        measured = records.between(self._start_s, self._end_s)
        lag = percentiles((measured.sent_ns - measured.scheduled_ns)[measured.sent_ns != NEVER])
        self.summary = Summary(
            verdict="none",
            conclusive=False,
            complete=manifest.complete,
            interrupted=manifest.interrupted,
            origin=manifest.origin,
            layout=manifest.layout,
            started_at=manifest.started_at,
            warmup_s=self._start_s,
            duration_s=self._duration_s,
            warnings=list(manifest.warnings),
            warning_codes=list(manifest.warning_codes),
            workloads={},
            endpoints={info.name: EndpointResult(**dict(info)) for info in manifest.endpoints},
            generator=Generator(send_lag_ms=lag, workers=manifest.workers, transport=manifest.transport),
        )
        self._set_aside_replicas()
        self._add_triton()
        for index, workload in enumerate(self._workloads):
            self._add_workload(index, workload)
        self._add_good_chains()
        self._add_metrics()
        self._add_power(folder)
        if manifest.events:
            self._add_outages()
        self.summary.warnings += silence_warnings(manifest, records)
        self.summary.warnings += load_warnings(manifest, self._workloads, records, self._start_s, self._end_s)
        self._add_verdict()

    def timeline(self) -> Timeline:
        records, edges_s = self._records, self._edges_s
        timeline = Timeline(
            step_s=self._step_s, time_s=edges_s[:-1].tolist(), workloads={}, power_w=self._watts
        )
        bounded = [bool(workload.headline) for workload in self._workloads]
        for index, workload in enumerate(self._workloads):
            own, chains = played = WorkloadRecords.of(records, self._workloads, index)
            steps = series(own, self._good[records.workload == index], edges_s, has_bound=bounded[index])
            timeline.workloads[workload.name] = steps
            if workload.after:
                whole = bool(workload.slo and workload.slo.end_to_end)
                good = played.good_chains(workload.slo)
                timeline.chains[workload.name] = series(chains, good, edges_s, has_bound=whole)
                if workload.streams_tokens:
                    timeline.chains_ttft[workload.name] = series(
                        chains, good, edges_s, has_bound=whole, metric=END_TO_END_TTFT
                    )
                if whole:
                    steps.attainment = timeline.chains[workload.name].attainment
            timeline.distributions[workload.name] = distribution(own.between(self._start_s, self._end_s))
            timeline.bounded_ms[workload.name] = {
                bound.name: bound_series(played.under(bound), bound, edges_s) for bound in workload.bounds
            }
            if workload.streams_tokens:
                timeline.tokens[workload.name] = token_series(own, edges_s)
            del own, chains, played
        for index, name in enumerate(self.summary.endpoints):
            rows = records.endpoint == index
            timeline.endpoints[name] = series(
                records.take(rows), self._good[rows], edges_s, has_bound=any(bounded)
            )
        for name, models in self._histories.items():
            timeline.triton[name] = {
                model: triton_series(history, edges_s) for model, history in models.items()
            }
        timeline.metrics = {name: gauge_series(own, edges_s) for name, own in self._metrics.items()}
        return timeline

    def _add_workload(self, index: int, workload: Workload) -> None:
        played = WorkloadRecords.of(self._records, self._workloads, index)
        self._good[self._records.workload == index] = played.good(workload.slo)
        measured = played.between(self._start_s, self._end_s)
        stats, mixed = [], False
        for place, endpoint in enumerate(self.summary.endpoints.values()):
            # The records have the last word: some stored runs sent by model, whatever a server's list said.
            if endpoint.takes(workload) or np.any(played.own.endpoint == place):
                served = measured.at_server(place)
                endpoint.workloads[workload.name] = figures_of(workload, served, self._duration_s)
                stats += [endpoint.triton[workload.model]] if workload.model in endpoint.triton else []
                mixed |= bool(endpoint.triton_absent)
                del served
        judgement = measured.judge(workload.slo, self._duration_s, self._manifest.looks)
        stats = [] if mixed else stats
        steps = steps_to(self._workloads, workload)
        result = workload_result(steps, measured, judgement, self._manifest, self._duration_s, stats)
        doubt_start(result, played, workload.slo, self._start_s, self._end_s)
        self._starved |= judgement.starved
        self.summary.workloads[workload.name] = result
        self.summary.warnings += workload_warnings(with_load(steps, workload), measured.own, result)
        if workload.api:
            add_tokens(result, played.own, self._start_s, self._end_s)
            self.summary.warnings += token_warnings(workload, measured.own, result)
        if workload.turns:
            result.sessions = sessions_result(workload, measured.own, self._duration_s)
            self.summary.warnings += doubt_mix(result, workload, measured.own, self._start_s)
        if prompts := self._prompts.get(workload.name):
            self.summary.warnings += long_prompt_warnings(workload, measured.own)
            for other in other_loads(workload, measured.own, prompts):
                other.spoil(result)

    def _add_good_chains(self) -> None:
        records, results = self._records, list(self.summary.workloads.values())
        names = list(self.summary.workloads)
        firsts = np.array([names.index(r.chain.steps[0]) if r.chain else at for at, r in enumerate(results)])
        start_ns, end_ns = (round(edge_s * NS_PER_S) for edge_s in self.summary.window_s)
        for first in np.flatnonzero(np.bincount(firsts) > 1):
            rows = (firsts == first)[records.workload] & (records.started_ns >= start_ns)
            rows &= records.started_ns < end_ns
            if records.chain_id is not None and (ids := records.chain_id[rows]).min(initial=0) != NEVER:
                good = results[first].scheduled - len(np.unique(ids[~self._good[rows]]))
                for at in np.flatnonzero(firsts == first):
                    results[at].good_chains = good

    def _add_outages(self) -> None:
        """Recovery goes by the tails, since half of the requests may be over a median's bound at any time."""
        records, calm, targets = self._records, self._records.ok.copy(), []
        for index, workload in enumerate(self._workloads):
            tails = workload.slo.each_metric if workload.slo else []
            played = WorkloadRecords.of(records, self._workloads, index)
            calm[records.workload == index] = played.good(workload.slo and workload.slo.only(tails))
            targets += [bound.target for bound in tails]
        target = min(targets, default=0.99)
        self.summary.outages = outages(self._manifest.events, records, calm, target, self._end_s)

    def _add_metrics(self) -> None:
        for name, endpoint in self.summary.endpoints.items():
            if (readings := self._metrics.get(name)) and of_several_servers(readings):
                del self._metrics[name]
                endpoint.metrics_absent = _MIXED_METRICS
            elif readings:
                endpoint.metrics = server_load(readings, self._start_s, self._end_s)
                self._check_cache(endpoint, rise(readings, "cache_queries", self._start_s) or 0)
            else:
                endpoint.metrics_absent = PROTOCOLS[endpoint.protocol].no_metrics

    def _check_cache(self, endpoint: EndpointResult, queries: float) -> None:
        results = self.summary.workloads
        if not any(w.verbatim for w in self._workloads if w.name in endpoint.workloads):
            for name, other in hits_in_metrics(endpoint, queries, results, self._prompts).items():
                other.spoil(results[name])

    def _set_aside_replicas(self) -> None:
        for place, (name, endpoint) in enumerate(self.summary.endpoints.items()):
            histories = {} if endpoint.launcher else self._histories.get(name, {})
            if any(are_mixed(history, self._sent_to(place, model)) for model, history in histories.items()):
                del self._histories[name]
                endpoint.foreign_requests, endpoint.triton_absent = None, MIXED_COUNTERS

    def _sent_to(self, place: int, model: str) -> Records:
        records = self._records
        ours = np.array([workload.model == model for workload in self._workloads])[records.workload]
        return records.take(ours & (records.endpoint == place) & (records.sent_ns != NEVER))

    def _add_triton(self) -> None:
        # The requests that end open sequences leave no record.
        live = self._manifest.workers * sum(w.sequences.live if w.sequences else 1 for w in self._workloads)
        for place, (name, endpoint) in enumerate(self.summary.endpoints.items()):
            if endpoint.product and name not in self._histories and not endpoint.triton_absent:
                endpoint.foreign_requests = None
                endpoint.triton_absent = (
                    f"It is {endpoint.product}, which lacks Triton's statistics. So its batch sizes, its "
                    "queue and compute times, and other clients' requests are not known."
                )
            for model, history in self._histories.get(name, {}).items():
                # To the last sample, so that the requests which were still in flight at the end count.
                endpoint.triton[model] = _model_stats(history, self._start_s)
                sent = len(self._sent_to(place, model))
                extra = int(history.counters["succeeded"][-1] + history.counters["failed"][-1] - sent)
                if self._manifest.complete and not history.member and extra > max(5 + live, sent / 100):
                    endpoint.foreign_requests = (endpoint.foreign_requests or 0) + extra
            if endpoint.foreign_requests:
                self.summary.warnings.append(
                    f"{name} counted {endpoint.foreign_requests:,} more requests than we sent, so other "
                    "clients share it. Its figures include their load. Test an idle server."
                )

    def _add_power(self, folder: Path | None) -> None:
        summary = self.summary
        busy_s = {name: sum(s.busy_s for s in end.triton.values()) for name, end in summary.endpoints.items()}
        power = collect_power(
            folder, self._manifest, self._start_s, self._end_s, summary.good, busy_s, self._edges_s
        )
        summary.power, summary.power_absent, self._watts = power.power, power.absent, power.watts
        summary.warn(power.warnings)
        rates = [r.output_tokens_per_s for r in summary.workloads.values() if r.ttft_ms and r.ok]
        tokens = 0.0 if None in rates else sum(filter(None, rates)) * self._duration_s
        if summary.power and tokens and WarningCode.SHARED_GPU not in summary.warning_codes:
            summary.power.j_per_output_token = summary.power.energy_j / tokens

    def _add_verdict(self) -> None:
        summary, manifest = self.summary, self._manifest
        results = summary.workloads
        self._excuse_background()
        faults = list(manifest.faults)
        if manifest.scheduled not in (None, len(self._records)):
            faults.append(
                f"{manifest.scheduled:,} requests were scheduled, but {len(self._records):,} recorded."
            )
        summary.verdict = worst(result.verdict for result in results.values())
        summary.reasons = faults + [
            f"{name}: {reason}" for name, r in results.items() for reason in r.reasons
        ]
        if not manifest.complete:
            summary.reasons = summary.reasons if len(self._records) or faults else []
            summary.reasons.append(
                f"The run ended early, after {duration(self._duration_s)} of measured time."
            )
        if faults or self._starved:
            summary.verdict = "invalid"
            for result in results.values():
                result.conclusive = False
                result.verdict = "none" if result.verdict == "none" else "invalid"
        deciding = [
            (r.conclusive, r.more_s or math.inf) for r in results.values() if r.verdict == summary.verdict
        ]
        if deciding:
            summary.conclusive, wait_s = how_sure(summary.verdict, deciding)
            summary.more_s = None if wait_s == math.inf or summary.verdict == "invalid" else wait_s

    def _excuse_background(self) -> None:
        """A workload with no SLO has no verdict to lose, so its failure takes none from the others."""
        results = self.summary.workloads
        failed = [w.name for w in self._workloads if not w.slo and not results[w.name].ok]
        if self._starved or not any(result.ok for result in results.values()):
            return
        for name in failed:
            results[name].verdict, results[name].reasons = "none", []
            fate = "succeeded" if results[name].scheduled else "fell in the measured time"
            self.summary.warnings.append(
                f"No request of '{name}' {fate}. It has no SLO, so the other workloads keep their verdicts, "
                "but its load may have been missing from their servers."
            )


def _measured_s(manifest: Manifest, records: Records) -> float:
    """A run that was killed never wrote its end, so its last record stands for that."""
    if manifest.scheduled is not None or manifest.complete:
        return manifest.duration_s or 0.0
    last_s = (int(records.started_ns[-1]) + 1) / NS_PER_S if len(records) else 0.0
    return max(0.0, last_s - manifest.warmup_s)


def _with_members_queues(models: dict[str, History]) -> dict[str, History]:
    """Triton adds its members' compute time to an ensemble's, but not the time in their queues.

    So time in the server that a model's counters leave unexplained is queue time, up to what members waited.
    """
    members = [history for history in models.values() if history.member]

    def corrected(history: History) -> History:
        others = (member for member in members if member is not history)
        waited_ns = sum(np.interp(history.times_s, m.times_s, m.counters["queue_ns"]) for m in others)
        own = history.counters
        unexplained_ns = own["server_ns"] - own["queue_ns"] - own["compute_ns"]
        queue_ns = own["queue_ns"] + np.maximum.accumulate(np.clip(unexplained_ns, 0, waited_ns))
        return replace(history, counters=own | {"queue_ns": queue_ns})

    return {model: corrected(history) for model, history in models.items()} if members else models


def _model_stats(history: History, start_s: float) -> ModelStats:
    rise = {name: float(values[0]) for name, values in history.rise([start_s, math.inf]).items()}
    requests, executions = rise["succeeded"], rise["executions"]

    def mean_ms(counter: str) -> float | None:
        return rise[counter] / requests / NS_PER_MS if requests >= 0.5 else None

    return ModelStats(
        requests=round(requests),
        executions=round(executions),
        mean_batch=rise["inferences"] / executions if executions >= 0.5 else None,
        server_ms=mean_ms("server_ns"),
        queue_ms=mean_ms("queue_ns"),
        compute_ms=mean_ms("compute_ns"),
        busy_s=rise["busy_ns"] / NS_PER_S,
    )
