"""A layout brought up: every server of every slice, ready."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from migload.common.errors import BadInput
from migload.common.files import safe_name
from migload.common.progress import note, step
from migload.common.signals import shielded
from migload.common.wording import listing, plural
from migload.gpu.partition import preview_partition
from migload.gpu.readiness import check_ready
from migload.models.config import ONNX_BACKEND
from migload.models.repository import check_models
from migload.scenario.layout import SliceSpec
from migload.scenario.schema import Scenario
from migload.serving.commands import own_launcher
from migload.serving.factory import ServerFactory
from migload.serving.fleet_warnings import gpu_warnings
from migload.serving.launchers import Embedded, Launcher, Recipe, check_args
from migload.serving.layout import Slice, servers_on, triton_models, who_shares
from migload.serving.round_trip import ensure_round_trip
from migload.serving.server import Server
from migload.serving.slices import GpuRequest, Reservation, reserve_slices

MAX_LOCAL_SERVERS = 256


@dataclass(frozen=True)
class FleetOptions:
    yes: bool = False
    factory: ServerFactory = field(default_factory=ServerFactory)
    http: bool = False
    """Serve HTTP beside gRPC."""
    first_port: int | None = None
    """The first server's port, which the others follow. By default, free ones."""
    generators: int = 1
    """The load generator's processes, which need cores too."""


@dataclass(frozen=True, kw_only=True)
class Fleet(Reservation):
    factory: ServerFactory
    servers: list[Server]

    def pids(self) -> set[int]:
        """Every process of every running server."""
        return {pid for server in self.servers for pid in server.pids()}


def preview_fleet(scenario: Scenario, layout_name: str | None, options: FleetOptions) -> list[str]:
    """What `start_fleet` would change, for a dry run. It makes the same checks."""
    plan = options.factory.plan_slices(scenario, layout_name)
    check_servers(scenario, plan.specs, options, on_gpu=isinstance(plan, GpuRequest))
    if isinstance(plan, GpuRequest):
        return preview_partition(plan.gpu_specs, plan.devices)
    return [f"No GPU would change: this runs on the CPU, as {', '.join(s.name for s in plan.slices)}."]


@contextmanager
def start_fleet(
    scenario: Scenario, layout_name: str | None, log_folder: Path, options: FleetOptions
) -> Iterator[Fleet]:
    """Check, export, partition and start, in that order, and undo all but the export on exit."""
    plan = options.factory.plan_slices(scenario, layout_name)
    launcher = check_servers(scenario, plan.specs, options, on_gpu=isinstance(plan, GpuRequest))
    if launcher:
        options.factory.export(scenario, plan.specs)
        launcher.fetch()
    for own in _own_launchers(scenario, plan.specs):
        own.fetch()
    with (
        reserve_slices(plan, log_folder, yes=options.yes) as held,
        serve_on(scenario, held, launcher, log_folder, options) as fleet,
    ):
        yield fleet


@contextmanager
def serve_on(
    scenario: Scenario, held: Reservation, launcher: Launcher | None, log_folder: Path, options: FleetOptions
) -> Iterator[Fleet]:
    """Ready servers on slices that are already held, with a launcher from `check_servers`."""
    if isinstance(launcher, Embedded):
        launcher.fetch()
        ensure_round_trip()
    with ExitStack() as stack:
        log_folder.mkdir(parents=True, exist_ok=True)
        servers = _servers(scenario, held.slices, launcher, log_folder, options)
        stack.callback(_close, servers)
        kinds = Counter((s.recipe.launcher is launcher, s.launcher) for s in servers)
        starting = [
            f"{plural(count, 'Triton server' if triton else 'server')} ({name})"
            for (triton, name), count in kinds.items()
        ]
        with step(f"Starting {listing(starting)}"):
            for sentence in who_shares((server.name, server.where.as_recorded) for server in servers):
                note(f"  {sentence}")
            for server in servers:
                server.launch()
            for server in servers:
                server.wait_ready()
        for uuid, mps in held.mps.items():
            mps.check_clients({s.name: s.pids() for s in servers if s.where.uuid == uuid})
        warnings = held.warnings + (gpu_warnings(servers, options.generators) if held.gpus else [])
        warnings += dict.fromkeys(warning for server in servers for warning in server.warnings())
        yield Fleet(**vars(replace(held, warnings=warnings)), factory=options.factory, servers=servers)


def check_servers(
    scenario: Scenario, specs: Sequence[SliceSpec], options: FleetOptions, *, on_gpu: bool
) -> Launcher | None:
    """Refuse what is sure to fail, and choose a launcher if a Triton is needed. It changes nothing."""
    counts = [len(servers_on(spec, scenario)) for spec in specs]
    if (count := sum(counts)) > MAX_LOCAL_SERVERS:
        raise BadInput(
            f"The layout has {count} servers, and migload starts at most {MAX_LOCAL_SERVERS} on one machine. "
            "Use `migload simulate` or `migload deploy` for a fleet of that size."
        )
    if options.first_port and options.first_port + count > 65536:
        raise BadInput(f"{count} ports from {options.first_port} on do not exist. Choose a lower --port.")
    check_args(scenario.server.args)
    models = triton_models(specs, scenario)
    if spoken := next((w for w in scenario.workloads if w.api and w.model in models), None):
        raise BadInput(
            f"'{spoken.name}' needs an OpenAI-compatible server. Give '{spoken.model}' a 'command' under "
            "'models', or name a server that runs: endpoints: [\"http://HOST:8000/v1\"]."
        )
    for own in _own_launchers(scenario, specs):
        own.check({})
    launcher = options.factory.launcher(scenario, models, on_gpu=on_gpu) if models else None
    if on_gpu and options.factory.origin == "measured":
        embedded = isinstance(launcher, Embedded)
        own_runtime = embedded and ONNX_BACKEND in check_models(scenario, models).values()
        crowded = any(
            spec.sharing != "mps" and (own_runtime or servers > 1 or spec.neighbour)
            for spec, servers in zip(specs, counts, strict=True)
        )
        check_ready(scenario.devices, crowded=crowded, own_runtime=own_runtime)
    return launcher


def _own_launchers(scenario: Scenario, specs: Sequence[SliceSpec]) -> list[Launcher]:
    held = {name for spec in specs for name in scenario.models_on(spec)}
    return [own_launcher(scenario, name) for name in scenario.own_servers if name in held]


def _servers(
    scenario: Scenario,
    slices: Sequence[Slice],
    launcher: Launcher | None,
    log_folder: Path,
    options: FleetOptions,
) -> list[Server]:
    servers: list[Server] = []
    for where in slices:
        held = servers_on(where.spec, scenario)
        if where.gpu and held[1:]:
            where = where.with_spec(sharing=where.sharing or "time-slicing")
        for models, own in held:
            name = f"{where.name}-{len(servers)}"
            log = (log_folder / f"{'server' if own else 'triton'}-{safe_name(name)}.log").absolute()
            if own:
                recipe = Recipe(own_launcher(scenario, models[0]), (), log, where)
            else:
                assert launcher
                entries = options.factory.entries(scenario, where)
                recipe = Recipe(launcher, entries, log, where, scenario.server.args, options.http)
            port = options.first_port and options.first_port + len(servers)
            recipe = replace(recipe, port=port, shared_memory=scenario.shared_memory)
            servers.append(Server(name, recipe, models))
    return servers


def _close(servers: Sequence[Server]) -> None:
    with shielded(), ExitStack() as stack:
        for server in servers:
            stack.callback(server.close)
