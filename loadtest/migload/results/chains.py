"""One workload's records, beside those of the chains that end in it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from migload.load.outcomes import NEVER
from migload.load.schedules.shares import taken
from migload.results.figures import percentiles
from migload.results.records import Mask, Records
from migload.results.summary import Percentiles
from migload.results.verdict import Judgement, how_sure, judge, worst
from migload.scenario.chains import steps_to
from migload.scenario.slo import Bound, Slo
from migload.scenario.workload import Workload


class WorkloadRecords(NamedTuple):
    own: Records
    chains: Records
    """One for each chain that it takes: its last request, as if that had been scheduled at the chain's start.

    A chain that broke has a request that failed. For a workload that follows none, these are its `own`.
    """

    @classmethod
    def of(cls, records: Records, workloads: Sequence[Workload], index: int) -> "WorkloadRecords":
        own = records.take(mine := records.workload == index)
        if not workloads[index].after:
            return cls(own, own)
        last = leading_to(records.take(mine | ~records.ok), workloads, index)
        before_ns = last.scheduled_ns - last.started_ns
        inherited_ns = 0 if last.chain_late_ns is None else np.maximum(last.chain_late_ns, 0)
        unsent = (last.sent_ns == NEVER) | (last.done_ns <= last.sent_ns)
        chains = replace(
            last,
            scheduled_ns=last.started_ns,
            sent_ns=np.where(unsent, last.sent_ns, last.sent_ns - before_ns),
            late_ns=last.late_ns + inherited_ns,
        )
        return cls(own, chains)

    def between(self, start_s: float, end_s: float) -> "WorkloadRecords":
        own = self.own.between(start_s, end_s)
        return WorkloadRecords(own, own if self.chains is self.own else self.chains.between(start_s, end_s))

    def at_server(self, place: int) -> "WorkloadRecords":
        there = self.own.endpoint == place
        own = self.own.take(there)
        return WorkloadRecords(own, own if self.chains is self.own else self._reached().take(there))

    def good(self, slo: Slo | None) -> Mask:
        """Which of its `own` requests count towards goodput. An end-to-end bound is on their chains."""
        if not slo or not slo.end_to_end:
            return self.own.good(slo)
        return self.own.good(slo.only(slo.of_step)) & self._reached().good(slo.only(slo.end_to_end))

    def good_chains(self, slo: Slo | None) -> Mask:
        """Which of its `chains` ended in a good request."""
        good = np.zeros(len(self.chains), bool)
        good[self._reaching()] = self.good(slo)
        return good

    def _reaching(self) -> Mask:
        return np.isin(self.chains.workload, self.own.workload[:1])

    def _reached(self) -> Records:
        """The chain of each of its `own` requests."""
        return self.chains.take(self._reaching())

    def end_to_end(self, workload: Workload) -> dict[str, Percentiles]:
        """By the name of their field, the times of its chains that succeeded."""
        chains = self.chains
        metrics = workload.chain_metrics if chains.ok.any() else ()
        return {f"{metric}_ms": percentiles(chains.values_ns(metric)[chains.ok]) for metric in metrics}

    def under(self, bound: Bound | None) -> Records:
        """The records of which a bound counts the share."""
        return self.chains if bound and bound.facts.of_chain else self.own

    def within(self, bound: Bound) -> Mask:
        return self.under(bound).within(bound)

    def judged(self, slo: Slo | None) -> Records:
        """The records of which attainment and `max_errors` count the share."""
        return self.chains if slo and slo.end_to_end else self.own

    def judge(self, slo: Slo | None, duration_s: float, looks: int = 1) -> Judgement:
        if not slo or not slo.end_to_end:
            if len(self.chains) and not len(self.own):
                reason = "It sent nothing, since every chain failed at an earlier step. See the errors."
                return Judgement("invalid", reasons=[reason])
            return judge(self.own, slo, duration_s, looks)
        whole = judge(self.chains, slo.only(slo.end_to_end), duration_s, looks)
        if not len(self.own):
            return whole
        # The chains' failures include this step's, so they are judged once.
        rest = slo.model_copy(update={"bounds": slo.of_step, "max_errors": 1.0})
        return _together(judge(self.own, rest, duration_s, looks), whole)


def leading_to(records: Records, workloads: Sequence[Workload], index: int) -> Records:
    """The requests of the chains that a workload takes. Of a chain's branches, one stands for all."""
    steps = steps_to(workloads, workloads[index])
    names = {step.name for step in steps}
    records = records.take(np.array([workload.name in names for workload in workloads])[records.workload])
    if records.chain_id is not None and any(step.share < 1 for step in steps):
        records = records.take(taken(steps, records.chain_id))
    if records.chain_id is not None and any(step.after[1:] for step in steps):
        _, firsts, chains = np.unique(records.chain_id, return_index=True, return_inverse=True)
        records = records.take(records.workload == records.workload[firsts][chains])
    return records


def _together(step: Judgement, whole: Judgement) -> Judgement:
    bounds = step.bounds + whole.bounds
    if starved := next((part for part in (step, whole) if part.starved), None):
        return replace(starved, bounds=bounds)
    verdict = worst([step.verdict, whole.verdict])
    deciding = [(part.conclusive, part.more_s) for part in (step, whole) if part.verdict == verdict]
    conclusive, more_s = how_sure(verdict, deciding)
    reasons = list(dict.fromkeys(step.reasons + whole.reasons))
    return Judgement(verdict, conclusive, reasons, more_s, bounds, max_errors=whole.max_errors)
