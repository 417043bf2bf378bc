"""Made-up tensors for the inputs that the user gave no data for."""

import re
from statistics import NormalDist

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import BadInput
from migload.load.inputs.model_info import TensorInfo
from migload.load.inputs.tensors import Tensor, converted, dtype_of
from migload.scenario.workload import InputSpec, Length, Think

USUAL_POOL = 256
"""How many distinct requests a workload has, unless they are large or it says otherwise."""

_INTEGERS = (0, 100)


def implied_value(info: TensorInfo) -> int | None:
    """Random masks would hide tokens, and random segment ids would overrun their table of two."""
    if info.datatype == "BYTES":
        return None
    if "mask" in info.name.lower():
        return 1
    return 0 if re.search("token_?type|segment", info.name.lower()) else None


def generate(info: TensorInfo, spec: InputSpec, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    try:
        if (value := _value(info, spec)) is not None:
            return np.broadcast_to(converted(value, info.datatype), shape)
        low, high = _range(info, spec)
        if dtype_of(info.datatype).kind == "f":
            return converted(low + (high - low) * rng.random(shape, np.float32), info.datatype)
        low, high = (int(end) for end in converted((low, high), "INT64"))
        # As text these are numerals, which suit both models that parse strings and those that do not.
        return converted(rng.integers(low, high, shape), info.datatype)
    except (ValueError, OverflowError) as error:
        raise BadInput(f"Input '{info.name}': {error}. Change its 'range' or 'value'.") from None


def describe_values(info: TensorInfo, spec: InputSpec) -> str:
    if (value := _value(info, spec)) is not None:
        return f"always {repr(value)[:60]}"
    low, high = _range(info, spec)
    return f"random {'numerals' if info.datatype == 'BYTES' else 'values'} in [{low:g}, {high:g})"


def _value(info: TensorInfo, spec: InputSpec) -> object:
    return spec.value if spec.value is not None or spec.range else implied_value(info)


def _range(info: TensorInfo, spec: InputSpec) -> tuple[float, ...]:
    kind = dtype_of(info.datatype).kind
    usual = (0, 1) if kind == "f" else info.usual_range or ((0, 2) if kind == "b" else _INTEGERS)
    return spec.range or usual


def draw_lengths(length: Length, count: int, rng: np.random.Generator) -> list[int]:
    if length.uniform:
        least, most = length.uniform
        drawn = least + np.floor(_shares(count, rng) * (most - least + 1))
    else:
        drawn = np.maximum(np.rint(_quantiles(length, _shares(count, rng))), 1)
    lengths: list[int] = drawn.astype(int).tolist()
    return lengths


def draw_times(think: Think, count: int, rng: np.random.Generator) -> Floats:
    shares = _shares(count, rng)
    times_s: Floats = np.interp(shares, (0, 1), think.uniform) if think.uniform else _quantiles(think, shares)
    return times_s


def _shares(count: int, rng: np.random.Generator) -> Floats:
    """Evenly spaced quantiles in random order, so that a small pool still has the whole distribution."""
    return rng.permutation((np.arange(count) + 0.5) / count)


def _quantiles(given: Length | Think, shares: Floats) -> Floats:
    if spread := given.lognormal:
        deviations = np.vectorize(NormalDist().inv_cdf, otypes=[float])(shares)
        drawn: Floats = np.minimum(spread.median * np.exp(spread.sigma * deviations), spread.max)
        return drawn
    chosen: Floats = np.array(given.choice, float)[(shares * len(given.choice)).astype(int)]
    return chosen
