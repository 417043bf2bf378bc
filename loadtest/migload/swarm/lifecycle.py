"""Fits runs into the life of a Locust master or local runner: its flags, signals, web UI and exit."""

import logging
import signal
import sys
from collections.abc import Mapping
from typing import Any

import gevent

from migload.common.channel import Message
from migload.common.errors import BadInput, Exit
from migload.common.progress import report_failure
from migload.load.messages import Done, RunStatus
from migload.swarm.options import on_idle_users, problem_with_edit, problem_with_start
from migload.swarm.patches import end_csv_writer_on_quit, guard_buttons, keep_form_current, take_run_time
from migload.swarm.peers import TO_MASTER, listen, on_ctrl_z
from migload.swarm.relay import RunRelay, start_relay

# Locust rewrites its CSV files once a second, and not again as it exits.
_CSV_INTERVAL_S = 1.2


class LocustLifecycle:
    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._options = environment.parsed_options
        self._run: RunRelay | None = None
        self._quitting = self._in_test = False
        self._run_time: str | None = None
        self._reports: list[str] = []
        self._notice: str | None = None
        if environment.web_ui:
            guard_buttons(environment.web_ui, self._refuse, self._on_stop_button)
        take_run_time(environment, lambda run_time: setattr(self, "_run_time", run_time))
        end_csv_writer_on_quit(environment)
        listen(environment.runner, TO_MASTER, self._from_worker)
        events = environment.events
        events.test_start.add_listener(self._on_test_start)
        events.test_stopping.add_listener(self._on_test_stopping)
        events.quitting.add_listener(self._on_quitting)
        events.quit.add_listener(lambda **_: self._run and self._run.dismiss())
        # A KeyboardInterrupt would land in whichever greenlet happened to run, and could lose records.
        for number in (signal.SIGINT, signal.SIGTERM):
            gevent.signal_handler(number, self._on_signal)
        on_ctrl_z(lambda: bool(self._run and self._run.loading), lambda: self._on_signal(signal.SIGTSTP))
        if environment.web_ui:
            self._prepare_web_ui()
        else:
            self._prepare_headless()

    def _prepare_web_ui(self) -> None:
        from migload.scenario.files import load_scenario
        from migload.swarm.web_tab import add_slo_tab

        try:
            if self._options.scenario:
                load_scenario(self._options.scenario).layout_name(self._options.layout or None)
        except BadInput as error:
            self._environment.runner.quit()
            sys.exit(report_failure(error))
        add_slo_tab(self._environment, self._snapshot)
        keep_form_current(self._environment.web_ui, self._options)

    def _refuse(self, form: Mapping[str, str]) -> str | None:
        if self._run and not self._run.done.is_set():
            # The Edit dialog closes whatever the answer is, so the page shows this one too.
            problem = problem_with_edit(form, self._options)
            self._notice = problem or (
                None if self._run.status.per_user else on_idle_users(form, self._options)
            )
            return problem
        self._notice = None
        return problem_with_start(form, self._options)

    def _on_stop_button(self) -> None:
        self._notice = None
        if self._run and not self._run.started.is_set():
            self._run.interrupt()

    def _prepare_headless(self) -> None:
        """Bring the servers up before Locust starts its clocks and prints its tables."""
        self._run = run = start_relay(self._environment, self._run_time)
        gevent.wait([run.prepared, run.done], count=1)
        if run.done.is_set():
            self._leave_early()
        gevent.spawn(self._after, run)

    def _leave_early(self) -> None:
        assert self._run
        self._quitting = True
        self._environment.runner.quit()
        self._run.dismiss()
        sys.exit(self._run.result.exit_status)

    def _from_worker(self, message: Message) -> None:
        if self._run:
            self._run.from_worker(message)

    def _on_test_start(self, **_: Any) -> None:
        if self._run is None or (self._run.done.is_set() and not self._in_test and self._environment.web_ui):
            if self._run and self._options.out:
                logging.info("--out holds the first run, so this one goes to a new folder under results/.")
                self._options.out = ""
            self._run = start_relay(self._environment, self._run_time)
            gevent.spawn(self._after, self._run)
        self._in_test = True
        self._run.begin_test()

    def _on_test_stopping(self, **_: Any) -> None:
        if self._run:
            shape = self._environment.shape_class
            self._run.halt(planned=shape is not None and shape.tick() is None)

    def _after(self, run: RunRelay) -> None:
        run.done.wait()
        self._notice = None
        self._reports += filter(None, [run.result.report])
        if self._options.csv_prefix:
            gevent.sleep(_CSV_INTERVAL_S)
        if self._quitting:
            return
        if not self._environment.web_ui:
            if not self._in_test:
                # Locust is still waiting for workers, in a loop that nothing but an exit ends.
                self._leave_early()
            self._quit()
            return
        # Let `test_start` return first, or Locust would go on to spawn its users after the stop.
        gevent.sleep(0.1)
        self._environment.runner.stop()
        self._in_test = False
        run.dismiss()
        if self._options.autostart and self._options.autoquit != -1:
            gevent.sleep(self._options.autoquit)
            self._quit()

    def _on_signal(self, number: int = signal.SIGTERM) -> None:
        if self._run:
            self._run.interrupt(number)
        if self._environment.web_ui:
            self._quit()

    def _quit(self) -> None:
        if not self._quitting:
            self._quitting = True
            self._environment.runner.quit()
            if self._environment.web_ui:
                self._environment.web_ui.stop()

    def _on_quitting(self, **_: Any) -> None:
        self._quitting = True
        if self._run:
            self._run.interrupt()
        self._environment.process_exit_code = self._run.result.exit_status if self._run else Exit.OK

    def _snapshot(self) -> dict[str, Any]:
        status, result = (
            (self._run.status, self._run.result) if self._run else (RunStatus("idle"), Done(Exit.OK))
        )
        ending = {key: getattr(result, key) for key in ("verdict", "report", "error", "answer", "partial")}
        page = {"reports": self._reports, "notice": self._notice, "host": self._environment.host or ""}
        return vars(status) | ending | page
