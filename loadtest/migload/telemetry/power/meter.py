"""The power meter of a run: it samples a source on a thread, and never stops the run by failing."""

import json
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from migload.common.errors import CannotMeasure, prefixed
from migload.common.progress import warn
from migload.common.warning_codes import CodedWarning, WarningCode
from migload.scenario.servers import PowerSpec
from migload.telemetry.power.energy import EnergyCurve, samples_of_rows

LOG_NAME = "power.jsonl"

_CLOCK_STEP_S = 0.25
_STALE_S = 5.0

Row = dict[str, Any]
Sink = Callable[[list[Row]], None]


class PowerSource(Protocol):
    name: str
    period_s: float

    def begin(self) -> None: ...
    def read(self) -> list[Row]: ...
    def close(self) -> None: ...


@dataclass
class Window:
    """What all the GPUs drew during a `with` block. It is filled in when the block ends."""

    mean_w: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """Means over the window and the GPUs."""


class PowerMeter(AbstractContextManager["PowerMeter"]):
    def __init__(self) -> None:
        self.absent: str | None = None
        self.shared = False
        """Other people's work has been in the readings, or may have been."""
        self._source: PowerSource | None = None
        self._log_to_merge: Path | None = None
        self._sinks: list[Sink] = []
        self._latest: dict[str, Row] = {}
        self._warnings: dict[str, None] = {}
        self._reading = threading.RLock()

    @classmethod
    def open(
        cls, spec: PowerSpec | None, gpus: Sequence[int | str], own_pids: Callable[[], Collection[int]]
    ) -> Self:
        """A wrong name or file raises. A source that does not answer leaves its reason in `absent`."""
        meter = cls()
        try:
            meter._connect(spec, list(dict.fromkeys([*gpus, *(spec.gpus if spec else ())])), own_pids)
        except CannotMeasure as error:
            meter.absent = str(error)
            if spec and spec.source != "none":
                warn(f"Power will not be measured. {error}")
        return meter

    def _connect(
        self, spec: PowerSpec | None, gpus: list[int | str], own_pids: Callable[[], Collection[int]]
    ) -> None:
        if spec and spec.source == "none":
            self.absent = "The scenario turns power readings off."
        elif spec and spec.source == "dcgm":
            from migload.telemetry.power.dcgm import DcgmSource

            self._source = DcgmSource(spec.url or "", gpus)
        elif spec and spec.source == "nvidia-smi" and spec.file:
            from migload.readers.tables.times import time_zone

            time_zone(spec.timezone)
            self._log_to_merge = spec.file
        elif not gpus and not spec:
            self.absent = (
                "migload started no server on a GPU. "
                "For a server that is already running, name its GPU or add `power:` to the scenario."
            )
        else:
            from migload.telemetry.power.nvml import NvmlSource

            with prefixed("Cannot read power"):
                self._source = NvmlSource(gpus, own_pids, self._warn)

    def latest_w(self) -> float | None:
        rows = list(self._latest.values())
        oldest_ns = time.monotonic_ns() - _STALE_S * 1e9
        if not rows or any("power_w" not in row or row["time_ns"] < oldest_ns for row in rows):
            return None
        return float(sum(row["power_w"] for row in rows))

    def idle_w(self, seconds: float) -> float | None:
        """Wait, and give the mean power meanwhile. The caller must keep the GPU idle."""
        if self._source is None:
            return None
        with self.window() as window:
            time.sleep(seconds)
        return window.mean_w

    @contextmanager
    def window(self) -> Iterator[Window]:
        window, rows = Window(), list[Row]()
        with self._sampling(rows.extend):
            start_s = time.monotonic()
            yield window
            end_s = time.monotonic()
        gpus = list(samples_of_rows(rows).values())
        watts = [EnergyCurve.of(samples).mean_w([start_s, end_s])[0] for samples in gpus]
        # An exporter whose values never changed may be up to half a minute out of date.
        stale = self._source and self._source.name == "dcgm" and any(s.refresh_s() is None for s in gpus)
        if watts and None not in watts and len(watts) == len(self._latest) and not stale:
            window.mean_w = sum(w or 0 for w in watts)
            means = [samples.means(start_s, end_s) for samples in gpus]
            shared = [name for name in means[0] if all(name in each for each in means)]
            window.metrics = {name: sum(each[name] for each in means) / len(means) for name in shared}

    @contextmanager
    def record(self, folder: Path) -> Iterator[None]:
        """Append samples to a log in `folder` as they come, so that a crash keeps them."""
        if self._source is None:
            with self._watching_the_clock():
                yield
            return
        source = {"source": self._source.name}
        self._source.begin()
        with (folder / LOG_NAME).open("ab", buffering=0) as log:

            def append(rows: list[Row]) -> None:
                log.write("".join(json.dumps(row | source) + "\n" for row in rows).encode())

            with self._sampling(append):
                yield

    def take_warnings(self) -> list[str]:
        taken, self._warnings = self._warnings, {}
        return list(taken)

    def _warn(self, message: str) -> None:
        self._warnings[message] = None
        self.shared |= isinstance(message, CodedWarning) and message.code == WarningCode.SHARED_GPU

    @contextmanager
    def _watching_the_clock(self) -> Iterator[None]:
        """A log is the only source that is matched to the run by the wall clock."""
        lead_s = time.time() - time.monotonic()
        try:
            yield
        finally:
            step_s = time.time() - time.monotonic() - lead_s
            if self._log_to_merge and abs(step_s) > _CLOCK_STEP_S:
                self._warn(
                    f"This machine's wall clock stepped by {step_s:+.1f} s during the run, so the rows of "
                    f"{self._log_to_merge.name} may be off by as much. Run again for exact power."
                )

    @contextmanager
    def _sampling(self, sink: Sink) -> Iterator[None]:
        """Feed `sink` from just before the block until just after it. The outermost block owns the thread."""
        source = self._source
        if source is None:
            yield
            return
        stop = threading.Event()

        def loop() -> None:
            while not stop.wait(source.period_s):
                self._sample(source)

        thread = None if self._sinks else threading.Thread(target=loop, name="power", daemon=True)
        self._sinks.append(sink)
        try:
            self._sample(source)
            if thread:
                thread.start()
            yield
        finally:
            stop.set()
            self._sample(source, last_for=sink)

    def _sample(self, source: PowerSource, last_for: Sink | None = None) -> None:
        with self._reading:
            try:
                rows = source.read() if self._sinks else []
                self._latest |= {row["gpu"]: row for row in rows}
                for sink in list(self._sinks):
                    sink(rows)
            except (CannotMeasure, OSError) as error:
                self._warn(f"Power readings failed during the run: {error}")
            finally:
                if last_for:
                    self._sinks.remove(last_for)

    def __exit__(self, *exception: object) -> None:
        with self._reading:
            if self._source:
                self._source.close()
