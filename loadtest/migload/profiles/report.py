"""A profile, measured or imported, in the terminal and as a page with charts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from migload.common.wording import count, listing, number, percent, plural
from migload.gpu.notation import slice_size
from migload.gpu.spec import PowerSetting
from migload.profiles.rows import CPU, ProfileRow
from migload.profiles.token_report import token_grids, token_outcome
from migload.report.blocks import Cell, Grid, Notices, Toned
from migload.report.charts import Chart, colour
from migload.report.page import Page
from migload.report.terminal import print_grid, say, say_path, say_warnings

_MOST_LISTED_ROWS = 40
_MOST_CHARTED_GROUPS = 40
_MOST_NOTICES = 12
_ON_POINTS = (
    "A point is the time of one batch on a slice that is kept busy. It holds no wait in a queue, and no SLO "
    "applies to it. `migload simulate` and `migload plan` work out latency under traffic from these points."
)
_STATUS_WORDS = {"ok": "ok", "oom": "out of memory", "failed": "failed", "suspect": "suspect"}

Value = Callable[[ProfileRow], Any]


def describe_point(row: ProfileRow) -> str:
    setting = f" at {setting_of(row)}" if any(setting_of(row)) else ""
    parts = [f"{_name(row)} on {row.slice}{setting}", f"{'max_batch' if row.engine else 'batch'} {row.batch}"]
    parts += [f"length {row.length}"] if row.length else []
    return ", ".join(parts + ([f"{row.instances} instances"] if row.instances > 1 else []))


def outcome(row: ProfileRow) -> str:
    """A row in a few words."""
    if row.status != "ok":
        return f"{_STATUS_WORDS[row.status]}. {row.note}"
    power = f", {number(row.power_w, 'W')}" if row.power_w else ""
    if row.engine:
        return token_outcome(row) + power
    return f"{number(row.latency_ms, 'ms')}, {number(row.throughput)} samples/s{power}"


def print_profile(
    rows: Sequence[ProfileRow], warnings: Sequence[str], path: Path, report: Path, *, complete: bool = True
) -> None:
    batched = _batched(rows)
    shown = batched if len(batched) <= _MOST_LISTED_ROWS else _fastest(batched, by_slice=False)
    if shown:
        say("" if shown is batched else "Each model's highest throughput:")
        print_grid(_grid(shown, brief=True))
        say()
    for caption, grid in token_grids(rows, brief=True):
        say(caption)
        print_grid(grid)
        say()
    say_warnings([*warnings, *_notices(rows)])
    say(_lead(rows, complete), bold=True)
    say_path("Profile", path)
    say_path("Report", report)


def write_profile_report(
    rows: Sequence[ProfileRow],
    warnings: Sequence[str],
    path: Path,
    command: Sequence[str] = (),
    scenario: Mapping[str, Any] | None = None,
    setup: Grid | None = None,
    *,
    complete: bool = True,
) -> None:
    badges = [*_origins(rows), *([] if complete else ["partial"])]
    page = Page("Profile", _lead(rows, complete), "plain" if complete else "warn", badges)
    page.section("", Notices([*warnings, *_notices(rows)]), _ON_POINTS if _batched(rows) else None)
    groups: dict[tuple[str, str, str], list[ProfileRow]] = defaultdict(list)
    for row in by_slice_size(rows):
        groups[row.model, row.task, row.gpu_type].append(row)
    for place, ((model, task, gpu_type), group) in enumerate(sorted(groups.items())):
        own = _batched(group)
        listed = own if len(own) <= _MOST_LISTED_ROWS else _fastest(own, by_slice=True)
        page.section(
            f"{model}: {task} on {'CPU' if gpu_type == CPU else gpu_type}",
            *(block for table in token_grids(group, brief=False) for block in table),
            *(charts_of(own) if own and place < _MOST_CHARTED_GROUPS else ()),
            None if listed is own else "Each slice's highest throughput. The CSV has every point.",
            _grid(listed, brief=False) if own else None,
        )
    page.how_to_repeat(command, scenario, setup).write(path)


def _batched(rows: Sequence[ProfileRow]) -> list[ProfileRow]:
    """Those that no table of token servers shows."""
    return [row for row in rows if not row.engine or row.status != "ok"]


def _name(row: ProfileRow) -> str:
    return row.model + " training" * (row.task == "training")


def _origins(rows: Sequence[ProfileRow]) -> list[str]:
    kinds = ((row.origin, "CPU" if row.gpu_type == CPU else "GPU") for row in rows)
    return list(dict.fromkeys(f"measured on {on}" if kind == "measured" else kind for kind, on in kinds))


def _lead(rows: Sequence[ProfileRow], complete: bool) -> str:
    rest = "" if complete else " The sweep is unfinished: --resume continues it."
    if not rows:
        return f"No point was measured.{rest}"
    models = list(dict.fromkeys(row.model for row in rows))
    slices = list(dict.fromkeys(row.slice for row in by_slice_size(rows)))
    others = Counter(row.status for row in rows if row.status != "ok")
    apart = listing([f"{count(amount)} {_STATUS_WORDS[status]}" for status, amount in others.items()])
    what = f"{plural(len(rows), 'point')} of {listing(models)} on {listing(slices, 5)}"
    return f"{what}, {listing(_origins(rows))}{f': {apart}' if apart else ''}.{rest}"


def _notices(rows: Sequence[ProfileRow]) -> list[str]:
    """The notes of measured and of fitted rows. An importer of batch times gives its own warnings."""
    noted: dict[str, list[ProfileRow]] = defaultdict(list)
    for row in rows:
        if row.note and (row.engine or row.origin != "imported") and row.status != "oom":
            noted[row.note].append(row)
    notices = [
        f"{describe_point(own[0])}{f' and {len(own) - 1} more' if len(own) > 1 else ''}: {note}"
        for note, own in noted.items()
    ]
    more = len(notices) - _MOST_NOTICES
    return notices[:_MOST_NOTICES] + [f"{more} more notes are in the profile's last column."] * (more > 0)


def _fastest(rows: Sequence[ProfileRow], *, by_slice: bool) -> list[ProfileRow]:
    best: dict[tuple[str, ...], ProfileRow] = {}
    for row in (row for row in rows if row.status == "ok"):
        key = (row.model, row.task, row.gpu_type, row.slice if by_slice else "")
        if key not in best or (row.throughput or 0) > (best[key].throughput or 0):
            best[key] = row
    return list(best.values())


def _grid(rows: Sequence[ProfileRow], *, brief: bool) -> Grid:
    """`brief` fits a terminal, where all models share a table."""
    hidden = {"Spread\nms", "P99\nms", "Overhead\nms", "Transit\nms"} if brief else {"Model"}
    hidden |= {"Instances"} if all(row.instances == 1 for row in rows) else set()
    shown = ({name: cell for name, cell in _cells(row).items() if name not in hidden} for row in rows)
    return Grid.of(shown).without_empty_columns().decided_by("Batch", "Latency\nms", "Samples\n/s")


def _cells(row: ProfileRow) -> dict[str, Cell]:
    return {
        "Model": _name(row),
        "Slice": row.slice,
        "Setting": str(setting_of(row)) if any(setting_of(row)) else "",
        "Length": count(row.length),
        "Instances": count(row.instances),
        "Batch": count(row.batch),
        "Latency\nms": number(row.latency_ms),
        "Spread\nms": number(row.latency_std_ms, digits=2),
        "P99\nms": number(row.latency_p99_ms),
        "Overhead\nms": number(row.batch_overhead_ms, digits=2),
        "Transit\nms": number(row.transit_ms, digits=2),
        "Samples\n/s": number(row.throughput),
        "Memory\nMiB": number(row.memory_mib),
        "Active": percent(row.activity, 0),
        "Power\nW": number(row.power_w),
        "J per\nsample": number(row.energy_j_per_sample),
        "Status": "" if row.status == "ok" else Toned(_STATUS_WORDS[row.status], "warn"),
    }


def by_slice_size(rows: Sequence[ProfileRow]) -> list[ProfileRow]:
    def order(row: ProfileRow) -> tuple[object, ...]:
        setting = (row.power_limit_w or 0, row.clock_mhz or 0)
        return slice_size(row.slice) or 10_000, row.slice, setting, row.length or 0, row.instances, row.batch

    return sorted(rows, key=order)


def setting_of(row: ProfileRow) -> PowerSetting:
    return PowerSetting(row.power_limit_w, row.clock_mhz)


def _throughput(row: ProfileRow) -> float | None:
    return row.throughput or (row.latency_ms and 1000 * row.batch * row.instances / row.latency_ms)


_THROUGHPUT = ("Throughput", "samples/s", _throughput)
_LATENCY = ("Latency", "ms", lambda row: row.latency_ms)
_ENERGY = ("Energy", "J per sample", lambda row: row.energy_j_per_sample)
_MEMORY = ("Memory", "MiB", lambda row: row.memory_mib)
_ACTIVITY = ("Activity", "% of the time", lambda row: row.activity and 100 * row.activity)
# Each axis, with how a title names one of its values, and what is charted along it.
_AXES: dict[str, tuple[str, str, Sequence[tuple[str, str, Value]]]] = {
    "batch": ("batch size", "batch {}", (_THROUGHPUT, _LATENCY, _ENERGY, _MEMORY, _ACTIVITY)),
    "length": ("length", "length {}", (_THROUGHPUT, _LATENCY, _ENERGY)),
    "instances": ("instances", "instances: {}", (_THROUGHPUT, _LATENCY)),
    "power_limit_w": ("power limit (W)", "{:g} W", (_THROUGHPUT, _ENERGY)),
    "clock_mhz": ("clock (MHz)", "{} MHz", (_THROUGHPUT, _ENERGY)),
}


def charts_of(rows: Sequence[ProfileRow]) -> list[Chart]:
    """Along the batch size, and along each other axis that varies, with the others fixed."""
    rows = [row for row in rows if row.status == "ok"]
    varying = [axis for axis in _AXES if len({getattr(row, axis) for row in rows}) > 1]
    slices = list(dict.fromkeys(row.slice for row in rows))
    charts = []
    for axis in varying or ["batch"]:
        label, _, measures = _AXES[axis]
        held, along = _cut(rows, axis, [other for other in varying if other != axis])
        for name, unit, value in measures:
            title = f"{name} by {label.partition(' (')[0]}" + (f" ({held})" if held else "")
            chart = Chart(title, label, unit, log_x=axis in ("batch", "length"))
            chart.layout["xaxis"]["tickvals"] = sorted({getattr(row, axis) for row in along})
            chart.layout["showlegend"] = True
            for index, slice_ in enumerate(slices):
                own = sorted((getattr(r, axis), value(r)) for r in along if r.slice == slice_ and value(r))
                if own:
                    x, y = zip(*own, strict=True)
                    chart.line(slice_, x, y, colour=colour(index), mode="lines+markers")
            charts.append(chart)
    return charts


def _cut(rows: Sequence[ProfileRow], axis: str, others: list[str]) -> tuple[str, list[ProfileRow]]:
    """The most rows that differ in `axis` and slice alone, and the words for what they have in common."""

    def rest(row: ProfileRow) -> tuple[Any, ...]:
        return tuple(getattr(row, other) for other in others)

    def preference(values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Of equals: the GPU's own setting, the fewest instances, and the largest batch and length."""
        signed = zip(others, values, strict=True)
        return sizes[values], [(v or 0) * (1 if other in ("batch", "length") else -1) for other, v in signed]

    rows = [row for row in rows if getattr(row, axis) is not None]
    sizes = Counter(map(rest, rows))
    chosen = max(sizes, key=preference, default=())
    words = [_AXES[other][1].format(value) for other, value in zip(others, chosen, strict=False) if value]
    return ", ".join(words), [row for row in rows if rest(row) == chosen]
