"""`simulate` and `plan`, which work from a profile, and `confirm`."""

from pathlib import Path
from typing import Annotated

import typer

from migload.cli import options
from migload.cli.options import option, read_scenario
from migload.cli.run import close_run
from migload.cli.studies import run_study
from migload.common.errors import BadInput
from migload.common.progress import warn_unused
from migload.common.stdout import print_json
from migload.common.text import comma_list
from migload.common.units import parse_seconds

app = typer.Typer()

ProfileFile = Annotated[
    Path | None, option("FILE", "Batch times by slice. Default: the scenario's `profile`.", "--profile")
]
RateScale = Annotated[float, option("X", "Multiply every rate.", "--rate-scale")]


@app.command()
def simulate(
    file: options.ScenarioFile,
    profile: ProfileFile = None,
    layout: options.LayoutName = None,
    gpu_type: options.GpuType = None,
    duration: options.Duration = None,
    rate_scale: RateScale = 1.0,
    seed: Annotated[int | None, typer.Option(help="In place of the scenario's.")] = None,
    peak: options.Peak = False,
    leave_out: options.LeaveOut = None,
    percentile: options.Percentile = None,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Predict a run's summary from a profile, with no server."""
    from migload import api
    from migload.load.schedules.description import announce_traces
    from migload.studies.peak.study import PeakCheck, Peaks

    scenario = read_scenario(file, duration=duration, rate_scale=rate_scale, seed=seed)
    if (peaks := Peaks(peak, leave_out or (), percentile)).asked():
        traced = any(workload.arrivals.trace for workload in scenario.workloads)
        warn_unused({"--duration": traced and duration}, "--peak looks at the whole of each trace")
        check = PeakCheck(scenario, profile, [layout], out, peaks, gpu_type)
        options.warn_own_type(gpu_type, check.layouts.values())
        raise typer.Exit(run_study(check, as_json=json))
    if json:
        announce_traces(scenario)
    if name := scenario.layout_name(layout):
        options.warn_own_type(gpu_type, [scenario.layouts[name]])
    close_run(api.simulate(scenario, profile, layout=layout, gpu_type=gpu_type, out=out), json)


@app.command()
def plan(
    file: options.ScenarioFile,
    profile: ProfileFile = None,
    gpu_type: Annotated[
        list[str] | None, option("TYPE", "Such as a100-80gb. Repeat it to choose among several.")
    ] = None,
    cores: Annotated[int | None, option("N", "With --gpu-type cpu: the cores of a host.", min=1)] = None,
    max_instances: Annotated[int | None, option("N", "Of a model on a slice.", min=1)] = None,
    latency_share: Annotated[
        str | None, option("SHARE", "Size by ParvaGPU's rule: a batch takes under this share of the SLO.")
    ] = None,
    headroom: Annotated[str, option("SHARE", "Size for this much more traffic: 20%.")] = "0%",
    survive_gpu_loss: Annotated[
        bool, typer.Option("--survive-gpu-loss", help="Hold the SLOs after any one GPU is lost.")
    ] = False,
    survive_node_loss: Annotated[
        bool, typer.Option("--survive-node-loss", help="Hold the SLOs after any one node is lost.")
    ] = False,
    gpus_per_node: Annotated[int | None, option("N", "Plan whole nodes of this many GPUs.", min=1)] = None,
    uniform: Annotated[
        bool, typer.Option("--uniform", help="Cut every GPU of a type alike, into slices of one size.")
    ] = False,
    mixed_sizes: Annotated[
        bool, typer.Option("--mixed-sizes", help="With --uniform: that cut may have several sizes.")
    ] = False,
    start_from: Annotated[
        str | None, option("PLAN|LAYOUT", "The fleet that exists, to change as little as will do.", "--from")
    ] = None,
    gpus: Annotated[
        int | None, option("N", "A fixed budget, to take as much traffic as it can.", min=1)
    ] = None,
    minimise: Annotated[str, option("gpus|cost|energy", "What to spend least of.")] = "gpus",
    price: Annotated[
        list[str] | None, option("TYPE=PRICE", "The price of a GPU-hour. Repeat it for each type.")
    ] = None,
    assume: Annotated[
        list[str] | None, option("TYPE=SPEED", "Plan for a type with no profile: h100-80gb=1.8x.")
    ] = None,
    growth: Annotated[
        str | None, option("RATE", "Of the workloads with no `growth` of their own: 6%/month, 80%/year.")
    ] = None,
    months: Annotated[int | None, option("N", "How many months of growth to plan. Default: 12.")] = None,
    leave_out: options.LeaveOut = None,
    percentile: options.Percentile = None,
    autoscale: Annotated[
        bool, typer.Option("--autoscale", help="Simulate the rule of `deploy --autoscale` over the traces.")
    ] = False,
    start_time: Annotated[str | None, option("TIME", "Of a server, for --autoscale. Default: 2m.")] = None,
    time_limit: Annotated[str, option("TIME", "For the solver.")] = "10s",
    rate_scale: RateScale = 1.0,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Run the plan live at its peak, and plan again if it misses.")
    ] = False,
    emulate: options.Emulate = None,
    processes: options.Processes = 1,
    devices: options.Devices = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    resume: options.Resume = False,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Find the smallest fleet that holds the SLOs: its GPUs, their layouts, and what each slice serves."""
    from migload.load.schedules.description import announce_traces
    from migload.planning.existing import starting_from
    from migload.planning.planner import checked_rules
    from migload.planning.report.page import print_plan
    from migload.planning.stored import Order
    from migload.profiles.curves import Profile
    from migload.run.options import RunOptions
    from migload.simulation.refusals import check_simulable

    rules = checked_rules(
        minimise=minimise.lower(),
        cores=cores,
        latency_share=latency_share,
        max_instances=max_instances,
        headroom=headroom,
        survive_gpu_loss=survive_gpu_loss,
        survive_node_loss=survive_node_loss,
        gpus_per_node=gpus_per_node,
        uniform=uniform,
        mixed_sizes=mixed_sizes,
        gpu_budget=gpus,
        prices=dict(map(_price, price or [])),
        assume=dict(text.partition("=")[::2] for text in assume or []),
        growth=growth,
        months=months,
        leave_out=leave_out or [],
        percentile=percentile,
        autoscale=autoscale,
        start_time=start_time,
        time_limit_s=parse_seconds(time_limit, bare_is_seconds=True),
    )
    scenario = read_scenario(file, rate_scale=rate_scale, devices=devices)
    types = [name for names in gpu_type or [] for name in comma_list(names)]
    check_simulable(scenario)
    times = Profile.of(scenario, profile)
    if start_from is not None:
        rules = starting_from(start_from, rules, scenario, times, types)
    order = Order(scenario, times, types, rules)
    announce_traces(scenario)
    if confirm:
        from migload.studies.confirm.study import PlanConfirmation

        run = RunOptions(yes=yes, processes=processes, emulate=emulate)
        study = PlanConfirmation(order, run, out, resume=resume)
        raise typer.Exit(run_study(study, dry_run=dry_run, as_json=json))
    if dry_run or resume:
        raise BadInput("--dry-run and --resume are about a plan's live runs. Add --confirm, or remove them.")
    flags = {"--emulate": emulate, "--processes": processes > 1, "--yes": yes}
    warn_unused(flags, "only --confirm runs the plan")
    result, folder = order.fill_folder(out)
    if json:
        print_json(result)
    else:
        print_plan(result, folder)
    raise typer.Exit(result.exit_status())


@app.command()
def confirm(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan's folder, or its plan.json.")],
    out: options.Out = None,
    inputs: Annotated[
        Path | None, option("DIR", "Where the plan's models and data are, if they have moved.")
    ] = None,
    resume: options.Resume = False,
    emulate: options.Emulate = None,
    processes: options.Processes = 1,
    devices: options.Devices = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    json: options.Json = False,
) -> None:
    """Run a stored plan live at its peak, and plan again if it misses."""
    from migload.run.options import RunOptions
    from migload.studies.confirm.study import PlanConfirmation

    run = RunOptions(yes=yes, processes=processes, emulate=emulate)
    study = PlanConfirmation(plan, run, out, resume=resume, devices=devices, inputs=inputs)
    raise typer.Exit(run_study(study, dry_run=dry_run, as_json=json))


def _price(text: str) -> tuple[str, str]:
    name, equals, price = text.partition("=")
    if not equals:
        raise BadInput(f"--price '{text}' names no GPU type. Write it like a100-80gb=2.50.")
    return name, price.strip().removeprefix("$")
