"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from migload.common.progress import warn_unused
from migload.run.flags import FLAGS, spellings

if TYPE_CHECKING:
    from collections.abc import Iterable

    from migload.scenario.layout import Layout
    from migload.scenario.schema import Scenario

_RANGES: dict[str, Any] = {"users": {"min": 1}, "processes": {"min": 1, "max": 256}}


def run_flag(name: str) -> Any:
    """The option for a field of `RunFlags`."""
    flag = FLAGS[name]
    return typer.Option(*spellings(name), metavar=flag.metavar, help=flag.help, **_RANGES.get(name, {}))


def option(metavar: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **more)


def read_scenario(file: Path, **flags: Any) -> "Scenario":
    from migload.scenario.files import load_scenario
    from migload.scenario.overrides import override

    return override(load_scenario(file), **flags)


def warn_own_type(gpu_type: str | None, layouts: "Iterable[Layout]") -> None:
    """--gpu-type is only for the GPUs that name no type."""

    def is_other(layout: "Layout") -> bool:
        types = ["cpu" if gpu.on_cpu else gpu.type for gpu in layout.gpus]
        return bool(types) and all(own and own != (gpu_type or "").lower() for own in types)

    if (layouts := list(layouts)) and all(map(is_other, layouts)):
        warn_unused({"--gpu-type": gpu_type}, "the layout names its own hardware")


ScenarioFile = Annotated[Path, typer.Argument(metavar="FILE", help="The scenario.")]
Out = Annotated[Path | None, run_flag("out")]
LayoutName = Annotated[str | None, run_flag("layout")]
Devices = Annotated[str | None, run_flag("devices")]
Yes = Annotated[bool, run_flag("yes")]
DryRun = Annotated[bool, run_flag("dry_run")]
Host = Annotated[str | None, run_flag("host")]
Processes = Annotated[int, run_flag("processes")]
Emulate = Annotated[Path | None, run_flag("emulate")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the study in --out.")]
GpuType = Annotated[str | None, option("TYPE", "Such as a100-80gb or h100-80gb.")]
Duration = Annotated[str | None, run_flag("duration")]
Peak = Annotated[bool, typer.Option("--peak", help="Judge each model at its peak, as a plan is checked.")]
LeaveOut = Annotated[
    list[str] | None, option("FROM..TO", "Ignore this window of the traces. Can be repeated.")
]
Percentile = Annotated[str | None, option("P", "Ignore each model's minutes above this percentile: 99.9.")]
