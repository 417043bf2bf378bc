"""The demo's scenario: two small models, with rates and SLOs that suit this machine."""

import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from migload.common import progress
from migload.common.errors import MigloadError
from migload.common.extras import require
from migload.common.files import cache_path
from migload.common.processes import usable_cpus
from migload.gpu.notation import WHOLE_GPU
from migload.gpu.nvml import why_no_gpu
from migload.gpu.partition import partition
from migload.run.endpoints import started_endpoints
from migload.run.targets import Targets
from migload.scenario.files import build_scenario
from migload.scenario.schema import Scenario
from migload.serving.fleet import FleetOptions, start_fleet

_IMAGES, _TEXT = "resnet18", "minilm"
_TIMED_REQUESTS = 15
# The share of one slice's time that each model needs. As on most fleets, one has far more of the work.
_UTILISATION = {_IMAGES: 0.5, _TEXT: 0.06}
# A bound is this many times the latency of a lone request.
_SLO_IN_REQUESTS = 8
_LEAST_SLO_MS = 100
_MOST_RPS = 1000


def demo_scenario() -> Scenario:
    """It changes no GPU setting: a GPU is used as it is, or else CPU cores stand in for slices."""
    require("The demo", "torch", "transformers", "onnx", "onnxscript", "onnxruntime")
    if why_no_gpu() is None:
        try:
            return _fitted(_gpu_layouts())
        except MigloadError as error:
            progress.warn(f"The demo cannot use a GPU here, so it takes CPU cores. {error}")
    return _fitted(_cpu_layouts())


def _cpu_layouts() -> dict[str, Any]:
    cpus = len(usable_cpus())
    if cpus == 1:
        return {"two-servers": [{"slice": "1cpu", "servers": 2}], "whole": "1cpu"}
    cores = min(4, max(1, (cpus - 1) // 2))
    return {"split": _apart(f"{cores}cpu", f"{cores}cpu"), "shared": f"2x{cores}cpu"}


def _gpu_layouts() -> dict[str, Any]:
    with partition(None) as found:
        names = [piece.name for piece in found.slices[0]]
    if len(names) == 1:
        label = "whole" if names == [WHOLE_GPU] else "one-server"
        return {"two-servers": [{"slice": names[0], "servers": 2, "sharing": "time-slicing"}], label: names}
    return {"split": _apart(*names), "shared": names}


def _apart(*names: str) -> list[dict[str, Any]]:
    return [{"slice": name, "models": [(_IMAGES, _TEXT)[place % 2]]} for place, name in enumerate(names)]


def _fitted(layouts: dict[str, Any]) -> Scenario:
    # Small inputs give two cores enough requests for a verdict within seconds.
    content: dict[str, Any] = {
        "duration": "10s",
        "warmup": "1s",
        "model_repository": str(cache_path("demo-models", grows=True)),
        "models": {
            _IMAGES: {"source": _IMAGES, "inputs": {"pixel_values": "float32:batch,3,128,128"}},
            _TEXT: _TEXT,
        },
        "workloads": [{"model": _IMAGES, "rate": 1}, {"model": _TEXT, "rate": 1, "length": 16}],
        "layouts": layouts,
    }
    for workload, alone_s in zip(content["workloads"], _time_alone(build_scenario(content)), strict=True):
        workload["rate"] = float(f"{min(_MOST_RPS, _UTILISATION[workload['model']] / alone_s):.2g}")
        bound_ms = max(_LEAST_SLO_MS, 50 * math.ceil(_SLO_IN_REQUESTS * alone_s * 1000 / 50))
        # A failure counts as a miss anyway, and to show that under 1% fail takes 368 requests.
        workload["slo"] = {"p90": f"{bound_ms}ms", "max_errors": "10%"}
    return build_scenario(content)


def _time_alone(scenario: Scenario) -> list[float]:
    """Each workload's latency with nothing else going on, in the first layout."""
    with (
        tempfile.TemporaryDirectory(prefix="migload-") as logs,
        start_fleet(scenario, scenario.layout_name(None), Path(logs), FleetOptions()) as fleet,
        Targets(scenario, started_endpoints(fleet)) as targets,
        progress.step("Timing the models, to choose rates that suit this machine"),
    ):
        medians = []
        for workload in scenario.workloads:
            holders = sum(endpoint.takes(workload) for endpoint in targets.endpoints)
            times = []
            for _ in range(_TIMED_REQUESTS):
                started = time.monotonic()
                targets.probe(scenario.model_copy(update={"workloads": (workload,)}))
                times.append((time.monotonic() - started) / holders)
            medians.append(statistics.median(times))
        return medians
