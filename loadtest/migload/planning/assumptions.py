"""A profile for a type of GPU that nobody measured, from one that somebody did."""

import math
import re
from collections.abc import Iterator, Mapping

from migload.common.errors import BadInput, did_you_mean
from migload.gpu.catalogue import GPU_TYPES, type_name
from migload.gpu.notation import WHOLE_GPU
from migload.planning.format.rules import Assumption
from migload.profiles.curves import Profile
from migload.profiles.rows import CPU, ProfileRow
from migload.simulation.tokens.engine import StepTimes

_TIMES = (
    "latency_ms",
    "latency_std_ms",
    "latency_p50_ms",
    "latency_p99_ms",
    "latency_max_ms",
    "after_idle_ms",
    *(name for name in StepTimes._fields if name.endswith("_ms") and not name.startswith("transit")),
)
_NOT_CARRIED_OVER = ("power_w", "idle_w", "energy_j_per_sample", "activity")
_SPEEDUPS = (0.01, 100)


def parse_assumption(name: str, speed: str | float) -> tuple[str, Assumption]:
    """`speed` is like `1.8x`, or `1.8x:a100-80gb` to name the profiled type."""
    match = re.fullmatch(
        r"(\d+\.?\d*|\.\d+) *[x\N{MULTIPLICATION SIGN}]?(?: *: *(.+))?", str(speed).strip().lower()
    )
    if not name.strip() or not match or not _SPEEDUPS[0] <= float(match[1]) <= _SPEEDUPS[1]:
        raise BadInput(
            f"--assume takes a type of GPU and its speed, from {_SPEEDUPS[0]}x to {_SPEEDUPS[1]}x. "
            "Write it like h100-80gb=1.8x."
        )
    return type_name(name), Assumption(speedup=float(match[1]), like=match[2])


def with_assumed_types(profile: Profile, assumptions: Mapping[str, Assumption]) -> Profile:
    """The profile with rows for each assumed type. Each assumption gets the profile's name for `like`."""
    rows, measured = list(profile.rows), [name for name in profile.gpu_types if name != CPU]
    for name, assumption in assumptions.items():
        if name in profile.gpu_types:
            raise BadInput(f"{profile.name} has rows for {name}, so it needs no --assume. Use --gpu-type.")
        if not assumption.like and len(measured) > 1:
            raise BadInput(
                f"{profile.name} covers {', '.join(measured)}. Say which {name} is compared with, "
                f"like --assume {name}={assumption.speedup:g}x:{measured[0]}."
            )
        assumption.like = profile.choose_type(assumption.like)
        if not (assumed := list(_assumed_rows(profile, name, assumption))):
            raise BadInput(
                f"No slice of {assumption.like} in {profile.name} is like one of {name}. Profile `gpu`."
            )
        rows += assumed
    return Profile(rows, profile.name) if assumptions else profile


def assumption_warnings(assumptions: Mapping[str, Assumption]) -> Iterator[str]:
    for name, assumption in assumptions.items():
        if name not in GPU_TYPES:
            hint = did_you_mean(name, GPU_TYPES) if name[1:2].isdigit() else ""
            yield f"migload knows no MIG slices of {name}, so it is planned as whole GPUs.{hint}"
        elif not _alike(name, assumption.like):
            yield f"{name} is not cut like {assumption.like}, so it is planned as whole GPUs."
        elif _memory_gb(name) < _memory_gb(assumption.like):
            yield f"{name} has less memory than {assumption.like}. Rows with no memory_mib are taken to fit."


def sped_up(row: ProfileRow, speedup: float) -> ProfileRow:
    """The server's overheads run on the host, and stay as they are."""
    times = {name: ms / speedup for name in _TIMES if (ms := getattr(row, name))}
    return row.model_copy(update=times | {"throughput": row.throughput and row.throughput * speedup})


def _assumed_rows(profile: Profile, name: str, assumption: Assumption) -> Iterator[ProfileRow]:
    source = f"--assume {name}={assumption.speedup:g}x:{assumption.like}"
    change = {"gpu_type": name, "origin": "assumed", "source": source} | dict.fromkeys(_NOT_CARRIED_OVER)
    seen = set()
    for row in profile.rows:
        usual = row.gpu_type == assumption.like and not row.power_limit_w and not row.clock_mhz
        if usual and (slice_ := _counterpart(row, name)):
            assumed = sped_up(row, assumption.speedup).model_copy(update=change | {"slice": slice_})
            room_gb = _memory_gb(name, slice_)
            if (row.memory_mib or 0) > 1024 * room_gb:
                assumed = assumed.model_copy(update={"status": "oom"})
            elif row.kv_tokens and room_gb < _memory_gb(row.gpu_type, row.slice) < math.inf:
                note = f"It has less memory than {row.slice}, so the size of its KV cache is unknown."
                assumed = assumed.model_copy(update={"status": "oom", "note": note})
            if assumed.key not in seen:
                seen.add(assumed.key)
                yield assumed


def _counterpart(row: ProfileRow, name: str) -> str | None:
    """The slice that is the same part of the other GPU."""
    if row.slice == WHOLE_GPU or row.gpu_type not in GPU_TYPES:
        return WHOLE_GPU if row.slice == WHOLE_GPU else None
    source = GPU_TYPES[row.gpu_type]
    own = source.profile(row.slice)
    if not _alike(name, source.name):
        return WHOLE_GPU if own.compute_slices == source.compute_slices else None
    size = (own.compute_slices, own.memory_slices, own.variant)
    return next(
        (p.name for p in GPU_TYPES[name].profiles if (p.compute_slices, p.memory_slices, p.variant) == size),
        None,
    )


def _alike(one: str, other: str | None) -> bool:
    return (
        one in GPU_TYPES
        and other in GPU_TYPES
        and GPU_TYPES[one].compute_slices == GPU_TYPES[other].compute_slices
    )


def _memory_gb(name: str | None, slice_: str = WHOLE_GPU) -> float:
    if not (known := GPU_TYPES.get(name or "")):
        return math.inf
    profile = known.plain_profiles[-1] if slice_ == WHOLE_GPU else known.profile(slice_)
    return float(profile.name.partition(".")[2].partition("gb")[0])
