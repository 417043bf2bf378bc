"""Commands for a single run."""

from dataclasses import fields
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from migload.cli import options
from migload.cli.options import option, run_flag
from migload.common.errors import BadInput
from migload.common.imports import import_numpy_without_threads
from migload.common.progress import warn_unused
from migload.common.stdout import print_json
from migload.run.flags import FLAGS, RunFlags

if TYPE_CHECKING:
    from migload.results.folder import Run

app = typer.Typer()


@app.command()
def run(
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help=FLAGS["scenario"].help)] = None,
    json: options.Json = False,
    **given: Any,
) -> None:
    """Load the servers through Locust, and judge the SLOs."""
    from migload.run.locust_process import KeptLocust
    from migload.run.options import RunOptions

    flags = RunFlags(scenario=file, **given)
    if not file and not flags.model:
        raise BadInput(
            "Give a scenario file, or -H HOST:PORT --model NAME --rate 100. `migload demo` needs neither."
        )
    if flags.dry_run:
        warn_unused({"--json": json}, "a dry run gives no result")
    with KeptLocust(RunOptions(processes=flags.processes, users=flags.users)) as locust:
        # Locust and its engine take as long to start as the rest of this process does.
        if not flags.dry_run:
            locust.start()
        import_numpy_without_threads()
        from migload.cli.run_flags import run_from_flags

        finished = run_from_flags(flags, locust)
    if finished:
        close_run(finished, json, flags.require_conclusive)


def _with_run_flags(own: Signature) -> Signature:
    """Typer reads a command's options from its signature, so each field of `RunFlags` is put there."""
    file, json, _ = own.parameters.values()
    flags = [
        json.replace(
            name=f.name, default=f.default, annotation=Annotated[get_args(f.type)[0], run_flag(f.name)]
        )
        for f in fields(RunFlags)
        if f.name != "scenario"
    ]
    return own.replace(parameters=[file, *flags, json])


run.__signature__ = _with_run_flags(signature(run))  # type: ignore[attr-defined]


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run, a study or a plan.")],
    require_conclusive: Annotated[bool, run_flag("require_conclusive")] = False,
    json: options.Json = False,
) -> None:
    """Rebuild a run's summary and reports from its records, also after a crash."""
    from migload.planning.plan import PLAN_FILE, read_plan
    from migload.report.run import write_run_report
    from migload.results.folder import rebuild_run
    from migload.studies.kinds import report_study

    if (status := report_study(folder, as_json=json)) is not None:
        warn_unused({"--require-conclusive": require_conclusive}, "it is for a run, and this is a study")
        raise typer.Exit(status)
    if (folder / PLAN_FILE).is_file():
        from migload.planning.report.page import print_plan, write_plan_report

        warn_unused({"--require-conclusive": require_conclusive}, "it is for a run, and this is a plan")
        write_plan_report(plan := read_plan(folder), folder)
        print_json(plan) if json else print_plan(plan, folder)
        raise typer.Exit(plan.exit_status())
    rebuilt = rebuild_run(folder)
    write_run_report(rebuilt)
    close_run(rebuilt, json, require_conclusive)


@app.command()
def init(
    host: Annotated[str | None, option("HOST:PORT", "Running servers to ask.", "--host", "-H")] = None,
    model_repository: Annotated[
        Path | None, option("DIR", "A Triton repository. Default: model_repository, if it is there.")
    ] = None,
    out: Annotated[Path, option("FILE", "A new file to write.")] = Path("scenario.yaml"),
) -> None:
    """Write a commented scenario for the models of a repository, or of a running server."""
    from migload.cli.init import write_first_scenario

    write_first_scenario(host, model_repository, out)


@app.command()
def locustfile() -> None:
    """Print the path to give to `locust -f`."""
    from migload.run.locust_process import LOCUSTFILE

    # As bytes, since the shell needs the path as it is, and not escaped for the terminal.
    typer.echo(bytes(LOCUSTFILE.resolve()))


def show_run(finished: "Run", as_json: bool) -> None:
    from migload.report.run import print_run

    if as_json:
        print_json(finished.summary)
    else:
        print_run(finished)


def close_run(finished: "Run", as_json: bool, require_conclusive: bool = False) -> None:
    show_run(finished, as_json)
    raise typer.Exit(finished.summary.exit_status(require_conclusive=require_conclusive))
