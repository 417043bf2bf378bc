"""Emulated slices: real Triton servers whose models hold each batch for its profiled time."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from migload.common.errors import BadInput
from migload.load.inputs.lengths import lengths_of
from migload.models.config import pb
from migload.models.entries import Entry, check_model_name
from migload.scenario.layout import SliceSpec
from migload.scenario.schema import Scenario
from migload.scenario.workload import Length, Workload
from migload.serving.factory import ServerFactory
from migload.serving.launchers import EMULATED_BACKEND, Embedded, Launcher
from migload.serving.layout import Slice, cpu_slices, gpu_layouts, planned_slices
from migload.serving.slices import Reservation, cpu_env

INPUT_LENGTH = 16


@dataclass(frozen=True)
class Emulation(ServerFactory):
    origin = "emulated"

    gpu_type: str | None
    """The profile's GPU. None for a profile of CPU slices."""
    batch_seconds: Callable[[str, str, int, int | None], Mapping[int, float]]
    """From a model, a slice, its instances and an input length to the seconds of each batch size."""
    warnings: Sequence[str] = ()
    """About the profile."""

    def plan_slices(self, scenario: Scenario, layout_name: str | None) -> Reservation:
        if layout_name is None:
            raise BadInput("Emulation needs a layout. Add one to the scenario: `layouts: {seven: 7x1g}`.")
        layout = scenario.layouts[layout_name]
        if layout.on_cpu:
            slices = cpu_slices(layout)
        else:
            gpus, _ = gpu_layouts(layout, scenario.devices, self.gpu_type)
            slices = [where for i, gpu in enumerate(gpus) for where in planned_slices(gpu, f"emulated-{i}")]
        untrained = "Emulation leaves the training neighbours out. Measure their effect on a GPU."
        return Reservation(
            [_emulated(where, number * len(scenario.model_names)) for number, where in enumerate(slices)],
            "cpu" if layout.on_cpu else "gpu",
            warnings=[*self.warnings, *[untrained] * any(where.spec.neighbour for where in slices)],
        )

    def launcher(self, scenario: Scenario, models: Sequence[str], *, on_gpu: bool) -> Launcher:
        (launcher := Embedded()).check(dict.fromkeys(models, EMULATED_BACKEND))
        return launcher

    def export(self, scenario: Scenario, specs: Sequence[SliceSpec]) -> None:
        """Emulated models have no files."""

    def entries(self, scenario: Scenario, where: Slice) -> list[Entry]:
        return [_entry(self, scenario, model, where) for model in scenario.models_on(where.spec)]

    def adapt(self, scenario: Scenario) -> Scenario:
        """An emulated model has one input of its own, as long as the real one's, and draws no power."""
        blank = dict.fromkeys(("length", "check", "sequences", "processor")) | {"inputs": {}, "version": ""}
        blank |= dict.fromkeys(("data", "column", "pad"), ())

        def adapted(workload: Workload) -> Workload:
            if not _has_lengths(scenario, workload.model):
                return workload.model_copy(update=blank)
            lengths = tuple(length or INPUT_LENGTH for length in lengths_of(workload))
            sent = {"length": Length(choice=lengths), "payloads": len(lengths)}
            return workload.model_copy(update=blank | sent)

        return scenario.model_copy(
            update={"workloads": tuple(map(adapted, scenario.workloads)), "power": None}
        )


def _has_lengths(scenario: Scenario, model: str) -> bool:
    return any(any(lengths_of(workload)) for workload in scenario.workloads if workload.model == model)


@functools.cache
def _board() -> str:
    """A file in memory, in which the models of a slice tell each other that they are at work."""
    board = os.memfd_create("migload-board")
    # Its pages take memory only once they are written.
    os.ftruncate(board, 1 << 28)
    return f"/proc/{os.getpid()}/fd/{board}"


def _emulated(where: Slice, first_slot: int) -> Slice:
    env = cpu_env(1) | {"MIGLOAD_BOARD": _board(), "MIGLOAD_FIRST_SLOT": str(first_slot)}
    return replace(where, env=env).with_spec(neighbour=None)


def _entry(emulation: Emulation, scenario: Scenario, model: str, where: Slice) -> Entry:
    """A setting comes from the slice, else from `models:`, else from the profile."""
    spec, defaults = where.spec, scenario.exported.get(check_model_name(model))
    instances, taken = spec.instances or 1, scenario.taken_by(spec)
    lengths = dict.fromkeys(n for workload in taken if workload.model == model for n in lengths_of(workload))
    seconds = {
        length or INPUT_LENGTH: emulation.batch_seconds(model, where.name, instances * spec.servers, length)
        for length in lengths or [None]
    }
    largest = min(map(max, seconds.values()))
    max_batch = spec.max_batch or (defaults and defaults.max_batch) or largest
    if max_batch > largest:
        raise BadInput(
            f"The profile has '{model}' on {where.name} up to a batch of {largest}, and the layout allows "
            f"{max_batch}. Lower 'max_batch', or profile larger batches."
        )
    delay_s = spec.queue_delay if spec.queue_delay is not None else defaults and defaults.queue_delay
    entry = echo_entry(model, max_batch, seconds, delay_s or 0, instances)
    if _has_lengths(scenario, model):
        entry.config.input[0].dims[0] = entry.config.output[0].dims[0] = -1
    if model in (sharers := list(dict.fromkeys(workload.model for workload in taken))) and sharers[1:]:
        entry.config.parameters["migload.slot"].string_value = json.dumps(
            [sharers.index(model), len(sharers)]
        )
    return entry


def echo_entry(
    model: str,
    max_batch: int,
    hold_s: Mapping[int, Mapping[int, float]],
    delay_s: float = 0,
    instances: int = 1,
) -> Entry:
    """A model that returns its input. `hold_s` has the times of some batch sizes, for some lengths."""
    points = {length: sorted(times.items()) for length, times in hold_s.items()}
    tensor = {"data_type": pb.TYPE_FP32, "dims": [INPUT_LENGTH]}
    config = pb.ModelConfig(
        name=model,
        backend=EMULATED_BACKEND,
        max_batch_size=max_batch,
        input=[tensor | {"name": "INPUT"}],
        output=[tensor | {"name": "OUTPUT"}],
        dynamic_batching={"max_queue_delay_microseconds": round(delay_s * 1e6)},
        instance_group=[{"count": instances, "kind": pb.ModelInstanceGroup.KIND_CPU}],
        parameters={"migload.hold_s": {"string_value": json.dumps(points)}},
    )
    return Entry(model, None, config, EMULATED_BACKEND)
