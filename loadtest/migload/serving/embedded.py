"""The real `tritonserver` from NVIDIA's nvidia-pytriton wheel, fetched once into the user's cache."""

import hashlib
import os
import platform
import shutil
import sys
import sysconfig
import zipfile
from importlib.util import find_spec
from pathlib import Path

from migload.common.errors import CannotMeasure
from migload.common.files import cache_path, exclusive
from migload.common.processes import Child
from migload.common.progress import step
from migload.gpu.installed import cudnn_first

REQUIREMENT = "nvidia-pytriton==0.7.0"
WHEEL_SHA256 = {
    "x86_64": "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df",
    "aarch64": "f99e07ee56fe065337453956afba17d2673e02ec6a632c3de26ce6e7b32a0898",
}

_MIN_GLIBC = (2, 35)
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_SERVER = Path("pytriton", "tritonserver")
_STUB = "triton_python_backend_stub"
_NUMPY_FIX = Path(__file__).with_name("backends") / "numpy2.py"
_ELSEWHERE = (
    "Use NVIDIA's container with `server: {launcher: docker}` or `server: {launcher: apptainer}`, "
    "or test a Triton that already runs with `migload run -H HOST:PORT`."
)


def obstacle() -> str | None:
    """Why the embedded server cannot run on this machine, and the way forward. None if it can."""
    if platform.system() != "Linux" or platform.machine() not in WHEEL_SHA256:
        here = f"{platform.system().replace('Darwin', 'macOS')} on {platform.machine()}"
        return f"The embedded Triton runs on Linux (x86-64 or Arm), and this is {here}. {_ELSEWHERE}"
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < _MIN_GLIBC:
        here = f"glibc {version}" if library == "glibc" else "another C library"
        return f"The embedded Triton needs glibc 2.35 or newer, and this system has {here}. {_ELSEWHERE}"
    if _libpython() is None:
        return (
            f"The embedded Triton needs libpython{_PYTHON}.so.1.0, which this Python lacks. Install it "
            f"(apt install libpython{_PYTHON}), or take a Python built with --enable-shared. {_ELSEWHERE}"
        )
    return None


def install_folder() -> Path:
    """Where the server lies once it is installed. The folder appears whole or not at all."""
    fix = hashlib.sha256(_NUMPY_FIX.read_bytes()).hexdigest()[:8]
    name = f"{REQUIREMENT.replace('==', '-')}-{platform.machine()}-py{_PYTHON}-{fix}"
    return cache_path(name)


def ensure_installed() -> Path:
    """The server's folder, which holds `bin/tritonserver` and `backends/python`."""
    if reason := obstacle():
        raise CannotMeasure(reason)
    folder = install_folder()
    if not _is_whole(folder):
        lock = folder.with_name(f"{folder.name}.lock")
        with exclusive(lock, "fetching Triton", "Set XDG_CACHE_HOME to another folder."):
            if not _is_whole(folder):
                _install(folder)
    return folder / _SERVER


def stub_environment() -> dict[str, str]:
    """What lets Triton's Python stub find this interpreter and its packages. It ignores PYTHONPATH."""
    libpython = _libpython()
    assert libpython is not None
    return {
        "PATH": _prepended(Path(sys.executable).parent, "PATH"),
        "LD_LIBRARY_PATH": cudnn_first(_prepended(libpython.parent, "LD_LIBRARY_PATH")),
    }


def _prepended(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _libpython() -> Path | None:
    # A relocated build, such as uv's, still reports the LIBDIR that it was built with.
    libdir = Path(sysconfig.get_config_var("LIBDIR") or sys.base_prefix)
    folders = [libdir, libdir / (sysconfig.get_config_var("MULTIARCH") or ""), Path(sys.base_prefix, "lib")]
    return next((path for f in folders if (path := f / f"libpython{_PYTHON}.so.1.0").exists()), None)


def _is_whole(folder: Path) -> bool:
    return all(
        (folder / _SERVER / part).exists() for part in ("bin/tritonserver", f"backends/python/{_STUB}")
    )


def _install(folder: Path) -> None:
    draft = folder.with_name(f"{folder.name}.part")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        with step(f"Fetching Triton ({REQUIREMENT}, 55 MB, once)"):
            wheel = _download(draft)
            _verify(wheel)
            _unpack(wheel, draft / "unpacked")
        shutil.rmtree(folder, ignore_errors=True)
        (draft / "unpacked").rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _download(folder: Path) -> Path:
    """pip does the fetching, so that the user's index, proxy, certificates and find-links all apply."""
    log = folder / "pip.log"
    options = ["--quiet", "--no-input", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    with Child([*_pip(), "download", *options, REQUIREMENT], log=log) as pip:
        pip.process.wait()
    if pip.poll() == 0 and (wheel := next(folder.glob("*.whl"), None)):
        return wheel
    cause = " ".join(log.read_text(errors="replace").strip().splitlines()[-2:])
    raise CannotMeasure(
        f"pip could not fetch {REQUIREMENT}: {cause}\nCheck the network and pip's index, and try again. "
        "Offline, put the wheel in a folder and set PIP_FIND_LINKS to it, with PIP_NO_INDEX=1."
    )


def _pip() -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    # uv and pipx make environments without pip, but Python itself carries one that runs from its wheel.
    wheels = sysconfig.get_config_var("WHEEL_PKG_DIR") or Path(sysconfig.get_path("stdlib"), "ensurepip")
    if wheel := next(Path(wheels).rglob("pip-*.whl"), None):
        return [sys.executable, str(wheel / "pip")]
    raise CannotMeasure("Fetching Triton needs pip. Install it beside migload, as with `uv pip install pip`.")


def _verify(wheel: Path) -> None:
    with wheel.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != WHEEL_SHA256[platform.machine()]:
        raise CannotMeasure(
            f"{wheel.name} has the SHA-256 {digest}, which is not that of NVIDIA's wheel: the download was "
            "cut off or altered. Nothing was installed. Try again, with PIP_NO_CACHE_DIR=1 if it recurs."
        )


def _unpack(wheel: Path, folder: Path) -> None:
    # The binaries find their libraries by a relative path, so both folders keep their places.
    wanted = (f"{_SERVER}/", "nvidia_pytriton.libs/", "nvidia_pytriton-0.7.0.dist-info/licenses/")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith(wanted)])
    server = folder / _SERVER
    backend = server / "backends" / "python"
    stub = (server / "python_backend_stubs" / _PYTHON / _STUB).rename(backend / _STUB)
    shutil.rmtree(server / "python_backend_stubs")
    for program in (stub, server / "bin" / "tritonserver"):
        program.chmod(0o755)
    shutil.copyfile(_NUMPY_FIX, backend / "migload_numpy2.py")
    with (backend / "triton_python_backend_utils.py").open("a") as utils:
        utils.write("\nimport sys, migload_numpy2\nmigload_numpy2.patch(sys.modules[__name__])\n")
