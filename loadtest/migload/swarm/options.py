"""migload's options on Locust's command line and in its web form, and what the form may start or change."""

import argparse
from typing import Any

from migload.run.flags import FLAGS, RunFlags, spellings
from migload.swarm.patches import after_parsing
from migload.swarm.ports import settle_ports

_ADDED = {name: flag for name, flag in FLAGS.items() if not flag.built_into_locust}


def add_options(parser: Any) -> None:
    for name, flag in _ADDED.items():
        default = getattr(RunFlags, name)
        how: dict[str, Any] = {"action": "store_true"}
        if flag.metavar:
            # The web form leaves out an option whose default is None.
            how = {"metavar": flag.metavar, "type": type(default or ""), "default": default or ""}
        parser.add_argument(
            spellings(name)[0], help=f"migload: {flag.help}", include_in_web_ui=flag.in_web_form, **how
        )
    after_parsing(parser, settle_ports)


def repeating_command(flags: dict[str, Any], options: argparse.Namespace, *, shaped: bool) -> list[str]:
    """One that makes the run of the web form again, without the form."""
    flags = flags | {"processes": options.processes if (options.processes or 0) > 1 else None}
    flags = {name: value for name, value in flags.items() if value not in (None, getattr(RunFlags, name))}
    if shaped or not (flags.keys() & {"scenario", "model"}):
        command = ["locust", "-f", options.locustfile, "--headless"]
    else:
        command = ["migload", "run", *filter(None, [flags.pop("scenario", None)])]
    for name, value in flags.items():
        command += [spellings(name)[0], *[str(value)] * bool(FLAGS[name].metavar)]
    return command


def run_flags(options: argparse.Namespace, host: str | None, run_time: str | None) -> dict[str, Any]:
    """The fields of `RunFlags` that the user gave."""
    flags = {name: getattr(options, name) for name in _ADDED}
    flags |= {"host": host, "duration": run_time, "users": options.num_users or None}
    return {name: value for name, value in flags.items() if value not in (None, "")}
