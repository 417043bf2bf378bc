"""`migload power tune` and `migload power merge`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from migload.cli import options
from migload.cli.options import option
from migload.cli.run import show_run
from migload.cli.studies import run_study
from migload.common.errors import BadInput, Exit
from migload.common.progress import warn_unused
from migload.common.text import word_list
from migload.common.units import parse_share

if TYPE_CHECKING:
    from migload.scenario.schema import Scenario

app = typer.Typer()
power = typer.Typer(help="Tune power under the SLOs, or add a power log to a run.", no_args_is_help=True)
app.add_typer(power, name="power")

_TABLES = (".csv", ".tsv", ".txt", ".jsonl")
_SETTLE_S = 10.0


@power.command()
def tune(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="FILE",
            help="A scenario. Or a recorded sweep: an earlier result folder, its sweep.csv, or Zeus's table.",
        ),
    ] = None,
    out: options.Out = None,
    layout: options.LayoutName = None,
    power_limits: Annotated[str, option("LIST", "Try these limits: 200W,300W.")] = "",
    clocks: Annotated[str, option("LIST", "Try these locked clocks: 900MHz,1200MHz.")] = "",
    duration: Annotated[
        str | None, option("TIME", "The measured time of each run.", "--run-time", "-t")
    ] = None,
    settle: Annotated[
        str | None, option("TIME", "Load before each run. Default: the warm-up, and at least 10s.")
    ] = None,
    repeats: Annotated[
        int | None, typer.Option(min=1, max=50, help="Runs of each setting. Default: 2.")
    ] = None,
    train: Annotated[
        str | None, option("MODEL", "Tune the training of a built-in model, or of one in FILE's models.")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, max=10**6, help="For training. Default: 32.")] = None,
    length: Annotated[int | None, typer.Option(min=1, max=10**6, help="For training on sequences.")] = None,
    max_slowdown: Annotated[
        str | None, option("SHARE", "What training may lose to the default. Default: 5%.")
    ] = None,
    job: Annotated[
        str | None, option("WORDS", "Of a recorded sweep, only the jobs with these words.")
    ] = None,
    price_per_kwh: Annotated[float, option("PRICE", "For the yearly cost.")] = 0.15,
    resume: options.Resume = False,
    processes: options.Processes = 1,
    devices: options.Devices = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Find the power limit or clock that takes the least energy and still meets the SLOs."""
    from migload.common.validation import validating
    from migload.gpu.spec import parse_settings
    from migload.run.options import RunOptions
    from migload.scenario.layout import Neighbour
    from migload.scenario.overrides import override
    from migload.studies.power.study import Goal, LivePowerTuning, PowerOptions, recorded_tuning

    goal = Goal(parse_share(max_slowdown or "5%"), price_per_kwh)
    if not train:
        _refuse({"--batch": batch, "--length": length}, "--train")
    is_recorded = file and (file.is_dir() or file.suffix.lower() in _TABLES)
    if is_recorded or train:
        warn_unused({"--processes": processes > 1}, "no requests are sent")
    if file and is_recorded:
        live = {"--layout": layout, "--power-limits": power_limits, "--clocks": clocks, "-t": duration}
        live |= {"--settle": settle, "--devices": devices, "--train": train}
        live_only = live | {"--repeats": repeats, "--resume": resume, "--dry-run": dry_run}
        _refuse(live_only, "a live sweep, and this one is recorded")
        raise typer.Exit(run_study(recorded_tuning(file, job, goal, out), as_json=as_json))
    _refuse({"--job": job}, "a recorded sweep")
    if not train:
        _refuse({"--max-slowdown": max_slowdown}, "training. Serving is limited by its SLOs")
    with validating():
        training = Neighbour(train=train, batch=batch or 32, length=length) if train else None
    run = RunOptions(yes=yes, processes=processes)
    how = PowerOptions(parse_settings(power_limits, clocks), repeats or 2, training, run, resume)
    scenario = _scenario(file, train)
    warmup = settle or max(scenario.warmup, _SETTLE_S)
    scenario = override(scenario, devices=devices, duration=duration, warmup=warmup)
    study = LivePowerTuning(scenario, layout, how, goal, out)
    raise typer.Exit(run_study(study, dry_run=dry_run, as_json=as_json))


def _scenario(file: Path | None, train: str | None) -> "Scenario":
    from migload.scenario.files import build_scenario, load_scenario

    if file:
        return load_scenario(file)
    if not train:
        raise BadInput(
            "Give a scenario, a recorded sweep, or --train with a built-in model such as resnet50."
        )
    return build_scenario({"workloads": [{"model": train, "rate": 1}]}, source="--train")


def _refuse(flags: Mapping[str, object], purpose: str) -> None:
    for flag, value in flags.items():
        if value:
            raise BadInput(f"{flag} is for {purpose}. Remove it.")


@power.command()
def merge(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    log: Annotated[Path, typer.Argument(metavar="LOG", help="An nvidia-smi --format=csv log.")],
    timezone: Annotated[
        str | None, option("ZONE", "The log's, if not this machine's: UTC, Europe/Berlin.")
    ] = None,
    devices: options.Devices = None,
    as_json: options.Json = False,
) -> None:
    """Add the power in an nvidia-smi log to a finished run, and rebuild its reports."""
    from migload.report.run import write_run_report
    from migload.results.folder import open_run, rebuild_run
    from migload.results.power_file import merge_log

    merge_log(folder, open_run(folder).manifest, log, timezone, word_list(devices))
    run = rebuild_run(folder)
    write_run_report(run)
    show_run(run, as_json)
    raise typer.Exit(run.summary.exit_status() if run.summary.power else Exit.NOT_MEASURED)
