"""A workload's tensors, laid out for a region of system shared memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from migload.common.errors import BadInput, CannotMeasure

SHARED_MEMORY = Path("/dev/shm")
MAX_REGION_BYTES = 1 << 30

_ALIGNMENT = 64

Place = dict[str, int | str]


class Region:
    def __init__(self, owner: str, name: str) -> None:
        """`owner` is the workload."""
        self.owner, self.name = owner, name
        self.content = bytearray()
        self._scratch: dict[str, Place] = {}

    def add(self, raw: bytes) -> Place:
        """The parameters by which a request refers to these bytes."""
        offset = len(self.content)
        if offset + len(raw) > MAX_REGION_BYTES:
            raise BadInput(
                f"The tensors of '{self.owner}' take over 1 GiB of shared memory. Lower its 'payloads'."
            )
        self.content += raw + bytes(-len(raw) % _ALIGNMENT)
        return {
            "shared_memory_region": self.name,
            "shared_memory_offset": offset,
            "shared_memory_byte_size": len(raw),
        }

    def scratch(self, output: str, size: int) -> Place:
        if output not in self._scratch:
            self._scratch[output] = self.add(bytes(size))
        return self._scratch[output]

    @contextmanager
    def published(self) -> Iterator[str]:
        """Gives the key of a copy that servers can open. After the block, it lasts while one has it."""
        path = SHARED_MEMORY / self.name
        try:
            try:
                path.touch(0o600, exist_ok=False)
                path.write_bytes(self.content)
            except OSError as error:
                raise CannotMeasure(
                    f"Cannot put the {len(self.content) / 2**20:,.0f} MiB of '{self.owner}' in "
                    f"{SHARED_MEMORY}: {error.strerror}. Lower its 'payloads', or make room: in a "
                    "container, with --shm-size."
                ) from None
            yield f"/{self.name}"
        finally:
            path.unlink(missing_ok=True)
