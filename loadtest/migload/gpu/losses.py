"""The worst that the loss of one GPU or node does to a model."""

from collections import defaultdict
from collections.abc import Hashable, Iterable


def worst_loss(slices: Iterable[tuple[Hashable, float]]) -> tuple[Hashable, float]:
    """From what each slice would be lost with and its capacity: the loss that takes most, and how much."""
    held = defaultdict[Hashable, float](float)
    for unit, capacity in slices:
        held[unit] += capacity
    return max(held.items(), key=lambda pair: pair[1], default=(None, 0.0))
