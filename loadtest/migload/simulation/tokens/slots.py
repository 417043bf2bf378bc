"""The slots of llama.cpp, where each has a cache of its own.

Only neighbours are computed together, so a step reads the weights once for each run of busy slots.
"""

from typing import Any

import numpy as np

from migload.simulation.compiled import compiled_in_place
from migload.simulation.tokens.state import NONE, Table

# The default of --slot-prompt-similarity.
_SIMILAR = 0.1


@compiled_in_place
def take_slot(server: Any, requests: Table, at: int, shared: int, found: int) -> None:
    """The first that is most like its prompt, or else the one that has been idle for longest.

    The prompt has `shared` tokens in common with others of its prefix, and `found` with its last turn.
    """
    request, best, most = requests[at], NONE, 0
    for slot in range(server.slots):
        if server.freed[slot] < np.inf:
            alike = 0
            if server.holders[slot] != NONE:
                last = requests[server.holders[slot]]
                alike = found if last.node == request.node else shared * (last.prefix == request.prefix)
                alike *= alike > _SIMILAR * request.prompt
            if best == NONE or alike > most or (not most and server.freed[slot] <= server.freed[best]):
                best, most = slot, alike
    request.slot, server.holders[best] = best, at
    mark_slot(server, best, np.inf)


@compiled_in_place
def mark_slot(server: Any, slot: int, freed: float) -> None:
    """A busy slot is freed at an infinite time."""
    server.freed[slot] = freed
    runs = 1 - (slot > 0 and server.freed[slot - 1] == np.inf)
    runs -= slot + 1 < server.slots and server.freed[slot + 1] == np.inf
    server.passes += runs if freed == np.inf else -runs
