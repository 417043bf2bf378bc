"""The installed build of ONNX Runtime, read from its files. Importing it would load CUDA."""

import mmap
import os
import runpy
import struct
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from migload.gpu.builds import CudaBuild, CudaHost

# nvcc wraps the code of each source file in a "fat binary": this header, a length, and an entry per target.
_FAT_HEADER = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")
_KINDS = {1: "compute", 2: "sm"}
_SUFFIXES = {0x100000: "a", 0x200000: "f"}

# The packages of each pair write the same files, if they are installed in the same folder.
_RIVALS = (("onnxruntime", "onnxruntime-gpu"), ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"))


def runtime_obstacle(host: CudaHost) -> str | None:
    """Why the installed ONNX Runtime cannot serve on the host's GPUs."""
    for rivals in _RIVALS:
        one, other = ({str(d.locate_file("")) for d in metadata.distributions(name=name)} for name in rivals)
        if one & other:
            return f"{' and '.join(rivals)} are both installed, and overwrite each other's files."
    if (build := installed_build()) is None:
        return "No build of ONNX Runtime with CUDA is installed."
    reason = build.obstacle(host)
    return reason and f"The installed ONNX Runtime {reason}."


def installed_build() -> CudaBuild | None:
    package = find_spec("onnxruntime")
    if not (package and package.origin):
        return None
    folder = Path(package.origin).with_name("capi")
    if not (library := folder / "libonnxruntime_providers_cuda.so").exists():
        return None
    major, minor = runpy.run_path(str(folder / "build_and_package_info.py"))["cuda_version"].split(".")[:2]
    return CudaBuild((int(major), int(minor)), kernels_in(library))


def cudnn_first(search_path: str) -> str:
    """An LD_LIBRARY_PATH that leads to the cuDNN beside migload before any other.

    cuDNN loads its parts by name at the first convolution, and fails on those of another version.
    """
    nvidia = find_spec("nvidia")
    folders = (Path(place, "cudnn", "lib") for place in (nvidia and nvidia.submodule_search_locations) or ())
    own = next((str(folder) for folder in folders if folder.is_dir()), None)
    return os.pathsep.join(filter(None, [own, search_path]))


def cudnn_env() -> dict[str, str]:
    """For a child that computes with migload's own torch."""
    search_path = cudnn_first(os.getenv("LD_LIBRARY_PATH", ""))
    return {"LD_LIBRARY_PATH": search_path} if search_path else {}


def kernels_in(library: Path) -> set[str]:
    kernels = set()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        at = 0
        while (start := content.find(_FAT_HEADER, at)) >= 0:
            at = start + 16
            end = min(at + struct.unpack_from("<Q", content, start + 8)[0], len(content) - _ENTRY.size)
            while at < end:
                kind, header_size, size, capability, flags = _ENTRY.unpack_from(content, at)
                if kind in _KINDS:
                    kernels.add(f"{_KINDS[kind]}_{capability}{_SUFFIXES.get(flags & 0x300000, '')}")
                at += max(header_size + size, _ENTRY.size)
    return kernels
