"""`--tune`: a local search over which model sits on which slice, and how each slice batches. Pure."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from migload.gpu.notation import slice_size
from migload.scenario.layout import Layout, SliceSpec

_BATCH_LIMITS = (1, 4, 8, 16, 32, 64)
_INSTANCES = (1, 2, 3)
# As shares of the tightest latency bound.
_QUEUE_DELAYS = (0.0, 0.05, 0.2)
_PLACEMENTS = 4
_WHOLE_GPU_SIZE = 7


@dataclass(frozen=True)
class Score:
    scale: float
    """The multiple of the traffic that the layout takes."""
    model: str | None
    """The one that misses its SLO first."""


Judge = Callable[[Layout, Score], Score | None]
"""A candidate's score if it clearly beats the given one, and else None."""


@dataclass
class Tuner:
    layout: Layout
    score: Score
    judge: Judge
    most_candidates: int
    uses: Callable[[SliceSpec, str], bool] = lambda spec, knob: True
    """Whether a setting has any effect on a slice."""

    def __post_init__(self) -> None:
        self.layout = _with_slices(self.layout, _slices(self.layout))
        self._tried = [self.layout]

    def tune(self, demand: Mapping[str, float], bound_s: float) -> Layout:
        """`demand` is a guess at each model's share of the work, and `bound_s` the tightest bound."""
        self._place(dict(demand))
        knobs: dict[str, Sequence[float]] = {
            "max_batch": _BATCH_LIMITS,
            "instances": _INSTANCES,
            "queue_delay": [round(share * bound_s, 6) for share in _QUEUE_DELAYS],
        }
        for knob, values in knobs.items():
            self._climb(knob, values, lambda spec: True)
        # Only the slices of the model that misses first can raise the capacity, one size at a time.
        done: set[tuple[str, tuple[str, ...] | None]] = set()
        while kinds := [kind for kind in self._limiting_kinds() if kind not in done]:
            done.add(kinds[0])
            for knob, values in knobs.items():
                self._climb(knob, values, lambda spec: (spec.slice, spec.models) == kinds[0])
        return compact(self.layout)

    def _try(self, candidate: Layout) -> bool:
        if candidate in self._tried or len(self._tried) > self.most_candidates:
            return False
        self._tried.append(candidate)
        if better := self.judge(candidate, self.score):
            self.layout, self.score = candidate, better
        return better is not None

    def _place(self, demand: dict[str, float]) -> None:
        """Try every model everywhere, then slices of their own, favouring the model that misses first."""
        specs = _slices(self.layout)
        if len(demand) < 2 or len(specs) < 2 or any(spec.workloads for spec in specs):
            return
        self._try(_assigned(self.layout, [None] * len(specs)))
        sizes = [slice_size(spec.slice) or _WHOLE_GPU_SIZE for spec in specs]
        for _ in range(_PLACEMENTS):
            fresh = (
                p
                for p in _leaning(sizes, demand, self.score.model)
                if _assigned(self.layout, p) not in self._tried
            )
            if placement := next(fresh, None):
                self._try(_assigned(self.layout, placement))

    def _climb(self, knob: str, values: Sequence[float], chosen: Callable[[SliceSpec], bool]) -> None:
        """Try the values in turn, and stop at two in a row that lose after one has won."""
        losses = None
        for value in values:
            specs = [
                spec.model_copy(update={knob: value}) if chosen(spec) and self.uses(spec, knob) else spec
                for spec in _slices(self.layout)
            ]
            if self._try(_with_slices(self.layout, specs)):
                losses = 0
            elif losses is not None and (losses := losses + 1) == 2:
                return

    def _limiting_kinds(self) -> list[tuple[str, tuple[str, ...] | None]]:
        kinds = dict.fromkeys((spec.slice, spec.models) for spec in _slices(self.layout))
        return [kind for kind in kinds if kind[1] is None or self.score.model in kind[1]]


def dedicate(sizes: Sequence[int], demand: Mapping[str, float]) -> list[tuple[str, ...]]:
    """The models of each slice: as few as can be, with each model's room close to its demand."""
    models = sorted(demand, key=lambda model: -demand[model])
    held: list[list[str]] = [[] for _ in sizes]
    if len(models) > len(sizes):
        for model in models:
            loads = [
                sum(demand[m] for m in (model, *on)) / size for on, size in zip(held, sizes, strict=True)
            ]
            held[min(range(len(sizes)), key=lambda at: (bool(held[at]), loads[at]))].append(model)
        return [tuple(on) for on in held]
    room = dict.fromkeys(models, 0)
    largest_first = sorted(range(len(sizes)), key=lambda at: -sizes[at])
    for given, at in enumerate(largest_first):
        homeless = [model for model in models if not room[model]]
        choices = homeless if len(homeless) == len(sizes) - given else models
        model = max(choices, key=lambda m: demand[m] / sum(demand.values()) - room[m] / sum(sizes))
        held[at].append(model)
        room[model] += sizes[at]
    # Slices of one size are alike, so each model's go side by side.
    for size in set(sizes):
        places = [at for at in range(len(sizes)) if sizes[at] == size]
        for at, on in zip(places, sorted(held[at] for at in places), strict=True):
            held[at] = on
    return [tuple(on) for on in held]


def compact(layout: Layout) -> Layout:
    """The same layout, with like slices in one entry again."""

    def joined(specs: Sequence[SliceSpec]) -> Iterator[SliceSpec]:
        for spec, same in groupby(specs, lambda spec: spec.model_copy(update={"count": 1})):
            yield spec.model_copy(update={"count": sum(s.count for s in same)})

    return layout.with_slices(joined)


def _leaning(
    sizes: Sequence[int], demand: Mapping[str, float], limiting: str | None
) -> Iterator[list[tuple[str, ...]]]:
    """Placements that give the limiting model ever more room, and then each of the others."""
    for favoured in sorted(demand, key=lambda model: model != limiting):
        for step in range(12):
            yield dedicate(
                sizes, {m: share * 1.4**step if m == favoured else share for m, share in demand.items()}
            )


def _assigned(layout: Layout, models: Sequence[tuple[str, ...] | None]) -> Layout:
    pairs = zip(_slices(layout), models, strict=True)
    specs = [spec.model_copy(update={"models": held, "weight": None}) for spec, held in pairs]
    return _with_slices(layout, specs)


def _slices(layout: Layout) -> list[SliceSpec]:
    """One entry a slice, but for those that only train."""
    specs = (spec for spec in layout.specs if spec.models != ())
    return [spec.model_copy(update={"count": 1}) for spec in specs for _ in range(spec.count)]


def _with_slices(layout: Layout, specs: Sequence[SliceSpec]) -> Layout:
    new = iter(specs)
    return layout.with_slices(
        lambda olds: (s for old in olds for s in ([old] if old.models == () else islice(new, old.count)))
    )
