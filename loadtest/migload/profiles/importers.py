"""Other tools' tables as profile rows, with a warning for each kind of row that contradicts itself."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from migload.common.errors import BadInput, did_you_mean
from migload.gpu import catalogue
from migload.gpu.notation import WHOLE_GPU
from migload.profiles.analyzers import (
    GPU_TABLE,
    MODEL_COLUMNS,
    PERF_COLUMNS,
    SERVER_TABLE,
    Given,
    Values,
    model_analyzer,
    perf_analyzer,
)
from migload.profiles.request_files import REQUEST_FORMATS
from migload.profiles.rows import CPU, ProfileRow, build_row
from migload.readers.tables.reader import Table, read_table

# How far batch / throughput may lie from the stated latency, beyond the rounding of the latter.
_TOLERANCE = 0.05
# Two measurements of a point that lie further apart are of different things.
_REPEAT_TOLERANCE = 0.25
_PARVAGPU_ROUNDING_MS = 0.5
_PARVAGPU_COLUMNS = ("Mig instance", "Batch size", "Workload Number", "Throughput", "Latency")
_MIGPERF_COLUMNS = ("model_name", "batch_size", "latency", "throughput", "mig_profile")
_UNMEASURED = {"status": "failed", "note": "no measurement"}


def format_named(name: str) -> str:
    known = [*FORMATS, *REQUEST_FORMATS]
    if (name := name.strip().lower().replace("_", "-")) not in known:
        raise BadInput(f"'{name}' is not a format that migload imports.{did_you_mean(name, known)}")
    return name


def import_profile(kind: str, path: Path, gpu_type: str, **said: Any) -> tuple[list[ProfileRow], list[str]]:
    """Read a table of one of `FORMATS`, or every table under a folder. `said` are fields of `Given`."""
    tool, columns, reader, flags, left_out = FORMATS[format_named(kind)]
    if unused := [name for name, value in said.items() if value is not None and name not in flags]:
        raise BadInput(f"{tool}'s tables say that themselves. Remove --{unused[0]}.")
    # The research tools ran on MIG alone.
    given = Given(catalogue.type_name(gpu_type) if flags else catalogue.gpu_type(gpu_type).name, **said)
    rows: dict[tuple[object, ...], ProfileRow] = {}
    warnings: list[str] = []
    for file in _tables_under(path):
        label = file.relative_to(path).as_posix() if path.is_dir() else file.name
        if path.is_dir() and (whole := _ensemble_of(file)):
            warnings.append(f"{label} was left out: it is one step of the ensemble in {whole.name}.")
            continue
        table = read_table(file, expect=columns)
        if missing := [name for name in columns if table.find(name) is None]:
            raise BadInput(f"{file} has no column '{missing[0]}'. Give {tool}'s results, or check --format.")
        common = {"gpu_type": given.gpu_type, "origin": "imported"}
        sources = [f"{tool} {label}:{line}" for line in table.columns[0].source.lines]
        read = [build_row(table, at, common | v | {"source": sources[at]}) for at, v in reader(table, given)]
        warnings += _warnings(label, read)
        if len(read) < len(table):
            warnings.append(
                f"{label}: {len(table) - len(read)} of {len(table)} lines were left out. {left_out}"
            )
        for row in read:
            rows[row.key] = _surer(rows.get(row.key, row), row)
    if not rows:
        raise BadInput(f"No line of {path} gives the time of a batch on {given.gpu_type}. {left_out}")
    if given.gpu_type != CPU and any(row.slice != WHOLE_GPU for row in rows.values()):
        # A layout can place MIG slices only on a GPU whose geometry is known.
        catalogue.gpu_type(given.gpu_type)
    return sorted(rows.values(), key=lambda row: row.batch) if flags else list(rows.values()), warnings


def _tables_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # ParvaGPU's repository keeps its profiles beside tables of other kinds.
    folder = path / "prof_data" if (path / "prof_data").is_dir() else path
    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() == ".csv" and f.name[0] != ".")
    files = [file for file in files if file.name not in (GPU_TABLE, SERVER_TABLE)]
    if not files:
        raise BadInput(f"{path} holds no .csv file. Give the folder with the profiling tables.")
    return files


def _ensemble_of(file: Path) -> Path | None:
    """Beside an ensemble's FILE, perf_analyzer writes NAME_vVERSION.FILE for each of its members."""
    wholes = (file.with_name(file.name[end.end() :]) for end in re.finditer(r"_v-?\d*\.(?=.)", file.name))
    return next(filter(Path.is_file, wholes), None)


def _surer(one: ProfileRow, other: ProfileRow) -> ProfileRow:
    """Of two rows for one point: that which needed no correction, or else the slower."""
    if bool(one.note) == bool(other.note) and one.latency_ms and other.latency_ms:
        slower = max(one.latency_ms, other.latency_ms)
        if abs(one.latency_ms - other.latency_ms) > _REPEAT_TOLERANCE * slower:
            raise BadInput(
                f"{one.source} and {other.source} both give batch {one.batch} of {one.model} on {one.slice}, "
                f"in {one.latency_ms:.3g} and {other.latency_ms:.3g} ms. Import only the one that you mean."
            )
    return min(one, other, key=lambda row: (bool(row.note), row.throughput or 0))


def _parvagpu(table: Table, _: Given) -> Iterator[tuple[int, Values]]:
    """One model a file. Throughput is for each process, and latency is rounded to the millisecond."""
    sizes, batches, counts = (table.column(n).integers(minimum=1).tolist() for n in _PARVAGPU_COLUMNS[:3])
    rates = table.column("Throughput").numbers(minimum=0).tolist()
    latencies = table.column("Latency").numbers(minimum=0, unit="s").tolist()
    points = list(zip(sizes, batches, counts, strict=True))
    rate_of = dict(zip(points, rates, strict=True))
    for at, (size, batch, count) in enumerate(points):
        values = {"model": table.path.stem, "slice": f"{size}g", "batch": batch, "instances": count}
        values["sharing"] = "mps"
        if not rates[at]:
            yield at, values | _UNMEASURED
            continue
        latency_ms = 1000 * batch / rates[at]
        values |= {"latency_ms": latency_ms, "throughput": rates[at] * count}
        if rate_of.get((size, batch, count - 1)) == rates[at]:
            values |= {"status": "suspect", "note": "the figures repeat those of one process fewer"}
        elif not _agree(latency_ms, 1000 * latencies[at], _PARVAGPU_ROUNDING_MS):
            values |= {"status": "suspect", "note": "latency and throughput disagree"}
        yield at, values


def _migperf(table: Table, _: Given) -> Iterator[tuple[int, Values]]:
    """Latency is in ms. Nothing in a table tells training from inference, but its folder's name does."""
    task = _migperf_task(table.path)
    models, slices = table.column("model_name").texts(), table.column("mig_profile").texts()
    batches = table.column("batch_size").integers(minimum=1).tolist()
    latencies = table.column("latency").numbers(minimum=0, unit="ms").tolist()
    rates = table.column("throughput").numbers(minimum=0).tolist()
    length, spread, activity, memory = (
        column.optional_numbers() if column else [None] * len(table)
        for column in map(table.find, ("seq_length", "latency_std", "gract_mean", "fb_used_mean"))
    )
    for at, batch in enumerate(batches):
        values = {
            "task": task,
            "model": models[at],
            "slice": slices[at],
            "batch": batch,
            "length": length[at],
        }
        if not latencies[at]:
            yield at, values | _UNMEASURED
            continue
        rate = 1000 * batch / latencies[at]
        values |= {"latency_ms": latencies[at], "latency_std_ms": spread[at], "throughput": rate}
        values |= {"activity": activity[at], "memory_mib": memory[at]}
        if not _agree(rate, rates[at]):
            values["note"] = "the stated throughput is not batch / latency, so it was computed again"
        yield at, values


def _migperf_task(file: Path) -> str:
    for name in (file.stem, *(folder.name for folder in file.resolve().parents[:2])):
        if "train" in name.lower():
            return "training"
        if "infer" in name.lower():
            break
    return "inference"


def _agree(one: float, other: float, rounding: float = 0.0) -> bool:
    return abs(one - other) <= rounding + _TOLERANCE * max(one, other)


def _warnings(label: str, rows: list[ProfileRow]) -> list[str]:
    suspects = [
        f"{row.source} ({row.model}, {row.slice}, batch {row.batch}, {row.instances} processes): {row.note}. "
        "It is marked suspect, and left out of simulations."
        for row in rows
        if row.status == "suspect"
    ]
    corrected = Counter(row.note for row in rows if row.status == "ok" and row.note)
    return suspects + [
        f"{label}: in {count} of {len(rows)} rows {note}." for note, count in corrected.items()
    ]


class _Tool(NamedTuple):
    name: str
    columns: tuple[str, ...]
    reader: Callable[[Table, Given], Iterator[tuple[int, Values]]]
    flags: tuple[str, ...] = ()
    """What its tables may not say."""
    left_out: str = ""
    """Why a line may give no row."""


FORMATS = {
    "perf-analyzer": _Tool(
        "perf_analyzer",
        PERF_COLUMNS,
        perf_analyzer,
        ("model", "slice", "batch", "length", "instances"),
        "One line is used for each batch size, if some load kept the server busy. "
        "A sweep with --concurrency-range does that.",
    ),
    "model-analyzer": _Tool(
        "Model Analyzer",
        MODEL_COLUMNS,
        model_analyzer,
        ("model", "slice", "length"),
        "A line counts if it is of one model on this kind of device, at a concurrency of 1 or one that "
        "fills every batch twice over. One is used for each batch size and instance count.",
    ),
    "parvagpu": _Tool("ParvaGPU", _PARVAGPU_COLUMNS, _parvagpu),
    "migperf": _Tool("MIGPerf", _MIGPERF_COLUMNS, _migperf),
}
