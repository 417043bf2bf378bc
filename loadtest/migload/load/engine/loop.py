"""The engine process: the timed loop, free of gevent. It plays each job that its Locust worker sends."""

import gc
import resource
import sys
from contextlib import suppress
from time import monotonic_ns
from typing import Final

from migload.common.channel import Channel, Closed, Message, encode
from migload.common.errors import MigloadError
from migload.common.plain import from_plain
from migload.common.units import NS_PER_MS, NS_PER_S
from migload.load import messages
from migload.load.engine.flow import EngineState
from migload.load.engine.recorder import Recorder
from migload.load.engine.steps import open_flows
from migload.load.job import Job
from migload.load.poller import Poller, ask_for_prompt_wakeups
from migload.load.schedules.pacing import FAR_NS

_REPORT_NS: Final = 250 * NS_PER_MS
_SWEEP_NS: Final = 20 * NS_PER_MS
# A sweep waits up to this long for a gap between two sends that it fits into.
_SWEEP_WAIT_NS: Final = 10 * NS_PER_MS
_SWEEP_GAP_NS: Final = 500_000
# We notice a stall of our own by waking late. One that ends within a sleep passes as the server's latency.
_LONGEST_SLEEP_NS: Final = 5 * NS_PER_MS
# Requests sent between two looks at the responses, when we are behind.
_BURST: Final = 64
_MAX_UNSENT_BYTES: Final = 64 << 20
# Beside a `max_in_flight` of this many, the answers that have yet to be read are nothing.
_ROOMY: Final = 10_000
_HIGHEST_DEFERRED: Final = 99


class Engine:
    def __init__(self, channel: Channel, job: Job, worker: int, workers: int) -> None:
        self._channel = channel
        self._poller = Poller(patient=not (_answers_steer(job) or _far_tail_counts(job)))
        self._state = EngineState(
            job, worker, workers, self._poller, Recorder(job.accesses), [0] * len(job.addresses)
        )
        self._flows = open_flows(self._state)
        self._unsent = bytearray()
        self._end_ns = self._give_up_ns = self._next_report_ns = FAR_NS
        self._poller.watch(channel.socket, self._read_messages)

    def run(self) -> None:
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        self._channel.send(messages.EngineReady(self._state.worker))
        self._channel.socket.setblocking(False)
        self._loop()
        for flow in self._flows:
            flow.close()
        self._report(self._end_ns)
        self._poller.close()
        self._channel.socket.setblocking(True)
        self._channel.socket.sendall(self._unsent)
        end_ns = max(0, self._end_ns - self._state.origin_ns)
        scheduled = sum(flow.scheduled for flow in self._flows)
        self._channel.send(
            messages.Finished(self._state.worker, scheduled, end_ns, list(self._state.warnings))
        )

    def _loop(self) -> None:
        due, flows, poll = self._state.due, self._flows, self._poller.poll
        next_sweep_ns = 0
        while True:
            now_ns = monotonic_ns()
            burst = _BURST
            while due and (next_ns := due[0][0]) <= now_ns and next_ns < self._end_ns and burst:
                flows[due[0][1]].arrive(next_ns)
                burst -= 1
            next_ns = due[0][0] if due and due[0][0] < self._end_ns else FAR_NS
            sweeping = now_ns >= next_sweep_ns + (0 if next_ns - now_ns > _SWEEP_GAP_NS else _SWEEP_WAIT_NS)
            poll(now_ns if sweeping else min(next_ns, now_ns + _LONGEST_SLEEP_NS))
            # Only after a look at the sockets, so that a stall of ours does not time requests out.
            if sweeping:
                next_sweep_ns = now_ns + _SWEEP_NS
                if self._sweep(now_ns):
                    return

    def _sweep(self, now_ns: int) -> bool:
        """Time requests out, and hand records back. True once the run is over."""
        self._poller.look()
        for flow in self._flows:
            flow.expire(now_ns)
        for chore in self._poller.chores:
            chore(now_ns)
        due = self._state.due
        next_ns = due[0][0] if due else FAR_NS
        if now_ns >= self._next_report_ns:
            self._next_report_ns = now_ns + _REPORT_NS
            opened = [since_ns for flow in self._flows if (since_ns := flow.open_since_ns())]
            self._report(min(now_ns, next_ns, *opened))
        drained = next_ns >= self._end_ns and not any(flow.busy for flow in self._flows)
        return now_ns >= self._give_up_ns or (now_ns >= self._end_ns and drained)

    def _report(self, settled_ns: int) -> None:
        """Every request scheduled before `settled_ns` has been reported."""
        state = self._state
        rows, errors = state.recorder.take()
        now_ns, flows = monotonic_ns(), self._flows
        batch = messages.RecordBatch(
            state.worker,
            rows,
            errors,
            settled_ns - state.origin_ns,
            at_ns=now_ns - state.origin_ns,
            scheduled=[flow.scheduled for flow in flows],
            open_counts=[flow.in_flight for flow in flows],
            open_rows=b"".join(flow.open_rows(now_ns) for flow in flows if flow.in_flight),
            open_texts=[flow.open_texts() for flow in flows],
        )
        self._unsent += encode(batch)
        if len(self._unsent) > _MAX_UNSENT_BYTES:
            raise MigloadError("Locust stopped taking records. Use more --processes, or a lower rate.")
        self._write()

    def _write(self) -> None:
        connection = self._channel.socket
        with suppress(BlockingIOError):
            del self._unsent[: connection.send(self._unsent)]
        self._poller.watch(connection, self._read_messages, self._write if self._unsent else None)

    def _read_messages(self) -> None:
        while message := self._channel.receive(0):
            self._handle(message)

    def _handle(self, message: Message) -> None:
        state = self._state
        match message:
            case messages.Start():
                state.origin_ns = self._next_report_ns = message.origin_ns
                self._end_ns = self._planned_end_ns(state.job.warmup_s)
                for flow in self._flows:
                    flow.start()
                    flow.retune(1.0, message.users)
            case messages.Prolong():
                self._end_ns = self._planned_end_ns(message.warmup_s)
                for flow in self._flows:
                    flow.prolong(message.warmup_s)
            case messages.Tune():
                for flow in self._flows:
                    flow.retune(message.scale, message.users)
            case messages.Route():
                for flow in self._flows:
                    flow.route_around(message.down)
            case messages.Stop():
                now_ns = monotonic_ns()
                self._end_ns = min(self._end_ns, max(now_ns, state.origin_ns + message.at_ns))
                if message.drain_s is not None:
                    behind_ns = state.due[0][0] if state.due else FAR_NS
                    self._end_ns = min(self._end_ns, behind_ns)
                    self._give_up_ns = min(self._give_up_ns, now_ns + round(message.drain_s * NS_PER_S))

    def _planned_end_ns(self, warmup_s: float) -> int:
        if (duration_s := self._state.job.duration_s) is None:
            return FAR_NS
        return self._state.origin_ns + round((warmup_s + duration_s) * NS_PER_S)


def _answers_steer(job: Job) -> bool:
    """Whether an answer may decide when or where a request is sent, or that it is dropped."""
    return job.max_in_flight < _ROOMY or any(
        flow.concurrency or flow.after or flow.sessions or flow.routing == "least-outstanding"
        for flow in job.flows
    )


def _far_tail_counts(job: Job) -> bool:
    """About one deferred answer in 500 has the time of a PING after it, which a bound past P99 would feel."""
    return any(flow.highest_percentile > _HIGHEST_DEFERRED for flow in job.flows)


def main() -> None:
    channel = Channel.inherited(int(sys.argv[1]))
    # The usual soft limit of 1,024 descriptors is there only to protect `select`.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with suppress(Closed):
        while _play_next(channel):
            pass


def _play_next(channel: Channel) -> bool:
    """Wait for a job, and play it. False if that failed. Orders for the run before may still come first."""
    while not isinstance(order := channel.receive(), messages.Prepare):
        pass
    try:
        job = from_plain(Job, order.job).shared_by(order.workers)
        engine = Engine(channel, job, order.worker, order.workers)
        ask_for_prompt_wakeups()
        engine.run()
    except (MigloadError, OSError) as error:
        channel.send(messages.Failed(order.worker, str(error)))
        return False
    return True
