"""What a build adds to the source: a few files of two large packages, and the compiled engine.

Run as a script, it compiles the engine of this checkout again if its source has changed.
"""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import files
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCE = Path(__file__).parent / "loadtest"
_ENGINE = SimpleNamespace(**runpy.run_path(str(_SOURCE / "migload/load/engine/compiled.py")))
# Other packages' types are left out, so that the code is the same whatever else is installed.
_SETUP = """
import sys
from mypyc.build import mypycify
from setuptools import setup

group, *sources = sys.argv[1:]
flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
modules = mypycify([*flags, *sources], group_name=group, opt_level="1", debug_level="0")
setup(name=group, ext_modules=modules, script_args=["--quiet", "build_ext", "--build-lib", "lib"])
"""


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = TemporaryDirectory()
        for place, content in _borrowed().items():
            if version == "editable":
                Path(self.root, "loadtest", "migload", place).write_bytes(content)
            else:
                (file := Path(self._scratch.name, Path(place).name)).write_bytes(content)
                build_data["force_include"][str(file)] = f"migload/{place}"
        if _compile_engine() and version != "editable":
            build_data["force_include"][str(_ENGINE.FOLDER)] = str(_ENGINE.FOLDER.relative_to(_SOURCE))
            build_data |= {"pure_python": False, "infer_tag": True}


def _compile_engine() -> bool:
    """False where that cannot be done. The engine then runs as Python."""
    if _ENGINE.build() is _ENGINE.Build.CURRENT:
        return True
    if not shutil.which(os.environ.get("CC", sysconfig.get_config_var("CC")).strip().partition(" ")[0]):
        return False
    print("Compiling the engine. This takes about half a minute.", flush=True)
    fingerprint = _ENGINE.fingerprint()
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", _SETUP, _ENGINE.GROUP, *_ENGINE.sources()]
        if (done := subprocess.run(command, cwd=scratch, capture_output=True, text=True)).returncode:
            print(f"{done.stdout}{done.stderr}The engine could not be compiled, and will run as Python.")
            return False
        shutil.rmtree(_ENGINE.FOLDER, ignore_errors=True)
        _ENGINE.FOLDER.mkdir()
        for library in (built := Path(scratch, "lib")).rglob("*.so"):
            shutil.copy(library, _ENGINE.FOLDER / ".".join(library.relative_to(built).parts))
    _ENGINE.FINGERPRINT_FILE.write_text(fingerprint)
    return True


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


if __name__ == "__main__":
    _compile_engine()
