"""The profile: a CSV with one row for each model, slice, batch size and number of instances."""

import difflib
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from migload.common.csv_output import write_csv
from migload.common.errors import BadInput
from migload.common.files import FORMAT, check_format
from migload.common.validation import problem
from migload.gpu.catalogue import find_gpu_type, type_name
from migload.gpu.notation import WHOLE_GPU, cpu_cores, parse_slices
from migload.readers.tables.columns import Column
from migload.readers.tables.reader import Table, read_table

CPU = "cpu"
MAX_ROWS = 500_000
MAX_BATCH = 65_536
MAX_INSTANCES = 256
MAX_TOKENS = 1_000_000_000

Task = Literal["inference", "training"]
TokenEngine = Literal["vllm", "llama.cpp"]
RowOrigin = Literal["measured", "imported", "emulated", "made-up", "assumed"]
Positive = Annotated[float | None, Field(gt=0)]
NotNegative = Annotated[float | None, Field(ge=0)]


class ProfileRow(BaseModel):
    """One point of a sweep. The fields are the file's columns, and None is an empty cell.

    A token server has one row for a slice. It names an `engine`, and `batch` is its limit on sequences.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    model: str = Field(min_length=1, max_length=200)
    task: Task = "inference"
    gpu_type: str = Field(min_length=1)
    """A name from the catalogue where it has one, or `cpu`."""
    slice: str
    batch: int = Field(ge=1, le=MAX_BATCH)
    length: int | None = Field(default=None, ge=1)
    instances: int = Field(default=1, ge=1, le=MAX_INSTANCES)
    power_limit_w: Positive = None
    clock_mhz: int | None = Field(default=None, ge=1)
    status: Literal["ok", "oom", "failed", "suspect"] = "ok"
    """Only `ok` rows are simulated, emulated or planned with."""
    latency_ms: Positive = None
    """The mean time that one instance computes a batch (or a training step) while all instances are busy."""
    latency_std_ms: NotNegative = None
    latency_p50_ms: Positive = None
    latency_p99_ms: Positive = None
    latency_max_ms: Positive = None
    """The longest that any batch took, which shows how long the server stalls."""
    throughput: Positive = None
    """Samples a second, added over the instances."""
    batch_overhead_ms: NotNegative = None
    """How much longer than `latency_ms` a batch occupies its instance, whatever its size."""
    request_overhead_ms: NotNegative = None
    """The same, for each request in the batch."""
    transit_ms: NotNegative = None
    """The part of a request's latency that occupies no instance: the client, the wire and gRPC."""
    after_idle_ms: NotNegative = None
    """How much longer a batch takes if its instance was idle before it."""
    reshape_ms: NotNegative = None
    """How much longer it takes if the one before it on its instance had another size or length."""
    at_once: float | None = Field(default=None, ge=1)
    """For a black box: how many of `batch` requests that came together it served side by side."""
    drift: float | None = Field(default=None, ge=0, le=1)
    """The standard deviation of the speed over a second or two, as a share of the usual speed."""
    batches: int | None = Field(default=None, ge=1)
    """How many were timed."""
    rounds: int | None = Field(default=None, ge=1)
    memory_mib: NotNegative = None
    activity: float | None = Field(default=None, ge=0, le=1)
    power_w: Positive = None
    """Of the whole GPU, while this slice alone is at work."""
    idle_w: Positive = None
    energy_j_per_sample: Positive = None
    origin: RowOrigin
    source: str = ""
    """What made the row: a command, or a file and its line."""
    sharing: Literal["instances", "mps"] = "instances"
    """What `instances` counted: copies of the model in one server, or processes under MPS."""
    model_hash: str = ""
    """Of the model's files when it was measured: `model_hashes`, with spaces between them."""
    launcher: str | None = None
    backend: str | None = None
    note: str = ""
    engine: TokenEngine | None = None
    """Whose scheduler a token server has."""
    max_batch_tokens: int | None = Field(default=None, ge=1, le=MAX_TOKENS)
    """The most tokens in a step."""
    kv_tokens: int | None = Field(default=None, ge=1, le=MAX_TOKENS)
    """What the KV cache holds. With None, it never fills."""
    kv_pool: Literal["shared", "split"] | None = None
    """`split` gives each of the `batch` sequences an equal part of the cache."""
    max_request_tokens: int | None = Field(default=None, ge=1, le=MAX_TOKENS)
    """The longest prompt and answer together, where that is less than the cache allows."""
    host_cache_tokens: int | None = Field(default=None, ge=0, le=MAX_TOKENS)
    """How many more tokens of past prompts the host's memory keeps."""
    prefix_cache: Literal["on", "off"] | None = None
    """None is on."""
    template_tokens: int | None = Field(default=None, ge=0, le=MAX_TOKENS)
    """Those at the start of every chat's prompt, which come from the cache."""
    steps_ahead: int | None = Field(default=None, ge=0, le=1)
    """1 if the server chooses a step's requests while the step before it runs."""
    step_ms: NotNegative = None
    """What every step takes. The next five come on top."""
    prefill_step_ms: NotNegative = None
    """For a step that holds any of a prompt."""
    prefill_ms: NotNegative = None
    """For each token in the step, of a prompt or of an answer, beyond the first `free_tokens`."""
    decode_ms: NotNegative = None
    """For each request that decodes."""
    context_ms: NotNegative = None
    """For each token in the context of those."""
    attention_ms: NotNegative = None
    """For each pair of a prompt's token and a token before it."""
    free_tokens: NotNegative = None
    """So many are computed while the weights are read, which `step_ms` pays for."""
    decode_discount: float | None = Field(default=None, ge=0, le=1)
    """The share of a token by which a decode counts for less than one of a prompt."""
    transit_token_ms: NotNegative = None
    """What each token of a prompt adds to `transit_ms`, as in tokenizing."""
    fit_error: float | None = Field(default=None, ge=0, le=1)
    """The standard deviation of the fitted speed's error, as a share of that speed."""
    far_error: float | None = Field(default=None, ge=0, le=1)
    """The same, for requests four times as long as the fitted ones, or prompts a quarter as long."""
    seen_mean_prompt: NotNegative = None
    seen_mean_output: NotNegative = None
    ttft_p50_error: float | None = None
    ttft_p99_error: float | None = None
    tpot_p50_error: float | None = None
    tpot_p99_error: float | None = None
    latency_p50_error: float | None = None
    latency_p99_error: float | None = None
    """How far above those of the fitted runs these percentiles lie when they are played again, as shares."""
    seen_batch: int | None = Field(default=None, ge=0)
    seen_step_tokens: int | None = Field(default=None, ge=0)
    seen_context_tokens: int | None = Field(default=None, ge=0)
    seen_prompt_tokens: int | None = Field(default=None, ge=0)
    """How far the fitted runs went: a step's requests, tokens and context, and the longest prompt."""

    @model_validator(mode="before")
    @classmethod
    def _full_names(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not values.get("gpu_type") or not values.get("slice"):
            return values
        gpu_type = type_name(values["gpu_type"])
        return values | {"gpu_type": gpu_type, "slice": slice_name(gpu_type, values["slice"])}

    @model_validator(mode="after")
    def _has_a_time(self) -> Self:
        if self.status == "ok" and self.engine:
            if not self.max_batch_tokens or not (self.step_ms or self.prefill_ms):
                raise BadInput(
                    "a row with an 'engine' needs its max_batch_tokens, and a step_ms or prefill_ms above 0. "
                    "Fill them in, or set the status to 'failed'."
                )
        elif self.status == "ok" and self.latency_ms is None:
            raise BadInput("an 'ok' row needs its latency_ms. Fill it in, or set the status to 'failed'.")
        return self

    @property
    def key(self) -> tuple[object, ...]:
        """The point's settings, without its results. A profile has one row for each key."""
        point = (self.model, self.task, self.gpu_type, self.slice, self.batch, self.length, self.instances)
        return (*point, self.power_limit_w, self.clock_mhz)


COLUMNS = tuple(ProfileRow.model_fields)
# By metric and percentile.
FIT_ERRORS = {(m[1], int(m[2])): m[0] for name in COLUMNS if (m := re.fullmatch(r"(\w+)_p(\d+)_error", name))}
_REQUIRED = ("model", "gpu_type", "slice", "batch", "latency_ms", "origin")
_UNITS = {"ms": "ms", "w": "W", "mhz": "MHz", "mib": "MiB"}
_KEYWORDS = (
    "task",
    "status",
    "origin",
    "sharing",
    "launcher",
    "backend",
    "engine",
    "kv_pool",
    "prefix_cache",
)
_TEXTS = ("model", "gpu_type", "slice", "source", "model_hash", "note")


def slice_name(gpu_type: str, name: str) -> str:
    """The one spelling of a slice: `1g.10gb` for `MIG 1g` on an A100 80GB."""
    (count, slice_), *others = parse_slices(name)
    if others or count > 1:
        raise BadInput(f"'{name}' names several slices. Give one.")
    if (cpu_cores(slice_) is not None) != (gpu_type == CPU):
        raise BadInput(f"'{name}' is not a slice of '{gpu_type}'. Give type cpu to CPU slices only.")
    known = find_gpu_type(gpu_type)
    return known.profile(slice_).name if known and slice_ != WHOLE_GPU else slice_


def write_profile(path: Path, rows: Iterable[ProfileRow]) -> None:
    """Replace the file in one step, so that a sweep can save after every point."""
    cells = ([FORMAT, *(_cell(getattr(row, column)) for column in COLUMNS)] for row in rows)
    write_csv(path, ["format", *COLUMNS], cells)


def _cell(value: object) -> object:
    return float(f"{value:.7g}") if isinstance(value, float) else value


def read_profile(path: str | os.PathLike[str], *, allow_empty: bool = False) -> list[ProfileRow]:
    table = read_table(Path(path), expect=("format", *COLUMNS), allow_empty=allow_empty, max_rows=MAX_ROWS)
    if (version := table.find("format")) is None:
        raise BadInput(
            f"{path} is not a migload profile: it has no column 'format'. "
            "Make one with `migload profile run` or `migload profile import`."
        )
    for number in sorted(set(version.integers().tolist())):
        check_format(number, path)
    for name in _REQUIRED:
        table.column(name)
    found = {name: column for name in COLUMNS if (column := table.find(name)) is not None}
    _check_spelling(table, found)
    columns = {name: _values(name, column) for name, column in found.items()}
    rows = [
        build_row(table, at, {name: cells[at] for name, cells in columns.items() if cells[at] != ""})
        for at in range(len(table))
    ]
    _check_distinct(table, rows)
    return rows


def build_row(table: Table, at: int, values: dict[str, Any]) -> ProfileRow:
    """A row from the values of a table's row `at`, whose line an error names."""
    try:
        return ProfileRow(**values)
    except ValidationError as error:
        first = error.errors()[0]
        fault = "this is empty. Fill it in." if first["type"] == "missing" else problem(first)
        raise table.error(at, ": ".join([*map(str, first["loc"]), fault])) from None


def _check_spelling(table: Table, found: dict[str, Column]) -> None:
    """Other columns are ignored, unless one looks like a known column that is absent."""
    absent = [name for name in COLUMNS if name not in found]
    for name in set(table.names) - {column.name for column in found.values()}:
        if close := difflib.get_close_matches(name.lower(), absent, n=1, cutoff=0.88):
            raise BadInput(f"{table.path} has the unknown column '{name}'. Did you mean '{close[0]}'?")


def _values(name: str, column: Column) -> list[Any]:
    if name in _KEYWORDS:
        return [text.lower() for text in column.texts(missing=True)]
    if name in _TEXTS:
        return column.texts(missing=True)
    numbers = column.numbers(missing=True, unit=_UNITS.get(name.rpartition("_")[2]))
    return ["" if math.isnan(number) else number for number in numbers.tolist()]


def _check_distinct(table: Table, rows: list[ProfileRow]) -> None:
    first: dict[tuple[object, ...], int] = {}
    for at, row in enumerate(rows):
        if (earlier := first.setdefault(row.key, at)) != at:
            line = table.columns[0].source.lines[earlier]
            raise table.error(at, f"this measures the same point as line {line}. Keep one.")
