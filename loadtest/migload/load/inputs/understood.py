"""A workload's requests as migload built them, to show before the load and in the report."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum

from migload.common.files import Record
from migload.common.progress import note
from migload.common.wording import duration, listing, number, percent, plural
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.samples import Shapes


class Encoding(StrEnum):
    """How tensors get to the server."""

    BINARY = "binary"
    TYPED = "typed"
    JSON = "json"
    SHARED_MEMORY = "shared_memory"


_SENT = {
    Encoding.TYPED: ", sent as typed lists",
    Encoding.JSON: ", sent as JSON",
    Encoding.SHARED_MEMORY: ", in shared memory",
}


class TensorUnderstood(Record):
    name: str
    datatype: str
    smallest: list[int]
    largest: list[int]
    """With `smallest`, the range of each size as it is sent, the batch included."""
    source: str

    @property
    def shape(self) -> str:
        pairs = zip(self.smallest, self.largest, strict=True)
        return f"[{', '.join(str(low) if low == high else f'{low} to {high}' for low, high in pairs)}]"


class LengthsUnderstood(Record):
    least: int
    median: int
    most: int
    source: str

    def __str__(self) -> str:
        spread = f"{self.least:,} to {self.most:,} tokens, median {self.median:,}"
        return f"{plural(self.most, 'token') if self.least == self.most else spread} ({self.source})"


class SessionsUnderstood(Record):
    least_turns: int
    mean_turns: float
    most_turns: int
    think_s: list[float]
    """The least, the median and the most. Empty if no session has a second turn."""
    longest_tokens: int
    """Of a prompt with its history. That of `data` is judged by its size."""

    def __str__(self) -> str:
        turns = plural(self.most_turns, "turn")
        if self.least_turns < self.most_turns:
            turns = f"{self.least_turns:,} to {turns}, mean {number(self.mean_turns)}"
        if not self.think_s:
            return turns
        least, median, most = map(duration, self.think_s)
        think = most if least == most else f"{least} to {most}, median {median},"
        return (
            f"{turns}, each {think} after the answer before. The history brings a prompt to about "
            f"{self.longest_tokens:,} tokens at most"
        )


class PromptsUnderstood(Record):
    """The requests of a workload on the OpenAI-compatible API."""

    api: str
    model: str
    """As the server names it."""
    batch: int = 1
    data: str | None = None
    prompt_tokens: LengthsUnderstood | None = None
    output_tokens: LengthsUnderstood | None = None
    exact_output: bool = False
    """The server was told to ignore the end of the text."""
    stamped: bool = True
    """Each text begins with a random number, after any shared prefix."""
    shared_tokens: int = 0
    system_bytes: int = 0
    """Of the system prompts that the data's conversations share, which come before that number."""
    template_tokens: int | None = None
    """What the server counts of a prompt that holds only that number."""
    sessions: SessionsUnderstood | None = None
    block_tokens: int = 0
    repeated_share: float | None = None
    """These two are of a trace's `hash_ids`. The share is of the prompts' tokens."""
    images: int = 0
    linked_images: int = 0
    """The distinct ones, and those of them that the server must fetch."""

    def lines(self) -> Iterator[str]:
        each = "each session" if self.sessions else "each"
        start = f"{each} with a random number first" if self.stamped else "sent as they are"
        shared = f", after a shared prefix of {self.shared_tokens:,} tokens" * bool(self.shared_tokens)
        shared += ", after the system prompt" * (self.stamped and bool(self.system_bytes))
        texts = "prompts" if self.output_tokens else f"texts, {self.batch:,} a request"
        if self.block_tokens:
            start = (
                f"in the trace's blocks of {self.block_tokens:,}, so that "
                f"{percent(self.repeated_share, 0)} of their tokens repeat an earlier prompt's start"
            )
        if self.sessions:
            yield f"sessions: {self.sessions}"
            texts = "new in each turn"
        yield f"{texts}: {self.data or f'random words, {self.prompt_tokens}'}, {start}{shared}"
        if self.images:
            linked = f", {self.linked_images:,} as URLs for the server to fetch" * bool(self.linked_images)
            yield f"images: {self.images:,} distinct{linked}"
        if self.output_tokens:
            yield f"answers: {'' if self.exact_output else 'at most '}{self.output_tokens}"


class InputsUnderstood(Record):
    requests: int
    """The distinct ones, which repeat in turn."""
    shapes: int = 1
    samples: int | None = None
    """Those in the user's data. Null if all is generated."""
    samples_used: int | None = None
    tensors: list[TensorUnderstood]
    encoding: Encoding | None = None
    prompts: PromptsUnderstood | None = None

    @classmethod
    def of(
        cls, shapes: Sequence[Shapes], model: ModelInfo, sources: Mapping[str, str], **counts: int | None
    ) -> "InputsUnderstood":
        """From the shapes of each request."""
        tensors = []
        for name, info in model.inputs.items():
            if own := [request[name] for request in shapes if name in request]:
                low, high = ([end(sizes) for sizes in zip(*own, strict=True)] for end in (min, max))
                tensors.append(
                    TensorUnderstood(
                        name=name, datatype=info.datatype, smallest=low, largest=high, source=sources[name]
                    )
                )
        distinct = len({frozenset(request.items()) for request in shapes})
        return cls(requests=len(shapes), shapes=distinct, tensors=tensors, **counts)

    def __str__(self) -> str:
        text = plural(self.requests, "distinct request") + f" in {self.shapes:,} shapes" * (self.shapes > 1)
        if self.prompts:
            text = f"{self.prompts.api} requests for '{self.prompts.model}'"
        sent = _SENT.get(self.encoding or Encoding.BINARY, "")
        if self.samples is None:
            return f"{text}, generated{sent}"
        part = f"{self.samples_used:,} of " if self.samples_used != self.samples else ""
        return f"{text}, from {part}the data's {plural(self.samples, 'sample')}{sent}"

    def lines(self) -> Iterator[str]:
        yield from (f"  {t.name} {t.datatype} {t.shape}: {t.source}" for t in self.tensors)
        yield from (f"  {line}" for line in (self.prompts.lines() if self.prompts else ()))


def show_inputs(inputs: Mapping[str, InputsUnderstood]) -> None:
    """Workloads with the same inputs are shown together."""
    alike: dict[str, list[str]] = {}
    for name, understood in inputs.items():
        alike.setdefault("\n".join([f"{understood}.", *understood.lines()]), []).append(name)
    for text, names in alike.items():
        note(f"Inputs of {listing(names)}: {text}")
