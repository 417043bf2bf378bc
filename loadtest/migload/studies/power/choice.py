"""Choosing a power setting from the runs of a sweep. Pure, so a live and a recorded sweep choose alike."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

import numpy as np

from migload.common.distributions import t_quantile
from migload.studies.power.document import (
    GpuSetting,
    Outcome,
    PowerTrial,
    RelativeChange,
    SettingResult,
    Year,
)

_HOURS_A_YEAR = 8760
_FEWEST_FOR_CORRELATION = 4
_ROUNDING = 1e-12

Figure = Callable[[PowerTrial], float | None]


def choose_settings(trials: Sequence[PowerTrial], max_slowdown: float, price_per_kwh: float) -> list[Outcome]:
    """For each job whose default setting was run."""
    jobs: dict[str, list[PowerTrial]] = {}
    for trial in trials:
        jobs.setdefault(trial.job, []).append(trial)
    return [_choose(own, max_slowdown, price_per_kwh) for own in jobs.values() if any(t.default for t in own)]


def _choose(trials: Sequence[PowerTrial], max_slowdown: float, price_per_kwh: float) -> Outcome:
    default = next(trial.setting for trial in trials if trial.default)
    settings = sorted({t.setting for t in trials if t.phase == "sweep"}, key=_fastest_first)
    points = [_point(setting, default, trials, max_slowdown) for setting in settings]
    allowed = [point for point in points if not point.rejected]
    best = min(allowed, key=lambda p: (p.j_per_unit, p.setting != default), default=None)
    outcome = Outcome(
        job=trials[0].job,
        unit=trials[0].unit,
        default=default,
        best=best.setting if best else None,
        points=points,
        tracks_power=_correlations(trials),
    )
    if best is None:
        return outcome
    valid = [trial for trial in trials if trial.verdict != "invalid"]
    fresh = _runs(valid, best.setting, "confirm")
    outcome.confirmed = bool(fresh)
    outcome.conclusive = all(trial.conclusive for trial in valid if trial.setting == best.setting)
    steady = {default, *(point.setting for point in allowed)}
    comparable = [trial for trial in valid if trial.setting in steady]

    def change(figure: Figure) -> RelativeChange | None:
        return _change(figure, comparable, default, best.setting, "confirm" if fresh else "sweep")

    outcome.j_per_unit = change(_j_per_unit)
    if outcome.unit != "good request":
        outcome.s_per_unit = change(_s_per_unit)
    for times in ("latency_ms", "bound_ms"):
        for name in getattr(best, times):
            if found := change(_time_of(times, name)):
                getattr(outcome, times)[name] = found
    if outcome.j_per_unit:
        outcome.year = _year(_runs(valid, default, "sweep"), outcome, price_per_kwh)
    return outcome


def _fastest_first(setting: GpuSetting) -> tuple[float, float]:
    return -(setting.clock_mhz or math.inf), -(setting.power_limit_w or math.inf)


def _runs(trials: Iterable[PowerTrial], setting: GpuSetting, phase: str) -> list[PowerTrial]:
    return [trial for trial in trials if trial.setting == setting and trial.phase == phase]


def _j_per_unit(trial: PowerTrial) -> float | None:
    return trial.energy_j / trial.units if trial.units else None


def _s_per_unit(trial: PowerTrial) -> float | None:
    return trial.duration_s / trial.units if trial.units else None


def _time_of(times: str, name: str) -> Figure:
    return lambda trial: getattr(trial, times).get(name)


def counted_runs(trials: Sequence[PowerTrial], setting: GpuSetting) -> list[PowerTrial]:
    """Those of which a setting's figures are the means. Invalid ones count only if all were."""
    runs = _runs(trials, setting, "sweep")
    return [run for run in runs if run.verdict != "invalid"] or runs


def _means(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for run in runs for name in run)
    return {name: fmean(run[name] for run in runs if name in run) for name in names}


def _point(
    setting: GpuSetting, default: GpuSetting, trials: Sequence[PowerTrial], max_slowdown: float
) -> SettingResult:
    valid = [trial for trial in trials if trial.verdict != "invalid"]
    runs = counted_runs(trials, setting)
    duration_s, energy_j = sum(run.duration_s for run in runs), sum(run.energy_j for run in runs)
    units = sum(run.units for run in runs)
    energy, time = (_ratio(figure, valid, default, setting, "sweep") for figure in (_j_per_unit, _s_per_unit))
    rejected, judged = _objection(setting, default, trials, max_slowdown)
    return SettingResult(
        setting=setting,
        runs=len(runs),
        mean_w=energy_j / duration_s,
        j_per_unit=energy_j / units if units else None,
        units_per_s=units / duration_s,
        saving=None if energy is None else 1 - energy,
        slowdown=None if time is None or runs[0].unit == "good request" else time - 1,
        latency_ms=_means([run.latency_ms for run in runs]),
        bound_ms=_means([run.bound_ms for run in runs]),
        rejected=rejected,
        missed=next((trial.missed for trial in valid if trial.setting == setting and trial.missed), None),
        judged=judged,
    )


def _objection(
    setting: GpuSetting, default: GpuSetting, trials: Sequence[PowerTrial], max_slowdown: float
) -> tuple[str | None, bool]:
    """Why the setting cannot be chosen, and whether it had valid runs to judge."""
    if (setting.power_limit_w or 0) > (default.power_limit_w or math.inf):
        return "is above the GPU's own limit", True
    valid = [trial for trial in trials if trial.verdict != "invalid"]
    for phase, when in (("sweep", ""), ("confirm", " in a fresh run")):
        runs = _runs(valid, setting, phase)
        if _runs(trials, setting, phase) and not runs:
            return "no valid run", False
        if any(run.verdict == "missed" for run in runs):
            return f"misses an SLO{when}", True
        if any(not run.units for run in runs):
            return f"does no work{when}", True
        slower = _ratio(_s_per_unit, valid, default, setting, phase)
        if slower and runs[0].unit != "good request" and slower > 1 + max_slowdown + _ROUNDING:
            return f"too slow{when}", True
    dearer = _ratio(_j_per_unit, valid, default, setting, "confirm")
    default_will_do = all(trial.verdict != "missed" for trial in trials if trial.setting == default)
    if setting != default and default_will_do and dearer and dearer >= 1:
        return "saves nothing in a fresh run", True
    return None, True


def _pairs(
    figure: Figure, trials: Sequence[PowerTrial], default: GpuSetting, setting: GpuSetting, phase: str
) -> list[tuple[float, float]]:
    """The figure at the default and at `setting`, for each round that has both."""
    bases = {trial.round: figure(trial) for trial in _runs(trials, default, phase)}
    both = ((bases.get(trial.round), figure(trial)) for trial in _runs(trials, setting, phase))
    return [(base, value) for base, value in both if base and value]


def _ratio(
    figure: Figure, trials: Sequence[PowerTrial], default: GpuSetting, setting: GpuSetting, phase: str
) -> float | None:
    pairs = _pairs(figure, trials, default, setting, phase)
    return sum(value for _, value in pairs) / sum(base for base, _ in pairs) if pairs else None


def _change(
    figure: Figure, trials: Sequence[PowerTrial], default: GpuSetting, chosen: GpuSetting, phase: str
) -> RelativeChange | None:
    pairs = _pairs(figure, trials, default, chosen, phase)
    if not pairs:
        return None
    before, after = fmean(base for base, _ in pairs), fmean(value for _, value in pairs)
    interval = None
    variance, degrees = _noise(figure, trials)
    if degrees and chosen != default:
        spread = math.exp(t_quantile(degrees, 0.975) * math.sqrt(2 * variance / len(pairs)))
        interval = (after / before / spread - 1, after / before * spread - 1)
    return RelativeChange(default=before, chosen=after, change=after / before - 1, interval=interval)


def _noise(figure: Figure, trials: Sequence[PowerTrial]) -> tuple[float, int]:
    """The variance of a run's log figure that neither its setting nor its round explains, and its degrees.

    Two runs tell little of their own spread, so it is pooled over the sweep, as in a randomised block design.
    """
    measured = [(trial, value) for trial in trials if (value := figure(trial))]
    labels = [(trial.setting, (trial.phase, trial.round)) for trial, _ in measured]
    levels = list(dict.fromkeys(label for pair in labels for label in pair))
    design = np.array([[level in pair for level in levels] for pair in labels], np.float64)
    logs = np.log([value for _, value in measured])
    effects, _, rank, _ = np.linalg.lstsq(design, logs)
    degrees = len(logs) - int(rank)
    return (float(np.sum((logs - design @ effects) ** 2)) / degrees if degrees else 0.0), degrees


def _year(default_runs: Sequence[PowerTrial], outcome: Outcome, price_per_kwh: float) -> Year | None:
    if not default_runs or not outcome.j_per_unit:
        return None
    default_w = sum(run.energy_j for run in default_runs) / sum(run.duration_s for run in default_runs)
    default_kwh = default_w * _HOURS_A_YEAR / 1000
    saved_kwh = 0 - default_kwh * outcome.j_per_unit.change
    return Year(
        default_kwh=default_kwh,
        chosen_kwh=default_kwh - saved_kwh,
        saved_kwh=saved_kwh,
        saved_cost=saved_kwh * price_per_kwh,
    )


def _correlations(trials: Sequence[PowerTrial]) -> dict[str, float]:
    """Pearson's r, strongest first. A metric that never moved has none."""
    found = {}
    for name in dict.fromkeys(name for trial in trials for name in trial.metrics):
        pairs = np.array([(t.metrics[name], t.energy_j / t.duration_s) for t in trials if name in t.metrics])
        moved = np.ptp(pairs, axis=0) > 1e-9 * np.abs(pairs).max(axis=0)
        if len(pairs) >= _FEWEST_FOR_CORRELATION and moved.all():
            found[name] = float(np.corrcoef(pairs.T)[0, 1])
    return dict(sorted(found.items(), key=lambda item: -abs(item[1])))
