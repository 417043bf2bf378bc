"""The entry point: it gathers the commands, and turns errors into messages and exit statuses."""

import importlib
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from migload.common.errors import Exit
from migload.common.imports import collect_rarely, import_secrets_without_openssl
from migload.common.progress import keeping_warnings, report_failure, warn
from migload.common.signals import interruptible
from migload.common.stdout import harden_output
from migload.common.text import printable

# Each of these modules has a Typer `app`. They import the rest of the package only once a command
# runs, which keeps `--help` quick.
_COMMAND_MODULES = ("run", "studies", "serving", "gpu", "profile", "planning", "power", "spot")


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Typer checks a command's flags with pydantic, and would pass its wording on."""
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            from pydantic import ValidationError

            from migload.common.validation import problem

            if isinstance(error.__cause__, ValidationError):
                error.message = printable(problem(error.__cause__.errors()[0]))
            raise


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"migload {version('migload')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    from migload.gpu.journal import pending_notice

    if notice := pending_notice():
        warn(notice)


def _app_of(*modules: str) -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        name="migload",
        help="Load-test Triton on partitioned GPUs, compare MIG layouts, and plan a fleet.",
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in modules:
        app.add_typer(importlib.import_module(f"migload.cli.{name}").app)
    return app


app = _app_of(*_COMMAND_MODULES)


def main() -> None:
    collect_rarely()
    import_secrets_without_openssl()
    harden_output()
    try:
        with interruptible(), keeping_warnings():
            # Typer builds every command that it has, and a run starts sooner without the others.
            (_app_of("run") if sys.argv[1:2] == ["run"] else app)()
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except Exception as error:
        sys.exit(report_failure(error))
