"""The limits that a server's command spells out."""

import re

from migload.scenario.model_server import ModelServer

SEQUENCES = "max-num-seqs|max-running-requests|np|parallel|LLAMA_ARG_N_PARALLEL"
STEP_TOKENS = "max-num-batched-tokens|chunked-prefill-size|max-batch-tokens|b|batch-size|LLAMA_ARG_BATCH"


def limit_in(own: ModelServer | None, names: str) -> int | None:
    """The last number that it gives a flag or a variable with one of these names."""
    words = [*(f"{name}={entry.value}" for name, entry in own.env.items()), *own.command] if own else []
    found = re.findall(rf"(?:^|\s)-*(?:{names.replace('-', '[-_]')})[= ]([1-9]\d*)(?!\S)", " ".join(words))
    return int(found[-1]) if found else None
