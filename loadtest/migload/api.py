"""Runs and studies, for programs and notebooks. The arguments are the flags of the like command.

Each imports what it needs, since all of it takes seconds.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from migload.common.files import check_unused, claim_folder
from migload.common.processes import own_command
from migload.common.progress import given_warnings, keeping_warnings
from migload.common.units import parse_seconds
from migload.notebook.advice import in_python
from migload.notebook.results import OpenCapacity, OpenComparison, OpenPeaks, OpenPlan, OpenRun
from migload.planning.format.rules import Objective
from migload.planning.plan import Plan
from migload.profiles.curves import Profile
from migload.results.folder import save_run
from migload.run.options import RunOptions
from migload.scenario.files import as_scenario
from migload.scenario.overrides import override
from migload.scenario.schema import Scenario
from migload.simulation.refusals import check_simulable

AnyPath = str | os.PathLike[str]


@in_python
@keeping_warnings()
def run_scenario(
    scenario: Scenario | AnyPath,
    *,
    layout: str | None = None,
    out: AnyPath | None = None,
    duration: str | None = None,
    rate_scale: float = 1.0,
    host: str | None = None,
    warmup: str | None = None,
    seed: int | None = None,
    until_conclusive: str | float | None = None,
    emulate: AnyPath | None = None,
    processes: int = 1,
    devices: str | None = None,
    yes: bool = False,
) -> OpenRun:
    """Do what `migload run` does. A missed SLO is a verdict in `Run.summary`, and no exception.

    `yes` allows changes to GPU settings. Raises `BadInput` or `CannotMeasure`.
    """
    from migload.run import single

    flags: dict[str, Any] = {"host": host, "devices": devices, "warmup": warmup, "seed": seed}
    limit_s = parse_seconds(until_conclusive, bare_is_seconds=True) if until_conclusive else None
    run = single.run_scenario(
        override(as_scenario(scenario), duration=duration, rate_scale=rate_scale, **flags),
        layout=layout,
        out=_path(out),
        options=RunOptions(yes=yes, processes=processes, emulate=_path(emulate)),
        until_conclusive_s=limit_s,
    )
    return OpenRun.of(run)


@overload
def simulate(
    scenario: Scenario | AnyPath, profile: AnyPath | None = None, *, peak: Literal[True], **flags: Any
) -> OpenPeaks: ...


@overload
def simulate(scenario: Scenario | AnyPath, profile: AnyPath | None = None, **flags: Any) -> OpenRun: ...


@in_python  # type: ignore[misc]
@keeping_warnings()
def simulate(
    scenario: Scenario | AnyPath,
    profile: AnyPath | None = None,
    *,
    layout: str | None = None,
    gpu_type: str | None = None,
    out: AnyPath | None = None,
    duration: str | None = None,
    rate_scale: float = 1.0,
    seed: int | None = None,
    peak: bool = False,
    leave_out: str | Sequence[str] = (),
    percentile: float | str | None = None,
) -> OpenRun | OpenPeaks:
    """Do what `migload simulate` does. `profile` defaults to the scenario's own.

    With `peak`, it returns the content of its `peak.json`.
    """
    from migload.report.run import write_run_report
    from migload.simulation.simulate import simulate as play
    from migload.studies.peak.study import PeakCheck, Peaks

    loaded = override(as_scenario(scenario), duration=duration, rate_scale=rate_scale, seed=seed)
    if (peaks := Peaks(peak, leave_out, percentile)).asked():
        study = PeakCheck(loaded, _path(profile), [layout], _path(out), peaks, gpu_type)
        return OpenPeaks.of(study.run(), study.folder)
    check_unused(_path(out))
    check_simulable(loaded)
    simulation = play(loaded, Profile.of(loaded, profile), layout, gpu_type)
    simulation.manifest.command = own_command()
    simulation.manifest.warn(given_warnings())
    run = save_run(claim_folder(_path(out), "simulate"), simulation.manifest, simulation.records)
    write_run_report(run)
    return OpenRun.of(run)


@in_python
@keeping_warnings()
def capacity(
    scenario: Scenario | AnyPath,
    *,
    layout: str | None = None,
    out: AnyPath | None = None,
    host: str | None = None,
    rates: str | None = None,
    duration: str | None = None,
    max_time: str | float | None = None,
    max_rate: str | float | None = None,
    target_rate: str | float | None = None,
    price: float | None = None,
    interference: bool = False,
    resume: bool = False,
    emulate: AnyPath | None = None,
    processes: int = 1,
    devices: str | None = None,
    yes: bool = False,
) -> OpenCapacity:
    """Do what `migload capacity` does, and return the content of its `capacity.json`.

    Servers that migload did not start are overloaded only with `yes`, or up to `max_rate` or `rates`.
    """
    from migload.studies.capacity.options import parse_rates, search_options
    from migload.studies.capacity.study import CapacitySearch

    run = RunOptions(yes=yes, processes=processes, emulate=_path(emulate))
    swept = () if rates is None else parse_rates(rates)
    options = search_options(
        max_time, max_rate, target_rate, price, run=run, resume=resume, interference=interference, rates=swept
    )
    loaded = override(as_scenario(scenario), host=host, duration=duration, devices=devices)
    study = CapacitySearch(loaded, layout, _path(out), options)
    return OpenCapacity.of(study.run(), study.folder)


@in_python
@keeping_warnings()
def compare(
    scenario: Scenario | AnyPath,
    *,
    layouts: str | Sequence[str] = (),
    all_layouts: bool = False,
    gpu_type: str | None = None,
    profile: AnyPath | None = None,
    out: AnyPath | None = None,
    peak: bool = False,
    leave_out: str | Sequence[str] = (),
    percentile: float | str | None = None,
    tune: bool = False,
    repeats: int | None = None,
    max_time: str | float | None = None,
    max_rate: str | float | None = None,
    target_rate: str | float | None = None,
    price: float | None = None,
    interference: bool = False,
    resume: bool = False,
    emulate: AnyPath | None = None,
    processes: int = 1,
    devices: str | None = None,
    yes: bool = False,
) -> OpenComparison | OpenPeaks:
    """Do what `migload compare` does, and return the content of its `compare.json`.

    With `profile`, the layouts are simulated. With `peak`, or a profile and traces too long to play, it
    returns the content of its `peak.json`.
    """
    from migload.studies.capacity.options import search_options
    from migload.studies.compare.candidates import with_candidates
    from migload.studies.compare.study import LayoutComparison
    from migload.studies.peak.study import Peaks, peak_comparison

    run = RunOptions(yes=yes, processes=processes, emulate=_path(emulate))
    flags = {
        "run": run,
        "resume": resume,
        "interference": interference,
        "tune": tune,
        "profile": _path(profile),
    }
    options = search_options(
        max_time, max_rate, target_rate, price, repeats=repeats or (1 if profile or peak else 2), **flags
    )
    candidates = with_candidates(
        override(as_scenario(scenario), devices=devices),
        names=[layouts] if isinstance(layouts, str) else layouts,
        every=all_layouts,
        type_name=gpu_type,
        profile=_path(profile or emulate),
    )
    if at_peaks := peak_comparison(candidates, _path(out), options, Peaks(peak, leave_out, percentile)):
        return OpenPeaks.of(at_peaks.run(), at_peaks.folder)
    study = LayoutComparison(candidates, _path(out), options)
    return OpenComparison.of(study.run(), study.folder)


@in_python
@keeping_warnings()
def plan(
    scenario: Scenario | AnyPath,
    profile: AnyPath | Profile | None = None,
    *,
    gpu_type: str | Sequence[str] | None = None,
    cores: int | None = None,
    max_instances: int | None = None,
    latency_share: float | str | None = None,
    headroom: float | str = 0.0,
    survive_gpu_loss: bool = False,
    survive_node_loss: bool = False,
    gpus_per_node: int | None = None,
    uniform: bool = False,
    mixed_sizes: bool = False,
    start_from: AnyPath | Plan | None = None,
    gpus: int | None = None,
    minimise: Objective = "gpus",
    prices: Mapping[str, float] | None = None,
    time_limit_s: float = 10.0,
    assume: Mapping[str, str | float] | None = None,
    growth: str | None = None,
    months: int | None = None,
    leave_out: str | Sequence[str] = (),
    percentile: float | str | None = None,
    autoscale: bool = False,
    start_time: str | None = None,
    rate_scale: float = 1.0,
    out: AnyPath | None = None,
    confirm: bool = False,
    resume: bool = False,
    emulate: AnyPath | None = None,
    processes: int = 1,
    devices: str | None = None,
    yes: bool = False,
) -> OpenPlan:
    """Plan a fleet for a scenario's workloads. The arguments are the flags of `migload plan`.

    A share is "20%" or 0.2. `start_from` is --from, and may be a `Plan`. Files are written only with `out`
    or `confirm`. Raises `NoPlan` where no slice can meet an SLO.
    """
    from migload.planning.existing import starting_from
    from migload.planning.planner import checked_rules
    from migload.planning.stored import Order

    rules = checked_rules(
        minimise=minimise,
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
        prices=prices or {},
        time_limit_s=time_limit_s,
        assume=assume or {},
        growth=growth,
        months=months,
        leave_out=leave_out,
        percentile=percentile,
        autoscale=autoscale,
        start_time=start_time,
    )
    loaded = override(as_scenario(scenario), rate_scale=rate_scale, devices=devices)
    check_simulable(loaded)
    times = profile if isinstance(profile, Profile) else Profile.of(loaded, profile)
    gpu_types = [gpu_type] if isinstance(gpu_type, str) else list(gpu_type or [])
    if start_from is not None:
        rules = starting_from(start_from, rules, loaded, times, gpu_types)
    order = Order(loaded, times, gpu_types, rules)
    if not confirm:
        return OpenPlan.of(*order.fill_folder(Path(out))) if out else OpenPlan.of(order.fill().plan, None)
    from migload.studies.confirm.study import PlanConfirmation

    run = RunOptions(yes=yes, processes=processes, emulate=_path(emulate))
    (study := PlanConfirmation(order, run, _path(out), resume=resume)).run()
    return OpenPlan.of(study.latest.plan, study.folder)


@in_python
@keeping_warnings()
def confirm(
    plan: AnyPath,
    *,
    out: AnyPath | None = None,
    inputs: AnyPath | None = None,
    resume: bool = False,
    emulate: AnyPath | None = None,
    processes: int = 1,
    devices: str | None = None,
    yes: bool = False,
) -> OpenPlan:
    """Do what `migload confirm` does, and return the latest plan. A miss is in its `confirmed`."""
    from migload.studies.confirm.study import PlanConfirmation

    run = RunOptions(yes=yes, processes=processes, emulate=_path(emulate))
    study = PlanConfirmation(
        Path(plan), run, _path(out), resume=resume, devices=devices, inputs=_path(inputs)
    )
    study.run()
    return OpenPlan.of(study.latest.plan, study.folder)


def _path(given: AnyPath | None) -> Path | None:
    return None if given is None else Path(given)
