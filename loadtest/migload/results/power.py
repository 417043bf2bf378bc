"""A run's energy figures, from its power samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from migload.common.arrays import Floats
from migload.common.warning_codes import CodedWarning, WarningCode
from migload.common.wording import percent
from migload.gpu.notation import slice_size
from migload.results.manifest import EndpointInfo, Manifest, UpstreamInfo
from migload.results.summary import GpuPower, Power
from migload.telemetry.power.energy import EnergyCurve, Samples

_THROTTLES = {
    WarningCode.POWER_THROTTLE: ("its power limit", 0x4 | 0x80, "Raise the limit if that was not meant."),
    WarningCode.THERMAL_THROTTLE: ("heat", 0x20 | 0x40, "Check its cooling."),
    WarningCode.HARDWARE_THROTTLE: ("a hardware slowdown", 0x8, "Check its cooling and power supply."),
}
_ANY_THROTTLE = 0xEC
_MIN_READINGS = 10
_IDLE_SHARE = 0.01
# An exporter's reading may be as old as its period, so a run must outlast several.
_LEAST_REFRESHES = 3


@dataclass(frozen=True)
class PowerResult:
    power: Power | None = None
    absent: str | None = None
    warnings: list[str] = field(default_factory=list)
    watts: dict[str, list[float | None]] = field(default_factory=dict)


def collect_power(
    folder: Path | None,
    manifest: Manifest,
    start_s: float,
    end_s: float,
    good: int,
    busy_s: Mapping[str, float],
    edges_s: Sequence[float] | Floats,
) -> PowerResult:
    """The figures between `start_s` and `end_s`, in which `good` requests met their SLOs."""
    if mean_w := manifest.estimated_w:
        energy_j = mean_w * (end_s - start_s)
        each_j = energy_j / good if good else None
        return PowerResult(
            Power(
                source="estimated from the profile",
                energy_j=energy_j,
                mean_w=mean_w,
                j_per_good_request=each_j,
                idle_w=manifest.idle_w,
            )
        )
    if not folder:
        return PowerResult(absent=manifest.power_absent or "No power was recorded.")
    # A run under way is judged with no folder, and so without pyarrow.
    from migload.results.power_file import FILE_NAME, read_samples, samples_of_table

    table = read_samples(folder / FILE_NAME)
    if not len(table):
        stored = (table.schema.metadata or {}).get(b"absent", b"").decode()
        return PowerResult(absent=stored or manifest.power_absent or "No power reading was recorded.")
    source, samples = table["source"][0].as_py(), samples_of_table(table)
    curves = {gpu: EnergyCurve.of(each) for gpu, each in samples.items()}
    watts = {gpu: curve.mean_w(edges_s) for gpu, curve in curves.items()}
    if end_s <= start_s:
        return PowerResult(absent="The run ended before its measured time began.", watts=watts)
    gpus, warnings = {}, []
    for gpu, curve in curves.items():
        (mean_w,) = curve.mean_w([start_s, end_s])
        if mean_w is None:
            share = curve.coverage(start_s, end_s)
            absent = f"The readings of {gpu} cover only {percent(share, 0)} of the measured time."
            return PowerResult(absent=absent, warnings=[absent], watts=watts)
        if source == "dcgm" and (samples[gpu].refresh_s() or math.inf) * _LEAST_REFRESHES > end_s - start_s:
            absent = (
                f"The readings of {gpu} changed too seldom to be those of a run of {end_s - start_s:.3g} s. "
                "dcgm-exporter collects every 30 s by default: start it with -c 1000, or run longer."
            )
            return PowerResult(absent=absent, warnings=[absent], watts=watts)
        gpus[gpu] = _gpu_power(samples[gpu], curve, mean_w, start_s, end_s)
        warnings += _reading_warnings(gpu, source, samples[gpu], curve, start_s, end_s)
    energy_j = sum(figures.energy_j for figures in gpus.values())
    crowded = [gpu for gpu in gpus if source == "dcgm" and _has_neighbours(manifest, gpu, gpus, samples[gpu])]
    for gpu in crowded:
        text = f"More slices of {gpu} were at work than this run has, so there is no energy for each request."
        warnings.append(CodedWarning.of(WarningCode.SHARED_GPU, text))
    shared = WarningCode.SHARED_GPU in manifest.warning_codes or bool(crowded)
    power = Power(
        source=source,
        energy_j=energy_j,
        mean_w=energy_j / (end_s - start_s),
        j_per_good_request=energy_j / good if good and not shared else None,
        idle_w=manifest.idle_w,
        gpus=gpus,
    )
    for gpu, figures in gpus.items():
        # Nothing tells how busy the servers behind a router were, so their GPU's power is not shared out.
        if shared or any(
            _is_on(s, gpu, samples[gpu], alone=len(gpus) == 1) for e in manifest.endpoints for s in e.behind
        ):
            continue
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


def _reading_warnings(
    gpu: str, source: str, samples: Samples, curve: EnergyCurve, start_s: float, end_s: float
) -> list[str]:
    warnings = []
    if (share := curve.coverage(start_s, end_s)) < 0.99:
        warnings.append(
            f"The readings of {gpu} cover {percent(share, 0)} of the measured time. "
            "Their mean fills the gaps."
        )
    if ((curve.resets_s >= start_s) & (curve.resets_s <= end_s)).any():
        warnings.append(
            f"The energy counter of {gpu} was reset during the run. Power samples bridge that step."
        )
    for code, (cause, mask, fix) in _THROTTLES.items():
        if throttled := _throttled_share(samples, mask, start_s, end_s):
            text = f"{gpu} was throttled by {cause} for {percent(throttled, 0)} of the measured time. {fix}"
            warnings.append(CodedWarning.of(code, text))
    step_s = samples.refresh_s() if source == "dcgm" else float(np.median(np.diff(samples.time_s)))
    if source != "nvml" and step_s and step_s * _MIN_READINGS > end_s - start_s:
        faster = "dcgm-exporter collects every 30 s by default: start it with -c 1000"
        warnings.append(
            f"The readings of {gpu} came every {step_s:.2g} s, coarse for a run of {end_s - start_s:.3g} s. "
            f"{faster if source == 'dcgm' else 'Log with -lms 100'}, or run longer."
        )
    return warnings


def _is_on(endpoint: EndpointInfo | UpstreamInfo, gpu: str, samples: Samples, *, alone: bool) -> bool:
    if endpoint.gpu is None:
        return False
    if endpoint.gpu.isdecimal():
        return alone or bool(samples["gpu_index"][0] == int(endpoint.gpu))
    return alone or gpu.lower().startswith(endpoint.gpu.lower())


def _has_neighbours(manifest: Manifest, gpu: str, gpus: Mapping[str, GpuPower], samples: Samples) -> bool:
    """An exporter names no processes, but shows how busy each MIG instance was."""
    servers: list[EndpointInfo | UpstreamInfo] = [s for e in manifest.endpoints for s in e.behind or (e,)]
    ours = sum(server.gpu is None or _is_on(server, gpu, samples, alone=len(gpus) == 1) for server in servers)
    activity = (share for name, share in gpus[gpu].metrics.items() if name.endswith("_engine_active"))
    return sum(share > _IDLE_SHARE for share in activity) > ours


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
