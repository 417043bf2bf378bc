"""The records that the compiled loop works on. Times are in seconds."""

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

REQUEST = np.dtype(
    [
        ("at", "f8"),  # Until it is sent: a later turn's think time, or a later step's earliest time.
        ("first", "f8"),
        ("done", "f8"),  # Of a preempted request, when its last token came.
        ("gap", "f8"),  # The longest since it last began to decode.
        ("earlier_gap", "f8"),  # The longest before that.
        ("lag", "f8"),  # From an answer that it awaits until it can be sent.
        ("end", "i8"),  # The server's step that will give its last token.
        ("slot", "i8"),
        ("next_turn", "i8"),
        ("older", "i8"),
        ("newer", "i8"),
        ("prompt", "i4"),
        ("output", "i4"),
        ("made", "i4"),  # Its output tokens when it last began or ceased to decode.
        ("left", "i4"),  # The tokens that it must compute before it gives the next.
        ("cached", "i4"),
        ("least_cached", "i4"),
        ("most_cached", "i4"),
        ("phase", "i4"),
        ("server", "i4"),
        ("prefix", "i4"),
        ("awaits", "i4"),  # The answers that must come before it is sent.
        ("node", "i4"),  # Its own part of the cache, which a session's turns hand on.
    ],
    align=True,
)
"""A server's requests form a ring by `older` and `newer`, in order of arrival: those that decode, then those
whose prompts are under way, then those that wait. A row after the requests closes the ring."""

NODE = np.dtype(
    [
        ("parent", "i4"),  # The node whose tokens come before.
        ("start", "i4"),  # How many tokens come before.
        ("have", "i4"),  # How many of its own are in the cache, from the first on.
        ("users", "i4"),
        ("older", "i4"),
        ("newer", "i4"),
    ]
)
"""A stretch of tokens. Those with no users form a ring, in the order in which they will be overwritten."""

_TIMES = [
    ("step_s", "f8"),
    ("prefill_step_s", "f8"),
    ("prefill_s", "f8"),
    ("decode_s", "f8"),
    ("context_s", "f8"),
    ("attention_s", "f8"),
    ("transit_s", "f8"),
    ("transit_token_s", "f8"),
    ("free_tokens", "f8"),
    ("decode_tokens", "f8"),
    ("trusted_batch", "f8"),
    ("trusted_context", "f8"),
    ("trusted_step", "f8"),
    ("trusted_prompt", "f8"),
    ("distrust", "f8"),
]
_LIMITS = [
    ("weight", "f8"),
    ("timeout", "f8"),
    ("last_turn", "f8"),  # No turn is sent from then on.
    ("max_batch", "i8"),
    ("budget", "i8"),  # Tokens in a step.
    ("longest", "i8"),  # Tokens in a request.
    ("kv", "i8"),  # The most that can be `used`.
    ("room", "i8"),  # The most that can be `used` and `idle` together, or 0 with no prefix cache.
    ("block", "i8"),
    ("fails", "i8"),  # 1 if a full cache fails its requests, and 0 if it preempts them.
    ("slots", "i8"),  # How many have a cache of their own.
    ("ahead", "i8"),
]
_STATE = [
    ("steps", "i8"),  # Those under way.
    ("start", "f8"),  # When they began.
    ("first_s", "f8"),  # How long the first takes,
    ("growth_s", "f8"),  # and how much longer each next one.
    ("now", "f8"),  # When they end.
    ("began", "f8"),  # When the last of them begins.
    ("step", "i8"),  # How many have ended.
    ("next_end", "i8"),  # No request ends before this step.
    ("busy", "f8"),
    ("open", "i8"),  # Its requests,
    ("running", "i8"),  # those that do not wait,
    ("decodes", "i8"),  # and those that decode.
    ("context", "i8"),  # The tokens of the last.
    ("used", "i8"),  # The tokens of the cache that running requests hold.
    ("idle", "i8"),  # The others that can still be reused.
    ("picked", "i8"),  # The last arrival that chose it by its load.
    ("ring", "i8"),  # Its row among the requests.
    ("prompting", "i8"),  # The oldest request that does not decode.
    ("waiting", "i8"),  # The oldest that waits.
    ("turns", "i8"),  # The root of a heap of the turns that are yet to come.
    ("answered", "i8"),  # The latest answer that has yet to call others. Its `older` is the one before.
    ("free", "i8"),  # Its row among the nodes. Its copy of the tree of prefixes follows.
    ("passes", "i8"),  # The runs of busy slots.
]
_SLOTS = [
    ("freed", "f8", MAX_SLOTS),  # When each became idle.
    ("holders", "i4", MAX_SLOTS),  # The last request of each.
]
SERVER = np.dtype([*_TIMES, *_LIMITS, *_STATE, *_SLOTS], align=True)

STEP = np.dtype(
    [
        ("end_s", "f8"),
        ("passes", "i8"),  # Over the weights.
        ("prefill_tokens", "i8"),
        ("pairs", "i8"),  # Of one of those and a token before it.
        ("decodes", "i8"),
        ("context", "i8"),
        ("sequences", "i8"),
        ("held", "i8"),  # Tokens of the cache.
    ]
)
