"""Telling the servers under test from other people's processes."""

import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

from migload.common.processes import answer_of
from migload.scenario.protocols import host_and_port

_DOCKER_LISTENERS = ("docker-proxy", "dockerd")


def with_descendants(pids: Iterable[int]) -> set[int]:
    family: set[int] = set()
    for pid in pids:
        if pid not in family:
            family.add(pid)
            with suppress(psutil.Error):
                family |= {child.pid for child in psutil.Process(pid).children(recursive=True)}
    return family


def on_this_host(url: str) -> bool:
    """Whether an endpoint is on this machine, so that its GPU's index means one of ours."""
    host, _ = host_and_port(url)
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
        return True
    return False


def serving_pids(urls: Iterable[str]) -> set[int]:
    """The processes that listen on those of `urls` that are local, as far as this user may see them."""
    ports = {host_and_port(url)[1] for url in urls if on_this_host(url)}
    pids: set[int] = set()
    with suppress(psutil.Error):
        sockets = psutil.net_connections("tcp") if ports else []
        listening = [s for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr and s.laddr[1] in ports]
        for port, pid in {(s.laddr[1], s.pid) for s in listening if s.laddr}:
            # Docker's listeners are root's, so other users see no pid for them.
            if pid is None or psutil.Process(pid).name() in _DOCKER_LISTENERS:
                pids |= _publishing_pids(port)
            else:
                pids.add(pid)
    return with_descendants(pids)


def container_pid(name: str) -> int | None:
    answer = (answer_of(["docker", "inspect", "--format", "{{.State.Pid}}", name], 20) or "").strip()
    return int(answer) or None if answer.isdigit() else None


def _publishing_pids(port: int) -> set[int]:
    """The first process of each container that publishes `port`."""
    containers = (answer_of(["docker", "ps", "--quiet", "--filter", f"publish={port}"], 20) or "").split()
    return set(filter(None, map(container_pid, containers)))
