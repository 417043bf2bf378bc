"""Slice lists as people type them: `7x1g.10gb`, `3g+2g+2g`, `MIG 1g.10gb`, `2x1cpu`."""

import re

from migload.common.errors import BadInput

WHOLE_GPU = "gpu"

_TERM = re.compile(
    r"\s*(?:(?P<before>\d{1,4})\s*[x*\N{MULTIPLICATION SIGN}]\s*)?(?:mig[\s-]*)?"
    r"(?P<name>\d{1,4}\s*cpus?|whole|gpu|\d+g(?:\.\d+gb)?(?:[+.]me\.all|[+.-]me|[+.]gfx)?)"
    r"(?:\s*[x*\N{MULTIPLICATION SIGN}]\s*(?P<after>\d{1,4}))?\s*(?:[+,]|$)"
)


def parse_slices(text: str) -> list[tuple[int, str]]:
    """Each term's count and lower-case name. Whether a GPU has such a slice is the geometry's concern."""
    lowered = text.strip().lower()
    terms: list[tuple[int, str]] = []
    position = 0
    while position < len(lowered) or not terms:
        match = _TERM.match(lowered, position)
        count = int(match["before"] or 1) * int(match["after"] or 1) if match else 0
        if not match or count == 0 or cpu_cores(name := _canonical(match["name"])) == 0:
            raise BadInput(
                f"Cannot read the slices '{text}'. Write them like 7x1g.10gb or 3g+2g+2g, "
                f"'{WHOLE_GPU}' for a GPU without MIG, or 2x1cpu for CPU cores."
            )
        terms.append((count, name))
        position = match.end()
    return terms


def cpu_cores(name: str) -> int | None:
    """The cores of a CPU slice, or None for a slice of a GPU."""
    return int(name.removesuffix("cpu")) if name.endswith("cpu") else None


def slice_size(name: str) -> int | None:
    """Compute slices or cores, where the name tells."""
    match = re.match(r"\d+", name)
    return int(match[0]) if match else None


def _canonical(name: str) -> str:
    if name == "whole":
        return WHOLE_GPU
    return re.sub(r"\.(me|gfx)", r"+\1", re.sub(r"\s*cpus?", "cpu", name), count=1)
