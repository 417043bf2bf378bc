"""What a batch costs more when its shape differs from that of the one before.

On a GPU, ONNX Runtime may plan each convolution anew at every such change. A sweep's full batches never
change shape, whereas those of a dynamic batcher mostly do.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from migload.common.errors import CannotMeasure
from migload.load.protocols.grpc.client import TritonClient, repeated

_PAIRS = 7
_HEAD_START_S = 0.05
# Less than this share of a turn is as likely to be the client's noise.
_LEAST_SHARE = 0.1


def reshape_ms(client: TritonClient, payload: bytes, batch: int, turn_ms: float, timeout_s: float) -> float:
    """For a server of one instance that waits for full batches, each of which takes `turn_ms`.

    A smaller batch waits in the queue until a full one arrives. The two then run back to back.
    """

    def done_s(request: bytes) -> float:
        if error := client.first_error(request, 1, timeout_s):
            raise CannotMeasure(error)
        return time.monotonic()

    smaller, full, excess_ms = repeated(payload, batch - 1), repeated(payload, batch), []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(_PAIRS):
            before = pool.submit(done_s, smaller)
            time.sleep(_HEAD_START_S)
            excess_ms.append(1000 * (done_s(full) - before.result()) - turn_ms)
    usual_ms = median(excess_ms)
    return usual_ms if sorted(excess_ms)[1] > _LEAST_SHARE * turn_ms else 0.0
