"""The course of a live power sweep: which settings, in what order, and when it has an answer."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from migload.gpu.limits import PowerRange
from migload.gpu.spec import PowerSetting
from migload.studies.power.choice import choose_settings
from migload.studies.power.document import GpuSetting, PowerTrial

_LIMITS, _LIMIT_STEP_W = 6, 25
_CLOCK_SHARES = (0.9, 0.8, 0.7, 0.55, 0.4)
_CONFIRMING_ROUNDS = 2


@dataclass(frozen=True)
class SweepStep:
    setting: GpuSetting
    default: bool
    phase: str
    round: int


def usual_settings(allowed: PowerRange) -> list[PowerSetting]:
    """From the GPU's present limit down, and closer together at the low end, which part load still meets."""
    limits_w: list[float] = []
    if allowed.limits_w and allowed.current_w:
        low, high = allowed.limits_w[0], allowed.current_w
        spaced = np.geomspace(high, max(low, 1), _LIMITS + 1)
        limits_w = [min(max(round(w / _LIMIT_STEP_W) * _LIMIT_STEP_W, low), high) for w in spaced]
    clocks = allowed.clocks_mhz
    clocks_mhz = [
        min(clocks, key=lambda mhz: abs(mhz - share * clocks[-1])) for share in _CLOCK_SHARES if clocks
    ]
    return [
        *(PowerSetting(limit_w=w) for w in limits_w),
        *(PowerSetting(clock_mhz=mhz) for mhz in clocks_mhz),
    ]


def sweep(
    measure: Callable[[SweepStep], PowerTrial],
    default: GpuSetting,
    others: Sequence[GpuSetting],
    rounds: int,
    max_slowdown: float,
) -> Iterator[PowerTrial]:
    """Run each setting in each round, and then the best beside the default until fresh runs bear one out."""
    trials: list[PowerTrial] = []

    def visit(settings: Sequence[GpuSetting], phase: str, number: int) -> Iterator[PowerTrial]:
        # Every other round runs backwards, so that a steady drift in temperature hits all settings alike.
        for setting in settings if number % 2 else settings[::-1]:
            trials.append(measure(SweepStep(setting, setting == default, phase, number)))
            yield trials[-1]

    order = [default, *random.Random(0).sample(others, len(others))]
    for number in range(1, rounds + 1):
        missed = {trial.setting for trial in trials if trial.verdict == "missed"} - {default}
        yield from visit([setting for setting in order if setting not in missed], "sweep", number)
    number = rounds
    while True:
        (outcome,) = choose_settings(trials, max_slowdown, price_per_kwh=0)
        if outcome.best is None or outcome.confirmed:
            return
        for _ in range(min(rounds, _CONFIRMING_ROUNDS)):
            number += 1
            yield from visit(list(dict.fromkeys([outcome.best, default])), "confirm", number)


def planned_runs(settings: int, rounds: int) -> int:
    """If no setting drops out, and the first winner holds."""
    return settings * rounds + 2 * min(rounds, _CONFIRMING_ROUNDS)
