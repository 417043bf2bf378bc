"""`migload layouts`, `restore` and `doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from migload.cli.options import Devices, DryRun, GpuType, Json, Yes, option
from migload.common.errors import BadInput, Exit
from migload.common.progress import warn_unused
from migload.common.stdout import print_json
from migload.common.text import word_list
from migload.common.wording import plural

if TYPE_CHECKING:
    from migload.gpu import catalogue
    from migload.gpu.geometry import Placement

app = typer.Typer()


@app.command()
def layouts(
    layout: Annotated[
        str | None,
        typer.Argument(
            metavar="[LAYOUT]",
            help="Check only this one: slices such as 3g+2g+2g, or the name of a config in --mig-parted.",
        ),
    ] = None,
    gpu_type: GpuType = None,
    slices: Annotated[str | None, option("LIST", "Use only these slices: 1g.10gb,2g.20gb.")] = None,
    mig_parted: Annotated[Path | None, option("FILE", "An nvidia-mig-parted file.")] = None,
    devices: Devices = None,
    as_json: Json = False,
) -> None:
    """List the legal MIG layouts of a GPU, or check one. Without --gpu-type, it asks this host's GPU."""
    from migload.common.files import FORMAT
    from migload.gpu import catalogue
    from migload.gpu.geometry import maximal_layouts
    from migload.gpu.notation import parse_slices

    if layout and slices:
        raise BadInput("--slices narrows the list of all layouts, and LAYOUT is just one. Give one of them.")
    if mig_parted and not layout:
        raise BadInput(f"Name one of the file's configs: migload layouts NAME --mig-parted {mig_parted}")
    if gpu_type and not mig_parted:
        warn_unused({"--devices": devices}, "--gpu-type names the GPU")
    gpu = catalogue.gpu_type(gpu_type) if gpu_type else _own_gpu_type(word_list(devices))
    profiles = list(dict.fromkeys(gpu.profile(n) for _, n in parse_slices(slices))) if slices else None
    if layout:
        found = _named_layouts(gpu, layout, mig_parted, gpu_type, word_list(devices))
    else:
        found = maximal_layouts(gpu, profiles)
    if as_json:
        listed = [{"slices": [{"slice": s.profile.name, "start": s.start} for s in each]} for each in found]
        print_json({"format": FORMAT, "gpu_type": gpu.name, "layouts": listed})
        return

    from migload.report.layouts import print_bars, print_profiles
    from migload.report.terminal import say

    print_profiles(gpu, profiles or gpu.plain_profiles)
    print_bars(gpu, found)
    if not layout:
        say(f"\n{plural(len(found), 'layout')} to which no slice can be added. Any part of one is legal too.")


def _own_gpu_type(devices: list[str]) -> "catalogue.GpuType":
    from migload.gpu.catalogue import GPU_TYPES
    from migload.gpu.choice import choose
    from migload.gpu.mig import detect_type
    from migload.gpu.nvml import gpus, session, why_no_gpu

    fix = f"Give --gpu-type: {', '.join(GPU_TYPES)}."
    if reason := why_no_gpu():
        raise BadInput(f"{reason} {fix}")
    with session():
        present = gpus()
        alike = not devices and len({gpu.name for gpu in present}) == 1
        gpu = present[0] if alike else choose(devices)[0].gpu
        if (found := detect_type(gpu)) is None:
            raise BadInput(f"{gpu} has no MIG, or tells its slices only to root with MIG on. {fix}")
        return found


def _named_layouts(
    gpu: "catalogue.GpuType", layout: str, mig_parted: Path | None, gpu_type: str | None, devices: list[str]
) -> "list[Placement]":
    """One layout for each GPU that `layout` speaks of. A GPU without MIG has no slices."""
    from migload.gpu.geometry import place
    from migload.gpu.notation import parse_slices
    from migload.gpu.parted import read_parted
    from migload.gpu.spec import GpuSpec

    if mig_parted:
        specs, _ = read_parted(mig_parted, layout, gpu_type, devices)
    else:
        specs = [GpuSpec(tuple(name for count, name in parse_slices(layout) for _ in range(count)))]
    return [() if spec.whole else place(gpu, spec.slices) for spec in specs]


@app.command()
def restore(yes: Yes = False, dry_run: DryRun = False) -> None:
    """Put back the GPUs that a killed migload left changed."""
    from migload.gpu.restore import restore

    restore(yes=yes, dry_run=dry_run)


@app.command()
def doctor(devices: Devices = None, as_json: Json = False) -> None:
    """Check the driver, the installed builds, MIG and the servers, and compute on each idle slice."""
    from migload.cli.checkup.diagnosis import Checkup
    from migload.cli.checkup.examine import examine, machine_facts
    from migload.report.blocks import Tone
    from migload.report.terminal import say, say_path

    tones: dict[str, Tone] = {"ok": "good", "note": "warn", "failed": "bad"}
    checkup = Checkup(machine=machine_facts() if as_json else {}, checks=[])
    for check in examine(word_list(devices)):
        checkup.checks.append(check)
        if not as_json:
            say(f"{check.name}: {check.found}", tones[check.status], label=f"{check.status:<7}")
            if check.fix:
                say_path("       Fix", check.fix)
    if as_json:
        print_json(checkup)
    if any(check.status == "failed" for check in checkup.checks):
        raise typer.Exit(Exit.NOT_MEASURED)
