"""Runs and studies, for programs and notebooks. The arguments are the flags of the like command.

Each imports what it needs, since all of it takes seconds.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from migload.common.files import check_unused, claim_folder
from migload.common.progress import given_warnings, keeping_warnings
from migload.planning.plan import Objective, Plan
from migload.profiles.curves import Profile
from migload.results.folder import Run, save_run
from migload.run.options import RunOptions
from migload.scenario.files import as_scenario
from migload.scenario.overrides import override
from migload.scenario.schema import Scenario
from migload.simulation.refusals import check_simulable
from migload.studies.capacity.document import CapacityStudy
from migload.studies.compare.document import Comparison
from migload.studies.peak.document import PeakStudy

AnyPath = str | os.PathLike[str]


@keeping_warnings()
def run_scenario(
    scenario: Scenario | AnyPath,
    *,
    layout: str | None = None,
    out: AnyPath | None = None,
    duration: str | None = None,
    rate_scale: float = 1.0,
    processes: int = 1,
    yes: bool = False,
) -> Run:
    """Do what `migload run` does. A missed SLO is a verdict in `Run.summary`, and no exception.

    `yes` allows changes to GPU settings. Raises `BadInput` or `CannotMeasure`.
    """
    from migload.run import single

    return single.run_scenario(
        override(as_scenario(scenario), duration=duration, rate_scale=rate_scale),
        layout=layout,
        out=_path(out),
        options=RunOptions(yes=yes, processes=processes),
    )


@overload
def simulate(
    scenario: Scenario | AnyPath, profile: AnyPath | None = None, *, peak: Literal[True], **flags: Any
) -> PeakStudy: ...


@overload
def simulate(scenario: Scenario | AnyPath, profile: AnyPath | None = None, **flags: Any) -> Run: ...


@keeping_warnings()
def simulate(  # type: ignore[misc]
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
) -> Run | PeakStudy:
    """Do what `migload simulate` does. `profile` defaults to the scenario's own.

    With `peak`, it returns the content of its `peak.json`.
    """
    from migload.report.run import write_run_report
    from migload.simulation.simulate import simulate as play
    from migload.studies.peak.study import PeakCheck, Peaks

    loaded = override(as_scenario(scenario), duration=duration, rate_scale=rate_scale, seed=seed)
    if (peaks := Peaks(peak, leave_out, percentile)).asked():
        return PeakCheck(loaded, _path(profile), [layout], _path(out), peaks, gpu_type).run()
    check_unused(_path(out))
    check_simulable(loaded)
    simulation = play(loaded, Profile.of(loaded, profile), layout, gpu_type)
    simulation.manifest.warn(given_warnings())
    run = save_run(claim_folder(_path(out), "simulate"), simulation.manifest, simulation.records)
    write_run_report(run)
    return run


@keeping_warnings()
def capacity(
    scenario: Scenario | AnyPath,
    *,
    layout: str | None = None,
    out: AnyPath | None = None,
    rates: str | None = None,
    max_time: str | float | None = None,
    max_rate: str | float | None = None,
    target_rate: str | float | None = None,
    price: float | None = None,
    interference: bool = False,
    resume: bool = False,
    emulate: AnyPath | None = None,
    processes: int = 1,
    yes: bool = False,
) -> CapacityStudy:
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
    return CapacitySearch(as_scenario(scenario), layout, _path(out), options).run()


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
    yes: bool = False,
) -> Comparison | PeakStudy:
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
        as_scenario(scenario),
        names=[layouts] if isinstance(layouts, str) else layouts,
        every=all_layouts,
        type_name=gpu_type,
        profile=_path(profile or emulate),
    )
    if at_peaks := peak_comparison(candidates, _path(out), options, Peaks(peak, leave_out, percentile)):
        return at_peaks.run()
    return LayoutComparison(candidates, _path(out), options).run()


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
    yes: bool = False,
) -> Plan:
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
    loaded = override(as_scenario(scenario), rate_scale=rate_scale)
    check_simulable(loaded)
    times = profile if isinstance(profile, Profile) else Profile.of(loaded, profile)
    gpu_types = [gpu_type] if isinstance(gpu_type, str) else list(gpu_type or [])
    if start_from is not None:
        rules = starting_from(start_from, rules, loaded, times, gpu_types)
    order = Order(loaded, times, gpu_types, rules)
    if not confirm:
        return order.fill().plan if out is None else order.fill_folder(Path(out))[0]
    from migload.studies.confirm.study import PlanConfirmation

    run = RunOptions(yes=yes, processes=processes, emulate=_path(emulate))
    (study := PlanConfirmation(order, run, _path(out), resume=resume)).run()
    return study.latest.plan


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
) -> Plan:
    """Do what `migload confirm` does, and return the latest plan. A miss is in its `confirmed`."""
    from migload.studies.confirm.study import PlanConfirmation

    run = RunOptions(yes=yes, processes=processes, emulate=_path(emulate))
    study = PlanConfirmation(
        Path(plan), run, _path(out), resume=resume, devices=devices, inputs=_path(inputs)
    )
    study.run()
    return study.latest.plan


def _path(given: AnyPath | None) -> Path | None:
    return None if given is None else Path(given)
