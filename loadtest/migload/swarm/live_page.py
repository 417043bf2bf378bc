"""Locust's web UI from one test to the next. Every browser tab shows the state that is kept here."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gevent.lock import Semaphore
from locust.runners import (
    STATE_INIT,
    STATE_RUNNING,
    STATE_SPAWNING,
    STATE_STOPPED,
)

from migload.common.errors import BadInput, Exit
from migload.common.files import check_unused
from migload.load.messages import Done, RunStatus
from migload.scenario.files import load_scenario
from migload.swarm.patches import forget_cached_statistics, guard_buttons, keep_page_current
from migload.swarm.relay import RunRelay, start_relay
from migload.swarm.web_form import Form, Refusal, WebForm
from migload.swarm.web_tab import add_slo_tab

_ON_RESET = "Reset empties only Locust's own tables. The SLO tab and the report cover the whole test."


class LivePage:
    def __init__(self, environment: Any, run_time: Callable[[], str | None]) -> None:
        """Raises `BadInput` for flags that no test could start with."""
        self._environment, self._options = environment, environment.parsed_options
        self._form, self._run_time = WebForm(environment), run_time
        self._run: RunRelay | None = None
        self._reports: list[str] = []
        self._in_test = self._was_reset = False
        self._beginning = Semaphore()
        """A button must wait for it, since Locust would kill the greenlet that starts the supervisor."""
        if self._options.scenario:
            load_scenario(self._options.scenario).layout_name(self._options.layout or None)
        self._check_out()
        guard_buttons(environment.web_ui, self._refuse, self._on_stop_button)
        keep_page_current(environment.web_ui, self._settings)
        add_slo_tab(environment, self._snapshot, lambda: self._run.history if self._run else [])
        environment.events.reset_stats.add_listener(lambda **_: setattr(self, "_was_reset", True))

    def begin_test(self) -> RunRelay:
        with self._beginning:
            self._form.begin_test()
            self._run = start_relay(self._environment, self._run_time())
            self._in_test, self._was_reset = True, False
        return self._run

    def end_test(self, run: RunRelay) -> None:
        self._form.end_test()
        self._reports += filter(None, [run.result.report])
        forget_cached_statistics(self._environment.web_ui)
        try:
            self._check_out()
        except BadInput:
            logging.info("--out holds this test, so any later ones go to new folders under results/.")
            self._options.out = ""

    def allow_next_test(self) -> None:
        self._in_test = False

    @property
    def _live_run(self) -> RunRelay | None:
        return self._run if self._run and not self._run.done.is_set() else None

    def _check_out(self) -> None:
        check_unused(Path(self._options.out) if self._options.out else None)

    def _refuse(self, form: Form) -> Refusal | None:
        self._beginning.wait()
        values = self._form.values(self._run_time())
        if run := self._live_run:
            return self._form.refuse_edit(form, values, run.status)
        if self._state() == STATE_RUNNING:
            return Refusal("user_count", "The test has ended. Start the next one once Locust has stopped.")
        return self._form.refuse_start(form, values)

    def _on_stop_button(self) -> None:
        self._beginning.wait()
        if self._run and not self._run.started.is_set():
            self._run.interrupt()

    def _state(self) -> str:
        """Locust's page keeps asking only while it spawns or runs, so that covers a test's two ends."""
        own = self._environment.runner.state
        if self._live_run:
            return STATE_RUNNING if own == STATE_RUNNING else STATE_SPAWNING
        if self._in_test or own not in (STATE_INIT, STATE_STOPPED):
            return STATE_RUNNING
        return STATE_STOPPED if self._run else STATE_INIT

    def _settings(self) -> dict[str, Any]:
        """What Locust's header and forms show. Only the form that starts a test has Host."""
        settings = self._form.values(self._run_time()) | {"state": self._state()}
        if (run := self._live_run) and run.status.servers:
            settings["host"] = ", ".join(run.status.servers)
        return settings

    def _snapshot(self) -> dict[str, Any]:
        status, result = (
            (self._run.status, self._run.result) if self._run else (RunStatus("idle"), Done(Exit.OK))
        )
        ending = {key: getattr(result, key) for key in ("verdict", "report", "error", "answer", "partial")}
        notices = self._form.notices(status) if self._live_run else []
        notices += [*[_ON_RESET] * self._was_reset, *status.warnings]
        page = {"reports": self._reports, "notice": "\n".join(notices) or None, "settings": self._settings()}
        return vars(status) | ending | page | {"host": self._environment.host or ""}
