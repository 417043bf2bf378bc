"""The step times at which a replay comes nearest to what was seen.

A small change can move a request to another step or preempt another request, so the loss has cliffs. Slopes
are therefore taken over wide differences first, and then over narrower ones (Kelley's implicit filtering).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from migload.common.arrays import Floats
from migload.profiles.requests import open_at, token_times_s
from migload.simulation.tokens.engine import EngineLimits, StepTimes
from migload.simulation.tokens.fit_replay import ObservedLoad

# The unknowns are those of `StepTimes` and a hidden prefix, each scaled so that 1 would explain all the time.
# Each has its first guess, and how far from that it may well lie.
_GUESSES = {
    "step_ms": (0.8, 3.0),
    "prefill_ms": (0.7, 3.0),
    "free_tokens": (0.7, 2.0),
    "decode_discount": (0.0, 1.0),
    "prefill_step_ms": (0.0, 0.5),
    "decode_ms": (0.0, 0.5),
    "context_ms": (0.1, 0.5),
    "attention_ms": (0.05, 0.2),
    "transit_ms": (0.0, 0.5),
    "transit_token_ms": (0.0, 0.2),
    "prefix": (0.0, 3.0),
}
_FIRST, _SPREAD = np.array(list(_GUESSES.values())).T
_NAMES = np.array(list(_GUESSES))
# A step takes some time, tokens are free only while the weights are read, and a prefix is part of a prompt.
_LEAST = np.where(np.isin(_NAMES, ("step_ms", "prefill_ms")), 1e-3, 0)
_MOST = np.where(np.isin(_NAMES, ("free_tokens", "decode_discount", "prefix")), 1, np.inf)
_STARTS: tuple[dict[str, float], ...] = (
    {},
    {"step_ms": 0.5, "context_ms": 0.5, "prefix": 0.3},
    {"step_ms": 0.5, "decode_ms": 0.4, "prefill_ms": 0.4, "free_tokens": 0.1, "prefix": 0.7},
    {"step_ms": 0.15, "prefill_ms": 0.9, "free_tokens": 0.3, "prefix": 0.9},
    {"step_ms": 0.7, "prefill_step_ms": 0.6, "free_tokens": 1.0, "context_ms": 0.3, "prefix": 0.5},
    {"free_tokens": 0.0, "decode_discount": 1.0, "decode_ms": 0.1, "attention_ms": 0.0},
)
_ROUGH, _FINE = (0.1, 0.04), (0.06, 0.02, 0.007)
_RIVAL_STEP = 0.25
# Costs within this share of each other differ only by which step some requests happened to join.
_ROUGHNESS = 0.15
_LEAST_NEW = 0.02
_MOVES = 6
_LEAST_GAIN = 0.01
_CLOUDS, _CLOUD_POINTS = 6, 64
# In standard deviations of the fit, and at most in the scale of the unknowns.
_CLOUD_WIDTH, _WIDEST_CLOUD = 1.5, 0.15
# The damping of each step that is tried, and its multiple.
_STEPS = ((0, 2), (0, 1), (100, 1), (3000, 1))
# Waiting must not pass for time outside the server.
_SLOW_NETWORK_MS, _SLOW_TOKENIZER_MS = 50, 0.05
# Errors beyond this share count less and less, as those of a stall or of a server that was cold.
_USUAL_ERROR = 0.03
_LEAST_ERROR = 0.003
# In median errors: the width at which Cauchy's loss is 95% as efficient as least squares on normal noise.
_CAUCHY_WIDTH = 3.5
# Requests that share steps share their errors, so a run tells about as much as this many lone readings.
_READINGS = 100


@dataclass(frozen=True, eq=False)
class Search:
    replay: ObservedLoad
    limits: EngineLimits
    shared_prefix: int | None = 0
    """None if it is one of the unknowns."""
    point: Floats = field(default_factory=_FIRST.copy)
    usual_error: Floats | float = _USUAL_ERROR
    curvature: Floats = field(default_factory=lambda: np.empty(0))
    """Of the cost, once it is settled."""

    @property
    def times(self) -> StepTimes:
        return self._engine(self.point)[0]

    @property
    def prefix(self) -> int:
        return self._engine(self.point)[1]

    @cached_property
    def loss(self) -> float:
        """Cauchy's, on average."""
        return float(np.log1p(self._errors**2).mean())

    @property
    def cost(self) -> float:
        """With the guesses as a prior."""
        return _READINGS * self.loss + float(np.sum(((self.point - _FIRST) / _SPREAD)[self._free] ** 2))

    def descended(self, widths: tuple[float, ...] = _FINE) -> Self:
        search = self
        for width in widths:
            for _ in range(_MOVES):
                before, search = search, min(search, *search._moves(width), key=lambda other: other.cost)
                if search.cost > (1 - _LEAST_GAIN) * before.cost:
                    break
        return search

    def settled(self) -> Self:
        """On from where a cliff stopped the descent, with each kind of error held against its own noise."""
        kinds = self.replay.errors(self.limits, self.times, self.prefix)
        noise = np.concatenate([np.full(len(errors), np.median(np.abs(errors))) for errors in kinds])
        search = replace(self, usual_error=np.maximum(_CAUCHY_WIDTH * noise, _LEAST_ERROR))
        curvature, _ = search._quadratic(_FINE[0])
        for seed in range(_CLOUDS):
            curvature, slope = search._smoothed(curvature, seed)
            search = search._moved(curvature, slope)
        return replace(search, curvature=curvature).descended()

    def on(self, replay: ObservedLoad) -> Self:
        """The same engine, held against other requests."""
        other = replace(self, replay=replay, shared_prefix=self.prefix)
        return replace(other, point=self.point * self._units / np.maximum(other._units, 1e-300))

    def slowness(self, times: StepTimes) -> float:
        """The factor on all of these times that fits best."""
        from scipy.optimize import minimize_scalar

        def loss(log_factor: float) -> float:
            return float(np.abs(self._errors_at(times.slowed(np.exp(log_factor)), self.prefix)).mean())

        return float(np.exp(minimize_scalar(loss, bounds=(-3, 3), options={"xatol": 1e-3}).x))

    def doubts(self, figures: Callable[[StepTimes], Floats]) -> Floats:
        """The standard deviation that the fit leaves in the logarithm of each of these figures."""
        slopes, _ = self._slopes(lambda times, _: np.log(figures(times)), _FINE[0])
        doubts = np.sqrt(np.einsum("if,ij,jf->f", slopes, np.linalg.inv(self.curvature), slopes))
        for rival in (replace(self, point=point).descended() for point in self._rivals()):
            apart = np.abs(np.log(figures(rival.times) / figures(self.times)))
            doubts = np.maximum(doubts, apart / np.sqrt(max(1, rival.cost - (1 + _ROUGHNESS) * self.cost)))
        return np.asarray(doubts)

    def _rivals(self) -> Iterator[Floats]:
        """Far points that may fit as well, which no slope shows."""
        # If few steps were within the free tokens: a far shorter step, with fewer of them.
        yield self.point * np.where(_NAMES == "step_ms", _RIVAL_STEP, 1)
        # If contexts were all alike: the cost of each request as that of its context, and the reverse.
        both = np.isin(_NAMES, ("decode_ms", "context_ms"))
        for name in _NAMES[both & self._free]:
            yield np.where(both, (name == _NAMES) * self.point[both].sum(), self.point)

    def _moves(self, width: float) -> Iterator[Self]:
        """Levenberg and Marquardt's steps, from long to short, and beyond the longest."""
        curvature, slope = self._quadratic(width)
        for damping, stride in _STEPS:
            yield self._moved(curvature + damping * np.eye(len(slope)), slope, stride)

    def _moved(self, curvature: Floats, slope: Floats, stride: float = 1) -> Self:
        from scipy.optimize import lsq_linear

        root, free, point = np.linalg.cholesky(curvature).T, self._free, self.point.copy()
        bounds = (-point[free], (_MOST - point)[free])
        point[free] += stride * lsq_linear(root, -np.linalg.solve(root.T, slope), bounds, "bvls").x
        return replace(self, point=point.clip(_LEAST, _MOST))

    def _quadratic(self, width: float) -> tuple[Floats, Floats]:
        slopes, middles = self._slopes(self._errors_at, width)
        return self._weighed(slopes, self._errors, np.mean((middles - self._errors) ** 2, axis=0))

    def _smoothed(self, curvature: Floats, seed: int) -> tuple[Floats, Floats]:
        """The same, from planes through a cloud of points that is widest where the data says least.

        Along one unknown at a time, the cliffs pass for knowledge of terms that only rise and fall together.
        """
        free, points = self._free, np.tile(self.point, (_CLOUD_POINTS, 1))
        spread = np.linalg.inv(curvature / _CLOUD_WIDTH**2 + np.eye(len(curvature)) / _WIDEST_CLOUD**2)
        draws = np.random.default_rng(seed).normal(size=(_CLOUD_POINTS, len(spread)))
        points[:, free] += draws @ np.linalg.cholesky(spread).T
        points = points.clip(_LEAST, _MOST)
        errors = np.array([self._errors_at(*self._engine(point)) for point in points])
        offsets = np.column_stack([np.ones(_CLOUD_POINTS), (points - self.point)[:, free]])
        planes = np.einsum("ip,pe->ie", np.linalg.pinv(offsets), errors)
        jumps = np.mean((errors - np.einsum("pi,ie->pe", offsets, planes)) ** 2, axis=0)
        return self._weighed(planes[1:], planes[0], jumps)

    def _weighed(self, slopes: Floats, errors: Floats, jumps: Floats) -> tuple[Floats, Floats]:
        """The cost's curvature and slope, both halved. An error that jumps about has little say in them."""
        weighted = slopes * (_READINGS / len(jumps) / (1 + errors**2 + jumps))
        prior, off = _SPREAD[self._free] ** -2, (self.point - _FIRST)[self._free]
        # On sums this small, the threads of BLAS cost more than they gain, and einsum starts none.
        curvature = np.einsum("ie,je->ij", weighted, slopes) + np.diag(prior)
        return curvature, np.einsum("ie,e->i", weighted, errors) + prior * off

    def _slopes(self, function: Callable[[StepTimes, int], Floats], width: float) -> tuple[Floats, Floats]:
        """For each unknown: the slopes over a difference, and the values here on those straight lines."""
        slopes, middles = [], []
        for at in np.flatnonzero(self._free):
            above, below = self.point.copy(), self.point.copy()
            above[at], below[at] = above[at] + width, max(below[at] - width, _LEAST[at])
            high, low = function(*self._engine(above)), function(*self._engine(below))
            slopes.append((high - low) / (above[at] - below[at]))
            middles.append(high - slopes[-1] * width)
        return np.array(slopes), np.array(middles)

    @cached_property
    def _errors(self) -> Floats:
        return self._errors_at(*self._engine(self.point))

    def _errors_at(self, times: StepTimes, prefix: int) -> Floats:
        return np.concatenate(self.replay.errors(self.limits, times, prefix)) / self.usual_error

    def _engine(self, point: Floats) -> tuple[StepTimes, int]:
        values = dict(zip(_GUESSES, (point * self._units).tolist(), strict=True))
        found = round(values.pop("prefix"))
        prefix = found if self.shared_prefix is None else self.shared_prefix
        # A longer prefix leaves fewer tokens to take the same time.
        values["prefill_ms"] /= max(_LEAST_NEW, 1 - prefix / self.replay.usual_prompt)
        values["free_tokens"] *= values["step_ms"] / values["prefill_ms"]
        return StepTimes(**values), prefix

    @cached_property
    def _free(self) -> NDArray[np.bool_]:
        return np.asarray((self._units > 0) & ((_NAMES != "prefix") | (self.shared_prefix is None)))

    @property
    def _units(self) -> Floats:
        return _units(self.replay)


@lru_cache(maxsize=2)
def _units(replay: ObservedLoad) -> Floats:
    """0 for a term that these requests do not have."""
    seen = replay.seen.take(replay.seen.timed)
    first_s = np.fmin(seen.first_s, seen.done_s)
    tpot_s = token_times_s(seen.at_s, first_s, seen.done_s, seen.output_tokens)["tpot"]
    first_ms = 1000 * (first_s - seen.at_s)
    new = np.maximum(seen.prompt_tokens - np.maximum(seen.cached_tokens, 0), 1)
    soonest_ms, token_ms = np.quantile(first_ms, 0.02), np.quantile(first_ms / new, 0.05)
    streams = (tpot_s > 0).any()
    step_ms, full_ms = 1000 * np.quantile(tpot_s[tpot_s > 0], (0.1, 0.9)) if streams else (soonest_ms / 2, 0)
    batch = np.quantile(open_at(first_s, first_s, seen.done_s), 0.95) + 1
    context = batch * np.mean(seen.prompt_tokens + seen.output_tokens / 2)
    units = {
        "step_ms": step_ms,
        "prefill_ms": token_ms,
        "free_tokens": 1,
        "decode_discount": streams,
        "prefill_step_ms": streams * step_ms,
        "decode_ms": full_ms / batch,
        "context_ms": full_ms / context,
        "attention_ms": 2 * token_ms / np.quantile(seen.prompt_tokens / seen.texts, 0.95),
        "transit_ms": min(soonest_ms, _SLOW_NETWORK_MS),
        "transit_token_ms": min(token_ms, _SLOW_TOKENIZER_MS),
        "prefix": np.quantile(seen.prompt_tokens, 0.05),
    }
    return np.array([units[name] for name in _GUESSES])


def best_of(replay: ObservedLoad, engines: Sequence[EngineLimits], shared_prefix: int | None) -> Search:
    """A rough search from each of a few starts, and then a fine one from the best two."""
    starts = [
        np.array([changes.get(name, first) for name, (first, _) in _GUESSES.items()]) for changes in _STARTS
    ]
    rough = [Search(replay, e, shared_prefix, start).descended(_ROUGH) for e in engines for start in starts]
    fine = [search.descended() for search in sorted(rough, key=lambda search: search.cost)[:2]]
    return cheapest(*fine)


def cheapest(*searches: Search) -> Search:
    return min(searches, key=lambda search: search.cost)
