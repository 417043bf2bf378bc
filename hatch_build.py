"""What a build adds to the source: the library that draws the charts."""

import shutil
from importlib.metadata import files
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCE = "loadtest"
# Of the 65 MB that plotly installs, a report needs only these.
_FROM_PLOTLY = {
    "plotly.min.js": "migload/report/assets/plotly.min.js",
    "LICENSE.txt": "migload/report/assets/plotly.LICENSE.txt",
}


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for file, place in _plotly().items():
            if version == "editable":
                shutil.copyfile(file, Path(self.root, _SOURCE, place))
            else:
                build_data["force_include"][str(file)] = place


def _plotly() -> dict[Path, str]:
    """Each file, and its place in the package."""
    installed = {file.name: Path(file.locate()) for file in files("plotly") or ()}
    return {installed[name]: place for name, place in _FROM_PLOTLY.items()}
