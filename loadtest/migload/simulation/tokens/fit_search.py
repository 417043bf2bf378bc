"""The step times at which a replay comes nearest to what was seen.

A small change can move a request to another step or preempt another request, so the loss has cliffs. Slopes
are therefore taken over wide differences first, and then over narrower ones (Kelley's implicit filtering).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import least_squares, minimize_scalar

from migload.common.arrays import Floats
from migload.profiles.requests import open_at
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.fit_replay import Replay

# The unknowns are those of `StepTimes` and a hidden prefix, each scaled so that 1 would explain all the time.
# Each has its first guess, and how far from that it may well lie.
_GUESSES = {
    "step_ms": (0.8, 3.0),
    "prefill_ms": (0.7, 3.0),
    "free_tokens": (0.7, 0.5),
    "prefill_step_ms": (0.0, 0.5),
    "decode_ms": (0.0, 0.5),
    "context_ms": (0.1, 0.5),
    "attention_ms": (0.05, 0.2),
    "transit_ms": (0.0, 0.5),
    "transit_token_ms": (0.0, 0.1),
    "prefix": (0.0, 1.0),
}
_FIRST, _SPREAD = np.array(list(_GUESSES.values())).T
_NAMES = np.array(list(_GUESSES))
_STARTS: tuple[dict[str, float], ...] = (
    {},
    {"step_ms": 0.5, "context_ms": 0.5, "prefix": 0.3},
    {"step_ms": 0.5, "decode_ms": 0.4, "prefill_ms": 0.4, "free_tokens": 0.1, "prefix": 0.7},
)
_ROUGH, _FINE = (0.1, 0.04), (0.06, 0.02, 0.007)
_TRIES = 8
# Errors beyond this share count less and less, as those of a stall or of a server that was cold.
_USUAL_ERROR = 0.03
# Requests that share steps share their errors, so a run tells about as much as this many lone readings.
_READINGS = 30
_SHORTEST_S = 1e-6
_LONGEST_S = 1e6


@dataclass(frozen=True, eq=False)
class Search:
    replay: Replay
    limits: EngineLimits
    shared_prefix: int | None = 0
    """None if it is one of the unknowns."""
    point: Floats = field(default_factory=_FIRST.copy)

    @property
    def times(self) -> StepTimes:
        return self._engine(self.point)[0]

    @property
    def prefix(self) -> int:
        return self._engine(self.point)[1]

    @cached_property
    def loss(self) -> float:
        return float(np.mean(np.log1p((self._errors(*self._engine(self.point)) / _USUAL_ERROR) ** 2)))

    @cached_property
    def cost(self) -> float:
        """The loss, with the guesses as a prior."""
        return float(np.sum(self._residuals(self.point) ** 2))

    def descended(self, widths: tuple[float, ...] = _FINE) -> Self:
        point, free = self.point.copy(), self._units > 0
        # Tokens are free only while the weights are read, and a prefix is part of a prompt.
        most = np.where(np.isin(_NAMES, ("free_tokens", "prefix")), 1, np.inf)[free]

        def residuals(values: Floats) -> Floats:
            point[free] = values
            return self._residuals(point)

        for width in widths:
            found = least_squares(
                residuals,
                point[free].clip(width / 10, most - width / 10),
                lambda values, width=width: _slopes(residuals, values, width),
                bounds=(0, most),
                max_nfev=_TRIES,
                ftol=1e-3,
                xtol=width / 30,
            )
            point[free] = found.x
        return replace(self, point=point)

    def on(self, replay: Replay) -> Self:
        """The same engine, held against other requests."""
        other = replace(self, replay=replay, shared_prefix=self.prefix)
        return replace(
            other, point=self.point * self._units / np.where(other._units > 0, other._units, np.inf)
        )

    def slowness(self, times: StepTimes) -> float:
        """The factor on all of these times that fits best."""

        def loss(log_factor: float) -> float:
            return float(np.abs(self._errors(times.slowed(np.exp(log_factor)), self.prefix)).mean())

        return float(np.exp(minimize_scalar(loss, bounds=(-3, 3), options={"xatol": 1e-3}).x))

    def doubts(self, figures: Callable[[StepTimes], Floats]) -> Floats:
        """The standard deviation that the fit leaves in the logarithm of each of these figures."""
        point, free = self.point.copy(), self._units > 0

        def slopes(function: Callable[[Floats], Floats]) -> Floats:
            def of_free(values: Floats) -> Floats:
                point[free] = values
                return function(point)

            return _slopes(of_free, self.point[free], _ROUGH[1])

        known = slopes(self._residuals)
        moved = slopes(lambda point: np.log(figures(self._engine(point)[0])))
        return np.sqrt(np.einsum("fi,ij,fj->f", moved, np.linalg.inv(known.T @ known), moved))

    def _residuals(self, point: Floats) -> Floats:
        """Their squares add up to Cauchy's loss, with the guesses as a prior."""
        errors = self._errors(*self._engine(point)) / _USUAL_ERROR
        damped = np.sign(errors) * np.sqrt(np.log1p(errors**2) * _READINGS / len(errors))
        return np.append(damped, ((point - _FIRST) / _SPREAD)[self._units > 0])

    def _errors(self, times: StepTimes, prefix: int) -> Floats:
        """In logarithms: of each request, and of each rank within a run, which is far less noisy."""
        played, errors = self.replay.times_s(self.limits, times, prefix), []
        for metric, (rows, apart, seen, ranked) in self._seen.items():
            own = np.log(np.fmin(played[metric][rows], _LONGEST_S).clip(_SHORTEST_S)) + apart
            errors += [own - seen, np.sort(own) - ranked]
        return np.concatenate(errors)

    @cached_property
    def _seen(self) -> dict[str, tuple[Floats, ...]]:
        found = {}
        for metric, times_s in self.replay.seen.times_s().items():
            rows = np.flatnonzero(times_s > 0)
            apart = self.replay.runs[rows] * np.log(_LONGEST_S / _SHORTEST_S)
            seen = np.log(times_s[rows]) + apart
            found[metric] = rows, apart, seen, np.sort(seen)
        return found

    def _engine(self, point: Floats) -> tuple[StepTimes, int]:
        values = dict(zip(_GUESSES, (point * self._units).tolist(), strict=True))
        values["free_tokens"] *= values["step_ms"] / max(values["prefill_ms"], 1e-9)
        prefix = round(values.pop("prefix"))
        return StepTimes(**values), prefix if self.shared_prefix is None else self.shared_prefix

    @cached_property
    def _units(self) -> Floats:
        """0 for what is not an unknown here."""
        seen = self.replay.seen.take(self.replay.seen.timed)
        first_s, tpot_s = np.fmin(seen.first_s, seen.done_s), seen.times_s()["tpot"]
        first_ms = 1000 * (first_s - seen.at_s)
        new = np.maximum(seen.prompt_tokens - np.maximum(seen.cached_tokens, 0), 1)
        soonest_ms, token_ms = np.quantile(first_ms, 0.02), np.quantile(first_ms / new, 0.05)
        streams = (tpot_s > 0).any()
        step_ms = 1000 * np.quantile(tpot_s[tpot_s > 0], 0.1) if streams else soonest_ms / 2
        batch = np.quantile(open_at(first_s, first_s, seen.done_s), 0.95) + 1
        context = batch * np.mean(seen.prompt_tokens + seen.output_tokens / 2)
        longest = np.quantile(seen.prompt_tokens, 0.95)
        units = {
            "step_ms": step_ms,
            "prefill_ms": token_ms,
            "free_tokens": 1,
            "prefill_step_ms": streams * step_ms,
            "decode_ms": streams * step_ms / batch,
            "context_ms": streams * step_ms / context,
            "attention_ms": 2 * token_ms / longest,
            "transit_ms": min(soonest_ms, step_ms),
            "transit_token_ms": token_ms,
            "prefix": (self.shared_prefix is None) * np.quantile(seen.prompt_tokens, 0.05),
        }
        return np.array([units[name] for name in _GUESSES])


def best_of(replay: Replay, engines: Sequence[EngineLimits], shared_prefix: int | None) -> Search:
    """A rough search from each of a few starts, and then a fine one from the best two."""
    starts = [
        np.array([changes.get(name, first) for name, (first, _) in _GUESSES.items()]) for changes in _STARTS
    ]
    rough = [Search(replay, e, shared_prefix, start).descended(_ROUGH) for e in engines for start in starts]
    fine = [search.descended() for search in sorted(rough, key=lambda search: search.cost)[:2]]
    return cheapest(*fine)


def cheapest(*searches: Search) -> Search:
    return min(searches, key=lambda search: search.cost)


def _slopes(function: Callable[[Floats], Floats], values: Floats, width: float) -> Floats:
    columns = []
    for step in width * np.eye(len(values)):
        above, below = values + step, np.maximum(values - step, 0)
        columns.append((function(above) - function(below)) / (above - below).sum())
    return np.array(columns).T
