"""`profile run`, `profile fit`, `profile import` and `profile merge`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from migload.cli import options
from migload.cli.options import option
from migload.cli.studies import run_study
from migload.common.errors import BadInput, did_you_mean
from migload.common.progress import given_warnings, warn_unused
from migload.common.stdout import print_json
from migload.common.text import comma_list, word_list
from migload.common.units import parse_seconds

if TYPE_CHECKING:
    from migload.profiles.rows import ProfileRow, Task

app = typer.Typer()
profile = typer.Typer(help="Measure each model on each slice once, for the planner.", no_args_is_help=True)
app.add_typer(profile, name="profile")

_TASKS: dict[str, "Task"] = {"inference": "inference", "training": "training"}

ProfileOut = Annotated[Path, option("FILE", "The profile to write. Its charts go beside it.")]
SliceName = Annotated[
    str | None, option("SLICE", "What the server had, if the files omit it: 1g.10gb, 4cpu or gpu.", "--slice")
]
Engine = Annotated[str | None, option("NAME", "A token server's scheduler: vllm or llama.cpp.")]
MaxBatch = Annotated[int | None, option("N", "Its limit on requests at once: vLLM's --max-num-seqs.", min=1)]
MaxBatchTokens = Annotated[
    int | None, option("N", "Its limit on a step's tokens: vLLM's --max-num-batched-tokens.", min=1)
]
KvTokens = Annotated[int | None, option("N", "What its KV cache holds: vLLM's GPU KV cache size.", min=1)]


@profile.command("run")
def run(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A scenario, whose models are profiled.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="A model of the scenario or the repository, or a source as for export. Can be repeated.",
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None, option("NAME:TYPE:DIMS", "A factory's input: ids:int64:batch,seq.", "--input")
    ] = None,
    slices: Annotated[
        str, option("LIST", "Such as 1g,3g,7g or 1cpu,2cpu. Default: the layouts', or one of each size.")
    ] = "",
    batch: Annotated[str, option("LIST", "Batch sizes (1,2,4,8,16,32), or values of max_batch.")] = "",
    length: Annotated[str, option("LIST", "Sequence lengths. Default: the workload's or model's.")] = "",
    instances: Annotated[str, option("LIST", "Copies of the model on the slice. Default: 1.")] = "",
    task: Annotated[str, option("LIST", "inference, training, or both. Default: inference.")] = "",
    power_limits: Annotated[str, option("LIST", "Also measure at these: 200W,300W.")] = "",
    clocks: Annotated[str, option("LIST", "Also measure at these: 900MHz,1200MHz.")] = "",
    duration: Annotated[
        str, option("TIME", "The least measured time of a point, in each round.", "--duration", "-t")
    ] = "3s",
    rounds: Annotated[int, option("N", "Go through the points this often, to even out drift.")] = 3,
    out: options.Out = None,
    resume: options.Resume = False,
    emulate: options.Emulate = None,
    gpu_type: options.GpuType = None,
    processes: options.Processes = 1,
    devices: options.Devices = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Sweep models over slices, batch sizes, lengths and instances, for inference or training."""
    from migload.gpu.spec import parse_settings
    from migload.run.options import RunOptions
    from migload.scenario.overrides import override
    from migload.studies.profile.setup import scenario_from_flags
    from migload.studies.profile.study import Profiling
    from migload.studies.profile.sweep import ProfileSweep

    sweep = ProfileSweep(
        slices=comma_list(slices),
        batches=_numbers("--batch", batch),
        lengths=_numbers("--length", length),
        instances=_numbers("--instances", instances) or ProfileSweep.instances,
        tasks=_tasks(task) or ProfileSweep.tasks,
        settings=parse_settings(power_limits, clocks),
        duration_s=parse_seconds(duration, bare_is_seconds=True),
        rounds=rounds,
    )
    models = [name for text in model or () for name in comma_list(text)]
    scenario = override(
        scenario_from_flags(file, models, inputs or [], emulated=bool(emulate)), devices=devices
    )
    if "inference" not in sweep.tasks:
        warn_unused({"--processes": processes > 1}, "training sends no requests")
    how = RunOptions(yes=yes, processes=processes, emulate=emulate)
    study = Profiling(scenario, sweep, out, how, resume=resume, gpu_type=gpu_type)
    raise typer.Exit(run_study(study, dry_run=dry_run, as_json=as_json))


@profile.command("fit")
def fit(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs, or of studies.")],
    out: ProfileOut,
    gpu_type: Annotated[str | None, option("TYPE", "The GPU of servers that do not name theirs.")] = None,
    slice_: SliceName = None,
    engine: Engine = None,
    max_batch: MaxBatch = None,
    max_batch_tokens: MaxBatchTokens = None,
    kv_tokens: KvTokens = None,
    as_json: options.Json = False,
) -> None:
    """Build a profile from ordinary runs: of Triton, or of a token server."""
    from migload.studies.profile.fitting import fit_profile, open_runs
    from migload.studies.profile.token_fitting import given_limits

    _check_new(out)
    given = given_limits(engine, max_batch, max_batch_tokens, kv_tokens)
    _save(out, *fit_profile(open_runs(runs), gpu_type, slice_, given), as_json=as_json)


@profile.command("import")
def import_(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files, or folders of them.")],
    kind: Annotated[
        str,
        option(
            "TOOL",
            "perf-analyzer, model-analyzer, parvagpu or migperf. For a token server: requests, aiperf or "
            "guidellm.",
            "--format",
        ),
    ],
    gpu_type: Annotated[str, option("TYPE", "What they were measured on, such as a100-80gb, or cpu.")],
    out: ProfileOut,
    slice_: SliceName = None,
    model: Annotated[
        str | None, option("NAME", "The model's name, or one of Model Analyzer's models.")
    ] = None,
    batch: Annotated[
        int | None, option("N", "perf_analyzer's -b. Default: what the figures imply.", min=1)
    ] = None,
    length: Annotated[int | None, option("N", "The inputs' sequence length.", min=1)] = None,
    instances: Annotated[
        int | None, option("N", "The model's instances under perf_analyzer. Default: 1.", min=1)
    ] = None,
    engine: Engine = None,
    max_batch: MaxBatch = None,
    max_batch_tokens: MaxBatchTokens = None,
    kv_tokens: KvTokens = None,
    shared_prefix: Annotated[
        int | None, option("N", "Tokens that begin every prompt. Default: what the times show.", min=0)
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Turn other tools' batch times, or their records of a token server's requests, into a profile."""
    from migload.profiles.importers import FORMATS, format_named, import_profile
    from migload.profiles.request_files import REQUEST_FORMATS
    from migload.studies.profile.token_fitting import flags_of, given_limits, import_requests

    _check_new(out)
    given, kind = given_limits(engine, max_batch, max_batch_tokens, kv_tokens), format_named(kind)
    if kind in REQUEST_FORMATS:
        _refuse({"--batch": batch, "--length": length, "--instances": instances}, kind)
        place = {"model": model, "gpu_type": gpu_type, "slice": slice_}
        _save(out, *import_requests(kind, paths, place, given, shared_prefix), as_json=as_json)
        return
    _refuse(flags_of(given) | {"--shared-prefix": shared_prefix}, kind)
    if paths[1:]:
        raise BadInput(f"Give one of {FORMATS[kind].name}'s tables, or one folder that holds them all.")
    said = {"slice": slice_, "model": model, "batch": batch, "length": length, "instances": instances}
    _save(out, *import_profile(kind, paths[0], gpu_type, **said), as_json=as_json)


@profile.command("merge")
def merge(
    paths: Annotated[list[Path], typer.Argument(metavar="PROFILE...", help="Profiles, or sweeps' folders.")],
    out: ProfileOut,
    as_json: options.Json = False,
) -> None:
    """Join profiles, such as those of jobs that each had one size of slice."""
    from migload.profiles.merging import merge_profiles

    _check_new(out)
    _save(out, *merge_profiles(paths), as_json=as_json)


def _refuse(flags: Mapping[str, object], kind: str) -> None:
    if flag := next((flag for flag, value in flags.items() if value is not None), None):
        fix = "Give the server's limit as --max-batch" if flag == "--batch" else "Remove it"
        raise BadInput(f"--format {kind} takes no {flag}. {fix}.")


def _check_new(out: Path) -> None:
    if out.is_dir() or out.suffix.lower() == ".html":
        raise BadInput(f"--out names the profile itself, and not {out}. Give a file such as profile.csv.")
    for file in (out, out.with_suffix(".html")):
        if file.exists():
            raise BadInput(f"{file} already exists, and migload overwrites nothing. Choose another --out.")


def _save(out: Path, rows: list["ProfileRow"], warnings: list[str], *, as_json: bool) -> None:
    from migload.common.processes import own_command
    from migload.profiles.report import print_profile, write_profile_report
    from migload.profiles.rows import write_profile
    from migload.studies.profile.report import profile_json

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot make {out.parent}: {error.strerror}. Choose another --out.") from error
    write_profile(out, rows)
    warnings = list(dict.fromkeys([*given_warnings(), *warnings]))
    write_profile_report(rows, warnings, report := out.with_suffix(".html"), own_command())
    if as_json:
        print_json(profile_json(rows, warnings, out, complete=True))
    else:
        print_profile(rows, warnings, out, report)


def _numbers(flag: str, text: str) -> list[int]:
    items = word_list(text)
    if wrong := [item for item in items if not re.fullmatch("[0-9]{1,9}", item)]:
        raise BadInput(f"{flag} takes whole numbers, like 1,2,4, and not '{wrong[0]}'.")
    return [int(item) for item in items]


def _tasks(text: str) -> list["Task"]:
    names = list(_TASKS) if text.strip().lower() == "both" else comma_list(text.lower())
    if wrong := [name for name in names if name not in _TASKS]:
        raise BadInput(f"'{wrong[0]}' is not a task.{did_you_mean(wrong[0], [*_TASKS, 'both'])}")
    return [_TASKS[name] for name in names]
