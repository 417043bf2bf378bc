"""The result of `migload spot serve`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from migload.common.wording import duration, listing, money, number, percent, plural
from migload.planning.plan import Plan
from migload.readers.availability import Availability
from migload.report.blocks import Cell, Facts, Grid, Notices, Toned
from migload.report.charts import QUIET_COLOUR, Chart, colour
from migload.report.page import Page
from migload.report.terminal import print_grid, say, say_path, say_warnings
from migload.spot.serve.fleet import Losses, TraceLosses
from migload.spot.serve.mix import Mix, SpotServing

_MONTH_S = 30 * 86400
_HEADER = ["On\ndemand", "Spot", "Fleet's cost\nper hour", "Attainment", "Short in\n30 days", "Target"]
_DECIDING = ("Fleet's cost\nper hour", "Attainment", "Target")
_MEANING = (
    "Attainment is the share of the time in which the worst-off model has the capacity for its peak traffic "
    "within its SLO. While it has less, all its requests count as misses."
)


def lead(result: SpotServing) -> str:
    best, dearest, target = result.best, result.all_on_demand, f"{100 * result.target:.10g}%"
    if not best.spot:
        return (
            f"Stay on demand: no mix with spot GPUs holds {target} attainment for less than "
            f"{plural(best.on_demand, 'on-demand GPU')} at {_cost(best)} an hour."
        )
    fleet = f"{best.on_demand} on-demand and " * bool(best.on_demand) + plural(best.spot, "spot GPU")
    saving = percent(1 - best.cost_per_hour / dearest.cost_per_hour, 0)
    return (
        f"Run {fleet}: that holds {percent(best.attainment, 3)} attainment against a target of {target}, "
        f"for {_cost(best)} an hour, {saving} less than all on demand."
    )


def print_spot_serving(result: SpotServing, folder: Path) -> None:
    for grid in filter(None, (_options(result), _backtest(result))):
        print_grid(grid)
        say()
    say(f"{_MEANING} These figures are {result.origin}.")
    say_warnings(result.warnings)
    say()
    say(lead(result), "good", bold=True)
    say_path("Report", folder / "report.html")


def spot_serving_page(
    result: SpotServing, plan: Plan, scenario: Mapping[str, Any], losses: Losses, command: Sequence[str]
) -> Page:
    badges = [str(result.origin), *(f"{origin} profile" for origin in plan.profile_origins)]
    page = Page("Serving on spot GPUs", lead(result), "good", badges)
    facts = [
        ("On-demand GPUs", str(result.best.on_demand)),
        ("Spot GPUs", str(result.best.spot)),
        ("Fleet's cost per hour", _cost(result.best)),
        ("Attainment", percent(result.best.attainment, 3)),
    ]
    page.section(
        "", Notices(result.warnings), Facts(facts), _options(result), _MEANING, _market(result, plan, losses)
    )
    page.section(
        "Cost against risk",
        _risk(result),
        Grid(_HEADER, list(map(_row, result.frontier)), ("Spot", *_DECIDING[:2])),
    )
    if isinstance(losses, TraceLosses):
        page.section("The trace", _availability(losses.trace), _backtest(result))
    page.section("What to run", _fleet(result, plan), _models(result, plan))
    return page.conditions(command, scenario, layouts=())


def _market(result: SpotServing, plan: Plan, losses: Losses) -> str:
    if isinstance(losses, TraceLosses):
        start = f", and one that is added serves after {duration(losses.cold_start_s)}" * bool(
            losses.cold_start_s
        )
        how = f"Spot GPUs come and go as in a trace of {duration(losses.trace.length_s)}{start}."
    else:
        together = f" {losses.together:.0%} of the preemptions take all at once." * bool(losses.together)
        how = (
            f"Each spot GPU is preempted {24 * losses.per_hour:.3g} times a day, and is then gone for "
            f"{duration(losses.recovery_s)}.{together}"
        )
    return (
        f"The plan has {plural(plan.gpu_count, 'GPU')}, at {money(result.on_demand_price)} an hour on demand "
        f"or {money(result.spot_price)} as spot, which is paid only while it is up. {how}"
    )


def _models(result: SpotServing, plan: Plan) -> Grid:
    return Grid.of(
        {"Model": name, "Workloads": listing(own) * (own != [name]), "Attainment": percent(share, 3)}
        for name, share in result.best.models.items()
        for own in [[workload for workload, each in plan.predicted.items() if each.group == name]]
    ).without_empty_columns()


def _cost(mix: Mix) -> str:
    return money(mix.cost_per_hour)


def _row(mix: Mix) -> list[Cell]:
    target = Toned("held", "good") if mix.holds else Toned("missed", "bad")
    short = duration(round((1 - mix.attainment) * _MONTH_S))
    return [str(mix.on_demand), str(mix.spot), _cost(mix), percent(mix.attainment, 3), short, target]


def _named(result: SpotServing) -> dict[str, Mix]:
    spared = result.all_spot != result.plan_on_spot and result.best.on_demand
    mixes = {
        "Cheapest mix": result.best,
        "All on demand": result.all_on_demand,
        "All spot, with spares": result.all_spot if spared else None,
        "All spot, no spare": result.plan_on_spot,
    }
    return {name: mix for name, mix in mixes.items() if mix}


def _options(result: SpotServing) -> Grid:
    return Grid(["Fleet", *_HEADER], [[name, *_row(mix)] for name, mix in _named(result).items()], _DECIDING)


def _backtest(result: SpotServing) -> Grid | None:
    if (test := result.backtest) is None:
        return None
    rows = [
        ["Chosen on first half", *_row(test.first_half)],
        ["Scored on second half", *_row(test.second_half)],
    ]
    return Grid(["Backtest on the trace", *_HEADER], rows, _DECIDING)


def _fleet(result: SpotServing, plan: Plan) -> Grid:
    on_demand, spot = Counter(result.best.on_demand_gpus), Counter(result.best.spot_gpus)
    layouts: dict[str, list[int]] = {}
    for at, gpu in enumerate(plan.gpus):
        slices = Counter(f"{part.group} on {part.slice}" for part in gpu.slices)
        name = ", ".join(f"{times} x {text}" if times > 1 else text for text, times in slices.items())
        layouts.setdefault(f"{gpu.type}: {name}", []).append(at)
    rows = [
        [name, *(str(sum(kind[at] for at in gpus)) for kind in (on_demand, spot))]
        for name, gpus in layouts.items()
    ]
    return Grid(["GPU layout", "On demand", "Spot"], rows)


def _risk(result: SpotServing) -> Chart:
    allowed = 100 * (1 - result.target)
    # A logarithmic axis has no place for no risk at all.
    floor = allowed / 100
    title = f"The cheapest mix for each risk (those under {number(floor, digits=1)}% are drawn at it)"
    chart = Chart(
        title, "Fleet's cost per hour ($)", "Time short of capacity (%)", log_y=True, wide=True, height=360
    )

    def place(mixes: list[Mix]) -> tuple[list[float], list[float]]:
        return [mix.cost_per_hour for mix in mixes], [max(floor, 100 * (1 - mix.attainment)) for mix in mixes]

    labels = [f"{mix.on_demand} on demand + {mix.spot} spot" for mix in result.frontier]
    chart.line("Mixes", *place(result.frontier), colour=QUIET_COLOUR, mode="lines+markers", text=labels)
    for index, (name, mix) in enumerate(_named(result).items()):
        marker = {"size": 18, "symbol": "star"} if index == 0 else {"size": 11}
        chart.points(name, *place([mix]), colour=colour(index), marker=marker)
    return chart.limit("allowed", y=allowed)


def _availability(trace: Availability) -> Chart:
    hours = [*(trace.times_s / 3600), trace.length_s / 3600]
    chart = Chart("Spot GPUs up", "Time (h)", "GPUs", wide=True)
    chart.line("up", hours, [*trace.counts, trace.counts[-1]], colour=colour(0), line={"shape": "hv"})
    return chart.band("second half", hours[-1] / 2, hours[-1], corner="bottom left")
