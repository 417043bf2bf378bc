"""The rows of token servers, as tables."""

from collections.abc import Sequence

from migload.common.wording import ABSENT, count, number, percent
from migload.profiles.rows import FIT_ERRORS, MAX_TOKENS, ProfileRow
from migload.report.blocks import Cell, Grid, Toned

# A fit that is further off than this, by percentile, is marked.
GOOD_FIT = {50: 0.1, 99: 0.2}
_TITLES = {"ttft": "TTFT", "tpot": "TPOT", "latency": "Latency"}


def token_grids(rows: Sequence[ProfileRow], *, brief: bool) -> list[tuple[str, Grid]]:
    """Each with its caption. `brief` fits a terminal, where all models share a table."""
    if not (rows := [row for row in rows if row.engine and row.status == "ok"]):
        return []
    tables = {
        "The engine, and how far the runs took it:": (_engine, "Engine", "KV\ntokens"),
        "What a step takes, in ms, and a request outside the steps:": (_times, "Step", "1k\ntokens"),
        "How far the fit lies from its own runs, played again:": (_errors, "TTFT\nP99", "TPOT\nP99"),
    }
    several = brief and len({row.model for row in rows}) > 1
    grids = []
    for caption, (cells, *deciding) in tables.items():
        grid = Grid.of(_place(row, several) | cells(row) for row in rows).without_empty_columns()
        grids.append((caption, grid.decided_by("Max\nbatch", *deciding)))
    return grids


def token_outcome(row: ProfileRow) -> str:
    errors = [abs(error) for (_, level), error in _errors_of(row).items() if level == 50]
    fit = f", medians fitted within {percent(max(errors), 1)}" if errors else ""
    return f"{number(row.step_ms, 'ms')} a step, {number(row.prefill_ms, 'ms')} a prompt's token{fit}"


def _errors_of(row: ProfileRow) -> dict[tuple[str, int], float]:
    return {key: error for key, name in FIT_ERRORS.items() if (error := getattr(row, name)) is not None}


def _place(row: ProfileRow, named: bool) -> dict[str, Cell]:
    return {"Model": row.model * named, "Slice": row.slice, "Max\nbatch": count(row.batch)}


def _engine(row: ProfileRow) -> dict[str, Cell]:
    return {
        "Engine": row.engine or "",
        "Step\ntokens": ABSENT if row.max_batch_tokens == MAX_TOKENS else count(row.max_batch_tokens),
        "KV\ntokens": count(row.kv_tokens),
        "Seen\nbatch": count(row.seen_batch),
        "Seen\ncontext": count(row.seen_context_tokens),
        "Seen\nprompt": count(row.seen_prompt_tokens),
        "Power\nW": number(row.power_w),
    }


def _times(row: ProfileRow) -> dict[str, Cell]:
    def ms(value: float | None, times: float = 1) -> str:
        return f"{times * value:,.2f}" if value else ABSENT

    return {
        "Step": ms(row.step_ms),
        "With a\nprompt": ms(row.prefill_step_ms),
        "1k\ntokens": ms(row.prefill_ms, 1000),
        "Free\ntokens": count(round(row.free_tokens or 0)),
        "1M\npairs": ms(row.attention_ms, 1e6),
        "Each\ndecode": ms(row.decode_ms),
        "1k of\ncontext": ms(row.context_ms, 1000),
        "Transit": ms(row.transit_ms),
    }


def _errors(row: ProfileRow) -> dict[str, Cell]:
    errors = _errors_of(row)
    cells: dict[str, Cell] = {
        f"{_TITLES[metric]}\nP{level}": Toned(
            _signed(errors.get((metric, level))),
            "warn" if abs(errors.get((metric, level), 0)) > GOOD_FIT[level] else "plain",
        )
        for metric, level in FIT_ERRORS
    }
    return cells | {"Doubt": percent(row.fit_error, 1)}


def _signed(share: float | None) -> str:
    return ABSENT if share is None else f"{share:+.1%}"
