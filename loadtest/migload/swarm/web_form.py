"""The web UI's form: what it may start or change, and which settings it shows."""

import io
import math
from collections.abc import Mapping
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any, NamedTuple

from migload.common.errors import BadInput
from migload.common.wording import listing
from migload.load.messages import RunStatus
from migload.run.flagged import flagged_scenario
from migload.run.flags import FLAGS, RunFlags
from migload.scenario.files import build_scenario
from migload.scenario.limits import check_files

Form = Mapping[str, str]

_FORM_FLAGS = tuple(name for name, flag in FLAGS.items() if flag.in_web_form)
# The fields that make the scenario. Each comes after those that it makes no sense without.
_IN_ORDER = tuple(
    dict.fromkeys(("scenario", "rate", "concurrency", "model", "host", *_FORM_FLAGS, "run_time"))
)
_EDITABLE = ("num_users", "spawn_rate", "rate_scale")
_MOST = 1e6
_IDLE_USERS = "The number of users does not set this load, as no workload has a 'rate_per_user'."


class Refusal(NamedTuple):
    field: str
    message: str


class WebForm:
    """Locust keeps the settings in its options. An edit lasts until the end of its test."""

    def __init__(self, environment: Any) -> None:
        self._environment, self._options = environment, environment.parsed_options
        self._begun_with: dict[str, Any] = {}

    def begin_test(self) -> None:
        self._begun_with = {name: getattr(self._options, name) for name in _EDITABLE}

    def end_test(self) -> None:
        vars(self._options).update(self._begun_with)

    def values(self, run_time: str | None) -> dict[str, Any]:
        """By field: those in force during a test, and after it those that it began with."""
        options = self._options
        return {name: getattr(options, name) for name in _FORM_FLAGS} | {
            "user_count": options.num_users or 1,
            "spawn_rate": options.spawn_rate or 1,
            "host": self._environment.host or "",
            "run_time": run_time or "",
            "profile": self._environment.profile or "",
        }

    def refuse_start(self, form: Form, values: Mapping[str, Any]) -> Refusal | None:
        """A field that a script leaves out keeps its value."""
        given = {**values, **form}
        if given["host"] and self._options.emulate:
            return Refusal("host", "Host names running servers, and --emulate starts its own. Clear Host.")
        return self._bad_number(form, may_pause=False) or _first_bad(given)

    def refuse_edit(self, form: Form, values: Mapping[str, Any], status: RunStatus) -> Refusal | None:
        for name in (name for name in _IN_ORDER if name != "rate_scale"):
            if form.get(name, values[name]) != values[name]:
                return Refusal(
                    name,
                    f"{name.replace('_', ' ').title()} cannot change during a test, so nothing was changed. "
                    "Stop, and start a new test.",
                )
        if refusal := self._bad_number(form, may_pause=True):
            return refusal
        edited = {name for name in form.keys() & values.keys() if _number(form[name]) != values[name]}
        if "rate_scale" in edited and not status.open_loop:
            closed = f"{_keeping(status)} Stop, and start a new test with another Concurrency."
            early = "Rate Scale can change once the servers have started and the load has begun."
            return Refusal("rate_scale", closed if status.closed_loops else early)
        for name in ("user_count", "spawn_rate") if self._users_idle(status) else ():
            if name in edited:
                return Refusal(name, _IDLE_USERS + " Use Rate Scale." * status.open_loop)
        return None

    def notices(self, status: RunStatus) -> list[str]:
        """For the settings of a running test that do less than they seem to."""
        options = self._options
        applies = {
            _IDLE_USERS: self._users_idle(status) and (options.num_users or 1) > 1,
            _keeping(status): status.closed_loops
            and {options.rate_scale, self._begun_with["rate_scale"]} != {1},
            "Profile only labels Locust's own report. A scenario names its 'profile' itself.": (
                self._environment.profile
            ),
        }
        return [notice for notice, shown in applies.items() if shown]

    def _users_idle(self, status: RunStatus) -> bool:
        """Another locustfile may bring users of its own."""
        return bool(status.workloads) and not status.per_user and not self._environment.user_classes[1:]

    def _bad_number(self, form: Form, *, may_pause: bool) -> Refusal | None:
        scale, users, ramp = (
            _number(form.get(key, "1")) for key in ("rate_scale", "user_count", "spawn_rate")
        )
        if not (0 < scale < _MOST or (may_pause and scale == 0)):
            advice = f"Give a number like 1 or 2.5, and not '{form['rate_scale']}'."
            return Refusal("rate_scale", f"Rate Scale multiplies every rate. {advice}")
        if self._environment.shape_class:
            return None
        if not (1 <= users < _MOST and form.get("user_count", "1").isdecimal()):
            advice = " To pause the load, set Rate Scale to 0." * may_pause
            return Refusal("user_count", f"Give a whole number of users, from 1 to {_MOST - 1:,.0f}.{advice}")
        return None if 0 < ramp < math.inf else Refusal("spawn_rate", "Give a ramp-up above 0.")


def _first_bad(values: Mapping[str, Any]) -> Refusal | None:
    """Leave fields out, from the last one, until the rest make a scenario."""
    given, refusal = {name: values[name] for name in _IN_ORDER if values[name]}, None
    while given:
        try:
            # The run itself prints the notices.
            with redirect_stderr(io.StringIO()):
                _check(**given)
            break
        except BadInput as error:
            refusal = Refusal(given.popitem()[0], str(error).removeprefix("flags: "))
    return refusal


def _check(scenario: str = "", rate_scale: str = "1", run_time: str | None = None, **texts: Any) -> None:
    file = Path(scenario) if scenario else None
    flags = RunFlags(file, rate_scale=float(rate_scale), duration=run_time, **texts)
    # The demo's own scenario takes measuring.
    made = flagged_scenario(flags, lambda: build_scenario({"workloads": [{"model": "demo", "rate": 1}]}))
    check_files(made)
    if flags.scenario or flags.model:
        made.layout_name(flags.layout)


def _keeping(status: RunStatus) -> str:
    loops = listing([f"'{name}' keeps {count:,} in flight" for name, count in status.closed_loops])
    return f"Rate Scale cannot change a concurrency during a test: {loops}."


def _number(text: str) -> float:
    with suppress(ValueError):
        return float(text)
    return math.nan
