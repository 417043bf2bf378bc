"""Telling the servers under test from other people's processes."""

import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil


def with_descendants(pids: Iterable[int]) -> set[int]:
    family: set[int] = set()
    for pid in pids:
        if pid not in family:
            family.add(pid)
            with suppress(psutil.Error):
                family |= {child.pid for child in psutil.Process(pid).children(recursive=True)}
    return family


def on_this_host(url: str) -> bool:
    """Whether `host:port` is an address of this machine, so that its GPU's index means one of ours."""
    host = url.rpartition(":")[0].strip("[]")
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
        return True
    return False


def serving_pids(urls: Iterable[str]) -> set[int]:
    """The processes that listen on those of `urls` that are local, as far as this user may see them."""
    ports = {int(url.rpartition(":")[2]) for url in urls if on_this_host(url)}
    with suppress(psutil.Error):
        sockets = psutil.net_connections("tcp") if ports else []
        listening = [s for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr and s.laddr[1] in ports]
        return with_descendants(s.pid for s in listening if s.pid)
    return set()
