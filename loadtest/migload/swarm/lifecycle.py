"""Fits runs into the life of a Locust master or local runner: its flags, signals, web UI and exit."""

import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gevent

from migload.common.channel import Message
from migload.common.errors import BadInput, Exit
from migload.common.progress import report_failure
from migload.swarm.patches import end_csv_writer_on_quit, end_spawning, take_run_time
from migload.swarm.peers import TO_MASTER, listen, on_ctrl_z
from migload.swarm.relay import RunRelay, start_relay

if TYPE_CHECKING:
    from migload.swarm.live_page import LivePage

# Locust rewrites its CSV files once a second, and not again as it exits.
_CSV_INTERVAL_S = 1.2


class LocustLifecycle:
    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._options = environment.parsed_options
        self._run: RunRelay | None = None
        self._quitting = self._in_test = False
        self._run_time: str | None = None
        self._page = _live_page(environment, lambda: self._run_time) if environment.web_ui else None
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
        if not environment.web_ui:
            self._prepare_headless()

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
        if self._page and not self._in_test:
            self._run = self._page.begin_test()
            gevent.spawn(self._after, self._run, gevent.getcurrent())
        self._in_test = True
        assert self._run
        self._run.begin_test()
        if self._page and self._run.done.is_set():
            # Users that were spawned now could outlive the stop.
            raise gevent.GreenletExit

    def _on_test_stopping(self, **_: Any) -> None:
        if self._run:
            shape = self._environment.shape_class
            self._run.halt(planned=shape is not None and shape.tick() is None)

    def _after(self, run: RunRelay, spawning: Any = None) -> None:
        run.done.wait()
        if self._page:
            self._page.end_test(run)
        if self._options.csv_prefix:
            gevent.sleep(_CSV_INTERVAL_S)
        if self._quitting:
            return
        if not self._page:
            if not self._in_test:
                # Locust is still waiting for workers, in a loop that nothing but an exit ends.
                self._leave_early()
            self._quit()
            return
        end_spawning(self._environment.web_ui, spawning)
        self._environment.runner.stop()
        self._in_test = False
        self._page.allow_next_test()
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


def _live_page(environment: Any, run_time: Callable[[], str | None]) -> "LivePage":
    from migload.swarm.live_page import LivePage

    try:
        return LivePage(environment, run_time)
    except BadInput as error:
        environment.runner.quit()
        sys.exit(report_failure(error))
