"""`capacity`, `compare`, `diff` and `demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from migload.cli import options
from migload.cli.options import option, read_scenario, run_flag
from migload.common.errors import BadInput, Exit
from migload.common.progress import warn_unused
from migload.common.stdout import print_json
from migload.common.text import comma_list
from migload.common.units import parse_mhz, parse_share, parse_watts
from migload.run.flags import RunFlags

if TYPE_CHECKING:
    from migload.studies.kinds import StudyDocument
    from migload.studies.study import Study

app = typer.Typer()

_DEMO_SEARCH_S = 32.0

MaxRate = Annotated[
    str | None, option("RATE", "Never offer more requests/s, over all workloads.", "--max-rate")
]
TargetRate = Annotated[
    str | None, option("RATE", "Say how many GPUs this total rate needs.", "--target-rate")
]
Price = Annotated[
    float | None, option("PRICE", "Per GPU-hour: gives the cost per million requests.", "--price")
]
Interference = Annotated[
    bool,
    typer.Option("--interference", help="Also run each workload alone, to show what its neighbours cost it."),
]


@app.command()
def capacity(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="The scenario. Or give -H, --model and --slo.")
    ] = None,
    out: options.Out = None,
    layout: options.LayoutName = None,
    host: options.Host = None,
    model: Annotated[str | None, run_flag("model")] = None,
    rate: Annotated[str | None, option("RPS", "Where each workload starts. With no FILE, 10.")] = None,
    slo: Annotated[str | None, run_flag("slo")] = None,
    shape: Annotated[str | None, run_flag("shape")] = None,
    batch: Annotated[str | None, run_flag("batch")] = None,
    input_data: Annotated[str | None, run_flag("input_data")] = None,
    rates: Annotated[
        str | None, option("FIRST:LAST:STEP", "Measure these total rates, in place of a search.")
    ] = None,
    duration: Annotated[
        str | None,
        option("TIME", "For each of --rates. Default: the scenario's, or 10s.", "--run-time", "-t"),
    ] = None,
    max_time: Annotated[str | None, option("TIME", "For the search. Default: 3m.")] = None,
    max_rate: MaxRate = None,
    target_rate: TargetRate = None,
    price: Price = None,
    interference: Interference = False,
    resume: options.Resume = False,
    emulate: options.Emulate = None,
    processes: options.Processes = 1,
    devices: options.Devices = None,
    yes: Annotated[
        bool,
        typer.Option("--yes", "-y", help="Change the GPUs, or overload running servers, without asking."),
    ] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Find the most traffic that one layout or set of servers takes within the SLOs."""
    from migload.cli import run_flags
    from migload.run.options import RunOptions
    from migload.scenario.unused import warn_unused_devices
    from migload.studies.capacity.options import parse_rates, search_options
    from migload.studies.capacity.study import CapacitySearch
    from migload.studies.digest import is_steady

    if host and (layout or emulate):
        raise BadInput(
            "-H names running servers, and --layout and --emulate are for servers to start. Keep one."
        )
    if not (file or model):
        raise BadInput("Give a scenario file, or -H HOST:PORT --model NAME --slo p99=50ms.")
    run = RunOptions(yes=yes, processes=processes, emulate=emulate)
    swept = () if rates is None else parse_rates(rates)
    wanted = search_options(
        max_time, max_rate, target_rate, price, run=run, resume=resume, interference=interference, rates=swept
    )
    requests: dict[str, Any] = {
        "model": model,
        "slo": slo,
        "shape": shape,
        "batch": batch,
        "input_data": input_data,
    }
    flags = RunFlags(
        file, host=host, rate=rate or (None if file else "10"), duration=duration, devices=devices, **requests
    )
    study = CapacitySearch(run_flags.read_scenario(flags), layout, out, wanted)
    if not (swept or interference) and is_steady(study.scenario):
        warn_unused({"-t": duration}, "a search sets the length of its trials, within --max-time")
    warn_unused_devices(study.scenario, layout)
    raise typer.Exit(run_study(study, dry_run=dry_run, as_json=as_json))


@app.command()
def compare(
    file: options.ScenarioFile,
    out: options.Out = None,
    layout: Annotated[list[str] | None, option("NAME", "Take only this layout. Can be repeated.")] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Take every layout that fits the GPU, in place of the scenario's.")
    ] = False,
    gpu_type: options.GpuType = None,
    power_limits: Annotated[str, option("LIST", "Also try each layout at these: 200W,300W.")] = "",
    clocks: Annotated[str, option("LIST", "Also try each layout at these: 900MHz,1200MHz.")] = "",
    tune: Annotated[
        bool, typer.Option("--tune", help="First fit batching, instances and placement to each layout.")
    ] = False,
    repeats: Annotated[
        int | None,
        typer.Option(
            "--repeats", min=1, max=50, help="Visits to each layout. Default: 2, or 1 with --profile."
        ),
    ] = None,
    max_time: Annotated[
        str | None, option("TIME", "For each layout's search, over its repeats. Default: 2m.")
    ] = None,
    max_rate: MaxRate = None,
    target_rate: TargetRate = None,
    price: Price = None,
    interference: Interference = False,
    resume: options.Resume = False,
    profile: Annotated[Path | None, option("FILE", "Simulate from this profile, with no servers.")] = None,
    peak: options.Peak = False,
    leave_out: options.LeaveOut = None,
    percentile: options.Percentile = None,
    emulate: options.Emulate = None,
    processes: options.Processes = 1,
    devices: options.Devices = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Run the same traffic on several layouts, find the capacity of each, and rank them."""
    from migload.run.options import RunOptions
    from migload.studies.capacity.options import search_options
    from migload.studies.compare.candidates import with_candidates
    from migload.studies.compare.study import LayoutComparison
    from migload.studies.peak.study import Peaks, peak_comparison

    run = RunOptions(yes=yes, processes=processes, emulate=emulate)
    flags = {"run": run, "resume": resume, "interference": interference, "tune": tune, "profile": profile}
    repeats = repeats or (1 if profile or peak else 2)
    wanted = search_options(max_time, max_rate, target_rate, price, repeats=repeats, **flags)
    scenario = with_candidates(
        read_scenario(file, devices=devices),
        names=layout or (),
        every=every,
        type_name=gpu_type,
        profile=profile or emulate,
        power_limits_w=list(map(parse_watts, comma_list(power_limits))),
        clocks_mhz=list(map(parse_mhz, comma_list(clocks))),
    )
    options.warn_own_type(gpu_type, scenario.layouts.values())
    if profile:
        warn_unused({"--processes": processes > 1}, "--profile sends no load")
    at_peaks = peak_comparison(scenario, out, wanted, Peaks(peak, leave_out or (), percentile))
    raise typer.Exit(
        run_study(at_peaks or LayoutComparison(scenario, out, wanted), dry_run=dry_run, as_json=as_json)
    )


@app.command()
def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="The baseline's folder.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The folder to judge.")],
    tolerance: Annotated[str, option("SHARE", "A smaller change never counts.")] = "10%",
    require_conclusive: Annotated[
        bool, typer.Option("--require-conclusive", help="Exit with 4 if the noise could hide a regression.")
    ] = False,
    markdown: Annotated[Path | None, option("FILE", "Also write the result for a pull request.")] = None,
    html: Annotated[Path | None, option("FILE", "Also write it as a page that links to both.")] = None,
    junit: Annotated[Path | None, option("FILE", "Also write it as JUnit XML.")] = None,
    as_json: options.Json = False,
) -> None:
    """Compare two runs, capacities, comparisons or plans. Exits with 1 on a regression."""
    from migload.common.files import write_atomically
    from migload.studies.diff.folders import diff_folders
    from migload.studies.diff.report import diff_page, print_diff, write_cases

    for file in filter(None, (markdown, html, junit)):
        if not file.parent.is_dir() or (file.exists() and not file.is_file()):
            raise BadInput(f"Cannot write {file}. Name a plain file, in a folder that exists.")
    result = diff_folders(before, after, parse_share(tolerance))
    if as_json:
        print_json(result)
    else:
        print_diff(result)
    if markdown:
        write_atomically(markdown, diff_page(result, markdown).markdown())
    if html:
        diff_page(result, html).write(html)
    if junit:
        write_cases(result, junit, require_conclusive=require_conclusive)
    raise typer.Exit(result.exit_status(require_conclusive=require_conclusive))


@app.command()
def demo(out: options.Out = None) -> None:
    """Export a small model, and compare two layouts for it on this machine. Changes no GPU setting."""
    from migload.cli.demo import CONTRAST, demo_scenario
    from migload.common.files import check_unused
    from migload.common.progress import note
    from migload.studies.capacity.options import SearchOptions
    from migload.studies.compare.study import LayoutComparison
    from migload.studies.observe import shortest_s

    check_unused(out)
    note(CONTRAST)
    scenario = demo_scenario()
    search_s = max(_DEMO_SEARCH_S, 3 * shortest_s(scenario.workloads))
    study = LayoutComparison(scenario, out, SearchOptions(max_time_s=search_s))
    status = run_study(study)
    # A layout that meets the SLOs at any rate is an answer, even on a machine too busy for the demo's own.
    answered = study.document.complete and any(layout.capacity_rps for layout in study.document.layouts)
    raise typer.Exit(Exit.OK if answered else status)


def run_study(study: "Study[Any]", *, dry_run: bool = False, as_json: bool = False) -> Exit:
    """Run or preview a study, and print its results. After Ctrl-C those are the results so far."""
    from migload.gpu.consent import show_dry_run

    if dry_run:
        warn_unused({"--json": as_json}, "a dry run gives no result")
        show_dry_run(study.preview())
        return Exit.OK
    document: StudyDocument = study.document
    try:
        study.run()
    except KeyboardInterrupt:
        if not (document.interrupted or document.complete):
            raise
    study.kind.show(document, study.folder, as_json=as_json)
    return document.exit_status()
