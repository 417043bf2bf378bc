"""The training points of a sweep. `instances` processes train side by side, and are kept between sizes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from migload.common.csv_output import write_csv
from migload.common.files import FORMAT
from migload.run.training import WARM_UP_STEPS, Trainer, training_spec
from migload.scenario.schema import Scenario
from migload.serving.slices import cpu_env
from migload.studies.profile.figures import LEAST_BATCHES, Figures, timing, turns_s
from migload.studies.profile.reserved_slice import ReservedSlice
from migload.studies.profile.sweep import WARMUP_S, ProfilePoint


class TrainingProfiler:
    def __init__(self, reserved: ReservedSlice, trainers: Sequence[Trainer], duration_s: float) -> None:
        self._reserved, self._trainers, self._duration_s = reserved, trainers, duration_s
        self.warnings: list[str] = []

    def length_of(self, point: ProfilePoint) -> int | None:
        usual = self._trainers[0].usual_length
        return usual and (point.length or usual)

    def measure(self, point: ProfilePoint) -> Figures:
        reserved = self._reserved
        for trainer in self._trainers:
            trainer.train(point.batch, point.length)
        for trainer in self._trainers:
            trainer.wait_steps(WARM_UP_STEPS)
        time.sleep(WARMUP_S)
        with reserved.sampling() as usage, reserved.meter.window() as window:
            start_s = time.monotonic()
            time.sleep(self._duration_s)
            for trainer in self._trainers:
                trainer.wait_steps(LEAST_BATCHES, start_s)
            end_s = time.monotonic()
        turns = [turns_s(np.array(trainer.steps()), 1, start_s, end_s) for trainer in self._trainers]
        steps = ((FORMAT, number, 1000 * s) for number, own in enumerate(turns) for s in own.tolist())
        write_csv(reserved.new_folder(point) / "steps.csv", ["format", "process", "step_ms"], steps)
        self.warnings += reserved.meter.take_warnings()
        figures = timing(turns, point.batch)
        return figures | reserved.figures(
            usage, (start_s, end_s), figures["throughput"], window.mean_w, window.metrics
        )


@contextmanager
def open_training(
    scenario: Scenario, reserved: ReservedSlice, point: ProfilePoint
) -> Iterator[TrainingProfiler]:
    spec, where = training_spec(scenario, point.model), reserved.where
    if where.cpus:
        threads = max(1, len(where.cpus) // point.instances)
        where = replace(where, env=cpu_env(threads))
    with ExitStack() as stack:
        trainers = [
            stack.enter_context(Trainer(point.model, spec, where, reserved.folder / "logs"))
            for _ in range(point.instances)
        ]
        stack.callback(reserved.pids.clear)
        reserved.pids.update(trainer.pid for trainer in trainers)
        for trainer in trainers:
            trainer.wait_built()
        reserved.read_idle()
        yield TrainingProfiler(reserved, trainers, scenario.duration or 0)
