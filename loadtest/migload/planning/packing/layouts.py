"""The ways to cut a GPU, or a host's cores, into some sizes of slice."""

from collections import Counter
from collections.abc import Sequence

from migload.common.errors import BadInput
from migload.gpu.catalogue import GPU_TYPES, gpu_type
from migload.gpu.geometry import maximal_layouts
from migload.gpu.notation import WHOLE_GPU, cpu_cores, slice_size

_MOST_HOST_LAYOUTS = 10_000


def layouts_of(type_name: str, names: set[str], cores: int | None) -> list[tuple[str, ...]]:
    """The legal collections of these slices, except those that another one contains."""
    if cores:
        return _host_layouts(sorted((cpu_cores(name) or 1 for name in names), reverse=True), cores)
    layouts: list[tuple[str, ...]] = [(WHOLE_GPU,)] if WHOLE_GPU in names else []
    if names == {WHOLE_GPU} and type_name not in GPU_TYPES:
        return layouts
    gpu = gpu_type(type_name)
    placed = maximal_layouts(gpu, [gpu.profile(name) for name in names - {WHOLE_GPU}])
    mixes = {
        tuple(sorted((spot.profile.name for spot in layout), reverse=True)) for layout in placed if layout
    }
    return layouts + sorted(mix for mix in mixes if not any(Counter(mix) < Counter(other) for other in mixes))


def gpu_share(type_name: str, name: str, cores: int | None) -> float:
    """A slice's part of its GPU's compute, or of its host's cores."""
    size = slice_size(name)
    return size / (cores or gpu_type(type_name).compute_slices) if size else 1.0


def of_one_size(layouts: Sequence[tuple[str, ...]]) -> tuple[tuple[str, ...], ...]:
    """For each slice in these layouts, as many of it as fit."""
    names = sorted({name for layout in layouts for name in layout})
    return tuple((name,) * max(layout.count(name) for layout in layouts) for name in names)


def _host_layouts(sizes: list[int], cores: int) -> list[tuple[str, ...]]:
    """Every count of each of the larger slices, with as many of the smallest as then fit."""
    partial: list[tuple[tuple[str, ...], int]] = [((), cores)]
    for size in sizes:
        counts = (range(0 if size > sizes[-1] else left // size, left // size + 1) for _, left in partial)
        if sum(map(len, ranges := list(counts))) > _MOST_HOST_LAYOUTS:
            raise BadInput(
                f"These slice sizes fill {cores} cores in over {_MOST_HOST_LAYOUTS:,} ways. Keep fewer "
                "sizes in the profile, or plan with --cores for one socket."
            )
        partial = [
            (names + (f"{size}cpu",) * count, left - size * count)
            for (names, left), own in zip(partial, ranges, strict=True)
            for count in own
        ]
    return [names for names, _ in partial]
