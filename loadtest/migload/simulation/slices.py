"""A layout's slices, each with the hardware under which a profile lists it."""

from migload.common.errors import BadInput
from migload.profiles.curves import Hardware, Profile
from migload.profiles.rows import CPU
from migload.scenario.layout import Layout
from migload.scenario.schema import Scenario
from migload.serving.layout import Slice, cpu_slices, gpu_layouts, planned_slices


def chosen_layout(scenario: Scenario, layout_name: str | None) -> Layout:
    if (name := scenario.layout_name(layout_name)) is None:
        raise BadInput(
            "The scenario has no layout. Add one, like `layouts: {seven: 7x1g}`, "
            "or let `migload plan` find one."
        )
    return scenario.layouts[name]


def default_type(layout: Layout, profile: Profile, gpu_type: str | None) -> str | None:
    """The type of the layout's GPUs that name none."""
    if layout.on_cpu or (layout.gpus and all(gpu.type for gpu in layout.gpus)):
        return None
    return profile.choose_type(gpu_type)


def slices_of(
    layout: Layout, scenario: Scenario, profile: Profile, gpu_type: str | None
) -> list[tuple[Hardware, Slice]]:
    if layout.on_cpu:
        return [(Hardware(profile.choose_type(CPU)), where) for where in cpu_slices(layout)]
    default = default_type(layout, profile, gpu_type)
    layouts, _ = gpu_layouts(layout, scenario.devices, default)
    slices = []
    for number, each in enumerate(layouts):
        hardware = Hardware(profile.choose_type(each.spec.type or default), *each.spec.power)
        slices += [(hardware, where) for where in planned_slices(each, f"simulated-{number}")]
    return slices
