"""What a plan can choose from: each pool's capacity on each slice, and GPU types with their layouts."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from migload.common.errors import BadInput
from migload.common.units import format_seconds
from migload.gpu.notation import cpu_cores, slice_size
from migload.planning.demand.pool import Pool
from migload.planning.format.rules import Rules
from migload.planning.packing.layouts import layouts_of
from migload.planning.packing.milp import Machine, SliceOption
from migload.planning.packing.packer import Packer
from migload.planning.plan import NoPlan
from migload.planning.problem import Problem
from migload.planning.sizing.offers import (
    Offer,
    by_latency_share,
    by_simulation,
    limits_of,
    offers_on,
    why_none,
)
from migload.profiles.curves import Hardware, Site
from migload.simulation.compiled import in_threads
from migload.simulation.luck import SLOW_END

_MOST_EXACT_OFFERS = 60
_FEW_DEGREES = 10


class Candidates:
    def __init__(
        self,
        problem: Problem,
        pools: Sequence[Pool],
        *,
        rough: bool = False,
        like: "Candidates | None" = None,
    ) -> None:
        """Those that it is `like` have the same profile and rules, and lend their sizes of steady pools."""
        self.problem, self.pools, self._rough = problem, pools, rough
        self.deratings = {workload.name: 1.0 for pool in pools for workload in pool.workloads}
        """By workload: what its slices' capacities were multiplied by, after misses in the whole fleet."""
        self.unfit: list[list[Offer]] = []
        """The settings of each pool on each slice that cannot serve it."""
        self._by_shape: dict[Hashable, list[Offer]] = like._by_shape if like else {}
        self.borrowed = like is not None and {pool.shape for pool in pools} <= like._own_shapes
        """Whether every pool is one of the others' at another rate."""
        self._own_shapes: set[Hashable] = {pool.shape for pool in pools} - {None}
        self.tuned: dict[tuple[str, Hardware, str, str], Offer] = {}
        """Those of slices that exist with another setting than the best, by their `SliceOption.tuning`."""
        sites = [_sites(problem, pool.model) for pool in pools]
        found = in_threads(self._best, [pool.scaled(1 + problem.rules.headroom) for pool in pools], sites)
        self.offers = {(o.pool.name, o.site.hardware, o.site.slice): o for own in found for o in own}
        """Their pools have the headroom in their traffic."""
        self.metered = all(offer.setting.power for offer in self.offers.values())

    def _best(self, pool: Pool, sites: list[Site]) -> list[Offer]:
        if not (shape := pool.shape):
            return self._sized(pool, sites)
        if shape not in self._by_shape:
            self._by_shape[shape] = self._sized(pool, sites)
        return [replace(offer, pool=pool) for offer in self._by_shape[shape]]

    def _sized(self, pool: Pool, sites: list[Site]) -> list[Offer]:
        rules, timeout_s = self.problem.rules, self.problem.scenario.timeout
        tightest_s = min(bound.limit_s for own in limits_of(pool, timeout_s) for bound in own)
        tried = [list(offers_on(self.problem, pool, site)) for site in sites]
        share = rules.latency_share
        best = [
            by_latency_share(own, share * tightest_s) if share else by_simulation(own, rough=self._rough)
            for own in tried
        ]
        self.unfit += [own for own, offer in zip(tried, best, strict=True) if own and not offer]
        if not any(best) and pool.workloads[0].api:
            raise _no_tokens(pool, max(tried, key=lambda own: slice_size(own[0].site.slice) or 7))
        if not any(best):
            raise _impossible(pool, tightest_s, [offer for own in tried for offer in own], rules)
        fastest = (max(own, key=lambda offer: offer.capacity_rps, default=None) for own in tried)
        return [replace(offer, fastest=top) for offer, top in zip(best, fastest, strict=True) if offer]

    def offer(self, choice: SliceOption) -> Offer:
        return self.tuned[*choice[:3], choice.tuning] if choice.tuning else self.offers[choice[:3]]

    def option(self, offer: Offer, load: float = 1) -> SliceOption:
        site, share = offer.site, offer.capacity_rps / (offer.pool.rate * load)
        compute = slice_size(site.slice) or 7
        return SliceOption(offer.pool.name, site.hardware, site.slice, share, self._watts(offer), compute)

    def derate(self, name: str, factor: float) -> None:
        for workload in next(pool for pool in self.pools if pool.name == name).workloads:
            self.deratings[workload.name] *= factor

        def derated(offer: Offer) -> Offer:
            return (
                replace(offer, capacity_rps=factor * offer.capacity_rps) if offer.pool.name == name else offer
            )

        self.offers = {key: derated(offer) for key, offer in self.offers.items()}
        self.tuned = {key: derated(offer) for key, offer in self.tuned.items()}

    def derate_workloads(self, deratings: Mapping[str, float]) -> None:
        for pool in self.pools:
            self.derate(pool.name, min(deratings.get(workload.name, 1) for workload in pool.workloads))

    def varied(self, problem: Problem, pools: Sequence[Pool]) -> "Candidates":
        """Those of a like case. Many models get only short samples, whose errors then cancel out."""
        rough = len(self.offers) > _MOST_EXACT_OFFERS
        varied = Candidates(problem, pools, rough=rough)
        if not rough:
            varied.derate_workloads(self.deratings)
            return varied
        for key, offer in varied.offers.items():
            if (own := self.offers.get(key)) and own.rough_rps:
                varied.offers[key] = replace(
                    offer, capacity_rps=offer.capacity_rps * own.capacity_rps / own.rough_rps
                )
        return varied

    def packer(
        self, loads: Mapping[str, float] = {}, rules: Rules | None = None, offers: Sequence[Offer] = ()
    ) -> Packer:
        """`loads` multiply the traffic, by pool. It chooses among `offers`, by default all."""
        offers = offers or list(self.offers.values())
        choices = [self.option(offer, loads.get(offer.pool.name, 1)) for offer in offers]
        return Packer(choices, self._machines(offers), rules or self.problem.rules)

    def _watts(self, offer: Offer) -> float:
        """What the slice adds to its GPU's draw, at the most that its pool could keep it busy."""
        return max(1e-3, offer.added_w * min(1, offer.pool.rate * offer.slow.work_s)) if self.metered else 0.0

    def _machines(self, usable: Sequence[Offer]) -> list[Machine]:
        rules, by_hardware = self.problem.rules, dict[Hardware, list[Offer]]()
        for offer in usable:
            by_hardware.setdefault(offer.site.hardware, []).append(offer)
        return [
            Machine(
                hardware,
                tuple(layouts_of(hardware.gpu_type, {offer.site.slice for offer in offers}, rules.cores)),
                rules.prices.get(hardware.gpu_type, 1.0),
                sum(offer.idle_w for offer in offers) / len(offers),
            )
            for hardware, offers in by_hardware.items()
        ]


def _sites(problem: Problem, model: str) -> list[Site]:
    _, profile, gpu_types, rules = problem
    profile.check_model(model)
    sites = [site for site in profile.sites if site.model == model and site.hardware.gpu_type in gpu_types]
    if not sites:
        raise BadInput(f"{profile.name} has no rows for '{model}' on {' or '.join(gpu_types)}. Profile it.")
    if rules.cores and not (sites := [site for site in sites if (cpu_cores(site.slice) or 0) <= rules.cores]):
        raise BadInput(
            f"{profile.name} has '{model}' only on slices of over {rules.cores} cores. Raise --cores, or "
            "profile a smaller slice."
        )
    if rules.minimise == "energy":
        for site in sites:
            if not any(row.power_w and row.idle_w for row in profile.rows_of(site)):
                raise BadInput(
                    f"{profile.name} has no power_w and idle_w for {site}, which --minimise energy needs. "
                    "Profile on a GPU that reports its power, or minimise gpus or cost."
                )
    return sites


def _no_tokens(pool: Pool, largest: list[Offer]) -> NoPlan:
    return NoPlan(
        f"No slice serves '{pool.name}' within its SLO. The largest is {largest[0].site.slice}. "
        f"{why_none(largest)} A looser SLO, shorter requests or a faster slice would give a plan."
    )


def _impossible(pool: Pool, tightest_s: float, offers: list[Offer], rules: Rules) -> BadInput | NoPlan:
    if not offers:
        limit = f" and at most {rules.max_instances} instances" if rules.max_instances else ""
        size = max(workload.batch for workload in pool.workloads)
        return BadInput(
            f"The profile has no row for '{pool.name}' with a batch of at least {size}{limit}. Profile one."
        )
    fastest = min(offers, key=lambda offer: offer.slow.unloaded_s)
    bound = format_seconds(tightest_s)
    if rules.latency_share:
        problem = f"No batch of '{pool.name}' takes under {rules.latency_share:g} of its {bound} bound."
    else:
        problem = f"No slice serves '{pool.name}' within its SLO, whose tightest bound is {bound}."
    doubt, lowest_ms = fastest.setting.doubt, 1000 * fastest.slow.unloaded_s
    margin = f"{doubt.factor(SLOW_END) - 1:.0%}{' (assumed)' * doubt.assumed}"
    slow = f" with a margin of {margin} for drift" * bool(doubt.scale)
    sharper = " More rounds of profiling narrow the margin." * (doubt.freedom < _FEW_DEGREES)
    return NoPlan(
        f"{problem} The lowest latency is {lowest_ms:.4g} ms{slow}, for a single request on "
        f"{fastest.site.slice} of {fastest.site.hardware}. Loosen the SLO, or profile a faster model or "
        f"GPU.{sharper}"
    )
