"""A slice that a sweep holds, with what reads its power, memory and activity."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from migload.common.files import numbered_folder
from migload.common.units import NS_PER_S
from migload.common.warning_codes import WarningCode
from migload.gpu.choice import choose
from migload.gpu.devices import memory_used_bytes, mig_devices
from migload.gpu.nvml import NvmlFailure, session
from migload.results.folder import Run
from migload.run.testbed import IDLE_S
from migload.scenario.schema import Scenario
from migload.serving.layout import Slice
from migload.serving.slices import Reservation, SlicePlan, reserve_slices
from migload.studies.profile.figures import Figures, gpu_activity
from migload.studies.profile.sweep import ProfilePoint
from migload.telemetry.power.meter import PowerMeter

LAYOUT = "profiled"

_PERIOD_S = 0.2


@dataclass
class Usage:
    """Samples on the monotonic clock."""

    times_s: list[float] = field(default_factory=list)
    cpu_s: list[float] = field(default_factory=list)
    memory_bytes: list[int] = field(default_factory=list)


@dataclass
class ReservedSlice:
    held: Reservation
    folder: Path
    meter: PowerMeter
    pids: set[int]
    """The processes at work on the slice."""
    gpu_handle: Any = None
    instance_id: int | None = None
    """Under MIG."""
    idle_w: float | None = None

    @property
    def where(self) -> Slice:
        return self.held.slices[0]

    def serving(self, scenario: Scenario) -> Reservation:
        """The slice, with the settings that a point's scenario gives it."""
        spec = scenario.layouts[LAYOUT].gpus[0].slices[0]
        return replace(self.held, slices=[replace(self.where, spec=spec)])

    def new_folder(self, point: ProfilePoint) -> Path:
        """For a point's raw records."""
        return numbered_folder(self.folder / "points", str(point).replace(",", "").replace(" ", "-"), 4)

    def read_idle(self) -> None:
        """Once for each slice. The caller has a model loaded, as a GPU with none sleeps more deeply."""
        self.idle_w = self.idle_w or self.meter.idle_w(IDLE_S)

    @contextmanager
    def sampling(self) -> Iterator[Usage]:
        usage, stop = Usage(), threading.Event()

        def loop() -> None:
            while not stop.wait(_PERIOD_S):
                self._sample(usage)

        thread = threading.Thread(target=loop, name="usage", daemon=True)
        self._sample(usage)
        thread.start()
        try:
            yield usage
        finally:
            stop.set()
            thread.join()
            self._sample(usage)

    def figures(
        self,
        usage: Usage,
        window_s: tuple[float, float],
        throughput: float,
        mean_w: float | None,
        metrics: dict[str, float],
    ) -> Figures:
        """Memory, activity and energy. An emulated slice has none of them."""
        figures: Figures = {}
        if mean_w and not self.meter.shared:
            figures = {
                "power_w": mean_w,
                "idle_w": self.idle_w or None,
                "energy_j_per_sample": mean_w / throughput,
            }
        if usage.memory_bytes:
            figures["memory_mib"] = max(usage.memory_bytes) / 2**20
        if self.where.uuid:
            figures["activity"] = gpu_activity(metrics, self.instance_id)
        elif self.where.cpus and usage.times_s:
            used_s = np.diff(np.interp(window_s, usage.times_s, usage.cpu_s))[0]
            figures["activity"] = float(np.clip(used_s / np.diff(window_s)[0] / len(self.where.cpus), 0, 1))
        return figures

    def run_figures(self, usage: Usage, run: Run, throughput: float) -> Figures:
        start_s = (run.manifest.clock_origin_ns or 0) / NS_PER_S + run.summary.warmup_s
        power = run.summary.power
        metrics = next((gpu.metrics for gpu in power.gpus.values()), {}) if power else {}
        window_s = (start_s, start_s + run.summary.duration_s)
        alone = WarningCode.SHARED_GPU not in run.summary.warning_codes
        return self.figures(usage, window_s, throughput, power.mean_w if power and alone else None, metrics)

    def _sample(self, usage: Usage) -> None:
        with suppress(NvmlFailure, psutil.Error):
            if self.gpu_handle is not None and (used := memory_used_bytes(self.gpu_handle)) is not None:
                usage.memory_bytes.append(used)
            if self.where.cpus:
                processes = [psutil.Process(pid) for pid in list(self.pids)]
                usage.memory_bytes.append(sum(process.memory_info().rss for process in processes))
                usage.cpu_s.append(sum(sum(process.cpu_times()[:2]) for process in processes))
                usage.times_s.append(time.monotonic())


@contextmanager
def reserve_slice(scenario: Scenario, plan: SlicePlan, folder: Path, *, yes: bool) -> Iterator[ReservedSlice]:
    """Hold the one slice of the scenario's layout. Its GPU is put back on exit."""
    with ExitStack() as stack:
        held = stack.enter_context(reserve_slices(plan, folder / "logs", yes=yes))
        pids: set[int] = set()
        power = scenario.power if held.gpus else None
        meter = stack.enter_context(PowerMeter.open(power, held.gpus, pids.copy))
        reserved = ReservedSlice(held, folder, meter, pids)
        if held.gpus:
            stack.enter_context(session())
            gpu = choose(held.gpus)[0].gpu
            device = next((d for d in mig_devices(gpu) if d.uuid == reserved.where.uuid), None)
            reserved.gpu_handle = (device or gpu).handle
            reserved.instance_id = device.instance_id if device else None
        yield reserved
