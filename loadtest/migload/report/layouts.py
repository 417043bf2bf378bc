"""Layouts as text: in one line, or in the terminal as one bar each."""

from collections.abc import Sequence
from itertools import groupby

from rich.text import Text

from migload.common.wording import count, duration, number, plural
from migload.gpu.catalogue import GpuType, MigProfile
from migload.gpu.geometry import Placement, mix_name
from migload.report.blocks import Grid
from migload.report.charts import colour
from migload.report.terminal import console, print_grid, say
from migload.scenario.layout import Layout, SliceSpec

_MIN_BAR_WIDTH = 32


def layout_notation(layout: Layout, *, settings: bool = False) -> str:
    """Such as `3g.40gb + 2x2g.20gb`. With `settings`, each slice's models and batching too."""
    if layout.mig_parted:
        return f"{layout.config} of {layout.mig_parted.name}"
    gpus = []
    for gpu in layout.gpus:
        names = (_slice_notation(spec, settings) for spec in gpu.slices for _ in range(spec.count))
        counted = ((len(list(same)), name) for name, same in groupby(names))
        text = " + ".join(f"{count}x{name}" if count > 1 else name for count, name in counted)
        text += f" at {gpu.power_limit:g} W" if gpu.power_limit else ""
        text += f" at {gpu.clock} MHz" if gpu.clock else ""
        gpus.append(f"{gpu.count} GPUs of {text}" if gpu.count > 1 else text)
    return "; ".join(gpus)


def _slice_notation(spec: SliceSpec, settings: bool) -> str:
    details = [f"{spec.servers} servers by {spec.sharing or 'time-slicing'}"] if spec.servers > 1 else []
    if settings:
        details += spec.workloads or spec.models or ()
        details += [f"batch {spec.max_batch}"] if spec.max_batch else []
        details += [plural(spec.instances, "instance")] if spec.instances else []
        details += [] if spec.queue_delay is None else [f"delay {duration(spec.queue_delay)}"]
    return spec.slice + (f" ({', '.join(details)})" if details else "")


def print_profiles(gpu: GpuType, profiles: Sequence[MigProfile]) -> None:
    say(f"{gpu.title}: {gpu.compute_slices} compute slices, {gpu.memory_slices} memory slices", bold=True)
    rows = [
        {"Slice": p.name, "SMs": count(p.sm_count), "Usable GiB": number(p.memory_gib)}
        | {"At most": str(p.max_count), "Starts": " ".join(f"@{start}" for start in p.starts)}
        for p in profiles
    ]
    print_grid(Grid.of(rows))
    say()


def print_bars(gpu: GpuType, layouts: Sequence[Placement]) -> None:
    """Each bar is the GPU's memory, with dots where no slice uses it."""
    cell = -(-_MIN_BAR_WIDTH // gpu.memory_slices)
    for layout in layouts:
        line = Text()
        for placed in sorted(layout, key=lambda placed: placed.start):
            profile = placed.profile
            line.append("." * (placed.start * cell - len(line)), "dim")
            room = profile.memory_slices * cell - 2
            label = profile.name if len(profile.name) <= room else f"{profile.compute_slices}g"
            line.append(f"[{label:^{room}}]", f"black on {colour(gpu.profiles.index(profile) + 1)}")
        line.append("." * (gpu.memory_slices * cell - len(line)), "dim")
        used = sum(placed.profile.compute_slices for placed in layout)
        line.append(f" {used}/{gpu.compute_slices} {mix_name(placed.profile for placed in layout)}")
        console.print(line, soft_wrap=True)
