"""Noisy neighbours: the training jobs that a layout runs on its slices while the servers are measured."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from migload.common.errors import MigloadError
from migload.common.progress import step
from migload.common.wording import plural
from migload.scenario.layout import Neighbour, SliceSpec
from migload.scenario.schema import Scenario

if TYPE_CHECKING:
    from migload.run.training import Trainer
    from migload.serving.layout import Slice


def check_neighbours(scenario: Scenario, specs: Sequence[SliceSpec]) -> None:
    """Refuse a job that cannot run, before any server starts."""
    for spec in specs:
        if spec.neighbour:
            from migload.run.training import training_spec

            training_spec(scenario, spec.neighbour.train)


class Neighbours(ExitStack):
    """The jobs start with the first run, so that idle power is read without them, and end on exit."""

    def __init__(self, slices: Sequence["Slice"] = (), log_folder: Path = Path()) -> None:
        super().__init__()
        self._jobs = [(where, where.spec.neighbour) for where in slices if where.spec.neighbour]
        self._log_folder = log_folder
        self._trainers: dict[int, Trainer] = {}

    def pids(self) -> set[int]:
        return {trainer.pid for trainer in list(self._trainers.values()) if trainer.poll() is None}

    def start(self, scenario: Scenario) -> None:
        """Return once every job is stepping. One that has died is started again."""
        running = {at for at, trainer in self._trainers.items() if trainer.poll() is None}
        due = [at for at in range(len(self._jobs)) if at not in running]
        if not due:
            return
        from migload.run.training import WARM_UP_STEPS, Trainer, training_spec

        with step(f"Starting {plural(len(due), 'training neighbour')}"):
            for at in due:
                where, job = self._jobs[at]
                spec = training_spec(scenario, job.train)
                trainer = self.enter_context(Trainer(job.train, spec, where, self._log_folder))
                trainer.train(job.batch, job.length)
                self._trainers[at] = trainer
            for at in due:
                self._trainers[at].wait_steps(WARM_UP_STEPS)

    @contextmanager
    def watching(self, warnings: list[str]) -> Iterator[None]:
        """Add what each job did during the block to a run's `warnings`."""
        start_s = time.monotonic()
        try:
            yield
        finally:
            warnings += [
                _account(*self._jobs[at], trainer, start_s) for at, trainer in self._trainers.items()
            ]


def _account(where: "Slice", job: Neighbour, trainer: "Trainer", start_s: float) -> str:
    place = where.name + ("" if where.start is None else f" at {where.start}")
    try:
        ends_s = trainer.steps()
    except MigloadError as failure:
        return f"The neighbour on {place} died, so part of this run went without it. Run again. {failure}"
    count, elapsed_s = len(ends_s) - bisect_left(ends_s, start_s), time.monotonic() - start_s
    power = " The GPU's power and energy include its work." if where.gpu else ""
    return (
        f"This run had a neighbour on {place}: it trained {job.train} at batch {job.batch}, "
        f"{count:,} steps in {elapsed_s:.0f} s.{power}"
    )
