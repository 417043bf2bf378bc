"""The entries of a Triton model repository."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path

from migload.common.errors import BadInput, did_you_mean
from migload.models.config import (
    CONFIG_FILE,
    ONNX_BACKEND,
    ModelConfig,
    backend_of,
    ensemble_members,
    pb,
    read_config,
)
from migload.scenario.sources import BUILTINS

_DEFAULT_FILE = {ONNX_BACKEND: "model.onnx", "python": "model.py"}


@dataclass(frozen=True)
class Entry:
    name: str
    folder: Path | None
    """None for a model that has no files."""
    config: ModelConfig
    """Empty where the entry leaves all of it to Triton."""
    backend: str


def check_model_name(name: str) -> str:
    """A model's name is its folder's, so it must be one visible path component."""
    if not re.fullmatch(r"[^\s./\\\x00-\x1f\x7f-][^/\\\x00-\x1f\x7f]*", name) or len(name.encode()) > 200:
        raise BadInput(f"'{name}' cannot name a model's folder. Use letters, digits, dots and dashes.")
    return name


def read_entries(repository: Path, names: Iterable[str], skip: Container[str] = ()) -> dict[str, Entry]:
    """The named entries and the members of any ensemble among them, except those in `skip`."""
    entries: dict[str, Entry] = {}
    waiting = [(name, "") for name in names]
    for name, role in waiting:
        if name not in entries and name not in skip:
            entries[name] = entry = _read_entry(repository, name, role)
            waiting += [
                (step, f" (a step of the ensemble '{name}')") for step in ensemble_members(entry.config)
            ]
    return entries


def has_versions(folder: Path) -> bool:
    return any(version.name.isdigit() for version in folder.glob("[0-9]*/"))


def _read_entry(repository: Path, name: str, role: str) -> Entry:
    folder = repository / check_model_name(name)
    if not folder.is_dir():
        present = [entry.name for entry in repository.glob("[!.]*/")]
        raise BadInput(
            f"There is no model '{name}'{role} in {repository}.{did_you_mean(name, present)} "
            f"{_how_to_add(name)}"
        )
    path = folder / CONFIG_FILE
    config = read_config(path) if path.exists() else pb.ModelConfig()
    if config.name not in ("", name):
        raise BadInput(f"{path} names the model '{config.name}'. Triton needs the folder to have that name.")
    backend = backend_of(config, folder)
    for loose in (folder / file for file in _DEFAULT_FILE.values()):
        if loose.exists() and not has_versions(folder):
            raise BadInput(f"Triton needs a folder for each version. Move {loose} into {folder / '1'}.")
    if not backend:
        raise BadInput(
            f"{folder} holds no 1/model.onnx, and no {CONFIG_FILE} that names a backend. {_how_to_add(name)}"
        )
    if backend in _DEFAULT_FILE:
        file = config.default_model_filename or _DEFAULT_FILE[backend]
        if not any((version / file).exists() for version in folder.glob("[0-9]*/")):
            fix = _how_to_add(name) if backend == ONNX_BACKEND else "Put it there."
            raise BadInput(f"{folder / '1' / file} is missing. {fix}")
    return Entry(name, folder.resolve(), config, backend)


def _how_to_add(name: str) -> str:
    source = name if name in BUILTINS else "SOURCE"
    return f"To have it exported, add `models: {{{name}: {source}}}` to the scenario."
