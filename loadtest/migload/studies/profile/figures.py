"""A profile's figures, from the times at which batches or steps ended."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from migload.common.arrays import Floats
from migload.common.errors import CannotMeasure
from migload.gpu.faults import GpuFault, find_fault
from migload.results.folder import Run
from migload.serving.server import Server

Figures = dict[str, Any]
"""Some of the columns of a row."""

# A point runs on past its duration until each instance has done about this many batches or steps.
LEAST_BATCHES = 8

_LEAST_FOR_P99 = 100


def turns_s(ends_s: Floats, instances: int, start_s: float, end_s: float) -> Floats:
    """For each batch that ended in the window, the time since its instance ended the one before.

    Instances that are never idle finish in turn, so that one lies `instances` places back.
    """
    inside = (ends_s[instances:] > start_s) & (ends_s[instances:] <= end_s)
    return (ends_s[instances:] - ends_s[:-instances])[inside]


def batch_ends_s(done_s: Floats, batch: int) -> Floats:
    """When each full batch was answered, from the times of its single responses."""
    return np.sort(done_s)[batch - 1 :: batch]


def timing(turns: Sequence[Floats], samples: int) -> Figures:
    """From the turns of independent workers, each of which does `samples` in one of its turns."""
    every_ms = 1000 * np.concatenate(turns)
    return {
        "latency_ms": float(every_ms.mean()),
        "latency_std_ms": float(every_ms.std(ddof=1)) if len(every_ms) > 1 else None,
        "latency_p50_ms": float(np.median(every_ms)),
        "latency_p99_ms": float(np.percentile(every_ms, 99)) if len(every_ms) >= _LEAST_FOR_P99 else None,
        "latency_max_ms": float(every_ms.max()),
        "batches": len(every_ms),
        "throughput": sum(samples / float(own.mean()) for own in turns),
    }


def gpu_activity(metrics: Mapping[str, float], instance_id: int | None) -> float | None:
    """The share of time that the slice's engine was busy. The whole GPU's figure is no slice's."""
    whole = instance_id is None
    names = ["engine_active", "gpu_utilisation"] if whole else [f"instance{instance_id}_engine_active"]
    return next((min(1.0, metrics[name]) for name in names if name in metrics), None)


def require_answers(run: Run, server: Server) -> None:
    (result,) = run.summary.workloads.values()
    if not run.summary.complete or not result.ok or result.ok < result.scheduled:
        causes = [server.failure(), *run.manifest.faults, *result.errors]
        raise CannotMeasure(next(filter(None, causes), f"Requests went unanswered. See {run.folder}"))


def failure(message: str) -> Figures:
    """Only an allocation that failed is `oom`. Anyone may have killed a process, so that is tried again."""
    status = "oom" if find_fault(message) is GpuFault.NO_MEMORY else "failed"
    return {"status": status, "note": " ".join(message.split())[:500]}
