"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ScenarioFile = Annotated[Path, typer.Argument(metavar="FILE", help="The scenario.", show_default=False)]
Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="The result folder. Default: a new one under results/."),
]
LayoutName = Annotated[
    str | None,
    typer.Option("--layout", metavar="NAME", help="One of the scenario's layouts. Default: the first."),
]
Devices = Annotated[
    str | None, typer.Option("--devices", metavar="LIST", help="The GPUs to use, by index or UUID: 0,1.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Change GPU settings without asking.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would change on the GPUs, and stop.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the study in --out.")]
Host = Annotated[
    str | None,
    typer.Option(
        "--host", "-H", metavar="HOST:PORT", help="Running servers to use in place of the scenario's."
    ),
]
Processes = Annotated[int, typer.Option("--processes", min=1, max=256, help="Locust workers.")]
Emulate = Annotated[
    Path | None,
    typer.Option("--emulate", metavar="PROFILE", help="Hold each batch for its profiled time; needs no GPU."),
]
GpuType = Annotated[
    str | None, typer.Option("--gpu-type", metavar="TYPE", help="Such as a100-80gb or h100-80gb.")
]
