"""`sweep.csv`: one row for each run of a power sweep. Zeus's tables are read too."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from migload.common.csv_output import write_csv
from migload.common.errors import BadInput
from migload.common.files import FORMAT, check_format
from migload.readers.tables.columns import Column
from migload.readers.tables.delimited import name_key
from migload.readers.tables.reader import Table, read_table
from migload.studies.power.document import GpuSetting, PowerTrial, Unit

SWEEP_NAME = "sweep.csv"

_COLUMNS = (
    *("format", "job", "unit", "phase", "round", "power_limit_w", "clock_mhz", "default"),
    *("duration_s", "energy_j", "units", "verdict", "conclusive", "origin", "missed", "folder"),
)
_FAMILIES = {"latency_ms": "latency_ms.", "bound_ms": "bound_ms.", "metrics": "gpu."}
_ZEUS_JOB = ("dataset", "network", "optimizer", "batch_size")


def write_sweep(path: Path, trials: Sequence[PowerTrial]) -> None:
    rows: list[dict[str, Any]] = [
        {"format": FORMAT, **vars(trial), **trial.setting.model_dump()}
        | {prefix + name: x for key, prefix in _FAMILIES.items() for name, x in getattr(trial, key).items()}
        for trial in trials
    ]
    more = dict.fromkeys(name for row in rows for name in row if name.startswith((*_FAMILIES.values(),)))
    header = [*_COLUMNS, *more]
    write_csv(path, header, ([row.get(name) for name in header] for row in rows))


def read_sweep(path: Path) -> list[PowerTrial]:
    """`path` is a table, or the folder of an earlier `power tune`."""
    path = path / SWEEP_NAME if path.is_dir() else path
    table = read_table(path, expect=[*_COLUMNS, *_ZEUS_JOB, "time_per_epoch", "average_power"])
    if table.find("time_per_epoch"):
        return _zeus_trials(table)
    if not table.find("energy_j"):
        raise BadInput(
            f"{path} is not a power sweep. Give migload's {SWEEP_NAME}, or Zeus's table with the columns "
            "power_limit, time_per_epoch and average_power."
        )
    return _own_trials(table)


def _own_trials(table: Table) -> list[PowerTrial]:
    for version in np.unique(table.column("format").integers()).tolist():
        check_format(version, table.path)
    rounds = table.column("round").integers(minimum=1).tolist()
    limits_w = table.column("power_limit_w").optional_numbers("W")
    clocks_mhz = table.column("clock_mhz").optional_numbers("MHz")
    fields: dict[str, Sequence[Any]] = {
        "job": table.column("job").texts(),
        "unit": _words(table.column("unit"), get_args(Unit)),
        "setting": [
            GpuSetting(power_limit_w=limit_w, clock_mhz=round(mhz) if mhz else None)
            for limit_w, mhz in zip(limits_w, clocks_mhz, strict=True)
        ],
        "default": _flags(table.column("default")),
        "duration_s": _positive(table.column("duration_s"), "s"),
        "energy_j": _positive(table.column("energy_j"), "J"),
        "units": table.column("units").numbers(minimum=0).tolist(),
        "phase": _words(table.column("phase"), ("sweep", "confirm")),
        "round": rounds,
        "verdict": _words(table.column("verdict"), ("met", "missed", "invalid", "none")),
        "conclusive": _flags(table.column("conclusive")),
        "origin": _words(table.column("origin"), ("measured", "imported", "made-up")),
        **{key: _family(table, prefix) for key, prefix in _FAMILIES.items()},
        **{key: column.texts(missing=True) for key in ("missed", "folder") if (column := table.find(key))},
    }
    trials = [PowerTrial(**dict(zip(fields, row, strict=True))) for row in zip(*fields.values(), strict=True)]
    firsts: dict[str, PowerTrial] = {}
    for row, trial in enumerate(trials):
        if firsts.setdefault(trial.job, trial).unit != trial.unit:
            raise table.error(row, f"'{trial.job}' was counted in another unit above. Keep one.")
    for job in firsts:
        if len({t.setting for t in trials if t.job == job and t.default and t.phase == "sweep"}) != 1:
            raise BadInput(
                f"{table.path} needs one default setting for '{job}' to compare with. Mark its rows."
            )
    return trials


def _zeus_trials(table: Table) -> list[PowerTrial]:
    """Each batch size is a job of its own: it changes how many epochs the training needs."""
    parts = [
        [f"batch {size}" for size in column.integers()] if name == "batch_size" else column.texts()
        for name in _ZEUS_JOB
        if (column := table.find(name))
    ]
    jobs = [" ".join(words).lower() for words in zip(*parts, strict=True)] or [table.path.stem] * len(table)
    limits_w = _positive(table.column("power_limit"), "W")
    seconds = _positive(table.column("time_per_epoch"), "s")
    watts = _positive(table.column("average_power"), "W")
    highest_w: dict[str, float] = {}
    for job, limit_w in zip(jobs, limits_w, strict=True):
        highest_w[job] = max(limit_w, highest_w.get(job, 0))
    repeats: dict[tuple[str, float], int] = {}
    trials = []
    for job, limit_w, epoch_s, mean_w in zip(jobs, limits_w, seconds, watts, strict=True):
        number = repeats[job, limit_w] = repeats.get((job, limit_w), 0) + 1
        setting, default = GpuSetting(power_limit_w=limit_w), limit_w == highest_w[job]
        trials.append(
            PowerTrial(
                job, "epoch", setting, default, epoch_s, epoch_s * mean_w, 1, round=number, origin="imported"
            )
        )
    return trials


def _positive(column: Column, unit: str | None = None) -> list[float]:
    values = column.numbers(unit=unit)
    column.require(values > 0, "must be above 0. Correct it or remove the row.")
    return [float(value) for value in values]


def _words(column: Column, known: Sequence[str]) -> list[str]:
    words = [" ".join(text.lower().split()) for text in column.texts()]
    column.require(np.isin(words, known), f"is not one of: {', '.join(known)}. Correct it.")
    return words


def _flags(column: Column) -> list[bool]:
    return [word in ("true", "yes", "1") for word in _words(column, ("true", "false", "yes", "no", "1", "0"))]


def _family(table: Table, prefix: str) -> list[dict[str, float]]:
    """For each row, the values of the columns whose names start with `prefix`."""
    columns = {}
    for column in table.columns:
        head, _, name = column.name.partition(".")
        if name and name_key(head) == name_key(prefix):
            columns[name] = column.optional_numbers()
    return [
        {name: value for name, values in columns.items() if (value := values[row]) is not None}
        for row in range(len(table))
    ]
