"""The KV cache: a tree of prefixes, in which what no request uses stays until its room is needed.

As in vLLM, that which has been unused for longest goes first, from its end.
"""

from typing import Any

from migload.simulation.compiled import compiled_in_place
from migload.simulation.tokens.state import NONE, Table


@compiled_in_place
def unlink(rows: Table, at: int) -> None:
    rows[rows[at].older].newer = rows[at].newer
    rows[rows[at].newer].older = rows[at].older


@compiled_in_place
def append(rows: Table, ring: int, at: int) -> None:
    rows[at].older, rows[at].newer = rows[ring].older, ring
    rows[rows[ring].older].newer = at
    rows[ring].older = at


@compiled_in_place
def evict(server: Any, nodes: Table) -> None:
    """Catch up with what running requests have overwritten."""
    while server.idle and server.used + server.idle > server.room:
        at = nodes[server.free].newer
        lost = min(server.used + server.idle - server.room, nodes[at].have)
        nodes[at].have -= lost
        server.idle -= lost
        if not nodes[at].have:
            unlink(nodes, at)


@compiled_in_place
def look_up(nodes: Table, at: int, tokens: int) -> tuple[int, int]:
    """Of a request's first `tokens`: how many need no computing, and how many no other request holds."""
    found = needed = 0
    while at != NONE:
        node = nodes[at]
        size = max(0, tokens - node.start)
        found = found + size if node.have >= size else node.have
        needed += max(0, size - node.have) if node.users else size
        tokens, at = tokens - size, node.parent
    return found, needed


@compiled_in_place
def hold(server: Any, nodes: Table, at: int, tokens: int) -> None:
    while at != NONE:
        node = nodes[at]
        size = max(0, tokens - node.start)
        if node.have and not node.users:
            unlink(nodes, at)
            server.idle -= node.have
            node.have = 0
        server.used += max(0, size - node.have)
        node.have = max(size, node.have)
        node.users += 1
        tokens, at = tokens - size, node.parent


@compiled_in_place
def release(server: Any, nodes: Table, at: int, computed: int) -> None:
    """The first `computed` tokens stay."""
    while at != NONE:
        node = nodes[at]
        node.users -= 1
        if not node.users:
            server.used -= node.have
            node.have = max(0, min(node.have, computed - node.start))
            if node.have:
                server.idle += node.have
                append(nodes, server.free, at)
        at = node.parent
