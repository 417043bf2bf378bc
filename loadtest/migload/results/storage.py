"""Records on disk: an append-only log during a run, and `requests.parquet` after it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.files import FORMAT, check_format, replacing
from migload.common.units import NS_PER_S
from migload.load.outcomes import DROP_MESSAGES, NEVER, OPTIONAL, PRESENT_WITH, STATUS_NAMES, DropCause
from migload.results.manifest import Manifest
from migload.results.records import OTHER_ERRORS, ROW, Records, start_times

LOG_NAME = "requests.log"
PARQUET_NAME = "requests.parquet"

_GROUP_ROWS = 1 << 17
_MAX_ERRORS = 1000
# In a log of the first release, these alone tell whose fault a drop was.
_ALWAYS_KEPT = frozenset(DROP_MESSAGES.values())
_COLUMNS = ROW.names or ()
# A batch in the log lists its columns, but those of the first release do not.
_FIRST_RELEASE_COLUMNS = ROW.descr[:10]


def append_batch(folder: Path, rows: bytes, errors: Sequence[str]) -> None:
    with (folder / LOG_NAME).open("ab") as log:
        log.write(msgpack.packb({"format": FORMAT, "columns": ROW.descr, "rows": rows, "errors": errors}))


def logged_requests(folder: Path) -> int:
    """An estimate from the log's size, slightly too high."""
    log = folder / LOG_NAME
    return log.stat().st_size // ROW.itemsize if log.exists() else 0


class ErrorTable:
    """Joins the error lists of many batches into one."""

    def __init__(self) -> None:
        self._indexes = {"": 0}

    @property
    def messages(self) -> tuple[str, ...]:
        return tuple(self._indexes)

    def indexes(self, messages: Iterable[str]) -> NDArray[np.uint16]:
        known = self._indexes
        kept = (
            text if text in known or len(known) < _MAX_ERRORS or text in _ALWAYS_KEPT else OTHER_ERRORS
            for text in messages
        )
        return np.array([known.setdefault(text, len(known)) for text in kept], np.uint16)

    def decode(self, batch: dict[str, Any], dtype: np.dtype[np.void] = ROW) -> NDArray[np.void]:
        rows = np.frombuffer(batch["rows"], dtype).copy()
        rows["error"] = self.indexes(batch["errors"])[rows["error"]]
        return rows


def seal_log(folder: Path, manifest: Manifest) -> None:
    """Turn the log into Parquet, if there still is one. It is deleted only once that file is complete."""
    # The caller has the folder's lock, so any draft was left by a killed process.
    for draft in folder.glob(f".{PARQUET_NAME}.*part"):
        draft.unlink()
    if (folder / LOG_NAME).exists():
        write_records(folder, manifest, _log_groups(folder / LOG_NAME))
        (folder / LOG_NAME).unlink()


def _log_groups(path: Path) -> Iterator[Records]:
    table = ErrorTable()
    group: list[NDArray[np.void]] = []
    size = 0
    with path.open("rb") as log:
        batches = msgpack.Unpacker(log, max_buffer_size=2**31 - 1)
        # A crash can leave half a batch at the end, and a power cut can leave zeros.
        while isinstance(batch := next(batches, None), dict):
            check_format(batch.get("format"), path)
            columns = batch.get("columns", _FIRST_RELEASE_COLUMNS)
            group.append(table.decode(batch, np.dtype([(name, code) for name, code in columns])))
            if (size := size + len(group[-1])) >= _GROUP_ROWS:
                yield Records.from_rows(np.concatenate(group), table.messages)
                group, size = [], 0
    yield Records.from_rows(np.concatenate(group or [np.empty(0, ROW)]), table.messages)


def write_records(folder: Path, manifest: Manifest, parts: Iterable[Records]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    labels = _labels(manifest)
    text = pa.dictionary(pa.int32(), pa.string())
    kinds = [(name, text if name in labels else pa.int64()) for name in _COLUMNS]
    schema = pa.schema([*kinds[:3], ("warmup", pa.bool_()), *kinds[3:]])

    def column(part: Records, name: str) -> Any:
        if name == "warmup":
            return pa.array(part.started_ns < round(manifest.warmup_s * NS_PER_S))
        if (values := getattr(part, name)) is None:
            return pa.nulls(len(part), schema.field(name).type)
        if name not in labels:
            return pa.array(values, mask=values == NEVER)
        names, absent = (part.errors, 0) if name == "error" else (labels[name], NEVER)
        codes = values.astype(np.int32)
        return pa.DictionaryArray.from_arrays(codes, pa.array(names, pa.string()), mask=codes == absent)

    # Without the stored Arrow schema, other readers get plain strings in place of categories.
    options = {"compression": "zstd", "use_dictionary": list(labels), "store_schema": False}
    with replacing(folder / PARQUET_NAME) as file, pq.ParquetWriter(file, schema, **options) as writer:
        writer.add_key_value_metadata({"format": str(FORMAT)})
        for part in parts:
            columns = [column(part, name) for name in schema.names]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema), _GROUP_ROWS)


def read_records(folder: Path, manifest: Manifest) -> Records:
    import pyarrow as pa

    path = folder / PARQUET_NAME
    try:
        return _read_parquet(path, _labels(manifest))
    except (OSError, KeyError, pa.ArrowException) as error:
        raise BadInput(
            f"Cannot read the records in {path} ({error}). Restore the file as the run wrote it."
        ) from None


def _read_parquet(path: Path, labels: dict[str, Sequence[str]]) -> Records:
    import pyarrow.parquet as pq

    stored = [name for name in pq.read_schema(path).names if name in _COLUMNS]
    file = pq.ParquetFile(path, read_dictionary=[name for name in stored if name in labels])
    check_format(int((file.metadata.metadata or {}).get(b"format", FORMAT)), path)
    table, size = ErrorTable(), file.metadata.num_rows
    columns: dict[str, Any] = {name: np.empty(size, ROW[name]) for name in _COLUMNS if name not in OPTIONAL}
    start = 0
    for batch in file.iter_batches(_GROUP_ROWS, use_threads=False):
        rows = slice(start, start := start + batch.num_rows)
        # An optional column takes memory only once it turns out to have a value.
        for name in stored:
            if name not in columns and batch[PRESENT_WITH.get(name, name)].null_count < batch.num_rows:
                columns[name] = np.full(size, NEVER, ROW[name])
        for name, column in columns.items():
            if name not in labels:
                column[rows] = batch[name].fill_null(NEVER).to_numpy()
                continue
            names = batch[name].dictionary.to_pylist()
            places = {label: place for place, label in enumerate(labels[name])}
            codes = table.indexes([*names, ""]) if name == "error" else [*(places[n] for n in names), NEVER]
            column[rows] = np.array(codes)[batch[name].indices.fill_null(len(names)).to_numpy()]
    order = np.argsort(start_times(columns["scheduled_ns"], columns.get("chain_ns")), kind="stable")
    for name in columns:
        columns[name] = columns[name][order]
    return Records(**columns, errors=table.messages)


def _labels(manifest: Manifest) -> dict[str, Sequence[str]]:
    """The columns that are stored as text, and the text of each code. Records bring their own errors."""
    return {
        "workload": [workload["name"] for workload in manifest.scenario["workloads"]],
        "endpoint": [endpoint.name for endpoint in manifest.endpoints],
        "status": STATUS_NAMES,
        "error": (),
        "drop_cause": [cause.name.lower() for cause in DropCause],
    }
