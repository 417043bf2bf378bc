"""`power.parquet`, and the energy figures that follow from it."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from migload.common.errors import BadInput
from migload.common.files import FORMAT, check_format, write_atomically
from migload.common.units import NS_PER_S
from migload.gpu.notation import slice_size
from migload.results.manifest import EndpointInfo, Manifest
from migload.results.summary import GpuPower, Power
from migload.scenario.servers import PowerSpec
from migload.telemetry.energy import EnergyCurve, Floats, Samples, samples_by_gpu
from migload.telemetry.power import LOG_NAME

FILE_NAME = "power.parquet"

_THROTTLES = {
    "its power limit": (0x4 | 0x80, "Raise the limit if that was not meant."),
    "heat": (0x20 | 0x40, "Check its cooling."),
    "a hardware slowdown": (0x8, "Check its cooling and power supply."),
}
_ANY_THROTTLE = 0xEC
_MIN_READINGS = 10
_LOG_MARGIN_S = 60


@dataclass(frozen=True)
class PowerResult:
    power: Power | None = None
    absent: str | None = None
    warnings: list[str] = field(default_factory=list)
    watts: dict[str, list[float | None]] = field(default_factory=dict)


def seal_power(folder: Path, manifest: Manifest, spec: PowerSpec | None) -> None:
    """Turn the sampler's log, or the scenario's nvidia-smi log, into `power.parquet`. It may be repeated."""
    log, sealed = folder / LOG_NAME, folder / FILE_NAME
    if log.exists() and manifest.clock_origin_ns is not None:
        _write(sealed, _shifted(_read_log(log), manifest.clock_origin_ns))
        log.unlink()
    elif spec and spec.source == "nvidia-smi" and spec.file:
        earlier = _read(sealed) if sealed.exists() else pa.table({})
        try:
            merged = read_log_of_run(spec.file, spec.timezone, spec.gpus, manifest)
        except BadInput as error:
            if not len(earlier):
                fix = "Then `migload report` merges it."
                _write(sealed, earlier, absent=f"The nvidia-smi log was not merged. {error} {fix}")
        else:
            if len(merged) > len(earlier):
                _write(sealed, merged)


def merge_log(
    folder: Path, manifest: Manifest, path: Path, timezone: str | None, gpus: Sequence[int | str]
) -> None:
    """Give a finished run the samples of an nvidia-smi log, unless it has samples of its own."""
    sealed = folder / FILE_NAME
    earlier = _read(sealed) if sealed.exists() else pa.table({})
    if len(earlier) and (source := earlier["source"][0].as_py()) != "nvidia-smi":
        raise BadInput(f"{folder} has power from {source}, and migload overwrites nothing. Use another run.")
    _write(sealed, read_log_of_run(path, timezone, gpus, manifest))


def read_log_of_run(path: Path, timezone: str | None, gpus: Sequence[int | str], manifest: Manifest) -> Any:
    from migload.telemetry.power_smi import read_smi_log

    if manifest.started_at is None:
        raise BadInput("This run has no start time to match a log with. Run it again.")
    started = datetime.fromisoformat(manifest.started_at)
    named = gpus or list(dict.fromkeys(e.gpu for e in manifest.endpoints if e.gpu is not None))
    table = _shifted(read_smi_log(path, timezone, named), round(started.timestamp() * 1e6) * 1000)
    time_s = table["time_ns"].to_numpy() / NS_PER_S
    end_s = np.inf if manifest.duration_s is None else manifest.warmup_s + manifest.duration_s
    if not ((time_s >= 0) & (time_s <= end_s)).any():
        away_s, side = (-time_s.max(), "ends") if time_s.max() < 0 else (time_s[time_s >= 0].min(), "goes on")
        away = f"{away_s / 3600:.1f} h" if away_s > 600 else f"{away_s:.0f} s"
        raise BadInput(
            f"{path} has no row from the run: it {side} {away} {'before' if side == 'ends' else 'after'} "
            f"the start at {started:%Y-%m-%d %H:%M:%S %Z}. Check the file, and give its time zone."
        )
    table = table.filter((time_s >= -_LOG_MARGIN_S) & (time_s <= end_s + _LOG_MARGIN_S))
    return table.append_column("source", pa.repeat("nvidia-smi", len(table)))


def _read_log(path: Path) -> Any:
    """A crash may have cut the last line short."""
    content = path.read_bytes()
    whole = content[: content.rfind(b"\n") + 1]
    try:
        return pyarrow.json.read_json(io.BytesIO(whole)) if whole else pa.table({})
    except pa.ArrowInvalid:
        # A disk that was full for a while tears lines in the middle too.
        lines = [
            line for line in whole.splitlines() if line.count(b"{") == 1 and line[:1] + line[-1:] == b"{}"
        ]
        return pyarrow.json.read_json(io.BytesIO(b"\n".join(lines))) if lines else pa.table({})


def _shifted(table: Any, origin_ns: int) -> Any:
    if not len(table):
        return table
    return table.drop_columns("time_ns").add_column(0, "time_ns", pc.subtract(table["time_ns"], origin_ns))


def _write(path: Path, table: Any, absent: str = "") -> None:
    if not table.num_columns:
        table = pa.table({"time_ns": pa.array([], pa.int64())})
    buffer = io.BytesIO()
    pq.write_table(table.replace_schema_metadata({"format": str(FORMAT), "absent": absent}), buffer)
    write_atomically(path, buffer.getvalue())


def _read(path: Path) -> Any:
    try:
        table = pq.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{path} is damaged ({error}). Delete it to get a report without power.") from error
    version = (table.schema.metadata or {}).get(b"format", b"").decode()
    check_format(int(version) if version.isdecimal() else version, path)
    return table


def collect_power(
    folder: Path,
    manifest: Manifest,
    start_s: float,
    end_s: float,
    good: int,
    busy_s: Mapping[str, float],
    edges_s: Sequence[float] | Floats,
) -> PowerResult:
    """The figures between `start_s` and `end_s`, in which `good` requests met their SLOs."""
    table = _read(folder / FILE_NAME) if (folder / FILE_NAME).exists() else pa.table({})
    if not len(table):
        stored = (table.schema.metadata or {}).get(b"absent", b"").decode()
        return PowerResult(absent=stored or manifest.power_absent or "No power reading was recorded.")
    source, samples = table["source"][0].as_py(), samples_by_gpu(table)
    curves = {gpu: EnergyCurve.of(each) for gpu, each in samples.items()}
    watts = {gpu: curve.mean_w(edges_s) for gpu, curve in curves.items()}
    if end_s <= start_s:
        return PowerResult(absent="The run ended before its measured time began.", watts=watts)
    gpus, warnings = {}, []
    for gpu, curve in curves.items():
        (mean_w,) = curve.mean_w([start_s, end_s])
        if mean_w is None:
            share = curve.coverage(start_s, end_s)
            absent = f"The readings of {gpu} cover only {share:.0%} of the measured time."
            return PowerResult(absent=absent, warnings=[absent], watts=watts)
        gpus[gpu] = _gpu_power(samples[gpu], curve, mean_w, start_s, end_s)
        warnings += _doubts(gpu, source, samples[gpu], curve, start_s, end_s)
    energy_j = sum(figures.energy_j for figures in gpus.values())
    power = Power(
        source=source,
        energy_j=energy_j,
        mean_w=energy_j / (end_s - start_s),
        j_per_good_request=energy_j / good if good else None,
        idle_w=manifest.idle_w,
        gpus=gpus,
    )
    for gpu, figures in gpus.items():
        tenants = [e for e in manifest.endpoints if _is_on(e, gpu, samples[gpu], alone=len(gpus) == 1)]
        idle_w = (manifest.idle_w or 0) / len(gpus)
        power.estimated_w_by_endpoint |= _apportion(figures.mean_w, idle_w, tenants, busy_s)
    return PowerResult(power=power, warnings=warnings, watts=watts)


def _gpu_power(samples: Samples, curve: EnergyCurve, mean_w: float, start_s: float, end_s: float) -> GpuPower:
    watts = samples.values("power_w", start_s, end_s)
    return GpuPower(
        energy_j=mean_w * (end_s - start_s),
        mean_w=mean_w,
        max_w=float(watts.max()) if len(watts) else None,
        method="counter" if curve.mostly_counted(start_s, end_s) else "integrated",
        metrics=samples.means(start_s, end_s),
        throttled_share=_throttled_share(samples, _ANY_THROTTLE, start_s, end_s),
    )


def _throttled_share(samples: Samples, mask: int, start_s: float, end_s: float) -> float | None:
    events = samples.values("clock_events", start_s, end_s).astype(np.uint64)
    return float(np.mean((events & np.uint64(mask)) != 0)) if len(events) else None


def _doubts(
    gpu: str, source: str, samples: Samples, curve: EnergyCurve, start_s: float, end_s: float
) -> list[str]:
    doubts = []
    if (share := curve.coverage(start_s, end_s)) < 0.99:
        doubts.append(
            f"The readings of {gpu} cover {share:.0%} of the measured time. The rest takes their mean."
        )
    if ((curve.resets_s >= start_s) & (curve.resets_s <= end_s)).any():
        doubts.append(
            f"The energy counter of {gpu} was reset during the run. Power samples bridge that step."
        )
    for cause, (mask, fix) in _THROTTLES.items():
        if throttled := _throttled_share(samples, mask, start_s, end_s):
            doubts.append(f"{gpu} was throttled by {cause} for {throttled:.0%} of the measured time. {fix}")
    step_s = samples.refresh_s() if source == "dcgm" else float(np.median(np.diff(samples.time_s)))
    if source != "nvml" and (step_s is None or step_s * _MIN_READINGS > end_s - start_s):
        pace = "hardly changed" if step_s is None else f"came every {step_s:.2g} s"
        faster = "dcgm-exporter collects every 30 s by default: start it with -c 1000"
        doubts.append(
            f"The readings of {gpu} {pace}, too coarse for a run of {end_s - start_s:.3g} s. "
            f"{faster if source == 'dcgm' else 'Log with -lms 100'}, or run longer."
        )
    return doubts


def _is_on(endpoint: EndpointInfo, gpu: str, samples: Samples, *, alone: bool) -> bool:
    if endpoint.gpu is None:
        return False
    if endpoint.gpu.isdecimal():
        return alone or bool(samples["gpu_index"][0] == int(endpoint.gpu))
    return alone or gpu.lower().startswith(endpoint.gpu.lower())


def _apportion(
    mean_w: float, idle_w: float, endpoints: Sequence[EndpointInfo], busy_s: Mapping[str, float]
) -> dict[str, float]:
    """A model, not a measurement: idle power goes by slice size, and the rest by size times busy time."""
    if not endpoints:
        return {}
    places = [(e.slice, e.name if e.start is None and not e.sharing else e.start) for e in endpoints]
    sizes = np.array([slice_size(e.slice or "") or 1 for e in endpoints], np.float64)
    owned = sizes / [places.count(place) for place in places]
    work = sizes * [busy_s.get(e.name, 0.0) for e in endpoints]
    work = work if work.any() else owned
    idle_w = min(idle_w, mean_w)
    shares_w = idle_w * owned / owned.sum() + (mean_w - idle_w) * work / work.sum()
    return {e.name: float(share_w) for e, share_w in zip(endpoints, shares_w, strict=True)}
