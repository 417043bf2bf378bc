"""The figures of a workload's sessions, and whether the measured time held its share of their turns."""

import math

import numpy as np

from migload.common.units import NS_PER_S
from migload.common.wording import percent
from migload.load.inputs.asks import Asks
from migload.results.figures import percentiles
from migload.results.records import Records
from migload.results.summary import SessionsResult, TurnsResult, WorkloadResult
from migload.results.tokens import cached_of, counts_of
from migload.scenario.arrivals import Arrivals
from migload.scenario.slo import FIRST_RESPONSE
from migload.scenario.workload import Workload

# The mix of turns is steady once the first sessions could have sent this share of theirs.
_COVERED = 0.99
# Fewer turns make a lighter load if they lack this share, and this many times what chance takes away.
_LACKING, _BY_CHANCE = 0.05, 3


def session_s(workload: Workload, seed: int, answer_s: float = 0.0) -> float:
    """How long after their start sessions still send turns, if each answer takes this long."""
    if not workload.turns:
        return 0.0
    asks = Asks(workload, seed)
    offsets_s = asks.before(asks.think_s + answer_s) + asks.think_s
    return float(np.quantile(offsets_s, _COVERED, method="higher"))


def seen_session_s(records: Records) -> float:
    """The same, as the records of one workload show it. They include the warm-up."""
    if records.session is None or not len(records):
        return 0.0
    _, firsts, sessions = np.unique(records.session, return_index=True, return_inverse=True)
    offsets_ns = records.scheduled_ns - records.scheduled_ns[firsts][sessions]
    return float(np.quantile(offsets_ns, _COVERED)) / NS_PER_S


def sessions_result(workload: Workload, records: Records, duration_s: float) -> SessionsResult | None:
    """`records` are the workload's, in the measured time."""
    if not workload.turns or records.turn is None or not duration_s:
        return None
    first, later = records.take(records.turn == 1), records.take(records.turn > 1)
    return SessionsResult(
        started_per_s=len(first) / duration_s,
        first_turns=_turns_result(workload, first),
        later_turns=_turns_result(workload, later),
    )


def doubt_mix(result: WorkloadResult, workload: Workload, records: Records, warmup_s: float) -> list[str]:
    """Slow answers put later turns off, which spares the server. A pass must not rest on that.

    It gives the warnings. Under steady traffic, the turns that older sessions bring into the measured time
    make up for those that the newest take past its end.
    """
    arrivals = workload.arrivals.model_copy(update={"process": Arrivals().process, "gamma": None})
    steady = workload.rate and arrivals == Arrivals()
    if not steady or records.session is None or records.turn is None or records.turns is None:
        return []
    begun = np.where(records.turn == 1, records.turns, 0)
    owed = np.bincount(np.unique(records.session, return_inverse=True)[1], begun - 1)
    if owed.sum() <= max(_LACKING * begun.sum(), _BY_CHANCE * math.sqrt(owed @ owed)):
        return []
    lack = f"The measured time had {percent(owed.sum() / begun.sum(), 0)} fewer turns than its sessions hold"
    if not warmup_s:
        result.conclusive &= result.verdict != "met"
        return [f"{lack}, since those of '{workload.name}' had only just begun. Give the run a 'warmup'."]
    if result.verdict == "met":
        result.verdict, result.conclusive, result.unsustained, result.more_s = "invalid", False, True, None
        result.reasons.append(f"{lack}: slow answers put them off, which spared the server. Lower the rate.")
        return []
    return [f"{lack}, since slow answers put those of '{workload.name}' off. The full load would look worse."]


def _turns_result(workload: Workload, records: Records) -> TurnsResult:
    prompts, cached = counts_of(records, "prompt_tokens"), cached_of(records)
    return TurnsResult(
        scheduled=len(records),
        ok=int(records.ok.sum()),
        attainment=float(records.good(workload.slo).mean()) if workload.bounds and len(records) else None,
        ttft_ms=percentiles(records.values_ns(FIRST_RESPONSE)[records.ok]),
        latency_ms=percentiles(records.values_ns()[records.ok]),
        mean_prompt_tokens=None if prompts is None else float(prompts.mean()),
        cache_hit_rate=None if prompts is None or cached is None else float(cached.sum() / prompts.sum()),
    )
