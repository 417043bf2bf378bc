"""A profile, measured or imported, in the terminal and as a page with charts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from migload.common.wording import count, listing, number, percent, plural
from migload.profiles.charts import by_slice_size, charts_of, setting_of
from migload.profiles.rows import CPU, ProfileRow
from migload.profiles.token_report import fit_warning, token_grids, token_outcome
from migload.report.blocks import Cell, Grid, Notices, Toned
from migload.report.page import Page
from migload.report.terminal import print_grid, say, say_path, say_warnings

_MOST_LISTED_ROWS = 40
_MOST_CHARTED_GROUPS = 40
_MOST_NOTICES = 12
_STATUS_WORDS = {"ok": "ok", "oom": "out of memory", "failed": "failed", "suspect": "suspect"}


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
    rows: Sequence[ProfileRow], warnings: Sequence[str], path: Path, *, complete: bool = True
) -> None:
    badges = [*_origins(rows), *([] if complete else ["partial"])]
    page = Page("Profile", _lead(rows, complete), "plain" if complete else "warn", badges)
    page.section("", Notices([*warnings, *_notices(rows)]))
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
    page.write(path)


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
        if warning := fit_warning(row):
            noted[warning].append(row)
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
    return Grid.of(shown).without_empty_columns()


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
