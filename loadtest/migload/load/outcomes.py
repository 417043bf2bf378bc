"""How a request can end, and the columns of its record. Locust reads these too, without NumPy."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, get_args

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Status(IntEnum):
    OK = 0
    ERROR = 1
    REJECTED = 2
    TIMEOUT = 3
    DROPPED = 4
    CANCELLED = 5


class DropCause(IntEnum):
    SERVER_STALLED = 0
    LIMIT_TOO_LOW = 1
    TOO_LATE = 2


STATUS_NAMES = tuple(status.name.lower() for status in Status)

# Records with no `drop_cause` column hold only these messages, so their wording must not change.
DROP_MESSAGES = {
    DropCause.SERVER_STALLED: "max_in_flight reached while the server stalled",
    DropCause.LIMIT_TOO_LOW: "max_in_flight reached while the server kept up",
    DropCause.TOO_LATE: "the generator was too late to send it",
}

# In any signed column: the event never happened, or the value was not observed.
NEVER = -1

# Each type of column carries its `struct` code.
Indexes = Annotated["NDArray[np.uint16]", "H"]
Times = Annotated["NDArray[np.int64]", "q"]
OptionalTimes = Annotated["NDArray[np.int64] | None", "q", "on the records' clock"]
OptionalAmounts = Annotated["NDArray[np.int64] | None", "q"]
OptionalCounts = Annotated["NDArray[np.int32] | None", "i"]


@dataclass(frozen=True)
class Columns:
    """The one definition of a record. The engine's rows, the log and the Parquet file follow it.

    Times count from the start of the warm-up. A new column goes last and defaults to None, which is
    what it reads as from a file that lacks it.
    """

    workload: Indexes
    endpoint: Indexes
    status: Annotated["NDArray[np.uint8]", "B"]
    error: Indexes
    scheduled_ns: Times
    sent_ns: Times
    done_ns: Times
    late_ns: Times
    """The part of the latency that the generator caused, in sending and in reading."""
    first_ns: OptionalTimes = None
    """When a stream's first response came, or its first token."""
    gap_ns: OptionalAmounts = None
    """The longest wait between two responses."""
    drop_cause: Annotated["NDArray[np.int8] | None", "b"] = None
    held_ns: OptionalAmounts = None
    """The part of the send lag spent waiting for room on a connection, when no other could be opened."""
    resends: Annotated["NDArray[np.int8] | None", "b"] = None
    """How often it was sent again, because the server closed an idle connection just as we used it."""
    tpot_ns: OptionalAmounts = None
    """The time from the first token to the last, over the tokens after the first."""
    prompt_tokens: OptionalCounts = None
    output_tokens: OptionalCounts = None
    cached_tokens: OptionalCounts = None
    """These three are the server's own counts. The cached tokens are part of the prompt's."""
    asked_prompt_tokens: OptionalCounts = None
    asked_output_tokens: OptionalCounts = None
    chain_ns: OptionalTimes = None
    """For a later step of a chain: when the first step was scheduled."""
    chain_late_ns: OptionalAmounts = None
    """The `late_ns` of the steps before it, together."""
    texts: OptionalCounts = None
    """The events of a stream of tokens that held text. A stream that failed has these too."""
    quarter_ns: OptionalTimes = None
    half_ns: OptionalTimes = None
    three_quarters_ns: OptionalTimes = None
    last_ns: OptionalTimes = None
    """These four are when that much of the stream had come."""
    chain_id: OptionalAmounts = None
    """The requests of one chain have the same, from its first step on."""
    session: OptionalCounts = None
    turn: Annotated["NDArray[np.int16] | None", "h"] = None
    turns: Annotated["NDArray[np.int16] | None", "h"] = None
    """These three say that it is, from 1, which of how many turns of which of its workload's sessions."""
    reusable_tokens: OptionalCounts = None
    """The most of its prompt that is meant to be in the cache, as a history or by a trace's `hash_ids`."""


# A run has an optional column if some request has a value in it, or in the column named here.
PRESENT_WITH = {"gap_ns": "first_ns"}
QUARTERS = ("quarter_ns", "half_ns", "three_quarters_ns")

CODES = {column.name: get_args(column.type)[1] for column in fields(Columns)}
_ON_CLOCK = {column.name for column in fields(Columns) if column.type is OptionalTimes}
OPTIONAL = tuple(column.name for column in fields(Columns) if column.default is None)

# A row is the bytes of `pack_required` followed by those of `pack_optional`.
pack_required = struct.Struct("<" + "".join(CODES[name] for name in CODES if name not in OPTIONAL)).pack
_pack_optional = struct.Struct("<" + "".join(CODES[name] for name in OPTIONAL)).pack
_UNOBSERVED = dict.fromkeys(OPTIONAL, NEVER)


def pack_optional(observed: Mapping[str, int], origin_ns: int = 0) -> bytes:
    """`observed` holds values by column. Its times are on the monotonic clock."""
    values = _UNOBSERVED.copy()
    for name, value in observed.items():
        values[name] = value - origin_ns if name in _ON_CLOCK else value
    return _pack_optional(*values.values())


def some_columns(*names: str) -> struct.Struct:
    """Reads only these from a row, in the row's order."""
    codes = (code if name in names else f"{struct.calcsize(code)}x" for name, code in CODES.items())
    return struct.Struct("<" + "".join(codes))
