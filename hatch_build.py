"""What a build adds to the source: the few files that migload needs of two large packages."""

from importlib.metadata import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = TemporaryDirectory()
        for place, content in _borrowed().items():
            if version == "editable":
                Path(self.root, "loadtest", "migload", place).write_bytes(content)
            else:
                (file := Path(self._scratch.name, Path(place).name)).write_bytes(content)
                build_data["force_include"][str(file)] = f"migload/{place}"


def _borrowed() -> dict[str, bytes]:
    """By their places in the package."""
    from tritonclient.grpc import model_config_pb2, service_pb2

    return {
        "report/assets/plotly.min.js": _file_of("plotly", "plotly.min.js"),
        "report/assets/plotly.LICENSE.txt": _file_of("plotly", "LICENSE.txt"),
        "models/triton.model_config.binpb": model_config_pb2.DESCRIPTOR.serialized_pb,
        "models/triton.grpc_service.binpb": service_pb2.DESCRIPTOR.serialized_pb,
        "models/triton.LICENSE.txt": _file_of("tritonclient", "LICENSE.txt"),
    }


def _file_of(package: str, name: str) -> bytes:
    return next(file for file in files(package) or () if file.name == name).read_binary()
