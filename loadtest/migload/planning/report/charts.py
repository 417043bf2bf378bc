"""A plan's charts, and the pictures of its GPUs."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from migload.gpu.catalogue import GPU_TYPES
from migload.gpu.notation import slice_size
from migload.planning.format.fleet import PlannedGpu
from migload.planning.plan import Plan
from migload.planning.report import sentences, tables
from migload.report.blocks import BarSlice, GpuBar
from migload.report.charts import Chart, colour

_MOST_POINTS = 360


def hourly_chart(plan: Plan) -> Chart | None:
    if not plan.hourly:
        return None
    return by_hour(plan, f"{sentences.unit_heading(plan)} that each hour needs", "Needed", plan.hourly.gpus)


def by_hour(plan: Plan, title: str, label: str, gpus: Sequence[float]) -> Chart:
    unit = sentences.unit_heading(plan)
    chart = Chart(sentences.marked(plan, title), "hours since the start", unit, wide=True, height=260)
    firsts = np.arange(0, len(gpus), width := math.ceil(len(gpus) / _MOST_POINTS))
    highest = np.maximum.reduceat(gpus, firsts)
    label += f", the highest of each {width} hours" * (width > 1)
    style: dict[str, Any] = {"line": {"shape": "hv"}, "fill": "tozeroy", "showlegend": width > 1}
    chart.line(label, [*firsts, len(gpus)], [*highest, highest[-1]], colour=colour(0), **style)
    if len(gpus) > 48:
        chart.layout["xaxis"]["dtick"] = 24 * math.ceil(len(gpus) / (24 * 8))
    return chart.limit("the fleet", y=plan.gpu_count)


def gpu_bar(gpu: PlannedGpu, count: int, cores: int | None) -> GpuBar:
    if cores:
        widths = [slice_size(entry.slice) or 1 for entry in gpu.slices]
        places = zip(gpu.slices, accumulate(widths, initial=0), widths, strict=False)
        return GpuBar(
            tables.gpu_label(gpu, count), cores, [BarSlice(s.slice, at, n, [s.group]) for s, at, n in places]
        )
    kind = GPU_TYPES.get(gpu.type)
    width = kind.memory_slices if kind else 1
    sizes = {profile.name: profile.memory_slices for profile in kind.profiles} if kind else {}
    parts = [BarSlice(s.slice, s.start or 0, sizes.get(s.slice, width), [s.group]) for s in gpu.slices]
    return GpuBar(tables.gpu_label(gpu, count), width, parts)
