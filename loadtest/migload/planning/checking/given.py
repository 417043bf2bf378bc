"""A written layout at its traffic's peaks, checked as a plan is, and how much more each model could take."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache, partial

from migload.common.files import Record
from migload.gpu.losses import worst_loss
from migload.planning.checking.forecast import Forecaster
from migload.planning.demand.peaks import linked_workloads, stretch_record
from migload.planning.demand.pool import Pool
from migload.planning.format.fleet import PlannedStretch
from migload.planning.format.latencies import Prediction
from migload.planning.problem import Problem
from migload.scenario.layout import Layout
from migload.scenario.workload import Workload
from migload.simulation.luck import SLOW_END, Luck
from migload.simulation.play import SimulatedFleet
from migload.simulation.seam import Setting, SimulatedServer

# A queue needs a long sample, so of many alike slices only a few are played, with their share of the traffic.
_PLAYED_SLICES = 32
_LEAST_REQUESTS_A_SERVER = 5_000
PRECISION = 1.01
# A model that misses with this share of what would saturate it misses at any rate.
_LEAST_LOAD = 1 / 200

_Servers = Sequence[SimulatedServer]


class ModelAtPeak(Record):
    model: str
    workloads: list[str]
    slices: int
    rate: float
    """With traces, in its busiest minute."""
    sessions: bool = False
    stretch: PlannedStretch | None = None
    spare: float
    """How much more traffic it can take: 0.2 is 20% more, and -0.2 is 20% less."""
    spare_after_loss: float | None = None
    """After the worst loss, where the layout says that it survives one."""
    linked: bool = False
    """Whether it shares slices or a chain. The others' traffic is then taken to grow alike."""

    @property
    def least_spare(self) -> float:
        return self.spare if self.spare_after_loss is None else min(self.spare, self.spare_after_loss)


def judge_layout(
    problem: Problem, layout: Layout, fleet: SimulatedFleet
) -> tuple[dict[str, ModelAtPeak], dict[str, Prediction]]:
    """By pool, and by workload at the slow end of the servers' speeds."""
    workloads, servers = problem.scenario.workloads, fleet.servers
    pools = [Pool.of(problem, own) for own in _sharing(workloads, servers, lambda server: server.setting)]
    models, predicted, losses = {}, dict[str, Prediction](), _losses(layout)
    for linked in _sharing(workloads, servers, lambda server: server.slice, chains=True):
        own = [pool for pool in pools if pool.workloads[0] in linked]
        forecaster = Forecaster(problem.scenario, own, (), _LEAST_REQUESTS_A_SERVER)
        whole = _Staffing(forecaster, _serving(servers, linked))
        surviving = _Staffing(forecaster, _after_loss(own, servers, losses)) if losses else None
        predicted |= whole.predictions(1)
        together = linked_workloads(linked, {w.name: pool.name for pool in own for w in pool.workloads})
        for pool in own:
            judged = next(group for group in together if pool.workloads[0] in group)
            models[pool.name] = model = ModelAtPeak(
                model=pool.model,
                workloads=[workload.name for workload in pool.workloads],
                slices=len({server.slice for server in _serving(servers, pool.workloads)}),
                rate=pool.rate,
                sessions=any(workload.turns for workload in pool.workloads),
                stretch=stretch_record(pool.stretches[0]),
                spare=whole.holds(judged) - 1,
                spare_after_loss=surviving.holds(judged) - 1 if surviving else None,
                linked=len(own) > 1,
            )
            # A slice that is all but saturated can pass in a sample, and not for long.
            for name in model.workloads if whole.most_load(pool.workloads) < 1 else ():
                predicted[name] = predicted[name].model_copy(update={"verdict": "missed"})
    return models, {workload.name: predicted[workload.name] for workload in workloads}


class _Staffing:
    """Linked pools on some servers."""

    def __init__(self, forecaster: Forecaster, servers: _Servers) -> None:
        self._forecaster, self._servers = forecaster, servers
        self._served = all(_serving(servers, [workload]) for workload in forecaster.workloads)
        self._played, self._share = _thinned(servers, forecaster.workloads if self._served else ())
        self.predictions = cache(self._predictions)

    def _predictions(self, load: float) -> dict[str, Prediction]:
        return self._forecaster.on_servers(self._played, load * self._share, routed=True).predictions

    def holds(self, workloads: Sequence[Workload]) -> float:
        """The multiple of the traffic up to which these meet their SLOs."""

        def meets(load: float) -> bool:
            return all(self.predictions(load)[workload.name].verdict != "missed" for workload in workloads)

        if not self._served:
            return 0.0
        most = high = self.most_load(workloads)
        low = min(1, high)
        while not meets(low):
            low, high = low / 2, low
            if low < _LEAST_LOAD * min(1, most):
                return 0.0
        while high > PRECISION * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if meets(middle) else (low, middle)
        return low

    def most_load(self, workloads: Sequence[Workload]) -> float:
        """The multiple of the traffic that would load one of their slices as far as a plan ever does."""
        forecaster, own = self._forecaster, {server.slice for server in _serving(self._played, workloads)}
        flows, most = forecaster.flows(self._played, routed=True), 0.0
        for stretch in forecaster.stretches:
            ceiling = cache(partial(_ceiling_rps, stretch.served_by))
            rates: list[dict[str, float]] = [{} for _ in self._played]
            for flow, rate in zip(flows, stretch.rates, strict=True):
                takers = [self._played[at] for at in flow.servers]
                weights = [ceiling(s.setting) if flow.by_load else s.weight for s in takers]
                for at, weight in zip(flow.servers, weights, strict=True):
                    rates[at][flow.workload.name] = self._share * rate * weight / sum(weights)
            loads: dict[int, dict[Setting, float]] = defaultdict(dict)
            for server, given in zip(self._played, rates, strict=True):
                mix = tuple(given[workload.name] for workload in server.setting.model.workloads)
                if server.slice in own and any(mix):
                    limit_rps = server.setting.most_load * ceiling(server.setting, mix)
                    loads[server.slice][server.setting] = sum(mix) / limit_rps
            most = max([most, *(sum(each.values()) for each in loads.values())])
        return 1 / max(most, 1e-6)


def _ceiling_rps(served: Callable[[Setting], Setting], setting: Setting, mix: Sequence[float] = ()) -> float:
    return served(setting).under(Luck(SLOW_END)).ceiling_rps(mix or [1.0] * len(setting.model.workloads))


def _serving(servers: _Servers, workloads: Sequence[Workload]) -> list[SimulatedServer]:
    names = {workload.name for workload in workloads}
    return [server for server in servers if any(w.name in names for w in server.setting.model.workloads)]


def _sharing(
    workloads: Sequence[Workload],
    servers: _Servers,
    place: Callable[[SimulatedServer], Hashable],
    *,
    chains: bool = False,
) -> list[list[Workload]]:
    """The sets of workloads that have a place in common, directly or through others."""
    takers = defaultdict[Hashable, set[str]](set)
    for server in servers:
        takers[place(server)].update(workload.name for workload in server.setting.model.workloads)
    links = {*map(frozenset, takers.values()), *(frozenset([w.name, *w.after]) for w in workloads if chains)}
    joined: dict[str, Collection[str]] = {workload.name: frozenset([workload.name]) for workload in workloads}
    for link in links:
        union = frozenset(other for name in link for other in joined[name])
        joined |= dict.fromkeys(union, union)
    return [[w for w in workloads if w.name in names] for names in dict.fromkeys(joined.values())]


def _thinned(servers: _Servers, workloads: Sequence[Workload]) -> tuple[list[SimulatedServer], float]:
    """Fewer slices of each kind, and the share of the traffic at which each has its own load."""
    slices = defaultdict[int, list[SimulatedServer]](list)
    for server in servers:
        slices[server.slice].append(server)
    kinds = {at: tuple((server.setting, server.weight) for server in own) for at, own in slices.items()}
    counts, weights = Counter(kinds.values()), _weights(servers)
    for fewer in range(len(slices) // _PLAYED_SLICES, 1, -1) if workloads else ():
        left, kept = {kind: max(1, round(count / fewer)) for kind, count in counts.items()}, []
        for at, kind in kinds.items():
            left[kind] -= 1
            kept += slices[at] if left[kind] >= 0 else []
        own = _weights(kept)
        shares = [own[workload.name] / weights[workload.name] for workload in workloads]
        if max(shares) <= PRECISION * min(shares):
            return kept, max(shares)
    return list(servers), 1.0


def _weights(servers: _Servers) -> dict[str, float]:
    """By workload."""
    weights = defaultdict[str, float](float)
    for server in servers:
        for workload in server.setting.model.workloads:
            weights[workload.name] += server.weight
    return weights


def _losses(layout: Layout) -> list[int | None]:
    """For each slice, the GPU or node that it is lost with. Empty unless the layout survives."""
    gpus = [group for group in layout.gpus for _ in range(group.count)] if layout.survive else []
    return [
        group.node if layout.survive == "node" else at
        for at, group in enumerate(gpus)
        for _ in range(sum(spec.count for spec in group.slices))
    ]


def _after_loss(pools: Sequence[Pool], servers: _Servers, losses: Sequence[int | None]) -> _Servers:
    """Each pool does without the GPU or node that serves most of it."""
    kept = []
    for pool in pools:
        own = _serving(servers, pool.workloads)
        lost, _ = worst_loss((losses[server.slice], server.weight) for server in own)
        kept += [server for server in own if losses[server.slice] != lost]
    return sorted(kept, key=lambda server: (server.slice, server.endpoint))
