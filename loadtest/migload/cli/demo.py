"""The demo's scenario: short queries and long documents for one model, at rates that suit this machine.

In one queue, a query waits for any document ahead of it, which takes several times its bound. Kept apart,
it does not. So the layouts differ on any machine, however fast or busy.
"""

import math
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

from migload.common import progress
from migload.common.errors import MigloadError
from migload.common.extras import require
from migload.common.files import cache_path
from migload.common.processes import usable_cpus
from migload.gpu.nvml import why_no_gpu
from migload.gpu.partition import partition
from migload.run.endpoints import started_endpoints
from migload.run.targets import Targets
from migload.scenario.files import build_scenario
from migload.scenario.schema import Scenario
from migload.serving.fleet import Fleet, FleetOptions, start_fleet

CONTRAST = (
    "The demo sends one model short queries, which have an SLO, and long documents, which have none. "
    "It is chosen so that the layouts differ: in 'shared', a query can be stuck behind a document."
)

_MODEL = "minilm"
_QUERIES = {"name": "queries", "model": _MODEL, "rate": 20, "length": 8}
_DOCUMENTS = {"name": "documents", "model": _MODEL, "rate": 1, "length": 512}
_TIMED_REQUESTS = 2
# A request takes as many documents as last about this long, which is this many times the queries' bound.
_DOCUMENTS_S, _BOUNDS = 0.8, 4
_CPU_BATCH, _GPU_BATCH = 8, 64
# The share of the time for which documents hold up a queue of 'shared'.
_HELD_UP = 0.35


def demo_scenario() -> Scenario:
    """It changes no GPU setting: a GPU is used as it is, or else CPU cores stand in for slices."""
    require("The demo", "torch", "transformers", "onnx", "onnxscript", "onnxruntime")
    if why_no_gpu() is None:
        try:
            return _fitted(_gpu_slices())
        except MigloadError as error:
            progress.warn(f"The demo cannot use a GPU here, so it takes CPU cores. {error}")
    return _fitted(_cpu_slices())


def _cpu_slices() -> list[dict[str, Any]]:
    cpus = len(usable_cpus())
    return [{"slice": f"{min(2, max(1, (cpus - 1) // 2))}cpu", "max_batch": _CPU_BATCH}] * min(2, cpus)


def _gpu_slices() -> list[dict[str, Any]]:
    with partition(None) as found:
        return [{"slice": piece.name, "max_batch": _GPU_BATCH} for piece in found.slices[0]]


def _layouts(slices: list[dict[str, Any]]) -> dict[str, Any]:
    """Both have the same slices. On a single one, more instances let a query pass the documents."""
    first, *others = slices
    if not others:
        return {"instances": [first | {"instances": 4}], "shared": slices}
    split = [first | {"workloads": ["queries"]}, *(each | {"workloads": ["documents"]} for each in others)]
    return {"split": split, "shared": slices}


def _fitted(slices: list[dict[str, Any]]) -> Scenario:
    queries, documents = dict(_QUERIES), dict(_DOCUMENTS)
    content: dict[str, Any] = {
        "duration": "15s",
        "warmup": "1s",
        "model_repository": str(cache_path("demo-models", grows=True)),
        "models": {_MODEL: _MODEL},
        "workloads": [queries, documents],
        "layouts": _layouts(slices),
    }
    with (
        tempfile.TemporaryDirectory(prefix="migload-") as logs,
        start_fleet(build_scenario(content), "shared", Path(logs), FleetOptions()) as fleet,
        progress.step("Timing the model, to choose rates that suit this machine"),
    ):
        each_s = _documents_s(build_scenario(content), fleet)
        documents["batch"] = min(slices[0]["max_batch"], max(1, round(_DOCUMENTS_S / each_s)))
        request_s = _documents_s(build_scenario(content), fleet)
    documents["rate"] = float(f"{_HELD_UP * len(slices) / request_s:.2g}")
    bound_ms = math.ceil(1000 * request_s / _BOUNDS)
    # A failure counts as a miss anyway, and to show that under 1% fail takes 368 requests.
    queries["slo"] = {"p90": f"{bound_ms}ms", "max_errors": "10%"}
    return build_scenario(content)


def _documents_s(scenario: Scenario, fleet: Fleet) -> float:
    """The least time that a request of documents takes, as the mean over the servers."""
    documents = scenario.model_copy(update={"workloads": scenario.workloads[1:]})
    with Targets(scenario, started_endpoints(fleet)) as targets:
        times_s = timeit.repeat(partial(targets.probe, documents), number=1, repeat=_TIMED_REQUESTS)
        return min(times_s) / len(targets.endpoints)
