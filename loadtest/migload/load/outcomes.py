"""How a request can end, and the row that the engine writes for it."""

from enum import IntEnum

import numpy as np


class Status(IntEnum):
    OK = 0
    ERROR = 1
    REJECTED = 2
    TIMEOUT = 3
    DROPPED = 4
    CANCELLED = 5


STATUS_NAMES = tuple(status.name.lower() for status in Status)

# Why a request was dropped. Stored records hold these words, and the verdict reads them.
SERVER_STALLED = "max_in_flight reached while the server stalled"
LIMIT_TOO_LOW = "max_in_flight reached while the server kept up"
TOO_LATE = "the generator was too late to send it"

# In a time column: this never happened.
NEVER = -1

# Times count from the start of the warm-up. `late_ns` is the part of the latency that is the
# generator's own, in sending and in reading. `gap_ns` is the longest wait between two responses.
ROW = np.dtype(
    [
        ("workload", "<u2"),
        ("endpoint", "<u2"),
        ("status", "u1"),
        ("error", "<u2"),
        ("scheduled_ns", "<i8"),
        ("sent_ns", "<i8"),
        ("done_ns", "<i8"),
        ("late_ns", "<i8"),
        ("first_ns", "<i8"),
        ("gap_ns", "<i8"),
    ]
)
