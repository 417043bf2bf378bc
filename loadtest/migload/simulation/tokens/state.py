"""The records that the compiled loop works on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[Any]

NONE = -1
WAITING, PROMPTING, DECODING = range(3)
AS_BEFORE = np.iinfo(np.int32).min
"""The route of a text that goes where the one before it went."""


MAX_SLOTS = 256
"""As in llama.cpp."""


def _record(floats: str, longs: str, integers: str, *more: tuple[str, str, int]) -> np.dtype[np.void]:
    kinds = ((floats, "f8"), (longs, "i8"), (integers, "i4"))
    return np.dtype([*((name, kind) for names, kind in kinds for name in names.split()), *more], align=True)


# A server's requests form a ring by `older` and `newer`, in order of arrival: those that decode, then those
# whose prompts are under way, then those that wait. A row after the requests closes the ring.
#   at       Of a later turn, its think time until it is sent.
#   done     Of a preempted request, when its last token came.
#   gap      The longest since it last began to decode. `earlier_gap` is the longest before that.
#   end      The server's step that will give its last token.
#   made     Its output tokens when it last began or ceased to decode.
#   left     The tokens that it must compute before it gives the next.
#   node     Its own part of the cache, which a session's turns hand on.
REQUEST = _record(
    "at first done gap earlier_gap",
    "end",
    "prompt output made left cached least_cached most_cached "
    "phase server prefix node slot next_turn older newer",
)

# A stretch of tokens in a cache, which begins at `start` and follows `parent`. Its first `have` are there.
# Those with no `users` form a ring, in the order in which they will be overwritten.
NODE = _record("", "", "parent start have users older newer")

#   now       When the steps under way end, of which there are `steps`. The last began at `began`.
#   step      How many have ended.
#   context   The tokens of the requests that decode.
#   used      The tokens of the cache that running requests hold. Another `idle` can still be reused.
#   ring      Its row among the requests. `prompting` and `waiting` are the first that are not further on.
#   free      Its row among the nodes. Its copy of the tree of prefixes follows.
#   turns     The root of a heap of the turns that are yet to come.
#   fails     1 if a full cache fails its requests, and 0 if it preempts them.
#   slots     How many have a cache of their own. Each has its last request, and when that `freed` it.
SERVER = _record(
    "step_s prefill_step_s prefill_s decode_s context_s attention_s transit_s transit_token_s "
    "free_tokens trusted crowding weight timeout last_turn now began busy",
    "max_batch budget kv room longest block fails slots ahead "
    "steps step passes next_end context used idle running "
    "decodes open picked ring prompting waiting free turns",
    "",
    ("freed", "f8", MAX_SLOTS),
    ("holders", "i4", MAX_SLOTS),
)

STEP = _record("end_s", "passes prefill_tokens pairs decodes context sequences held", "")
