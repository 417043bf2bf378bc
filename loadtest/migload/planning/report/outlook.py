"""The months ahead and the minutes left out: in words, as a table and a chart, and as a budget."""

import shlex
from pathlib import Path

from migload.common.csv_output import write_named_rows
from migload.common.wording import count, duration, listing, money, percent, plural
from migload.planning.plan import GrowthMonth, Plan
from migload.planning.report.sentences import marked, unit_heading
from migload.report.blocks import Cell, Grid
from migload.report.charts import Chart, colour

BUDGET_FILE = "growth.csv"
ON_MONTHS = (
    "Month 0 is the scenario's traffic. Each later month is planned by the same rules for the traffic at its "
    "end, so what it buys must serve from its start. Growth compounds, and keeps the traffic's shape."
)

_HOURS_A_MONTH = 730


def running_out(plan: Plan) -> str | None:
    if not (out := plan.runs_out):
        return None
    last, fleet = plan.growth[-1], _amount(plan, out.gpu_count)
    if len(rates := set(out.rates.values())) == 1:
        growth = rates.pop()
    else:
        growth = listing([f"{rate} for '{name}'" for name, rate in out.rates.items()], 6)
    if out.month is None:
        texts = [f"At {growth}, the fleet of {fleet} lasts through month {last.month}."]
    else:
        when = f"runs out in month {out.month}" if out.month else "is too small already"
        texts = [f"At {growth}, the fleet of {fleet} {when}."]
    if out.as_cut_month and out.as_cut_month < (out.month if out.month is not None else last.month + 1):
        texts.append(f"From month {out.as_cut_month}, it may have to be cut again.")
    if last.gpu_count is None:
        texts.append(f"Month {last.month} has no plan. {last.problem}")
    else:
        more = sum(month.gpus_to_buy or 0 for month in plan.growth)
        buy = f" Buy {_amount(plan, more)} in all." * bool(more)
        texts.append(f"Month {last.month} needs {_amount(plan, last.gpu_count)}.{buy}")
    return " ".join(texts)


def _amount(plan: Plan, gpus: int) -> str:
    nodes = _nodes(plan, gpus)
    return plural(gpus, plan.unit) + (f" ({plural(nodes, 'node')})" if nodes else "")


def _nodes(plan: Plan, gpus: int | None) -> int | None:
    return None


def months(plan: Plan) -> Grid:
    def row(month: GrowthMonth) -> dict[str, Cell]:
        return {
            "Month": str(month.month),
            "Traffic": f"{month.traffic:,.0%}",
            marked(plan, unit_heading(plan)): "no fleet" if month.problem else count(month.gpu_count),
            f"{unit_heading(plan)}\nto buy": count(month.gpus_to_buy or None),
            "Nodes": count(_nodes(plan, month.gpu_count)),
            "Nodes\nto buy": count(_nodes(plan, month.gpus_to_buy or None)),
            "Cost for\nthe month": money(_month_cost(month)),
        }

    return Grid.of(map(row, plan.growth)).without_empty_columns()


def _month_cost(month: GrowthMonth) -> float | None:
    return month.cost_per_hour and round(_HOURS_A_MONTH * month.cost_per_hour, 2)


def growth_chart(plan: Plan) -> Chart | None:
    if not plan.runs_out:
        return None
    unit = unit_heading(plan)
    chart = Chart(marked(plan, f"{unit} that each month needs"), "month", unit, wide=True, height=280)
    numbers, counts = [month.month for month in plan.growth], [month.gpu_count for month in plan.growth]
    chart.line("Needed", numbers, counts, colour=colour(0), mode="lines+markers", line={"shape": "vh"})
    chart.layout["xaxis"]["dtick"] = 1 + len(numbers) // 26
    return chart.limit("the fleet", y=plan.runs_out.gpu_count)


def write_budget(plan: Plan, folder: Path) -> None:
    rows = [
        {
            "month": month.month,
            "traffic_multiple": round(month.traffic, 4),
            "gpu_count": month.gpu_count,
            "gpus_to_buy": month.gpus_to_buy,
            "node_count": _nodes(plan, month.gpu_count),
            "nodes_to_buy": _nodes(plan, month.gpus_to_buy),
            "cost_per_hour": month.cost_per_hour and round(month.cost_per_hour, 6),
            "cost_per_month": _month_cost(month),
            "gpu_type": plan.gpus[0].type,
            "origin": plan.origin.kind,
            "problem": month.problem,
        }
        for month in plan.growth
    ]
    if rows:
        write_named_rows(folder / BUDGET_FILE, rows)


def spikes(plan: Plan) -> str | None:
    if not plan.spikes:
        return None
    found = plan.spikes.found
    each = [
        f"'{own.model}' has {own.multiple:.1f} times any other rate in the {duration(own.length_s)} from "
        + own.window.partition("..")[0]
        for own in found
    ]
    windows = dict.fromkeys(own.window for own in found)
    flags = " ".join(f"--leave-out {shlex.quote(window)}" for window in windows)
    opening, it = ("Short spikes set", "them") if list(windows)[1:] else ("One short spike sets", "it")
    return (
        f"{opening} the size: {listing(each)}. Without {it}, {plural(plan.spikes.gpu_count, plan.unit)} "
        f"would do. To plan for that, add {flags}"
    )


def uncovered(plan: Plan) -> str | None:
    if not (own := plan.uncovered):
        return None
    if not own.left_out_s:
        return f"No minute is above the P{plan.rules.percentile:g}, so the fleet covers all of the time."
    rules = plan.rules
    what = rules.leave_out + [f"each model's minutes above its P{rules.percentile or 0:g}"] * bool(
        rules.percentile
    )
    left = (
        f"It is sized without {listing(what)}, which is {duration(own.left_out_s)} of {duration(own.span_s)}."
    )
    if not own.over_s:
        return f"{left} Its spare capacity covers that time too."
    shares = [f"{_rounded_up(share)} of those of '{name}'" for name, share in own.request_shares.items()]
    return (
        f"{left} The fleet does not cover {duration(own.over_s)}, or {_rounded_up(own.over_s / own.span_s)} "
        f"of the time. The requests of that time may miss their SLOs: {listing(shares)}."
    )


def _rounded_up(share: float) -> str:
    return percent(-(-share * 1e4 // 1) / 1e4)
