"""Where an endpoint is, and how to connect to it."""

from dataclasses import dataclass
from enum import StrEnum
from urllib.parse import urlsplit

from migload.scenario.protocols import host_and_port


class Balancing(StrEnum):
    """What a balancer in front of several servers shares out among them."""

    CONNECTIONS = "connections"
    REQUESTS = "requests"


@dataclass(kw_only=True)
class Address:
    url: str
    authority: str | None = None
    connections: int = 1
    spread: bool = False
    """Nobody has said how many servers it hides, so `Job.shared_by` chooses `connections`."""
    package: str | None = None
    """That of its gRPC service, where the server has shown it."""

    @property
    def host_and_port(self) -> tuple[str, int]:
        return host_and_port(self.url)

    @property
    def host_name(self) -> str:
        """What an ingress knows it by, and so the name on its certificate."""
        return urlsplit(f"//{self.authority or self.url}").hostname or ""
