"""The inference points of a sweep: a Triton whose batches are always full, and ordinary runs against it."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from migload.common.errors import BadInput, CannotMeasure
from migload.common.units import NS_PER_S
from migload.common.wording import listing
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.shapes import can_pad
from migload.load.protocols.grpc.client import TritonClient
from migload.models.config import cannot_batch
from migload.models.entries import Entry, read_entries
from migload.profiles.fit import lone_requests, transit_ms
from migload.results.folder import Run
from migload.run.endpoints import started_endpoints
from migload.run.locust_process import KeptLocust
from migload.run.options import RunOptions
from migload.run.targets import Targets
from migload.run.testbed import Testbed
from migload.scenario.schema import Scenario
from migload.scenario.workload import Length, Workload
from migload.serving.factory import ServerFactory
from migload.serving.fleet import Fleet, FleetOptions, serve_on
from migload.serving.launchers import Launcher
from migload.studies.profile.figures import (
    LEAST_BATCHES,
    Figures,
    batch_ends_s,
    require_answers,
    timing,
    turns_s,
)
from migload.studies.profile.reserved_slice import LAYOUT, ReservedSlice
from migload.studies.profile.reshaping import reshape_ms
from migload.studies.profile.sweep import WARMUP_S, ProfilePoint
from migload.telemetry.triton_stats import read_histories

# One batch waits behind each that runs, so that no instance ever idles.
_DEPTH = 2
# A model's first batch may compile kernels.
_FIRST_BATCH_TIMEOUT_S = 600.0
_PADDED_PAYLOADS = 256
# At this load many requests find the server idle, and many queue behind just one.
_LIGHT_LOAD = 0.5
_MOST_LIGHT_RPS = 500.0
_LIGHT_REQUESTS = 60
_MOST_LIGHT_S = 10.0
_FULL_SHARE = 0.9
# With less than this share of its life in the server, a batch was often not there when its turn came.
_FED_SHARE = 0.55


class InferenceProfiler:
    def __init__(
        self, scenario: Scenario, reserved: ReservedSlice, fleet: Fleet, targets: Targets, options: RunOptions
    ) -> None:
        self._scenario, self._reserved, self._options = scenario, reserved, options
        self._fleet, self._targets = fleet, targets
        self._model = targets.model(scenario.workloads[0])
        self.warnings = list(fleet.warnings)
        if self._model.decoupled or self._model.stateful:
            raise BadInput(
                f"'{self._model.name}' streams or keeps state, so a batch has no one time. "
                "Measure it with `migload capacity`."
            )
        if self._model.members:
            raise BadInput(
                f"'{self._model.name}' is an ensemble, whose steps work side by side, so a batch has no one "
                f"time. Profile {listing(list(self._model.members))}, and write them as a chain with 'after'."
            )

    def length_of(self, point: ProfilePoint) -> int | None:
        if self._options.emulate:
            return point.length
        if _has_own_inputs(own := self._scenario.workloads[0]):
            return point.length if can_pad(own, self._model) else None
        usual = _usual_lengths(own, self._model)
        if usual and not (point.length or usual[0]):
            raise BadInput(
                f"An input of '{point.model}' has an open size. Give its sizes, like --length 128."
            )
        return (point.length or usual[0]) if usual else None

    def measure(self, point: ProfilePoint) -> Figures:
        workload = self._workload(point)
        payload, turn_s = self._warm(workload, point)
        self._reserved.read_idle()
        load = {"concurrency": _DEPTH * point.batch * point.instances}
        with self._reserved.sampling() as usage:
            run = self._run(point, workload.model_copy(update=load), turn_s)
        figures = self._timing(run, point)
        figures |= self._reserved.run_figures(usage, run, figures["throughput"])
        if point.batch == 1:
            figures |= self._when_idle(point, workload, figures["latency_p50_ms"])
        server = self._fleet.servers[0]
        if self._fleet.gpus and point.batch > 1 and point.instances == 1 and "status" not in figures:
            with closing(TritonClient(server.url)) as client:
                turn_ms = figures["latency_p50_ms"]
                figures["reshape_ms"] = reshape_ms(
                    client, payload, point.batch, turn_ms, _FIRST_BATCH_TIMEOUT_S
                )
        return figures | {"launcher": server.launcher, "backend": server.backend}

    def _workload(self, point: ProfilePoint) -> Workload:
        """With no load yet. Its name differs by length, since requests are built once for each name."""
        own = self._scenario.workloads[0]
        change: dict[str, Any] = {"name": f"{own.model[:180]}-{point.length or 'profile'}", "rate": None}
        change["length"] = None
        if point.length and _has_own_inputs(own):
            change |= {"pad": (point.length,), "payloads": own.payloads or _PADDED_PAYLOADS}
        elif point.length and not self._options.emulate:
            flat = [name for name in own.inputs if _is_sequence(own, self._model, name)]
            inputs = own.inputs | {name: own.inputs[name].model_copy(update={"shape": None}) for name in flat}
            change |= {"inputs": inputs, "length": Length(choice=(point.length,)), "pad": ()}
        return own.model_copy(update=change)

    def _warm(self, workload: Workload, point: ProfilePoint) -> tuple[bytes, float]:
        """Give each instance a batch, twice, which finds what does not fit. Returns a request and a turn."""
        server = self._fleet.servers[0]
        single = workload.model_copy(update={"payloads": 1})
        with closing(TritonClient(server.url)) as client:
            (payload,) = client.build_pool(single, self._model, 0).requests
            for _ in range(2):
                started_s = time.monotonic()
                count = point.batch * point.instances
                if (error := client.first_error(payload, count, _FIRST_BATCH_TIMEOUT_S)) is not None:
                    raise CannotMeasure(server.failure() or error)
        return payload, time.monotonic() - started_s

    def _run(self, point: ProfilePoint, workload: Workload, turn_s: float, least_s: float = 0) -> Run:
        scenario, reserved = self._scenario, self._reserved
        warmup_s = round(max(WARMUP_S, 1.5 * turn_s), 1)
        duration_s = max(scenario.duration or 0, round(max(least_s, LEAST_BATCHES * turn_s), 1))
        times = {"warmup": warmup_s, "duration": duration_s, "timeout": max(30.0, round(20 * turn_s))}
        load = {"workloads": (workload,), "max_in_flight": max(1000, workload.concurrency or 0)}
        scenario = scenario.model_copy(update=times | load)
        folder, options = reserved.new_folder(point), self._options
        # Batches are timed between runs, which even an idle Locust would disturb.
        with KeptLocust(options, folder / "logs") as locust:
            testbed = Testbed(
                scenario, LAYOUT, options, self._fleet, self._targets, reserved.meter, locust, reserved.idle_w
            )
            run = testbed.measure(scenario, folder)
        # It is the sweep that cuts the inputs to each length, and not the user.
        ours = self._targets.warnings(scenario) if point.length else []
        self.warnings += [warning for warning in run.manifest.warnings if warning not in ours]
        require_answers(run, self._fleet.servers[0])
        return run

    def _timing(self, run: Run, point: ProfilePoint) -> Figures:
        records, summary = run.records(), run.summary
        ends_s = batch_ends_s(records.done_ns[records.ok] / NS_PER_S, point.batch)
        turns = turns_s(ends_s, point.instances, *summary.window_s)
        if not len(turns):
            raise CannotMeasure("No batch ended in the measured time. Raise --duration.")
        figures = timing([turns], point.batch * point.instances)
        stats = next(iter(summary.endpoints.values())).triton.get(point.model)
        if not (stats and stats.executions and stats.busy_s):
            return figures | {"note": "Triton timed no batch of this model, so latency_ms has the overhead."}
        # A turn is the batch's computing, by Triton's count, and the server's work around it.
        compute_ms = 1000 * stats.busy_s / stats.executions
        figures |= {
            "latency_ms": compute_ms,
            "batch_overhead_ms": max(0.0, figures["latency_ms"] - compute_ms),
        }
        mean_ms = next(iter(summary.workloads.values())).latency_ms.mean
        if (stats.mean_batch or 0) < _FULL_SHARE * point.batch:
            note = f"Batches held {stats.mean_batch:.1f} samples. Give inputs one shape, or add --processes."
            figures |= {"status": "suspect", "note": note}
        elif mean_ms and stats.server_ms and stats.server_ms < _FED_SHARE * mean_ms:
            figures["note"] = "The client or gRPC set the pace, and the overhead holds that. Try --processes."
        return figures

    def _when_idle(self, point: ProfilePoint, workload: Workload, turn_ms: float) -> Figures:
        """What a request to an idle server takes beyond its turn, from a light Poisson load."""
        rate = min(_MOST_LIGHT_RPS, _LIGHT_LOAD * 1000 / turn_ms)
        least_s = min(_MOST_LIGHT_S, _LIGHT_REQUESTS / rate)
        run = self._run(point, workload.model_copy(update={"rate": rate}), 2 / rate, least_s)
        records, histories = run.records(), read_histories(run.folder, run.manifest.clock_origin_ns)
        history = next(iter(histories.values()), {}).get(point.model)
        outside_ms = transit_ms(records, history) if history else None
        return (
            lone_requests(records).after_idle(outside_ms)
            if point.instances == 1
            else {"transit_ms": outside_ms}
        )


def _has_own_inputs(workload: Workload) -> bool:
    return bool(workload.data) or any(spec.file for spec in workload.inputs.values())


def _is_sequence(workload: Workload, model: ModelInfo, name: str) -> bool:
    """Whether the length fills this input. Of the shapes that a workload sets, it replaces only flat ones."""
    info, spec = model.inputs.get(name), workload.inputs.get(name)
    if info is None or (info.optional and not spec):
        return False
    if spec and spec.shape is not None and len(spec.shape) > 1:
        return -1 in spec.shape
    return -1 in (info.dims if info.batched or len(info.dims) == 1 else info.dims[1:])


def _usual_lengths(workload: Workload, model: ModelInfo) -> list[int | None]:
    """For each input that the length fills, the size that its export suggests."""
    return [
        info.usual_shape[info.dims.index(-1)] if info.usual_shape and -1 in info.dims else None
        for name, info in model.inputs.items()
        if _is_sequence(workload, model, name)
    ]


@contextmanager
def open_inference(
    scenario: Scenario,
    reserved: ReservedSlice,
    launcher: Launcher | None,
    factory: ServerFactory,
    options: RunOptions,
) -> Iterator[InferenceProfiler]:
    """A server with the batching of the scenario's layout, on the slice that is held."""
    scenario, serving = factory.adapt(scenario), FleetOptions(factory=factory)
    held = reserved.serving(scenario)
    with ExitStack() as stack:
        fleet = stack.enter_context(serve_on(scenario, held, launcher, reserved.folder / "logs", serving))
        server = fleet.servers[0]
        if (entries := list(map(_plainly_batched, server.recipe.entries))) != list(server.recipe.entries):
            server.recipe = replace(server.recipe, entries=entries)
            server.restart()
        targets = stack.enter_context(Targets(scenario, started_endpoints(fleet)))
        stack.callback(reserved.pids.clear)
        reserved.pids.update(fleet.pids())
        yield InferenceProfiler(scenario, reserved, fleet, targets, options)


def _plainly_batched(entry: Entry) -> Entry:
    """Without the settings that would cut a batch short, shed a request or answer it from a cache."""
    config = copy.deepcopy(entry.config)
    config.ClearField("response_cache")
    if config.HasField("dynamic_batching"):
        for name in ("preferred_batch_size", "default_queue_policy", "priority_queue_policy"):
            config.dynamic_batching.ClearField(name)
    return replace(entry, config=config)


def unbatched_models(scenario: Scenario, names: Sequence[str]) -> list[str]:
    entries = read_entries(scenario.model_repository, names)
    return [name for name in names if cannot_batch(entries[name].config)]
