"""The result of `migload spot train`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from migload.common.arrays import Floats
from migload.common.wording import ABSENT, count, duration, money, number, percent, plural
from migload.report.blocks import Grid, Notices, Toned
from migload.report.charts import Chart, colour
from migload.report.page import Page
from migload.report.terminal import print_grid, say, say_path, say_warnings
from migload.spot.train.bids import Bidding, Bids
from migload.spot.train.prices import PriceHistory
from migload.spot.train.strategies import SpotTraining, Strategy, TrainingJob

# More steps than this would merge into a block.
_CHART_STEPS = 120


def lead(result: SpotTraining) -> str:
    if result.cheapest is None:
        if (earliest_s := result.earliest_deadline_s) is None:
            return "No strategy reaches the error target, whatever the deadline."
        return (
            f"No strategy meets the deadline of {duration(result.deadline_s)}. "
            f"The earliest feasible one is {duration(earliest_s)} (--deadline {math.ceil(earliest_s)}s)."
        )
    best, steady = result.strategies[result.cheapest], result.no_interruptions
    saving = 1 - (best.expected_cost or 0) / (steady.expected_cost or 1)
    against = f", {percent(saving, 0)} less than with no interruptions" * (saving > 0.005 and steady.feasible)
    return (
        f"{_title(result.cheapest)} is the cheapest strategy that keeps the deadline: {_recipe(best)}, "
        f"at an expected {money(best.expected_cost)} for the whole job, "
        f"in {duration(best.expected_time_s)}{against}."
    )


def print_spot_training(result: SpotTraining, folder: Path) -> None:
    print_grid(_strategies(result))
    say()
    say(_assumptions(result))
    say_warnings(result.warnings)
    say()
    say(lead(result), "good" if result.cheapest else "bad", bold=True)
    say_path("Report", folder / "report.html")


def spot_training_page(
    result: SpotTraining, history: PriceHistory, job: TrainingJob, command: Sequence[str]
) -> Page:
    badges = [str(result.origin), *filter(None, [result.market]), f"{duration(result.history_s)} of prices"]
    page = Page("Training on spot workers", lead(result), "good" if result.cheapest else "bad", badges)
    page.section("", Notices(result.warnings), _job(job), _strategies(result), _assumptions(result))
    page.section("Prices and bids", _prices(result, history), *_by_bid(history, job))
    page.section(
        "Replayed through the history",
        "The formulas take each moment's price as drawn afresh. Real prices persist, so the job was also "
        "run through the history itself, from start times spread evenly over it.",
        _replays(result),
    )
    return page.how_to_repeat(command)


def _job(job: TrainingJob) -> str:
    return (
        f"The job has {plural(job.iterations, 'iteration')} on {plural(job.workers, 'worker')}, and must end "
        f"within {duration(job.deadline_s)}."
    )


def _title(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _bid(value: float) -> str:
    """In full, as a rounded bid may fall under the price that it stands for."""
    return f"{value:.10g}"


def _workers(each: Strategy) -> str:
    if each.growth and each.growth > 1:
        return f"{math.ceil(each.initial_workers or 1)} to {each.workers}"
    return count(each.workers) + f" + {each.low_bid_workers}" * bool(each.low_bid_workers)


def _recipe(each: Strategy) -> str:
    noun = "worker" if each.workers == 1 else "workers"
    if each.bid is None:
        return f"{_workers(each)} preemptible {noun} over {plural(each.iterations or 0, 'iteration')}"
    low = f" and ${_bid(each.low_bid)} for {each.low_bid_workers} more" if each.low_bid else ""
    return f"bid ${_bid(each.bid)} an hour for {each.workers} {noun}{low}"


def _strategies(result: SpotTraining) -> Grid:
    return (
        Grid.of(
            {
                "Strategy": _title(name),
                "Workers": _workers(each),
                "Bid, $ a\nworker-hour": ",\n".join(_bid(b) for b in (each.bid, each.low_bid) if b) or ABSENT,
                "Steps": count(each.iterations),
                "Cost of\nthe job": money(each.expected_cost),
                "Time": duration(each.expected_time_s),
                "Late in\nreplay": percent(each.replay.deadline_missed if each.replay else None, 0),
                "Misses": Toned(each.reason.removeprefix("misses the "), "bad") if each.reason else "",
            }
            for name, each in result.strategies.items()
        )
        .without_empty_columns()
        .decided_by("Cost of\nthe job", "Late in\nreplay", "Misses")
    )


def _assumptions(result: SpotTraining) -> str:
    target = (
        "With no --error-target, every strategy must match the error bound of the workers never interrupted. "
        "That leaves two bids and a growing pool nothing to gain."
        if result.error_target is None
        else f"The error target is {result.error_target:g}."
    )
    return (
        f"Costs and times are expected values, {result.origin} with steps of {duration(result.step_s)}. "
        f"Preemptible workers pay the mean price, {money(result.mean_price)} an hour, and are taken to be "
        f"absent from {100 * result.absence:g}% of the steps (--absence). {target}"
    )


def _replays(result: SpotTraining) -> Grid:
    rows = [
        [
            *(_title(name), percent(replay.deadline_missed, 1), money(replay.mean_cost)),
            *(duration(replay.mean_time_s), duration(replay.p95_time_s), number(each.error_bound)),
        ]
        for name, each in result.strategies.items()
        if (replay := each.replay)
    ]
    header = ["Strategy", "Deadline missed", "Mean cost of the job", "Mean time", "P95 time", "Error bound"]
    return Grid(header, rows).without_empty_columns().decided_by("Deadline missed", "Mean cost of the job")


def _prices(result: SpotTraining, history: PriceHistory) -> Chart:
    chart = Chart("Spot price", "Time (days)", "Price of a worker-hour ($)", wide=True)
    edges_s, prices, label = history.edges_s, history.prices, "price"
    if len(prices) > _CHART_STEPS:
        edges_s = np.linspace(0, history.length_s, _CHART_STEPS + 1)
        label = f"mean of each {duration(history.length_s / _CHART_STEPS)}"
        lowest, prices, highest = _in_steps(history, edges_s)
        band: dict[str, Any] = {"line": {"shape": "hv", "width": 0}, "legendgroup": "range"}
        chart.line("lowest", edges_s / 86400, [*lowest, lowest[-1]], showlegend=False, **band)
        band |= {"fill": "tonexty", "fillcolor": f"{colour(0)}26"}
        chart.line("lowest to highest", edges_s / 86400, [*highest, highest[-1]], **band)
    days = edges_s / 86400
    chart.line(label, days, [*prices, prices[-1]], colour=colour(0), line={"shape": "hv", "width": 1.5})
    bids = {
        "one bid": result.one_bid.bid,
        "low bid": result.two_bids.low_bid,
        "safe bid": result.safe_bid.bid,
    }
    for index, (name, bid) in enumerate(bids.items(), start=1):
        if bid:
            chart.line(name, [0, days[-1]], [bid, bid], colour=colour(index), dash="dash")
    chart.layout["yaxis"]["rangemode"] = "normal"
    return chart


def _in_steps(history: PriceHistory, edges_s: Floats) -> tuple[list[float], Floats, list[float]]:
    """The lowest, the mean and the highest price between each two edges."""
    paid = np.append(0, np.cumsum(history.prices * history.spans_s))
    firsts = np.searchsorted(history.edges_s, edges_s[:-1], "right") - 1
    spans = [
        history.prices[a:b]
        for a, b in zip(firsts, np.searchsorted(history.edges_s, edges_s[1:]), strict=True)
    ]
    means = np.diff(np.interp(edges_s, history.edges_s, paid)) / np.diff(edges_s)
    return [float(span.min()) for span in spans], means, [float(span.max()) for span in spans]


def _by_bid(history: PriceHistory, job: TrainingJob) -> list[Chart]:
    bidding = Bidding(history, job.iterations * job.step_s)
    prices = sorted({bidding.lowest_bid(share) for share in np.linspace(0.02, 1, 50).tolist()})
    options = [Bids(price, job.workers) for price in prices]
    costs = map(bidding.expected_cost, options)
    late = (100 * bidding.replay(bids).missed_share(job.deadline_s) for bids in options)
    bid = "One bid for all workers ($ a worker-hour)"
    style: dict[str, Any] = {"colour": colour(0), "mode": "lines+markers"}
    return [
        Chart("What a bid costs", bid, "Expected cost of the job ($)").line(
            "Expected cost", prices, costs, **style
        ),
        Chart("What it risks", bid, "Late (%)").line("Late (%)", prices, late, **style),
    ]
