"""A pool's best setting on a slice, and the rate that it sustains within the pool's bounds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from migload.common.wording import percent
from migload.planning.demand.pool import Pool
from migload.planning.demand.tokens import effort
from migload.planning.problem import Problem
from migload.planning.sizing.trial import StretchTrial, ceiling_of, with_margin
from migload.profiles.curves import Site
from migload.readers.traffic.recording import clock
from migload.scenario.slo import LATENCY, Bound, Slo
from migload.simulation.kinds import server_model
from migload.simulation.luck import SLOW_END, Luck
from migload.simulation.seam import Setting

# Settings are compared on a short sample, and the winner's capacity comes from a long one.
_SCREEN_REQUESTS = 60_000
_FINAL_REQUESTS = 500_000
# That one grows for a rare percentile, by the misses that it allows.
_ENOUGH_MISSES, _FEWEST_MISSES = 1000, 125
# A stretch that holds at this multiple of a rate in the short sample needs no long one.
_CLEARLY = 1.1
# A later setting takes more of its slice, so it must add this much capacity.
_WORTHWHILE = 1.003


@dataclass(frozen=True, eq=False)
class Offer:
    pool: Pool
    setting: Setting
    slow: Setting
    """The same at the slow end of its range of speeds, for which it is sized."""
    capacity_rps: float
    """The setting's ceiling, until `by_simulation` replaces it with the rate within the bounds."""
    rough_rps: float | None = None
    """The rate within the bounds, by the short sample."""
    deciding: int = 0
    """Which of its pool's stretches it can take the smallest share of."""
    fastest: "Offer | None" = None
    """The setting of this slice with the highest ceiling, which may miss the bounds."""

    @property
    def site(self) -> Site:
        return self.setting.model.site

    @property
    def idle_w(self) -> float:
        return self.setting.idle_w

    @property
    def added_w(self) -> float:
        return self.setting.added_w

    @cached_property
    def limits(self) -> list[list[Bound]]:
        return limits_of(self.pool, self.setting.model.scenario.timeout)

    @property
    def refusal(self) -> str | None:
        """Why too many requests of the whole traffic would fail on it, which its stretches need not show."""
        for workload, bounds in zip(self.pool.workloads, self.limits, strict=True):
            share, why = self.setting.refusals.get(workload.name, (0, None))
            if any(1 - share < with_margin(bound).target for bound in bounds):
                return why
        return None

    @property
    def screen(self) -> int:
        return _SCREEN_REQUESTS // effort(self.pool.workloads)

    def trial(self, at: int) -> StretchTrial:
        return StretchTrial(self.slow, self.pool.stretches[at], self.limits)

    def deciding_bound(self) -> Bound | None:
        """The one that stops its slice from taking more, with any setting. None if its throughput does."""
        fastest = self.fastest or self
        for offer in (self, replace(fastest, pool=self.pool)):
            trial = offer.trial(self.deciding)
            rate = self.capacity_rps * trial.stretch.rate / self.pool.rate
            if _WORTHWHILE**2 * rate < offer.setting.most_load * trial.ceiling_rps:
                bound, *others = {bound for own in self.limits for bound in own}
                return trial.tightest(rate, self.screen) if others else bound
        return None

    def sized(self, count: int, like: "Offer | None", guess: float, low: float = 0) -> "Offer | None":
        """With its highest rate from `low` on: that of the first stretch, and the same share of the others.

        The stretch that decided for `like` goes first, so the others mostly take one try.
        """
        deciding, high = like.deciding if like else 0, math.inf
        for at in sorted(range(len(self.pool.stretches)), key=lambda at: at != deciding):
            trial, scale = self.trial(at), self.pool.stretches[at].rate / self.pool.rate
            if count > self.screen and trial.holds(_CLEARLY * high * scale, self.screen):
                continue
            if not (rps := trial.highest_rate(count, guess * scale, low * scale, high * scale)):
                return None
            if rps < high * scale:
                guess = high = rps / scale
                deciding = at
        return replace(self, capacity_rps=high, deciding=deciding)


def limits_of(pool: Pool, timeout_s: float) -> list[list[Bound]]:
    """For each workload: its bounds, and its limit on failures as one more, unless they imply it."""
    limits = []
    for workload, bounds in zip(pool.workloads, pool.bounds, strict=True):
        answered = Bound(LATENCY, 100 * (workload.slo or Slo()).ok_target, timeout_s)
        own = [bound._replace(limit_s=min(bound.limit_s, timeout_s)) for bound in bounds]
        limits.append(own if any(bound.target >= answered.target for bound in own) else [*own, answered])
    return limits


def offers_on(problem: Problem, pool: Pool, site: Site) -> Iterator[Offer]:
    scenario, profile, _, rules = problem
    loosest_s = max(bound.limit_s for own in limits_of(pool, scenario.timeout) for bound in own)
    model = server_model(scenario, profile, site, pool.workloads)
    for setting in model.settings(loosest_s, rules.max_instances, margin=not rules.latency_share):
        yield offer_of(pool, setting)


def offer_of(pool: Pool, setting: Setting) -> Offer:
    slow = setting.under(Luck(SLOW_END))
    return Offer(pool, setting, slow, ceiling_of(slow, pool.stretches[0]))


def by_latency_share(offers: Sequence[Offer], within_s: float) -> Offer | None:
    """ParvaGPU's rule: a full server takes less than a share of the SLO, and all its throughput counts."""
    admitted = [offer for offer in offers if offer.slow.loaded_s < within_s]
    return max(admitted, key=lambda offer: offer.capacity_rps, default=None)


def by_simulation(offers: Sequence[Offer], *, rough: bool = False) -> Offer | None:
    """The setting that holds the highest rate with a margin on its bounds. `rough` stops at the screen."""
    best, place, most_rps = None, 0, 0.0
    for at, offer in sorted(enumerate(offers), key=lambda pair: -pair[1].capacity_rps):
        to_beat = best.capacity_rps * _WORTHWHILE if best and at > place else most_rps / _WORTHWHILE
        if offer.setting.most_load * offer.capacity_rps <= to_beat or offer.refusal:
            continue
        if better := offer.sized(offer.screen, best, to_beat or math.inf, to_beat):
            best, place, most_rps = better, at, max(better.capacity_rps, most_rps)
    if best is None or rough:
        return best
    rarest = max(1e-9, min(1 - with_margin(bound).target for own in best.limits for bound in own))
    least = _FINAL_REQUESTS // effort(best.pool.workloads)
    count = max(least, min(_ENOUGH_MISSES / rarest, _FINAL_REQUESTS), _FEWEST_MISSES / rarest)
    final = best.sized(round(min(count, 8 * _FINAL_REQUESTS)), best, best.capacity_rps)
    return final and replace(final, rough_rps=best.capacity_rps)


def why_none(offers: Sequence[Offer]) -> str:
    """Why none of a slice's settings serves its pool."""
    if not (usable := [offer for offer in offers if not offer.refusal]):
        return str(offers[-1].refusal)
    fastest = min(usable, key=lambda offer: offer.slow.unloaded_s)
    for at in range(len(fastest.pool.stretches)):
        if miss := (trial := fastest.trial(at)).lone_miss(fastest.screen):
            when = "" if trial.stretch.start_s is None else f" at {clock(trial.stretch.start_s)} of the trace"
            needed = percent(with_margin(miss.bound).target)
            return (
                f"Even alone on it, {percent(miss.share, 1)} of the requests of '{miss.workload}'{when} keep "
                f"to {miss.bound} at the slow end, and a plan needs {needed}."
            )
    return "It keeps to the SLO only with hardly any traffic."
