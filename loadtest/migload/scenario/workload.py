"""One stream of requests to one model."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationInfo,
    model_validator,
)

from migload.common.errors import BadInput
from migload.common.wording import listing
from migload.scenario.arrivals import Arrivals, Trace
from migload.scenario.data import TABLE_SUFFIXES, DataKind, data_kind
from migload.scenario.fields import (
    AnyCase,
    Count,
    FilePath,
    Name,
    NameOrFolder,
    Names,
    OneOrMany,
    Rate,
    Seconds,
    Section,
    Share,
    is_stored,
)
from migload.scenario.growth import Growth
from migload.scenario.slo import CHAIN_METRICS, METRICS, Bound, Slo, is_slo_key

MAX_TURNS = 1000

Routing = Annotated[Literal["round-robin", "random", "least-outstanding"], AnyCase]
Api = Literal["chat", "completions", "embeddings", "rerank"]
Datatype = Literal[
    "BOOL", "BYTES", "FP16", "BF16", "FP32", "FP64",
    "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64",
]  # fmt: skip
Parameters = dict[
    Name, StrictBool | Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] | StrictFloat | StrictStr
]

# A lone name is written as it is read, with no list around it.
Steps = Annotated[
    Names,
    BeforeValidator(lambda names: () if names is None else names),
    PlainSerializer(lambda names: names[0] if len(names) == 1 else list(names)),
]


def _upper(value: Any) -> Any:
    return value.strip().upper().removeprefix("TYPE_") if isinstance(value, str) else value


class Lognormal(Section):
    median: float = Field(gt=0)
    sigma: float = Field(ge=0)
    max: Count


class Length(Section):
    """A distribution for the dimensions that an input's shape leaves open."""

    uniform: tuple[Count, Count] | None = None
    """The shortest and the longest length."""
    choice: tuple[Count, ...] = ()
    lognormal: Lognormal | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"choice": [value]} if isinstance(value, int) else value

    @model_validator(mode="after")
    def _one_distribution(self) -> Self:
        _check_distribution(self, "a number")
        return self

    @property
    def longest(self) -> int:
        return self.lognormal.max if self.lognormal else max(self.uniform or self.choice)


class TokenLength(Length):
    """A number of tokens, a distribution of them, or a column of the workload's trace."""

    column: Name | None = None
    max: Count | None = None
    """A cap on the column's values."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return super().expand(int(value) if isinstance(value, str) and value.strip().isdecimal() else value)

    @model_validator(mode="after")
    def _capped_column(self) -> Self:
        if self.max and not self.column:
            raise BadInput("'max' caps the values of a 'column'. Remove it.")
        return self


class Turns(Length):
    """A number of turns, a distribution of them, or `all` those of each conversation in `data`."""

    all: bool = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"all": True} if value.strip().lower() == "all" else {"choice": [value]}
        return super().expand(value)

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if not self.all and self.longest > MAX_TURNS:
            raise BadInput(f"A session can have {MAX_TURNS:,} turns at most. Give it fewer.")
        return self


class LognormalTime(Section):
    median: Seconds = Field(gt=0)
    sigma: float = Field(ge=0)
    max: Seconds


class Think(Section):
    """A time, or a distribution of times."""

    uniform: tuple[Seconds, Seconds] | None = None
    """The shortest and the longest time."""
    choice: tuple[Seconds, ...] = ()
    lognormal: LognormalTime | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"choice": [value]} if isinstance(value, str | int | float) else value

    @model_validator(mode="after")
    def _one_distribution(self) -> Self:
        _check_distribution(self, "a time, such as 5s")
        return self


def _check_distribution(given: Length | Think, plain: str) -> None:
    keys = [key for key in type(given).model_fields if key != "max"]
    if sum(bool(getattr(given, key)) for key in keys) != 1:
        raise BadInput(f"Give {plain}, or one of {listing([repr(key) for key in keys])}.")
    if given.uniform and given.uniform[0] > given.uniform[1]:
        raise BadInput("'uniform' takes the shortest length first. Swap the two.")


class SharedPrefix(Section):
    """A start that prompts have in common, as a system prompt is. It is part of `prompt_tokens`."""

    tokens: Count
    count: Annotated[Count, Field(le=1000)] = 1
    """How many different prefixes there are. Each request takes one at random."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"tokens": value} if isinstance(value, int | str) else value


class InputSpec(Section):
    datatype: Annotated[Datatype | None, BeforeValidator(_upper)] = None
    """For a model that declares no inputs."""
    batched: bool | None = None
    """False sends such a model `shape` as it is, with no batch dimension in front."""
    parameters: Parameters = Field(default_factory=dict)
    """KServe's parameters of this input, such as MLServer's `content_type`."""
    shape: Annotated[tuple[Annotated[int, Field(ge=-1)], ...], OneOrMany] | None = None
    """Without the batch dimension. -1 takes the workload's `length`."""
    range: tuple[int | float, int | float] | None = None
    """Values lie from the first up to, but not including, the second."""
    value: bool | int | float | str | None = None
    """One value for every element."""
    file: FilePath | None = None
    """A .npy file of samples, or a folder with one file a sample."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(source is not None for source in (self.range, self.value, self.file)) > 1:
            raise BadInput("Only one of 'range', 'value' and 'file' can fill an input. Keep one.")
        if self.range and self.range[0] >= self.range[1]:
            raise BadInput("This range is empty, as its upper end is excluded. Write it like [0, 100].")
        return self


class Check(Section):
    """Compare some responses with the outputs that `data` expects. A wrong one counts as an error."""

    every: Count = 10
    rtol: float = Field(default=1e-3, ge=0)
    atol: float = Field(default=1e-5, ge=0)

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {} if value is True else value


class Sequences(Section):
    """For a stateful model: each arrival is the next step of one of the live sequences."""

    length: Count = 20
    """Steps in a sequence, unless `data` holds whole sequences."""
    live: Count = 1
    """Sequences under way at once, for each Locust worker."""


class Workload(Section):
    model: Name
    name: Name = ""
    """By default, the model's."""
    version: str = ""
    rate: Rate | None = Field(default=None, gt=0)
    """Requests a second in total, however many users or workers there are. With `turns`, sessions."""
    rate_per_user: Rate | None = Field(default=None, gt=0)
    concurrency: Count | None = None
    """A closed loop with this many requests in flight."""
    after: Steps = ()
    """In place of a rate: a request for each answer of this workload, or once all of these have answered."""
    share: Share = Field(default=1.0, gt=0)
    """With `after`: how many of the requests that reach it are sent."""
    arrivals: Arrivals = Field(default_factory=Arrivals)
    growth: Growth | None = None
    """For `plan`: how its traffic grows, such as 6%/month, 80%/year or -2%/month."""
    slo: Slo | None = None
    routing: Routing | None = None
    batch: Count = 1
    """Samples in each request."""
    inputs: dict[str, InputSpec] = Field(default_factory=dict)
    length: Length | None = None
    data: Annotated[tuple[FilePath, ...], OneOrMany] = ()
    """Real inputs: lines of text, a table, a folder of images, .npz, .npy or perf_analyzer's JSON."""
    column: Names = Field(default=(), max_length=2)
    """The column of texts in `data`, or two for a model that takes pairs."""
    processor: NameOrFolder | None = None
    """The Hugging Face model that prepares texts or images. By default, the model's source."""
    pad: Annotated[tuple[Count, ...], OneOrMany] = ()
    """Pad each input to the shortest of these lengths that holds it, and cut it at the longest."""
    check: Check | None = None
    payloads: Count | None = None
    """How many distinct requests to generate."""
    stream: bool = False
    """Use ModelStreamInfer. Decoupled and sequence models always do."""
    sequences: Sequences | None = None
    parameters: Parameters = Field(default_factory=dict)
    """KServe's parameters of each request, such as Triton's `priority`."""
    binary: bool | None = None
    """Send tensors as raw bytes, and not as lists of values. By default, wherever the server reads those."""
    api: Annotated[Api | None, AnyCase] = None
    """The call to make to an OpenAI-compatible server. By default, chat."""
    prompt_tokens: TokenLength | None = None
    """Of each generated text, as the server counts it. By default, the trace's own, or else 128."""
    output_tokens: TokenLength | None = None
    """By default, the trace's own, or else 128."""
    ignore_eos: bool = True
    """False lets an answer end before `output_tokens`."""
    turns: Turns | None = None
    """Each arrival begins a session of this many requests. Each carries the history of those before it."""
    think: Think | None = None
    """From an answer's end to the next turn. By default, no time."""
    shared_prefix: SharedPrefix | None = None
    verbatim: bool | None = None
    """Send `data` with no random number in front. By default, only for embeddings and rerank."""
    body: dict[str, JsonValue] = Field(default_factory=dict)
    """More fields for each request, such as `temperature`."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        for key in filter(is_slo_key, value) if isinstance(value, dict) else ():
            raise BadInput(f"'{key}' is part of an SLO. Move it under 'slo'.")
        if isinstance(value, dict) and "model" in value and not value.get("name"):
            return value | {"name": value["model"]}
        return value

    @model_validator(mode="after")
    def _one_source_of_load(self) -> Self:
        given = [key for key in ("rate", "rate_per_user", "concurrency", "after") if getattr(self, key)]
        given += ["stages"] if self.arrivals.stages else []
        trace = self.arrivals.trace
        if len(given) > 1:
            raise BadInput(f"'{given[0]}' and '{given[1]}' both set the load. Keep one.")
        if self.share < 1 and not self.after:
            raise BadInput("'share' is of the requests that reach a later step. Add 'after', or remove it.")
        if not given and not trace:
            raise BadInput("This workload has no load. Add `rate: 100`, in requests a second.")
        if self.after and self.arrivals != Arrivals():
            raise BadInput("A later step sends when an answer comes. Give 'arrivals' to the first step.")
        if self.after and self.growth:
            raise BadInput("A later step grows with its chain. Give 'growth' to the first step.")
        if len(set(self.after)) < len(self.after):
            raise BadInput("'after' names a workload twice. Keep one.")
        if self.slo and self.slo.end_to_end and not self.after:
            raise BadInput("'end_to_end' bounds a chain. Move it to the last step, which has an 'after'.")
        if self.concurrency and self.arrivals != Arrivals():
            raise BadInput("A closed loop sends when a response comes. Remove 'arrivals' or 'concurrency'.")
        if trace and self.rate_per_user:
            raise BadInput("A trace cannot follow the user count. Scale it with 'rate' or 'speed'.")
        if trace and self.rate and trace.factor != 1:
            raise BadInput("'rate' and the trace's 'factor' both set the load. Keep one.")
        if trace and self.rate and trace.speed != 1 and trace.scale == "time":
            raise BadInput("With `scale: time`, 'rate' and the trace's 'speed' both set the load. Keep one.")
        if self.check and not self.data:
            raise BadInput("'check' needs expected outputs. Add 'data' that holds them.")
        return self

    @model_validator(mode="after")
    def _fits_the_data(self, info: ValidationInfo) -> Self:
        if is_stored(info):
            return self
        kind = data_kind(self.data, self.column)
        if self.column and not any(path.suffix.lower() in (*TABLE_SUFFIXES, ".json") for path in self.data):
            raise BadInput("'column' picks the texts of a table. Give 'data' a .csv or .jsonl file.")
        if self.pad and kind is DataKind.IMAGES:
            raise BadInput("'pad' is for sequences, and the processor sets the size of images. Remove it.")
        return self

    @model_validator(mode="after")
    def _whole_sessions(self) -> Self:
        if self.think and not self.turns:
            raise BadInput(
                "'think' is the time between the turns of a session. Add `turns: 3`, or remove it."
            )
        if self.turns and self.concurrency:
            raise BadInput(
                "Sessions start open loop. Replace 'concurrency' with 'rate', in sessions a second."
            )
        if self.turns and self.turns.all and not self.data:
            raise BadInput("`turns: all` plays whole conversations. Add 'data' that holds them.")
        return self

    @property
    def streams_tokens(self) -> bool:
        return self.api in ("chat", "completions")

    @property
    def names_a_column(self) -> bool:
        return any(length and length.column for length in (self.prompt_tokens, self.output_tokens))

    @property
    def sends_verbatim(self) -> bool:
        return not self.streams_tokens if self.verbatim is None else self.verbatim

    @property
    def chain_metrics(self) -> tuple[str, ...]:
        """The end-to-end times of the chain that ends in it, whether or not they are bounded."""
        own = (name for name in CHAIN_METRICS if METRICS[name].tokens in (None, self.streams_tokens))
        return tuple(own) if self.after else ()

    @property
    def bounds(self) -> tuple[Bound, ...]:
        return self.slo.bounds if self.slo else ()

    @property
    def headline(self) -> Bound | None:
        """The bound that goodput goes by."""
        return self.slo.headline if self.slo else None

    def scaled(self, factor: float) -> Self:
        """This workload with `factor` times the traffic. A later step has what its chain has."""
        if self.after:
            return self
        if self.concurrency:
            return self.model_copy(update={"concurrency": max(1, round(self.concurrency * factor))})
        if self.rate:
            return self.model_copy(update={"rate": self.rate * factor})
        if self.rate_per_user:
            return self.model_copy(update={"rate_per_user": self.rate_per_user * factor})
        if trace := self.arrivals.trace:
            return self.with_trace(factor=trace.factor * factor)
        stages = tuple(s.model_copy(update={"rate": s.rate * factor}) for s in self.arrivals.stages)
        return self.model_copy(update={"arrivals": self.arrivals.model_copy(update={"stages": stages})})

    def with_trace(self, **keys: Any) -> Self:
        """This workload with some keys of its trace changed."""
        assert self.arrivals.trace
        return self.playing(self.arrivals.trace.model_copy(update=keys))

    def playing(self, trace: Trace) -> Self:
        return self.model_copy(update={"arrivals": self.arrivals.model_copy(update={"trace": trace})})


def on_one_clock(workloads: tuple[Workload, ...]) -> tuple[Workload, ...]:
    """Each trace learns whose it is, for the later steps of a chain, and which others share its clock."""
    traces = {w.name: w.arrivals.trace.placed((w.name, w.model)) for w in workloads if w.arrivals.trace}
    distinct = {trace.part: trace.model_copy(update={"factor": 1.0}) for trace in traces.values()}
    peers = tuple(distinct.values()) if len({trace.file for trace in traces.values()}) > 1 else ()
    placed = {name: trace.placed(trace.names, peers) for name, trace in traces.items()}
    return tuple(w.playing(placed[w.name]) if w.name in placed else w for w in workloads)
