"""Which chains a step takes, for live runs, simulations and their records alike.

Each chain has an id, which the seed and its place in the schedule give. A step's share goes by that id alone,
so no answer bears on it, and it is known even of a chain that failed on the way.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from migload.scenario.workload import Workload

_Mask = NDArray[np.bool_]
_64_BITS = 2**64 - 1


def first_chain_id(seed: int, first_step: str) -> int:
    """Of n workers, each numbers every nth chain from here. Ids are small enough for a float to hold."""
    return zlib.crc32(f"{seed} {first_step}".encode()) << 20


def picks(step: str, share: float, ids: Any) -> Any:
    """Whether a step's own share includes a chain, or each of an unsigned array. The hash is SplitMix64."""
    mixed = ((ids ^ zlib.crc32(step.encode()) << 32) * 0x9E3779B97F4A7C15) & _64_BITS
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = ((mixed ^ mixed >> shift) * factor) & _64_BITS
    return mixed >> 11 < round(share * 2**53)


def taken(steps: Sequence["Workload"], ids: NDArray[np.int64]) -> _Mask:
    """Which of these chains the last of `steps` takes, unless they fail before it."""
    return _passing(steps, len(ids), lambda step: picks(step.name, step.share, ids.astype(np.uint64)))


def reach(steps: Sequence["Workload"]) -> float:
    """The share of all chains that the last of `steps` takes, from every way in which the shares can fall."""
    shares = {step.name: step.share for step in steps if step.share < 1}
    ways = np.arange(2 ** len(shares))
    picked = {name: (ways >> bit & 1).astype(bool) for bit, name in enumerate(shares)}
    odds = reduce(np.multiply, (np.where(picked[n], p, 1 - p) for n, p in shares.items()), np.ones(len(ways)))
    return float(odds[_passing(steps, len(ways), lambda step: picked[step.name])].sum())


def _passing(steps: Sequence["Workload"], count: int, picked: Callable[["Workload"], _Mask]) -> _Mask:
    """A chain reaches a step if any of those that it comes after took it."""
    took = {steps[0].name: np.ones(count, bool)}
    for step in steps[1:]:
        reached = reduce(np.logical_or, (took[after] for after in step.after))
        took[step.name] = reached & picked(step) if step.share < 1 else reached
    return took[steps[-1].name]
