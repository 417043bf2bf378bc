"""What a locustfile imports. Importing it adds migload's options and listeners to Locust."""

import os
import signal
from typing import Any

import gevent
from locust import User, events, task
from locust.runners import MasterRunner, WorkerRunner

from migload.common.channel import SUPERVISOR_VARIABLE
from migload.swarm.options import add_options
from migload.swarm.patches import time_heartbeats_monotonically
from migload.swarm.peers import on_ctrl_z
from migload.swarm.worker import Worker


class TritonUser(User):
    """Owns one stream of each `rate_per_user` workload while it lives. The engine keeps their time."""

    _worker: Worker

    def on_start(self) -> None:
        self._worker.count_users(+1)

    def on_stop(self) -> None:
        self._worker.count_users(-1)

    @task
    def stream(self) -> None:
        gevent.sleep(1)


def _on_init(environment: Any, **_: Any) -> None:
    runner = environment.runner
    if not isinstance(runner, MasterRunner):
        TritonUser._worker = Worker(runner)
    if isinstance(runner, WorkerRunner):
        _follow_master(environment, TritonUser._worker)
    else:
        from migload.swarm.lifecycle import LocustLifecycle

        LocustLifecycle(environment)
        if isinstance(runner, MasterRunner) and environment.parsed_options.processes:
            _await_forks(runner, environment.parsed_options.expect_workers)


def _await_forks(runner: MasterRunner, count: int) -> None:
    """They connect in a moment, and Locust would look for them only once a second."""
    with gevent.Timeout(1, False):
        while len(runner.clients.ready) < count:
            gevent.sleep(0.01)


def _follow_master(environment: Any, worker: Worker) -> None:
    # A forked worker that kept this open would hide its master's death from the supervisor.
    if descriptor := os.environ.pop(SUPERVISOR_VARIABLE, None):
        os.close(int(descriptor))
    environment.process_exit_code = 0
    environment.events.quitting.add_listener(lambda **_: worker.leave())
    # Locust handles SIGTERM in a greenlet of its own, whereas Ctrl-C would land in the middle of any.
    gevent.signal_handler(signal.SIGINT, os.kill, os.getpid(), signal.SIGTERM)
    on_ctrl_z(lambda: worker.running, lambda: os.kill(os.getpid(), signal.SIGTERM))
    time_heartbeats_monotonically(environment)
    if environment.parsed_options.processes:
        gevent.spawn(_end_with_parent, os.getppid(), worker)


def _end_with_parent(parent: int, worker: Worker) -> None:
    while os.getppid() == parent:
        gevent.sleep(0.5)
    worker.end_engine()
    os._exit(1)


events.init_command_line_parser.add_listener(add_options)  # type: ignore[no-untyped-call]
events.init.add_listener(_on_init)  # type: ignore[no-untyped-call]
