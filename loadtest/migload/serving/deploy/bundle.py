"""The files of a deployment, and the steps that put them to use."""

import json
import os
import shlex
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from migload.common.files import SCENARIO_FILE
from migload.common.yaml_files import dump_yaml
from migload.scenario.files import scenario_content
from migload.scenario.schema import Scenario
from migload.serving.deploy.router import ModelRoute
from migload.serving.deploy.settings import Settings

_SPOKEN = {"grpc": "gRPC", "http": "HTTP"}


@dataclass
class Bundle:
    folder: Path
    source: Path
    """The scenario file that it was made from."""
    files: dict[str, str] = field(default_factory=dict)
    steps: list[tuple[str, list[str]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    addresses: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each model, and for each of several workloads: where it takes `grpc`, and where `http`."""

    def add_yaml(self, name: str, *documents: Any) -> None:
        self.files[name] = "---\n".join(map(dump_yaml, documents))

    def add_step(self, text: str, *commands: str) -> None:
        self.steps.append((text, list(commands)))

    def add_addresses(self, routes: Sequence[ModelRoute], at: Callable[[str, int], str]) -> None:
        for route in routes:
            for name, label in route.addresses.items():
                self.addresses[label] = {kind: at(name, port) for kind, port in route.ports.items()}

    def add_scenario(self, scenario: Scenario, locate: Callable[[Path], str]) -> None:
        """`locate` gives the path under which whoever runs it will find each file."""
        content = scenario_content(scenario)
        if scenario.endpoints:
            content.pop("model_repository", None)
        for model in content.get("models", {}).values():
            if model.get("source", "").startswith("/"):
                model["source"] = locate(Path(model["source"]))
        self.add_yaml(SCENARIO_FILE, _relocated(content, scenario.model_dump(), locate))

    def add_export_step(self, scenario: Scenario) -> None:
        if scenario.exported:
            self.add_step("Export the models.", f"migload export {self.quoted(self.source)}")

    def add_image_step(self, settings: Settings, *, push: bool) -> None:
        image = shlex.quote(settings.migload_image)
        build = f"docker build --file deploy/Dockerfile --tag {image} ."
        self.add_step(
            "Build the migload image, in a clone of migload.", build, *[f"docker push {image}"] * push
        )

    def relative(self, path: Path) -> str:
        return os.path.relpath(path.resolve(), self.folder.resolve())

    def quoted(self, path: Path) -> str:
        """A path for a command line that runs in the deployment's folder."""
        text = self.relative(path)
        return shlex.quote(f"./{text}" if text.startswith("-") else text)

    def readme(self, title: str) -> str:
        blocks = [
            f"# {title}",
            "Written by `migload deploy`. Run the commands in this folder, unless told otherwise.",
        ]
        blocks += [f"**Warning:** {warning}" for warning in self.warnings]
        for number, (text, commands) in enumerate(self.steps, 1):
            listing = "\n".join(["```console", *(f"$ {command}" for command in commands), "```"])
            blocks += [f"{number}. {text}", textwrap.indent(listing, " " * len(f"{number}. "))]
        if self.addresses:
            rows = [
                f"{json.dumps(model)}: "
                + ", ".join(f"{_SPOKEN[kind]} {at}" for kind, at in addresses.items())
                for model, addresses in self.addresses.items()
            ]
            blocks += [
                "These addresses follow from the names alone, and stay the same in every plan:",
                textwrap.indent("\n".join(rows), "    "),
            ]
        return "\n\n".join(blocks) + "\n"


def _relocated(value: Any, typed: Any, locate: Callable[[Path], str]) -> Any:
    """`typed` is the same value before it became plain, and so tells a path from other text."""
    if isinstance(value, dict) and isinstance(typed, dict):
        return {key: _relocated(item, typed[key], locate) for key, item in value.items()}
    if isinstance(value, list):
        return [_relocated(item, source, locate) for item, source in zip(value, typed, strict=True)]
    return locate(typed) if isinstance(typed, Path) else value
