"""The entry point: it gathers the commands, and turns errors into messages and exit statuses."""

import atexit
import gc
import importlib
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from migload.common.errors import Exit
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


app = typer.Typer(
    cls=_Commands,
    name="migload",
    help="Load-test Triton on partitioned GPUs, compare MIG layouts, and plan a fleet.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name in _COMMAND_MODULES:
    app.add_typer(importlib.import_module(f"migload.cli.{_name}").app)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"migload {version('migload')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    from migload.gpu.journal import pending_notice

    if notice := pending_notice():
        warn(notice)


def main() -> None:

    # Imports make objects that last, which the collector would keep walking, and walk again at exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    harden_output()
    try:
        with interruptible(), keeping_warnings():
            app()
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except Exception as error:
        sys.exit(report_failure(error))
