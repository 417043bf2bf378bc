"""The months ahead, the minutes left out and autoscaling: in words, tables and charts, and as a budget."""

import shlex
from pathlib import Path

from migload.common.csv_output import write_named_rows
from migload.common.wording import count, duration, listing, money, number, percent, plural
from migload.planning.format.outlook import GrowthMonth
from migload.planning.plan import Plan
from migload.planning.report.charts import by_hour
from migload.planning.report.sentences import marked, unit_heading
from migload.report.blocks import Cell, Grid, verdict_cell
from migload.report.charts import Chart, colour
from migload.serving.deploy.scaling import COOL_DOWN_S, WINDOW_S

BUDGET_FILE = "growth.csv"
ON_MONTHS = (
    "Month 0 is the scenario's traffic. Each later month is planned by the same rules for the traffic at its "
    "end, so what it buys must serve from its start. Growth compounds and keeps the traffic's shape. The "
    "counts take it that any GPU may be cut again."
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
        texts = [f"At {growth}, the fleet of {fleet} lasts through month {last.month - bool(last.problem)}."]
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
    size = plan.rules.gpus_per_node
    return gpus // size if size and gpus is not None and not gpus % size else None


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

    return (
        Grid.of(map(row, plan.growth))
        .without_empty_columns()
        .decided_by("Traffic", marked(plan, unit_heading(plan)), f"{unit_heading(plan)}\nto buy")
    )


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


def scaling(plan: Plan) -> str | None:
    if not (own := plan.autoscaling):
        return None
    freed, idle = (
        f"{number(hours)} {plan.unit}-hours ({percent(hours / own.gpu_hours, 0)})"
        for hours in (own.freed_gpu_hours, own.idle_gpu_hours)
    )
    missed = [f"'{name}'" for name, result in own.workloads.items() if result.verdict == "missed"]
    if missed:
        kept = f"It loses the SLO of {listing(missed)}, whose requests meet too few replicas."
    elif any(result.missed for result in own.workloads.values()):
        kept = "Every SLO holds over the whole of the traces, but some requests meet too few replicas."
    else:
        kept = "No request meets too few replicas."
    fixed = f" {listing([repr(name) for name in own.fixed])} would not be scaled, for want of a router."
    return (
        f"Autoscaling frees slices worth {marked(plan, freed)} for other work. Whole nodes stand empty for "
        f"{idle}, and only those could be turned off. {kept}{fixed * bool(own.fixed)}"
    )


def scaled_workloads(plan: Plan) -> Grid:
    return Grid.of(
        {
            marked(plan, "With autoscaling"): name,
            "Too few\nreplicas for": duration(result.short_s),
            "Requests\nmissed": _rounded_up(result.missed),
            "In the\nworst hour": _rounded_up(result.worst_hour_missed),
            "SLO over\nthe traces": verdict_cell(result.verdict),
        }
        for name, result in (plan.autoscaling.workloads if plan.autoscaling else {}).items()
    ).decided_by("SLO over\nthe traces", "Requests\nmissed")


def on_scaling(plan: Plan) -> str:
    return (
        f"This simulates the rule of `migload deploy --autoscale`, with servers that start in "
        f"{duration(plan.rules.start_s)}, rates over {duration(WINDOW_S)} and a cool-down of "
        f"{duration(COOL_DOWN_S)}. Every request that comes while its model has too few replicas or a "
        "backlog counts as a miss. The time to start a node is left out."
    )


def scaling_chart(plan: Plan) -> Chart | None:
    if not plan.autoscaling:
        return None
    return by_hour(plan, f"Slices with a replica, in {plan.unit}s", "Mean", plan.autoscaling.gpus)


def _rounded_up(share: float) -> str:
    return percent(-(-share * 1e4 // 1) / 1e4)
