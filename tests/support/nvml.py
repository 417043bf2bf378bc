"""A host with GPUs, as the real pynvml sees it through the stand-in library in nvml.c."""

import ctypes
import functools
import math
import mmap
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

NAMES = {
    "a30": "NVIDIA A30",
    "a100-40gb": "NVIDIA A100-SXM4-40GB",
    "a100-80gb": "NVIDIA A100-SXM4-80GB",
    "h100-80gb": "NVIDIA H100 80GB HBM3",
    "h100-80gb-pcie": "NVIDIA H100 PCIe",
    "h100-nvl": "NVIDIA H100 NVL",
}
# NVML's enum and id of each profile, in the catalogue's order.
_SEVEN = ((0, 19), (9, 15), (1, 14), (2, 9), (3, 5), (4, 0), (7, 20))
_FOUR = ((0, 14), (1, 5), (3, 0), (7, 21), (8, 6))


def _fields(names, kind=ctypes.c_int64):
    return [(name, kind) for name in names.split()]


class Profile(ctypes.Structure):
    _fields_ = (
        *_fields("enumeration id slices size starts max_count sms memory_mib"),
        ("name", ctypes.c_char * 32),
    )


class Part(ctypes.Structure):
    _fields_ = _fields("live profile_id start size serial")


class Instance(ctypes.Structure):
    _fields_ = (*_fields("live profile id serial"), ("parts", Part * 7))


class Process(ctypes.Structure):
    _fields_ = _fields("pid slot")


class Gpu(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 64),
        *_fields(
            "pci_id has_mig has_gpm has_counter has_power has_instant mode pending activation resets_limit"
        ),
        *_fields("limit_mw default_mw min_mw max_mw locked_mhz clock_events hidden_mib read_error"),
        *_fields("architecture persistence passthrough held_open mode_changes capability compute_mode"),
        *_fields("given"),
        *_fields("base_w swing_w period_s zero_j work_j latched_j latched_work_j work_w", ctypes.c_double),
        *_fields("tick"),
        ("profiles", Profile * 18),
        ("instances", Instance * 12),
        ("processes", Process * 16),
    )

    def cut(self, **slices):
        """Set MIG up as an administrator would: `cut(at0="3g.40gb", at4=("2g.20gb", [1, 1]))`."""
        self.mode = self.pending = 1
        names = [profile.name.decode() for profile in self.profiles]
        for key, value in slices.items():
            start, (name, sizes) = int(key[2:]), value if isinstance(value, tuple) else (value, None)
            instance = self.instances[start]
            instance.live, instance.profile, instance.id = 1, names.index(name), 1 + (start * 5 + 3) % 13
            at = 0
            for size in [self.profiles[instance.profile].slices] if sizes is None else sizes:
                instance.parts[at] = Part(1, (1, 2, 3, 4, 7).index(size), at, size, 0)
                at += size

    def layout(self):
        """Each instance's start and name, and its compute instances' profiles and starts."""
        return [
            (
                start,
                self.profiles[i.profile].name.decode(),
                [(p.profile_id, p.start) for p in i.parts if p.live],
            )
            for start, i in enumerate(self.instances)
            if i.live
        ]

    def settings(self):
        return self.mode, self.pending, self.layout(), self.limit_mw, self.locked_mhz

    def run(self, pid, start=0):
        """Let a process use the GPU, or its instance at `start`, for as long as it lives."""
        free = next(process for process in self.processes if not process.pid)
        free.pid, free.slot = pid, start

    def energy_j(self, start_s, end_s):
        """The truth between two readings of time.monotonic(), without `work_j`."""
        turn = 2 * math.pi / self.period_s
        swing_j = self.swing_w / turn * (math.cos(turn * start_s) - math.cos(turn * end_s))
        return self.base_w * (end_s - start_s) + swing_j

    def reset_counter(self):
        self.zero_j = self.energy_j(0, time.monotonic() - 0.2)


class State(ctypes.Structure):
    _fields_ = (
        *_fields(
            "count root calls changes serial fail_from fail_until kill_at_change buffers no_mig_config"
            " branch cuda"
        ),
        ("gpus", Gpu * 8),
    )


def attach(path=None):
    """The shared state, from any process."""
    with Path(path or os.environ["NVML_STAND_IN"]).open("r+b") as file:
        return State.from_buffer(mmap.mmap(file.fileno(), 0))


def uuid(index, start=None):
    kind = "GPU" if start is None else "MIG"
    return f"{kind}-{0xA0 + index:08x}-0000-0000-{start or 0:04x}-{0:012x}"


@functools.cache
def _build():
    import pytest

    compiler = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or os.uname().sysname != "Linux":
        pytest.skip("the stand-in for NVML needs Linux and a C compiler")
    folder = tempfile.TemporaryDirectory(prefix="nvml-stand-in-")
    library, source = Path(folder.name, "libnvidia-ml.so.1"), Path(__file__).with_suffix(".c")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source, "-lm"], check=True)
    return folder, library


class Host:
    """GPUs of the given types with MIG off, for this process and, through `env`, for its children."""

    def __init__(self, folder, monkeypatch, *types):
        import pynvml

        from migload.gpu.given import JOB_VARIABLES

        library = _build()[1]
        folder = Path(tempfile.mkdtemp(prefix="host-", dir=folder))
        path = folder / "nvml-state"
        path.write_bytes(bytes(ctypes.sizeof(State)))
        self.state = attach(path)
        self.state.count, self.state.root = len(types), 1
        self.state.branch, self.state.cuda = 580, 13000
        self.gpus = self.state.gpus[: len(types)]
        self.gpu = self.gpus[0]
        for gpu, name in zip(self.gpus, types, strict=True):
            _install(gpu, name)
        self.state_folder = folder / "journals"
        search = os.pathsep.join(filter(None, [str(library.parent), os.getenv("LD_LIBRARY_PATH")]))
        self.env = {"NVML_STAND_IN": path, "MIGLOAD_STATE_DIR": self.state_folder, "LD_LIBRARY_PATH": search}
        for key, value in self.env.items():
            monkeypatch.setenv(key, str(value))
        self.drm_module, self.device_file = folder / "nvidia_drm", folder / "nvidia7"
        monkeypatch.setattr("migload.gpu.mode._DRM_MODULE", self.drm_module)
        monkeypatch.setattr("migload.gpu.mode._DEVICE_FOLDER", folder)
        for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", *JOB_VARIABLES):
            monkeypatch.delenv(name, raising=False)
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def give(self, start, variable="CUDA_VISIBLE_DEVICES"):
        """Become a job that has the first GPU's instance at `start`, and no root."""
        self.state.root, self.gpu.given = 0, 1 << start
        if variable:
            self._monkeypatch.setenv(variable, uuid(0, start))

    def journals(self):
        return list(self.state_folder.glob("*.json"))


def _install(gpu, name):
    from migload.gpu.catalogue import gpu_type

    known = gpu_type(name)
    gpu.name, gpu.pci_id = NAMES[name].encode(), known.pci_ids[0]
    gpu.has_mig = gpu.has_counter = gpu.has_power = gpu.has_instant = 1
    gpu.has_gpm, gpu.resets_limit = name.startswith("h"), name.startswith("a")
    gpu.architecture, gpu.capability = (7, 80) if name.startswith("a") else (9, 90)
    gpu.limit_mw = gpu.default_mw = gpu.max_mw = 400_000
    gpu.min_mw, gpu.base_w, gpu.period_s = 100_000, 80, 1
    numbers = _SEVEN if known.compute_slices == 7 else _FOUR
    for slot, (profile, (enumeration, number)) in enumerate(zip(known.profiles, numbers, strict=True)):
        gpu.profiles[slot] = Profile(
            enumeration,
            number,
            profile.compute_slices,
            profile.memory_slices,
            sum(1 << start for start in profile.starts),
            profile.max_count,
            profile.sm_count,
            round(profile.memory_gib * 1024),
            profile.name.encode(),
        )
