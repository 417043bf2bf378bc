"""Hashes of what a model is made of, so that figures of one model never pass for another's."""

import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from modulefinder import ModuleFinder
from pathlib import Path

from migload.common.errors import BadInput
from migload.common.files import content_hash, short_hash
from migload.models.config import CONFIG_FILE, ModelConfig, ensemble_members, format_config, pb, read_config
from migload.models.repository import ensure_models
from migload.models.stamp import read_stamp, recipe_of
from migload.scenario.model_server import ModelServer
from migload.scenario.schema import Scenario
from migload.scenario.servers import ModelSpec
from migload.scenario.sources import STAMP_FILE, Kind, local_folder, source_kind

REQUEST_KEYS = ("version", "batch", "inputs", "length", "data", "column", "pad", "parameters", "binary")
"""The keys of a workload that say what its tensors are."""


def model_fingerprint(scenario: Scenario, model: str) -> str | None:
    """Of all that migload would serve, with its config. A stale model is exported first.

    None if the scenario's servers run elsewhere.
    """
    if scenario.endpoints:
        return None
    if own := scenario.own_servers.get(model):
        return content_hash(_named_files(own))
    ensure_models(scenario, [model])
    folders = [scenario.model_repository / name for name, _ in _with_members(scenario, model)]
    return short_hash(*((_served(folder), content_hash([folder / CONFIG_FILE])) for folder in folders))


def model_hashes(scenario: Scenario, model: str) -> list[str]:
    """Of what sets a model's batch times, as far as this machine has it. Nothing is exported.

    One is of the files that Triton loads. An exported model has another of its source, which holds before the
    export and across versions of torch. Two models are the same if they share one.
    """
    if own := scenario.own_servers.get(model):
        return [_own_server_hash(scenario, model, own)]
    served: list[object] = []
    sources: list[object] = []
    for name, config in _with_members(scenario, model):
        folder, spec = scenario.model_repository / name, scenario.exported.get(name)
        fresh = not spec or ((stamp := read_stamp(folder)) and stamp.is_current(spec))
        files = _served(folder) if fresh else None
        if config.HasField("ensemble_scheduling"):
            files = "ensemble"
        source = source_hash(spec) if spec else files
        served.append(files and (files, _tuning(config)))
        sources.append(source and (source, _tuning(config)))
    return sorted({short_hash(*parts) for parts in (served, sources) if all(parts)})


def require_one_request(scenario: Scenario, model: str) -> None:
    """A black box is measured with one kind of request, and nothing tells what another would take."""
    if len(set(_requests(scenario, model))) > 1:
        raise BadInput(
            f"The workloads of '{model}' send unlike requests, and the profile of its server holds for one "
            "kind. Give them the same inputs, or measure its layouts with `migload compare --target-rate`."
        )


def _own_server_hash(scenario: Scenario, model: str, own: ModelServer) -> str:
    """Files count by their names alone, so that a profile can move to a machine that lacks the weights."""
    started = own.model_dump(mode="json", include={"command", "image", "env", "protocol"})
    return short_hash(
        _without_folders(started), own.takes_text or (own.max_batch, _requests(scenario, model)[:1])
    )


def _requests(scenario: Scenario, model: str) -> list[str]:
    own = (workload for workload in scenario.workloads if workload.model == model)
    return [
        _without_folders(w.model_dump(mode="json", include=set(REQUEST_KEYS), exclude_defaults=True))
        for w in own
    ]


def _without_folders(content: object) -> str:
    return re.sub(r'(?<=["=])[.~]*/([^"]*/)?', "", json.dumps(content, sort_keys=True))


def _with_members(scenario: Scenario, model: str) -> Iterator[tuple[str, ModelConfig]]:
    names = [model]
    for name in names:
        path = scenario.model_repository / name / CONFIG_FILE
        config = read_config(path) if path.is_file() else pb.ModelConfig()
        names += [member for member in ensemble_members(config) if member not in names]
        yield name, config


def _served(folder: Path) -> str | None:
    files = sorted(
        path for path in folder.glob("[0-9]*/[!.]*") if path.name not in (STAMP_FILE, "__pycache__")
    )
    return content_hash(files) if files else None


def _tuning(config: ModelConfig) -> str:
    """The part of a config that changes how fast a batch runs. Batching and instances are simulated."""
    kept = pb.ModelConfig(
        parameters={key: value for key, value in config.parameters.items() if not key.startswith("migload.")},
        default_model_filename=config.default_model_filename,
    )
    for field in ("optimization", "version_policy", "ensemble_scheduling"):
        if config.HasField(field):
            getattr(kept, field).CopyFrom(getattr(config, field))
    return format_config(kept)


def source_hash(spec: ModelSpec) -> str | None:
    """Of what a model is exported or trained from. None if a file is missing."""
    recipe, kind = recipe_of(spec) | {"weights": None}, source_kind(spec.source)
    files: list[Path] = []
    if kind is Kind.ONNX:
        # A large graph keeps its weights beside it.
        graph = Path(spec.source)
        files = [graph, *filter(Path.exists, (Path(f"{graph}.data"), Path(f"{graph}_data")))]
    elif kind is Kind.FACTORY:
        if not (files := _factory_files(spec)):
            return None
    elif kind is Kind.PRETRAINED and (folder := local_folder(spec)):
        files = [folder]
    if files:
        recipe["source"] = spec.source.rpartition(":")[2] if kind is Kind.FACTORY else None
    files += filter(None, [spec.weights])
    return short_hash(recipe, content_hash(files)) if all(file.exists() for file in files) else None


def _factory_files(spec: ModelSpec) -> list[Path]:
    """Its module and those near it that it imports, or else its installed package. None of it is run."""
    module, folder = spec.source.rpartition(":")[0], spec.folder
    if module.endswith(".py"):
        file = folder / Path(module).expanduser()
        module, folder = file.stem, file.parent
    finder = ModuleFinder([str(folder), str(Path.cwd())])
    try:
        finder.import_hook(module)
    except (ImportError, SyntaxError):
        found = find_spec(module.partition(".")[0])
        places = (found.submodule_search_locations or [found.origin or ""]) if found else []
        return [Path(place) for place in places if place]
    paths = (vars(finder.modules[name])["__file__"] for name in sorted(finder.modules))
    return [Path(path) for path in paths if path]


def _named_files(server: ModelServer) -> list[Path]:
    """The files and saved models that its command names, through the mounts if it has an image."""
    files = []
    for word in server.command:
        path = Path(word.rpartition("=")[2])
        mounted = (
            m.source / path.relative_to(m.inside) for m in server.mounts if path.is_relative_to(m.inside)
        )
        for local in mounted if server.image else [server.folder / path]:
            if len(word) < 255 and (local.is_file() or (local / "config.json").is_file()):
                files.append(local)
    return files
