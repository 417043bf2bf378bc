"""Running each batch size once before a measurement.

On a GPU, the first batch of each shape loads kernels, plans convolutions and grows the memory arena. A
warm-up at the run's rate meets only the common sizes, so the rare ones would stall in the measured time.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from migload.common.errors import CannotMeasure
from migload.gpu.faults import find_fault
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.shapes import MAX_REQUEST_BYTES
from migload.load.protocols.grpc.client import TritonClient, repeated
from migload.scenario.takers import takes
from migload.scenario.workload import Workload
from migload.serving.server import Server

BUDGET_S = 120.0

_MOST_LENGTHS = 8
# Triton chooses the instance. Idle ones take batches nearly in turn, but not exactly.
_COPIES_PER_INSTANCE = 4


class WarmupTraffic(NamedTuple):
    """What one workload sends."""

    model: ModelInfo
    payloads: Sequence[bytes]
    workload: Workload


def warm_batch_sizes(servers: Sequence[Server], traffic: Sequence[WarmupTraffic]) -> list[str]:
    """Returns a warning for each model that stays partly cold."""
    deadline = time.monotonic() + BUDGET_S
    pool = ThreadPoolExecutor(len(servers))
    try:
        tritons = (server for server in servers if server.recipe.entries)
        found = pool.map(lambda server: list(_warm(server, traffic, deadline)), tritons)
        return list(dict.fromkeys(warning for warnings in found for warning in warnings))
    finally:
        # After Ctrl-C, each thread ends with its server.
        pool.shutdown(wait=False)


def _warm(server: Server, traffic: Sequence[WarmupTraffic], deadline: float) -> Iterator[str]:
    instances = max(sum(g.count or 1 for g in e.config.instance_group) for e in server.recipe.entries)
    copies = _COPIES_PER_INSTANCE * instances if instances > 1 else 1
    with closing(TritonClient(server.url)) as client:
        for requests in traffic:
            name, failed = requests.model.name, False
            taken = takes(requests.workload, server.models, server.where.spec.workloads)
            if not taken or requests.model.stateful or requests.model.decoupled:
                continue
            for payload, times in _batches(requests):
                size = times * requests.workload.batch
                if time.monotonic() > deadline:
                    yield (
                        f"Warming up the batch sizes of '{name}' took over {BUDGET_S:g} s, so the first "
                        "batches of some sizes will be slow. Lower 'max_batch', or lengthen 'warmup'."
                    )
                    break
                batch = repeated(payload, times)
                errors = (client.first_error(batch, 1, BUDGET_S) for _ in range(copies))
                if (error := next(filter(None, errors), None)) and not failed:
                    if ending := server.failure():
                        raise CannotMeasure(ending)
                    fault, failed = find_fault(error), True
                    yield (
                        f"'{name}' failed at a batch of {size} on {server.where.name}, which a run can "
                        "produce. " + (fault.value if fault else f"The server said: {error[:300]}")
                    )


def _batches(requests: WarmupTraffic) -> Iterator[tuple[bytes, int]]:
    """The largest first, which sizes the arena in one step. Of many lengths, only the longest is taken."""
    by_size = sorted({len(payload): payload for payload in requests.payloads}.values(), key=len, reverse=True)
    for times in range(requests.model.max_batch // requests.workload.batch, 0, -1):
        for payload in by_size if len(by_size) <= _MOST_LENGTHS else by_size[:1]:
            if len(payload) * times <= MAX_REQUEST_BYTES:
                yield payload, times
