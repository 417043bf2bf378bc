"""`power.parquet`: the sampler's or nvidia-smi's readings, on the run's clock."""

import io
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from migload.common.errors import BadInput
from migload.common.files import FORMAT, check_format, replacing
from migload.common.units import NS_PER_S
from migload.results.manifest import Manifest
from migload.scenario.servers import PowerSpec
from migload.telemetry.power.energy import Samples, samples_by_gpu
from migload.telemetry.power.meter import LOG_NAME

FILE_NAME = "power.parquet"

_LOG_MARGIN_S = 60


def seal_power(folder: Path, manifest: Manifest, spec: PowerSpec | None) -> None:
    """Turn the sampler's log, or the scenario's nvidia-smi log, into `power.parquet`. It may be repeated."""
    log, sealed = folder / LOG_NAME, folder / FILE_NAME
    if log.exists() and manifest.clock_origin_ns is not None:
        _write(sealed, _shifted(_read_log(log), manifest.clock_origin_ns))
        log.unlink()
    elif spec and spec.source == "nvidia-smi" and spec.file:
        earlier = read_samples(sealed)
        try:
            merged = _rows_of_run(spec.file, spec.timezone, spec.gpus, manifest)
        except BadInput as error:
            if not len(earlier):
                fix = "Then `migload report` merges it."
                _write(sealed, earlier, absent=f"The nvidia-smi log was not merged. {error} {fix}")
        else:
            if len(merged) > len(earlier):
                _write(sealed, merged)


def merge_log(
    folder: Path, manifest: Manifest, path: Path, timezone: str | None, gpus: Sequence[int | str]
) -> None:
    """Give a finished run the samples of an nvidia-smi log, unless it has samples of its own."""
    sealed = folder / FILE_NAME
    earlier = read_samples(sealed)
    if len(earlier) and (source := earlier["source"][0].as_py()) != "nvidia-smi":
        raise BadInput(f"{folder} has power from {source}, and migload overwrites nothing. Use another run.")
    _write(sealed, _rows_of_run(path, timezone, gpus, manifest))


def read_samples(path: Path) -> Any:
    """An empty table where there is no file."""
    if not path.exists():
        return pa.table({})
    try:
        table = pq.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{path} is damaged ({error}). Delete it to get a report without power.") from error
    version = (table.schema.metadata or {}).get(b"format", b"").decode()
    check_format(int(version) if version.isdecimal() else version, path)
    return table


def samples_of_table(table: Any) -> dict[str, Samples]:
    numeric = [f.name for f in table.schema if pa.types.is_integer(f.type) or pa.types.is_floating(f.type)]
    columns = {name: table[name].to_numpy().astype(np.float64) for name in numeric}
    return samples_by_gpu(table["gpu"].to_numpy(), columns)


def _rows_of_run(path: Path, timezone: str | None, gpus: Sequence[int | str], manifest: Manifest) -> Any:
    from migload.telemetry.power.smi import read_smi_log

    if manifest.started_at is None:
        raise BadInput("This run has no start time to match a log with. Run it again.")
    started = datetime.fromisoformat(manifest.started_at)
    servers = [server for endpoint in manifest.endpoints for server in endpoint.servers]
    named = gpus or list(dict.fromkeys(server.gpu for server in servers if server.gpu is not None))
    table = _shifted(read_smi_log(path, timezone, named), round(started.timestamp() * 1e6) * 1000)
    time_s = table["time_ns"].to_numpy() / NS_PER_S
    end_s = np.inf if manifest.duration_s is None else manifest.warmup_s + manifest.duration_s
    if not ((time_s >= 0) & (time_s <= end_s)).any():
        away_s, side = (-time_s.max(), "ends") if time_s.max() < 0 else (time_s[time_s >= 0].min(), "goes on")
        away = f"{away_s / 3600:.1f} h" if away_s > 600 else f"{away_s:.0f} s"
        raise BadInput(
            f"{path} has no row from the run: it {side} {away} {'before' if side == 'ends' else 'after'} "
            f"the start at {started:%Y-%m-%d %H:%M:%S %Z}. Check the file, and give its time zone."
        )
    table = table.filter((time_s >= -_LOG_MARGIN_S) & (time_s <= end_s + _LOG_MARGIN_S))
    return table.append_column("source", pa.repeat("nvidia-smi", len(table)))


def _read_log(path: Path) -> Any:
    """A crash can cut the last line short, and a disk that was full for a while tears lines anywhere."""
    lines = path.read_bytes().splitlines()
    whole = [line for line in lines if line.count(b"{") == 1 and line[:1] + line[-1:] == b"{}"]
    return pyarrow.json.read_json(io.BytesIO(b"\n".join(whole))) if whole else pa.table({})


def _shifted(table: Any, origin_ns: int) -> Any:
    if not len(table):
        return table
    return table.drop_columns("time_ns").add_column(0, "time_ns", pc.subtract(table["time_ns"], origin_ns))


def _write(path: Path, table: Any, absent: str = "") -> None:
    if not table.num_columns:
        table = pa.table({"time_ns": pa.array([], pa.int64())})
    with replacing(path) as file:
        pq.write_table(table.replace_schema_metadata({"format": str(FORMAT), "absent": absent}), file)
