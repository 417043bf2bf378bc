"""The IP addresses that an endpoint's name stands for. Each may be a replica, so connections take turns."""

import math
import socket
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from migload.load.address import Address

_TRIAL_TIMEOUT_S = 2.0
_PASSED_OVER_S = 1.0
_FIRST = 24
# Beyond the first connections, another is used once each has this many requests in flight.
BUSY = 4


class Peer(NamedTuple):
    family: socket.AddressFamily
    socket_address: tuple[Any, ...]

    def __str__(self) -> str:
        host, port, *_ = self.socket_address
        return f"[{host}]:{port}" if self.family == socket.AF_INET6 else f"{host}:{port}"


class Places:
    """Making it blocks, so that is done before the clock starts. Raises `OSError` for an unknown name."""

    def __init__(self, address: Address) -> None:
        found = socket.getaddrinfo(*address.host_and_port, type=socket.SOCK_STREAM)
        places = list(dict.fromkeys(Peer(family, place) for family, _, _, _, place in found))
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(_listens, places)) if places[1:] else [True]
        self.live = deque([place for place, up in zip(places, answers, strict=True) if up] or places)
        """The next to take a connection is first."""
        families = Counter(place.family for place in self.live)
        self.dead = [place for place in places if place not in self.live and place.family in families]
        """Not those of a family that the server does not listen on at all, such as localhost's ::1."""
        self.several_hosts = max(families.values()) > 1
        wanted = self.first_connections = address.connections
        """Where connections are dear, so many are opened at first, and the rest as the load needs them."""
        if address.spread:
            wanted, self.first_connections = self._evened(wanted), self._evened(min(wanted, _FIRST))
        self.address = replace(address, connections=wanted)
        self._down_until: dict[Peer, float] = {}

    def take(self) -> Peer:
        for _ in range(len(self.live)):
            self.live.rotate(-1)
            if self._is_up(self.live[-1]):
                break
        return self.live[-1]

    def pass_over(self, place: Peer) -> None:
        self._down_until[place] = monotonic() + _PASSED_OVER_S

    @property
    def any_up(self) -> bool:
        return any(map(self._is_up, self.live))

    def _evened(self, connections: int) -> int:
        return len(self.live) * math.ceil(connections / len(self.live))

    def _is_up(self, place: Peer) -> bool:
        return self._down_until.get(place, 0) < monotonic()


def _listens(place: Peer) -> bool:
    with suppress(OSError), socket.socket(place.family) as trial:
        trial.settimeout(_TRIAL_TIMEOUT_S)
        trial.connect(place.socket_address)
        return True
    return False
