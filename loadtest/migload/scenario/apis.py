"""Which workloads use the OpenAI-compatible API, and which keys go with that."""

from migload.common.errors import BadInput
from migload.common.wording import listing
from migload.scenario.data import DataKind, data_kind
from migload.scenario.workload import Workload

_STREAM_KEYS = ("output_tokens", "ignore_eos", "turns", "think")
_TEXT_KEYS = ("prompt_tokens", *_STREAM_KEYS, "shared_prefix", "verbatim", "body")
_TENSOR_KEYS = (
    "version",
    "inputs",
    "length",
    "processor",
    "pad",
    "check",
    "sequences",
    "parameters",
    "binary",
)
# The fields that migload fills or relies on, and the key that stands for each.
_OWN_FIELDS = {
    "model": "model",
    "ignore_eos": "ignore_eos",
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "output_tokens"),
    **dict.fromkeys(("messages", "prompt", "input", "query", "documents", "texts", "passages"), "data"),
    **dict.fromkeys(("stream", "n", "best_of", "echo"), ""),
}


def with_api(workload: Workload, take_text: set[bool]) -> Workload:
    """The workload with its `api` filled in. `take_text` says it of each server that may hold its model."""
    name, bounded = f"'{workload.name}'", [b.keys[-1] for b in workload.bounds if b.facts.tokens]
    signs = [*_given(workload, "api", *_TEXT_KEYS), *(f"'{metric}'" for metric in bounded)]
    if not signs and take_text != {True}:
        return workload
    if take_text == {False}:
        fix = "Bound 'first_response' and 'gap' for a model that streams, or give" if bounded else "Give"
        raise BadInput(
            f"{name} has {signs[0]}, which is for the OpenAI-compatible API, and no server of its model "
            f"speaks that. {fix} its server `protocol: openai`."
        )
    workload = workload if workload.api else workload.model_copy(update={"api": "chat"})
    if problem := _problem(workload):
        raise BadInput(f"{name} makes {workload.api} requests, {problem}")
    return workload


def _problem(workload: Workload) -> str | None:
    streams = workload.streams_tokens
    unused = _given(workload, *_TENSOR_KEYS, *(["batch"] if streams else [*_STREAM_KEYS, "stream"]))
    if unused:
        return f"which have no use for {listing(unused)}. Remove {'those' if unused[1:] else 'it'}."
    for bound in workload.bounds:
        if bound.facts.of_chain and bound.facts.tokens and not streams:
            return "which have no first token. Move that bound to the step that streams the answer."
        if not (bound.facts.bare or bound.facts.of_chain or streams):
            return f"which are answered in one piece. Replace '{bound.metric}' with a bound like p99: 50ms."
        if bound.facts.tokens is False:
            return f"whose first response may hold no token. Replace '{bound.metric}' with 'ttft'."
    if streams and "stream" in workload.model_fields_set and not workload.stream:
        return "which migload always streams. Remove 'stream'."
    for field in workload.body.keys() & _OWN_FIELDS.keys():
        fix = f"Use the workload's '{_OWN_FIELDS[field]}'" if _OWN_FIELDS[field] else "Remove it"
        return f"and its 'body' cannot set '{field}'. {fix}."
    files = [path for path in workload.data if path.suffix.lower() != ".json"]
    if files and data_kind(files, workload.column) is not DataKind.TEXT:
        return "which take text. Give 'data' a .txt, .csv, .json or .jsonl file."
    if workload.data and workload.prompt_tokens:
        return "and 'data' and 'prompt_tokens' both set their prompts. Keep one."
    if workload.verbatim and not workload.data:
        return "and 'verbatim' is for 'data'. To let generated prompts share a start, use 'shared_prefix'."
    if workload.names_a_column and not (workload.arrivals.trace or workload.after):
        return "and a length's 'column' is one of a trace. Add `arrivals: {trace: FILE}`."
    return None


def _given(workload: Workload, *keys: str) -> list[str]:
    defaults = Workload.model_fields
    changed = (k for k in keys if getattr(workload, k) != defaults[k].get_default(call_default_factory=True))
    return [f"'{key}'" for key in changed]
