"""A plan's charts, and the pictures of its GPUs."""

from collections.abc import Sequence
from itertools import accumulate

from migload.gpu.catalogue import GPU_TYPES
from migload.gpu.notation import slice_size
from migload.planning.format.fleet import PlannedGpu
from migload.planning.plan import Plan
from migload.planning.report import sentences, tables
from migload.report.blocks import BarSlice, GpuBar
from migload.report.charts import Chart, colour


def hourly_chart(plan: Plan) -> Chart | None:
    if not plan.hourly:
        return None
    return by_hour(plan, f"{sentences.unit_heading(plan)} that each hour needs", "Needed", plan.hourly.gpus)


def by_hour(plan: Plan, title: str, label: str, gpus: Sequence[float]) -> Chart:
    unit = sentences.unit_heading(plan)
    chart = Chart(sentences.marked(plan, title), "hours since the start", unit, wide=True, height=260)
    hours, steps = range(len(gpus) + 1), {"shape": "hv"}
    chart.line(label, hours, [*gpus, gpus[-1]], colour=colour(0), line=steps, fill="tozeroy")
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


def load_chart(plan: Plan) -> Chart:
    names, models = list(plan.sizes), plan.sizes.values()
    chart = Chart(
        sentences.marked(plan, "Traffic and capacity"), "requests/s", wide=True, height=120 + 36 * len(names)
    )
    chart.bars("Traffic", names, [model.rate for model in models], colour=colour(0))
    return chart.bars("Capacity", names, [m.capacity_rps for m in models], colour=colour(1))
