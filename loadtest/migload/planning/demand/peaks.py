"""The busiest minutes of recorded traffic. A fleet that holds those holds the rest."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.load.schedules.replay import Replay
from migload.load.schedules.schedule import on_its_own, rate_curve, run_length_s
from migload.planning.demand.stretch import Stretch, at_rate
from migload.planning.demand.tokens import by_row, token_curves
from migload.planning.format.fleet import PlannedStretch
from migload.planning.plan import Plan
from migload.readers.traffic.recording import RateCurve
from migload.results.records import Mask
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload

MINUTE_S = 60.0
HOUR_S = 3600.0

# A short spike in a calm minute can be worse than the busiest minute. Each width of window comes with the
# share of its peak that a minute must reach to stand for it.
WINDOWS = ((MINUTE_S, 0.99), (10.0, 0.95), (3.0, 0.95), (1.0, 0.95))
_MOST_STRETCHES = 6
_MOST_TOKEN_STRETCHES = 12
_MOST_POINTS = 2_000_000
_NO_MINUTES = np.zeros(0, bool)


class Loads(NamedTuple):
    """The ways in which some workloads' traffic can be heavy."""

    samples: RateCurve
    tokens: list[RateCurve]
    """Which are most work depends on the server: those of prompts, of answers, or both with equal weight."""
    kinds: list[RateCurve]
    """Each kind of request or SLO, if there are several."""

    @property
    def curves(self) -> list[RateCurve]:
        return [self.samples, *self.tokens, *self.kinds]

    @property
    def work(self) -> RateCurve:
        """In samples of the mean size."""
        if not self.tokens:
            return self.samples
        counts = self.tokens[-1].counts
        return self.samples._replace(counts=counts * self.samples.counts[-1] / counts[-1])

    def without(self, skipped: Mask) -> "Loads":
        """With no traffic in these minutes."""
        if not skipped.any():
            return self
        changes_s = MINUTE_S * (1 + np.flatnonzero(np.diff(skipped)))
        times_s: Floats = np.union1d(self.samples.times_s, changes_s[changes_s < self.samples.length_s])
        kept = ~skipped[np.minimum(times_s[:-1] // MINUTE_S, len(skipped) - 1).astype(np.intp)]

        def cleared(curves: list[RateCurve]) -> list[RateCurve]:
            return [
                RateCurve(times_s, np.append(0, np.cumsum(np.diff(c.at(times_s)) * kept))) for c in curves
            ]

        tokens, kinds = ([c for c in cleared(own) if c.counts[-1]] for own in (self.tokens, self.kinds))
        return Loads(cleared([self.samples])[0], tokens, kinds)


def busiest_stretches(
    scenario: Scenario, workloads: Sequence[Workload], skipped: Mask = _NO_MINUTES
) -> list[Stretch]:
    """The parts of the traffic that may decide what these workloads need together, the busiest first.

    None reaches into a minute that is `skipped`.
    """
    if any(workload.arrivals.trace for workload in scenario.workloads):
        busiest, *others = _busiest_minutes(scenario, workloads, skipped)
    else:
        length_s = run_length_s(scenario)
        days = [_whole_day(on_its_own(scenario.workloads, workload), length_s) for workload in workloads]
        busiest, others = Stretch(None, length_s, days, scenario.seed), []
    if not busiest.rate:
        fix = "Raise the 'duration'" if busiest.start_s is None else "Raise its traffic"
        raise BadInput(f"'{workloads[0].model}' gets no request in {busiest.length_s:g} s. {fix}.")
    return [busiest, *(stretch for stretch in others if stretch.rate)]


def _busiest_minutes(scenario: Scenario, workloads: Sequence[Workload], skipped: Mask) -> list[Stretch]:
    length_s = min(MINUTE_S, max(rate_curve(workload).length_s for workload in scenario.workloads))
    starts_s: list[float] = []
    curves = loads_of(scenario, workloads).without(skipped).curves
    for (width_s, enough), load in itertools.product(WINDOWS, curves):
        at_s, rate = load.busiest(width_s)
        known = (load.between(start_s, start_s + length_s).busiest(width_s)[1] for start_s in starts_s)
        if max(known, default=-1) < enough * rate:
            centred_s = at_s - max(0, length_s - width_s) // 2
            from_s, until_s = _kept_run_s(skipped, at_s, at_s + width_s)
            latest_s = max(from_s, min(until_s, load.length_s) - length_s)
            starts_s.append(float(np.clip(centred_s, from_s, latest_s)))
    loads = [on_its_own(scenario.workloads, workload) for workload in workloads]
    logged = {load.name for load in loads if by_row(load, scenario.seed)}

    def stretch(start_s: float) -> Stretch:
        cuts = _cuts(loads, start_s, length_s)
        logs = {cut.name: cut for cut in cuts if cut and cut.name in logged and cut.arrivals.trace}
        return Stretch(start_s, length_s, cuts, scenario.seed, logs)

    most = _MOST_TOKEN_STRETCHES if logged else _MOST_STRETCHES
    most *= len({workload.model for workload in workloads})
    return list(map(stretch, list(dict.fromkeys(starts_s))[:most]))


def _kept_run_s(skipped: Mask, start_s: float, end_s: float) -> tuple[float, float]:
    """The run of minutes that are not skipped which holds most of this time, or is nearest to it."""
    if not skipped.any() or skipped.all():
        return 0.0, math.inf
    edges_s = np.append(MINUTE_S * np.arange(len(skipped)), math.inf)
    firsts_s, ends_s = edges_s[np.diff(skipped, prepend=True, append=True)].reshape(-1, 2).T
    best = np.argmax(np.minimum(ends_s, end_s) - np.maximum(firsts_s, start_s))
    return float(firsts_s[best]), float(ends_s[best])


def peak_scenario(scenario: Scenario, plan: Plan) -> Scenario:
    """The traffic that decided a plan's size.

    Slices serve one model, so each model plays its own minute. Those that a chain links share the busiest.
    """
    minutes = {name: model.stretch for name, model in plan.sizes.items() if model.stretch}
    if not minutes:
        days = tuple(_whole_day(workload, run_length_s(scenario)) for workload in scenario.workloads)
        return scenario.model_copy(update={"workloads": days})
    groups = {name: prediction.group for name, prediction in plan.predicted.items()}

    def load(workloads: Sequence[Workload], minute: PlannedStretch) -> float:
        ends_s = np.array([minute.start_s, minute.start_s + minute.length_s])
        return sum(
            float(np.ptp(rate_curve(on_its_own(workloads, w)).at(ends_s)))
            / plan.sizes[groups[w.name]].capacity_rps
            for w in workloads
        )

    played: dict[str, Workload | None] = {}
    for linked in linked_workloads(scenario.workloads, groups):
        minute = max((minutes[groups[w.name]] for w in linked), key=partial(load, linked))
        # No model of a chain may be left without requests, so its workloads are cut one by one.
        starts = [workload for workload in linked if not workload.after]
        for own in [linked] if starts == linked else [[workload] for workload in starts]:
            played |= zip((w.name for w in own), _cuts(own, minute.start_s, minute.length_s), strict=True)
    cuts = (played.get(workload.name, workload) for workload in scenario.workloads)
    length_s = max(minute.length_s for minute in minutes.values())
    return scenario.model_copy(update={"workloads": tuple(filter(None, cuts)), "duration": length_s})


def linked_workloads(workloads: Sequence[Workload], groups: Mapping[str, str]) -> list[list[Workload]]:
    """The sets of workloads that share a chain or slices. `groups` names each workload's slices."""
    linked = {group: {group} for group in groups.values()}
    for workload in workloads:
        for after in workload.after:
            joined = linked[groups[workload.name]] | linked[groups[after]]
            linked |= dict.fromkeys(joined, joined)
    sets: dict[str, list[Workload]] = {}
    for workload in workloads:
        sets.setdefault(min(linked[groups[workload.name]]), []).append(workload)
    return list(sets.values())


def loads_of(scenario: Scenario, workloads: Sequence[Workload], until_s: float = 0.0) -> Loads:
    """They last as long as the longest of the workloads, or `until_s`."""
    loads = [on_its_own(scenario.workloads, workload) for workload in workloads]
    curves = [rate_curve(load) for load in loads]
    for load, curve in zip(loads, list(curves), strict=True):
        curves += token_curves(load, curve, scenario.seed) if load.api else []
    # What repeats within a minute is the same in every minute.
    curves = [_steady(curve) if curve.cyclic and curve.length_s <= MINUTE_S else curve for curve in curves]
    until_s = max(until_s, *(curve.length_s for curve in curves))
    curves = [_repeated(curve, until_s) if curve.cyclic else curve for curve in curves]
    times_s = np.unique(np.concatenate([[until_s], *(curve.times_s for curve in curves)]))
    times_s = times_s if len(times_s) > 1 else np.array([0, MINUTE_S])
    kinds: dict[str, Floats] = {}
    for load, curve in zip(loads, curves, strict=False):
        kind = load.model_dump_json(exclude={"name", "rate", "arrivals", "growth"})
        kinds[kind] = kinds.get(kind, 0) + load.batch * curve.at(times_s)
    parts = list(kinds.values())
    sums = (np.sum([own.at(times_s) for own in curves[len(loads) + at :: 2]], axis=0) for at in (0, 1))
    tokens = [counts / counts[-1] for counts in sums if np.any(counts)]
    tokens += [tokens[0] + tokens[1]] if tokens[1:] else []
    curve_of = partial(RateCurve, times_s)
    return Loads(
        curve_of(np.sum(parts, axis=0)),
        list(map(curve_of, tokens)),
        list(map(curve_of, parts)) * (len(parts) > 1),
    )


def hourly_shares(scenario: Scenario, workloads: Sequence[Workload], hours: int, skipped: Mask) -> Floats:
    """How near each hour comes to these workloads' peak. Outside its own hours, a trace sends nothing."""
    shares = np.zeros(hours)
    for load in loads_of(scenario, workloads, hours * HOUR_S).without(skipped).curves:
        # Each hour gets points of its own, however long the steps are.
        times_s = np.union1d(load.times_s, np.arange(HOUR_S / 2, load.length_s, HOUR_S))
        for width_s, _ in WINDOWS:
            starts_s, rates = RateCurve(times_s, load.at(times_s)).windows(width_s)
            hour = np.minimum((starts_s + width_s / 2) // HOUR_S, hours - 1).astype(np.intp)
            np.maximum.at(shares, hour, rates / (rates.max() or 1))
    return shares


def stretch_record(stretch: Stretch) -> PlannedStretch | None:
    """None for traffic with no trace."""
    if stretch.start_s is None:
        return None
    dates = (Replay(w).date(0) for w in stretch.workloads if w and w.arrivals.trace)
    return PlannedStretch(
        start_s=stretch.start_s,
        length_s=stretch.length_s,
        mean_rps=stretch.rate,
        peak_rps=busiest_second_rps(stretch),
        date=next(dates, None),
    )


def busiest_second_rps(stretch: Stretch) -> float:
    times_s = np.linspace(0, stretch.length_s, math.ceil(stretch.length_s) + 1)
    counts = np.sum([rate_curve(workload).at(times_s) for workload in stretch.workloads if workload], axis=0)
    return float(RateCurve(times_s, counts).rates.max())


def _cuts(workloads: Sequence[Workload], start_s: float, length_s: float) -> list[Workload | None]:
    """Traffic too sparse to show in a stretch still needs a slice, so it gets one request."""
    cuts = [_cut(workload, start_s, length_s) for workload in workloads]
    return cuts if any(cuts) else [at_rate(workload, 1 / length_s) for workload in workloads]


def _cut(workload: Workload, start_s: float, length_s: float) -> Workload | None:
    curve = rate_curve(workload)
    fits = curve.length_s <= length_s * (1 + 1e-6)
    if not curve.length_s or (fits and (curve.cyclic or not start_s)):
        return _begun(workload, Replay(workload).delay_s) if workload.arrivals.trace else workload
    if not workload.arrivals.trace:
        counts = curve.at(np.linspace(start_s, start_s + length_s, 61))
        return at_rate(workload, rate) if (rate := np.diff(counts).max() * 60 / length_s) > 1e-6 else None
    replay = Replay(workload)
    from_s = round(replay.file_time_s(start_s), 3)
    first_s = max(from_s, round(replay.trace.start, 3))
    played_s = length_s * replay.speed - (first_s - from_s)
    if not replay.sends(first_s, first_s + played_s):
        return None
    keys = {"start": first_s, "length": min(played_s, replay.end_s - first_s)}
    cut = workload.with_trace(**keys, speed=replay.speed, factor=replay.volume, scale="volume")
    cut = _begun(cut, round(first_s - from_s, 3)).model_copy(update={"rate": None})
    return _with_a_row(cut) if cut.api and replay.is_log else cut


def _with_a_row(cut: Workload) -> Workload:
    """A log that is scaled up sends requests where it has no rows, and those need a row's lengths.

    As long a time is then played around the next row, or the last, with at least that rate.
    """
    replay = Replay(cut)
    recording, length_s = replay.recording, replay.end_s - replay.trace.start
    if len(recording.requests(replay.trace.start, replay.end_s, [0])):
        return cut
    times_s = recording.requests(0, recording.length_s, [0])
    row_s = times_s[min(int(np.searchsorted(times_s, replay.trace.start)), len(times_s) - 1)]
    moved = cut.with_trace(start=round(float(max(0, row_s - length_s / 2)), 3))
    return moved.with_trace(factor=replay.volume * max(1, replay.mean_rps / Replay(moved).mean_rps))


def _begun(workload: Workload, delay_s: float) -> Workload:
    """Its place in a stretch is settled, and the dates of other traces must not move it."""
    trace = workload.arrivals.trace
    return workload.with_trace(delay=delay_s if delay_s or (trace and trace.peers) else None)


def _steady(curve: RateCurve) -> RateCurve:
    return RateCurve(np.zeros(1), np.zeros(1), tail_rps=curve.counts[-1] / curve.length_s)


def _repeated(curve: RateCurve, until_s: float) -> RateCurve:
    """One with too many cycles to write out counts at its busiest minute throughout."""
    cycles = math.ceil(until_s / curve.length_s)
    if cycles == 1:
        return curve
    if cycles * len(curve.times_s) > _MOST_POINTS:
        return RateCurve(np.zeros(1), np.zeros(1), tail_rps=curve.busiest(MINUTE_S)[1])
    times_s = np.add.outer(np.arange(cycles) * curve.length_s, curve.times_s[:-1]).ravel()
    times_s = np.append(times_s[times_s < until_s], until_s)
    return RateCurve(times_s, curve.at(times_s))


def _whole_day(workload: Workload, length_s: float) -> Workload:
    """A fleet has to hold a day's peak, though a short run would only see its trough."""
    if not (daily := workload.arrivals.daily) or daily.period <= length_s:
        return workload
    arrivals = workload.arrivals.model_copy(update={"daily": daily.model_copy(update={"period": length_s})})
    return workload.model_copy(update={"arrivals": arrivals})
