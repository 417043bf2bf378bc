"""Reading and writing scenario files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from migload.common.errors import BadInput
from migload.common.validation import problem
from migload.common.yaml_files import Place, dump_yaml, read_yaml
from migload.scenario.fields import UnknownKey
from migload.scenario.homes import misplaced
from migload.scenario.schema import Scenario
from migload.scenario.unused import warn_unused_keys


def as_scenario(given: Scenario | str | os.PathLike[str]) -> Scenario:
    return given if isinstance(given, Scenario) else load_scenario(given)


def load_scenario(path: str | os.PathLike[str]) -> Scenario:
    """Read and check a scenario file. Paths in it are relative to the file."""
    path = Path(path)
    document = read_yaml(path)
    if not isinstance(document.content, dict):
        raise BadInput(f"{path} is not a scenario: it needs `workloads:`. `migload init` writes one.")
    scenario = build_scenario(document.content, path.parent, source=str(path), lines=document.lines)
    warn_unused_keys(scenario)
    return scenario


def build_scenario(
    content: Mapping[str, Any],
    folder: Path = Path(),
    *,
    source: str = "scenario",
    lines: Mapping[Place, int] | None = None,
) -> Scenario:
    """Check a scenario given as the plain values of its file."""
    try:
        return Scenario.model_validate(dict(content), context={"folder": folder})
    except ValidationError as error:
        raise BadInput(_explain(error.errors()[0], source, lines or {})) from None


def stored_scenario(content: Mapping[str, Any]) -> Scenario:
    """The scenario of a result, as it ran. No file is looked at."""
    try:
        return Scenario.model_validate(dict(content), context={"stored": True})
    except ValidationError as error:
        raise BadInput(_explain(error.errors()[0], "The stored scenario", {})) from None


def scenario_content(scenario: Scenario) -> dict[str, Any]:
    """The plain values from which `build_scenario` makes the same scenario, in any folder."""
    content = scenario.model_dump(mode="json", exclude_defaults=True)
    always = scenario.model_dump(mode="json", include={"format", "warmup", "timeout", "seed"})
    return always | content


def dump_scenario(scenario: Scenario) -> str:
    return dump_yaml(scenario_content(scenario))


def _explain(error: ErrorDetails, source: str, lines: Mapping[Place, int]) -> str:
    cause = error.get("ctx", {}).get("error")
    place = error["loc"]
    if error["type"] == "missing" and isinstance(place[-1], str):
        place, message = place[:-1], f"'{place[-1]}' is missing. Add it."
    else:
        message = (isinstance(cause, UnknownKey) and misplaced(cause)) or problem(error)

    # Short forms add levels that the file does not have, so keep the steps that it does.
    by_lower = {tuple(str(step).lower() for step in key): line for key, line in lines.items()}
    written: list[str | int] = []
    for step in place:
        if not lines or tuple(str(s).lower() for s in (*written, step)) in by_lower:
            written.append(step)
    key = tuple(str(step).lower() for step in written)
    line = by_lower.get((*key, cause.key)) if isinstance(cause, UnknownKey) else None
    line = line or (by_lower.get(key) if key else None)
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in written).lstrip(".")
    return ": ".join(filter(None, [source + (f", line {line}" if line else ""), path, message]))
