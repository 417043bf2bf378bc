"""The order in which layouts get the machine, so that a drift in its speed falls on them alike. Pure."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

# A turn lasts at least this many times as long as the change of layout before it.
TURN_IN_CHANGES = 3
# A search has about ten trials, and none is cut in two.
_MOST_PASSES = 6


def there_and_back(entries: Sequence[T], waits: Callable[[T], bool]) -> Iterator[tuple[T, int]]:
    """A B C, C B A and so on, while any `waits`. With each comes the number of the pass that it ends."""
    passes, staying = 0, None
    while entries := [entry for entry in entries if waits(entry)]:
        passes += 1
        for entry in entries[:-1]:
            if entry is not staying:
                yield entry, passes
        # The last is the first on the way back, and so takes two turns with no change between them.
        staying = entries[-1]
        yield staying, passes + 1 if len(entries) > 1 else _MOST_PASSES
        entries = entries[::-1]


def share_after(passes: int, budget_s: float, change_s: float, *, mirrored: bool = False) -> float:
    """How much of its time a search has had after so many passes, if a change of layout takes `change_s`.

    `mirrored` says that another repeat runs backwards, which does all that two passes would.
    """
    afforded = budget_s / max(TURN_IN_CHANGES * change_s, budget_s / _MOST_PASSES)
    # Only a way back undoes the head start of the way there.
    most = round(afforded, 9) // 2 * 2
    return passes / most if most > (2 if mirrored else 0) else 1
