"""Emulated slices: real Triton servers whose models hold each batch for its profiled time."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from tritonclient.grpc import model_config_pb2 as pb

from migload.common.errors import BadInput
from migload.models.entries import Entry, check_model_name
from migload.scenario.layout import SliceSpec
from migload.scenario.servers import ModelSpec

EMULATED_BACKEND = "emulated"
_INPUT_LENGTH = 16


@dataclass(frozen=True)
class Emulation:
    gpu_type: str | None
    """The profile's GPU. None for a profile of CPU slices."""
    batch_seconds: Callable[[str, str, int], Mapping[int, float]]
    """From a model, a slice and the instances that share it to the seconds that each batch size takes."""


def emulated_entry(
    emulation: Emulation, model: str, slice_name: str, spec: SliceSpec, defaults: ModelSpec | None
) -> Entry:
    """A model with no files. A setting comes from the slice, else from `models:`, else from the profile."""
    instances = spec.instances or 1
    seconds = emulation.batch_seconds(check_model_name(model), slice_name, instances * spec.servers)
    sizes = sorted(seconds)
    max_batch = spec.max_batch or (defaults and defaults.max_batch) or sizes[-1]
    if max_batch > sizes[-1]:
        raise BadInput(
            f"The profile has '{model}' on {slice_name} up to a batch of {sizes[-1]}, and the layout allows "
            f"{max_batch}. Lower 'max_batch', or profile larger batches."
        )
    delay_s = spec.queue_delay if spec.queue_delay is not None else defaults and defaults.queue_delay
    hold_s = np.interp(np.arange(1, max_batch + 1), sizes, [seconds[size] for size in sizes])
    tensor = {"data_type": pb.TYPE_FP32, "dims": [_INPUT_LENGTH]}
    config = pb.ModelConfig(
        name=model,
        backend=EMULATED_BACKEND,
        max_batch_size=max_batch,
        input=[tensor | {"name": "INPUT"}],
        output=[tensor | {"name": "OUTPUT"}],
        dynamic_batching={"max_queue_delay_microseconds": round((delay_s or 0) * 1e6)},
        instance_group=[{"count": instances, "kind": pb.ModelInstanceGroup.KIND_CPU}],
        parameters={"migload.hold_s": {"string_value": json.dumps(hold_s.tolist())}},
    )
    return Entry(model, None, config, EMULATED_BACKEND)
