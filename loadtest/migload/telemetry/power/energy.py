"""Energy from power samples and counter readings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.common.units import NS_PER_S

MIN_COVERAGE = 0.9
"""A window is given a mean only if readings span this share of it."""

_MAX_PLAUSIBLE_W = 10_000
_DENSE_STEP_S = 0.25
_HELD_S = 2.0
_SMOOTHED_SAMPLES = 5
_NOT_METRICS = ("time_ns", "gpu", "gpu_index", "source", "reading", "power_w", "energy_j", "clock_events")


@dataclass(frozen=True)
class Samples:
    """One GPU's readings in order of time. NaN is a value that was not read."""

    time_s: Floats
    columns: Mapping[str, Floats]

    def __getitem__(self, name: str) -> Floats:
        return self.columns.get(name, np.full(len(self.time_s), np.nan))

    def values(self, name: str, start_s: float, end_s: float) -> Floats:
        inside = self[name][(self.time_s >= start_s) & (self.time_s <= end_s)]
        return inside[~np.isnan(inside)]

    def means(self, start_s: float, end_s: float) -> dict[str, float]:
        """Of everything that was recorded besides power. A window between two readings takes the first."""
        means = {}
        for name in self.columns:
            inside = self.values(name, start_s, end_s)
            values = inside if len(inside) else self.values(name, start_s - _HELD_S, start_s)[-1:]
            if len(values) and name not in _NOT_METRICS:
                means[name] = float(values.mean())
        return means

    def refresh_s(self) -> float | None:
        """How often the readings change, which may be far less often than they are polled, or None."""
        readings = np.nan_to_num(np.stack([self["power_w"], self["energy_j"]]))
        changes_s = self.time_s[1:][np.diff(readings).any(axis=0)]
        return float(np.median(np.diff(changes_s))) if len(changes_s) > 1 else None


def samples_by_gpu(gpus: NDArray[Any], columns: Mapping[str, Floats]) -> dict[str, Samples]:
    """Split the rows of several GPUs."""
    result = {}
    for gpu in dict.fromkeys(gpus.tolist()):
        rows = np.flatnonzero(gpus == gpu)
        rows = rows[np.argsort(columns["time_ns"][rows], kind="stable")]
        own = {name: column[rows] for name, column in columns.items()}
        result[gpu] = Samples(own["time_ns"] / NS_PER_S, own)
    return result


def samples_of_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, Samples]:
    names = dict.fromkeys(name for row in rows for name in row if isinstance(row[name], int | float))
    columns = {name: np.array([row.get(name) for row in rows], np.float64) for name in names}
    return samples_by_gpu(np.array([row["gpu"] for row in rows]), columns)


@dataclass(frozen=True)
class EnergyCurve:
    """Running totals at each sample: of joules, of the time they cover, and of the time a counter covers."""

    time_s: Floats
    energy_j: Floats
    covered_s: Floats
    counted_s: Floats
    resets_s: Floats

    @classmethod
    def of(cls, samples: Samples) -> Self:
        time_s, steps_s = samples.time_s, np.diff(samples.time_s)
        integrated = _integrated_steps(time_s, samples["power_w"])
        counted, resets_s = _counted_steps(time_s, samples["energy_j"])
        if len(steps_s) and np.median(steps_s) < _DENSE_STEP_S:
            counted = _without_staleness(counted, integrated)
        steps_j = np.where(np.isnan(counted), integrated, counted)
        return cls(
            time_s=time_s,
            energy_j=_running(np.nan_to_num(steps_j)),
            covered_s=_running(steps_s * ~np.isnan(steps_j)),
            counted_s=_running(steps_s * ~np.isnan(counted)),
            resets_s=resets_s,
        )

    def mean_w(self, edges_s: Sequence[float] | Floats) -> list[float | None]:
        """Between each edge and the next."""
        joules, covered_s = self._between(self.energy_j, edges_s), self._between(self.covered_s, edges_s)
        enough = (covered_s > 0) & (covered_s >= MIN_COVERAGE * np.diff(edges_s))
        return [float(j / s) if ok else None for j, s, ok in zip(joules, covered_s, enough, strict=True)]

    def coverage(self, start_s: float, end_s: float) -> float:
        return float(self._between(self.covered_s, [start_s, end_s])[0]) / (end_s - start_s)

    def mostly_counted(self, start_s: float, end_s: float) -> bool:
        return float(self._between(self.counted_s, [start_s, end_s])[0]) > (end_s - start_s) / 2

    def _between(self, totals: Floats, edges_s: Sequence[float] | Floats) -> Floats:
        return np.diff(np.interp(edges_s, self.time_s, totals))


def _running(steps: Floats) -> Floats:
    return np.concatenate([[0.0], np.cumsum(steps)])


def _spread(time_s: Floats, known: NDArray[np.intp], watts: Floats) -> Floats:
    """Joules for each step between samples, from the watts between each of the `known` ones and the next."""
    steps_w = np.full(len(time_s) - 1, np.nan)
    if len(known) > 1:
        steps_w[known[0] : known[-1]] = np.repeat(watts, np.diff(known))
    steps_w *= np.diff(time_s)
    return steps_w


def _integrated_steps(time_s: Floats, power_w: Floats) -> Floats:
    """Trapezoids. Across a gap in the samples nothing is known."""
    known = np.flatnonzero(~np.isnan(power_w))
    gaps_s = np.diff(time_s[known])
    longest_s = max(2.0, 5 * float(np.median(gaps_s))) if len(gaps_s) else 0.0
    means_w = (power_w[known[1:]] + power_w[known[:-1]]) / 2
    return _spread(time_s, known, np.where(gaps_s <= longest_s, means_w, np.nan))


def _counted_steps(time_s: Floats, counter_j: Floats) -> tuple[Floats, Floats]:
    """Differences of the counter, and when it was reset. A reading has a known age only when it has moved."""
    read = np.flatnonzero(~np.isnan(counter_j))
    moves_j = np.diff(counter_j[read])
    moved = read[1:][moves_j != 0]
    watts = np.diff(counter_j[moved]) / np.maximum(np.diff(time_s[moved]), 1e-9)
    plausible = (watts > 0) & (watts < _MAX_PLAUSIBLE_W)
    return _spread(time_s, moved, np.where(plausible, watts, np.nan)), time_s[read[1:][moves_j < 0]]


def _without_staleness(counted: Floats, integrated: Floats) -> Floats:
    """Even out the counter's age, which is up to 100 ms at each reading and 1% of a 10 s window.

    The counter's lead over the integrated samples changes slowly but for that age, so it is averaged over
    the neighbouring samples. The counter still sets the total.
    """
    lead_j = _running(np.nan_to_num(counted - integrated))
    places = np.arange(len(lead_j))
    low = np.maximum(places - _SMOOTHED_SAMPLES, 0)
    high = np.minimum(places + _SMOOTHED_SAMPLES + 1, len(lead_j))
    sums = _running(lead_j)
    evened = integrated + np.diff((sums[high] - sums[low]) / (high - low))
    return np.where(np.isnan(counted - integrated), counted, evened)
