"""Power samples from this host's GPUs."""

import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from migload.common.errors import CannotMeasure
from migload.common.warning_codes import CodedWarning, WarningCode
from migload.gpu.choice import choose
from migload.gpu.devices import may_hide_tenants, name_processes
from migload.gpu.nvml import NvmlFailure, session
from migload.gpu.sensors import Sensor
from migload.telemetry.tenants import with_descendants

_CONDITIONS_PERIOD_S = 1.0


class NvmlSource:
    name = "nvml"
    # The sensor refreshes every 100 ms. A slightly longer period samples every phase of the refresh.
    period_s = 0.11

    def __init__(
        self,
        gpus: Sequence[int | str],
        own_pids: Callable[[], Collection[int]],
        warn: Callable[[str], None],
    ) -> None:
        self._own_pids = own_pids
        self._warn = warn
        self._conditions_read_s = -math.inf
        self._ever_ours: set[int] = set()
        self._told_of_tenants: set[str] = set()
        with ExitStack() as stack:
            stack.enter_context(session())
            self._sensors = [stack.enter_context(closing(Sensor(choice.gpu))) for choice in choose(gpus)]
            for sensor in self._sensors:
                self._check_sensor(sensor)
            self._partly_seen = [sensor.gpu for sensor in self._sensors if may_hide_tenants(sensor.gpu)]
            self._stack = stack.pop_all()

    def _check_sensor(self, sensor: Sensor) -> None:
        if not (reading := sensor.power()):
            raise CannotMeasure(f"{sensor.gpu} does not report its power, as is usual for a virtual GPU.")
        if reading.get("reading") == "module":
            self._warn(f"{sensor.gpu} reports only its whole module's watts, which include the CPU's.")

    def begin(self) -> None:
        self._told_of_tenants.clear()
        self._conditions_read_s = -math.inf

    def read(self) -> list[dict[str, Any]]:
        """A row for each GPU that answers. One that fails does not silence the others."""
        for gpu in self._partly_seen:
            hidden = (
                f"The rest of {gpu} cannot be seen from here. Its power includes whatever runs there, so "
                "there is no energy for each request. For that, measure as root, or on all of its slices."
            )
            self._warn(CodedWarning.of(WarningCode.SHARED_GPU, hidden))
        rows = []
        slow_too = time.monotonic() - self._conditions_read_s >= _CONDITIONS_PERIOD_S
        if slow_too:
            self._conditions_read_s = time.monotonic()
        for sensor in self._sensors:
            try:
                row = sensor.power() | {"time_ns": time.monotonic_ns()}
            except NvmlFailure as failure:
                self._warn(f"Power readings of {sensor.gpu} failed during the run: {failure}")
                continue
            if slow_too:
                with suppress(NvmlFailure):
                    row |= sensor.conditions()
                with suppress(NvmlFailure):
                    self._look_for_tenants(sensor)
            rows.append(row | {"gpu": sensor.gpu.uuid, "gpu_index": sensor.gpu.index})
        return rows

    def _look_for_tenants(self, sensor: Sensor) -> None:
        if sensor.gpu.uuid in self._told_of_tenants:
            return
        pids = sensor.pids()
        if pids - self._ever_ours:
            # A server that has just been killed stays on the driver's list for a moment.
            self._ever_ours |= with_descendants([os.getpid(), *self._own_pids()])
        if others := pids - self._ever_ours:
            self._told_of_tenants.add(sensor.gpu.uuid)
            told = f"Other processes use {sensor.gpu}: {name_processes(others)}. Its power includes theirs"
            if others == pids:
                self._warn(f"{told}. In a container, these may be the servers under test.")
            else:
                advice = "so there is no energy for each request. Measure again once they have ended."
                self._warn(CodedWarning.of(WarningCode.SHARED_GPU, f"{told}, {advice}"))

    def close(self) -> None:
        self._stack.close()
