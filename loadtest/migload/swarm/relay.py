"""One run as Locust's master sees it: a relay between the supervisor and the workers."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from typing import Any

import gevent
import gevent.event

from migload.common import progress
from migload.common.channel import SUPERVISOR_VARIABLE, Channel, Closed, Message
from migload.common.errors import Exit
from migload.common.processes import own_command
from migload.common.units import NS_PER_S
from migload.load import messages
from migload.swarm.options import repeating_command, run_flags
from migload.swarm.peers import start_module
from migload.swarm.statistics import StatisticsFeed
from migload.swarm.worker_pool import WorkerPool

_MOST_REMEMBERED = 600


def start_relay(environment: Any, run_time: str | None) -> "RunRelay":
    """Join the supervisor that started this Locust, or start one for a bare `locust -f`."""
    if descriptor := os.environ.get(SUPERVISOR_VARIABLE):
        channel = Channel.inherited(int(descriptor))
        channel.send(messages.Hello())
        return RunRelay(environment, channel)
    options = environment.parsed_options
    stdout = sys.stderr.fileno() if options.json else None
    supervisor, channel = start_module("migload.cli.supervisor", stdout=stdout)
    flags, shaped = run_flags(options, environment.host, run_time), environment.shape_class is not None
    command = repeating_command(flags, options, shaped=shaped) if environment.web_ui else own_command()
    channel.send(messages.RunRequest(flags, shaped or not options.headless, command))
    return RunRelay(environment, channel, supervisor)


class RunRelay:
    def __init__(
        self, environment: Any, channel: Channel, supervisor: subprocess.Popen[bytes] | None = None
    ) -> None:
        """`supervisor` is given where it is our child."""
        self.status = messages.RunStatus("starting servers")
        self.history: list[messages.RunStatus] = []
        """For the web UI's charts: the statuses so far, evenly thinned."""
        self._statuses, self._stride = 0, 1
        self.result = messages.Done(Exit.NOT_MEASURED)
        self.prepared, self.started, self.done = (gevent.event.Event() for _ in range(3))
        self._environment, self._channel, self._supervisor = environment, channel, supervisor
        self._listening, self._test_begun = gevent.event.Event(), gevent.event.Event()
        self._interrupted = False
        self._pool: WorkerPool | None = None
        self._feed: StatisticsFeed | None = None
        self._first_scale = self._scale = environment.parsed_options.rate_scale
        gevent.spawn(self._listen)
        gevent.spawn(self._watch)

    @property
    def loading(self) -> bool:
        return self.started.is_set() and not self.done.is_set()

    def begin_test(self) -> None:
        """Locust is about to spawn its users, so its workers are there. They wait for the engines."""
        self._test_begun.set()
        while not gevent.wait([self.started, self.done], timeout=0.05, count=1):
            if self._environment.shape_class:
                self._environment.shape_class.reset_time()

    def from_worker(self, message: Message) -> None:
        if self._pool and not self.done.is_set():
            self._pool.from_worker(message)

    def halt(self, *, planned: bool) -> None:
        """Locust is stopping the test. A shape's end is planned, and the Stop button is not."""
        if not self.started.is_set():
            self.interrupt()
        elif not self.done.is_set():
            if self._pool:
                self._pool.check()
            self._channel.send(messages.Halt(planned))
        self.done.wait()

    def interrupt(self, number: int = signal.SIGTERM) -> None:
        if not self._interrupted and not self.done.is_set():
            self._interrupted = True
            if self._supervisor:
                gevent.wait([self._listening, self.done], count=1)
                self._supervisor.send_signal(number)
            else:
                self._channel.send(messages.Halt(planned=False))
        self.done.wait()

    def dismiss(self) -> None:
        """Let the supervisor print its verdict and end."""
        self._channel.close()
        if self._supervisor:
            self._supervisor.wait()

    def _listen(self) -> None:
        try:
            while not isinstance(message := self._channel.receive(), messages.Done):
                self._from_supervisor(message)
            self.result = message
        except Closed:
            progress.warn("The supervisor died. `migload report DIR` recovers what it had measured.")
        finally:
            if self._pool:
                self._pool.broadcast(messages.Dismiss())
            self.status = replace(self.status, state="finished")
            self.done.set()

    def _from_supervisor(self, message: Message | None) -> None:
        match message:
            case messages.Hello():
                self._listening.set()
            case messages.RunStatus():
                self.status = message
                if self._environment.web_ui and message.state != "finished":
                    self._remember(message)
            case messages.Prepare():
                self._feed = StatisticsFeed(self._environment, message)
                gevent.spawn(self._prepare_workers, message)
            case messages.Start() if self._pool and self._feed:
                self._pool.start(message.origin_ns)
                self._environment.stats.reset_all()
                self._feed.origin_s = time.time() + (message.origin_ns - time.monotonic_ns()) / NS_PER_S
                self.started.set()
            case messages.Prolong() if self._pool and self._feed:
                self._pool.broadcast(message)
                self._feed.prolong(message.warmup_s)
            case Message() if self._pool:
                self._pool.broadcast(message)

    def _remember(self, status: messages.RunStatus) -> None:
        if len(self.history) == _MOST_REMEMBERED:
            self.history, self._stride = self.history[::2], 2 * self._stride
        if self._statuses % self._stride == 0:
            self.history.append(status)
        self._statuses += 1

    def _prepare_workers(self, order: messages.Prepare) -> None:
        self.prepared.set()
        self._test_begun.wait()
        if not self.done.is_set():
            self._pool = WorkerPool(self._environment.runner, self._report)
            self._pool.prepare(order)

    def _report(self, message: Message) -> None:
        self._channel.send(message)
        if isinstance(message, messages.RecordBatch) and self._feed:
            self._feed.add(message)

    def _watch(self) -> None:
        while not self.done.wait(0.25):
            if not self._pool:
                continue
            self._pool.check()
            scale = self._environment.parsed_options.rate_scale
            if self.started.is_set() and scale != self._scale and 0 <= scale < 1e6:
                self._scale = scale
                rescale = messages.Rescale(scale / self._first_scale, self._first_scale)
                self._pool.broadcast(rescale)
                self._channel.send(rescale)
