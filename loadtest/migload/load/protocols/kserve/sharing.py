"""Regions of shared memory on the servers of a run, from their registration to their release.

A region has a name in /dev/shm only while servers open it. From then on it is theirs, and ends with them or
when they unregister it. If migload dies, this module runs as a program and has them do so.
"""

import itertools
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from migload.common.errors import BadInput, CannotMeasure, MigloadError
from migload.common.processes import Will, is_listening
from migload.common.serialisable import Serialisable
from migload.common.signals import shielded
from migload.load.address import Address
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.payloads import PayloadPool
from migload.load.job import Access
from migload.load.protocols.base import load_protocol
from migload.load.protocols.kserve.client import TRIAL_CONNECTIONS, Declined, KServeClient, NoSuchCall
from migload.load.protocols.kserve.regions import SHARED_MEMORY, Region
from migload.scenario.protocols import host_and_port
from migload.scenario.workload import Workload

# An older Triton crashes if a region is unregistered while a request for it is queued.
_OLDEST_TRITON = (2, 50)
_FLAG = "From 26.04 on, Triton needs --allow-client-shm=true, in 'server.args' if migload starts it."
_PATIENCE_S = 3600.0
# Each try through a balancer may reach another server.
_BALANCED_RELEASES = 64


class Sharer(Serialisable):
    """A server that takes regions."""

    protocol: str
    address: Address
    access: Access
    ours: bool
    """migload started it, so it never outlives migload."""

    @contextmanager
    def client(self) -> Iterator[KServeClient]:
        """A new one each time, since an old channel may be backing off from a server that has restarted."""
        url, authority = self.address.url, self.address.authority
        with closing(load_protocol(self.protocol).open_client(url, self.access, authority)) as client:
            assert isinstance(client, KServeClient)
            yield client


class Holdings(Serialisable):
    """Where one owner's regions may be."""

    prefix: str
    servers: list[Sharer]

    def release(self, keep: Sequence[str] = ()) -> bool:
        """False if it must be tried again, because a server is still working on a region or is stuck."""
        left = False
        for server in self.servers:
            try:
                with server.client() as client:
                    for name in _registered(client):
                        if name.startswith(self.prefix) and name not in keep:
                            left |= not _unregister(client, name)
            except BadInput:
                # It denies us access, so it has none of ours.
                continue
            except MigloadError:
                left |= is_listening(*host_and_port(server.address.url))
        return not left


class SharedRegions(AbstractContextManager["SharedRegions"]):
    """One region for each workload, on each of its servers."""

    def __init__(self, servers: dict[int, Sharer]) -> None:
        """By their place among the endpoints. A server that cannot share is refused at once."""
        for server in servers.values():
            _check(server)
        self._servers = servers
        self._prefix = f"migload-{os.getpid()}-{secrets.token_hex(4)}-"
        self._lasting = Holdings(prefix=self._prefix, servers=[s for s in servers.values() if not s.ours])
        self._numbers = itertools.count()
        self._regions: dict[str, tuple[Region, Sequence[int]]] = {}
        self._publishing = threading.Lock()
        self._will = Will([sys.executable, "-P", "-m", __name__, self._lasting.model_dump_json()])

    def build_pool(
        self, workload: Workload, model: ModelInfo, seed: int, places: Sequence[int]
    ) -> PayloadPool:
        """Its tensors go to these servers, in place of the workload's last."""
        region = Region(workload.name, f"{self._prefix}{next(self._numbers)}")
        with self._servers[places[0]].client() as client:
            pool = client.build_pool(workload, model, seed, region)
        self._regions[workload.name] = region, places
        holders = Holdings(prefix=self._prefix, servers=[self._servers[place] for place in places])
        holders.release(keep=[kept.name for kept, _ in self._regions.values()])
        for place in places:
            self.restore(place)
            self._check_alone(place)
        return pool

    def restore(self, place: int) -> None:
        """Give a server the regions that it lacks, as it does after a restart."""
        for region in self._lacking(place):
            with self._publishing, region.published() as key:
                _register(self._servers[place], region, key)

    def losses(self) -> list[str]:
        """A warning for each server that others have restarted, or cleared of its regions."""
        warnings = []
        for place, server in self._servers.items():
            with suppress(MigloadError):
                if not server.ours and self._lacking(place):
                    warnings.append(
                        f"{server.address.url} lost its shared memory during the run, as it does when it "
                        "restarts. Every request to it failed from then on. Run again."
                    )
        return warnings

    def __exit__(self, *exception: object) -> None:
        with shielded():
            if self._lasting.release():
                self._will.revoke()
            else:
                self._will.execute()

    def _lacking(self, place: int) -> list[Region]:
        if not (own := [r for r, places in self._regions.values() if place in places and r.content]):
            return []
        with self._servers[place].client() as client:
            registered = _registered(client)
        return [region for region in own if region.name not in registered]

    def _check_alone(self, place: int) -> None:
        """A balancer hands the region to one of its servers, and requests to them all."""
        server = self._servers[place]
        if not server.ours and any(self._lacking(place) for _ in range(TRIAL_CONNECTIONS)):
            for _ in range(_BALANCED_RELEASES):
                self._lasting.release()
            raise BadInput(
                f"{server.address.url} hides several servers, and shared memory reaches only one of them. "
                "List each under 'endpoints', or remove 'shared_memory'."
            )


def _check(server: Sharer) -> None:
    with server.client() as client:
        version = tuple(map(int, re.findall(r"\d+", client.version() or "")[:2]))
        if not client.has("system_shared_memory"):
            obstacle = "does not offer the extension system_shared_memory"
        elif not client.product() and version < _OLDEST_TRITON:
            obstacle = f"is Triton {client.version()}, which can crash on releasing shared memory before 2.50"
        else:
            return
    raise BadInput(f"{server.address.url} {obstacle}. Remove 'shared_memory'.")


def _registered(client: KServeClient) -> list[str]:
    try:
        return list(client.call("SystemSharedMemoryStatus").regions)
    except (Declined, NoSuchCall) as error:
        raise BadInput(f"{client.url} does not allow shared memory: {error}. {_FLAG}") from None


def _register(server: Sharer, region: Region, key: str) -> None:
    with server.client() as client:
        try:
            client.call(
                "SystemSharedMemoryRegister", name=region.name, key=key, byte_size=len(region.content)
            )
        except (Declined, NoSuchCall) as error:
            raise CannotMeasure(
                f"{client.url} could not take shared memory: {error}. It must see this host's "
                f"{SHARED_MEMORY}, as with `docker run --ipc=host`, and run as this user or as root. {_FLAG}"
            ) from None


def _unregister(client: KServeClient, name: str) -> bool:
    with suppress(Declined):
        client.call("SystemSharedMemoryUnregister", name=name)
        return True
    return False


def _clean_up(holdings: Holdings) -> None:
    """A server lets go of a region only once it has worked off the requests that are queued for it."""
    for path in SHARED_MEMORY.glob(f"{holdings.prefix}*"):
        path.unlink(missing_ok=True)
    deadline = time.monotonic() + _PATIENCE_S
    while not holdings.release() and time.monotonic() < deadline:
        time.sleep(1)


if __name__ == "__main__":
    _clean_up(Holdings.model_validate_json(sys.argv[1]))
