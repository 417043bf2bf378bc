"""A server's own model repository: links to the user's files, beside configurations tuned for its slice."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from migload.common.errors import BadInput
from migload.models.config import (
    CONFIG_FILE,
    ONNX_BACKEND,
    ModelConfig,
    cannot_batch,
    ensemble_members,
    format_config,
    pb,
)
from migload.models.entries import Entry, has_versions
from migload.scenario.layout import SliceSpec

_KIND = pb.ModelInstanceGroup
_CONV_SEARCH, _HEURISTIC = "cudnn_conv_algo_search", "1"


def tuned_entries(entries: Mapping[str, Entry], spec: SliceSpec, cores: int | None) -> list[Entry]:
    """`entries` as a server should load them on a slice of `cores`, or on a GPU if that is None."""
    cores = cores and max(1, cores // spec.servers)
    members = {name for entry in entries.values() for name in ensemble_members(entry.config)}
    # An ensemble may well have a step that cannot batch, which is no reason to refuse a limit for the rest.
    unbatched = spec.model_copy(update={"max_batch": None, "queue_delay": None})
    return [
        _tuned(entry, unbatched if name in members and cannot_batch(entry.config) else spec, cores)
        for name, entry in entries.items()
    ]


def _tuned(entry: Entry, spec: SliceSpec, cores: int | None) -> Entry:
    config = copy.deepcopy(entry.config)
    config.name = entry.name
    _tune_batching(config, entry, spec)
    if entry.backend != "ensemble":
        _place_instances(config, entry.backend, spec.instances, on_gpu=cores is None)
    if entry.backend == ONNX_BACKEND:
        config.backend = ONNX_BACKEND
        _size_threads(config, cores)
        _plan_convolutions_quickly(config)
    return replace(entry, config=config)


def _tune_batching(config: ModelConfig, entry: Entry, spec: SliceSpec) -> None:
    if spec.max_batch is None and spec.queue_delay is None:
        return
    if cannot_batch(config):
        if (spec.max_batch or 1) > 1:
            raise BadInput(
                f"'{entry.name}' has no batch dimension (its max_batch_size is 0), so its slice cannot set "
                "'max_batch'. Remove that, or export the model with a batch dimension."
            )
        return
    config.max_batch_size = spec.max_batch or config.max_batch_size
    if entry.backend == "ensemble":
        return
    if not config.HasField("sequence_batching"):
        config.dynamic_batching.SetInParent()
        batcher = config.dynamic_batching
    elif config.sequence_batching.HasField("oldest"):
        batcher = config.sequence_batching.oldest
    else:
        batcher = config.sequence_batching.direct
    if spec.queue_delay is not None:
        batcher.max_queue_delay_microseconds = round(spec.queue_delay * 1e6)
    if spec.max_batch:
        if sizes := getattr(batcher, "preferred_batch_size", None):
            sizes[:] = [size for size in sizes if size <= spec.max_batch]
        for sample in config.model_warmup:
            sample.batch_size = min(sample.batch_size, spec.max_batch)


def _place_instances(config: ModelConfig, backend: str, instances: int | None, *, on_gpu: bool) -> None:
    if not config.instance_group:
        # Left to itself, the native backend would take two instances on a CPU and the embedded one would not.
        config.instance_group.add(count=1)
    if instances:
        del config.instance_group[1:]
        config.instance_group[0].count = instances
    for group in config.instance_group:
        # A server sees one device, whatever its number was on the machine that the model came from.
        del group.gpus[:]
        if not on_gpu and group.kind != _KIND.KIND_MODEL:
            group.kind = _KIND.KIND_CPU
        elif on_gpu and group.kind == _KIND.KIND_AUTO and backend != "python":
            # KIND_AUTO falls back to the CPU in silence.
            group.kind = _KIND.KIND_GPU


def _size_threads(config: ModelConfig, cores: int | None) -> None:
    """Left to itself, the native backend gives each instance a spinning thread for each core of the host."""
    groups = config.instance_group
    if "intra_op_thread_count" in config.parameters:
        return
    if cores or any(group.kind == _KIND.KIND_GPU for group in groups):
        threads = max(1, (cores or 1) // sum(group.count or 1 for group in groups))
        config.parameters["intra_op_thread_count"].string_value = str(threads)


def _plan_convolutions_quickly(config: ModelConfig) -> None:
    """ONNX Runtime plans each convolution anew at every change of shape, by default in cuDNN's slow way."""
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    chosen = any(_CONV_SEARCH in section.parameters for section in (config, *accelerators))
    if not chosen and any(group.kind == _KIND.KIND_GPU for group in config.instance_group):
        config.parameters[_CONV_SEARCH].string_value = _HEURISTIC


def stage(repository: Path, entries: Iterable[Entry]) -> None:
    repository.mkdir()
    for entry in entries:
        folder = repository / entry.name
        folder.mkdir()
        (folder / CONFIG_FILE).write_text(format_config(entry.config), encoding="utf-8")
        if entry.folder:
            _link_files(entry.folder, folder, deep=entry.backend == "python")
        # Triton wants a version folder even for an ensemble, and git drops empty folders.
        if not has_versions(folder):
            (folder / "1").mkdir()


def _link_files(source: Path, folder: Path, *, deep: bool) -> None:
    for path in source.iterdir():
        if path.name in (CONFIG_FILE, "__pycache__"):
            continue
        if deep and path.name.isdigit() and path.is_dir():
            # Python writes its bytecode beside model.py, which must not be in the user's folder.
            (folder / path.name).mkdir()
            _link_files(path, folder / path.name, deep=False)
        else:
            (folder / path.name).symlink_to(path)
