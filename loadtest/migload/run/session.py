"""The supervisor's side of the load itself: start the engines, keep their records, and end the run."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from migload.common import progress
from migload.common.channel import Channel, Closed, Message
from migload.common.errors import CannotMeasure
from migload.common.signals import on_stop_signal
from migload.common.units import NS_PER_S
from migload.load import messages
from migload.run.active import ActiveRun
from migload.run.live import Progress
from migload.run.preemption import ServerWatch, Step
from migload.run.scoreboard import Scoreboard
from migload.run.statuses import status_line
from migload.scenario.schema import Scenario
from migload.telemetry.power.meter import PowerMeter

if TYPE_CHECKING:
    from migload.serving.server import Server

Watch = Callable[[Progress], bool]
"""Called once a second of the measured time. True ends the schedule early."""
Guard = Callable[[Progress], None]
"""Called once a second, in the warm-up and the drain too. What it raises ends the run at once."""

_READY_TIMEOUT_S = 120
# Time for a message to reach every worker, so that they act on it together.
_LEAD_S, _LONE_LEAD_S = 0.2, 0.05
_DRAIN_S = 1.5
_SILENCE_S = 20
_CTRL_Z = (
    "Ctrl-Z stopped the load and ended the run, since a measurement cannot be paused. "
    "To run in the background, start the command with &."
)


@dataclass(frozen=True)
class RunResources:
    meter: PowerMeter
    servers: Sequence["Server"] = ()
    steps: Sequence[Step] = ()
    quiet: bool = False
    remote: bool = False
    """The workers may be on other hosts."""


class Session:
    def __init__(
        self,
        channel: Channel,
        run: ActiveRun,
        scenario: Scenario,
        resources: RunResources,
        watch: Watch | None = None,
        guard: Guard | None = None,
    ) -> None:
        """If its manifest has no duration, the run lasts until Locust stops it."""
        self._channel, self._run, self._resources, self._watch = channel, run, resources, watch
        self._scenario, self._duration_s, self._guard = scenario, run.manifest.duration_s, guard
        self._per_user = any(workload.rate_per_user for workload in scenario.workloads)
        self._users: dict[int, int] = {}
        """By worker."""
        self._progress: Progress
        self._scoreboard: Scoreboard | None = None
        self._servers = ServerWatch(
            resources.servers, resources.steps, lambda down: channel.send(messages.Route(down))
        )
        self._origin_ns = 0
        self._heard_s: dict[int, float] = {}
        """When each worker that still runs last sent records."""
        self._endings: list[messages.Finished] = []
        self._stopping = self._cut_short = self._signalled = self._ctrl_z = False
        self._give_up_s = math.inf
        self._next_look_s = self._next_line_s = 1.0

    def prepare(self, order: messages.Prepare) -> None:
        """Have every worker start its engine and connect."""
        self._channel.send(order)
        try:
            reply = self._channel.receive(_READY_TIMEOUT_S)
        except Closed:
            raise CannotMeasure("Locust ended before the run began. See locust.log among the logs.") from None
        match reply:
            case messages.AllReady():
                self._heard_s = dict.fromkeys(range(reply.workers), 0.0)
                servers, keep = len(self._run.manifest.endpoints), self._watch is not None
                self._progress = Progress(self._scenario, reply.workers, servers, keep=keep)
                # A study's trials have neither a status line nor a page.
                if self._resources.remote or not self._resources.quiet:
                    self._scoreboard = Scoreboard(self._scenario, self._run.manifest, self._progress)
            case messages.Halt():
                raise KeyboardInterrupt
            case messages.Failed():
                raise CannotMeasure(f"The Locust workers could not start: {reply.cause}")
            case _:
                raise CannotMeasure(
                    "The Locust workers did not answer. Check that each runs this locustfile."
                )

    def run(self, on_start: Callable[[int], object]) -> None:
        """`on_start` is told when the least warm-up ends, on the monotonic clock.

        A stop signal waits until the engines have sent their last records, then raises `KeyboardInterrupt`.
        """
        with (
            on_stop_signal(lambda: setattr(self, "_signalled", True)),
            on_stop_signal(self._on_ctrl_z, [signal.SIGTSTP]),
        ):
            lead_s = _LEAD_S if len(self._heard_s) > 1 or self._resources.remote else _LONE_LEAD_S
            self._origin_ns = time.monotonic_ns() + round(lead_s * NS_PER_S)
            self._channel.send(messages.Start(self._origin_ns))
            on_start(self._origin_ns + round(self._scenario.warmup * NS_PER_S))
            self._run.start_clock(self._origin_ns, workers=len(self._heard_s))
            if self._scoreboard and self._resources.remote:
                self._show(self._scoreboard)
            try:
                while self._heard_s and self._now_s() < self._give_up_s:
                    self._turn()
            except Closed:
                if not self._signalled:
                    self._run.add_fault("Locust ended in the middle of the run. Its log may say why.")
            finally:
                self._servers.close()
                self._run.warn(*self._servers.warnings)
                cut_short = self._cut_short or self._signalled
                self._run.end_schedule(self._endings, self._servers.events, cut_short=cut_short)
        if self._ctrl_z:
            self._run.warn(_CTRL_Z)
            if self._resources.quiet:
                progress.warn(_CTRL_Z)
        if self._signalled:
            raise KeyboardInterrupt

    def _on_ctrl_z(self) -> None:
        """Were we suspended, the engines would go on sending with nobody to record or stop them."""
        self._signalled = self._ctrl_z = True

    def _now_s(self) -> float:
        return (time.monotonic_ns() - self._origin_ns) / NS_PER_S

    def _turn(self) -> None:
        message = self._channel.receive(max(0, min(0.25, self._servers.next_s - self._now_s())))
        now_s = self._progress.now_s = self._now_s()
        while message:
            self._take(message)
            message = self._channel.receive(0)
        for worker in [worker for worker, heard_s in self._heard_s.items() if now_s - heard_s > _SILENCE_S]:
            self._lose(worker, f"it sent nothing for {_SILENCE_S} s")
        if self._signalled or self._run.spoilt:
            self._abort()
        if self._heard_s and not self._stopping and self._progress.prolong_warmup():
            self._prolong()
        if not self._progress.filling:
            self._servers.start_s = self._progress.warmup_s
        if not self._cut_short:
            self._servers.advance(now_s)
        if now_s >= self._next_look_s:
            self._next_look_s = now_s + 1
            if self._scoreboard:
                self._show(self._scoreboard)
            if self._guard and not self._cut_short:
                self._guard(self._progress)
            measuring = not (self._stopping or self._progress.filling) and self._progress.elapsed_s > 0
            if self._watch and measuring and self._watch(self._progress):
                self._stop()

    def _take(self, message: Message) -> None:
        match message:
            case messages.RecordBatch():
                if message.worker in self._heard_s:
                    self._heard_s[message.worker] = self._progress.now_s
                self._run.add_records(message)
                rows = self._progress.add(message)
                if self._scoreboard:
                    self._scoreboard.add(message, rows)
            case messages.Finished():
                self._heard_s.pop(message.worker, None)
                self._check_end(message)
                told = {warning for ending in self._endings for warning in ending.warnings}
                self._run.warn(*(warning for warning in message.warnings if warning not in told))
                self._endings.append(message)
            case messages.Failed():
                self._lose(message.worker, message.cause)
            case messages.Rescale():
                self._run.rescale(self._progress.now_s, message)
            case messages.UserCount() if self._per_user:
                self._users[message.worker] = message.users
                self._run.count_users(self._progress.now_s, sum(self._users.values()))
            case messages.Halt() if message.planned or self._duration_s is None:
                self._stop()
            case messages.Halt():
                self._abort()

    def _check_end(self, ending: messages.Finished) -> None:
        """An engine that had ended before it heard of a longer warm-up offered none of the measured load."""
        prolonged = self._progress.warmup_s > self._scenario.warmup
        planned_s = self._progress.warmup_s + (self._duration_s or 0)
        if prolonged and not self._stopping and ending.end_ns < round(planned_s * NS_PER_S):
            self._run.add_fault(
                f"Locust worker {ending.worker} heard too late that the warm-up goes on. "
                f"Set 'warmup' to {self._progress.warmup_s:g}s."
            )

    def _lose(self, worker: int, cause: str) -> None:
        if self._heard_s.pop(worker, None) is not None:
            self._run.add_fault(
                f"Locust worker {worker} was lost: {cause.rstrip('.')}. Its load is missing, so run again."
            )

    def _prolong(self) -> None:
        first = self._run.manifest.warmup_s == self._scenario.warmup
        self._channel.send(messages.Prolong(self._progress.warmup_s))
        self._run.prolong(self._progress.warmup_s)
        if first and not self._resources.quiet:
            long = "sessions" if any(workload.turns for workload in self._scenario.workloads) else "answers"
            progress.note(f"The {long} are long, so the warm-up goes on until the servers have filled ...")

    def _stop(self) -> None:
        """End the schedule, and wait for every open request."""
        self._stopping = True
        self._channel.send(messages.Stop(round((self._now_s() + _LEAD_S) * NS_PER_S), drain_s=None))

    def _abort(self) -> None:
        if not self._cut_short:
            self._stopping = self._cut_short = True
            self._give_up_s = self._now_s() + _DRAIN_S + 2
            self._channel.send(messages.Stop(0, _DRAIN_S))

    def _show(self, scoreboard: Scoreboard) -> None:
        resources, now_s = self._resources, self._progress.now_s
        rows, power_w = scoreboard.statuses(), resources.meter.latest_w()
        state = "warming up" if self._progress.elapsed_s < 0 else "measuring"
        manifest, workloads = self._run.manifest, self._scenario.workloads
        clock = self._progress.elapsed_s, self._duration_s
        power = power_w, resources.meter.absent
        status = messages.RunStatus(
            state,
            str(manifest.origin),
            rows,
            *power,
            *clock,
            self._per_user,
            scoreboard.reasons,
            servers=list(dict.fromkeys(endpoint.url for endpoint in manifest.endpoints)),
            closed_loops=[(each.name, each.concurrency) for each in workloads if each.concurrency],
            open_loop=not all(workload.concurrency or workload.after for workload in workloads),
            warnings=manifest.warnings,
        )
        self._channel.send(status)
        if not resources.quiet and now_s >= self._next_line_s:
            self._next_line_s = now_s + min(60, max(1.5, (self._duration_s or 150) / 30))
            progress.note(status_line(*clock, rows, power_w))
