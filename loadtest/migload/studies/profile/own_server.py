"""A model's own server on a held slice, which takes one short run after another."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from migload.common.units import NS_PER_S
from migload.results.folder import Run
from migload.run.endpoints import started_endpoints
from migload.run.locust_process import KeptLocust
from migload.run.options import RunOptions
from migload.run.targets import Targets
from migload.run.testbed import Testbed
from migload.scenario.schema import Scenario
from migload.scenario.workload import Workload
from migload.serving.fleet import FleetOptions, serve_on
from migload.studies.profile.figures import Figures, require_answers
from migload.studies.profile.reserved_slice import LAYOUT, ReservedSlice
from migload.studies.profile.sweep import ProfilePoint

# Time enough for each client of a closed loop to send its first request.
_ONE_WAVE_S = 0.2
# The last of a full server's requests waits for all the others.
_TIMEOUT_S = 600.0


@dataclass
class OwnServerBench:
    testbed: Testbed
    reserved: ReservedSlice
    warnings: list[str]
    _runs: int = 0

    def warm(self, point: ProfilePoint, workload: Workload) -> float:
        """A server's first requests may compile kernels and touch new memory. Returns how long they took."""
        run = self.run(point, workload, _ONE_WAVE_S)
        longest_s = float(run.records().values_ns().max()) / NS_PER_S
        shutil.rmtree(run.folder)
        self.reserved.read_idle()
        self.testbed.idle_w = self.reserved.idle_w
        return longest_s

    def run(self, point: ProfilePoint, workload: Workload, duration_s: float) -> Run:
        """It starts on an idle server. Each run has a seed of its own, by which its requests are built."""
        self._runs += 1
        scenario = self.testbed.scenario
        times = {"warmup": 0.0, "duration": duration_s, "timeout": _TIMEOUT_S}
        seed = (scenario.seed + self._runs) % 2**62
        scenario = scenario.model_copy(update=times | {"workloads": (workload,), "seed": seed})
        run = self.testbed.measure(scenario, self.reserved.new_folder(point))
        self.warnings += run.manifest.warnings
        require_answers(run, self.testbed.servers[0])
        return run

    def metered(self, point: ProfilePoint, workload: Workload, duration_s: float) -> tuple[Run, Figures]:
        """A run, with the slice's memory, activity and power in it."""
        with self.reserved.sampling() as usage:
            run = self.run(point, workload, duration_s)
        return run, self.reserved.run_figures(usage, run, answered_rps(run)) | {
            "launcher": self.testbed.servers[0].launcher
        }


def answered_rps(run: Run) -> float:
    """Until its last answer, since a short run may spend most of its time on the requests left open."""
    done_ns = run.records().done_ns
    return len(done_ns) / float(done_ns.max() / NS_PER_S)


@contextmanager
def open_own_server(
    scenario: Scenario, reserved: ReservedSlice, options: RunOptions
) -> Iterator[OwnServerBench]:
    logs = reserved.folder / "logs"
    with ExitStack() as stack:
        fleet = stack.enter_context(
            serve_on(scenario, reserved.serving(scenario), None, logs, FleetOptions())
        )
        targets = stack.enter_context(Targets(scenario, started_endpoints(fleet)))
        stack.callback(reserved.pids.clear)
        reserved.pids.update(fleet.pids())
        locust = stack.enter_context(KeptLocust(options, logs))
        testbed = Testbed(scenario, LAYOUT, options, fleet, targets, reserved.meter, locust)
        yield OwnServerBench(testbed, reserved, list(fleet.warnings))
