"""The servers of a run as a client sees them: which models they hold, and what to send to those."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from migload.common import progress
from migload.common.errors import BadInput, CannotMeasure
from migload.common.wording import listing
from migload.gpu.faults import find_fault
from migload.load.address import Address, Balancing
from migload.load.inputs.advice import after_refusal
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.payloads import PayloadPool
from migload.load.inputs.shapes import with_given_inputs
from migload.load.inputs.understood import InputsUnderstood
from migload.load.job import CheckPlan, FlowPlan, Job, SequencePlan
from migload.load.protocols.base import Refused, load_protocol
from migload.load.protocols.places import Places
from migload.load.protocols.retries import Unanswered, persist
from migload.load.protocols.server_limits import Startup
from migload.load.schedules.rows import with_distinct_rows
from migload.load.schedules.schedule import arrival_plan, stream_seed
from migload.load.schedules.shares import first_chain_id
from migload.results.manifest import EndpointInfo
from migload.run.discovery import discover
from migload.run.endpoints import reach
from migload.scenario.chains import bounds_over, steps_to, with_load
from migload.scenario.limits import check_pair_count
from migload.scenario.protocols import PROTOCOLS
from migload.scenario.schema import Scenario
from migload.scenario.workload import Sequences, Workload
from migload.telemetry.tenants import on_this_host
from migload.telemetry.triton_stats import StatsSource

if TYPE_CHECKING:
    from migload.load.protocols.kserve.sharing import SharedRegions, Sharer
    from migload.serving.server import Server
    from migload.serving.warmup import WarmupTraffic

# A model's first request may compile kernels.
_PROBE_TIMEOUT_S = 30.0
_CACHE_FLAGS = ("--cache-config", "--response-cache-byte-size")


class Targets(ExitStack):
    def __init__(self, scenario: Scenario, endpoints: list[EndpointInfo]) -> None:
        super().__init__()
        self.endpoints = endpoints
        self.regions: SharedRegions | None = None
        self._pools: dict[str, tuple[int, PayloadPool]] = {}
        ways = [reach(endpoint, scenario) for endpoint in endpoints]
        self._addresses, self._accesses = [way[0] for way in ways], [way[1] for way in ways]
        self._balancing: dict[str, Balancing | None] = {}
        """By endpoint, for those that migload did not start, from their first probe on."""
        with ExitStack() as stack:
            self._clients = [
                stack.enter_context(
                    closing(load_protocol(e.protocol).open_client(e.url, access, address.authority))
                )
                for e, (address, access) in zip(endpoints, ways, strict=True)
            ]
            self._models = discover(scenario, endpoints, self._clients)
            for address, client in zip(self._addresses, self._clients, strict=True):
                address.package = client.package()
            self._check_caches(scenario)
            self._several_hosts = {
                endpoint.name
                for endpoint, address in zip(endpoints, self._addresses, strict=True)
                if scenario.endpoints and _has_several_hosts(address)
            }
            check_pair_count(sum(len(self._holders(workload)) for workload in scenario.workloads))
            if scenario.shared_memory:
                from migload.load.protocols.kserve import sharing

                self.regions = stack.enter_context(sharing.SharedRegions(self._sharers()))
            self.push(stack.pop_all())

    def model(self, workload: Workload) -> ModelInfo:
        model = self._models[workload.model, workload.version]
        return model if workload.api else with_given_inputs(workload, model)

    def probe(self, scenario: Scenario, timeout_s: float = _PROBE_TIMEOUT_S) -> None:
        """Wait until each server has answered one request of each workload that it takes."""
        for workload in scenario.workloads:
            model = self.model(workload)
            pool = self._pool(scenario, workload)
            for place in self._holders(workload):
                try:
                    send = partial(self._clients[place].probe, workload, model, pool.requests[0])
                    _first_answer(send, scenario.timeout, timeout_s)
                except Refused as error:
                    if fault := find_fault(str(error)):
                        raise CannotMeasure(
                            f"{self.endpoints[place].name} failed a first request for '{workload.name}': "
                            f"{error}\n{fault.value}"
                        ) from None
                    raise BadInput(
                        f"{self.endpoints[place].name} refused a first request for '{workload.name}': "
                        f"{error}\n{after_refusal(workload, model, pool.understood)}"
                    ) from None
        for endpoint, client in zip(self.endpoints, self._clients, strict=True):
            if not endpoint.launcher and endpoint.name not in self._balancing:
                routed = Balancing.REQUESTS if len(endpoint.behind) > 1 else None
                named = Balancing.CONNECTIONS if endpoint.name in self._several_hosts else None
                self._balancing[endpoint.name] = named or client.balancing() or routed

    def read_limits(self, started: Sequence["Server"]) -> None:
        """`started` are the endpoints' servers, if they are migload's. Their logs tell more after a probe."""
        for place, (endpoint, client) in enumerate(zip(self.endpoints, self._clients, strict=True)):
            endpoint.limits = client.limits(started[place].startup() if started else Startup())

    def requests(self, scenario: Scenario) -> list["WarmupTraffic"]:
        """For the Tritons that migload started. Requests are joined, so they carry their own raw bytes."""
        from migload.serving.warmup import WarmupTraffic

        def pool(workload: Workload) -> PayloadPool:
            if not self.regions and workload.binary is None:
                return self._pool(scenario, workload)
            raw = workload.model_copy(update={"binary": None})
            return self._clients[self._holders(raw)[0]].build_pool(raw, self.model(raw), scenario.seed)

        return [
            WarmupTraffic(self.model(workload), pool(workload).requests, workload)
            for workload in scenario.workloads
            if workload.model not in scenario.own_servers
        ]

    def inputs(self, scenario: Scenario) -> dict[str, InputsUnderstood]:
        pools = {workload.name: self._pool(scenario, workload) for workload in scenario.workloads}
        return {name: pool.understood for name, pool in pools.items() if pool.understood}

    def warnings(self, scenario: Scenario) -> list[str]:
        return [text for w in scenario.workloads for text in self._pool(scenario, w).warnings]

    def job(self, scenario: Scenario, duration_s: float | None) -> Job:
        flows = [self._flow(scenario, workload) for workload in scenario.workloads]
        transports = {}
        for name in dict.fromkeys(flow.protocol for flow in flows):
            own = [flow for flow in flows if flow.protocol == name]
            transports[name] = load_protocol(name).choose_transport(own, scenario.transport)
        return Job(
            addresses=self._addresses,
            flows=flows,
            accesses=self._accesses,
            transports=transports,
            warmup_s=scenario.warmup,
            duration_s=duration_s,
            timeout_s=scenario.timeout,
            max_in_flight=scenario.max_in_flight,
            max_response_bytes=scenario.max_response_mib << 20,
        )

    def statistics(self) -> dict[str, StatsSource]:
        sources = {}
        for endpoint, client in zip(self.endpoints, self._clients, strict=True):
            held = [model for (name, _), model in self._models.items() if name in endpoint.models]
            members = frozenset(member for model in held for member in model.members)
            models, balancing = frozenset(endpoint.models), self._balancing.get(endpoint.name)
            sources[endpoint.name] = StatsSource(
                client.statistics, models, members, balancing, metrics=client.metrics
            )
        return sources

    def _check_caches(self, scenario: Scenario) -> None:
        """A Triton has a cache only if it was started with one."""
        if scenario.endpoints or any(arg.startswith(_CACHE_FLAGS) for arg in scenario.server.args):
            for workload in scenario.workloads:
                if self._models[workload.model, workload.version].caches and not workload.payloads:
                    raise BadInput(
                        f"'{workload.model}' has a response cache, and migload repeats its requests, so the "
                        "cache would be measured and not the model. Remove 'response_cache' from the model's "
                        f"config, or give '{workload.name}' as many 'payloads' as its real traffic has "
                        "distinct requests."
                    )

    def _sharers(self) -> dict[int, "Sharer"]:
        from migload.load.protocols.kserve.sharing import Sharer

        sharers = {}
        for place, (endpoint, address) in enumerate(zip(self.endpoints, self._addresses, strict=True)):
            if PROTOCOLS[endpoint.protocol].takes_text:
                continue
            if not on_this_host(endpoint.url):
                raise BadInput(
                    f"{endpoint.url} is another host, and shared memory reaches only this one. "
                    "Run migload there, or remove 'shared_memory'."
                )
            if endpoint.name in self._several_hosts:
                raise BadInput(
                    f"{endpoint.url} has several addresses, and shared memory reaches only one server. "
                    "List each under 'endpoints', or remove 'shared_memory'."
                )
            ours = bool(endpoint.launcher)
            sharers[place] = Sharer(
                protocol=endpoint.protocol, address=address, access=self._accesses[place], ours=ours
            )
        return sharers

    def _holders(self, workload: Workload) -> list[int]:
        return [place for place, endpoint in enumerate(self.endpoints) if endpoint.takes(workload)]

    def _pool(self, scenario: Scenario, workload: Workload) -> PayloadPool:
        workload, seed = with_load(scenario.workloads, workload) if workload.api else workload, scenario.seed
        if workload.name not in self._pools or self._pools[workload.name][0] != seed:
            holders, model = self._holders(workload), self.model(workload)
            if self.regions and not workload.api:
                pool = self.regions.build_pool(workload, model, seed, holders)
            else:
                pool = self._clients[holders[0]].build_pool(workload, model, seed)
            self._pools[workload.name] = seed, pool
        return self._pools[workload.name][1]

    def _flow(self, scenario: Scenario, workload: Workload) -> FlowPlan:
        model, holders = self.model(workload), self._holders(workload)
        pool = self._pool(scenario, workload)
        scheduled = not (workload.concurrency or workload.after)
        bounds = [*workload.bounds, *bounds_over(scenario.workloads, workload)]
        begun = (step for step in scenario.workloads if steps_to(scenario.workloads, step)[0] is workload)
        flow = FlowPlan(
            name=workload.name,
            protocol=self.endpoints[holders[0]].protocol,
            payloads=pool.requests,
            endpoints=holders,
            weights=[self.endpoints[place].weight for place in holders],
            routing=workload.routing or scenario.routing,
            routing_seed=stream_seed(scenario.seed, workload.name, "routing"),
            arrivals=arrival_plan(workload, scenario.seed) if scheduled else None,
            concurrency=workload.concurrency or 0,
            after=list(workload.after),
            share=workload.share,
            first_chain_id=first_chain_id(scenario.seed, workload.name),
            patience_s=max((bound.limit_s for bound in bounds), default=None),
            highest_percentile=max((bound.percentile for bound in bounds), default=0.0),
            stream=workload.stream,
            decoupled=model.decoupled,
            check=CheckPlan(expected=pool.expected, **dict(workload.check)) if workload.check else None,
            settings=pool.settings,
            by_row=pool.by_row or any(self._pool(scenario, step).by_row for step in begun),
            sessions=pool.sessions,
        )
        if flow.by_row and flow.arrivals:
            flow.arrivals = with_distinct_rows(flow.arrivals)
        if workload.sequences and not model.stateful:
            raise BadInput(
                f"'{workload.model}' has no sequence batcher. Remove 'sequences' from its workload."
            )
        if model.stateful:
            wanted = workload.sequences or Sequences()
            # Each workload counts up from a start of its own, below 2^31 for models whose ids are INT32.
            room = 2**30 // len(scenario.workloads)
            flow.sequences = SequencePlan(
                lengths=pool.sequence_lengths or [wanted.length],
                live=wanted.live,
                first_id=1 + scenario.workloads.index(workload) * room + secrets.randbelow(room // 2),
                text_ids=model.text_ids,
                idle_s=model.sequence_idle_s,
            )
        return flow


def _first_answer(send: Callable[[float], None], timeout_s: float, patience_s: float) -> None:
    """A server that fails or loses some requests can be measured. Only one that fails them all cannot."""
    first_s = max(timeout_s, patience_s / 3)
    try:
        persist(partial(send, first_s))
    except Unanswered:
        if first_s >= patience_s:
            raise
        persist(partial(send, patience_s - first_s))


def _has_several_hosts(address: Address) -> bool:
    places = Places(address)
    if places.dead:
        dead = listing(list(map(str, places.dead)))
        progress.note(f"Notice: {address.url} also stands for {dead}, where nothing listens.")
    return places.several_hosts
