"""The CPU quota of a pod or a job. It hides no core, but stops every process once its time is spent."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def cpu_quota() -> float | None:
    """In cores, or None if there is no limit."""
    return min(_quotas().values(), default=None)


def throttled_periods() -> int:
    """How often a quota has stopped this process so far."""
    counts = (_words(folder / "cpu.stat") for folder in _quotas())
    return sum(int(words[words.index("nr_throttled") + 1]) for words in counts if "nr_throttled" in words)


def _quotas() -> dict[Path, float]:
    """Version 2 has the quota and its period in one file, and version 1 in two."""
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = {folder: [word for name in files for word in _words(folder / name)] for folder in _folders()}
    return {
        folder: int(words[0]) / int(words[1])
        for folder, words in limits.items()
        if len(words) == 2 and words[0].isdecimal()
    }


def _folders() -> Iterator[Path]:
    """Our group and those above it. A container may see its own group as the root."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or "cpu" in controllers.split(",")):
            own = PurePosixPath(path.lstrip("/"))
            yield from (_ROOT / ("cpu" if controllers else "") / group for group in (own, *own.parents))


def _words(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text().split()
    return []
