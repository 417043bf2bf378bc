"""Records on disk: an append-only log during a run, and `requests.parquet` after it."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from migload.common.errors import BadInput
from migload.common.files import FORMAT, check_format, replacing
from migload.common.units import NS_PER_S
from migload.load.outcomes import NEVER, ROW, STATUS_NAMES
from migload.results.manifest import Manifest
from migload.results.records import Records

LOG_NAME = "requests.log"
PARQUET_NAME = "requests.parquet"

_GROUP_ROWS = 1 << 17
_MAX_ERRORS = 1000
_TIMES = ("scheduled_ns", "sent_ns", "done_ns", "late_ns", "first_ns", "gap_ns")


@contextmanager
def locked(folder: Path, wait_s: float = 0) -> Iterator[None]:
    """Keep other migload processes out of a run folder. The lock ends with its holder."""
    descriptor = os.open(folder, os.O_RDONLY)
    deadline = time.monotonic() + wait_s
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise BadInput(f"A run is still writing to {folder}. Wait for it to end.") from None
                time.sleep(0.1)
                continue
            except OSError:
                pass  # Some network file systems have no locks, and that is no reason to refuse a run.
            break
        yield
    finally:
        os.close(descriptor)


def append_batch(folder: Path, rows: bytes, errors: Sequence[str]) -> None:
    with (folder / LOG_NAME).open("ab") as log:
        log.write(msgpack.packb({"format": FORMAT, "rows": rows, "errors": errors}))


def logged_requests(folder: Path) -> int:
    """Going by the log's size, so a few too many."""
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
        kept = (text if text in known or len(known) < _MAX_ERRORS else "other errors" for text in messages)
        return np.array([known.setdefault(text, len(known)) for text in kept], np.uint16)

    def decode(self, batch: dict[str, Any]) -> NDArray[np.void]:
        rows = np.frombuffer(batch["rows"], ROW).copy()
        rows["error"] = self.indexes(batch["errors"])[rows["error"]]
        return rows


def seal_log(folder: Path, manifest: Manifest) -> None:
    """Turn the log into Parquet, if there still is one. The log goes only once that is whole."""
    # The caller has the folder's lock, so any draft is what a kill left.
    for draft in folder.glob(f".{PARQUET_NAME}.*part"):
        draft.unlink()
    if (folder / LOG_NAME).exists():
        write_records(folder, manifest, _log_groups(folder / LOG_NAME))
        (folder / LOG_NAME).unlink()


def _log_groups(path: Path) -> Iterator[Records]:
    table = ErrorTable()
    group = [np.empty(0, ROW)]
    size = 0
    with path.open("rb") as log:
        batches = msgpack.Unpacker(log, max_buffer_size=2**31 - 1)
        # A crash can leave half a batch at the end, and a power cut can leave zeros.
        while isinstance(batch := next(batches, None), dict):
            check_format(batch.get("format"), path)
            group.append(table.decode(batch))
            if (size := size + len(group[-1])) >= _GROUP_ROWS:
                yield Records.from_rows(np.concatenate(group), table.messages)
                group, size = [np.empty(0, ROW)], 0
    yield Records.from_rows(np.concatenate(group), table.messages)


def write_records(folder: Path, manifest: Manifest, parts: Iterable[Records]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    labels = _labels(manifest)
    text = pa.dictionary(pa.int32(), pa.string())
    schema = pa.schema(
        [*((name, text) for name in labels), ("warmup", pa.bool_()), ("error", text)]
        + [(name, pa.int64()) for name in _TIMES]
    )

    def named(codes: NDArray[Any], names: Sequence[str], absent: NDArray[np.bool_] | None = None) -> Any:
        return pa.DictionaryArray.from_arrays(
            pa.array(codes.astype(np.int32), mask=absent), pa.array(names, pa.string())
        )

    def times(values: NDArray[np.int64] | None, size: int) -> Any:
        return pa.nulls(size, pa.int64()) if values is None else pa.array(values, mask=values == NEVER)

    # Without the stored Arrow schema, other readers get plain strings in place of categories.
    options = {"compression": "zstd", "use_dictionary": [*labels, "error"], "store_schema": False}
    with replacing(folder / PARQUET_NAME) as file, pq.ParquetWriter(file, schema, **options) as writer:
        writer.add_key_value_metadata({"format": str(FORMAT)})
        for part in parts:
            columns = [named(getattr(part, name), names) for name, names in labels.items()]
            columns.append(pa.array(part.scheduled_ns < round(manifest.warmup_s * NS_PER_S)))
            columns.append(named(part.error, part.errors, part.error == 0))
            columns += [times(getattr(part, name), len(part)) for name in _TIMES]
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

    file = pq.ParquetFile(path, read_dictionary=[*labels, "error"])
    check_format(int((file.metadata.metadata or {}).get(b"format", FORMAT)), path)
    table = ErrorTable()
    columns: dict[str, Any] = {name: np.empty(file.metadata.num_rows, ROW[name]) for name in ROW.names or ()}
    streamed = False
    start = 0
    for batch in file.iter_batches(_GROUP_ROWS, use_threads=False):
        rows = slice(start, start := start + batch.num_rows)
        for name in (*labels, "error"):
            names = batch[name].dictionary.to_pylist()
            places = {label: place for place, label in enumerate(labels.get(name, ()))}
            codes = table.indexes([*names, ""]) if name == "error" else np.array([places[n] for n in names])
            columns[name][rows] = codes[batch[name].indices.fill_null(len(names)).to_numpy()]
        for name in _TIMES[:4]:
            columns[name][rows] = batch[name].fill_null(NEVER).to_numpy()
        # Memory that is never written costs nothing, so runs without streams do not pay for these two.
        if not streamed and batch["first_ns"].null_count < batch.num_rows:
            streamed = True
            columns["first_ns"][: rows.start] = columns["gap_ns"][: rows.start] = NEVER
        for name in _TIMES[4:] if streamed else ():
            columns[name][rows] = batch[name].fill_null(NEVER).to_numpy()
    if not streamed:
        del columns["first_ns"], columns["gap_ns"]
    order = np.argsort(columns["scheduled_ns"], kind="stable")
    for name in columns:
        columns[name] = columns[name][order]
    return Records(**columns, errors=table.messages)


def _labels(manifest: Manifest) -> dict[str, Sequence[str]]:
    return {
        "workload": [workload["name"] for workload in manifest.scenario["workloads"]],
        "endpoint": [endpoint.name for endpoint in manifest.endpoints],
        "status": STATUS_NAMES,
    }
