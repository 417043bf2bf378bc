"""The engine's hot path as machine code. A build makes it with mypyc, where there is a C compiler.

It lies apart from the source, and is used only while the source is what it was built from.
"""

import sys
import zlib
from enum import StrEnum
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

_BY_PACKAGE = {
    "load": "poller",
    "load.engine": "flow loop recorder sessions steps",
    "load.protocols": "link transport",
    "load.protocols.grpc": "direct grpcio http2 pool",
    "load.protocols.http1": "connection transport",
    "load.protocols.openai": "events history pace readers transport",
}
MODULES = [f"migload.{package}.{name}" for package, names in _BY_PACKAGE.items() for name in names.split()]
FOLDER = Path(__file__).with_name("built")
FINGERPRINT_FILE = FOLDER / "fingerprint"
# mypyc puts the code of all the modules into one library, which each of them imports.
GROUP = "migload_engine"
_LIBRARY = f"{GROUP}__mypyc"


class Build(StrEnum):
    CURRENT = "current"
    MISSING = "missing"
    STALE = "stale"


def sources() -> list[Path]:
    return [Path(__file__).parents[3].joinpath(*module.split(".")).with_suffix(".py") for module in MODULES]


def fingerprint() -> str:
    return " ".join(f"{zlib.crc32(source.read_bytes()):08x}" for source in sources())


def library(module: str) -> Path:
    return FOLDER / f"{module}{EXTENSION_SUFFIXES[0]}"


def build() -> Build:
    if not (library(_LIBRARY).exists() and FINGERPRINT_FILE.exists()):
        return Build.MISSING
    return Build.CURRENT if FINGERPRINT_FILE.read_text() == fingerprint() else Build.STALE


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, library(name)) if name in (*MODULES, _LIBRARY) else None


def prefer_compiled() -> None:
    """Call it before any of the modules is imported."""
    if build() is Build.CURRENT:
        sys.meta_path.insert(0, _Finder)
