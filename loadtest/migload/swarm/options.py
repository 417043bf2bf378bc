"""migload's options on Locust's command line and in its web form, and what the form may start or change."""

import argparse
import math
from collections.abc import Mapping
from typing import Any

from migload.common.errors import BadInput
from migload.common.units import parse_seconds
from migload.common.wording import listing
from migload.run.flags import FLAGS, RunFlags, spellings
from migload.swarm.patches import after_parsing
from migload.swarm.ports import settle_ports

FORM_FLAGS = tuple(name for name, flag in FLAGS.items() if flag.in_web_form)

Form = Mapping[str, str]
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


def problem_with_start(form: Form, options: Any) -> str | None:
    if form.get("host", "").strip() and options.emulate:
        return "Host names running servers, and --emulate starts its own. Clear Host."
    try:
        if run_time := form.get("run_time", "").strip():
            parse_seconds(run_time, bare_is_seconds=True)
    except BadInput as error:
        return f"Run time: {error}"
    return _problem_with_scale(form, least=math.ulp(0))


def problem_with_edit(form: Form, options: Any) -> str | None:
    edited = (name for name in FORM_FLAGS if name in form and form[name] != str(getattr(options, name)))
    if fixed := [_label(name) for name in edited if name != "rate_scale"]:
        return (
            f"{listing(fixed)} cannot change during a test, so nothing was changed. "
            "Use Rate Scale, or stop and start a new test."
        )
    return _problem_with_scale(form, least=0)


def on_idle_users(form: Form, options: Any) -> str | None:
    """For a test in which no workload has a `rate_per_user`."""
    if form.get("user_count", "") in ("", str(options.num_users)):
        return None
    return (
        "The number of users cannot change this load, as no workload has a 'rate_per_user'. Use Rate Scale."
    )


def _problem_with_scale(form: Form, least: float) -> str | None:
    try:
        if least <= float(form.get("rate_scale", 1)) < 1e6:
            return None
    except ValueError:
        pass
    return f"Rate Scale multiplies every rate. Give a number like 1 or 2.5, and not '{form['rate_scale']}'."


def _label(name: str) -> str:
    return name.replace("_", " ").title()
