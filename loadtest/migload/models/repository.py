"""Keeping a model repository in step with the models that a scenario asks for."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from migload.common.errors import BadInput
from migload.common.extras import require
from migload.common.files import exclusive, write_atomically, write_document
from migload.common.progress import step, warn
from migload.common.signals import shielded
from migload.common.torch_process import TorchProcess
from migload.models.config import (
    CONFIG_FILE,
    DEFAULT_MAX_BATCH,
    ONNX_BACKEND,
    backend_of,
    ensemble_members,
    exported_config,
    format_config,
    read_config,
)
from migload.models.entries import check_model_name, read_entries
from migload.models.specs import check_spec
from migload.models.stamp import GRAPH_FILE, Stamp, read_stamp
from migload.scenario.schema import Scenario
from migload.scenario.servers import ModelSpec
from migload.scenario.sources import STAMP_FILE, VERSION_FOLDER, Kind, source_kind

_LOCK_FILE = ".export.lock"
_NEEDS = {
    Kind.ONNX: ("onnx", "onnxruntime"),
    Kind.FACTORY: ("torch", "onnx", "onnxscript", "onnxruntime"),
    Kind.BUILTIN: ("torch", "transformers", "onnx", "onnxscript", "onnxruntime"),
    Kind.PRETRAINED: ("torch", "transformers", "onnx", "onnxscript", "onnxruntime"),
}


def check_models(scenario: Scenario, names: Iterable[str]) -> dict[str, str]:
    """The backend of each model and ensemble member, once all are known to be present or exportable."""
    names = list(names)
    entries = read_entries(scenario.model_repository, names, skip=scenario.exported)
    names += [name for entry in entries.values() for name in ensemble_members(entry.config)]
    specs = {name: scenario.exported[name] for name in names if name in scenario.exported}
    _stale(scenario.model_repository, specs)
    return dict.fromkeys(specs, ONNX_BACKEND) | {name: entry.backend for name, entry in entries.items()}


def ensure_models(scenario: Scenario, names: Iterable[str]) -> None:
    """Export those of `names` that the scenario's `models` describes, where they are missing or stale."""
    needed = check_models(scenario, names)
    export_models(
        scenario.model_repository, {name: s for name, s in scenario.exported.items() if name in needed}
    )


def export_models(repository: Path, specs: Mapping[str, ModelSpec]) -> list[str]:
    """Bring each entry up to date, and return the names whose graph was exported again."""
    if not _stale(repository, specs) and all(_is_configured(repository / n, s) for n, s in specs.items()):
        return []
    with exclusive(repository / _LOCK_FILE, f"exporting into {repository}", "Choose another repository."):
        stale = _stale(repository, specs)
        if stale:
            _export(repository, stale)
        for name, spec in specs.items():
            if not _is_configured(folder := repository / name, spec) and (stamp := read_stamp(folder)):
                _configure(folder, spec, stamp, stamp, folder / VERSION_FOLDER)
    return list(stale)


def describe_export(folder: Path) -> list[str]:
    """An exported entry in a few lines."""
    stamp, config = read_stamp(folder), read_config(folder / CONFIG_FILE)
    assert stamp is not None
    lines = [f"input  {tensor}" for tensor in stamp.signature.inputs]
    lines += [f"output {tensor}" for tensor in stamp.signature.outputs]
    if config.max_batch_size:
        lines.append(f"Dynamic batching, up to {config.max_batch_size}.")
    else:
        lines.append("No batching: not every input and output starts with a batch dimension.")
    if stamp.difference is not None:
        lines.append(
            f"At two batch sizes, ONNX Runtime is within {stamp.difference:.1e} of the source's output."
        )
    return lines + stamp.notes


def _stale(repository: Path, specs: Mapping[str, ModelSpec]) -> dict[str, ModelSpec]:
    stale = {}
    for name, spec in specs.items():
        folder = repository / check_model_name(name)
        stamp = read_stamp(folder)
        if not (stamp and stamp.is_current(spec) and (folder / VERSION_FOLDER / GRAPH_FILE).exists()):
            check_spec(name, spec)
            _check_replaceable(folder, is_ours=stamp is not None)
            require(f"Exporting '{name}'", *_NEEDS[source_kind(spec.source)])
            stale[name] = spec
    return stale


def _check_replaceable(folder: Path, *, is_ours: bool) -> None:
    foreign = [
        path for path in folder.glob("[0-9]*/*") if not (is_ours and path.parent.name == VERSION_FOLDER)
    ]
    config = folder / CONFIG_FILE
    if config.exists() and backend_of(read_config(config), folder) not in ("", ONNX_BACKEND):
        foreign.append(config)
    if foreign:
        raise BadInput(
            f"{foreign[0]} was not exported by migload, which will not replace it. "
            "Export under another name, or serve it as it is by leaving it out of `models`."
        )


def _is_configured(folder: Path, spec: ModelSpec) -> bool:
    stamp = read_stamp(folder)
    asked = stamp and (stamp.max_batch, stamp.queue_delay_s)
    return (folder / CONFIG_FILE).exists() and asked == (spec.max_batch, spec.queue_delay)


def _export(repository: Path, specs: Mapping[str, ModelSpec]) -> None:
    """One process converts them all, since importing torch takes as long as an export."""
    # Inside the repository, so that a finished graph moves into place in one step.
    with TorchProcess("migload.models.exporter", under=repository) as process:
        for index, (name, spec) in enumerate(specs.items()):
            with step(f"Exporting {name}" + ("" if name == spec.source else f" from {spec.source}")):
                (draft := process.folder / str(index)).mkdir()
                process.send((spec, draft))
                stamp = process.receive(f"Cannot export '{name}'")
                _install(repository / name, spec, stamp, draft)
            for warning in stamp.warnings:
                warn(f"Model '{name}': {warning}")


def _install(folder: Path, spec: ModelSpec, stamp: Stamp, draft: Path) -> None:
    with shielded():
        _configure(folder, spec, stamp, read_stamp(folder), draft)
        if (version := folder / VERSION_FOLDER).exists():
            version.rename(draft.with_suffix(".old"))
        draft.rename(version)


def _configure(folder: Path, spec: ModelSpec, stamp: Stamp, before: Stamp | None, version: Path) -> None:
    """Write config.pbtxt, and the stamp into `version`. A removed setting returns to its default."""
    max_batch, delay_s = spec.max_batch, spec.queue_delay
    if before and stamp.signature.is_batched:
        max_batch = max_batch or (DEFAULT_MAX_BATCH if before.max_batch else None)
        delay_s = 0.0 if delay_s is None and before.queue_delay_s else delay_s
    path = folder / CONFIG_FILE
    existing = read_config(path) if path.exists() else None
    config = exported_config(folder.name, stamp.signature, max_batch, delay_s, existing)
    if config != existing:
        folder.mkdir(exist_ok=True)
        write_atomically(path, format_config(config))
    asked = {"max_batch": spec.max_batch, "queue_delay_s": spec.queue_delay}
    write_document(version / STAMP_FILE, stamp.model_copy(update=asked))
