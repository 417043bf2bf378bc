"""What Docker and Apptainer have in common: an image, and a server to run in it."""

import csv
import io
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from migload.serving.layout import Slice


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    cleanup: Sequence[str] = ()
    """What to run once the command has ended, in whatever way."""
    cwd: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Container:
    name: str
    where: Slice
    ports: Sequence[int]
    host_ipc: bool
    mounts: Sequence[str]
    """From `mount_flags`."""
    argv: Sequence[str]
    """With none, the image's own command runs."""
    entrypoint: bool = True
    """Whether `argv` may go through the image's entry point."""
    secrets: Mapping[str, str] = field(default_factory=dict)
    """Variables that no list of processes may show."""


class Image(ABC):
    engine: ClassVar[str]

    def __init__(self, name: str, key: str, instead: str) -> None:
        """`key` is where the scenario names it, and `instead` the way to do without the engine."""
        self.name, self._key, self._instead = name, key, instead

    @abstractmethod
    def check(self) -> None:
        """Refuse at once what cannot work."""

    @abstractmethod
    def is_here(self) -> bool: ...

    @abstractmethod
    def fetch(self) -> None: ...

    @abstractmethod
    def command(self, container: Container) -> Command: ...

    def server_pid(self, name: str, child_pid: int) -> int | None:
        """The process under which the container's own processes run."""
        return child_pid


def mount_flags(source: Path, target: str | None = None, *, readonly: bool = False) -> list[str]:
    """By default at its own path, so that links to it hold. Both engines read the value as a CSV row."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(
        ["type=bind", f"source={source}", f"target={target or source}", *["readonly"] * readonly]
    )
    return ["--mount", row.getvalue()]
