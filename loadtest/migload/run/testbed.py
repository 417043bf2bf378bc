"""Servers that are up and probed, with a power meter. They can take one run after another.

What starts servers is imported only when one is to be started.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from migload.common import progress
from migload.common.channel import Channel
from migload.common.errors import BadInput, CannotMeasure
from migload.common.files import locked
from migload.common.plain import to_plain
from migload.common.processes import own_command, usable_cpus
from migload.load.inputs.understood import show_inputs
from migload.load.messages import Prepare
from migload.load.protocols.base import load_protocol
from migload.load.schedules.description import announce_traces, describe_traces, trace_warnings
from migload.load.schedules.schedule import check_size, own_length_s, run_length_s
from migload.results.folder import Run
from migload.results.manifest import Manifest, Origin
from migload.run.active import ActiveRun
from migload.run.endpoints import (
    check_access,
    given_endpoints,
    named_gpus,
    origin_of,
    running_servers,
    started_endpoints,
)
from migload.run.locust_process import KeptLocust
from migload.run.neighbours import Neighbours, check_neighbours
from migload.run.options import RunOptions
from migload.run.preemption import plan_steps
from migload.run.provenance import host, versions
from migload.run.session import Guard, RunResources, Session, Watch
from migload.run.targets import Targets
from migload.scenario.files import scenario_content
from migload.scenario.limits import check_files, check_pair_count, timeout_warnings
from migload.scenario.schema import Scenario
from migload.telemetry import triton_stats
from migload.telemetry.power.meter import PowerMeter
from migload.telemetry.steal import watching_steal
from migload.telemetry.tenants import serving_pids

if TYPE_CHECKING:
    from migload.serving.fleet import Fleet, FleetOptions
    from migload.serving.server import Server

IDLE_S = 2.0
_SETTLE_TIMEOUT_S = 300.0
_SUMMARY_BYTES_PER_REQUEST = 150


@dataclass
class Testbed:
    scenario: Scenario
    layout: str | None
    options: RunOptions
    fleet: "Fleet | None"
    """None for servers that migload did not start."""
    targets: Targets
    meter: PowerMeter
    locust: KeptLocust | Channel
    """Ours, or the channel to one that the user started."""
    idle_w: float | None = None
    neighbours: Neighbours = field(default_factory=Neighbours)
    _left_work: bool = field(default=False, init=False)

    @property
    def servers(self) -> list["Server"]:
        return self.fleet.servers if self.fleet else []

    def measure(
        self, scenario: Scenario, folder: Path, watch: Watch | None = None, guard: Guard | None = None
    ) -> Run:
        """One run of a study. Ctrl-C saves the partial run, then raises `Interrupted`."""
        folder.mkdir(parents=True, exist_ok=True)
        active = new_run(folder, scenario, self.layout, self.options)
        with locked(folder), active.recording():
            self.load(active, scenario, watch, guard=guard)
        self._left_work = any(w.ok < w.scheduled for w in active.result.summary.workloads.values())
        return active.result

    def load(
        self,
        run: ActiveRun,
        scenario: Scenario,
        watch: Watch | None = None,
        *,
        guard: Guard | None = None,
        looks: int = 1,
        open_ended: bool = False,
    ) -> None:
        """Send the traffic, and log it to `run`.

        `watch` may end it early. With `open_ended`, a scenario that sets no length runs until the user's
        Locust stops it.
        """
        scenario = self.fleet.factory.adapt(scenario) if self.fleet else scenario
        for server in self.servers:
            if server.failure():
                server.restart()
        self.neighbours.start(scenario)
        duration_s = own_length_s(scenario) if open_ended else run_length_s(scenario)
        job = self.targets.job(scenario, duration_s)
        steps = plan_steps(scenario.preemption, self.servers) if scenario.preemption else []
        manifest = self._manifest(scenario, duration_s, looks, job.transport)
        locust = self.locust
        resources = RunResources(
            self.meter, self.servers, steps, self.options.quiet, isinstance(locust, Channel)
        )
        if not self.options.quiet:
            span = f"{'up to ' * bool(watch)}{duration_s:.4g} s" if duration_s else "as long as Locust runs"
            progress.note(f"Warming up for {scenario.warmup:g} s, then measuring for {span} ...")
        run.begin(manifest)
        warnings: list[str] = []
        try:
            with ExitStack() as stack:
                channel = locust if isinstance(locust, Channel) else locust.channel(self._spare_cpus())
                stack.enter_context(self.meter.record(run.folder))
                session = Session(channel, run, scenario, resources, watch, guard)
                labels = [(load_protocol(flow.protocol).label, flow.name) for flow in job.flows]
                try:
                    session.prepare(Prepare(to_plain(job), labels, job.warmup_s))
                except CannotMeasure:
                    self._check_servers(scenario)
                    raise
                stack.enter_context(self.neighbours.watching(warnings))
                stack.enter_context(watching_steal(warnings))
                counters = triton_stats.recording(run.folder, self.targets.statistics())
                session.run(stack.enter_context(counters))
                warnings += self.targets.regions.losses() if self.targets.regions else []
        finally:
            if not run.whole and isinstance(locust, KeptLocust):
                locust.close()
            run.warn(*warnings, *self.meter.take_warnings())
            run.checkpoint()

    def settle(self, timeout_s: float = _SETTLE_TIMEOUT_S) -> None:
        """Wait for the servers to work off the requests that we gave up on. A probe queues behind them."""
        if self._left_work and not any(server.failure() for server in self.servers):
            self.targets.probe(self.scenario.model_copy(update={"timeout": timeout_s}), timeout_s)
        self._left_work = False

    def _check_servers(self, scenario: Scenario) -> None:
        """A worker cannot tell a server that has died since its probe from one that it cannot reach."""
        for server in self.servers:
            if cause := server.failure():
                raise CannotMeasure(f"The server {server.name} died before the load began: {cause}")
        try:
            self.targets.probe(scenario)
        except CannotMeasure as error:
            raise CannotMeasure(f"A server stopped answering before the load began. {error}") from None

    def _spare_cpus(self) -> list[int] | None:
        taken = {cpu for where in self.fleet.slices for cpu in where.cpus or ()} if self.fleet else None
        return [cpu for cpu in usable_cpus() if cpu not in taken] if taken else None

    def _model_hashes(self, scenario: Scenario) -> dict[str, Any]:
        """Of the models that our own servers have loaded."""
        if not self.fleet or self.options.emulate:
            return {}
        from migload.models.fingerprint import model_hashes

        return {name: model_hashes(scenario, name) for name in scenario.model_names}

    def _manifest(self, scenario: Scenario, duration_s: float | None, looks: int, transport: str) -> Manifest:
        warnings = trace_warnings(scenario, duration_s) + self.targets.warnings(scenario)
        warnings += timeout_warnings(scenario)
        if check_size(scenario, duration_s or 1) * _SUMMARY_BYTES_PER_REQUEST > psutil.virtual_memory().total:
            warnings.append(
                "This run has more requests than this machine's memory can summarise. "
                "Its records are safe; run `migload report` on a larger machine."
            )
        for warning in () if self.options.quiet else warnings:
            progress.warn(warning)
        return Manifest(
            scenario=scenario_content(scenario),
            layout=self.layout,
            origin=origin_of(scenario, self.fleet),
            endpoints=self.targets.endpoints,
            inputs={} if self.options.emulate else self.targets.inputs(scenario),
            model_hashes=self._model_hashes(scenario),
            warmup_s=scenario.warmup,
            duration_s=duration_s,
            users=self.options.users if any(w.rate_per_user for w in scenario.workloads) else None,
            looks=looks,
            transport=transport,
            warnings=[*(self.fleet.warnings if self.fleet else ()), *warnings],
            traffic=describe_traces(scenario),
            power_absent=self.meter.absent,
            idle_w=self.idle_w,
            command=own_command(),
            versions=versions(),
            hardware=host() | (self.fleet.hardware if self.fleet else {}),
        )


def new_run(folder: Path, scenario: Scenario, layout: str | None, options: RunOptions) -> ActiveRun:
    placeholder = Manifest(
        scenario=scenario_content(scenario),
        layout=layout,
        origin=Origin(kind=options.origin),
        power_absent="The run was interrupted before it began.",
    )
    return ActiveRun(folder, placeholder, of_study=options.quiet)


def preview_testbed(scenario: Scenario, layout_name: str | None, options: RunOptions) -> list[str]:
    """What `open_testbed` would change, for a dry run. It makes the same checks."""
    from migload.serving.fleet import preview_fleet

    layout_name = scenario.layout_name(layout_name)
    if not (fleet_options := _checked(scenario, layout_name, options)):
        raise BadInput("--dry-run is about servers that migload starts. Replace 'endpoints' with 'layouts'.")
    return preview_fleet(scenario, layout_name, fleet_options)


@contextmanager
def open_testbed(
    scenario: Scenario,
    layout_name: str | None,
    log_folder: Path,
    options: RunOptions,
    locust: KeptLocust | Channel | None = None,
) -> Iterator[Testbed]:
    """Bring a layout up, or attach to the scenario's endpoints. All is undone on the way out.

    `locust` is one that has been started already, or the channel to the user's own.
    """
    layout_name = scenario.layout_name(layout_name)
    fleet_options = _checked(scenario, layout_name, options)
    with ExitStack() as stack:
        locust, fleet = locust or stack.enter_context(KeptLocust(options)), None
        if isinstance(locust, KeptLocust):
            locust.log_folder = log_folder
            locust.start()
        if fleet_options:
            from migload.serving.fleet import start_fleet

            fleet = stack.enter_context(start_fleet(scenario, layout_name, log_folder, fleet_options))
            scenario = fleet.factory.adapt(scenario)
        servers = fleet.servers if fleet else []
        endpoints = started_endpoints(fleet) if fleet else given_endpoints(scenario)
        targets = stack.enter_context(Targets(scenario, endpoints))
        if fleet and targets.regions:
            for place, server in enumerate(fleet.servers):
                server.after_restart = partial(targets.regions.restore, place)
        with progress.step("Sending a first request to each model"):
            targets.probe(scenario)
        targets.read_limits(servers)
        if fleet and fleet.gpus:
            from migload.serving.warmup import warm_batch_sizes

            with progress.step("Running each batch size once"):
                fleet.warnings.extend(warm_batch_sizes(fleet.servers, targets.requests(scenario)))
        show_inputs({} if options.emulate else targets.inputs(scenario))
        gpus = fleet.gpus if fleet else named_gpus(scenario)
        neighbours = stack.enter_context(Neighbours(fleet.slices if fleet else (), log_folder))
        attached = serving_pids(s.url for s in running_servers(scenario)) if gpus and not fleet else set()
        meter = stack.enter_context(
            PowerMeter.open(
                scenario.power, gpus, lambda: fleet.pids() | neighbours.pids() if fleet else attached
            )
        )
        idle_w = meter.idle_w(IDLE_S) if fleet else None
        if isinstance(locust, KeptLocust):
            # It ends before the servers do.
            stack.push(locust)
        yield Testbed(scenario, layout_name, options, fleet, targets, meter, locust, idle_w, neighbours)


def _checked(scenario: Scenario, layout_name: str | None, options: RunOptions) -> "FleetOptions | None":
    """Refuse what can be found wrong with no server. Gives how to start the servers, unless they run."""
    if not options.quiet:
        announce_traces(scenario)
    check_size(scenario, run_length_s(scenario))
    check_access(scenario)
    check_files(scenario)
    if scenario.endpoints and not options.emulate:
        check_pair_count(sum(len(scenario.taken_by(e)) for e in scenario.endpoints if e.models))
        return None
    from migload.serving.fleet import FleetOptions

    factory = options.server_factory(scenario, layout_name)
    specs = factory.plan_slices(scenario, layout_name).specs
    check_pair_count(sum(len(scenario.taken_by(spec)) * spec.servers for spec in specs))
    check_neighbours(scenario, specs)
    return FleetOptions(options.yes, factory, generators=options.processes)
