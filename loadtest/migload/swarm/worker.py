"""A Locust worker's part: it owns an engine, tells it how many users it has, and passes its records on."""

import subprocess
import time
from dataclasses import replace
from typing import Any

import gevent

from migload.common.channel import Channel, Closed, Message
from migload.common.imports import NO_BLAS_THREADS
from migload.load import messages
from migload.swarm.peers import TO_MASTER, TO_WORKER, listen, send, start_module

_LEAVE_S = 4


def _start_engine() -> tuple[subprocess.Popen[bytes], Channel]:
    return start_module("migload.load.engine", env=NO_BLAS_THREADS)


class Worker:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._number = self._users = 0
        self._scale = 1.0
        self.running = False
        self._engine: subprocess.Popen[bytes] | None
        self._channel: Channel | None
        # It loads while the supervisor prepares the first job.
        self._engine, self._channel = _start_engine()
        self._relay: Any = None
        listen(runner, TO_WORKER, self._from_master)

    def count_users(self, change: int) -> None:
        self._users += change
        self._tune()
        self._tell_users()

    def leave(self) -> None:
        """Stay for the end of a run that the master is stopping too, and then end the engine."""
        if self._relay is not None and self.running:
            self._relay.join(_LEAVE_S)
        self.end_engine()

    def end_engine(self) -> None:
        if self._engine:
            self._engine.kill()
        if self._relay is not None:
            self._relay.join()
        if self._engine and self._channel:
            self._channel.close()
            self._engine.wait()
        self._engine = self._channel = None

    def _from_master(self, message: Message) -> None:
        match message:
            case messages.ClockReading():
                send(self._runner, TO_MASTER, replace(message, worker_ns=time.monotonic_ns()))
            case messages.Prepare():
                self._number = message.worker
                idle = self._relay is None or self._relay.dead
                if not (self._engine and self._channel and idle and self._engine.poll() is None):
                    self.end_engine()
                    self._engine, self._channel = _start_engine()
                self._relay = gevent.spawn(self._pass_on, self._engine, self._channel, message)
            case messages.Dismiss():
                self.end_engine()
            case messages.Rescale():
                self._scale = message.scale
                self._tune()
            case messages.Start() if self._channel:
                self.running, self._scale = True, 1.0
                self._channel.send(replace(message, users=self._users))
                self._tell_users()
            case _ if self._channel:
                self._channel.send(message)

    def _tune(self) -> None:
        if self._channel and self.running:
            self._channel.send(messages.Tune(self._scale, self._users))

    def _tell_users(self) -> None:
        if self.running:
            send(self._runner, TO_MASTER, messages.UserCount(self._number, self._users))

    def _pass_on(self, engine: subprocess.Popen[bytes], channel: Channel, order: messages.Prepare) -> None:
        channel.send(order)
        # The job holds the payloads, which can be large.
        order.job.clear()
        try:
            while not isinstance(message := channel.receive(), messages.Finished | messages.Failed):
                assert message
                send(self._runner, TO_MASTER, message)
        except Closed:
            engine.kill()
            message = messages.Failed(order.worker, f"its engine process died (status {engine.wait()})")
        self.running = False
        # An engine that finished stays up for the next run.
        if isinstance(message, messages.Failed):
            engine.kill()
            engine.wait()
        send(self._runner, TO_MASTER, message)
