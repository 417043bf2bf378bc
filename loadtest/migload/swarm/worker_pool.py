"""The master's view of the workers in one run. A Locust with no workers is its own one worker."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gevent.event
from locust.runners import STATE_MISSING, MasterRunner

from migload.common.channel import Message
from migload.load import messages
from migload.swarm.peers import TO_WORKER, send

_CLOCK_ROUNDS = 8
_CLOCK_TIMEOUT_S = 10


def _clock_offset_ns(exchanges: list[tuple[int, int, int]]) -> int:
    """Their clock minus ours, from (asked, their time, answered). The quickest exchange is used."""
    asked_ns, theirs_ns, answered_ns = min(exchanges, key=lambda exchange: exchange[2] - exchange[0])
    return theirs_ns - (asked_ns + answered_ns) // 2


class WorkerPool:
    def __init__(self, runner: Any, report: Callable[[Message], None]) -> None:
        self._runner = runner
        self._report = report
        self._ids: list[str | None] = [None]
        if isinstance(runner, MasterRunner):
            self._ids = [client.id for client in runner.clients.all if client.state != STATE_MISSING]
        self._offsets_ns = [0] * len(self._ids)
        self._exchanges: dict[int, list[tuple[int, int, int]]] = {}
        self._answered = gevent.event.Event()
        self._unready = set(range(len(self._ids)))
        self._active = set(self._unready)

    def prepare(self, order: messages.Prepare) -> None:
        for worker, client_id in enumerate(self._ids):
            offset_ns = self._measure_offset_ns(worker) if client_id else 0
            if offset_ns is None:
                self.from_worker(messages.Failed(worker, f"{client_id} runs another locustfile."))
                return
            self._offsets_ns[worker] = offset_ns
        for worker in range(len(self._ids)):
            self._send(worker, replace(order, worker=worker, workers=len(self._ids)))

    def start(self, origin_ns: int) -> None:
        """Each engine gets the same moment on its own clock, and counts its records from there."""
        for worker, offset_ns in enumerate(self._offsets_ns):
            self._send(worker, messages.Start(origin_ns + offset_ns))

    def broadcast(self, message: Message) -> None:
        for worker in sorted(self._active):
            self._send(worker, message)

    def from_worker(self, message: Message) -> None:
        match message:
            case messages.ClockReading():
                self._exchanges[message.worker].append(
                    (message.asked_ns, message.worker_ns, time.monotonic_ns())
                )
                self._answered.set()
            case messages.EngineReady():
                self._unready.discard(message.worker)
                if not self._unready:
                    self._report(messages.AllReady(len(self._ids)))
            case messages.RecordBatch() | messages.UserCount():
                self._report(message)
            case messages.Finished() | messages.Failed() if message.worker in self._active:
                self._active.discard(message.worker)
                self._report(message)

    def check(self) -> None:
        """Report the workers that have quit, or that Locust has stopped hearing from."""
        for worker in sorted(self._active):
            if client_id := self._ids[worker]:
                client = self._runner.clients.get(client_id)
                if client is None or client.state == STATE_MISSING:
                    self.from_worker(messages.Failed(worker, f"{client_id} quit or went silent"))

    def _measure_offset_ns(self, worker: int) -> int | None:
        """A worker that has just connected may miss a question, so each answer says when it was asked."""
        exchanges = self._exchanges.setdefault(worker, [])
        deadline = time.monotonic() + _CLOCK_TIMEOUT_S
        while len(exchanges) < _CLOCK_ROUNDS and time.monotonic() < deadline:
            self._answered.clear()
            self._send(worker, messages.ClockReading(worker, asked_ns=time.monotonic_ns()))
            self._answered.wait(0.25)
        return _clock_offset_ns(exchanges) if exchanges else None

    def _send(self, worker: int, message: Message) -> None:
        send(self._runner, TO_WORKER, message, self._ids[worker])
