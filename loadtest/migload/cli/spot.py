"""`migload spot`: serving and training on GPUs that can be taken away."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from migload.cli.options import GpuType, Json, Out, option
from migload.common.errors import BadInput, Exit, prefixed
from migload.common.progress import note
from migload.common.stdout import print_json
from migload.common.units import parse_seconds, parse_share

if TYPE_CHECKING:
    from migload.common.files import Document
    from migload.report.page import Page
    from migload.spot.train.pools import ErrorModel

app = typer.Typer()
_spot = typer.Typer(help="Plan serving and training on spot capacity.", no_args_is_help=True)
app.add_typer(_spot, name="spot")

_PROFILE = {"rich_help_panel": "Step time from a profile"}
_ERROR = {"rich_help_panel": "Error target (give all four or none)"}
_MARKET = {"rich_help_panel": "One market of several in the file"}


@_spot.command()
def serve(
    plan: Annotated[
        Path, typer.Argument(metavar="PLAN", help="A plan.json from `migload plan`, or its folder.")
    ],
    on_demand_price: Annotated[float, option("PRICE", "For one GPU-hour.")],
    spot_price: Annotated[float, option("PRICE", "For one GPU-hour.")],
    trace: Annotated[Path | None, option("FILE", "An availability trace.")] = None,
    preemption_rate: Annotated[
        str | None, option("RATE", "How often each GPU is preempted, in place of a trace: 0.05/h, 2/day.")
    ] = None,
    recovery: Annotated[
        str | None,
        option(
            "TIME", "From a loss until its replacement serves; with a trace, from an add until it serves."
        ),
    ] = None,
    together: Annotated[
        str | None, option("SHARE", "With a rate: the share of preemptions that take every spot GPU at once.")
    ] = None,
    attainment: Annotated[
        str, option("SHARE", "How much of the time each model must have capacity.")
    ] = "99%",
    out: Out = None,
    json: Json = False,
) -> None:
    """Find the cheapest mix of on-demand and spot GPUs that keeps a plan within its SLOs."""
    from migload.common.extras import PLANNING, require
    from migload.common.files import check_unused
    from migload.common.processes import own_command
    from migload.planning.folder import given_scenario
    from migload.planning.plan import read_plan
    from migload.readers.availability import read_availability
    from migload.spot.serve.fleet import Losses, RateLosses, TraceLosses
    from migload.spot.serve.mix import SpotMarket, plan_spot_serving
    from migload.spot.serve.report import print_spot_serving, spot_serving_page

    require("Planning for spot GPUs", *PLANNING)
    check_unused(out)
    prices = _positive("--on-demand-price", on_demand_price), _positive("--spot-price", spot_price)
    target = _positive("--attainment", attainment, parse_share)
    if target == 1:
        raise BadInput("--attainment: only on-demand GPUs are up all the time. Give a share like 99.99%.")
    recovery_s = _read("--recovery", recovery or "0", parse_seconds)
    availability = read_availability(trace) if trace else None
    losses: Losses
    if availability and not preemption_rate and not together:
        losses = TraceLosses(availability, availability.peak, recovery_s)
    elif availability:
        raise BadInput(
            "A trace shows how often GPUs vanish, and together. Leave out the rate's flags or --trace."
        )
    elif preemption_rate and recovery_s:
        per_hour = _read("--preemption-rate", preemption_rate, _per_hour)
        losses = RateLosses(per_hour, recovery_s, _read("--together", together or "0", parse_share))
    else:
        raise BadInput(
            "Say how spot GPUs vanish: --trace FILE, or like --preemption-rate 0.05/h --recovery 15m."
        )
    fleet = read_plan(plan)
    result = plan_spot_serving(fleet, SpotMarket(*prices, losses), target)
    scenario = given_scenario(plan if plan.is_dir() else plan.parent)
    folder = _save(
        out, "spot-serve", result, spot_serving_page(result, fleet, scenario, losses, own_command())
    )
    if json:
        print_json(result)
    else:
        print_spot_serving(result, folder)


@_spot.command()
def train(
    prices: Annotated[Path, option("FILE", "AWS's spot price history, or a CSV with timestamp,price.")],
    workers: Annotated[int, option("N", "How many workers bid.", min=1, max=4096)],
    iterations: Annotated[int, option("J", "Steps of synchronous SGD.", min=1, max=10**12)],
    deadline: Annotated[str, option("TIME", "Such as 10h.")],
    step_time: Annotated[str | None, option("TIME", "How long one iteration takes, such as 4s.")] = None,
    absence: Annotated[str, option("SHARE", "How often a preemptible worker misses a step.")] = "10%",
    error_target: Annotated[
        float | None, option("X", "The loss above the optimum to reach.", **_ERROR)
    ] = None,
    initial_error: Annotated[float | None, option("X", "The same at the start.", **_ERROR)] = None,
    contraction: Annotated[
        float | None, option("X", "What a step leaves of the error: 0.999.", **_ERROR)
    ] = None,
    noise: Annotated[float | None, option("X", "The error at which one worker levels off.", **_ERROR)] = None,
    profile: Annotated[Path | None, option("FILE", "A profile with training rows.", **_PROFILE)] = None,
    model: Annotated[str | None, option("NAME", "Where it has several.", **_PROFILE)] = None,
    slice: Annotated[str | None, option("NAME", "Where it has several.", **_PROFILE)] = None,
    batch: Annotated[int | None, option("N", "Where it has several.", **_PROFILE)] = None,
    gpu_type: GpuType = None,
    instance_type: Annotated[str | None, option("NAME", "Such as p4d.24xlarge.", **_MARKET)] = None,
    product: Annotated[str | None, option("NAME", "Default: Linux/UNIX.", **_MARKET)] = None,
    zone: Annotated[str | None, option("NAME", "Default: the cheapest.", **_MARKET)] = None,
    out: Out = None,
    json: Json = False,
) -> None:
    """Compare bids and pools of preemptible workers for a training job with a deadline."""
    from migload.common.files import check_unused
    from migload.common.processes import own_command
    from migload.spot.train.prices import read_prices
    from migload.spot.train.report import lead, print_spot_training, spot_training_page
    from migload.spot.train.strategies import TrainingJob, plan_spot_training

    check_unused(out)
    job = TrainingJob(
        workers,
        iterations,
        _step_s(step_time, profile, {"model": model, "gpu_type": gpu_type, "slice": slice, "batch": batch}),
        _positive("--deadline", deadline, parse_seconds),
        _read("--absence", absence, parse_share),
        _error_model(error_target, initial_error, contraction, noise),
    )
    if job.absence == 1:
        raise BadInput("--absence: workers who are always absent train nothing. Give a share under 100%.")
    history = read_prices(prices, {"instance-type": instance_type, "product": product, "zone": zone})
    result = plan_spot_training(history, job)
    folder = _save(out, "spot-train", result, spot_training_page(result, history, job, own_command()))
    if json:
        print_json(result)
        note(lead(result))
    else:
        print_spot_training(result, folder)
    raise typer.Exit(Exit.OK if result.cheapest else Exit.MISSED)


def _read(flag: str, value: object, parse: Callable[[Any], float]) -> float:
    with prefixed(flag):
        return parse(value)


def _positive(flag: str, value: object, parse: Callable[[Any], float] = float) -> float:
    if not 0 < (number := _read(flag, value, parse)) < math.inf:
        raise BadInput(f"{flag}: '{value}' must be above 0. Give a positive value.")
    return number


def _per_hour(text: str) -> float:
    times, _, period = (part.strip() for part in text.partition("/"))
    try:
        each = float(times.removesuffix("%")) / (100 if times.endswith("%") else 1)
        rate = each * 3600 / parse_seconds(period if period[:1].isdigit() else f"1{period}")
    except (ValueError, ZeroDivisionError):
        rate = math.nan
    if not 0 <= rate < 1e6:
        raise BadInput(f"'{text}' is not a number of preemptions in a time. Write it like 0.05/h or 2/day.")
    return rate


def _step_s(step_time: str | None, profile: Path | None, wanted: dict[str, str | int | None]) -> float:
    from migload.spot.train.strategies import profiled_step

    if step_time and not profile and not any(wanted.values()):
        return _positive("--step-time", step_time, parse_seconds)
    if step_time or not profile:
        raise BadInput("Give either --step-time, like 4s, or --profile with the flags that pick its row.")
    row = profiled_step(profile, wanted)
    note(f"A step takes {row.latency_ms:g} ms: {row.model} on {row.slice}, batch {row.batch} ({row.origin}).")
    return (row.latency_ms or 0) / 1000


def _error_model(*values: float | None) -> "ErrorModel | None":
    from migload.spot.train.pools import ErrorModel

    flags = dict(zip(("--error-target", "--initial-error", "--contraction", "--noise"), values, strict=True))
    missing = [flag for flag, value in flags.items() if value is None]
    if len(missing) == len(flags):
        return None
    if missing:
        raise BadInput(f"The error bound needs all its constants. Add {', '.join(missing)}.")
    errors = ErrorModel(*(_positive(flag, value) for flag, value in flags.items()))
    if errors.contraction >= 1:
        raise BadInput("--contraction must be under 1, or no step lowers the error. Give one like 0.999.")
    if errors.target >= errors.initial:
        raise BadInput("--error-target is met before the first step. Give one under --initial-error.")
    return errors


def _save(out: Path | None, name: str, result: "Document", page: "Page") -> Path:
    from migload.common.files import claim_folder, write_document

    folder = claim_folder(out, name)
    write_document(folder / f"{name}.json", result)
    page.write(folder / "report.html", folder / "summary.md")
    return folder
